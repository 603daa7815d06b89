"""The last scorer of a cascade, which offers every user the most rated items."""

from dataclasses import dataclass

import sqlalchemy as sa

from sqlsim.functions import double
from sqlsim.query.attributes import build_attribute_lookup
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import RankingConfig
from sqlsim.recommender.aggregation import is_pair_absent
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.ranker import Scorer
from sqlsim.tables.statistics import select_popularity_ranks, select_trend_ranks

UNSCORED_COLUMNS = double(sa.null()).label("score"), sa.cast(0, sa.BigInteger).label("support")


def select_popular_items(
    ctes: CTEBuilder, ratings: sa.FromClause, model: RecommenderConfig, ranking: RankingConfig
) -> Query:
    """Select (item_id, place) for the items that `ranking` and every table of `model` allow.

    The popularity is that of the first table that stores it, or else that of `ratings`.
    """
    items = model.popularity_table
    if items is None and model.popularity_trend is not None:
        items = ctes.add_cte("popular", select_trend_ranks(ctes, ratings, model.popularity_trend))
    elif items is None:
        items = ctes.add_cte("popular", select_popularity_ranks(ratings))
    item_id, popularity_rank = items.c["item_id", "place"]
    return sa.select(item_id, popularity_rank).where(
        popularity_rank > 0,  # lets an index skip the items that the table's filters rejected
        ranking.build_candidate_predicate(ctes, item_id),
        *(tier.is_eligible(item_id) for tier in model.tiers),
    )


@dataclass(frozen=True)
class PopularityScorer(Scorer):
    """Offers `items` (item_id, place) to `users` (user_id), with no score and support 0.

    The pairs in `rated_pairs` are left out. With a `limit`, each user is offered exactly the
    first `limit` items. Without one, each is offered enough items to fill their list.
    """

    items: sa.FromClause
    users: sa.FromClause
    rated_pairs: sa.FromClause | None = None
    limit: int | None = None

    def select_candidates(
        self, ctes: CTEBuilder, ranking: RankingConfig, lists: sa.FromClause | None
    ) -> sa.FromClause:
        if self.limit is None:
            pairs = self._select_needed_pairs(ctes, ranking, lists)
        else:
            first_items = sa.select(self.items).order_by(self.items.c.place).limit(self.limit)
            items = ctes.add_cte("first_items", first_items)
            pairs = sa.select(self.users, items).join_from(self.users, items, sa.true())
        candidates = ctes.add_cte("popular_candidates", pairs.add_columns(*UNSCORED_COLUMNS))
        if self.rated_pairs is None:
            return candidates
        is_unrated = is_pair_absent(candidates, self.rated_pairs)
        return ctes.add_cte("unrated_candidates", sa.select(candidates).where(is_unrated))

    def select_user_candidates(self, ctes: CTEBuilder, ranking: RankingConfig) -> Query:
        """Select the items in order, without a join. They must already omit the user's own."""
        assert self.rated_pairs is None
        return sa.select(self.items.c.item_id.label("id"), *UNSCORED_COLUMNS).order_by(
            self.items.c.place
        )

    def _select_needed_pairs(
        self, ctes: CTEBuilder, ranking: RankingConfig, lists: sa.FromClause | None
    ) -> Query:
        """Select (user_id, item_id, place) for users with short lists, as deep as each needs."""
        query = sa.select(self.users, self._count_user_rows(self.rated_pairs).label("rated_count"))
        users = ctes.add_cte("short_lists", query.where(self._count_user_rows(lists) < ranking.k))
        items = _select_depths(ctes, self.items, ranking)
        # A list is full at this depth even if the user rated only the most popular items.
        is_needed = items.c.depth <= users.c.rated_count + ranking.k
        if ranking.per is not None:
            is_needed &= items.c.rank_in_group <= users.c.rated_count + ranking.max_per_value
        query = sa.select(users.c.user_id, items.c.item_id, items.c.place)
        return query.join_from(users, items, is_needed)

    def _count_user_rows(self, rows: sa.FromClause | None) -> sa.ColumnElement[int]:
        """Build a correlated count of the `rows` that belong to each of `users`."""
        if rows is None:
            return sa.literal(0)
        count = sa.select(sa.func.count()).where(rows.c.user_id == self.users.c.user_id)
        return count.correlate(self.users).scalar_subquery()


def _select_depths(ctes: CTEBuilder, items: sa.FromClause, ranking: RankingConfig) -> sa.FromClause:
    """Add a `depth` from 1 to `items`. Under `limit_per`, items with one value share a depth."""
    if ranking.per is None:
        depth = sa.func.row_number().over(order_by=items.c.place)
        return ctes.add_cte("depths", select_with_columns(items, depth=depth), materialized=True)
    value = build_attribute_lookup(ctes, ranking.per, items.c.item_id)
    values = ctes.add_cte("item_values", select_with_columns(items, value=value), materialized=True)
    group_keys = [values.c.value, sa.case((values.c.value.is_(None), values.c.place))]
    query = select_with_columns(
        values,
        group_rank=sa.func.min(values.c.place).over(partition_by=group_keys),
        rank_in_group=sa.func.row_number().over(partition_by=group_keys, order_by=values.c.place),
    )
    groups = ctes.add_cte("item_groups", query)
    group_depth = sa.func.dense_rank().over(order_by=groups.c.group_rank)
    return ctes.add_cte("depths", select_with_columns(groups, depth=group_depth), materialized=True)
