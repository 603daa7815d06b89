"""Pair sums and scores: a self-join on feature, grouped by pair, then the metric's formula."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.functions import Expression, absolute, double, floor, greatest, least, net_sum, ratio
from sqlsim.metrics import SimilarityConfig, Sums
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns, substitute_columns

# Takes the id columns of two entities, and returns whether to join them.
PairPredicate = Callable[[Expression, Expression], sa.ColumnElement[bool]]

# Where n·Σx² and (Σx)² agree to four digits, their difference may lack the nine we rank on.
CANCELLATION_RATIO = 1e-4
MAX_FINITE_DOUBLE = 1e308
ROUNDING_RESIDUE = 1e-14  # a cosine or correlation this close to 0 is rounding error

# The id of the left entity in a statement that has only one.
QUERY_ENTITY_ID = sa.cast(sa.literal_column("0"), sa.Integer)


class EntityTotals(NamedTuple):
    """The totals of each side's whole vectors, and the number of distinct features."""

    left: sa.FromClause
    right: sa.FromClause
    features: Expression | int


def build_shared_features(
    ctes: CTEBuilder,
    left: sa.FromClause,
    right: sa.FromClause,
    predicate: PairPredicate | None = None,
) -> sa.FromClause:
    """Add `join_on_feature` as an inlined CTE."""
    return ctes.add_cte("shared", join_on_feature(left, right, predicate), materialized=False)


def join_on_feature(
    left: sa.FromClause, right: sa.FromClause, predicate: PairPredicate | None
) -> Query:
    """Select (id, neighbor_id, feature, x, y) for each feature that two entities share."""
    a, b = left.alias("a"), right.alias("b")
    query = sa.select(
        a.c.entity.label("id"),
        b.c.entity.label("neighbor_id"),
        a.c.feature,
        a.c.value.label("x"),
        b.c.value.label("y"),
    ).join_from(b, a, a.c.feature == b.c.feature)
    return query if predicate is None else query.where(predicate(a.c.entity, b.c.entity))


def build_pair_sums(
    ctes: CTEBuilder,
    shared: sa.FromClause,
    scoring: SimilarityConfig,
    *,
    exact: bool = False,
    signed: bool = True,
    single_entity: bool = False,
) -> sa.FromClause:
    """Build (id, neighbor_id, overlap) with the sums that the formula needs.

    `exact` states that the sums have no rounding error, as with half stars. `signed=False` states
    that no value is negative. `single_entity` states that every id is `QUERY_ENTITY_ID`, which
    saves a group key.
    """
    sums = scoring.sums
    if sums.windows:
        shared = ctes.add_cte("windowed", select_with_columns(shared, **sums.windows))
    if exact or not scoring.metric.shift_invariant:
        cancels = scoring.may_cancel and signed and not exact
        return ctes.add_cte(
            "pair_sums", aggregate_pairs(shared, sums, single_entity, cancels=cancels)
        )

    # One pass is precise enough for nearly all pairs. The others are summed again, centred.
    first_sums = ctes.add_cte(
        "first_sums", aggregate_pairs(shared, sums, single_entity), materialized=True
    )
    spreads = (sums.spread("x", sums.x), sums.spread("y", sums.y))
    has_cancellation = sa.or_(
        *(minuend - subtrahend <= minuend * CANCELLATION_RATIO for minuend, subtrahend in spreads)
    )
    is_unstable = (first_sums.c.overlap > 1) & has_cancellation
    means = sa.select(
        first_sums.c.id,
        first_sums.c.neighbor_id,
        ratio(first_sums.c.sum_x, sums.n).label("mean_x"),
        ratio(first_sums.c.sum_y, sums.n).label("mean_y"),
    )
    unstable_pairs = ctes.add_cte("unstable_pairs", means.where(is_unstable), materialized=True)
    if not single_entity:  # a separate CTE, or DuckDB joins the ratings with the pairs first
        is_revisited = shared.c.neighbor_id.in_(sa.select(unstable_pairs.c.neighbor_id))
        shared = ctes.add_cte(
            "unstable_rows", sa.select(shared).where(is_revisited), materialized=True
        )
    shifted = select_with_columns(
        shared, x=shared.c.x - unstable_pairs.c.mean_x, y=shared.c.y - unstable_pairs.c.mean_y
    )
    same_pair = sa.and_(
        *(unstable_pairs.c[key.name] == key for key in _get_group_keys(shared, single_entity))
    )
    second_sums = aggregate_pairs(
        ctes.add_cte("shifted", shifted.join_from(shared, unstable_pairs, same_pair)),
        sums,
        single_entity,
    )
    return ctes.add_cte(
        "pair_sums", sa.union_all(sa.select(first_sums).where(~is_unstable), second_sums)
    )


