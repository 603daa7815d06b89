"""Detects the layout of a `RawTable` from its first rows.

The same predicates decide which layout an error suggests, and whether `layout=` is contradicted.
"""

import re
from collections.abc import Sequence
from itertools import combinations, pairwise

from sqlsim.loading.raw_table import RawTable
from sqlsim.loading.readers.headers import TextRow, get_row_width, is_boolean_text, is_number
from sqlsim.query.types import MISSING_MARKERS
from sqlsim.sources.columns import infer_column_role, is_id_name

_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[-/.]\d\d?[-/.]\d{4}.*")


def are_epoch_times(values: TextRow) -> bool:
    """Return whether all `values` look like Unix times in seconds or milliseconds."""
    return bool(values) and all(cell.isdecimal() and len(cell) in (9, 10, 13) for cell in values)


def find_matrix_mismatch(raw_table: RawTable, column_indexes: Sequence[int]) -> str | None:
    """Return why one of the columns holds ids or times instead of ratings, or None."""
    roles = (
        {infer_column_role(raw_table.column_names[index]) for index in column_indexes}
        if raw_table.header
        else set()
    )
    has_other_values = any(
        not are_epoch_times(raw_table.get_sample_values(index)) for index in column_indexes
    )
    for index in column_indexes:
        name, values = raw_table.column_names[index], raw_table.get_sample_values(index)
        role = infer_column_role(name) if raw_table.header else None
        if (raw_table.header and is_id_name(name)) or (
            role in ("user", "item") and "rating" in roles
        ):
            return f"column {name!r} holds ids"
        may_be_time = role == "time" or (not raw_table.header and len(raw_table.columns) <= 5)
        if may_be_time and has_other_values and are_epoch_times(values):
            return f"column {name!r} holds times"
    return None


def find_basket_mismatch(rows: Sequence[TextRow]) -> str | None:
    """Return why `rows` are evidently not lists of items, or None."""
    if rows and get_row_width(rows[0]) == 1 and re.fullmatch(r"\d+:", rows[0][0]):
        return "its lines come in blocks of one item's ratings"
    if len({get_row_width(row) for row in rows}) > 2 or not rows:
        return None
    name_by_role = {role: cell for cell in rows[0] if (role := infer_column_role(cell))}
    is_list_name = re.search(
        r"s\W*$|\d", name_by_role.get("item", "s")
    )  # as in "items" or "product 1"
    if {"user", "item"} <= name_by_role.keys() and not is_list_name:
        return f"it has the columns {name_by_role['user']!r} and {name_by_role['item']!r}"
    columns = [[cell for cell in column if cell] for column in zip(*rows[1:], strict=False)]
    is_time_column = [
        bool(cells) and (are_epoch_times(cells) or all(map(_DATE.fullmatch, cells)))
        for cells in columns
    ]
    if any(is_time_column) and not all(is_time_column):
        return f"its column {is_time_column.index(True) + 1} holds times"
    return None


def has_item_columns(rows: Sequence[TextRow]) -> bool:
    """Return whether two or more named columns hold one-digit counts, as in a matrix."""
    count_columns = [
        cells
        for name, *cells in zip(*rows, strict=False)
        if not is_number(name) and all(len(cell) == 1 and cell.isdecimal() for cell in cells)
    ]
    return len(count_columns) > 1 and any("0" in cells for cells in count_columns)


def is_one_hot(rows: Sequence[TextRow]) -> bool:
    """Return whether all cells outside the first row and column are true or false markers."""
    cells = [cell for row in rows[1:] for cell in row[1:] if cell]
    return len(cells) > 1 and all(map(is_boolean_text, cells))


def has_leading_ids(rows: Sequence[TextRow]) -> bool | None:
    """Return whether each row starts with a basket id, or None if that could be an item."""
    first_matches = [re.fullmatch(r"(\D*)(\d{1,18})", row[0]) for row in rows]
    numbers = [int(match[2]) for match in first_matches if match]
    prefixes = {match[1] for match in first_matches if match}
    increments = {current - previous for previous, current in pairwise(numbers)}
    if not all(first_matches) or len(prefixes) != 1:
        return False
    is_increasing = min(increments, default=0) >= 1
    id_pattern = re.compile(re.escape(prefixes.pop()) + r"\d+")
    other_cells = [cell for row in rows for cell in row[1:] if cell]
    if other_cells and len(rows) > 1 and not any(map(id_pattern.fullmatch, other_cells)):
        return is_increasing or (None if len({*numbers}) == len(numbers) else False)
    min_row_count = 4 if increments == {1} else 10
    return None if other_cells and is_increasing and len(rows) >= min_row_count else False


def format_layout_hint(raw_table: RawTable) -> str:
    """Return a sentence that suggests `layout=` for each other layout that the sample fits."""
    hint = ""
    if _could_be_baskets(raw_table):
        hint += " If each line is a list of items, pass layout='baskets'."
    if _could_be_matrix(raw_table):
        hint += " If it is a matrix, pass layout='wide'."
    return hint


def _could_be_baskets(raw_table: RawTable) -> bool:
    rows = [*([raw_table.header] if raw_table.header else []), *raw_table.sample]
    if is_one_hot(rows) or find_basket_mismatch(rows):
        return is_one_hot(rows) and len(raw_table.columns) > 2
    if raw_table.header and any(map(infer_column_role, raw_table.header)):
        return False
    columns = [
        {*raw_table.get_sample_values(index)} for index in range(min(len(raw_table.columns), 8))
    ]
    text_values = [{cell for cell in column if not is_number(cell)} for column in columns]
    # The columns of a table have disjoint values, whereas an item may occur at any position.
    columns_overlap = any(left & right for left, right in combinations(text_values, 2))
    is_ragged = len({*map(get_row_width, raw_table.sample)}) > 2 and not any(
        "" in row[: get_row_width(row)] for row in rows
    )
    return columns_overlap or is_ragged


def _could_be_matrix(raw_table: RawTable) -> bool:
    value_indexes, ids = range(1, len(raw_table.columns)), raw_table.get_sample_values(0)
    columns = [
        [cell for cell in raw_table.get_sample_values(index) if cell.lower() not in MISSING_MARKERS]
        for index in value_indexes[:50]
    ]
    if (
        len(value_indexes) < 2
        or (raw_table.header is None and len({*map(len, raw_table.sample)}) > 2)
        or find_matrix_mismatch(raw_table, value_indexes)
        or not all(is_number(cell) for cells in columns for cell in cells)
    ):
        return False
    if len({*ids}) < len(ids) and (len(value_indexes) < 4 or not all(map(is_number, ids))):
        return False  # a matrix has one row for each id
    digit_counts = [
        max(len(re.split(r"[.,]", cell.lstrip("-"))[0]) for cell in cells)
        for cells in columns
        if cells
    ]
    # A few columns of different magnitudes are more likely ids and ratings.
    return len(value_indexes) > 4 or len({*digit_counts}) == 1
