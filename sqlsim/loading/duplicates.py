"""Merges the duplicates of a load into one row for each (user, item), in primary key order."""

from datetime import datetime

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.loading.raw_table import store_rows
from sqlsim.loading.staging import ROWID, StagingTable
from sqlsim.query.source import DUPLICATE_AGGREGATES, MAX_RATING_MAGNITUDE, merge_duplicates
from sqlsim.sources.columns import is_count_name


def get_policy(staging: StagingTable) -> str:
    """Return the duplicates policy: "last", "error" or a key of `DUPLICATE_AGGREGATES`."""
    policy = staging.options.duplicates
    if policy is None:
        return "error" if _find_count_column(staging) else "last"
    return "error" if policy == "none" else policy


def build_duplicate_error(
    staging: StagingTable, user: object, item: object, conflict: str
) -> SqlsimError:
    """Build the error for a duplicate pair. `conflict` reads like "are stored already"."""
    reason = f"duplicates={staging.options.duplicates!r}"
    if staging.options.duplicates is None:
        reason = f"{_find_count_column(staging)!r} holds counts, which may need adding up"
    return SqlsimError(
        f"User {user!r} and item {item!r} {conflict}, and {reason}. "
        "Choose duplicates='sum', or else last, mean or max."
    )


def build_overflow_error() -> SqlsimError:
    """Build the error for a sum of duplicates that exceeds `MAX_RATING_MAGNITUDE`."""
    return SqlsimError(
        f"Duplicate ratings add up to more than {MAX_RATING_MAGNITUDE:g}. Scale the ratings down."
    )


def _find_count_column(staging: StagingTable) -> str | None:
    """Return the name of the first rating column that holds counts, such as "quantity"."""
    names = (input_columns.column_names.get("rating") for input_columns in staging.inputs)
    return next(filter(is_count_name, names), None)


def deduplicate_ratings(staging: StagingTable) -> sa.Table:
    """Return a sorted table with the columns of sqlsim_ratings and one row for each pair."""
    workspace, staged = staging.workspace, staging.table
    pair = (
        staging.build_id_column("user").label("user_id"),
        staging.build_id_column("item").label("item_id"),
    )
    ratings = sa.select(*pair, staged.c.rating, staged.c.rated_at)
    ratings = ratings.where(staged.c.rating.is_not(None))
    sorted_ratings = store_rows(workspace, ratings.order_by(*pair))

    # After sorting, duplicates are adjacent, so one pass finds them without a hash table.
    ids = (sorted_ratings.c.user_id, sorted_ratings.c.item_id)
    is_duplicate = sa.and_(*(id == sa.func.lag(id).over() for id in ids))
    flagged = sa.select(*ids, is_duplicate.label("is_duplicate")).subquery()
    duplicate = workspace.fetch_first_row(
        sa.select(flagged.c.user_id, flagged.c.item_id).where(flagged.c.is_duplicate)
    )
    if duplicate is None:
        return sorted_ratings
    if get_policy(staging) == "error":
        raise build_duplicate_error(
            staging, duplicate.user_id, duplicate.item_id, "occur together more than once"
        )

    workspace.drop_tables(sorted_ratings)
    rows = ratings.add_columns(ROWID.label("position")).subquery()
    if aggregate := DUPLICATE_AGGREGATES.get(get_policy(staging)):
        rating = aggregate(rows.c.rating)
    else:
        recency = sa.func.row(sa.func.coalesce(rows.c.rated_at, datetime.min), rows.c.position)
        rating = sa.func.arg_max(rows.c.rating, recency)
    merged = store_rows(
        workspace, merge_duplicates(rows, rating).order_by(rows.c.user_id, rows.c.item_id)
    )
    overflows = sa.select(merged).where(sa.func.abs(merged.c.rating) > MAX_RATING_MAGNITUDE)
    if workspace.fetch_first_row(overflows):
        raise build_overflow_error()
    return merged
