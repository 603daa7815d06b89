"""Measures the rows of an evaluation fold by fold, and assembles the result."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.evaluation import external, measures
from sqlsim.evaluation.folds import BASELINE_TREND, Events, Fold, ModelRow
from sqlsim.evaluation.intervals import Estimates, compute_intervals
from sqlsim.evaluation.specifications import ModelSpecification
from sqlsim.evaluation.splits import TEST_FOLD, UNORDERED_FOLD, Split
from sqlsim.execution.workspace import Workspace
from sqlsim.recommender.model import RECOMMEND_DEFAULTS, RecommenderConfig
from sqlsim.results.evaluation import (
    MEAN_BASELINE,
    RECENT_BASELINE,
    REPEATED_PAIRS_PART,
    Evaluation,
)
from sqlsim.results.recommendations import POPULARITY_SOURCE
from sqlsim.results.rows import Basis, Quality

# For each `Basis.part`, the number of test ratings of each user.
type BasisCounts = dict[str, Counter[str]]

_LIST_PARTS = ("lists", "no training ratings", "no relevant test rating")
UNORDERED_NOTE = (
    "The test set contains stored (user, item) pairs, and no times order them. With "
    "include_rated=True the stored ones are training data, so they must not be the test ratings."
)


class Comparison:
    """Accumulates the estimates of `specifications`, of external `lists` and of the baselines."""

    def __init__(
        self,
        workspace: Workspace,
        events: Events,
        specifications: Sequence[ModelSpecification],
        lists: Mapping[str, sa.Table],
    ) -> None:
        self._workspace, self._events = workspace, events
        self._caption_suffix = _describe_unknown_ids(workspace, events.table)
        self._counts: BasisCounts = defaultdict(Counter)
        self._notes: list[str] = []
        self._rows: list[tuple[str, Estimates]] = []
        self._predict_rows: list[ModelRow] = []
        self._recommend_rows: list[ModelRow] = []
        for name, _, predict, recommend in specifications:
            estimates = self._add_row(name)
            if predict:
                self._predict_rows.append(ModelRow(name, predict, estimates))
            if recommend:
                self._recommend_rows.append(ModelRow(name, recommend, estimates))
        self._list_rows = [(name, table, self._add_row(name)) for name, table in lists.items()]
        self._popularity_rows = [
            ModelRow(name, model, self._add_row(name)) for name, model in self._list_baselines()
        ]
        self._mean_estimates = self._add_row(MEAN_BASELINE) if self._predict_rows else None
        unordered_events = sa.select(events.table).where(events.table.c.fold == UNORDERED_FOLD)
        includes_rated = any(row.model.include_rated for row in self._recommend_rows)
        self._trains_on_unordered = includes_rated and bool(
            workspace.fetch_first_row(unordered_events)
        )
        names = Counter(name for name, _ in self._rows)
        if taken_names := [name for name in lists if names[name] > 1]:
            raise SqlsimError(f"lists[{taken_names[0]!r}] has the name of another row. Rename it.")
        if self._trains_on_unordered:
            self._notes.append(UNORDERED_NOTE)

    def _add_row(self, name: str) -> Estimates:
        """Append a result row called `name`, and return its empty estimates."""
        estimates = Estimates()
        self._rows.append((name, estimates))
        return estimates

    def _list_baselines(self) -> list[tuple[str, RecommenderConfig]]:
        """List the popularity baselines. They offer rated items only if every model does."""
        if not self._recommend_rows:
            return []
        include_rated = all(row.model.include_rated for row in self._recommend_rows)
        model = RecommenderConfig.parse({"include_rated": include_rated}, RECOMMEND_DEFAULTS)
        baselines = [(POPULARITY_SOURCE, model)]
        if self._events.has_times:
            baselines.append((RECENT_BASELINE, replace(model, trend=BASELINE_TREND)))
        return baselines

    def measure_fold(self, fold_index: int) -> None:
        """Add the fold `fold_index` to the estimates of every row."""
        create_fold = cache(partial(Fold, self._workspace, self._events, fold_index))
        if self._mean_estimates is not None:
            fold = create_fold(includes_unordered=False)
            for name, model, estimates in self._predict_rows:
                fold.measure_prediction_errors(estimates, name, model)
            fold.measure_prediction_errors(self._mean_estimates, MEAN_BASELINE, None)
        if self._recommend_rows:
            fold = self._measure_list_rows(create_fold)
        _count_test_ratings(self._workspace, fold, self._counts)

    def _measure_list_rows(self, create_fold: Callable[..., Fold]) -> Fold:
        """Measure all rows that have recommendation lists, and return the baselines' fold."""

        def get_fold(model: RecommenderConfig) -> Fold:
            return create_fold(includes_unordered=self._trains_on_unordered and model.include_rated)

        rows_by_fold: dict[Fold, list[ModelRow]] = defaultdict(list)
        for row in self._recommend_rows:
            rows_by_fold[get_fold(row.model)].append(row)
        for fold, rows in rows_by_fold.items():
            models = (row.model for row in rows)
            fold.precompute_shared_sums(
                model for model in models if model.limits_neighbors or model.fit
            )
            fold.measure_recommendations(rows)
        baseline = self._popularity_rows[0].model
        fold = get_fold(baseline)
        for row in self._popularity_rows:
            fold.measure_popularity(row)
        for name, lists, estimates in self._list_rows:
            query = external.select_served_lists(fold, lists, include_rated=baseline.include_rated)
            fold.measure_lists(estimates, query)
            self._notes += external.describe_short_lists(self._workspace, fold, name, query)
        return fold

    def create_report(self, split: Split, notes: Sequence[str]) -> Evaluation:
        """Create the result from the folds that have been measured."""
        names, estimates = zip(*self._rows, strict=True)
        rows = (
            Quality(name, **{measure: estimate.value for measure, estimate in row.items()})
            for name, row in self._rows
        )
        return Evaluation(
            rows,
            self._events.ranking.k,
            f"{split}{self._caption_suffix}",
            compute_intervals(names, estimates),
            self._build_basis(),
            [*notes, *self._notes],
        )

    def _build_basis(self) -> list[Basis]:
        """Summarize the counts as one (part, users, ratings) row for each part that applies."""
        counts = self._counts
        parts = ["predictions"] if self._predict_rows else []
        if self._recommend_rows:
            parts += _LIST_PARTS
            if counts[REPEATED_PAIRS_PART].total():
                parts.append(REPEATED_PAIRS_PART)
        return [Basis(part, len(+counts[part]), counts[part].total()) for part in parts]


