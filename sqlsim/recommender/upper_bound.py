"""Shortlists the items that may be in one user's top k, so that only those need to be scored.

Where a similarity is x·y times a factor of each item, the contributions can be summed in another
order: from the user's items to their raters, and from those to every item. That reads each rating
once. It ignores what `shrinkage` and `min_overlap` remove, so it is an upper bound on each score.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from sqlsim.engines.statements import QueryRunner
from sqlsim.execution.stages import log_plan
from sqlsim.functions import Expression, absolute, double, greatest
from sqlsim.query import pairs
from sqlsim.query.cte import CTEBuilder, Query, encode_json_rows, substitute_columns
from sqlsim.query.ranking import MIN_SCORE_MAGNITUDE, ROUNDING_MARGIN, RankingConfig
from sqlsim.query.source import ITEMS, RatingSource
from sqlsim.recommender import live, statements
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.request import RecommendationRequest
from sqlsim.recommender.trend_factors import TrendFactors, apply_trend
from sqlsim.recommender.user import USER_PARAMETER, ActiveUser

MAX_SHORTLIST_LENGTH = 5000  # beyond this, scoring a shortlist saves little

_SHORTLIST_PARAMETER: sa.BindParameter[str] = sa.bindparam("sqlsim_shortlist", type_=sa.Text)


def fetch_with_upper_bounds[Row: Sequence[Any]](
    request: RecommendationRequest,
    runner: QueryRunner,
    user: ActiveUser,
    fetch_list: Callable[..., list[Row]],
) -> list[Row]:
    """Return the same rows as `fetch_list(request)`, from a shortlist where that is cheaper.

    `fetch_list` takes bind parameters as keywords, and returns (id, score, ...), best first.
    """
    k, planner = request.ranking.k, user.dataset.backend.settings.planner
    length = planner.upper_bound_candidates_per_rank * (k or MAX_SHORTLIST_LENGTH)
    can_shortlist = length < MAX_SHORTLIST_LENGTH and _can_bound_scores(request.model)
    if not (can_shortlist and _is_shortlist_cheaper(request, runner, user)):
        return fetch_list(request)
    log_plan("upper bound")
    query = runner.statements.get_statement(_select_bounds, *request, is_profile=user.is_profile)
    bounds = runner.fetch_rows(query, {USER_PARAMETER.key: user.value})
    shortlist = runner.statements.get_statement(_select_shortlist, request.source)
    shortlist_request = request._replace(
        ranking=replace(request.ranking, among=shortlist, exclude=None)
    )
    while length < len(bounds):
        json_ids = encode_json_rows((item_id,) for item_id, _ in bounds[:length])
        rows = fetch_list(shortlist_request, **{_SHORTLIST_PARAMETER.key: json_ids})
        kth_score = rows[-1][1] if len(rows) == k else 0
        threshold = kth_score * (1 - ROUNDING_MARGIN) - MIN_SCORE_MAGNITUDE
        candidate_count = sum(bound >= threshold for _, bound in bounds)
        if candidate_count <= length:
            return rows
        length = candidate_count
    return fetch_list(request)


def _select_shortlist(source: RatingSource) -> Query:
    """Select the item ids in `_SHORTLIST_PARAMETER`."""
    ctes, column_types = CTEBuilder(), {"id": source.get_id_type(ITEMS)}
    shortlist = ctes.add_json_rows("shortlist", column_types, _SHORTLIST_PARAMETER)
    return ctes.build_query(sa.select(shortlist))


def _can_bound_scores(model: RecommenderConfig) -> bool:
    """Test whether `model` sums all live item similarities, under a separable metric."""
    scoring = model.scoring
    if model.method != "sum" or model.limits_neighbors or model.includes_self_similarity:
        return False
    if model.table is not None or model.axis is not ITEMS or not scoring.metric.separable:
        return False
    if scoring.half_life:  # the products may underflow, which is an error in PostgreSQL
        return False
    return all(
        element.name == "sum_xy" or element.name.startswith(("x_total_", "y_total_"))
        for element in visitors.iterate(scoring.formula)
        if isinstance(element, sa.ColumnClause)
    )


def _is_shortlist_cheaper(
    request: RecommendationRequest, runner: QueryRunner, user: ActiveUser
) -> bool:
    """Test whether scoring all items joins enough rows to repay computing the bounds."""
    source, model, planner = request.source, request.model, user.dataset.backend.settings.planner
    parameters = {USER_PARAMETER.key: user.value}
    query = runner.statements.get_statement(
        _select_rating_counts, source, model, is_profile=user.is_profile
    )
    ((history_length, rating_count),) = runner.fetch_rows(query, parameters)
    if history_length < planner.upper_bound_min_history_length:
        return False
    min_join_rows = planner.upper_bound_min_join_rows + rating_count
    query = runner.statements.get_statement(
        statements.build_join_count_query,
        source,
        model,
        USER_PARAMETER,
        min_join_rows,
        is_profile=user.is_profile,
    )
    ((join_rows,),) = runner.fetch_rows(query, parameters)
    return bool(join_rows == min_join_rows)


def _select_rating_counts(
    source: RatingSource, model: RecommenderConfig, *, is_profile: bool
) -> Query:
    """Select the number of the user's ratings, and the number of all rows of `source`."""
    ctes, ratings = live.start_statement(source, model, RankingConfig())
    history = live.build_history(
        ctes, source, ratings, model, USER_PARAMETER, is_profile=is_profile
    )
    counts = (
        sa.select(sa.func.count()).select_from(rows).scalar_subquery()
        for rows in (history.ratings, source.relation)
    )
    return ctes.build_query(sa.select(*counts))


