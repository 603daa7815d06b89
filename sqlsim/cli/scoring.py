"""The commands that compare users, items or records, and those for metrics and SQL files."""

from functools import partial
from typing import Any, NamedTuple
lazy from statistics import median

import click

from sqlsim.choices import Unknown
from sqlsim.cli.flags import (
    PATH_TYPE,
    Keywords,
    combine_decorators,
)
from sqlsim.cli.ids import parse_profile_options, resolve_filter_ids, resolve_label
from sqlsim.cli.options import (
    SIDE_CHOICE,
    database_argument,
    format_option,
    plot_option,
    profile_options,
    ranking_options,
    require_one_option,
    scoring_options,
    side_option,
    source_argument,
    sql_option,
    unknown_option,
)
from sqlsim.cli.output import print_message, print_result
from sqlsim.cli.records import open_side, record_options
from sqlsim.cli.sources import open_database, open_source, resource_options, source_options
lazy from sqlsim.api.database import Database
lazy from sqlsim.api.macros import macros_sql
lazy from sqlsim.api.materialized import MaterializedTable
lazy from sqlsim.api.side import Side
lazy from sqlsim.errors import validate_choice
lazy from sqlsim.metrics import SimilarityConfig, list_metrics
lazy from sqlsim.results.result import Result
lazy from sqlsim.results.rows import Pair
lazy from sqlsim.storage.migrate import get_resource_directory

MAX_LOW_OVERLAP = 2  # a median overlap up to this triggers a warning

pair_options = combine_decorators(
    source_argument,
    click.option("--users", nargs=2, metavar="A B", help="The two users to compare."),
    click.option("--items", nargs=2, metavar="A B", help="The two items to compare."),
    click.option("--id", multiple=True, metavar="ID", help="A record to compare. Pass it twice."),
    record_options,
    scoring_options,
    source_options,
    format_option,
)


def _open_pair(
    source: str, source_keywords: Keywords, features: Keywords, **pairs: Any
) -> tuple[Database, Side, object, object]:
    """Open `source`, and resolve the two ids of --users, --items or --id."""
    name = require_one_option(**pairs)
    if len(pairs[name]) != 2:
        raise click.UsageError("Pass --id twice, once for each record.")
    db, side = open_side(source, name, features, source_keywords)
    a, b = pairs[name]
    return db, side, side.find(a), side.find(b)


@click.command()
@pair_options
@sql_option
def similarity(
    source: str,
    scoring: Keywords,
    source_keywords: Keywords,
    output_format: str,
    sql: bool,
    **pairs: Any,
) -> None:
    """Score two users, items or records."""
    db, side, a, b = _open_pair(source, source_keywords, **pairs)
    if sql:
        click.echo(db.to_sql(side.similarity_query(a, b, **scoring)))
        return
    labels = side.labels((a, b))
    print_result(
        Result(Pair, [side.compare(a, b, **scoring)], {"id": labels, "other_id": labels}),
        output_format,
    )


@click.command()
@pair_options
@plot_option
def explain(
    source: str,
    scoring: Keywords,
    source_keywords: Keywords,
    output_format: str,
    plot: str | None,
    **pairs: Any,
) -> None:
    """Show how the score of two users, items or records is computed."""
    _, side, a, b = _open_pair(source, source_keywords, **pairs)
    explanation = side.explain(a, b, **scoring)
    if plot:
        explanation.plot(plot)
    print_result(explanation, output_format)
    if output_format != "table":
        print_message("\n".join(explanation.summary()))


@click.command()
@source_argument
@click.option(
    "--user", multiple=True, metavar="ID", help="Find users similar to this one. Repeatable."
)
@click.option(
    "--item", multiple=True, metavar="ID", help="Find items similar to this one. Repeatable."
)
@click.option(
    "--id", multiple=True, metavar="ID", help="Find records similar to this one. Repeatable."
)
@click.option("--all", is_flag=True, help="List the neighbours of every user, item or record.")
@click.option("--of", type=SIDE_CHOICE, help="The side of the ratings for --all.")
@profile_options
@click.option("--text", help="Find records or loaded documents similar to this text.")
@record_options
@click.option("--using", metavar="NAME", help="Read the neighbours from this materialized table.")
@unknown_option
@scoring_options
@ranking_options
@source_options
@format_option
@sql_option
def neighbors(
    source: str,
    of: str | None,
    using: str | None,
    unknown: Unknown,
    features: Keywords,
    scoring: Keywords,
    ranking: Keywords,
    source_keywords: Keywords,
    output_format: str,
    sql: bool,
    **subject: Any,
) -> None:
    """List the nearest neighbours of a user, item, record, profile or text."""
    subject_kind = require_one_option(**subject)
    if of and subject_kind != "all":
        raise click.UsageError("--of requires --all.")
    if subject_kind != "all":
        is_record = subject_kind == "id" or (features and subject_kind == "text")
        rating_side = "items" if subject_kind == "item" else "users"
        of = "records" if is_record else rating_side
    elif not (of or features):
        raise click.UsageError("--all needs --of users or --of items.")
    if using is not None:
        is_one_id = subject_kind in ("user", "item", "id") and not subject[subject_kind][1:]
        if not is_one_id or scoring or features or sql:
            raise click.UsageError(
                "--using takes one --user, --item or --id, -k and filters. "
                "Every other option is stored with the table."
            )
        table = open_source(source, source_keywords).materialized(using)
        _validate_table_side(table, str(of))
        id = resolve_label(table.find, subject[subject_kind][0])
        print_result(
            table.neighbors(id, unknown=unknown, **resolve_filter_ids(table, ranking)),
            output_format,
        )
        return
    db, side = open_side(source, of, features, source_keywords)
    options = {
        **scoring,
        **resolve_filter_ids(side, ranking),
        **({} if sql else {"unknown": unknown}),
    }
    find_id = partial(resolve_label, side.find)
    run: Any = side.neighbors_query if sql else side.neighbors
    if subject_kind == "text":
        result = run(text=subject["text"], **options)
    elif subject_kind in ("rated", "basket"):
        result = run(
            parse_profile_options(db.items, subject["rated"], subject["basket"]), **options
        )
    elif subject_kind != "all" and len(subject[subject_kind]) == 1:
        result = run(find_id(subject[subject_kind][0]), **options)
    else:
        run = side.neighbors_many_query if sql else side.neighbors_many
        result = run(
            None if subject_kind == "all" else [*map(find_id, subject[subject_kind])], **options
        )
    if sql:
        click.echo(db.to_sql(result))
        return
    print_result(result, output_format)
    if not features:
        _warn_about_low_overlap(result, scoring, "users" if of == "items" else "items")


