"""Collects the candidates of a plan's blocks, and raises the pruning thresholds as they arrive."""

import threading
from collections.abc import Iterator, Mapping
from functools import partial

import sqlalchemy as sa

from sqlsim.execution.blocks import Block
from sqlsim.execution.candidates import CANDIDATE_COLUMNS, CandidateQueryBuilder
from sqlsim.execution.id_encoding import assign_entity_indexes
from sqlsim.execution.plans import JoinPlan, prepare_block_statements
from sqlsim.execution.stages import log_stage
from sqlsim.execution.vector_statistics import VectorStatistics
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import Query, build_insert, select_with_columns
from sqlsim.query.ranking import NO_THRESHOLD, RankingConfig, build_score_predicate

MAX_UNPRUNED_CANDIDATES = 50_000  # a worker's last candidates, up to which ranking beats pruning
MAX_CANDIDATES_PER_RESULT = 4  # beyond which the ties at the thresholds are cut exactly


class TopKAccumulator:
    """The candidates for the top k of some indexed `entities`, and each entity's threshold."""

    def __init__(
        self,
        workspace: Workspace,
        statistics: VectorStatistics,
        scoring: SimilarityConfig,
        ranking: RankingConfig,
        entities: sa.FromClause,
    ) -> None:
        self._workspace = workspace
        self.entities = workspace.create_table_as(
            "entity_thresholds", _select_with_initial_thresholds(entities), ["entity"], ["id"]
        )
        self.candidates = workspace.create_table("candidates", CANDIDATE_COLUMNS)
        entity_count = statistics.entity_count
        self.queries = CandidateQueryBuilder(
            scoring, ranking, self.entities, entity_count, statistics.feature_count
        )
        self._max_result_rows = entity_count * min(ranking.k, entity_count)
        self._merge_lock = threading.Lock()

    def add_entities(self, entities: sa.FromClause, start: int) -> sa.Table:
        """Register `entities` under new indexes from `start`, and return their dictionary."""
        query = _select_with_initial_thresholds(assign_entity_indexes(entities, start).subquery())
        dictionary = self._workspace.create_table_as("left_entities", query)
        self._workspace.insert_from(self.entities, sa.select(dictionary))
        return dictionary

    def add_join(self, plan: JoinPlan) -> None:
        """Run `plan`, and add the pairs that may reach a top k to `candidates`."""
        with log_stage("Join vectors") as stage:
            queries = {
                in_lanes: self.queries.select_block_candidates(plan, in_lanes=in_lanes)
                for in_lanes in plan.lane_modes
            }
            plan.run_blocks(self._workspace, partial(self._process_blocks, queries))
            if stage.is_logged:
                stage.row_count = self._workspace.count_rows(self.candidates)

    def discard_candidates_below(self, min_score: float) -> None:
        metric, candidates = self.queries.scoring.metric, self.candidates
        is_retained = build_score_predicate(metric, candidates.c.score, min_score)
        self._workspace.replace_contents(candidates, sa.select(candidates).where(is_retained))

    def build_top_k(self) -> sa.FromClause:
        """Build (id, neighbor_id, rank, score, overlap), with entity indexes for ids."""
        return self.queries.select_top_k(self.candidates).subquery()

    def _process_blocks(
        self, queries: Mapping[bool, Query], workspace: Workspace, blocks: Iterator[Block]
    ) -> None:
        """Run one worker's `blocks` into a buffer, and merge the buffer whenever it is full."""
        buffer = workspace.create_table("buffer", CANDIDATE_COLUMNS)
        inserts = {in_lanes: build_insert(buffer, query) for in_lanes, query in queries.items()}
        execute_block = prepare_block_statements(workspace, inserts)
        for block in blocks:
            execute_block(block)
            if workspace.count_rows(buffer) > self._max_result_rows:
                self._merge_buffer(workspace, buffer)
        if workspace.count_rows(buffer) > MAX_UNPRUNED_CANDIDATES:
            self._merge_buffer(workspace, buffer)
        else:
            with self._merge_lock:
                workspace.insert_from(self.candidates, sa.select(buffer))

    def _merge_buffer(self, workspace: Workspace, buffer: sa.Table) -> None:
        """Move `buffer` into `candidates`, raise the thresholds, and drop the rows below them."""
        queries, candidates = self.queries, self.candidates
        with self._merge_lock:
            if not workspace.is_private:  # a workspace in place keeps no thresholds
                workspace.insert_from(candidates, self._select_exact_top_k(buffer))
                workspace.connection.execute(sa.delete(buffer))
                return
            merged = sa.union_all(sa.select(candidates), sa.select(buffer)).subquery()
            kth_keys = queries.select_kth_keys(merged).subquery()
            workspace.replace_contents(self.entities, queries.update_thresholds(kth_keys))
            workspace.replace_contents(candidates, queries.filter_by_kth_key(merged))
            workspace.replace_contents(buffer, sa.select(buffer).limit(0))
            if workspace.count_rows(candidates) > MAX_CANDIDATES_PER_RESULT * self._max_result_rows:
                workspace.replace_contents(candidates, self._select_exact_top_k(candidates))

    def _select_exact_top_k(self, candidates: sa.FromClause) -> Query:
        """Select each entity's best k `candidates`, with all ties broken."""
        return self.queries.add_sort_key(self.queries.select_top_k(candidates).subquery())


def _select_with_initial_thresholds(entities: sa.FromClause) -> Query:
    no_threshold = double(NO_THRESHOLD)
    return select_with_columns(entities, threshold=no_threshold, kth_key=no_threshold)
