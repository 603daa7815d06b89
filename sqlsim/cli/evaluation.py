"""The commands that evaluate and tune."""

import re
from datetime import UTC, datetime
from typing import Any
lazy import shlex

import click

from sqlsim.api.options import (
    EvaluateOptions,
)
from sqlsim.cli.flags import (
    ALL,
    Decorator,
    Keywords,
    build_flags,
    collect_options,
    combine_decorators,
    complete_metric,
    format_flag,
)
from sqlsim.cli.options import (
    format_option,
    plot_option,
    source_argument,
)
from sqlsim.cli.output import print_message, print_result
from sqlsim.cli.sources import DATABASE_KEYWORDS, open_source, source_options
lazy from sqlsim.engines import is_database
lazy from sqlsim.errors import redact_passwords
lazy from sqlsim.recommender.model import PREDICT_DEFAULTS, RECOMMEND_DEFAULTS, RecommenderConfig
lazy from sqlsim.results.evaluation import Evaluation, Tuning

DEFAULT_TABLE_K = 200  # the k of the suggested table, if the best model does not limit neighbours


def _parse_model_entry(text: str) -> Keywords:
    """Parse an entry such as 'pearson shrinkage=25', the syntax of a result's row names."""
    name, *settings = re.split(r"[\s,]+(?=[\w-]+=)|\s+", text.strip())
    options: Keywords = {} if name == "default" else {"metric": name}
    for setting in settings:
        option, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"write OPTION=VALUE after the name, not {setting!r}")
        values = [_parse_entry_value(part) for part in value.split(",")]
        options[option.replace("-", "_")] = values if len(values) > 1 else values[0]
    return options


def _parse_entry_value(text: str) -> float | str | None:
    """Convert `all` to None and numeric text to a number. Return other text unchanged."""
    if text == ALL:
        return None
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def _parse_named_path(argument: str) -> tuple[str, str]:
    """Parse NAME=FILE."""
    name, _, path = argument.partition("=")
    if not (name and path):
        raise ValueError(f"write NAME=FILE, not {argument!r}")
    return name, path


def _convert_lists(
    context: click.Context, parameter: click.Parameter, pairs: tuple[tuple[str, str], ...]
) -> dict[str, str] | None:
    """Convert the (name, path) `pairs` of --lists to the dict that the API takes."""
    paths = dict(pairs)
    if len(paths) < len(pairs):
        raise click.BadParameter("each NAME must be unique")
    return paths or None


def _build_evaluation_options(example: str) -> Decorator:
    """Build the options of `evaluate` and `tune`. `example` is an entry to show in the help."""
    return combine_decorators(
        source_argument,
        click.option(
            "--metric",
            "entries",
            type=_parse_model_entry,
            multiple=True,
            metavar="ENTRY",
            shell_complete=complete_metric,
            help=f"A model, such as cosine, {example} or default. Repeatable.",
        ),
        collect_options(
            "experiment",
            click.option(
                "-k", "--k", type=int, help="The length of the recommendation lists. [default: 10]"
            ),
            *build_flags(EvaluateOptions, exclude=["metric", "using", "lists"]),
            click.option(
                "--lists",
                type=_parse_named_path,
                multiple=True,
                callback=_convert_lists,
                metavar="NAME=FILE",
                help="Another model's recommendations as (user, item, rank), to measure under a "
                "name. Train that model without the test ratings. Repeatable.",
            ),
        ),
        click.option(
            "--intervals",
            is_flag=True,
            help="Print a row for each measure, with its confidence interval.",
        ),
        source_options,
        format_option,
        plot_option,
    )


def _print_evaluation(
    evaluation: Evaluation, intervals: bool, output_format: str, plot: str | None
) -> None:
    """Print the measures or their intervals, and save the plot if `plot` is a path."""
    print_result(evaluation.intervals if intervals else evaluation, output_format)
    if intervals or output_format != "table":
        print_message("\n".join(evaluation.summary()))
    if plot:  # last, so that the results are printed even if the path is invalid
        evaluation.plot(plot)


@click.command()
@_build_evaluation_options("'pearson shrinkage=25'")
def evaluate(
    source: str,
    entries: tuple[Keywords, ...],
    experiment: Keywords,
    source_keywords: Keywords,
    **output: Any,
) -> None:
    """Measure the quality of predictions and recommendations on held-out ratings."""
    _print_evaluation(
        open_source(source, source_keywords).evaluate([*entries] or None, **experiment), **output
    )


@click.command()
@_build_evaluation_options("'rp3beta beta=0.2,0.5'")
def tune(
    source: str,
    entries: tuple[Keywords, ...],
    experiment: Keywords,
    source_keywords: Keywords,
    **output: Any,
) -> None:
    """Search metrics and options for the best recommendations or predictions."""
    result = open_source(source, source_keywords).tune([*entries] or None, **experiment)
    _print_evaluation(result, **output)
    if is_database(source):
        database_keywords = {
            keyword: value
            for keyword, value in source_keywords.items()
            if keyword in DATABASE_KEYWORDS
        }
        commands = _format_suggested_commands(result, source, database_keywords)
    else:
        commands = _format_suggested_commands(result, "DB", {})
    print_message(redact_passwords(commands))


def _format_suggested_commands(result: Tuning, database: str, source_keywords: Keywords) -> str:
    """Format the commands that materialize and use the best model of `result`."""
    is_prediction = result.measure == "rmse"
    model = RecommenderConfig.parse(
        result.best, PREDICT_DEFAULTS if is_prediction else RECOMMEND_DEFAULTS
    )
    k = model.neighbors if model.limits_neighbors else DEFAULT_TABLE_K
    table_keywords = {"of": model.axis.name, **model.scoring.to_options(), "k": k}
    for config in (model.fit, model.trend):
        table_keywords |= config.to_options() if config else {}
    model_keywords = {name: getattr(model, name) for name in ("method", "neighbors", "damping")}
    model_keywords |= {name: table_keywords[name] for name in ("since", "until")}
    store_command = _format_command(
        "materialize", database, "tuned", **table_keywords, **source_keywords
    )
    task = "predict" if is_prediction else "recommend"
    use_command = _format_command(task, database, using="tuned", **model_keywords)
    if model.include_rated:
        use_command += " --include-rated"
    id_flags = "--user ID --item ID" if is_prediction else "--user ID"
    return (
        "To store the best model's neighbours, and to use them:\n"
        f"  {store_command}\n"
        f"  {use_command} {id_flags}"
    )


def _format_command(*arguments: str, **options: Any) -> str:
    """Format a shell command line for `sqlsim`, with `options` as flags."""
    flags = []
    for name, value in options.items():
        if name == "values":
            for word, number in value:
                flags += ["--value", f"{word}={number}"]
        elif name == "table" and not isinstance(value, str):
            flags += ["--table-sql", str(value)]
        elif name in ("since", "until") and isinstance(value, float):
            flags += [f"--{name}", datetime.fromtimestamp(value, UTC).isoformat()]
        elif value is not None:
            flags += [format_flag(name), str(value).removesuffix(".0")]
    return shlex.join(["sqlsim", *arguments, *flags])


COMMANDS = [evaluate, tune]
