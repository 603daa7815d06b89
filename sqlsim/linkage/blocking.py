"""Blocking: finds the candidate pairs, whose number is linear in the number of records.

A set S of a record's values is *rare* if few other rows would share all of them by chance:

    1 + n · Π (frequency − 1) / N  ≤  limit        over the values in S,

with N rows in the reference table and n in the record's partition. The record's keys are its
minimal rare sets of up to three values. A rare surname is thus a key by itself, while "John" and
"Smith" need a town as well. Two records that agree on any rare set share a key. In a small table
the empty set is rare, and all pairs are compared.

Tables that are mostly text, or have few fields, add each record's nearest neighbours by tokens.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import sqlalchemy as sa

from sqlsim.functions import Expression, ratio
from sqlsim.linkage.reference import FeatureTable, Reference
from sqlsim.linkage.text_index import NEIGHBOR_COUNT
from sqlsim.query.cte import CTEBuilder, Query

MIN_RARITY_LIMIT = 3
FREE_PAIR_COUNT = 100_000  # costs too little to be worth avoiding, so small tables get a high limit
MAX_PAIRS_PER_RECORD, TYPICAL_SET_RANK = 8, 4
# For keys of one, two and three values, the number of most selective fields that they draw on.
KEY_FIELD_COUNTS = (16, 8, 6)
SET_INDEX_COUNT = 128  # exceeds the number of field sets


def _get_set_index(key: Expression) -> Expression:
    return key % SET_INDEX_COUNT


class Blocker:
    """Indexes the keys of a reference table."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._workspace = reference, reference.workspace
        self._rarity_limit = max(MIN_RARITY_LIMIT, FREE_PAIR_COUNT // max(reference.row_count, 1))
        self._keys = self._workspace.create_table_as(
            "keys", self._select_keys(reference.right.features)
        )
        self._max_block_sizes, pair_counts = self._compute_max_block_sizes()
        # The number of pairs that agree on each set of several fields whose blocks were cut.
        self.cut_pair_counts = {
            tuple(sorted(field_indexes)): pair_counts[set_index]
            for set_index, field_indexes in enumerate(self._list_field_sets(), start=1)
            if len(field_indexes) > 1 and self._max_block_sizes[set_index] < reference.row_count
        }

    def select_candidates(self, left: FeatureTable) -> Query:
        """Select distinct (left_record, right_record).

        If `left` is the reference table, `left_record` ≤ `right_record`, and a record is paired
        with itself if it stands for identical rows.
        """
        ctes, keys, right = CTEBuilder(), self._keys, self._reference.right
        is_self_join = left is right
        max_size = sa.func.list_extract(
            sa.func.list_value(*self._max_block_sizes), _get_set_index(keys.c.key) + 1
        )
        block_keys = sa.select(keys.c.key).group_by(keys.c.key)
        block_keys = block_keys.having(sa.func.count().between(1 + is_self_join, max_size))
        blocks = ctes.add_cte(
            "blocks", sa.select(keys).where(keys.c.key.in_(block_keys)), materialized=True
        )
        left_keys = blocks.alias() if is_self_join else self._select_keys(left.features).subquery()
        pair = left_keys.c.record.label("left_record"), blocks.c.record.label("right_record")
        queries = [sa.select(*pair).where(left_keys.c.key == blocks.c.key)]
        if is_self_join:
            record = left.features.c.record
            queries[0] = queries[0].where(pair[0] < pair[1])
            queries.append(sa.select(record, record).where(left.features.c.copy_count > 1))
        if left.postings is not None:
            queries.append(self._select_text_neighbors(ctes, left))
        return ctes.build_query(sa.select(sa.union_all(*queries).subquery()).distinct())

    def _select_keys(self, features: sa.Table) -> Query:
        """Select (record, key). A key is a hash of the partition and values, and a set index."""
        values = [features.c[f"value_{i}"] for i in range(len(self._reference.statistics))]
        row_count = max(self._reference.row_count, 1)
        hashed = sa.select(
            features.c.record,
            features.c.partition_size,
            sa.func.hash(features.c.partition).label("partition"),
            *(sa.func.hash(value).label(f"hash_{index}") for index, value in enumerate(values)),
            *(
                ratio(features.c[f"frequency_{index}"] - 1, float(row_count)).label(
                    f"share_{index}"
                )
                for index in range(len(values))
            ),
        ).subquery()

        def is_rare(field_indexes: Sequence[int]) -> Expression:
            chance_count: Expression = hashed.c.partition_size
            for index in field_indexes:
                chance_count *= hashed.c[f"share_{index}"]
            return chance_count <= self._rarity_limit - 1

        def build_key(set_index: int, field_indexes: Sequence[int]) -> Expression:
            hashes = (hashed.c[f"hash_{index}"] for index in field_indexes)
            value_hash = sa.cast(
                sa.func.hash(hashed.c.partition, *hashes).op(">>")(8), sa.BigInteger
            )
            return value_hash * SET_INDEX_COUNT + set_index

        keys = [build_key(0, range(len(values)))]  # identical records, however common their values
        for set_index, field_indexes in enumerate(self._list_field_sets(), start=1):
            subsets = combinations(field_indexes, len(field_indexes) - 1) if field_indexes else ()
            is_minimal = sa.and_(is_rare(field_indexes), *(~is_rare(subset) for subset in subsets))
            keys.append(sa.case((is_minimal, build_key(set_index, field_indexes))))
        key = sa.func.unnest(sa.func.list_value(*keys)).label("key")
        all_keys = sa.select(hashed.c.record, key).subquery()
        return sa.select(all_keys).where(all_keys.c.key.is_not(None))

    def _list_field_sets(self) -> Iterator[tuple[int, ...]]:
        statistics = self._reference.statistics
        by_selectivity = sorted(
            (index for index, field in enumerate(statistics) if field.row_count),
            key=lambda index: statistics[index].mean_frequency / statistics[index].row_count,
        )
        yield ()
        for size, field_count in enumerate(KEY_FIELD_COUNTS, start=1):
            yield from combinations(by_selectivity[:field_count], size)

    def _compute_max_block_sizes(self) -> tuple[list[int], list[int]]:
        """Return each field set's greatest block size within a budget, and its uncut pair count.

        Blocks can be far larger than chance predicts. Dependent fields, such as town and postcode,
        enlarge those of a few field sets, and are cut. Large groups of duplicates enlarge those of
        most sets, so the budget follows the number of pairs of a typical large set.
        """
        key, row_count = self._keys.c.key, self._reference.row_count
        blocks = sa.select(_get_set_index(key).label("set_index"), sa.func.count().label("size"))
        sizes = blocks.group_by(key).having(sa.func.count() > 1).subquery().c
        pair_count = sa.func.sum(sizes.size * (sizes.size - 1) // 2)
        histogram = sorted(
            self._workspace.fetch_rows(sa.select(*sizes, pair_count).group_by(*sizes))
        )
        totals = [0] * SET_INDEX_COUNT
        for set_index, _, count in histogram:
            totals[set_index] += count
        typical_total = min(sorted(totals)[-TYPICAL_SET_RANK], MAX_PAIRS_PER_RECORD * row_count)
        budgets = [max(FREE_PAIR_COUNT, row_count, 2 * typical_total)] * SET_INDEX_COUNT
        max_sizes = [row_count] * SET_INDEX_COUNT
        for set_index, size, count in histogram:
            budgets[set_index] -= count
            if budgets[set_index] < 0:
                max_sizes[set_index] = min(max_sizes[set_index], max(size - 1, self._rarity_limit))
        return max_sizes, totals

    def _select_text_neighbors(self, ctes: CTEBuilder, left: FeatureTable) -> Query:
        right, text_index = self._reference.right, self._reference.text_index
        assert text_index is not None
        assert left.postings is not None
        overlaps = text_index.select_neighbors(ctes, left.postings).c
        sort_key = overlaps.weight * 2**31 - overlaps.right_record
        best = sa.func.unnest(
            sa.func.max_by(overlaps.right_record, sort_key, NEIGHBOR_COUNT + (left is right))
        )
        nearest = sa.select(overlaps.left_record, best.label("right_record"))
        if right.table.is_partitioned:
            left_rows, right_rows = left.features.alias().c, right.features.alias().c
            nearest = nearest.where(
                left_rows.record == overlaps.left_record,
                right_rows.record == overlaps.right_record,
                left_rows.partition == right_rows.partition,
            )
        pair = ctes.add_cte("text_neighbors", nearest.group_by(overlaps.left_record)).c
        if left is not right:
            return sa.select(*pair)
        return sa.select(sa.func.least(*pair), sa.func.greatest(*pair)).where(pair[0] != pair[1])
