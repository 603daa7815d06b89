"""The `Backend` for PostgreSQL."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, registry
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg, PGExecutionContext_psycopg
lazy from alembic.migration import MigrationContext
lazy from alembic.operations import Operations

from sqlsim.engines import temporary_files
from sqlsim.engines.base import TABLE_PREFIX, Backend, SessionKeys, get_driver_connection
from sqlsim.engines.postgresql import sessions
from sqlsim.engines.postgresql.types import DUCKDB_MAX_PRECISION, WideNumeric, describe_columns
from sqlsim.engines.settings import Settings
from sqlsim.engines.statement_log import log_statement
from sqlsim.engines.writing import iter_row_chunks
from sqlsim.errors import DatabaseError, LockedError, SqlsimError, import_optional
from sqlsim.query.cte import Query
from sqlsim.query.types import ColumnType

psycopg = import_optional("psycopg", "PostgreSQL", "postgres")

DRIVER = "postgresql+psycopg"
CONNECT_TIMEOUT_SECONDS = "10"  # seconds, unless the URL says otherwise

# An advisory lock's key is one of these and a hash of the schema that holds sqlsim's tables.
WRITE_LOCK_KEY, REFRESH_LOCK_KEY = 0x73716C77, 0x73716C72

# By SQLSTATE or its class.
_HINTS_BY_SQLSTATE = {
    "08": "Check that the server is running, and try again.",
    "0A000": "If a view depends on the column, drop the view and create it again afterwards.",
    "22003": "Rescale the ratings: PostgreSQL raises where a double overflows or underflows.",
    "22007": "Correct that time, or pass time_column=None.",
    "22021": "That text is not UTF-8. Convert it, or leave its rows out in a view.",
    "22P05": "Leave out that character, or move to a database whose encoding is UTF8.",
    "25006": "Write to the primary server, as a role that may.",
    "2BP01": "Drop the views over it first.",
    "3F000": "Put a schema that the role may create tables in on its search_path.",
    "42501": "Grant the role that privilege, or connect as another.",
    "42P01": "Check its schema and its letter case.",
    "53": "Free some memory, disk space or connections on the server.",
    "57": "Try again, and check the server's log and its statement_timeout.",
}


class _ExecutionContext(PGExecutionContext_psycopg):
    def create_default_cursor(self) -> Any:
        """For `sqlsim_stream`, create a server-side cursor, which reads a single snapshot."""
        raw: Any = self._dbapi_connection.dbapi_connection
        if not self.execution_options.get("sqlsim_stream"):
            return raw.cursor()
        if raw.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            raw.execute("BEGIN READ ONLY")  # it ends when the connection returns to the pool
        return raw.cursor(f"sqlsim_{uuid4().hex}", binary=True)


class Dialect(PGDialect_psycopg):
    supports_statement_cache = True
    execution_ctx_cls = _ExecutionContext


registry.register("postgresql.sqlsim", __name__, "Dialect")


class PostgreSQL(Backend):
    name = "PostgreSQL"
    driver_errors = (psycopg.Error,)
    needs_primary_key = True

    def __init__(
        self,
        external_engine: sa.Engine,
        settings: Settings,
        search_path: str = "",
        schema: str = "",
    ) -> None:
        """Create a separate pool, so that sqlsim's session settings never affect the caller's."""
        self._external_engine, self._search_path, self._schema = (
            external_engine,
            search_path,
            schema,
        )
        self._encoding = "utf-8"  # the database's
        engine = sa.create_engine(
            "postgresql+sqlsim://",
            creator=self._create_connection,
            isolation_level="AUTOCOMMIT",
            max_overflow=-1,
            pool_pre_ping=True,
            use_native_hstore=False,
        )
        super().__init__(engine, settings)
        url = external_engine.url  # its password may be in its query too
        display_url = sa.URL.create(
            "postgresql", url.username, None, url.host, url.port, url.database
        )
        self.label = str(display_url)
        # Without the driver's doubling of percent signs.
        self.standalone_dialect = postgresql.base.PGDialect(paramstyle="named")
        self.standalone_dialect._backslash_escapes = False

    @classmethod
    def from_url(cls, url: sa.URL, settings: Settings) -> Self:
        # Part of a password, so the message does not quote it.
        if "@" in f"{url.host}{url.database}":
            raise SqlsimError("The URL has a second @. Write an @ in a password as %40.")
        if "+" in url.drivername:
            _require_psycopg(url.get_driver_name())
        query = {"connect_timeout": CONNECT_TIMEOUT_SECONDS, **url.query, "client_encoding": "UTF8"}
        schema, search_path = str(query.pop("schema", "")), ""
        # PgBouncer refuses this option, so it is set once the connection is made.
        option_match = re.fullmatch(r"(?:-c ?|--)search_path=([^\s\\]+)", str(query.get("options")))
        if option_match:
            search_path = option_match[1]
            del query["options"]
        try:
            external_engine = sa.create_engine(url.set(drivername=DRIVER, query=query))
        except sa.exc.ArgumentError:
            raise SqlsimError("The URL's hosts and ports do not match. Correct them.") from None
        backend = cls(external_engine, settings, search_path, schema)
        backend._reopen_call = cls.from_url, url
        return backend

    @classmethod
    def from_engine(cls, engine: sa.Engine, settings: Settings) -> Self:
        _require_psycopg(engine.dialect.driver)
        return cls(engine, settings)

    def handle_fork_in_child(self) -> None:
        self.engine.dispose(close=False)  # the sockets remain the parent's

    def _create_connection(self) -> Any:
        """Open a psycopg connection with the external Engine's options and sqlsim's settings."""
        try:  # a new pool, since a connection in the Engine's own may be from before a fork
            pooled = self._external_engine.pool.recreate().connect()
        except TypeError as error:  # psycopg gave SQLAlchemy bytes for the server's version
            raise DatabaseError(
                f"{self.label} has no encoding. Add client_encoding=utf8 to the Engine's URL."
            ) from error
        raw: Any = pooled.dbapi_connection
        pooled.detach()
        raw.commit()  # keeps what the Engine's own listeners have set, such as a search_path
        raw.autocommit = True
        raw.prepare_threshold = None  # a prepared statement fails once a load has widened the ids
        encoding = raw.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raw.execute("SELECT set_config('client_encoding', %s, false)", [encoding])
            with suppress(psycopg.NotSupportedError):
                self._encoding = raw.info.encoding
        raw.execute(b"SET client_encoding = 'UTF8'")
        session = {
            **({"search_path": self._search_path} if self._search_path else {}),
            "datestyle": "ISO, YMD",
            "lock_timeout": _format_milliseconds(self.settings.lock_timeout),
            "timezone": "UTC",
            "extra_float_digits": "3",
            "cursor_tuple_fraction": "1",
            "jit": "off",  # compiling a long pipeline takes longer than running it
            **({"default_transaction_read_only": "on"} if self.settings.read_only else {}),
        }
        for setting in session.items():
            raw.execute("SELECT set_config(%s, %s, false)", setting)
        if self._schema:
            self._prepend_schema(raw)
        return raw

    def _prepend_schema(self, raw: Any) -> None:
        """Prepend the URL's schema to search_path, so that sqlsim creates its tables there."""
        path = "concat_ws(',', quote_ident(%s), nullif(current_setting('search_path'), ''))"
        raw.execute(f"SELECT set_config('search_path', {path}, false)", [self._schema])
        if raw.execute("SELECT current_schema()").fetchone() != (self._schema,):
            raw.close()
            raise DatabaseError(
                f"{self.label} has no schema {self._schema!r} that this role may use. Create it."
            )

    def _begin_read_transaction(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def _begin_transaction(self, connection: sa.Connection) -> None:
        """Begin, and serialize sqlsim's writers and migrations. Readers do not wait."""
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
        connection.execute(_build_advisory_lock("xact_lock", WRITE_LOCK_KEY))

    @contextmanager
    def hold_refresh_lock(self, timeout: float) -> Iterator[Path]:
        """Hold an advisory lock, which the server releases if the connection is lost."""
        with self.open_writable_connection() as connection:
            try:
                with connection.begin():
                    connection.exec_driver_sql("BEGIN")
                    set_timeout = sa.func.set_config(
                        "lock_timeout", _format_milliseconds(timeout), True
                    )
                    connection.execute(sa.select(set_timeout))
                    connection.execute(_build_advisory_lock("lock", REFRESH_LOCK_KEY))
                    # This session is idle while the rows are computed, and a timeout would release
                    # the lock.
                    setting_name = _build_catalog_columns("pg_settings", "name").name
                    disable_timeout = sa.select(sa.func.set_config(setting_name, "0", False))
                    connection.execute(
                        disable_timeout.where(setting_name == "idle_session_timeout")
                    )
                with temporary_files.use_temporary_directory() as directory:
                    yield directory
            finally:
                with suppress(sa.exc.SQLAlchemyError):
                    connection.execute(sa.select(sa.func.pg_advisory_unlock_all()))
                # With no idle timeout, it must not return to the pool.
                connection.invalidate()

    def _translate_error(self, error: Exception) -> SqlsimError:
        cause = getattr(error, "orig", None) or error
        is_locked = getattr(cause, "sqlstate", None) == "55P03"
        return self.build_locked_error() if is_locked else super()._translate_error(error)

    def _get_error_hint(self, cause: BaseException) -> str:
        state = getattr(cause, "sqlstate", None) or ""
        if not state and isinstance(cause, psycopg.OperationalError):
            return "Check the URL, and that the server is running."
        return _HINTS_BY_SQLSTATE.get(state) or _HINTS_BY_SQLSTATE.get(state[:2], "")

    def build_locked_error(self) -> LockedError:
        return LockedError(
            f"Another refresh, write or lock in {self.label} had not ended after "
            f"{self.settings.lock_timeout:g} s. Try again later, or raise lock_timeout."
        )

    def list_tables(self, connection: sa.Connection) -> set[str]:
        # Internal tables in a later schema of the search_path belong to another installation.
        visible = _list_relations(connection, sa.func.pg_table_is_visible(_CLASS.oid))
        user_tables = {name for name in visible if not name.startswith(TABLE_PREFIX)}
        return user_tables | self.list_schema_tables(connection, None)

    def list_schema_tables(self, connection: sa.Connection, schema: str | None) -> set[str]:
        name = sa.func.quote_ident(schema or sa.func.current_schema())
        return _list_relations(connection, _CLASS.relnamespace == sa.func.to_regnamespace(name))

    def resolve_schema_qualifier(self, connection: sa.Connection, text: str) -> str:
        return text.removeprefix(f"{connection.scalar(sa.select(sa.func.current_database()))}.")

    def fetch_identity(self, connection: sa.Connection) -> str:
        cluster: Any = sa.select(sa.column("system_identifier")).select_from(
            sa.func.pg_control_system()
        )
        location = (
            sa.func.current_setting("port"),
            sa.func.current_database(),
            sa.func.current_schema(),
        )
        return " ".join(map(str, connection.execute(cluster.add_columns(*location)).one()))

    def describe_columns(
        self, connection: sa.Connection, relation: sa.FromClause
    ) -> dict[str, ColumnType]:
        return describe_columns(connection, relation, self._encoding)

    def convert_type(self, type_: ColumnType) -> sa.types.TypeEngine[Any]:
        if type_.kind is datetime:
            return sa.DateTime(timezone="WITH TIME ZONE" in type_.name)
        if type_.kind is int:
            return sa.Numeric() if type_.can_store_integer(2**63) else sa.BigInteger()
        return {float: sa.Double(), str: sa.Text()}.get(type_.kind, type_)

    def find_session_keys(self, queries: Iterable[Query]) -> SessionKeys:
        with self.read() as connection:
            return sessions.find_session_keys(connection, self._compile_queries(queries))

    def find_relation_schemas(self, queries: Iterable[Query]) -> dict[str, str]:
        with self.read() as connection:
            return sessions.find_relation_schemas(connection, self._compile_queries(queries))

    def _compile_queries(self, queries: Iterable[Query]) -> str:
        return "\n".join(str(query.compile(dialect=self.standalone_dialect)) for query in queries)

    def fetch_session_values(self, keys: SessionKeys) -> list[str]:
        with self.read() as connection:
            return sessions.fetch_session_values(connection, keys)

    def can_bypass_policies(self) -> bool:
        with self.read() as connection:
            return sessions.can_bypass_policies(connection)

    def fetch_unique_keys(self, connection: sa.Connection, table: sa.TableClause) -> list[set[str]]:
        flags = ("indisunique", "indisvalid", "indpred", "indexprs")
        index = _build_catalog_columns(
            "pg_index", "indexrelid", "indrelid", "indkey", "indnkeyatts", *flags
        )
        column = _build_catalog_columns("pg_attribute", "attrelid", "attnum", "attname")
        relation = _build_catalog_columns("pg_class", "oid", "relkind", "relhassubclass")
        # Zero-based; INCLUDE columns come last.
        key_position = sa.func.array_position(index.indkey, column.attnum)
        keys = sa.select(sa.func.array_agg(column.attname)).where(
            relation.oid == sa.func.to_regclass(self._quote_table(table)),
            # A key does not cover inheriting tables, but it does cover partitions.
            ~relation.relhassubclass | (sa.cast(relation.relkind, sa.Text) == "p"),
            index.indrelid == relation.oid,
            column.attrelid == index.indrelid,
            key_position < index.indnkeyatts,
            index.indisunique & index.indisvalid,
            index.indpred.is_(None) & index.indexprs.is_(None),
        )
        return [set(key) for key in connection.scalars(keys.group_by(index.indexrelid))]

    def can_copy_ids(self, connection: sa.Connection, columns: Sequence[Any]) -> bool:
        limit = sa.cast(sa.literal(f"1e{DUCKDB_MAX_PRECISION}"), sa.Numeric)
        is_inexact = [
            (column != sa.func.trunc(column)) | (sa.func.abs(column) >= limit)
            for column in columns
            if isinstance(column.type, WideNumeric)
        ]
        return not (
            is_inexact and connection.scalar(sa.select(sa.exists().where(sa.or_(*is_inexact))))
        )

    def require_copyable(self, connection: sa.Connection, query: Query) -> None:
        if not self.can_copy_ids(connection, list(query.subquery().c)):
            raise SqlsimError(
                "This works on a copy in DuckDB, which would round these NUMERIC ids. "
                "Give their column a precision and a scale, as in NUMERIC(20, 4)."
            )

    def build_upsert(self, table: sa.TableClause) -> sa.Insert:
        insert = postgresql.insert(table)
        new_values = {
            column.name: insert.excluded[column.name]
            for column in table.c
            if not column.primary_key
        }
        return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=new_values)

    def insert_rows(
        self, connection: sa.Connection, insert: sa.Insert, rows: Iterable[Sequence[Any]]
    ) -> None:
        table = insert.table
        has_policies = sa.select(sa.func.row_security_active(self._quote_table(table)))
        # COPY can neither upsert nor write to a table under row-level security.
        if isinstance(insert, postgresql.Insert) or connection.scalar(has_policies):
            columns = (sa.Column(column.name, column.type) for column in table.c)
            staging = sa.Table("sqlsim_staged", sa.MetaData(), *columns, prefixes=["TEMPORARY"])
            connection.execute(sa.schema.CreateTable(staging))
            self.insert_rows(connection, sa.insert(staging), rows)
            connection.execute(insert.from_select(list(table.c), sa.select(staging)))
            connection.execute(sa.schema.DropTable(staging))
            return
        sql = psycopg.sql
        names = sql.SQL(", ").join(sql.Identifier(column.name) for column in table.c)
        statement = sql.SQL("COPY {} ({}) FROM STDIN").format(
            sql.SQL(self._quote_table(table)), names
        )
        log_statement(self.name, statement.as_string())
        with get_driver_connection(connection).cursor() as cursor, cursor.copy(statement) as copy:
            for row in rows:
                copy.write_row(row)

    def copy_rows(
        self, connection: sa.Connection, insert: sa.Insert, origin: sa.Connection, query: Query
    ) -> None:
        self.insert_rows(connection, insert, chain.from_iterable(iter_row_chunks(origin, query)))
        self._analyze_table(connection, insert.table)

    @contextmanager
    def change_column_types(
        self,
        connection: sa.Connection,
        table: sa.Table,
        types: Mapping[str, Any],
        *,
        keep_rows: bool,
    ) -> Iterator[None]:
        """Use ALTER, which keeps grants and indexes. Readers wait only if a type changes."""
        if not keep_rows:
            connection.execute(sa.delete(table))
        existing_types = self.describe_columns(connection, table)
        operations = Operations(MigrationContext.configure(connection))
        for column in table.c:
            new_type = types.get(column.name, column.type)
            if new_type.compile(self.standalone_dialect) != existing_types[column.name].name:
                as_text = sa.cast(sa.column(column.name), sa.Text)  # which casts to any type
                using = self.to_sql(sa.cast(as_text, new_type))
                operations.alter_column(
                    table.name,
                    column.name,
                    type_=new_type,
                    schema=table.schema,
                    postgresql_using=using,
                )
        yield

    def create_table_as(self, connection: sa.Connection, name: str, query: Query) -> sa.Table:
        table = super().create_table_as(connection, name, query)
        self._analyze_table(connection, table)  # autovacuum cannot see temporary tables
        return table

    def _analyze_table(self, connection: sa.Connection, table: sa.TableClause) -> None:
        """Run ANALYZE. Without statistics, the planner assumes that the table has few rows."""
        sql = psycopg.sql
        statement = sql.SQL("ANALYZE (SKIP_LOCKED) {}").format(sql.SQL(self._quote_table(table)))
        log_statement(self.name, statement.as_string())
        get_driver_connection(connection).execute(statement)

    def _quote_table(self, table: sa.TableClause) -> str:
        return self.standalone_dialect.identifier_preparer.format_table(table)


