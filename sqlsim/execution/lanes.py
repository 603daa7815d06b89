"""Sums the pairs of a tile of popular entities side by side, as SIMD lanes do. DuckDB only.

The tile's values become one wide row for each feature, so the join yields one row where it would
have yielded dozens. Integers are packed into words, with each entity in a lane of its own. The row
holds 1, x and x², as far as they are needed, and each sum is those times powers of y.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.execution.blocks import TILE_SIZE
from sqlsim.execution.packing import (
    OVERLAP,
    WORD_BITS,
    BitField,
    SumTerm,
    ValueStatistics,
    build_integer_literal,
    build_sum_columns,
    match_sum_terms,
)
from sqlsim.functions import Expression, double
from sqlsim.metrics import Sums
from sqlsim.query.cte import CTEBuilder, Query

MAX_GROUPED_VALUES = 12  # distinct values, up to which the wide rows are first summed for each y


class LaneLayout(NamedTuple):
    fields: Mapping[int, BitField]  # for each power of x
    terms: Mapping[str, SumTerm]  # for each sum, by name
    groups_by_value: bool  # whether the wide rows are first summed for each y

    @property
    def word_count(self) -> int:
        """The number of words in a wide row."""
        return sum(map(_count_words, self.fields.values()))


def _count_lanes_per_word(field: BitField) -> int:
    return WORD_BITS // field.bits if field.bits else 1


def _count_words(field: BitField) -> int:
    """Count the words that hold `field` for a whole tile."""
    return math.ceil(TILE_SIZE / _count_lanes_per_word(field))


def _build_lane_shift(lane_index: Expression, field: BitField) -> Expression:
    """Build the bit offset of a lane within its word."""
    index_in_word = lane_index % build_integer_literal(_count_lanes_per_word(field))
    return index_in_word * build_integer_literal(field.bits)


def plan_lane_layout(
    sums: Sums, values: ValueStatistics | None, max_overlap: int
) -> LaneLayout | None:
    """Return the layout of a wide row, or None if lanes cannot compute `sums` or would not pay.

    `values` is None unless all values are multiples of a quarter.
    """
    terms = match_sum_terms(sums)
    if not (terms and all(term.powers for term in terms.values())):
        return None
    powers = sorted({power for term in terms.values() for power in term.powers})
    # No term has a degree above 2, so this field holds the sum of any.
    field = values.build_bit_field(2, max_overlap) if values else BitField()
    if sums.is_product:
        count_field = BitField(1, max_overlap.bit_length())
        fields = {power: field if power else count_field for power in powers}
        return LaneLayout(fields, terms, groups_by_value=False)
    if values and values.distinct_count <= MAX_GROUPED_VALUES and _count_lanes_per_word(field) > 1:
        return LaneLayout(dict.fromkeys(powers, field), terms, groups_by_value=True)
    return None


def build_lane_pair_sums(
    ctes: CTEBuilder,
    left: sa.FromClause,
    right: sa.FromClause,
    first_index: Expression,
    layout: LaneLayout,
) -> sa.FromClause:
    """Build the rows of `pairs.build_pair_sums`, where `left` is the tile from `first_index`."""
    wide_rows = ctes.add_cte("wide_rows", _select_wide_rows(ctes, left, layout.fields))
    fields = {name: layout.fields[term.powers[0]] for name, term in layout.terms.items()}
    wide_sums = _build_wide_sums(ctes, wide_rows, right, layout, fields)

    lane_indexes = sa.func.unnest(sa.func.range(build_integer_literal(TILE_SIZE)))
    columns = [sa.cast(lane_indexes, sa.Integer).label("lane_index")]
    for name, field in fields.items():
        word_indexes = (index // _count_lanes_per_word(field) for index in range(TILE_SIZE))
        words = (wide_sums.c[f"{name}_{index}"] for index in word_indexes)
        columns.append(sa.func.unnest(sa.func.list_value(*words)).label(name))
    lane_words = ctes.add_cte("lane_words", sa.select(wide_sums.c.entity, *columns))

    lane_index = lane_words.c.lane_index
    sums = {
        name: field.unpack_value(lane_words.c[name], _build_lane_shift(lane_index, field))
        for name, field in fields.items()
    }
    pair = (lane_index + first_index).label("id"), lane_words.c.entity.label("neighbor_id")
    query = sa.select(*pair, *build_sum_columns(sums))
    return ctes.add_cte("pair_sums", query.where(query.selected_columns[OVERLAP] > 0))


def _build_wide_sums(
    ctes: CTEBuilder,
    wide_rows: sa.FromClause,
    right: sa.FromClause,
    layout: LaneLayout,
    fields: Mapping[str, BitField],
) -> sa.FromClause:
    """Build one row for each `right` entity, with the words that hold each sum of `fields`."""
    _, *words = wide_rows.c
    keys = right.c.entity, right.c.value
    if layout.groups_by_value:  # y then multiplies a few rows for each entity, instead of all
        query = sa.select(*keys, *(sa.func.sum(word).label(word.name) for word in words))
        query = query.group_by(*keys)
    else:
        query = sa.select(*keys, *words)
    query = query.join_from(right, wide_rows, wide_rows.c.feature == right.c.feature)
    joined = ctes.add_cte("joined_rows", query, materialized=False)

    aggregates = []
    for name, term in layout.terms.items():
        assert term.from_powers is not None
        for index in range(_count_words(fields[name])):
            powers = (joined.c[f"w{power}_{index}"] for power in term.powers)
            total = sa.func.sum(term.from_powers(joined.c.value, *powers))
            aggregates.append(total.label(f"{name}_{index}"))
    query = sa.select(joined.c.entity, *aggregates).group_by(joined.c.entity)
    return ctes.add_cte("wide_sums", query)


def _select_wide_rows(
    ctes: CTEBuilder, tile: sa.FromClause, fields: Mapping[int, BitField]
) -> Query:
    """Select a row for each feature of `tile`, with each value shifted into its entity's lane."""
    lane_index = tile.c.entity % build_integer_literal(TILE_SIZE)
    query = sa.select(tile.c.feature)
    for power, field in fields.items():
        scale = sa.cast(build_integer_literal(field.scale), sa.BigInteger)
        factor = scale.bitwise_lshift(_build_lane_shift(lane_index, field))
        value = math.prod([tile.c.value] * power, start=double(factor))
        word_index = lane_index.op("//")(build_integer_literal(_count_lanes_per_word(field)))
        query = query.add_columns(value.label(f"value{power}"), word_index.label(f"word{power}"))
    shifted = ctes.add_cte("shifted_values", query)

    def aggregate_word(power: int, index: int) -> Expression:
        is_in_word = shifted.c[f"word{power}"] == build_integer_literal(index)
        value = sa.case((is_in_word, shifted.c[f"value{power}"]), else_=build_integer_literal(0))
        return sa.func.sum(value, type_=sa.Double).label(f"w{power}_{index}")

    words = (
        aggregate_word(power, index)
        for power, field in fields.items()
        for index in range(_count_words(field))
    )
    return sa.select(shifted.c.feature, *words).group_by(shifted.c.feature)
