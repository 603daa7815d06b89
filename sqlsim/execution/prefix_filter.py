"""Finds the few pairs that can reach a minimum score, without joining the common features.

A vector's *prefix* is its rarest features, up to where the norm of the remaining *suffix*, at unit
length, is below the minimum cosine. Two vectors that reach that cosine share a prefix feature. So
only prefixes are joined, and a pair is kept if their product, plus the most that the suffixes could
add, is high enough. The method is All-Pairs (Bayardo, Ma and Srikant, 2007). DuckDB only.
"""

from collections.abc import Sequence
from functools import partial

import sqlalchemy as sa

from sqlsim.engines.planner_config import PlannerConfig
from sqlsim.execution.blocks import (
    Block,
    CostEstimate,
    is_in_block,
    is_in_right_range,
    plan_square_blocks,
)
from sqlsim.execution.id_encoding import build_degrees, build_dense_index, map_ids, sum_degrees
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double, greatest, sqrt
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import Query

COSINE_TOLERANCE = 1e-6  # far more than the rounding of a score, or the error of a norm
PAIR_SCORING_COST = 12  # rows that a blocked join sums in the time of scoring one pair


def compute_min_cosine(
    scoring: SimilarityConfig, min_score: float | None, joined_rows: float, config: PlannerConfig
) -> float | None:
    """Return the cosine that `min_score` implies, or None if a prefix filter cannot pay."""
    to_cosine = scoring.metric.least_cosine
    if to_cosine is None or min_score is None or min_score <= 0:
        return None
    min_cosine = min(to_cosine(min_score), 1) - COSINE_TOLERANCE
    is_useful = (
        min_cosine >= config.prefix_min_cosine and joined_rows >= config.prefix_min_join_rows
    )
    return min_cosine if is_useful else None


def find_candidate_pairs(
    workspace: Workspace,
    left_vectors: sa.FromClause,
    right_vectors: sa.FromClause,
    scoring: SimilarityConfig,
    min_cosine: float,
    join_blocks: Sequence[Block],
) -> sa.Table | None:
    """Store the (id, neighbor_id) that may reach `min_cosine`, unless `join_blocks` cost less.

    Features must be indexed from the commonest. Within one table, each unordered pair occurs once.
    """
    config = workspace.planner_config
    inputs = [left_vectors] if left_vectors is right_vectors else [left_vectors, right_vectors]
    with workspace.open_table_scope() as retained_tables:
        prefixes = [
            workspace.store_stage(
                "Compute prefixes", "prefixes", _select_prefixes(vectors, scoring, min_cosine)
            )
            for vectors in inputs
        ]
        ranks = workspace.create_table_as("ranks", _select_prefix_ranks(prefixes))
        sides = [
            workspace.create_table_as("ranked_prefixes", _select_ranked_prefixes(table, ranks))
            for table in prefixes
        ]
        # A pass pairs each entity with those of higher rank, so two tables need two passes.
        passes = list(zip(sides, reversed(sides), strict=True))
        estimates = [_estimate_prefix_join(workspace, lower, higher) for lower, higher in passes]
        pass_blocks = [
            plan_square_blocks(lower, higher, config)
            for lower, higher in zip(estimates, reversed(estimates), strict=True)
        ]
        prefix_rows = sum(block.cost for blocks in pass_blocks for block in blocks)
        if prefix_rows * config.prefix_row_cost > _estimate_join_cost(join_blocks):
            return None
        with log_stage("Join prefixes") as stage:
            ranked_pairs = workspace.create_table(
                "ranked_pairs", {"id": sa.Integer, "neighbor_id": sa.Integer}
            )
            for (lower, higher), blocks in zip(passes, pass_blocks, strict=True):
                query = _select_bounded_pairs(lower, higher, min_cosine, swap=lower is not sides[0])
                workspace.insert_blocks("Joining rare features", ranked_pairs, query, blocks)
            if stage.is_logged:
                stage.row_count = workspace.count_rows(ranked_pairs)
        candidate_pairs = workspace.create_table_as(
            "candidate_pairs", _select_entity_pairs(ranked_pairs, ranks)
        )
        retained_tables.append(candidate_pairs)
    return candidate_pairs


def _estimate_join_cost(blocks: Sequence[Block]) -> float:
    """Estimate the cost of summing and scoring all the pairs of `blocks`, in joined rows."""
    pair_count = sum(
        min(block.cost, (block.last - block.first + 1) * (block.end - block.start + 1))
        for block in blocks
    )
    return sum(block.cost for block in blocks) + PAIR_SCORING_COST * pair_count


