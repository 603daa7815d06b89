"""Detects from a file's first rows where its table starts, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from sqlsim.errors import SqlsimError
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.values import (
    FALSE_MARKERS,
    TRUE_MARKERS,
    normalize_id_text,
    parse_missing_markers,
)
from sqlsim.query.types import MISSING_MARKERS
from sqlsim.sources.columns import LABEL_NAMES, infer_column_role, is_id_name, normalize_column_name

type TextRow = Sequence[str]

MAX_PREAMBLE_ROWS = 30  # the rows that are searched for a header

_ROW_ID_NAMES = ("", "unnamed0", "index", "year", "month", "week", "day", *LABEL_NAMES)
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_boolean_text(cell: str) -> bool:
    return cell.lower() in (*TRUE_MARKERS, *FALSE_MARKERS)


def is_mostly_numeric(cells: TextRow) -> bool:
    """Return whether more than half of the non-missing `cells` are numbers."""
    non_missing = [cell for cell in cells if cell.lower() not in MISSING_MARKERS]
    return 2 * sum(map(is_number, non_missing)) > len(non_missing)


def get_row_width(row: TextRow) -> int:
    """Return the number of cells up to and including the last non-blank one."""
    return next((len(row) - offset for offset, cell in enumerate(reversed(row)) if cell), 0)


def is_row_id_header(name: str) -> bool:
    """Return whether a matrix's first column holds row ids, judging by its `name`."""
    if infer_column_role(name) in ("user", "item", "time") or is_id_name(name):
        return True
    return normalize_column_name(name) in _ROW_ID_NAMES


def find_table_start(name: str, rows: Sequence[TextRow], options: LoadConfig) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    if options.expected_columns:
        return _find_record_table_start(name, rows, options)
    if options.header is not False and options.layout != "wide":
        for index, row in enumerate(rows[:MAX_PREAMBLE_ROWS]):
            if len(infer_header_roles([cell for cell in row if len(cell) > 1], options)) > 1:
                if not any(
                    get_row_width(earlier_row) >= get_row_width(row)
                    and any(map(is_number, earlier_row))
                    for earlier_row in rows[:index]
                ):
                    return index, True
                break
    start = _skip_title_rows(name, rows)
    if options.header is not None:
        return start, options.header
    row, rows_below = rows[start], [*filter(any, rows[start + 1 :])]
    if options.layout == "wide":
        return start, _is_matrix_header(name, row, rows_below, options)
    if any(map(is_number, row)):
        return start, len(infer_header_roles(row, options)) > 2
    return start, bool(infer_header_roles(row, options)) or any(
        _is_text_above_numbers(row, rows_below, index, options) for index in range(len(row))
    )


def has_names(row: TextRow, names: Collection[str]) -> bool:
    """Return whether `row` contains all of `names`, ignoring letter case."""
    cells = {normalize_id_text(cell).casefold() for cell in row}
    return {name.strip().casefold() for name in names} <= cells


def _find_record_table_start(
    name: str, rows: Sequence[TextRow], options: LoadConfig
) -> tuple[int, bool]:
    """Do `find_table_start` for records, whose `expected_columns` are names or positions."""
    width = max(map(get_row_width, rows))
    are_positions = all(
        column.isdecimal() and 0 < int(column) <= width for column in options.expected_columns
    )
    if options.header is not False and not are_positions:
        header_indexes = [
            index
            for index, row in enumerate(rows[:MAX_PREAMBLE_ROWS])
            if has_names(row, options.expected_columns)
        ]

        def rank_header(index: int) -> tuple[int, bool]:
            # A title may contain the names too, but is narrower or precedes a blank row.
            return get_row_width(rows[index]), any(map(any, rows[index + 1 : index + 2]))

        if header_indexes:
            return max(header_indexes, key=rank_header), True
    if width > 1:
        start = _skip_title_rows(name, rows)
    else:
        start = next((index for index, row in enumerate(rows) if any(row)), 0)
    if options.header is not None or not are_positions:
        return start, options.header is not False
    row, rows_below = rows[start], [*filter(any, rows[start + 1 :])]
    labels = [cell for cell in row if cell]
    has_word_above_numbers = any(
        any(map(str.isalpha, row[index]))
        and _is_text_above_numbers(row, rows_below, index, options)
        for index in range(len(row))
    )
    if not any(map(is_number, row)):
        return start, has_word_above_numbers or any(map(is_row_id_header, labels))
    if row[0] and is_row_id_header(row[0]) and has_names(row, options.expected_columns):
        return start, True
    # pandas names the columns of an array 0, 1, 2.
    is_range = len(labels) > 1 and any(
        labels == [*map(str, range(first, first + len(labels)))] for first in (0, 1)
    )
    if is_range or has_word_above_numbers:
        raise SqlsimError(
            f"The first row of {name} could be a header or a record. "
            "Pass header=True or header=False."
        )
    return start, False


