"""An in-memory DuckDB that only one computation uses, so any of its settings may be changed."""

import glob
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa
from sqlalchemy.schema import CreateTableAs

from sqlsim.engines.base import get_driver_connection
from sqlsim.engines.duckdb.backend import DuckDB, cast_huge_integers, set_perfect_hash_bits
from sqlsim.engines.duckdb.settings import use_settings
from sqlsim.engines.settings import Settings
from sqlsim.engines.statement_log import log_statement
from sqlsim.engines.writing import Grouping
from sqlsim.query.cte import Query

# A block's query puts the small side of each join last, where DuckDB would only estimate, and
# materializes a CTE to keep later predicates out of the join. The other optimizers in this list
# only add planning time.
DISABLED_OPTIMIZERS = (
    "join_order,build_side_probe_side,cte_filter_pusher,"
    "common_subplan,filter_pullup,compressed_materialization"
)
# The widest group key that is addressed directly.
KEY_BITS = {"sparse": 12, "lanes": 16, "dense": 24}


class PrivateDuckDB(DuckDB):
    is_private = True

    @classmethod
    def create_in_memory(cls, settings: Settings, directory: Path | None = None) -> Self:
        backend = super().create_in_memory(settings, directory)
        with backend.read() as connection:
            # Both default to the machine's settings, and affect every cast of a TIMESTAMPTZ.
            get_driver_connection(connection).raw.execute(
                "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'"
            )
        return backend

    def _fetch_worker_count(self, connection: sa.Connection) -> int:
        return int(connection.scalar(sa.select(sa.func.current_setting("threads"))) or 1)

    def get_worker_memory(self, connection: sa.Connection) -> float:
        limit = sa.func.parse_formatted_bytes(sa.func.current_setting("memory_limit"))
        return float(connection.scalar(sa.select(limit)) or 0) / self._fetch_worker_count(
            connection
        )

    def replace_contents(self, connection: sa.Connection, table: sa.Table, query: Query) -> None:
        """Recreate `table` from `query`. Statements that are reading it keep its old rows."""
        create = CreateTableAs(query, table.name)
        create.or_replace = True  # type: ignore[attr-defined]
        connection.execute(create)

    def read_parquet_column_names(self, connection: sa.Connection, path: Path) -> list[str]:
        raw = get_driver_connection(connection).raw
        return list(raw.read_parquet(glob.escape(str(path))).columns)

    def write_parquet(self, connection: sa.Connection, query: Query, path: Path) -> None:
        sql = self.to_sql(cast_huge_integers(query))
        log_statement(self.name, sql)
        get_driver_connection(connection).raw.sql(sql).write_parquet(str(path))

    def prepare_statement(
        self, connection: sa.Connection, statement: sa.Insert | Query
    ) -> Callable[[Mapping[str, int]], sa.Result[*tuple[Any, ...]]]:
        # DuckDB plans a parameterized statement twice, and planning a block is expensive.
        compiled: Any = statement.compile(connection, compile_kwargs={"literal_execute": True})
        execute_sql = connection.exec_driver_sql
        return lambda values: execute_sql(compiled.construct_expanded_state(values).statement)

    def configure_grouping(self, connection: sa.Connection, grouping: Grouping) -> None:
        set_perfect_hash_bits(connection, KEY_BITS[grouping])

    def run_in_parallel[Task](
        self,
        connection: sa.Connection,
        tasks: Sequence[Task],
        work: Callable[[sa.Connection, Iterator[Task]], None],
    ) -> None:
        worker_count = self._fetch_worker_count(connection)
        use_threads = worker_count > 1 and len(tasks) >= 2 * worker_count
        # With one thread for each statement, its groups stay in that core's cache.
        settings = {
            "disabled_optimizers": DISABLED_OPTIMIZERS,
            "threads": 1 if use_threads else None,
        }
        with use_settings(get_driver_connection(connection).raw, "GLOBAL", settings):
            if use_threads:
                self._run_in_threads(worker_count, tasks, work)
            else:
                work(connection, iter(tasks))
                self.configure_grouping(connection, "sparse")

    def _run_in_threads[Task](
        self,
        worker_count: int,
        tasks: Sequence[Task],
        work: Callable[[sa.Connection, Iterator[Task]], None],
    ) -> None:
        """Run `work` on `worker_count` threads, and interrupt all of them on the first error."""
        task_queue: queue.SimpleQueue[Task] = queue.SimpleQueue()
        for task in tasks:
            task_queue.put(task)
        stop_event = threading.Event()

        def iter_tasks() -> Iterator[Task]:
            with suppress(queue.Empty):
                while not stop_event.is_set():
                    yield task_queue.get_nowait()

        with ExitStack() as stack:
            connections = [stack.enter_context(self.read()) for _ in range(worker_count)]
            pool = stack.enter_context(ThreadPoolExecutor(worker_count))
            futures = [pool.submit(work, connection, iter_tasks()) for connection in connections]
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                stop_event.set()
                while wait(futures, timeout=0.02).not_done:
                    for connection in connections:
                        get_driver_connection(connection).raw.interrupt()
