"""The item statistics that a refresh stores, so that serving need not read all the ratings."""

from collections.abc import Iterable
from uuid import UUID

import sqlalchemy as sa

from sqlsim.functions import Expression, bytewise, double
from sqlsim.query.biases import BiasModel
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.ranking import RankingConfig, round_score
from sqlsim.query.source import ITEMS
from sqlsim.query.trend import TrendConfig, select_item_trends
from sqlsim.query.types import DOUBLE, ColumnType
from sqlsim.storage import schema

PORTABLE_ID_TYPES = (int, str, UUID)  # every engine casts these to the same text


def select_popularity_ranks(ratings: sa.FromClause) -> Query:
    """Select (item_id, place), where `place` is the popularity rank, 1 for the most rated item."""
    item_id = ratings.c.item_id
    rank = sa.func.row_number().over(order_by=[sa.func.count().desc(), bytewise(item_id)])
    return sa.select(item_id, rank.label("place")).group_by(item_id)


def select_trend_ranks(ctes: CTEBuilder, ratings: sa.FromClause, trend: TrendConfig) -> Query:
    """Select (item_id, place, trend), where `place` ranks the items by their recent users."""
    items = ctes.add_cte("item_trends", select_item_trends(ctes, ratings, trend))
    recent_count = round_score(items.c.recent_count, angular=False)
    sort_keys = [recent_count.desc(), items.c.user_count.desc(), bytewise(items.c.item_id)]
    rank = sa.func.row_number().over(order_by=sort_keys)
    return sa.select(items.c.item_id, rank.label("place"), items.c.trend)


def select_item_statistics(
    ratings: sa.FromClause,
    *,
    with_biases: bool,
    filters: RankingConfig | None = None,
    trend: TrendConfig | None = None,
) -> Query:
    """Select (id as text, place, bias), where `place` is the popularity rank.

    With `trend`, `ratings` need times, and each item's factor is added as the column `trend`.
    An item that the `among` or `exclude` of `filters` rejects keeps its row, for its bias, and
    has a negative `place`.
    """
    filters = filters or RankingConfig()
    ctes = filters.create_cte_builder()
    query = select_trend_ranks(ctes, ratings, trend) if trend else select_popularity_ranks(ratings)
    items = ctes.add_cte("popularity_ranks", query)
    is_eligible = filters.build_candidate_predicate(ctes, items.c.item_id)
    signed_rank = sa.case((is_eligible, items.c.place), else_=-items.c.place)
    query = sa.select(sa.cast(items.c.item_id, sa.Text).label("id"), signed_rank.label("place"))
    if trend:
        query = query.add_columns(items.c.trend)
    if not with_biases:
        return ctes.build_query(query.add_columns(double(sa.null()).label("bias")))
    biases = BiasModel(ctes, ratings).biases[ITEMS]
    query = query.join_from(items, biases, biases.c.id == items.c.item_id)
    return ctes.build_query(query.add_columns(biases.c.bias))


def select_users_without_list(user_ids: Expression, lists: sa.FromClause) -> Query:
    """Select, as rows of `sqlsim_fingerprints`, the `user_ids` that have no row in `lists`."""
    return sa.select(
        sa.cast(user_ids, sa.Text).label("id"),
        sa.cast(0, sa.BigInteger).label("fingerprint"),
        double(sa.null()).label("runner_up"),
    ).where(user_ids.not_in(sa.select(lists.c.user_id)))


def has_empty_list(name: str, user_ids: Iterable[object]) -> sa.ColumnElement[bool]:
    """Test whether the last refresh of table `name` found nothing for one of `user_ids`."""
    users = schema.fingerprints.c
    return sa.exists().where(users.name == name, users.id.in_([str(id) for id in user_ids]))


def select_rating_scale(ratings: sa.FromClause) -> Query:
    """Select the (mean, minimum, maximum) of `ratings`."""
    rating = ratings.c.rating
    return sa.select(sa.func.avg(rating), sa.func.min(rating), sa.func.max(rating))


def select_stored_statistics(
    name: str, id_type: ColumnType, *, with_trend: bool = False
) -> sa.FromClause:
    """Select (item_id, place, bias, key) for table `name`, where `key` is the id as text.

    `with_trend` adds the column `trend`, which a database before migration 0004 lacks.
    """
    items = schema.items
    item_id: Expression = items.c.id
    if id_type.kind is not str:  # without the CASE, an engine may cast other tables' ids first
        item_id = sa.case((items.c.name == name, sa.cast(item_id, id_type)))
    columns = (
        sa.type_coerce(item_id, id_type).label("item_id"),
        sa.type_coerce(items.c.place, ColumnType("BIGINT", int)).label("place"),
        sa.type_coerce(items.c.bias, DOUBLE).label("bias"),
        items.c.id.label("key"),
    )
    query = sa.select(*columns).where(items.c.name == name)
    if with_trend:
        query = query.add_columns(sa.type_coerce(items.c.trend, DOUBLE).label("trend"))
    return query.subquery()
