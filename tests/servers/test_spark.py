"""Spark's types and options, its tables, and what it refuses."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa
from pyspark.errors import ParseException

import sqlsim
from sqlsim.engines.spark import join_grid
from sqlsim.engines.spark.backend import BUILD_SETTINGS, use_spark_settings
from sqlsim.functions import raise_error
from sqlsim.metrics import SimilarityConfig
from sqlsim.storage import schema
from tests.helpers import fetch_live_rows, fetch_stored_rows, generate_ratings, to_approximate_rows
from tests.metrics.support import NAMES

TWO_RATINGS = [(1, 1, 3.0), (2, 1, 4.0)]


def test_text_ids_are_exact_and_tie_by_code_point(spark, view, connect):
    ids = sorted([*NAMES, "A", "back\\slash"])
    view([(id, 1, 2) for id in ids], "who string, item_id int, rating int", user_column="who")
    case_insensitive = sa.text(
        "SELECT who COLLATE UNICODE_CI AS user_id, item_id, rating FROM reviews"
    )
    db = connect(spark, table=case_insensitive.columns())
    excluded_ids = ["o'hara", "back\\slash"]
    query = db.users.neighbors_query("a", "dot", None, exclude=excluded_ids)
    expected = [(id, 4, 1) for id in ids if id not in ("a", *excluded_ids)]
    assert list(map(tuple, spark.sql(db.to_sql(query)).collect())) == expected
    with pytest.raises(sqlsim.UnknownIdError, match="Unknown user"):
        db.users.neighbors("o'hare")


def test_decimal_ids_and_non_numeric_ratings(view):
    low, high = Decimal("1.5"), Decimal(10)
    invalid_rows = [
        (id, item, text) for id in (low, high) for item, text in enumerate(["NaN", "n/a"], 5)
    ]
    rows = [(low, 1, "3"), (high, 1, "4.0"), *invalid_rows]
    db = view(rows, "user_id decimal(6, 2), item_id int, rating string")
    assert db.users.neighbors("1.5", "euclidean", among=[10]) == [(high, 0.5, 1)]


@pytest.mark.parametrize(
    "time",
    ["day", "date(day)", "to_timestamp_ntz(day)", "timestamp(day || 'Z')", "day || '-00:00'"],
)
def test_times_are_utc_in_any_session_time_zone(spark, view, connect, time):
    rows = [(1, 1, 3, 2), (2, 1, 4, 2), (1, 2, 5, 1), (2, 2, 5, 1)]
    view(
        [(*row, f"2024-03-0{day} 00:00:00") for *row, day in rows],
        "user_id int, item_id int, rating int, day string",
    )
    timed = sa.text(f"SELECT *, {time} AS rated_at FROM reviews".replace(":", r"\:")).columns()
    db = connect(spark, table=timed, duplicates="none")
    assert db.users.similarity(1, 2, "dot", since=datetime(2024, 3, 2, tzinfo=UTC)) == 12


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "cosine", "weighting": "bm25", "shrinkage": 2, "exclude": [0, 3]},
        {"metric": "tversky", "alpha": 0.2, "min_overlap": 2, "min_score": 0.4, "among": [0, 1, 5]},
    ],
    ids=lambda options: options["metric"],
)
def test_a_build_with_options_matches_duckdb(view, connect, options):
    rows, duckdb_handle = generate_ratings(3, 20, 20, 150), connect()
    duckdb_handle.load(rows)
    db = view(rows)
    db.items.materialize("chosen", k=2, **options)
    expected = fetch_live_rows(duckdb_handle.items, [item for _, item, _ in rows], k=2, **options)
    assert expected
    assert fetch_stored_rows(db, "chosen") == to_approximate_rows(expected)


def test_a_refresh_rebuilds_and_a_failed_one_leaves_the_old_table(spark, view, connect):
    db = view(TWO_RATINGS, duplicates="none")
    db.users.materialize("t", "dot")
    spark.sql("CREATE VIEW mine AS SELECT * FROM t WHERE id = 1")
    spark.sql("ALTER TABLE t SET TBLPROPERTIES ('team' = 'search', 'comment' = 'Similar users')")
    view([*TWO_RATINGS, (3, 1, 5.0)])
    (run,) = connect(spark).refresh("t")
    assert (run.kind, run.entities) == ("full", 3)
    assert spark.sql("SHOW TBLPROPERTIES t ('team')").first().value == "search"
    assert spark.catalog.getTable("t").description == "Similar users"
    with pytest.raises(ParseException, match="GRANT"):  # so there are no grants to copy
        spark.sql("GRANT SELECT ON t TO analyst")
    expected = [(1, 3, 1, 15, 1), (1, 2, 2, 12, 1)]
    assert sorted(map(tuple, spark.table("mine").collect()), reverse=True) == expected

    broken = "user_id", "item_id", "if(user_id = 3, raise_error('lost'), rating) AS rating"
    spark.table("reviews").selectExpr(*broken).createOrReplaceTempView("reviews")
    spark.sql("ALTER TABLE t RENAME TO sqlsim_old_t")  # as a driver that was killed leaves it
    with pytest.raises(sqlsim.SqlsimError, match="lost"):
        db.refresh("t")
    assert db.materialized("t").neighbors(1) == [(3, 15, 1), (2, 12, 1)]
    (status,) = db.status("t")
    assert (status.state, status.refreshed_at) == ("failed", run.started_at)

    db.drop("t")
    table_names = {table.tableName for table in spark.sql("SHOW TABLES").collect()}
    assert table_names - {*schema.metadata.tables, schema.version.name, "chosen"} == {
        "reviews",
        "mine",
    }
    assert spark.conf.get("spark.sql.requireAllClusterKeysForCoPartition") == "true"


def test_an_empty_table_in_another_database(spark, connect):
    spark.sql("CREATE DATABASE shop")
    spark.sql("CREATE TABLE shop.reviews (user_id int, item_id int, rating float)")
    db = connect(spark, table="shop.reviews")
    assert db.items.materialize("nothing", "pearson").entities == 0
    db.drop("nothing")


def test_a_user_with_many_ratings_is_partitioned_across_tasks(spark, view):
    rows = [(0, item, 1.0) for item in range(600)] + [(1, item, 1.0) for item in range(100)]
    dataset = view(rows)._dataset
    columns = dataset.source.select_rows().subquery().c
    vectors = sa.select(
        columns.item_id.label("entity"),
        columns.user_id.label("feature"),
        columns.rating.label("value"),
    )
    grid = join_grid.JoinGrid(
        6, 50, SimilarityConfig.parse({"metric": "cosine"}), is_full_build=True
    )
    tasks = sa.select(sa.func.spark_partition_id().label("task"))
    task = grid.ctes.add_cte(
        "tasks", tasks.select_from(grid.build_shared_features(*[vectors.subquery()] * 2))
    ).c.task
    query = grid.ctes.build_query(sa.select(task, sa.func.count()).group_by(task))
    with use_spark_settings(spark, {**BUILD_SETTINGS, "spark.sql.shuffle.partitions": "50"}):
        row_counts = [count for _, count in dataset.fetch_rows(query)]
    assert sum(row_counts) == (600 * 599 + 100 * 99) / 2
    assert max(row_counts) < sum(row_counts) / 4
    assert len(row_counts) <= 21  # no cell was split


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: db.load(TWO_RATINGS), "load is not available on Spark"),
        (lambda db: db.load_labels({1: "Ann"}), "load is not available on Spark"),
        (lambda db: db.recommend(1), "filtering is not available on Spark"),
        (lambda db: db.evaluate(), "filtering is not available on Spark"),
        (lambda db: db.users.materialize("u", schedule="@daily"), "schedule is not available"),
        (lambda db: db.users.materialize("u", export="u.parquet"), "export is not available"),
        (lambda db: db.users.materialize("Similar Users"), "'Similar Users' cannot name a table"),
        (lambda db: db.users.materialize("reviews"), "sqlsim did not make"),
    ],
)
def test_an_unsupported_operation_is_named_in_the_error(view, call, message):
    with pytest.raises(sqlsim.SqlsimError, match=message):
        call(view(TWO_RATINGS))


def test_raise_error_is_reported_as_a_sqlsim_error(view):
    query = sa.select(raise_error("The id is ambiguous.", sa.cast(sa.column("user_id"), sa.Text)))
    with pytest.raises(sqlsim.SqlsimError, match=r"^The id is ambiguous\.$"):
        view(TWO_RATINGS)._dataset.fetch_rows(query.select_from(sa.table("reviews")))


def test_the_current_database_is_listed_as_the_default_schema(view):
    backend = view(TWO_RATINGS)._dataset.backend
    with backend.read() as connection:
        assert backend.list_schemas(connection) == {"default": None}


def test_invalid_connection_options_are_refused(spark, view):
    with pytest.raises(sqlsim.SqlsimError, match="threads is for DuckDB"):
        view(TWO_RATINGS, threads=2)
    with pytest.raises(sqlsim.SqlsimError, match="Did you mean 'reviews'"):
        sqlsim.connect(spark, table="review")
    with pytest.raises(sqlsim.SqlsimError, match=r"database\.table"):
        sqlsim.connect(spark, table="default.absent")
    with pytest.raises(sqlsim.SqlsimError, match="read-only"):
        view(TWO_RATINGS, read_only=True).users.materialize("u")
