"""Vectors: the ratings as (entity, feature, value), weighted and centred.

Each factory takes the stored vectors and returns a transform for any vectors. Feature statistics
come from the stored vectors only, so a profile that equals a stored entity gets its scores.
"""

from collections.abc import Callable
from functools import cached_property

import sqlalchemy as sa

from sqlsim.functions import Expression, absolute, double, ln, power, ratio, sqrt
from sqlsim.metrics.scoring import SimilarityConfig
from sqlsim.query import decay
from sqlsim.query.biases import BiasModel
from sqlsim.query.cte import CTEBuilder, LookupJoin, Query, select_with_columns
from sqlsim.query.source import MIN_RATING_MAGNITUDE, Axis

Transform = Callable[[sa.FromClause], Query]

BM25_K1, BM25_B = 1.2, 0.75
CENTERING_TOLERANCE = 1e-12  # a value within this fraction of its mean equals it


class VectorBuilder:
    """Builds the transformed vectors of `ratings` as `stored`, and transforms a profile alike."""

    def __init__(
        self, ctes: CTEBuilder, ratings: sa.FromClause, axis: Axis, scoring: SimilarityConfig
    ) -> None:
        self._ctes, self._ratings, self._axis, self._scoring = ctes, ratings, axis, scoring
        self._transforms: list[tuple[str, Transform]] = []
        self.stored = self._build_raw_vectors("vectors", ratings, profile_axis=None)
        capped, decayed = scoring.max_frequency and "capped", scoring.half_life and "decayed"
        for name in (capped, scoring.weighting, decayed, scoring.metric.values):
            if name and name != "residuals":
                transform = _TRANSFORM_FACTORIES[name](ctes, self.stored, scoring)
                self._transforms.append((name, transform))
                materialized = False if name in ("capped", "binary", "log") else None
                self.stored = ctes.add_cte(
                    f"{name}_vectors", transform(self.stored), materialized=materialized
                )

    @cached_property
    def biases(self) -> BiasModel:
        """The model of the mean rating and the user and item biases, fitted on first use."""
        return BiasModel(self._ctes, self._ratings)

    def build_profile_vector(self, ratings: sa.FromClause) -> sa.FromClause:
        """Build the vector of a profile's `ratings`, with the transforms of `stored`."""
        vectors = self._build_raw_vectors("profile_vectors", ratings, profile_axis=self._axis)
        for name, transform in self._transforms:
            vectors = self._ctes.add_cte(f"{name}_profile", transform(vectors))
        return vectors

    def _build_raw_vectors(
        self, name: str, ratings: sa.FromClause, profile_axis: Axis | None
    ) -> sa.FromClause:
        """Build (entity, feature, value) from `ratings`, without the zeros that mean absence."""
        metric = self._scoring.metric
        if metric.values == "residuals":
            ratings = self.biases.build_residuals(ratings, profile_axis)
        entity, feature = self._axis.get_columns(ratings)
        value = ratings.c.rating
        query = sa.select(entity.label("entity"), feature.label("feature"), value.label("value"))
        if self._scoring.half_life:
            query = query.add_columns(ratings.c.rated_at)
        if metric.family == "set" or (metric.family == "vector" and not self._scoring.is_dense):
            query = query.where(value > 0 if metric.values == "walk" else value != 0)
        return self._ctes.add_cte(name, query, materialized=False)


def _aggregate_by(
    ctes: CTEBuilder, name: str, key: Expression, **statistics: Expression
) -> sa.FromClause:
    """Add a CTE with the aggregates `statistics` for each value of `key`."""
    labelled = (double(statistic).label(label) for label, statistic in statistics.items())
    return ctes.add_cte(name, sa.select(key, *labelled).group_by(key), materialized=True)


def _aggregate_all(ctes: CTEBuilder, name: str, statistic: Expression) -> Expression:
    """Add a CTE with one aggregate over all rows, and return it as a scalar subquery."""
    cte = ctes.add_cte(name, sa.select(double(statistic).label(name)), materialized=True)
    return sa.select(cte.c[name]).scalar_subquery()


def _select_with_value(rows: sa.FromClause, value: Expression, *statistics: sa.FromClause) -> Query:
    """Select `rows` with a new `value`, joined to each of `statistics` on its first column."""
    joined = rows
    for statistic in statistics:
        key = statistic.c[0]
        joined = LookupJoin(joined, statistic, key == rows.c[key.name])
    return select_with_columns(rows, value=value).select_from(joined)


