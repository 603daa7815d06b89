"""The options that describe DB or SOURCE, and the functions that open it as a Database."""

from collections.abc import Sequence

import click

from sqlsim.api.declarations import get_option_names, split_options
from sqlsim.api.options import (
    ColumnOptions,
    ConnectOptions,
    LabelOptions,
    LoadOptions,
    RecordOptions,
    ResourceOptions,
)
from sqlsim.cli.flags import (
    PATH_TYPE,
    Keywords,
    build_flags,
    collect_options,
    get_flag,
)
from sqlsim.cli.output import print_message, rewrite_keywords_as_flags
lazy from sqlsim.api.database import Database, connect
lazy from sqlsim.engines import is_database

RESOURCE_KEYWORDS = get_option_names(ResourceOptions)
COLUMN_KEYWORDS = get_option_names(ColumnOptions)
DATABASE_KEYWORDS = get_option_names(ConnectOptions)

resource_flags = build_flags(ResourceOptions)
column_flags = build_flags(ColumnOptions)
table_flags = build_flags(ConnectOptions, "table")
file_flags = [
    *build_flags(LoadOptions, exclude=[*COLUMN_KEYWORDS, "replace"]),
    click.option(
        "--labels",
        type=PATH_TYPE,
        metavar="FILE",
        help="A file of labels, such as titles or names, to display beside the ids.",
    ),
    *build_flags(LabelOptions, "id_column", "label_column"),
]

resource_options = collect_options("source_keywords", *resource_flags)
table_options = collect_options(
    "source_keywords",
    *table_flags,
    *column_flags,
    *build_flags(RecordOptions, "id_column", "missing"),
    *resource_flags,
)
source_options = collect_options(
    "source_keywords",
    *table_flags,
    *column_flags,
    *file_flags,
    click.option(
        "--also",
        multiple=True,
        type=PATH_TYPE,
        metavar="FILE",
        help="Another file of ratings to read with SOURCE. Repeatable.",
    ),
    *resource_flags,
)


def convert_source_keywords(source_keywords: Keywords) -> Keywords:
    """Convert the command-line spellings `none`, `tab` and WORD=NUMBER to Python values."""
    keywords = dict(source_keywords)
    for keyword, value in source_keywords.items():
        if keyword.endswith("_column") and value in ("none", "None"):
            keywords[keyword] = None
    if keywords.get("separator") in ("tab", "\\t"):
        keywords["separator"] = "\t"
    if "values" in keywords:
        keywords["values"] = dict(keywords["values"])
    return keywords


def open_database(database: str, source_keywords: Keywords) -> Database:
    """Connect to `database`, and close the handle when the command ends."""
    db = connect(database, **convert_source_keywords(source_keywords))
    return click.get_current_context().with_resource(db)


def open_source(source: str, source_keywords: Keywords) -> Database:
    """Connect to `source` if it is a database, or else load it into an in-memory database."""
    if is_database(source):
        for keyword in source_keywords:
            if keyword not in DATABASE_KEYWORDS:
                raise click.UsageError(
                    f"{get_flag(keyword)} is for a file, and SOURCE is a database. "
                    "Pass it to `sqlsim load`."
                )
        return open_database(source, source_keywords)
    if "table" in source_keywords:
        raise click.UsageError("--table is for a database, and SOURCE is not one. Check its path.")
    return load_files(":memory:", [source, *source_keywords.pop("also", ())], source_keywords)


def open_source_for_tables(
    source: str, source_keywords: Keywords, using: Sequence[str]
) -> Database:
    """Open `source`. Without --table, read the ratings that the `using` tables were built from."""
    db = open_source(source, source_keywords)
    definitions = [db.materialized(name)._reader.get().definition for name in using]
    rating_definitions = [
        definition for definition in definitions if definition.options["of"] != "records"
    ]
    if "table" in source_keywords or not rating_definitions or not rating_definitions[0].source:
        return db
    if "sql" in rating_definitions[0].source:
        raise click.UsageError(
            "The --using table was made from a query. Pass the same query with --table-sql."
        )
    stored_options = rating_definitions[0].source_options
    stored_keywords: Keywords = {
        "table": stored_options.table,
        "duplicates": stored_options.duplicates,
    }
    stored_keywords |= {f"{role}_column": name for role, name in stored_options.columns.items()}
    if stored_options.values:
        stored_keywords["values"] = stored_options.values
    return open_database(source, stored_keywords | source_keywords)


def load_files(database: str, paths: list[str], source_keywords: Keywords) -> Database:
    """Load `paths` and any --labels file into `database`, and report on standard error."""
    resource_keywords, load_keywords = split_options(source_keywords, *RESOURCE_KEYWORDS)
    label_keywords, load_keywords = split_options(load_keywords, "id_column", "label_column")
    labels_path = load_keywords.pop("labels", None)
    db = open_database(database, resource_keywords)
    if label_keywords and not labels_path:
        raise click.UsageError("--id-column and --label-column describe a --labels file.")
    label_keywords["encoding"] = load_keywords.get("encoding")
    if labels_path and database != ":memory:":
        # A dry run, so that an invalid labels file fails before any rating is stored.
        open_database(":memory:", {}).load_labels(labels_path, **label_keywords)
    report = db.load(paths, **convert_source_keywords(load_keywords))
    print_message(rewrite_keywords_as_flags(str(report), click.get_current_context().command))
    if labels_path:
        print_message(db.load_labels(labels_path, **label_keywords))
    return db
