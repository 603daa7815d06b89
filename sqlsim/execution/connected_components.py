"""Finds groups: the connected components of the pairs whose score reaches a threshold."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import sqlalchemy as sa

from sqlsim.execution.blocks import Block
from sqlsim.execution.candidates import CandidateQueryBuilder
from sqlsim.execution.duplicates import select_duplicate_vectors
from sqlsim.execution.id_encoding import assign_entity_indexes
from sqlsim.execution.planner import JoinPlanner
from sqlsim.execution.plans import JoinPlan, prepare_block_statements
from sqlsim.execution.stages import log_stage
from sqlsim.execution.vector_statistics import analyze_vectors
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import bytewise
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import Query
from sqlsim.query.ranking import RankingConfig


def compute_components(
    workspace: Workspace, vectors: sa.FromClause, scoring: SimilarityConfig, ranking: RankingConfig
) -> sa.Table:
    """Store (id, group_id) for each entity with a link. `group_id` is the group's smallest id."""
    ranking = replace(ranking, k=None)
    duplicates, vectors = _separate_duplicates(workspace, vectors)
    statistics = analyze_vectors(workspace, vectors, scoring, ranking)
    entities = workspace.create_table_as(
        "indexed_entities", assign_entity_indexes(statistics.entities), ["entity"], ["id"]
    )
    planner = JoinPlanner(workspace, statistics, scoring)
    encoded = planner.encode_vectors(entities)
    plan = planner.plan_join(
        encoded, encoded, bidirectional=scoring.metric.symmetric, min_score=ranking.min_score
    )
    queries = CandidateQueryBuilder(
        scoring, ranking, entities, statistics.entity_count, statistics.feature_count
    )
    roots = workspace.create_table(
        "roots", {"entity": sa.Integer, "root": sa.Integer}, _find_roots(workspace, plan, queries)
    )
    linked = sa.select(entities.c.id, roots.c.root).where(roots.c.entity == entities.c.entity).cte()
    # Each duplicate belongs to the component of its representative.
    linked_duplicates = sa.select(duplicates.c.entity, linked.c.root).where(
        duplicates.c.representative == linked.c.id
    )
    members = sa.union_all(sa.select(linked), linked_duplicates).subquery()
    group_id = sa.func.first_value(members.c.id, type_=members.c.id.type).over(
        partition_by=members.c.root, order_by=bytewise(members.c.id)
    )
    return workspace.create_table_as("groups", sa.select(members.c.id, group_id.label("group_id")))


def select_group_members(groups: sa.FromClause, ids: Query | None) -> Query:
    """Select `groups` in order, with a singleton group for each of `ids` that is in no group."""
    if ids is not None:
        (id,) = ids.subquery().c
        singletons = sa.select(id, id.label("group_id")).where(id.not_in(sa.select(groups.c.id)))
        groups = sa.union_all(sa.select(groups), singletons).subquery()
    return sa.select(groups).order_by(bytewise(groups.c.group_id), bytewise(groups.c.id))


def _separate_duplicates(
    workspace: Workspace, vectors: sa.FromClause
) -> tuple[sa.Table, sa.FromClause]:
    """Return (entity, representative) for the third and later copies of a vector, and the others.

    Two copies suffice to learn whether they link, and joining all would take quadratic time.
    """
    copies = select_duplicate_vectors(vectors).subquery()
    query = sa.select(copies.c.entity, copies.c.representative).where(copies.c.ordinal > 2)
    duplicates = workspace.create_table_as("duplicates", query)
    if not workspace.count_rows(duplicates):
        return duplicates, vectors
    query = sa.select(vectors).where(vectors.c.entity.not_in(sa.select(duplicates.c.entity)))
    return duplicates, workspace.create_table_as("distinct_vectors", query)


def _find_roots(
    workspace: Workspace, plan: JoinPlan, queries: CandidateQueryBuilder
) -> list[tuple[int, int]]:
    """Run `plan`, and return (entity index, root of its component) for each linked entity."""
    edge_queries = {
        in_lanes: queries.select_block_edges(plan, in_lanes=in_lanes)
        for in_lanes in plan.lane_modes
    }
    worker_components: list[DisjointSet] = []

    def process_blocks(worker: Workspace, blocks: Iterator[Block]) -> None:
        components = DisjointSet()
        worker_components.append(components)
        execute_block = prepare_block_statements(worker, edge_queries)
        for block in blocks:
            components.add_edges(execute_block(block).all())

    with log_stage("Link entities") as stage:
        plan.run_blocks(workspace, process_blocks)
        roots = DisjointSet.merge_sets(worker_components).list_roots()
        stage.row_count = len(roots)
    return roots


class DisjointSet:
    """A union-find structure over integers."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    @classmethod
    def merge_sets(cls, parts: Iterable[DisjointSet]) -> DisjointSet:
        """Return the structure that has the edges of all `parts`."""
        merged = cls()
        for part in parts:
            merged.add_edges(part.list_roots())
        return merged

    def add_edges(self, edges: Iterable[Sequence[int]]) -> None:
        """Merge the sets of the two elements of each edge."""
        for left, right in edges:
            self._parents[self.find_root(left)] = self.find_root(right)

    def list_roots(self) -> list[tuple[int, int]]:
        """Return (element, root of its set) for every element."""
        return [(element, self.find_root(element)) for element in self._parents]

    def find_root(self, element: int) -> int:
        parents = self._parents
        while (parent := parents.setdefault(element, element)) != element:
            parents[element] = parents[parent]  # path halving
            element = parents[element]
        return element
