"""Connecting to PostgreSQL, its types and names, and loading into it."""

import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa

import sqlsim
from tests.conftest import CRITICS, ROOT, read_critics_rows
from tests.helpers import fetch_live_rows, fetch_stored_rows, generate_ratings, to_approximate_rows
from tests.metrics.support import NAMES, SCALES
from tests.reference import Reference

TWO_RATINGS = [(1, 1, 3), (2, 1, 4)]
IDS_BY_TYPE = {
    "text": ["B", "Z", "a", "b", "é"],
    "varchar(5)": ["B", "Z", "a", "b", "é"],
    "char(3)": ["B", "Z", "a", "b", "é"],
    "text COLLATE case_blind": ["B", "Z", "a", "b", "é"],
    "mood": ["Glad", "bad", "sad"],
    "smallint": [-3, 2, 10],
    "integer": [-3, 2, 10],
    "numeric(6, 2)": [Decimal("1.5"), Decimal(2), Decimal(10)],
    "numeric": [Decimal(2), Decimal(10), Decimal(10**30)],
    "numeric ": [Decimal("1.5"), Decimal("1.50001"), Decimal(2), Decimal(10**50)],
    "uuid": [UUID(int=1), UUID(int=2**126), UUID(int=2**127 + 5)],
    "date": [date(1999, 1, 1), date(2020, 5, 17), date(2020, 5, 18)],
}


