"""Reports the age, the staleness and the last error of materialized tables."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from sqlsim.engines import Backend
from sqlsim.engines.writing import has_same_id_types
from sqlsim.errors import LockedError, SqlsimError
from sqlsim.execution.executor import can_copy_ids
from sqlsim.results.rows import Run, Status
from sqlsim.storage import schema
from sqlsim.tables import catalog, changes
from sqlsim.tables.access import AccessScope
from sqlsim.tables.catalog import CatalogEntry, attach_utc, build_result_table
from sqlsim.tables.inputs import InputReader
from sqlsim.tables.jobs import JobFactories, create_job

# How long a scheduler may take to notice a due table, unless the schedule's interval is shorter.
OVERDUE_TOLERANCE = timedelta(minutes=5)


def list_statuses(
    jobs: JobFactories, backend: Backend, entries: Sequence[CatalogEntry], *, quick: bool
) -> list[Status]:
    """Return the status of each of `entries`. With `quick`, do not check their staleness."""
    statuses = []
    with InputReader(backend, None, is_shared=len(entries) > 1) as reader:
        for entry in entries:
            is_stale = check_error = None
            try:
                is_stale = None if quick else _is_stale(jobs, reader, entry)
            except LockedError:
                raise
            except SqlsimError as error:  # the next refresh would fail in the same way
                check_error = str(error)
            statuses.append(_build_status(backend, entry, is_stale, check_error))
    return statuses


def _build_status(
    backend: Backend, entry: CatalogEntry, is_stale: bool | None, check_error: str | None
) -> Status:
    """Combine the outcome of the staleness check with the schedule and the history of `entry`."""
    assert entry.refreshed_at is not None
    entries = catalog.list_entries(backend) if entry.definition.dependencies else []
    now, next_run = schema.get_utc_now(), catalog.get_due_time(entries, entry)
    runs = catalog.list_runs(backend, entry.name)
    error = (runs[0].error if runs else None) or check_error
    state: Literal["ok", "failed", "overdue"] = "failed" if error else "ok"
    if next_run and not error:
        newer_inputs = catalog.find_newer_inputs(entries, entry)
        histories = [runs, *(catalog.list_runs(backend, other.name) for other in newer_inputs)]
        if now > _compute_deadline(entry, next_run, histories):
            state = "overdue"
    return Status(
        entry.name,
        state,
        attach_utc(entry.refreshed_at),
        round((now - entry.refreshed_at).total_seconds()),
        is_stale,
        entry.schedule and f"{entry.schedule} ({entry.timezone})",
        next_run and attach_utc(next_run),
        runs[0].kind if runs else "",
        error,
    )


def _compute_deadline(
    entry: CatalogEntry, due_at: datetime, histories: list[list[Run]]
) -> datetime:
    """Return `due_at` plus the tolerance and the longest run of each of `histories`."""
    following_run = entry.compute_next_run(due_at)
    interval = following_run - due_at if following_run else OVERDUE_TOLERANCE
    seconds = sum(max((run.seconds for run in runs), default=0) for runs in histories)
    return due_at + min(OVERDUE_TOLERANCE, interval) + timedelta(seconds=seconds)


def _is_stale(jobs: JobFactories, reader: InputReader, entry: CatalogEntry) -> bool | None:
    """Test whether the inputs or the rows of `entry` differ from those of its last refresh.

    Return None if it has stored SQL, belongs to another session, or has no digests.
    """
    backend, definition, state = reader.backend, entry.definition, entry.state
    scope, job = AccessScope(backend), None
    if not definition.has_sql and scope.has_session(definition):
        job = create_job(jobs, backend, entry)
        scope.validate_session(entry.name, definition, job.build_inputs().values())
    with backend.read() as connection:
        stored_types = catalog.describe_managed_table(backend, connection, entry)
    if stored_types is None:
        raise catalog.build_dropped_table_error(entry.name)
    if job is None or state is None or state.table_digest is None:
        return None
    table = build_result_table(backend, entry.table, job.columns)
    return (
        not has_same_id_types(table, stored_types)
        or not (
            backend.has_dynamic_types or job.source is None or can_copy_ids(backend, job.source)
        )
        or changes.scan_inputs(reader, job, job.build_inputs()).digests != state.input_digests
        or reader.fetch_table_digest(table) != state.table_digest
    )
