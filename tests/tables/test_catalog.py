"""The catalog, lookups, schedules, status and exports."""

import json
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta

import duckdb
import pytest

import sqlsim
from sqlsim.storage import schema
from sqlsim.tables.schedule import Schedule
from tests.conftest import execute_on_driver
from tests.helpers import to_approximate_rows

pytestmark = pytest.mark.slow


def set_refresh_age(path, name, **age):
    moment = str(schema.get_utc_now() - timedelta(**age))
    execute_on_driver(
        path, ("UPDATE sqlsim_tables SET refreshed_at = ? WHERE name = ?", (moment, name))
    )


def test_lookups(critics):
    critics.load([("loner", "unseen", 3)])
    critics.items.materialize("alike", "pearson", k=3)
    table = critics.materialized("ALIKE")
    live = to_approximate_rows(critics.items.neighbors("Superman Returns", "pearson", k=3))
    assert list(table.neighbors("Superman Returns")) == live
    assert list(table.neighbors("Superman Returns", k=2)) == live[:2]
    assert table.neighbors("unseen", k=50) == []
    with pytest.raises(sqlsim.SqlsimError, match="keeps 3 neighbors"):
        table.neighbors("Superman Returns", k=4)
    with pytest.raises(sqlsim.UnknownIdError, match="Did you mean 'Superman Returns'"):
        table.neighbors("Superman")
    with pytest.raises(sqlsim.SqlsimError, match="Did you mean 'alike'"):
        critics.materialized("alik")


@pytest.mark.parametrize(
    "name", ["orders", "ORDERS", "summary", "sqlsim_ratings", "sqlsim_new", "", "x" * 64]
)
def test_the_name_of_an_unmanaged_table_is_refused(critics, path, name):
    execute_on_driver(
        path,
        "CREATE TABLE orders AS SELECT 1 id, 2 neighbor_id, 3 rank, 4 score, 5 overlap",
        "CREATE VIEW summary AS SELECT 1",
    )
    with pytest.raises(sqlsim.SqlsimError, match=r"Choose (a|another) name"):
        critics.items.materialize(name)
    assert critics.status() == []
    assert execute_on_driver(path, "SELECT * FROM orders") == [(1, 2, 3, 4, 5)]


def test_a_name_that_was_taken_over_is_neither_refreshed_nor_dropped(critics, path):
    critics.items.materialize("alike")
    execute_on_driver(path, "DROP TABLE alike", "CREATE TABLE alike AS SELECT 'mine' AS note")
    with pytest.raises(sqlsim.SqlsimError, match="did not make"):
        critics.refresh()
    critics.drop("alike")
    assert critics.status() == []
    assert execute_on_driver(path, "SELECT * FROM alike") == [("mine",)]


def test_redefining_and_dropping(critics, path):
    critics.items.materialize("alike", k=2)
    with pytest.raises(sqlsim.SqlsimError, match="Bad schedule"):
        critics.users.materialize("alike", schedule="often")
    assert len(critics.materialized("alike").neighbors("Just My Luck")) == 2
    critics.users.materialize("Alike", k=4)
    assert len(critics.materialized("alike").neighbors("Toby")) == 4
    critics.drop("alike")
    for table in (
        "sqlsim_tables",
        "sqlsim_runs",
        "sqlsim_fingerprints",
        "sqlite_master WHERE name = 'alike'",
    ):
        assert execute_on_driver(path, f"SELECT * FROM {table}") == []


def test_views_and_indexes_outlive_refreshes_and_widened_ids(db, path):
    db.load([(1, 10, 3), (1, 11, 4)])
    db.items.materialize("Alike", "dot")
    assert execute_on_driver(path, "SELECT * FROM alike WHERE id = 10") == [(10, 11, 1, 12, 1)]
    execute_on_driver(
        path,
        "CREATE VIEW best AS SELECT id, neighbor_id FROM alike WHERE rank = 1",
        "CREATE UNIQUE INDEX mine ON alike (id, neighbor_id)",
    )
    db.load([(1, 12, 5)])
    db.refresh()
    assert execute_on_driver(path, "SELECT * FROM best ORDER BY 1") == [
        (10, 12),
        (11, 12),
        (12, 11),
    ]
    db.load([(1, "007", 9)])
    assert db.refresh()[0].kind == "full"
    assert db.materialized("alike").neighbors(10, k=1) == [("007", 27, 1)]
    assert ("007", "12") in execute_on_driver(path, "SELECT * FROM best")
    assert execute_on_driver(path, "SELECT name FROM sqlite_master WHERE name = 'mine'") == [
        ("mine",)
    ]


