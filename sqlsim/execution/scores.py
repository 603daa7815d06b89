"""Computes scores without ranking them: all the scores of a few entities, or of a list of pairs."""

from collections.abc import Callable, Iterator

import sqlalchemy as sa

from sqlsim.execution.block_scorer import BlockScorer, select_swapped_pairs
from sqlsim.execution.blocks import Block
from sqlsim.execution.id_encoding import assign_entity_indexes, decode_pairs, encode_ids, map_ids
from sqlsim.execution.planner import EncodedVectors, plan_pair_list, plan_unsorted_join
from sqlsim.execution.plans import JoinPlan, prepare_block_statements
from sqlsim.execution.stages import log_stage
from sqlsim.execution.vector_statistics import (
    fetch_tiles,
    select_entity_statistics,
    select_feature_statistics,
)
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder, Query, build_insert

type BlockSelector = Callable[[CTEBuilder, sa.FromClause], Query]  # applied to one block's rows


def compute_entity_scores(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    ids: Query,
    totals: sa.FromClause | None = None,
    *,
    bidirectional: bool = False,
    select_rows: BlockSelector | None = None,
) -> sa.Table:
    """Store (id, neighbor_id, score, overlap) for each of `ids` against every other entity.

    Pairs without a score are omitted. `vectors` is scanned, but never copied or sorted. `totals`
    may supply the rows of `pairs.select_entity_totals`. With `bidirectional`, which requires
    `scoring.is_reversible`, the result also has every other entity against each of `ids`.
    `select_rows` filters each block's scores before they are stored, and keeps their columns.
    """
    assert scoring.is_reversible or not bidirectional
    result = _create_score_table(workspace, vectors)
    with workspace.open_table_scope():
        if totals is None:
            totals = _store_totals(workspace, vectors, scoring)
        left = _encode_left_entities(workspace, vectors, scoring, ids)
        plan = plan_unsorted_join(workspace, left, vectors, workspace.count_rows(totals), scoring)
        entity_totals = pairs.EntityTotals(
            totals, totals, _fetch_feature_count(workspace, vectors, scoring)
        )

        def add_reversed_pairs(ctes: CTEBuilder, rows: sa.FromClause) -> sa.FromClause:
            """Add the reverse of each pair of `rows`, unless the join yields that itself."""
            is_right_only = rows.c.neighbor_id.not_in(sa.select(left.entities.c.id))
            reversed_pairs = select_swapped_pairs(rows).where(is_right_only)
            return ctes.add_cte("both_directions", sa.union_all(sa.select(rows), reversed_pairs))

        def select_scores(ctes: CTEBuilder, pair_sums: sa.FromClause) -> Query:
            decoded_sums = map_ids(pair_sums, {"id": left.entities}, "entity", "id")
            pair_sums = ctes.add_cte("decoded_sums", decoded_sums)
            if bidirectional and not scoring.metric.symmetric:
                pair_sums = add_reversed_pairs(ctes, pair_sums)
            query = _select_defined_scores(ctes, pair_sums, scoring, entity_totals)
            is_other = query.selected_columns.id != query.selected_columns.neighbor_id
            scores = ctes.add_cte("defined_scores", query.where(is_other))
            if bidirectional and scoring.metric.symmetric:
                scores = add_reversed_pairs(ctes, scores)
            return select_rows(ctes, scores) if select_rows else sa.select(scores)

        _insert_scores(workspace, plan, result, select_scores)
    return result


def compute_pair_scores(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    pair_list: sa.FromClause,
) -> sa.Table:
    """Store (id, neighbor_id, score, overlap) for each distinct (id, neighbor_id) of `pair_list`.

    Pairs that have an unknown id, share no feature or have no score are omitted.
    """
    result = _create_score_table(workspace, vectors)
    with workspace.open_table_scope():
        dictionary = encode_ids(workspace, vectors.c.entity)
        encoded = BlockScorer.store_vectors(workspace, map_ids(vectors, {"entity": dictionary}))
        distinct_pairs = sa.select(*pair_list.c["id", "neighbor_id"]).distinct().subquery()
        dictionaries = {"id": dictionary, "neighbor_id": dictionary}
        query = map_ids(distinct_pairs, dictionaries, drop_unknown=True)
        query = query.order_by(query.selected_columns.id)
        encoded_pairs = workspace.create_table_as("pairs", query, ["id"])
        totals = _store_totals(workspace, encoded, scoring)
        entity_totals = pairs.EntityTotals(
            totals, totals, _fetch_feature_count(workspace, encoded, scoring)
        )

        def select_scores(ctes: CTEBuilder, pair_sums: sa.FromClause) -> Query:
            scores = _select_defined_scores(ctes, pair_sums, scoring, entity_totals)
            return decode_pairs(ctes.add_cte("defined_scores", scores), dictionary, "number")

        plan = plan_pair_list(workspace, encoded, scoring, encoded_pairs)
        _insert_scores(workspace, plan, result, select_scores)
    return result


