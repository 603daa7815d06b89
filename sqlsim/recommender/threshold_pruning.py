"""Skips most small similarities when summing contributions for many users, with the same result.

The *head*, which is the items with the most contributions, is scored first. That gives each user a
threshold. A contributor's similarities to the remaining items are mostly far smaller than those to
the head. Each is rounded up to the contributor's `cutoff`, so that only those above it need to be
joined. That bounds every score, and only pairs whose bound reaches the threshold are scored.
"""

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double, greatest, least
from sqlsim.query.cte import CTEBuilder, select_with_columns
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import ITEMS
from sqlsim.recommender.aggregation import aggregate_contributions, join_contributions
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.trend_factors import TrendFactors, apply_trend

CUTOFF_FRACTION = 0.7  # of a contributor's mean similarity to the head
RETAINED_FRACTION = 0.2  # of the contributions that are still joined, approximately
MAX_OFFSET_FRACTION = 0.9  # of a user's threshold. Above it, too many bounds would reach it.


def compute_head_size(
    workspace: Workspace,
    model: RecommenderConfig,
    ranking: RankingConfig,
    targets: sa.Table,
    rating_count: int,
) -> int:
    """Return how many `targets` (key, load) to score first, or 0 if pruning would save nothing."""
    if not (model.method == "sum" and model.axis is ITEMS and workspace.is_private):
        return 0
    planner = workspace.planner_config
    head_size: int = planner.pruning_head_items_per_rank * ranking.k
    query = sa.select(sa.func.count(), sa.func.sum(least(targets.c.load, rating_count)))
    target_count, contribution_count = workspace.fetch_first_row(query)
    if target_count > 2 * head_size and contribution_count >= planner.pruning_min_contributions:
        return head_size
    return 0


class ThresholdPruner:
    """Bounds scores, given the similarities to the head and the `thresholds` that it yielded."""

    def __init__(
        self,
        workspace: Workspace,
        deviations: sa.Table,
        head_similarities: sa.FromClause,
        head_size: int,
        thresholds: sa.FromClause,
        trend_factors: TrendFactors | None,
    ) -> None:
        self._trend_factors, ctes = trend_factors, CTEBuilder()
        head_similarities = self._apply_trend(ctes, head_similarities)
        contributor_id = head_similarities.c.contributor_id
        cutoff = sa.func.sum(head_similarities.c.similarity) * (CUTOFF_FRACTION / head_size)
        query = sa.select(contributor_id, cutoff.label("cutoff")).group_by(contributor_id)
        self._cutoffs = cutoffs = workspace.create_table_as("cutoffs", ctes.build_query(query))

        # A user's bound offset is the score of an item whose similarities all equal the cutoffs.
        weight = greatest(deviations.c.deviation, 0) * deviations.c.get("recency", double(1))
        bound_offset = sa.func.sum(weight * cutoffs.c.cutoff, type_=sa.Double)
        query = (
            sa.select(deviations.c.user_id, bound_offset.label("bound_offset"))
            .where(cutoffs.c.contributor_id == deviations.c.item_id)
            .where(thresholds.c.user_id == deviations.c.user_id)
            .group_by(deviations.c.user_id, thresholds.c.threshold)
            .having(bound_offset < thresholds.c.threshold * MAX_OFFSET_FRACTION)
        )
        self._offsets = workspace.create_table_as("bound_offsets", query)

        def store_deviations(predicate: sa.ColumnElement[bool]) -> sa.Table:
            query = sa.select(deviations).where(predicate).order_by(deviations.c.item_id)
            return workspace.create_table_as("deviations", query)

        is_bounded = deviations.c.user_id.in_(sa.select(self._offsets.c.user_id))
        self._bounded_deviations = store_deviations(is_bounded)
        self._unbounded_deviations = store_deviations(~is_bounded)

    def join_contributions(
        self,
        ctes: CTEBuilder,
        similarities: sa.FromClause,
        model: RecommenderConfig,
        thresholds: sa.FromClause,
    ) -> sa.FromClause:
        """Select all contributions of `similarities` to the pairs that may reach a threshold."""
        similarities = ctes.add_cte("all_similarities", sa.select(similarities), materialized=True)
        pairs = self._select_candidate_pairs(ctes, similarities, model, thresholds)
        is_candidate = similarities.c.target_id.in_(sa.select(pairs.c.item_id))
        candidate_similarities = ctes.add_cte(
            "candidate_similarities", sa.select(similarities).where(is_candidate)
        )
        bounded_rows = join_contributions(
            ctes, [candidate_similarities], self._bounded_deviations, model, pairs
        )
        unbounded_rows = join_contributions(ctes, [similarities], self._unbounded_deviations, model)
        query = sa.union_all(sa.select(bounded_rows), sa.select(unbounded_rows))
        return ctes.add_cte("contributions", query)

    def _apply_trend(self, ctes: CTEBuilder, similarities: sa.FromClause) -> sa.FromClause:
        """Scale `similarities` by their target's trend, so that bounds compare with thresholds."""
        return apply_trend(ctes, similarities, self._trend_factors, "similarity", "target_id")

    def _select_candidate_pairs(
        self,
        ctes: CTEBuilder,
        similarities: sa.FromClause,
        model: RecommenderConfig,
        thresholds: sa.FromClause,
    ) -> sa.FromClause:
        """Select the (user_id, item_id) of bounded users whose bound reaches their threshold."""
        cutoffs, deviations, offsets = self._cutoffs, self._bounded_deviations, self._offsets
        similarities = self._apply_trend(ctes, similarities)
        excess = similarities.c.similarity - sa.func.coalesce(cutoffs.c.cutoff, 0.0)
        query = select_with_columns(similarities, similarity=excess).outerjoin_from(
            similarities, cutoffs, cutoffs.c.contributor_id == similarities.c.contributor_id
        )
        excess_similarities = ctes.add_cte("excess_similarities", query.where(excess > 0))
        query = sa.select(deviations).where(deviations.c.deviation > 0)
        positive_deviations = ctes.add_cte("positive_deviations", query, materialized=False)
        contributions = join_contributions(ctes, [excess_similarities], positive_deviations, model)
        excess_scores = ctes.add_cte(
            "excess_scores", aggregate_contributions(contributions, model, signed=False)
        )
        query = sa.select(excess_scores.c.user_id, excess_scores.c.item_id).where(
            offsets.c.user_id == excess_scores.c.user_id,
            thresholds.c.user_id == excess_scores.c.user_id,
            excess_scores.c.score + offsets.c.bound_offset >= thresholds.c.threshold,
        )
        return ctes.add_cte("candidate_pairs", query, materialized=True)
