"""The baseline: the rating that a method predicts without any neighbour's contribution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import sqlalchemy as sa

from sqlsim.functions import Expression, double
from sqlsim.query.biases import BiasModel, build_bias_join_condition, select_fitted_biases
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.source import ITEMS, USERS, Axis
from sqlsim.recommender.model import RecommenderConfig


@dataclass(frozen=True)
class BaselinePredictor:
    """Predicts nothing, one side's mean rating, or the global `mean` plus both sides' biases.

    `biases[axis]` holds (id, bias). Without a global mean, an entity's bias is its mean rating.
    `fit_user_biases` takes some ratings, and returns the biases of their users.
    """

    biases: Mapping[Axis, sa.FromClause] = field(default_factory=dict)
    mean: Expression | None = None
    fit_user_biases: Callable[[sa.FromClause], sa.FromClause] | None = None

    @classmethod
    def from_model(
        cls,
        ctes: CTEBuilder,
        ratings: sa.FromClause,
        model: RecommenderConfig,
        bias_model: BiasModel | None = None,
    ) -> BaselinePredictor:
        """Create the baseline of `model.method`. Pass any `bias_model` that the metric fitted."""
        if model.has_biases:
            return cls._from_stored_biases(ctes, ratings, model)
        if model.method == "baseline":
            bias_model = bias_model or BiasModel(ctes, ratings)
            return cls(bias_model.biases, bias_model.mean, partial(bias_model.fit_axis, axis=USERS))
        if model.method == "centered":
            return cls({model.axis: _select_mean_ratings(ctes, ratings, model.axis)})
        return cls()

    @classmethod
    def _from_stored_biases(
        cls, ctes: CTEBuilder, ratings: sa.FromClause, model: RecommenderConfig
    ) -> BaselinePredictor:
        """Take the item biases from the last refresh, and fit the user biases against them."""
        assert model.item_statistics is not None
        assert model.rating_scale is not None
        items, mean = model.item_statistics, double(model.rating_scale[0])
        query = sa.select(items.c.item_id.label("id"), double(items.c.bias).label("bias"))
        if "key" in items.c:
            query = query.add_columns(items.c.key)
        item_biases = ctes.add_cte(
            "item_biases", query.add_columns(mean.label("mean")), materialized=False
        )

        def fit_user_biases(user_ratings: sa.FromClause) -> sa.FromClause:
            query = select_fitted_biases(user_ratings, USERS, item_biases)
            return ctes.add_cte("user_biases", query, materialized=True)

        return cls({ITEMS: item_biases, USERS: fit_user_biases(ratings)}, mean, fit_user_biases)

    def fit_profile(self, ctes: CTEBuilder, profile: sa.FromClause) -> BaselinePredictor:
        """Return the baseline for a user who is not stored, and whose ratings are `profile`."""
        if USERS not in self.biases:
            return self
        if self.fit_user_biases is None:
            user_biases = _select_mean_ratings(ctes, profile, USERS)
        else:
            user_biases = self.fit_user_biases(profile)
        return BaselinePredictor({**self.biases, USERS: user_biases}, self.mean)

    def select_deviations(self, ratings: sa.FromClause) -> Query:
        """Select `ratings` with each one's `deviation` from the baseline."""
        joined, baseline = self._join_biases(ratings)
        deviation = ratings.c.rating - baseline if self.biases else ratings.c.rating
        return select_with_columns(ratings, deviation=deviation).select_from(joined)

    def add_baseline(self, aggregates: sa.FromClause) -> Query:
        """Select `aggregates` with the baseline added to `score`, where NULL counts as 0."""
        joined, baseline = self._join_biases(aggregates)
        score: Expression = aggregates.c.score
        if self.biases:
            score = baseline + sa.func.coalesce(score, 0.0)
        return select_with_columns(aggregates, score=score).select_from(joined)

    def _join_biases(self, pairs: sa.FromClause) -> tuple[sa.FromClause, Expression]:
        """Return `pairs` joined to the biases, and their baseline. An unknown id is NULL."""
        joined, baseline = pairs, self.mean
        for axis, biases in self.biases.items():
            entity, feature = axis.get_columns(pairs)
            joined = joined.outerjoin(biases, build_bias_join_condition(biases, entity))
            if baseline is None:
                baseline = sa.case((feature.is_not(None), biases.c.bias))
            else:
                baseline = baseline + sa.func.coalesce(biases.c.bias, 0.0)
        return joined, double(sa.null()) if baseline is None else baseline


def _select_mean_ratings(ctes: CTEBuilder, ratings: sa.FromClause, axis: Axis) -> sa.FromClause:
    """Select (id, bias), where `bias` is the mean rating of an entity of `axis`."""
    entity = ratings.c[axis.entity]
    mean = sa.func.avg(ratings.c.rating, type_=sa.Double)
    query = sa.select(entity.label("id"), mean.label("bias")).group_by(entity)
    return ctes.add_cte(f"{axis.noun}_means", query, materialized=True)
