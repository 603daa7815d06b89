"""Computes all the scores of a block of entities, for callers that cannot prune by score."""

import sqlalchemy as sa

from sqlsim.execution.blocks import Block, CostEstimate, is_in_block, plan_parallel_row_blocks
from sqlsim.execution.id_encoding import (
    build_degrees,
    decode_pairs,
    encode_ids,
    encode_ranking,
    map_ids,
    sum_degrees,
)
from sqlsim.execution.stages import log_plan, log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig, select_top_k_with_threshold

NEIGHBOR_COLUMNS = frozendict(
    id=sa.Integer,
    neighbor_id=sa.Integer,
    rank=sa.BigInteger,
    score=sa.Double,
    overlap=sa.BigInteger,
)


class BlockScorer:
    """Scores any range of the encoded entities of `vectors` against all of them.

    `pair_sums_table` holds stored pair sums, which replace the join and serve several formulas.
    """

    def __init__(
        self,
        workspace: Workspace,
        vectors: sa.Table,
        scoring: SimilarityConfig,
        feature_count: int,
        pair_sums_table: sa.Table | None = None,
    ) -> None:
        self.workspace = workspace
        self.vectors = vectors
        self.scoring = scoring
        self.feature_count = feature_count
        self.pair_sums_table = pair_sums_table
        totals = workspace.create_table_as(
            "totals", pairs.select_entity_totals(vectors, scoring.sums), ["entity"]
        )
        self._totals = pairs.EntityTotals(totals, totals, feature_count)

    @staticmethod
    def store_vectors(workspace: Workspace, vectors: Query) -> sa.Table:
        """Store the encoded `vectors` in entity order, so that a block reads one range."""
        query = vectors.order_by(vectors.selected_columns.entity)
        return workspace.store_stage("Encode vectors", "vectors", query, ["entity"], ["feature"])

    def select_join_cardinalities(self) -> Query:
        """Select (key, load): each entity, and the number of rows that scoring it joins."""
        feature_degrees = build_degrees(self.vectors, "feature")
        return sum_degrees(self.vectors, "entity", "feature", feature_degrees)

    def plan_blocks(self, entity_count: int, requested_ids: Query | None = None) -> list[Block]:
        """Plan row blocks for `requested_ids`, or for all `entity_count` entities."""
        cardinalities = self.select_join_cardinalities().subquery()
        query = sa.select(cardinalities)
        if requested_ids is not None:
            query = query.where(cardinalities.c.key.in_(requested_ids))
        estimates = (
            CostEstimate(index, min(joined_rows, entity_count), joined_rows)
            for index, joined_rows in self.workspace.fetch_rows(query)
        )
        return plan_parallel_row_blocks(estimates, entity_count, self.workspace.planner_config)

    def build_block_sums(
        self, ctes: CTEBuilder, requested_ids: Query | None, *, reverse: bool = False
    ) -> sa.FromClause:
        """Build a block's pair sums. With `reverse`, its entities are in `neighbor_id`."""
        if self.pair_sums_table is not None:
            pair_sums = _build_block_rows(ctes, self.pair_sums_table, "id", requested_ids)
        else:
            block_vectors = _build_block_rows(ctes, self.vectors, "entity", requested_ids)
            shared = pairs.build_shared_features(ctes, block_vectors, self.vectors)
            # Swapping the sums is cheaper than swapping the joined rows, but is not always valid.
            if reverse and not self.scoring.is_reversible:
                swapped = select_swapped_pairs(shared, x=shared.c.y, y=shared.c.x)
                shared = ctes.add_cte("swapped", swapped, materialized=False)
                return pairs.build_pair_sums(ctes, shared, self.scoring)
            pair_sums = pairs.build_pair_sums(ctes, shared, self.scoring)
        return ctes.add_cte("swapped", select_swapped_pairs(pair_sums)) if reverse else pair_sums

    def build_block_scores(
        self, ctes: CTEBuilder, requested_ids: Query | None = None, *, reverse: bool = False
    ) -> sa.FromClause:
        """Build (id, neighbor_id, score, overlap) for the pairs of `build_block_sums`."""
        is_symmetric = self.scoring.metric.symmetric
        pair_sums = self.build_block_sums(ctes, requested_ids, reverse=reverse and not is_symmetric)
        statistics = pairs.join_entity_totals(ctes, pair_sums, self.scoring.sums, self._totals)
        scores = pairs.apply_formula(ctes, statistics, self.scoring)
        if reverse and is_symmetric:
            return ctes.add_cte("swapped", select_swapped_pairs(scores))
        return scores

    def compute_top_k(self, ranking: RankingConfig, entity_count: int) -> sa.Table:
        """Store the `NEIGHBOR_COLUMNS` of each top k. `ranking` comes from `encode_ranking`."""
        ctes, requested_ids = CTEBuilder(), ranking.ids
        assert requested_ids is None or isinstance(requested_ids, sa.Select)
        scores = self.build_block_scores(ctes, requested_ids)
        is_allowed = ranking.build_candidate_predicate(ctes, scores.c.neighbor_id)
        candidates = ctes.add_cte(
            "candidates", sa.select(scores).where(scores.c.id != scores.c.neighbor_id, is_allowed)
        )
        query = select_top_k_with_threshold(ctes, candidates, self.scoring.metric, ranking)
        blocks = self.plan_blocks(entity_count, requested_ids)
        log_plan(
            "unpruned join",
            joined_rows=sum(block.cost for block in blocks),
            groupings=(block.grouping for block in blocks),
        )
        with log_stage("Rank neighbours") as stage:
            table = self.workspace.create_table("neighbors", NEIGHBOR_COLUMNS)
            self.workspace.insert_blocks("Ranking", table, ctes.build_query(query), blocks)
            if stage.is_logged:
                stage.row_count = self.workspace.count_rows(table)
        return table


def _build_block_rows(
    ctes: CTEBuilder, rows: sa.FromClause, index_column: str, requested_ids: Query | None
) -> sa.FromClause:
    """Build the `rows` whose `index_column` is in the block, and in any `requested_ids`."""
    query = sa.select(rows).where(is_in_block(rows.c[index_column]))
    if requested_ids is not None:
        query = query.where(rows.c[index_column].in_(requested_ids))
    return ctes.add_cte("block_rows", query, materialized=False)


def select_swapped_pairs(rows: sa.FromClause, **columns: Expression) -> Query:
    """Select `rows` with `id` and `neighbor_id` swapped, and with any `columns` replaced."""
    return select_with_columns(rows, id=rows.c.neighbor_id, neighbor_id=rows.c.id, **columns)


def compute_unpruned_top_k(
    workspace: Workspace, vectors: sa.FromClause, scoring: SimilarityConfig, ranking: RankingConfig
) -> tuple[sa.Table, int]:
    """Return the result of `top_k.compute_top_k` by ranking every pair, without thresholds."""
    dictionary = encode_ids(workspace, vectors.c.entity)
    encoded = BlockScorer.store_vectors(workspace, map_ids(vectors, {"entity": dictionary}))
    feature_count = workspace.fetch_scalar(sa.select(pairs.build_feature_count(encoded)))
    scorer = BlockScorer(workspace, encoded, scoring, feature_count)
    ranking = encode_ranking(workspace, ranking, dictionary)
    entity_count = workspace.count_rows(dictionary)
    neighbors = scorer.compute_top_k(ranking, entity_count)
    result = workspace.create_table_as("result", decode_pairs(neighbors, dictionary, "number"))
    if (requested_ids := ranking.queries.get("ids")) is not None:
        entity_count = workspace.count_rows(requested_ids.subquery())
    return result, entity_count
