"""Chooses the cheapest plan for a join, from the statistics of its vectors."""

from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.execution import blocks, id_encoding, lanes, packing, prefix_filter
from sqlsim.execution.blocks import MAX_ENTITY_INDEX, BlockCosts, CostEstimate, Tile
from sqlsim.execution.plans import (
    AggregationStrategy,
    ArrayPlan,
    BlockedJoinPlan,
    JoinPlan,
    PairListPlan,
    PrefixFilterPlan,
    SingleStatementPlan,
    UnsortedJoinPlan,
)
from sqlsim.execution.vector_statistics import VectorStatistics, fetch_entity_summary, fetch_tiles
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import arrays, pairs
from sqlsim.query.ranking import RankingConfig

MIN_UNPRUNED_K = 50  # from which maintaining thresholds may cost more than it saves
MAX_UNPRUNED_ROWS_PER_RESULT = 20  # joined rows for each result row, up to which it does
PAIR_LIST_BLOCK_ROWS = 4_000_000  # joined rows in a block of listed pairs, whose groups are few


class EncodedVectors(NamedTuple):
    """One side of a join: a dictionary of entities, their stored vectors and their tiles."""

    entities: sa.FromClause
    vectors: sa.FromClause
    tiles: list[Tile]


def plan_single_statement(
    workspace: Workspace, vectors: sa.FromClause, scoring: SimilarityConfig, ranking: RankingConfig
) -> SingleStatementPlan | None:
    """Return the single-statement plan, or None if the requested entities join too many rows."""
    max_rows = workspace.planner_config.max_single_statement_rows
    ctes = ranking.create_cte_builder()
    ctes.reserve_names(vectors)
    query = sa.select(vectors.c.entity, vectors.c.feature)
    if ranking.ids is None:
        # Each row joins at least itself, so a large input need not be read to its end.
        query = query.limit(max_rows + 1)
    rows = query.subquery()
    is_requested = ranking.build_entity_predicate(ctes, rows.c.entity)
    feature_rows = double(sa.func.count()) * sa.func.count(sa.case((is_requested, rows.c.entity)))
    features = sa.select(feature_rows.label("joined_rows")).group_by(rows.c.feature).subquery()
    total_rows = sa.select(sa.func.sum(features.c.joined_rows))
    joined_rows = int(workspace.fetch_scalar(ctes.build_query(total_rows)) or 0)
    if joined_rows > max_rows:
        return None
    requested_entities = sa.select(sa.func.count(rows.c.entity.distinct())).where(is_requested)
    entity_count = workspace.fetch_scalar(ctes.build_query(requested_entities))
    return SingleStatementPlan(vectors, scoring, joined_rows, entity_count)


def is_pruning_ineffective(
    workspace: Workspace,
    statistics: VectorStatistics,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
) -> bool:
    """Test whether the lists are so long that ranking every pair is cheaper than pruning."""
    if ranking.ids is not None or ranking.min_score is not None or ranking.k < MIN_UNPRUNED_K:
        return False
    result_rows = statistics.entity_count * min(ranking.k, statistics.entity_count)
    min_rows = workspace.planner_config.min_optimized_join_rows
    max_rows = MAX_UNPRUNED_ROWS_PER_RESULT * result_rows
    is_in_range = min_rows <= statistics.join_cardinality <= max_rows
    return is_in_range and scoring.sums.is_product and workspace.is_private


def can_join_bidirectionally(workspace: Workspace, scoring: SimilarityConfig) -> bool:
    """Test whether a top-k search can sum each pair once for both of its entities."""
    return scoring.is_reversible and workspace.is_private


class JoinPlanner:
    """Plans joins between subsets of the entities in `statistics`."""

    def __init__(
        self, workspace: Workspace, statistics: VectorStatistics, scoring: SimilarityConfig
    ) -> None:
        self._workspace, self._statistics, self._scoring = workspace, statistics, scoring
        self._config = workspace.planner_config
        self._aggregation = AggregationStrategy()
        join_cardinality = statistics.join_cardinality
        is_dense = join_cardinality == statistics.entity_count**2 * statistics.feature_count
        is_large = workspace.is_private and join_cardinality >= self._config.min_optimized_join_rows
        self._uses_arrays = is_dense and is_large and arrays.can_sum(scoring.sums)
        if not self._uses_arrays:
            self._aggregation = _choose_aggregation(
                workspace, statistics.vectors, scoring, statistics.max_length, can_pack=is_large
            )

    def encode_vectors(self, entities: sa.FromClause) -> EncodedVectors:
        """Store the vectors of `entities`, which has the rows of `assign_entity_indexes`."""
        statistics, scoring = self._statistics, self._scoring
        query = id_encoding.encode_vectors(statistics.vectors, entities, statistics.features)
        if self._uses_arrays:
            entity_arrays = arrays.aggregate_into_arrays(
                query.order_by(None).subquery(), subtract_minimum=scoring.metric.shift_invariant
            )
            query = arrays.add_array_totals(entity_arrays.subquery()).order_by("entity")
        vectors = self._workspace.store_stage(
            "Encode vectors", "vectors", query, ["entity"], ["feature", "entity", "value"]
        )
        tiles = fetch_tiles(self._workspace, entities, scoring.effective_min_overlap)
        return EncodedVectors(entities, vectors, tiles)

    def plan_join(
        self,
        left: EncodedVectors,
        right: EncodedVectors,
        *,
        bidirectional: bool,
        min_score: float | None,
    ) -> JoinPlan:
        """Return the cheapest plan that sums at least the pairs which reach `min_score`.

        That is arrays, a prefix filter or a blocked join. Costing a prefix filter runs it.
        """
        workspace, scoring, config = self._workspace, self._scoring, self._config
        inputs = scoring, self._aggregation, left.vectors, right.vectors
        if self._uses_arrays:
            array_blocks = blocks.plan_array_blocks(
                left.tiles, right.tiles, bidirectional=bidirectional
            )
            return ArrayPlan(*inputs, array_blocks, bidirectional)
        costs = _get_block_costs(
            workspace, scoring, self._aggregation, self._statistics.feature_count
        )
        pair_blocks = blocks.plan_pair_blocks(
            left.tiles, right.tiles, costs, config, bidirectional=bidirectional
        )
        plan = BlockedJoinPlan(*inputs, pair_blocks, bidirectional)
        min_cosine = prefix_filter.compute_min_cosine(scoring, min_score, plan.joined_rows, config)
        # The prefix filter yields unordered pairs within one table, and ordered pairs between two.
        if min_cosine is None or not workspace.is_private or (left is right) != bidirectional:
            return plan
        pair_list = prefix_filter.find_candidate_pairs(
            workspace, left.vectors, right.vectors, scoring, min_cosine, pair_blocks
        )
        if pair_list is None:
            return plan
        list_blocks = _plan_pair_list_blocks(workspace, pair_list, right.entities)
        return PrefixFilterPlan(*inputs, list_blocks, bidirectional, pair_list)


