"""One user's recommendations: runs the statements of the cascade, and assembles the result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.engines.statements import QueryRunner, StatementCache
from sqlsim.errors import MAX_COUNT, SqlsimError
from sqlsim.execution.executor import Executor
from sqlsim.functions import Expression
from sqlsim.query.cte import Query, RowFetcher
from sqlsim.query.source import ITEMS
from sqlsim.recommender import statements
from sqlsim.recommender.live import CascadeStage
from sqlsim.recommender.request import RecommendationRequest
from sqlsim.recommender.upper_bound import fetch_with_upper_bounds
from sqlsim.recommender.user import USER_PARAMETER, ActiveUser, parse_active_user
from sqlsim.results.columns import IdLabels
from sqlsim.results.recommendations import POPULARITY_SOURCE, RATINGS_SOURCE, Recommendations
from sqlsim.results.rows import ExplainedRecommendation, Reason, Recommendation
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.lookups import select_any_row
lazy from sqlsim.recommender.fit_cache import bind_fitted_weights

# Popular items to fetch for each rank of a list. Under limit_per, these nearly always suffice.
POPULARITY_OVERFETCH = 4
FIRST_STAGE = CascadeStage(range(1))


class _ListRow(NamedTuple):
    """A recommended item. `tier` indexes the model's tiers, unless `support` is 0 (popularity)."""

    id: object
    score: float | None
    support: int
    tier: int
    reasons: tuple[Reason, ...] = ()


def recommend_items(
    dataset: Dataset,
    request: RecommendationRequest,
    user: object,
    *,
    fill: bool,
    explain: bool,
    skip_unknown: bool,
) -> Recommendations[Any]:
    """Return the top k items for `user`, which is an id, a profile or a basket."""
    active_user = parse_active_user(dataset, request.model, user, skip_unknown=skip_unknown)
    is_fitted = request.model.fit is not None
    if is_fitted:
        active_user = active_user.resolve_id()
        request = bind_fitted_weights(request, active_user)

    def fetch_list(request: RecommendationRequest, runner: QueryRunner) -> list[_ListRow]:
        if is_fitted:  # its statements hold this user's weights, so no other call can reuse them
            runner = runner._replace(statements=StatementCache())
        return _fetch_list(request, runner, user=active_user, fill=fill, explain=explain)

    workload = request.estimate_workload(active_user)
    rows = Executor(dataset).execute_request(request, workload, fetch_list)
    if not (rows or active_user.resolve_id().is_profile):
        ratings = request.source.select_rows().subquery()
        reject_zero_filled_matrix(dataset.fetch_rows, ratings, active_user.to_parameter())
    return _create_result(dataset, request, rows, explain=explain)


def build_recommend_query(
    dataset: Dataset,
    request: RecommendationRequest,
    user: object,
    *,
    fill: bool,
    skip_unknown: bool,
) -> Query:
    """Build one standalone statement for (id, score, support), with `user` bound."""
    active_user = parse_active_user(dataset, request.model, user, skip_unknown=skip_unknown)
    active_user = active_user.resolve_id()
    if request.model.fit is not None:
        request = bind_fitted_weights(request, active_user)
    stage = _plan_full_cascade(request, fill=fill)
    query = statements.build_list_query(
        *request, active_user.to_parameter(), stage, is_profile=active_user.is_profile
    )
    return query.with_only_columns(*query.selected_columns[:3])


def _fetch_list(
    request: RecommendationRequest,
    runner: QueryRunner,
    *,
    user: ActiveUser,
    fill: bool,
    explain: bool,
) -> list[_ListRow]:
    """Run stages of the cascade until the list has k rows or no stage is left."""
    # Any row proves that the id exists, so it is resolved only if there is none.
    rows = _fetch_first_stage(request, runner, user)
    if not rows and (resolved_user := user.resolve_id()) != user:
        user = resolved_user
        rows = _fetch_first_stage(request, runner, user)
    for stage in _plan_fallback_stages(request, fill=fill):
        if len(rows) == request.ranking.k:
            break
        stage_rows = _fetch_stage(request, runner, user, stage)
        rows = stage_rows if 0 in stage.tiers else _concatenate_lists(rows, stage_rows)
        rows = rows[: request.ranking.k]
    return _attach_reasons(request, runner, user, rows) if explain else rows


def _fetch_stage(
    request: RecommendationRequest,
    runner: QueryRunner,
    user: ActiveUser,
    stage: CascadeStage,
    **parameters: str,
) -> list[_ListRow]:
    """Run the cached statement of one `stage`, with any further bind `parameters`."""
    query = runner.statements.get_statement(
        statements.build_list_query, *request, USER_PARAMETER, stage, is_profile=user.is_profile
    )
    rows = runner.fetch_rows(query, {USER_PARAMETER.key: user.value, **parameters})
    return [_ListRow(*row) for row in rows]


