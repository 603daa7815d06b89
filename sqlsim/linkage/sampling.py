"""Aggregates the compared pairs and a sample of the other pairs into the counts that EM reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, double, greatest
from sqlsim.linkage.comparison import LEVELS, get_methods, select_comparisons
from sqlsim.linkage.reference import FeatureTable, Reference
from sqlsim.query.cte import Query

RANDOM_PAIR_COUNT = 30_000
TARGET_PATTERN_COUNT = 1500


@dataclass(frozen=True)
class Population:
    """All pairs that could match, compared or not. `level_counts[field][level]` is estimated."""

    left_count: int
    right_count: int
    pair_count: float
    level_counts: Sequence[Sequence[float]]


@dataclass(frozen=True)
class Pattern:
    """`count` pairs with the same levels, and about the same `adjustment` and `competition`."""

    levels: tuple[int | None, ...]
    label: bool | None
    adjustment: float
    competition: float
    count: int


def fetch_population(reference: Reference, left: FeatureTable, comparisons: sa.Table) -> Population:
    """Count the levels of the compared pairs, and estimate those of the others from a sample."""
    workspace, is_self_join = reference.workspace, left is reference.right
    partition_sizes = (
        workspace.fetch_scalar(sa.select(sa.func.sum(left.features.c.partition_size))) or 0
    )
    pair_count = partition_sizes
    if is_self_join:
        sizes = double(reference.partition_sizes.c.size)
        pair_count = workspace.fetch_scalar(sa.select(sa.func.sum(sizes * (sizes - 1) / 2))) or 0
    compared_pairs = sa.select(comparisons.c.left_record, comparisons.c.right_record)
    with workspace.open_table_scope():
        random_pairs = workspace.create_table_as(
            "random_pairs", _select_random_pairs(reference, left)
        )
        is_compared = sa.tuple_(*random_pairs.c).in_(compared_pairs)
        other_pairs = sa.select(random_pairs).where(~is_compared).subquery()
        sample = workspace.create_table_as(
            "sample", select_comparisons(reference, left, other_pairs)
        )
        sample_size = workspace.count_rows(sample)
        scale = (
            max(pair_count - workspace.count_rows(comparisons), 0) / sample_size
            if sample_size
            else 0
        )
        methods = get_methods(reference)
        compared_counts = _count_levels(workspace, comparisons, len(methods))
        sample_counts = _count_levels(workspace, sample, len(methods))

    level_counts = []
    for index, method in enumerate(methods):
        # Half a sampled pair stands for a level that the sample missed. The token search finds
        # nearly all pairs with a high cosine, so there it would be too many.
        smoothing = 0 if method == "tokens" else 0.5
        counts = [
            compared_counts[index].get(level, 0)
            + scale * (sample_counts[index].get(level, 0) + smoothing)
            for level in range(len(LEVELS[method]))
        ]
        if not left.table.is_partitioned:
            counts[0] = _count_equal_pairs(reference, left, index)
        level_counts.append(counts)
    return Population(
        left.table.record_count, reference.right.table.record_count, pair_count, level_counts
    )


def _select_random_pairs(reference: Reference, left: FeatureTable) -> Query:
    """Select about `RANDOM_PAIR_COUNT` (left_record, right_record) of the same partition.

    Records are numbered by a hash, so two records at a fixed offset are a random pair.
    """
    right = reference.right.table.records.c
    position = sa.func.row_number().over(partition_by=right.partition, order_by=right.record) - 1
    ranked = sa.select(right.record, right.partition, position.label("position"))
    if not left.table.is_partitioned:
        ranked = ranked.where(right.record <= RANDOM_PAIR_COUNT)
    right_rows = ranked.cte("ranked_records")
    sizes = (
        sa.select(right_rows.c.partition, sa.func.count().label("size"))
        .group_by(right_rows.c.partition)
        .subquery()
    )
    records = left.table.records.c
    offset_count = -(-RANDOM_PAIR_COUNT // max(left.table.record_count, 1))
    offset = sa.func.unnest(
        sa.func.range(sa.func.least(offset_count, sizes.c.size)), type_=sa.Integer
    )
    # The multiplier is a prime that keeps identical tables from pairing each record with its copy.
    position = (sa.cast(records.record, sa.BigInteger) * 7919 + offset) % sizes.c.size
    probes = sa.select(records.record, records.partition, position.label("position"))
    probe = (
        probes.where(records.partition == sizes.c.partition, records.record <= RANDOM_PAIR_COUNT)
        .subquery()
        .c
    )
    pair: list[Expression] = [probe.record, right_rows.c.record]
    conditions = [
        probe.partition == right_rows.c.partition,
        probe.position == right_rows.c.position,
    ]
    if left is reference.right:
        conditions.append(pair[0] != pair[1])
        pair = [sa.func.least(*pair), sa.func.greatest(*pair)]
    return sa.select(pair[0].label("left_record"), pair[1].label("right_record")).where(*conditions)


def _count_levels(
    workspace: Workspace, comparisons: sa.Table, field_count: int
) -> list[dict[int, int]]:
    levels = (comparisons.c[f"level_{index}"] for index in range(field_count))
    histograms = workspace.fetch_first_row(sa.select(*map(sa.func.histogram, levels)))
    return [histogram or {} for histogram in histograms]


def _count_equal_pairs(reference: Reference, left: FeatureTable, index: int) -> float:
    if left is reference.right:
        statistics = reference.statistics[index]
        return (statistics.square_sum - statistics.row_count) / 2
    left_value, right_value = (
        side.features.c[f"value_{index}"] for side in (left, reference.right)
    )
    total = sa.func.sum(left.features.c[f"frequency_{index}"])
    return (
        reference.workspace.fetch_scalar(
            sa.select(total).where(left_value.in_(sa.select(right_value)))
        )
        or 0
    )


def fetch_patterns(workspace: Workspace, pairs: sa.FromClause, field_count: int) -> list[Pattern]:
    """Group `pairs` into patterns. Of many, return a sample that keeps the expected counts.

    A pattern with fewer than t pairs is kept with probability count / t, and then counts as t.
    """
    levels = [pairs.c[f"level_{index}"] for index in range(field_count)]
    adjustments = (pairs.c[f"adjustment_{index}"] for index in range(field_count))
    keys = (
        sa.select(
            *levels,
            pairs.c.label,
            sa.cast(sum(adjustments, start=double(0)), sa.Integer).label("adjustment"),
            sa.cast(pairs.c.competition, sa.Integer).label("competition"),
        )
        .subquery()
        .c
    )
    with workspace.open_table_scope():
        counts = sa.select(*keys, sa.func.count().label("pair_count")).group_by(*keys)
        patterns = workspace.create_table_as("patterns", counts)
        *key_columns, pair_count = patterns.c
        threshold = 1 + workspace.count_rows(patterns) // TARGET_PATTERN_COUNT
        is_labelled = patterns.c.label.is_not(None)
        is_sampled = sa.func.hash(*key_columns) % threshold < pair_count
        count = sa.case((is_labelled, pair_count), else_=greatest(pair_count, threshold))
        sample = sa.select(*key_columns, count).where(is_labelled | is_sampled)
        rows = workspace.fetch_rows(sample.order_by(*key_columns))
    return [Pattern(tuple(row[:field_count]), *row[field_count:]) for row in rows]
