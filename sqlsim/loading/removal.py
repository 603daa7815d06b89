"""Deletes loaded ratings, and the labels of ids that are left without any."""

from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.loading.options import to_list
from sqlsim.query.attributes import select_ids
from sqlsim.query.cte import CTEBuilder, Query, encode_json_rows
from sqlsim.query.source import ITEMS, USERS, Axis
from sqlsim.results.reports import RemovalReport
from sqlsim.sources.dataset import Dataset
from sqlsim.storage import migrate, schema


def remove_ratings(
    dataset: Dataset, ratings: object, user: object = None, item: object = None
) -> RemovalReport:
    """Delete the (user, item) pairs in `ratings`, or the ratings that match `user` and `item`."""
    dataset.backend.require_feature("load")
    dataset.backend.require_writable()
    if (ratings is None) == (user is None and item is None):
        raise SqlsimError("remove() needs either (user, item) pairs, or user=, item= or both.")
    dataset.reinspect_source()
    table = schema.ratings
    requested_ids = {USERS: user, ITEMS: item}
    if ratings is not None:
        pairs = [to_list(pair) for pair in to_list(ratings)]
        if any(len(pair) < 2 for pair in pairs):
            raise SqlsimError("remove() takes a list of (user, item) pairs, or user= or item=.")
        requested_ids = {USERS: [pair[0] for pair in pairs], ITEMS: [pair[1] for pair in pairs]}
    ids = {
        axis: to_list(axis_ids) for axis, axis_ids in requested_ids.items() if axis_ids is not None
    }
    label_only_ids: list[str] = []
    if len(ids) == 1:
        ((side, side_ids),) = ids.items()
        ids[side], label_only_ids = _split_label_only_ids(dataset, side, side_ids)
    if any(ids.values()):
        dataset.require_loaded_source("remove")
    ids = {
        axis: dataset.resolve_ids(axis, axis_ids) if axis_ids else []
        for axis, axis_ids in ids.items()
    }
    # Pairs are matched as tuples, whereas `user` and `item` are independent predicates.
    axis_groups = [[*ids]] if ratings is not None else [[axis] for axis in ids]
    predicates = [
        sa.tuple_(*(table.c[axis.entity] for axis in axes)).in_(
            _select_id_tuples(dataset, axes, ids)
        )
        for axes in axis_groups
    ]
    with migrate.open_migrated_transaction(dataset.backend) as connection:
        label_count = (
            _delete_labels(connection, side, _select_text_ids(label_only_ids))
            if label_only_ids
            else 0
        )
        if dataset.options.table is not None:
            return RemovalReport(0, label_count)
        count_query = sa.select(sa.func.count()).select_from(table).where(*predicates)
        rating_count = connection.scalar(count_query) or 0
        if ratings is not None or len(ids) == 2:
            _validate_pairs_exist(
                connection, dataset, ids, rating_count, is_paired=ratings is not None
            )
        connection.execute(sa.delete(table).where(*predicates))
        label_count += sum(
            _delete_orphaned_labels(connection, dataset, axis, ids[axis]) for axis in ids
        )
    return RemovalReport(rating_count, label_count)


def _split_label_only_ids(
    dataset: Dataset, axis: Axis, ids: list[Any]
) -> tuple[list[Any], list[str]]:
    """Split `ids` into (all others, those that have a label but no ratings, as text)."""
    unknown_ids = [
        id
        for id, stored_id in zip(ids, dataset.find_ids(axis, ids), strict=True)
        if stored_id is None
    ]
    id_type = dataset.source.get_id_type(axis)
    id_variants = {
        id: {str(id), *map(str, filter(None, id_type.get_id_variants(id)))} for id in unknown_ids
    }
    labels = dataset.fetch_labels(
        axis, (text for variants in id_variants.values() for text in variants)
    )
    return [id for id in ids if labels.keys().isdisjoint(id_variants.get(id, ()))], list(labels)


def _select_text_ids(ids: list[str]) -> Query:
    builder = CTEBuilder()
    return builder.build_query(select_ids(builder, "ids", tuple(ids), sa.Text()))


def _select_id_tuples(dataset: Dataset, axes: list[Axis], ids: dict[Axis, list[Any]]) -> Query:
    """Select the `ids` of `axes`, zipped into rows with one column for each axis."""
    builder = CTEBuilder()
    types = {axis.entity: dataset.source.get_id_type(axis) for axis in axes}
    json_rows = encode_json_rows(zip(*(ids[axis] for axis in axes), strict=True))
    return builder.build_query(
        sa.select(builder.add_json_rows("requested_ids", types, sa.literal(json_rows)))
    )


def _validate_pairs_exist(
    connection: sa.Connection,
    dataset: Dataset,
    ids: dict[Axis, list[Any]],
    rating_count: int,
    is_paired: bool,
) -> None:
    """Raise if a requested pair has no rating, as for an unknown id.

    `rating_count` is the number of matching ratings. Unless `is_paired`, one is enough.
    """
    requested_pairs = list(zip(ids[USERS], ids[ITEMS], strict=False))
    if rating_count >= (len({*requested_pairs}) if is_paired else min(len(requested_pairs), 1)):
        return
    key = (schema.ratings.c.user_id, schema.ratings.c.item_id)
    if is_paired:
        query = sa.select(*key).where(sa.tuple_(*key).in_(_select_id_tuples(dataset, [*ids], ids)))
        rated_pairs = {tuple(row) for row in connection.execute(query)}
        requested_pairs = [pair for pair in requested_pairs if pair not in rated_pairs]
    user, item = requested_pairs[0]
    raise SqlsimError(f"User {user!r} has not rated item {item!r}. Nothing was removed.")


def _delete_orphaned_labels(
    connection: sa.Connection, dataset: Dataset, axis: Axis, ids: list[Any]
) -> int:
    """Delete the labels of those `ids` that have no ratings, and return their count."""
    id_column = _select_id_tuples(dataset, [axis], {axis: ids}).subquery().c[0]
    is_unrated = ~sa.exists().where(schema.ratings.c[axis.entity] == id_column)
    return _delete_labels(
        connection, axis, sa.select(sa.cast(id_column, sa.Text)).where(is_unrated)
    )


def _delete_labels(connection: sa.Connection, axis: Axis, ids: Query) -> int:
    """Delete the labels of the ids that the query `ids` selects, and return their count."""
    labels = schema.labels
    predicates = (labels.c.side == axis.name, labels.c.id.in_(ids))
    label_count = connection.scalar(sa.select(sa.func.count()).where(*predicates)) or 0
    connection.execute(sa.delete(labels).where(*predicates))
    return label_count
