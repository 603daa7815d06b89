"""Writes a review as a workbook, a CSV file or a Parquet file, without losing any verdict."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

lazy from xlsxwriter import Workbook
lazy from xlsxwriter.exceptions import XlsxFileError

from sqlsim.engines import Backend
from sqlsim.engines.files import copy_permissions, hold_working_directory
from sqlsim.engines.writing import iter_row_chunks
from sqlsim.errors import DatabaseError, SqlsimError, validate_boolean
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import open_workspace
from sqlsim.linkage.review import PairRows, Review
from sqlsim.linkage.verdicts import REVIEW_COLUMNS, PairTable, read_pairs
from sqlsim.results.display import write_csv
from sqlsim.results.reports import format_count

SUFFIXES = (".xlsx", ".csv", ".parquet")
MAX_WORKBOOK_ROWS = 1_048_575  # Excel's limit, less the header
MAX_NUMERIC_INTEGER = 10**11 - 1  # Excel shows longer integers in scientific notation
_ID_COLUMNS = ("id", "match_id", "group_id")
_GENERATED_COLUMN = re.compile(
    "(left|right|similarity|match|group)_.+|label|rank|score|overlap|probability|weight|weakest_link"
)
_OVERWRITE_HINT = "Choose another name, or pass overwrite=True to replace it."


@dataclass(frozen=True)
class ReviewExporter:
    backend: Backend
    review: Review

    def export(self, path: object, *, overwrite: bool) -> None:
        """Write a temporary file beside `path` and rename it, so that a failure changes nothing."""
        target, review = resolve_output_path(path), self.review
        suffix = target.suffix.lower()
        validate_boolean("overwrite", overwrite)
        with (
            hold_working_directory(target, self.backend.settings.lock_timeout) as directory,
            open_workspace(self.backend) as workspace,
            log_stage("Export review") as stage,
        ):
            pairs = review.build_pair_rows(workspace)
            if suffix == ".xlsx":
                pairs = _arrange_for_workbook(review, pairs)
            pairs = _add_verdicts(review, pairs, include_all=suffix == ".xlsx")
            stage.row_count = len(pairs.rows)
            if suffix == ".xlsx" and len(pairs.rows) > MAX_WORKBOOK_ROWS:
                raise SqlsimError(
                    f"The result has {len(pairs.rows):,} rows, and an Excel sheet holds "
                    f"{MAX_WORKBOOK_ROWS:,}. Export it as .csv or .parquet."
                )
            query = review.select_side_by_side(workspace, pairs)
            names, temporary_path = query.selected_columns.keys(), directory / f"export{suffix}"
            rows = chain.from_iterable(iter_row_chunks(workspace.connection, query))
            try:
                if suffix == ".parquet":
                    workspace.backend.write_parquet(workspace.connection, query, temporary_path)
                elif suffix == ".csv":
                    with temporary_path.open("w", encoding="utf-8", newline="") as file:
                        write_csv(file, names, rows)
                else:
                    _write_workbook(temporary_path, names, rows, len(pairs.rows))
                # Checked last, since a person may have saved verdicts in the meantime.
                if not overwrite and (previous := read_previous_export(self.backend, target)):
                    _validate_verdicts_retained(review, previous, pairs, names, target)
                if target.exists():
                    copy_permissions(target, temporary_path)
                temporary_path.replace(target)
            except (OSError, XlsxFileError) as error:
                reason = getattr(error, "strerror", error)
                raise DatabaseError(f"Cannot write {target}: {reason}.") from error


def resolve_output_path(path: object) -> Path:
    """Return `path` as an absolute path, or raise if no export can be written to it."""
    if not (isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in SUFFIXES):
        raise SqlsimError(f"Cannot export to {path}. End its name in .xlsx, .csv or .parquet.")
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise SqlsimError(f"Cannot export to {path}: there is no directory {target.parent}.")
    if target.is_dir():
        raise SqlsimError(f"Cannot export to {path}: it is a directory.")
    return target


def read_previous_export(backend: Backend, path: Path) -> PairTable | None:
    """Read the export at `path`, or return None if there is no file. Raise for any other file."""
    if not (path.exists() and path.stat().st_size):
        return None
    message = f"{path} exists, and is not an export of matches or groups. {_OVERWRITE_HINT}"
    try:
        previous = read_pairs(backend, path, "The file")
    except SqlsimError as error:
        raise SqlsimError(message) from error
    if not {*REVIEW_COLUMNS} <= {*previous.column_names}:
        raise SqlsimError(message)
    return previous


def _build_pair_key(review: Review, left_id: object, right_id: object) -> object:
    """The two ids of one table are an unordered pair."""
    return (left_id, right_id) if len(review.sources) == 2 else frozenset((left_id, right_id))


def _validate_verdicts_retained(
    review: Review, previous: PairTable, pairs: PairRows, names: Sequence[str], path: Path
) -> None:
    """Raise if the new export lacks a verdict of `previous`, or a column that a person needs."""
    filled = PairTable((), [row for row in previous.rows if str(row[2] or "").strip()])
    id_index, match_index = (pairs.names.index(name) for name in REVIEW_COLUMNS[:2])
    written = {
        (_build_pair_key(review, row[id_index], row[match_index]), row[0] == "yes")
        for row in pairs.rows
        if row[0]
    }
    retained_count = sum(
        (_build_pair_key(review, left_id, right_id), is_match) in written
        for left_id, right_id, is_match in filled.parse_verdicts(
            review.sources[0].id_type, review.sources[-1].id_type
        )
    )
    losses = [
        f"the column {name!r}"
        for name in previous.column_names
        if name not in names and (filled.rows or not _GENERATED_COLUMN.fullmatch(name))
    ]
    if lost_count := len(filled.rows) - retained_count:
        losses.insert(0, format_count(lost_count, "verdict"))
    if losses:
        raise SqlsimError(f"Replacing {path} would lose {losses[0]} in it. {_OVERWRITE_HINT}")


def _arrange_for_workbook(review: Review, pairs: PairRows) -> PairRows:
    """Keep one row for each pair, with the pair's own score, and put the least certain first."""
    names, rows = [*pairs.names], pairs.rows
    if review.fetch_links is not None:
        size_index, match_index = names.index("group_size"), names.index("match_id")
        rows = [
            (row[0], row[match_index], row[-1], row[1], *row[size_index : size_index + 2])
            for row in rows
            if row[match_index] is not None or row[size_index] == 1
        ]
        score_name = names[-1].removeprefix("match_")
        names = ["id", "match_id", score_name, "group_id", "group_size", "weakest_link"]
    score_index = names.index("probability" if "probability" in names else "score")
    sign = -1 if review.is_distance else 1

    def get_certainty(row: Sequence[Any]) -> float:
        return math.inf if row[score_index] is None else sign * row[score_index]

    return PairRows(names, sorted(rows, key=get_certainty))


