"""`sqlsim_<metric>(x, y)`: a metric as an aggregate over rows that each hold one feature."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import operators, visitors

from sqlsim.functions import Expression, absolute, double, ratio, sqrt
from sqlsim.macros import checks
from sqlsim.macros.macro import MACRO_PREFIX, REQUIRED, Macro, define_helper_macro
from sqlsim.macros.metric import MetricMacros
from sqlsim.metrics import Sums
from sqlsim.query.cte import substitute_columns
from sqlsim.query.source import MAX_RATING_MAGNITUDE
from sqlsim.query.vectors import subtract_mean

X, Y = Sums.x, Sums.y
_ARITHMETIC = (operators.add, operators.sub, operators.mul)


def _evaluate_once(value: Expression) -> Expression:
    """Wrap `value` so that DuckDB evaluates it once; it does not deduplicate a bare CASE."""
    return value * double(1.0)


@define_helper_macro
def to_finite(value: Expression) -> Expression:
    """NULL for what is missing, infinite or NaN."""
    return _evaluate_once(sa.case((absolute(double(value)) <= MAX_RATING_MAGNITUDE, double(value))))


@define_helper_macro
def to_nonzero(value: Expression) -> Expression:
    return _evaluate_once(sa.func.nullif(to_finite(value), 0))


@define_helper_macro
def compute_ranks(numbers: Expression) -> Expression:
    """Twice the rank of each number. Ranking from both ends averages the ties."""
    up, back = sa.func.list_grade_up, sa.func.list_reverse
    both = sa.func.list_zip(up(up(numbers)), back(up(up(back(numbers)))))
    return _map_pairs(both, lambda first, last: double(first + last))


@define_helper_macro
def compute_mean_offset(numbers: Expression, lowest: Expression) -> Expression:
    """The mean minus the minimum, which stays exact for large values."""
    return sa.func.list_avg(_map_pairs(sa.func.list_zip(numbers), lambda value, _: value - lowest))


def _map_pairs(
    pairs: Expression, term: Callable[[Expression, Expression], Expression]
) -> Expression:
    """Apply `term` to each pair in the list `pairs`."""
    first, second = (sa.literal_column(f"_pair[{index}]", sa.Double) for index in (1, 2))
    function = sa.literal_column("lambda _pair").op(":", precedence=1)(term(first, second))
    return sa.func.list_transform(pairs, function)


def _restrict_to_pairs(value: Expression) -> Expression:
    """`value` in the rows that have both x and y."""
    return value if _is_strict(value, "xy") else sa.case(((X + Y).is_not(None), value))


def _is_strict(term: Expression, names: str) -> bool:
    """Return whether `term` is NULL whenever any of the columns `names` is."""
    parts = list(visitors.iterate(term))
    strict_types = (sa.ColumnClause, sa.BindParameter, sa.Grouping, sa.ClauseList)
    return {*names} <= {node.name for node in parts if isinstance(node, sa.ColumnClause)} and all(
        isinstance(node, strict_types)
        or getattr(node, "operator", None) in _ARITHMETIC
        or getattr(node, "name", None) == "abs"
        for node in parts
    )


def _collect_lists(x: Expression, y: Expression) -> list[Expression]:
    """Aggregate `x` and `y` into two lists, over the rows that have both."""
    return [sa.func.list(value).filter((x + y).is_not(None)) for value in (x, y)]


def _build_statistics(macros: MetricMacros) -> dict[str, Expression]:
    """Build each statistic as an aggregate. A term that contains an aggregate uses lists."""
    metric, sums = macros.metric, macros.scoring.sums
    inner = {name: _convert_window(window) for name, window in sums.windows.items()}

    def center_value(value: Expression, of: Expression, mean_offset: Expression) -> Expression:
        if metric.values:
            return subtract_mean(value, sa.func.min(of), mean_offset)
        return value - sa.func.min(_restrict_to_pairs(of)) if metric.shift_invariant else value

    def build_statistic(aggregate: Any, *, column: Expression | None = None) -> Expression:
        function = next(
            node for node in visitors.iterate(aggregate) if isinstance(node, sa.Function)
        )
        (term,) = function.clauses
        uses = {node.name for node in visitors.iterate(term) if isinstance(node, sa.ColumnClause)}
        if not (metric.values or metric.shift_invariant or uses & inner.keys()):
            if column is None:
                return sa.Function(function.name, _restrict_to_pairs(term), type_=sa.Double)
            if term.compare(sa.literal(1)):
                return double(sa.func.count(column))
            term = term if _is_strict(term, "x") else sa.case((X.is_not(None), term))
            return double(sa.func.sum(substitute_columns(term, {"x": column})))
        x, y = (X, Y) if column is None else (column, column)

        def aggregate_terms(mean_offsets: Expression) -> Expression:
            def build_term(a: Expression, b: Expression) -> Expression:
                first, second = (sa.func.list_extract(mean_offsets, index) for index in (1, 2))
                values = {"x": center_value(a, x, first), "y": center_value(b, y, second)}
                return substitute_columns(term, values | inner)

            terms = _map_pairs(sa.func.list_zip(*_collect_lists(x, y)), build_term)
            return sa.Function(f"list_{function.name}", terms, type_=sa.Double)

        mean_offsets = sa.func.list_value(
            *(compute_mean_offset(sa.func.list(node), sa.func.min(node)) for node in (x, y))
        )
        return (
            _bind_value(mean_offsets, aggregate_terms)
            if metric.values
            else aggregate_terms(mean_offsets)
        )

    statistics = {name: build_statistic(aggregate) for name, aggregate in sums.aggregates.items()}
    for name, total in sums.entity_totals.items():
        statistics |= {
            f"{column.name}_{name}": build_statistic(total, column=column) for column in (X, Y)
        }
    return statistics


def _convert_window(window: Expression) -> Expression:
    """Convert a window function to the same aggregate over the rows that have x and y."""
    over = next(node for node in visitors.iterate(window) if isinstance(node, sa.Over))
    return over.element.filter((X + Y).is_not(None))  # type: ignore[no-any-return]


def _bind_value(value: Expression, use: Callable[[Expression], Expression]) -> Expression:
    """Build `use(value)` so that an expensive `value` is evaluated only once."""
    function = sa.literal_column("lambda _value").op(":", precedence=1)(use(sa.column("_value")))
    return sa.func.list_extract(sa.func.list_transform(sa.func.list_value(value), function), 1)


def _build_rank_correlation() -> Expression:
    def build_correlation(both: Expression) -> Expression:
        mean = sa.func.count(X + Y) + 1

        def sum_terms(term: Callable[[Expression, Expression], Expression]) -> Expression:
            return sa.func.list_sum(_map_pairs(both, lambda a, b: term(a - mean, b - mean)))

        squares = sum_terms(lambda a, b: a * a) * sum_terms(lambda a, b: b * b)
        return ratio(sum_terms(operators.mul), sqrt(squares))

    return _bind_value(
        sa.func.list_zip(*map(compute_ranks, _collect_lists(X, Y))), build_correlation
    )


def build_aggregate_macro(macros: MetricMacros) -> Macro | None:
    """Build the aggregate, or return None if the metric needs statistics from other rows."""
    metric, sums = macros.metric, macros.scoring.sums
    parts = (node for window in sums.windows.values() for node in visitors.iterate(window))
    is_ordered = any(isinstance(node, sa.Over) and node.order_by is not None for node in parts)
    if not macros.scoring.is_local or (is_ordered and metric.name != "spearman"):
        return None
    # A built-in formula that does not read the overlap is NULL where there is none.
    counts = not metric.is_built_in or metric.family == "set" or "n" in macros.formula.parameters
    counts = counts and metric.name not in ("pearson", "spearman")
    overlap = sa.func.count(X + Y) if counts else sa.literal(metric.least_overlap)

    def adjust_score(raw: Expression) -> Expression:
        score = macros.adjust_score(raw, overlap, shrinkage=metric.shrinkage)
        return score if metric.undefined is None else sa.func.coalesce(score, metric.undefined)

    def build_score(**arguments: Any) -> Expression:
        if metric.name == "spearman":
            raw = _build_rank_correlation()
        else:
            statistics = {"n": double(overlap), **_build_statistics(macros), **arguments}
            raw = macros.formula(*(statistics[name] for name in macros.formula.parameters))
        return (
            _bind_value(raw, adjust_score) if sums.windows or metric.values else adjust_score(raw)
        )

    names = dict.fromkeys(("x", "y", *metric.parameters), REQUIRED)
    inner = Macro(f"{MACRO_PREFIX}{metric.name}_of", names, build_score)
    clean = to_nonzero if counts and metric.family != "shared" else to_finite

    def build_body(x: Any, y: Any, **arguments: Any) -> Expression:
        if metric.name == "pearson":  # DuckDB's own, which does not cancel and may take OVER
            return adjust_score(sa.func.corr(to_finite(x), to_finite(y)))
        score: Expression = inner(clean(x), clean(y), *arguments.values())
        argument_checks = checks.check_parameters(metric, arguments)
        return checks.select_first_error(
            ((is_invalid, sa.func.error(message)) for is_invalid, message in argument_checks), score
        )

    return Macro(f"sqlsim_{metric.name}", names | macros.defaults, build_body)
