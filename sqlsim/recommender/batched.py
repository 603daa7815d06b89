"""Predictions and recommendations for many users in a workspace, on encoded ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from sqlsim.execution.id_encoding import encode_ranking, map_ids
from sqlsim.execution.snapshot import SnapshotTables, build_ratings_query
from sqlsim.execution.workspace import Workspace
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import RatingSource
from sqlsim.query.trend import TrendConfig
from sqlsim.recommender import aggregation
from sqlsim.recommender.batch_scorer import BatchScorer
from sqlsim.recommender.encoded_ratings import EncodedRatings
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.popularity import PopularityScorer, select_popular_items
from sqlsim.recommender.ranker import Ranker, Scorer
from sqlsim.recommender.trend_factors import TrendFactors, apply_trend
from sqlsim.tables.catalog import RESULT_COLUMNS


def build_snapshot_inputs(source: RatingSource, model: RecommenderConfig) -> dict[str, Query]:
    """Build the queries for everything that `BatchRecommender.from_snapshot` reads."""
    queries = {"ratings": build_ratings_query(source, model.ratings_config)}
    if model.has_time_window:
        queries["seen"] = aggregation.select_distinct_pairs(source.select_rows().subquery())
    return queries | model.build_snapshot_inputs()


@dataclass(frozen=True)
class _StoredScorer(Scorer):
    """Offers `scores` that are already computed, multiplied by any trend `factors`."""

    scores: sa.Table
    factors: TrendFactors | None

    def select_candidates(
        self, ctes: CTEBuilder, ranking: RankingConfig, lists: sa.FromClause | None
    ) -> sa.FromClause:
        return apply_trend(ctes, self.scores, self.factors)


class BatchRecommender:
    """Runs the cascade of `model` on `encoded_ratings`. `title` labels the progress bars."""

    def __init__(
        self, encoded_ratings: EncodedRatings, model: RecommenderConfig, title: str
    ) -> None:
        self.encoded_ratings, self.model, self._title = encoded_ratings, model, title
        self.workspace, self.ids = encoded_ratings.workspace, encoded_ratings.ids

    @classmethod
    def from_snapshot(
        cls, workspace: Workspace, copies: SnapshotTables, model: RecommenderConfig, title: str
    ) -> BatchRecommender:
        """Create a recommender from the `copies` of the queries of `build_snapshot_inputs`."""
        model = model.bind_snapshot_tables(copies)
        encoded_ratings = EncodedRatings(workspace, copies, model)
        first_model, *fallback_models = (
            _encode_item_statistics(encoded_ratings, tier) for tier in model.tiers
        )
        return cls(
            encoded_ratings, replace(first_model, fallback_models=tuple(fallback_models)), title
        )

    def compute_predictions(self, pairs: sa.FromClause, *, clip: bool) -> Query:
        """Select `pairs`, with encoded ids, and each one's score and support."""
        scorer = BatchScorer(self.encoded_ratings, self.model, self._title)
        return scorer.compute_predictions(pairs, clip=clip)

    def compute_recommendations(
        self,
        ranking: RankingConfig,
        *,
        fill: bool,
        users: Query | None = None,
        use_neighbors: bool = True,
    ) -> Query:
        """Select (user_id, item_id, rank, score, support) for some `users`, or for all.

        `use_neighbors` enables the similarity scorers and `fill` the popularity scorer. `fill`
        alone gives the popularity baseline.
        """
        encoded_users = self._store_users(users)
        ranking = encode_ranking(self.workspace, ranking, self.ids["item_id"])
        scorers = [
            BatchScorer(self.encoded_ratings, tier, self._title, encoded_users)
            for tier in (self.model.tiers if use_neighbors else ())
        ]
        return self._run_cascade(scorers, self.model, ranking, encoded_users, fill=fill)

    def compute_trend_variants(
        self,
        ranking: RankingConfig,
        trends: Sequence[TrendConfig | None],
        *,
        fill: bool,
        users: Query | None = None,
    ) -> list[Query]:
        """Return `compute_recommendations` under each of `trends`, scoring the items only once."""
        assert not self.model.fallback_models
        encoded_users = self._store_users(users)
        ranking = encode_ranking(self.workspace, ranking, self.ids["item_id"])
        models = [replace(self.model, trend=trend) for trend in trends]
        all_factors = [self.encoded_ratings.store_trend_factors(model) for model in models]
        scorer = BatchScorer(self.encoded_ratings, self.model, self._title, encoded_users)
        scores = scorer.compute_untrended_scores(ranking, all_factors)
        return [
            self._run_cascade(
                [_StoredScorer(scores, factors)], model, ranking, encoded_users, fill=fill
            )
            for model, factors in zip(models, all_factors, strict=True)
        ]

    def select_new_user_list(self, ranking: RankingConfig) -> Query:
        """Select (id as text, place, bias): the list of a user without ratings."""
        item_ids, ctes = self.ids["item_id"], CTEBuilder()
        ranking = encode_ranking(self.workspace, ranking, item_ids)
        new_user = ctes.add_cte("new_user", sa.select(sa.literal(0).label("user_id")))
        scorer = PopularityScorer(self._store_popular_items(self.model, ranking), new_user)
        lists = Ranker({0: scorer}, ranking).select_lists(ctes)
        query = sa.select(
            sa.cast(item_ids.c.id, sa.Text).label("id"),
            lists.c.rank.label("place"),
            sa.cast(sa.null(), sa.Double).label("bias"),
        )
        return ctes.build_query(query.where(item_ids.c.number == lists.c.item_id))

    def _store_users(self, users: Query | None) -> sa.Table:
        """Store (user_id): the encoded ids of `users`, or of all users."""
        user_ids = self.ids["user_id"]
        query = sa.select(user_ids.c.number.label("user_id"))
        if users is not None:
            query = query.where(user_ids.c.id.in_(users))
        return self.workspace.create_table_as("users", query)

    def _run_cascade(
        self,
        scorers: Sequence[Scorer],
        model: RecommenderConfig,
        ranking: RankingConfig,
        users: sa.Table,
        *,
        fill: bool,
    ) -> Query:
        """Select the decoded lists of `scorers`, followed under `fill` by popular items."""
        if fill:
            rated_pairs = None if model.include_rated else self.encoded_ratings.rated_pairs
            items = self._store_popular_items(model, ranking)
            scorers = [*scorers, PopularityScorer(items, users, rated_pairs)]
        ctes = CTEBuilder()
        lists = Ranker(dict(enumerate(scorers)), ranking, self.workspace).select_lists(ctes)
        query = sa.select(*lists.c[RESULT_COLUMNS["recommendations"]])
        rows = ctes.add_cte("recommendations", query)
        return ctes.build_query(map_ids(rows, self.ids, "number", "id"))

    def _store_popular_items(self, model: RecommenderConfig, ranking: RankingConfig) -> sa.Table:
        ctes = CTEBuilder()
        query = select_popular_items(ctes, self.encoded_ratings.ratings, model, ranking)
        return self.workspace.create_table_as("popular", ctes.build_query(query))


def _encode_item_statistics(
    encoded_ratings: EncodedRatings, model: RecommenderConfig
) -> RecommenderConfig:
    """Return `model` with encoded ids in its `item_statistics` and `eligible_items`."""
    item_ids = encoded_ratings.ids["item_id"]
    if model.item_statistics is not None:
        query = map_ids(model.item_statistics, {"item_id": item_ids})
        items = query.where(query.selected_columns.item_id.is_not(None)).subquery()
        model = replace(model, item_statistics=items)
    if model.eligible_items is not None:
        query = map_ids(model.eligible_items, {"id": item_ids})
        model = replace(
            model,
            eligible_items=encoded_ratings.workspace.create_table_as("eligible", query, ["id"]),
        )
    return model
