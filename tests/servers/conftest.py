"""Fixtures that start PostgreSQL and Spark, and create tables of ratings in them."""

import json
from uuid import uuid4

import psycopg
import pytest
from pyspark.sql.types import StructType

import sqlsim
from tests.servers.launch import start_postgresql, start_spark


@pytest.fixture(scope="session")
def server():
    with start_postgresql("fsync = off", "timezone = 'Asia/Tokyo'") as url:
        yield url


@pytest.fixture
def url(server):
    """Return the server's URL, with a new schema as the only one on the search path."""
    name = f"test_{uuid4().hex}"
    with psycopg.connect(
        server.render_as_string(hide_password=False), autocommit=True
    ) as connection:
        connection.execute(f"CREATE SCHEMA {name}")
    url = server.update_query_dict({"options": f"-csearch_path={name}"})
    return url.render_as_string(hide_password=False)


@pytest.fixture
def pg(url):
    """Yield a psycopg connection in autocommit mode, independent of sqlsim."""
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def connect():
    """Yield a wrapper of `sqlsim.connect` whose handles are closed when the test ends."""
    handles = []

    def open_handle(*arguments, **options):
        handles.append(sqlsim.connect(*arguments, **options))
        return handles[-1]

    yield open_handle
    for db in handles:
        db.close()


@pytest.fixture
def reviews(pg, url, connect):
    """Return a function that stores `rows` in the table `reviews` and returns a handle on it."""

    def create_table(rows, columns="user_id bigint, item_id bigint, rating float8", **options):
        pg.execute(f"DROP TABLE IF EXISTS reviews; CREATE TABLE reviews ({columns})")
        with pg.cursor().copy("COPY reviews FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        pg.execute("ANALYZE reviews")
        return connect(url, table="reviews", **options)

    return create_table


@pytest.fixture(scope="module")
def spark():
    settings = {
        # Tiny tables, on which planning and compiling are all of the cost.
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.sql.constraintPropagation.enabled": "false",
        "spark.sql.artifact.isolation.enabled": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.sql.session.timeZone": "Asia/Tokyo",
        "spark.driver.memory": "2g",
        "spark.driver.extraJavaOptions": "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 "
        "-XX:ReservedCodeCacheSize=256m",
    }
    with start_spark("local[1]", settings) as session:
        yield session


@pytest.fixture
def view(spark, connect):
    """Return a function that stores `rows` in the Spark view `reviews` and returns a handle."""

    def create_view(rows, columns="user_id bigint, item_id bigint, rating double", **options):
        # Through JSON, since createDataFrame would start Python workers.
        names = StructType.fromDDL(columns).names
        data = json.dumps([dict(zip(names, row, strict=True)) for row in rows], default=str)
        arguments = [data, f"array<struct<{columns}>>"]
        frame = spark.sql("SELECT inline(from_json(?, ?))", args=arguments).localCheckpoint()
        frame.createOrReplaceTempView("reviews")
        return connect(spark, table="reviews", **options)

    return create_view
