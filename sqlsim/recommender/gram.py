"""Gathers, for each item, the co-occurrence counts among that item and its candidates.

These are submatrices of the Gram matrix G = XᵀX of the binary ratings X. All of them together form
one block-diagonal matrix, whose rows and columns are *slots*: one for each (target, member).
"""

from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.execution.blocks import (
    Block,
    CostEstimate,
    bind_block_bound,
    is_in_block,
    plan_parallel_row_blocks,
)
from sqlsim.execution.id_encoding import build_degrees, build_dense_index, map_ids, sum_degrees
from sqlsim.execution.stages import log_stage
from sqlsim.execution.top_k import prepare_vectors
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import bytewise, double
from sqlsim.metrics import SimilarityConfig, find_metric
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.source import ITEMS

ENTRY_COLUMNS = frozendict(row_slot=sa.Integer, column_slot=sa.Integer, overlap=sa.Integer)


class GramMatrix(NamedTuple):
    """The block-diagonal matrix, as tables in a workspace.

    `items` is the dictionary (id, number, frequency), most popular first. `members` is (slot,
    target, member, user_count): the items of each target's block, of which the target is one.
    `entries` is (row_slot, column_slot, overlap), with each nonzero pair off the diagonal once.
    """

    items: sa.Table
    members: sa.Table
    entries: sa.Table


def compute_gram_matrix(
    workspace: Workspace,
    ratings: sa.FromClause,
    candidates: sa.FromClause,
    max_frequency: int | None,
) -> GramMatrix:
    """Count the shared users within each item's `candidates` (id, neighbor_id)."""
    scoring = SimilarityConfig(find_metric("dot"), weighting="binary", max_frequency=max_frequency)
    with log_stage("Count co-occurrences") as stage, workspace.open_table_scope() as retained:
        vectors = prepare_vectors(workspace, ratings, ITEMS, scoring)
        items = _store_dictionary(workspace, vectors.c.entity)
        users = _store_dictionary(workspace, vectors.c.feature)
        encoded = map_ids(vectors, {"entity": items, "feature": users}).subquery()
        query = sa.select(encoded.c.entity, encoded.c.feature).order_by(encoded.c.entity)
        vectors = workspace.create_table_as("binary_vectors", query, ["entity"], ["feature"])
        members = workspace.create_table_as(
            "members", _select_members(candidates, items), ["target"]
        )
        entries = workspace.create_table("gram_entries", ENTRY_COLUMNS)
        # Sorted like the vectors, so that a block skips the rows before its range.
        query = sa.select(members.c.slot, members.c.target, members.c.member).order_by("member")
        sorted_members = workspace.create_table_as("sorted_members", query, ["member"], ["target"])
        query = _select_block_entries(vectors, sorted_members)
        blocks = _plan_blocks(workspace, vectors, workspace.count_rows(items))
        workspace.insert_blocks("Counting co-occurrences", entries, query, blocks)
        stage.row_count = workspace.count_rows(entries) if stage.is_logged else None
        retained += [items, members, entries]
    return GramMatrix(items, members, entries)


def _store_dictionary(workspace: Workspace, id: sa.ColumnElement[object]) -> sa.Table:
    """Store (id, number, frequency) for the column `id`, numbered from the most frequent."""
    frequency = sa.func.count()
    number = build_dense_index([frequency.desc(), bytewise(id)])
    query = sa.select(id.label("id"), number.label("number"), frequency.label("frequency"))
    return workspace.create_table_as("dictionary", query.group_by(id), ["id"], ["number"])


def _select_members(candidates: sa.FromClause, items: sa.Table) -> Query:
    """Select (slot, target, member, user_count), where each target's slots are consecutive."""
    pairs = sa.union_all(
        sa.select(candidates.c.id, candidates.c.neighbor_id),
        sa.select(items.c.id, items.c.id.label("neighbor_id")),
    ).subquery()
    target, member = items.alias(), items.alias()
    return sa.select(
        build_dense_index([target.c.number, member.c.number]).label("slot"),
        target.c.number.label("target"),
        member.c.number.label("member"),
        member.c.frequency.label("user_count"),
    ).where(target.c.id == pairs.c.id, member.c.id == pairs.c.neighbor_id)


def _select_block_entries(vectors: sa.Table, members: sa.Table) -> Query:
    """Select the entries whose more popular item is in the block. Small join sides come last."""
    ctes, first = CTEBuilder(), bind_block_bound("first")
    left, right = vectors.alias(), vectors.alias()
    # DuckDB sums a constant several times faster than it counts rows in a dense block.
    overlap = sa.func.sum(double(1)).label("overlap")
    query = (
        sa.select(left.c.entity.label("left_item"), right.c.entity.label("right_item"), overlap)
        .join_from(right, left, right.c.feature == left.c.feature)
        .where(is_in_block(left.c.entity), right.c.entity > first)
        .group_by(right.c.entity, left.c.entity)
    )
    overlaps = ctes.add_cte("overlaps", query)
    left, right = members.alias(), members.alias()
    query = (
        sa.select(
            left.c.member.label("left_item"),
            right.c.member.label("right_item"),
            left.c.slot.label("row_slot"),
            right.c.slot.label("column_slot"),
        )
        .join_from(right, left, right.c.target == left.c.target)
        .where(is_in_block(left.c.member), right.c.member > first, right.c.member > left.c.member)
    )
    slot_pairs = ctes.add_cte("slot_pairs", query)
    is_same_pair = sa.and_(
        overlaps.c.left_item == slot_pairs.c.left_item,
        overlaps.c.right_item == slot_pairs.c.right_item,
    )
    query = sa.select(
        slot_pairs.c.row_slot, slot_pairs.c.column_slot, sa.cast(overlaps.c.overlap, sa.Integer)
    )
    return ctes.build_query(query.join_from(slot_pairs, overlaps, is_same_pair))


def _plan_blocks(workspace: Workspace, vectors: sa.Table, item_count: int) -> list[Block]:
    """Split the items into ranges whose co-occurrence counts fit in memory."""
    query = sum_degrees(vectors, "entity", "feature", build_degrees(vectors, "feature"))
    estimates = (
        CostEstimate(item, min(joined_rows, item_count), joined_rows)
        for item, joined_rows in workspace.fetch_rows(query)
    )
    return plan_parallel_row_blocks(estimates, item_count, workspace.planner_config)
