"""Inspects a database to find its ratings: their relation, columns, types and duplicates policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from sqlsim.choices import DuplicatePolicy
from sqlsim.engines import Backend
from sqlsim.engines.settings import TableReference as TableReference
from sqlsim.errors import SqlsimError, validate_choice
from sqlsim.functions import to_number
from sqlsim.query.source import (
    DUPLICATE_POLICIES,
    NUMERIC_TYPES,
    RatingMap,
    RatingSource,
    parse_rating_map,
)
from sqlsim.query.types import ID_PARSERS
from sqlsim.sources.columns import AUTO, ColumnChoice, ColumnRoles, find_columns, may_be_count
from sqlsim.sources.labels import has_labels
from sqlsim.sources.lookups import SAMPLE_ROWS, select_any_row
from sqlsim.sources.relation import Relation
from sqlsim.storage import migrate, schema


@dataclass(frozen=True)
class SourceOptions:
    """The options of `connect` that locate the ratings. `table=None` means the loaded ratings."""

    table: TableReference | None = None
    columns: dict[str, ColumnChoice] = field(default_factory=dict)
    duplicates: DuplicatePolicy | None = None
    values: RatingMap | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> SourceOptions:
        columns = {role: options.get(f"{role}_column", AUTO) for role in ColumnRoles._fields}
        named_roles = [role for role, name in columns.items() if name is not AUTO]
        if options.get("table") is None and named_roles:
            raise SqlsimError(
                f"{named_roles[0]}_column names a column of your own table, so it needs table= as "
                "well. For a file's columns, pass it to load()."
            )
        return cls(
            options.get("table"),
            columns,
            options.get("duplicates"),
            parse_rating_map(options.get("values")),
        )

    def __post_init__(self) -> None:
        if self.duplicates is not None:
            validate_choice("duplicates policy", self.duplicates, DUPLICATE_POLICIES)
        if not isinstance(self.table, TableReference | None):
            raise SqlsimError(
                f"table takes a name, a SQLAlchemy Table or a select(), not {self.table!r}."
            )


@dataclass(frozen=True)
class SourceInfo:
    """The result of `inspect_source`. Two equal instances can share cached statements."""

    relation: Relation = field(compare=False)
    source: RatingSource = field(compare=False)
    columns: ColumnRoles
    types: tuple[tuple[str, str], ...]
    duplicates: str
    has_ratings: bool
    has_labels: bool
    has_documents: bool
    has_unreadable_ids: bool


def inspect_source(
    backend: Backend, connection: sa.Connection, options: SourceOptions
) -> SourceInfo:
    """Find the ratings that `options` name, and raise if their columns are unusable."""
    table_names = backend.list_tables(connection)
    migrate.fetch_revision(connection, table_names)  # raises for an unsupported schema
    relation = Relation.inspect(backend, connection, options.table, table_names)
    columns = _find_column_roles(connection, relation, options)
    source = _build_rating_source(connection, relation, columns, options)

    loads: list[sa.Row[str, bool]] = []
    if options.table is None and schema.loads.name in table_names:
        load_kinds = sa.select(schema.loads.c.layout, schema.loads.c.has_ratings).distinct()
        loads = list(connection.execute(load_kinds))
    # Rows loaded without ratings are stored as ones; plain SQL may have added real ratings since.
    is_implicit = bool(loads) and not any(load.has_ratings for load in loads)
    if is_implicit:
        explicit_rating = select_any_row(schema.ratings, schema.ratings.c.rating != 1)
        is_implicit = connection.scalar(explicit_rating) is None
    return SourceInfo(
        relation,
        source,
        columns,
        tuple((name, relation.types[name].name) for name in columns if name is not None),
        source.duplicates,
        has_ratings=source.rating is not None and not is_implicit,
        has_labels=has_labels(connection, table_names),
        has_documents=any(load.layout == "documents" for load in loads),
        has_unreadable_ids=bool(source.conditions),
    )


def _find_column_roles(
    connection: sa.Connection, relation: Relation, options: SourceOptions
) -> ColumnRoles:
    names, types = relation.column_names, relation.types
    numeric_columns = [name for name in names if types[name].kind in (*NUMERIC_TYPES, bool)]
    columns = find_columns(names, options.columns, numeric_columns, relation.description)
    text_columns = [name for name in names if types[name].kind is str and name not in columns]
    if columns.rating is None and text_columns:  # ratings stored as text must not be ignored
        numeric_columns += _find_numeric_text(connection, relation.build_typed_clause(text_columns))
        columns = find_columns(names, options.columns, numeric_columns, relation.description)
    return columns


def _find_numeric_text(connection: sa.Connection, rows: sa.FromClause) -> list[str]:
    """Return the names of the text columns whose first values are mostly numbers."""
    sample = sa.select(rows).limit(SAMPLE_ROWS).subquery()
    tests = (2 * sa.func.count(to_number(column)) > sa.func.count(column) for column in sample.c)
    results = connection.execute(sa.select(*tests)).one()
    return [name for name, is_numeric in zip(rows.c.keys(), results, strict=True) if is_numeric]


def _build_rating_source(
    connection: sa.Connection, relation: Relation, columns: ColumnRoles, options: SourceOptions
) -> RatingSource:
    is_loaded = options.table is None
    values = None if is_loaded else options.values
    if values and columns.rating is None:
        raise SqlsimError(
            "values needs the column that holds the words. Name it with rating_column."
        )
    for name in (columns.user, columns.item):
        if relation.types[name].kind not in ID_PARSERS:
            raise SqlsimError(
                f"Column {name!r} of {relation.description} is {relation.types[name].name}, which "
                "cannot be an id. Pass a view or a select() that casts it to text."
            )
    # Duplicate counts are an error until a policy is chosen. Any that validation misses are summed.
    duplicates = options.duplicates or ("sum" if may_be_count(columns) else "last")
    if any(key <= {columns.user, columns.item} for key in relation.fetch_unique_keys(connection)):
        duplicates = "none"
    rows = relation.build_typed_clause(name for name in columns if name is not None)
    ids = rows.c[columns.user], rows.c[columns.item]
    rating = None if columns.rating is None else rows.c[columns.rating]
    time = None if columns.time is None else rows.c[columns.time]
    conditions = relation.backend.build_valid_id_predicates(connection, ids, is_loaded=is_loaded)
    return RatingSource(rows, *ids, rating, time, duplicates, conditions, values=values)