def _fetch_first_stage(
    request: RecommendationRequest, runner: QueryRunner, user: ActiveUser
) -> list[_ListRow]:
    """Fetch the list of the first scorer alone, which is usually full."""
    if user.is_empty:
        return []
    request = request._replace(model=replace(request.model, fallback_models=()))
    fetch_list = partial(_fetch_stage, runner=runner, user=user, stage=FIRST_STAGE)
    return fetch_with_upper_bounds(request, runner, user, fetch_list)


def _plan_full_cascade(request: RecommendationRequest, *, fill: bool) -> CascadeStage:
    """Plan the one statement that is certain to give the final list."""
    ranking = request.ranking
    has_popularity = fill and ranking.k is not None
    tiers = range(len(request.model.tiers) + has_popularity)
    return CascadeStage(tiers, None if ranking.has_rules else ranking.k)


def _plan_fallback_stages(request: RecommendationRequest, *, fill: bool) -> list[CascadeStage]:
    """Plan the statements to try in order while the list is shorter than k."""
    cascade, ranking = _plan_full_cascade(request, fill=fill), request.ranking
    if cascade.tiers == FIRST_STAGE.tiers:
        return []
    if not ranking.has_rules:  # the later scorers' list is then independent of the first
        return [cascade._replace(tiers=cascade.tiers[1:])]
    if len(request.model.tiers) not in cascade.tiers:
        return [cascade]
    popularity_limit = min(POPULARITY_OVERFETCH * ranking.k, MAX_COUNT)
    return [cascade._replace(popularity_limit=popularity_limit), cascade]


def _concatenate_lists(rows: list[_ListRow], fallback_rows: list[_ListRow]) -> list[_ListRow]:
    """Append to `rows` the `fallback_rows` whose ids are not among them."""
    ids = {row.id for row in rows}
    return [*rows, *(row for row in fallback_rows if row.id not in ids)]


def _attach_reasons(
    request: RecommendationRequest, runner: QueryRunner, user: ActiveUser, rows: list[_ListRow]
) -> list[_ListRow]:
    """Return `rows` with the contributions behind each score, using one statement per tier."""
    reasons = defaultdict(list)
    for tier, model in enumerate(request.model.tiers):
        item_ids = tuple(row.id for row in rows if row.support and row.tier == tier)
        if not item_ids:
            continue
        query = statements.build_reasons_query(
            request.source, model, item_ids, user.to_parameter(), is_profile=user.is_profile
        )
        for item_id, *fields in runner.fetch_rows(query):
            reasons[item_id].append(Reason(*fields))
    return [row._replace(reasons=tuple(reasons[row.id])) for row in rows]


def _create_result(
    dataset: Dataset, request: RecommendationRequest, rows: Sequence[_ListRow], *, explain: bool
) -> Recommendations[Any]:
    """Add labels and the name of each row's source table to `rows`."""
    model = request.model
    tier_names = [tier.using or RATINGS_SOURCE for tier in model.tiers]
    sources = [tier_names[row.tier] if row.support else POPULARITY_SOURCE for row in rows]
    labels = {"id": dataset.fetch_labels(ITEMS, (row.id for row in rows))}
    shows_sources = bool(model.fallback_models)
    if not explain:
        values = ((row.id, row.score, row.support) for row in rows)
        return Recommendations(Recommendation, values, labels, sources, shows_sources=shows_sources)
    labels["because"] = IdLabels(request.source.get_id_type(model.axis))
    for tier in {row.tier for row in rows if row.support}:
        contributor_ids = (reason.id for row in rows if row.tier == tier for reason in row.reasons)
        labels["because"] |= dataset.fetch_labels(model.tiers[tier].axis, contributor_ids)
    explained_values = ((row.id, row.score, row.support, row.reasons) for row in rows)
    return Recommendations(
        ExplainedRecommendation, explained_values, labels, sources, shows_sources=shows_sources
    )


def reject_zero_filled_matrix(
    fetch_rows: RowFetcher, ratings: sa.FromClause, user_id: Expression | None = None
) -> None:
    """Raise if a list is empty because a full matrix was loaded with 0 for unrated items."""
    user_predicates = [] if user_id is None else [ratings.c.user_id == user_id]
    if not fetch_rows(select_any_row(ratings, ratings.c.rating == 0, *user_predicates)):
        return
    distinct_counts = (sa.func.count(id.distinct()) for id in ratings.c["user_id", "item_id"])
    query = sa.select(sa.func.count(), *distinct_counts)
    ((rating_count, user_count, item_count),) = fetch_rows(query)
    if rating_count == user_count * item_count:
        raise SqlsimError(
            "There is nothing to recommend: every user has rated every item, since 0 counts as "
            "a rating. If 0 means unrated, load with missing=0, or remove those rows."
        )
