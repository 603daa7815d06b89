"""`half_life`: a rating's weight halves for each half-life of its age."""

import math
from typing import Any

import sqlalchemy as sa

from sqlsim.functions import Expression, double, now, power, ratio
from sqlsim.metrics.scoring import SECONDS_PER_DAY
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.source import MIN_RATING_MAGNITUDE

FUTURE_EPOCH_SECONDS = 1e12  # stands for any time in the future, which has age 0
MAX_HALVINGS = -math.log2(MIN_RATING_MAGNITUDE)  # beyond it a weight's square underflows


def build_time_range(ctes: CTEBuilder, rows: sa.FromClause, *keys: str) -> sa.FromClause:
    """Build (`keys`, newest, oldest). `newest` ignores future times, which would age all others."""
    time, group = rows.c.rated_at, [rows.c[key] for key in keys]
    newest = sa.func.max(sa.case((time <= now(), time)))
    query = sa.select(*group, newest.label("newest"), sa.func.min(time).label("oldest"))
    return ctes.add_cte("time_span", query.group_by(*group), materialized=True)


def add_age_column(rows: sa.FromClause, time_range: sa.FromClause) -> Query:
    """Add to `rows` their `age` in seconds. A rating without a time counts as the oldest."""
    *keys, newest, oldest = time_range.c
    age = newest - sa.func.coalesce(rows.c.rated_at, oldest)
    query = select_with_columns(rows, age=double(sa.case((age > 0, age), else_=0.0)))
    return query.join_from(
        rows, time_range, sa.and_(sa.true(), *(rows.c[key.name] == key for key in keys))
    )


def build_decay_weight(age: Expression, half_life: Any) -> Expression:
    """Build 0.5 ** (age / half_life), for `age` in seconds and `half_life` in days."""
    halvings = ratio(age, half_life * SECONDS_PER_DAY)
    return sa.case((halvings < MAX_HALVINGS, power(double(0.5), halvings)), else_=0.0)


def normalize_future_time(time: Expression) -> Expression:
    """Map all future times to one value, so that a digest changes once such a time has passed."""
    return sa.case((time > now(), double(FUTURE_EPOCH_SECONDS)), else_=time)
