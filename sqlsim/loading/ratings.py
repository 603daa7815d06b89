"""Runs a load of ratings: read, validate, merge duplicates and store."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace, open_workspace
from sqlsim.loading import duplicates, values
from sqlsim.loading.layouts.baskets import parse_baskets
from sqlsim.loading.layouts.documents import parse_documents
from sqlsim.loading.layouts.long import parse_long_table
from sqlsim.loading.layouts.wide import parse_wide_table
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import translate_read_errors
from sqlsim.loading.readers.files import InputFile
from sqlsim.loading.readers.inputs import get_input_name, read_input, resolve_inputs
from sqlsim.loading.staging import ID_ROLES, RatingColumns, StagingTable
from sqlsim.loading.storing import KEY_COLUMNS, has_float_formatted_ids, store_ratings
from sqlsim.results.progress import open_progress_bar
from sqlsim.results.reports import LoadReport
from sqlsim.sources.dataset import Dataset


def load_ratings(dataset: Dataset, data: object, keywords: dict[str, Any]) -> LoadReport:
    """Load the ratings in `data` into sqlsim_ratings, in one transaction."""
    dataset.backend.require_feature("load")
    dataset.require_loaded_source("load")
    dataset.backend.require_writable()
    for name in ("duplicates", "values"):
        if keywords.get(name) is None:
            keywords[name] = getattr(dataset.options, name)
    options = LoadConfig.parse(keywords, "user", "item", "rating", "time")
    sources = resolve_inputs(data, options)
    with open_workspace(dataset.backend) as workspace:
        staging = StagingTable(workspace, options)
        for input_columns in _read_inputs(workspace, sources, options):
            with (
                translate_read_errors(input_columns.name),
                open_progress_bar(f"Checking {input_columns.name}", None),
            ):
                staging.add_input(_normalize_float_ids(dataset, workspace, input_columns, options))
            for temporary_copy in workspace.directory.glob("*_input_*"):
                temporary_copy.unlink()
        if not staging.rating_count and staging.missing_id_count:
            raise SqlsimError(
                f"No row of {get_input_name(sources[0])} has both a user and an item. "
                "Check user_column and item_column."
            )
        if not staging.rating_count and isinstance(sources[0], InputFile):
            raise SqlsimError(f"Found no ratings in {sources[0].name}. Check that it is complete.")
        with open_progress_bar("Storing", None):
            pairs = duplicates.deduplicate_ratings(staging)
            distinct_counts = (sa.func.count(pairs.c[name].distinct()) for name in KEY_COLUMNS)
            rating_count, user_count, item_count = workspace.fetch_first_row(
                sa.select(sa.func.count(), *distinct_counts)
            )
            workspace.drop_tables(staging.table)
            updated_count = store_ratings(dataset, staging, pairs, options.replace)
    return _build_report(staging, rating_count, user_count, item_count, updated_count)


def _normalize_float_ids(
    dataset: Dataset, workspace: Workspace, input_columns: RatingColumns, options: LoadConfig
) -> RatingColumns:
    """Convert ids such as 15001.0 to 15001, unless the stored ids have the `.0` too."""
    columns = dict(input_columns.columns)
    for role in {*ID_ROLES} - {*input_columns.text_columns}:
        integer_ids = values.strip_zero_fraction(
            workspace, columns[role], input_columns.samples.get(role, ())
        )
        if integer_ids is not columns[role] and (
            options.replace or not has_float_formatted_ids(dataset, role)
        ):
            columns[role] = integer_ids
    return replace(input_columns, columns=columns)


def _build_report(
    staging: StagingTable, rating_count: int, user_count: int, item_count: int, updated_count: int
) -> LoadReport:
    first_input = staging.inputs[0]
    notes = staging.options.notes + [
        f"Columns of {source.name}: {', '.join(map(repr, source.column_names.values()))}."
        for source in staging.inputs
        if source.column_names != first_input.column_names
    ]
    names = [input_columns.name for input_columns in staging.inputs]
    if len(names) > 1:
        ellipsis = ", …" if len(names) > 5 else ""
        notes.append(f"Read {len(names):,} files: {', '.join(names[:5])}{ellipsis}.")
    if first_input.column_names and "rating" not in first_input.columns:
        notes.append("There is no rating column, so every row counts 1.")
    is_full_matrix = first_input.matrix_shape and not (staging.blank_count or first_input.one_hot)
    if is_full_matrix and staging.zero_count:
        notes.append(
            "Every cell is filled, and 0 counts as a rating. If it means none, pass missing=0."
        )
    return LoadReport(
        rating_count,
        user_count,
        item_count,
        skipped=staging.blank_count + staging.missing_id_count,
        without_ids=staging.missing_id_count,
        repeats=staging.rating_count - rating_count,
        updated=updated_count,
        duplicates=duplicates.get_policy(staging),
        columns=first_input.column_names,
        examples={role: sample[0] for role, sample in first_input.samples.items() if sample},
        notes=list(dict.fromkeys(notes)),
    )


def _read_inputs(
    workspace: Workspace, sources: list[Any], options: LoadConfig
) -> Iterator[RatingColumns]:
    """Yield the `RatingColumns` of each source. All documents form one input."""
    if options.layout == "documents":
        with translate_read_errors("a document"):
            yield parse_documents(workspace, sources, options)
        return
    for source in sources:
        try:
            with translate_read_errors(get_input_name(source)):
                input_columns = _parse_input(workspace, source, options)
        except SqlsimError as error:
            if getattr(source, "member", None) and len(sources) > 1:
                hint = f"To load one file of the archive, name it, as in {source.root}/ratings.csv."
                raise SqlsimError(f"{error} {hint}") from error
            raise
        yield input_columns


def _parse_input(workspace: Workspace, source: Any, options: LoadConfig) -> RatingColumns:
    """Read `source`, and map its cells to roles according to `options.layout`."""
    if options.layout == "baskets":
        return parse_baskets(workspace, source, options)
    if options.layout != "wide":
        return parse_long_table(read_input(workspace, source, options), options)
    if hasattr(source, "tocoo"):
        raise SqlsimError("A sparse matrix needs no layout=. Leave it out.")
    return parse_wide_table(read_input(workspace, source, options), options)
