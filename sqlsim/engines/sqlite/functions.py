"""SQLite's implementations of the portable functions."""

import math
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from sqlsim import functions
from sqlsim.functions import Expression, double, epoch_seconds, rewrite
from sqlsim.query.cte import LookupJoin
from sqlsim.query.source import JULIAN_DAY_RANGE, UNIX_EPOCH_JULIAN_DAY, number_to_seconds
from sqlsim.query.types import MISSING_MARKERS

# For builds without SQLite's optional math functions.
_MATH_FUNCTIONS: dict[str, Callable[..., float]] = {
    "sqrt": math.sqrt,
    "power": math.pow,
    "ln": math.log,
    "log10": math.log10,
    "ceil": lambda value: float(math.ceil(value)),
}

rewrite(functions.greatest, "sqlite")(sa.func.max)
rewrite(functions.least, "sqlite")(sa.func.min)
rewrite(functions.exact, "sqlite")(lambda text: sa.type_coerce(text, sa.Text).collate("BINARY"))
rewrite(functions.json_field, "sqlite")(lambda template, array, index: array.op("->>")(index))
# RAISE works only in a trigger, but an invalid JSON path is quoted in the error.
rewrite(functions.fail, "sqlite")(lambda message: sa.func.json_extract("{}", message))
# On an application's Engine, floor() is SQLAlchemy's Python function, which fails on NULL.
rewrite(functions.floor, "sqlite")(lambda value: -sa.func.ceil(-value))


rewrite(functions.now, "sqlite")(lambda: _convert_julian_day(sa.func.julianday("now")))


@compiles(LookupJoin, "sqlite")
def _compile_lookup_join(join: LookupJoin, compiler: Any, **options: Any) -> str:
    """Force the join order. SQLite assumes that a grouped CTE is tiny, and may scan it per row."""
    left, _, right = compiler.visit_join(join, **options).rpartition(" JOIN ")
    return f"{left} CROSS JOIN {right}"


@rewrite(functions.unindexed, "sqlite")
def _build_unindexed(column: Expression) -> Expression:
    """Apply unary plus, which stops SQLite from using an index on `column`."""
    return sa.UnaryExpression(column, operator=sa.sql.operators.custom_op("+"), type_=sa.Text())


@rewrite(functions.is_present, "sqlite")
def _build_is_present(id: Expression) -> Expression:
    value = _build_unindexed(id)  # numbers sort before text, and text before blobs
    empty, blob = sa.literal_column("''", sa.Text), sa.literal_column("x''", sa.Text)
    if getattr(id.type, "kind", str) is str:
        return (value != empty) & (value < blob)
    # In a column of numbers, a text of only spaces, dashes, dots or question marks is blank too.
    is_blank = sa.func.lower(
        sa.func.trim(id, sa.literal_column("char(9, 10, 13, 32, 45, 46, 63)"))
    ).in_([sa.literal_column(f"'{marker}'") for marker in MISSING_MARKERS])
    return (value < empty) | ((value < blob) & ~is_blank)


@rewrite(functions.to_number, "sqlite")
def _build_to_number(value: Expression) -> Expression:
    # CAST converts any other text to 0, but only numeric text compares equal to its cast.
    return sa.case((double(value) == value, double(value)))


def _convert_julian_day(day: Expression) -> Expression:
    """Convert to Unix seconds, rounded to the millisecond precision of SQLite's date functions."""
    return (
        sa.func.round((double(day) - UNIX_EPOCH_JULIAN_DAY) * 86_400_000, type_=sa.Double) / 1000.0
    )


@rewrite(number_to_seconds, "sqlite")
@rewrite(functions.to_seconds, "sqlite")
def _build_to_seconds(time: Expression) -> Expression:
    """Convert a column that may mix ISO text, Julian days and Unix times to Unix seconds."""
    # julianday() accepts a zone only as Z or +01:00, so UTC, +01 and +0100 are rewritten.
    text = sa.func.replace(time, "UTC", "Z", type_=sa.Text)
    hours, minutes = (
        sa.func.substr(text, 1, sa.func.length(text) - 2, type_=sa.Text),
        sa.func.substr(text, -2),
    )
    variants = (time, text, text + ":00", hours + ":" + minutes)
    day = sa.func.coalesce(*map(sa.func.julianday, variants), type_=sa.Double)
    number = double(time)
    is_unix_time = (number == time) & ~number.between(*JULIAN_DAY_RANGE)
    return sa.case((is_unix_time, epoch_seconds(number)), else_=_convert_julian_day(day))


def register_math_functions(raw: sqlite3.Connection) -> None:
    for name, function in _MATH_FUNCTIONS.items():
        raw.create_function(name, -1, partial(_call_or_null, function), deterministic=True)


def _call_or_null(function: Callable[..., float], *arguments: Any) -> float | None:
    """Call `function`, and return None for invalid arguments, as SQLite's math functions do."""
    try:
        return function(*arguments)
    except TypeError, ValueError, OverflowError:
        return None
