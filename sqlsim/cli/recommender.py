"""The commands that predict and recommend."""

from typing import Any, TextIO
lazy import csv

import click

from sqlsim.api.declarations import get_option_names
from sqlsim.api.options import (
    EvaluateOptions,
    PredictOptions,
    RecommendOptions,
    ScoringOptions,
)
from sqlsim.choices import Unknown
from sqlsim.cli.flags import (
    Keywords,
    build_flags,
    collect_options,
)
from sqlsim.cli.ids import parse_profile_options, resolve_filter_ids, resolve_label
from sqlsim.cli.options import (
    format_option,
    profile_options,
    rated_option,
    require_one_option,
    scoring_options,
    source_argument,
    sql_option,
    unknown_option,
)
from sqlsim.cli.output import print_message, print_result
from sqlsim.cli.sources import open_source_for_tables, source_options
from sqlsim.cli.tables import print_run, refresh_options
from sqlsim.errors import SqlsimError
lazy from sqlsim.api.database import Database
lazy from sqlsim.engines import is_database
lazy from sqlsim.results.result import Result
lazy from sqlsim.results.rows import Prediction
lazy from sqlsim.sources.columns import find_columns
lazy from sqlsim.sources.lookups import select_any_row

by_flags = build_flags(EvaluateOptions, "by")
SCORING_KEYWORDS = get_option_names(ScoringOptions)


def _resolve_user_or_profile(db: Database, subject: Keywords) -> object:
    """Return the id for --user, or the profile for --rated or --basket."""
    if subject["user"] is not None:
        if not db._dataset.fetch_rows(select_any_row(db._dataset.source.relation)):
            db.users.find(subject["user"])  # raises an error that suggests --table
        return resolve_label(db.users.find, subject["user"])
    return parse_profile_options(db.items, subject["rated"], subject.get("basket", ()))


def _read_pairs(file: TextIO) -> list[tuple[str, ...]]:
    """Read the (user, item) rows of the --pairs file, a CSV with a header."""
    try:
        header = file.readline()
        separator = max(",;\t", key=header.count)
        rows = csv.reader([header, *file], delimiter=separator, skipinitialspace=True)
        lines = [(rows.line_num, [cell.strip() for cell in row]) for row in rows]
    except (UnicodeError, csv.Error) as error:
        raise click.UsageError(f"Save the --pairs file as CSV in UTF-8: {error}.") from error
    names = lines[0][1]
    try:
        columns = find_columns(names, {"rating": None, "time": None}, (), "the --pairs file")
    except SqlsimError:
        raise click.UsageError("Start the --pairs file with a header: user_id,item_id.") from None
    pairs = []
    for line, cells in lines[1:]:
        row = dict(zip(names, cells, strict=False))
        pair = tuple(row.get(name, "") for name in (columns.user, columns.item))
        if all(pair):
            pairs.append(pair)
        elif any(cells):
            raise click.UsageError(f"Line {line} of the --pairs file lacks a user or an item.")
    return pairs


@click.command()
@source_argument
@click.option("--user", metavar="ID", help="The user whose rating is predicted.")
@rated_option
@click.option("--item", metavar="ID", help="The item whose rating is predicted.")
@click.option(
    "--pairs",
    type=click.File(encoding="utf-8-sig"),
    help="A CSV file with user_id and item_id columns, or - for standard input.",
)
@collect_options("model", *by_flags, *build_flags(PredictOptions, exclude=SCORING_KEYWORDS))
@scoring_options
@source_options
@format_option
@sql_option
def predict(
    source: str,
    item: str | None,
    model: Keywords,
    scoring: Keywords,
    source_keywords: Keywords,
    output_format: str,
    sql: bool,
    **subject: Any,
) -> None:
    """Predict a user's rating of an item, or the ratings of many pairs."""
    has_pairs = require_one_option(**subject) == "pairs"
    if has_pairs == (item is not None) or (has_pairs and sql):
        raise click.UsageError("Pass --item with --user or --rated, or --pairs without --sql.")
    db = open_source_for_tables(source, source_keywords, model.get("using", ()))
    options: Keywords = model | scoring
    if has_pairs:
        rows = db.predict_many(_read_pairs(subject["pairs"]), **options)
        print_result(rows, output_format)
        unsupported_count = sum(not row.support for row in rows)
        if unsupported_count:
            print_message(
                f"No neighbour contributed to {unsupported_count:,} of the pairs. "
                "Their ids may be unknown."
            )
        return
    user, item_id = _resolve_user_or_profile(db, subject), db.items.find(item)
    if sql:
        click.echo(db.to_sql(db.predict_query(user, item_id, **options)))
        return
    labels = {
        "user_id": db.users.labels([subject["user"] and user]),
        "item_id": db.items.labels([item_id]),
    }
    print_result(
        Result(Prediction, [db.prediction(user, item_id, **options)], labels), output_format
    )


@click.command()
@source_argument
@click.option("--user", metavar="ID", help="The user to recommend items to.")
@profile_options
@click.option("--all", is_flag=True, help="Store every user's recommendations. Requires --into.")
@click.option("--into", metavar="NAME", help="The name of the materialized table for --all.")
@collect_options(
    "model",
    click.option("-k", "--k", type=int, help="The number of items for each user. [default: 10]"),
    *by_flags,
    *build_flags(RecommendOptions, exclude=SCORING_KEYWORDS),
)
@unknown_option
@click.option("--explain", is_flag=True, help="Show the contributions to each item's score.")
@scoring_options
@refresh_options
@source_options
@format_option
@sql_option
def recommend(
    source: str,
    into: str | None,
    unknown: Unknown,
    explain: bool,
    model: Keywords,
    scoring: Keywords,
    refresh_keywords: Keywords,
    source_keywords: Keywords,
    output_format: str,
    sql: bool,
    **subject: Any,
) -> None:
    """Recommend items to a user, a profile or a basket, or store them for all users."""
    is_for_all_users = require_one_option(**subject) == "all"
    if is_for_all_users != (into is not None) or (refresh_keywords and not is_for_all_users):
        raise click.UsageError("--all needs --into NAME, and the refresh options need both.")
    if is_for_all_users + explain + sql > 1:
        raise click.UsageError("Pass only one of --all, --explain and --sql.")
    if is_for_all_users and not is_database(source):
        raise click.UsageError("--into needs a database as SOURCE. Create one with `sqlsim load`.")
    db = open_source_for_tables(source, source_keywords, model.get("using", ()))
    options = resolve_filter_ids(db.items, model) | scoring
    if into is not None:
        print_run(db.materialize_recommendations(into, **options, **refresh_keywords))
    elif sql:
        click.echo(
            db.to_sql(
                db.recommend_query(
                    _resolve_user_or_profile(db, subject), unknown=unknown, **options
                )
            )
        )
    else:
        print_result(
            db.recommend(
                _resolve_user_or_profile(db, subject), explain=explain, unknown=unknown, **options
            ),
            output_format,
        )


COMMANDS = [predict, recommend]
