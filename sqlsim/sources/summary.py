"""Computes `db.info()`: the size and the distribution of the ratings."""

from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.functions import bytewise, double
from sqlsim.query.cte import CTEBuilder
from sqlsim.query.source import ITEMS, USERS, Axis, RatingSource
from sqlsim.results.reports import EntityRatingCount, Info
from sqlsim.sources.dataset import Dataset

TOP_ENTITY_COUNT = 3


class _AxisSummary(NamedTuple):
    top_entities: list[EntityRatingCount]  # those with the most ratings
    entity_count: int = 0
    rating_count: int = 0
    squared_count_sum: int = 0  # the rows of a self-join on this axis
    constant_count: int = 0  # entities with several ratings, all equal
    min_rating: float | None = None
    max_rating: float | None = None
    rating_sum: float = 0.0


def compute_info(dataset: Dataset) -> Info:
    """Count the ratings, the entities, the duplicates and the unusable rows."""
    dataset.backend.invalidate_id_cache()
    source = dataset.reinspect_source().source
    if source.duplicates == "error":  # duplicates are counted here, not refused
        source = replace(source, duplicates="mean")
    row_count, usable_count = (
        dataset.fetch_rows(sa.select(sa.func.count()).select_from(relation))[0][0]
        for relation in (source.relation, source.select_rows().subquery())
    )
    users, items = (_summarize_axis(dataset, source, axis) for axis in (USERS, ITEMS))
    rating_count = users.rating_count
    return Info(
        rating_count,
        users.entity_count,
        items.entity_count,
        rating_count / (users.entity_count * items.entity_count) if rating_count else 0.0,
        users.min_rating,
        users.max_rating,
        users.rating_sum / rating_count if rating_count else None,
        usable_count - rating_count,
        row_count - usable_count,
        users.constant_count,
        items.constant_count,
        users.top_entities,
        items.top_entities,
        items.squared_count_sum,
        users.squared_count_sum,
    )


def _summarize_axis(dataset: Dataset, source: RatingSource, axis: Axis) -> _AxisSummary:
    ctes = CTEBuilder()
    ratings = source.build_ratings(ctes)
    id, rating = ratings.c[axis.entity], ratings.c.rating
    entities = ctes.add_cte(
        "entities",
        sa.select(
            id.label("id"),
            sa.func.count().label("rating_count"),
            sa.func.min(rating).label("min_rating"),
            sa.func.max(rating).label("max_rating"),
            sa.func.sum(rating).label("rating_sum"),
        ).group_by(id),
    )
    entity_id, count, min_rating, max_rating, rating_sum = entities.c
    is_constant = sa.case(((count > 1) & (min_rating == max_rating), 1), else_=0)
    counts = sa.func.count(), *map(sa.func.sum, (count, count * count, is_constant))
    statistics = sa.func.min(min_rating), sa.func.max(max_rating), sa.func.sum(rating_sum)
    # As windows, so that one statement returns the totals beside the top entities.
    query = sa.select(
        entity_id,
        count,
        *(sa.cast(aggregate.over(), sa.BigInteger) for aggregate in counts),
        *(double(aggregate.over()) for aggregate in statistics),
    )
    query = query.order_by(count.desc(), bytewise(entity_id)).limit(TOP_ENTITY_COUNT)
    rows = dataset.fetch_rows(ctes.build_query(query))
    labels = dataset.fetch_labels(axis, (row[0] for row in rows))
    top_entities = [EntityRatingCount(row[0], labels.get(row[0]), row[1]) for row in rows]
    return _AxisSummary(top_entities, *(rows[0][2:] if rows else ()))
