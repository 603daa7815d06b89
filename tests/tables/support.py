"""Helpers and engine contracts that the tests of materialized tables share."""

import logging
from contextlib import contextmanager
from decimal import Decimal
from uuid import UUID

import duckdb
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import fetch_live_rows, fetch_stored_rows, generate_ratings, to_approximate_rows
from tests.support import attach_log_handler, configure_planner

ID_TYPES = {
    "UUID": [UUID(int=1), UUID(int=2)],
    "DECIMAL(25, 2)": [Decimal("1.50"), Decimal("12345678901234567890.25")],
    "UBIGINT": [1, 2**64 - 1],
}


def write_parquet(path, id_type, ids):
    rows = ", ".join(f"(CAST('{id}' AS {id_type}), 'acme steel')" for id in ids)
    with duckdb.connect() as connection:
        connection.sql(f"FROM (VALUES {rows}) AS firms(id, name)").write_parquet(str(path))
    return path


def assert_equals_live(connection, db, of="items", **options):
    """Assert that the table `t` has the rows of the live query on the table `reviews`."""
    ids = [id for (id,) in connection.execute(f"SELECT {of[:-1]}_id FROM reviews").fetchall()]
    expected = fetch_live_rows(getattr(db, of), ids, **options)
    assert fetch_stored_rows(db, "t") == to_approximate_rows(expected)


@contextmanager
def record_stages(callback=lambda stage: None):
    """Yield a list of each logged (stage, row count), and call `callback` as each stage ends."""
    stages = []

    class StageHandler(logging.Handler):
        def emit(self, record):
            if hasattr(record, "stage"):
                stages.append((record.stage, record.row_count))
                callback(record.stage)

    with attach_log_handler(StageHandler(), logging.INFO):
        yield stages


def fetch_popularity_order(connection):
    """Fetch (id, is_allowed) from `sqlsim_items` for the table `t`, the most popular first."""
    query = "SELECT id, place > 0 FROM sqlsim_items WHERE name = 't' ORDER BY abs(place)"
    return connection.execute(query).fetchall()


# An edit of a table, as (columns, rows, assignment), which a weak hash would miss.
INTEGER_COLUMNS = "user_id BIGINT, item_id BIGINT, rating DOUBLE PRECISION"
TEXT_COLUMNS = "user_id TEXT, item_id TEXT, rating DOUBLE PRECISION"
SUBTLE_EDITS = {
    "swapped ratings": (INTEGER_COLUMNS, [(1, 1, 2), (2, 1, 4)], "rating = 6 - rating"),
    "swapped items": (INTEGER_COLUMNS, [(1, 1, 2), (2, 2, 4)], "item_id = 3 - item_id"),
    "adjacent doubles": (INTEGER_COLUMNS, [(1, 1, 0.3)], "rating = 0.30000000000000004"),
    "tiny ratings": (INTEGER_COLUMNS, [(1, 1, 1e-140)], "rating = 2e-140"),
    "huge ratings": (INTEGER_COLUMNS, [(1, 1, 1e30)], "rating = 2e30"),
    "a null rating": (INTEGER_COLUMNS, [(0, 0, 0), (1, 1, 1)], "rating = nullif(rating, 0)"),
    "both duplicates": (INTEGER_COLUMNS, [(1, 1, 2), (1, 1, 2)], "rating = 3"),
    "halves of an id": (INTEGER_COLUMNS, [(1, 1, 2)], "user_id = 4294967296"),
    "letter case of a user": (TEXT_COLUMNS, [("a", "x", 2)], "user_id = 'A'"),
    "letter case of an item": (TEXT_COLUMNS, [("a", "x", 2)], "item_id = 'X'"),
    "trailing space": (TEXT_COLUMNS, [("a", "x", 2)], "user_id = 'a '"),
    "separators": (
        TEXT_COLUMNS,
        [("a,b", "x", 2), ("c", "x", 2)],
        "user_id = CASE user_id WHEN 'c' THEN 'b,c' ELSE 'a' END",
    ),
    "the latest duplicate": (
        f"{INTEGER_COLUMNS}, timestamp BIGINT",
        [(1, 1, 2, 1_700_000_001), (1, 1, 4, 1_700_000_002)],
        "timestamp = 3400000003 - timestamp",
    ),
}

USER_OR_ITEM = st.integers(0, 32)
STARS = st.sampled_from([0, 1, 2])
EDITS = st.one_of(
    st.builds(
        "INSERT INTO reviews VALUES ('{}', '{}', {})".format, USER_OR_ITEM, USER_OR_ITEM, STARS
    ),
    st.builds("UPDATE reviews SET rating = {} WHERE item_id = '{}'".format, STARS, USER_OR_ITEM),
    st.builds(
        "DELETE FROM reviews WHERE item_id = '{}' AND rating > {}".format, USER_OR_ITEM, STARS
    ),
    st.builds("DELETE FROM reviews WHERE item_id = '{}'".format, USER_OR_ITEM),
    st.builds("DELETE FROM reviews WHERE user_id = '{}'".format, USER_OR_ITEM),
)


