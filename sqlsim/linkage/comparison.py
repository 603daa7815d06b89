"""Compares the two values of each field, giving a level of agreement and an adjustment.

The model has one weight for each level. The adjustment, in bits, refines it for the pair:

- For equal or nearly equal values it is log₂(mean frequency / this value's frequency), so a shared
  rare surname counts for more than a shared common one.
- For a cosine it is linear within the level, so of two candidates the nearer one is preferred.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from sqlsim.functions import Expression, absolute, double, greatest, least, ratio
from sqlsim.linkage.reference import FeatureTable, Reference
from sqlsim.linkage.text_index import build_cosine
from sqlsim.query.cte import Query
from sqlsim.records.field_types import FieldType, build_similarity, compare_characters

type Method = FieldType | Literal["tokens", "identifier"]

TEXTUAL_METHODS: dict[FieldType, Method] = {"text": "tokens", "code": "identifier"}

COSINE_SLOPE = 20  # bits for a difference of 1 in cosine
COSINE_THRESHOLDS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)


@dataclass(frozen=True)
class Level:
    """`prior` is the share of true pairs that is assumed to be at this level before fitting."""

    name: str
    prior: float
    is_agreement: bool = True


# From the strongest agreement. A pair is at the first level whose condition holds.
LEVELS: dict[Method, Sequence[Level]] = {
    "name": (
        Level("equal", 0.7),
        Level("one edit", 0.12),
        Level("similar", 0.05),
        Level("swapped", 0.03),
        Level("slightly similar", 0.03, False),
        Level("different", 0.07, False),
    ),
    "text": (
        Level("equal", 0.6),
        Level("one edit", 0.15),
        Level("similar", 0.1),
        Level("swapped", 0.02),
        Level("slightly similar", 0.05, False),
        Level("different", 0.08, False),
    ),
    "code": (
        Level("equal", 0.72),
        Level("one edit", 0.12),
        Level("similar", 0.06),
        Level("slightly similar", 0.02, False),
        Level("different", 0.08, False),
    ),
    # Neighbouring model numbers are different products, not typos.
    "identifier": (
        Level("equal", 0.72),
        Level("in the other's text", 0.12),
        Level("contained", 0.05),
        Level("similar", 0.03, False),
        Level("different", 0.08, False),
    ),
    "date": (
        Level("equal", 0.78),
        Level("one edit", 0.12),
        Level("two edits", 0.03, False),
        Level("different", 0.07, False),
    ),
    "number": (
        Level("equal", 0.5),
        Level("within 5%", 0.15),
        Level("within 20%", 0.15),
        Level("within 50%", 0.12),
        Level("different", 0.08, False),
    ),
    "category": (Level("equal", 0.88), Level("overlapping", 0.02), Level("different", 0.1, False)),
    "tokens": (
        Level("equal", 0.04),
        *(
            Level(f"cosine ≥ {threshold}", prior, threshold >= 0.5)
            for threshold, prior in zip(
                COSINE_THRESHOLDS, (0.1, 0.15, 0.18, 0.18, 0.15, 0.1, 0.06, 0.03), strict=True
            )
        ),
        Level("different", 0.01, False),
    ),
}


def get_methods(reference: Reference) -> list[Method]:
    """A field's method is its type, except for the text and codes of a table of mostly text."""
    types = [field.type for field in reference.right.table.fields]
    return [
        TEXTUAL_METHODS.get(kind, kind) if reference.tokenized_fields else kind for kind in types
    ]


def select_comparisons(reference: Reference, left: FeatureTable, pairs: sa.FromClause) -> Query:
    """Select the columns of `pairs`, and `level_i` and `adjustment_i` for each field.

    `pairs` has `left_record` and `right_record`. The level is NULL if a value is missing.
    """
    methods = get_methods(reference)
    left_rows, right_rows = left.features.alias(), reference.right.features.alias()
    # Each stage is a projection of its own, since DuckDB repeats an expression inside a CASE.
    measures = (
        measure.label(f"{name}_{index}")
        for index in range(len(methods))
        for name, measure in _build_measures(methods, index, left_rows, right_rows).items()
    )
    measured = (
        sa.select(pairs, *measures)
        .join_from(pairs, left_rows, left_rows.c.record == pairs.c.left_record)
        .join(right_rows, right_rows.c.record == pairs.c.right_record)
        .subquery()
    )
    levels = (
        sa.cast(_build_level(method, measured, index), sa.SmallInteger).label(f"level_{index}")
        for index, method in enumerate(methods)
    )
    levelled = sa.select(measured, *levels).subquery()

    columns: list[Expression] = [levelled.c[column.name] for column in pairs.c]
    for index, method in enumerate(methods):
        level = levelled.c[f"level_{index}"]
        if method == "tokens":
            midpoint = 1.05 - 0.1 * double(level)
            offset = greatest(levelled.c[f"similarity_{index}"], 0.1) - midpoint
            adjustment = sa.case((level > 0, COSINE_SLOPE * offset), else_=0.0)
        else:
            mean_frequency = double(reference.statistics[index].mean_frequency)
            rarity = sa.func.log2(ratio(mean_frequency, levelled.c[f"frequency_{index}"]))
            last_level = 1 if method in ("name", "text") else 0  # a typo resembles its original
            adjustment = sa.case((level <= last_level, rarity), else_=0.0)
        columns += level, sa.cast(adjustment, sa.REAL).label(f"adjustment_{index}")
    return sa.select(*columns)


