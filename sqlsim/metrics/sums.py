"""The statistics of a pair that a formula can use."""

from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.functions import Expression, double


def _create_column(name: str) -> Expression:
    return sa.column(name, sa.Double)


class Sums:
    """Gives a formula the statistics of a pair, and records which ones the query must compute.

    `x` and `y` are the two values of one shared feature. They may appear only in a term given to
    `sum`, `max`, `totals` or `window`. `n` is the number of shared features.
    """

    x = _create_column("x")
    y = _create_column("y")
    n = double(sa.column("overlap"))
    pair: tuple[Expression, ...] = (sa.column("id"), sa.column("neighbor_id"))

    def __init__(self) -> None:
        self.windows: dict[str, Expression] = {}
        self.aggregates: dict[str, Expression] = {}
        self.terms: dict[str, Expression] = {}  # of those aggregates that are sums
        self.entity_totals: dict[str, Expression] = {}
        self.counts_features = False

    def sum(self, name: str, term: Expression) -> Expression:
        """Σ term over the shared features."""
        self.terms[f"sum_{name}"] = term
        return _register_expression(self.aggregates, f"sum_{name}", sa.func.sum(term))

    def max(self, name: str, term: Expression) -> Expression:
        """The largest term among the shared features."""
        return _register_expression(self.aggregates, f"max_{name}", sa.func.max(term))

    def totals(self, name: str, term: Expression) -> tuple[Expression, Expression]:
        """Σ term, written in `x`, over all features of the one entity and of the other."""
        _register_expression(self.entity_totals, f"total_{name}", double(sa.func.sum(term)))
        return _create_column(f"x_total_{name}"), _create_column(f"y_total_{name}")

    def window(self, name: str, function: Any, order_by: Expression | None = None) -> Expression:
        """A window function over the pair's shared features, for use in a term. It is slow."""
        over = function.over(partition_by=self.pair, order_by=order_by)
        return _register_expression(self.windows, f"window_{name}", double(over))

    @property
    def xy(self) -> Expression:
        """x·y"""
        return self.sum("xy", self.x * self.y)

    @property
    def dd(self) -> Expression:
        """Σ (x − y)²"""
        return self.sum("dd", (self.x - self.y) * (self.x - self.y))

    @property
    def squares(self) -> tuple[Expression, Expression]:
        """‖x‖² and ‖y‖², over all of each entity's features."""
        return self.totals("squares", self.x * self.x)

    @property
    def sizes(self) -> tuple[Expression, Expression]:
        """The number of features of each entity."""
        return self.totals("size", sa.literal(1))

    @property
    def features(self) -> Expression:
        """The number of distinct features."""
        self.counts_features = True
        return _create_column("features")

    @property
    def is_product(self) -> bool:
        """Whether the formula uses no pair sum other than x·y."""
        xy = self.x * self.y
        others = (name for name in self.aggregates if name != "sum_xy")
        return not (self.windows or any(others)) and self.terms.get("sum_xy", xy).compare(xy)

    def spread(self, name: str, value: Expression) -> tuple[Expression, Expression]:
        """n·Σv² and (Σv)², whose difference is n² times the variance of the shared values."""
        total = self.sum(name, value)
        return self.n * self.sum(name * 2, value * value), total * total


def _register_expression(
    registry: dict[str, Expression], name: str, expression: Expression
) -> Expression:
    """Store `expression` in `registry` under `name`, and return the column that will hold it."""
    if not registry.setdefault(name, expression).compare(expression):
        raise SqlsimError(f"A formula calls two different terms {name!r}. Rename one of them.")
    return _create_column(name)
