"""The options that make SOURCE a table of records, and the commands `match` and `groups`."""

from typing import Any, get_args
lazy from pathlib import Path

import click

from sqlsim.api.declarations import get_declarations, get_option_names, split_options
from sqlsim.api.options import (
    FeatureOptions,
    LinkOptions,
    MatchOptions,
    RecordOptions,
    ReviewOptions,
    ScoringOptions,
)
from sqlsim.choices import FieldType
from sqlsim.cli.flags import (
    PATH_TYPE,
    Decorator,
    KeywordOption,
    Keywords,
    build_flags,
    collect_options,
    get_flag,
)
from sqlsim.cli.options import (
    build_k_option,
    format_option,
    plot_option,
    scoring_options,
    side_option,
    source_argument,
)
from sqlsim.cli.output import print_message, print_result, rewrite_keywords_as_flags
from sqlsim.cli.sources import (
    RESOURCE_KEYWORDS,
    convert_source_keywords,
    open_database,
    open_source,
    resource_flags,
    source_options,
    table_flags,
)
lazy from sqlsim.api.database import Database
lazy from sqlsim.api.records import Records
lazy from sqlsim.api.side import Side
lazy from sqlsim.engines import is_database
lazy from sqlsim.linkage.export import resolve_output_path
lazy from sqlsim.records.sources import FILE_OPTIONS
lazy from sqlsim.results.reports import format_count
lazy from sqlsim.results.result import Result
lazy from sqlsim.results.review import ReviewableResult

# The flag of each keyword that names feature columns, such as --text-column for `text`.
FEATURE_FLAGS = frozendict(
    {
        keyword: option.flag
        for keyword, (_, option) in get_declarations(FeatureOptions).items()
        if option.flag and keyword != "weights"
    }
)
RECORD_SOURCE_KEYWORDS = frozenset([*get_option_names(RecordOptions), *RESOURCE_KEYWORDS, "table"])

record_options = collect_options("features", *build_flags(FeatureOptions))
link_options = collect_options(
    "link_keywords", *build_flags(LinkOptions), *build_flags(ReviewOptions)
)
output_options = collect_options(
    "output",
    click.option(
        "--output",
        cls=KeywordOption,
        keyword="path",
        type=PATH_TYPE,
        metavar="FILE",
        help="Export both rows of each pair side by side, as .xlsx, .csv or .parquet.",
    ),
    click.option(
        "--overwrite",
        is_flag=True,
        default=None,
        help="Let --output replace a file that has verdicts or is not an export.",
    ),
)


def _build_right_flag(keyword: str, flag: str, *, multiple: bool = False) -> Decorator:
    """Build the --right- option that overrides `flag` for the right table of `match`."""
    return click.option(
        f"--right{flag[1:]}",
        cls=KeywordOption,
        keyword=keyword,
        multiple=multiple,
        metavar="NAME",
        help=f"Override {flag} for RIGHT.",
    )


right_options = collect_options(
    "right_keywords",
    *(_build_right_flag(keyword, flag, multiple=True) for keyword, flag in FEATURE_FLAGS.items()),
    _build_right_flag("id_column", "--id-column"),
    _build_right_flag("table", "--table"),
)
record_source_options = collect_options(
    "source_keywords",
    *table_flags,
    *build_flags(RecordOptions, exclude=get_option_names(FeatureOptions)),
    *resource_flags,
)


def _parse_weighted_column(argument: str) -> tuple[str, float]:
    """Parse NAME=WEIGHT. Any other argument is a column name with weight 1."""
    column, _, weight = argument.rpartition("=")
    if column and weight.replace(".", "", 1).isdecimal():
        return column, float(weight)
    return argument, 1


def _parse_field(argument: str) -> tuple[str, str | None]:
    """Parse NAME:TYPE. Any other argument is a column name whose type is inferred."""
    column, _, field_type = argument.rpartition(":")
    is_typed = column and field_type in get_args(FieldType.__value__)
    return (column, field_type) if is_typed else (argument, None)


def _convert_feature_keywords(features: Keywords) -> Keywords:
    """Convert the values of the feature flags for `db.records`."""
    keywords = dict(features)
    for kind in features.keys() & {"text", "categories", "numbers"}:
        keywords[kind] = dict(map(_parse_weighted_column, features[kind]))
    if "weights" in features:
        keywords["weights"] = dict(features["weights"])
    if "fields" in features:
        keywords["fields"] = dict(map(_parse_field, features["fields"]))
    if keywords.get("scale") == "none":
        keywords["scale"] = None
    return keywords


def open_records(
    source: str,
    features: Keywords,
    source_keywords: Keywords,
    file_database: Database | None = None,
    *,
    print_fields: bool = True,
) -> tuple[Database, Records]:
    """Open the records in a file or a database table, and print any notes on them.

    A file's records are opened on `file_database`, or else on an in-memory database.
    Without `print_fields`, the rows are not encoded to describe their fields.
    """
    feature_keywords = _convert_feature_keywords(features)
    for keyword in source_keywords:
        if keyword not in RECORD_SOURCE_KEYWORDS:
            raise click.UsageError(f"{get_flag(keyword)} is for ratings, and not for records.")
    resource_keywords, record_keywords = split_options(
        convert_source_keywords(source_keywords) | feature_keywords, *RESOURCE_KEYWORDS
    )
    table = record_keywords.pop("table", None)
    if is_database(source):
        if table is None:
            raise click.UsageError("Name the database's table of records with --table.")
        db = open_database(source, resource_keywords)
        records = db.records(table, **record_keywords)
    else:
        if table is not None:
            raise click.UsageError(f"A table was named, and {source} is not a database.")
        db = file_database or open_database(":memory:", resource_keywords)
        records = db.records(source if source == "-" else Path(source), **record_keywords)
    for note in records.notes:
        print_message(rewrite_keywords_as_flags(note, click.get_current_context().command))
    declared_types = feature_keywords.get("fields", {})
    is_inferred = None in declared_types.values() or not FEATURE_FLAGS.keys() & features.keys()
    if print_fields and is_inferred:
        listing = ", ".join(f"{name}:{field_type}" for name, field_type in records.fields.items())
        print_message(f"Fields of {table or source}: {listing}")
    if print_fields and (incomplete_count := records.incomplete):
        row_count = format_count(incomplete_count, "row")
        print_message(f"Found {row_count} with a number missing. See --min-overlap.")
    return db, records


