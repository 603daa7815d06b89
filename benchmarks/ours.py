"""The sqlsim side of each case, through the public API."""

import random
from contextlib import closing
from typing import Any

import filelock  # noqa: F401

import sqlsim
import sqlsim.api.jobs  # imported here so that the import is not timed
from benchmarks import ROOT
from benchmarks.measuring import (
    THREADS,
    K,
    connect_driver,
    fetch_checksums,
    fetch_rating_totals,
    measure_time,
    measure_warm_calls,
    sample_ids,
)


def measure_build(
    path: str, metric: str, side: str = "items", **connect_options: Any
) -> list[float]:
    with measure_time(), sqlsim.connect(path, threads=THREADS, **connect_options) as db:
        getattr(db, side).materialize("result", metric, K)
    return fetch_checksums(path)


def change_ratings(path: str, count: int) -> None:
    """Change the values of `count` randomly chosen ratings."""
    with closing(connect_driver(path)) as connection:
        (row_count,) = connection.execute("SELECT count(*) FROM sqlsim_ratings").fetchone()
        rows = random.Random(0).sample(range(row_count), count)
        update = "UPDATE sqlsim_ratings SET rating = 1 + (rating + rowid % 4) % 5"
        connection.execute(f"{update} WHERE rowid IN (SELECT unnest(?))", [rows])


def measure_refresh(path: str) -> list[float]:
    with measure_time(), sqlsim.connect(path, threads=THREADS) as db:
        db.refresh()
    return fetch_checksums(path)


def measure_live_neighbors(
    path: str, metric: str, calls: int, **connect_options: Any
) -> list[float]:
    ids = sample_ids(path, "item_id", calls)
    with sqlsim.connect(path, threads=THREADS, **connect_options) as db:
        return measure_warm_calls(lambda id: db.items.neighbors(id, metric, K), ids)


def measure_sql_file(path: str, metric: str, calls: int) -> list[float]:
    """Time the standalone SQL file of `metric` on a warm connection."""
    ids = sample_ids(path, "item_id", calls)
    text = (ROOT / f"queries/neighbors/{metric}.sql").read_text()
    connection = connect_driver(path, read_only=True)
    connection.execute(f"SET VARIABLE side = 'items'; SET VARIABLE k = {K}")

    def fetch_neighbors(id: int) -> list[tuple[Any, float]]:
        rows = connection.execute(f"SET VARIABLE id = {id}; {text}").fetchall()
        return [(row[1], row[3]) for row in rows]

    return measure_warm_calls(fetch_neighbors, ids)


def measure_lookup(path: str) -> list[float]:
    ids = sample_ids(path, "item_id", 2000)
    with sqlsim.connect(path, threads=THREADS) as db:
        return measure_warm_calls(db.materialized("result").neighbors, ids)


def measure_recommend(path: str, calls: int = 100, using: str | None = "result") -> list[float]:
    ids = sample_ids(path, "user_id", calls)
    with sqlsim.connect(path, threads=THREADS) as db:
        return measure_warm_calls(lambda id: db.recommend(id, using=using), ids)


def measure_load(path: str, file: str) -> list[float]:
    import alembic.command  # noqa: F401

    with measure_time(), sqlsim.connect(path, threads=THREADS) as db:
        db.load(file)
    return fetch_rating_totals(path)


def split_test_ratings(path: str) -> None:
    """Move a fifth of the ratings to a table `test`."""
    with closing(connect_driver(path)) as connection:
        test_rows = "FROM sqlsim_ratings WHERE hash(user_id, item_id) % 5 = 0"
        connection.execute(f"CREATE TABLE test AS {test_rows} ORDER BY ALL; DELETE {test_rows}")


def measure_predict(path: str) -> list[float]:
    """Time fitting and predicting the table `test`, and return the RMSE."""
    with measure_time():
        with closing(connect_driver(path, read_only=True)) as connection:
            test = connection.execute("FROM test").fetchall()
        with sqlsim.connect(path, threads=THREADS) as db:
            options = {"by": "items", "method": "baseline", "metric": "pearson_baseline"}
            rows = db.predict_many([row[:2] for row in test], neighbors=40, **options)
    squared_errors = [
        (row.score - test_row[2]) ** 2 for row, test_row in zip(rows, test, strict=True)
    ]
    return [(sum(squared_errors) / len(squared_errors)) ** 0.5]
