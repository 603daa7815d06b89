"""Decides where a request runs: in the user's database, or on a snapshot of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.statements import QueryRunner
from sqlsim.errors import DatabaseError, TooComplexError
from sqlsim.execution.snapshot import SnapshotInputs, SnapshotTables, open_snapshot
from sqlsim.execution.stages import log_plan
from sqlsim.execution.workspace import Workspace
from sqlsim.query.cte import Query
from sqlsim.query.source import RatingSource
from sqlsim.sources.dataset import VectorDataset

# Costs are counted in joined rows that SQLite sums in the same time.
COPY_COST = 0.5  # copying one rating
MULTI_PASS_COST = 2.5  # for each rating, preparing vectors or biases in several passes
BLOCKED_PLAN_FACTOR = 4  # a blocked plan also encodes and sorts the copy


class Request(Protocol):
    """The arguments from which the statements of a live call are built."""

    @property
    def source(self) -> RatingSource: ...

    def replace_source(self, source: RatingSource) -> Self: ...

    def build_inputs(self) -> SnapshotInputs:
        """Build the queries for everything that the statements read."""

    def bind_copies(self, copies: SnapshotTables) -> Self:
        """Return the same request over the copies of its inputs."""


class Workload(NamedTuple):
    """The properties of a request that the cost rule reads."""

    is_batch: bool = False  # it has too many entities for one statement
    is_multi_pass: bool = False  # even one answer reads all the ratings several times
    count_join_rows: Callable[[int], Query] | None = None  # stops counting at its argument
    scans_ratings: bool = True  # False if it reads only one user's ratings
    has_totals: bool = False  # it sums all the ratings by entity
    can_copy: Callable[[], bool] = lambda: True  # whether DuckDB can compare the requested ids


def can_copy_ids(backend: Backend, source: RatingSource) -> bool:
    """Test whether DuckDB can hold the ids of `source`, unlike SQLite's mixed-type columns."""
    with backend.read() as connection:
        return backend.can_copy_ids(connection, list(source.select_rows().subquery().c[:2]))


class Executor:
    """Runs requests on `dataset`, with one cost rule and one fallback."""

    def __init__(self, dataset: VectorDataset) -> None:
        self._dataset, self._backend = dataset, dataset.backend

    def execute_request[RequestType: Request, Result](
        self,
        request: RequestType,
        workload: Workload,
        run: Callable[[RequestType, QueryRunner], Result],
        run_blocked: Callable[[], Result] | None = None,
    ) -> Result:
        """Call `run` in the cheaper location, and fall back to the other one if that fails.

        `run_blocked` opens its own snapshot and runs a plan in it. It replaces `run` on a snapshot.
        """

        def run_in_database() -> Result:
            log_plan("database")
            runner = self._dataset.get_runner(aggregates_entities=workload.has_totals)
            if not workload.scans_ratings:
                return run(request, runner)
            return self._dataset.execute_live(
                request.source, lambda source: run(request.replace_source(source), runner)
            )

        def run_on_snapshot() -> Result:
            log_plan("snapshot")
            if run_blocked is not None:
                return run_blocked()
            with open_snapshot(self._backend, request.build_inputs()) as (workspace, copies):
                runner = QueryRunner(workspace.fetch_rows, workspace.backend.statements)
                return run(request.bind_copies(copies), runner)

        def can_copy() -> bool:
            return workload.can_copy() and can_copy_ids(self._backend, request.source)

        cost_factor = BLOCKED_PLAN_FACTOR if run_blocked else 1
        if self._is_snapshot_cheaper(request.source, workload, cost_factor) and can_copy():
            try:
                return run_on_snapshot()
            except DatabaseError:
                # The copy may lack disk space or a user-defined function. A batch on another
                # engine is not retried, because its one statement would be far too slow.
                if not self._backend.prefers_snapshot:
                    raise
            return run_in_database()
        try:
            return run_in_database()
        except TooComplexError:
            if not can_copy():
                raise
        return run_on_snapshot()

    def open_snapshot(
        self, source: RatingSource, inputs: SnapshotInputs
    ) -> AbstractContextManager[tuple[Workspace, dict[str, sa.Table]]]:
        """Open a workspace with copies of `inputs`, for work that is never one statement.

        The workspace is in the user's database if DuckDB cannot hold the ids.
        """
        return open_snapshot(
            self._backend, inputs, in_place=not can_copy_ids(self._backend, source)
        )

    def _is_snapshot_cheaper(
        self, source: RatingSource, workload: Workload, cost_factor: int
    ) -> bool:
        """Apply the cost rule. Unless the engine `prefers_snapshot`, only a batch is copied."""
        has_estimate = workload.is_multi_pass or workload.count_join_rows
        if not (self._backend.prefers_snapshot and has_estimate):
            return workload.is_batch
        row_count = self._fetch_count(sa.select(sa.func.count()).select_from(source.relation))
        startup_cost = self._backend.settings.planner.snapshot_startup_rows
        snapshot_cost = int(startup_cost + COPY_COST * row_count)
        if workload.is_multi_pass and MULTI_PASS_COST * row_count >= snapshot_cost:
            return True
        if workload.count_join_rows is None:
            return workload.is_batch
        limit = cost_factor * snapshot_cost
        return self._fetch_count(workload.count_join_rows(limit)) == limit

    def _fetch_count(self, query: Query) -> int:
        return int(self._dataset.fetch_rows(query)[0][0])
