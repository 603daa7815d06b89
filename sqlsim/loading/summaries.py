"""Finds the rows of a file that are not records: totals, units, footers and repeated headers."""

import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.loading import values
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import RawTable
from sqlsim.loading.readers.headers import is_number
from sqlsim.query.cte import Query

_TOTAL = r"(?i:((grand|sub)[- ]?)?(totals?|sum|summe|gesamt|totaal|totale)( ?\(.*\))? ?:?)"
_MEAN = r"(?i:(average|avg|mean) ?:?)"
_SUBTOTAL = r"(?i:.+ total|totals? .+)"  # a spreadsheet's "North Total", but also "Total Recall"
_MARGIN = "All"  # the last row of pandas' pivot_table(margins=True)
_FOOTER = (
    r"(?is)(sources?|notes?) ?:.*|(exported|generated|printed)\b.*[\d:].*"
    r"|\(?\d+ rows?\b.*|# .*|[-=`*_]{3,}"
)
_AMOUNT = r"[^\w\s]{0,2} ?\d[\d.,\s]*[^\w\s]?"
_MAX_FOOTER_ROWS = 10
_MAX_LABEL_COLUMNS = 4
_MAX_SUMMED_COLUMNS = 5
_TOLERANCE = 0.002  # relative, since a spreadsheet saves rounded values


class _Row(NamedTuple):
    """`label` is the first cell with a letter, so it may follow an index or a year.

    In a row without such a cell, it is the first non-blank cell. A blank cell is "".
    """

    label: str
    cells: Sequence[str]


type Rows = Mapping[int, _Row]  # by row index


def check_units_row(raw_table: RawTable, options: LoadConfig) -> None:
    """Raise if the first row has units above numeric columns, and no other text."""
    rows = [row for row in raw_table.sample if any(row)]
    if len(rows) < 3:
        return
    missing_markers, _ = values.parse_missing_markers(options.missing)
    units = {}
    for index, cell in enumerate(rows[0]):
        if cell.lower() in missing_markers:
            continue
        cells_below = [row[index] for row in rows[1:] if index < len(row) and row[index]]
        if cells_below and all(map(_is_amount, cells_below)) and not _is_amount(cell):
            units[index] = cell
        elif not re.fullmatch(r"-|[(\[].*[)\]]", cell):
            return
    units.pop(0, None)  # text in the first column may be an id
    if unit := next(iter(units.values()), None):
        raise SqlsimError(
            f"{raw_table.name}, {raw_table.describe_location(0)} holds units such as {unit!r:.60}, "
            f"and is not a record. Delete it, or pass missing={unit!r:.60} if that stands for a "
            "blank."
        )


def find_summary_rows(
    workspace: Workspace,
    raw_table: RawTable,
    row_index: Expression,
    cells: Mapping[str, Expression],
    id_column: str | None,
    options: LoadConfig,
) -> list[int]:
    """Return the indexes of the rows that are not records, and report them in `options.notes`.

    A label alone is not sufficient, since Total is also a company. The row must also hold the sums
    of the other rows, or lack an id where the others have numbered ids.
    """
    labelled_rows, last_rows = _fetch_candidate_rows(workspace, raw_table, row_index, cells)
    rows = {**labelled_rows, **last_rows}
    id_index = list(cells).index(id_column) if id_column and id_column in cells else None
    sample_ids = _get_named_sample(raw_table, id_column)
    numbered_id_count = sum(bool(re.search(r"\d", id)) for id in sample_ids)
    has_numbered_ids = bool(sample_ids) and 2 * numbered_id_count >= len(sample_ids)

    def is_footer(index: int) -> bool:
        first_cell, *other_cells = rows[index].cells
        if not other_cells or any(other_cells):
            return False
        is_sentence = id_index == 0 and all(map(is_number, sample_ids[:1])) and " " in first_cell
        return is_sentence or bool(re.fullmatch(_FOOTER, first_cell))

    def match_labels(pattern: str) -> set[int]:
        return {index for index, row in labelled_rows.items() if re.fullmatch(pattern, row.label)}

    header_names = {*filter(None, raw_table.header or ())}
    excluded = {*takewhile(is_footer, last_rows)}
    excluded |= {
        index for index, row in labelled_rows.items() if {*filter(None, row.cells)} == header_names
    }
    last_index = next((index for index in last_rows if index not in excluded), None)
    totals = (match_labels(f"{_TOTAL}|{_MEAN}") - excluded) | (match_labels(_MARGIN) & {last_index})
    subtotals = match_labels(_SUBTOTAL) - totals - excluded
    if last_index is not None:
        last_row = rows[last_index]
        if not last_row.cells[0] and _is_amount(last_row.label):
            totals.add(last_index)  # a totals row without a label
    if not totals:  # subtotals are followed by a grand total
        subtotals &= {last_index}

    candidates = {index: rows[index] for index in totals | subtotals}
    if id_index is not None and has_numbered_ids:
        candidates = {
            index: row
            for index, row in candidates.items()
            if row.cells[id_index] in ("", row.label)
        }
        excluded |= {
            index
            for index, row in candidates.items()
            if index in labelled_rows and (index in totals or row.cells[id_index])
        }
    unverified = {index: row for index, row in candidates.items() if index not in excluded}
    excluded |= {
        *_find_aggregate_rows(workspace, raw_table, row_index, cells, unverified, excluded, options)
    }

    def describe_row(index: int) -> str:
        return (
            f"{raw_table.describe_location(index)} of {raw_table.name} ({rows[index].label!r:.40})"
        )

    if excluded:
        others = f", and {len(excluded) - 1:,} more such rows" if len(excluded) > 1 else ""
        options.notes.append(
            f"Left out {describe_row(min(excluded))}, which is not a record{others}."
        )
    if last_index in totals - excluded and last_index in labelled_rows:
        reason = "has an id"
        if last_index in candidates:
            reason = "does not hold the sums of the other rows"
        options.notes.append(f"Read {describe_row(last_index)} as a record, since it {reason}.")
    return sorted(excluded)


