"""The `Backend` for DuckDB."""

import errno
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar, Self
from uuid import UUID, uuid4

import duckdb
import sqlalchemy as sa
from sqlalchemy.dialects import registry

from sqlsim.engines import forks, temporary_files
from sqlsim.engines.base import (
    CORRUPT_FILE_HINT,
    DISK_FULL_HINT,
    PERMISSION_HINT,
    Backend,
    build_open_transaction_error,
    compile_positional,
    get_driver_connection,
    select_all_columns,
)
from sqlsim.engines.driver import DriverConnection
from sqlsim.engines.duckdb import dialect
from sqlsim.engines.duckdb import functions as functions  # registers DuckDB's spellings
from sqlsim.engines.duckdb.dialect import Cursor, DuckDBDialect
from sqlsim.engines.duckdb.file import SharedFile, get_shared_file, translate_interrupt
from sqlsim.engines.duckdb.settings import use_settings
from sqlsim.engines.settings import Settings
from sqlsim.engines.statement_log import log_statement
from sqlsim.errors import SqlsimError
from sqlsim.query.cte import Query
from sqlsim.query.types import ColumnType

registry.register("duckdb.sqlsim", dialect.__name__, "DuckDBDialect")

_INTEGERS = ("tinyint", "smallint", "integer", "bigint", "hugeint")
_PYTHON_TYPES: dict[str, type] = {
    **{sign + name: int for sign in ("", "u") for name in _INTEGERS},
    **dict.fromkeys(("timestamp", "timestamp with time zone", "timestamp_ns"), datetime),
    **dict.fromkeys(("timestamp_ms", "timestamp_s"), datetime),
    **{"varchar": str, "enum": str, "uuid": UUID, "date": date, "boolean": bool},
    **{"float": float, "double": float, "decimal": Decimal, "list": list, "array": list},
}


_HINTS_BY_ERROR_TYPE: dict[type[Exception], str] = {
    duckdb.OutOfMemoryException: "Raise memory_limit, or lower threads.",
    duckdb.ConnectionException: "This process has it open already: pass that connection.",
    duckdb.ResourceInUseException: "This process has it open already: pass that connection.",
    duckdb.ConversionException: "If that is a time, convert it in a view or pass time_column=None.",
    duckdb.SerializationException: CORRUPT_FILE_HINT,
    duckdb.IOException: "The file may be damaged. If so, restore it from a backup.",
}
_HINTS_BY_ERRNO = {
    **dict.fromkeys((errno.ENOSPC, errno.EFBIG), DISK_FULL_HINT),
    **dict.fromkeys((errno.EACCES, errno.EROFS), PERMISSION_HINT),
}


class _WideInteger(ColumnType):
    cache_ok = True

    def can_store_integer(self, integer: int) -> bool:
        minimum = 0 if self.name.startswith("U") else -(2**127)
        return minimum <= integer < minimum + 2**128


class _Dialect(DuckDBDialect):
    """Leaves BEGIN to `Backend.write`, so that a read is a single statement."""

    supports_statement_cache = True

    def do_begin(self, dbapi_connection: Any) -> None:
        pass


