"""Writes a result into a new table for `into=`. sqlsim does not manage that table afterwards."""

from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.query.cte import Query
from sqlsim.query.types import ColumnType
from sqlsim.sources.relation import build_quoted_table
from sqlsim.tables import catalog


def resolve_new_table(backend: Backend, name: str | None) -> sa.TableClause | None:
    """Validate `name` as that of a table which does not exist yet, and return the table."""
    if name is None:
        return None
    catalog.validate_table_name(name)
    backend.validate_table_name(name)
    backend.require_writable()
    with backend.write():  # creates the database if it does not exist
        pass
    name, schema, entry = catalog.resolve_table_name(backend, catalog.list_entries(backend), name)
    table = build_quoted_table(name.rpartition(".")[2], schema=schema)
    with backend.read() as connection:
        if entry or str(table.name).lower() in map(
            str.lower, backend.list_schema_tables(connection, schema)
        ):
            raise SqlsimError(
                f"There is already a table {name!r}. Drop it, or choose another name."
            )
    return table


def write_result_table(
    workspace: Workspace, backend: Backend, name: sa.TableClause, query: Query
) -> None:
    """Create the table `name` in `backend`, with the rows of `query` on `workspace`."""
    types, rows = convert_columns(backend, _cast_wide_integers(workspace, backend, query))
    table = sa.Table(
        name.name,
        sa.MetaData(),
        *(sa.Column(column, type_, autoincrement=False) for column, type_ in types.items()),
        schema=name.schema,
    )
    keyed_table = table.to_metadata(sa.MetaData())
    if backend.needs_primary_key:
        key = _find_key(workspace, query)
        if not key:
            keyed_table.append_column(sa.Column("row_id", sa.BigInteger, sa.Identity()))
        keyed_table.append_constraint(sa.PrimaryKeyConstraint(*key or ["row_id"]))
    with workspace.open_target_transaction(backend) as connection:
        connection.execute(sa.schema.CreateTable(keyed_table))
        workspace.copy_to(backend, connection, table, rows)


def convert_columns(backend: Backend, query: Query) -> tuple[dict[str, Any], Query]:
    """Return the types that `backend` uses for the columns of `query`, and a matching query."""
    types, columns = {}, []
    for column in query.selected_columns:
        type_ = column.type
        is_converted_to_text = False
        if isinstance(type_, ColumnType):
            kind, type_ = type_.kind, backend.convert_type(type_)
            is_converted_to_text = kind is not str and getattr(type_, "kind", None) is str
        types[column.name] = type_
        columns.append(sa.cast(column, sa.Text) if is_converted_to_text else column)
    return types, query.with_only_columns(*columns)


def _cast_wide_integers(workspace: Workspace, backend: Backend, query: Query) -> Query:
    """Cast wide integer columns to BIGINT if all values fit and `backend` lacks their type."""
    wide_columns = {
        column.name: column
        for column in query.subquery().c
        if isinstance(column.type, ColumnType) and column.type.can_store_integer(2**63)
    }
    if backend.can_encode or not wide_columns:
        return query
    bigint = ColumnType("BIGINT", int)
    bounds = (
        bound(column) for column in wide_columns.values() for bound in (sa.func.min, sa.func.max)
    )
    if not all(
        bigint.can_store_integer(value or 0)
        for value in workspace.fetch_first_row(sa.select(*bounds))
    ):
        return query
    columns = (
        sa.cast(column, bigint).label(column.name) if column.name in wide_columns else column
        for column in query.selected_columns
    )
    return query.with_only_columns(*columns)


def _find_key(workspace: Workspace, query: Query) -> list[str]:
    """Return the columns of a unique key of `query`, if any. An unmatched row has no `rank`."""
    rows = query.subquery()
    if "rank" not in rows.c:
        return ["id"]
    counts = sa.select(sa.func.count(), sa.func.count(rows.c.rank), sa.func.max(rows.c.rank))
    row_count, ranked_count, max_rank = workspace.fetch_first_row(counts)
    if ranked_count == row_count:
        return ["id", "rank"]
    return ["id"] if (max_rank or 1) == 1 else []
