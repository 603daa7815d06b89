"""`Backend`, the interface through which the rest of sqlsim uses a database."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import sqlalchemy as sa

from sqlsim.engines import forks, temporary_files
from sqlsim.engines.files import hold_working_directory, validate_database_path
from sqlsim.engines.settings import Settings
from sqlsim.engines.statement_log import attach_statement_log
from sqlsim.engines.statements import StatementCache
from sqlsim.engines.writing import TableWriter
from sqlsim.errors import DatabaseError, LockedError, SqlsimError
from sqlsim.functions import FAILURE_PATTERN
from sqlsim.query.cte import Query

TABLE_PREFIX = "sqlsim_"  # of sqlsim's internal tables


class SessionKeys(NamedTuple):
    """The session state on which some rows depend: whether on the role, and on which settings."""

    role: bool = False
    settings: tuple[str, ...] = ()


class Backend(TableWriter):
    """One database. Its connections raise sqlsim's errors, and its methods are thread-safe."""

    name: ClassVar[str]
    driver_errors: ClassVar[tuple[type[Exception], ...]]

    # Whether lookups go through indexes. A column store scans sorted rows instead.
    uses_indexes: ClassVar[bool] = True

    # Whether a large join is aggregated faster on a DuckDB snapshot, even for a single request.
    prefers_snapshot: ClassVar[bool] = False

    # Whether hashing every rating is fast enough to repeat for each live call.
    has_fast_hashing: ClassVar[bool] = False

    # Whether a column may hold values of any type, so that `can_copy_ids` must scan it.
    has_dynamic_types: ClassVar[bool] = False

    # Whether a scan uses only one core, and a second thread can read through its own connection.
    can_scan_in_background: bool = False

    # Whether the engine has the functions that encode records as tokens and arrays.
    can_encode: ClassVar[bool] = False

    # Maps each unsupported feature to the alternative that its error message suggests.
    unsupported_features: ClassVar[dict[str, str]] = {
        "macros": "Use DuckDB, or print a query with --sql."
    }

    # Incremented by each write transaction in this process, to invalidate cached reads.
    write_count: ClassVar[int] = 0

    def __init__(self, engine: sa.Engine, settings: Settings, path: Path | None = None) -> None:
        self.engine, self.settings, self.path = engine, settings, path
        self.label = str(path or f"the {self.name} database")
        self.standalone_dialect = engine.dialect  # for SQL that runs without the driver
        self.statements = StatementCache()
        self._refresh_lock = threading.Lock()
        self._is_closed = False
        self._is_inherited = False  # by a forked process that cannot use it
        self._reopen_call: tuple[Callable[[Any, Settings], Backend], object] | None = None
        forks.register_fork_handlers(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reopen_call is None:
            raise self._build_transfer_error("sent to another process")
        opener, address = self._reopen_call
        return opener, (address, self.settings)

    def prepare_for_fork(self) -> None:
        """Close the connections that a child process must not inherit."""

    def handle_fork_in_child(self) -> None:
        """Mark the backend as unusable in the child, unless the child can reopen the database."""
        self._is_inherited = self._is_inherited or self._reopen_call is None

    def _build_transfer_error(self, operation: str) -> SqlsimError:
        """Build the error for a handle that cannot be pickled or used after a fork."""
        return SqlsimError(
            f"This handle cannot be {operation}: its database is in memory, or its connection is "
            "one that you supplied. Connect with a path or a URL, or connect again in that process."
        )

    def read(self) -> AbstractContextManager[sa.Connection]:
        """Open a connection outside any transaction. It creates nothing, not even the file."""
        return self._open_connection(write=False)

    @contextmanager
    def open_read_transaction(self) -> Iterator[sa.Connection]:
        """Open a connection whose statements all see the database at one moment."""
        with self.read() as connection, connection.begin():
            self._begin_read_transaction(connection)
            yield connection

    def _begin_read_transaction(self, connection: sa.Connection) -> None:
        """Begin a read-only transaction, unless the caller's connection is in one already."""
        raise NotImplementedError

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Open a connection in a transaction, which commits unless the block raises."""
        with self.open_writable_connection() as connection, self.open_transaction(connection):
            yield connection

    def open_writable_connection(self) -> AbstractContextManager[sa.Connection]:
        """Open a connection that may write, outside any transaction."""
        self.require_writable()
        return self._open_connection(write=True)

    @contextmanager
    def open_transaction(self, connection: sa.Connection) -> Iterator[None]:
        """Run the block in a write transaction on `connection`, and increment `write_count`."""
        connection.commit()  # ends only SQLAlchemy's implicit transaction
        try:
            with connection.begin():
                self._begin_transaction(connection)
                yield
        finally:
            Backend.write_count += 1

    def require_writable(self) -> None:
        if self.settings.read_only:
            raise SqlsimError(
                f"{self.label} is open read-only. Connect without read_only to write."
            )

    def require_feature(self, feature: str) -> None:
        """Raise SqlsimError if `feature` is one of `unsupported_features`."""
        if feature in self.unsupported_features:
            raise SqlsimError(
                f"{feature} is not available on {self.name}. {self.unsupported_features[feature]}"
            )

    def validate_table_name(self, name: str) -> None:
        """Raise SqlsimError if the engine does not allow `name` for a table."""

    def require_copyable(self, connection: sa.Connection, query: Query) -> None:
        """Raise SqlsimError if a DuckDB snapshot would alter the values of `query`."""

    def configure_entity_aggregation(self, connection: sa.Connection) -> None:
        """Tune `connection` for a statement that aggregates all ratings by entity."""

    def build_valid_id_predicates(
        self, connection: sa.Connection, columns: Sequence[Any], *, is_loaded: bool
    ) -> tuple[sa.ColumnElement[bool], ...]:
        """Build predicates that exclude ids with invalid UTF-8, if the engine can store any."""
        return ()

    def invalidate_id_cache(self) -> None:
        """Make the next `build_valid_id_predicates` call scan the ids again."""

    def release(self) -> None:
        """Release the database file to other processes now, instead of after the idle timeout."""

    def close(self) -> None:
        self._is_closed = True
        self.statements.clear()
        if not self._is_inherited:
            self._close_connections()

    def _close_connections(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _open_connection(self, *, write: bool) -> Iterator[sa.Connection]:
        """Open a connection that logs its statements and translates driver errors."""
        self._require_open()
        errors: tuple[type[Exception], ...] = (sa.exc.SQLAlchemyError, *self.driver_errors)
        try:
            with (
                self._hold_database(write=write),
                temporary_files.remove_on_sigterm(),
                self.engine.connect() as connection,
            ):
                attach_statement_log(self.name, connection)
                yield connection
        except errors as error:
            if failure := FAILURE_PATTERN.search(str(getattr(error, "orig", error))):
                raise SqlsimError(failure[1]) from error
            raise self._translate_error(error) from error

    def _require_open(self) -> None:
        if self._is_closed:
            raise SqlsimError("This handle is closed. Call sqlsim.connect() again.")
        if self._is_inherited:
            raise self._build_transfer_error("used after a fork")

    def _hold_database(self, *, write: bool) -> AbstractContextManager[object]:
        """Acquire the locks and resources that a connection needs while it is in use."""
        return nullcontext()

    @abstractmethod
    def _begin_transaction(self, connection: sa.Connection) -> None: ...

    def _translate_error(self, error: Exception) -> SqlsimError:
        """Convert a driver or SQLAlchemy error to a one-line SqlsimError with a hint."""
        cause = getattr(error, "orig", None) or error
        if isinstance(cause, SqlsimError):
            return cause
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        return DatabaseError(f"{self.label}: {reason}. {self._get_error_hint(cause)}".strip())

    def _get_error_hint(self, cause: BaseException) -> str:
        """Return a sentence that suggests how to resolve the driver error `cause`, or ""."""
        return ""

    def build_locked_error(self) -> LockedError:
        return LockedError(
            f"{self.label} was still locked by another connection after "
            f"{self.settings.lock_timeout:g} s. Close that one, or raise lock_timeout."
        )

    def to_sql(self, statement: sa.ClauseElement) -> str:
        """Compile `statement` to standalone SQL, with its parameters rendered as literals."""
        try:
            options = {"literal_binds": True}
            return str(statement.compile(dialect=self.standalone_dialect, compile_kwargs=options))
        except sa.exc.SQLAlchemyError as error:
            raise SqlsimError(f"This query cannot be written as standalone SQL: {error}") from error

    def prepare_lookup(self, query: Query, *names: str) -> Callable[..., Sequence[Sequence[Any]]]:
        """Return a low-overhead function that runs `query` with values for parameters `names`."""

        def fetch_rows(*values: Any) -> Sequence[Sequence[Any]]:
            with self.read() as connection:
                return connection.execute(query, dict(zip(names, values, strict=True))).all()

        return fetch_rows

    @abstractmethod
    def list_tables(self, connection: sa.Connection) -> set[str]:
        """List the tables and views that an unqualified name can resolve to."""

    def list_schema_tables(self, connection: sa.Connection, schema: str | None) -> set[str]:
        """List the tables and views of `schema`, or of sqlsim's own schema if it is None."""
        return self.list_tables(connection)

    def list_schemas(self, connection: sa.Connection) -> dict[str, str | None]:
        """Map each `schema` and `catalog.schema` to its schema name, or the current one to None."""
        columns = (sa.column(name, sa.Text) for name in ("catalog_name", "schema_name"))
        schemata = sa.table("schemata", *columns, schema="information_schema")
        unless_current = sa.func.nullif(schemata.c.schema_name, sa.func.current_schema())
        query = sa.select(schemata, unless_current).where(
            schemata.c.catalog_name == sa.func.current_database()
        )
        rows: Iterable[Sequence[Any]] = connection.execute(query)
        return {
            qualifier: schema
            for catalog, name, schema in rows
            for qualifier in (name, f"{catalog}.{name}")
        }

    def resolve_schema_qualifier(self, connection: sa.Connection, text: str) -> str:
        """Convert `schema` or `catalog.schema` to the qualifier that the dialect accepts."""
        return text

    def get_file_path(self, connection: sa.Connection) -> Path | None:
        """Return the path of the database file, also for a connection that the caller opened."""
        return self.path

    def replace_file(self, replacement: Path) -> None:
        """Atomically replace the database file with `replacement`. SQLite implements it."""
        raise NotImplementedError

    def fetch_identity(self, connection: sa.Connection) -> str:
        """Return a string that distinguishes this database from a copy of it."""
        return str(self.get_file_path(connection) or "")

    def find_session_keys(self, queries: Iterable[Query]) -> SessionKeys:
        """Find the role and settings on which the rows of `queries` depend."""
        return SessionKeys()

    def fetch_session_values(self, keys: SessionKeys) -> list[str]:
        """Fetch the current values of the role and settings that `keys` names."""
        return []

    def find_relation_schemas(self, queries: Iterable[Query]) -> dict[str, str]:
        """Map each name in `queries` that a search path finds in another schema to that schema."""
        return {}

    def can_bypass_policies(self) -> bool:
        """Return whether the role is exempt from all row-level security."""
        return True

    @abstractmethod
    def fetch_unique_keys(self, connection: sa.Connection, table: sa.TableClause) -> list[set[str]]:
        """Fetch the column sets of the table's unique constraints and indexes."""

    def fetch_primary_key(self, connection: sa.Connection, table: sa.TableClause) -> list[str]:
        with suppress(sa.exc.NoSuchTableError):
            constraint = sa.inspect(connection).get_pk_constraint(table.name, table.schema)
            return constraint["constrained_columns"]
        return []

    def fetch_schema_version(self, relation: sa.FromClause) -> object:
        """Return a value that changes whenever the columns or the keys of `relation` do."""
        with self.read() as connection:
            columns = {
                name: column_type.name
                for name, column_type in self.describe_columns(connection, relation).items()
            }
            if isinstance(relation, sa.TableClause):
                return columns, self.fetch_unique_keys(connection, relation)
            return columns

    def can_copy_ids(self, connection: sa.Connection, columns: Sequence[Any]) -> bool:
        """Return whether a DuckDB snapshot can represent these id columns exactly."""
        return True

    @contextmanager
    def hold_refresh_lock(self, timeout: float) -> Iterator[Path]:
        """Exclude other refreshes of this database, and yield a directory for working files."""
        self._require_open()
        self.require_writable()
        if self.path is not None:
            validate_database_path(self.path, create=False)
            with hold_working_directory(self.path, timeout) as directory:
                yield directory
            return
        if not self._refresh_lock.acquire(timeout=timeout):
            raise self.build_locked_error()
        try:
            with temporary_files.use_temporary_directory() as directory:
                yield directory
        finally:
            self._refresh_lock.release()


CORRUPT_FILE_HINT = "The file is damaged: restore it from a backup."
DISK_FULL_HINT = "Free some disk space and try again."
PERMISSION_HINT = "Check the permissions of the file and of its directory."


def get_driver_connection(connection: sa.Connection) -> Any:
    """Return the DBAPI connection that underlies `connection`."""
    return connection.connection.dbapi_connection


def select_all_columns(relation: sa.FromClause) -> Query:
    return sa.select(sa.literal_column("*")).select_from(relation)


def compile_positional(query: Query, dialect: sa.Dialect, names: Sequence[str]) -> str:
    """Compile `query` to SQL whose positional parameters are `names`, in that order."""
    compiled = query.compile(dialect=dialect)
    assert compiled.positiontup == list(names)
    return str(compiled)


def build_open_transaction_error() -> SqlsimError:
    return SqlsimError(
        "The connection that you supplied is in a transaction, and sqlsim writes in its own. "
        "Commit or roll back first."
    )
