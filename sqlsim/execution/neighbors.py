"""Live requests for neighbours and scores, each as one statement and as a plan on a snapshot."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.planner_config import PlannerConfig
from sqlsim.engines.statements import QueryRunner
from sqlsim.errors import MAX_COUNT
from sqlsim.execution.block_scorer import BlockScorer
from sqlsim.execution.executor import Executor, Workload
from sqlsim.execution.snapshot import (
    SnapshotInputs,
    SnapshotTables,
    bind_snapshot_filters,
    build_filter_inputs,
    build_ratings_query,
    build_raw_rows_query,
    build_snapshot_source,
    open_snapshot,
)
from sqlsim.execution.top_k import compute_top_k, prepare_vectors
from sqlsim.functions import bytewise, unindexed
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import pairs, pipeline
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import Axis, RatingSource
from sqlsim.sources.dataset import VectorDataset


class NeighborRequest(NamedTuple):
    """The arguments of the statement builders in `query/pipeline.py`."""

    source: RatingSource
    axis: Axis
    scoring: SimilarityConfig
    ranking: RankingConfig = RankingConfig()

    def replace_source(self, source: RatingSource) -> NeighborRequest:
        return self._replace(source=source)

    def build_inputs(self) -> SnapshotInputs:
        return {
            "ratings": build_raw_rows_query(self.source, self.scoring),
            **self.build_filter_inputs(),
        }

    def build_filter_inputs(self) -> SnapshotInputs:
        return build_filter_inputs(
            self.ranking, self.source.select_rows().subquery().c[self.axis.entity]
        )

    def bind_copies(self, copies: SnapshotTables) -> NeighborRequest:
        return self._replace(
            source=build_snapshot_source(self.source, copies["ratings"]),
            ranking=bind_snapshot_filters(self.ranking, copies),
        )

    def estimate_workload(self, *ids: object) -> Workload:
        """Return the workload of one statement that compares `ids`."""
        id_kind = self.source.get_id_type(self.axis).kind
        return Workload(
            is_multi_pass=self.scoring.needs_multiple_passes,
            has_totals=self.scoring.metric.family != "shared",
            # SQLite takes any text as an id, which a copy's column may be unable to compare.
            can_copy=lambda: all(isinstance(id, id_kind) for id in ids),
        )

    def estimate_batch_workload(self, config: PlannerConfig) -> Workload:
        """Return the workload of the lists of `ranking.ids`, or of all entities."""
        ids = self.ranking.ids
        return Workload(
            is_batch=not isinstance(ids, tuple) or len(ids) > config.max_live_ids,
            is_multi_pass=self.scoring.needs_multiple_passes,
            count_join_rows=None if ids is None else self._select_join_row_count,
        )

    def _select_join_row_count(self, limit: int) -> Query:
        """Select the number of rows that the request joins, counting no further than `limit`."""
        source, axis, _, ranking = self
        ctes = ranking.create_cte_builder()
        ctes.reserve_names(source.relation)
        entity, feature = axis.get_columns(source.select_rows().subquery())
        neighbor, neighbor_feature = axis.get_columns(source.select_rows().subquery())
        joined_rows = sa.select(entity).where(
            feature == neighbor_feature,
            ranking.build_entity_predicate(ctes, entity),
            ranking.build_candidate_predicate(ctes, unindexed(neighbor)),
        )
        count = sa.select(sa.func.count()).select_from(joined_rows.limit(limit).subquery())
        return ctes.build_query(count)


def fetch_many_neighbors(dataset: VectorDataset, request: NeighborRequest) -> Sequence[Any]:
    """Return (id, neighbor_id, rank, score, overlap) for the ranking's `ids` or all, in order."""
    return Executor(dataset).execute_request(
        request,
        request.estimate_batch_workload(dataset.backend.settings.planner),
        lambda request, runner: runner.fetch_rows(pipeline.build_many_neighbors_query(*request)),
        lambda: _compute_neighbors_on_snapshot(dataset.backend, request),
    )


