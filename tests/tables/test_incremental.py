"""An incremental refresh reads and writes only what a change affects."""

import sqlite3
from contextlib import closing

import duckdb
import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

import sqlsim
from sqlsim.tables import writer
from sqlsim.tables.item_writer import assign_sort_keys
from tests.helpers import connect_to_table, create_table, generate_ratings, to_approximate_rows
from tests.support import configure_planner
from tests.tables.support import RefreshContract, assert_equals_live, record_stages


class TestRefreshContract(RefreshContract):
    @pytest.fixture
    def create_reviews(self, engine, path):
        """The handle has its own connection, and the application can write while it reads."""
        if engine == "duckdb":
            connection = duckdb.connect()
            target = connection.cursor()
        else:
            connection, target = sqlite3.connect(path, isolation_level=None), path
            connection.execute("PRAGMA journal_mode = WAL")

        def create_reviews(rows, columns):
            create_table(connection, rows, columns.replace("TEXT", "TEXT COLLATE NOCASE"))
            handles.append(sqlsim.connect(target, table="reviews"))
            return connection, handles[-1]

        handles = []
        with closing(connection):
            yield create_reviews
            for handle in handles:
                handle.close()


def test_tables_on_one_source_share_one_scan(engine):
    connection, db = connect_to_table(engine, generate_ratings(1, 30, 30, 200))
    for name, metric in (("a", "cosine"), ("t", "jaccard"), ("z", "lift")):
        db.items.materialize(name, metric)
    connection.execute("INSERT INTO reviews VALUES (3, 99, 4)")
    for call in (db.status, db.refresh):
        with record_stages() as stages:
            assert len(call()) == 3
        assert [stage for stage, _ in stages].count("Fingerprint entities") == 1
    assert_equals_live(connection, db, metric="jaccard")


def test_a_failure_in_the_shared_transaction_stops_no_other_table(engine):
    connection, db = connect_to_table(engine, generate_ratings(1, 30, 30, 200))
    create_table(connection, [(1,)], "id BIGINT", "stock")
    db.items.materialize("a")
    db.items.materialize("b", among=sa.text("SELECT id FROM stock"))
    db.items.materialize("t")
    connection.execute("DROP TABLE stock")
    connection.execute("INSERT INTO reviews VALUES (3, 99, 4)")
    with pytest.raises(sqlsim.RefreshError, match="stock"):
        db.refresh()
    assert [row.state for row in db.status(quick=True)] == ["ok", "failed", "ok"]
    assert_equals_live(connection, db)


def test_a_records_table_rewrites_only_the_lists_that_differ(engine):
    connection, db = connect_to_table(engine, [(1, 1, 1)])
    rows = [(id, f"colour{id // 2}") for id in range(40)]
    create_table(connection, rows, "id BIGINT, colour TEXT", "products")
    db.records("products", categories="colour").materialize("t", "jaccard")
    connection.execute("UPDATE products SET colour = 'colour0' WHERE id = 39")
    with record_stages() as stages:
        assert db.refresh()[0].kind == "full"
    assert dict(stages)["Write differing lists"] == 6
    assert db.materialized("t").neighbors(38) == []
    assert db.status()[0].stale is False


def test_a_large_rebuild_compares_a_sample_of_lists_first():
    rows = [(item // 2, item, 1) for item in range(1200)]
    connection, db = connect_to_table("duckdb", rows)
    db.items.materialize("t", "dot")
    for condition, expected_stage in (
        ("true", "Write all lists"),
        ("item_id < 400", "Write differing lists"),
    ):
        connection.execute(f"UPDATE reviews SET rating = rating + 1 WHERE {condition}")
        with record_stages() as stages:
            assert db.refresh()[0].kind == "full"
        assert {"Copy sampled lists", expected_stage} <= dict(stages).keys()
        assert_equals_live(connection, db, metric="dot")


def test_duckdb_rewrites_a_table_in_order_once_half_of_it_has_moved(monkeypatch):
    monkeypatch.setattr(writer, "MIN_UNSORTED_LIST_COUNT", 0)
    connection, db = connect_to_table("duckdb", [(item // 2, item, 1) for item in range(10)])
    db.items.materialize("t", "dot")
    is_sorted = []
    for item in (0, 2, 4):
        connection.execute("UPDATE reviews SET rating = 2 WHERE item_id = ?", [item])
        assert db.refresh()[0].kind == "incremental"
        ids = connection.execute("SELECT id FROM t ORDER BY rowid").fetchall()
        is_sorted.append(ids == sorted(ids))
    assert is_sorted == [False, False, True]
    assert_equals_live(connection, db, metric="dot")
    assert db.status()[0].stale is False


@pytest.mark.parametrize("row", [(1, "x", 3), ("x", 1, 3), (1, 1.5, 3), (1.5, 1, 3)])
def test_a_new_sqlite_id_of_another_type_is_not_converted(row):
    connection, db = connect_to_table("sqlite", generate_ratings(2, 30, 30, 200))
    configure_planner(db, max_selective_read_share=1).items.materialize("t", "cosine")
    connection.execute("INSERT INTO reviews VALUES (?, ?, ?)", row)
    assert db.status()[0].stale
    assert db.refresh()[0].kind == "full"
    stored_rows = connection.execute("SELECT * FROM t").fetchall()
    live_rows = to_approximate_rows(db.items.neighbors_many(None, "cosine"))
    assert sorted(stored_rows, key=lambda row: (str(row[0]), row[2])) == sorted(
        live_rows, key=lambda row: (str(row[0]), row[2])
    )


def test_a_selective_read_keeps_to_the_time_window_and_the_latest_duplicate(engine):
    rows = [
        (*row, 1_700_000_000 + index)
        for index, row in enumerate(generate_ratings(2, 20, 30, 200) * 2)
    ]
    columns = "user_id INT, item_id INT, rating REAL, timestamp BIGINT"
    connection, db = connect_to_table(engine, rows, columns)
    options = {"metric": "cosine", "since": 1_700_000_050, "until": 1_700_000_250}
    configure_planner(db, max_selective_read_share=1).items.materialize("t", **options)
    connection.execute("INSERT INTO reviews VALUES (0, 20, 9, 1700000249), (0, 21, 9, 1700000250)")
    assert db.refresh()[0].kind == "incremental"
    assert_equals_live(connection, db, **options)


@given(st.permutations(range(1, 9)), st.sets(st.integers(0, 7)), st.sampled_from([1, 100]))
def test_assigned_places_increase_with_the_rank(order, new_indexes, gap):
    old_places = [
        None if index in new_indexes else place * gap for index, place in enumerate(order)
    ]
    new_places = assign_sort_keys(old_places)
    if new_places is None:
        assert gap == 1
    else:
        places = [new_places.get(rank, place) for rank, place in enumerate(old_places, start=1)]
        assert [0, *places] == sorted({0, *places})


def test_only_the_items_that_moved_get_new_places():
    assert assign_sort_keys([500, 100, 300, 400, 200, 600]) == {1: 50, 5: 500}
