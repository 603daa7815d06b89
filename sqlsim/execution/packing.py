"""Packs several integers into one double, which holds 53 bits exactly. That double is a *word*.

With star ratings a sum needs about 17 bits, so three fit in a word. A build spends its time on its
groups, and each aggregate that is saved makes every group smaller. Here the fields of a word are
different sums of one pair. In `lanes.py` they are the same sum of different pairs.
"""

from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.functions import Expression, absolute, double, floor
from sqlsim.metrics import Sums
from sqlsim.query.cte import CTEBuilder, Query

WORD_BITS = 53
OVERLAP = "overlap"


class SumTerm(NamedTuple):
    """A polynomial term in x and y that a formula may sum.

    For lanes, `from_powers` computes the term from y and from the `powers` of x.
    """

    degree: int
    powers: tuple[int, ...] = ()
    from_powers: Callable[..., Expression] | None = None


_X, _Y = Sums.x, Sums.y
_PACKABLE_TERMS = [
    (_X, SumTerm(1, (1,), lambda y, x: x)),
    (_X * _X, SumTerm(2, (2,), lambda y, xx: xx)),
    (_Y, SumTerm(1, (0,), lambda y, one: one * y)),
    (_Y * _Y, SumTerm(2, (0,), lambda y, one: one * y * y)),
    (_X * _Y, SumTerm(2, (1,), lambda y, x: x * y)),
    # In this order of operations, no intermediate value overflows a word.
    (
        (_X - _Y) * (_X - _Y),
        SumTerm(2, (0, 1, 2), lambda y, one, x, xx: xx - x * y + (one * y - x) * y),
    ),
    (absolute(_X - _Y), SumTerm(1)),
]


def match_sum_terms(sums: Sums) -> dict[str, SumTerm]:
    """Return the term of the overlap and of each sum, or nothing if any sum cannot be packed."""
    terms = {
        name: term
        for name, expression in sums.terms.items()
        for pattern, term in _PACKABLE_TERMS
        if expression.compare(pattern)
    }
    if sums.windows or terms.keys() != sums.aggregates.keys():
        return {}
    return {OVERLAP: SumTerm(0, (0,), lambda y, one: one), **terms}


class BitField(NamedTuple):
    """Holds a sum times `scale` as an integer of `bits` bits. With 0 bits, it is a whole double."""

    scale: int = 1
    bits: int = 0

    def unpack_value(self, word: Expression, shift: Expression | int) -> Expression:
        """Extract the sum from the field that starts at bit `shift` of `word`."""
        if not self.bits:
            return double(word)
        shifted = sa.cast(word, sa.BigInteger).bitwise_rshift(shift)
        value = double(shifted.bitwise_and(build_integer_literal((1 << self.bits) - 1)))
        return value if self.scale == 1 else value * (1 / self.scale)


class ValueStatistics(NamedTuple):
    """The statistics of values that are all multiples of a quarter."""

    distinct_count: int
    minimum: float
    maximum: float
    denominator: int  # the least of 1, 2 and 4 whose product with every value is an integer

    def build_bit_field(self, degree: int, max_overlap: int) -> BitField:
        """Return a field that holds the sum of up to `max_overlap` terms of this `degree`."""
        scale = self.denominator**degree
        bits = (int(max(self.maximum, 1) ** degree * scale) * max_overlap).bit_length()
        is_unsigned = self.minimum >= 0 or degree == 0
        return BitField(scale, bits) if is_unsigned and bits <= WORD_BITS else BitField()


def select_value_statistics(vectors: sa.FromClause) -> Query:
    """Select the row of `ValueStatistics` for `vectors`."""
    value = sa.select(vectors.c.value).distinct().subquery().c.value
    cases = ((value * factor == floor(value * factor), factor) for factor in (1, 2))
    denominator = sa.func.max(sa.case(*cases, else_=4))
    return sa.select(sa.func.count(), sa.func.min(value), sa.func.max(value), denominator)


type PackedWord = dict[str, tuple[BitField, int]]  # the field and the shift of each sum, by name
type PackedLayout = tuple[PackedWord, ...]


def plan_packed_layout(sums: Sums, values: ValueStatistics, max_overlap: int) -> PackedLayout:
    """Assign the sums to words, first fit by decreasing size. Return () if one cannot fit."""
    fields = {
        name: values.build_bit_field(term.degree, max_overlap)
        for name, term in match_sum_terms(sums).items()
    }
    if not all(field.bits for field in fields.values()):
        return ()
    words: list[PackedWord] = [{} for _ in fields]
    used_bits = [0] * len(fields)
    for name, field in sorted(fields.items(), key=lambda item: -item[1].bits):
        index = next(i for i, bits in enumerate(used_bits) if bits + field.bits <= WORD_BITS)
        words[index][name] = field, used_bits[index]
        used_bits[index] += field.bits
    return tuple(word for word in words if word)


def build_packed_pair_sums(
    ctes: CTEBuilder, shared: sa.FromClause, sums: Sums, layout: PackedLayout
) -> sa.FromClause:
    """Build the rows of `pairs.build_pair_sums`, with one aggregate for each word of `layout`."""

    def shift_term(name: str, field: BitField, shift: int) -> Expression:
        factor = double(field.scale << shift)
        return factor if name == OVERLAP else double(sums.terms[name]) * factor

    def aggregate_word(word: PackedWord) -> Expression:
        first_term, *other_terms = (shift_term(name, *word[name]) for name in word)
        return sa.cast(sa.func.sum(sum(other_terms, first_term)), sa.BigInteger)

    aggregates = (aggregate_word(word).label(f"w{index}") for index, word in enumerate(layout))
    query = sa.select(shared.c.id, shared.c.neighbor_id, *aggregates)
    packed = ctes.add_cte("packed_sums", query.group_by(shared.c.neighbor_id, shared.c.id))
    unpacked_sums = {
        name: field.unpack_value(packed.c[f"w{index}"], shift)
        for index, word in enumerate(layout)
        for name, (field, shift) in word.items()
    }
    query = sa.select(packed.c.id, packed.c.neighbor_id, *build_sum_columns(unpacked_sums))
    return ctes.add_cte("pair_sums", query)


def build_sum_columns(sums: dict[str, Expression]) -> list[Expression]:
    """Label the unpacked `sums` with their names, and cast the overlap to an integer."""
    overlap = {OVERLAP: sa.cast(sums[OVERLAP], sa.BigInteger)}
    return [value.label(name) for name, value in (sums | overlap).items()]


def build_integer_literal(number: int) -> Expression:
    """Inline `number` in the statement, which would otherwise have a hundred parameters."""
    return sa.literal_column(str(number), sa.BigInteger)
