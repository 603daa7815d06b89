"""A shop's rules, against plain Python. `tests/servers` runs `TestEveryEngine` on PostgreSQL."""

# ruff: noqa: F811  (tests request the imported fixture `shop` by parameter name)

import csv
import json
import runpy
from collections import Counter

import pytest
import sqlalchemy as sa

import sqlsim
from tests.conftest import CRITICS, ROOT, execute_on_driver
from tests.helpers import fetch_stored_rows, to_approximate_rows
from tests.recommender.serving_contract import (
    BRANDS,
    RATINGS,
    RULES,
    UNRATED_ITEM,
    USERS,
    TestEveryEngine,  # noqa: F401
    apply_rules,
    shop,  # noqa: F401
)
from tests.recommender.support import execute_sql, to_ranked_rows
from tests.support import configure_planner

pytestmark = pytest.mark.slow


@pytest.fixture
def target(path):
    return path


def test_records_obey_the_rules(shop):
    products = shop.records("products", text="title")
    expected = apply_rules(
        products.neighbors(0, k=None), 1, lambda id: BRANDS[id] not in (None, "a")
    )
    rules = {"different": "products.brand", "limit_per": ("products.brand", 1), **RULES}
    products.materialize("alike", **rules)
    for result in (products.neighbors(0, **rules), shop.materialized("alike").neighbors(0)):
        assert list(result) == to_approximate_rows(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"same": "brand"}, "Write it as 'products.brand'"),
        ({"same": "products.colour"}, "colour"),
        ({"same": "sqlsim_loads.layout"}, "no primary key"),
        ({"same": [1]}, "takes 'table.column'"),
        ({"limit_per": "products.brand"}, "takes a pair"),
        ({"limit_per": ("products.brand", 0)}, "1 or more"),
        ({"among": sa.text("SELECT 1 AS a, 2 AS b")}, "one column"),
        ({"unknown": "ignore"}, "error, skip"),
        ({"id": [0], "same": BRANDS}, "need a stored id"),
    ],
)
def test_an_invalid_rule_raises_a_specific_error(shop, options, message):
    with pytest.raises(sqlsim.SqlsimError, match=message):
        shop.items.neighbors(**{"id": 0, **options})


def test_words_are_loaded_as_their_values(db, tmp_path):
    (file := tmp_path / "a.csv").write_text(
        "user,item,kind\n1,a,View \n1,b,buy\n2,a,return\n2,b,\n"
    )
    values = {"view": 1, "buy": 5, "return": None}
    assert db.load(file, rating_column="kind", values=values).skipped == 2
    assert db.items.similarity("a", "b", "dot") == 5
    with pytest.raises(sqlsim.SqlsimError, match=r"line 3.*values lacks 'buy'"):
        db.load(file, rating_column="kind", values={"view": 1})


@pytest.mark.parametrize("suffix", ["csv", "parquet", "sqlite"])
def test_an_export_may_carry_labels(db, tmp_path, suffix):
    db.load([(1, "=1+1", 1), (1, "b", 1)])
    db.load_labels({"b": "@Bee"})
    file = tmp_path / f"near.{suffix}"
    db.items.materialize("near", export=file, export_labels=True)
    db.refresh(full=True)
    if suffix == "csv":
        header, first, _ = csv.reader(file.read_text().splitlines())
        assert (header[5:], first) == (
            ["label", "neighbor_label"],
            ["'=1+1", "b", "1", "1.0", "1", "", "'@Bee"],
        )
    else:
        query = "SELECT id, label, neighbor_label FROM " + (
            "near" if suffix == "sqlite" else f"'{file}'"
        )
        rows = execute_on_driver(file if suffix == "sqlite" else tmp_path / "any.duckdb", query)
        assert rows == [("=1+1", None, "@Bee"), ("b", "@Bee", None)]


def test_a_csv_export_replaces_no_other_file(critics, tmp_path):
    critics.items.materialize("near")
    (file := tmp_path / "mine.csv").write_text(CRITICS.read_text())
    with pytest.raises(sqlsim.SqlsimError, match="holds something other"):
        critics.materialized("near").export(file)


