"""One refresh of one table: it inspects the source, reads inputs, and computes and writes rows."""

import time
from dataclasses import replace
from pathlib import Path

import sqlalchemy as sa

from sqlsim.engines import Backend, fingerprints
from sqlsim.engines.writing import has_same_id_types
from sqlsim.errors import SqlsimError
from sqlsim.execution.executor import can_copy_ids
from sqlsim.execution.snapshot import SnapshotTables, open_snapshot
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.results.rows import Run, RunKind
from sqlsim.sources.lookups import select_any_row
from sqlsim.storage import migrate, schema
from sqlsim.tables import catalog, changes, entity_state, item_writer, statistics, writer
from sqlsim.tables.access import AccessScope
from sqlsim.tables.catalog import CatalogEntry, build_result_table
from sqlsim.tables.inputs import InputReader, is_listed
from sqlsim.tables.item_writer import ItemWrite
from sqlsim.tables.jobs import (
    FORMULA_INPUT,
    RATINGS_INPUT,
    JobFactories,
    JobResult,
    NeighborsJob,
    create_job,
)
from sqlsim.tables.list_update import ListUpdate
from sqlsim.tables.refresh_state import RefreshState
from sqlsim.tables.writer import TableTransaction, TableWrite

# The inputs without whose rows a table would be empty, and how an error describes that.
EMPTY_INPUT_CAUSES = frozendict(
    among="the among query returns no ids",
    ids="the ids query returns no ids",
    ratings="its source is empty",
    records="its source is empty",
)


