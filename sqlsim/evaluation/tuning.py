"""Searches options on a validation part, and reports the best candidates on the test part."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.evaluation.default_search import INITIAL_SIMILARITY, DefaultSearch, fetch_horizon_days
from sqlsim.evaluation.experiment import Experiment
from sqlsim.evaluation.folds import Events, Fold
from sqlsim.evaluation.search import FINALIST_COUNT, Search
from sqlsim.evaluation.specifications import Options, parse_model_entries
from sqlsim.evaluation.splits import TEST_FOLD, TRAINING_FOLD, UNORDERED_FOLD, Split
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double
from sqlsim.recommender.aggregation import PAIR_COLUMNS
from sqlsim.results.evaluation import Tuning
from sqlsim.sources.dataset import Dataset

MAX_CANDIDATES = 1000
MIN_TEMPORAL_USERS = 100  # with fewer in both parts, the default split is random instead
PREDICT_GRID = frozendict(
    metric="pearson_baseline", shrinkage=(25, 100, 400), neighbors=(20, 40, 80), damping=(0.1, 0.5)
)
RANDOM_SPLIT_NOTE = (
    f"A split by time leaves fewer than {MIN_TEMPORAL_USERS} users with ratings in both parts, so "
    "this split is random, which hides trends. To split by time anyway, pass split='time'."
)


def tune_models(
    dataset: Dataset, grid: object, k: int, test: Dataset | None, options: Options
) -> Tuning:
    """Rank candidates on a validation part, and evaluate the best ones on the test part."""
    task = options.get("only") or "recommend"
    is_default_search = grid is None and task != "predict"
    if grid is None:
        grid = INITIAL_SIMILARITY if is_default_search else PREDICT_GRID
    experiment = Experiment.parse(dataset, expand_grid(grid), k, test, {**options, "only": task})
    if experiment.split.folds > 1:
        raise SqlsimError("tune does not support split='kfold'. Pass another split.")
    notes = []
    is_split_open = test is None and options.get("split") is None and options.get("seed") is None
    if (
        is_split_open
        and task == "recommend"
        and experiment.has_times
        and not experiment.split.is_temporal
    ):
        temporal = replace(experiment, split=replace(experiment.split, kind="time"))
        with temporal.open_folds() as (workspace, events):
            if _count_users_in_both_parts(workspace, events.table) >= MIN_TEMPORAL_USERS:
                return _run_tuning(workspace, events, temporal, is_default_search)
        notes.append(RANDOM_SPLIT_NOTE)
    with experiment.open_folds() as (workspace, events):
        result = _run_tuning(workspace, events, experiment, is_default_search)
    result.notes += notes
    return result


def _run_tuning(
    workspace: Workspace, events: Events, experiment: Experiment, is_default_search: bool
) -> Tuning:
    """Search on a split of the training part of `events`, and report on their test part."""
    is_prediction = experiment.specifications[0].recommend is None
    with workspace.open_table_scope():
        split = _choose_validation_split(workspace, events.table, experiment)
        table = _split_training_part(workspace, events.table, split, experiment.includes_rated)
        fold = Fold(workspace, events._replace(table=table), TEST_FOLD)
        search = Search(workspace, fold, is_prediction=is_prediction)
        if is_default_search:
            horizon_days = fetch_horizon_days(workspace, table) if events.has_times else None
            options = experiment.common_options
            DefaultSearch(search, options, horizon_days, split.is_temporal).run_rounds()
        else:
            search.run_successive_halving(experiment.specifications)
    ranking = search.rank_candidates()
    finalists = [scored.specification for scored in ranking[:FINALIST_COUNT]]
    report = replace(experiment, specifications=finalists).evaluate_folds(workspace, events)
    trials = [scored.to_trial() for scored in ranking]
    return Tuning(report, dict(finalists[0].options), "rmse" if is_prediction else "ndcg", trials)


def expand_grid(grid: object) -> list[Options]:
    """Expand each entry of `grid` to the Cartesian product of its list-valued options."""
    entries: list[Options] = []
    for entry in parse_model_entries(grid):
        choices = [_list_choices(value) for value in entry.values()]
        if len(entries) + math.prod(map(len, choices)) > MAX_CANDIDATES:
            raise SqlsimError(
                f"grid has more than {MAX_CANDIDATES:,} candidates. List fewer values."
            )
        entries += (dict(zip(entry, values, strict=True)) for values in product(*choices))
    if not entries:
        raise SqlsimError("grid has no candidate. Pass at least one, or omit grid for the default.")
    return entries


def _list_choices(value: object) -> list[object]:
    """List the alternatives in a grid value. A scalar, string or mapping is one alternative."""
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return list(value)
    return [value]


def _count_users_in_both_parts(workspace: Workspace, events: sa.Table) -> int:
    users = sa.select(events.c.user_id).group_by(events.c.user_id)
    return workspace.count_rows(
        users.having(sa.func.count(events.c.fold.distinct()) > 1).subquery()
    )


def _choose_validation_split(
    workspace: Workspace, events: sa.Table, experiment: Experiment
) -> Split:
    """Choose a split of the training part that resembles the split of the test part."""
    split = experiment.split
    if split.kind != "given":
        return replace(split, seed=split.seed + 1, cutoff=None)
    seconds = double(events.c.rated_at)
    training_end = workspace.fetch_scalar(
        sa.select(sa.func.max(seconds)).where(events.c.fold == TRAINING_FOLD)
    )
    if training_end is None:
        return Split("random")
    query = sa.select(sa.func.count(), sa.func.count().filter(seconds > training_end))
    ((test_count, later_count),) = workspace.fetch_rows(query.where(events.c.fold == TEST_FOLD))
    # A random split never holds out a duplicate, which is what include_rated lists.
    return Split("time" if 2 * later_count > test_count or experiment.includes_rated else "random")


def _split_training_part(
    workspace: Workspace, events: sa.Table, split: Split, includes_unordered: bool
) -> sa.Table:
    """Store the training `events` with new folds, so the test part cannot affect the choice."""
    folds = [TRAINING_FOLD, UNORDERED_FOLD] if includes_unordered else [TRAINING_FOLD]
    query = sa.select(*events.c["user_id", "item_id", "rating", "rated_at"])
    training = query.where(events.c.fold.in_(folds)).subquery()
    row_count = workspace.count_rows(split.select_counted_rows(training))
    query = split.assign_folds(training, row_count)
    return workspace.create_table_as("validation_folds", query, PAIR_COLUMNS)