def _compute_neighbors_on_snapshot(backend: Backend, request: NeighborRequest) -> Sequence[Any]:
    source, axis, scoring, ranking = request
    inputs = {"ratings": build_ratings_query(source, scoring), **request.build_filter_inputs()}
    with open_snapshot(backend, inputs) as (workspace, copies):
        ranking = replace(bind_snapshot_filters(ranking, copies), k=ranking.k or MAX_COUNT)
        vectors = prepare_vectors(workspace, copies["ratings"], axis, scoring)
        rows, _ = compute_top_k(workspace, vectors, scoring, ranking)
        return workspace.fetch_rows(sa.select(rows).order_by(bytewise(rows.c.id), rows.c.rank))


def fetch_matrix_cells(
    dataset: VectorDataset, request: NeighborRequest, ids: Sequence[Any]
) -> Iterator[Any]:
    """Yield (index in the square matrix, score, overlap) for the pairs that share a feature.

    Under a symmetric metric, the cells below the diagonal may be left out.
    """

    def fetch_cells(request: NeighborRequest, runner: QueryRunner) -> Iterator[Any]:
        rows = runner.fetch_rows(pipeline.build_matrix_query(*request[:3], tuple(ids)))
        indexes = {id: [index for index, other in enumerate(ids) if other == id] for id in ids}
        return (
            (row * len(ids) + column, *values)
            for id, other_id, *values in rows
            for row in indexes[id]
            for column in indexes[other_id]
        )

    def start_cell_stream() -> Iterator[Any]:
        """Fetch the first cell eagerly, so that the executor can still fall back on an error."""
        cells = _compute_cells_on_snapshot(dataset.backend, request, ids)
        return itertools.chain(list(itertools.islice(cells, 1)), cells)

    request = request._replace(ranking=RankingConfig(ids=tuple(ids), among=tuple(ids)))
    workload = request.estimate_batch_workload(dataset.backend.settings.planner)
    return Executor(dataset).execute_request(request, workload, fetch_cells, start_cell_stream)


def _compute_cells_on_snapshot(
    backend: Backend, request: NeighborRequest, ids: Sequence[Any]
) -> Iterator[Any]:
    """Yield the rows of `fetch_matrix_cells` block by block."""
    source, axis, scoring, _ = request
    inputs = {"ratings": build_ratings_query(source, scoring)}
    with open_snapshot(backend, inputs) as (workspace, copies):
        vectors = prepare_vectors(workspace, copies["ratings"], axis, scoring)
        types = {"position": sa.Integer, "id": source.get_id_type(axis)}
        positions = workspace.create_table("ids", types, enumerate(ids))
        selected_vectors = select_with_columns(vectors, entity=positions.c.position).where(
            positions.c.id == vectors.c.entity
        )
        feature_count = workspace.fetch_scalar(sa.select(pairs.build_feature_count(vectors)))
        scorer = BlockScorer(
            workspace,
            BlockScorer.store_vectors(workspace, selected_vectors),
            scoring,
            feature_count,
        )
        ctes = CTEBuilder()
        scores = scorer.build_block_scores(ctes)
        columns = scores.c.id * len(ids) + scores.c.neighbor_id, scores.c.score, scores.c.overlap
        query = sa.select(*map(sa.func.list, columns))  # lists reach Python sooner than rows do
        if scoring.metric.symmetric:
            query = query.where(scores.c.id <= scores.c.neighbor_id)
        execute_block = workspace.backend.prepare_statement(
            workspace.connection, ctes.build_query(query)
        )
        for block in scorer.plan_blocks(len(ids)):
            workspace.backend.configure_grouping(workspace.connection, block.grouping)
            value_lists = execute_block(block.range_parameters).one()  # NULL for an empty block
            yield from zip(*(values or () for values in value_lists), strict=True)
