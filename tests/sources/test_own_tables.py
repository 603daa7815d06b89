"""Rows that cannot be used, counts, schemas, and the settings of an application's connection."""

import sqlite3
from pathlib import PureWindowsPath

import duckdb
import openpyxl
import pytest

import sqlsim
from sqlsim.engines.sqlite.file import build_file_uri
from tests.conftest import execute_on_driver
from tests.helpers import (
    connect_to_table,
    create_table,
    fetch_stored_rows,
    generate_ratings,
    to_approximate_rows,
)
from tests.loading.support import get_load_error, load_and_fetch
from tests.reference import Reference
from tests.sources.own_tables_contract import (
    TestEveryEngine,  # noqa: F401
)

pytestmark = pytest.mark.slow


@pytest.fixture
def open_table(engine):
    """A function from rows, their columns and the options of connect to a handle."""
    return lambda *arguments, **options: connect_to_table(engine, *arguments, **options)[1]


@pytest.mark.parametrize(
    "invalid_id", ["''", "'N/A'", "char(9)", "x'00ff'", "CAST(x'636166e9' AS TEXT)"]
)
@pytest.mark.parametrize("connects_early", [False, True])
def test_sqlite_skips_and_counts_invalid_ids(invalid_id, connects_early):
    type_ = "TEXT" if "CAST" in invalid_id else "INTEGER"
    rows, columns = generate_ratings(1, 9, 9, 50), f"user_id {type_}, item_id {type_}, rating REAL"
    (connection, db), (_, clean) = (connect_to_table("sqlite", rows, columns) for _ in "12")
    connection.execute(f"INSERT INTO reviews VALUES ({invalid_id}, 1, 5), (1, {invalid_id}, 5)")
    connection.execute("INSERT INTO reviews VALUES ('user_id', 'item_id', 'rating')")
    db = db if connects_early else sqlsim.connect(connection, table="reviews")
    assert db.items.neighbors(1, k=None) == to_approximate_rows(clean.items.neighbors(1, k=None))
    assert db.recommend(2) == to_approximate_rows(clean.recommend(2))
    assert db.info().unusable == 3
    for handle in (db, clean):
        handle.items.materialize("t")
    assert fetch_stored_rows(db, "t") == to_approximate_rows(fetch_stored_rows(clean, "t"))
    assert db.refresh()[0].kind == "unchanged"  # which a build in place never is


def test_a_statement_too_deep_for_sqlite_runs_on_a_snapshot():
    rows = [(*row, index) for index, row in enumerate(generate_ratings(1, 9, 9, 50))]
    columns = "user_id INT, item_id INT, rating DOUBLE, rated_at INT"
    (connection, db), (_, other) = (
        connect_to_table(engine, rows, columns) for engine in ("sqlite", "duckdb")
    )
    connection.setlimit(sqlite3.SQLITE_LIMIT_EXPR_DEPTH, 1000)  # as most builds have it
    assert db.predict(1, 2) == pytest.approx(other.predict(1, 2))
    metric = "pearson_baseline"
    assert db.items.neighbors(1, metric) == to_approximate_rows(other.items.neighbors(1, metric))


@pytest.mark.parametrize("compute", ["auto", "in-place"])
def test_a_sqlite_connection_without_autocommit_is_written_to(tmp_path, compute):
    connection = sqlite3.connect(path := tmp_path / "a.sqlite", autocommit=False)
    db = sqlsim.connect(connection)
    db.load([(1, 1, 2), (1, 2, 3)])
    db.items.materialize("t", "dot", compute=compute)
    assert connection.autocommit is False
    connection.execute("DELETE FROM sqlsim_ratings WHERE item_id = 2")
    with pytest.raises(sqlsim.SqlsimError, match="Commit or roll back"):
        db.load([(2, 1, 1)])
    connection.rollback()
    counts = "SELECT (SELECT count(*) FROM t), count(*) FROM sqlsim_ratings"
    assert execute_on_driver(path, counts) == [(2, 2)]
    connection.close()


def collect_results(connection, setup_sql):
    rows = [(f"u{u}", i, r, 1_700_000_000 + u * i) for u, i, r in generate_ratings(2, 9, 12, 60)]
    create_table(connection, rows, "user_id TEXT, item_id INT, rating DOUBLE, rated_at INT")
    connection.execute(setup_sql)
    db = sqlsim.connect(connection, table="reviews")
    db.users.materialize("near", "jaccard", k=3)
    db.items.materialize("far", "manhattan_distance", k=3, compute="in-place")
    return [
        *db.materialized("near").neighbors("u1"),
        *db.materialized("far").neighbors(1),
        *db.items.neighbors_many([1, 2], "spearman"),
        *db.recommend("u7", 20, half_life=1),
        (db.status()[1].stale, db.refresh("near")[0].kind),
    ]


@pytest.mark.parametrize(
    ("engine", "setting"),
    [
        ("duckdb", "SET default_order = 'desc'; SET default_null_order = 'nulls_first'"),
        ("duckdb", "SET integer_division = true; SET ieee_floating_point_ops = false"),
        ("duckdb", "SET preserve_insertion_order = false; SET arrow_lossless_conversion = true"),
        ("duckdb", "SET TimeZone = 'Asia/Tokyo'; SET Calendar = 'japanese'"),
        ("duckdb", "SET preserve_identifier_case = 'uppercase'"),
        ("sqlite", "PRAGMA reverse_unordered_selects = ON"),
    ],
)
def test_no_session_setting_changes_a_result(engine, setting):
    connect = duckdb.connect if engine == "duckdb" else lambda: sqlite3.connect("", autocommit=True)
    assert collect_results(connect(), setting) == to_approximate_rows(
        collect_results(connect(), "SELECT 1")
    )


