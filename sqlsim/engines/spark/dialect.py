"""A SQLAlchemy dialect and driver over `SparkSession.sql`, and Spark's portable functions.

The published Spark dialects connect to a Thrift server, and cannot see a session's views.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import compiler

from sqlsim import functions
from sqlsim.engines.duckdb.dialect import quote_qualified_schema
from sqlsim.errors import SqlsimError
from sqlsim.functions import Expression, double, rewrite
from sqlsim.query.cte import MaterializationHint, MaterializeUnlessIndexed
from sqlsim.query.types import ColumnType

TIME_ZONE_PATTERN = r"[T ].*(Z|[-+][0-9]{2}(:?[0-9]{2})?)$"


class CollatedText(ColumnType):
    cache_ok = True


@rewrite(functions.exact, "spark")
def _build_exact(text: Expression) -> Expression:
    if not isinstance(text.type, CollatedText):
        return text
    return sa.func.collate(text, sa.literal_column("'UTF8_BINARY'"))


for _hint in (MaterializationHint, MaterializeUnlessIndexed):
    compiles(_hint, "spark")(lambda *arguments, **options: "")
rewrite(functions.if_indexed, "spark")(lambda condition: sa.true())
rewrite(functions.fail, "spark")(sa.func.raise_error)
rewrite(functions.now, "spark")(lambda: double(sa.func.now()))
rewrite(functions.floor, "spark")(lambda value: double(sa.func.floor(value)))
rewrite(functions.to_number, "spark")(lambda value: sa.try_cast(value, sa.Double))


@rewrite(functions.to_seconds, "spark")
def _build_to_seconds(time: Expression) -> Expression:
    instant = sa.func.unix_micros(sa.try_cast(time, ColumnType("TIMESTAMP", object)))
    # A plain cast would read a time without a zone in the session's.
    unit, epoch = sa.text("MICROSECOND"), sa.text("TIMESTAMP_NTZ'1970-01-01'")
    in_utc = sa.func.timestampdiff(unit, epoch, sa.try_cast(time, sa.DateTime))
    microseconds = {
        "TIMESTAMP": instant,
        "STRING": sa.case((sa.func.rlike(time, TIME_ZONE_PATTERN), instant), else_=in_utc),
    }.get(getattr(time.type, "name", ""), in_utc)
    return double(microseconds) / 1e6


@rewrite(functions.json_items, "spark")
def _build_json_items(data: Expression) -> Expression:
    rows = sa.func.from_json(data, sa.literal_column("'array<array<string>>'"))
    return sa.select(sa.func.explode(rows).label("value")).scalar_subquery()


@rewrite(functions.json_field, "spark")
def _build_json_field(template: Expression, array: Expression, index: Expression) -> Expression:
    return sa.try_cast(sa.func.get(array, index), template.type)


class _TextBoundDateTime(sa.DateTime):
    """Bound as text, because PySpark would move a datetime by this machine's time zone."""

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[Any], str | None]:
        return lambda value: None if value is None else str(value)

    def bind_expression(self, value: Any) -> Expression:
        return sa.cast(value, self)


class _TypeCompiler(compiler.GenericTypeCompiler):
    def visit_text(self, type_: Any, **options: Any) -> str:
        return "STRING"

    visit_string = visit_unicode = visit_text

    def visit_datetime(self, type_: Any, **options: Any) -> str:
        return "TIMESTAMP_NTZ"


class _IdentifierPreparer(compiler.IdentifierPreparer):
    def __init__(self, dialect: sa.Dialect, *arguments: Any, **options: Any) -> None:
        super().__init__(dialect, initial_quote="`", escape_quote="`")

    def quote_schema(self, schema: str) -> str:
        return quote_qualified_schema(self, schema)


class _StatementCompiler(compiler.SQLCompiler):
    """Compiles UPDATE and DELETE, which plain tables reject, to a SELECT of the resulting rows."""

    def visit_update(self, update_stmt: Any, *arguments: Any, **options: Any) -> str:
        is_affected, values = _build_affected_predicate(update_stmt), update_stmt._values
        # Bind the values again, so that each takes its column's type.
        new_values = {
            getattr(key, "name", key): value.value if isinstance(value, sa.BindParameter) else value
            for key, value in values.items()
        }
        columns = (
            sa.case(
                (is_affected, sa.cast(new_values[column.name], column.type)), else_=column
            ).label(column.name)
            if column.name in new_values
            else column
            for column in update_stmt.table.c
        )
        return self.process(sa.select(*columns), **options)

    def visit_delete(self, delete_stmt: Any, *arguments: Any, **options: Any) -> str:
        return self.process(
            sa.select(delete_stmt.table).where(~_build_affected_predicate(delete_stmt)), **options
        )

    def visit_try_cast(self, cast: Any, **options: Any) -> str:
        return f"TRY_{self.visit_cast(cast, **options)}"  # type: ignore[no-untyped-call]

    def limit_clause(self, select: Any, **options: Any) -> str:
        parts = {"LIMIT": select._limit_clause, "OFFSET": select._offset_clause}
        present_clauses = ((keyword, part) for keyword, part in parts.items() if part is not None)
        return "".join(
            f"\n {keyword} {self.process(part, **options)}" for keyword, part in present_clauses
        )

    def render_literal_value(self, value: Any, type_: Any) -> str:
        if isinstance(value, str):
            return "'{}'".format(value.replace("\\", "\\\\").replace("'", "\\'"))
        return super().render_literal_value(value, type_)