def _encode_left_entities(
    workspace: Workspace, vectors: sa.FromClause, scoring: SimilarityConfig, ids: Query
) -> EncodedVectors:
    """Store the vectors of `ids`, with indexes for the entities and with the original features."""
    query = sa.select(vectors).where(vectors.c.entity.in_(ids))
    left_vectors = workspace.store_stage("Select vectors", "selected_vectors", query)
    is_shared = vectors.c.feature.in_(sa.select(left_vectors.c.feature))
    features = select_feature_statistics(vectors).where(is_shared).subquery()
    statistics = select_entity_statistics(left_vectors, features, scoring).subquery()
    entities = workspace.create_table_as(
        "left_entities", assign_entity_indexes(statistics), ["entity"], ["id"]
    )
    query = map_ids(left_vectors, {"entity": entities}, "id", "entity")
    encoded = workspace.create_table_as("left_vectors", query, ["feature"])
    tiles = fetch_tiles(workspace, entities, scoring.effective_min_overlap)
    return EncodedVectors(entities, encoded, tiles)


def _create_score_table(workspace: Workspace, vectors: sa.FromClause) -> sa.Table:
    """Create an empty (id, neighbor_id, score, overlap) with the id type of `vectors`."""
    query = sa.select(
        vectors.c.entity.label("id"),
        vectors.c.entity.label("neighbor_id"),
        sa.cast(sa.null(), sa.Double).label("score"),
        sa.cast(sa.null(), sa.BigInteger).label("overlap"),
    )
    return workspace.create_table_as("scores", query.limit(0))


def _store_totals(
    workspace: Workspace, vectors: sa.FromClause, scoring: SimilarityConfig
) -> sa.Table:
    query = pairs.select_entity_totals(vectors, scoring.sums)
    return workspace.create_table_as("totals", query, ["entity"])


def _fetch_feature_count(
    workspace: Workspace, vectors: sa.FromClause, scoring: SimilarityConfig
) -> int:
    """Count the distinct features of `vectors`, or return 0 if the formula does not use that."""
    if not scoring.sums.counts_features:
        return 0
    return int(workspace.fetch_scalar(sa.select(pairs.build_feature_count(vectors))))


def _select_defined_scores(
    ctes: CTEBuilder,
    pair_sums: sa.FromClause,
    scoring: SimilarityConfig,
    totals: pairs.EntityTotals,
) -> Query:
    """Apply the formula to `pair_sums`, and select the scores that are not NULL."""
    statistics = pairs.join_entity_totals(ctes, pair_sums, scoring.sums, totals)
    scores = pairs.apply_formula(ctes, statistics, scoring)
    return sa.select(scores).where(scores.c.score.is_not(None))


def _insert_scores(
    workspace: Workspace, plan: JoinPlan, table: sa.Table, select_scores: BlockSelector
) -> None:
    """Run `plan`, and insert the rows that `select_scores` makes of each block into `table`."""
    inserts = {}
    for in_lanes in plan.lane_modes:
        ctes = CTEBuilder()
        ctes.reserve_names(plan.right_vectors)
        query = select_scores(ctes, plan.build_pair_sums(ctes, in_lanes=in_lanes))
        inserts[in_lanes] = build_insert(table, ctes.build_query(query))

    def process_blocks(worker: Workspace, blocks: Iterator[Block]) -> None:
        execute_block = prepare_block_statements(worker, inserts)
        for block in blocks:
            execute_block(block)

    with log_stage("Score pairs") as stage:
        plan.run_blocks(workspace, process_blocks)
        if stage.is_logged:
            stage.row_count = workspace.count_rows(table)
