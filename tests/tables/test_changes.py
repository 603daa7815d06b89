"""Digests distinguish all rows that differ, and the version query spares computing them."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.engines import fingerprints
from sqlsim.query.types import DOUBLE_ARRAY, ColumnType
from tests.conftest import execute_on_driver
from tests.helpers import connect_to_table, create_table
from tests.tables.support import record_stages

CONSTANT_VERSION = sa.select(sa.literal(1))


def compute_value_digests(engine, literals, column_type):
    """Return the digest of the row (1, literal) for each of the SQL `literals`."""
    _, db = connect_to_table(engine, [])
    with db._dataset.backend.read() as connection:
        return [
            fingerprints.compute_digest(
                connection,
                sa.select(
                    sa.literal_column("1", sa.Integer).label("id"),
                    sa.literal_column(literal, column_type).label("value"),
                ),
            )
            for literal in literals
        ]


def test_texts_that_differ_in_every_eighth_byte_have_distinct_digests(engine):
    """DuckDB's own hash() has only 256 values for these."""
    letters = "abcdefghijklmnopqrst"
    literals = [f"'ORDER-0{first}-000000{second}'" for first in letters for second in letters]
    assert len(set(compute_value_digests(engine, literals, sa.Text))) == len(literals)


@pytest.mark.parametrize(
    ("engine", "column_type", "literals"),
    [
        ("duckdb", sa.Text, ["NULL", "''", "'NULL'"]),
        ("duckdb", DOUBLE_ARRAY, ["[1.0]::DOUBLE[]", "[0.0, 1.0]::DOUBLE[]"]),
        ("duckdb", ColumnType("HUGEINT", int), ["1::HUGEINT", f"{2**64}::HUGEINT"]),
        ("sqlite", sa.Text, ["NULL", "''", "'NULL'", "'a'", "'a' || char(0) || 'b'", "x'61'"]),
        ("sqlite", ColumnType("BIGINT", int), ["7", "'7'", "7.0"]),
        ("sqlite", sa.Double, ["NULL", "0.0", "0.3", "0.1 + 0.2"]),
    ],
)
def test_similar_values_have_distinct_digests(engine, column_type, literals):
    assert len(set(compute_value_digests(engine, literals, column_type))) == len(literals)


def test_status_never_runs_the_version_query(engine):
    connection, db = connect_to_table(engine, [(1, 1, 2), (1, 2, 3)])
    create_table(connection, [(1,)], "id BIGINT", "orders")
    db.items.materialize("t", version=sa.text("SELECT max(id) FROM orders;"))
    connection.execute("DROP TABLE orders")
    assert db.status()[0].state == "ok"
    with pytest.raises(sqlsim.RefreshError, match="orders"):
        db.refresh()


def test_a_version_prevents_no_full_refresh_and_no_repair_of_a_dropped_table(engine):
    connection, db = connect_to_table(engine, [(1, 1, 2), (1, 2, 3)])
    db.items.materialize("t", version=CONSTANT_VERSION)
    assert db.refresh(full=True)[0].kind == "full"
    connection.execute("DROP TABLE t")
    assert db.refresh()[0].kind == "full"


def test_a_new_version_with_the_same_ratings_is_stored(engine):
    connection, db = connect_to_table(engine, [(1, 1, 2), (1, 2, 3)])
    create_table(connection, [(1,)], "id BIGINT", "orders")
    db.items.materialize("t", version=sa.text("SELECT max(id) FROM orders"))
    connection.execute("INSERT INTO orders VALUES (2)")
    for is_scan_expected in (True, False):
        with record_stages() as stages:
            assert db.refresh()[0].kind == "unchanged"
        assert ("Fingerprint entities" in dict(stages)) == is_scan_expected


def test_a_version_does_not_hide_a_moving_window_or_a_newer_input(db):
    db.load([(1, "a", 5, "2020-01-01"), (1, "b", 1, "2020-01-01"), (2, "a", 4, "2020-01-01")])
    db.items.materialize("recent", since=timedelta(days=50_000), version=CONSTANT_VERSION)
    db.materialize_recommendations("picks", using="recent", version=CONSTANT_VERSION)
    assert [run.kind for run in db.refresh()] == ["unchanged", "unchanged"]
    db.load([(1, "c", 5, "2020-01-02")])
    assert "unchanged" not in [run.kind for run in db.refresh()]
    assert db.materialized("picks").recommend(2)[0].id == "c"


def test_version_must_be_a_query(critics):
    with pytest.raises(sqlsim.SqlsimError, match=r"version must be a select\(\)"):
        critics.items.materialize("t", version=3)


def test_the_version_flag(critics, path, cli):
    cli("materialize", path, "t", "--of", "items", "--version-sql", "SELECT ':a'")
    execute_on_driver(path, "UPDATE sqlsim_ratings SET rating = 1")
    assert "unchanged" in cli("refresh", path).stderr


def test_an_error_during_the_scan_keeps_its_message(tmp_path):
    path = tmp_path / "shop.duckdb"
    execute_on_driver(
        path,
        "CREATE TABLE cells AS SELECT 1 AS user_id, 2 AS item_id, '3' AS stars",
        "CREATE VIEW reviews AS SELECT user_id, item_id, stars::INTEGER AS rating FROM cells",
    )
    with sqlsim.connect(path, table="reviews") as db:
        db.items.materialize("t")
        execute_on_driver(
            path, "INSERT INTO cells SELECT i, 2, if(i < 9000, '3', 'many') FROM range(9001) r(i)"
        )
        with pytest.raises(sqlsim.RefreshError, match="many"):
            db.refresh()
        assert "many" in db.status(quick=True)[0].last_error


def test_the_documented_version_query_reflects_a_removal():
    db = sqlsim.connect()
    db.load([(user, item, 1) for user in range(3) for item in range(2)])
    version = "SELECT max(loaded_at), (SELECT count(*) FROM sqlsim_ratings) FROM sqlsim_loads"
    db.users.materialize("t", version=version)
    db.remove(user=2)
    db.refresh()
    assert [row.id for row in db.materialized("t").neighbors(0)] == [1]
    with pytest.raises(sqlsim.SqlsimError, match="version is empty"):
        db.users.materialize("t", version=" ")
