"""The wide layout: a matrix with users as rows and items as columns, or its transpose."""

import re
from collections import Counter
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.functions import double
from sqlsim.loading import values
from sqlsim.loading.layouts import detection
from sqlsim.loading.options import LoadConfig, to_list
from sqlsim.loading.raw_table import RawTable, get_python_type
from sqlsim.loading.readers.headers import is_boolean_text, is_mostly_numeric, is_row_id_header
from sqlsim.loading.staging import RatingColumns
from sqlsim.sources.columns import AUTO, infer_column_role, resolve_column_name


def parse_wide_table(
    raw_table: RawTable, options: LoadConfig, *, one_hot: bool = False
) -> RatingColumns:
    """Unpivot a matrix to (user, item, rating) rows.

    The cells are presence flags if `one_hot` is set, or if they are all true or false markers.
    """
    names = raw_table.column_names
    ignored_names = {
        resolve_column_name(name, names, "ignore", raw_table.name)
        for name in to_list(options.ignore)
    }
    column_indexes = [index for index, name in enumerate(names) if name not in ignored_names]
    distinct_cells = {
        cell for index in column_indexes[1:100] for cell in raw_table.get_sample_values(index)
    }
    one_hot = one_hot or (
        all(map(is_boolean_text, distinct_cells)) and any(map(str.isalpha, distinct_cells))
    )
    has_item_rows = _has_item_rows(raw_table, options, one_hot)
    row_role, column_role = ("item", "user") if has_item_rows else ("user", "item")
    options.reject_column_options(allowed_roles=[row_role])

    if column_indexes and _has_count_column(raw_table, column_indexes, options):
        options.notes.append(
            f"Left out column {names[column_indexes.pop(0)]!r}, which counts the ratings."
        )
    _reject_long_table(
        raw_table,
        [index for index in column_indexes[1:] if infer_column_role(names[index]) != row_role],
    )
    id_index = (
        _find_id_column(raw_table, column_indexes, row_role, options, one_hot)
        if column_indexes
        else None
    )
    column_indexes = [index for index in column_indexes if index != id_index]
    if not column_indexes:
        raise SqlsimError(f"{raw_table.name} has no columns of ratings. Check its separator=.")
    column_ids = [
        names[index] if raw_table.header else str(number)
        for number, index in enumerate(column_indexes, 1)
    ]
    unnamed_index = column_indexes[column_ids.index("")] if "" in column_ids else None
    if unnamed_index is not None and raw_table.get_sample_values(unnamed_index):
        raise SqlsimError(
            f"Column {unnamed_index + 1} of {raw_table.name} has no name. Name it, or delete it."
        )
    _reject_duplicate_columns(raw_table, column_ids, column_role, options)

    cells = [raw_table.columns[index] for index in column_indexes]
    is_numeric = all(map(values.is_numeric_column, cells))
    cell_list = sa.func.list_value(*map(double if is_numeric else values.cast_to_text, cells))
    id = raw_table.columns[id_index] if id_index is not None else _build_row_number(cell_list)
    rows = sa.select(id.label("id"), cell_list.label("cells")).subquery()
    columns: dict[str, Any] = {
        row_role: rows.c.id,
        column_role: sa.func.unnest(sa.literal(column_ids), type_=sa.Text),
        "rating": sa.func.unnest(rows.c.cells, type_=sa.Double if is_numeric else sa.Text),
    }

    if one_hot:
        flags = sa.select(*(column.label(role) for role, column in columns.items())).subquery()
        columns = {
            row_role: flags.c[row_role],
            column_role: flags.c[column_role],
            "rating": values.parse_one_hot(flags.c.rating),
        }

    def describe_location(cell: int, role: str) -> str:
        row, column = divmod(cell, len(column_indexes))
        index = id_index if role == row_role and id_index is not None else column_indexes[column]
        column_name = names[index] or index + 1
        return f"{raw_table.name}, {raw_table.describe_location(row)}, column {column_name!r}"

    id_description = (
        "numbered in order" if id_index is None else f"named in column {names[id_index] or 1!r}"
    )
    options.notes.append(
        f"Each row is one {row_role}, {id_description}. Each column is one {column_role}."
    )
    is_text_by_role = {
        row_role: id_index in raw_table.text_columns,
        column_role: raw_table.is_header_text,
    }
    return RatingColumns(
        raw_table.name,
        columns,
        describe_location,
        samples={
            "rating": [
                cell
                for index in column_indexes[:100]
                for cell in raw_table.get_sample_values(index)
            ],
            row_role: [] if id_index is None else raw_table.get_sample_values(id_index),
        },
        text_columns=[role for role, is_text in is_text_by_role.items() if is_text],
        is_untyped_text=raw_table.is_untyped_text,
        separator=raw_table.separator,
        generated_id_role=row_role if id_index is None else None,
        matrix_shape=(row_role, len(column_indexes)),
        one_hot=one_hot,
    )