def test_an_external_sqlite_connection_may_convert_types():
    connection = sqlite3.connect("", detect_types=sqlite3.PARSE_DECLTYPES)
    sqlite3.register_converter("DATETIME", lambda text: ("converted", text))
    try:
        db = sqlsim.connect(connection)
        db.load([(1, 1, 2), (1, 2, 3)])
        db.items.materialize("t")
        assert [run.kind for run in db.refresh()] == ["unchanged"]
    finally:
        del sqlite3.converters["DATETIME"]


@pytest.mark.parametrize("application_first", [True, False])
def test_resource_limits_do_not_affect_the_applications_connection(tmp_path, application_first):
    def fetch_limits(connection):
        names = ("memory_limit", "threads")
        return [connection.sql(f"SELECT current_setting('{name}')").fetchall() for name in names]

    path, default_limits = tmp_path / "a.duckdb", fetch_limits(duckdb.connect())
    application = duckdb.connect(path) if application_first else None
    with sqlsim.connect(path, memory_limit="123MB", threads=7) as db:
        db.load([(1, 1, 1)])
        with application or duckdb.connect(path) as connection:
            assert fetch_limits(connection) == default_limits


def test_a_dotted_name_means_a_schema(tmp_path):
    path = tmp_path / "shop.duckdb"
    execute_on_driver(
        path,
        "CREATE SCHEMA mart",
        "CREATE TABLE mart.reviews (user_id INT, item_id INT, rating INT)",
        "INSERT INTO mart.reviews VALUES (1, 1, 2), (1, 2, 3)",
    )
    with sqlsim.connect(path, table="shop.mart.reviews") as db:
        db.items.materialize("mart.similar", "dot", export=tmp_path / "out.sqlite")
        db.materialize_recommendations("shop.mart.picks", using="mart.similar")
        execute_on_driver(path, "ALTER TABLE mart.reviews ALTER item_id TYPE TEXT")
        assert [run.kind for run in db.refresh()] == ["full", "full"]
        assert db.materialized("mart.similar").neighbors(1) == [("2", 6, 1)]
        for file, name in ((path, 'mart."similar"'), (tmp_path / "out.sqlite", '"similar"')):
            assert execute_on_driver(file, f"SELECT count(*) FROM {name}") == [(2,)]
        with pytest.raises(sqlsim.SqlsimError, match="did not make"):
            db.items.materialize("mart.reviews")
        db.drop("shop.mart.picks")
        db.drop("mart.similar")
    table_query = "SELECT table_name FROM duckdb_tables() WHERE table_name NOT LIKE 'sqlsim%'"
    assert execute_on_driver(path, table_query) == [("reviews",)]


def test_an_unknown_schema_is_refused(critics):
    with pytest.raises(sqlsim.SqlsimError, match="no such schema"):
        critics.items.materialize("mart.similar")


@pytest.mark.parametrize(
    "target", ["md:shop?motherduck_token=SECRET", "ducklake:postgres:password=SECRET", "md:"]
)
def test_a_service_is_not_taken_for_a_file(tmp_path, monkeypatch, cli, target):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sqlsim.SqlsimError, match="pass that connection") as raised:
        sqlsim.connect(target).load([(1, 1, 1)])
    assert "SECRET" not in str(raised.value) + cli("info", target, status=1).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (r"\\server\share\a b.db", "file:////server/share/a%20b.db?mode=rw"),
        (r"C:\data\50%?.db", "file:///C:/data/50%25%3F.db?mode=rw"),
    ],
)
def test_a_windows_path_makes_a_uri_without_a_host(path, expected):
    assert build_file_uri(PureWindowsPath(path), "mode=rw") == expected


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!"])
def test_a_failed_formula_is_no_blank(tmp_path, error):
    book = openpyxl.Workbook()
    for row in (["user", "item", "rating"], ["a", "x", 4], ["b", "x", error]):
        book.active.append(row)
    book.save(file := tmp_path / "ratings.xlsx")
    assert f"line 3, column 'rating': '{error}' is not a rating" in get_load_error(file)
    assert load_and_fetch(file, missing=error) == [("a", "x", 4)]


def test_a_table_has_one_entry_under_every_spelling_of_its_name(critics):
    critics.items.materialize("main.alike", k=1)
    critics.items.materialize("alike", k=2)
    assert len(critics.materialized("MAIN.alike").neighbors("Just My Luck")) == 2
    assert [table.name for table in critics.status()] == ["alike"]


@pytest.mark.parametrize("name", ["Scores", "SOURCE_ROWS", "Vectors"])
def test_no_cte_hides_a_table_whose_name_has_capitals(path, name):
    execute_on_driver(path, f"CREATE TABLE {name} AS SELECT 1 user_id, 9 item_id UNION SELECT 2, 9")
    with sqlsim.connect(path, table=name) as db:
        assert db.users.neighbors(1) == [(2, 1, 1)]


@pytest.mark.parametrize("duplicates", [[], [(1, 1, 4.0)]])
def test_a_duplicate_inserted_between_requests_is_merged(duplicates):
    rows = [(1, 1, 2.0), (1, 2, 1.0), (2, 1, 1.0), (2, 2, 3.0), *duplicates]
    connection, db = connect_to_table("duckdb", rows, duplicates="max")
    for new_row in ((2, 2, 5.0), (2, 1, 2.0)):
        expected = Reference(rows, "items", "dot", "max").neighbors(1, 10)
        assert [db.items.neighbors(1, "dot") for _ in range(4)] == [expected] * 4
        state = db._dataset._duplicate_cache._state.peek()
        assert state.narrowed_source.users_with_duplicates is not None
        connection.execute("INSERT INTO reviews VALUES (?, ?, ?)", new_row)
        rows.append(new_row)
