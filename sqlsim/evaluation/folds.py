"""Measures models on one training part and one test part."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.evaluation import measures
from sqlsim.evaluation.intervals import Estimates
from sqlsim.evaluation.splits import UNORDERED_FOLD
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import RatingSource
from sqlsim.query.trend import TrendConfig
from sqlsim.query.types import DOUBLE
from sqlsim.recommender import batched
from sqlsim.recommender.aggregation import PAIR_COLUMNS
from sqlsim.recommender.encoded_ratings import EncodedRatings
from sqlsim.recommender.model import RecommenderConfig

BASELINE_TREND = TrendConfig(half_life=14)  # of the recent popularity baseline


class Events(NamedTuple):
    """The inputs of an experiment, in its workspace."""

    table: sa.Table  # the unmerged ratings, with a `fold` column
    duplicates: str  # the policy that merges each part
    has_times: bool  # whether models may read `rated_at`
    ranking: RankingConfig  # the list length and the serving rules
    min_rating: float | None  # the lowest test rating that makes an item relevant


class ModelRow(NamedTuple):
    """A model to measure, with its row's name and the estimates to add to."""

    name: str
    model: RecommenderConfig
    estimates: Estimates


class Fold:
    """A training part, which is all that models see, and a test part. Each is merged separately.

    `relevant` has the test ratings of at least `min_rating`. `includes_unordered` adds the events
    of `UNORDERED_FOLD` to the training part. In the test part, `user_key` identifies the user as
    text, even an unknown user whose `user_id` is NULL.
    """

    def __init__(
        self,
        workspace: Workspace,
        events: Events,
        fold_index: int,
        *,
        includes_unordered: bool = False,
    ) -> None:
        self._workspace, self.ranking = workspace, events.ranking
        self._has_times = events.has_times
        self._encoded_ratings: dict[Hashable, EncodedRatings] = {}
        excluded_folds = [fold_index] if includes_unordered else [fold_index, UNORDERED_FOLD]
        self._source = _build_source(events, events.table.c.fold.not_in(excluded_folds))
        self.training = self._merge_duplicates(self._source)
        test = self._select_test_part(events, fold_index)
        self.test = self.relevant = test.subquery()
        if events.min_rating is not None:
            self.relevant = test.where(test.selected_columns.rating >= events.min_rating).subquery()
        for purpose, ratings in (("training", self.training), ("testing", self.test)):
            if not workspace.count_rows(ratings):
                raise SqlsimError(
                    f"This split leaves no ratings for {purpose}. "
                    "Load more ratings, or change split, test_size or cutoff."
                )

    def _select_test_part(self, events: Events, fold_index: int) -> Query:
        """Select the merged (user_id, item_id, rating, user_key) of fold `fold_index`."""
        table = events.table
        is_tested = table.c.fold == fold_index
        test: sa.FromClause
        if "unknown_user" in table.c:  # a test= set, which is already merged
            query = _select_ratings(table).add_columns(table.c.unknown_user)
            test = query.where(is_tested).subquery()
        else:
            test = self._merge_duplicates(_build_source(events, is_tested))
        user_key = sa.func.coalesce(
            sa.cast(test.c.user_id, sa.Text), test.c.get("unknown_user", sa.null())
        )
        return sa.select(*test.c["user_id", "item_id", "rating"], user_key.label("user_key"))

    def _merge_duplicates(self, source: RatingSource) -> sa.FromClause:
        """Return `source` with one rating for each (user, item)."""
        if source.duplicates == "none":
            return source.relation
        ctes = CTEBuilder()
        query = ctes.build_query(sa.select(source.build_ratings(ctes)))
        return self._workspace.create_table_as("merged", query, PAIR_COLUMNS)

    def precompute_shared_sums(
        self, models: Iterable[RecommenderConfig], *, keep_sums: bool = False
    ) -> None:
        """Compute once the pair sums and neighbour lists that several of `models` share."""
        groups: dict[EncodedRatings, list[RecommenderConfig]] = defaultdict(list)
        for model in models:
            groups[self._get_encoded_ratings(model)].append(model)
        for encoded_ratings, group in groups.items():
            encoded_ratings.precompute_shared_sums(group, keep_sums=keep_sums)

    def measure_prediction_errors(
        self,
        estimates: Estimates,
        name: str,
        model: RecommenderConfig | None,
        users: Query | None = None,
    ) -> None:
        """Add rmse, mae and unanswered for `users` (default: all) to `estimates`.

        If `model` is None, every prediction is the mean training rating.
        """
        test = _filter_by_users(self.test, users)
        # Created outside the table scope, because the encoded ratings outlive this call.
        recommender = None if model is None else self._create_recommender(model, name)
        with self._workspace.open_table_scope():
            if recommender is None:
                predictions = select_with_columns(test, score=double(sa.null()))
            else:
                predictions = recommender.compute_predictions(test, clip=True)
            rows = self._workspace.fetch_rows(
                measures.select_prediction_errors(predictions.subquery(), self.training)
            )
        for measure in ("rmse", "mae", "unanswered"):
            is_zero = measure == "unanswered" and model is None
            estimates[measure].add_fold(
                [
                    (row.user_key, 0 if is_zero else row._mapping[measure], row.rating_count)
                    for row in rows
                ]
            )

    def measure_recommendations(self, rows: Iterable[ModelRow], users: Query | None = None) -> None:
        """Measure each model's lists for `users` (default: all).

        Models that differ only in their trend share one pass over the contributions.
        """
        groups: dict[RecommenderConfig, list[ModelRow]] = defaultdict(list)
        for row in rows:
            groups[replace(row.model, trend=None)].append(row)
        for group in groups.values():
            recommender = self._create_recommender(group[0].model, group[0].name)
            with self._workspace.open_table_scope():
                user_ids = self.select_evaluable_users(users)
                if len(group) > 1:
                    trends = [row.model.trend for row in group]
                    queries = recommender.compute_trend_variants(
                        self.ranking, trends, fill=True, users=user_ids
                    )
                else:
                    queries = [
                        recommender.compute_recommendations(self.ranking, fill=True, users=user_ids)
                    ]
                for row, query in zip(group, queries, strict=True):
                    self.measure_lists(row.estimates, query, users)

    def measure_popularity(self, row: ModelRow) -> None:
        """Measure lists of the most popular items, by recent users if the model has a trend."""
        recommender = self._create_recommender(row.model, row.name)
        with self._workspace.open_table_scope():
            query = recommender.compute_recommendations(
                self.ranking, fill=True, users=self.select_evaluable_users(), use_neighbors=False
            )
            self.measure_lists(row.estimates, query)

    def measure_lists(self, estimates: Estimates, query: Query, users: Query | None = None) -> None:
        """Add the precision, recall, ndcg and coverage of `query` (user_id, item_id, rank)."""
        workspace, relevant = self._workspace, _filter_by_users(self.relevant, users)
        lists = workspace.create_table_as("lists", query)
        rows = workspace.fetch_rows(
            measures.select_ranking_measures(lists, relevant, self.training, self.ranking.k)
        )
        ((item_count, listed_count),) = workspace.fetch_rows(
            measures.select_item_counts(lists, self.training)
        )
        workspace.drop_tables(lists)
        for measure in ("precision", "recall", "ndcg"):
            estimates[measure].add_fold([(row.user_id, row._mapping[measure], 1) for row in rows])
        # Jackknife: omitting a user removes the items that are in that user's list only.
        losses = [(row.user_id, row.exclusive_count * len(rows) / item_count, 1) for row in rows]
        estimates["coverage"].add_fold(losses, listed_count / item_count)

    def select_evaluable_users(self, users: Query | None = None) -> Query:
        """Select the ids among `users` with a training rating and a relevant test rating."""
        relevant = _filter_by_users(self.relevant, users)
        evaluable_users = measures.select_evaluable_users(relevant, self.training).subquery()
        if not self._workspace.count_rows(evaluable_users):
            raise SqlsimError(
                "No user has both a training rating and a relevant test rating, so no list can be "
                "evaluated. Lower min_rating, change split, or pass only='predict'."
            )
        return sa.select(evaluable_users.c.user_id)

    def _create_recommender(self, model: RecommenderConfig, name: str) -> batched.BatchRecommender:
        return batched.BatchRecommender(self._get_encoded_ratings(model), model, name)

    def _get_encoded_ratings(self, model: RecommenderConfig) -> EncodedRatings:
        """Return the training ratings as `model` reads them, encoding them on first use."""
        key = model.scoring.since, model.scoring.until
        if key not in self._encoded_ratings:
            if self._has_times:  # a copy with times also serves the models that read none
                model = replace(model, trend=BASELINE_TREND)
            queries = batched.build_snapshot_inputs(self._source, model)
            inputs = {role: query.subquery() for role, query in queries.items()}
            self._encoded_ratings[key] = EncodedRatings(self._workspace, inputs, model)
        return self._encoded_ratings[key]


def _select_ratings(events: sa.Table) -> Query:
    """Select (user_id, item_id, rating, rated_at), with the last two typed as doubles."""
    values = (sa.type_coerce(events.c[name], DOUBLE).label(name) for name in ("rating", "rated_at"))
    return sa.select(events.c.user_id, events.c.item_id, *values)


def _build_source(events: Events, predicate: sa.ColumnElement[bool]) -> RatingSource:
    """Build a `RatingSource` over the `events` that satisfy `predicate`."""
    ratings = _select_ratings(events.table).where(predicate).subquery()
    user_id, item_id, rating, rated_at = ratings.c
    return RatingSource(ratings, user_id, item_id, rating, rated_at, events.duplicates)


def _filter_by_users(rows: sa.FromClause, users: Query | None) -> sa.FromClause:
    return rows if users is None else sa.select(rows).where(rows.c.user_id.in_(users)).subquery()
