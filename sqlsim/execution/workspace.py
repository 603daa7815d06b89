"""A workspace holds the scratch tables of one long computation.

It is normally a private DuckDB in this process, which leaves the user's database free. A workspace
*in place* uses temporary tables in the user's database instead.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import batched, count
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import sqlalchemy as sa

from sqlsim.engines import Backend, temporary_files
from sqlsim.engines.duckdb.private import PrivateDuckDB
from sqlsim.engines.planner_config import PlannerConfig
from sqlsim.engines.writing import CHUNK_ROWS
from sqlsim.execution.blocks import Block
from sqlsim.execution.stages import log_stage
from sqlsim.query.cte import Query, build_insert
from sqlsim.results.progress import open_progress_bar


class Workspace:
    """A connection and the scratch tables that were created through it.

    As a context manager, it drops them on exit. A `purpose` becomes a part of a table's name.
    """

    def __init__(
        self,
        backend: Backend,
        connection: sa.Connection,
        directory: Path,
        prefix: str | None = None,
    ) -> None:
        self.backend = backend
        self.connection = connection
        self.directory = directory
        self.is_private = backend.is_private
        self._prefix = prefix or f"sqlsim_{uuid4().hex[:8]}"
        self._name_counter = count()
        self._tables: list[sa.Table] = []

    @property
    def planner_config(self) -> PlannerConfig:
        return self.backend.settings.planner

    def fetch_rows(
        self, query: Query, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Any]:
        return self.connection.execute(query, parameters).all()

    def fetch_first_row(self, query: Query) -> Any:
        """Fetch the first row of `query`, or None if it has no rows."""
        return self.connection.execute(query.limit(1)).first()

    def fetch_scalar(self, query: Query) -> Any:
        return self.connection.scalar(query)

    def count_rows(self, table: sa.FromClause) -> int:
        return int(self.fetch_scalar(sa.select(sa.func.count()).select_from(table)))

    def generate_name(self, purpose: str) -> str:
        """Return an unused name for a scratch table or index."""
        return f"{self._prefix}_{purpose}_{next(self._name_counter)}"

    def create_table_as(self, purpose: str, query: Query, *indexes: Sequence[str]) -> sa.Table:
        """Create a table with the rows of `query`, and with `indexes` if the engine uses any."""
        table = self.backend.create_table_as(self.connection, self.generate_name(purpose), query)
        self._tables.append(table)
        for column_names in indexes if self.backend.uses_indexes else ():
            columns = (table.c[name] for name in column_names)
            sa.Index(self.generate_name("index"), *columns).create(self.connection)
        return table

    def store_stage(
        self, stage_name: str, purpose: str, query: Query, *indexes: Sequence[str]
    ) -> sa.Table:
        """Call `create_table_as`, and log it as the stage `stage_name` with its row count."""
        with log_stage(stage_name) as stage:
            table = self.create_table_as(purpose, query, *indexes)
            if stage.is_logged:
                stage.row_count = self.count_rows(table)
        return table

    def create_table(
        self, purpose: str, types: Mapping[str, Any], rows: Iterable[Sequence[Any]] = ()
    ) -> sa.Table:
        """Create a table with the column `types`, and insert any `rows` from Python."""
        columns = (sa.Column(name, column_type) for name, column_type in types.items())
        prefixes = [] if self.is_private else ["TEMPORARY"]
        table = sa.Table(self.generate_name(purpose), sa.MetaData(), *columns, prefixes=prefixes)
        self.connection.execute(sa.schema.CreateTable(table))
        self._tables.append(table)
        for chunk in batched(rows, CHUNK_ROWS, strict=False):
            self.backend.insert_rows(self.connection, sa.insert(table), chunk)
        return table

    def insert_from(self, table: sa.Table, query: Query) -> None:
        """Insert the rows of `query` into `table`."""
        self.connection.execute(build_insert(table, query))

    def replace_contents(self, table: sa.Table, query: Query) -> None:
        """Replace the rows of `table`. Only in a private workspace may `query` read `table`."""
        self.backend.replace_contents(self.connection, table, query)

    def drop_tables(self, *tables: sa.Table) -> None:
        for table in tables:
            self.backend.drop_table(self.connection, table)
            self._tables.remove(table)

    @contextmanager
    def open_table_scope(self) -> Iterator[list[sa.Table]]:
        """Drop the tables created within the block, except those appended to the yielded list."""
        retained_tables = list(self._tables)
        yield retained_tables
        self.drop_tables(*(table for table in self._tables if table not in retained_tables))

    def copy_from(self, purpose: str, origin: Backend, query: Query) -> sa.Table:
        """Run `query` on `origin` as one statement, and store its rows in this workspace."""
        if origin is self.backend:
            return self.create_table_as(purpose, query)
        types = {column.name: column.type for column in query.selected_columns}
        table = self.create_table(purpose, types)
        with origin.read() as connection:
            origin.require_copyable(connection, query)
            self.backend.copy_rows(self.connection, sa.insert(table), connection, query)
        return table

    @contextmanager
    def open_target_transaction(self, target: Backend) -> Iterator[sa.Connection]:
        """Open a transaction in the database `target`, for use with `copy_to`."""
        if target is self.backend:
            with target.open_transaction(self.connection):
                yield self.connection
        else:
            with target.write() as connection:
                yield connection

    def copy_to(
        self, target: Backend, connection: sa.Connection, table: sa.TableClause, query: Query
    ) -> None:
        """Insert the rows of `query`, which reads this workspace, into `table` in `target`."""
        if target is self.backend:
            connection.execute(build_insert(table, query))
        else:
            target.copy_rows(connection, sa.insert(table), self.connection, query)

    def run_blocks(
        self,
        title: str,
        blocks: Sequence[Block],
        process_blocks: Callable[[Workspace, Iterator[Block]], None],
    ) -> None:
        """Call `process_blocks` in each worker, with its own workspace and its share of `blocks`.

        `title` labels the progress bar.
        """
        with open_progress_bar(title, sum(block.cost for block in blocks)) as advance_progress:

            def track_blocks(connection: sa.Connection, queue: Iterator[Block]) -> Iterator[Block]:
                for block in queue:
                    self.backend.configure_grouping(connection, block.grouping)
                    yield block
                    advance_progress(block.cost)

            def run_worker(connection: sa.Connection, queue: Iterator[Block]) -> None:
                with Workspace(self.backend, connection, self.directory) as worker:
                    process_blocks(worker, track_blocks(connection, queue))

            self.backend.run_in_parallel(self.connection, blocks, run_worker)

    def insert_blocks(
        self, title: str, table: sa.Table, query: Query, blocks: Sequence[Block]
    ) -> None:
        """Insert the rows of `query` into `table`, once with the bounds of each of `blocks`."""
        insert = build_insert(table, query)

        def process_blocks(worker: Workspace, queue: Iterator[Block]) -> None:
            execute_insert = worker.backend.prepare_statement(worker.connection, insert)
            for block in queue:
                execute_insert(block.range_parameters)

        self.run_blocks(title, blocks, process_blocks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(sa.exc.SQLAlchemyError):  # a lost connection has no temporary tables left
            self.drop_tables(*self._tables)


@contextmanager
def open_workspace(
    backend: Backend, *, in_place: bool = False, directory: Path | None = None
) -> Iterator[Workspace]:
    """Open a workspace with the limits of `backend`.

    It spills into `directory`, or into a temporary directory.
    """
    with ExitStack() as stack:
        directory = directory or stack.enter_context(
            temporary_files.use_temporary_path(temporary_files.create_temporary_directory())
        )
        if in_place:
            connection = stack.enter_context(backend.open_writable_connection())
            yield stack.enter_context(Workspace(backend, connection, directory))
        else:
            private_backend = PrivateDuckDB.create_in_memory(
                replace(backend.settings, read_only=False), directory
            )
            stack.enter_context(closing(private_backend))
            yield Workspace(private_backend, stack.enter_context(private_backend.read()), directory)


@contextmanager
def open_persistent_workspace(backend: Backend) -> Iterator[Workspace]:
    """Open a private workspace whose tables outlive the block, and have reproducible names.

    They last until the workspace's own `backend` is closed.
    """
    private_backend = PrivateDuckDB.create_in_memory(replace(backend.settings, read_only=False))
    temporary_directory = temporary_files.create_temporary_directory()
    with (
        temporary_files.use_temporary_path(temporary_directory) as directory,
        private_backend.read() as connection,
    ):
        yield Workspace(private_backend, connection, directory, prefix="sqlsim")
