"""Fits each item's weights by ridge regression on its nearest items, as SQL in a workspace.

For a target j with candidates N, the weights solve (G[N,N] + λI) w = G[N,j], where G counts shared
users. All targets of a block are solved together by conjugate gradients with a diagonal
preconditioner. An iteration is one statement: a join and a GROUP BY for the matrix product, and a
GROUP BY for each target's step sizes.
"""

from collections.abc import Iterator
from functools import partial

import sqlalchemy as sa

from sqlsim.execution.blocks import (
    Block,
    CostEstimate,
    is_in_block,
    is_in_right_range,
    plan_parallel_row_blocks,
)
from sqlsim.execution.cost import warn_if_expensive
from sqlsim.execution.id_encoding import decode_pairs
from sqlsim.execution.stages import log_stage
from sqlsim.execution.top_k import compute_top_k, prepare_vectors
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, double, ratio
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig, select_top_k_per_entity
from sqlsim.query.source import ITEMS
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC
from sqlsim.recommender.fit_options import FitConfig
from sqlsim.recommender.gram import GramMatrix, compute_gram_matrix

TOLERANCE = 1e-5  # on the preconditioned residual, relative to its initial norm
MAX_ITERATIONS = 500
ENTRIES_PER_GROUP = 2  # entries of the matrix that take the memory of one group of a hash table
GROUPS_PER_SLOT = 4  # the same for a row of the solver's state, which exists twice

WEIGHT_COLUMNS = frozendict(
    id=sa.Integer, neighbor_id=sa.Integer, score=sa.Double, overlap=sa.BigInteger
)


def compute_fitted_neighbors(
    workspace: Workspace,
    ratings: sa.FromClause,
    scoring: SimilarityConfig,
    fit: FitConfig,
    ranking: RankingConfig,
) -> tuple[sa.Table, int]:
    """Find each item's candidates by `scoring`, and return `fit_weights` and the item count."""
    warn_if_expensive(workspace, ratings, ITEMS, scoring)
    with workspace.open_table_scope() as retained_tables:
        vectors = prepare_vectors(workspace, ratings, ITEMS, scoring)
        candidates, item_count = compute_top_k(
            workspace, vectors, scoring, RankingConfig(fit.candidate_count)
        )
        gram = compute_gram_matrix(workspace, ratings, candidates, scoring.max_frequency)
        weights = fit_weights(workspace, gram, fit.regularization, ranking)
        retained_tables.append(weights)
    return weights, item_count


def fit_weights(
    workspace: Workspace, gram: GramMatrix, regularization: float, ranking: RankingConfig
) -> sa.Table:
    """Store (id, neighbor_id, rank, score, overlap): each item's positive weights under `ranking`.

    `score` is the weight of the item `id` in the regression for the item `neighbor_id`.
    """
    with workspace.open_table_scope() as retained_tables:
        with log_stage("Fit weights"):
            encoded_weights = workspace.create_table("encoded_weights", WEIGHT_COLUMNS)
            solve_blocks = partial(_solve_blocks, gram, regularization, encoded_weights)
            workspace.run_blocks("Fitting weights", _plan_blocks(workspace, gram), solve_blocks)
        ctes = ranking.create_cte_builder()
        weights = ctes.add_cte("weights", decode_pairs(encoded_weights, gram.items, "number"))
        query = sa.select(weights).where(
            ranking.build_entity_predicate(ctes, weights.c.id),
            ranking.build_candidate_predicate(ctes, weights.c.neighbor_id),
        )
        scores = ctes.add_cte("allowed_weights", query)
        query = select_top_k_per_entity(ctes, scores, DOT_PRODUCT_METRIC, ranking)
        table = workspace.store_stage("Rank weights", "ranked_weights", ctes.build_query(query))
        retained_tables.append(table)
    return table


def _plan_blocks(workspace: Workspace, gram: GramMatrix) -> list[Block]:
    """Split the targets into ranges. A block's `start` and `end` are its range of slots."""
    members = gram.members
    query = sa.select(members.c.target, sa.func.min(members.c.slot), sa.func.count())
    slot_ranges = {
        target: range(first_slot, first_slot + slot_count)
        for target, first_slot, slot_count in workspace.fetch_rows(query.group_by(members.c.target))
    }
    cell_count = sum(len(slots) ** 2 for slots in slot_ranges.values())
    density = workspace.count_rows(gram.entries) / max(cell_count, 1)

    def estimate_cost(target: int, slot_count: int) -> CostEstimate:
        entry_count = density * slot_count**2
        resident_rows = entry_count / ENTRIES_PER_GROUP + slot_count * GROUPS_PER_SLOT
        return CostEstimate(target, resident_rows, entry_count + slot_count)

    estimates = (estimate_cost(target, len(slots)) for target, slots in slot_ranges.items())
    return [
        # The groups are a block's slots, which are consecutive integers.
        block._replace(
            start=slot_ranges[block.first][0], end=slot_ranges[block.last][-1], grouping="dense"
        )
        for block in plan_parallel_row_blocks(estimates, 1, workspace.planner_config)
    ]


