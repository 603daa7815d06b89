"""Describes where records come from: a table, or a private copy of a file or a frame."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.settings import TableReference
from sqlsim.errors import DatabaseError, SqlsimError
from sqlsim.functions import Expression, list_text
from sqlsim.loading import values
from sqlsim.loading.raw_table import get_python_type
from sqlsim.loading.readers.files import is_file
from sqlsim.query.cte import Query
from sqlsim.query.source import NUMERIC_TYPES, collate_id
from sqlsim.query.types import ID_PARSERS, ColumnType
from sqlsim.records.features import FeatureConfig
from sqlsim.sources.columns import (
    AUTO,
    ColumnChoice,
    choose_column,
    find_id_columns,
    resolve_column_name,
)
from sqlsim.sources.relation import Relation

FILE_OPTIONS = ("encoding", "separator", "header", "sheet", "decimal")
STRING_SUFFIX = "_string"
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".json", ".jsonl", ".xlsx", ".gz", ".zip")


@dataclass(frozen=True)
class RecordSource:
    """The rows to compare. `relation` has typed columns, which `features` names exactly."""

    backend: Backend
    relation: sa.FromClause
    id_column: str
    features: FeatureConfig
    name: str
    decimal_separator: str | None = "."
    is_copy: bool = False
    notes: Sequence[str] = ()  # what the reader skipped or assumed
    string_columns: frozenset[str] = frozenset()  # typed as strings, so "3.10" is no number

    @property
    def id_type(self) -> ColumnType:
        type_ = self.relation.c[self.id_column].type
        assert isinstance(type_, ColumnType)
        return type_

    def select_rows(self, within: Sequence[str] = ()) -> Query:
        """Select (id, c0, c1, …, w0, w1, …): the compared columns, then those of `within`.

        A `within` column that is typed as a string also has the `STRING_SUFFIX`.
        """
        columns = self.relation.c
        names_by_label = {f"c{index}": name for index, name in enumerate(self.features.columns)}
        for index, choice in enumerate(within):
            name = resolve_column_name(choice, columns.keys(), "The within column", self.name)
            suffix = STRING_SUFFIX if name in self.string_columns else ""
            names_by_label[f"w{index}{suffix}"] = name
        return sa.select(
            collate_id(columns[self.id_column]).label("id"),
            *(
                self._cast_for_copy(columns[name]).label(label)
                for label, name in names_by_label.items()
            ),
        )

    def _cast_for_copy(self, column: Expression) -> Expression:
        """Keep DuckDB's numbers and lists as they are, and cast anything else to text."""
        if get_python_type(column) is bool:  # as SQLite has it
            column = sa.cast(column, sa.Integer)
        if getattr(column.type, "name", None) == "TIMESTAMP WITH TIME ZONE":
            # Its text would depend on the session's time zone.
            column = sa.func.timezone("UTC", column, type_=sa.DateTime)
        if self.backend.can_encode and get_python_type(column) in (*NUMERIC_TYPES, list):
            return column
        if get_python_type(column) is list:
            return sa.type_coerce(list_text(column), sa.Text)
        return values.cast_to_text(column)


def get_within_columns(rows: sa.FromClause) -> list[Expression]:
    """Return the `within` columns of a copy of `RecordSource.select_rows`."""
    return [column for column in rows.c if column.name.startswith("w")]


def is_table(source: object) -> bool:
    """Whether `source` names a table or a query, rather than a file or a frame."""
    if not isinstance(source, str):
        return isinstance(source, TableReference)
    is_path = "." in source or os.sep in source
    exists = is_path and os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111
    return not (exists or source == "-" or "*" in source or source.lower().endswith(_FILE_SUFFIXES))


def resolve_source(backend: Backend, source: Any) -> Any:
    """Make the paths in `source` absolute, so that they survive a change of directory.

    A bare name is a path only if that path exists and the database has no table of that name.
    """
    if isinstance(source, list | tuple) and source and all(map(is_file, source)):
        return [*map(_make_absolute, source)]
    if is_table(source):
        if not (isinstance(source, str) and os.path.exists(source)):  # noqa: PTH110
            return source
        with suppress(DatabaseError), backend.read() as connection:
            if source.casefold() in map(str.casefold, backend.list_tables(connection)):
                return source
    return _make_absolute(source)


def _make_absolute(source: Any) -> Any:
    if isinstance(source, str | os.PathLike) and source != "-":
        return Path(os.path.expanduser(source)).absolute()  # noqa: PTH111
    return source


def inspect_table_source(
    backend: Backend, table: TableReference, features: FeatureConfig, id_column: ColumnChoice
) -> RecordSource:
    """Find `table` in the database of `backend`, and resolve its id and compared columns."""
    backend.require_feature("records")
    with backend.read() as connection:
        relation = Relation.inspect(backend, connection, table)
        return build_table_source(features, id_column, relation, connection)


def build_table_source(
    features: FeatureConfig, id_column: ColumnChoice, relation: Relation, connection: sa.Connection
) -> RecordSource:
    """Resolve the id and the compared columns of `relation`, and raise if any is unusable."""
    backend, types, name = relation.backend, relation.types, relation.description
    features = features.resolve_column_names(relation.column_names, name)
    keys = relation.fetch_unique_columns(connection)
    candidates = find_id_candidates(relation.column_names, id_column, features, name, keys)
    id_name = choose_column("id", candidates, name)
    if id_name is None:
        raise SqlsimError(f"Found no id column in {name}. Name it with id_column.")
    rows = relation.build_typed_clause()
    has_id_type = types[id_name].kind in ID_PARSERS
    if not (has_id_type and backend.can_copy_ids(connection, [rows.c[id_name]])):
        raise SqlsimError(
            f"Column {id_name!r} of {name} cannot be an id, for its type or its mix of types. "
            "Pass a view or a select() that casts it to text."
        )
    other_names = (
        column for column in types if column != id_name and types[column].kind is not bytes
    )
    features = features.add_automatic_fields(other_names, name)
    for column in features.columns:
        if types[column].kind is bytes:
            raise SqlsimError(f"Column {column!r} of {name} holds blobs. Store it as text or JSON.")
    string_columns = frozenset(column for column in types if types[column].kind is str)
    return RecordSource(backend, rows, id_name, features, name, string_columns=string_columns)


def find_id_candidates(
    names: list[str],
    id_column: ColumnChoice,
    features: FeatureConfig,
    source_name: str,
    keys: Sequence[str] = (),
) -> Sequence[str]:
    """Return `id_column` if it is set, else the first of `keys`, else the id-like `names`."""
    if id_column is None:
        return []
    if id_column is not AUTO:
        return [resolve_column_name(id_column, names, "id_column", source_name)]
    return keys[:1] or find_id_columns([name for name in names if name not in features.columns])


def pair_sources(left: RecordSource, right: RecordSource) -> RecordSource:
    """Return `right` with its columns in the order of the corresponding columns of `left`."""
    return replace(right, features=left.features.pair_columns(right.features))
