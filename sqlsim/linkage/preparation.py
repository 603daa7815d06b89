"""Turns an input table into records: its distinct rows, in normal form.

Records are numbered in the order of a hash of their values. Every later tie is broken by that
number, so no result depends on the order of the rows or on their ids.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.types import ColumnType
from sqlsim.records.field_types import Field, build_normal_form

UNSIGNED_BIGINT = ColumnType("UBIGINT", int)


@dataclass(frozen=True)
class InputTable:
    """Columns of one workspace table. `columns` holds one text column for each of `fields`."""

    id: Expression
    fields: Sequence[Field]
    columns: Sequence[Expression]
    within: Expression | None = None
    normalize: Callable[[Field, Expression], Expression] = build_normal_form


@dataclass(frozen=True)
class RecordTable:
    """`records` has one row for each distinct input row, and `members` maps ids to them.

    records: (record, fingerprint, copy_count, partition, value_0, value_1, …)
    members: (id, fingerprint)
    """

    fields: Sequence[Field]
    records: sa.Table
    members: sa.Table
    record_count: int
    is_partitioned: bool

    def select_member_records(self) -> Query:
        """Select (id, record)."""
        return sa.select(self.members.c.id, self.records.c.record).where(
            self.members.c.fingerprint == self.records.c.fingerprint
        )


def store_records(
    workspace: Workspace, table: InputTable, labelled_ids: Query | None = None
) -> RecordTable:
    """Normalise `table` and merge its identical rows, except those with `labelled_ids`.

    A row whose `within` is NULL is compared with no other, as in an SQL join.
    """
    values = [
        table.normalize(field, column).label(f"value_{index}")
        for index, (field, column) in enumerate(zip(table.fields, table.columns, strict=True))
    ]
    partition = sa.literal("") if table.within is None else sa.cast(table.within, sa.Text)
    ctes = CTEBuilder()
    # Stored, or the filter below would be pushed down and normalise every value again.
    normalized = ctes.add_cte(
        "normalized",
        sa.select(table.id.label("id"), partition.label("partition"), *values),
        materialized=True,
    )
    row_id, *content = normalized.c
    is_comparable: Expression = normalized.c.partition.is_not(None)
    is_comparable &= sa.or_(*(value.is_not(None) for value in content[1:]))
    parts: list[Expression] = [sa.func.coalesce(sa.cast(column, sa.Text), "") for column in content]
    if labelled_ids is not None:
        is_comparable |= row_id.in_(labelled_ids)
        parts.append(sa.case((row_id.in_(labelled_ids), sa.cast(row_id, sa.Text))))
    # Saved models refer to fingerprints, and DuckDB's own hash() may change between releases.
    fingerprint = sa.func.md5_number_lower(
        sa.func.concat_ws("\x1e", *parts), type_=UNSIGNED_BIGINT
    ).label("fingerprint")
    with workspace.open_table_scope() as retained_tables:
        rows = workspace.create_table_as(
            "normalized_rows",
            ctes.build_query(sa.select(normalized, fingerprint).where(is_comparable)),
        )
        members = workspace.create_table_as("members", sa.select(rows.c.id, rows.c.fingerprint))
        copy_count = sa.cast(sa.func.count(), sa.Integer).label("copy_count")
        distinct = sa.select(rows.c.fingerprint, copy_count, *(rows.c[c.name] for c in content))
        distinct_rows = distinct.group_by(*list(rows.c)[1:]).subquery()
        record = sa.cast(
            sa.func.row_number().over(order_by=distinct_rows.c.fingerprint), sa.Integer
        )
        records = workspace.create_table_as(
            "records", sa.select(record.label("record"), distinct_rows)
        )
        retained_tables += members, records
    return RecordTable(
        table.fields, records, members, workspace.count_rows(records), table.within is not None
    )
