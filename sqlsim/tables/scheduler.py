"""Selects the tables to refresh, by name or by schedule, once or in a loop."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from sqlsim.engines import Backend
from sqlsim.errors import DatabaseError, LockedError
from sqlsim.results.rows import Run
from sqlsim.storage import schema
from sqlsim.tables import catalog
from sqlsim.tables.access import AccessScope, SessionMismatchError
from sqlsim.tables.catalog import CatalogEntry
from sqlsim.tables.jobs import JobFactories
from sqlsim.tables.operation import RefreshOperation
from sqlsim.tables.refresh import build_failed_run, run_operations

POLL_INTERVAL_SECONDS = 5.0  # between checks for new tables and schedules
MIN_POLL_INTERVAL_SECONDS = 0.01
RETRY_DELAY = timedelta(seconds=60)  # for a failed table, unless its next run is sooner

# Takes all the entries that the handle may refresh and one of them, and selects that one or not.
type Selector = Callable[[list[CatalogEntry], CatalogEntry], bool]


def refresh_tables(
    jobs: JobFactories, backend: Backend, name: str | None, *, full: bool, due: bool
) -> list[Run]:
    """Refresh the table `name` or all tables, or with `due` only those whose time has come."""
    name = _resolve_name(backend, name)
    catalog_indexes: dict[str, int] = {}  # the tables run by source, but are reported in this order

    def is_selected(entries: list[CatalogEntry], entry: CatalogEntry) -> bool:
        catalog_indexes[entry.name] = entries.index(entry)
        if not due:
            return name in (None, entry.name)
        return _is_due(_get_due_time(entries, entry, name))

    backend.require_writable()
    runs = _lock_and_refresh(jobs, backend, is_selected, full=full)
    return sorted(runs, key=lambda run: catalog_indexes[run.name])


def refresh_dependents(
    jobs: JobFactories, backend: Backend, directory: Path, name: str
) -> Iterator[Run]:
    """Refresh the tables that read the table `name`. The caller holds the refresh lock."""
    return _refresh_selected(
        jobs, backend, directory, lambda _, entry: name in entry.definition.dependencies, None
    )


def _resolve_name(backend: Backend, name: str | None) -> str | None:
    """Return the catalog's spelling of `name`. Raise if this session may not refresh that table."""
    if name is None:
        return None
    entry = catalog.fetch_entry(backend, name)
    if not AccessScope(backend).has_session(entry.definition):
        raise SessionMismatchError(
            f"{entry.name!r} was built with another role, search_path or row-level security "
            "setting than this session's. Refresh it through the Engine or URL that built it."
        )
    return entry.name


def _list_refreshable_entries(backend: Backend) -> list[CatalogEntry]:
    scope = AccessScope(backend)
    return [entry for entry in catalog.list_entries(backend) if scope.can_refresh(entry.definition)]


def _get_due_time(
    entries: list[CatalogEntry], entry: CatalogEntry, name: str | None
) -> datetime | None:
    """Return when `entry` is due. With a `name`, only that table and its dependents ever are."""
    if name is None or catalog.find_entry([entry], name):
        return catalog.get_due_time(entries, entry)
    newer_input = catalog.find_entry(catalog.find_newer_inputs(entries, entry), name)
    return newer_input.refreshed_at if newer_input else None


def _lock_and_refresh(
    jobs: JobFactories, backend: Backend, selector: Selector, *, full: bool
) -> Iterator[Run]:
    """Call `_refresh_selected` under the refresh lock, which is taken only if there is work."""
    requested_at, entries = schema.get_utc_now(), _list_refreshable_entries(backend)
    if not any(selector(entries, entry) for entry in entries):
        return
    backend.release()  # the lock's holder needs the file to finish
    try:
        with backend.hold_refresh_lock(backend.settings.lock_timeout) as directory:
            rebuild_requested_at = requested_at if full else None
            yield from _refresh_selected(jobs, backend, directory, selector, rebuild_requested_at)
    finally:
        backend.release()