def _create_frequency_cap(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create a transform that drops the features of more than `max_frequency` entities."""
    counted = sa.select(stored.c.feature).group_by(stored.c.feature)
    frequent = counted.having(sa.func.count() > scoring.max_frequency)
    frequent_features = sa.select(ctes.add_cte("frequent_features", frequent, materialized=True))
    return lambda rows: sa.select(rows).where(rows.c.feature.not_in(frequent_features))


def _create_binary_weighting(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create a transform that replaces each value by 1."""
    return lambda rows: select_with_columns(rows, value=double(1))


def _create_log_weighting(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create the transform ln(1 + v), which is mirrored for negative values."""
    return lambda rows: select_with_columns(
        rows, value=ln(1 + absolute(rows.c.value)) * sa.func.sign(rows.c.value)
    )


def _create_tfidf_weighting(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create scikit-learn's default tf-idf: a smoothed idf, and vectors of length 1."""
    entity_count = _aggregate_all(ctes, "entities", sa.func.count(stored.c.entity.distinct()))
    features = _aggregate_by(ctes, "frequencies", stored.c.feature, entities=sa.func.count())
    idf = ln(ratio(1 + entity_count, 1 + features.c.entities)) + 1

    def transform(rows: sa.FromClause) -> Query:
        raw = ctes.add_cte("unscaled", _select_with_value(rows, rows.c.value * idf, features))
        squares = sa.func.sum(raw.c.value * raw.c.value)
        lengths = _aggregate_by(ctes, "lengths", raw.c.entity, length=sqrt(squares))
        return _select_with_value(raw, ratio(raw.c.value, lengths.c.length), lengths)

    return transform


def _create_bm25_weighting(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create BM25 weights, in the form of implicit's BM25Recommender."""
    entity_count = _aggregate_all(ctes, "entities", sa.func.count(stored.c.entity.distinct()))
    mean_length = ratio(
        _aggregate_all(ctes, "total_length", sa.func.sum(absolute(stored.c.value))), entity_count
    )
    features = _aggregate_by(ctes, "frequencies", stored.c.feature, entities=sa.func.count())
    idf = ln(ratio(entity_count, 1 + features.c.entities))

    def transform(rows: sa.FromClause) -> Query:
        magnitude = absolute(rows.c.value)
        lengths = _aggregate_by(ctes, "lengths", rows.c.entity, length=sa.func.sum(magnitude))
        saturation = BM25_K1 * (1 - BM25_B + BM25_B * ratio(lengths.c.length, mean_length))
        value = ratio(rows.c.value * (BM25_K1 + 1), saturation + magnitude) * idf
        return _select_with_value(rows, value, features, lengths)

    return transform


def _create_time_decay(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create a transform that halves a value for each half-life before the newest rating."""
    time_range = decay.build_time_range(ctes, stored)

    def transform(rows: sa.FromClause) -> Query:
        rows = ctes.add_cte("ages", decay.add_age_column(rows, time_range))
        age: Expression = rows.c.age
        min_ages = []
        if scoring.is_scale_invariant:  # each entity's newest rating then weighs 1, however old
            min_ages.append(_aggregate_by(ctes, "min_ages", rows.c.entity, age=sa.func.min(age)))
            age -= min_ages[0].c.age
        value = rows.c.value * decay.build_decay_weight(age, scoring.half_life)
        rows = ctes.add_cte("weighted", _select_with_value(rows, value, *min_ages))
        return sa.select(rows.c.entity, rows.c.feature, _flush_to_zero(rows.c.value).label("value"))

    return transform


def _flush_to_zero(value: Expression) -> Expression:
    """Replace by 0 a value whose square would underflow, which is an error in PostgreSQL."""
    return double(sa.case((absolute(value) >= MIN_RATING_MAGNITUDE, value), else_=0.0))


def _build_means(ctes: CTEBuilder, rows: sa.FromClause, key: str) -> sa.FromClause:
    """Build each mean as the `lowest` value and the `rise` above it, which keeps precision."""
    minimums = _aggregate_by(ctes, f"{key}_minimums", rows.c[key], lowest=sa.func.min(rows.c.value))
    rise = sa.func.avg(rows.c.value - minimums.c.lowest, type_=sa.Double)
    query = sa.select(*minimums.c, rise.label("rise")).join_from(
        rows, minimums, minimums.c[key] == rows.c[key]
    )
    return ctes.add_cte(f"{key}_means", query.group_by(*minimums.c), materialized=True)


def subtract_mean(value: Expression, lowest: Expression, rise: Expression) -> Expression:
    """Subtract the mean `lowest + rise` from `value`. A difference within rounding error is 0."""
    offset = value - lowest - rise
    return sa.case((absolute(offset) > rise * CENTERING_TOLERANCE, offset), else_=0)


def _subtract_means(rows: sa.FromClause, means: sa.FromClause) -> Query:
    """Select `rows` with `means`, a result of `_build_means`, subtracted from each value."""
    return _select_with_value(
        rows, subtract_mean(rows.c.value, means.c.lowest, means.c.rise), means
    )


def _create_entity_centering(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create a transform that subtracts each entity's mean from its values."""
    return lambda rows: _subtract_means(rows, _build_means(ctes, rows, "entity"))


def _create_feature_centering(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create a transform that subtracts each feature's mean in `stored` from its values."""
    means = _build_means(ctes, stored, "feature")
    return lambda rows: _subtract_means(rows, means)


def _create_random_walk(
    ctes: CTEBuilder, stored: sa.FromClause, scoring: SimilarityConfig
) -> Transform:
    """Create the transform (v / √T)^α, whose products are rp3beta's terms. `plain` keeps v."""
    alpha = dict(scoring.parameters)["alpha"]
    feature_total = sa.func.sum(stored.c.value).filter(stored.c.value > 0)
    features = _aggregate_by(ctes, "feature_totals", stored.c.feature, total=feature_total)

    def transform(rows: sa.FromClause) -> Query:
        value: Expression = power(ratio(absolute(rows.c.value), sqrt(features.c.total)), alpha)
        value = _flush_to_zero(value) if scoring.half_life else value
        query = _select_with_value(rows, value, features).add_columns(rows.c.value.label("plain"))
        return query.where(rows.c.value > 0)  # bm25 may have made some values negative

    return transform


_TRANSFORM_FACTORIES: dict[
    str, Callable[[CTEBuilder, sa.FromClause, SimilarityConfig], Transform]
] = {
    "capped": _create_frequency_cap,
    "binary": _create_binary_weighting,
    "log": _create_log_weighting,
    "tfidf": _create_tfidf_weighting,
    "bm25": _create_bm25_weighting,
    "decayed": _create_time_decay,
    "entity_centered": _create_entity_centering,
    "feature_centered": _create_feature_centering,
    "walk": _create_random_walk,
}
