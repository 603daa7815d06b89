"""Computes each entity's k nearest neighbours in a workspace, by the plan that is cheapest."""

from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.execution.block_scorer import compute_unpruned_top_k
from sqlsim.execution.blocks import round_up_to_tile
from sqlsim.execution.id_encoding import assign_entity_indexes, decode_pairs
from sqlsim.execution.planner import (
    JoinPlanner,
    can_join_bidirectionally,
    is_pruning_ineffective,
    plan_single_statement,
)
from sqlsim.execution.plans import PrefixFilterPlan
from sqlsim.execution.stages import log_plan
from sqlsim.execution.top_k_accumulator import TopKAccumulator
from sqlsim.execution.vector_statistics import VectorStatistics, analyze_vectors
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, select_with_columns
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import Axis
from sqlsim.query.vectors import VectorBuilder

PROBE_MIN_SCORE = 0.35  # low enough for most best matches, and high enough for short prefixes


class TopKResult(NamedTuple):
    rows: sa.Table  # (id, neighbor_id, rank, score, overlap)
    entity_count: int  # of the entities whose lists were computed, including the empty lists


def prepare_vectors(
    workspace: Workspace, ratings: sa.FromClause, axis: Axis, scoring: SimilarityConfig
) -> sa.FromClause:
    """Return `ratings` as (entity, feature, value), stored only if `scoring` transforms them."""
    ctes = CTEBuilder()
    query = ctes.build_query(sa.select(VectorBuilder(ctes, ratings, axis, scoring).stored))
    if any((scoring.max_frequency, scoring.weighting, scoring.half_life, scoring.metric.values)):
        return workspace.store_stage("Prepare vectors", "prepared", query)
    return query.subquery()


def compute_top_k(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    floors: sa.FromClause | None = None,
) -> TopKResult:
    """Store the top `ranking.k` of the entities in `ranking.ids`, or of all entities.

    `vectors` has (entity, feature, value). `floors` has (entity, floor), and lets a search for
    `ranking.ids` omit that entity as a neighbour wherever its sort score is below the floor.
    """
    backend, connection = workspace.backend, workspace.connection
    if distributed := backend.build_distributed_top_k(connection, vectors, scoring, ranking):
        query, entity_count = distributed
        log_plan("distributed join")
        return TopKResult(workspace.store_stage("Rank neighbours", "result", query), entity_count)
    if plan := plan_single_statement(workspace, vectors, scoring, ranking):
        log_plan(plan.name, joined_rows=plan.joined_rows)
        rows = workspace.store_stage("Rank neighbours", "result", plan.select_top_k(ranking))
        return TopKResult(rows, plan.entity_count)
    with workspace.open_table_scope() as retained_tables:
        result = _compute_in_blocks(workspace, vectors, scoring, ranking, floors)
        retained_tables.append(result.rows)
    return result


def _compute_in_blocks(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    floors: sa.FromClause | None,
) -> TopKResult:
    """Compute the top k block by block, pruning by thresholds where that is valid and cheaper."""
    if not ranking.has_rules:  # a rule may admit a score that is below the k-th best
        statistics = analyze_vectors(workspace, vectors, scoring, ranking, floors)
        if ranking.ids is not None:
            return _compute_requested_neighbors(workspace, statistics, scoring, ranking)
        if not is_pruning_ineffective(workspace, statistics, scoring, ranking):
            return _compute_all_neighbors(workspace, statistics, scoring, ranking)
    return TopKResult(*compute_unpruned_top_k(workspace, vectors, scoring, ranking))


def _compute_all_neighbors(
    workspace: Workspace,
    statistics: VectorStatistics,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
) -> TopKResult:
    """Compute every entity's top k with a self-join."""
    planner = JoinPlanner(workspace, statistics, scoring)
    entities = assign_entity_indexes(statistics.entities).subquery()
    accumulator = TopKAccumulator(workspace, statistics, scoring, ranking, entities)
    encoded = planner.encode_vectors(accumulator.entities)
    bidirectional = can_join_bidirectionally(workspace, scoring)
    accumulator.add_join(
        planner.plan_join(
            encoded, encoded, bidirectional=bidirectional, min_score=ranking.min_score
        )
    )
    return TopKResult(_store_result(workspace, accumulator), statistics.entity_count)


def _compute_requested_neighbors(
    workspace: Workspace,
    statistics: VectorStatistics,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
) -> TopKResult:
    """Join the entities in `ranking.ids` with those that `ranking` allows as neighbours.

    The requested entities get new, consecutive indexes, so that their blocks are dense.
    """
    planner, entities = JoinPlanner(workspace, statistics, scoring), statistics.entities
    index_stride = round_up_to_tile(statistics.entity_count)
    allowed = sa.select(entities).where(entities.c.allowed).subquery()
    accumulator = TopKAccumulator(
        workspace, statistics, scoring, ranking, assign_entity_indexes(allowed).subquery()
    )
    right = planner.encode_vectors(accumulator.entities)

    ctes = CTEBuilder()
    is_requested = ranking.build_entity_predicate(ctes, entities.c.entity)
    requested = ctes.build_query(sa.select(entities).where(is_requested)).subquery()
    left = planner.encode_vectors(accumulator.add_entities(requested, index_stride))
    requested_count = workspace.count_rows(left.entities)

    # Most best matches score highly, so a prefix filter finds them. Only the others need a join.
    if ranking.k == 1 and (ranking.min_score or 0) < PROBE_MIN_SCORE:
        probe = planner.plan_join(left, right, bidirectional=False, min_score=PROBE_MIN_SCORE)
        if isinstance(probe, PrefixFilterPlan):
            accumulator.add_join(probe)
            accumulator.discard_candidates_below(PROBE_MIN_SCORE)
            is_unmatched = left.entities.c.entity.not_in(sa.select(accumulator.candidates.c.id))
            unmatched = select_with_columns(left.entities, entity=left.entities.c.id)
            left = planner.encode_vectors(
                accumulator.add_entities(unmatched.where(is_unmatched).subquery(), 2 * index_stride)
            )

    accumulator.add_join(
        planner.plan_join(left, right, bidirectional=False, min_score=ranking.min_score)
    )
    return TopKResult(_store_result(workspace, accumulator), requested_count)


def _store_result(workspace: Workspace, accumulator: TopKAccumulator) -> sa.Table:
    """Store the top k of the accumulated candidates, with their original ids."""
    query = decode_pairs(accumulator.build_top_k(), accumulator.entities, "entity")
    return workspace.store_stage("Rank neighbours", "result", query)
