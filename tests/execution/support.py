"""The ratings and the workspace that the tests of plans share."""

from contextlib import contextmanager

import sqlalchemy as sa

from sqlsim.execution.top_k import prepare_vectors
from sqlsim.execution.workspace import open_workspace
from sqlsim.query.source import USERS
from tests.helpers import connect_to_table, generate_ratings
from tests.support import configure_planner

ROWS = generate_ratings(3, 150, 40, 1500)
RATING_COLUMNS = {"user_id": sa.Integer, "item_id": sa.Integer, "rating": sa.Double}


@contextmanager
def open_user_vectors(scoring, rows=ROWS, location="private", **planner_overrides):
    """Yield a workspace and the users' vectors in it. `location` is "private" or an engine."""
    _, db = connect_to_table("sqlite" if location == "private" else location, [])
    configure_planner(db, **planner_overrides)
    with open_workspace(db._dataset.backend, in_place=location != "private") as workspace:
        ratings = workspace.create_table("ratings", RATING_COLUMNS, rows)
        yield workspace, prepare_vectors(workspace, ratings, USERS, scoring)


def fetch_sorted_rows(workspace, table, *order_by):
    query = sa.select(table).order_by(*table.c[order_by])
    return [tuple(row) for row in workspace.fetch_rows(query)]
