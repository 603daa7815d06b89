"""Resolves the short forms of a filter, sa.text() and "table.column", to a select()."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.query.attributes import aggregate_single_value
from sqlsim.query.ranking import ATTRIBUTE_RULES, ID_FILTERS
from sqlsim.sources.columns import find_id_columns, resolve_column_name
from sqlsim.sources.relation import Relation, build_textual_select, track_relation
from sqlsim.sources.versions import VersionedValue


@dataclass(frozen=True)
class _AttributeQuery:
    """Two are equal if they read the same columns, so a cached statement outlives other changes."""

    columns: tuple[tuple[str, str], ...]  # (name, type name)
    query: sa.SelectBase = field(compare=False)


def resolve_filter_queries(backend: Backend, options: Mapping[str, Any], id: Any) -> dict[str, Any]:
    """Return `options` with each filter as a list, a dict or a select(). `id` is the id column.

    Equal filters give the same select() object, because statements are cached by their arguments.
    """
    get_statement = backend.statements.get_statement

    def resolve_filter(name: str, value: Any) -> Any:
        if name == "limit_per" and isinstance(value, tuple | list) and value:
            return resolve_filter("same", value[0]), *value[1:]
        if name in (*ID_FILTERS, *ATTRIBUTE_RULES) and isinstance(value, sa.TextClause):
            return get_statement(_build_text_query, backend, value)
        if name in ATTRIBUTE_RULES and isinstance(value, str):
            attribute = get_statement(_track_attribute, backend, value, str(id.name), id.type.kind)
            return attribute.get().query
        return value

    return {name: resolve_filter(name, value) for name, value in options.items()}


def _build_text_query(backend: Backend, text: sa.TextClause) -> sa.SelectBase:
    """Build a select() from `text`, with the columns that the database reports for it."""
    with backend.read() as connection:
        names = Relation.inspect(backend, connection, text, table_names=set()).column_names
    return build_textual_select(text, *(sa.column(sa.quoted_name(name, True)) for name in names))


def _track_attribute(
    backend: Backend, attribute: str, id_name: str, id_kind: type
) -> VersionedValue[_AttributeQuery]:
    """Return the query of a "table.column", which follows changes to that table's keys."""
    table_name, _, column_name = attribute.rpartition(".")
    if not table_name:
        raise SqlsimError(f"{attribute!r} is no attribute. Write it as 'products.{attribute}'.")

    build_query = partial(_build_attribute_query, column_name, id_name, id_kind)
    return track_relation(backend, table_name, build_query)


def _build_attribute_query(
    column_name: str, id_name: str, id_kind: type, relation: Relation, connection: sa.Connection
) -> _AttributeQuery:
    """Build a select() of (id, value), where the id is the key of `relation`."""
    types, names = relation.types, relation.column_names
    column_name = resolve_column_name(column_name, names, "the attribute", relation.description)
    # The primary key, unless another unique column has the ids' name, or alone has their type.
    keys = sorted(
        relation.fetch_unique_columns(connection),
        key=lambda name: (name.lower() != id_name.lower(), types[name].kind is not id_kind),
    )
    keys = keys[:1] or find_id_columns([name for name in names if name != column_name])
    if len(keys) != 1:
        raise SqlsimError(
            f"Table {relation.clause.description!r} has no primary key of one column to join "
            f"{column_name!r} on. Pass a select() of (id, value)."
        )
    rows = relation.build_typed_clause()
    return _AttributeQuery(
        tuple((name, types[name].name) for name in (keys[0], column_name)),
        sa.select(rows.c[keys[0]].label("id"), rows.c[column_name].label("value")),
    )


def fetch_filters(backend: Backend, filters: Mapping[str, Any]) -> dict[str, Any]:
    """Return `filters` with the rows of each select(), for a statement on another database."""

    def fetch_filter(name: str, value: Any) -> Any:
        if name == "limit_per" and isinstance(value, tuple) and value:
            return fetch_filter("same", value[0]), *value[1:]
        column_count = 2 if name in ATTRIBUTE_RULES else 1
        if not (isinstance(value, sa.SelectBase) and len(value.selected_columns) == column_count):
            return value
        id, *attribute = value.subquery().c
        query = sa.select(id, *map(aggregate_single_value, attribute)).where(id.is_not(None))
        with backend.read() as connection:
            rows: Any = connection.execute(query.group_by(id)).all()
        return dict(rows) if attribute else [id for (id,) in rows]

    return {name: fetch_filter(name, value) for name, value in filters.items()}
