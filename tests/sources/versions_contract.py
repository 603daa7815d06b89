"""Tests of change detection in a source, which tests/servers also runs on PostgreSQL."""

import pytest
import sqlalchemy as sa

import sqlsim

REVIEWS = [
    "CREATE TABLE reviews (user_id INT, item_id INT, rating FLOAT)",
    "INSERT INTO reviews VALUES (1, 1, 2), (1, 2, 3), (1, 3, 4)",
]


class TestEveryEngine:
    def test_find_and_labels_follow_a_write(self, database):
        target, execute = database
        execute("CREATE TABLE firms (id INT, name TEXT)", "INSERT INTO firms VALUES (1, 'Acme')")
        with sqlsim.connect(target) as db:
            firms = db.records("firms", text="name")
            assert firms.labels([1, 2]) == {1: "Acme"}
            execute("UPDATE firms SET name = 'Apex'", "INSERT INTO firms VALUES (2, 'Zenith')")
            assert firms.labels([1, 2]) == {1: "Apex", 2: "Zenith"}
            execute("INSERT INTO firms VALUES (3, 'Nadir')")
            assert firms.find(3) == 3

    def test_an_attribute_follows_the_key_of_a_recreated_table(self, database):
        target, execute = database
        rows = "INSERT INTO products VALUES (1, 1, 'a'), (2, 3, 'a'), (3, 2, 'b')"
        create = "CREATE TABLE products (old INT {}, new INT {}, brand TEXT)"
        execute(*REVIEWS, create.format("PRIMARY KEY", ""), rows)
        with sqlsim.connect(target, table="reviews") as db:
            assert [row.id for row in db.items.neighbors(1, same="products.brand")] == [2]
            execute("DROP TABLE products", create.format("", "PRIMARY KEY"), rows)
            assert [row.id for row in db.items.neighbors(1, same="products.brand")] == [3]

    def test_duplicates_are_merged_as_soon_as_the_unique_index_is_gone(self, database):
        target, execute = database
        execute(*REVIEWS, "CREATE UNIQUE INDEX one_review ON reviews (user_id, item_id)")
        with sqlsim.connect(target, table="reviews") as db:
            assert db.items.compare(1, 2, "dot")[2:] == (6, 1)
            execute("DROP INDEX one_review", "INSERT INTO reviews VALUES (1, 1, 4)")
            assert db.items.compare(1, 2, "dot")[2:] == (9, 1)

    @pytest.mark.parametrize("other_brand", ["'b'", "NULL"])
    @pytest.mark.parametrize(
        "rule",
        [
            {"same": "products.brand"},
            {"different": sa.text("SELECT sku, brand FROM products")},
            {"limit_per": ("products.brand", 1)},
        ],
        ids=["same", "different", "limit_per"],
    )
    def test_an_id_with_conflicting_attribute_values_is_an_error(self, database, rule, other_brand):
        target, execute = database
        execute(
            *REVIEWS,
            "CREATE TABLE products (shop TEXT, sku INT, brand TEXT, PRIMARY KEY (shop, sku))",
            "INSERT INTO products VALUES ('n', 1, 'a'), ('n', 2, 'a'), ('n', 3, 'c')",
            "INSERT INTO products VALUES ('s', 2, 'a')",
            "CREATE TABLE titles (id INT, title TEXT)",
            "INSERT INTO titles VALUES (1, 'tea'), (2, 'tea pot'), (3, 'tea cup')",
        )
        with sqlsim.connect(target, table="reviews") as db:
            titles = db.records("titles", text="title")
            assert db.items.neighbors(1, **rule)  # equal values are no conflict
            execute(f"UPDATE products SET brand = {other_brand} WHERE shop = 's'")
            for side in (db.items, titles):
                with pytest.raises(sqlsim.SqlsimError, match=r"^An id has several values"):
                    side.neighbors(1, **rule)
                with pytest.raises(sqlsim.SqlsimError, match=r"^An id has several values"):
                    side.materialize("similar", **rule)