def _select_applicable_keywords(keywords: Keywords, source: str, other_source: str) -> Keywords:
    """When a file is matched with a database, drop the keywords that apply only to the other."""
    if is_database(source) == is_database(other_source):
        return keywords
    inapplicable_keywords = FILE_OPTIONS if is_database(source) else ("table",)
    return split_options(keywords, *inapplicable_keywords)[1]


def open_record_pair(
    left: str,
    right: str,
    features: Keywords,
    right_keywords: Keywords,
    source_keywords: Keywords,
    *,
    print_fields: bool = True,
) -> tuple[Records, Records]:
    """Open the records of LEFT and RIGHT. `right_keywords` override the others for RIGHT."""
    right_features, right_overrides = split_options(right_keywords, *FEATURE_FLAGS)
    right_source_keywords = _select_applicable_keywords(
        source_keywords | right_overrides, right, left
    )
    left_source_keywords = _select_applicable_keywords(source_keywords, left, right)
    right_database, right_records = open_records(
        right, features | right_features, right_source_keywords, print_fields=print_fields
    )
    _, left_records = open_records(
        left, features, left_source_keywords, right_database, print_fields=print_fields
    )
    return left_records, right_records


@click.command()
@click.argument("left", type=PATH_TYPE)
@click.argument("right", type=PATH_TYPE)
@record_options
@right_options
@collect_options(
    "link_keywords",
    build_k_option("The number of matches for each row. [default: 1]"),
    *build_flags(MatchOptions, exclude=get_option_names(ScoringOptions)),
)
@click.option("--one-to-one", is_flag=True, help="Use each row of either table at most once.")
@scoring_options
@output_options
@record_source_options
@format_option
@plot_option
def match(
    left: str,
    right: str,
    features: Keywords,
    right_keywords: Keywords,
    link_keywords: Keywords,
    one_to_one: bool,
    scoring: Keywords,
    output: Keywords,
    source_keywords: Keywords,
    output_format: str,
    plot: str | None,
) -> None:
    """Find the best match in RIGHT for each row of LEFT.

    Each is a file, or a database with --table or --right-table. --plot draws the distribution of
    the best scores. With --output or --into, the result is not printed.
    """
    validate_destinations(link_keywords, output, left, right)
    left_records, right_records = open_record_pair(
        left, right, features, right_keywords, source_keywords
    )
    matches = left_records.match(right_records, one_to_one=one_to_one, **link_keywords, **scoring)
    if plot:
        matches.plot(plot)
    write_link_result(matches, link_keywords, output, output_format)


@click.command()
@source_argument
@side_option
@record_options
@link_options
@scoring_options
@output_options
@source_options
@format_option
def groups(
    source: str,
    of: str | None,
    features: Keywords,
    link_keywords: Keywords,
    scoring: Keywords,
    output: Keywords,
    source_keywords: Keywords,
    output_format: str,
) -> None:
    """Group records, users or items into connected components of similar pairs.

    It requires --min-score or --max-distance. With --output or --into, the result is not printed.
    """
    validate_destinations(link_keywords, output, source)
    if of and (output or "columns" in link_keywords):
        raise click.UsageError("--output and --keep are for records, and not for users or items.")
    _, side = open_side(source, of, features, source_keywords)
    write_link_result(side.groups(**link_keywords, **scoring), link_keywords, output, output_format)


def open_side(
    source: str, of: str | None, features: Keywords, source_keywords: Keywords
) -> tuple[Database, Side]:
    """Open the records that `features` describe, or else the side `of` of the ratings."""
    is_of_ratings = of in ("users", "items")
    has_records = bool(features) or "table" in source_keywords or not is_database(source)
    if features if is_of_ratings else not has_records:
        raise click.UsageError(
            "Select either users or items, or records with a feature option such as "
            "--text-column. See --help."
        )
    if not is_of_ratings:
        return open_records(source, features, source_keywords)
    db = open_source(source, source_keywords)
    return db, getattr(db, str(of))


def validate_destinations(link_keywords: Keywords, output: Keywords, *sources: str) -> None:
    """Raise, before any work is done, if --into or --output cannot be written."""
    if "into" in link_keywords and not any(map(is_database, sources)):
        raise click.UsageError("--into needs a database. For a file, pass --output.")
    if "path" in output:
        resolve_output_path(output["path"])
    elif output:
        raise click.UsageError("--overwrite needs --output.")


def write_link_result(
    result: Result[Any], link_keywords: Keywords, output: Keywords, output_format: str
) -> None:
    """Export the rows to --output, report those that --into stored, or else print them."""
    if "into" in link_keywords:
        print_message(f"Wrote {format_count(len(result), 'row')} to {link_keywords['into']!r}.")
    if output and isinstance(result, ReviewableResult):
        result.export(**output)
        print_message(f"Wrote {output['path']}.")
    elif "into" not in link_keywords:
        print_result(result, output_format)


COMMANDS = [match, groups]
