"""Chooses the rows of `sqlsim_items` to rewrite, on the engines where each row updates indexes.

One new rating can shift the popularity rank of thousands of items. So `place` is a sort key with
gaps, and an item that moves gets a key between those of its new neighbours.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.functions import Expression, bytewise
from sqlsim.query.cte import Query, select_with_columns
from sqlsim.storage import schema
from sqlsim.tables.definition import TEXT_ID_TYPE
from sqlsim.tables.inputs import InputReader, fetch_listable_ids

SORT_KEY_GAP = 2**20
MAX_MOVED_SHARE = 0.25  # of the items, beyond which all are numbered and written again


class ItemWrite(NamedTuple):
    """The `rows` to insert, after deleting those of `ids`, or all of the table's if it is None."""

    rows: sa.FromClause | None
    ids: list[str] | None = None


def plan_item_write(reader: InputReader, name: str, items: sa.Table) -> ItemWrite | None:
    """Compare `items`, whose keys are dense, with the stored rows of the table `name`.

    Return None if all must be written.
    """
    workspace, stored = reader.workspace, schema.items
    query = sa.select(*stored.c["id", "place", "bias", "trend"]).where(stored.c.name == name)
    old_items = reader.copy_rows("stored_items", query)
    is_same = sa.and_(
        old_items.c.id == items.c.id,
        sa.func.sign(old_items.c.place) == sa.func.sign(items.c.place),
        *(old_items.c[key].is_not_distinct_from(items.c.get(key)) for key in ("bias", "trend")),
    )
    old_sort_key = sa.func.abs(old_items.c.place)
    in_new_order = sa.func.list(old_sort_key).aggregate_order_by(sa.func.abs(items.c.place))
    query = sa.select(in_new_order).outerjoin_from(items, old_items, is_same)
    old_sort_keys = workspace.fetch_scalar(query) or []
    new_sort_keys = assign_sort_keys(old_sort_keys)
    if new_sort_keys is None or len(new_sort_keys) > MAX_MOVED_SHARE * len(old_sort_keys):
        return None
    types = {"rank": sa.BigInteger, "place": sa.BigInteger}
    moves = workspace.create_table("item_moves", types, new_sort_keys.items())
    query = select_with_columns(items, place=moves.c.place * sa.func.sign(items.c.place))
    moved_items = query.where(moves.c.rank == sa.func.abs(items.c.place)).subquery()
    removed_ids = sa.select(old_items.c.id).where(old_items.c.id.not_in(sa.select(items.c.id)))
    (id,) = sa.union_all(sa.select(moved_items.c.id), removed_ids).subquery().c
    ids = fetch_listable_ids(workspace, sa.select(sa.type_coerce(id, TEXT_ID_TYPE)))
    return None if ids is None else ItemWrite(moved_items, ids)


def select_sort_keys_by_count(counts: sa.FromClause) -> Query:
    """Select (id as text, place) like `select_item_statistics`, from (id, count, is_allowed)."""
    id, rating_count, is_allowed = counts.c
    rank: Expression = sa.func.row_number().over(order_by=[rating_count.desc(), bytewise(id)])
    sort_key = rank * sa.case((is_allowed, 1), else_=-1)
    return sa.select(sa.cast(id, sa.Text).label("id"), sort_key.label("place"))


def select_spaced_items(items: sa.FromClause) -> sa.FromClause:
    """Select `items` with `SORT_KEY_GAP` between their dense keys."""
    sort_key = sa.cast(items.c.place, sa.BigInteger) * SORT_KEY_GAP
    return select_with_columns(items, place=sort_key).subquery()


def assign_sort_keys(old_sort_keys: Sequence[int | None]) -> Mapping[int, int] | None:
    """Assign keys to as few items as possible, so that all keys increase with the rank.

    `old_sort_keys` has each item's reusable key or None, in order of rank. Return the new keys by
    rank from 1, or None if a gap is too small.
    """
    new_sort_keys: dict[int, int] = {}
    previous_index, previous_sort_key = -1, 0
    for index in (*_find_increasing_subsequence(old_sort_keys), len(old_sort_keys)):
        distance = index - previous_index
        is_end = index == len(old_sort_keys)
        sort_key = previous_sort_key + distance * SORT_KEY_GAP if is_end else old_sort_keys[index]
        assert sort_key is not None
        if distance > 1:
            if (gap := (sort_key - previous_sort_key) // distance) == 0:
                return None
            for offset in range(1, distance):
                new_sort_keys[previous_index + offset + 1] = previous_sort_key + offset * gap
        previous_index, previous_sort_key = index, sort_key
    return new_sort_keys


def _find_increasing_subsequence(values: Sequence[int | None]) -> list[int]:
    """Return the indexes of a longest strictly increasing subsequence, by patience sorting."""
    tail_values: list[int] = []
    tail_indexes: list[int] = []
    predecessors = [-1] * len(values)
    for index, value in enumerate(values):
        if value is None:
            continue
        length = bisect_left(tail_values, value)
        predecessors[index] = tail_indexes[length - 1] if length else -1
        if length == len(tail_values):
            tail_values.append(value)
            tail_indexes.append(index)
        else:
            tail_values[length], tail_indexes[length] = value, index
    indexes, index = [], tail_indexes[-1] if tail_indexes else -1
    while index >= 0:
        indexes.append(index)
        index = predecessors[index]
    return indexes[::-1]
