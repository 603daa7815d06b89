"""Exact searches by Gower's similarity, which score every pair, one block of rows at a time."""

from collections.abc import Iterator
from dataclasses import replace

import sqlalchemy as sa

from sqlsim.execution.block_scorer import NEIGHBOR_COLUMNS
from sqlsim.execution.blocks import (
    MAX_ENTITY_INDEX,
    Block,
    CostEstimate,
    is_in_block,
    plan_row_blocks,
)
from sqlsim.execution.connected_components import DisjointSet
from sqlsim.execution.matching import match_classes
from sqlsim.execution.stages import log_plan, log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, bytewise
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import (
    RankingConfig,
    build_score_predicate,
    round_score,
    select_top_k_with_threshold,
)
from sqlsim.records import gower
from sqlsim.records.field_index import FieldIndex, FieldRows

BYTES_PER_PAIR = 600  # a block's cosines, sums and ranking, with room for the index itself


def filter_candidates(ctes: CTEBuilder, index: FieldIndex, ranking: RankingConfig) -> FieldRows:
    """Add the rows that `among` and `exclude` allow to be neighbours."""
    if ranking.among is None and ranking.exclude is None:
        return index.rows
    is_candidate = ranking.build_candidate_predicate(ctes, index.rows.values.c.id)
    return gower.filter_rows(ctes, index.rows, is_candidate)


def select_lists(
    index: FieldIndex,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    *conditions: Expression,
    floors: sa.FromClause | None = None,
) -> Query:
    """Select (id, neighbor_id, rank, score, overlap) for the `ranking.ids` that meet `conditions`.

    `floors` has (entity, floor): the lowest rounded score at which each neighbour is listed.
    """
    ctes = ranking.create_cte_builder()
    is_requested = ranking.build_entity_predicate(ctes, index.rows.values.c.id)
    left = gower.filter_rows(ctes, index.rows, is_requested, *conditions)
    scores = gower.build_scores(ctes, index, scoring, left, filter_candidates(ctes, index, ranking))
    query = sa.select(scores).where(
        scores.c.id != scores.c.neighbor_id, scores.c.score.is_not(None)
    )
    if floors is not None:
        reaches_floor = round_score(scores.c.score, scoring.metric.angular) >= floors.c.floor
        query = query.where(floors.c.entity == scores.c.neighbor_id, reaches_floor)
    candidates = ctes.add_cte("candidates", query)
    return ctes.build_query(select_top_k_with_threshold(ctes, candidates, scoring.metric, ranking))


def _plan_blocks(workspace: Workspace, index: FieldIndex, ranking: RankingConfig) -> list[Block]:
    """Cut the entities of `ranking.ids` into ranges whose pairs fit in a worker's memory."""
    ctes, values = ranking.create_cte_builder(), index.rows.values
    partition_sizes = ctes.add_cte(
        "partition_sizes",
        sa.select(values.c.partition, sa.func.count().label("row_count"))
        .where(ranking.build_candidate_predicate(ctes, values.c.id))
        .group_by(values.c.partition),
    )
    query = sa.select(values.c.entity, partition_sizes.c.row_count).where(
        values.c.partition == partition_sizes.c.partition,
        ranking.build_entity_predicate(ctes, values.c.id),
    )
    estimates = (
        CostEstimate(entity, pair_count, pair_count)
        for entity, pair_count in workspace.fetch_rows(ctes.build_query(query))
    )
    config = workspace.planner_config
    memory_bytes = workspace.backend.get_worker_memory(workspace.connection)
    capacity = int(min(config.max_sparse_groups, memory_bytes / BYTES_PER_PAIR))
    blocks = plan_row_blocks(estimates, MAX_ENTITY_INDEX, capacity, config)
    log_plan(
        "field blocks",
        joined_rows=sum(block.cost for block in blocks),
        groupings=(block.grouping for block in blocks),
    )
    return blocks


def compute_lists(
    workspace: Workspace,
    index: FieldIndex,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    floors: sa.FromClause | None = None,
) -> sa.Table:
    """Store the rows of `select_lists` for all `ranking.ids`."""
    scoring = gower.resolve_min_overlap(scoring, len(index.fields))
    values = index.rows.values
    types = {**NEIGHBOR_COLUMNS, "id": values.c.id.type, "neighbor_id": values.c.id.type}
    with log_stage("Compare fields") as stage:
        lists = workspace.create_table("lists", types)
        query = select_lists(index, scoring, ranking, is_in_block(values.c.entity), floors=floors)
        workspace.insert_blocks("Comparing", lists, query, _plan_blocks(workspace, index, ranking))
        if stage.is_logged:
            stage.row_count = workspace.count_rows(lists)
    return lists


def count_requested_rows(workspace: Workspace, index: FieldIndex, ranking: RankingConfig) -> int:
    """Count the rows whose lists `ranking` requests."""
    ctes, values = ranking.create_cte_builder(), index.rows.values
    query = sa.select(values.c.id).where(ranking.build_entity_predicate(ctes, values.c.id))
    return workspace.count_rows(ctes.build_query(query).subquery())


