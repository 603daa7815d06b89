"""The live recommender: the CTEs and scorers for one user's history, within a single statement."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.functions import Expression
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.pairs import QUERY_ENTITY_ID
from sqlsim.query.pipeline import SimilarityQueryBuilder
from sqlsim.query.ranking import RankingConfig, select_top_k_with_threshold
from sqlsim.query.source import ITEMS, USERS, RatingSource, collate_id
from sqlsim.recommender import aggregation
from sqlsim.recommender.baseline import BaselinePredictor
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.popularity import PopularityScorer, select_popular_items
from sqlsim.recommender.ranker import Ranker, Scorer
from sqlsim.recommender.trend_factors import TrendFactors, apply_trend

type UserParameter = sa.BindParameter[Any]  # a user id, or the JSON rows of a profile


class UserHistory(NamedTuple):
    """The active user's ratings. `has_id` tests a user id, and is None for a profile."""

    ratings: sa.FromClause
    rated_pairs: sa.FromClause  # including those outside the time window
    has_id: Callable[[Expression], sa.ColumnElement[bool]] | None

    def can_offer(self, item_id: Expression, model: RecommenderConfig) -> sa.ColumnElement[bool]:
        """Test whether the user has not rated `item_id`, unless `model.include_rated` is set."""
        if model.include_rated:
            return sa.true()
        return item_id.not_in(sa.select(self.rated_pairs.c.item_id))


class CascadeStage(NamedTuple):
    """The part of a user's cascade that one statement runs.

    `tiers` are indexes into `RecommenderConfig.tiers`, and the index after the last is popularity.
    `popularity_limit` is the `limit` of the `PopularityScorer`.
    """

    tiers: range
    popularity_limit: int | None = None


class RecommendationQueryBuilder:
    """Adds the CTEs that lead from `ratings` to the contributions for one user's `history`."""

    def __init__(
        self,
        ctes: CTEBuilder,
        ratings: sa.FromClause,
        model: RecommenderConfig,
        history: UserHistory,
    ) -> None:
        self.ctes, self.ratings, self.model, self.history = ctes, ratings, model, history
        bias_model = None
        if model.table is None:
            self.similarity_builder = SimilarityQueryBuilder(
                ctes, ratings, model.axis, model.scoring
            )
            if model.method == "baseline":
                bias_model = self.similarity_builder.vectors.biases
        baseline_ratings = self._select_contributor_ratings() if model.has_biases else ratings
        stored_baseline = BaselinePredictor.from_model(ctes, baseline_ratings, model, bias_model)
        self.baseline = stored_baseline
        if history.has_id is None:
            self.baseline = stored_baseline.fit_profile(ctes, history.ratings)
        if model.axis is ITEMS:
            query = self.baseline.select_deviations(history.ratings)
        else:
            query = stored_baseline.select_deviations(ratings)
        deviations = ctes.add_cte("deviations", query, materialized=False)
        self.deviations = aggregation.add_recency_weights(ctes, deviations, model)

    @classmethod
    def from_source(
        cls,
        source: RatingSource,
        model: RecommenderConfig,
        ranking: RankingConfig,
        user: UserParameter,
        *,
        is_profile: bool,
    ) -> RecommendationQueryBuilder:
        """Start a statement that reads `source` and the history of `user`."""
        ctes, ratings = start_statement(source, model, ranking)
        history = build_history(ctes, source, ratings, model, user, is_profile=is_profile)
        return cls(ctes, ratings, model, history)

    def join_contributions(
        self, ranking: RankingConfig, requested_pairs: sa.FromClause | None = None
    ) -> sa.FromClause:
        """Select the contributions to `requested_pairs`, or to every item.

        Those to items that `ranking` rejects may be omitted, where that saves work.
        """
        ctes, model, scores = self.ctes, self.model, self._select_neighbor_scores(ranking)
        similarity_tables = [aggregation.select_similarities(ctes, scores, model)]
        if model.includes_self_similarity:
            if "rank" not in scores.c:
                scores = self._select_nearest_neighbors(scores, 1)
            similarity_tables.append(aggregation.select_self_similarities(ctes, scores, model))
        return aggregation.join_contributions(
            ctes, similarity_tables, self.deviations, model, requested_pairs
        )

    def select_predictions(self, pairs: sa.FromClause, *, clip: bool) -> Query:
        """Select `pairs` (user_id, item_id) with a predicted score and its support."""
        ctes, model = self.ctes, self.model
        distinct_pairs = ctes.add_cte(
            "distinct_pairs", aggregation.select_distinct_pairs(pairs), materialized=True
        )
        ranking = RankingConfig(among=sa.select(distinct_pairs.c.item_id))
        contributions = self.join_contributions(ranking, distinct_pairs)
        aggregates = ctes.add_cte(
            "aggregates", aggregation.aggregate_contributions(contributions, model)
        )
        rating_range = model.select_rating_range(self.ratings) if clip else None
        return aggregation.select_predictions(ctes, pairs, aggregates, self.baseline, rating_range)

    def _select_contributor_ratings(self) -> sa.FromClause:
        """Select the ratings of the users whose biases are needed: the user and any neighbours."""
        has_id, table, ratings = self.history.has_id, self.model.table, self.ratings
        if self.model.axis is ITEMS or has_id is None or table is None:
            return self.history.ratings
        neighbor_ids = sa.select(table.c.neighbor_id).where(has_id(collate_id(table.c.id)))
        is_needed = ratings.c.user_id.in_(neighbor_ids) | has_id(ratings.c.user_id)
        return self.ctes.add_cte("contributor_ratings", sa.select(ratings).where(is_needed))

    def _select_neighbor_scores(self, ranking: RankingConfig) -> sa.FromClause:
        """Select (id, neighbor_id, score, overlap), where `id` is the user or a rated item."""
        model, history, table = self.model, self.history, self.model.table
        if table is not None and model.axis is ITEMS:
            return table
        if table is not None:
            is_user = history.has_id(collate_id(table.c.id)) if history.has_id else sa.false()
            return self.ctes.add_cte("nearest_neighbors", sa.select(table).where(is_user))
        builder = self.similarity_builder
        if model.axis is ITEMS:
            is_rated = builder.entity.in_(sa.select(history.ratings.c.item_id))
            # A list is cut to its length before `ranking` filters it, as a stored list is.
            is_cut = model.limits_neighbors or model.includes_self_similarity
            scores = builder.score_candidates(
                builder.filter_vectors(is_rated), RankingConfig() if is_cut else ranking
            )
        elif history.has_id is None:
            profile_vector = builder.vectors.build_profile_vector(history.ratings)
            scores = builder.score_candidates(profile_vector, RankingConfig(), is_stored=False)
        else:
            user_vector = builder.filter_vectors(history.has_id(builder.entity))
            scores = builder.score_candidates(user_vector, RankingConfig())
        if not model.limits_neighbors:
            return scores
        return self._select_nearest_neighbors(scores, model.neighbors)

    def _select_nearest_neighbors(self, scores: sa.FromClause, k: int) -> sa.FromClause:
        metric = self.model.scoring.metric
        query = select_top_k_with_threshold(self.ctes, scores, metric, RankingConfig(k))
        return self.ctes.add_cte("nearest_neighbors", query)


