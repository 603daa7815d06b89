"""The catalog of materialized tables, and the history of their runs."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.engines.base import TABLE_PREFIX
from sqlsim.errors import SqlsimError, format_suggestion
from sqlsim.query.cte import Query
from sqlsim.query.types import ColumnType
from sqlsim.results.rows import Run
from sqlsim.sources.relation import build_quoted_table
from sqlsim.storage import migrate, schema
from sqlsim.tables.access import AccessScope, build_access_error
from sqlsim.tables.definition import TableDefinition
from sqlsim.tables.refresh_state import RefreshState
lazy from sqlsim.tables.schedule import Schedule

MAX_STORED_RUNS = 100  # for each table
RESULT_COLUMNS = frozendict(
    neighbors=("id", "neighbor_id", "rank", "score", "overlap"),
    recommendations=("user_id", "item_id", "rank", "score", "support"),
)
MAX_NAME_BYTES = 63  # PostgreSQL would truncate a longer name


@dataclass(frozen=True)
class CatalogEntry:
    """One row of `sqlsim_tables`."""

    name: str
    definition: TableDefinition
    schedule: str | None = None
    timezone: str = "UTC"
    export: str | None = None
    refreshed_at: datetime | None = None  # None until it is first built
    digest: str | None = None

    def to_row(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "definition": self.definition.to_json(),
            "schedule": self.schedule,
            "timezone": self.timezone,
            "export": self.export,
            "refreshed_at": self.refreshed_at,
            "digest": self.digest,
        }

    @classmethod
    def from_row(cls, row: sa.RowMapping) -> CatalogEntry:
        return cls(
            name=row["name"],
            definition=TableDefinition.from_json(row["definition"]),
            schedule=row["schedule"],
            timezone=row["timezone"],
            export=row["export"],
            refreshed_at=row["refreshed_at"],
            digest=row["digest"],
        )

    @property
    def state(self) -> RefreshState | None:
        """What the last refresh recorded, or None if another release ran it."""
        return RefreshState.from_json(self.digest)

    @property
    def table(self) -> sa.TableClause:
        schema_name = self.definition.schema
        table_name = self.name.rpartition(".")[2] if schema_name else self.name
        return build_quoted_table(table_name, schema=schema_name)

    def compute_next_run(self, timestamp: datetime) -> datetime | None:
        """Return the first scheduled time after `timestamp`, or None without a schedule."""
        if self.schedule is None:
            return None
        return Schedule(self.schedule, self.timezone).compute_next_run(timestamp)

    @property
    def next_run(self) -> datetime | None:
        """The first scheduled time after the last refresh, so that missed runs count as one."""
        return self.compute_next_run(self.refreshed_at or schema.get_utc_now())


def attach_utc(timestamp: datetime) -> datetime:
    """Mark a naive `timestamp` from the catalog as UTC."""
    return timestamp.replace(tzinfo=UTC)


def list_entries(backend: Backend) -> list[CatalogEntry]:
    """List all entries by name, with those that read another table last."""
    with backend.read() as connection:
        table_names = backend.list_tables(connection)
        migrate.fetch_revision(connection, table_names)
        if schema.tables.name not in table_names:
            return []
        rows = connection.execute(sa.select(schema.tables)).mappings().all()
    entries = map(CatalogEntry.from_row, rows)
    return sorted(entries, key=lambda entry: (entry.definition.using is not None, entry.name))


def find_entry(entries: Iterable[CatalogEntry], name: object) -> CatalogEntry | None:
    """Find `name` in any letter case, since DuckDB and SQLite ignore case in table names."""
    return next((entry for entry in entries if entry.name.lower() == str(name).lower()), None)


def fetch_entry(backend: Backend, name: object) -> CatalogEntry:
    """Fetch the entry `name` if the handle may read it. An error lists only readable tables."""
    entries, scope, entry = list_entries(backend), AccessScope(backend), None
    with suppress(SqlsimError):
        entry = find_entry(entries, name) or resolve_table_name(backend, entries, str(name))[2]
    if entry:
        if not scope.can_read(entry.definition):
            raise build_access_error(str(name), "use")
        return entry
    names = [entry.name for entry in entries if scope.can_read(entry.definition)]
    listing = (
        f" There are: {', '.join(map(repr, names))}." if names else " Make one with materialize."
    )
    raise SqlsimError(
        f"Unknown materialized table {name!r}.{format_suggestion(name, names) or listing}"
    )


def fetch_matching_entries(backend: Backend, name: str | None) -> list[CatalogEntry]:
    """Fetch the entry `name`, or all that the handle may read if it is None."""
    if name is not None:
        return [fetch_entry(backend, name)]
    scope = AccessScope(backend)
    return [entry for entry in list_entries(backend) if scope.can_read(entry.definition)]


def find_newer_inputs(entries: Iterable[CatalogEntry], entry: CatalogEntry) -> list[CatalogEntry]:
    """Find the tables that `entry` reads and that were refreshed after it."""
    return [
        candidate
        for candidate in entries
        if candidate.name in entry.definition.dependencies
        and candidate.refreshed_at
        and entry.refreshed_at
        and candidate.refreshed_at > entry.refreshed_at
    ]


def get_due_time(entries: Iterable[CatalogEntry], entry: CatalogEntry) -> datetime | None:
    """Return the earliest of the next run of `entry` and the refresh times of its newer inputs."""
    input_times = (newer_input.refreshed_at for newer_input in find_newer_inputs(entries, entry))
    return min(filter(None, [entry.next_run, *input_times]), default=None)


def resolve_table_name(
    backend: Backend, entries: list[CatalogEntry], name: str
) -> tuple[str, str | None, CatalogEntry | None]:
    """Return the canonical spelling, the schema and any entry of a possibly qualified `name`."""
    qualifier, dot, table_name = name.rpartition(".")
    entry, schema_name = find_entry(entries, name), None
    is_legacy_name = entry and entry.definition.schema is None  # 0.1.0 allowed a dot in a name
    if dot and not is_legacy_name:
        with backend.read() as connection:
            schemas = backend.list_schemas(connection)
        lowercase_schemas = {spelling.lower(): value for spelling, value in schemas.items()}
        if qualifier.lower() not in lowercase_schemas:
            raise SqlsimError(
                f"{name!r} names a table in the schema {qualifier!r}, and {backend.label} has no "
                "such schema. Create it, or choose a name without a dot."
            )
        schema_name = schemas.get(qualifier, lowercase_schemas[qualifier.lower()])
        name = f"{schema_name}.{table_name}" if schema_name else table_name
        entry = find_entry(entries, name)
    if entry and entry.definition.schema != schema_name:
        raise SqlsimError(
            f"name={name!r} conflicts with materialized table {entry.name!r} in schema "
            f"{entry.definition.schema!r}. Choose another name."
        )
    return entry.name if entry else name, schema_name, entry


def validate_table_name(name: object) -> None:
    """Raise unless `name` is printable, short enough and free of reserved prefixes."""
    table_name = name.rpartition(".")[2] if isinstance(name, str) and name.isprintable() else ""
    if not table_name.strip():
        raise SqlsimError(f"{name!r} cannot name a table. Choose a name such as 'similar_items'.")
    is_reserved = table_name.lower().startswith((TABLE_PREFIX, "sqlite_"))
    if is_reserved or len(table_name.encode()) > MAX_NAME_BYTES:
        raise SqlsimError(
            f"{name!r} cannot name a table. Choose a name of at most {MAX_NAME_BYTES} bytes that "
            f"starts with neither {TABLE_PREFIX} nor sqlite_."
        )


def build_result_table(
    backend: Backend, table: sa.TableClause, types: Mapping[str, Any]
) -> sa.Table:
    """Declare `table` with `types`, keyed by its first column and `rank` if indexes are used."""
    key = (next(iter(types)), "rank") if backend.uses_indexes else ()
    columns = (
        sa.Column(name, column_type, primary_key=name in key, autoincrement=False)
        for name, column_type in types.items()
    )
    return sa.Table(
        table.name, sa.MetaData(), *columns, schema=table.schema, sqlite_with_rowid=False
    )


def select_in_rank_order(rows: sa.FromClause) -> Query:
    return sa.select(rows).order_by(rows.c[0], rows.c.rank)


def describe_managed_table(
    backend: Backend, connection: sa.Connection, entry: CatalogEntry
) -> dict[str, ColumnType] | None:
    """Return the column types of the table of `entry`, or None if it does not exist.

    Raise if a table or view that sqlsim does not manage has its name.
    """
    schema_name = entry.definition.schema
    visible_names = (
        backend.list_schema_tables(connection, schema_name)
        if schema_name
        else backend.list_tables(connection)
    )
    if str(entry.table.name).lower() not in map(str.lower, visible_names):
        return None
    if (types := fetch_managed_columns(backend, connection, entry)) is None:
        raise SqlsimError(
            f"{backend.label} has a table or view {entry.name!r} that sqlsim did not make, or "
            "whose columns were changed since. Choose another name, or restore the columns."
        )
    return types


def fetch_managed_columns(
    backend: Backend, connection: sa.Connection, entry: CatalogEntry
) -> dict[str, ColumnType] | None:
    """Fetch the column types of the table of `entry`, or None unless sqlsim created that table."""
    table_names = backend.list_schema_tables(connection, None)
    if schema.tables.name not in table_names:
        return None
    if entry.definition.schema:
        table_names = backend.list_schema_tables(connection, entry.definition.schema)
    stored_name = sa.select(schema.tables.c.name).where(schema.tables.c.name == entry.name)
    if entry.table.name not in table_names or connection.scalar(stored_name) is None:
        return None
    types = backend.describe_columns(connection, entry.table)
    # The managed table may have been dropped, and another created under its name.
    return types if has_result_columns(types) else None


def has_result_columns(column_names: Iterable[str]) -> bool:
    """Test whether these are the columns of a table of neighbours or of recommendations."""
    return tuple(column_names) in RESULT_COLUMNS.values()


def build_dropped_table_error(name: str) -> SqlsimError:
    return SqlsimError(f"The table {name!r} has been dropped. Refresh it.")


def save_entry(connection: sa.Connection, entry: CatalogEntry) -> None:
    """Insert or update the row of `entry`."""
    table = schema.tables
    values = entry.to_row()
    if connection.scalar(sa.select(table.c.name).where(table.c.name == entry.name)):
        del values["name"]
        connection.execute(sa.update(table).where(table.c.name == entry.name).values(values))
    else:
        connection.execute(sa.insert(table).values(values))


def set_refreshed_at(connection: sa.Connection, name: str, refreshed_at: datetime) -> None:
    table = schema.tables
    connection.execute(
        sa.update(table).where(table.c.name == name).values(refreshed_at=refreshed_at)
    )


def delete_metadata(connection: sa.Connection, name: str, *tables: sa.Table) -> None:
    """Delete the rows about the materialized table `name` from sqlsim's `tables`."""
    for table in tables:
        connection.execute(sa.delete(table).where(table.c.name == name))


