"""The part of a backend that creates and fills tables. The defaults suit DuckDB and SQLite."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

import sqlalchemy as sa
from sqlalchemy.schema import CreateTable, CreateTableAs, DropTable

from sqlsim.errors import SqlsimError
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import Query, build_insert
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.types import ColumnType

CHUNK_ROWS = 50_000  # rows that pass through Python at a time

# How a block aggregates: in a hash table, in a directly addressed array, or many groups per row.
type Grouping = Literal["sparse", "dense", "lanes"]


class TableWriter(ABC):
    # Whether it is an in-memory DuckDB that only one computation uses.
    is_private: ClassVar[bool] = False

    # Whether every table needs a primary key, as for logical replication.
    needs_primary_key: ClassVar[bool] = False

    def convert_type(self, type_: ColumnType) -> sa.types.TypeEngine[Any]:
        """Return this engine's type for the values of a DuckDB column of `type_`."""
        return type_

    @abstractmethod
    def describe_columns(
        self, connection: sa.Connection, relation: sa.FromClause
    ) -> dict[str, ColumnType]:
        """Return the column types of a table, view or subquery, by column name."""

    @abstractmethod
    def insert_rows(
        self, connection: sa.Connection, insert: sa.Insert, rows: Sequence[Sequence[Any]]
    ) -> None:
        """Bulk-insert `rows`, each of which has a value for every column of `insert.table`."""

    def build_upsert(self, table: sa.TableClause) -> sa.Insert:
        """Build an INSERT whose rows replace those with the same primary key."""
        return sa.insert(table).prefix_with("OR REPLACE")

    def copy_rows(
        self, connection: sa.Connection, insert: sa.Insert, origin: sa.Connection, query: Query
    ) -> None:
        """Stream the rows of `query`, run on `origin` in another database, into `insert`."""
        for rows in iter_row_chunks(origin, query):
            self.insert_rows(connection, insert, rows)

    def replace_rows(
        self,
        connection: sa.Connection,
        table: sa.Table,
        existing_types: Mapping[str, ColumnType] | None,
        rows: sa.FromClause,
        insert: Callable[[], object],
    ) -> None:
        """Empty or create `table`, and call `insert`, which copies `rows` into it.

        `existing_types` describes the stored table, and is None if there is none. The rows are
        deleted and inserted, because renaming a new table would break views and indexes.
        """
        with ExitStack() as stack:
            if has_same_id_types(table, existing_types):
                connection.execute(sa.delete(table))
            elif existing_types is not None and list(existing_types) == table.c.keys():
                stack.enter_context(
                    self.change_column_types(connection, table, {}, keep_rows=False)
                )
            else:
                connection.execute(DropTable(table, if_exists=True))
                connection.execute(CreateTable(table))
            insert()

    @contextmanager
    def change_column_types(
        self,
        connection: sa.Connection,
        table: sa.Table,
        types: Mapping[str, Any],
        *,
        keep_rows: bool,
    ) -> Iterator[None]:
        """Change the types of key columns. The table keeps its name, so its views stay valid.

        Indexes are recreated when the block ends, which is much faster after a bulk insert.
        """
        added_columns = set(self.describe_columns(connection, table)) - set(table.c.keys())
        if added_columns:
            raise SqlsimError(
                f"This load must rebuild {table.name}, which would lose the column "
                f"{min(added_columns)!r} that was added to it. Move it to a table of your own."
            )
        indexes = self.fetch_ddl_statements(connection, table, "index")
        triggers = self.fetch_ddl_statements(connection, table, "trigger")
        new_table = table.to_metadata(sa.MetaData())
        for name, type_ in types.items():
            new_table.c[name].type, new_table.c[name].autoincrement = type_, False
        columns = (
            sa.cast(column, types[column.name]) if column.name in types else column
            for column in table.c
        )
        backup = sa.select(*columns).into("sqlsim_backup", temporary=True)
        if keep_rows:
            connection.execute(backup)
        connection.execute(DropTable(table))
        connection.execute(CreateTable(new_table))
        if keep_rows:
            connection.execute(build_insert(new_table, sa.select(backup.table)))
            connection.execute(DropTable(backup.table))
        for statement in triggers:
            connection.exec_driver_sql(statement)
        yield
        for statement in indexes:
            connection.exec_driver_sql(statement)

    def fetch_ddl_statements(
        self, connection: sa.Connection, table: sa.Table, kind: str
    ) -> list[str]:
        """Fetch the CREATE statements of the table's objects of `kind`: "index" or "trigger"."""
        return []

    # Operations on a workspace.

    def read_parquet_column_names(self, connection: sa.Connection, path: Path) -> list[str]:
        """Read the column names of a Parquet file. A private workspace implements it."""
        raise NotImplementedError

    def write_parquet(self, connection: sa.Connection, query: Query, path: Path) -> None:
        """Write the rows of `query` to a Parquet file. A private workspace implements it."""
        raise NotImplementedError

    def create_table_as(self, connection: sa.Connection, name: str, query: Query) -> sa.Table:
        """Create a scratch table with the rows of `query`."""
        create = CreateTableAs(query, name, temporary=not self.is_private)
        connection.execute(create)
        return create.table

    def replace_contents(self, connection: sa.Connection, table: sa.Table, query: Query) -> None:
        """Replace the rows of a scratch table with those of `query`."""
        connection.execute(sa.delete(table))
        connection.execute(build_insert(table, query))

    def drop_table(self, connection: sa.Connection, table: sa.Table) -> None:
        connection.execute(DropTable(table))

    def get_worker_memory(self, connection: sa.Connection) -> float:
        """Return the memory limit of each worker's statement, in bytes."""
        return math.inf

    def run_in_parallel[Task](
        self,
        connection: sa.Connection,
        tasks: Sequence[Task],
        work: Callable[[sa.Connection, Iterator[Task]], None],
    ) -> None:
        """Call `work` once per worker, with its own connection and an iterator over `tasks`."""
        work(connection, iter(tasks))

    def prepare_statement(
        self, connection: sa.Connection, statement: sa.Insert | Query
    ) -> Callable[[Mapping[str, int]], sa.Result[*tuple[Any, ...]]]:
        """Return a function that runs `statement` with a mapping of parameter values."""
        return lambda values: connection.execute(statement, values)

    def configure_grouping(self, connection: sa.Connection, grouping: Grouping) -> None:  # noqa: B027
        """Tune `connection` so that the next statements aggregate as `grouping` specifies."""

    def build_distributed_top_k(
        self,
        connection: sa.Connection,
        vectors: sa.FromClause,
        scoring: SimilarityConfig,
        ranking: RankingConfig,
    ) -> tuple[Query, int] | None:
        """Return the query for all top-k lists and the entity count, if the engine is a cluster."""
        return None


def has_same_id_types(table: sa.Table, existing_types: Mapping[str, ColumnType] | None) -> bool:
    """Return whether `existing_types` has the columns of `table` and the same two id types."""
    if existing_types is None or list(existing_types) != table.c.keys():
        return False
    return all(
        existing_types[column.name].name == getattr(column.type, "name", "")
        for column in table.c[:2]
    )


def iter_row_chunks(connection: sa.Connection, query: Query) -> Iterator[Sequence[Sequence[Any]]]:
    """Yield the driver's tuples in chunks. SQLAlchemy's rows would double the time of a copy."""
    with connection.execute(query, execution_options={"sqlsim_stream": True}) as result:
        while rows := result.cursor.fetchmany(CHUNK_ROWS):
            yield rows
