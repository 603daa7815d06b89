"""Helpers that several test packages share."""

import random
import sqlite3

import duckdb
import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.metrics import list_metrics

METRICS = [name for name, m in list_metrics().items() if m.is_built_in]
CORE_METRICS = ["euclidean", "pearson", "jaccard", "tanimoto", "cosine"]


def connect_in_memory(engine):
    if engine == "duckdb":
        return duckdb.connect()
    return sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)


def create_table(
    connection, rows, columns="user_id BIGINT, item_id BIGINT, rating DOUBLE", name="reviews"
):
    """Create an application's own table on a driver connection."""
    connection.execute(f"DROP TABLE IF EXISTS {name}")
    connection.execute(f"CREATE TABLE {name} ({columns})")
    if rows:
        values = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
        connection.execute(f"INSERT INTO {name} VALUES {values}", [v for row in rows for v in row])


def connect_to_table(engine, rows, *columns, **options):
    """Return (connection, handle) for `rows` in an application's own table."""
    connection = connect_in_memory(engine)
    create_table(connection, rows, *columns)
    return connection, sqlsim.connect(connection, table="reviews", **options)


def generate_ratings(seed, user_count, item_count, rating_count, values=(1, 2, 3, 4, 5)):
    """Generate ratings with skewed popularity and without duplicate pairs."""
    rng = random.Random(seed)
    pairs = {
        (int(user_count * rng.random() ** 2), int(item_count * rng.random() ** 2))
        for _ in range(rating_count)
    }
    return [(user, item, float(rng.choice(values))) for user, item in sorted(pairs)]


def to_approximate_rows(rows, tolerance=1e-9):
    """Return rows that equal `rows` within a relative `tolerance` on floats."""
    return [
        tuple(pytest.approx(v, rel=tolerance, abs=1e-12) if type(v) is float else v for v in row)
        for row in rows
    ]


def fetch_stored_rows(db, name):
    table = db.materialized(name).table
    rows = db._dataset.fetch_rows(sa.select(table))
    return sorted(map(tuple, rows), key=lambda row: (row[0], row[2]))


def fetch_live_rows(side, ids, **options):
    return sorted(
        side.neighbors_many(sorted(set(ids)), **options), key=lambda row: (row[0], row[2])
    )