def _count_test_ratings(workspace: Workspace, fold: Fold, counts: BasisCounts) -> None:
    """Add each user's test ratings to the parts of `counts` that include or exclude them."""
    evaluated, untrained, irrelevant = (counts[part] for part in _LIST_PARTS)
    query = measures.select_test_counts(fold.test, fold.relevant, fold.training)
    for user, is_trained, test_count, relevant_count, rated_count in workspace.fetch_rows(query):
        counts["predictions"][user] += test_count
        counts[REPEATED_PAIRS_PART][user] += rated_count
        if not is_trained:
            untrained[user] += test_count
        elif relevant_count:
            evaluated[user] += relevant_count
        else:
            irrelevant[user] += test_count


def _describe_unknown_ids(workspace: Workspace, events: sa.Table) -> str:
    """Return a caption suffix counting test ratings with an unknown id. Raise if all have one."""
    is_unknown = events.c.user_id.is_(None) | events.c.item_id.is_(None)
    query = sa.select(sa.func.count(), sa.func.count().filter(is_unknown))
    test_count, unknown_count = workspace.fetch_rows(query.where(events.c.fold == TEST_FOLD))[0]
    if not unknown_count:
        return ""
    if unknown_count == test_count:
        raise SqlsimError(
            "No test rating has both a user and an item that occur in the stored ratings. "
            "Check the column order of test, and the format of its ids: 7 is not 007."
        )
    return f"; {unknown_count:,} of its {test_count:,} ratings have an unknown id"