def aggregate_pairs(
    shared: sa.FromClause, sums: Sums, single_entity: bool, *, cancels: bool = False
) -> Query:
    """Group `shared` by pair and select its sums. `cancels` zeroes rounding error in x·y."""
    sum_expressions = sums.aggregates | (
        {"sum_xy": net_sum(sums.terms["sum_xy"])} if cancels else {}
    )
    aggregates = (aggregate.label(name) for name, aggregate in sum_expressions.items())
    id = QUERY_ENTITY_ID.label("id") if single_entity else shared.c.id
    query = sa.select(id, shared.c.neighbor_id, sa.func.count().label("overlap"), *aggregates)
    return query.group_by(*_get_group_keys(shared, single_entity))


def _get_group_keys(shared: sa.FromClause, single_entity: bool) -> list[Expression]:
    # The neighbour comes first so that a build's groups are filled in the order they are stored.
    return [shared.c.neighbor_id] if single_entity else [shared.c.neighbor_id, shared.c.id]


def select_entity_totals(vectors: sa.FromClause, sums: Sums) -> Query:
    """Select each entity with the totals over its whole vector that the formula needs."""
    totals = (
        substitute_columns(total, {"x": vectors.c.value}).label(name)
        for name, total in sums.entity_totals.items()
    )
    return sa.select(vectors.c.entity, *totals).group_by(vectors.c.entity)


def build_feature_count(vectors: sa.FromClause) -> Expression:
    """Build a scalar subquery for the number of distinct features."""
    return sa.select(sa.func.count(vectors.c.feature.distinct())).scalar_subquery()


def select_inexact_value(vectors: sa.FromClause, max_length: int) -> Query:
    """Select a row if any value is no multiple of 0.25, or is too large for exact sums."""
    quarters = vectors.c.value * 4
    is_inexact = (quarters != floor(quarters)) | (absolute(quarters) * max_length > 2.0**26)
    return sa.select(sa.literal(1)).where(is_inexact).limit(1)


def join_entity_totals(
    ctes: CTEBuilder,
    pairs: sa.FromClause,
    sums: Sums,
    totals: EntityTotals,
    extras: Collection[str] = (),
) -> sa.FromClause:
    """Add `select_with_entity_totals` as a CTE, unless the formula needs no totals."""
    if not (sums.entity_totals or extras or sums.counts_features):
        return pairs
    return ctes.add_cte("pair_statistics", select_with_entity_totals(pairs, sums, totals, extras))


def select_with_entity_totals(
    pairs: sa.FromClause, sums: Sums, totals: EntityTotals, extras: Collection[str] = ()
) -> Query:
    """Select `pairs` with both entities' totals and `extras` columns, prefixed x_ and y_."""
    names = [*sums.entity_totals, *extras]
    query = sa.select(pairs)
    sides = [("x", pairs.c.id, totals.left), ("y", pairs.c.neighbor_id, totals.right)]
    for prefix, key, table in sides if names else ():
        side_totals = table.alias(f"{prefix}_totals")
        columns = (side_totals.c[name].label(f"{prefix}_{name}") for name in names)
        query = query.add_columns(*columns).join_from(
            pairs, side_totals, side_totals.c.entity == key
        )
    if sums.counts_features:
        query = query.add_columns(double(totals.features).label("features"))
    return query


