"""SQL functions that give the same answer on every engine.

Formulas are written with these, so they have the names of functions in SQL. Each has a standard
implementation here, which an engine overrides in its own module under `engines/`.
"""

import re
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

Expression = sa.ColumnElement[Any]


class Portable(FunctionElement[Any]):
    """A SQL function whose implementation is registered with `rewrite`."""

    inherit_cache = True
    type: Any = sa.Double()

    def __init_subclass__(cls) -> None:
        cls.inherit_cache = True
        super().__init_subclass__()


def rewrite[Expand: Callable[..., Any]](
    function: type[Portable], *dialects: str
) -> Callable[[Expand], Expand]:
    """Register the decorated function as the SQL of `function`, on `dialects` or everywhere."""

    def register(expand: Expand) -> Expand:
        @compiles(function, *dialects)
        def compile_function(element: Portable, compiler: SQLCompiler, **options: Any) -> str:
            return compiler.process(expand(*element.clauses).self_group(), **options)

        return expand

    return register


def double(value: Any) -> Expression:
    return sa.cast(value, sa.Double)


def sqrt(value: Any) -> Expression:
    return sa.func.sqrt(value, type_=sa.Double)


def ln(value: Any) -> Expression:
    return sa.func.ln(value, type_=sa.Double)


def absolute(value: Any) -> Expression:
    return sa.func.abs(value, type_=sa.Double)


class power(Portable):
    """power(base, exponent) is 0 or infinite, and no error, beyond the range of a double."""


rewrite(power)(sa.func.power)


class floor(Portable):
    """The whole number at or below the argument, as a double."""


rewrite(floor)(sa.func.floor)


class ratio(Portable):
    """ratio(a, b) is a / b, and undefined (NULL) where b is 0."""


@rewrite(ratio)
def _build_ratio(numerator: Expression, denominator: Expression) -> Expression:
    # A plain operator: SQLAlchemy's own division would cast the divisor to NUMERIC.
    divide = numerator.op("/", precedence=8, return_type=sa.Double)
    return sa.Grouping(divide(sa.func.nullif(denominator, sa.literal_column("0"))))


class product(Portable):
    """product(a, b) is a · b, and 0 where that is too small for a double."""


rewrite(product)(lambda a, b: a * b)


class greatest(Portable):
    """The largest argument. Pass no NULL: the engines disagree about it."""


class least(Portable):
    """The smallest argument. Pass no NULL: the engines disagree about it."""


rewrite(greatest)(sa.func.greatest)
rewrite(least)(sa.func.least)


class unindexed(Portable):
    """A column in a predicate that must not make SQLite read its table through an index."""


rewrite(unindexed)(lambda column: column)


class to_number(Portable):
    """A column of any type as a double; NULL where it holds something else."""


rewrite(to_number)(double)


class to_seconds(Portable):
    """A date, a timestamp or its ISO text as seconds since 1970. No time zone means UTC."""


rewrite(to_seconds)(lambda time: double(sa.extract("epoch", time)))


class now(Portable):
    """The database's clock, in seconds since 1970."""


rewrite(now)(lambda: double(sa.extract("epoch", sa.func.now())))


def net_sum(term: Expression) -> Expression:
    """Build Σ term, which is 0 where only rounding error remains, as in 0.1 + 0.2 − 0.3."""
    return net(sa.func.sum(term, type_=sa.Double), sa.func.sum(absolute(term)), sa.func.count())


def net(total: Expression, gross: Expression, terms: Expression) -> Expression:
    """Build `total`, or 0 if it is within the rounding error of a sum.

    The sum has `terms` terms, whose absolute values add up to `gross`.
    """
    error = gross * (double(terms + 8) * 2.0**-52)
    return sa.case((absolute(total) < error, 0.0), else_=total)


def epoch_seconds(number: Expression) -> Expression:
    """Convert Unix time in s, ms, µs or ns to seconds, telling the unit from the magnitude."""
    units = [(absolute(number) >= 1e8 * unit, number / unit) for unit in (1e9, 1e6, 1e3)]
    return sa.case((absolute(number) < 1e11, number), *units)


class kth_largest(Portable):
    """An aggregate: kth_largest(value, k). It is NULL for fewer than k values, or if unsupported.

    It is only used to prune rows, so an engine need not implement it.
    """


rewrite(kth_largest)(lambda value, k: sa.func.max(double(sa.null())))


class if_indexed(Portable):
    """A redundant predicate, which is kept only on engines where an index can serve it."""

    type = sa.types.NullType()


rewrite(if_indexed)(lambda condition: condition)


class is_present(Portable):
    """Whether a cell holds an id, and is neither NULL nor blank."""

    type = sa.types.NullType()


@rewrite(is_present)
def _build_is_present(id: Expression) -> Expression:
    return exact(id) != "" if getattr(id.type, "kind", None) is str else id.is_not(None)


class Retyped(Portable):
    """A function whose result has the type of its first argument."""

    def __init__(self, first: Expression, *arguments: Any) -> None:
        super().__init__(first, *arguments)
        self.type = first.type


class exact(Retyped):
    """Text that equals only the same characters, whatever its column's collation."""


class bytewise(Retyped):
    """An id as a sort key: text sorts by code point, whatever its column's collation."""


rewrite(exact)(lambda text: text)
rewrite(bytewise)(lambda key: key)


class fail(Portable):
    """fail(message) aborts the statement. Call it through `raise_error`."""

    type = sa.Text()


rewrite(fail)(sa.func.error)

FAILURE_PATTERN = re.compile(r"sqlsim error: (.*?\.) \(end\)")


def raise_error(message: str, cause: Expression) -> Expression:
    """Build a text expression that fails, and that `Backend` reports as `SqlsimError(message)`.

    `cause` is any text that is not NULL or constant, so that no planner evaluates the error early.
    `message` must have no quotation marks, which the engines would escape.
    """
    empty_text = sa.func.substr(cause, 1, 0, type_=sa.Text)
    return fail(sa.literal(f"sqlsim error: {message} (end)", sa.Text) + empty_text)


class list_text(Portable):
    """A list as JSON text, where an engine has lists."""


rewrite(list_text)(lambda values: sa.cast(values, sa.Text))


class json_items(Portable):
    """A table with a row for each element of a JSON array, in the column `value`."""


class json_field(Retyped):
    """json_field(like, array, position): an element of a JSON array, with the type of `like`."""


rewrite(json_items)(sa.func.json_each)
rewrite(json_field)(lambda like, array, index: sa.cast(array.op("->>")(index), like.type))
