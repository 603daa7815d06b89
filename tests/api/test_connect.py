"""Connection targets, existing tables, threads, and the errors of an unusable database."""

import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from uuid import UUID

import duckdb
import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.engines.sqlite.functions import register_math_functions
from tests.api.support import hold_lock_in_subprocess
from tests.conftest import CRITICS, execute_on_driver
from tests.helpers import connect_in_memory, connect_to_table, create_table

pytestmark = pytest.mark.slow

ROWS = [(1, 10, 3), (2, 10, 4)]


@pytest.mark.parametrize(
    ("name", "magic_bytes"),
    [("a.db", b"SQLite"), ("a.SQLITE3", b"SQLite"), ("a.duckdb", b"DUCK"), ("a", b"DUCK")],
)
def test_the_engine_follows_a_new_files_name_and_an_old_files_content(tmp_path, name, magic_bytes):
    (tmp_path / name).touch()
    with sqlsim.connect(tmp_path / name) as db:
        db.load(ROWS)
    assert magic_bytes in (tmp_path / name).read_bytes()[:16]
    misleading_path = (tmp_path / name).rename(
        tmp_path / ("b.db" if magic_bytes == b"DUCK" else "b.duckdb")
    )
    with sqlsim.connect(misleading_path) as db:
        assert db.users.similarity(1, 2, "dot") == 12


@pytest.mark.parametrize("wrap", [str, sa.make_url, sa.create_engine])
def test_urls_and_engines(path, engine, wrap):
    target = wrap(f"{engine.replace('duckdb', 'duckdb+sqlsim')}:///{path}")
    with sqlsim.connect(target) as db:
        db.load(ROWS)
        db.users.materialize("alike", "dot")
        assert db.users.neighbors(1, "dot") == db.materialized("alike").neighbors(1) == [(2, 12, 1)]
    if isinstance(target, sa.Engine):
        with target.connect() as connection:
            assert connection.scalar(sa.text("SELECT count(*) FROM alike")) == 2
        target.dispose()


def test_an_external_connection_keeps_its_transaction_and_stays_open(engine):
    connection, db = connect_to_table(engine, ROWS)
    connection.execute("BEGIN")
    connection.execute("INSERT INTO reviews VALUES (3, 10, 5)")
    assert db.users.neighbors(1, "dot", k=1) == [(3, 15, 1)]
    with pytest.raises(sqlsim.SqlsimError, match="Commit or roll back"):
        db.users.materialize("alike")
    db.close()
    assert connection.execute("SELECT count(*) FROM reviews").fetchall() == [(3,)]
    connection.execute("ROLLBACK")
    assert connection.execute("SELECT count(*) FROM reviews").fetchall() == [(2,)]


def test_an_external_sqlite_connection_keeps_its_settings():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = lambda cursor, row: {"row": row}
    connection.text_factory = bytes
    db = sqlsim.connect(connection)
    db.load(ROWS)
    db.users.materialize("alike", "dot", compute="in-place")
    assert db.materialized("alike").neighbors(1) == [(2, 12, 1)]
    assert (connection.isolation_level, connection.in_transaction) == ("", False)
    assert connection.text_factory is bytes
    assert connection.execute("SELECT count(*) FROM sqlite_temp_master").fetchall() == [
        {"row": (0,)}
    ]


def test_the_fallback_for_a_sqlite_without_math_gives_the_same_scores():
    connection, db = connect_to_table(
        "sqlite", [*ROWS, (1, 11, 2), (2, 11, 5), (2, 12, 1), (3, 11, 1)]
    )
    metrics = ["cosine", "pearson", "rp3beta", "log_likelihood"]
    expected = [db.users.neighbors(1, metric) for metric in metrics]
    register_math_functions(connection)
    assert [db.users.neighbors(1, metric) for metric in metrics] == expected


def test_a_registered_frame_that_shadows_a_keyed_table_has_its_duplicates_merged():
    import pandas as pd

    connection = duckdb.connect()
    create_table(
        connection, [], "user_id INT, item_id INT, rating INT, PRIMARY KEY (user_id, item_id)"
    )
    connection.register(
        "reviews", pd.DataFrame([*ROWS, ROWS[0]], columns=["user_id", "item_id", "rating"])
    )
    assert sqlsim.connect(connection, table="reviews").users.neighbors(1, "dot") == [(2, 12, 1)]


