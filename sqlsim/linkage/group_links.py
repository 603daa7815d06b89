"""The links that hold each group together: its maximum spanning tree, and the weakest of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import sqlalchemy as sa

from sqlsim.engines.writing import iter_row_chunks
from sqlsim.execution.connected_components import DisjointSet
from sqlsim.execution.top_k import compute_top_k
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.ranking import RankingConfig
from sqlsim.records import batch, gower_search
from sqlsim.records.field_index import store_field_index
from sqlsim.records.field_tables import prepare_field_tables
from sqlsim.records.sources import RecordSource

type Link = Sequence[Any]  # two ids and their score


def build_spanning_trees(
    group_ids: Mapping[Any, Any], links: Iterable[Link]
) -> tuple[dict[Any, tuple[Any, float]], dict[Any, float]]:
    """Return each id's (parent id, score), and each group's weakest link, by Kruskal's algorithm.

    `links` must be ordered best first. A tree's root is its `group_id`, which has no parent.
    """
    indexes = {row_id: index for index, row_id in enumerate(group_ids)}
    components = DisjointSet()

    def are_connected(*ids: object) -> bool:
        return len({components.find_root(indexes[row_id]) for row_id in ids}) == 1

    neighbors: dict[Any, list[tuple[Any, float]]] = defaultdict(list)
    weakest_links = {}
    for left_id, right_id, score in links:
        is_in_group = left_id in group_ids and group_ids[left_id] == group_ids.get(right_id)
        if is_in_group and not are_connected(left_id, right_id):
            components.add_edges([(indexes[left_id], indexes[right_id])])
            neighbors[left_id].append((right_id, score))
            neighbors[right_id].append((left_id, score))
            weakest_links[group_ids[left_id]] = score
    parents = {}
    pending_ids = [*weakest_links]
    while pending_ids:
        parent_id = pending_ids.pop()
        for row_id, score in neighbors.pop(parent_id, ()):
            if row_id in neighbors:
                parents[row_id] = parent_id, score
                pending_ids.append(row_id)
    return parents, weakest_links


def fetch_threshold_links(
    source: RecordSource,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    within: Sequence[str],
    workspace: Workspace,
    member_ids: Iterable[Any],
) -> Iterator[Link]:
    """Score the members of a `groups` result again, and yield their links, the best first."""
    rows = batch.load_record_table(workspace, source, within, 0)
    row_id, *cells = (column for column in rows.table.c if column is not rows.entity)
    members = workspace.create_table("members", {"id": row_id.type}, zip(member_ids))
    # Two copies of a row give the score of all its copies, whose pairs would be quadratic.
    first_id = sa.func.min(row_id).over(partition_by=cells).label("first_id")
    ordinal = sa.func.row_number().over(partition_by=cells, order_by=row_id).label("ordinal")
    copies = workspace.create_table_as(
        "copies", sa.select(row_id, first_id, ordinal).where(row_id.in_(sa.select(members)))
    )
    scored_ids = sa.select(copies.c.id).where(copies.c.ordinal <= 2)
    ranking = replace(ranking, ids=scored_ids, among=scored_ids)
    if source.features.kind == "fields":
        index = store_field_index(workspace, prepare_field_tables(workspace, [rows]))
        lists = gower_search.compute_lists(workspace, index, scoring, ranking)
    else:
        vectors = batch.compute_vectors(workspace, [rows._replace(entity=row_id)], scoring)
        ranking = replace(ranking, k=max(workspace.count_rows(members), 1))
        lists = compute_top_k(workspace, vectors, scoring, ranking).rows
    scored_links = sa.select(lists.c.id, lists.c.neighbor_id, lists.c.score)
    # Each further copy gets the best link of the first one.
    best_links = scored_links.where(lists.c.rank == 1).subquery().c
    copy_links = sa.select(copies.c.id, best_links.neighbor_id, best_links.score).where(
        best_links.id == copies.c.first_id, copies.c.ordinal > 2
    )
    links = sa.union_all(scored_links, copy_links).subquery()
    score_order = links.c.score if scoring.metric.distance else links.c.score.desc()
    query = sa.select(links).order_by(score_order, links.c.id, links.c.neighbor_id)
    return chain.from_iterable(iter_row_chunks(workspace.connection, query))
