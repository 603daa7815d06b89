"""Rating predictions: a few pairs in one statement, and more as a batch in a workspace."""

from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from sqlsim.engines.statements import QueryRunner
from sqlsim.errors import SqlsimError
from sqlsim.execution.executor import Executor
from sqlsim.query.cte import Query, encode_json_rows
from sqlsim.query.source import ITEMS, USERS, Axis
from sqlsim.recommender import batched, statements
from sqlsim.recommender.request import RecommendationRequest
from sqlsim.recommender.user import USER_PARAMETER, parse_active_user
from sqlsim.results.result import Result
from sqlsim.results.rows import Prediction
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.profiles import is_profile

MAX_LIVE_PAIRS = 50  # beyond this, copying the ratings costs less than one unblocked join

# Placeholders for the ids in cached statements.
_ITEM_PARAMETER: sa.BindParameter[Any] = sa.bindparam("sqlsim_item")
_PAIRS_PARAMETER: sa.BindParameter[str] = sa.bindparam("sqlsim_pairs")

type _IndexedPair = tuple[int, object, object]  # position, user id, item id; unknown ids are None


def predict_rating(
    dataset: Dataset, request: RecommendationRequest, user: object, item: object, *, clip: bool
) -> Prediction:
    """Predict the rating that `user`, an id or a profile, would give `item`."""
    active_user = parse_active_user(dataset, request.model, user).resolve_id()
    (item_id,) = dataset.resolve_ids(ITEMS, [item])

    def fetch_prediction(request: RecommendationRequest, runner: QueryRunner) -> Sequence[Any]:
        query = runner.statements.get_statement(
            statements.build_prediction_query,
            request.source,
            request.model,
            USER_PARAMETER,
            _ITEM_PARAMETER,
            is_profile=active_user.is_profile,
            clip=clip,
        )
        parameters = {USER_PARAMETER.key: active_user.value, _ITEM_PARAMETER.key: item_id}
        return runner.fetch_rows(query, parameters)

    ((score, support),) = Executor(dataset).execute_request(
        request, request.estimate_workload(), fetch_prediction
    )
    user_id = None if active_user.is_profile else active_user.value
    return Prediction(user_id, item_id, score, support)


def build_predict_query(
    dataset: Dataset, request: RecommendationRequest, user: object, item: object, *, clip: bool
) -> Query:
    """Build the standalone statement of `predict_rating`, with the ids bound."""
    active_user = parse_active_user(dataset, request.model, user).resolve_id()
    return statements.build_prediction_query(
        request.source,
        request.model,
        active_user.to_parameter(),
        dataset.bind_id(ITEMS, item),
        is_profile=active_user.is_profile,
        clip=clip,
    )


def predict_ratings(
    dataset: Dataset, request: RecommendationRequest, pairs: object, *, clip: bool
) -> Result[Prediction]:
    """Predict a rating for each (user, item) of `pairs`, in order. Unknown ids are allowed."""
    requested_pairs = _parse_pairs(pairs)
    user_ids = _find_stored_ids(dataset, USERS, (user for user, _ in requested_pairs))
    item_ids = _find_stored_ids(dataset, ITEMS, (item for _, item in requested_pairs))
    indexed_pairs = [
        (position, user_ids[user], item_ids[item])
        for position, (user, item) in enumerate(requested_pairs)
    ]
    predict = _predict_live if len(indexed_pairs) <= MAX_LIVE_PAIRS else _predict_in_blocks
    scores = predict(dataset, request, indexed_pairs, clip=clip)
    labels = {
        axis.entity: dataset.fetch_labels(axis, set(ids.values()) - {None})
        for axis, ids in ((USERS, user_ids), (ITEMS, item_ids))
    }
    predictions = (
        (user if user_id is None else user_id, item if item_id is None else item_id, *score)
        for (user, item), (_, user_id, item_id), score in zip(
            requested_pairs, indexed_pairs, scores, strict=True
        )
    )
    return Result(Prediction, predictions, labels)


def _predict_live(
    dataset: Dataset, request: RecommendationRequest, pairs: Sequence[_IndexedPair], *, clip: bool
) -> Sequence[Any]:
    """Fetch (score, support) for each of `pairs` with one statement."""

    def fetch_predictions(request: RecommendationRequest, runner: QueryRunner) -> Sequence[Any]:
        query = runner.statements.get_statement(
            statements.build_many_predictions_query,
            request.source,
            request.model,
            _PAIRS_PARAMETER,
            clip=clip,
        )
        return runner.fetch_rows(query, {_PAIRS_PARAMETER.key: encode_json_rows(pairs)})

    return Executor(dataset).execute_request(
        request, request.estimate_workload(), fetch_predictions
    )


def _predict_in_blocks(
    dataset: Dataset, request: RecommendationRequest, pairs: Sequence[_IndexedPair], *, clip: bool
) -> Sequence[Any]:
    """Compute (score, support) for each of `pairs` on a snapshot."""
    source, model = request.source, request.model
    inputs = batched.build_snapshot_inputs(source, model)
    with Executor(dataset).open_snapshot(source, inputs) as (workspace, copies):
        table = workspace.create_table("pairs", statements.get_pair_column_types(source), pairs)
        recommender = batched.BatchRecommender.from_snapshot(
            workspace, copies, model, f"{len(pairs):,} pairs"
        )
        # The recommender has encoded copies of these.
        workspace.drop_tables(*(copies[name] for name in ("ratings", "seen") if name in copies))
        predictions = recommender.compute_predictions(table, clip=clip)
        return workspace.fetch_rows(statements.sort_by_position(predictions))


def _parse_pairs(pairs: Any) -> list[tuple[Any, ...]]:
    """Convert an iterable or a two-column frame to a list of (user, item) tuples."""
    if hasattr(pairs, "itertuples"):  # pandas
        pairs = pairs.itertuples(index=False, name=None)
    elif hasattr(pairs, "iter_rows"):  # Polars
        pairs = pairs.iter_rows()
    elif hasattr(pairs, "to_pydict"):  # Arrow
        pairs = zip(*pairs.to_pydict().values(), strict=True)
    parsed_pairs = []
    for pair in pairs if is_profile(pairs) else [pairs]:
        ids = tuple(pair) if type(pair) is tuple or is_profile(pair) else ()
        if len(ids) != 2 or not all(type(id) in (int, str) or not is_profile(id) for id in ids):
            raise SqlsimError(f"pairs must be a list of (user, item) pairs, but holds {pair!r}.")
        parsed_pairs.append(ids)
    return parsed_pairs


def _find_stored_ids(dataset: Dataset, axis: Axis, ids: Iterable[object]) -> dict[object, object]:
    """Map each of `ids` to its stored form, or to None if it has no rating."""
    distinct_ids = list(set(ids))
    return dict(zip(distinct_ids, dataset.find_ids(axis, distinct_ids), strict=True))
