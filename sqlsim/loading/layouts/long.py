"""The long layout: a table with one rating in each row."""

import re
from collections.abc import Sequence

from sqlsim.errors import SqlsimError
from sqlsim.loading.layouts import detection
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import RawTable, get_python_type
from sqlsim.loading.readers.headers import get_row_width, is_mostly_numeric, is_number
from sqlsim.loading.staging import ID_ROLES, RatingColumns
from sqlsim.loading.values import is_numeric_column
from sqlsim.sources.columns import AUTO, ColumnRoles, find_columns, infer_column_role

_VERBAL_RATING = re.compile(
    r"true|false|yes|no|(dis)?liked?|[\d.,]+ ?(stars?|/\d+|%)", re.IGNORECASE
)


def parse_long_table(raw_table: RawTable, options: LoadConfig) -> RatingColumns:
    """Find the user, item, rating and time columns of `raw_table`."""
    names = raw_table.column_names
    roles = (
        _find_columns_by_position(raw_table, options)
        if raw_table.header is None
        else _find_columns_by_name(raw_table, options)
    )
    name_by_role = {role: name for role, name in roles._asdict().items() if name is not None}
    index_by_role = {role: names.index(name) for role, name in name_by_role.items()}
    for role, name in name_by_role.items():
        if names.count(name) > 1:
            raise SqlsimError(f"{raw_table.name} has two columns named {name!r}. Rename one.")
        if role in ID_ROLES and get_python_type(raw_table.columns[index_by_role[role]]) is object:
            raise SqlsimError(
                f"Column {name!r} of {raw_table.name} cannot be an id. Cast it to text."
            )
    unused_names = [repr(name) for name in names if name and name not in name_by_role.values()]
    if unused_names:
        ellipsis = ", …" if len(unused_names) > 10 else ""
        options.notes.append(f"Not used: {', '.join(unused_names[:10])}{ellipsis}.")

    def describe_location(row_index: int, role: str) -> str:
        row_location = raw_table.describe_location(row_index)
        return f"{raw_table.name}, {row_location}, column {name_by_role[role]!r}"

    return RatingColumns(
        raw_table.name,
        {role: raw_table.columns[index] for role, index in index_by_role.items()},
        describe_location,
        name_by_role,
        {role: raw_table.get_sample_values(index) for role, index in index_by_role.items()},
        [role for role in ID_ROLES if index_by_role[role] in raw_table.text_columns],
        raw_table.is_untyped_text,
        raw_table.separator,
    )


def _find_columns_by_name(raw_table: RawTable, options: LoadConfig) -> ColumnRoles:
    """Assign roles to columns from their names, their samples and `options.columns`."""

    def could_be_rating(index: int, name: str) -> bool:
        if name in ("", "Unnamed: 0", "__index_level_0__"):  # a frame's index
            return index > 0 and is_mostly_numeric(raw_table.get_sample_values(index))
        sample = raw_table.get_sample_values(index)
        is_verbal_rating = all(
            map(_VERBAL_RATING.fullmatch, sample)
        )  # also true for an empty sample
        return (
            is_numeric_column(raw_table.columns[index])
            or is_verbal_rating
            or is_mostly_numeric(sample)
        )

    rating_candidates = [
        name for index, name in enumerate(raw_table.column_names) if could_be_rating(index, name)
    ]
    row_count = sum(map(any, raw_table.sample))
    sparse_names = {
        name
        for index, name in enumerate(raw_table.column_names)
        if 2 * len(raw_table.get_sample_values(index)) <= row_count
    }
    try:
        return find_columns(
            raw_table.column_names, options.columns, rating_candidates, raw_table.name, sparse_names
        )
    except SqlsimError as error:
        if options.explicit_columns or {*ID_ROLES} <= {
            *map(infer_column_role, raw_table.column_names)
        }:
            raise
        raise SqlsimError(f"{error}{detection.format_layout_hint(raw_table)}") from None


def _find_columns_by_position(raw_table: RawTable, options: LoadConfig) -> ColumnRoles:
    """Assign the columns that `options` does not name to user, item, rating, time in order."""
    names, explicit_columns = raw_table.column_names, options.explicit_columns
    if not explicit_columns:
        _reject_other_layouts(raw_table)
    unassigned_names = iter(
        name for name in names if name not in map(str, explicit_columns.values())
    )
    choices = {
        role: next(unassigned_names, None)
        if role not in explicit_columns
        else explicit_columns[role]
        for role in ColumnRoles._fields
    }
    for role in [
        role for role in ("rating", "time") if explicit_columns and role not in explicit_columns
    ]:
        sample = (
            raw_table.get_sample_values(names.index(str(choices[role]))) if choices[role] else []
        )
        if len({*sample}) > 1 and not any(
            re.search(r"^\W?\d|\d{4}$|^(?i:true|false)$", cell) for cell in sample
        ):
            raise SqlsimError(
                f"Column {choices[role]} of {raw_table.name} holds no {role}s. Pass the right "
                f"number as {role}_column, or {role}_column=None."
            )
    if "rating" not in explicit_columns and choices["rating"] and raw_table.is_untyped_text:
        sample = raw_table.get_sample_values(names.index(str(choices["rating"])))
        if detection.are_epoch_times(sample):
            raise SqlsimError(
                f"Column {choices['rating']} of {raw_table.name} could hold ratings or times. "
                f"Pass rating_column={choices['rating']}, or rating_column=None for times."
            )
    id_choices = {role: choices[role] or AUTO for role in ID_ROLES}
    return find_columns(
        names, {**choices, **id_choices}, (), f"{raw_table.name}, which has no header"
    )


def _reject_other_layouts(raw_table: RawTable) -> None:
    """Raise if a table without a header does not look like (user, item, rating, time)."""
    width, row_widths = len(raw_table.columns), {get_row_width(row) for row in raw_table.sample}
    rating_sample = raw_table.get_sample_values(2)
    has_text_ratings = len({*rating_sample}) > 1 and not any(map(is_number, rating_sample))
    ids = (
        cell
        for index in (0, 1)
        if index not in raw_table.text_columns
        for cell in raw_table.get_sample_values(index)
    )
    has_fractional_ids = any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", id) for id in ids)
    single_cell_rows = sum(get_row_width(row) == 1 for row in raw_table.sample)
    is_ragged = len(row_widths) > 2 or (len(row_widths) > 1 and (width > 4 or single_cell_rows > 1))
    has_short_times = (
        raw_table.is_untyped_text
        and width == 4
        and _are_short_numbers(raw_table.get_sample_values(3))
    )
    if (
        (raw_table.is_untyped_text and (has_text_ratings or is_ragged))
        or width > 4
        or has_fractional_ids
        or has_short_times
    ):
        raise SqlsimError(
            f"{raw_table.name} has no header, and its rows are not evidently user, item, rating "
            "and time. Number the columns, as in user_column=1 and item_column=2."
            f"{detection.format_layout_hint(raw_table)}"
        )


def _are_short_numbers(sample: Sequence[str]) -> bool:
    """Return whether `sample` holds only numbers that are too short to be dates or times."""
    return bool(sample) and all(is_number(cell) and len(cell) < 8 for cell in sample)
