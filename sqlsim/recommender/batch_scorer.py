"""Scores items for many users in a workspace, one block of targets at a time.

Ids are encoded as numbers in id order, so the tie rules hold and a block is a range. Each join
names its small side last.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import sqlalchemy as sa

from sqlsim.execution.blocks import Block, is_in_block
from sqlsim.execution.id_encoding import build_degrees, sum_degrees
from sqlsim.execution.stages import log_plan
from sqlsim.execution.workspace import Workspace
from sqlsim.query.cte import CTEBuilder, Query, build_insert
from sqlsim.query.ranking import RankingConfig, filter_by_kth_score, subtract_rounding_margin
from sqlsim.query.source import ITEMS
from sqlsim.recommender import aggregation, threshold_pruning
from sqlsim.recommender.baseline import BaselinePredictor
from sqlsim.recommender.encoded_ratings import EncodedRatings
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.ranker import Scorer, select_top_items
from sqlsim.recommender.similarities import SimilaritySource
from sqlsim.recommender.threshold_pruning import ThresholdPruner
from sqlsim.recommender.trend_factors import TrendFactors, apply_trend

SCORE_COLUMNS = frozendict(
    user_id=sa.Integer, item_id=sa.Integer, score=sa.Double, support=sa.BigInteger
)
THRESHOLD_COLUMNS = frozendict(user_id=sa.Integer, threshold=sa.Double)


class BatchScorer(Scorer):
    """Scores items by one model's similarities. Only recommendations need `users` (user_id)."""

    def __init__(
        self,
        encoded_ratings: EncodedRatings,
        model: RecommenderConfig,
        title: str,
        users: sa.Table | None = None,
    ) -> None:
        self.encoded_ratings, self.model = encoded_ratings, model
        self.workspace, self.ratings = encoded_ratings.workspace, encoded_ratings.ratings
        self._title, self._users = title, users

    def compute_predictions(self, pairs: sa.FromClause, *, clip: bool) -> Query:
        """Select `pairs`, with encoded ids, and each one's score and support."""
        workspace, model, axis = self.workspace, self.model, self.model.axis
        encoded_pairs = self.encoded_ratings.store_encoded("pairs", pairs)
        query = aggregation.select_distinct_pairs(encoded_pairs)
        distinct_pairs = workspace.create_table_as(
            "distinct_pairs", query, [axis.feature], [axis.entity]
        )
        feature_degrees = build_degrees(self.ratings, axis.feature)
        query = sum_degrees(distinct_pairs, axis.entity, axis.feature, feature_degrees)
        targets = workspace.create_table_as("targets", query, ["key"])

        ctes = CTEBuilder()
        contributions = aggregation.join_contributions(
            ctes,
            [self._similarities.build_block_similarities(ctes, targets)],
            self._deviations,
            model,
            self._select_block_pairs(ctes, distinct_pairs),
        )
        query = aggregation.aggregate_contributions(contributions, model, signed=self._is_signed)
        aggregates = self._store_blocks("predicting", ctes.build_query(query), targets)
        ctes = CTEBuilder()
        rating_range = model.select_rating_range(self.ratings) if clip else None
        query = aggregation.select_predictions(
            ctes, encoded_pairs, aggregates, self._baseline, rating_range
        )
        return ctes.build_query(query)

    def select_candidates(
        self, ctes: CTEBuilder, ranking: RankingConfig, lists: sa.FromClause | None
    ) -> sa.Table:
        """Compute a table of all candidates that may be among the users' top k."""
        workspace, similarities = self.workspace, self._similarities
        targets = self._store_targets(ranking)
        head_size = threshold_pruning.compute_head_size(
            workspace, self.model, ranking, targets, workspace.count_rows(self._deviations)
        )
        if not head_size or similarities.is_stored:
            return self._search_candidates(ranking, similarities, targets)

        log_plan("threshold pruning")
        query = sa.select(targets).order_by(targets.c.load.desc(), targets.c.key).limit(head_size)
        head = workspace.create_table_as("head", query)
        query = sa.select(targets).where(targets.c.key.not_in(sa.select(head.c.key)))
        tail = workspace.create_table_as("tail", query)
        head_similarities = similarities.store_for_targets(self._title, head)
        head_candidates = self._search_candidates(ranking, head_similarities, head)
        head_lists = workspace.create_table_as("lists", _rank_candidates(head_candidates, ranking))
        assert isinstance(head_similarities.rows, sa.Table)
        thresholds = _select_thresholds(head_lists, ranking).subquery()
        pruner = ThresholdPruner(
            workspace,
            self._deviations,
            head_similarities.rows,
            head_size,
            thresholds,
            self._trend_factors,
        )
        return self._search_candidates(ranking, similarities, tail, head_lists, pruner)

    def compute_untrended_scores(
        self, ranking: RankingConfig, trends: Sequence[TrendFactors | None]
    ) -> sa.Table:
        """Store the scores, without any trend, that may be in a top k under one of `trends`."""
        ctes, targets = CTEBuilder(), self._store_targets(ranking)
        block = self._similarities.build_block_similarities(ctes, targets)
        contributions = aggregation.join_contributions(ctes, [block], self._deviations, self.model)
        query = self._filter_offerable_items(
            ctes, self._select_scores(ctes, contributions), ranking
        )
        scores = ctes.add_cte("untrended_scores", query, materialized=True)
        pair_queries = []
        for factors in trends:
            trended_scores = apply_trend(ctes, scores, factors)
            query = _filter_top_candidates(ctes, trended_scores, ranking)
            pair_queries.append(query.with_only_columns(*trended_scores.c["user_id", "item_id"]))
        top_pairs = ctes.add_cte("top_pairs", sa.union_all(*pair_queries))
        query = sa.select(scores).where(~aggregation.is_pair_absent(scores, top_pairs))
        return self._store_blocks("recommending", ctes.build_query(query), targets)

    def _store_blocks(self, activity: str, query: Query, targets: sa.Table) -> sa.Table:
        """Run `query`, which selects `SCORE_COLUMNS`, for each block of `targets`."""
        table = self.workspace.create_table("scores", SCORE_COLUMNS)
        blocks = self._similarities.plan_blocks(self._deviations, targets)
        self.workspace.insert_blocks(f"{self._title}: {activity}", table, query, blocks)
        return table

    def _store_targets(self, ranking: RankingConfig) -> sa.Table:
        """Store (key, load): each target that needs scores, and a bound on its contributions."""
        assert self._users is not None
        bounds = self._similarities.select_contribution_bounds(self._deviations).subquery()
        if self.model.axis is ITEMS:
            is_target = ranking.build_candidate_predicate(CTEBuilder(), bounds.c.key)
        else:
            is_target = bounds.c.key.in_(sa.select(self._users))
        query = sa.select(bounds).where(is_target)
        return self.workspace.create_table_as("targets", query, ["key"])

    def _search_candidates(
        self,
        ranking: RankingConfig,
        similarities: SimilaritySource,
        targets: sa.Table,
        initial_lists: sa.Table | None = None,
        pruner: ThresholdPruner | None = None,
    ) -> sa.Table:
        """Store the rows that may be in a top k, among the `targets` and any `initial_lists`.

        Each worker raises a user's threshold to their k-th score, and skips lower scores.
        """
        assert self._users is not None
        capacity = 2 * self.workspace.count_rows(self._users) * ranking.k
        result = self.workspace.create_table("candidates", SCORE_COLUMNS)
        # The workers must not compute these cached properties on this thread's connection.
        _ = self._baseline, self._is_signed, self._trend_factors

        def search_blocks(worker: Workspace, assigned_blocks: Iterator[Block]) -> None:
            candidates = worker.create_table("worker_candidates", SCORE_COLUMNS)
            thresholds = worker.create_table("thresholds", THRESHOLD_COLUMNS)

            def replace_candidates(lists: sa.Table) -> None:
                worker.replace_contents(candidates, sa.select(*lists.c[*SCORE_COLUMNS]))
                worker.replace_contents(thresholds, _select_thresholds(lists, ranking))

            query = self._select_block_candidates(
                ranking, similarities, targets, thresholds, pruner
            )
            insert_block = worker.backend.prepare_statement(
                worker.connection, build_insert(candidates, query)
            )
            if initial_lists is not None:
                replace_candidates(initial_lists)
            for block in assigned_blocks:
                insert_block(block.range_parameters)
                if worker.count_rows(candidates) > capacity:
                    lists = worker.create_table_as("lists", _rank_candidates(candidates, ranking))
                    replace_candidates(lists)
                    worker.drop_tables(lists)
            new_rows = sa.select(candidates)
            if initial_lists is not None:
                new_rows = new_rows.where(candidates.c.item_id.in_(sa.select(targets.c.key)))
            worker.insert_from(result, new_rows)

        joined_fraction = threshold_pruning.RETAINED_FRACTION if pruner else 1
        blocks = similarities.plan_blocks(self._deviations, targets, joined_fraction)
        self.workspace.run_blocks(f"{self._title}: recommending", blocks, search_blocks)
        if initial_lists is not None:
            self.workspace.insert_from(result, sa.select(*initial_lists.c[*SCORE_COLUMNS]))
        return result

    def _select_block_candidates(
        self,
        ranking: RankingConfig,
        similarities: SimilaritySource,
        targets: sa.Table,
        thresholds: sa.Table,
        pruner: ThresholdPruner | None,
    ) -> Query:
        """Select one block's scores that reach their user's threshold and may be in a top k."""
        ctes, model = CTEBuilder(), self.model
        block = similarities.build_block_similarities(ctes, targets)
        if pruner is None:
            contributions = aggregation.join_contributions(ctes, [block], self._deviations, model)
        else:
            contributions = pruner.join_contributions(ctes, block, model, thresholds)
        scores = apply_trend(ctes, self._select_scores(ctes, contributions), self._trend_factors)
        query = (
            self._filter_offerable_items(ctes, scores, ranking)
            .outerjoin_from(scores, thresholds, thresholds.c.user_id == scores.c.user_id)
            .where(scores.c.score >= sa.func.coalesce(thresholds.c.threshold, scores.c.score))
        )
        candidates = ctes.add_cte("candidates", query, materialized=True)
        return ctes.build_query(_filter_top_candidates(ctes, candidates, ranking))

    def _select_scores(self, ctes: CTEBuilder, contributions: sa.FromClause) -> sa.FromClause:
        """Select (user_id, item_id, score, support): aggregated `contributions` plus baseline."""
        query = aggregation.aggregate_contributions(
            contributions, self.model, signed=self._is_signed
        )
        aggregates = ctes.add_cte("aggregates", query)
        return ctes.add_cte("item_scores", self._baseline.add_baseline(aggregates))

    def _filter_offerable_items(
        self, ctes: CTEBuilder, scores: sa.FromClause, ranking: RankingConfig
    ) -> Query:
        """Select a block's `scores` that pass `among`, `exclude` and `include_rated`."""
        query = sa.select(scores).where(ranking.build_candidate_predicate(ctes, scores.c.item_id))
        if self.model.include_rated:
            return query
        rated_pairs = self._select_block_pairs(ctes, self.encoded_ratings.rated_pairs)
        return query.where(aggregation.is_pair_absent(scores, rated_pairs))

    def _select_block_pairs(self, ctes: CTEBuilder, pairs: sa.FromClause) -> sa.FromClause:
        """Select the `pairs` whose target is in the current block."""
        query = sa.select(pairs).where(is_in_block(pairs.c[self.model.axis.entity]))
        return ctes.add_cte("block_pairs", query, materialized=False)

    @cached_property
    def _similarities(self) -> SimilaritySource:
        return SimilaritySource.from_model(self.encoded_ratings, self.model)

    @cached_property
    def _trend_factors(self) -> TrendFactors | None:
        return self.encoded_ratings.store_trend_factors(self.model)

    @cached_property
    def _baseline(self) -> BaselinePredictor:
        """The baseline, whose biases are fitted in one statement and stored."""
        ctes, model, workspace = CTEBuilder(), self.model, self.workspace
        baseline = BaselinePredictor.from_model(ctes, self.ratings, model)
        if not baseline.biases:
            return baseline
        side_queries = (
            sa.select(sa.literal(axis.name).label("side"), biases.c.id, biases.c.bias)
            for axis, biases in baseline.biases.items()
        )
        query = sa.select(ctes.add_cte("biases", sa.union_all(*side_queries)))
        table = workspace.create_table_as("biases", ctes.build_query(query), ["side", "id"])
        stored_biases = {
            axis: sa.select(table.c.id, table.c.bias).where(table.c.side == axis.name).subquery()
            for axis in baseline.biases
        }
        if baseline.mean is None:
            return BaselinePredictor(stored_biases)
        if model.rating_scale:
            mean = model.rating_scale[0]
        else:
            mean = workspace.fetch_scalar(sa.select(sa.func.avg(self.ratings.c.rating)))
        return BaselinePredictor(stored_biases, sa.cast(mean, sa.Double))

    @cached_property
    def _deviations(self) -> sa.Table:
        """(user_id, item_id, deviation) and any `recency`, for the ratings that may contribute."""
        axis, ctes = self.model.axis, CTEBuilder()
        rows = ctes.add_cte("deviations", self._baseline.select_deviations(self.ratings))
        rows = aggregation.add_recency_weights(ctes, rows, self.model)
        column_names = (*aggregation.PAIR_COLUMNS, "deviation", "recency")
        query = sa.select(*(column for column in rows.c if column.name in column_names))
        if self._users is not None and axis is ITEMS:
            query = query.where(rows.c.user_id.in_(sa.select(self._users)))
        query = ctes.build_query(query.order_by(rows.c[axis.feature]))
        return self.workspace.create_table_as("deviations", query, [axis.entity], [axis.feature])

    @cached_property
    def _is_signed(self) -> bool:
        """Whether any deviation is negative, so that contributions may cancel."""
        query = sa.select(self._deviations).where(self._deviations.c.deviation < 0)
        return bool(self.workspace.fetch_first_row(query))


def _filter_top_candidates(
    ctes: CTEBuilder, candidates: sa.FromClause, ranking: RankingConfig
) -> Query:
    """Select the `candidates` that may be in their user's top k. Under a rule, any of them may."""
    k = None if ranking.has_rules else ranking.k
    return filter_by_kth_score(ctes, candidates, ["user_id"], candidates.c.score, k, False)


def _select_thresholds(lists: sa.FromClause, ranking: RankingConfig) -> Query:
    """Select (user_id, threshold): the score that an item needs to enter each full list."""
    threshold = subtract_rounding_margin(lists.c.score).label("threshold")
    return sa.select(lists.c.user_id, threshold).where(lists.c.rank == ranking.k)


def _rank_candidates(candidates: sa.FromClause, ranking: RankingConfig) -> Query:
    """Build a standalone statement for each user's top k of `candidates`."""
    ctes = CTEBuilder()
    return ctes.build_query(select_top_items(ctes, candidates, ranking))
