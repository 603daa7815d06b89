"""Validates the arguments of `evaluate` and `tune`, and splits a snapshot of the ratings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlsim.errors import SqlsimError, validate_choice, validate_integer, validate_number
from sqlsim.evaluation import external, splits
from sqlsim.evaluation.folds import BASELINE_TREND, Events
from sqlsim.evaluation.report import Comparison
from sqlsim.evaluation.specifications import (
    TASK_DEFAULTS,
    ModelSpecification,
    Options,
    parse_specifications,
)
from sqlsim.evaluation.splits import SPLIT_OPTIONS, Split
from sqlsim.execution.executor import Executor
from sqlsim.execution.snapshot import (
    bind_snapshot_filters,
    build_filter_inputs,
    build_snapshot_source,
)
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.metrics.scoring import flatten_parameters
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import ITEMS, RatingSource
from sqlsim.query.trend import require_times
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC, PAIR_COLUMNS
from sqlsim.results.evaluation import Evaluation
from sqlsim.sources import lookups
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.filter_queries import resolve_filter_queries

RULE_OPTIONS = ("among", "exclude", "limit_per")
MERGED_NOTE = (
    "load has merged any duplicates of a (user, item) into one rating with the latest time, so a "
    "held-out duplicate counts as a new item and the measures may be too high. To split the "
    "unmerged events, keep them in a table and connect with table=."
)


def evaluate_models(
    dataset: Dataset, entries: object, k: int, test: Dataset | None, options: Options
) -> Evaluation:
    """Evaluate each of `entries` and the baselines on `test`, or on a split of `dataset`."""
    experiment = Experiment.parse(dataset, entries, k, test, options)
    with experiment.open_folds() as (workspace, events):
        return experiment.evaluate_folds(workspace, events)


@dataclass(frozen=True)
class Experiment:
    """The validated arguments of `evaluate` or `tune`."""

    dataset: Dataset
    source: RatingSource
    test: Dataset | None
    specifications: Sequence[ModelSpecification]
    common_options: Options  # those that apply to every entry
    lists: Mapping[str, Dataset]  # other models' recommendations, with the rank as the rating
    split: Split
    ranking: RankingConfig
    min_rating: float | None
    has_times: bool

    @classmethod
    def parse(
        cls, dataset: Dataset, entries: object, k: int, test: Dataset | None, options: Options
    ) -> Experiment:
        """Validate the arguments. Options that are not the experiment's apply to every entry."""
        dataset.backend.require_feature("filtering")
        common_options = flatten_parameters(options)
        split_options = {name: common_options.pop(name, None) for name in SPLIT_OPTIONS}
        split = Split.parse(split_options, has_test_set=test is not None)
        rules = {name: common_options.pop(name, None) for name in RULE_OPTIONS}
        lists = common_options.pop("lists", None) or {}
        min_rating = common_options.pop("min_rating", None)
        tasks = _select_tasks(dataset, test, common_options.pop("only", None))
        for name, value in {**rules, "lists": lists or None}.items():
            if value is not None and "recommend" not in tasks:
                raise SqlsimError(f"{name} has no effect with only='predict'. Omit {name}.")
        if lists and split.kind in ("random", "kfold"):
            raise SqlsimError(
                f"lists must be trained without the test ratings, which split={split.kind!r} "
                "chooses at random. Pass the test or cutoff that their model was trained for."
            )
        specifications = parse_specifications(entries, common_options, tasks)
        for specification in specifications:
            for model in specification.models:
                source = model.get_validated_source(dataset)
        if split.is_temporal and not _has_any_time(dataset, source):
            option = "cutoff" if split.cutoff is not None else f"split={split.kind!r}"
            raise SqlsimError(
                f"{option} needs the ratings' times, and this source has none. "
                "Pass time_column, or use split='random'."
            )
        ranking = RankingConfig.parse(
            DOT_PRODUCT_METRIC,
            source.get_id_type(ITEMS),
            validate_integer("k", k),
            **resolve_filter_queries(dataset.backend, rules, source.item),
        )
        return cls(
            dataset,
            source,
            test,
            specifications,
            common_options,
            lists,
            split,
            ranking,
            None if min_rating is None else validate_number("min_rating", min_rating),
            _has_valid_times(dataset, source),
        )

    @property
    def includes_rated(self) -> bool:
        """Whether any model has `include_rated` set."""
        models = (specification.recommend for specification in self.specifications)
        return any(model and model.include_rated for model in models)

    @contextmanager
    def open_folds(self) -> Iterator[tuple[Workspace, Events]]:
        """Copy the unmerged ratings and the rules to a workspace, and assign each row to a fold."""
        source = self.source
        inputs = {
            "events": source.select_rows(include_time=True),
            **build_filter_inputs(self.ranking, source.select_rows().subquery().c.item_id),
        }
        with Executor(self.dataset).open_snapshot(source, inputs) as (workspace, snapshot):
            events, duplicates = snapshot["events"], source.duplicates
            if duplicates != "none" and not workspace.fetch_first_row(
                build_snapshot_source(source, events).select_duplicates()
            ):
                duplicates = "none"
            copies = [events]
            if self.test is None:
                row_count = workspace.count_rows(self.split.select_counted_rows(events))
                query = self.split.assign_folds(events, row_count)
            else:
                copies.append(external.copy_ratings(workspace, self.test))
                query = splits.combine_with_test_set(*copies)
            table = workspace.create_table_as("folds", query, PAIR_COLUMNS)
            workspace.drop_tables(*copies)
            ranking = bind_snapshot_filters(self.ranking, snapshot)
            yield workspace, Events(table, duplicates, self.has_times, ranking, self.min_rating)

    def evaluate_folds(self, workspace: Workspace, events: Events) -> Evaluation:
        """Measure every model, list and baseline on each fold, and report the means."""
        lists = {
            name: external.store_lists(workspace, events.table, name, dataset)
            for name, dataset in self.lists.items()
        }
        comparison = Comparison(workspace, events, self.specifications, lists)
        for fold_index in range(self.split.folds):
            with workspace.open_table_scope():
                comparison.measure_fold(fold_index)
        is_merged = self.split.is_temporal and self.dataset.options.table is None
        return comparison.create_report(self.split, [MERGED_NOTE] if is_merged else [])


def _has_any_time(dataset: Dataset, source: RatingSource) -> bool:
    return source.time is not None and bool(dataset.fetch_rows(lookups.select_any_time(source)))


def _has_valid_times(dataset: Dataset, source: RatingSource) -> bool:
    """Test whether `trend` and `half_life` would accept the times of `source`."""
    if not _has_any_time(dataset, source):
        return False
    try:
        dataset.get_source_for(require_times(SimilarityConfig.parse({}), BASELINE_TREND))
    except SqlsimError:  # times such as day numbers still order a split
        return False
    return True


def _select_tasks(dataset: Dataset, test: Dataset | None, only: object) -> list[str]:
    """Return the tasks to measure. Without a rating column, only `recommend` can be measured."""
    if only is None:
        tasks = [*TASK_DEFAULTS]
    else:
        tasks = [validate_choice("task for only:", only, TASK_DEFAULTS)]
    if all(part.source_info.has_ratings for part in (dataset, test) if part):
        return tasks
    if only == "predict":
        raise SqlsimError("only='predict' needs a rating column, and there is none. Omit only.")
    return ["recommend"]