def build_scores(
    ctes: CTEBuilder,
    shared: sa.FromClause,
    scoring: SimilarityConfig,
    totals: EntityTotals,
    *,
    exact: bool = False,
) -> sa.FromClause:
    """Build (id, neighbor_id, score, overlap) from shared features and precomputed `totals`."""
    pair_sums = build_pair_sums(ctes, shared, scoring, exact=exact)
    return apply_formula(ctes, join_entity_totals(ctes, pair_sums, scoring.sums, totals), scoring)


def apply_formula(
    ctes: CTEBuilder, statistics: sa.FromClause, scoring: SimilarityConfig
) -> sa.FromClause:
    """Build (id, neighbor_id, score, overlap). The score is NULL where it is undefined."""
    pair = (statistics.c.id, statistics.c.neighbor_id, statistics.c.overlap)
    raw = ctes.add_cte("formula", sa.select(*pair, scoring.formula.label("raw_score")))
    score = adjust_score(raw.c.raw_score, raw.c.overlap, scoring).label("score")
    return ctes.add_cte("scores", sa.select(raw.c.id, raw.c.neighbor_id, score, raw.c.overlap))


def adjust_score(score: Expression, overlap: Expression, scoring: SimilarityConfig) -> Expression:
    """Apply `min_overlap`, the metric's range and shrinkage to a formula's value."""
    return ScoreAdjustment.from_config(scoring).apply_to(score, overlap)


def apply_shrinkage(
    score: Expression, overlap: Expression, scoring: SimilarityConfig
) -> Expression:
    return ScoreAdjustment.from_config(scoring).apply_shrinkage(score, overlap)


class ScoreAdjustment(NamedTuple):
    """The constants that turn a formula's value into a score. In a macro they are parameters."""

    min_overlap: Any
    metric_min_overlap: int
    low: Any
    high: Any
    noise: Any  # a smaller magnitude becomes 0
    shrinkage: Any
    lost: Any  # subtracted from the overlap before shrinking

    @classmethod
    def from_config(cls, scoring: SimilarityConfig) -> ScoreAdjustment:
        metric = scoring.metric
        noise = ROUNDING_RESIDUE if metric.angular and not scoring.may_cancel else 0
        overlaps = scoring.min_overlap, metric.least_overlap
        return cls(*overlaps, *metric.range, noise, scoring.shrinkage, metric.degrees_lost)

    def apply_to(self, score: Expression, overlap: Expression) -> Expression:
        """Clip and shrink `score`. It is NULL if not finite, or if `overlap` is too small."""
        is_defined: sa.ColumnElement[bool] = score.between(-MAX_FINITE_DOUBLE, MAX_FINITE_DOUBLE)
        for min_overlap in (self.min_overlap, self.metric_min_overlap):
            if not _equals_constant(min_overlap, 1):
                is_defined &= overlap >= min_overlap
        if not _equals_constant(self.noise, 0):
            score = sa.case((absolute(score) < self.noise, 0.0), else_=score)
        if not _equals_constant(self.low, -math.inf):
            score = greatest(score, double(self.low))
        if not _equals_constant(self.high, math.inf):
            score = least(score, double(self.high))
        return sa.case((is_defined, self.apply_shrinkage(score, overlap)))

    def apply_shrinkage(self, score: Expression, overlap: Expression) -> Expression:
        """Multiply `score` by n / (n + shrinkage), where n is the overlap."""
        if _equals_constant(self.shrinkage, 0) and _equals_constant(self.lost, 0):
            return score
        n = double(overlap if _equals_constant(self.lost, 0) else overlap - self.lost)
        return score * ratio(n, n + self.shrinkage)


def _equals_constant(option: Any, number: float) -> bool:
    """Whether `option` is the Python value `number`. In a SQL file it is an expression."""
    return not isinstance(option, sa.ColumnElement) and option == number