@pytest.mark.parametrize(
    ("expression", "timezone", "after", "expected"),
    [
        ("@hourly", "UTC", "2024-01-01 10:00:00.5", "2024-01-01 11:00"),
        ("0 3 * * 0", "UTC", "2024-01-01", "2024-01-07 03:00"),  # 0 is Sunday
        ("0 3 * * *", "Asia/Tokyo", "2024-01-01", "2024-01-01 18:00"),
        ("30 2 * * *", "Europe/Paris", "2024-03-30 12:00", "2024-03-31 01:00"),  # a skipped time
        ("30 2 * * *", "Europe/Paris", "2024-10-27 00:30:01", "2024-10-28 01:30"),  # a repeated one
    ],
)
def test_the_next_run(expression, timezone, after, expected):
    next_run = Schedule(expression, timezone).compute_next_run(datetime.fromisoformat(after))
    assert next_run == datetime.fromisoformat(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "61 * * * *"}, "Bad schedule"),
        ({"schedule": "0 0 30 2 *"}, "Bad schedule"),
        ({"schedule": "@reboot"}, "@hourly"),
        ({"timezone": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        ({"compute": "remote"}, "Unknown compute"),
        ({"export": "out.txt"}, ".parquet, .csv or .sqlite"),
        ({"k": 0}, "k must be"),
    ],
)
def test_bad_options_make_no_table(shared_critics, options, message):
    with pytest.raises(sqlsim.SqlsimError, match=message):
        shared_critics.items.materialize("alike", **options)
    assert shared_critics.status() == []


def test_due_runs_once_after_downtime_and_check_reports_it(critics, path, cli):
    cli(
        "materialize",
        path,
        "yearly",
        "--of",
        "items",
        "--schedule",
        "@yearly",
        "--timezone",
        "Asia/Tokyo",
    )
    cli("materialize", path, "by_hand", "--of", "users")
    cli("status", path, "--check")
    assert cli("refresh", path, "--due").stderr == ""
    critics.load([("Toby", "Just My Luck", 1)])
    set_refresh_age(path, "yearly", days=2000)

    def fetch_states(status):
        rows = json.loads(cli("status", path, "--check", "--format", "json", status=status).stdout)
        return {row["name"]: (row["state"], row["stale"]) for row in rows}

    assert fetch_states(1) == {"by_hand": ("ok", True), "yearly": ("overdue", True)}
    assert "yearly" in cli("refresh", path, "--due").stderr
    assert cli("refresh", path, "--due").stderr == ""
    assert fetch_states(0) == {"by_hand": ("ok", True), "yearly": ("ok", False)}
    assert len(json.loads(cli("status", path, "yearly", "--runs", "--format", "json").stdout)) == 2


def test_a_failed_table_is_recorded_and_stops_no_other(critics, path, cli):
    execute_on_driver(path, "CREATE TABLE own AS SELECT * FROM sqlsim_ratings")
    cli("materialize", path, "a", "--of", "users", "--table", "own")
    cli("materialize", path, "b", "--of", "users")
    execute_on_driver(path, "ALTER TABLE own RENAME TO gone")
    assert "b: unchanged" in cli("refresh", path, status=1).stderr
    failed, healthy = critics.status(quick=True)
    assert (failed.state, healthy.state) == ("failed", "ok")
    assert "no table or view 'own'" in failed.last_error
    assert len(critics.materialized("a").neighbors("Toby")) == 6
    cli("status", path, "--check", status=1)
    execute_on_driver(path, "ALTER TABLE gone RENAME TO own")
    cli("refresh", path, "a")
    cli("status", path, "--check")


def read_export(file):
    if file.suffix == ".parquet":
        return duckdb.connect().execute("FROM read_parquet(?)", [str(file)]).fetchall()
    with closing(sqlite3.connect(file)) as connection:
        return connection.execute("SELECT * FROM alike").fetchall()


@pytest.mark.parametrize("suffix", ["parquet", "sqlite"])
def test_exports_follow_each_refresh(db, path, cli, suffix):
    export_directory = path.parent / "served"
    export_directory.mkdir()
    stored, once = export_directory / f"stored.{suffix}", export_directory / f"once.{suffix}"
    db.load([(1, "007", 3), (1, "=1+1", 4)])
    db.items.materialize("alike", "dot", export=stored)
    cli("export", path, "alike", once)
    assert (
        read_export(stored)
        == read_export(once)
        == [("007", "=1+1", 1, 12, 1), ("=1+1", "007", 1, 12, 1)]
    )
    with stored.open("rb") as reader:
        before = stored.read_bytes()
        db.load([(1, "007", 5)])
        db.refresh()
        assert reader.read() == before
    assert read_export(stored)[0][3] == 20
    assert sorted(export_directory.iterdir()) == [once, stored]


