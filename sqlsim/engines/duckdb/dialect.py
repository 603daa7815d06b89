"""A SQLAlchemy dialect for DuckDB 2, registered as `duckdb+sqlsim`.

It exists because no published dialect serves: duckdb-sqlalchemy pins duckdb<2, and with
duckdb-engine reflection fails and a connection's second query replaces the first one's rows.
It covers what sqlsim and Alembic need and no more.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import duckdb
import sqlalchemy as sa
from sqlalchemy.engine import default
from sqlalchemy.engine.interfaces import ReflectedColumn, ReflectedPrimaryKeyConstraint
from sqlalchemy.sql import compiler, operators
from sqlalchemy.sql.elements import ClauseList, _label_reference
from sqlalchemy.util import LRUCache

from sqlsim.engines.driver import DriverConnection
from sqlsim.query.types import ColumnType

_TYPES: dict[str, type[sa.types.TypeEngine[Any]]] = {
    "BIGINT": sa.BigInteger,
    "BOOLEAN": sa.Boolean,
    "DOUBLE": sa.Double,
    "INTEGER": sa.Integer,
    "TIMESTAMP": sa.DateTime,
    "VARCHAR": sa.Text,
}


_parsed_statements: LRUCache[str, duckdb.Statement] = LRUCache(256)


def parse_statement(raw: duckdb.DuckDBPyConnection, sql: str) -> duckdb.Statement:
    """Parse `sql`, with a cache: parsing a pipeline takes a fifth as long as running it."""
    if (statement := _parsed_statements.get(sql)) is None:
        statement = _parsed_statements[sql] = raw.extract_statements(sql)[0]
    return statement


class Cursor:
    """A cursor that buffers its rows. DuckDB's cursor() would be outside the transaction."""

    def __init__(self, raw: duckdb.DuckDBPyConnection) -> None:
        self._raw = raw
        self._rows: list[Any] | None = []
        self.description: Any = None
        self.rowcount = -1

    def execute(self, statement: str, parameters: Sequence[Any] = (), stream: bool = False) -> None:
        self._raw.execute(
            parse_statement(self._raw, statement) if parameters else statement, list(parameters)
        )
        self.description, self.rowcount = self._raw.description, self._raw.rowcount
        self._rows = None if stream else self._raw.fetchall()

    def executemany(self, statement: str, parameters: Sequence[Sequence[Any]]) -> None:
        self._raw.executemany(statement, parameters)

    def fetchmany(self, size: int = 1) -> list[Any]:
        if self._rows is None:
            return self._raw.fetchmany(size)
        rows, self._rows[:size] = self._rows[:size], []
        return rows

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchall(self) -> list[Any]:
        rows, self._rows = self._raw.fetchall() if self._rows is None else self._rows, []
        return rows

    def close(self) -> None:
        self._rows = []


def _build_explicit_ordering(keys: Iterable[Any]) -> ClauseList:
    """Add ASC to sort keys without a direction, which `default_order` could otherwise reverse."""

    def add_direction(key: Any) -> Any:
        inner = key.element if isinstance(key, _label_reference) else key
        modifier: Any = getattr(inner, "modifier", None)
        if operators.is_ordering_modifier(modifier) or isinstance(inner, sa.TextClause):
            return key
        return sa.UnaryExpression(key, modifier=operators.asc_op)

    return ClauseList(*map(add_direction, keys))


class DuckDBCompiler(compiler.SQLCompiler):
    def order_by_clause(self, select: Any, **options: Any) -> str:
        keys = self.process(_build_explicit_ordering(select._order_by_clauses), **options)
        return keys and f" ORDER BY {keys}"

    def visit_over(self, over: Any, **options: Any) -> Any:
        over = over._clone()
        over.order_by = None if over.order_by is None else _build_explicit_ordering(over.order_by)
        return super().visit_over(over, **options)  # type: ignore[no-untyped-call]

    def limit_clause(self, select: Any, **options: Any) -> str:
        clauses = {"LIMIT": select._limit_clause, "OFFSET": select._offset_clause}
        present_clauses = (
            (keyword, value) for keyword, value in clauses.items() if value is not None
        )
        return "".join(
            f"\n{keyword} {self.process(value, **options)}" for keyword, value in present_clauses
        )

    def visit_try_cast(self, cast: Any, **options: Any) -> str:
        return f"TRY_{self.process(sa.cast(cast.clause, cast.type), **options)}"

    def visit_empty_set_expr(self, element_types: Any, **options: Any) -> str:
        return "SELECT NULL WHERE false"


class TypeCompiler(compiler.GenericTypeCompiler):
    def visit_datetime(self, type_: Any, **options: Any) -> str:
        return "TIMESTAMP"


class Preparer(compiler.IdentifierPreparer):
    reserved_words = compiler.RESERVED_WORDS | {"at", "by", "pivot", "show", "window"}

    def quote_schema(self, schema: str) -> str:
        return quote_qualified_schema(self, schema)