def _is_amount(cell: str) -> bool:
    """Return whether `cell` is a number, with or without a currency symbol or percent sign."""
    return is_number(cell) or bool(re.fullmatch(_AMOUNT, cell))


def _get_named_sample(raw_table: RawTable, column_name: str | None) -> list[str]:
    """Return the sample values of the column `column_name`, or [] if there is no such column."""
    names = raw_table.column_names
    return raw_table.get_sample_values(names.index(column_name)) if column_name in names else []


def _fetch_candidate_rows(
    workspace: Workspace,
    raw_table: RawTable,
    row_index: Expression,
    cells: Mapping[str, Expression],
) -> tuple[Rows, Rows]:
    """Fetch the rows that start like a summary or the header, and the last rows in reverse."""
    first_cell = sa.func.coalesce(*cells.values(), None)
    leading_texts = (
        sa.case((sa.func.regexp_matches(cell, r"\pL", type_=sa.Boolean), cell))
        for cell in islice(cells.values(), _MAX_LABEL_COLUMNS)
    )
    label = sa.func.coalesce(*leading_texts, first_cell)
    query = sa.select(row_index, label, *cells.values())

    def fetch_rows(query: Query) -> Rows:
        return {
            index: _Row(row_label, [cell or "" for cell in row])
            for index, row_label, *row in workspace.fetch_rows(query)
        }

    has_label = values.match_pattern(label, f"{_TOTAL}|{_MEAN}|{_SUBTOTAL}|{_MARGIN}")
    is_header = first_cell == next(filter(None, raw_table.header or ()), None)
    return (
        fetch_rows(query.where(has_label | is_header)),
        fetch_rows(query.order_by(row_index.desc()).limit(_MAX_FOOTER_ROWS)),
    )


def _choose_amount_columns(
    raw_table: RawTable, names: Sequence[str], candidates: Rows
) -> list[int]:
    """Return the indexes of the columns in which the `candidates` may hold an aggregate.

    A row counter or a constant before the label is skipped: 0 + 1 + 2 equals the next index, 3,
    and a constant equals its own mean.
    """
    label_index = max((row.cells.index(row.label) for row in candidates.values()), default=0)

    def is_counter_or_constant(name: str) -> bool:
        sample = _get_named_sample(raw_table, name if name in raw_table.column_names else "")
        if not all(re.fullmatch(r"\d{1,18}", cell) for cell in sample):
            return False
        return {int(right) - int(left) for left, right in pairwise(sample)} in ({0}, {1})

    return [
        index
        for index, name in enumerate(names)
        if any(_is_amount(row.cells[index]) for row in candidates.values())
        and not (index < label_index and is_counter_or_constant(name))
    ][:_MAX_SUMMED_COLUMNS]


def _find_aggregate_rows(
    workspace: Workspace,
    raw_table: RawTable,
    row_index: Expression,
    cells: Mapping[str, Expression],
    candidates: Rows,
    excluded: set[int],
    options: LoadConfig,
) -> Iterator[int]:
    """Yield the `candidates` that hold the sums or means of all records, or the sums of a block."""
    names = list(cells)
    columns = [
        cells[names[index]] for index in _choose_amount_columns(raw_table, names, candidates)
    ]
    if not columns:
        return
    sample = [cell for row in raw_table.sample for cell in row]
    decimal = values.detect_decimal_separator(sample, raw_table.separator, options)
    amount_columns = (values.parse_quantity(column, decimal).label(None) for column in columns)
    query = sa.select(row_index, *amount_columns).order_by(row_index)

    # One pass in Python: with window functions, DuckDB took over a minute for 300,000 rows.
    record_count, sums, value_counts = 0, [0.0] * len(columns), [0] * len(columns)
    checkpoints = []  # each candidate, with the count and the sums of the records above it
    for index, *amounts in workspace.connection.execute(query):
        if index in candidates:
            checkpoints.append((index, amounts, record_count, [*sums]))
        elif index not in excluded:
            record_count += 1
            for column_index, amount in enumerate(amounts):
                if amount is not None and math.isfinite(amount):
                    sums[column_index] += amount
                    value_counts[column_index] += 1
    means = [total / max(count, 1) for total, count in zip(sums, value_counts, strict=True)]

    previous_count, previous_sums = 0, [0.0] * len(columns)
    for index, amounts, count_above, sums_above in checkpoints:
        label = candidates[index].label
        expected_rows = []
        if record_count > 1 and not re.fullmatch(_MEAN, label):
            if count_above in (0, record_count):
                expected_rows.append(sums)
            if count_above > previous_count and len(candidates) > 1:
                expected_rows.append([*map(operator.sub, sums_above, previous_sums, strict=True)])
        if 2 < record_count == count_above and re.fullmatch(f"{_MEAN}|{_MARGIN}", label):
            expected_rows.append(means)
        previous_count, previous_sums = count_above, sums_above
        # A labelled row may have the sum of one column and the mean of another.
        quantifier = any if re.fullmatch(f"{_TOTAL}|{_MEAN}", label) else all
        for expected_row in expected_rows:
            matches = [
                math.isclose(amount, expected, rel_tol=_TOLERANCE)
                for amount, expected in zip(amounts, expected_row, strict=True)
                if amount
            ]
            if matches and quantifier(matches):
                yield index
