"""A table, view or query in a database, with its typed columns, its keys and its version."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.base import TABLE_PREFIX
from sqlsim.engines.settings import TableReference
from sqlsim.errors import SqlsimError, format_suggestion
from sqlsim.query.types import ColumnType
from sqlsim.sources.versions import VersionedValue
from sqlsim.storage import schema

MAX_LISTED_TABLES = 20


@dataclass(frozen=True, eq=False)
class Relation:
    """`clause` selects the rows, and `types` has each column's type as of the inspection."""

    backend: Backend
    clause: sa.FromClause
    types: Mapping[str, ColumnType]

    @classmethod
    def inspect(
        cls,
        backend: Backend,
        connection: sa.Connection,
        table: TableReference | None,
        table_names: set[str] | None = None,
    ) -> Relation:
        """Find `table` and read its columns' types. None stands for the loaded ratings."""
        if table_names is None:
            table_names = backend.list_tables(connection)
        clause = find_relation(backend, connection, table, table_names)
        return cls(backend, clause, backend.describe_columns(connection, clause))

    @property
    def description(self) -> str:
        """The relation's name in an error message."""
        is_table = isinstance(self.clause, sa.TableClause)
        return f"table {self.clause.description!r}" if is_table else "the select()"

    @property
    def column_names(self) -> list[str]:
        return list(self.types)

    def build_typed_clause(self, column_names: Iterable[str] | None = None) -> sa.FromClause:
        """Return `clause` with typed columns: those in `column_names`, or else all."""
        names = self.types if column_names is None else column_names
        return build_typed_relation(self.clause, {name: self.types[name] for name in names})

    def fetch_unique_keys(self, connection: sa.Connection) -> list[set[str]]:
        """Fetch the sets of columns that are declared unique. A query has none."""
        if not isinstance(self.clause, sa.TableClause):
            return []
        return self.backend.fetch_unique_keys(connection, self.clause)

    def fetch_unique_columns(self, connection: sa.Connection) -> list[str]:
        """Fetch the columns that are a key by themselves, the primary key first."""
        if not isinstance(self.clause, sa.TableClause):
            return []
        primary_key = self.backend.fetch_primary_key(connection, self.clause)
        keys = [primary_key, *self.fetch_unique_keys(connection)]
        return [name for key in keys if len(key) == 1 for name in key if name in self.types]

    def fetch_version(self) -> object:
        """Fetch a value that changes whenever the relation's columns or keys do."""
        return self.backend.fetch_schema_version(self.clause)


def track_relation[Value](
    backend: Backend, table: TableReference, derive: Callable[[Relation, sa.Connection], Value]
) -> VersionedValue[Value]:
    """Cache the result of `derive` for as long as the columns and keys of `table` are unchanged."""

    def inspect_and_derive() -> Value:
        with backend.read() as connection:
            return derive(Relation.inspect(backend, connection, table), connection)

    with backend.read() as connection:
        clause = find_relation(backend, connection, table, backend.list_tables(connection))
    return VersionedValue(inspect_and_derive, partial(backend.fetch_schema_version, clause))


def find_relation(
    backend: Backend,
    connection: sa.Connection,
    table: TableReference | None,
    table_names: set[str],
) -> sa.FromClause:
    """Resolve `table` to a FROM clause, without reading it. None stands for the loaded ratings."""
    if table is None:
        if schema.ratings.name not in table_names:
            listing = _format_table_list(_list_source_tables(connection, table_names))
            raise SqlsimError(
                f"No ratings have been loaded into {backend.label}. Load some, or name your own "
                f"table with table=.{listing}"
            )
        return sa.table(schema.ratings.name)
    if isinstance(table, sa.TextClause):
        table = build_textual_select(table)
    if isinstance(table, sa.SelectBase):
        return table.subquery("source")
    if isinstance(table, sa.TableClause):
        return build_quoted_table(table.name, schema=table.schema)
    if not isinstance(table, str):
        return sa.select(table).subquery("source")

    if table in table_names:
        return build_quoted_table(table)
    names_by_folded_name = {name.casefold(): name for name in table_names}
    if table.casefold() in names_by_folded_name:
        return build_quoted_table(names_by_folded_name[table.casefold()])
    qualifier, _, name = table.rpartition(".")
    if qualifier and name:
        schema_name = backend.resolve_schema_qualifier(connection, qualifier)
        return build_quoted_table(name, schema=schema_name)
    source_tables = _list_source_tables(connection, table_names)
    hint, listing = format_suggestion(table, source_tables), _format_table_list(source_tables)
    raise SqlsimError(f"There is no table or view {table!r} in {backend.label}.{hint}{listing}")


def _list_source_tables(connection: sa.Connection, table_names: set[str]) -> list[str]:
    """List the names that an error may suggest. A materialized table may be another tenant's."""
    materialized: set[str] = set()
    if schema.tables.name in table_names:
        with suppress(sa.exc.DBAPIError):  # the role may lack the privilege
            materialized = set(connection.scalars(sa.select(schema.tables.c.name)))
    return sorted(name for name in table_names - materialized if not name.startswith(TABLE_PREFIX))


def _format_table_list(names: list[str]) -> str:
    return f" Its tables are: {', '.join(map(repr, names[:MAX_LISTED_TABLES]))}." if names else ""


def build_quoted_table(
    name: str, *columns: sa.ColumnClause[Any], schema: str | None = None
) -> sa.TableClause:
    """Build a table whose `name` and `schema` are always quoted, so that neither can inject SQL."""
    table = sa.table(sa.quoted_name(name, True), *columns)
    table.schema = sa.quoted_name(schema, True) if schema else None
    return table


def build_textual_select(
    sql: sa.TextClause | str, *columns: sa.ColumnClause[Any]
) -> sa.TextualSelect:
    """Wrap `sql` so that it is a valid subquery, even if it ends in a semicolon or a comment.

    A colon in a plain string is not a bound parameter.
    """
    clause = sa.text(sql.replace(":", r"\:")) if isinstance(sql, str) else sql
    clause = clause._clone()
    clause.text = clause.text.rstrip("; \t\r\n") + "\n"
    return clause.columns(*columns)


def build_typed_relation(clause: sa.FromClause, types: Mapping[str, ColumnType]) -> sa.FromClause:
    """Return `clause` with only the columns in `types`, each carrying its type."""
    columns = [sa.column(sa.quoted_name(name, True), type_) for name, type_ in types.items()]
    if isinstance(clause, sa.TableClause):
        return build_quoted_table(clause.name, *columns, schema=clause.schema)
    return sa.select(*columns).select_from(clause).subquery("source")
