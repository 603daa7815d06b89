"""The plans. Each is one way to obtain pair sums, and none changes a formula or a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import sqlalchemy as sa

from sqlsim.execution import lanes, packing
from sqlsim.execution.blocks import Block, bind_block_bound, is_in_block, is_in_right_range
from sqlsim.execution.stages import log_plan
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import arrays, pairs
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.ranking import RankingConfig, select_top_k_per_entity


@dataclass(frozen=True)
class SingleStatementPlan:
    """The whole pipeline as one statement on the original ids, for a small join."""

    name: ClassVar[str] = "single statement"

    vectors: sa.FromClause
    scoring: SimilarityConfig
    joined_rows: int
    entity_count: int  # of the entities whose lists are requested

    def select_top_k(self, ranking: RankingConfig) -> Query:
        """Select (id, neighbor_id, rank, score, overlap)."""
        ctes, scoring = ranking.create_cte_builder(), self.scoring
        ctes.reserve_names(self.vectors)
        vectors = ctes.add_cte("vectors", sa.select(self.vectors), materialized=False)
        is_requested = ranking.build_entity_predicate(ctes, vectors.c.entity)
        is_allowed = ranking.build_candidate_predicate(ctes, vectors.c.entity)
        left = ctes.add_cte("left_vectors", sa.select(vectors).where(is_requested))
        right = ctes.add_cte("right_vectors", sa.select(vectors).where(is_allowed))
        totals = vectors
        if scoring.sums.entity_totals:
            totals_query = pairs.select_entity_totals(vectors, scoring.sums)
            totals = ctes.add_cte("entity_totals", totals_query, materialized=True)
        scores = pairs.build_scores(
            ctes,
            pairs.build_shared_features(ctes, left, right),
            scoring,
            pairs.EntityTotals(totals, totals, pairs.build_feature_count(vectors)),
        )
        other_scores = ctes.add_cte(
            "other_scores", sa.select(scores).where(scores.c.id != scores.c.neighbor_id)
        )
        return ctes.build_query(
            select_top_k_per_entity(ctes, other_scores, scoring.metric, ranking)
        )


class AggregationStrategy(NamedTuple):
    """How pairs are summed, given what is known of the values. The defaults suit any values."""

    is_exact: bool = False  # no sum has a rounding error
    is_signed: bool = True  # some value may be negative, so that terms may cancel
    packed_layout: packing.PackedLayout = ()
    lane_layout: lanes.LaneLayout | None = None


@dataclass(frozen=True)
class JoinPlan(ABC):
    """Sums the pairs of `left_vectors` and `right_vectors`, block by block.

    With `bidirectional`, each unordered pair is summed once and serves both of its entities. If the
    two relations are different tables, an entity has a different index in each.
    """

    name: ClassVar[str]

    scoring: SimilarityConfig
    aggregation: AggregationStrategy
    left_vectors: sa.FromClause
    right_vectors: sa.FromClause
    blocks: list[Block]
    bidirectional: bool

    @abstractmethod
    def build_pair_sums(self, ctes: CTEBuilder, *, in_lanes: bool) -> sa.FromClause:
        """Build the rows of `pairs.build_pair_sums` for one block, whose bounds are parameters."""

    @property
    def lane_modes(self) -> set[bool]:
        """The values of `in_lanes` that the blocks need. Each has a statement of its own."""
        return {block.grouping == "lanes" for block in self.blocks}

    @property
    def joined_rows(self) -> float:
        return sum(block.cost for block in self.blocks)

    def run_blocks(
        self, workspace: Workspace, process_blocks: Callable[[Workspace, Iterator[Block]], None]
    ) -> None:
        """Log this plan, and call `process_blocks` in each worker with its share of the blocks."""
        groupings = (block.grouping for block in self.blocks)
        log_plan(self.name, joined_rows=self.joined_rows, groupings=groupings)
        workspace.run_blocks(f"Joining {self.joined_rows:,.0f} rows", self.blocks, process_blocks)

    def _build_left_block(self, ctes: CTEBuilder) -> sa.FromClause:
        query = sa.select(self.left_vectors).where(is_in_block(self.left_vectors.c.entity))
        return ctes.add_cte("left_block", query, materialized=False)

    def _build_right_block(self, ctes: CTEBuilder) -> sa.FromClause:
        query = sa.select(self.right_vectors).where(is_in_right_range(self.right_vectors.c.entity))
        return ctes.add_cte("right_block", query, materialized=False)

    def _aggregate_shared_features(self, ctes: CTEBuilder, shared: sa.FromClause) -> sa.FromClause:
        is_exact, is_signed, packed_layout, _ = self.aggregation
        if packed_layout:
            return packing.build_packed_pair_sums(ctes, shared, self.scoring.sums, packed_layout)
        return pairs.build_pair_sums(ctes, shared, self.scoring, exact=is_exact, signed=is_signed)


class BlockedJoinPlan(JoinPlan):
    """Joins on feature. A block of popular entities is summed in lanes."""

    name = "blocked join"

    def build_pair_sums(self, ctes: CTEBuilder, *, in_lanes: bool) -> sa.FromClause:
        left, right = self._build_left_block(ctes), self._build_right_block(ctes)
        if in_lanes and (layout := self.aggregation.lane_layout):
            return lanes.build_lane_pair_sums(ctes, left, right, bind_block_bound("first"), layout)
        return self._aggregate_shared_features(ctes, pairs.build_shared_features(ctes, left, right))


class UnsortedJoinPlan(BlockedJoinPlan):
    """A blocked join of a few encoded entities with right vectors that keep their original ids."""

    name = "unsorted join"

    def _build_right_block(self, ctes: CTEBuilder) -> sa.FromClause:
        return ctes.add_cte("right_block", sa.select(self.right_vectors), materialized=False)


class ArrayPlan(JoinPlan):
    """Takes the sums from one array for each entity, where every entity has every feature."""

    name = "arrays"

    def build_pair_sums(self, ctes: CTEBuilder, *, in_lanes: bool) -> sa.FromClause:
        left, right = self._build_left_block(ctes), self._build_right_block(ctes)
        return arrays.build_array_pair_sums(ctes, left, right, self.scoring)


@dataclass(frozen=True)
class PairListPlan(JoinPlan):
    """Sums only the distinct (id, neighbor_id) of `pair_list`, which are entity indexes."""

    name = "pair list"

    pair_list: sa.FromClause

    def build_pair_sums(self, ctes: CTEBuilder, *, in_lanes: bool) -> sa.FromClause:
        left = self._build_left_block(ctes).alias("a")
        right = self._build_right_block(ctes).alias("b")
        block_pairs = ctes.add_cte(
            "block_pairs",
            sa.select(self.pair_list).where(is_in_block(self.pair_list.c.id)),
            materialized=False,
        )
        values = left.c.value.label("x"), right.c.value.label("y")
        query = (
            sa.select(*block_pairs.c, left.c.feature, *values)
            .join_from(right, block_pairs, block_pairs.c.neighbor_id == right.c.entity)
            .join(left, (left.c.entity == block_pairs.c.id) & (left.c.feature == right.c.feature))
        )
        shared = ctes.add_cte("shared", query, materialized=False)
        return self._aggregate_shared_features(ctes, shared)


class PrefixFilterPlan(PairListPlan):
    """Sums the pairs that passed `prefix_filter.find_candidate_pairs`."""

    name = "prefix filter"


def prepare_block_statements(
    workspace: Workspace, statements: Mapping[bool, sa.Insert | Query]
) -> Callable[[Block], sa.Result[*tuple[Any, ...]]]:
    """Return a function that executes a block. `statements` has one for each lane mode."""
    prepared = {
        in_lanes: workspace.backend.prepare_statement(workspace.connection, statement)
        for in_lanes, statement in statements.items()
    }
    return lambda block: prepared[block.grouping == "lanes"](block.range_parameters)