@dataclass(frozen=True)
class LiveScorer(Scorer):
    """Scores items for one user's `history`, from live or stored similarities."""

    ratings: sa.FromClause
    model: RecommenderConfig
    history: UserHistory

    def select_candidates(
        self, ctes: CTEBuilder, ranking: RankingConfig, lists: sa.FromClause | None
    ) -> sa.FromClause:
        builder = RecommendationQueryBuilder(ctes, self.ratings, self.model, self.history)
        contributions = builder.join_contributions(ranking)
        query = aggregation.aggregate_contributions(contributions, self.model).where(
            ranking.build_candidate_predicate(ctes, contributions.c.item_id),
            self.history.can_offer(contributions.c.item_id, self.model),
        )
        aggregates = ctes.add_cte("aggregates", query)
        scores = ctes.add_cte("candidates", builder.baseline.add_baseline(aggregates))
        return apply_trend(ctes, scores, TrendFactors.from_model(ctes, self.ratings, self.model))


def create_ranker(
    ctes: CTEBuilder,
    ratings: sa.FromClause,
    model: RecommenderConfig,
    history: UserHistory,
    ranking: RankingConfig,
    stage: CascadeStage,
) -> Ranker:
    """Create the ranker that runs `stage` of the cascade for one user's `history`."""
    scorers: dict[int, Scorer] = {
        tier: LiveScorer(ratings, tier_model, history)
        for tier, tier_model in enumerate(model.tiers)
        if tier in stage.tiers
    }
    popularity_tier = len(model.tiers)
    if popularity_tier in stage.tiers:
        items = select_popular_items(ctes, ratings, model, ranking)
        items = items.where(history.can_offer(items.selected_columns.item_id, model))
        user_id = history.rated_pairs.c.user_id if history.has_id else QUERY_ENTITY_ID
        scorers[popularity_tier] = PopularityScorer(
            ctes.add_cte("popular_items", items),
            ctes.add_cte("active_user", sa.select(user_id.label("user_id")).distinct()),
            limit=stage.popularity_limit,
        )
    return Ranker(scorers, ranking)


def start_statement(
    source: RatingSource, model: RecommenderConfig, ranking: RankingConfig
) -> tuple[CTEBuilder, sa.FromClause]:
    """Return a `CTEBuilder` that shadows no table of the request, and the ratings as its CTE."""
    ctes = ranking.create_cte_builder()
    for query in model.build_snapshot_inputs().values():
        ctes.reserve_names(query)
    return ctes, source.build_ratings_for(ctes, model.ratings_config)


def build_history(
    ctes: CTEBuilder,
    source: RatingSource,
    ratings: sa.FromClause,
    model: RecommenderConfig,
    user: UserParameter,
    *,
    is_profile: bool,
) -> UserHistory:
    """Add the CTEs that hold the ratings of `user`."""
    if is_profile:
        scoring = SimilarityConfig(aggregation.DOT_PRODUCT_METRIC)
        profile = SimilarityQueryBuilder(ctes, ratings, USERS, scoring).build_profile_ratings(user)
        return UserHistory(profile, profile, None)

    def select_user_rows(name: str, rows: sa.FromClause) -> sa.FromClause:
        return ctes.add_cte(name, sa.select(rows).where(rows.c.user_id == user), materialized=True)

    if source.duplicates not in ("none", "error"):  # only this user's duplicates need merging
        ratings = _restrict_to_user(source, user).build_ratings_for(ctes, model.ratings_config)
    user_ratings = rated_pairs = select_user_rows("user_ratings", ratings)
    if model.has_time_window:
        rated_pairs = select_user_rows("rated_pairs", source.select_rows().subquery())
    return UserHistory(user_ratings, rated_pairs, lambda id: id == user)


def _restrict_to_user(source: RatingSource, user_id: Expression) -> RatingSource:
    """Return a source with only the rows of `user_id`."""
    rows = sa.select(source.relation).where(source.user == user_id, *source.conditions).subquery()
    columns: dict[str, Any] = {
        role: rows.c[column.name]
        for role in ("user", "item", "rating", "time")
        if (column := getattr(source, role)) is not None
    }
    return replace(source, relation=rows, conditions=(), users_with_duplicates=None, **columns)