def _select_prefixes(vectors: sa.FromClause, scoring: SimilarityConfig, min_cosine: float) -> Query:
    """Select (entity, feature, unit_value, remaining_norm) for each feature of each prefix.

    `remaining_norm` is the norm of the entity's commoner features, with the vector at unit length.
    """
    value = double(1) if scoring.metric.family == "set" else vectors.c.value
    sum_squares = partial(
        sa.func.sum(value * value).over, partition_by=vectors.c.entity, order_by=vectors.c.feature
    )
    rows = sa.select(
        vectors.c.entity,
        vectors.c.feature,
        value.label("value"),
        double(sum_squares(rows=(None, 0))).label("running_squares"),
        double(sum_squares(rows=(None, None))).label("total_squares"),
    ).subquery()
    running_squares, total_squares = rows.c.running_squares, rows.c.total_squares
    remaining_squares = greatest(running_squares - rows.c.value * rows.c.value, 0.0)
    return sa.select(
        rows.c.entity,
        rows.c.feature,
        (rows.c.value / sqrt(total_squares)).label("unit_value"),
        sqrt(remaining_squares / total_squares).label("remaining_norm"),
    ).where(total_squares > 0, running_squares >= total_squares * min_cosine**2)


def _select_prefix_ranks(prefixes: list[sa.Table]) -> Query:
    """Select (entity, rank, suffix_norm), from the prefix that ends at the rarest feature."""
    rows = sa.union_all(*map(sa.select, prefixes)).subquery()
    rank = build_dense_index([sa.func.min(rows.c.feature).desc(), rows.c.entity]).label("rank")
    suffix_norm = sa.func.min(rows.c.remaining_norm).label("suffix_norm")
    return sa.select(rows.c.entity, rank, suffix_norm).group_by(rows.c.entity)


def _select_ranked_prefixes(prefixes: sa.FromClause, ranks: sa.FromClause) -> Query:
    """Select `prefixes` in rank order, with each entity's rank in place of its index."""
    columns = prefixes.c["feature", "unit_value", "remaining_norm"]
    query = sa.select(ranks.c.rank, *columns, ranks.c.suffix_norm).order_by(ranks.c.rank)
    return query.join_from(prefixes, ranks, ranks.c.entity == prefixes.c.entity)


def _estimate_prefix_join(
    workspace: Workspace, left: sa.FromClause, right: sa.FromClause
) -> list[CostEstimate]:
    """Count the rows of `right` that each ranked prefix of `left` joins."""
    query = sum_degrees(left, "rank", "feature", build_degrees(right, "feature"))
    return [CostEstimate(rank, rows, rows) for rank, rows in workspace.fetch_rows(query)]


def _select_bounded_pairs(
    lower: sa.FromClause, higher: sa.FromClause, min_cosine: float, *, swap: bool
) -> Query:
    """Select a block's pairs of ranks whose upper bound on the cosine reaches `min_cosine`.

    The product is complete up to the end of the lower-ranked prefix. The Cauchy–Schwarz inequality
    bounds the remainder. With `swap`, the rank from `higher` comes first.
    """
    left = sa.select(lower).where(is_in_block(lower.c.rank)).subquery("a")
    right = sa.select(higher).where(is_in_right_range(higher.c.rank)).subquery("b")
    prefix_product = sa.func.sum(left.c.unit_value * right.c.unit_value)
    upper_bound = prefix_product + sa.func.min(left.c.suffix_norm * right.c.remaining_norm)
    pair = (right.c.rank, left.c.rank) if swap else (left.c.rank, right.c.rank)
    # COALESCE keeps DuckDB from making the comparison a join condition, which is slower.
    is_ordered = sa.func.coalesce(right.c.rank > left.c.rank, sa.false())
    query = sa.select(*pair).join_from(right, left, left.c.feature == right.c.feature)
    return query.where(is_ordered).group_by(*pair).having(upper_bound >= min_cosine)


def _select_entity_pairs(ranked_pairs: sa.FromClause, ranks: sa.FromClause) -> Query:
    """Select `ranked_pairs` with entity indexes for ranks, ordered by `id`."""
    dictionaries = {"id": ranks, "neighbor_id": ranks}
    query = map_ids(ranked_pairs, dictionaries, "rank", "entity", drop_unknown=True)
    return query.order_by(query.selected_columns.id)
