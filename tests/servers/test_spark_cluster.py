"""Spark with executors in processes of their own."""

import runpy

import duckdb
import pytest

from tests.conftest import CRITICS, ROOT, read_critics_rows
from tests.helpers import fetch_stored_rows, to_approximate_rows
from tests.reference import Reference
from tests.servers.launch import start_spark


@pytest.fixture(scope="module")
def cluster():
    settings = {
        "spark.driver.maxResultSize": "600k",
        "spark.sql.shuffle.partitions": "4",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.cores.max": "2",
    }
    with start_spark("local-cluster[2,1,1024]", settings) as session:
        yield session


def read_table_files(cluster, table):
    """Read the rows of `table` from its Parquet files, bypassing the Spark driver."""
    files = [name.removeprefix("file://") for name in cluster.table(table).inputFiles()]
    return duckdb.read_parquet(files).order("id, rank").fetchall()


def test_two_executors_build_the_rows_that_duckdb_builds(cluster, connect, shared_data):
    path = shared_data / "movielens-small" / "ratings.csv"
    columns = "userId long, movieId long, rating double, timestamp long"
    cluster.read.csv(str(path), columns, header=True).createOrReplaceTempView("ratings")
    with pytest.raises(Exception, match="maxResultSize"):  # so the ratings cannot pass this way
        cluster.table("ratings").collect()
    connect(cluster, table="ratings").items.materialize("alike", "cosine", k=20)
    assert cluster.sparkContext._jsc.sc().getExecutorMemoryStatus().size() == 3  # and the driver
    duckdb_handle = connect()
    duckdb_handle.load(path)
    duckdb_handle.items.materialize("alike", "cosine", k=20)
    actual, expected = read_table_files(cluster, "alike"), fetch_stored_rows(duckdb_handle, "alike")
    assert [(*row[:3], row[4]) for row in actual] == [(*row[:3], row[4]) for row in expected]
    assert max(abs(a[3] - b[3]) for a, b in zip(actual, expected, strict=True)) < 1e-12


def test_the_example_job(cluster, tmp_path):
    ratings = str(tmp_path / "ratings.parquet")
    duckdb.read_csv(str(CRITICS), names=["user_id", "item_id", "rating"]).write_parquet(ratings)
    runpy.run_path(str(ROOT / "examples" / "spark_job.py"))["main"](cluster, ratings, "films")
    reference = Reference(read_critics_rows(), "items", "cosine")
    expected = [
        (id, *row) for id in sorted(reference.vectors) for row in reference.neighbors(id, 20)
    ]
    assert [
        (a, b, *values) for a, b, _, *values in read_table_files(cluster, "films")
    ] == to_approximate_rows(expected)