class RefreshContract:
    """What a refresh does on every engine.

    The fixture `create_reviews(rows, columns)` returns an application's connection and a handle.
    """

    @pytest.mark.parametrize("edit", SUBTLE_EDITS)
    def test_a_subtle_edit_makes_the_table_stale(self, create_reviews, edit):
        columns, rows, assignment = SUBTLE_EDITS[edit]
        connection, db = create_reviews(rows, columns)
        db.items.materialize("t", "dot")
        assert db.status()[0].stale is False
        connection.execute(f"UPDATE reviews SET {assignment}")
        assert db.status()[0].stale is True

    @pytest.mark.parametrize(
        ("of", "columns", "options"),
        [
            ("items", INTEGER_COLUMNS, {"metric": "cosine", "exclude": [3]}),
            ("items", TEXT_COLUMNS, {"metric": "tversky", "alpha": 0.2, "min_score": 0.1}),
            ("users", TEXT_COLUMNS, {"metric": "cooccurrence"}),
        ],
        ids=["cosine", "tversky", "cooccurrence"],
    )
    def test_selective_refreshes_equal_a_rebuild(self, create_reviews, of, columns, options):
        run_kinds = set()

        @settings(max_examples=3)
        @given(st.integers(0, 99), st.integers(1, 3), st.lists(EDITS, min_size=2, max_size=4))
        def check_edits(seed, k, edits):
            rows = generate_ratings(seed, 30, 30, 130, values=(1, 2))  # with many ties
            connection, db = create_reviews(rows, columns)
            configure_planner(db, max_incremental_share=1, max_selective_read_share=1)
            getattr(db, of).materialize("t", k=k, **options)
            for edit in edits:
                connection.execute(edit)
                run_kinds.add(db.refresh()[0].kind)
                assert_equals_live(connection, db, of, k=k, **options)
            assert db.status()[0].stale is False
            popularity_order, entity_count = (
                fetch_popularity_order(connection),
                db.refresh()[0].entities,
            )
            assert getattr(db, of).materialize("t", k=k, **options).entities == entity_count
            assert popularity_order == fetch_popularity_order(connection)
            db.drop("t")

        check_edits()
        assert run_kinds - {"unchanged"} == {"incremental"}

    @pytest.mark.parametrize("is_undone", [False, True], ids=["kept", "undone"])
    def test_a_write_between_the_check_and_the_join_is_not_lost(self, create_reviews, is_undone):
        connection, db = create_reviews(generate_ratings(3, 12, 30, 150), INTEGER_COLUMNS)
        configure_planner(db, max_incremental_share=1, max_selective_read_share=1)
        db.items.materialize("t", "dot", k=3)
        connection.execute("UPDATE reviews SET rating = rating + 1 WHERE item_id = 0")

        def write_ratings(stage):
            if stage == "Fingerprint entities":
                connection.execute("UPDATE reviews SET rating = rating + 50 WHERE item_id = 1")

        with record_stages(write_ratings):
            assert db.refresh()[0].kind == "incremental"
        if is_undone:
            connection.execute("UPDATE reviews SET rating = rating - 50 WHERE item_id = 1")
        assert db.refresh()[0].kind == ("unchanged" if is_undone else "incremental")
        assert_equals_live(connection, db, metric="dot", k=3)

    def test_the_rows_read_and_written_follow_the_change(self, create_reviews):
        # Groups of three items that share two users, and nothing with any other group.
        rows = [(2 * (item // 3) + user, item, 1 + user) for item in range(600) for user in (0, 1)]
        connection, db = create_reviews(rows, INTEGER_COLUMNS)
        db.items.materialize("t", "cosine")
        connection.execute("INSERT INTO reviews VALUES (9999, 300, 5)")
        with record_stages() as stages:
            assert db.refresh()[0].recomputed == 1
        row_counts = dict(stages)
        assert row_counts["Copy ratings"] == 7
        assert row_counts["Write differing lists"] == 6
        assert row_counts["Write sqlsim_fingerprints"] == 1
        if db._dataset.backend.uses_indexes:
            assert row_counts["Write sqlsim_items"] == 1
        assert db.recommend([], using="t", k=2)[0].id == 300
        with record_stages() as stages:
            assert db.refresh(full=True)[0].kind == "full"
        assert dict(stages)["Write differing lists"] == 0
        assert_equals_live(connection, db, metric="cosine")

    def test_an_unchanged_version_skips_every_scan(self, create_reviews):
        connection, db = create_reviews([(1, 1, 2), (1, 2, 3)], INTEGER_COLUMNS)
        version = sa.select(sa.func.max(sa.table("reviews", sa.column("user_id")).c.user_id))
        db.items.materialize("t", "dot", version=version)
        connection.execute("UPDATE reviews SET rating = 4")
        with record_stages() as stages:
            assert (db.status()[0].stale, db.refresh()[0].kind) == (None, "unchanged")
        assert stages == [("Check version", None)]
        connection.execute("INSERT INTO reviews VALUES (2, 1, 1)")
        assert db.refresh()[0].kind != "unchanged"
        assert db.materialized("t").neighbors(1) == [(2, 16, 1)]
