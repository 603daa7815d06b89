"""Serves `fit` without a materialized table, from weights that the handle keeps in memory.

A call binds only the weights of the user's items, as one JSON parameter. Its statement is then
that of a stored table, and runs in the user's database.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from sqlsim.execution.executor import Executor, can_copy_ids
from sqlsim.execution.snapshot import build_ratings_query, compute_digests
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, Query, encode_json_rows
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import ITEMS
from sqlsim.recommender import statements
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC
from sqlsim.recommender.fit_options import FitConfig
from sqlsim.recommender.request import RecommendationRequest
from sqlsim.recommender.ridge import compute_fitted_neighbors
from sqlsim.recommender.user import ActiveUser
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.versions import VersionedValue
from sqlsim.tables.jobs import build_result_columns

MAX_CACHED_FITS = 4  # for each handle; the cache is emptied when it is full

type _WeightsByItem = dict[object, str]  # each item's rows of JSON, without the outer brackets


def bind_fitted_weights(request: RecommendationRequest, user: ActiveUser) -> RecommendationRequest:
    """Return `request` with a table of the weights of the items of `user`, in place of its `fit`.

    `user` must be resolved. The weights are fitted first if the ratings have changed.
    """
    source, model, dataset = request.source, request.model, user.dataset
    assert model.fit is not None
    json_rows = []
    if not user.is_empty:
        weights = _get_weights(dataset, model.scoring, model.fit)
        query = statements.build_history_query(
            source, model, user.to_parameter(), is_profile=user.is_profile
        )
        json_rows = [weights[id] for (id,) in dataset.fetch_rows(query) if id in weights]
    id_type, ctes = source.get_id_type(ITEMS), CTEBuilder()
    column_types = {
        name: sa.types.to_instance(type_)
        for name, type_ in build_result_columns("neighbors", id_type, id_type).items()
    }
    parameter = sa.literal(f"[{','.join(json_rows)}]", sa.Text)
    table = ctes.add_json_rows("fitted_weights", column_types, parameter)
    scoring = replace(model.scoring, metric=DOT_PRODUCT_METRIC, parameters=())
    return request._replace(
        model=replace(
            model, table=ctes.build_query(sa.select(table)).subquery(), scoring=scoring, fit=None
        )
    )


def _get_weights(dataset: Dataset, scoring: SimilarityConfig, fit: FitConfig) -> _WeightsByItem:
    """Return the cached weights for these options, unless the ratings that they read differ."""
    options = scoring.to_options()  # a window such as since="90d" stays relative here
    key, cache = (scoring.metric, tuple(options.items()), fit), dataset.cached_fits
    cached_value = cache.get(key)
    if cached_value is None:
        if len(cache) >= MAX_CACHED_FITS:
            cache.clear()
        cached_value = cache.setdefault(
            key,
            VersionedValue(
                partial(_fit_weights, dataset, options, fit),
                partial(_fetch_ratings_version, dataset, options),
            ),
        )
    weights: _WeightsByItem = cached_value.get()
    return weights


def _build_inputs(dataset: Dataset, scoring: SimilarityConfig) -> dict[str, Query]:
    return {"ratings": build_ratings_query(dataset.source, scoring)}


def _fetch_ratings_version(dataset: Dataset, options: dict[str, object]) -> object:
    """Return a digest of the ratings, or a unique object if DuckDB cannot hash their ids."""
    if not can_copy_ids(dataset.backend, dataset.source):
        return object()
    return compute_digests(dataset.backend, _build_inputs(dataset, SimilarityConfig.parse(options)))


def _fit_weights(dataset: Dataset, options: dict[str, object], fit: FitConfig) -> _WeightsByItem:
    """Fit all items on a snapshot, and encode each one's weights as JSON."""
    scoring, rows_by_item = SimilarityConfig.parse(options), defaultdict(list)
    inputs = _build_inputs(dataset, scoring)
    with Executor(dataset).open_snapshot(dataset.source, inputs) as (workspace, copies):
        table, _ = compute_fitted_neighbors(
            workspace, copies["ratings"], scoring, fit, RankingConfig(None)
        )
        for row in workspace.connection.execute(sa.select(table)):
            rows_by_item[row.id].append(tuple(row))
    return {id: encode_json_rows(rows)[1:-1] for id, rows in rows_by_item.items()}