def _has_item_rows(raw_table: RawTable, options: LoadConfig, one_hot: bool) -> bool:
    """Return whether each row of the matrix is an item, and not a user."""
    if options.rows:
        return options.rows == "items"
    # A pivot table names the role of its rows in the cell below the corner.
    is_pivot_table = raw_table.sample and not any(raw_table.sample[0][1:])
    if is_pivot_table and (role := infer_column_role(raw_table.sample[0][0])):
        return role == "item"
    has_item_corner = infer_column_role(raw_table.column_names[0]) == "item" and not one_hot
    return "item" in options.explicit_columns or has_item_corner


def _reject_long_table(raw_table: RawTable, column_indexes: list[int]) -> None:
    """Raise if one of the supposed rating columns holds ids or times."""
    if reason := detection.find_matrix_mismatch(raw_table, column_indexes):
        raise SqlsimError(
            f"{raw_table.name} is no matrix of ratings, since {reason}. Pass layout='long', "
            "or leave that column out with ignore=."
        )


def _reject_duplicate_columns(
    raw_table: RawTable, column_ids: list[str], role: str, options: LoadConfig
) -> None:
    """Raise if two columns have the same id and `options.duplicates` is not set."""
    counts = Counter(
        map(values.normalize_id_text, column_ids) if raw_table.is_untyped_text else column_ids
    )
    name = next((name for name, count in counts.items() if name and count > 1), None)
    if name and not options.duplicates:
        raise SqlsimError(
            f"{raw_table.name} has two columns named {name!r}. Rename one, or choose with "
            f"duplicates= how to merge them if they are one {role}."
        )


def _build_row_number(cells: sa.ColumnElement[object]) -> sa.ColumnElement[int]:
    """Build a row number that skips blank rows, so that they do not shift generated ids."""
    is_nonblank = sa.func.trim(sa.func.array_to_string(cells, "")) != ""
    nonblank_count = sa.func.count(sa.case((is_nonblank, 1)))
    return sa.type_coerce(nonblank_count.over(rows=(None, 0)), sa.BigInteger)


def _has_count_column(raw_table: RawTable, column_indexes: list[int], options: LoadConfig) -> bool:
    """Return whether the first column counts the ratings of its row, as in the Jester files."""
    if (
        raw_table.header is not None
        or any(options.explicit_columns.values())
        or len(raw_table.sample) < 20
    ):
        return False
    text_markers, numeric_markers = values.parse_missing_markers(options.missing)

    def is_rating(cell: str) -> bool:
        if re.fullmatch(values.NUMBER_PATTERN, cell):
            return float(cell) not in numeric_markers
        return cell.lower() not in text_markers

    return all(
        row[column_indexes[0] : column_indexes[0] + 1]
        == [str(sum(is_rating(row[index]) for index in column_indexes[1:] if index < len(row)))]
        for row in raw_table.sample
    )


def _find_id_column(
    raw_table: RawTable, column_indexes: list[int], role: str, options: LoadConfig, one_hot: bool
) -> int | None:
    """Return the index of the column of row ids, or None if the rows are to be numbered."""
    names, choice = raw_table.column_names, options.columns.get(role, AUTO)
    if choice is None or (choice is AUTO and not raw_table.has_ids):
        return None
    if choice is not AUTO:
        if choice == "1" and "1" not in names:
            return 0
        return names.index(resolve_column_name(choice, names, f"{role}_column", raw_table.name))
    first_index, sample = column_indexes[0], raw_table.get_sample_values(column_indexes[0])
    if one_hot:  # here an item may be named "book" or "name"
        if all(map(is_boolean_text, sample)) and names[first_index] not in ("", "id"):
            return None
        if not {"0", "1"} <= {*sample} or sample == [*map(str, range(len(sample)))]:
            return first_index
    if raw_table.header is not None and is_row_id_header(names[first_index]):
        return first_index
    if first_index in raw_table.text_columns or (sample and not is_mostly_numeric(sample)):
        return first_index
    for index in column_indexes:  # a column with an id name may also follow the ratings
        if (
            raw_table.header
            and infer_column_role(names[index]) == role
            and not is_mostly_numeric(raw_table.get_sample_values(index))
        ):
            return index
    are_integers = get_python_type(raw_table.columns[first_index]) is not float and all(
        map(str.isdecimal, sample)
    )
    if are_integers and len({*sample}) == len(sample) == len(raw_table.sample):
        raise SqlsimError(
            f"Column {names[first_index]!r} of {raw_table.name} could hold ids or ratings. "
            f"Pass {role}_column={names[first_index]!r}, or {role}_column=None to number the rows."
        )
    return None