class DuckDB(Backend):
    name = "DuckDB"
    driver_errors = (duckdb.Error,)
    unsupported_features: ClassVar[dict[str, str]] = {}
    uses_indexes = False
    has_fast_hashing = can_encode = True

    def __init__(
        self,
        database: SharedFile | duckdb.DuckDBPyConnection,
        settings: Settings,
        *,
        is_external: bool = False,
        path: Path | None = None,
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        pool = sa.NullPool(self._create_connection)
        engine = sa.Engine(pool, _Dialect(dbapi=duckdb), sa.make_url("duckdb+sqlsim://"))
        super().__init__(engine, settings, path)
        self._database, self._is_external, self._on_close = database, is_external, on_close
        self._write_lock = (
            database.write_lock if isinstance(database, SharedFile) else threading.RLock()
        )
        self._spill_directory: temporary_files.SpillDirectory | None = (
            None  # of a database in memory
        )

    @classmethod
    def create_in_memory(cls, settings: Settings, directory: Path | None = None) -> Self:
        """Create an in-memory database that spills into `directory`, or into a temporary one."""
        spill = temporary_files.SpillDirectory()
        spill_path = directory / "spill" if directory else spill.path
        root = duckdb.connect(
            config={"temp_directory": str(spill_path), **_get_resource_limits(settings)}
        )
        cleanup = ExitStack()
        backend = cls(root, settings, on_close=cleanup.close)
        backend._spill_directory = None if directory else spill
        cleanup.callback(weakref.finalize(backend, spill.remove_directory))
        cleanup.callback(root.close)
        return backend

    @classmethod
    def from_file(cls, path: Path, settings: Settings) -> Self:
        file = get_shared_file(path.resolve())
        backend = cls(file, settings, path=file.path, on_close=file.close_if_unused)
        backend._reopen_call = cls.from_file, file.path
        return backend

    @classmethod
    def from_connection(cls, connection: duckdb.DuckDBPyConnection, settings: Settings) -> Self:
        """Use `connection` itself, to see its temporary tables and registered frames."""
        return cls(connection, settings, is_external=True)

    @classmethod
    def from_engine(cls, engine: sa.Engine, settings: Settings) -> Self:
        if not isinstance(engine.dialect, DuckDBDialect):
            raise SqlsimError(
                f"sqlsim cannot use the {engine.url.drivername} dialect. Pass the file's path, "
                "an open duckdb connection, or an Engine for a duckdb+sqlsim:// URL."
            )
        pooled: Any = engine.raw_connection()
        return cls(pooled.dbapi_connection.raw, settings, is_external=True, on_close=pooled.close)

    @contextmanager
    def open_writable_connection(self) -> Iterator[sa.Connection]:
        with (
            super().open_writable_connection() as connection,
            use_settings(
                get_driver_connection(connection).raw,
                "SESSION",
                {"preserve_identifier_case": "preserve_case"},
            ),
        ):
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        with (
            self.open_writable_connection() as connection,
            # Under an application's default collation, a write to 'a' would reach 'A' too.
            use_settings(
                get_driver_connection(connection).raw, "SESSION", {"default_collation": ""}
            ),
            self.open_transaction(connection),
        ):
            yield connection

    def handle_fork_in_child(self) -> None:
        super().handle_fork_in_child()
        if self._is_inherited:
            forks.leak_inherited_object(self._database)

    def configure_entity_aggregation(self, connection: sa.Connection) -> None:
        if not self._is_external:
            set_perfect_hash_bits(connection, bits=15)

    def release(self) -> None:
        if isinstance(self._database, SharedFile):
            self._database.close_if_unused()

    def _close_connections(self) -> None:
        super()._close_connections()
        self._on_close()

    def _create_connection(self) -> Any:
        root = (
            self._database.root_connection
            if isinstance(self._database, SharedFile)
            else self._database
        )
        assert root is not None
        if self._is_external:  # the caller's connection keeps its own limits
            return DriverConnection(root, Cursor, lambda: None)
        raw = root.cursor()
        return DriverConnection(raw, Cursor, raw.close)

    @contextmanager
    def _hold_database(self, *, write: bool, apply_limits: bool = True) -> Iterator[None]:
        """Lock and open the database. `apply_limits` also sets resource limits and spilling."""
        with translate_interrupt(), ExitStack() as stack:
            if isinstance(self._database, SharedFile):
                stack.enter_context(forks.get_fork_lock())
            if write or self._is_external:
                stack.enter_context(self._write_lock)
            if isinstance(self._database, SharedFile):
                open_file = self._database.hold_open(
                    write=write, timeout=self.settings.lock_timeout
                )
                try:
                    stack.enter_context(open_file)
                except TimeoutError:
                    raise self.build_locked_error() from None
                if apply_limits and (limits := _get_resource_limits(self.settings)):
                    stack.enter_context(self._database.use_resource_limits(limits))
            spill = (
                self._database.spill_directory
                if isinstance(self._database, SharedFile)
                else self._spill_directory
            )
            if apply_limits and spill:
                stack.enter_context(spill)
            yield

    def _is_in_external_transaction(self, connection: sa.Connection) -> bool:
        """Detect the caller's transaction, which a second BEGIN would abort.

        Outside a transaction, each query gets a new transaction id.
        """
        query = sa.select(sa.func.txid_current())
        return self._is_external and connection.scalar(query) == connection.scalar(query)

    def _begin_read_transaction(self, connection: sa.Connection) -> None:
        if not self._is_external:  # halves the time of a scan for fingerprints of integer ids
            set_perfect_hash_bits(connection, bits=19)
        if not self._is_in_external_transaction(connection):
            get_driver_connection(connection).begin()

    def _begin_transaction(self, connection: sa.Connection) -> None:
        if self._is_in_external_transaction(connection):
            raise build_open_transaction_error()
        if isinstance(self._database, SharedFile):
            self._database.create_private_wal()
        get_driver_connection(connection).begin()

    def _get_error_hint(self, cause: BaseException) -> str:
        # DuckDB reports no errno, but its message includes the strerror() text.
        for code, hint in _HINTS_BY_ERRNO.items():
            if os.strerror(code) in str(cause):
                return hint
        hints = (
            hint
            for error_type, hint in _HINTS_BY_ERROR_TYPE.items()
            if isinstance(cause, error_type)
        )
        return next(hints, "")

    def prepare_lookup(self, query: Query, *names: str) -> Callable[..., Sequence[Sequence[Any]]]:
        sql = compile_positional(query, self.engine.dialect, names)

        def fetch_rows(*values: Any) -> Sequence[Sequence[Any]]:
            self._require_open()
            log_statement(self.name, sql)
            try:
                # Close the cursor while the database is held, or it would keep the file open across
                # a fork.
                with (
                    self._hold_database(write=False, apply_limits=False),
                    closing(self._create_connection()) as connection,
                ):
                    raw = connection.raw
                    return raw.execute(dialect.parse_statement(raw, sql), values).fetchall()  # type: ignore[no-any-return]
            except duckdb.Error as error:
                raise self._translate_error(error) from error

        return fetch_rows

    def list_tables(self, connection: sa.Connection) -> set[str]:
        if self._is_external:  # slower, but it also lists temporary tables and registered frames
            return set(connection.exec_driver_sql("SHOW TABLES").scalars())
        return self.list_schema_tables(connection, None)

    def list_schema_tables(self, connection: sa.Connection, schema: str | None) -> set[str]:
        tables = dialect.select_catalog_rows("duckdb_tables", ["table_name"], None, schema)
        views = dialect.select_catalog_rows("duckdb_views", ["view_name"], None, schema)
        return set(connection.scalars(sa.union_all(tables, views)))

    def get_file_path(self, connection: sa.Connection) -> Path | None:
        if not self._is_external:
            return self.path
        paths = sa.select(sa.column("path", sa.Text)).select_from(sa.func.duckdb_databases())
        name = connection.scalar(
            paths.where(sa.column("database_name") == sa.func.current_database())
        )
        return Path(name).resolve() if name else None

    def describe_columns(
        self, connection: sa.Connection, relation: sa.FromClause
    ) -> dict[str, ColumnType]:
        with connection.execute(select_all_columns(relation).limit(0)) as result:
            return {
                name: _parse_column_type(type_) for name, type_, *_ in result.cursor.description
            }

    def fetch_unique_keys(self, connection: sa.Connection, table: sa.TableClause) -> list[set[str]]:
        name, schema = table.name, table.schema
        if self._is_external and self._is_temporary(connection, name):
            return []  # it shadows the table whose keys the catalog would return
        keys = dialect.fetch_constraint_columns(connection, name, schema, "PRIMARY KEY", "UNIQUE")
        fields = ["is_unique", "expressions"]
        for is_unique, columns in dialect.fetch_catalog_rows(
            connection, "duckdb_indexes", fields, name, schema
        ):
            if is_unique:  # `columns` is a string such as "[a, b]"
                keys.append([column.strip("'\"") for column in columns[1:-1].split(", ")])
        return [set(key) for key in keys]

    def fetch_schema_version(self, relation: sa.FromClause) -> object:
        """For a file, return a version that changes with each commit and needs no catalog query."""
        if isinstance(self._database, SharedFile):
            return self._database.get_version()
        return super().fetch_schema_version(relation)

    def fetch_ddl_statements(
        self, connection: sa.Connection, table: sa.Table, kind: str
    ) -> list[str]:
        function = {"index": "duckdb_indexes", "trigger": "duckdb_triggers"}[kind]
        rows = dialect.fetch_catalog_rows(connection, function, ["sql"], table.name, table.schema)
        return [sql for (sql,) in rows if sql]

    def _is_temporary(self, connection: sa.Connection, name: str) -> bool:
        names = connection.exec_driver_sql("SHOW TABLES FROM temp.main").scalars()
        return str(name).lower() in map(str.lower, names)

    def insert_rows(
        self, connection: sa.Connection, insert: sa.Insert, rows: Sequence[Sequence[Any]]
    ) -> None:
        action = "upsert" if insert._prefixes else "insert"
        table = self.engine.dialect.identifier_preparer.format_table(insert.table)
        log_statement(self.name, f"{action.upper()} INTO {table} (appender)")
        with get_driver_connection(connection).raw.appender(table, action=action) as appender:
            appender.append_rows(rows)

    def copy_rows(
        self, connection: sa.Connection, insert: sa.Insert, origin: sa.Connection, query: Query
    ) -> None:
        if not isinstance(origin.dialect, DuckDBDialect):
            return super().copy_rows(connection, insert, origin, query)
        raw, name = get_driver_connection(connection).raw, f"sqlsim_incoming_{uuid4().hex}"
        sql = self.to_sql(cast_huge_integers(query))
        log_statement(self.name, sql)
        # The Arrow C stream needs no pyarrow. Given the relation itself, DuckDB would open a
        # stream, and so start the query, three times.
        raw.register(name, get_driver_connection(origin).raw.sql(sql).__arrow_c_stream__())
        connection.execute(
            insert.from_select(list(insert.table.c), select_all_columns(sa.table(name)))
        )
        raw.unregister(name)  # after an error, the rollback drops it
        return None


def set_perfect_hash_bits(connection: sa.Connection, bits: int) -> None:
    """Make GROUP BY address its groups directly, without hashing, for keys of up to `bits` bits."""
    get_driver_connection(connection).raw.execute("SET SESSION perfect_ht_threshold = ?", [bits])


def cast_huge_integers(query: Query) -> Query:
    """Cast 128-bit integer columns to text, since Arrow and Parquet have no type for them."""
    columns = (
        sa.cast(column, sa.Text).label(column.name)
        if getattr(column.type, "name", "").endswith("HUGEINT")
        else column
        for column in query.selected_columns
    )
    return query.with_only_columns(*columns, maintain_column_froms=True)


def _get_resource_limits(settings: Settings) -> dict[str, Any]:
    limits = {"memory_limit": settings.memory_limit, "threads": settings.threads}
    return {name: value for name, value in limits.items() if value is not None}


def _parse_column_type(type_: Any) -> ColumnType:
    kind = _PYTHON_TYPES.get(type_.id, object)
    if type_.id in ("ubigint", "hugeint", "uhugeint"):
        return _WideInteger(str(type_), kind)
    return ColumnType("VARCHAR" if kind is str else str(type_), kind)