def test_serving_from_the_command_line(shop, path, cli):
    def fetch_printed_ids(*arguments):
        return [row["id"] for row in json.loads(cli(*arguments, "--format", "json").stdout)]

    execute_sql(
        shop, "CREATE TABLE sales AS SELECT user_id, item_id + 1 AS item_id FROM sqlsim_ratings"
    )
    cli("materialize", path, "bought", "--of", "items", "--table", "sales")
    cli("materialize", path, "queried", "--of", "items", "--table-sql", "SELECT * FROM sales")
    cli("materialize", path, "alike", "--table", "products", "--text-column", "title")
    flags = ["--among-sql", RULES["among"].text, "--exclude", 2, "--limit-per", "products.brand", 1]
    rules = {"limit_per": (BRANDS, 1), **RULES}
    with sqlsim.connect(path, table="sales") as db:
        for user, user_flags in (
            (3, ["--user", 3]),
            ([UNRATED_ITEM, 999], ["--basket", UNRATED_ITEM, "--basket", 999]),
        ):
            expected = db.recommend(user, using=["bought", "alike"], unknown="skip", **rules)
            using = ["--using", "bought", "--using", "alike", "--unknown", "skip"]
            assert fetch_printed_ids("recommend", path, *user_flags, *using, *flags) == [
                row.id for row in expected
            ]
        expected = db.materialized("bought").neighbors(3, different=BRANDS, **rules)
    command = ["neighbors", path, "--item", 3, "--using", "bought", "--different", "products.brand"]
    assert fetch_printed_ids(*command, *flags) == [row.id for row in expected] != []
    assert (
        "--table-sql" in cli("recommend", path, "--user", 3, "--using", "queried", status=2).stderr
    )


def test_a_long_build_names_its_cause(db, caplog):
    configure_planner(db, min_warning_join_rows=5000)
    db.load([*RATINGS, *((777, item, 1) for item in range(100))])
    db.items.materialize("near", max_frequency=50)
    assert not caplog.messages
    db.items.materialize("near")
    (message,) = caplog.messages
    assert "The user 777 has 100 items" in message
    assert "max_frequency" in message


def test_the_example_keeps_its_shops_apart(tmp_path):
    example = runpy.run_path(ROOT / "examples" / "shop.py")
    example["set_up_shops"](path := tmp_path / "shop.sqlite")
    respond = example["create_application"](path)
    expected_sources = {
        "customer=7": "south_bought",
        "cart=139": "south_alike",
        "cart=3": "popularity",
    }
    for query, source in expected_sources.items():
        (body,) = respond({"PATH_INFO": "/south", "QUERY_STRING": query}, lambda *_: None)
        rows = json.loads(body)
        assert [row["from"] for row in rows] == [source] * 5
        assert all(row["sku"] > 100 and (row["sku"] - 100) % 7 for row in rows)
        assert max(Counter(row["sku"] % 5 for row in rows).values()) <= 2


def test_an_attribute_joins_on_the_key_that_is_the_ids(shop):
    execute_sql(
        shop,
        "CREATE TABLE goods (id INTEGER PRIMARY KEY, item_id INTEGER UNIQUE, brand TEXT)",
        "INSERT INTO goods SELECT sku + 1, sku, brand FROM products",
    )
    expected = to_approximate_rows(shop.items.neighbors(0, k=None, same=BRANDS))
    shop.items.materialize("near", k=None)
    assert list(shop.items.neighbors(0, k=None, same="goods.brand")) == expected
    assert list(shop.materialized("near").neighbors(0, same="goods.brand")) == expected


def test_a_window_limits_the_contributions_from_a_table(db):
    db.load([(*row, 1_700_000_000 + 1000 * (index % 4)) for index, row in enumerate(RATINGS)])
    window = {"since": 1_700_001_500, "fill": False}
    db.items.materialize("near", "cosine", k=3, since=window["since"])
    lists = [(user, db.recommend(user, metric="cosine", neighbors=3, **window)) for user in USERS]
    assert list(db.recommend(USERS[0], using="near", **window)) == to_approximate_rows(lists[0][1])
    db.materialize_recommendations("picks", using="near", **window)
    assert fetch_stored_rows(db, "picks") == to_ranked_rows(lists)
