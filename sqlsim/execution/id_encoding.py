"""Encodes ids as dense integer indexes, so that a block is a range, and decodes them again.

A *dictionary* is a table with one row for each id and its index. `encode_ids` orders the indexes by
id, which preserves tie-breaks. `assign_entity_indexes` orders them by popularity, which makes dense
blocks, and keeps the id order as `position`. `map_ids` translates through either, both ways.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from sqlsim.execution.blocks import TILE_SIZE
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, bytewise, double
from sqlsim.query.attributes import build_attribute_lookup
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import ATTRIBUTE_RULES, RankingConfig


def build_dense_index(order_by: Expression | Sequence[Expression], start: int = 0) -> Expression:
    """Build a window that numbers the rows consecutively from `start`."""
    return sa.cast(sa.func.row_number().over(order_by=order_by) + (start - 1), sa.Integer)


def encode_ids(workspace: Workspace, id: Expression) -> sa.Table:
    """Store the dictionary (id, number) of the distinct values of the column `id`, in id order."""
    number = build_dense_index(bytewise(id))
    query = sa.select(id.label("id"), number.label("number")).group_by(id)
    return workspace.create_table_as("ids", query, ["id"], ["number"])


def assign_entity_indexes(entities: sa.FromClause, start: int = 0) -> Query:
    """Select `entities` as a dictionary (id, entity, ...), longest vector first, from `start`.

    `entities` has the columns of `select_entity_statistics`.
    """
    index = build_dense_index([entities.c.length.desc(), entities.c.position], start)
    return select_with_columns(entities, entity=index, id=entities.c.entity)


def map_ids(
    rows: sa.FromClause,
    dictionaries: Mapping[str, sa.FromClause],
    source: str = "id",
    target: str = "number",
    *,
    drop_unknown: bool = False,
) -> Query:
    """Translate the columns of `rows` that are keys of `dictionaries`, from `source` to `target`.

    `source` and `target` are columns of each dictionary. A value that it lacks becomes NULL, or
    with `drop_unknown` removes its row.
    """
    joined, columns = rows, {}
    for name, table in dictionaries.items():
        dictionary = table.alias()
        is_entry = dictionary.c[source] == rows.c[name]
        joined = joined.join(dictionary, is_entry, isouter=not drop_unknown)
        columns[name] = dictionary.c[target]
    return select_with_columns(rows, **columns).select_from(joined)


def decode_pairs(rows: sa.FromClause, dictionary: sa.FromClause, index_column: str) -> Query:
    """Select `rows` with ids for the indexes in their columns `id` and `neighbor_id`."""
    dictionaries = {"id": dictionary, "neighbor_id": dictionary}
    return map_ids(rows, dictionaries, index_column, "id", drop_unknown=True)


def encode_vectors(
    vectors: sa.FromClause, entities: sa.FromClause, features: sa.FromClause
) -> Query:
    """Select the vectors of `entities` with indexes for ids, ordered by tile and feature."""
    return (
        sa.select(entities.c.entity, features.c.number.label("feature"), vectors.c.value)
        .join_from(vectors, entities, entities.c.id == vectors.c.entity)
        .join(features, features.c.feature == vectors.c.feature)
        .order_by(entities.c.entity - entities.c.entity % TILE_SIZE, features.c.number)
    )


def encode_ranking(
    workspace: Workspace, ranking: RankingConfig, dictionary: sa.FromClause
) -> RankingConfig:
    """Return `ranking` with its filters and rules stored over the numbers of `dictionary`."""

    def store_filter(ctes: CTEBuilder, query: Query) -> Query:
        return sa.select(workspace.create_table_as("filter", ctes.build_query(query), ["number"]))

    changes: dict[str, Any] = {"exclude": None}
    numbers, id = sa.select(dictionary.c.number), dictionary.c.id
    if ranking.among is not None or ranking.exclude is not None:
        ctes = CTEBuilder()
        is_allowed = ranking.build_candidate_predicate(ctes, id)
        changes["among"] = store_filter(ctes, numbers.where(is_allowed))
    if ranking.ids is not None:
        ctes = CTEBuilder()
        is_requested = ranking.build_entity_predicate(ctes, id)
        changes["ids"] = store_filter(ctes, numbers.where(is_requested))
    for name in ATTRIBUTE_RULES:
        if (attribute := getattr(ranking, name)) is not None:
            ctes = CTEBuilder()
            value = build_attribute_lookup(ctes, attribute, id).label("value")
            changes[name] = store_filter(ctes, numbers.add_columns(value))
    return replace(ranking, **changes)


def build_degrees(rows: sa.FromClause, by: str) -> sa.FromClause:
    """Build (key, load): each value of the column `by`, and the number of `rows` that have it."""
    row_count = sa.func.count().label("load")
    return sa.select(rows.c[by].label("key"), row_count).group_by(rows.c[by]).subquery()


def sum_degrees(rows: sa.FromClause, by: str, via: str, degrees: sa.FromClause) -> Query:
    """Select (key, load): for each value of `by`, the sum of the `degrees` of its `via` values."""
    total = double(sa.func.sum(degrees.c.load)).label("load")
    query = sa.select(rows.c[by].label("key"), total).group_by(rows.c[by])
    return query.join_from(rows, degrees, degrees.c.key == rows.c[via])
