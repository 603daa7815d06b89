"""Pair sums for dense vectors, from one array for each entity and with no join. DuckDB only."""

from collections.abc import Callable

import sqlalchemy as sa

from sqlsim.functions import Expression, net, sqrt
from sqlsim.metrics import SimilarityConfig, Sums
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns

type Columns = sa.ColumnCollection[str, Expression]

_X, _Y = Sums.x, Sums.y
_ARRAY_FUNCTIONS: list[tuple[Expression, Callable[[Columns, Columns], Expression]]] = [
    (_X, lambda a, b: a.total),
    (_Y, lambda a, b: b.total),
    (_X * _X, lambda a, b: a.squares),
    (_Y * _Y, lambda a, b: b.squares),
    (_X * _Y, lambda a, b: _build_inner_product(a.vector, b.vector)),
    ((_X - _Y) * (_X - _Y), lambda a, b: sa.func.pow(sa.func.list_distance(a.vector, b.vector), 2)),
]


def _build_inner_product(a: Expression, b: Expression) -> Expression:
    return sa.func.list_inner_product(a, b, type_=sa.Double)


def _find_array_functions(sums: Sums) -> dict[str, Callable[[Columns, Columns], Expression]]:
    """Return, by the sum's name, the array function of each term that has one."""
    return {
        name: build_sum
        for name, term in sums.terms.items()
        for supported_term, build_sum in _ARRAY_FUNCTIONS
        if term.compare(supported_term)
    }


def can_sum(sums: Sums) -> bool:
    """Whether DuckDB has an array function for each sum that a formula needs."""
    return (
        bool(sums.terms)
        and not sums.windows
        and _find_array_functions(sums).keys() == sums.aggregates.keys()
    )


def can_score(scoring: SimilarityConfig) -> bool:
    """Whether the formula can be computed from stored arrays, without transforming their values."""
    sums, metric, available_sums = scoring.sums, scoring.metric, Sums()
    _ = available_sums.squares  # reading the property registers the one total that arrays provide
    has_totals = all(
        name in available_sums.entity_totals and total.compare(available_sums.entity_totals[name])
        for name, total in sums.entity_totals.items()
    )
    transforms_values = metric.values or metric.shift_invariant or scoring.max_frequency
    is_supported = not (transforms_values or sums.counts_features) and metric.family != "set"
    return can_sum(sums) and has_totals and is_supported


def aggregate_into_arrays(vectors: sa.FromClause, *, subtract_minimum: bool = False) -> Query:
    """Select (entity, vector) from (entity, feature, value). Each entity has every feature."""
    if subtract_minimum:  # so that the sums of a correlation do not cancel
        minimum = sa.func.min(vectors.c.value).over(partition_by=vectors.c.entity)
        vectors = select_with_columns(vectors, value=vectors.c.value - minimum).subquery()
    vector = sa.func.list(vectors.c.value).aggregate_order_by(vectors.c.feature)
    return sa.select(vectors.c.entity, vector.label("vector")).group_by(vectors.c.entity)


def add_array_totals(arrays: sa.FromClause) -> Query:
    """Add the `length`, `total` and `squares` of each (entity, vector)."""
    vector = arrays.c.vector
    total = sa.func.list_sum(vector, type_=sa.Double)
    squares = arrays.c.squares if "squares" in arrays.c else _build_inner_product(vector, vector)
    return select_with_columns(arrays, length=sa.func.len(vector), total=total, squares=squares)


def build_array_pair_sums(
    ctes: CTEBuilder, left: sa.FromClause, right: sa.FromClause, scoring: SimilarityConfig
) -> sa.FromClause:
    """Build the rows of `pairs.build_pair_sums`, with both squared norms as `xx` and `yy`.

    `left` and `right` are results of `add_array_totals`.
    """
    a, b = left.alias("a"), right.alias("b")
    sums = (
        build_sum(a.c, b.c).label(name)
        for name, build_sum in _find_array_functions(scoring.sums).items()
    )
    query = sa.select(
        a.c.entity.label("id"),
        b.c.entity.label("neighbor_id"),
        a.c.length.label("overlap"),
        a.c.squares.label("xx"),
        b.c.squares.label("yy"),
        *sums,
    )
    rows = ctes.add_cte("array_sums", query.join_from(b, a, sa.true()))
    if not scoring.may_cancel:
        return rows
    max_absolute_sum = sqrt(rows.c.xx) * sqrt(rows.c.yy)  # by Cauchy–Schwarz
    product = net(rows.c.sum_xy, max_absolute_sum, rows.c.overlap)
    return ctes.add_cte("pair_sums", select_with_columns(rows, sum_xy=product))


def build_array_scores(
    ctes: CTEBuilder, left: sa.FromClause, right: sa.FromClause, scoring: SimilarityConfig
) -> sa.FromClause:
    """Build (id, neighbor_id, score, overlap) for two sets of arrays. Requires `can_score`."""
    left, right = (
        ctes.add_cte("array_totals", add_array_totals(arrays)) for arrays in (left, right)
    )
    pair_sums = build_array_pair_sums(ctes, left, right, scoring)
    statistics = select_with_columns(
        pair_sums, x_total_squares=pair_sums.c.xx, y_total_squares=pair_sums.c.yy
    )
    return pairs.apply_formula(ctes, ctes.add_cte("pair_statistics", statistics), scoring)
