"""A request gives the same result in the database and on a snapshot."""

import sqlite3
import tempfile

import pytest
import sqlalchemy as sa

import sqlsim
from tests.execution.support import ROWS
from tests.helpers import connect_to_table, generate_ratings, to_approximate_rows
from tests.support import BLOCKED_PLANS, configure_planner, record_plans

USER_IDS = sorted({user for user, _, _ in ROWS})


@pytest.mark.parametrize("metric", ["lift", "pearson", "manhattan_distance", "rp3beta"])
def test_a_matrix_is_the_same_on_a_snapshot(engine, metric):
    _, db = connect_to_table(engine, ROWS)
    ids = [7, *range(30), 7]
    expected = to_approximate_rows(db.users.matrix(ids, metric))
    configure_planner(db, max_live_ids=0, snapshot_startup_rows=0)
    with record_plans() as plans:
        assert db.users.matrix(ids, metric) == expected
    assert plans.names == ["snapshot"]


def test_many_lists_are_the_same_on_a_snapshot(engine):
    _, db = connect_to_table(engine, ROWS)
    ids = USER_IDS[::2]
    expected = to_approximate_rows(db.users.neighbors_many(ids, "pearson", 3, exclude=[1]))
    configure_planner(db, **BLOCKED_PLANS, max_live_ids=0, snapshot_startup_rows=0)
    with record_plans() as plans:
        assert list(db.users.neighbors_many(ids, "pearson", 3, exclude=[1])) == expected
    assert plans.names == ["snapshot", "blocked join"]


@pytest.mark.parametrize(
    "options", [{"metric": "pearson_baseline"}, {"weighting": "bm25"}], ids=str
)
def test_sqlite_gives_the_same_live_results_on_a_snapshot(options):
    _, db = connect_to_table("sqlite", ROWS)
    first_id, second_id, third_id = USER_IDS[:3]
    later_ids = sa.text(f"SELECT user_id FROM reviews WHERE user_id > {third_id}")

    def fetch_results():
        return [
            *db.users.neighbors(first_id, among=later_ids, **options),
            *db.users.neighbors({ROWS[0][1]: 5, ROWS[1][1]: 1}, **options),
            *db.users.neighbors("nobody", unknown="skip", **options),
            db.users.compare(first_id, second_id, **options),
            *db.users.explain(first_id, second_id, **options),
            *db.users.matrix([second_id, first_id, third_id], **options),
        ]

    expected = to_approximate_rows(fetch_results())
    configure_planner(db, snapshot_startup_rows=0)
    with record_plans() as plans:
        assert fetch_results() == expected
    # Only the text id, which a copy's integer column cannot compare, stays in the database.
    assert (plans.names.count("database"), plans.names.count("snapshot")) == (1, 5)


def test_sqlite_falls_back_to_the_database_if_the_snapshot_fails(monkeypatch, tmp_path):
    _, db = connect_to_table("sqlite", ROWS)
    ids = USER_IDS[:2]

    def fetch_results():
        return [
            *db.users.neighbors(ids[0], weighting="bm25"),
            *db.users.neighbors_many(ids, weighting="bm25"),
            *db.users.matrix(ids, weighting="bm25"),
            *db.recommend(ids[0], weighting="bm25"),
        ]

    expected = fetch_results()
    configure_planner(db, snapshot_startup_rows=0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with record_plans() as plans:
        assert fetch_results() == expected
    assert plans.names[:8] == ["snapshot", "database"] * 4


@pytest.mark.parametrize(
    "options",
    [{"weighting": "tfidf"}, {"weighting": "bm25"}, {"metric": "centered_cosine"}],
    ids=str,
)
def test_sqlite_work_is_linear_in_the_ratings(options):
    """SQLite's planner can nest the scan of the entities' statistics in that of the ratings."""

    def count_instructions(scale):
        connection, callbacks = sqlite3.connect(":memory:"), []
        db = sqlsim.connect(connection)
        db.load(generate_ratings(1, 200 * scale, 200 * scale, 2000 * scale))
        connection.set_progress_handler(lambda: callbacks.append(1), 1000)
        db.items.neighbors(0, **options)
        return len(callbacks)

    assert count_instructions(8) < 10 * count_instructions(1)