def _validate_table_side(table: MaterializedTable, of: str) -> None:
    """Raise unless `table` stores the neighbours of `of`: "users", "items" or "records"."""
    stored_side = table._reader.get().definition.options["of"]
    if stored_side != of:
        flag = "--id" if stored_side == "records" else f"--{stored_side.removesuffix('s')}"
        raise click.UsageError(f"{table.name!r} holds the lists of {stored_side}. Pass {flag}.")


def _warn_about_low_overlap(rows: Result[Any], options: Keywords, feature_noun: str) -> None:
    """Print a warning if the median overlap of `rows` is low and no shrinkage is applied."""
    scoring = SimilarityConfig.parse(options)
    if not rows or scoring.shrinkage or median(row.overlap for row in rows) > MAX_LOW_OVERLAP:
        return
    flags = "--min-overlap 5" if scoring.metric.distance else "--shrinkage 10 or --min-overlap 5"
    print_message(f"Most of these scores rest on one or two shared {feature_noun}. Try {flags}.")


@click.command()
@source_argument
@click.argument("ids", nargs=-1, metavar="[ID]...")
@side_option
@record_options
@scoring_options
@source_options
@format_option
@plot_option
def matrix(
    source: str,
    ids: tuple[str, ...],
    of: str | None,
    features: Keywords,
    scoring: Keywords,
    source_keywords: Keywords,
    output_format: str,
    plot: str | None,
) -> None:
    """Score every pair among some users, items or records, or among all of them."""
    _, side = open_side(source, of, features, source_keywords)
    result = side.matrix([side.find(name) for name in ids] or None, **scoring)
    if plot:
        result.plot(plot)
    print_result(result, output_format)


class _MetricRow(NamedTuple):
    name: str
    family: str
    range: str
    parameters: str
    formula: str


@click.command()
@format_option
def metrics(output_format: str) -> None:
    """List the metrics and their formulas."""
    rows = [
        (
            metric.name,
            metric.family,
            "{:.3g} to {:.3g}".format(*metric.range),
            " ".join(
                f"{name}={parameter.default:g}" for name, parameter in metric.parameters.items()
            ),
            metric.summary,
        )
        for metric in list_metrics().values()
    ]
    print_result(Result(_MetricRow, rows), output_format)


@click.command()
@database_argument
@resource_options
def upgrade(database: str, source_keywords: Keywords) -> None:
    """Create sqlsim's tables, or migrate them to this release."""
    old_revision, new_revision = open_database(database, source_keywords).upgrade()
    print_message(
        f"Already at schema {new_revision}."
        if old_revision == new_revision
        else f"Upgraded to schema {new_revision}."
    )


@click.command()
@click.argument("database", type=PATH_TYPE, metavar="[DB]", required=False)
@resource_options
def macros(database: str | None, source_keywords: Keywords) -> None:
    """Print the SQL macros, or store them in a DuckDB database."""
    if database is None:
        click.echo(macros_sql(), nl=False)
    else:
        open_database(database, source_keywords).store_macros()
        print_message(f"Stored the macros of {len(list_metrics())} metrics.")


@click.command()
@click.argument("name", required=False)
def queries(name: str | None) -> None:
    """Print the directory of the SQL files, or the path of one, such as neighbors/cosine."""
    directory = get_resource_directory("queries")
    files = {f"{path.parent.name}/{path.stem}": path for path in sorted(directory.glob("*/*.sql"))}
    files["macros"] = directory / "macros.sql"
    if name and "/" not in name and name.removesuffix(".sql") not in files:
        name = f"neighbors/{name}"
    click.echo(
        files[validate_choice("SQL file", name.removesuffix(".sql"), files)] if name else directory
    )


COMMANDS = [similarity, neighbors, matrix, explain, metrics, macros, queries, upgrade]