def _refresh_selected(
    jobs: JobFactories,
    backend: Backend,
    directory: Path,
    selector: Selector,
    rebuild_requested_at: datetime | None,
) -> Iterator[Run]:
    """Yield a run for each selected table and for its dependents. A failure stops no other table.

    Tables with the same source are refreshed together, so that they share its scan.
    """
    entries = _list_refreshable_entries(backend)  # the lock's last holder may have done the work
    groups: dict[tuple[bool, str], list[CatalogEntry]] = defaultdict(list)
    for entry in entries:  # dependents come last
        source = json.dumps(entry.definition.source, sort_keys=True)
        groups[bool(entry.definition.dependencies), source].append(entry)

    def create_operation(entry: CatalogEntry) -> RefreshOperation:
        if rebuild_requested_at is None:
            return RefreshOperation(backend, entry, full=False, allow_empty=False)
        full = not _was_rebuilt_since(backend, entry, rebuild_requested_at)
        return RefreshOperation(backend, entry, full=full, allow_empty=True)

    refreshed_names: set[str] = set()
    for group in groups.values():
        operations = [
            create_operation(entry)
            for entry in group
            if selector(entries, entry)
            or not refreshed_names.isdisjoint(entry.definition.dependencies)
        ]
        for run, error in run_operations(jobs, backend, operations, directory):
            if error is None:
                refreshed_names.add(run.name)
            yield run


def _was_rebuilt_since(backend: Backend, entry: CatalogEntry, timestamp: datetime) -> bool:
    """Test whether the last run of `entry` was a full one that ended after `timestamp`."""
    return any(
        run.kind == "full"
        and run.started_at + timedelta(seconds=run.seconds) > catalog.attach_utc(timestamp)
        for run in catalog.list_runs(backend, entry.name)[:1]
    )


def _is_due(due_at: datetime | None) -> bool:
    return due_at is not None and due_at <= schema.get_utc_now()


def watch_tables(
    jobs: JobFactories, backend: Backend, name: str | None, stop: threading.Event
) -> Iterator[Run]:
    """Validate the arguments, and return an iterator that refreshes due tables until `stop`."""
    backend.require_writable()
    with suppress(LockedError):  # a wrong path or name is an error now, but a lock may be released
        catalog.list_entries(backend)
        name = _resolve_name(backend, name)
    return _poll_tables(jobs, backend, name, stop)


def _poll_tables(
    jobs: JobFactories, backend: Backend, name: str | None, stop: threading.Event
) -> Iterator[Run]:
    """Refresh the due tables and sleep until the next is due, in a loop that `stop` ends."""
    retry_times: dict[str, datetime] = {}

    def get_next_run(entries: list[CatalogEntry], entry: CatalogEntry) -> datetime | None:
        due_at = _get_due_time(entries, entry, name)
        return due_at and max(due_at, retry_times.get(entry.name, due_at))

    def is_selected(entries: list[CatalogEntry], entry: CatalogEntry) -> bool:
        return _is_due(get_next_run(entries, entry))

    while not stop.is_set():
        delay, start_time = POLL_INTERVAL_SECONDS, time.monotonic()
        try:
            for run in _lock_and_refresh(jobs, backend, is_selected, full=False):
                if run.error:
                    retry_times[run.name] = _compute_retry_time(backend, run.name)
                yield run
            entries = _list_refreshable_entries(backend)
            for entry in entries:
                if next_run := get_next_run(entries, entry):
                    delay = min(delay, (next_run - schema.get_utc_now()).total_seconds())
        except DatabaseError as error:  # a locked or missing file may be available again soon
            yield build_failed_run(backend.label, error, start_time)
        backend.release()
        stop.wait(max(delay, MIN_POLL_INTERVAL_SECONDS))


def _compute_retry_time(backend: Backend, name: str) -> datetime:
    """Return the earlier of `RETRY_DELAY` from now and the next scheduled run of `name`."""
    now = schema.get_utc_now()
    entry = catalog.find_entry(catalog.list_entries(backend), name)
    next_run = entry and entry.compute_next_run(now)
    return min(now + RETRY_DELAY, next_run or datetime.max)
