"""The commands that load, remove and summarize ratings and labels."""

import click

from sqlsim.api.options import (
    FileOptions,
    LabelOptions,
    RemoveOptions,
)
from sqlsim.cli import sources
from sqlsim.cli.flags import PATH_TYPE, Keywords, build_flags, collect_options
from sqlsim.cli.options import (
    SIDE_CHOICE,
    database_argument,
    format_option,
    source_argument,
)
from sqlsim.cli.output import print_message, print_result
from sqlsim.cli.sources import open_database, open_source, resource_options, source_options
lazy from sqlsim.api.database import Database
lazy from sqlsim.query.source import AXES
lazy from sqlsim.results.result import Result

files_argument = click.argument("paths", nargs=-1, required=True, type=PATH_TYPE, metavar="FILE...")


@click.command()
@database_argument
@files_argument
@collect_options(
    "source_keywords",
    *build_flags(FileOptions, "replace"),
    *sources.column_flags,
    *sources.file_flags,
    *sources.resource_flags,
)
def load(database: str, paths: tuple[str, ...], source_keywords: Keywords) -> None:
    """Add ratings to a database, which is created if it does not exist.

    FILE is CSV or other delimited text, Parquet, JSON, JSON Lines or a workbook. It may also be a
    directory, a quoted glob pattern, or - for standard input.
    """
    _validate_database_argument(database)
    sources.load_files(database, list(paths), source_keywords)


@click.command()
@database_argument
@files_argument
@collect_options(
    "label_keywords",
    click.option("--of", type=SIDE_CHOICE, help="The side that the labels belong to."),
    *build_flags(LabelOptions),
)
@resource_options
def labels(
    database: str, paths: tuple[str, ...], label_keywords: Keywords, source_keywords: Keywords
) -> None:
    """Store labels, such as titles, which are displayed beside ids and accepted as ids."""
    _validate_database_argument(database)
    db = open_database(database, source_keywords)
    print_message(db.load_labels(paths, **sources.convert_source_keywords(label_keywords)))


def _validate_database_argument(database: str) -> None:
    """Reject the name of a data file as DB, which would otherwise become a new database."""
    if database.lower().endswith((".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx", ".parquet")):
        raise click.UsageError(f"The database comes first, as in ratings.duckdb {database!r}.")


@click.command()
@database_argument
@collect_options("selection", *build_flags(RemoveOptions))
@resource_options
def remove(database: str, selection: Keywords, source_keywords: Keywords) -> None:
    """Delete the ratings by a user, of an item, or by a user of an item."""
    if not selection:
        raise click.UsageError("Pass --user, --item or both.")
    db = open_database(database, source_keywords)
    user_ids = [_resolve_removed_id(db, "users", name) for name in selection.get("user", ())]
    item_ids = [_resolve_removed_id(db, "items", name) for name in selection.get("item", ())]
    print_message(db.remove(user=user_ids or None, item=item_ids or None))


def _resolve_removed_id(db: Database, side_name: str, name: str) -> object:
    """Return the id that equals `name` or has it as its label, even if it has no ratings."""
    dataset, axis = db._dataset, AXES[side_name]
    if dataset.find_ids(axis, [name]) != [None] or dataset.fetch_labels(axis, [name]):
        return name
    return dataset.find_id_by_label(axis, name) or name


@click.command()
@source_argument
@source_options
@format_option
def info(source: str, source_keywords: Keywords, output_format: str) -> None:
    """Summarize the ratings: counts, density, range, duplicates and build cost."""
    summary = open_source(source, source_keywords).info()
    if output_format == "table":
        click.echo(summary)
    else:
        csv_row = [[*map(str, value)] if isinstance(value, list) else value for value in summary]
        print_result(
            Result(type(summary), [csv_row if output_format == "csv" else summary]), output_format
        )


COMMANDS: list[click.Command] = [load, labels, remove, info]
