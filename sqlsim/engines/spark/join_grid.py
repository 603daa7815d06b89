"""The pipeline for a whole table as one Spark job, with its self-join partitioned over a grid.

Entities are hashed into stripes, and a cell joins one stripe with another. A plain join would send
all pairs of a frequent feature to one task; here they are spread over all cells. Each pair belongs
to one cell, so its sums are complete before they are shuffled.
"""

import math
from typing import Any

import sqlalchemy as sa

from sqlsim.functions import Expression, double
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig, select_top_k_per_entity

ROWS_PER_CELL = 5_000_000  # keeps a cell's groups close to the size of the CPU cache
COPY_COST = 20  # shuffling and sorting one copy of a rating, in joined rows
CELLS_PER_CORE = 8
# Up to this count, broadcasting the totals is cheaper than shuffling the pairs.
MAX_BROADCAST_ENTITIES = 500_000


def build_distributed_top_k(
    connection: sa.Connection,
    vectors: sa.FromClause,
    scoring: SimilarityConfig,
    ranking: RankingConfig,
    core_count: int,
    partition_count: int,
) -> tuple[Query, int]:
    """Return the query for (id, neighbor_id, rank, score, overlap), and the entity count."""
    degrees, lengths = (
        sa.select(key, sa.func.count().label("size")).group_by(key).subquery().c.size
        for key in (vectors.c.feature, vectors.c.entity)
    )
    by_feature = (sa.func.count(), sa.func.sum(degrees), sa.func.sum(double(degrees) * degrees))
    feature_count, rating_count, join_cardinality = connection.execute(sa.select(*by_feature)).one()
    entity_count, max_length = connection.execute(
        sa.select(sa.func.count(), sa.func.max(lengths))
    ).one()
    inexact_values = pairs.select_inexact_value(vectors, max_length or 0)
    exact = scoring.metric.shift_invariant and not connection.scalar(inexact_values)
    grid = JoinGrid(
        choose_stripe_count(rating_count or 1, join_cardinality or 0, core_count),
        partition_count,
        scoring,
        ranking.ids is None,
    )
    return grid.build_top_k(
        vectors, ranking, entity_count, feature_count, exact=exact
    ), entity_count


def choose_stripe_count(rating_count: int, join_cardinality: float, core_count: int) -> int:
    """Choose stripes for every core, and more while replication costs less than the join."""
    preferred_count = min(
        math.sqrt(join_cardinality / ROWS_PER_CELL), join_cardinality / rating_count / COPY_COST
    )
    return math.ceil(max(preferred_count, math.sqrt(CELLS_PER_CORE * core_count)))


class JoinGrid:
    """Builds the partitioned self-join. A symmetric metric joins only one triangle of cells."""

    def __init__(
        self,
        stripe_count: int,
        partition_count: int,
        scoring: SimilarityConfig,
        is_full_build: bool,
    ) -> None:
        self.stripe_count, self.scoring, self.ctes = stripe_count, scoring, CTEBuilder()
        self.is_triangular = scoring.metric.symmetric and is_full_build
        # With fewer partitions than the session's setting, Spark would shuffle the cells again.
        self.partition_count = max(stripe_count**2, partition_count)

    def build_top_k(
        self,
        vectors: sa.FromClause,
        ranking: RankingConfig,
        entity_count: int,
        feature_count: int,
        *,
        exact: bool,
    ) -> Query:
        """Build the query for the top-k neighbours of each entity that `ranking` selects."""
        ctes, scoring, sums = self.ctes, self.scoring, self.scoring.sums
        totals = ctes.add_cte("totals", pairs.select_entity_totals(vectors, sums))
        if entity_count <= MAX_BROADCAST_ENTITIES:
            hint = f"/*+ BROADCAST({totals.description}) */"
            totals = ctes.add_cte("broadcast_totals", sa.select(totals).prefix_with(hint))
        requested_vectors = sa.select(vectors).where(
            ranking.build_entity_predicate(ctes, vectors.c.entity)
        )
        shared = self.build_shared_features(
            ctes.add_cte("requested_vectors", requested_vectors), vectors
        )
        scores = pairs.build_scores(
            ctes, shared, scoring, pairs.EntityTotals(totals, totals, feature_count), exact=exact
        )
        if self.is_triangular:
            scores = self._mirror_pairs(scores)
        candidates = sa.select(scores).where(
            ranking.build_candidate_predicate(ctes, scores.c.neighbor_id)
        )
        top_k = select_top_k_per_entity(
            ctes, ctes.add_cte("candidates", candidates), scoring.metric, ranking
        )
        rows = ctes.add_cte("top_k", top_k)
        return ctes.build_query(select_with_columns(rows, rank=sa.cast(rows.c.rank, sa.BigInteger)))

    def build_shared_features(
        self, requested_vectors: sa.FromClause, vectors: sa.FromClause
    ) -> sa.FromClause:
        """Join the two relations on feature within each cell, yielding each pair once."""
        left_vectors, right_vectors = (
            self._replicate_vectors(requested_vectors, is_left=True),
            self._replicate_vectors(vectors, is_left=False),
        )

        def build_pair_predicate(left_id: Any, right_id: Any) -> sa.ColumnElement[bool]:
            left, right = left_id.table, right_id.table
            if self.is_triangular:
                is_pair = (left.c.stripe < right.c.stripe) | (left_id < right_id)
            else:
                is_pair = left_id != right_id
            return sa.and_(left.c.cell == right.c.cell, is_pair)

        return pairs.build_shared_features(
            self.ctes, left_vectors, right_vectors, build_pair_predicate
        )

    def _replicate_vectors(self, vectors: sa.FromClause, *, is_left: bool) -> sa.FromClause:
        """Replicate each rating to the cells of its stripe's row (`is_left`) or column."""
        stripe = sa.func.pmod(
            sa.func.xxhash64(vectors.c.entity), self.stripe_count, type_=sa.Integer
        )
        stripe_range: list[Expression | int] = [0, self.stripe_count - 1]
        if self.is_triangular:
            stripe_range[0 if is_left else 1] = stripe
        opposite = sa.func.explode(sa.func.sequence(*stripe_range), type_=sa.Integer)
        replicas = self.ctes.add_cte(
            "replicas", select_with_columns(vectors, stripe=stripe, opposite=opposite)
        )
        row, column = replicas.c.stripe, replicas.c.opposite
        if not is_left:
            row, column = column, row
        cells = self.ctes.add_cte(
            "cells", select_with_columns(replicas, cell=row * self.stripe_count + column)
        )
        # A merge join can spill, where a hash join would need a whole stripe in memory.
        hint = f"/*+ MERGE({cells.description}), REPARTITION({self.partition_count}, cell) */"
        return self.ctes.add_cte("partitioned_cells", sa.select(cells).prefix_with(hint))

    def _mirror_pairs(self, scores: sa.FromClause) -> sa.FromClause:
        """Add the reverse of each pair. With a UNION, Spark would compute the scores twice."""
        is_reversed = sa.func.explode(sa.func.array(sa.true(), sa.false()), type_=sa.Boolean)
        duplicated = self.ctes.add_cte(
            "duplicated_pairs", select_with_columns(scores, is_reversed=is_reversed)
        )
        ids = (duplicated.c.id, duplicated.c.neighbor_id)
        swapped = {
            column.name: sa.case((duplicated.c.is_reversed, reverse_column), else_=column)
            for column, reverse_column in (ids, ids[::-1])
        }
        return self.ctes.add_cte("directed_pairs", select_with_columns(duplicated, **swapped))
