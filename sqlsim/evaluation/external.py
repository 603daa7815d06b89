"""Inputs from outside the database: a `test` set, and other models' `lists`."""

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.evaluation.folds import Fold
from sqlsim.evaluation.splits import join_stored_ids
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import double, floor
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.recommender.aggregation import PAIR_COLUMNS, is_pair_absent
from sqlsim.recommender.ranker import select_top_items
from sqlsim.sources.dataset import Dataset


def copy_ratings(workspace: Workspace, dataset: Dataset) -> sa.Table:
    """Copy the merged ratings of `dataset` to `workspace`, with the ids cast to text."""
    ctes = CTEBuilder()
    source = dataset.get_source_for(SimilarityConfig.parse({}))
    ratings = ctes.build_query(sa.select(source.build_ratings(ctes, include_time=True))).subquery()
    ids = {name: sa.cast(ratings.c[name], sa.Text) for name in PAIR_COLUMNS}
    return workspace.copy_from("external", dataset.backend, select_with_columns(ratings, **ids))


def store_lists(workspace: Workspace, events: sa.Table, name: str, dataset: Dataset) -> sa.Table:
    """Store (user_id, item_id, rank) from `dataset`, whose ratings are the ranks.

    An id that `events` lacks becomes NULL.
    """
    rows = copy_ratings(workspace, dataset)
    rank = double(rows.c.rating)
    is_invalid = (sa.func.count() > 1) | (rank != floor(rank)) | (rank < 0)
    invalid_ranks = sa.select(rows.c.user_id, rank).group_by(rows.c.user_id, rows.c.rating)
    if invalid_row := workspace.fetch_first_row(invalid_ranks.having(is_invalid)):
        raise SqlsimError(
            f"lists[{name!r}] has the rank {invalid_row[1]:g} for user {invalid_row[0]!r}. Pass "
            "(user, item, rank), where a user's ranks are distinct integers and the best is lowest."
        )
    ctes = CTEBuilder()
    joined, ids = join_stored_ids(ctes, events, rows)
    id_columns = (column.label(column_name) for column_name, column in ids.items())
    query = sa.select(*id_columns, rank.label("rank")).select_from(joined)
    lists = workspace.create_table_as("external_lists", ctes.build_query(query), PAIR_COLUMNS)
    workspace.drop_tables(rows)
    has_known_ids = lists.c.user_id.is_not(None) & lists.c.item_id.is_not(None)
    if not workspace.fetch_first_row(sa.select(lists).where(has_known_ids)):
        raise SqlsimError(
            f"No row of lists[{name!r}] has both a user and an item that occur in the stored "
            "ratings. Check its column order, and the format of its ids: 7 is not 007."
        )
    return lists


def select_served_lists(fold: Fold, lists: sa.Table, *, include_rated: bool) -> Query:
    """Select each evaluable user's top k of `lists`, under the same rules as sqlsim's own lists.

    An unknown item keeps its rank and counts as a miss.
    """
    ctes = CTEBuilder()
    is_allowed = fold.ranking.build_candidate_predicate(ctes, lists.c.item_id)
    query = sa.select(
        *lists.c[PAIR_COLUMNS],
        (-double(lists.c.rank)).label("score"),
        sa.literal(0).label("support"),
    ).where(
        lists.c.user_id.in_(fold.select_evaluable_users()), lists.c.item_id.is_(None) | is_allowed
    )
    if not include_rated:
        query = query.where(is_pair_absent(lists, fold.training))
    candidates = ctes.add_cte("external_candidates", query)
    return ctes.build_query(select_top_items(ctes, candidates, fold.ranking))


def describe_short_lists(workspace: Workspace, fold: Fold, name: str, query: Query) -> list[str]:
    """Return a note if the served lists in `query` leave some evaluable users short of k items."""
    lists = query.subquery()
    user_count = workspace.count_rows(fold.select_evaluable_users().subquery())
    full_count = workspace.count_rows(
        sa.select(lists).where(lists.c.rank == fold.ranking.k).subquery()
    )
    if full_count == user_count:
        return []
    return [
        f"lists[{name!r}] has fewer than {fold.ranking.k} eligible items for "
        f"{user_count - full_count:,} of {user_count:,} users. The empty ranks count as misses."
    ]