def _store_classes(workspace: Workspace, index: FieldIndex, *conditions: Expression) -> sa.Table:
    """Store (entity, id, representative, ordinal), where equal rows have one `representative`.

    It is their smallest entity. Scoring only that avoids quadratic work on a repeated row.
    """
    entity, id, *content = index.rows.values.c
    representative = sa.func.min(entity).over(partition_by=content)
    ordinal = sa.func.row_number().over(partition_by=content, order_by=entity)
    query = sa.select(entity, id, representative.label("representative"), ordinal.label("ordinal"))
    return workspace.create_table_as("classes", query.where(*conditions))


def compute_matches(
    workspace: Workspace,
    index: FieldIndex,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    one_to_one: bool,
) -> sa.Table:
    """Store (id, neighbor_id, rank, score, overlap) in entity numbers, for two tables."""
    is_right = index.rows.values.c.entity < workspace.count_rows(index.tables[1].table)
    left, right = (_store_classes(workspace, index, side) for side in (~is_right, is_right))
    if one_to_one:

        def search_lists(ranking: RankingConfig, floors: sa.Table | None) -> sa.Table:
            return compute_lists(workspace, index, scoring, ranking, floors)

        return match_classes(workspace, left, right, scoring, ranking, search_lists)
    # Ties go to the smaller entity, so only the first k of a right class can be listed.
    candidates = sa.select(right.c.entity)
    if ranking.k is not None:
        candidates = candidates.where(right.c.ordinal <= ranking.k)
    representatives = sa.select(left.c.entity).where(left.c.ordinal == 1)
    ranking = replace(ranking, ids=representatives, among=candidates)
    lists = compute_lists(workspace, index, scoring, ranking)
    expanded = select_with_columns(lists, id=left.c.entity)
    return workspace.create_table_as("matches", expanded.where(left.c.representative == lists.c.id))


def compute_components(
    workspace: Workspace, index: FieldIndex, scoring: SimilarityConfig, ranking: RankingConfig
) -> sa.Table:
    """Store (id, group_id) for each row with a link. `group_id` is the group's smallest id."""
    scoring = gower.resolve_min_overlap(scoring, len(index.fields))
    classes = _store_classes(workspace, index)
    # From here on, an id is an entity number, which `DisjointSet` needs.
    values = index.rows.values
    entity_values = select_with_columns(values, id=values.c.entity).subquery()
    index = replace(index, rows=index.rows._replace(values=entity_values))
    representatives = sa.select(classes.c.entity).where(classes.c.ordinal == 1)
    ranking = replace(ranking, ids=representatives, among=representatives)

    ctes = ranking.create_cte_builder()
    is_representative = entity_values.c.entity.in_(representatives)
    left = gower.filter_rows(
        ctes, index.rows, is_representative, is_in_block(entity_values.c.entity)
    )
    right = gower.filter_rows(ctes, index.rows, is_representative)
    scores = gower.build_scores(ctes, index, scoring, left, right, is_triangular=True)
    # A row's score with itself tells whether it is linked to its duplicates.
    has_duplicates = scores.c.id.in_(
        sa.select(classes.c.representative).where(classes.c.ordinal == 2)
    )
    edges = sa.select(scores.c.id, scores.c.neighbor_id).where(
        build_score_predicate(scoring.metric, scores.c.score, ranking.min_score),
        (scores.c.id != scores.c.neighbor_id) | has_duplicates,
    )
    root_rows = _find_roots(
        workspace, ctes.build_query(edges), _plan_blocks(workspace, index, ranking)
    )
    roots = workspace.create_table("roots", {"entity": sa.Integer, "root": sa.Integer}, root_rows)
    group_id = sa.func.first_value(classes.c.id, type_=classes.c.id.type).over(
        partition_by=roots.c.root, order_by=bytewise(classes.c.id)
    )
    members = sa.select(classes.c.id, group_id.label("group_id"))
    return workspace.create_table_as(
        "groups", members.where(classes.c.representative == roots.c.entity)
    )


def _find_roots(workspace: Workspace, edges: Query, blocks: list[Block]) -> list[tuple[int, int]]:
    """Run `edges` for each block, and return (entity, root of its component)."""
    worker_components: list[DisjointSet] = []

    def process_blocks(worker: Workspace, queue: Iterator[Block]) -> None:
        components = DisjointSet()
        worker_components.append(components)
        execute_block = worker.backend.prepare_statement(worker.connection, edges)
        for block in queue:
            components.add_edges(execute_block(block.range_parameters).all())

    with log_stage("Link records") as stage:
        workspace.run_blocks("Comparing", blocks, process_blocks)
        roots = DisjointSet.merge_sets(worker_components).list_roots()
        stage.row_count = len(roots)
    return roots
