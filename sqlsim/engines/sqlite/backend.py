"""The `Backend` for SQLite."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from sqlsim.engines import forks
from sqlsim.engines.base import (
    CORRUPT_FILE_HINT,
    DISK_FULL_HINT,
    PERMISSION_HINT,
    Backend,
    build_open_transaction_error,
    compile_positional,
    get_driver_connection,
)
from sqlsim.engines.driver import DriverConnection
from sqlsim.engines.files import validate_database_path
from sqlsim.engines.settings import Settings
from sqlsim.engines.sqlite.file import (
    build_file_uri,
    get_error_code,
    has_uncommitted_writes,
    replace_database_file,
)
from sqlsim.engines.sqlite.functions import register_math_functions
from sqlsim.engines.sqlite.types import describe_columns, is_utf8_hex
from sqlsim.engines.statement_log import log_statement
from sqlsim.errors import DatabaseError, LockedError, SqlsimError, TooComplexError
from sqlsim.query.cte import Query
from sqlsim.query.types import ColumnType

MIN_VERSION = (3, 38)  # for ->> and built-in JSON

_HINTS_BY_ERROR_CODE: dict[int | None, str] = {
    **dict.fromkeys((sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB), CORRUPT_FILE_HINT),
    **dict.fromkeys((sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR), DISK_FULL_HINT),
    **dict.fromkeys((sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN), PERMISSION_HINT),
}


class SQLite(Backend):
    name = "SQLite"
    driver_errors = (sqlite3.Error,)
    prefers_snapshot = has_dynamic_types = True

    def __init__(
        self,
        create_connection: Callable[[], DriverConnection],
        settings: Settings,
        *,
        path: Path | None = None,
        is_pooled: bool = False,
        is_single_connection: bool = False,
    ) -> None:
        if sqlite3.sqlite_version_info < MIN_VERSION:
            raise DatabaseError(
                f"SQLite {sqlite3.sqlite_version} is too old. Use a Python with 3.38 or later."
            )
        pool = (
            {"poolclass": sa.QueuePool, "max_overflow": -1}
            if is_pooled
            else {"poolclass": sa.NullPool}
        )
        super().__init__(
            sa.create_engine("sqlite://", creator=create_connection, **pool), settings, path
        )
        self._create_connection, self._is_pooled = create_connection, is_pooled
        self.can_scan_in_background = is_pooled and settings.threads != 1
        # For lookups, which take less time than a pool checkout.
        self._idle_connections: list[DriverConnection] = []
        self._connection_lock: AbstractContextManager[object] = (
            threading.RLock() if is_single_connection else nullcontext()
        )
        self._on_close: Callable[[], object] = lambda: None
        self._external_engine: sa.Engine | None = None
        self._active_calls: set[object] = set()  # one token for each call in progress
        # Maps a query to its invalid ids, in hex, and their expiry time.
        self._invalid_id_cache: dict[str, tuple[list[str], float]] = {}
        self._has_decoding_error = False

    @classmethod
    def from_file(cls, path: Path, settings: Settings) -> Self:
        path = path.resolve()

        def create_connection() -> DriverConnection:
            validate_database_path(path, create=False)
            # A reader also opens the file read-write if permitted, to roll back a crashed write.
            raw = sqlite3.connect(
                build_file_uri(path, "mode=rw"),
                timeout=settings.lock_timeout,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )
            raw.set_progress_handler(lambda: None, 1_000_000)  # lets Python notice Ctrl-C
            return _wrap_connection(raw, raw.close)

        backend = cls(create_connection, settings, path=path, is_pooled=True)
        backend._reopen_call = cls.from_file, path
        return backend

    @classmethod
    def create_in_memory(cls, settings: Settings) -> Self:
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        backend = cls.from_connection(connection, settings)
        backend._on_close = connection.close
        return backend

    @classmethod
    def from_connection(cls, connection: sqlite3.Connection, settings: Settings) -> Self:
        return cls(
            lambda: _wrap_external_connection(connection, lambda: None),
            settings,
            is_single_connection=True,
        )

    @classmethod
    def from_engine(cls, engine: sa.Engine, settings: Settings) -> Self:
        def create_connection() -> DriverConnection:
            pooled_connection: Any = engine.raw_connection()
            return _wrap_external_connection(
                pooled_connection.dbapi_connection, pooled_connection.close
            )

        name = engine.url.database
        is_file = name and name != ":memory:" and not engine.url.query.get("uri")
        path = Path(name).resolve() if name and is_file else None
        backend = cls(create_connection, settings, path=path, is_single_connection=path is None)
        backend._external_engine = engine if path else None
        return backend

    def prepare_for_fork(self) -> None:
        self._close_idle_connections()
        for engine in (self.engine, self._external_engine):
            if engine and not self._is_closed:
                engine.dispose()

    def handle_fork_in_child(self) -> None:
        """Mark the backend as unusable if it has no path, or a call was active at the fork."""
        self._is_inherited = self._is_inherited or self.path is None or bool(self._active_calls)

    def _close_connections(self) -> None:
        super()._close_connections()
        self._close_idle_connections()
        self._on_close()

    def _close_idle_connections(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_connections.pop().close()

    @contextmanager
    def _hold_database(self, *, write: bool) -> Iterator[None]:
        if self.path is not None:
            validate_database_path(self.path, create=write)
            if write and not self.path.exists():
                sqlite3.connect(self.path).close()
        with forks.get_fork_lock(), self._connection_lock:
            call = object()
            self._active_calls.add(call)
            try:
                yield
            except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
                # The driver swallows the KeyboardInterrupt in our progress handler.
                code = get_error_code(getattr(error, "orig", error))
                if self._is_pooled and code == sqlite3.SQLITE_INTERRUPT:
                    raise KeyboardInterrupt from None
                raise
            finally:
                self._active_calls.remove(call)

    @contextmanager
    def open_writable_connection(self) -> Iterator[sa.Connection]:
        """Suspend `autocommit=False`, under which a connection is always in a transaction."""
        with super().open_writable_connection() as connection:
            raw = get_driver_connection(connection).raw
            if raw.autocommit is not False:
                yield connection
                return
            if has_uncommitted_writes(raw):
                raise build_open_transaction_error()
            raw.autocommit = True
            try:
                yield connection
            finally:
                get_driver_connection(connection).rollback()
                raw.autocommit = False

    def _translate_error(self, error: Exception) -> SqlsimError:
        cause = getattr(error, "orig", None) or error
        code = get_error_code(cause)
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return self.build_locked_error()
        if code is None and isinstance(cause, sqlite3.OperationalError):
            self._has_decoding_error = True
            self.invalidate_id_cache()
            return DatabaseError(f"{self.label} holds text that is not UTF-8. Convert it.")
        # This error has no specific code.
        if code == sqlite3.SQLITE_ERROR and "nested too deep" in str(cause):
            return TooComplexError(
                f"This query has more nested CTEs than SQLite {sqlite3.sqlite_version} allows. "
                "Give the ratings a unique key on user and item, or use a materialized table."
            )
        return super()._translate_error(error)

    def _get_error_hint(self, cause: BaseException) -> str:
        if isinstance(cause, sqlite3.ProgrammingError):
            return "Keep the connection open and give it check_same_thread=False, or pass its path."
        return _HINTS_BY_ERROR_CODE.get(get_error_code(cause), "")

    def _begin_read_transaction(self, connection: sa.Connection) -> None:
        if not get_driver_connection(connection).raw.in_transaction:
            get_driver_connection(connection).begin()
            connection.exec_driver_sql("PRAGMA schema_version").all()  # takes the read lock now

    def _begin_transaction(self, connection: sa.Connection) -> None:
        if get_driver_connection(connection).raw.in_transaction:
            raise build_open_transaction_error()
        get_driver_connection(connection).begin("BEGIN IMMEDIATE")

    def prepare_lookup(self, query: Query, *names: str) -> Callable[..., Sequence[Sequence[Any]]]:
        if not self._is_pooled:
            return super().prepare_lookup(query, *names)
        sql, idle = compile_positional(query, self.engine.dialect, names), self._idle_connections

        def fetch_rows(*values: Any) -> Sequence[Sequence[Any]]:
            self._require_open()
            log_statement(self.name, sql)
            try:
                with forks.get_fork_lock():
                    try:
                        connection = idle.pop()
                    except IndexError:
                        connection = self._create_connection()
                    try:
                        return connection.raw.execute(sql, values).fetchall()  # type: ignore[no-any-return]
                    finally:
                        idle.append(connection)
                        if self._is_closed:  # by another thread, during the query
                            self._close_idle_connections()
            except sqlite3.Error as error:
                raise self._translate_error(error) from error

        return fetch_rows

    def list_tables(self, connection: sa.Connection) -> set[str]:
        query = sa.select(sa.column("name", sa.Text)).select_from(sa.func.pragma_table_list())
        return {name for name in connection.scalars(query) if not name.startswith("sqlite_")}

    def describe_columns(
        self, connection: sa.Connection, relation: sa.FromClause
    ) -> dict[str, ColumnType]:
        declared: dict[str, str] = {}
        if isinstance(relation, sa.TableClause):
            declared = dict(
                _fetch_pragma(connection, "table_xinfo", relation.name, relation, "name", "type")
            )
        return describe_columns(connection, relation, declared)

    def convert_type(self, type_: ColumnType) -> ColumnType:
        """Use TEXT for UUIDs, dates, decimals and wide integers, for which SQLite has no type."""
        names = {int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}
        if type_.kind not in names or type_.can_store_integer(2**63):
            return ColumnType("TEXT", str)
        return ColumnType(names[type_.kind], type_.kind)

    def list_schemas(self, connection: sa.Connection) -> dict[str, str | None]:
        return {"main": None}  # an attached database would be missing at the next refresh

    def get_file_path(self, connection: sa.Connection) -> Path | None:
        files = sa.select(sa.column("file", sa.Text)).select_from(sa.func.pragma_database_list())
        name = connection.scalar(files.where(sa.column("name") == "main"))
        return Path(name).resolve() if name else None

    def replace_file(self, replacement: Path) -> None:
        assert self.path is not None
        try:
            replace_database_file(replacement, self.path, self.settings.lock_timeout)
        except TimeoutError:
            raise LockedError(f"Another connection is writing to {self.path}. Close it.") from None
        except sqlite3.Error as error:
            raise DatabaseError(f"Cannot write {self.path}: {error}.") from error

    def build_valid_id_predicates(
        self, connection: sa.Connection, columns: Sequence[Any], *, is_loaded: bool
    ) -> tuple[sa.ColumnElement[bool], ...]:
        """Exclude invalid UTF-8, which SQL cannot detect, by checking non-ASCII ids in Python.

        The check scans the table, so its result is cached for 50 times the duration of the scan.
        """
        conditions = []
        for id_column in () if is_loaded and not self._has_decoding_error else columns:
            is_non_ascii = (id_column >= sa.literal_column("''")) & id_column.op(
                "GLOB", is_comparison=True
            )("*[^ -~]*")
            query = sa.select(sa.func.hex(id_column)).where(is_non_ascii).distinct()
            key, start_time = self.to_sql(query), time.monotonic()
            invalid_ids, expiry_time = self._invalid_id_cache.get(key, ([], 0))
            if start_time > expiry_time:
                is_utf8 = connection.exec_driver_sql("PRAGMA encoding").scalar() == "UTF-8"
                invalid_ids = [
                    hex_id
                    for hex_id in connection.scalars(query)
                    if is_utf8 and not is_utf8_hex(hex_id)
                ]
                self._invalid_id_cache[key] = (
                    invalid_ids,
                    start_time + 50 * (time.monotonic() - start_time),
                )
            if invalid_ids:
                invalid_rows = sa.func.json_each(json.dumps(invalid_ids)).table_valued("value")
                conditions.append(sa.func.hex(id_column).not_in(sa.select(invalid_rows.c.value)))
        return tuple(conditions)

    def invalidate_id_cache(self) -> None:
        self._invalid_id_cache.clear()

    def fetch_unique_keys(self, connection: sa.Connection, table: sa.TableClause) -> list[set[str]]:
        indexes = _fetch_pragma(
            connection, "index_list", table.name, table, "name", "unique", "partial"
        )
        return [
            {column for (column,) in _fetch_pragma(connection, "index_info", name, table, "name")}
            for name, is_unique, is_partial in indexes
            if is_unique and not is_partial
        ]

    def fetch_schema_version(self, relation: sa.FromClause) -> object:
        if getattr(relation, "schema", None):  # an attached database has a version of its own
            return super().fetch_schema_version(relation)
        with self.read() as connection:
            cursor = get_driver_connection(connection).cursor()
            pragmas = "PRAGMA main.schema_version", "PRAGMA temp.schema_version"
            return [cursor.execute(pragma).fetchall() for pragma in pragmas]

    def fetch_ddl_statements(
        self, connection: sa.Connection, table: sa.Table, kind: str
    ) -> list[str]:
        master = sa.table("sqlite_master", *map(sa.column, ("type", "tbl_name", "sql")))
        is_on_table = sa.func.lower(master.c.tbl_name) == sa.func.lower(str(table.name))
        query = sa.select(master.c.sql).where(master.c.type == kind, is_on_table)
        return [sql for sql in connection.scalars(query) if sql]

    def can_copy_ids(self, connection: sa.Connection, columns: Sequence[Any]) -> bool:
        names = {int: "integer", float: "real", str: "text"}
        has_other_type = (
            sa.func.typeof(column).not_in([names[column.type.kind], "null"]) for column in columns
        )
        return not connection.scalar(sa.select(sa.exists().where(sa.or_(*has_other_type))))

    def insert_rows(
        self, connection: sa.Connection, insert: sa.Insert, rows: Sequence[Sequence[Any]]
    ) -> None:
        sql = str(insert.compile(connection))
        log_statement(self.name, sql)
        get_driver_connection(connection).raw.executemany(sql, rows)

    def copy_rows(
        self, connection: sa.Connection, insert: sa.Insert, origin: sa.Connection, query: Query
    ) -> None:
        # SQLite stores times as text, which `origin` formats much faster than Python would.
        columns = [
            sa.cast(column, sa.Text) if isinstance(target.type, sa.DateTime) else column
            for column, target in zip(query.selected_columns, insert.table.c, strict=True)
        ]
        query = query.with_only_columns(*columns, maintain_column_froms=True)
        super().copy_rows(connection, insert, origin, query)


def _fetch_pragma(
    connection: sa.Connection, pragma: str, argument: str, table: sa.TableClause, *fields: str
) -> Sequence[Any]:
    """Fetch `fields` from `PRAGMA pragma(argument)`, in the schema of `table`."""
    arguments = [str(argument), *([str(table.schema)] if table.schema else [])]
    function = getattr(sa.func, f"pragma_{pragma}")(*arguments)
    return connection.execute(sa.select(*map(sa.column, fields)).select_from(function)).all()


def _wrap_external_connection(
    raw: sqlite3.Connection, release: Callable[[], object]
) -> DriverConnection:
    """Wrap the caller's connection, suspending implicit transactions and text conversion."""
    # Setting isolation_level would commit the caller's transaction.
    overrides = {"text_factory": str} | ({} if raw.in_transaction else {"isolation_level": None})
    originals = {name: getattr(raw, name) for name in overrides}

    def set_attributes(settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            setattr(raw, name, value)

    def restore_attributes() -> None:
        set_attributes(originals)
        release()

    set_attributes(overrides)
    return _wrap_connection(raw, restore_attributes)


def _wrap_connection(raw: sqlite3.Connection, release: Callable[[], object]) -> DriverConnection:
    """Wrap `raw` for SQLAlchemy, and register the math functions if SQLite lacks them."""
    try:
        raw.execute("SELECT sqrt(1)").close()
    except sqlite3.OperationalError as error:
        if get_error_code(error) == sqlite3.SQLITE_ERROR:
            register_math_functions(raw)
    return DriverConnection(raw, _create_tuple_cursor, release)


def _create_tuple_cursor(raw: sqlite3.Connection) -> sqlite3.Cursor:
    """Create a cursor that returns tuples, whatever the connection's `row_factory`."""
    cursor = raw.cursor()
    cursor.row_factory = None
    return cursor
