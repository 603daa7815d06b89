"""The commands that manage materialized tables."""

import sys
from contextlib import suppress
lazy import signal

import click

from sqlsim.api.options import (
    FitOptions,
    MaterializeOptions,
    RefreshOptions,
)
from sqlsim.cli.flags import (
    PATH_TYPE,
    Keywords,
    build_flags,
    collect_options,
)
from sqlsim.cli.ids import resolve_filter_ids
from sqlsim.cli.options import (
    database_argument,
    format_option,
    ranking_options,
    scoring_options,
    side_option,
)
from sqlsim.cli.output import print_message, print_result
from sqlsim.cli.records import open_records, record_options
from sqlsim.cli.sources import open_database, resource_options, table_options
from sqlsim.errors import LockedError, RefreshError
lazy from sqlsim.results.rows import Run

refresh_options = collect_options("refresh_keywords", *build_flags(RefreshOptions))


def print_run(run: Run) -> None:
    """Print a one-line summary of a build or refresh on standard error."""
    outcome = run.error or f"{run.recomputed:,} of {run.entities:,} lists computed"
    start_time = run.started_at.isoformat(" ", "seconds")
    print_message(f"{start_time} {run.name}: {run.kind} in {run.seconds:.2f} s: {outcome}")


@click.command()
@database_argument
@click.argument("name")
@side_option
@collect_options("selection", *build_flags(MaterializeOptions, "ids"))
@record_options
@scoring_options
@collect_options("fit_keywords", *build_flags(FitOptions))
@ranking_options
@refresh_options
@table_options
def materialize(
    database: str,
    name: str,
    of: str | None,
    selection: Keywords,
    features: Keywords,
    scoring: Keywords,
    fit_keywords: Keywords,
    ranking: Keywords,
    refresh_keywords: Keywords,
    source_keywords: Keywords,
) -> None:
    """Store every user's, item's or record's nearest neighbours in a table."""
    has_record_options = features or {"id_column", "missing"} & source_keywords.keys()
    if has_record_options if of else "table" not in source_keywords:
        raise click.UsageError(
            "Pass either --of, or --table with any feature option such as --text-column."
        )
    if of:
        side = getattr(open_database(database, source_keywords), of)
    else:
        _, side = open_records(database, features, source_keywords)
    ids = [side.find(argument) for argument in selection.get("ids", ())]
    options = scoring | fit_keywords | resolve_filter_ids(side, ranking) | refresh_keywords
    print_run(side.materialize(name, ids=ids or None, **options))


@click.command()
@database_argument
@click.argument("name", required=False)
@click.option("--full", is_flag=True, help="Rebuild each table, not only its changed rows.")
@click.option("--due", is_flag=True, help="Refresh only tables whose scheduled run is due.")
@click.option("--watch", is_flag=True, help="Keep running, and refresh tables on schedule.")
@resource_options
def refresh(
    database: str, name: str | None, full: bool, due: bool, watch: bool, source_keywords: Keywords
) -> None:
    """Refresh the materialized table NAME, or all materialized tables."""
    if watch and full:
        raise click.UsageError("Pass --watch or --full, not both.")
    db = open_database(database, source_keywords)
    if watch:
        with suppress(LockedError):
            if not any(table.schedule for table in db.status(name, quick=True)):
                print_message("No table has a schedule yet. Set one with `materialize --schedule`.")
        # SIGTERM runs the same clean-up as Ctrl-C, even during a build.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            for run in db.watch(name):
                print_run(run)
        return
    try:
        runs = db.refresh(name, full=full, due=due)
    except RefreshError as error:
        for run in error.runs:
            print_run(run)
        sys.exit(1)
    for run in runs:
        print_run(run)
    if not runs and not due:
        print_message("There are no materialized tables. Create one with `sqlsim materialize`.")


@click.command()
@database_argument
@click.argument("name", required=False)
@click.option("--check", is_flag=True, help="Exit with 1 if a table is overdue or has failed.")
@click.option("--quick", is_flag=True, help="Skip the staleness check, which scans the ratings.")
@click.option("--runs", is_flag=True, help="List the last runs of the table NAME instead.")
@resource_options
@format_option
def status(
    database: str,
    name: str | None,
    check: bool,
    quick: bool,
    runs: bool,
    source_keywords: Keywords,
    output_format: str,
) -> None:
    """Show each materialized table's age, staleness, next run and last error."""
    if runs and name is None:
        raise click.UsageError("--runs needs a NAME.")
    db = open_database(database, source_keywords)
    tables = db.status(name, quick=quick or runs)
    print_result(db.materialized(name).runs() if name and runs else tables, output_format)
    if check and any(table.state != "ok" for table in tables):
        sys.exit(1)


@click.command()
@database_argument
@click.argument("name")
@resource_options
def drop(database: str, name: str, source_keywords: Keywords) -> None:
    """Drop the materialized table NAME, with its schedule and run history."""
    open_database(database, source_keywords).drop(name)


@click.command()
@database_argument
@click.argument("name")
@click.argument("file", type=PATH_TYPE)
@click.option("--labels", is_flag=True, help="Include label columns.")
@resource_options
def export(database: str, name: str, file: str, labels: bool, source_keywords: Keywords) -> None:
    """Atomically write a materialized table to a .parquet, .csv or .sqlite FILE."""
    open_database(database, source_keywords).materialized(name).export(file, labels=labels)


COMMANDS = [materialize, refresh, status, drop, export]