def insert_run(connection: sa.Connection, run: Run) -> None:
    """Insert `run`, and delete its table's runs beyond `MAX_STORED_RUNS`."""
    runs = schema.runs
    row = {
        "name": run.name,
        "started_at": run.started_at.replace(tzinfo=None),
        "seconds": run.seconds,
        "kind": run.kind,
        "recomputed": run.recomputed,
        "entities": run.entities,
        "error": run.error,
    }
    connection.execute(sa.insert(schema.runs).values(row))
    has_name = runs.c.name == run.name
    start_times = sa.select(runs.c.started_at).where(has_name).order_by(runs.c.started_at.desc())
    if cutoff := connection.scalar(start_times.offset(MAX_STORED_RUNS - 1).limit(1)):
        connection.execute(sa.delete(runs).where(has_name, runs.c.started_at < cutoff))


def list_runs(backend: Backend, name: str) -> list[Run]:
    """List the runs of the table `name`, the newest first."""
    runs = schema.runs
    query = sa.select(runs).where(runs.c.name == name).order_by(runs.c.started_at.desc())
    with backend.read() as connection:
        rows = connection.execute(query).mappings().all()
    return [
        Run(
            name=row["name"],
            started_at=attach_utc(row["started_at"]),
            seconds=row["seconds"],
            kind=row["kind"],
            recomputed=row["recomputed"],
            entities=row["entities"],
            error=row["error"],
        )
        for row in rows
    ]