@pytest.mark.parametrize("compute", ["auto", "in-place"])
@pytest.mark.parametrize("column_type", IDS_BY_TYPE)
def test_ids_keep_their_type_and_tie_in_the_same_order(pg, reviews, column_type, compute):
    pg.execute("CREATE TYPE mood AS ENUM ('sad', 'bad', 'Glad')")
    pg.execute(
        "CREATE COLLATION case_blind "
        "(provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    )
    first_id, *other_ids = ids = IDS_BY_TYPE[column_type]
    db = reviews(
        [(id, 1, 2) for id in ids[::-1]], f"user_id {column_type}, item_id int, rating real"
    )
    expected = [(id, 4, 1) for id in other_ids]
    assert db.users.neighbors(first_id, "dot") == expected
    assert (
        db.users.neighbors(str(first_id), "dot", among=[other_ids[0], 10**12, "\0"]) == expected[:1]
    )
    db.users.materialize("t", "dot", compute=compute)
    assert db.materialized("t").neighbors(first_id) == expected
    assert db.refresh()[0].error is None
    for unknown in ("nobody\0", 10**12):
        with pytest.raises(sqlsim.UnknownIdError):
            db.users.neighbors(unknown)


def test_an_export_never_rounds_numeric_ids(reviews, tmp_path):
    db = reviews([(1.25, 1, 3), (1.75, 1, 4)], "user_id numeric, item_id int, rating int")
    db.users.materialize("t")
    with pytest.raises(sqlsim.SqlsimError, match="would round"):
        db.materialized("t").export(tmp_path / "t.parquet")


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(
    "options",
    [
        {"metric": "pearson"},
        {"metric": "tanimoto"},
        {"metric": "minkowski_distance", "p": 4},
        {"metric": "minkowski_distance", "p": 400},
    ],
    ids=str,
)
def test_extreme_values_neither_overflow_nor_underflow(reviews, scale, options):
    values = SCALES[scale]
    rows = [(u, i, values[(u * i + i // 2) % len(values)]) for u in range(7) for i in range(6)]
    reference = Reference(rows, "users", **options)
    pairs = reviews(rows).users.matrix(**options)
    assert [(pair.score,) for pair in pairs] == to_approximate_rows(
        [(reference.similarity(*pair[:2]),) for pair in pairs]
    )


def test_non_finite_and_non_numeric_ratings_are_ignored(reviews):
    invalid_rows = [(u, i, v) for u in (1, 2) for i, v in enumerate(["NaN", "Infinity", None], 5)]
    for column_type in ("float8", "numeric", "text"):
        text = [(1, 9, "n/a"), (2, 9, "1e999")] if column_type == "text" else []
        db = reviews(
            [*TWO_RATINGS, *invalid_rows, *text], f"user_id int, item_id int, rating {column_type}"
        )
        assert db.users.neighbors(1, "euclidean") == [(2, 0.5, 1)]


@pytest.mark.parametrize("column_type", ["timestamp", "timestamptz", "date", "text"])
def test_times_are_utc_in_any_server_time_zone(reviews, column_type):
    zone = "Z" if column_type == "timestamptz" else ""
    days = [(1, 1, 3, 2), (2, 1, 4, 2), (2, 1, 1, 1), (1, 2, 5, 1), (2, 2, 5, 1)]
    rows = [(*row, f"2024-03-0{day} 00:00{zone}") for *row, day in days]
    db = reviews(rows, f"user_id int, item_id int, rating int, rated_at {column_type}")
    assert db.users.similarity(1, 2, "dot") == 37
    assert db.users.similarity(1, 2, "dot", since=datetime(2024, 3, 2, tzinfo=UTC)) == 12
    assert db.users.similarity(1, 2, "dot", half_life=1) == pytest.approx(12 + 25 / 4)


@pytest.mark.parametrize("weighting", ["binary", "log", "tfidf", "bm25"])
def test_weightings_match_duckdb(reviews, connect, weighting):
    rows, duckdb_handle = generate_ratings(3, 12, 12, 80), connect()
    duckdb_handle.load(rows)
    options = {"metric": "cosine", "weighting": weighting}
    expected = to_approximate_rows(duckdb_handle.users.neighbors(1, **options))
    assert list(reviews(rows).users.neighbors(1, **options)) == expected


@pytest.mark.parametrize("name", ['A "quoted" name', "名前", "x; DROP TABLE t", "a:b", "50%(x)s"])
def test_any_text_can_name_a_schema_table_or_column(pg, url, connect, name):
    quoted = '"' + name.replace('"', '""') + '"'
    pg.execute(f"CREATE SCHEMA {quoted}")
    pg.execute(f'CREATE TABLE {quoted}.{quoted} ("User" int, "Item" int, {quoted} int)')
    pg.execute(f"INSERT INTO {quoted}.{quoted} VALUES (1, 1, 3), (2, 1, 4)")
    db = connect(url, table=f"{name}.{name}", rating_column=name)
    assert db.users.neighbors(1, "dot") == [(2, 12, 1)]
    db.users.materialize(name, "dot")
    assert connect(url).refresh()[0].kind == "unchanged"
    assert db.materialized(name).neighbors(1) == [(2, 12, 1)]


@pytest.mark.parametrize("id", [*NAMES, "back\\slash"])
def test_standalone_sql_keeps_any_id_as_text(pg, reviews, id):
    db = reviews([(id, 1, 3), ("other", 1, 4)], "user_id text, item_id int, rating int")
    sql = db.to_sql(db.users.neighbors_query(id, "dot", exclude=[id]))
    assert pg.execute(sql).fetchall() == [("other", 12, 1)]


@pytest.mark.parametrize(
    ("statement", "duplicates"),
    [
        ("ALTER TABLE reviews ADD PRIMARY KEY (user_id, item_id)", "none"),
        ("CREATE UNIQUE INDEX ON reviews (item_id, user_id) INCLUDE (rating)", "none"),
        ("CREATE UNIQUE INDEX ON reviews (user_id, item_id, rating)", "last"),
        ("CREATE UNIQUE INDEX ON reviews (user_id, item_id) WHERE rating > 3", "last"),
        ("CREATE UNIQUE INDEX ON reviews (user_id, item_id, abs(rating))", "last"),
        ("CREATE INDEX ON reviews (user_id, item_id)", "last"),
        ("CREATE UNIQUE INDEX ON reviews (user_id); CREATE TABLE c () INHERITS (reviews)", "last"),
    ],
)
def test_only_an_unconditional_unique_key_rules_out_duplicates(pg, reviews, statement, duplicates):
    db = reviews(TWO_RATINGS)
    pg.execute(statement)
    assert db._dataset.reinspect_source().duplicates == duplicates


def test_a_select_can_be_the_source_and_a_filter(pg, reviews, url, connect):
    reviews([(1, 1, 3), (2, 1, 4), (3, 1, 5), (4, 1, 1)])
    columns = sa.table("reviews", *map(sa.column, ("user_id", "item_id", "rating"))).c
    db = connect(
        url, table=sa.select(*columns).where((columns.user_id % 9 > 0) & (columns.rating > 1.5))
    )
    db.users.materialize("t", "dot", exclude=sa.select(columns.user_id).where(columns.rating == 5))
    pg.execute("UPDATE reviews SET rating = 2 WHERE user_id = 4")
    connect(url).refresh()
    assert db.materialized("t").neighbors(1) == [(2, 12, 1), (4, 6, 1)]


def test_loads_add_widen_label_and_remove(pg, url, connect):
    db = connect(url)
    db.load([(1, 10, 3.0), (2, 10, 4.0), (10, 10, 4.0)])
    db.users.materialize("t", "dot")
    assert db.materialized("t").neighbors(1) == [(2, 12, 1), (10, 12, 1)]
    pg.execute("CREATE INDEX mine ON sqlsim_ratings (rating)")
    db.load([("007", 10, 1.0), ("2", 10, 1.0)], duplicates="sum")
    db.refresh()
    assert db.materialized("t").neighbors(1) == [("2", 15, 1), ("10", 12, 1), ("007", 3, 1)]
    assert pg.execute("SELECT to_regclass('mine')::text").fetchone() == ("mine",)
    db.load_labels({"007": "Bond"}, of="users")
    db.load_labels({"007": "James", "2": "Two"}, of="users")
    assert db.users.find("james") == "007"
    assert db.remove(user="007").labels == 1
    assert db.remove([("10", 10)]).ratings == 1
    assert db.info().ratings == 2
    db.load(CRITICS, replace=True)
    stored = pg.execute("SELECT user_id, item_id, rating FROM sqlsim_ratings").fetchall()
    assert sorted(stored) == sorted(read_critics_rows())
    db.load([(1, 2, 3.0)], replace=True)
    assert pg.execute("SELECT user_id, item_id FROM sqlsim_ratings").fetchall() == [(1, 2)]


def test_a_load_blocked_by_a_dependent_view_changes_nothing(pg, url, connect):
    db = connect(url)
    db.load(TWO_RATINGS)
    pg.execute("CREATE VIEW mine AS SELECT user_id FROM sqlsim_ratings")
    db.load(TWO_RATINGS, replace=True)
    with pytest.raises(sqlsim.SqlsimError, match="drop the view"):
        db.load([("ann", 1, 2)], replace=True)
    assert sorted(pg.execute("SELECT * FROM mine")) == [(1,), (2,)]


def test_explain_and_suggestions(url, connect):
    db = connect(url)
    db.load(CRITICS)
    explanation = db.users.explain("Lisa Rose", "Gene Seymour", metric="pearson")
    assert explanation.score == pytest.approx(0.396059, abs=1e-6)
    with pytest.raises(sqlsim.UnknownIdError, match="Unknown user 'Tobi'"):
        db.users.neighbors("Tobi")


def test_the_migrations_create_the_declared_tables(url):
    for command in (["upgrade", "head"], ["check"], ["downgrade", "base"]):
        alembic = [sys.executable, "-m", "alembic", "-x", f"database={url}", *command]
        subprocess.run(alembic, cwd=ROOT, check=True, capture_output=True)


def test_reading_creates_nothing_and_read_only_is_enforced_by_the_server(pg, reviews):
    db = reviews(TWO_RATINGS, read_only=True)
    assert fetch_live_rows(db.users, [1], metric="dot") == [(1, 2, 1, 12, 1)]
    assert db.status() == []
    with pytest.raises(sqlsim.SqlsimError, match="read-only"):
        db.users.materialize("t")
    with pytest.raises(sqlsim.SqlsimError, match="read-only transaction"):
        db._dataset.fetch_rows(sa.text("DELETE FROM reviews"))
    tables_sql = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    assert pg.execute(tables_sql).fetchall() == [("reviews",)]


def test_an_external_engine_stays_open_and_keeps_its_settings(reviews, url):
    reviews(TWO_RATINGS)
    engine = sa.create_engine(sa.make_url(url).set(drivername="postgresql+psycopg"))
    with sqlsim.connect(engine, table="reviews") as db:
        db.users.materialize("t", "dot")
        assert fetch_stored_rows(db, "t") == [(1, 2, 1, 12, 1), (2, 1, 1, 12, 1)]
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SHOW timezone").scalar() == "Asia/Tokyo"
        connection.exec_driver_sql("DELETE FROM t")
        connection.rollback()
        assert connection.exec_driver_sql("SELECT count(*) FROM t").scalar() == 2
    engine.dispose()


def test_the_command_line_works_and_never_shows_the_password(pg, url, server, cli, connect):
    parsed = sa.make_url(url)
    query_password_url = parsed._replace(password=None).update_query_dict(
        {"password": server.password}
    )
    wrong_password_url = url.replace(server.password, f"{server.password}x")
    failing_urls = [
        wrong_password_url,
        url.replace("/postgres?", "/absent?"),
        url.replace(":" + server.password, ":x@" + server.password),
        url.replace("postgresql:", "postgresql+psycopg2:"),
        query_password_url.render_as_string(hide_password=False) + "&port=x",
    ]
    results = [
        cli("load", url, CRITICS),
        cli("neighbors", url.replace("postgresql:", "postgres:"), "--user", "Toby"),
        cli("materialize", url, "t", "--of", "items", "--schedule", "@daily"),
        cli("refresh", url),
        cli("status", url),
        cli("info", url),
        cli("neighbors", url, "--table", "absent", "--user", "Toby", status=1),
        *(cli("info", failing_url, status=1) for failing_url in failing_urls),
    ]
    assert "Lisa Rose" in results[1].output
    assert "password authentication failed" in results[7].output
    stored = [pg.execute(f"SELECT * FROM sqlsim_{name}").fetchall() for name in ("tables", "runs")]
    outputs = [
        *(result.output for result in results),
        connect(url),
        connect(query_password_url),
        stored,
    ]
    assert server.password not in str(outputs)


def test_the_extras_are_imported_only_when_used_and_named_when_missing(url):
    program = (
        "import sys, sqlsim, sqlsim.cli\n"
        "sqlsim.connect().load([(1, 1, 3)])\n"
        "assert not {'psycopg', 'pyspark'} & set(sys.modules)\n"
        "sys.modules['psycopg'] = None\n"
        "sqlsim.cli.main(['info', sys.argv[1]])"
    )
    process = subprocess.run([sys.executable, "-c", program, url], capture_output=True, text=True)
    assert "install sqlsim's postgres extra" in process.stderr
    assert "Traceback" not in process.stderr
