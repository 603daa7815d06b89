"""Reads the inputs of a refresh from the user's database: digests, fingerprints and copies."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import date
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, cast
from uuid import UUID

import sqlalchemy as sa

from sqlsim.engines import Backend, fingerprints
from sqlsim.errors import SqlsimError
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace, open_workspace
from sqlsim.functions import Expression
from sqlsim.query.attributes import select_ids
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.source import collate_id

LISTABLE_ID_TYPES = (int, str, UUID, Decimal, date)


class InputReader(ExitStack):
    """Reads `backend` into a private workspace, which it opens on first use and closes on exit.

    With `is_shared`, several tables use the reader, and it runs each distinct query only once.
    """

    def __init__(self, backend: Backend, directory: Path | None, *, is_shared: bool) -> None:
        super().__init__()
        self.backend = backend
        self._directory = directory
        self._is_shared = is_shared
        self._connection: sa.Connection | None = None  # while a read transaction is open
        self._results: dict[tuple[str, str], object] = {}
        self._table_digests: Future[dict[str, int]] | None = None

    @cached_property
    def workspace(self) -> Workspace:
        return self.enter_context(open_workspace(self.backend, directory=self._directory))

    def open_table_scope(self) -> AbstractContextManager[object]:
        """Drop the scratch tables of the block, if another table may need the memory."""
        has_workspace = "workspace" in vars(self)
        return (
            self.workspace.open_table_scope()
            if self._is_shared and has_workspace
            else nullcontext()
        )

    @contextmanager
    def hold_snapshot(self) -> Iterator[None]:
        """Make all reads within the block see the database at one moment.

        Otherwise a write could enter the rows but not the fingerprints, and if it were later
        undone, no refresh would notice.
        """
        self.workspace  # noqa: B018  (its context must enclose that of the transaction)
        with self.backend.open_read_transaction() as self._connection:
            try:
                yield
            finally:
                self._connection = None

    @contextmanager
    def open_connection(self) -> Iterator[sa.Connection]:
        """Yield the connection of `hold_snapshot`, or else a new one."""
        if self._connection is not None:
            yield self._connection
            return
        with self.backend.read() as connection:
            yield connection

    def copy_input(self, name: str, query: Query) -> sa.Table:
        """Like `copy_rows`, but share the copy with the reader's other tables."""
        return self._run_once("copy", query, lambda: self.copy_rows(name, query))

    def copy_rows(self, name: str, query: Query) -> sa.Table:
        """Copy the rows of `query` into a new table of the workspace."""
        workspace = self.workspace
        with log_stage(f"Copy {name.replace('_', ' ')}") as stage:
            types = {column.name: column.type for column in query.selected_columns}
            table = workspace.create_table(name, types)
            with self.open_connection() as origin:
                self.backend.require_copyable(origin, query)
                workspace.backend.copy_rows(workspace.connection, sa.insert(table), origin, query)
            if stage.is_logged:
                stage.row_count = workspace.count_rows(table)
        return table

    def compute_digest(self, name: str, query: Query) -> str:
        """Return a text that changes whenever the rows of `query` or their types do."""

        def scan_rows() -> str:
            with log_stage(f"Check {name}"), self.open_connection() as connection:
                return fingerprints.compute_typed_digest(connection, query)

        return self._run_once("digest", query, scan_rows)

    def copy_fingerprints(self, query: Query) -> sa.Table:
        """Store (id, row_count, fingerprint) for each value of the first column of `query`."""

        def scan_rows() -> sa.Table:
            workspace, id_type = self.workspace, query.selected_columns[0].type
            types = {"id": id_type, "row_count": sa.BigInteger, "fingerprint": sa.BigInteger}
            with log_stage("Fingerprint entities") as stage:
                table = workspace.create_table("fingerprints", types)
                with self.open_connection() as origin:
                    fingerprints.copy_fingerprints(
                        origin, query, workspace.backend, workspace.connection, table
                    )
                if stage.is_logged:
                    stage.row_count = workspace.count_rows(table)
            return table

        return self._run_once("fingerprints", query, scan_rows)

    def start_table_digests(self, tables: Sequence[sa.Table]) -> None:
        """Compute the digests of `tables` on another thread, if the engine would leave a core idle.

        Call this before `hold_snapshot`. It returns once that thread has its read lock, which the
        thread could not take while a writer was waiting for the caller's.
        """
        if not (tables and self.backend.can_scan_in_background):
            return
        has_started = threading.Event()

        def compute_digests() -> dict[str, int]:
            with self.backend.open_read_transaction() as connection:
                has_started.set()
                return {
                    table.fullname: _compute_table_digest(connection, table) for table in tables
                }

        self._table_digests = self.enter_context(ThreadPoolExecutor(1)).submit(compute_digests)
        self._table_digests.add_done_callback(lambda _: has_started.set())
        has_started.wait()

    def fetch_table_digest(self, table: sa.Table) -> int:
        """Return the digest of all the rows of the materialized `table`."""
        if self._table_digests is not None:
            with suppress(SqlsimError):  # it may be another table's error
                return self._table_digests.result()[table.fullname]
        with self.open_connection() as connection:
            return _compute_table_digest(connection, table)

    def _run_once[Result](self, purpose: str, query: Query, run: Callable[[], Result]) -> Result:
        if not self._is_shared:
            return run()
        key = purpose, self.backend.to_sql(query)
        if key not in self._results:
            self._results[key] = run()
        return cast(Result, self._results[key])


def _compute_table_digest(connection: sa.Connection, table: sa.Table) -> int:
    with log_stage("Check stored lists"):
        return fingerprints.compute_digest(connection, sa.select(table))


def select_listed_ids(ids: Sequence[Any], id_type: object) -> Query:
    """Select any number of `ids` from one bound parameter."""
    ctes = CTEBuilder()
    return ctes.build_query(select_ids(ctes, "sqlsim_listed_ids", tuple(ids), id_type))


def is_listed(column: Expression, ids: Sequence[Any]) -> sa.ColumnElement[bool]:
    """Test whether `column` is exactly one of `ids`."""
    return collate_id(column).in_(select_listed_ids(ids, column.type))


def fetch_listable_ids(workspace: Workspace, query: Query) -> list[Any] | None:
    """Fetch the ids that `query` selects, or return None if `is_listed` might not match them.

    JSON does not carry floats and timestamps exactly, and SQLite may end a JSON text at a NUL.
    """
    if getattr(query.selected_columns[0].type, "kind", None) not in LISTABLE_ID_TYPES:
        return None
    ids = workspace.fetch_scalar(sa.select(sa.func.list(query.subquery().c[0]))) or []
    return None if any(isinstance(id, str) and "\0" in id for id in ids) else ids
