"""The statements behind `explain`: the pipeline for one pair, with its intermediate statistics."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.compiler import StrSQLCompiler

from sqlsim.functions import Expression, absolute, bytewise, double, ratio, sqrt
from sqlsim.metrics import SimilarityConfig, Sums
from sqlsim.query import pairs
from sqlsim.query.cte import Query, select_with_columns, substitute_columns
from sqlsim.query.pipeline import SimilarityQueryBuilder
from sqlsim.query.ranking import round_score
from sqlsim.query.source import Axis, RatingSource


def _build_pair_vectors(
    source: RatingSource, axis: Axis, scoring: SimilarityConfig, a: object, b: object
) -> tuple[SimilarityQueryBuilder, sa.FromClause, sa.FromClause]:
    """Return a query builder, and the vectors of the entities `a` and `b` in it."""
    builder = SimilarityQueryBuilder.from_source(source, axis, scoring)
    return (
        builder,
        builder.filter_vectors(builder.entity == a),
        builder.filter_vectors(builder.entity == b, "right_vectors"),
    )


def select_pair_statistics(
    source: RatingSource, axis: Axis, scoring: SimilarityConfig, a: object, b: object
) -> Query:
    """Select the score of (`a`, `b`) and its formula's inputs. No row if they share no feature."""
    builder, left, right = _build_pair_vectors(source, axis, scoring, a, b)
    statistics = builder.ctes.add_cte(
        "statistics", sa.select(builder.build_pair_statistics(left, right)), materialized=True
    )
    scores = pairs.apply_formula(builder.ctes, statistics, scoring)
    return builder.ctes.build_query(
        sa.select(scores.c.score, statistics).join_from(scores, statistics, sa.true())
    )


def select_feature_contributions(
    source: RatingSource, axis: Axis, scoring: SimilarityConfig, a: object, b: object
) -> Query:
    """Select (feature, contribution, x, y) for each shared feature, the largest first."""
    builder, left, right = _build_pair_vectors(source, axis, scoring, a, b)
    ctes, metric = builder.ctes, scoring.metric
    shared = pairs.build_shared_features(ctes, left, right)
    x: Expression = shared.c.x
    y: Expression = shared.c.y
    if metric.shift_invariant:
        shifted = select_with_columns(
            shared, x=x - sa.func.min(x).over(), y=y - sa.func.min(y).over()
        )
        shared = ctes.add_cte("shifted", shifted)
        x, y = (value - sa.func.avg(value).over() for value in (shared.c.x, shared.c.y))
    values = ctes.add_cte(
        "compared_values", sa.select(shared.c.feature, x.label("x"), y.label("y"))
    )

    contribution = double(metric.part(Sums()) if metric.part else sa.null())
    if metric.additive:
        if isinstance(scoring.formula, ratio):
            contribution = ratio(contribution, list(scoring.formula.clauses)[1])
        contribution = pairs.apply_shrinkage(contribution, Sums.n, scoring)
    statistics = builder.build_pair_statistics(left, right)
    contributions = sa.select(values.c.feature, contribution.label("contribution")).join_from(
        values, statistics, sa.true()
    )
    contribution_rows = ctes.add_cte("contributions", contributions)
    query = sa.select(contribution_rows)

    for name, id in (("x", a), ("y", b)):
        ratings = builder.ratings.alias(f"{name}_ratings")
        entity, feature = axis.get_columns(ratings)
        query = query.join_from(
            contribution_rows, ratings, (feature == contribution_rows.c.feature) & (entity == id)
        )
        query = query.add_columns(ratings.c.rating.label(name))
    magnitude = round_score(
        absolute(sa.func.coalesce(contribution_rows.c.contribution, 0)), angular=False
    )
    return ctes.build_query(query.order_by(magnitude.desc(), bytewise(contribution_rows.c.feature)))


class _FormulaCompiler(StrSQLCompiler):
    """Compiles a formula to arithmetic notation, without casts or guards against zero."""

    def visit_cast(self, cast: Any, **options: Any) -> str:
        return self.process(cast.clause.self_group(), **options)

    def visit_bindparam(self, bindparam: Any, **options: Any) -> str:  # type: ignore[override]
        return f"{bindparam.value:.6g}"

    def visit_function(self, func: Any, *arguments: Any, **options: Any) -> str:
        """Render `nullif(x, 0)` as `x`, to hide the guard against division by zero."""
        if func.name == "nullif":
            return self.process(next(iter(func.clauses)).self_group(), **options)
        return super().visit_function(func, *arguments, **options)

    def visit_grouping(self, grouping: Any, asfrom: bool = False, **options: Any) -> str:
        if isinstance(grouping.element, sa.Grouping):
            return self.process(grouping.element, **options)
        return super().visit_grouping(grouping, asfrom, **options)  # type: ignore[no-any-return,no-untyped-call]


def format_formula(scoring: SimilarityConfig, statistics: dict[str, Any]) -> str:
    """Return the metric's formula as text, with a pair's `statistics` in place of the columns."""
    formula = scoring.formula
    if scoring.metric.name == "pearson":  # the textbook form, with sums of centred values
        xy, xx, yy = (sa.column(f"centered_{terms}", sa.Double) for terms in ("xy", "xx", "yy"))
        formula = ratio(xy, sqrt(xx * yy))
        statistics = statistics | {
            f"centered_{a}{b}": statistics[f"sum_{a}{b}"]
            - statistics[f"sum_{a}"] * statistics[f"sum_{b}"] / statistics["overlap"]
            for a, b in ("xy", "xx", "yy")
        }
    numbers = {
        name: sa.literal_column(f"({value:.6g})" if value < 0 else f"{value:.6g}", sa.Double)
        for name, value in statistics.items()
        if isinstance(value, int | float)
    }
    formula = pairs.apply_shrinkage(formula, sa.column("overlap", sa.Integer), scoring)
    numeric = substitute_columns(formula, numbers)
    text = str(_FormulaCompiler(sa.engine.default.StrCompileDialect(), numeric))
    return text[1:-1] if isinstance(formula, ratio) else text