def _solve_blocks(
    gram: GramMatrix,
    regularization: float,
    weights: sa.Table,
    worker: Workspace,
    assigned_blocks: Iterator[Block],
) -> None:
    """Iterate on each block until all its targets have converged, and insert their `weights`."""
    for block in assigned_blocks:
        with worker.open_table_scope():
            query = sa.select(gram.entries).where(is_in_right_range(gram.entries.c.row_slot))
            entries = worker.create_table_as("entries", query.params(block.range_parameters))
            query = _select_initial_state(gram.members, entries, regularization)
            state = worker.create_table_as("state", query.params(block.range_parameters), ["slot"])
            next_state = worker.create_table_as("state", sa.select(state).limit(0), ["slot"])
            iterations = {
                table: _select_next_state(table, entries) for table in (state, next_state)
            }
            for _ in range(MAX_ITERATIONS):
                worker.replace_contents(next_state, iterations[state])
                state, next_state = next_state, state
                if not worker.fetch_first_row(sa.select(state.c.slot).where(_is_active(state))):
                    break
            worker.insert_from(weights, _select_positive_weights(state))


def _multiply_off_diagonal(ctes: CTEBuilder, entries: sa.Table, vector: Query) -> sa.FromClause:
    """Select (slot, value): the symmetric matrix of `entries` times `vector` (slot, value)."""
    elements = ctes.add_cte("elements", vector, materialized=True)
    row, column = entries.c.row_slot, entries.c.column_slot
    terms = sa.union_all(
        *(
            sa.select(
                output_slot.label("slot"), (entries.c.overlap * elements.c.value).label("term")
            ).join_from(entries, elements, input_slot == elements.c.slot)
            for output_slot, input_slot in ((row, column), (column, row))
        )
    ).subquery()
    query = sa.select(terms.c.slot, sa.func.sum(terms.c.term, type_=sa.Double).label("value"))
    return ctes.add_cte("products", query.group_by(terms.c.slot))


def _select_initial_state(members: sa.Table, entries: sa.Table, regularization: float) -> Query:
    """Select one row for each candidate in the block, with weight 0 and residual G[N,j]."""
    ctes, is_target = CTEBuilder(), members.c.member == members.c.target
    in_block = is_in_block(members.c.target)
    unit_vectors = sa.select(members.c.slot, double(1).label("value")).where(in_block, is_target)
    overlaps = _multiply_off_diagonal(ctes, entries, unit_vectors)
    overlap = sa.func.coalesce(overlaps.c.value, 0.0, type_=sa.Double)
    diagonal = double(members.c.user_count) + regularization
    query = sa.select(
        *members.c["slot", "target", "member"],
        overlap.label("overlap"),
        diagonal.label("diagonal"),
        double(0).label("weight"),
        overlap.label("residual"),
        ratio(overlap, diagonal).label("direction"),
    ).outerjoin_from(members, overlaps, overlaps.c.slot == members.c.slot)
    return ctes.build_query(query.where(in_block, ~is_target))


def _select_next_state(state: sa.Table, entries: sa.Table) -> Query:
    """Select `state` after one iteration. A target that has converged gets NULL directions."""
    ctes = CTEBuilder()
    directions = sa.select(state.c.slot, state.c.direction.label("value"))
    products = _multiply_off_diagonal(ctes, entries, directions.where(_is_active(state)))
    product = sa.func.coalesce(products.c.value, 0.0) + state.c.diagonal * state.c.direction
    query = select_with_columns(state, product=product).outerjoin_from(
        state, products, products.c.slot == state.c.slot
    )
    rows = ctes.add_cte("state_products", query.where(_is_active(state)), materialized=True)

    def build_inner_product(left: Expression, right: Expression) -> Expression:
        """Build Σ left·right / diagonal, the inner product under the preconditioner."""
        return sa.func.sum(ratio(left * right, rows.c.diagonal), type_=sa.Double)

    squared_norm = build_inner_product(rows.c.residual, rows.c.residual)
    curvature = sa.func.sum(rows.c.direction * rows.c.product)
    step_size = sa.func.coalesce(ratio(squared_norm, curvature), 0.0)
    # The norm of (residual − step_size·product), expanded so that one aggregation suffices.
    next_squared_norm = (
        squared_norm
        - 2 * step_size * build_inner_product(rows.c.residual, rows.c.product)
        + step_size * step_size * build_inner_product(rows.c.product, rows.c.product)
    )
    threshold = TOLERANCE**2 * build_inner_product(rows.c.overlap, rows.c.overlap)
    momentum = sa.case((next_squared_norm > threshold, ratio(next_squared_norm, squared_norm)))
    query = sa.select(rows.c.target, step_size.label("step_size"), momentum.label("momentum"))
    steps = ctes.add_cte("step_sizes", query.group_by(rows.c.target))

    residual = rows.c.residual - steps.c.step_size * rows.c.product
    direction = ratio(residual, rows.c.diagonal) + steps.c.momentum * rows.c.direction
    query = sa.select(
        *rows.c["slot", "target", "member", "overlap", "diagonal"],
        (rows.c.weight + steps.c.step_size * rows.c.direction).label("weight"),
        residual.label("residual"),
        direction.label("direction"),
    ).join_from(rows, steps, steps.c.target == rows.c.target)
    converged_rows = sa.select(state).where(~_is_active(state))
    return ctes.build_query(sa.select(sa.union_all(query, converged_rows).subquery()))


def _is_active(state: sa.Table) -> sa.ColumnElement[bool]:
    """Test whether a row's target has not converged yet."""
    return state.c.direction.is_not(None)


def _select_positive_weights(state: sa.Table) -> Query:
    """Select the rows of `WEIGHT_COLUMNS` whose weight is positive beyond the solver's error."""
    is_positive = state.c.weight * state.c.diagonal > TOLERANCE * (state.c.overlap + 1)
    return sa.select(
        state.c.member, state.c.target, state.c.weight, sa.cast(state.c.overlap, sa.BigInteger)
    ).where(is_positive)
