"""Refreshes tables that share a source, from one read transaction, and records their failures."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sqlsim.engines import Backend
from sqlsim.errors import LockedError, SqlsimError
from sqlsim.execution.stages import log_stage
from sqlsim.results.rows import Run
from sqlsim.storage import migrate, schema
from sqlsim.tables import catalog
from sqlsim.tables.access import SessionMismatchError
from sqlsim.tables.inputs import InputReader
from sqlsim.tables.jobs import JobFactories
from sqlsim.tables.operation import RefreshOperation
lazy from sqlsim.tables.export import export_table, require_export_ownership


class RefreshOutcome(NamedTuple):
    run: Run
    error: SqlsimError | None = None


def run_operations(
    jobs: JobFactories, backend: Backend, operations: Sequence[RefreshOperation], directory: Path
) -> Iterator[RefreshOutcome]:
    """Yield the outcome of each of `operations`, none of which may read another's table.

    The caller holds the refresh lock, which provided `directory`. An error may abort the shared
    transaction, so the unfinished operations then start again without the one that failed.
    """
    pending = list(operations)
    while pending:
        current = pending[0]
        try:
            # Inspection uses other connections, which could wait behind the transaction's lock.
            for current in pending:
                current.inspect_source(jobs)
            readers = [operation for operation in pending if operation.needs_snapshot]
            with InputReader(backend, directory, is_shared=len(readers) > 1) as reader:
                if readers:
                    current = readers[0]
                    tables = [
                        operation.table for operation in readers if operation.needs_table_digest
                    ]
                    reader.start_table_digests(tables)
                    with reader.hold_snapshot():
                        for current in readers:
                            current.read_inputs(reader)
                    backend.release()
                for current in list(pending):
                    with reader.open_table_scope():
                        run = current.write_table(reader, directory)
                    _export_table(backend, current.entry)
                    pending.remove(current)
                    yield RefreshOutcome(run)
        except SqlsimError as error:
            if current not in pending:  # raised while closing the workspace
                raise
            pending.remove(current)
            yield RefreshOutcome(_record_failure(backend, current, error), error)


def _export_table(backend: Backend, entry: catalog.CatalogEntry) -> None:
    """Write the export of `entry`, if it has one."""
    if entry.export:
        with log_stage("Export table"):
            require_export_ownership(backend, entry)
            include_labels = entry.definition.export_labels
            export_table(backend, entry, Path(entry.export), include_labels=include_labels)


def _record_failure(backend: Backend, operation: RefreshOperation, error: SqlsimError) -> Run:
    """Add a failed run to the table's history if that is possible, and return the run."""
    name, refreshed_at = operation.entry.name, operation.previous_refreshed_at
    run = build_failed_run(name, error, operation.start_time)
    # A table that was never built has no history, and a locked database cannot be written.
    has_history = refreshed_at is not None or operation.run is not None
    if has_history and not isinstance(error, LockedError | SessionMismatchError):
        with suppress(SqlsimError), migrate.open_migrated_transaction(backend) as connection:
            catalog.insert_run(connection, run)
            if operation.run and refreshed_at:  # only the export failed, so the table stays due
                catalog.set_refreshed_at(connection, name, refreshed_at)
    return run


def build_failed_run(name: str, error: Exception, start_time: float) -> Run:
    """Create a failed run dated now, so that it sorts after a run whose export then failed."""
    seconds = time.monotonic() - start_time
    return Run(name, catalog.attach_utc(schema.get_utc_now()), seconds, "failed", 0, 0, str(error))
