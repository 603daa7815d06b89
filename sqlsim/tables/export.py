"""Export of a materialized table to a file that can be read without locking the database."""

import os
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import SQLITE_SUFFIXES, Backend, Settings, open_sqlite_file
from sqlsim.engines.files import copy_permissions, hold_working_directory
from sqlsim.engines.writing import iter_row_chunks
from sqlsim.errors import DatabaseError, SqlsimError
from sqlsim.execution.snapshot import open_snapshot
from sqlsim.execution.workspace import open_workspace
from sqlsim.functions import exact
from sqlsim.query.cte import Query
from sqlsim.query.types import ColumnType
from sqlsim.results.display import write_csv
from sqlsim.results.result import get_label_column_name
from sqlsim.sources.labels import find_label_side
from sqlsim.sources.relation import build_quoted_table
from sqlsim.storage import migrate, schema
from sqlsim.tables import catalog
from sqlsim.tables.catalog import CatalogEntry, build_result_table, select_in_rank_order
from sqlsim.tables.result_table import convert_columns


def resolve_export_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SqlsimError(
            f"export takes the path of a .parquet, .csv or .sqlite file, not {path!r}."
        )
    return Path(path).expanduser().resolve()


def require_export_ownership(backend: Backend, entry: CatalogEntry) -> None:
    """Raise SqlsimError in a copy of the database, which must not overwrite the export."""
    with backend.read() as connection:
        if entry.definition.exported_from != backend.fetch_identity(connection):
            raise SqlsimError(
                f"{entry.name!r} was refreshed but not exported: this database is a copy, or has "
                f"moved, and {entry.export} belongs to the original. To take that file over, "
                "export to it once by hand, with `sqlsim export`."
            )


def claim_export(backend: Backend, entry: CatalogEntry) -> None:
    """Record this database as the one whose refreshes write the entry's export."""
    with backend.read() as connection:
        identity = backend.fetch_identity(connection)
    if entry.definition.exported_from in (None, identity) or backend.settings.read_only:
        return
    with backend.hold_refresh_lock(backend.settings.lock_timeout):
        entry = catalog.fetch_entry(backend, entry.name)
        definition = replace(entry.definition, exported_from=identity)
        with migrate.open_migrated_transaction(backend) as connection:
            catalog.save_entry(connection, replace(entry, definition=definition))


def validate_export_path(backend: Backend, entry: CatalogEntry, path: Path) -> None:
    """Reject an unsupported `path`, or an existing file that is not this table's export."""
    name, table_name = entry.name, str(entry.table.name)
    backend.require_feature("export")
    if path.suffix.lower() not in (".parquet", ".csv", *SQLITE_SUFFIXES):
        raise SqlsimError(f"Cannot export to {path}. End its name in .parquet, .csv or .sqlite.")
    if not path.parent.is_dir():
        raise SqlsimError(f"Cannot export to {path}: there is no folder {path.parent}. Make it.")
    is_taken = any(e.export == str(path) and e.name != name for e in catalog.list_entries(backend))
    if is_taken or (
        path.exists() and path.stat().st_size and not _is_export(backend, table_name, path)
    ):
        raise SqlsimError(
            f"{path} holds something other than an export of {name!r}, and an export replaces "
            "the whole file. Choose another name, or delete the file."
        )


def _is_export(backend: Backend, name: str, path: Path) -> bool:
    """Return whether the file at `path` has the layout of an export of table `name`."""
    try:
        if _is_parquet(path):
            with open_workspace(backend) as workspace:
                columns = workspace.backend.read_parquet_column_names(workspace.connection, path)
        elif _is_csv(path):
            with path.open(encoding="utf-8", errors="replace") as text:
                columns = text.readline(1000).strip().split(",")
        else:
            with closing(open_sqlite_file(path, Settings())) as file, file.read() as connection:
                if file.list_tables(connection) != {name}:
                    return False
                columns = list(file.describe_columns(connection, build_quoted_table(name)))
    except DatabaseError, OSError:
        return False
    return catalog.has_result_columns(columns[:5]) and columns[5:] in (
        [],
        [*map(get_label_column_name, columns[:2])],
    )


def export_table(
    backend: Backend, entry: CatalogEntry, path: Path, *, include_labels: bool
) -> None:
    """Write the table to a temporary file, and atomically replace `path` with it."""
    validate_export_path(backend, entry, path)
    with backend.read() as connection:
        types, database = (
            backend.describe_columns(connection, entry.table),
            backend.get_file_path(connection),
        )
    table: Any = build_result_table(backend, entry.table, types)
    rows = _select_with_labels(backend, table, entry).subquery() if include_labels else table
    with hold_working_directory(path, backend.settings.lock_timeout) as directory:
        temporary_path = directory / f"export{path.suffix}"
        if _is_parquet(path):
            with open_snapshot(backend, {"rows": sa.select(rows)}, directory=directory) as (
                workspace,
                copies,
            ):
                workspace.backend.write_parquet(
                    workspace.connection, select_in_rank_order(copies["rows"]), temporary_path
                )
        elif not _is_csv(path):
            _write_sqlite(backend, table.name, rows, temporary_path)
        try:
            if _is_csv(path):
                _write_csv(backend, rows, temporary_path)
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            copy_permissions(path if path.exists() else database, temporary_path)
            if _is_parquet(path) or _is_csv(path):
                temporary_path.replace(path)
            else:
                settings = Settings(lock_timeout=backend.settings.lock_timeout)
                with closing(open_sqlite_file(path, settings)) as file:
                    file.replace_file(temporary_path)
        except OSError as error:
            raise DatabaseError(f"Cannot write {path}: {error.strerror}.") from error


def _select_with_labels(backend: Backend, table: sa.Table, entry: CatalogEntry) -> Query:
    """Select the rows of `table`, followed by the labels of their two ids."""
    side, query = entry.definition.options["of"], sa.select(table)
    sides = (side, side if entry.definition.kind == "neighbors" else "items")
    for id, side in zip(table.c[:2], sides, strict=True):
        with backend.read() as connection:
            stored_side = find_label_side(
                connection, side, (entry.definition.owner or {}).get("sql")
            )
        labels = schema.labels.alias()
        is_match = (labels.c.side == (stored_side or side)) & (
            labels.c.id == exact(sa.cast(id, sa.Text))
        )
        label = sa.type_coerce(labels.c.label, ColumnType("TEXT", str)).label(
            get_label_column_name(id.name)
        )
        query = query.add_columns(label).outerjoin_from(table, labels, is_match)
    return query


def _write_csv(backend: Backend, rows: sa.FromClause, path: Path) -> None:
    with backend.read() as connection, path.open("w", encoding="utf-8", newline="") as file:
        write_csv(
            file,
            rows.c.keys(),
            chain.from_iterable(iter_row_chunks(connection, select_in_rank_order(rows))),
        )


def _write_sqlite(backend: Backend, name: str, table: sa.FromClause, path: Path) -> None:
    with closing(open_sqlite_file(path, Settings())) as file:
        types, rows = convert_columns(file, sa.select(table))
        copy = build_result_table(file, build_quoted_table(name), types)
        with file.write() as connection, backend.read() as origin:
            copy.create(connection)
            file.copy_rows(connection, sa.insert(copy), origin, rows)


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"