def plan_pair_list(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    pair_list: sa.FromClause,
) -> PairListPlan:
    """Plan the sums of the distinct (id, neighbor_id) in `pair_list`, over encoded `vectors`."""
    length = sa.func.count().label("length")
    entities = sa.select(vectors.c.entity, length).group_by(vectors.c.entity).subquery()
    list_blocks = _plan_pair_list_blocks(workspace, pair_list, entities)
    return PairListPlan(
        scoring, AggregationStrategy(), vectors, vectors, list_blocks, False, pair_list
    )


def plan_unsorted_join(
    workspace: Workspace,
    left: EncodedVectors,
    right_vectors: sa.FromClause,
    right_count: int,
    scoring: SimilarityConfig,
) -> UnsortedJoinPlan:
    """Plan the join of a few `left` entities with the unencoded vectors of `right_count` others."""
    config = workspace.planner_config
    _, join_cardinality, max_length = fetch_entity_summary(workspace, left.entities)
    aggregation, right_row_count = AggregationStrategy(), MAX_ENTITY_INDEX
    # Choosing the aggregation scans all the values, which a small join would not repay.
    if workspace.backend.can_encode and join_cardinality >= config.min_optimized_join_rows:
        aggregation = _choose_aggregation(
            workspace, right_vectors, scoring, max_length, can_pack=True
        )
        right_row_count = workspace.count_rows(right_vectors)
    costs = _get_block_costs(workspace, scoring, aggregation, right_row_count)
    row_blocks = blocks.plan_unsorted_blocks(
        left.tiles, right_row_count, right_count, costs, config
    )
    return UnsortedJoinPlan(scoring, aggregation, left.vectors, right_vectors, row_blocks, False)


def _choose_aggregation(
    workspace: Workspace,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    max_overlap: int,
    *,
    can_pack: bool,
) -> AggregationStrategy:
    """Inspect the values of `vectors`, and choose the cheapest way to sum them accurately."""
    sums = scoring.sums
    inexact_value = pairs.select_inexact_value(vectors, max_overlap)
    is_exact = bool(sums.terms) and not workspace.fetch_rows(inexact_value)
    negative_value = sa.select(vectors.c.value).where(vectors.c.value < 0)
    if scoring.may_cancel and not is_exact and workspace.fetch_first_row(negative_value):
        return AggregationStrategy(is_signed=True)
    if not can_pack:
        return AggregationStrategy(is_exact, is_signed=False)
    values = None
    if is_exact:
        row = workspace.fetch_first_row(packing.select_value_statistics(vectors))
        values = packing.ValueStatistics(*row)
    return AggregationStrategy(
        is_exact,
        is_signed=False,
        packed_layout=packing.plan_packed_layout(sums, values, max_overlap) if values else (),
        lane_layout=lanes.plan_lane_layout(sums, values, max_overlap),
    )


def _get_block_costs(
    workspace: Workspace,
    scoring: SimilarityConfig,
    aggregation: AggregationStrategy,
    feature_count: int,
) -> BlockCosts:
    unpacked_sum_count = len(scoring.sums.aggregates) + 1  # with the overlap
    return BlockCosts(
        sum_count=len(aggregation.packed_layout) or unpacked_sum_count,
        lane_word_count=aggregation.lane_layout.word_count if aggregation.lane_layout else 0,
        lane_sum_count=unpacked_sum_count,
        needs_sort=bool(scoring.sums.windows),
        feature_count=feature_count,
        memory_bytes=workspace.backend.get_worker_memory(workspace.connection),
    )


def _plan_pair_list_blocks(
    workspace: Workspace, pair_list: sa.FromClause, right_entities: sa.FromClause
) -> list[blocks.Block]:
    """Plan row blocks for `pair_list`, where a pair costs the `length` of its right entity."""
    total_length = sa.func.sum(right_entities.c.length)
    query = (
        sa.select(pair_list.c.id, double(total_length))
        .join_from(pair_list, right_entities, right_entities.c.entity == pair_list.c.neighbor_id)
        .group_by(pair_list.c.id)
    )
    estimates = (CostEstimate(index, rows, rows) for index, rows in workspace.fetch_rows(query))
    # Each block scans all the right vectors, so it should join at least as many rows.
    capacity = max(PAIR_LIST_BLOCK_ROWS, int(workspace.fetch_scalar(sa.select(total_length)) or 0))
    return blocks.plan_row_blocks(estimates, MAX_ENTITY_INDEX, capacity, workspace.planner_config)