def quote_qualified_schema(preparer: compiler.IdentifierPreparer, schema: str) -> str:
    """Quote `schema`, or each part of `catalog.schema`."""
    return ".".join(map(preparer.quote_identifier, schema.split(".")))


class DuckDBDialect(default.DefaultDialect):
    name = "duckdb"
    driver = "sqlsim"
    statement_compiler = DuckDBCompiler
    type_compiler_cls = TypeCompiler
    preparer = Preparer
    default_paramstyle = "numeric_dollar"
    div_is_floordiv = False  # or SQLAlchemy casts divisors to NUMERIC, which has three decimals
    postfetch_lastrowid = False
    supports_multivalues_insert = True
    supports_native_boolean = True
    supports_native_decimal = True
    supports_native_uuid = True
    supports_sane_multi_rowcount = False
    supports_statement_cache = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "paramstyle": self.default_paramstyle})

    @classmethod
    def import_dbapi(cls) -> Any:
        return duckdb

    def create_connect_args(self, url: sa.URL) -> Any:
        return [url.database or ":memory:"], {}

    def connect(self, *arguments: Any, **options: Any) -> Any:
        raw = duckdb.connect(*arguments, **options)
        return DriverConnection(raw, Cursor, raw.close)

    def do_begin(self, dbapi_connection: Any) -> None:
        dbapi_connection.begin()

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        stream = context is not None and context.execution_options.get("sqlsim_stream", False)
        cursor.execute(statement, parameters, stream)

    def _get_default_schema_name(self, connection: sa.Connection) -> str:
        return "main"

    def has_table(
        self, connection: Any, table_name: str, schema: Any = None, **options: Any
    ) -> bool:
        return bool(
            fetch_catalog_rows(connection, "duckdb_columns", ["column_name"], table_name, schema)
        )

    def get_table_names(self, connection: Any, schema: Any = None, **options: Any) -> list[str]:
        return [
            name
            for (name,) in fetch_catalog_rows(
                connection, "duckdb_tables", ["table_name"], None, schema
            )
        ]

    def get_columns(
        self, connection: Any, table_name: str, schema: Any = None, **options: Any
    ) -> list[ReflectedColumn]:
        fields = ["column_name", "data_type", "is_nullable", "column_default"]
        rows = fetch_catalog_rows(connection, "duckdb_columns", fields, table_name, schema)
        if not rows:
            raise sa.exc.NoSuchTableError(table_name)
        return [
            {
                "name": name,
                "type": _TYPES[type_]() if type_ in _TYPES else ColumnType(type_, object),
                "nullable": nullable,
                "default": default_,
            }
            for name, type_, nullable, default_ in rows
        ]

    def get_pk_constraint(
        self, connection: Any, table_name: str, schema: Any = None, **options: Any
    ) -> ReflectedPrimaryKeyConstraint:
        keys = fetch_constraint_columns(connection, table_name, schema, "PRIMARY KEY")
        return {"name": None, "constrained_columns": keys[0] if keys else []}

    # sqlsim's tables have neither of these in DuckDB, where they would block ALTER TABLE.

    def get_foreign_keys(self, *arguments: Any, **options: Any) -> list[Any]:
        return []

    def get_indexes(self, *arguments: Any, **options: Any) -> list[Any]:
        return []


def fetch_catalog_rows(
    connection: sa.Connection,
    function: str,
    fields: list[str],
    table: str | None,
    schema: str | None,
) -> Sequence[Any]:
    """Fetch the rows of `select_catalog_rows`."""
    return connection.execute(select_catalog_rows(function, fields, table, schema)).all()


def select_catalog_rows(
    function: str, fields: list[str], table: str | None, schema: str | None
) -> sa.Select[*tuple[Any, ...]]:
    """Select `fields` from a catalog function such as duckdb_columns().

    `schema` is `schema`, `catalog.schema`, or None for the current one. `table` filters by name.
    """
    database, _, schema = (schema or "").rpartition(".")
    columns: list[sa.ColumnClause[Any]] = [sa.column(field) for field in fields]
    query = sa.select(*columns).select_from(getattr(sa.func, function)())
    query = query.where(
        sa.column("database_name") == (database or sa.func.current_database()),
        sa.column("schema_name") == (schema or sa.func.current_schema()),
    )
    if table is not None:
        query = query.where(sa.func.lower(sa.column("table_name")) == sa.func.lower(str(table)))
    return query


def fetch_constraint_columns(
    connection: sa.Connection, table: str, schema: str | None, *kinds: str
) -> list[list[str]]:
    """Fetch the column names of each of the table's constraints whose type is in `kinds`."""
    fields = ["constraint_type", "constraint_column_names"]
    rows = fetch_catalog_rows(connection, "duckdb_constraints", fields, table, schema)
    return [columns for kind, columns in rows if kind in kinds]