def test_a_file_that_the_application_has_open_is_shared(tmp_path):
    with duckdb.connect(tmp_path / "a.duckdb") as connection:
        create_table(connection, ROWS)
        with sqlsim.connect(tmp_path / "a.duckdb", table="reviews") as db:
            assert db.users.similarity(1, 2, "dot") == 12


@pytest.mark.parametrize(
    "source", ["vectors", "VECTORS", "main.vectors", "shared", "select", "table"]
)
def test_an_existing_table_view_or_select_is_read_in_place(engine, source):
    connection = connect_in_memory(engine)  # both are named like CTEs of the query
    create_table(connection, ROWS, "who INT, what INT, points INT", "vectors")
    connection.execute("CREATE VIEW shared AS SELECT * FROM vectors")
    table = sa.Table(
        "vectors",
        sa.MetaData(),
        *(sa.Column(name, sa.Integer) for name in ("who", "what", "points")),
    )
    table_argument = {"select": sa.select(table).where(table.c.points > 0), "table": table}.get(
        source, source
    )
    db = sqlsim.connect(
        connection,
        table=table_argument,
        user_column="who",
        item_column="WHAT",
        rating_column="points",
    )
    assert db.users.neighbors("1", "dot") == [(2, 12, 1)]
    connection.execute("UPDATE vectors SET points = 1")
    assert db.users.neighbors(1, "dot") == [(2, 1, 1)]
    assert "sqlsim" not in str(connection.execute("SELECT name FROM sqlite_master").fetchall())


@pytest.mark.parametrize(
    ("key", "is_unique"),
    [
        ("CREATE UNIQUE INDEX i ON reviews (item_id, user_id)", True),
        ("CREATE UNIQUE INDEX i ON reviews (item_id, user_id, rating)", False),
        ("CREATE INDEX i ON reviews (item_id, user_id)", False),
    ],
)
def test_a_unique_key_skips_duplicate_merging(engine, key, is_unique):
    connection = connect_in_memory(engine)
    create_table(connection, ROWS)
    connection.execute(key)
    db = sqlsim.connect(connection, table="reviews")
    assert ("avg(" not in db.to_sql(db.users.neighbors_query(1))) == is_unique


@pytest.mark.parametrize(
    ("type_", "a", "b"),
    [
        ("UUID", UUID(int=2**127), UUID(int=5)),
        ("DATE", date(2020, 1, 2), date(2021, 3, 4)),
        ("DECIMAL(12, 0)", Decimal(7), Decimal(8)),
        ("UBIGINT", 2**64 - 1, 3),
        ("HUGEINT", 2**100 + 1, 3),
        ("UTINYINT", 1, 200),
        ("ENUM('b', 'a')", "a", "b"),
    ],
)
def test_duckdb_ids_keep_their_stored_type(tmp_path, type_, a, b):
    _, db = connect_to_table(
        "duckdb", [(a, 1, 3), (b, 1, 4)], f"user_id {type_}, item_id INT, rating DECIMAL(3, 1)"
    )
    db.users.materialize("alike", "dot")
    assert (db.status()[0].stale, db.refresh()[0].kind) == (False, "unchanged")
    db.materialized("alike").export(tmp_path / "out.sqlite")
    assert {
        str(id) for (id,) in execute_on_driver(tmp_path / "out.sqlite", "SELECT id FROM alike")
    } == {
        str(a),
        str(b),
    }
    for query_id in (a, str(a)):
        assert db.users.neighbors(query_id, "dot", among=[b, 99999]) == [(b, 12, 1)]
        assert db.materialized("alike").neighbors(query_id) == [(b, 12, 1)]
    with pytest.raises(sqlsim.UnknownIdError):
        db.users.neighbors("nobody")


def test_one_handle_serves_many_threads(critics):
    expected = critics.users.neighbors("Toby", "pearson")

    def load_and_query(index):
        if index % 10 == 0:
            critics.load([(f"user {index}", f"film {index}", 3)])
        return critics.users.neighbors("Toby", "pearson")

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(load_and_query, range(60))) == [expected] * 60
    assert len(critics.users.matrix().ids) == 7 + 6