def _build_measures(
    methods: Sequence[Method], index: int, left_rows: sa.FromClause, right_rows: sa.FromClause
) -> dict[str, Expression]:
    """Return what the level of a field depends on. `is_misplaced` means that one row has the
    value in another field.
    """
    method = methods[index]
    left, right = (rows.c[f"value_{index}"] for rows in (left_rows, right_rows))
    frequency = greatest(*(rows.c[f"frequency_{index}"] for rows in (left_rows, right_rows)))
    measures: dict[str, Expression] = {"left": left, "right": right, "frequency": frequency}
    if method == "tokens":
        measures["similarity"] = sa.case(
            (left != right, build_cosine(left_rows, right_rows, index))
        )
    elif method in ("name", "text", "code", "identifier"):
        measures["similarity"] = sa.case((left != right, build_similarity("name", left, right)))
    crossings = ((left, right_rows), (right, left_rows))
    if method in ("name", "text"):
        others = [other for other, kind in enumerate(methods) if kind == method and other != index]
        tests = (value == rows.c[f"value_{other}"] for value, rows in crossings for other in others)
        measures["is_misplaced"] = sa.or_(sa.false(), *tests)
    elif method == "identifier":
        measures["is_misplaced"] = sa.or_(
            *(_contains(rows.c.compact_text, value, min_length=4) for value, rows in crossings)
        )
    return measures


def _contains(text: Expression, part: Expression, min_length: Expression | int) -> Expression:
    return (sa.func.strlen(part) >= min_length) & sa.func.contains(text, part)


def _build_level(method: Method, measured: sa.FromClause, index: int) -> Expression:
    left, right = measured.c[f"left_{index}"], measured.c[f"right_{index}"]
    similarity = measured.c.get(f"similarity_{index}", sa.null())
    is_misplaced = measured.c.get(f"is_misplaced_{index}", sa.false())
    conditions = [left == right, *_build_conditions(method, left, right, similarity, is_misplaced)]
    cases = [(condition, level) for level, condition in enumerate([*conditions, left != right])]
    return sa.case(*cases)


def _build_conditions(
    method: Method,
    left: Expression,
    right: Expression,
    similarity: Expression,
    is_misplaced: Expression,
) -> list[Expression]:
    """Return the conditions of the levels between "equal" and "different".

    `similarity` is the cosine for tokens, and Jaro–Winkler for other strings.
    """
    lengths = sa.func.length(left), sa.func.length(right)
    shorter, longer = least(*lengths), greatest(*lengths)
    edit_count = compare_characters(sa.func.levenshtein, left, right)
    # Levenshtein counts a transposition as two edits, and Damerau's distance is 8 times slower.
    is_permuted = _require(shorter == longer, compare_characters(sa.func.jaccard, left, right) == 1)
    is_one_edit = _require(
        (similarity >= 0.75) & (longer - shorter <= 1) & (longer >= 3),
        edit_count <= sa.case((is_permuted, 2), else_=1),
    )
    sorted_words = [sa.func.list_sort(sa.func.string_split(side, " ")) for side in (left, right)]
    has_swapped_words = _require(
        (shorter == longer) & sa.func.contains(left, " "), sorted_words[0] == sorted_words[1]
    )

    def is_contained(min_length: Expression | int) -> Expression:
        return _contains(left, right, min_length) | _contains(right, left, min_length)

    def is_within(edit_share: float) -> Expression:
        return _require(similarity >= 0.8, edit_count <= edit_share * longer)

    match method:
        case "name":
            is_prefix = sa.func.starts_with(left, right) | sa.func.starts_with(right, left)
            is_similar = (similarity >= 0.88) | is_prefix
            return [is_one_edit, is_similar, is_misplaced | has_swapped_words, similarity >= 0.78]
        case "text":
            is_similar = is_within(0.25) | is_contained(0.5 * longer)
            return [is_one_edit, is_similar, is_misplaced | has_swapped_words, similarity >= 0.8]
        case "code":
            return [is_one_edit, is_within(0.2) | is_contained(5), similarity >= 0.85]
        case "identifier":
            return [is_misplaced, is_contained(4), similarity >= 0.85]
        case "tokens":
            return [similarity >= threshold for threshold in COSINE_THRESHOLDS]
        case "date":
            mismatch_count = sa.case(
                (shorter == longer, sa.func.hamming(left, right)), else_=edit_count
            )
            parts = (sa.func.substr(left, *span) for span in ((1, 4), (7, 2), (5, 2)))
            has_swapped_day = _require(mismatch_count <= 4, sa.func.concat(*parts) == right)
            is_one_edit = (mismatch_count == 1) | _require(mismatch_count == 2, is_permuted)
            return [is_one_edit | has_swapped_day, mismatch_count == 2]
        case "number":
            gap = ratio(absolute(left - right), greatest(absolute(left), absolute(right)))
            return [gap <= 0.05, gap <= 0.2, gap <= 0.5]
        case "category":
            return [build_similarity(method, left, right) >= 0.5]


def _require(precondition: Expression, condition: Expression) -> Expression:
    """Like AND, but DuckDB evaluates the costly `condition` only where `precondition` holds."""
    return sa.case((precondition, condition), else_=sa.false())