def _require_psycopg(name: str) -> None:
    if name != "psycopg":
        raise SqlsimError(
            f"sqlsim cannot use the {name} driver. Pass a postgresql:// URL, or an Engine for a "
            f"{DRIVER}:// one."
        )


def _build_catalog_columns(table: str, *columns: str) -> Any:
    return sessions.build_catalog_table(table, *columns).c


_CLASS = _build_catalog_columns("pg_class", "oid", "relname", "relkind", "relnamespace")


def _list_relations(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> set[str]:
    """List the user-defined tables and views whose pg_class rows satisfy `condition`."""
    query = sa.select(_CLASS.relname).where(
        sa.cast(_CLASS.relkind, sa.Text).in_(["r", "p", "v", "m", "f"]),
        _CLASS.relnamespace != sa.func.to_regnamespace("pg_catalog"),
        condition,
    )
    return set(connection.scalars(query))


def _build_advisory_lock(action: str, lock_key: int) -> Query:
    """Build a call to `pg_advisory_<action>` for `lock_key` in the current schema."""
    schema = sa.func.hashtext(sa.func.coalesce(sa.func.current_schema(), ""))
    return sa.select(getattr(sa.func, f"pg_advisory_{action}")(lock_key, schema))


def _format_milliseconds(seconds: float) -> str:
    return str(max(1, math.ceil(seconds * 1000)))  # 0 would mean no limit
