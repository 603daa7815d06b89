"""The similarities that a batch joins, stored in a table or computed for each block of targets."""

from dataclasses import dataclass

import sqlalchemy as sa

from sqlsim.execution.block_scorer import BlockScorer
from sqlsim.execution.blocks import Block, CostEstimate, is_in_block, plan_parallel_row_blocks
from sqlsim.execution.id_encoding import build_degrees, sum_degrees
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.source import ITEMS
from sqlsim.recommender import aggregation
from sqlsim.recommender.encoded_ratings import EncodedRatings
from sqlsim.recommender.model import RecommenderConfig

SIMILARITY_COLUMNS = frozendict(
    target_id=sa.Integer, contributor_id=sa.Integer, similarity=sa.Double, overlap=sa.BigInteger
)


@dataclass(frozen=True)
class SimilaritySource:
    """`rows` is a table where each entity has few neighbours, and otherwise a `BlockScorer`.

    With a `BlockScorer`, self-similarities come from each entity's first of `nearest_neighbors`.
    """

    encoded_ratings: EncodedRatings
    model: RecommenderConfig
    rows: sa.Table | BlockScorer
    nearest_neighbors: sa.FromClause | None = None

    @classmethod
    def from_model(
        cls, encoded_ratings: EncodedRatings, model: RecommenderConfig
    ) -> SimilaritySource:
        """Store the similarities of `model` if its lists of neighbours are limited."""
        has_self = model.includes_self_similarity
        if model.table is None and model.fit is None and not model.limits_neighbors:
            nearest_neighbors = encoded_ratings.compute_neighbors(model, 1) if has_self else None
            return cls(encoded_ratings, model, encoded_ratings.get_scorer(model), nearest_neighbors)
        ctes, neighbors = CTEBuilder(), encoded_ratings.compute_neighbors(model, model.neighbors)
        rows = _select_all_similarities(ctes, neighbors, neighbors if has_self else None, model)
        query = ctes.build_query(sa.select(rows).order_by(rows.c.target_id))
        table = encoded_ratings.workspace.create_table_as(
            "similarities", query, ["target_id", "contributor_id"]
        )
        return cls(encoded_ratings, model, table)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.rows, sa.Table)

    def build_block_similarities(self, ctes: CTEBuilder, targets: sa.Table) -> sa.FromClause:
        """Select the similarities to those `targets` (key) that are in the current block."""
        rows, nearest_neighbors = self.rows, self.nearest_neighbors
        target_ids = sa.select(targets.c.key)

        def is_block_target(id: sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
            return is_in_block(id) & id.in_(target_ids)

        if not isinstance(rows, BlockScorer):
            query = sa.select(rows).where(is_block_target(rows.c.target_id))
            return ctes.add_cte("block_similarities", query, materialized=False)
        scores = rows.build_block_scores(ctes, target_ids, reverse=self.model.axis is ITEMS)
        query = sa.select(scores).where(scores.c.id != scores.c.neighbor_id)
        neighbor_scores = ctes.add_cte("neighbor_scores", query)
        if nearest_neighbors is not None:
            query = sa.select(nearest_neighbors).where(is_block_target(nearest_neighbors.c.id))
            nearest_neighbors = ctes.add_cte("nearest_neighbors", query)
        return _select_all_similarities(ctes, neighbor_scores, nearest_neighbors, self.model)

    def store_for_targets(self, title: str, targets: sa.Table) -> SimilaritySource:
        """Compute the similarities to a few `targets`, and return them as a stored source."""
        assert isinstance(self.rows, BlockScorer)
        ctes, encoded_ratings = CTEBuilder(), self.encoded_ratings
        table = encoded_ratings.workspace.create_table("similarities", SIMILARITY_COLUMNS)
        query = ctes.build_query(sa.select(self.build_block_similarities(ctes, targets)))
        entity_count = encoded_ratings.count_entities(self.model.axis)
        blocks = self.rows.plan_blocks(entity_count, sa.select(targets.c.key))
        encoded_ratings.workspace.insert_blocks(title, table, query, blocks)
        return SimilaritySource(encoded_ratings, self.model, table)

    def select_contribution_bounds(self, deviations: sa.Table) -> Query:
        """Select (key, load): each target, and an upper bound on its number of contributions."""
        rows, rating_counts = self.rows, build_degrees(deviations, self.model.axis.entity)
        if not isinstance(rows, BlockScorer):
            return sum_degrees(rows, "target_id", "contributor_id", rating_counts)
        feature_counts = sum_degrees(rows.vectors, "feature", "entity", rating_counts).subquery()
        return sum_degrees(rows.vectors, "entity", "feature", feature_counts)

    def plan_blocks(
        self, deviations: sa.Table, targets: sa.Table, joined_fraction: float = 1
    ) -> list[Block]:
        """Split `targets` (key, load) into blocks, where `joined_fraction` of a load is joined."""
        workspace, axis, rows = self.encoded_ratings.workspace, self.model.axis, self.rows
        if isinstance(rows, BlockScorer):
            query = rows.select_join_cardinalities()
        else:
            query = sa.select(build_degrees(rows, "target_id"))
        similarity_rows = dict(workspace.fetch_rows(query))
        deviation_count = workspace.count_rows(deviations)
        entity_count = self.encoded_ratings.count_entities(axis)
        feature_count = self.encoded_ratings.count_entities(axis.opposite)

        def estimate_cost(target_id: int, contribution_bound: float) -> CostEstimate:
            contribution_count = min(contribution_bound, deviation_count) * joined_fraction
            # Contributions that must be ranked all stay in memory. Others are summed as a stream.
            resident_rows = contribution_count
            if not self.model.limits_contributions:
                resident_rows = min(contribution_count, feature_count)
            return CostEstimate(
                target_id,
                min(similarity_rows[target_id], entity_count) + resident_rows,
                similarity_rows[target_id] + contribution_count,
            )

        estimates = [
            estimate_cost(target_id, contribution_bound)
            for target_id, contribution_bound in workspace.fetch_rows(sa.select(targets))
            if target_id in similarity_rows
        ]
        width = max(entity_count, feature_count)
        return plan_parallel_row_blocks(estimates, width, workspace.planner_config)


def _select_all_similarities(
    ctes: CTEBuilder,
    scores: sa.FromClause,
    nearest_neighbors: sa.FromClause | None,
    model: RecommenderConfig,
) -> sa.FromClause:
    """Select the similarities of `scores`, and with `nearest_neighbors` the self-similarities."""
    similarities = aggregation.select_similarities(ctes, scores, model)
    if nearest_neighbors is None:
        return similarities
    self_similarities = aggregation.select_self_similarities(ctes, nearest_neighbors, model)
    query = sa.union_all(sa.select(similarities), sa.select(self_similarities))
    return ctes.add_cte("all_similarities", query)