def _add_verdicts(review: Review, pairs: PairRows, *, include_all: bool) -> PairRows:
    """Prepend the column `verdict`. `include_all` appends the labelled pairs that `pairs` lacks."""
    verdicts = {
        _build_pair_key(review, left_id, right_id): {
            "verdict": "yes" if is_match else "no",
            "id": left_id,
            "match_id": right_id,
        }
        for left_id, right_id, is_match in review.verdicts
    }
    names, rows = ["verdict", *pairs.names], []
    id_index, match_index = (pairs.names.index(name) for name in REVIEW_COLUMNS[:2])
    for row in pairs.rows:
        entry = verdicts.pop(_build_pair_key(review, row[id_index], row[match_index]), {})
        rows.append((entry.get("verdict"), *row))
    if include_all:
        rows += (tuple(map(entry.get, names)) for entry in verdicts.values())
    return PairRows(names, rows)


def _write_workbook(
    path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]], row_count: int
) -> None:
    """Write each cell with an explicit type, so that no text becomes a formula, link or number."""
    with Workbook(path, {"constant_memory": True, "tmpdir": path.parent}) as workbook:
        sheet = workbook.add_worksheet("review")
        bold, text, fraction = (
            workbook.add_format(style)
            for style in ({"bold": True}, {"num_format": "@"}, {"num_format": "0.000"})
        )
        is_value = [name.startswith(("left_", "right_")) for name in names]
        for column, name in enumerate(names):
            sheet.set_column(column, column, max(len(name) + 4, 24 if is_value[column] else 10))
            sheet.write_string(0, column, name, bold)
        for row_index, row in enumerate(rows, 1):
            for column, value in enumerate(row):
                if value is None:
                    continue
                if names[column] not in _ID_COLUMNS and _is_spreadsheet_number(value):
                    is_score = isinstance(value, float) and not is_value[column]
                    sheet.write_number(row_index, column, value, fraction if is_score else None)
                elif (string := str(value)).startswith("<r>"):
                    # write_string would take it for XlsxWriter's own rich-text XML.
                    sheet.write_rich_string(row_index, column, "<", "r", string[2:], text)
                else:
                    sheet.write_string(row_index, column, string, text)
        sheet.freeze_panes(1, 1)
        sheet.autofilter(0, 0, row_count, len(names) - 1)
        sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        choices = {"validate": "list", "source": ["yes", "no"], "show_error": False}
        sheet.data_validation(1, 0, max(row_count, 1), 0, choices)


def _is_spreadsheet_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) <= MAX_NUMERIC_INTEGER