def test_ids_that_another_process_has_widened_are_found_immediately(tmp_path):
    with sqlsim.connect(tmp_path / "a.sqlite") as db:
        db.load(ROWS)
        db.users.neighbors(1)
        execute_on_driver(
            tmp_path / "a.sqlite",
            "DROP TABLE sqlsim_ratings",
            "CREATE TABLE sqlsim_ratings (user_id TEXT, item_id TEXT, rating REAL)",
            "INSERT INTO sqlsim_ratings VALUES ('007', 'x', 3), ('b', 'x', 4)",
        )
        assert db.users.neighbors("007", "dot") == [("b", 12, 1)]


def test_a_read_creates_nothing(path):
    with sqlsim.connect(path) as db:
        for read in (lambda: db.users.neighbors(1), db.status, db.refresh, lambda: db.drop("t")):
            with pytest.raises(sqlsim.DatabaseError, match="no database at"):
                read()
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:5000],
        lambda data: b"?" * 9000,
        lambda data: data[:100] + b"\xff" * len(data),
    ],
)
def test_a_damaged_file_is_one_clear_error(critics, path, cli, damage):
    critics.close()
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert "damaged" in cli("neighbors", path, "--user", "Toby", status=1).stderr
    assert "damaged" in cli("load", path, CRITICS, status=1).stderr
    assert path.read_bytes() == damaged


def test_a_locked_file_is_awaited_until_the_timeout(critics, path):
    critics.close()
    with hold_lock_in_subprocess(path) as holder:
        with sqlsim.connect(path, lock_timeout=0.1) as db:
            for call in (lambda: db.users.neighbors("Toby"), lambda: db.load(ROWS)):
                with pytest.raises(sqlsim.LockedError, match="lock_timeout"):
                    call()
        assert list(path.parent.glob("*sqlsim*")) == []
        with sqlsim.connect(path) as db, ThreadPoolExecutor() as pool:
            future = pool.submit(db.users.neighbors, "Toby")
            time.sleep(0.2)
            assert not future.done()
            holder.stdin.close()
            assert len(future.result()) == 6


def test_an_idle_handle_releases_a_duckdb_file(tmp_path):
    with sqlsim.connect(tmp_path / "a.duckdb") as db:
        db.load(ROWS)
        time.sleep(2)
        with hold_lock_in_subprocess(tmp_path / "a.duckdb"):
            pass
        assert db.users.similarity(1, 2, "dot") == 12


def test_a_second_connect_keeps_the_first_ones_lock(tmp_path):
    path = tmp_path / "a.duckdb"
    with duckdb.connect(path):
        sqlsim.connect(path).close()
        script = f"import duckdb; duckdb.connect({str(path)!r})"
        assert (
            b"lock"
            in subprocess.run(
                [sys.executable, "-c", script], capture_output=True, check=False
            ).stderr
        )


def test_read_only_and_closed_handles_raise(critics, path):
    with sqlsim.connect(path, read_only=True) as db:
        assert db.users.neighbors({"Just My Luck": 3}, k=1)
        for write in (
            lambda: db.load(ROWS),
            lambda: db.users.materialize("t"),
            db.upgrade,
            db.refresh,
        ):
            with pytest.raises(sqlsim.SqlsimError, match="read-only"):
                write()
    with pytest.raises(sqlsim.SqlsimError, match="closed"):
        db.users.neighbors("Toby")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "review"}, "Did you mean 'reviews'"),
        ({"table": "nowhere.reviews"}, "nowhere"),
        ({"table": 3}, "table takes a name"),
        ({"table": "reviews", "user_column": "usr_id"}, "Did you mean 'user_id'"),
        ({"user_column": "user_id"}, "needs table="),
        ({"duplicates": "first"}, "Unknown duplicates policy 'first'"),
        ({"memory_limit": "lots"}, "'lots' is no size"),
        ({"threads": 0}, "threads must be"),
        ({"readonly": True}, "Did you mean 'read_only'"),
    ],
)
def test_invalid_options_are_rejected(engine, options, message):
    connection, _ = connect_to_table(engine, ROWS)
    with pytest.raises(sqlsim.SqlsimError, match=message):
        sqlsim.connect(connection, **options)
