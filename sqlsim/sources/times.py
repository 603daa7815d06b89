"""Detects numeric times that are not in seconds, or in fractions of one, since 1970."""

import re
from collections import Counter
from collections.abc import Iterable

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.functions import to_number
from sqlsim.query.cte import RowFetcher
from sqlsim.query.source import JULIAN_DAY_RANGE, NUMERIC_TYPES, RatingSource
from sqlsim.sources.lookups import SAMPLE_ROWS, select_any_row

JULIAN_DAY = "a Julian day"
MIN_SAMPLE_SHARE = 0.9  # below 1, to allow for placeholders such as 99999999

# The values that each encoding has for recent dates. As Unix times, they would be implausible.
RANGES_BY_ENCODING = {
    "a day number of a spreadsheet, or since 1970": (10_000, 70_000),
    "a count of hours since 1970": (350_000, 620_000),
    JULIAN_DAY: JULIAN_DAY_RANGE,
    "a count of minutes since 1970": (21_000_000, 37_000_000),
    "a count of microseconds since 1601": (1.2e16, 1.45e16),
    "a Windows FILETIME": (1.2e17, 1.45e17),
    "a count of .NET ticks": (6.25e17, 6.5e17),
}
# YYYY, then any leading part of MMDDhhmmss, then any milliseconds.
COMPACT_DATE_PATTERN = re.compile(
    r"(19|20)\d\d((0[1-9]|1[0-2])(([0-2]\d|3[01])(([01]\d|2[0-3])([0-5]\d([0-5]\d(\d{3})?)?)?)?)?)?"
)


def detect_time_encoding(numbers: Iterable[float]) -> str | None:
    """Describe the encoding that nearly all positive `numbers` fit. None means Unix time."""
    counts = Counter(_classify_number(number) for number in numbers if number > 0)
    min_count = MIN_SAMPLE_SHARE * counts.total()
    return next((name for name, count in counts.items() if count >= min_count), None)


def _classify_number(number: float) -> str | None:
    if number.is_integer() and COMPACT_DATE_PATTERN.fullmatch(f"{number:.0f}"):
        return "a date or a year"
    encodings = (name for name, (low, high) in RANGES_BY_ENCODING.items() if low <= number < high)
    return next(encodings, None)


def validate_time_encoding(fetch_rows: RowFetcher, source: RatingSource) -> None:
    """Raise if the time column holds numbers that `source` would convert to wrong times."""
    if source.time is None or getattr(source.time.type, "kind", None) not in (*NUMERIC_TYPES, str):
        return
    number, seconds = to_number(source.time), source.build_seconds()
    is_julian_day = number.between(*JULIAN_DAY_RANGE) & (seconds != number)  # only on SQLite
    times = sa.select(number, is_julian_day).where(source.time.is_not(None)).limit(SAMPLE_ROWS)
    numbers = [value for value, is_converted in fetch_rows(times) if value and not is_converted]
    encoding = detect_time_encoding(numbers)
    if encoding:
        example = next(value for value in numbers if _classify_number(value) == encoding)
        raise SqlsimError(
            f"Column {source.time.name!r} holds {example:.17g}, which looks like {encoding} and "
            "would be misread as a Unix time. Convert it to a timestamp in a view."
        )
    has_small_numbers = any(0 < value < JULIAN_DAY_RANGE[0] for value in numbers)
    if has_small_numbers and fetch_rows(select_any_row(source.relation, is_julian_day)):
        raise SqlsimError(
            f"Column {source.time.name!r} mixes numbers that SQLite reads as Julian days with "
            "smaller ones. Convert it in a view, as with datetime(time, 'unixepoch')."
        )
