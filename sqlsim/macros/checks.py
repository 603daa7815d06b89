"""Validation of a macro's arguments, in SQL. Each check yields an error message or NULL."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from sqlsim.functions import Expression
from sqlsim.macros.fragments import SCORE_COLUMNS, SOURCE_COLUMNS
from sqlsim.macros.macro import build_table_reference, define_helper_macro
from sqlsim.metrics import Metric
from sqlsim.query.pairs import MAX_FINITE_DOUBLE
from sqlsim.query.source import AXES, DUPLICATE_POLICIES

# A condition under which a macro fails, and its error message.
type ArgumentCheck = tuple[Any, Any]


def check_integer(name: str, number: Expression, low: int) -> ArgumentCheck:
    """Build the (condition, message) for a `number` that is not an integer of at least `low`."""
    is_valid = (number >= low) & (number % 1 == 0)
    return is_valid.is_not(sa.true()), f"Set {name} to a whole number, {low} or more."


def check_range(name: str, number: Expression, low: float, high: float = math.inf) -> ArgumentCheck:
    """Build the (condition, message) for a `number` that is not between `low` and `high`."""
    is_valid = number.between(max(low, -MAX_FINITE_DOUBLE), min(high, MAX_FINITE_DOUBLE))
    expected = f"{low:g} or more" if high == math.inf else f"a number from {low:g} to {high:g}"
    return is_valid.is_not(sa.true()), f"Set {name} to {expected}."


@define_helper_macro
def check_arguments(
    valid_rows: Any, duplicates: Any, k: Any, min_overlap: Any = 1, shrinkage: Any = 0
) -> Any:
    """The error message for an invalid option or for duplicate rows, or NULL."""
    columns = build_table_reference(valid_rows, *SOURCE_COLUMNS).c
    duplicate_pairs = (
        sa.select(columns.entity)
        .group_by(columns.entity, columns.feature)
        .having(sa.func.count() > 1)
    )
    has_text_times = (duplicates == "last") & (sa.func.typeof(columns.rated_at) == "VARCHAR")
    policies = sa.func.coalesce(duplicates, "").not_in(DUPLICATE_POLICIES)
    message = sa.func.IF(
        duplicates == "last",
        "rated_at is text, which cannot order repeats. Make it a TIMESTAMP.",
        "A pair of ids is repeated. Set duplicates to sum, mean, max, or last with rated_at.",
    )
    return sa.case(
        check_integer("k", k, 1),
        check_integer("min_overlap", min_overlap, 0),
        check_range("shrinkage", shrinkage, 0),
        (policies, f"Set duplicates to one of: {', '.join(DUPLICATE_POLICIES)}."),
        (duplicate_pairs.where((duplicates == "error") | has_text_times).exists(), message),
    )


@define_helper_macro
def check_columns(source: Expression, valid_rows: Expression) -> Expression:
    """Detect a quoted column name, which is a constant and would give a meaningless result."""

    def has_distinct_values(name: str) -> sa.ColumnElement[bool]:
        column, first = (build_table_reference(valid_rows, name).c[name] for _ in range(2))
        return sa.exists().where(column != sa.select(first).limit(1).scalar_subquery())

    return sa.case(
        (
            sa.exists().select_from(build_table_reference(source))
            & ~(has_distinct_values("entity") & has_distinct_values("feature")),
            "The source has only one entity, one feature or no numbers. "
            "Check the quoting: the source's name takes quotes, and its columns take none.",
        )
    )


# The columns of the CTEs in which an option is evaluated.
_MACRO_COLUMNS = (
    *SCORE_COLUMNS, *SOURCE_COLUMNS, "value", "raw", "rank", "sort_score", "is_reversed", "x", "y",
    "user_id", "item_id", "support", "place", "depth", "skipped", "tier",
)  # fmt: skip


@define_helper_macro
def check_shadowing(options: Expression) -> Expression:
    """Detect an option that names an outer column which one of the macro's columns shadows."""
    macro_columns = sa.select(
        *(sa.cast(sa.null(), sa.Integer).label(name) for name in _MACRO_COLUMNS)
    ).subquery()
    inner_value = sa.select(options.label("seen")).select_from(macro_columns).scalar_subquery()
    message = "An option names a column that the macro has too. Add its table, as in t.rank."
    return sa.case((inner_value.is_distinct_from(options), message))


@define_helper_macro
def check_score_direction(lists: Expression, distance: Expression) -> Expression:
    """Detect a wrong `distance` option: scores that increase with rank are distances."""
    columns = (
        sa.select(build_table_reference(lists, "id", "rank", "score")).limit(1000).subquery().c
    )
    first, last = (
        sa.func.arg_min(columns.score, columns.rank),
        sa.func.arg_max(columns.score, columns.rank),
    )
    gap = sa.func.IF(distance, first - last, last - first)
    misordered_ids = (
        sa.select(columns.id).group_by(columns.id).having(gap > sa.func.abs(first) * 1e-7 + 1e-8)
    )
    message = "Set distance to true if the scores in lists are distances, and to false if not."
    return sa.case((misordered_ids.exists(), message))


def check_parameters(metric: Metric, arguments: Mapping[str, Any]) -> list[ArgumentCheck]:
    """Build a range check for the argument of each parameter of `metric`."""
    return [
        check_range(name, arguments[name], *bounds)
        for name, (_, *bounds) in metric.parameters.items()
    ]


def check_metric_options(metric: Metric, arguments: Mapping[str, Any]) -> Iterator[ArgumentCheck]:
    """Yield the checks that are specific to `metric`."""
    yield from check_parameters(metric, arguments)
    if metric.distance:
        yield arguments["shrinkage"] != 0, "A distance takes no shrinkage. Use min_overlap."


def check_side(side: Expression) -> ArgumentCheck:
    """Build the (condition, message) for a `side` other than "users" or "items"."""
    return sa.func.coalesce(side, "").not_in(AXES), sa.func.concat(
        "Unknown side '", side, "'. Use users or items."
    )


def select_first_error(
    argument_checks: Iterable[ArgumentCheck], otherwise: Expression
) -> Expression:
    """Build the message of the first check that fails, or else `otherwise`."""
    branches = list(argument_checks)
    return sa.case(*branches, else_=otherwise) if branches else otherwise
