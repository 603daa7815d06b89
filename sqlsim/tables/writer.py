"""Writes the result of a refresh into the user's database, touching only the lists that differ."""

from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend, fingerprints
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.query.cte import Query
from sqlsim.query.types import ColumnType
from sqlsim.tables.catalog import select_in_rank_order
from sqlsim.tables.inputs import InputReader, fetch_listable_ids, is_listed
from sqlsim.tables.jobs import JobResult

MAX_REWRITTEN_SHARE = 0.5  # of the lists, beyond which replacing the whole table is quicker
SAMPLE_LIST_COUNT = 100
MIN_UNSORTED_LIST_COUNT = 5_000  # fewer are scanned in no time, in any order


@dataclass(frozen=True)
class TableWrite:
    """The rows to write. Without ids, `result` replaces all of the lists, or all of the states."""

    result: JobResult
    list_ids: list[Any] | None = None  # whose lists are replaced by theirs in `result`, if any
    state_ids: list[str] | None = None  # whose rows in `sqlsim_fingerprints` are replaced
    recomputed_count: int | None = None  # None after a full computation
    keeps_items: bool = False  # whether the rows in `sqlsim_items` are still valid


def select_differing_ids(old_lists: sa.FromClause, new_lists: sa.FromClause) -> Query:
    """Select the ids whose rows differ between two tables of lists, or that only one has."""
    is_same_rank = (old_lists.c[0] == new_lists.c[0]) & (old_lists.c.rank == new_lists.c.rank)
    differences = (
        old.is_distinct_from(new) for old, new in zip(old_lists.c, new_lists.c, strict=True)
    )
    query = sa.select(sa.func.coalesce(old_lists.c[0], new_lists.c[0]).label("id")).distinct()
    return query.join_from(old_lists, new_lists, is_same_rank, full=True).where(
        sa.or_(*differences)
    )


def plan_rebuild_write(reader: InputReader, table: sa.Table, result: JobResult) -> TableWrite:
    """Compare a full `result` with the stored `table`, unless a sample shows that most differ."""
    workspace, key = reader.workspace, result.rows.c[0]
    if result.entity_count > 10 * SAMPLE_LIST_COUNT:
        sample = sa.select(key).where(result.rows.c.rank == 1).order_by(sa.func.hash(key))
        sample_ids = fetch_listable_ids(workspace, sample.limit(SAMPLE_LIST_COUNT))
        if not sample_ids:
            return TableWrite(result)
        query = sa.select(table).where(is_listed(table.c[0], sample_ids))
        old_sample = reader.copy_rows("sampled_lists", query)
        new_sample = sa.select(result.rows).where(is_listed(key, sample_ids)).subquery()
        differing_ids = select_differing_ids(old_sample, new_sample).subquery()
        if workspace.count_rows(differing_ids) > MAX_REWRITTEN_SHARE * len(sample_ids):
            return TableWrite(result)
    old_lists = reader.copy_rows("stored_lists", sa.select(table))
    ids = fetch_listable_ids(workspace, select_differing_ids(old_lists, result.rows))
    if ids is None or len(ids) > MAX_REWRITTEN_SHARE * result.entity_count:
        return TableWrite(result)
    return TableWrite(result, ids)


def restore_row_order(
    reader: InputReader, table: sa.Table, write: TableWrite, moved_list_count: int
) -> TableWrite:
    """Extend `write` to all lists if too many would be out of order on a column store.

    Such an engine appends rewritten lists, but finds a list quickly only among sorted rows.
    """
    if write.list_ids is None or reader.backend.uses_indexes:
        return write
    limit = max(MIN_UNSORTED_LIST_COUNT, MAX_REWRITTEN_SHARE * write.result.entity_count)
    if moved_list_count + len(write.list_ids) <= limit:
        return write
    query = sa.select(table).where(~is_listed(table.c[0], write.list_ids))
    rows = reader.copy_rows("stored_lists", query)
    reader.workspace.insert_from(rows, _select_lists(write.result.rows, write.list_ids))
    return replace(write, result=replace(write.result, rows=rows), list_ids=None)


def _select_lists(rows: sa.FromClause, ids: list[Any]) -> Query:
    return select_in_rank_order(rows).where(is_listed(rows.c[0], ids))


class TableTransaction:
    """Copies rows from `workspace` into `backend`, within the transaction of `connection`."""

    def __init__(self, workspace: Workspace, backend: Backend, connection: sa.Connection) -> None:
        self.workspace, self.backend, self.connection = workspace, backend, connection

    def replace_all_lists(
        self, table: sa.Table, stored_types: dict[str, ColumnType] | None, rows: sa.FromClause
    ) -> None:
        """Give `table`, which has the column types `stored_types` if it exists, only `rows`."""
        with log_stage("Write all lists") as stage:
            if stage.is_logged:
                stage.row_count = self.workspace.count_rows(rows)
            self.backend.replace_rows(
                self.connection,
                table,
                stored_types,
                rows,
                lambda: self._insert_rows(table, select_in_rank_order(rows)),
            )

    def replace_lists(self, table: sa.Table, rows: sa.FromClause, ids: list[Any]) -> int:
        """Replace the lists of `ids` by theirs in `rows`, and return the change in the digest."""
        is_replaced = is_listed(table.c[0], ids)
        replaced_lists = sa.select(table).where(is_replaced)
        with log_stage("Write differing lists") as stage:
            stage.row_count = 0
            if not ids:
                return 0
            new_lists = _select_lists(rows, ids)
            old_digest = fingerprints.compute_digest(self.connection, replaced_lists)
            self.connection.execute(sa.delete(table).where(is_replaced))
            self._insert_rows(table, new_lists)
            if stage.is_logged:
                stage.row_count = self.workspace.count_rows(new_lists.subquery())
            return fingerprints.compute_digest(self.connection, replaced_lists) - old_digest

    def replace_metadata(
        self, table: sa.Table, name: str, rows: sa.FromClause | None, ids: list[str] | None = None
    ) -> None:
        """Replace the rows of the materialized table `name` in one of sqlsim's own tables.

        With `ids`, only those are deleted. A column that `rows` lacks is NULL.
        """
        with log_stage(f"Write {table.name}") as stage:
            delete = sa.delete(table).where(table.c.name == name)
            self.connection.execute(
                delete if ids is None else delete.where(is_listed(table.c.id, ids))
            )
            if rows is None:
                return
            values = {"name": sa.literal(name, sa.Text), **dict(rows.c.items())}
            columns = (
                values.get(column.name, sa.cast(sa.null(), column.type)).label(column.name)
                for column in table.c
            )
            self._insert_rows(table, sa.select(*columns))
            if stage.is_logged:
                stage.row_count = self.workspace.count_rows(rows)

    def _insert_rows(self, table: sa.Table, query: Query) -> None:
        self.workspace.copy_to(self.backend, self.connection, table, query)
