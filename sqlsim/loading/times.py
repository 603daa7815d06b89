"""Builds SQL that parses cells as times in UTC. An invalid time becomes NULL."""

import re
from collections.abc import Sequence
from datetime import date, datetime

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, double, epoch_seconds
from sqlsim.loading.raw_table import get_python_type
from sqlsim.loading.values import cast_to_text, match_pattern, strip_whitespace
from sqlsim.query.source import JULIAN_DAY_RANGE, NUMERIC_TYPES, UNIX_EPOCH_JULIAN_DAY
from sqlsim.query.types import ColumnType
from sqlsim.sources.times import JULIAN_DAY, detect_time_encoding

_TIMESTAMPTZ = ColumnType("TIMESTAMPTZ", datetime)
_DAY_AND_MONTH = r"^\s*(\d\d?)([-/.])(\d\d?)[-/.]\d\d"
_NUMBER = r"[0-9]+([.,][0-9]+)?([eE][+]?[0-9]+)?"
_TIME_SUFFIXES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_NAMED_MONTH_FORMATS = [
    date_format.replace("%b", month)
    for date_format in ("%d %b %Y", "%b %d, %Y", "%b %d %Y", "%d-%b-%y", "%d-%b-%Y")
    for month in ("%b", "%B")
]
_MAX_EPOCH_SECONDS = 253_402_300_799  # the end of the year 9999


def cast_to_number(cell: Expression) -> Expression:
    """Cast `cell` to a double, or to NULL if it is not a number."""
    return (
        double(cell)
        if get_python_type(cell) in NUMERIC_TYPES
        else sa.try_cast(cast_to_text(cell), sa.Double)
    )


def parse_timestamp(
    workspace: Workspace,
    location: str,
    cell: Expression,
    number: Expression,
    sample: Sequence[str],
    time_format: str | None,
) -> Expression:
    """Parse `cell` with `time_format`, or with the formats that `sample` suggests.

    `number` is `cast_to_number(cell)` from a subquery. `location` names the column in errors.
    """
    if get_python_type(cell) in (date, datetime):
        return sa.case((sa.func.isfinite(cell), sa.cast(cell, sa.DateTime)))
    text = strip_whitespace(cast_to_text(cell))
    if time_format is None and sample and all(map(_is_compact_date, sample)):
        time_format = "%Y%m%d"
    if (
        time_format is None
        and sample
        and all(re.fullmatch(r"(19|20)\d\d", value) for value in sample)
    ):
        time_format = "%Y"
    if time_format is not None:
        return _parse_with_formats(text, [time_format])
    number = _convert_julian_days(location, number, sample)
    if get_python_type(cell) in NUMERIC_TYPES:
        return _convert_epoch(number)
    iso = sa.try_cast(sa.func.replace(text, "/", "-"), _TIMESTAMPTZ)
    year_first = sa.case((match_pattern(text, r"\d{4}[-/]\d.*"), sa.cast(iso, sa.DateTime)))
    date_formats = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", *_NAMED_MONTH_FORMATS]
    formatted = _parse_with_formats(
        text, ["%Y-%m-%dT%H:%M%z", "%Y-%m-%d %H:%M:%S %z", *_append_time_formats(date_formats)]
    )
    if any(re.match(_DAY_AND_MONTH, value) for value in sample):
        day_month_formats = _detect_date_formats(workspace, location, cast_to_text(cell))
        day_month_time = _parse_with_formats(text, _append_time_formats(day_month_formats))
        formatted = sa.case(
            (match_pattern(text, f"{_DAY_AND_MONTH}.*"), day_month_time), else_=formatted
        )
    else:  # otherwise %Y would parse the day of 01/02/03 as a year
        formatted = sa.case((~match_pattern(text, f"{_DAY_AND_MONTH}.*"), formatted))
    return sa.func.coalesce(_convert_epoch(number), year_first, formatted, type_=sa.DateTime)


def _convert_julian_days(location: str, number: Expression, sample: Sequence[str]) -> Expression:
    """Convert Julian days to Unix time. Raise if `sample` suggests a third time encoding."""
    texts = [cell.strip() for cell in sample if re.fullmatch(_NUMBER, cell.strip())]
    encoding = detect_time_encoding(float(text.replace(",", ".")) for text in texts)
    if encoding == JULIAN_DAY:
        seconds = sa.func.round((number - UNIX_EPOCH_JULIAN_DAY) * 86400, 3, type_=sa.Double)
        return sa.case((number.between(*JULIAN_DAY_RANGE), seconds), else_=number)
    if encoding:
        raise SqlsimError(
            f"{location}: {texts[0]!r} could be {encoding}, and would be misread as a Unix time. "
            "Save the column as dates, give digits a time_format such as '%Y%m%d%H%M%S', "
            "or pass time_column=None."
        )
    return number


def _is_compact_date(cell: str) -> bool:
    """Return whether `cell` is a date in the form YYYYMMDD."""
    return bool(re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", cell))


def _convert_epoch(number: Expression) -> Expression:
    """Convert a Unix time to a timestamp, or to NULL if it is out of range."""
    seconds = epoch_seconds(number)
    microseconds = sa.try_cast(seconds * 1e6, sa.BigInteger)
    timestamp = sa.func.make_timestamp(microseconds, type_=sa.DateTime)
    return sa.case((seconds.between(-6e10, _MAX_EPOCH_SECONDS), timestamp))


def _parse_with_formats(text: Expression, formats: list[str]) -> Expression:
    """Parse `text` with the first of the strptime `formats` that matches, or give NULL."""
    return sa.cast(sa.func.try_strptime(text, sa.func.list_value(*formats)), sa.DateTime)


def _append_time_formats(date_formats: Sequence[str]) -> list[str]:
    """Return each of `date_formats` with each of `_TIME_SUFFIXES`."""
    return [date_format + suffix for date_format in date_formats for suffix in _TIME_SUFFIXES]


def _detect_date_formats(workspace: Workspace, location: str, text: Expression) -> list[str]:
    """Return the formats of dates such as 01/02/2024, by scanning the whole column `text`.

    Raise if the values do not determine whether the day or the month comes first.
    """
    first_part, separator, second_part = (
        sa.func.regexp_extract(text, _DAY_AND_MONTH, group) for group in (1, 2, 3)
    )
    first, second = (sa.try_cast(part, sa.Integer) for part in (first_part, second_part))
    is_day_first, is_month_first, ambiguous_date = workspace.fetch_first_row(
        sa.select(
            sa.func.bool_or((first > 12) | (separator == ".")),
            sa.func.bool_or(second > 12),
            sa.func.min(sa.case((first != second, text))),
        )
    )
    if bool(is_day_first) == bool(is_month_first) and ambiguous_date is not None:
        raise SqlsimError(
            f"{location}: dates such as {ambiguous_date!r} could have the day or the month first. "
            "Specify the order, as in time_format='%d/%m/%Y' or time_format='%m/%d/%Y %H:%M'."
        )
    field_order = ("%d", "%m") if is_day_first else ("%m", "%d")
    return [separator.join((*field_order, year)) for separator in "/.-" for year in ("%y", "%Y")]
