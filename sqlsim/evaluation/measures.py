"""Queries that compare predictions and recommendation lists with the test ratings."""

import math

import sqlalchemy as sa

from sqlsim.functions import Expression, absolute, double, least, ln, ratio
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.recommender.aggregation import is_pair_absent, is_same_pair


def select_prediction_errors(predictions: sa.FromClause, training: sa.FromClause) -> Query:
    """Select each user's `rating_count` and the numerators of `rmse`, `mae` and `unanswered`.

    `predictions` has (user_key, rating, score). The mean training rating replaces a NULL score.
    """
    mean_rating = sa.select(sa.func.avg(training.c.rating)).scalar_subquery()
    error = predictions.c.rating - sa.func.coalesce(predictions.c.score, mean_rating)
    errors = select_with_columns(predictions, error=double(error)).subquery()
    return sa.select(
        errors.c.user_key,
        sa.func.count().label("rating_count"),
        sa.func.sum(errors.c.error * errors.c.error).label("rmse"),
        sa.func.sum(absolute(errors.c.error)).label("mae"),
        (sa.func.count() - sa.func.count(errors.c.score)).label("unanswered"),
    ).group_by(errors.c.user_key)


def select_evaluable_users(relevant: sa.FromClause, training: sa.FromClause) -> Query:
    """Select (user_id, relevant_count) for the users in both `relevant` and `training`."""
    user_id = relevant.c.user_id
    query = sa.select(user_id, sa.func.count().label("relevant_count")).group_by(user_id)
    return query.where(user_id.in_(sa.select(training.c.user_id)))


def select_ranking_measures(
    lists: sa.FromClause, relevant: sa.FromClause, training: sa.FromClause, k: int
) -> Query:
    """Select (user_id, precision, recall, ndcg, exclusive_count) for each evaluable user.

    `exclusive_count` is the number of the user's listed items that are in no other list.
    """
    ctes = CTEBuilder()
    users = ctes.add_cte(
        "evaluable_users", select_evaluable_users(relevant, training), materialized=True
    )
    hits = ctes.add_cte("hits", _select_hits(lists, relevant))
    ideal = ctes.add_cte("ideal", _select_ideal_dcg(ctes, relevant, k))
    exclusive = ctes.add_cte("exclusive", _select_exclusive_counts(lists))
    hit_count, dcg = (double(sa.func.coalesce(column, 0)) for column in hits.c["hit_count", "dcg"])
    query = sa.select(
        users.c.user_id,
        ratio(hit_count, k).label("precision"),
        ratio(hit_count, users.c.relevant_count).label("recall"),
        least(ratio(dcg, ideal.c.dcg), 1.0).label("ndcg"),
        sa.func.coalesce(exclusive.c.item_count, 0).label("exclusive_count"),
    ).join_from(users, ideal, ideal.c.user_id == users.c.user_id)
    for relation in (hits, exclusive):
        query = query.outerjoin(relation, relation.c.user_id == users.c.user_id)
    return ctes.build_query(query)


def select_item_counts(lists: sa.FromClause, training: sa.FromClause) -> Query:
    """Select the number of distinct training items, and how many of them are in `lists`."""
    items = sa.select(training.c.item_id).distinct().subquery()
    is_listed = items.c.item_id.in_(sa.select(lists.c.item_id))
    return sa.select(sa.func.count(), sa.func.count().filter(is_listed)).select_from(items)


def select_test_counts(
    test: sa.FromClause, relevant: sa.FromClause, training: sa.FromClause
) -> Query:
    """Select (user_key, is in training, test count, relevant count, relevant count in training)."""
    already_rated = sa.select(relevant).where(~is_pair_absent(relevant, training)).subquery()
    parts = (test, relevant, already_rated)
    selects = (
        sa.select(part.c.user_key, part.c.user_id, sa.literal(index).label("part"))
        for index, part in enumerate(parts)
    )
    rows = sa.union_all(*selects).subquery()
    counts = (sa.func.count().filter(rows.c.part == index) for index in range(len(parts)))
    is_trained = sa.func.coalesce(rows.c.user_id.in_(sa.select(training.c.user_id)), sa.false())
    return sa.select(rows.c.user_key, is_trained, *counts).group_by(rows.c.user_key, rows.c.user_id)


def _select_hits(lists: sa.FromClause, relevant: sa.FromClause) -> Query:
    """Select (user_id, hit_count, dcg) over the listed items that are relevant."""
    query = sa.select(lists.c.user_id, sa.func.count().label("hit_count"), _build_dcg(lists.c.rank))
    return query.join_from(lists, relevant, is_same_pair(lists, relevant)).group_by(lists.c.user_id)


def _select_ideal_dcg(ctes: CTEBuilder, relevant: sa.FromClause, k: int) -> Query:
    """Select (user_id, dcg) for a list of length `k` that starts with all relevant items."""
    rank = sa.func.row_number().over(partition_by=relevant.c.user_id).label("rank")
    ranks = ctes.add_cte("ideal_ranks", sa.select(relevant.c.user_id, rank))
    query = sa.select(ranks.c.user_id, _build_dcg(ranks.c.rank))
    return query.where(ranks.c.rank <= k).group_by(ranks.c.user_id)


def _select_exclusive_counts(lists: sa.FromClause) -> Query:
    """Select (user_id, item_count) over the items that occur in exactly one list."""
    items = sa.select(lists.c.item_id).group_by(lists.c.item_id).having(sa.func.count() == 1)
    query = sa.select(lists.c.user_id, sa.func.count().label("item_count"))
    return query.where(lists.c.item_id.in_(items)).group_by(lists.c.user_id)


def _build_dcg(rank: Expression) -> Expression:
    """Build the discounted cumulative gain, Σ 1 / log₂(1 + rank), labelled `dcg`."""
    return sa.func.sum(ratio(double(math.log(2)), ln(double(rank + 1)))).label("dcg")
