"""The statements that score one block of a top-k search, and prune candidates between blocks.

A block keeps only the pairs that may still reach some entity's top k. A *sort score* is a score
signed so that larger is better. A candidate's `key` combines its sort score and its tie-break in
one number. Each entity has the `kth_key` of its candidates so far, and a `threshold`, which is a
sort score just below that key and is cheaper to test.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from sqlsim.execution.blocks import is_in_block
from sqlsim.execution.plans import JoinPlan, PairListPlan
from sqlsim.functions import Expression, absolute, double, greatest, least
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns, substitute_columns
from sqlsim.query.ranking import (
    MIN_SCORE_MAGNITUDE,
    NO_THRESHOLD,
    RankingConfig,
    aggregate_kth_largest,
    build_score_predicate,
    filter_by_kth_score,
    round_score,
    select_top_k_per_entity,
    subtract_rounding_margin,
)

TIEBREAK_LEVELS = 2**19  # the distinct values that a double has left below a rounded score
MAX_OVERLAP_WITH_POSITION = 32  # below this overlap, a key also encodes the neighbour's id order

CANDIDATE_COLUMNS = frozendict(
    id=sa.Integer, neighbor_id=sa.Integer, score=sa.Double, overlap=sa.BigInteger, key=sa.Double
)


@dataclass(frozen=True)
class CandidateQueryBuilder:
    """Builds the statements of one search, in which ids are the indexes of `entities`.

    `entities` has each entity's statistics and, for a top k, its `threshold` and `kth_key`.
    """

    scoring: SimilarityConfig
    ranking: RankingConfig
    entities: sa.FromClause
    entity_count: int
    feature_count: int

    def select_block_candidates(self, plan: JoinPlan, *, in_lanes: bool) -> Query:
        """Select the `CANDIDATE_COLUMNS` of one block's pairs that may reach a top k."""
        ctes, metric = CTEBuilder(), self.scoring.metric
        is_reindexed = plan.left_vectors is not plan.right_vectors
        is_filtered = self.ranking.among is not None or self.ranking.exclude is not None
        has_floors = "floor" in self.entities.c
        is_needed = {"allowed": is_filtered, "position": is_reindexed, "floor": has_floors}
        extra_columns = [name for name in is_needed if is_needed[name]]
        statistics = self._build_pair_statistics(
            ctes, plan, ["threshold", *extra_columns], in_lanes
        )
        pruned = ctes.add_cte(
            "pruned_pairs",
            self._filter_by_threshold(statistics, extra_columns, plan.bidirectional),
            materialized=True,
        )

        def select_scores(
            id: Expression, neighbor_id: Expression, raw_score: Expression, neighbor_side: str
        ) -> Query:
            score = pairs.adjust_score(raw_score, pruned.c.overlap, self.scoring).label("score")
            pair = id.label("id"), neighbor_id.label("neighbor_id")
            query = sa.select(*pair, score, pruned.c.overlap)
            return query.where(pruned.c[f"{neighbor_side}_allowed"]) if is_filtered else query

        forward = select_scores(pruned.c.id, pruned.c.neighbor_id, pruned.c.raw_score, "y")
        if is_reindexed:
            forward = forward.where(pruned.c.x_position != pruned.c.y_position)
        else:
            forward = forward.where(pruned.c.id != pruned.c.neighbor_id)
        if has_floors:
            floor = self._subtract_margin(pruned.c.y_floor)
            forward = forward.where(self._to_sort_score(forward.selected_columns.score) >= floor)
        scores = ctes.add_cte("forward_scores", forward, materialized=False)
        sort_score = self._to_sort_score(scores.c.score)
        query: Query | sa.CompoundSelect[Any] = filter_by_kth_score(
            ctes, scores, ["id"], sort_score, self.ranking.k, metric.angular
        )
        if plan.bidirectional:
            raw_score = pruned.c.raw_score if metric.symmetric else pruned.c.reverse_raw_score
            reverse = select_scores(pruned.c.neighbor_id, pruned.c.id, raw_score, "x")
            if not isinstance(plan, PairListPlan):
                # Within its left range, a block has already joined each pair in both directions.
                reverse = reverse.where(~is_in_block(pruned.c.neighbor_id))
            estimate = self._estimate_sort_score(raw_score, pruned.c.overlap)
            query = sa.union_all(query, reverse.where(estimate >= pruned.c.y_threshold))

        candidates = ctes.add_cte("block_candidates", query, materialized=True)
        reaches_min_score = build_score_predicate(
            metric, candidates.c.score, self.ranking.min_score
        )
        keyed = ctes.add_cte("keyed", self.add_sort_key(candidates).where(reaches_min_score))
        return ctes.build_query(self.filter_by_kth_key(keyed))

    def select_block_edges(self, plan: JoinPlan, *, in_lanes: bool) -> Query:
        """Select few edges with the same components as the block's pairs that reach `min_score`.

        Each neighbour, and each entity that links to it, is joined to the lowest of those entities.
        """
        ctes, metric, min_score = CTEBuilder(), self.scoring.metric, self.ranking.min_score
        statistics = self._build_pair_statistics(ctes, plan, [], in_lanes)
        query = sa.select(statistics).where(statistics.c.id != statistics.c.neighbor_id)
        if self._max_clipped_score < self._to_sort_score(min_score):
            threshold = subtract_rounding_margin(
                self._to_sort_score(double(min_score)), angular=metric.angular
            )
            estimate = self._estimate_sort_score(self.scoring.formula, statistics.c.overlap)
            query = query.where(estimate >= threshold)
        pruned = ctes.add_cte("pruned_pairs", query, materialized=True)
        scores = pairs.apply_formula(ctes, pruned, self.scoring)
        hub = sa.func.min(scores.c.id).over(partition_by=scores.c.neighbor_id).label("hub")
        is_link = build_score_predicate(metric, scores.c.score, min_score)
        links = ctes.add_cte(
            "links",
            sa.select(scores.c.id, scores.c.neighbor_id, hub).where(is_link),
            materialized=True,
        )
        edges = sa.union(
            sa.select(links.c.id, links.c.hub), sa.select(links.c.neighbor_id, links.c.hub)
        )
        return ctes.build_query(sa.select(ctes.add_cte("edges", edges)))

    def _build_pair_statistics(
        self, ctes: CTEBuilder, plan: JoinPlan, extra_columns: list[str], in_lanes: bool
    ) -> sa.FromClause:
        """Build a block's pair sums, with both entities' totals and `extra_columns`."""
        pair_sums = plan.build_pair_sums(ctes, in_lanes=in_lanes)
        totals = pairs.EntityTotals(self.entities, self.entities, self.feature_count)
        return pairs.join_entity_totals(ctes, pair_sums, self.scoring.sums, totals, extra_columns)

    def _filter_by_threshold(
        self, statistics: sa.FromClause, extra_columns: list[str], bidirectional: bool
    ) -> Query:
        """Select pairs whose estimate reaches `x_threshold` or, if `bidirectional`, either one."""
        formula, overlap = self.scoring.formula, statistics.c.overlap
        x_threshold, y_threshold = statistics.c.x_threshold, statistics.c.y_threshold
        query = sa.select(
            *statistics.c["id", "neighbor_id", "overlap", "y_threshold"],
            formula.label("raw_score"),
            *(statistics.c[f"{side}_{name}"] for name in extra_columns for side in "xy"),
        )
        if self.scoring.effective_min_overlap > 1:
            query = query.where(overlap >= self.scoring.effective_min_overlap)
        estimate = self._estimate_sort_score(formula, overlap)
        if not bidirectional:
            return query.where(estimate >= x_threshold)
        if self.scoring.metric.symmetric:
            return query.where(estimate >= least(x_threshold, y_threshold))
        swapped_totals = {
            f"{side}_{name}": statistics.c[f"{opposite_side}_{name}"]
            for name in self.scoring.sums.entity_totals
            for side, opposite_side in ("xy", "yx")
        }
        reverse_formula = substitute_columns(formula, swapped_totals)
        reverse_estimate = self._estimate_sort_score(reverse_formula, overlap)
        query = query.add_columns(reverse_formula.label("reverse_raw_score"))
        return query.where((estimate >= x_threshold) | (reverse_estimate >= y_threshold))

    def _estimate_sort_score(self, raw_score: Expression, overlap: Expression) -> Expression:
        """Build the sort score with shrinkage, but without clipping or rounding."""
        return self._to_sort_score(pairs.apply_shrinkage(raw_score, overlap, self.scoring))

    def _subtract_margin(self, sort_score: Expression) -> Expression:
        """Build a value below every sort score that rounds to `sort_score`, even to 0."""
        angular = self.scoring.metric.angular
        return subtract_rounding_margin(sort_score, angular=angular) - MIN_SCORE_MAGNITUDE

    def _to_sort_score[Score: (Expression, float)](self, score: Score) -> Score:
        """Negate `score` if the metric is a distance, so that larger is better."""
        return -score if self.scoring.metric.distance else score

    def _build_sort_key(self, score: Expression, tiebreak: Expression) -> Expression:
        """Combine the rounded `score` and `tiebreak` in a number that never inverts their order."""
        angular = self.scoring.metric.angular
        sort_score = self._to_sort_score(round_score(score, angular))
        # The increment is less than half a unit in the ninth digit.
        increment = double(least(tiebreak, TIEBREAK_LEVELS)) * 2.0**-50
        if angular:
            return sort_score + increment
        return sort_score + increment * greatest(absolute(sort_score), MIN_SCORE_MAGNITUDE)

    def add_sort_key(self, scores: sa.FromClause) -> Query:
        """Select `scores` as candidates, with their `key`.

        Millions of pairs can tie on the score and a small overlap, so half of the tie-break levels
        encode the neighbour's position for such overlaps.
        """
        query, overlap = self._select_with_position(scores), scores.c.overlap
        position = double(query.selected_columns.position)
        precedence = 1 - position * (1 / max(self.entity_count, 1))
        levels_per_overlap = TIEBREAK_LEVELS / 2 / MAX_OVERLAP_WITH_POSITION
        tiebreak = sa.case(
            (overlap < MAX_OVERLAP_WITH_POSITION, (overlap + precedence) * levels_per_overlap),
            else_=overlap + TIEBREAK_LEVELS / 2,
        )
        key = self._build_sort_key(scores.c.score, tiebreak).label("key")
        return query.with_only_columns(*scores.c["id", "neighbor_id", "score", "overlap"], key)

    def _select_with_position(self, scores: sa.FromClause) -> Query:
        """Select `scores` with the neighbour's `position` in id order."""
        entities = self.entities
        query = select_with_columns(scores, position=entities.c.position)
        return query.join_from(scores, entities, entities.c.entity == scores.c.neighbor_id)

    def select_kth_keys(self, candidates: sa.FromClause) -> Query:
        """Select (entity, kth_key): the k-th largest key of each entity's `candidates`."""
        kth_key = aggregate_kth_largest(candidates.c.key, self.ranking.k).label("kth_key")
        return sa.select(candidates.c.id.label("entity"), kth_key).group_by(candidates.c.id)

    def update_thresholds(self, kth_keys: sa.FromClause) -> Query:
        """Select `entities`, with `kth_key` and `threshold` raised where `kth_keys` is higher."""
        entities = self.entities
        kth_key = greatest(entities.c.kth_key, sa.func.coalesce(kth_keys.c.kth_key, NO_THRESHOLD))
        threshold = self._subtract_margin(kth_key)
        threshold = sa.case((threshold > self._max_clipped_score, threshold), else_=NO_THRESHOLD)
        query = select_with_columns(entities, kth_key=kth_key, threshold=threshold)
        return query.outerjoin_from(entities, kth_keys, kth_keys.c.entity == entities.c.entity)

    @property
    def _max_clipped_score(self) -> float:
        """The highest sort score of a pair whose formula is clipped up into the metric's range."""
        metric = self.scoring.metric
        lowest = max(-metric.range[1] if metric.distance else metric.range[0], NO_THRESHOLD)
        is_shrunk = lowest > NO_THRESHOLD and (self.scoring.shrinkage or metric.degrees_lost)
        return max(lowest, 0) if is_shrunk else lowest

    def filter_by_kth_key(self, candidates: sa.FromClause) -> Query:
        """Select the `candidates` whose key is at least their entity's `kth_key`."""
        entities = self.entities
        # COALESCE keeps DuckDB from making the comparison a join condition, which is slower.
        reaches_kth_key = sa.func.coalesce(candidates.c.key >= entities.c.kth_key, sa.false())
        query = sa.select(candidates).where(reaches_kth_key)
        return query.join_from(candidates, entities, entities.c.entity == candidates.c.id)

    def select_top_k(self, candidates: sa.FromClause) -> Query:
        """Select (id, neighbor_id, rank, score, overlap) for each entity's best k `candidates`."""
        ctes, metric, ranking = CTEBuilder(), self.scoring.metric, RankingConfig(self.ranking.k)
        rows = ctes.add_cte("positioned", self._select_with_position(candidates))
        return ctes.build_query(select_top_k_per_entity(ctes, rows, metric, ranking, "position"))
