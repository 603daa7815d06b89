"""Creates and drops materialized tables."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from sqlsim.choices import ComputeMode
from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError, get_literal_values, validate_boolean, validate_choice
from sqlsim.results.rows import Run
from sqlsim.storage import migrate, schema
from sqlsim.tables import catalog
from sqlsim.tables.access import AccessScope, build_access_error
from sqlsim.tables.catalog import CatalogEntry
from sqlsim.tables.definition import TableDefinition, serialize_version
from sqlsim.tables.jobs import JobFactories
from sqlsim.tables.operation import RefreshOperation
from sqlsim.tables.refresh import run_operations
from sqlsim.tables.schedule import parse_timezone
from sqlsim.tables.scheduler import refresh_dependents
lazy from sqlsim.tables.export import resolve_export_path, validate_export_path


def create_materialized_table(
    jobs: JobFactories,
    backend: Backend,
    name: str,
    definition: TableDefinition,
    options: Mapping[str, Any],
) -> Run:
    """Define the table `name`, build it, and refresh the tables that read it.

    If the build fails, an existing table of that name is kept. `options` are `RefreshOptions`.
    """
    catalog.validate_table_name(name)
    backend.validate_table_name(name)
    compute = validate_choice(
        "compute", options.get("compute", "auto"), get_literal_values(ComputeMode)
    )
    export_labels = validate_boolean("export_labels", options.get("export_labels", False))
    scope = AccessScope(backend)
    definition = replace(
        definition,
        compute=compute,
        export_labels=export_labels,
        owner=scope.owner,
        version_sql=serialize_version(backend, options.get("version")),
    )
    # A round trip through JSON, so that the first build reads what a later refresh will.
    definition = TableDefinition.from_json(definition.to_json())
    entry = CatalogEntry(name, definition, options.get("schedule"), options.get("timezone", "UTC"))
    if entry.schedule is not None:
        backend.require_feature("schedule")
    parse_timezone(entry.timezone)
    entry.compute_next_run(schema.get_utc_now())
    with backend.hold_refresh_lock(backend.settings.lock_timeout) as directory:
        entries = catalog.list_entries(backend)
        name, schema_name, old_entry = catalog.resolve_table_name(backend, entries, name)
        entry = replace(entry, name=name, definition=replace(definition, schema=schema_name))
        if old_entry and not scope.can_replace(old_entry.definition):
            raise build_access_error(name, "replace")
        if old_entry and old_entry.definition.kind != definition.kind:
            _require_no_dependents(scope, entries, old_entry)
        if name in definition.dependencies:
            raise SqlsimError(
                f"{name!r} would replace the table that it reads. Choose another name."
            )
        if (export := options.get("export")) is not None:
            validate_export_path(backend, entry, path := resolve_export_path(export))
            entry = replace(entry, export=str(path))
        operation = RefreshOperation(backend, entry, full=True, allow_empty=False)
        ((run, error),) = run_operations(jobs, backend, [operation], directory)
        if error is not None:
            raise error
        for dependent in refresh_dependents(jobs, backend, directory, name) if old_entry else ():
            if dependent.error:  # recorded in its history; this table itself was replaced
                logging.getLogger("sqlsim").warning(
                    "Refreshing %r after %r failed: %s", dependent.name, name, dependent.error
                )
        return run


def drop_materialized_table(backend: Backend, name: str) -> None:
    """Drop the table `name`, and delete its definition, history and state."""
    with backend.hold_refresh_lock(backend.settings.lock_timeout):
        entry, scope = catalog.fetch_entry(backend, name), AccessScope(backend)
        if not scope.can_drop(entry.definition):
            raise build_access_error(name, "drop")
        _require_no_dependents(scope, catalog.list_entries(backend), entry)
        with migrate.open_migrated_transaction(backend) as connection:
            if catalog.fetch_managed_columns(backend, connection, entry):
                connection.execute(sa.schema.DropTable(entry.table))  # type: ignore[arg-type]
            metadata_tables = schema.tables, schema.runs, schema.fingerprints, schema.items
            catalog.delete_metadata(connection, entry.name, *metadata_tables)


def _require_no_dependents(
    scope: AccessScope, entries: list[CatalogEntry], entry: CatalogEntry
) -> None:
    """Raise if another table is computed from `entry`."""
    for candidate in entries:
        if entry.name in candidate.definition.dependencies:
            is_visible = scope.can_read(candidate.definition)
            dependent = repr(candidate.name) if is_visible else "A table of another source"
            raise SqlsimError(f"{dependent} is computed from {entry.name!r}. Drop it first.")
