"""Gower's similarity of records, as statements over an index of their normalized fields.

Text fields are tf-idf vectors, whose weighted cosines are summed in one join of their postings.
Every other field is a function of two values, which is evaluated for each pair of rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from sqlsim.functions import Expression, double
from sqlsim.metrics import SimilarityConfig
from sqlsim.metrics.gower import gower
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.pairs import apply_shrinkage
from sqlsim.records.field_index import RANGED_TYPES, FieldIndex, FieldRows
from sqlsim.records.field_types import build_similarity


def resolve_min_overlap(scoring: SimilarityConfig, field_count: int) -> SimilarityConfig:
    """Return `scoring` with a `min_overlap` that defaults to more than half of `field_count`."""
    is_default = scoring.min_overlap is None
    return replace(scoring, min_overlap=field_count // 2 + 1) if is_default else scoring


def filter_rows(ctes: CTEBuilder, rows: FieldRows, *conditions: Expression) -> FieldRows:
    """Add the `rows` that meet the `conditions`, which read `rows.values`."""
    values = ctes.add_cte("selected_values", sa.select(rows.values).where(*conditions))
    if rows.postings is None:
        return FieldRows(values, None)
    is_selected = rows.postings.c.entity.in_(sa.select(values.c.entity))
    postings = ctes.add_cte("selected_postings", sa.select(rows.postings).where(is_selected))
    return FieldRows(values, postings)


def _build_value_similarity(
    index: FieldIndex, position: int, left: FieldRows, right: FieldRows
) -> Expression:
    """Return the similarity of a field that is not text, or NULL if either value is missing."""
    field_type = index.fields[position].type
    return build_similarity(
        "number" if field_type in RANGED_TYPES else field_type,
        left.get_value(position),
        right.get_value(position),
        index.ranges.get(position, 0.0),
    )


def _has_both_values(position: int, left: FieldRows, right: FieldRows) -> Expression:
    return left.get_value(position).is_not(None) & right.get_value(position).is_not(None)


def _clip_to_one(similarity: Expression) -> Expression:
    """Remove the rounding error by which a cosine can exceed 1. NULL gives 1."""
    return sa.func.least(similarity, 1.0, type_=sa.Double)


def _alias_rows(rows: FieldRows) -> FieldRows:
    return FieldRows(rows.values.alias(), None if rows.postings is None else rows.postings.alias())


def build_scores(
    ctes: CTEBuilder,
    index: FieldIndex,
    scoring: SimilarityConfig,
    left: FieldRows,
    right: FieldRows,
    *,
    is_triangular: bool = False,
) -> sa.FromClause:
    """Add (id, neighbor_id, score, overlap) for each pair of a `left` and a `right` row.

    `left` should be the smaller. The score is NULL below `min_overlap`. With `is_triangular`,
    only the pairs whose left entity is at most the right one are scored.
    """
    left, right = _alias_rows(left), _alias_rows(right)

    def build_pair_condition(left_rows: sa.FromClause, right_rows: sa.FromClause) -> Expression:
        condition: Expression = sa.true()
        if index.is_partitioned:
            condition &= left_rows.c.partition == right_rows.c.partition
        return (
            condition & (left_rows.c.entity <= right_rows.c.entity) if is_triangular else condition
        )

    pairs = right.values.join(left.values, build_pair_condition(left.values, right.values))
    terms = [
        weight * _build_value_similarity(index, position, left, right)
        for position, weight in enumerate(map(double, index.weights))
        if position not in index.token_statistics
    ]
    if left.postings is not None and right.postings is not None:
        text_weights = {
            position: double(index.weights[position]) for position in index.token_statistics
        }
        product = sa.case(text_weights, value=left.postings.c.field) * left.postings.c.value
        keys = left.postings.c.entity, right.postings.c.entity
        query = sa.select(
            keys[0].label("left_entity"),
            keys[1].label("right_entity"),
            sa.func.sum(product * right.postings.c.value).label("total"),
        ).join_from(
            right.postings,
            left.postings,
            _is_same_token(left.postings, right.postings)
            & build_pair_condition(left.postings, right.postings),
        )
        cosines = ctes.add_cte("weighted_cosines", query.group_by(*keys))
        pairs = pairs.outerjoin(
            cosines,
            (cosines.c.left_entity == left.values.c.entity)
            & (cosines.c.right_entity == right.values.c.entity),
        )
        terms.append(cosines.c.total)

    presences = [
        sa.cast(_has_both_values(position, left, right), sa.Integer)
        for position in range(len(index.fields))
    ]
    weights = [
        double(weight) * presence for weight, presence in zip(index.weights, presences, strict=True)
    ]
    sums = ctes.add_cte(
        "field_sums",
        sa.select(
            left.values.c.id,
            right.values.c.id.label("neighbor_id"),
            _add_terms([sa.func.coalesce(term, 0.0) for term in terms]).label("similarity_sum"),
            _add_terms(weights).label("weight_sum"),
            sa.cast(_add_terms(presences), sa.BigInteger).label("overlap"),
        ).select_from(pairs),
        materialized=True,  # or a filter on the score would compute each similarity again
    )
    mean = _clip_to_one(gower(sums.c.similarity_sum, sums.c.weight_sum))
    is_defined = sums.c.overlap >= scoring.effective_min_overlap
    score = double(sa.case((is_defined, apply_shrinkage(mean, sums.c.overlap, scoring))))
    return ctes.add_cte(
        "scores", sa.select(sums.c.id, sums.c.neighbor_id, score.label("score"), sums.c.overlap)
    )


def _is_same_token(left: sa.FromClause, right: sa.FromClause) -> Expression:
    return (left.c.field == right.c.field) & (left.c.feature == right.c.feature)


def _add_terms(terms: Sequence[Expression]) -> Expression:
    """Sum `terms` as a balanced tree, so that hundreds of fields nest only a few levels deep."""
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    return sa.func.add(_add_terms(terms[:middle]), _add_terms(terms[middle:]), type_=sa.Double)


def select_field_similarities(index: FieldIndex, pairs: sa.FromClause) -> Query:
    """Select (left_entity, right_entity, similarity_0, similarity_1, …) for distinct `pairs`.

    `pairs` has the first two columns. A similarity is NULL if either row lacks the field.
    """
    left, right = _alias_rows(index.rows), _alias_rows(index.rows)
    keys = pairs.c.left_entity, pairs.c.right_entity
    rows = pairs.join(left.values, left.values.c.entity == keys[0])
    rows = rows.join(right.values, right.values.c.entity == keys[1])
    text_similarities = {}
    if left.postings is not None and right.postings is not None:
        product = left.postings.c.value * right.postings.c.value
        sums = (
            sa.func.sum(product)
            .filter(left.postings.c.field == position)
            .label(f"cosine_{position}")
            for position in index.token_statistics
        )
        cosines = (
            sa.select(*keys, *sums)
            .join_from(pairs, left.postings, left.postings.c.entity == keys[0])
            .join(
                right.postings,
                (right.postings.c.entity == keys[1])
                & _is_same_token(left.postings, right.postings),
            )
            .group_by(*keys)
            .subquery()
        )
        rows = rows.outerjoin(
            cosines, (cosines.c.left_entity == keys[0]) & (cosines.c.right_entity == keys[1])
        )
        for position in index.token_statistics:
            cosine = _clip_to_one(sa.func.coalesce(cosines.c[f"cosine_{position}"], 0.0))
            text_similarities[position] = sa.case((_has_both_values(position, left, right), cosine))
    similarities = (
        text_similarities[position]
        if position in text_similarities
        else _build_value_similarity(index, position, left, right)
        for position in range(len(index.fields))
    )
    labelled = (double(value).label(f"similarity_{n}") for n, value in enumerate(similarities))
    return sa.select(*keys, *labelled).select_from(rows)
