"""Multiplies scores by each item's trend factor, which is stored or computed from the ratings."""

from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.functions import double, product
from sqlsim.query.cte import CTEBuilder, select_with_columns
from sqlsim.query.trend import TrendConfig, select_item_trends
from sqlsim.recommender.model import RecommenderConfig


class TrendFactors(NamedTuple):
    """`items` has (item_id, trend), and if it is stored an indexed `key`, the id as text."""

    items: sa.FromClause
    config: TrendConfig

    @classmethod
    def from_model(
        cls, ctes: CTEBuilder, ratings: sa.FromClause, model: RecommenderConfig
    ) -> TrendFactors | None:
        """Return the factors of `model.trend`, or None if it has no trend."""
        if model.trend is None:
            return None
        if model.has_stored_trend:
            assert model.item_statistics is not None
            return cls(model.item_statistics, model.trend)
        query = select_item_trends(ctes, ratings, model.trend)
        return cls(ctes.add_cte("item_trends", query, materialized=True), model.trend)


def apply_trend(
    ctes: CTEBuilder,
    rows: sa.FromClause,
    factors: TrendFactors | None,
    value_column: str = "score",
    id_column: str = "item_id",
) -> sa.FromClause:
    """Select `rows` with `value_column` multiplied by the factor of the item in `id_column`."""
    if factors is None:
        return rows
    items, item_id = factors.items, rows.c[id_column]
    if "key" in items.c:
        is_same_item = items.c.key == sa.cast(item_id, sa.Text)
    else:
        is_same_item = items.c.item_id == item_id
    factor = sa.func.coalesce(double(items.c.trend), factors.config.build_default_factor())
    query = select_with_columns(rows, **{value_column: product(rows.c[value_column], factor)})
    return ctes.add_cte("trended", query.outerjoin_from(rows, items, is_same_item))
