"""`trend`: a factor on each item's score, from the fraction of its users that are recent."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError, validate_number
from sqlsim.functions import Expression, double, power, ratio
from sqlsim.metrics import SimilarityConfig
from sqlsim.metrics.scoring import parse_days
from sqlsim.query import decay
from sqlsim.query.cte import CTEBuilder, Query

TREND_OPTIONS = ("trend", "trend_power")
MAX_TREND_POWER = 10  # keeps every factor far above underflow

# Pseudo-counts, which pull an item with few users towards a recent fraction of 0.1.
PRIOR_RECENT_COUNT = 0.5
PRIOR_USER_COUNT = 5.0


@dataclass(frozen=True)
class TrendConfig:
    """A user counts as recent by a weight that halves every `half_life` days."""

    half_life: float
    power: float = 1.0

    @classmethod
    def parse(
        cls, options: Mapping[str, Any], inherited: TrendConfig | None = None
    ) -> TrendConfig | None:
        """Read `trend` and `trend_power` from `options`. Each overrides an `inherited` value."""
        half_life = parse_days(options.get("trend"), "trend") or (inherited and inherited.half_life)
        exponent = options.get("trend_power")
        if not half_life:
            if exponent is not None:
                raise SqlsimError(f"trend_power={exponent!r} needs a trend, such as trend='14d'.")
            return None
        if exponent is None:
            exponent = inherited.power if inherited else 1
        return cls(half_life, validate_number("trend_power", exponent, 0, MAX_TREND_POWER))

    def to_options(self) -> dict[str, float]:
        """Return the keywords that `parse` reads. Materialized tables store these keys."""
        return {"trend": self.half_life, "trend_power": self.power}

    def build_factor(self, recent_count: Expression, user_count: Expression) -> Expression:
        """Build the factor of an item from its counts. It is positive and at most 1."""
        fraction = ratio(recent_count + PRIOR_RECENT_COUNT, user_count + PRIOR_USER_COUNT)
        return power(fraction, double(self.power))

    def build_default_factor(self) -> Expression:
        """Build the factor of an item without ratings."""
        return self.build_factor(double(0), double(0))


def require_times(scoring: SimilarityConfig, trend: TrendConfig | None) -> SimilarityConfig:
    """Return a configuration that reads the ratings of `scoring`, under a `trend` with times.

    A source reads and validates times if `half_life` is set. Use the result only for that.
    """
    return scoring if trend is None else replace(scoring, half_life=trend.half_life)


def select_item_trends(ctes: CTEBuilder, ratings: sa.FromClause, config: TrendConfig) -> Query:
    """Select (item_id, user_count, recent_count, trend) from `ratings`, which have `rated_at`."""
    time_range = decay.build_time_range(ctes, ratings)
    ages = ctes.add_cte(
        "rating_ages", decay.add_age_column(ratings, time_range), materialized=False
    )
    recent_count = sa.func.sum(decay.build_decay_weight(ages.c.age, config.half_life))
    query = sa.select(
        ages.c.item_id,
        sa.func.count().label("user_count"),
        double(recent_count).label("recent_count"),
    )
    counts = ctes.add_cte("recent_counts", query.group_by(ages.c.item_id))
    factor = config.build_factor(counts.c.recent_count, double(counts.c.user_count))
    return sa.select(counts, factor.label("trend"))
