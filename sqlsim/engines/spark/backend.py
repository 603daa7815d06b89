"""The `Backend` for Spark."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

import sqlalchemy as sa

from sqlsim.engines.base import Backend, select_all_columns
from sqlsim.engines.settings import Settings
from sqlsim.engines.spark import join_grid
from sqlsim.engines.spark.dialect import CollatedText, SparkConnection, SparkDialect
from sqlsim.engines.statement_log import log_statement
from sqlsim.errors import DatabaseError, SqlsimError, import_optional
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import Query
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.types import ColumnType

_ERRORS = (
    import_optional("pyspark.errors", "Spark", "spark").PySparkException,
    import_optional("py4j.protocol", "Spark", "spark").Py4JError,
)

_PYTHON_TYPES: dict[str, type] = {
    **dict.fromkeys(("TINYINT", "SMALLINT", "INT", "BIGINT"), int),
    **dict.fromkeys(("STRING", "VARCHAR", "CHAR"), str),
    **{"FLOAT": float, "DOUBLE": float, "DECIMAL": Decimal, "BOOLEAN": bool},
    **{"DATE": date, "TIMESTAMP": datetime, "TIMESTAMP_NTZ": datetime},
}

_HINTS_BY_ERROR_CLASS = {
    "LOCATION_ALREADY_EXISTS": "An earlier application left it. Use a metastore, or delete it.",
    "TABLE_OR_VIEW_NOT_FOUND": "Name it as table or database.table, in the current catalog.",
}

BACKUP_PREFIX = "sqlsim_old_"  # of a table's temporary name while it is being replaced

REDACTED_VALUE = "*********(redacted)"  # what Spark shows for a property that looks like a secret

BUILD_SETTINGS = {
    # A broadcast gathers its rows on the driver.
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    # Lets a join on (cell, feature) use rows that are partitioned by cell alone.
    "spark.sql.requireAllClusterKeysForCoPartition": "false",
}


class Spark(Backend):
    name = "Spark"
    driver_errors = _ERRORS
    uses_indexes = False
    unsupported_features: ClassVar[dict[str, str]] = {
        **Backend.unsupported_features,
        "load": "Write the ratings with Spark, and name that table with table=.",
        "export": "Write the table with spark.table(name).write.",
        "schedule": "It has no lock between applications. Call refresh() from a scheduled job.",
        "filtering": "Materialize the neighbours and join that table, or use another engine.",
        "records": "Save the rows as Parquet, and pass that folder to connect().records().",
        "groups": "Materialize the neighbours with min_score, or use another engine.",
    }

    def __init__(self, spark: Any, settings: Settings) -> None:
        if ".connect." in type(spark).__module__:
            raise SqlsimError("sqlsim cannot use Spark Connect. Run it with spark-submit.")
        for option in ("memory_limit", "threads"):
            if getattr(settings, option) is not None:
                raise SqlsimError(f"{option} is for DuckDB. Configure Spark's executors instead.")
        self.spark = spark
        session: Any = SparkConnection(spark, self.rewrite_table)
        engine = sa.Engine(sa.NullPool(lambda: session), SparkDialect(), sa.make_url("spark://"))
        super().__init__(engine, settings)
        self.label = "the Spark session"

    def _require_open(self) -> None:
        super()._require_open()
        if self.spark.sparkContext._jsc is None:
            raise DatabaseError("The Spark session has been stopped. Connect to a running one.")

    def _begin_transaction(self, connection: sa.Connection) -> None:
        """Do nothing. Spark has no transactions; `replace_table` guards against failed writes."""

    def _translate_error(self, error: Exception) -> SqlsimError:
        if not isinstance(error, _ERRORS):
            return super()._translate_error(error)
        reason = str(getattr(error, "java_exception", error)).strip().partition("\n")[0]
        hint = next(
            (hint for error_class, hint in _HINTS_BY_ERROR_CLASS.items() if error_class in reason),
            "",
        )
        return DatabaseError(f"Spark: {reason.rstrip('.;')}. {hint or 'See its log.'}")

    def validate_table_name(self, name: str) -> None:
        if not re.fullmatch("[a-z0-9_]+", name):
            raise SqlsimError(
                f"{name!r} cannot name a table in Spark. Use lower-case letters, digits and _."
            )

    def list_tables(self, connection: sa.Connection) -> set[str]:
        return {row.tableName for row in connection.exec_driver_sql("SHOW TABLES")}

    def list_schemas(self, connection: sa.Connection) -> dict[str, str | None]:
        return {self.spark.catalog.currentDatabase(): None}  # it has no information_schema

    def describe_columns(
        self, connection: sa.Connection, relation: sa.FromClause
    ) -> dict[str, ColumnType]:
        fields: list[Any] = []
        _consume_frame(
            connection, select_all_columns(relation), lambda frame: fields.extend(frame.schema)
        )
        return {field.name: _parse_column_type(field.dataType.simpleString()) for field in fields}

    def fetch_unique_keys(self, connection: sa.Connection, table: sa.TableClause) -> list[set[str]]:
        return []  # Spark enforces none

    def can_copy_ids(self, connection: sa.Connection, columns: Sequence[Any]) -> bool:
        return False  # any copy would pass through the driver

    def insert_rows(
        self, connection: sa.Connection, insert: sa.Insert, rows: Sequence[Sequence[Any]]
    ) -> None:
        self.require_feature("load")

    def rewrite_table(self, name: str, frame: Any) -> None:
        """Replace the rows of table `name` with those of `frame`, which may read that table."""
        replacement = f"sqlsim_{uuid4().hex[:8]}_draft"
        try:
            frame.write.saveAsTable(replacement)
            self.replace_table(replacement, name)
        finally:
            self._drop_if_exists(replacement)

    def replace_table(self, replacement: str, name: str) -> None:
        """Rename `replacement` to `name`. An existing table is restored if the rename fails."""
        if not self.spark.catalog.tableExists(name):
            return self._rename_table(replacement, name)
        self._copy_table_properties(name, replacement)
        backup = BACKUP_PREFIX + name
        self._rename_table(name, backup)
        try:
            self._rename_table(replacement, name)
        except BaseException:
            self._rename_table(backup, name)
            raise
        return self._drop_if_exists(backup)

    @contextmanager
    def hold_refresh_lock(self, timeout: float) -> Iterator[Path]:
        """Lock, and then complete or undo any `replace_table` whose driver was killed."""
        with super().hold_refresh_lock(timeout) as directory:
            with self.read() as connection:
                names = self.list_tables(connection)
                for backup in (name for name in names if name.startswith(BACKUP_PREFIX)):
                    name = backup.removeprefix(BACKUP_PREFIX)
                    if name in names:
                        self._drop_if_exists(backup)
                    else:
                        self._rename_table(backup, name)
            yield directory

    def _copy_table_properties(self, source: str, target: str) -> None:
        """Copy the TBLPROPERTIES and the comment of table `source` to table `target`."""
        rows = self.spark.sql("SHOW TBLPROPERTIES IDENTIFIER(?)", args=[source]).collect()
        properties = {key: value for key, value in rows if value != REDACTED_VALUE}
        if comment := self.spark.catalog.getTable(source).description:
            properties["comment"] = comment
        assignments = ", ".join(
            f"{self.to_sql(sa.literal(key))} = {self.to_sql(sa.literal(value))}"
            for key, value in properties.items()
        )
        if assignments:
            table = self.engine.dialect.identifier_preparer.quote_identifier(target)
            self._execute_ddl(f"ALTER TABLE {table} SET TBLPROPERTIES ({assignments})")

    def _execute_ddl(self, sql: str, *parameters: str) -> None:
        log_statement(self.name, sql)
        self.spark.sql(sql, args=list(parameters) or None)

    def _rename_table(self, table: str, name: str) -> None:
        self._execute_ddl("ALTER TABLE IDENTIFIER(?) RENAME TO IDENTIFIER(?)", table, name)

    def _drop_if_exists(self, table: str) -> None:
        # A leftover table is harmless, and must not mask another error.
        with suppress(*_ERRORS):
            self._execute_ddl("DROP TABLE IF EXISTS IDENTIFIER(?)", table)

    def create_table_as(self, connection: sa.Connection, name: str, query: Query) -> sa.Table:
        """Create a warehouse table, which survives a lost executor as cached rows would not."""
        try:
            with use_spark_settings(self.spark, BUILD_SETTINGS):
                _consume_frame(connection, query, lambda frame: frame.write.saveAsTable(name))
        except BaseException:
            self._drop_if_exists(name)
            raise
        columns = (sa.Column(column.name, column.type) for column in query.selected_columns)
        return sa.Table(name, sa.MetaData(), *columns)

    def drop_table(self, connection: sa.Connection, table: sa.Table) -> None:
        self._drop_if_exists(table.name)

    def build_distributed_top_k(
        self,
        connection: sa.Connection,
        vectors: sa.FromClause,
        scoring: SimilarityConfig,
        ranking: RankingConfig,
    ) -> tuple[Query, int]:
        core_count = self.spark.sparkContext.defaultParallelism
        partition_count = int(self.spark.conf.get("spark.sql.shuffle.partitions"))
        return join_grid.build_distributed_top_k(
            connection, vectors, scoring, ranking, core_count, partition_count
        )

    def replace_rows(
        self,
        connection: sa.Connection,
        table: sa.Table,
        existing_types: Mapping[str, ColumnType] | None,
        rows: sa.FromClause,
        insert: Callable[[], object],
    ) -> None:
        assert isinstance(rows, sa.Table)
        self.replace_table(rows.name, table.name)


@contextmanager
def use_spark_settings(spark: Any, settings: dict[str, str]) -> Iterator[None]:
    """Apply `settings` to the session during the block."""
    previous_values = {name: spark.conf.get(name) for name in settings}
    try:
        for setting in settings.items():
            spark.conf.set(*setting)
        yield
    finally:
        for setting in previous_values.items():
            spark.conf.set(*setting)


def _consume_frame(
    connection: sa.Connection, query: Query, consume: Callable[[Any], object]
) -> None:
    """Pass the lazy DataFrame of `query` to `consume`, instead of collecting its rows."""
    connection.execute(query, execution_options={"sqlsim_into": consume})


def _parse_column_type(type_name: str) -> ColumnType:
    name = type_name.upper()
    kind = _PYTHON_TYPES.get(re.split("[ (]", name)[0], object)
    if kind is str:
        return (CollatedText if "COLLATE" in name else ColumnType)("STRING", str)
    return ColumnType(name, kind)
