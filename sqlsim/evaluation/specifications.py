"""Parses the entries of `evaluate` and `tune` into model configurations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlsim.errors import SqlsimError
from sqlsim.metrics import find_metric, list_metrics
from sqlsim.recommender.model import (
    PREDICT_DEFAULTS,
    RECOMMEND_DEFAULTS,
    RECOMMEND_ONLY_OPTIONS,
    RecommenderConfig,
)

type Options = Mapping[str, Any]

TASK_DEFAULTS = frozendict(predict=PREDICT_DEFAULTS, recommend=RECOMMEND_DEFAULTS)


class ModelSpecification(NamedTuple):
    """One entry's configurations for `predict` and `recommend`. A skipped task has None."""

    name: str
    options: Options
    predict: RecommenderConfig | None
    recommend: RecommenderConfig | None

    @property
    def models(self) -> list[RecommenderConfig]:
        return [model for model in (self.predict, self.recommend) if model]


def parse_specifications(
    entries: object, common_options: Options, tasks: Sequence[str]
) -> list[ModelSpecification]:
    """Parse each entry for `tasks`. An entry's options override `common_options`."""
    entry_options = parse_model_entries(entries)
    if not entry_options:
        raise SqlsimError("metrics is empty. Pass at least one entry, or omit it for the defaults.")
    # A common parameter such as beta applies only to the metrics that declare it.
    declared_parameters = {
        name
        for options in entry_options
        for task in tasks
        for name in _get_metric_parameters({**common_options, **options}, task)
    }
    for name in _list_all_parameters() - declared_parameters:
        if common_options.get(name) is not None:
            raise SqlsimError(f"No entry's metric has the parameter {name}. Omit {name}.")
    return [parse_specification(options, common_options, tasks) for options in entry_options]


def parse_model_entries(entries: object) -> list[dict[str, Any]]:
    """Normalize a single entry, or an iterable of entries, to a list of option dicts."""
    is_pair = isinstance(entries, tuple) and [*map(type, entries)] == [str, dict]
    if is_pair or isinstance(entries, str | Mapping) or not isinstance(entries, Iterable):
        return [_parse_entry(entries)]
    return [_parse_entry(entry) for entry in entries]


def _parse_entry(entry: object) -> dict[str, Any]:
    """Convert None, a metric name, a (name, options) pair or a mapping to an option dict."""
    match entry:
        case None | "default":
            return {}
        case str():
            return {"metric": entry}
        case Mapping():
            return dict(entry)
        case (str(name), Mapping() as options):
            return {"metric": name, **options}
    raise SqlsimError(
        f"An entry must be a metric name, a (name, options) pair or a dict, got {entry!r}. "
        "Pass 'cosine' or ('pearson', {'shrinkage': 25})."
    )


def parse_specification(
    entry_options: Options, common_options: Options, tasks: Sequence[str]
) -> ModelSpecification:
    """Build one configuration for each task, from the options that apply to that task."""
    options = {**common_options, **entry_options}
    if options.get("using") is not None:
        raise SqlsimError(
            f"using={options['using']!r} was computed from the test ratings too. "
            "Pass that table's metric and options instead, with its k as neighbors."
        )
    cannot_predict = options.get("method") == "sum" or options.get("fit") is not None
    if cannot_predict and "recommend" in tasks:
        tasks = ["recommend"]
    parameters = {name for task in tasks for name in _get_metric_parameters(options, task)}
    unused_parameters = _list_all_parameters() - parameters - entry_options.keys()
    options = {name: value for name, value in options.items() if name not in unused_parameters}
    models: dict[str, RecommenderConfig] = {}
    for task in tasks:
        omitted_names = parameters - _get_metric_parameters(options, task)
        omitted_names |= _get_other_task_options(options, task, tasks)
        task_options = {name: value for name, value in options.items() if name not in omitted_names}
        models[task] = RecommenderConfig.parse(task_options, TASK_DEFAULTS[task])
    settings = (f"{name}={value}" for name, value in entry_options.items() if name != "metric")
    name = " ".join([options.get("metric") or "default", *settings])
    return ModelSpecification(name, options, models.get("predict"), models.get("recommend"))


def _get_other_task_options(options: Options, task: str, tasks: Sequence[str]) -> set[str]:
    """Return the option names that `task` would reject and that are meant for the other task."""
    has_both_tasks = len(tasks) > 1
    if task == "recommend":
        return {"damping"} if has_both_tasks and options.get("method") is None else set()
    if has_both_tasks and not options.get("metric"):
        return {*RECOMMEND_ONLY_OPTIONS, "weighting", "half_life"}
    return {*RECOMMEND_ONLY_OPTIONS} if has_both_tasks else {"include_rated"}


def _list_all_parameters() -> set[str]:
    """List the parameter names of all registered metrics."""
    return {name for metric in list_metrics().values() for name in metric.parameters}


def _get_metric_parameters(options: Options, task: str) -> set[str]:
    """Return the parameter names of the metric in `options`, or of `task`'s default metric."""
    return {*find_metric(options.get("metric") or TASK_DEFAULTS[task].metric).parameters}
