"""Chooses at most one match for each left row."""

from collections import Counter
from collections.abc import Iterator

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, bytewise
from sqlsim.linkage.preparation import RecordTable
from sqlsim.query.cte import Query


def build_pair_order(pairs: sa.FromClause) -> list[Expression]:
    """Sort keys that put the best pair first, and leave no tie."""
    best_first = pairs.c.label.is_(True).desc(), pairs.c.probability.desc(), pairs.c.weight.desc()
    return [*best_first, pairs.c.left_record, pairs.c.right_record]


def select_best_matches(links: sa.FromClause, left: RecordTable, right: RecordTable) -> Query:
    """Select (id, match_id, probability). Of identical right rows, the smallest id is the match."""
    rank = sa.func.row_number().over(
        partition_by=links.c.left_record, order_by=build_pair_order(links)
    )
    ranked = sa.select(links, rank.label("rank")).subquery()
    left_rows, right_rows = (
        left.select_member_records().subquery(),
        _select_copies(right).subquery(),
    )
    return sa.select(left_rows.c.id, right_rows.c.id.label("match_id"), ranked.c.probability).where(
        ranked.c.rank == 1,
        left_rows.c.record == ranked.c.left_record,
        right_rows.c.record == ranked.c.right_record,
        right_rows.c.copy_index == 0,
    )


def select_one_to_one_matches(
    workspace: Workspace, links: sa.FromClause, left: RecordTable, right: RecordTable
) -> Query:
    """Select (id, match_id, probability), taking pairs greedily so that no row is used twice."""
    left_records, right_records = left.records.alias().c, right.records.alias().c
    ordered = sa.select(
        links.c.left_record,
        links.c.right_record,
        left_records.copy_count,
        right_records.copy_count,
        links.c.probability,
    ).where(
        left_records.record == links.c.left_record, right_records.record == links.c.right_record
    )
    rows = workspace.fetch_rows(ordered.order_by(*build_pair_order(links)))

    def assign_copies() -> Iterator[tuple[int, int, int, int, float]]:
        left_used, right_used = Counter[int](), Counter[int]()
        for left_record, right_record, left_count, right_count, probability in rows:
            while left_used[left_record] < left_count and right_used[right_record] < right_count:
                yield (
                    left_record,
                    left_used[left_record],
                    right_record,
                    right_used[right_record],
                    probability,
                )
                left_used[left_record] += 1
                right_used[right_record] += 1

    types = dict.fromkeys(("left_record", "left_copy", "right_record", "right_copy"), sa.Integer)
    assigned = workspace.create_table(
        "assigned", {**types, "probability": sa.Double}, assign_copies()
    ).c
    left_rows, right_rows = _select_copies(left).subquery().c, _select_copies(right).subquery().c
    return sa.select(left_rows.id, right_rows.id.label("match_id"), assigned.probability).where(
        left_rows.record == assigned.left_record,
        left_rows.copy_index == assigned.left_copy,
        right_rows.record == assigned.right_record,
        right_rows.copy_index == assigned.right_copy,
    )


def _select_copies(table: RecordTable) -> Query:
    """Select (id, record, copy_index), numbering the identical rows of a record in id order."""
    members = table.select_member_records().subquery()
    rank = sa.func.row_number().over(partition_by=members.c.record, order_by=bytewise(members.c.id))
    return sa.select(members, (rank - 1).label("copy_index"))