class RefreshOperation:
    """Call `inspect_source`, then `read_inputs` if `needs_snapshot`, and then `write_table`.

    The steps are separate so that several tables can read their inputs in one transaction.
    """

    def __init__(
        self, backend: Backend, entry: CatalogEntry, *, full: bool, allow_empty: bool
    ) -> None:
        self.entry = entry
        self.previous_refreshed_at = entry.refreshed_at
        self.start_time = time.monotonic()
        self.run: Run | None = None  # set once its transaction has committed
        self._backend, self._is_forced, self._allow_empty = backend, full, allow_empty
        self._old_state = entry.state

    def inspect_source(self, jobs: JobFactories) -> None:
        """Create the job and validate the session, unless the version query shows no change."""
        backend, entry, definition = self._backend, self.entry, self.entry.definition
        self._started_at, self.start_time = schema.get_utc_now(), time.monotonic()
        self._scan = changes.InputScan({})
        self._copies: dict[str, sa.FromClause] = {}
        self._update: ListUpdate | None = None
        self._write: TableWrite | None = None
        self._is_table_intact = False
        with backend.read() as connection:
            self._stored_types = catalog.describe_managed_table(backend, connection, entry)
            if entry.export and not definition.exported_from:
                definition = replace(definition, exported_from=backend.fetch_identity(connection))
        # Read before the inputs, so that a write in between changes the next version.
        self._version_digest = changes.fetch_version_digest(backend, definition)
        self._is_unchanged = bool(
            self._version_digest
            and self._old_state
            and self._old_state.version_digest == self._version_digest
            and self._stored_types
            and not self._is_forced
        )
        if self._is_unchanged:
            return

        with log_stage("Inspect source"):
            self._job = job = create_job(jobs, backend, entry)
        self._inputs = job.build_inputs()
        self.table = build_result_table(backend, entry.table, job.columns)
        scope, queries = AccessScope(backend), definition.add_version_query(self._inputs)
        if entry.refreshed_at is None:
            definition = scope.add_session(definition, queries)
        else:
            scope.validate_session(entry.name, definition, queries)
        self.entry = replace(entry, definition=replace(definition, distance=job.is_distance))
        self._is_in_place = definition.compute == "in-place"
        # On SQLite this check is a scan, so a refresh defers it until something has changed.
        self._can_copy_ids: bool | None = None
        if self._is_in_place or not (backend.has_dynamic_types and self._has_old_digests):
            self._can_copy_ids = job.source is None or can_copy_ids(backend, job.source)
            self._is_in_place |= not self._can_copy_ids

    @property
    def needs_snapshot(self) -> bool:
        return not (self._is_unchanged or self._is_in_place)

    @property
    def needs_table_digest(self) -> bool:
        return self.needs_snapshot and self._has_old_digests

    @property
    def _has_old_digests(self) -> bool:
        """Whether the last refresh stored digests, and the table still has the right columns."""
        has_digests = self._old_state is not None and self._old_state.table_digest is not None
        return has_digests and has_same_id_types(self.table, self._stored_types)

    def read_inputs(self, reader: InputReader) -> None:
        """Find the changes, and read all that they require. `reader` must hold its snapshot."""
        self._scan = changes.scan_inputs(reader, self._job, self._inputs)
        old_state = self._old_state
        if old_state is not None and self._has_old_digests:
            self._is_table_intact = reader.fetch_table_digest(self.table) == old_state.table_digest
        if old_state is not None and self._is_table_intact and not self._is_forced:
            self._is_unchanged = self._scan.digests == old_state.input_digests
            if self._is_unchanged:
                return
            self._update = self._plan_update(reader, old_state)
        if self._update and self._update.can_read_selectively:
            self._refuse_to_empty(reader, reader.workspace, self._copies)
            self._write = self._update.compute_write(self._copies)
        if self._write is not None:
            return
        if self._can_copy_ids is None:
            source = self._job.source
            self._can_copy_ids = source is None or self._check_ids(reader, source.select_rows())
        self._is_in_place = not self._can_copy_ids
        if not self._is_in_place:
            self._copy_inputs(reader)
            self._refuse_to_empty(reader, reader.workspace, self._copies)

    def _plan_update(self, reader: InputReader, old_state: RefreshState) -> ListUpdate | None:
        """Find the changed entities, or return None if the refresh must be a full one."""
        job, (digests, scanned), workspace = self._job, self._scan, reader.workspace
        if not (
            isinstance(job, NeighborsJob)
            and job.can_update
            and scanned is not None
            and changes.are_inputs_compatible(digests, old_state.input_digests)
            and digests.get(FORMULA_INPUT) == old_state.input_digests.get(FORMULA_INPUT)
            and not workspace.fetch_rows(select_any_row(scanned, scanned.c.id.is_(None)))
        ):
            return None
        self._copy_inputs(reader, exclude=RATINGS_INPUT)
        signed = self._select_signed_fingerprints(job, scanned)
        update = ListUpdate(reader, job, self.entry.name, self.table, signed)
        if update.changed is None:
            return None
        if self._can_copy_ids is None:  # only the rows of changed entities can have new ids
            rows = job.select_raw_ratings().subquery()
            query = sa.select(rows).where(is_listed(rows.c[job.axis.entity], update.changed.ids))
            if not self._check_ids(reader, query):
                return None
        return update

    def _select_signed_fingerprints(self, job: NeighborsJob, scanned: sa.Table) -> sa.FromClause:
        ranking = job.bind_filters(self._copies)
        return entity_state.select_signed_fingerprints(scanned, ranking).subquery()

    def _check_ids(self, reader: InputReader, ratings: sa.Select[*tuple[object, ...]]) -> bool:
        """Test whether a private DuckDB can hold the user and item ids of `ratings`."""
        with reader.open_connection() as connection:
            return self._backend.can_copy_ids(connection, list(ratings.subquery().c[:2]))

    def _copy_inputs(self, reader: InputReader, exclude: str | None = None) -> None:
        for name, query in self._inputs.items():
            if name != exclude and name not in self._copies:
                self._copies[name] = reader.copy_input(name, query)

    def _refuse_to_empty(
        self, reader: InputReader, workspace: Workspace, copies: SnapshotTables
    ) -> None:
        """Raise if an empty input would empty the table, as when an upstream job is half done."""
        if self._allow_empty or not self._stored_types:
            return
        for name, cause in EMPTY_INPUT_CAUSES.items():
            if name in copies and not workspace.fetch_rows(select_any_row(copies[name])):
                with reader.open_connection() as connection:
                    has_rows = connection.scalar(select_any_row(self.table))
                if has_rows:
                    raise SqlsimError(
                        f"{self.entry.name!r} was left as it is, because {cause}. "
                        "To empty it, refresh with full=True."
                    )

    def write_table(self, reader: InputReader, directory: Path) -> Run:
        """Compute what is left to compute, and write the rows and the run in one transaction."""
        if self._is_unchanged:
            assert self._old_state is not None
            with migrate.open_migrated_transaction(self._backend) as connection:
                state = replace(self._old_state, version_digest=self._version_digest)
                run = self._record_run(connection, state, "unchanged", 0)
        elif self._is_in_place:
            run = self._build_in_place(reader, directory)
        else:
            run = self._build_in_workspace(reader)
        self.run = run
        return run

    def _build_in_place(self, reader: InputReader, directory: Path) -> Run:
        snapshot = open_snapshot(self._backend, self._inputs, in_place=True, directory=directory)
        with snapshot as (workspace, copies):
            self._refuse_to_empty(reader, workspace, copies)
            result = self._job.compute_result(workspace, copies)
            items = self._store_items(workspace, result)
            return self._commit_rows(workspace, TableWrite(result), ItemWrite(items), None)

    def _build_in_workspace(self, reader: InputReader) -> Run:
        workspace, write = reader.workspace, self._write
        if write is None and self._update is not None:
            write = self._update.compute_write(self._copies)
        if write is None:
            result = self._add_entity_states(self._job.compute_result(workspace, self._copies))
            write = TableWrite(result)
            if self._is_table_intact:
                write = writer.plan_rebuild_write(reader, self.table, result)
        old_state = self._old_state if self._is_table_intact else None
        if old_state is not None:
            write = writer.restore_row_order(reader, self.table, write, old_state.moved_list_count)
        item_write = ItemWrite(items := self._store_items(workspace, write.result))
        if items is not None and self._backend.uses_indexes:
            has_old_items = old_state is not None and self.entry.definition.has_items
            item_write = (
                has_old_items and item_writer.plan_item_write(reader, self.entry.name, items)
            ) or ItemWrite(item_writer.select_spaced_items(items))
        return self._commit_rows(workspace, write, item_write, old_state)

    def _add_entity_states(self, result: JobResult) -> JobResult:
        """Combine the summaries of a full build with the fingerprints of its scan."""
        job, scanned = self._job, self._scan.fingerprints
        if not (isinstance(job, NeighborsJob) and job.can_update and result.entity_summaries):
            return result
        assert scanned is not None
        signed = self._select_signed_fingerprints(job, scanned)
        states = entity_state.join_states(signed, *result.entity_summaries)
        return replace(result, fingerprints=states.subquery())

    def _store_items(self, workspace: Workspace, result: JobResult) -> sa.Table | None:
        """Store the item statistics of `result`, if their ids survive a round trip through text."""
        item_type = self._job.item_type
        is_portable = item_type is not None and item_type.kind in statistics.PORTABLE_ID_TYPES
        if result.item_statistics is None or self._can_copy_ids is False or not is_portable:
            return None
        return workspace.store_stage("Compute item statistics", "items", result.item_statistics)

    def _commit_rows(
        self,
        workspace: Workspace,
        write: TableWrite,
        items: ItemWrite,
        old_state: RefreshState | None,
    ) -> Run:
        """Write the lists, their metadata and the run in one transaction."""
        backend, result, name = self._backend, write.result, self.entry.name
        if not write.keeps_items:
            has_items = items.rows is not None
            scale = result.rating_scale if has_items else None
            definition = replace(self.entry.definition, has_items=has_items, scale=scale)
            self.entry = replace(self.entry, definition=definition)
        state = RefreshState({}, None, result.entity_count, self._version_digest)
        backend.release()
        with (
            log_stage("Write transaction"),
            workspace.open_target_transaction(backend) as connection,
        ):
            migrate.upgrade_schema(backend, connection)
            transaction = TableTransaction(workspace, backend, connection)
            stored_types = catalog.describe_managed_table(backend, connection, self.entry)
            if write.list_ids is None:
                transaction.replace_all_lists(self.table, stored_types, result.rows)
                if not self._is_in_place:
                    digest = fingerprints.compute_digest(connection, sa.select(self.table))
                    state = replace(state, input_digests=self._scan.digests, table_digest=digest)
            else:
                assert old_state is not None
                assert old_state.table_digest is not None
                difference = transaction.replace_lists(self.table, result.rows, write.list_ids)
                state = replace(
                    state,
                    input_digests=self._scan.digests,
                    table_digest=(old_state.table_digest + difference)
                    % fingerprints.DIGEST_MODULUS,
                    moved_list_count=old_state.moved_list_count + len(write.list_ids),
                )
            transaction.replace_metadata(
                schema.fingerprints, name, result.fingerprints, write.state_ids
            )
            if not write.keeps_items:
                transaction.replace_metadata(schema.items, name, *items)
            if write.recomputed_count is None:
                return self._record_run(connection, state, "full", result.entity_count)
            return self._record_run(connection, state, "incremental", write.recomputed_count)

    def _record_run(
        self, connection: sa.Connection, state: RefreshState, kind: RunKind, recomputed_count: int
    ) -> Run:
        """Save the catalog entry with `state`, and add the run to its history."""
        entry = replace(self.entry, refreshed_at=self._started_at, digest=state.to_json())
        catalog.save_entry(connection, entry)
        started_at, seconds = (
            catalog.attach_utc(self._started_at),
            time.monotonic() - self.start_time,
        )
        run = Run(entry.name, started_at, seconds, kind, recomputed_count, state.entity_count)
        catalog.insert_run(connection, run)
        return run