def _build_affected_predicate(statement: Any) -> Expression:
    """Build the predicate, never NULL, for the rows that an UPDATE or DELETE affects."""
    condition = statement.whereclause
    return sa.true() if condition is None else sa.func.coalesce(condition, False, type_=sa.Boolean)


class _DDLCompiler(compiler.DDLCompiler):
    """Omits keys, and makes CREATE TABLE idempotent, since a failed migration is not undone."""

    def visit_create_table(self, create: Any, **options: Any) -> str:
        table, types = create.element, self.dialect.type_compiler_instance
        columns = (
            f"{self.preparer.format_column(column)} {types.process(column.type)}"
            for column in table.c
        )
        name = self.preparer.format_table(table)
        return f"CREATE TABLE IF NOT EXISTS {name} ({', '.join(columns)})"


class SparkConnection:
    """The DBAPI connection. `rewrite_table` replaces a table's rows with a DataFrame's."""

    def __init__(self, spark: Any, rewrite_table: Callable[[str, Any], None]) -> None:
        self.spark, self.rewrite_table = spark, rewrite_table

    def cursor(self) -> _Cursor:
        return _Cursor()

    def commit(self) -> None:
        """Do nothing: Spark has no transactions, and only the caller stops the session."""

    rollback = close = commit


class _Cursor:
    rowcount = -1
    description: Sequence[Any] | None = None

    def __init__(self) -> None:
        self._rows: list[tuple[Any, ...]] = []

    def collect_rows(self, frame: Any) -> None:
        self.description = [(name, *[None] * 6) for name in frame.columns] or None
        self._rows = [tuple(row) for row in frame.collect()] if self.description else []

    def fetchmany(self, size: int = 1) -> list[tuple[Any, ...]]:
        rows, self._rows = self._rows[:size], self._rows[size:]
        return rows

    def fetchall(self) -> list[tuple[Any, ...]]:
        return self.fetchmany(len(self._rows))

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(iter(self.fetchmany()), None)

    def close(self) -> None:
        self._rows = []


class SparkDialect(DefaultDialect):
    """Passes a query's DataFrame to the execution option `sqlsim_into`, if it is set."""

    name = "spark"
    statement_compiler = _StatementCompiler
    ddl_compiler = _DDLCompiler
    type_compiler_cls = _TypeCompiler
    preparer = _IdentifierPreparer
    colspecs = {sa.DateTime: _TextBoundDateTime}  # noqa: RUF012
    supports_statement_cache = False  # an UPDATE's values are read as it is compiled
    supports_native_boolean = supports_native_decimal = True
    supports_sane_rowcount = div_is_floordiv = postfetch_lastrowid = False

    def __init__(self) -> None:
        # Declare an unused error class, so that SQLAlchemy does not wrap Spark's exceptions.
        driver: Any = SimpleNamespace(Error=type("Error", (Exception,), {}))
        super().__init__(paramstyle="named", dbapi=driver)

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        """Run `statement` on Spark. UPDATE and DELETE rewrite the table; indexes are skipped."""
        session: SparkConnection = context.root_connection.connection.dbapi_connection
        options: Mapping[str, Any] = context.execution_options
        element = getattr(context.compiled, "statement", None)
        if options.get("sqlsim_stream"):
            raise SqlsimError(
                "This would copy a table through Spark's driver. Write the ratings to Parquet, "
                "and load that into a DuckDB file."
            )
        if isinstance(element, sa.schema.CreateIndex):
            return
        frame = session.spark.sql(statement, args=parameters or None)
        if isinstance(element, sa.Update | sa.Delete):
            session.rewrite_table(element.table.name, frame)  # type: ignore[union-attr]
        else:
            options.get("sqlsim_into", cursor.collect_rows)(frame)

    def has_table(
        self, connection: Any, table_name: str, schema: str | None = None, **options: Any
    ) -> bool:
        return bool(connection.connection.dbapi_connection.spark.catalog.tableExists(table_name))