def infer_header_roles(row: TextRow, options: LoadConfig) -> set[str]:
    """Return the roles, such as "user", that the cells of `row` would name as a header."""
    role_by_name = {
        normalize_column_name(str(name)): role
        for role, name in options.explicit_columns.items()
        if name is not None
    }
    if "label" in options.columns:
        role_by_name = {"id": "id", **dict.fromkeys(LABEL_NAMES, "label"), **role_by_name}
    roles = (
        role_by_name.get(normalize_column_name(cell)) or infer_column_role(cell)
        for cell in row
        if not is_number(cell)
    )
    return {role for role in roles if role}


def _skip_title_rows(name: str, rows: Sequence[TextRow]) -> int:
    """Return the index of the first row after titles, comments and blank rows."""

    def is_title(row: TextRow) -> bool:
        return (
            not any(row)
            or row[0].startswith("# ")
            or (get_row_width(row) < 2 and not is_number(row[0]))
        )

    start = next((index for index, row in enumerate(rows) if not is_title(row)), None)
    if start is None:
        raise SqlsimError(
            f"Found no table of two or more columns in {name}. Name its separator, as in "
            "separator=';'. If it is prose, pass layout='documents'."
        )
    # Lines such as "Exported on,Monday" are narrower than the table, and a blank row follows.
    ((table_width, _),) = Counter(get_row_width(row) for row in rows if any(row)).most_common(1)
    for index, row in enumerate(rows[start:MAX_PREAMBLE_ROWS], start):
        if not any(row):
            return index + _skip_title_rows(name, rows[index:])
        if get_row_width(row) >= table_width or get_row_width(row) > 2 or is_number(row[0]):
            break
    return start


def _is_text_above_numbers(
    row: TextRow, rows_below: Sequence[TextRow], index: int, options: LoadConfig
) -> bool:
    """Return whether `row[index]` is text and its column in `rows_below` is numeric."""
    markers, _ = parse_missing_markers(options.missing)
    if row[index].lower() in markers or is_number(row[index]):
        return False
    cells = [
        later_row[index]
        for later_row in rows_below
        if index < len(later_row) and later_row[index].lower() not in markers
    ]
    if index < 2 and options.layout != "wide" and "label" not in options.columns:
        # In an id column, a word among mostly numeric ids may be another id.
        return bool(cells) and all(map(is_number, cells))
    return is_mostly_numeric(cells)


def _is_matrix_header(
    name: str, row: TextRow, rows_below: Sequence[TextRow], options: LoadConfig
) -> bool:
    """Return whether `row` is the header of a matrix. Raise if it could also be ratings."""
    corner, *column_ids = row[: get_row_width(row)]
    if any(_is_text_above_numbers(row, rows_below, index, options) for index in range(1, len(row))):
        return True
    flags = [cell for later_row in rows_below for cell in later_row[1:] if cell]
    if flags and all(map(is_boolean_text, flags)):  # a one-hot table
        return not all(is_boolean_text(cell) for cell in column_ids if cell)
    if not all(column_ids) or len(set(column_ids)) < len(column_ids):
        return False
    if not is_number(corner) and (
        is_row_id_header(corner) or infer_header_roles([corner], options)
    ):
        return True
    are_integers = all(map(str.isdecimal, column_ids))
    if are_integers and (not is_number(corner) or column_ids == sorted(column_ids, key=int)):
        raise SqlsimError(
            f"The first row of {name} could be a header or ratings. "
            "Pass header=True or header=False."
        )
    return False
