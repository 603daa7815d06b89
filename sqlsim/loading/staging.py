"""Parses and validates every row of a load before the database is modified."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, double
from sqlsim.loading import times, values
from sqlsim.loading.options import LoadConfig, to_list
from sqlsim.loading.raw_table import get_python_type
from sqlsim.query.cte import Query
from sqlsim.query.source import MAX_RATING_MAGNITUDE, MIN_RATING_MAGNITUDE, build_rating_lookup
from sqlsim.storage.schema import MAX_ID_LENGTH

ID_ROLES = ("user", "item")
ROWID = sa.literal_column("rowid", sa.BigInteger)

_MISSING_ID = "missing id"  # in the `error` column: the row is skipped, and does not raise
_ID_TYPES = {"integer": sa.BigInteger, "text": sa.Text}


@dataclass(frozen=True)
class RatingColumns:
    """The unparsed cells of one input, with one rating in each row. Mappings are by role."""

    name: str
    columns: Mapping[str, Expression]  # user and item; rating and time if there are any
    describe_location: Callable[[int, str], str]  # from (row index, role), for an error
    column_names: Mapping[str, str] = field(default_factory=dict)  # for the report
    samples: Mapping[str, Sequence[str]] = field(default_factory=dict)
    text_columns: Collection[str] = ()
    is_untyped_text: bool = False
    separator: str | None = None
    generated_id_role: str | None = None  # the role whose ids are row numbers from 1
    matrix_shape: tuple[str, int] | None = None  # (the role of its rows, its column count)
    one_hot: bool = False  # its ratings are only presence flags
    empty_document_ids: Sequence[str] = ()  # the ids of documents that have no rows

    @property
    def has_ratings(self) -> bool:
        return "rating" in self.columns and not self.one_hot

    def is_compatible_with(self, other: RatingColumns) -> bool:
        """Return whether both inputs agree on having ratings and on having generated ids."""
        return (
            self.has_ratings == other.has_ratings
            and self.generated_id_role == other.generated_id_role
        )


class StagingTable:
    """The parsed rows of a load, in input order, with counts for the report.

    Each id has an integer column and a text column, of which one is set. The stored type can
    therefore be chosen after the last input, and integer ids are sorted as numbers.
    """

    def __init__(self, workspace: Workspace, options: LoadConfig) -> None:
        self.workspace, self.options = workspace, options
        id_types = {
            f"{role}_{form}": type_ for role in ID_ROLES for form, type_ in _ID_TYPES.items()
        }
        value_types = {"rating": sa.Double, "rated_at": sa.DateTime, "error": sa.Text}
        self.table = workspace.create_table("staged_ratings", {**id_types, **value_types})
        self.inputs: list[RatingColumns] = []
        self.text_id_roles: set[str] = set()  # the roles whose ids are not all integers
        self.row_count = 0
        self.rating_count = 0
        self.blank_count = 0
        self.missing_id_count = 0
        self.zero_count = 0
        self._max_generated_id = 0

    def add_input(self, source: RatingColumns) -> None:
        """Parse and append the rows of `source`. Raise at the first invalid cell."""
        if self.inputs and not source.is_compatible_with(self.inputs[0]):
            raise SqlsimError(
                f"Only one of {self.inputs[0].name} and {source.name} has ratings or ids. "
                "Give both the same columns, or load them one at a time."
            )
        self.workspace.insert_from(self.table, self._select_parsed_rows(source))
        summary = self._summarize_new_rows(source)
        if summary.first_invalid_rowid is not None:
            raise self._build_cell_error(source, summary.first_invalid_rowid)
        if source.is_untyped_text and summary.rating_count:
            self._reject_totals(source, summary.last_rated_rowid)
        if source.matrix_shape and not (source.generated_id_role or self.options.duplicates):
            self._reject_duplicate_rows(source.name, *source.matrix_shape)
        self.text_id_roles.update(role for role in ID_ROLES if getattr(summary, f"{role}_texts"))
        self.inputs.append(source)
        self.row_count += summary.row_count
        self.rating_count += summary.rating_count
        self.blank_count += 0 if source.one_hot else summary.blank_count
        self.missing_id_count += summary.missing_id_count
        self.zero_count += summary.zero_count
        self._max_generated_id = summary.max_id or self._max_generated_id

    def build_id_column(self, role: str) -> Expression:
        """Build the ids of `role` in their stored type: integer if all are, and otherwise text."""
        integer, text = _get_id_columns(self.table, role)
        if role in self.text_id_roles or not self.rating_count:
            return sa.func.coalesce(text, values.cast_to_text(integer), type_=sa.Text)
        return integer

    def _summarize_new_rows(self, source: RatingColumns) -> Any:
        """Fetch one row of counts over the rows that were just inserted from `source`."""
        table, count = self.table, sa.func.count
        is_rated = table.c.rating.is_not(None)
        has_ids = (~_build_missing_id_predicate(table, role) for role in ID_ROLES)
        text_counts = (
            count(table.c[f"{role}_text"]).filter(is_rated).label(f"{role}_texts")
            for role in ID_ROLES
        )
        query = sa.select(
            count().label("row_count"),
            count(table.c.rating).label("rating_count"),
            count().filter(~is_rated, *has_ids).label("blank_count"),
            count().filter(table.c.error == _MISSING_ID).label("missing_id_count"),
            count().filter(table.c.rating == 0).label("zero_count"),
            sa.func.min(ROWID).filter(table.c.error != _MISSING_ID).label("first_invalid_rowid"),
            sa.func.max(ROWID).filter(is_rated).label("last_rated_rowid"),
            sa.func.max(table.c[f"{source.generated_id_role or 'user'}_integer"]).label("max_id"),
            *text_counts,
        )
        return self.workspace.fetch_first_row(query.where(self.row_count <= ROWID))

    def _build_cell_error(self, source: RatingColumns, rowid: int) -> SqlsimError:
        """Build the error that names the location and value of the invalid cell in row `rowid`."""
        query = sa.select(self.table.c.error).where(ROWID.in_([rowid]))
        role, _, value = self.workspace.fetch_first_row(query).error.partition(":")
        location = source.describe_location(rowid - self.row_count, role)
        if role == "rating" and self.options.values:
            return SqlsimError(
                f"{location}: values lacks {value!r:.60}. "
                "Give it a number, or None to leave those rows out."
            )
        message = f"{location}: {_describe_invalid_value(role, value)}"
        if source.matrix_shape and role == "rating":
            message += " Leave out a whole column with ignore=."
        return SqlsimError(message)

    def _select_parsed_rows(self, source: RatingColumns) -> Query:
        """Select the rows of `source` with the columns of `table`.

        Each stage is a subquery, so that no cell is parsed twice.
        """
        cells = sa.select(*(cell.label(role) for role, cell in source.columns.items())).subquery()
        casts = [values.try_cast_integer(cells.c[role]).label(f"{role}_cast") for role in ID_ROLES]
        if "time" in cells.c:
            casts.append(times.cast_to_number(cells.c.time).label("time_number"))
        cells = sa.select(cells, *casts).subquery()

        parsed = sa.select(
            cells,
            *(self._parse_integer_id(source, role, cells) for role in ID_ROLES),
            self._parse_rating(source, cells).label("value"),
            self._parse_time(source, cells).label("rated_at"),
        ).subquery()

        text_ids = []
        for role in ID_ROLES:
            text_id = values.parse_text_id(parsed.c[role], source.is_untyped_text)
            is_text = parsed.c[f"{role}_integer"].is_(None)
            text_ids.append(sa.case((is_text, text_id)).label(f"{role}_text"))
        is_blank = self._build_blank_predicate(parsed).label("is_blank")
        rows = sa.select(*parsed.c, *text_ids, is_blank).subquery()

        ids = (column for role in ID_ROLES for column in _get_id_columns(rows, role))
        has_missing_id = sa.or_(*(_build_missing_id_predicate(rows, role) for role in ID_ROLES))
        rating = sa.case((~rows.c.is_blank & ~has_missing_id, rows.c.value))
        return sa.select(*ids, rating, rows.c.rated_at, _build_error_column(source, rows))

    def _parse_integer_id(
        self, source: RatingColumns, role: str, cells: sa.FromClause
    ) -> Expression:
        """Build the column `<role>_integer`, which is NULL for an id that must stay text."""
        cell = cells.c[role]
        if role == source.generated_id_role:
            id: Expression = cell + self._max_generated_id
        elif role in source.text_columns:
            id = sa.cast(sa.null(), sa.BigInteger)
        else:
            is_untyped_text = source.is_untyped_text and get_python_type(cell) is str
            id = values.parse_integer_id(cell, cells.c[f"{role}_cast"], is_untyped_text)
        return id.label(f"{role}_integer")

    def _parse_rating(self, source: RatingColumns, cells: sa.FromClause) -> Expression:
        """Build the rating as a double: from `options.values`, from the cell, or 1 without one."""
        if self.options.values:
            if "rating" not in cells.c:
                raise SqlsimError(
                    "values needs the column that holds the words. Pass rating_column."
                )
            text = values.strip_whitespace(values.cast_to_text(cells.c.rating))
            return build_rating_lookup(text, self.options.values)
        if "rating" not in cells.c:
            return double(1)
        sample = source.samples.get("rating", ())
        decimal_separator = values.detect_decimal_separator(sample, source.separator, self.options)
        return values.parse_number(cells.c.rating, decimal_separator)

    def _parse_time(self, source: RatingColumns, cells: sa.FromClause) -> Expression:
        """Build the time in UTC, which is NULL if `source` has no time column."""
        if "time" not in cells.c:
            return sa.cast(sa.null(), sa.DateTime)
        return times.parse_timestamp(
            self.workspace,
            f"{source.name}, column {source.column_names['time']!r}",
            cells.c.time,
            cells.c.time_number,
            source.samples["time"],
            self.options.time_format,
        )

    def _build_blank_predicate(self, parsed: sa.FromClause) -> Expression:
        """Test whether the rating is blank, a missing marker, or mapped to None by `values`."""
        if "rating" not in parsed.c:
            return sa.false()
        markers, rating_map = to_list(self.options.missing), self.options.values
        if not rating_map:
            return values.is_blank(parsed.c.rating, parsed.c.value, markers)
        markers += [word for word, rating in rating_map.items() if rating is None]
        is_marker = values.is_blank(parsed.c.rating, double(sa.null()), markers)
        return is_marker & parsed.c.value.is_(None)

    def _reject_duplicate_rows(self, input_name: str, role: str, column_count: int) -> None:
        """Raise if an id heads two rows of a matrix, and so has over `column_count` cells."""
        integer, text = _get_id_columns(self.table, role)
        has_id = ~_build_missing_id_predicate(self.table, role)
        ids = sa.select(integer, text).where(self.row_count <= ROWID, has_id)
        duplicates = ids.group_by(integer, text).having(sa.func.count() > column_count)
        if duplicate := self.workspace.fetch_first_row(duplicates):
            raise SqlsimError(
                f"{input_name} has two rows for {duplicate[1] or duplicate[0]!r}, and a matrix has "
                f"one for each {role}. Rename one, or choose with duplicates= how to merge them."
            )

    def _reject_totals(self, source: RatingColumns, last_rowid: int) -> None:
        """Raise if the last row, or a matrix's last column, holds a spreadsheet's totals."""
        for role in ID_ROLES if source.matrix_shape else ID_ROLES[:1]:
            (id,) = self.workspace.fetch_first_row(
                sa.select(self.table.c[f"{role}_text"]).where(ROWID.in_([last_rowid]))
            )
            if id is not None and re.fullmatch(values.TOTALS_PATTERN, id):
                location = source.describe_location(last_rowid - self.row_count, role)
                raise SqlsimError(f"{location}: {_describe_invalid_value(role, id)}")


def _get_id_columns(rows: sa.FromClause, role: str) -> tuple[Expression, Expression]:
    """Return the integer column and the text column of the ids of `role`."""
    return rows.c[f"{role}_integer"], rows.c[f"{role}_text"]


def _build_missing_id_predicate(rows: sa.FromClause, role: str) -> Expression:
    integer, text = _get_id_columns(rows, role)
    return integer.is_(None) & text.is_(None)


def _build_error_column(source: RatingColumns, rows: sa.FromClause) -> Expression:
    """Build "<role>:<cell>" for a row's first invalid cell, `_MISSING_ID`, or NULL if valid."""
    formula_errors = values.SPREADSHEET_ERRORS if source.is_untyped_text else ()
    is_invalid: dict[str, Expression] = {}
    for role in ID_ROLES:
        text = rows.c[f"{role}_text"]
        is_invalid[role] = (sa.func.length(text) > MAX_ID_LENGTH) | text.in_(formula_errors)
    if "rating" in rows.c:
        in_range = sa.func.abs(rows.c.value).between(MIN_RATING_MAGNITUDE, MAX_RATING_MAGNITUDE)
        is_valid = sa.func.coalesce(in_range | (rows.c.value == 0), False)
        is_invalid["rating"] = ~rows.c.is_blank & ~is_valid
    if "time" in rows.c:
        is_time_blank = values.is_blank(rows.c.time, double(sa.null()))
        is_invalid["time"] = sa.case((rows.c.rated_at.is_(None), ~is_time_blank))
    missing_ids = [_build_missing_id_predicate(rows, role) for role in ID_ROLES]
    is_empty_row = sa.and_(*missing_ids, rows.c.is_blank if "rating" in rows.c else sa.true())
    return sa.case(
        (rows.c.is_blank if source.matrix_shape else is_empty_row, sa.null()),
        (sa.or_(*missing_ids), _MISSING_ID),
        *(
            (predicate, sa.func.concat(f"{role}:", values.cast_to_text(rows.c[role])))
            for role, predicate in is_invalid.items()
        ),
    )


def _describe_invalid_value(role: str, value: str) -> str:
    """Say why the cell `value` is invalid for `role`, and how to correct it."""
    literal = repr(value if len(value) <= 60 else f"{value[:60]}…")
    if role == "time":
        return (
            f"{literal} is not a time. Correct it, give the pattern as in time_format='%d/%m/%Y', "
            "or pass time_column=None."
        )
    if role == "rating":
        if re.fullmatch(values.AMBIGUOUS_NUMBER_PATTERN, value.strip()):
            return f"{literal} could have decimals or thousands. Pass decimal='.' or decimal=','."
        return (
            f"{literal} is not a rating, which is 0 or a number from "
            f"{MIN_RATING_MAGNITUDE:g} to {MAX_RATING_MAGNITUDE:g} in size. "
            f"Correct it, or pass missing={literal} if it stands for a blank."
        )
    if len(value) > MAX_ID_LENGTH:
        return (
            f"the id {literal} is longer than the limit of {MAX_ID_LENGTH:,} characters. "
            "Shorten it."
        )
    if re.fullmatch(values.TOTALS_PATTERN, value):
        return f"{literal} holds totals, which are not ratings. Delete them."
    return f"{literal} is a spreadsheet formula error, not the id of the {role}. Correct it."