def _select_bounds(
    source: RatingSource, model: RecommenderConfig, ranking: RankingConfig, *, is_profile: bool
) -> Query:
    """Select (item_id, bound) for the items that may be recommended, the highest bound first."""
    builder = live.RecommendationQueryBuilder.from_source(
        source, model, ranking, USER_PARAMETER, is_profile=is_profile
    )
    ctes, scoring, deviations = builder.ctes, model.scoring, builder.deviations
    vectors = builder.similarity_builder.vectors.stored
    query = pairs.select_entity_totals(vectors, scoring.sums)
    totals = ctes.add_cte(
        "totals", query.add_columns(sa.func.count().label("max_overlap")), materialized=True
    )

    def build_factor(side: str) -> Expression:
        """Build the factor by which the totals of `side`, "x" or "y", multiply x·y."""
        columns = {"sum_xy": double(1)}
        for name in scoring.sums.entity_totals:
            columns[f"x_{name}"] = columns[f"y_{name}"] = double(1)
            columns[f"{side}_{name}"] = totals.c[name]
        return substitute_columns(scoring.formula, columns)

    def propagate_weights(weights: sa.FromClause, from_key: str, to_key: str) -> sa.FromClause:
        """Multiply `weights`, indexed by `from_key`, by the matrix of absolute values."""
        total = sa.func.sum(weights.c.weight * absolute(vectors.c.value), type_=sa.Double)
        query = (
            sa.select(vectors.c[to_key], total.label("weight"))
            .where(vectors.c[from_key] == weights.c[from_key])
            .group_by(vectors.c[to_key])
        )
        return ctes.add_cte(f"{to_key}_weights", query, materialized=True)

    weight = (greatest(deviations.c.deviation, 0) * build_factor("x")).label("weight")
    query = sa.select(totals.c.entity, weight).where(totals.c.entity == deviations.c.item_id)
    history_weights = ctes.add_cte("history_weights", query)
    rater_weights = propagate_weights(history_weights, "entity", "feature")
    items = propagate_weights(rater_weights, "feature", "entity")
    bound = pairs.apply_shrinkage(items.c.weight * build_factor("y"), totals.c.max_overlap, scoring)
    query = sa.select(items.c.entity.label("item_id"), bound.label("bound")).where(
        totals.c.entity == items.c.entity,
        ranking.build_candidate_predicate(ctes, items.c.entity),
        builder.history.can_offer(items.c.entity, model),
        bound > 0,
    )
    factors = TrendFactors.from_model(ctes, builder.ratings, model)
    bounds = apply_trend(ctes, ctes.add_cte("bounds", query), factors, "bound")
    query = sa.select(bounds).order_by(bounds.c.bound.desc()).limit(MAX_SHORTLIST_LENGTH)
    return ctes.build_query(query)
