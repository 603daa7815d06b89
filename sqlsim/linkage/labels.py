"""Pairs that a user has marked as the same or different.

A label table has the columns (left_id, right_id, is_match), with ids of the input tables' types.
"""

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.linkage.preparation import RecordTable
from sqlsim.query.cte import Query


def store_record_labels(
    workspace: Workspace, labels: sa.FromClause, left: RecordTable, right: RecordTable
) -> sa.Table:
    """Store distinct (left_record, right_record, label).

    Labels of ids that are absent are ignored, so that one label table serves every batch.
    """
    left_rows, right_rows = (table.select_member_records().subquery().c for table in (left, right))
    pair: list[Expression] = [left_rows.record, right_rows.record]
    conditions = [
        left_rows.id == labels.c.left_id,
        right_rows.id == labels.c.right_id,
        labels.c.is_match.is_not(None),
    ]
    if left is right:
        conditions.append(pair[0] != pair[1])
        pair = [sa.func.least(*pair), sa.func.greatest(*pair)]
    ids = [sa.func.min_by(side, labels.c.left_id) for side in (labels.c.left_id, labels.c.right_id)]
    conflicts = sa.select(*ids).where(*conditions).group_by(*pair)
    conflicts = conflicts.having(sa.func.count(labels.c.is_match.distinct()) > 1)
    if conflict := workspace.fetch_first_row(conflicts.order_by(*ids)):
        raise SqlsimError(
            f"labels marks ids {conflict[0]!r} and {conflict[1]!r} as both the same and different. "
            "Remove one of the labels."
        )
    columns = (
        pair[0].label("left_record"),
        pair[1].label("right_record"),
        labels.c.is_match.label("label"),
    )
    return workspace.create_table_as("labels", sa.select(*columns).where(*conditions).distinct())


def validate_unique_matches(workspace: Workspace, labels: sa.FromClause, one_to_one: bool) -> None:
    """Reject labels that give a row of a link several matches."""
    sides = [
        ("left", labels.c.left_id, labels.c.right_id),
        ("right", labels.c.right_id, labels.c.left_id),
    ]
    for side, row_id, match_id in sides[: 1 + one_to_one]:
        repeated = sa.select(row_id, sa.func.min(match_id), sa.func.max(match_id)).where(
            labels.c.is_match
        )
        repeated = repeated.group_by(row_id).having(sa.func.count(match_id.distinct()) > 1)
        if row := workspace.fetch_first_row(repeated.order_by(row_id)):
            raise SqlsimError(
                f"labels matches {side} id {row[0]!r} with both {row[1]!r} and {row[2]!r}, but a "
                "row has at most one match. Remove one of the labels."
            )


def select_labelled_pairs(candidates: Query, record_labels: sa.Table | None) -> Query:
    """Select (left_record, right_record, label) for the candidates and the labelled pairs."""
    pairs = candidates.subquery()
    unlabelled = sa.select(pairs, sa.cast(sa.null(), sa.Boolean).label("label"))
    if record_labels is None:
        return unlabelled
    is_labelled = sa.tuple_(*pairs.c).in_(
        sa.select(record_labels.c.left_record, record_labels.c.right_record)
    )
    return sa.select(
        sa.union_all(unlabelled.where(~is_labelled), sa.select(record_labels)).subquery()
    )