def test_an_export_replaces_nothing_but_an_export(critics, path):
    critics.items.materialize("alike")
    ratings, application = path.with_name("ratings.parquet"), path.with_name("shop.sqlite")
    duckdb.connect().execute(f"COPY (SELECT 1 AS user_id) TO '{ratings}'")
    execute_on_driver(application, "CREATE TABLE orders (id INT)")
    for file in (ratings, application, *([path] if path.suffix == ".sqlite" else [])):
        before = file.read_bytes()
        with pytest.raises(sqlsim.SqlsimError, match="something other than an export"):
            critics.materialized("alike").export(file)
        assert file.read_bytes() == before


def test_two_tables_cannot_share_an_export(critics, path):
    critics.items.materialize("films", export=path.with_name("out.parquet"))
    with pytest.raises(sqlsim.SqlsimError, match="something other than an export"):
        critics.users.materialize("people", export=path.with_name("out.parquet"))


def test_a_table_whose_export_failed_stays_due(critics, path):
    file = path.parent / "served" / "out.parquet"
    file.parent.mkdir()
    critics.items.materialize("alike", schedule="@yearly", export=file)
    file.unlink()
    file.parent.rmdir()
    set_refresh_age(path, "alike", days=400)
    with pytest.raises(sqlsim.SqlsimError, match="no folder"):
        critics.refresh(due=True)
    file.parent.mkdir()
    critics.refresh(due=True)
    assert (len(read_export(file)), critics.status()[0].state) == (30, "ok")


def test_status_notices_an_emptied_or_dropped_table(critics, path):
    critics.items.materialize("alike")
    execute_on_driver(path, "DELETE FROM alike")
    assert critics.status()[0].stale
    execute_on_driver(path, "DROP TABLE alike")
    assert critics.status()[0].state == "failed"


def test_a_stored_filter_keeps_ids_that_come_later(db):
    db.load([(1, "a", 1), (2, "a", 1), (3, "a", 1)])
    db.users.materialize("alike", exclude=["staff", 3])
    db.load([("staff", "a", 1)])
    db.refresh()
    assert db.materialized("alike").neighbors(1) == [("2", 1, 1)]


def test_a_removed_user_is_deleted_at_the_next_refresh(critics, path):
    critics.load_labels({"Toby": "The author"}, of="users")
    critics.users.materialize("alike")
    critics.remove(user="Toby")
    critics.refresh()
    names = [
        name
        for (name,) in execute_on_driver(
            path, "SELECT name FROM sqlite_master WHERE type = 'table'"
        )
    ]
    assert [
        name for name in names if "Toby" in str(execute_on_driver(path, f"SELECT * FROM {name}"))
    ] == []


@pytest.mark.parametrize("compute", ["auto", "in-place"])
def test_an_empty_source_empties_a_table_only_with_full(critics, path, cli, compute):
    critics.items.materialize("alike", compute=compute)
    critics.materialize_recommendations("picks", using="alike", compute=compute)
    execute_on_driver(path, "DELETE FROM sqlsim_ratings")
    assert cli("refresh", path, status=1).stderr.count("was left as it is") == 2
    cli("status", path, "--check", status=1)
    assert len(critics.materialized("alike").neighbors("Just My Luck")) == 5
    cli("refresh", path, "--full")
    cli("refresh", path)
    assert execute_on_driver(path, "SELECT id FROM alike UNION SELECT user_id FROM picks") == []


def test_a_refresh_notices_a_row_that_hashes_to_0(db):
    db.load([(u, i, 1 + u * i % 5) for u in range(1, 30) for i in range(20) if (u + i) % 3])
    db.load([(0, 1, 4)])
    db.items.materialize("alike", "euclidean", k=30, exclude=[2])
    db.load([(0, 2, 0)])
    db.refresh()
    live = db.items.neighbors(2, "euclidean", k=30, exclude=[2])
    assert db.materialized("alike").neighbors(2) == to_approximate_rows(live)


@pytest.mark.parametrize("expression", ["*/5 * * * *", "30 2 * * *", "15,45 2 * * *", "@hourly"])
def test_the_next_run_is_never_in_the_past_when_clocks_go_back(expression):
    for minutes in range(0, 180, 7):
        moment = datetime(2024, 10, 26, 23, 30) + timedelta(minutes=minutes)
        assert Schedule(expression, "Europe/Paris").compute_next_run(moment) > moment
