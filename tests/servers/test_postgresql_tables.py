"""Materialized tables in PostgreSQL, beside other connections."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import duckdb
import psycopg
import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.engines import writing
from tests.conftest import execute_on_driver
from tests.helpers import (
    CORE_METRICS,
    fetch_live_rows,
    fetch_stored_rows,
    generate_ratings,
    to_approximate_rows,
)
from tests.tables.support import RefreshContract

RATINGS = generate_ratings(5, user_count=60, item_count=80, rating_count=500)
ITEMS = [item for _, item, _ in RATINGS]


@pytest.fixture
def db(reviews):
    db = reviews(RATINGS)
    db.items.materialize("t", "cosine", k=3, schedule="@daily")
    return db


@contextmanager
def hold_refresh_before_commit(db, pg, url):
    """Block a refresh after it has replaced the rows. Yield its future and its backend pid."""
    pg.execute("UPDATE reviews SET rating = 6 - rating WHERE user_id < 9")
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted AND relation = 'sqlsim_runs'::regclass"
    with ThreadPoolExecutor() as pool, psycopg.connect(url) as holder:
        holder.execute("LOCK sqlsim_runs IN EXCLUSIVE MODE")
        running = pool.submit(db.refresh)
        while not (blocked_process := pg.execute(waiting).fetchone()):
            assert not running.done()
            time.sleep(0.01)
        yield running, blocked_process[0]


@pytest.mark.parametrize("metric", CORE_METRICS)
def test_a_build_in_place_equals_the_live_query(reviews, metric):
    db = reviews(RATINGS)
    db.items.materialize("t", metric, k=3, compute="in-place")
    assert fetch_stored_rows(db, "t") == to_approximate_rows(
        fetch_live_rows(db.items, ITEMS, metric=metric, k=3)
    )


class TestRefreshContract(RefreshContract):
    @pytest.fixture
    def create_reviews(self, pg, reviews):
        return lambda rows, *columns: (pg, reviews(rows, *columns))


def test_a_refresh_follows_edits_and_keeps_views(pg, db):
    pg.execute("CREATE VIEW firsts AS SELECT * FROM t WHERE rank = 1")
    assert (db.status()[0].stale, db.refresh()[0].kind) == (False, "unchanged")
    pg.execute("INSERT INTO reviews VALUES (50, 500, 2)")
    assert (db.status()[0].stale, db.refresh()[0].kind) == (True, "incremental")
    live = fetch_live_rows(db.items, [*ITEMS, 500], metric="cosine", k=3)
    assert fetch_stored_rows(db, "t") == to_approximate_rows(live)
    assert len(pg.execute("SELECT * FROM firsts").fetchall()) == len({row[0] for row in live})
    with pytest.raises(sqlsim.SqlsimError, match="Drop the views"):
        db.drop("t")
    pg.execute("DROP VIEW firsts")
    db.drop("t")
    assert db.status() == []


def test_a_copy_of_many_chunks_is_of_one_moment(pg, reviews, monkeypatch):
    handle = reviews(RATINGS)._dataset
    backend, query = handle.backend, handle.source.select_rows()
    monkeypatch.setattr(writing, "CHUNK_ROWS", 50)
    with backend.read() as origin:
        rows = []
        for chunk in writing.iter_row_chunks(origin, query):
            rows += chunk
            pg.execute("UPDATE reviews SET rating = 0")
    assert sorted(rows) == RATINGS


def test_readers_get_the_old_rows_at_once_during_a_refresh(db, pg, url, connect):
    before, reader = fetch_stored_rows(db, "t"), connect(url, lock_timeout=0)
    with hold_refresh_before_commit(db, pg, url) as (running, _):
        assert fetch_stored_rows(reader, "t") == before
        assert reader.materialized("t").neighbors(0)
        with pytest.raises(sqlsim.LockedError, match="raise lock_timeout"):
            reader.refresh()
    assert running.result()[0].error is None
    assert fetch_stored_rows(reader, "t") != before


def test_a_dropped_connection_leaves_the_old_table_intact(db, pg, url):
    before = fetch_stored_rows(db, "t")
    with hold_refresh_before_commit(db, pg, url) as (running, process):
        pg.execute("SELECT pg_terminate_backend(%s, 5000)", [process])
    with pytest.raises(sqlsim.SqlsimError, match="terminating connection"):
        running.result()
    assert fetch_stored_rows(db, "t") == before
    assert db.status()[0].state == "failed"
    db.refresh()
    assert fetch_stored_rows(db, "t") == to_approximate_rows(
        fetch_live_rows(db.items, ITEMS, metric="cosine", k=3)
    )


def run_concurrently(handles, task):
    barrier = threading.Barrier(len(handles))

    def run_task(handle):
        barrier.wait()
        return task(handle)

    with ThreadPoolExecutor(len(handles)) as pool:
        return list(pool.map(run_task, handles))


def test_two_schedulers_do_the_work_once(db, pg, url, connect):
    pg.execute("UPDATE sqlsim_tables SET refreshed_at = refreshed_at - interval '3 days'")
    runs = run_concurrently(
        [connect(url), connect(url)], lambda handle: handle.refresh(due=True, full=True)
    )
    assert sorted(map(len, runs)) == [0, 1]


def test_first_writes_migrate_once(url, connect):
    revisions = run_concurrently(
        [connect(url) for _ in range(3)], lambda handle: handle.upgrade()[0]
    )
    assert revisions.count(None) == 1


def test_a_locked_source_is_waited_for_no_longer_than_lock_timeout(reviews, pg):
    db = reviews(RATINGS, lock_timeout=0.1)
    with pg.transaction():
        pg.execute("LOCK reviews")
        with pytest.raises(sqlsim.LockedError, match=r"0\.1 s"):
            db.users.neighbors(0)
    assert db.users.neighbors(0)


def test_exports_hold_the_same_rows(db, tmp_path):
    for name in ("t.parquet", "t.sqlite"):
        db.materialized("t").export(tmp_path / name)
    expected = sorted(fetch_stored_rows(db, "t"))
    assert sorted(duckdb.read_parquet(str(tmp_path / "t.parquet")).fetchall()) == expected
    assert sorted(execute_on_driver(tmp_path / "t.sqlite", "SELECT * FROM t")) == expected


def test_tables_later_in_the_search_path_belong_to_another_installation(pg, url, connect):
    first = connect(url)
    first.load([(1, 1, 3), (1, 2, 4)])
    first.items.materialize("alike", "dot")
    (schema_name,) = pg.execute("SELECT current_schema()").fetchone()
    pg.execute(f"CREATE SCHEMA before_{schema_name}")
    path = {"options": f"-csearch_path=before_{schema_name},{schema_name}"}
    second = connect(sa.make_url(url).update_query_dict(path))
    assert second.status() == []
    second.load([(5, 7, 1), (5, 8, 2)], replace=True)
    with pytest.raises(sqlsim.SqlsimError, match="did not make"):
        second.items.materialize("alike")
    second.items.materialize("theirs", "dot")
    assert second.materialized("theirs").neighbors(7) == [(8, 2, 1)]
    assert [(run.name, run.kind) for run in first.refresh()] == [("alike", "unchanged")]
