"""Tests of the popularity fallback, which tests/servers also runs on PostgreSQL."""

import pytest
import sqlalchemy as sa

import sqlsim
from tests.helpers import fetch_stored_rows
from tests.recommender.support import execute_sql, get_ids

# Popularity descends with the id. Item 6 has no neighbours, so only the fallback can offer it.
BASKETS = {1: [1, 2, 3, 4, 5], 2: [1, 2, 3, 4], 3: [1, 2, 3], 4: [1, 2], 5: [1], 6: [6]}
RATINGS = [(user, item, 1 + (user + item) % 4) for user in BASKETS for item in BASKETS[user]]
ELIGIBLE = [3, 4, 5, 6]
FILTERS = {
    "exclude list": {"exclude": [1, 2]},
    "among list": {"among": ELIGIBLE},
    "exclude query": {"exclude": sa.text("SELECT sku FROM products WHERE stock = 0")},
    "among query": {"among": sa.text("SELECT sku FROM products WHERE stock > 0")},
}
parametrize_filters = pytest.mark.parametrize("filters", FILTERS.values(), ids=FILTERS)


def create_shop(db):
    db.load(RATINGS)
    products = ", ".join(f"({sku}, {int(sku > 2)}, 'tea {sku % 2}')" for sku in range(1, 7))
    execute_sql(
        db,
        "CREATE TABLE products (sku INTEGER PRIMARY KEY, stock INTEGER, title TEXT)",
        f"INSERT INTO products VALUES {products}",
    )


@pytest.fixture
def shop(target):
    with sqlsim.connect(target) as db:
        create_shop(db)
        yield db


class TestEveryEngine:
    @parametrize_filters
    def test_the_fallback_omits_what_a_table_filtered_out(self, shop, filters):
        shop.items.materialize("near", "cosine", k=1, **filters)
        assert get_ids(shop.recommend([], using="near")) == ELIGIBLE
        assert get_ids(shop.recommend(6, using="near")) == [3, 4, 5]
        assert get_ids(shop._dataset.fetch_rows(shop.recommend_query(6, using="near"))) == [3, 4, 5]
        shop.materialize_recommendations("picks", using="near")
        assert {row[1] for row in fetch_stored_rows(shop, "picks")} == set(ELIGIBLE)
        assert get_ids(shop.materialized("picks").recommend(99, unknown="skip")) == ELIGIBLE

    def test_the_fallback_obeys_every_table(self, shop):
        shop.items.materialize("near", "cosine", k=1)
        shop.items.materialize("few", "cosine", k=1, exclude=[4])
        shop.records("products", text="title").materialize("alike", k=1, **FILTERS["among query"])
        options = {"using": ["near", "few", "alike"], "limit_per": ("products.sku", 1)}
        assert get_ids(shop.recommend([], **options)) == [3, 5, 6]
        assert get_ids(shop.recommend([], using="alike")) == ELIGIBLE
        shop.materialize_recommendations("picks", **options)
        assert get_ids(shop.materialized("picks").recommend(99, unknown="skip")) == [3, 5, 6]

    @pytest.mark.parametrize("compute", ["auto", "in-place"])
    def test_a_filtered_item_is_not_offered_again(self, shop, compute):
        shop.items.materialize("near", "cosine", exclude=[1, 2], compute=compute)
        options = {"using": "near", "include_rated": True, "fill": False}
        assert set(get_ids(shop.recommend(3, **options))) == {3, 4, 5}
        shop.materialize_recommendations("picks", compute=compute, **options)
        assert set(get_ids(shop.materialized("picks").recommend(3))) == {3, 4, 5}

    def test_the_fallback_follows_a_filter_query_at_each_refresh(self, shop):
        shop.items.materialize("near", "cosine", **FILTERS["exclude query"])
        shop.materialize_recommendations("picks", using="near")
        execute_sql(shop, "UPDATE products SET stock = 0 WHERE sku = 6")
        shop.refresh()
        assert get_ids(shop.recommend([], using="near")) == [3, 4, 5]
        assert {row[1] for row in fetch_stored_rows(shop, "picks")} == {3, 4, 5}

    def test_a_table_filters_items_whose_ids_are_dates(self, shop, target):
        if str(target).endswith(".sqlite"):
            pytest.skip("SQLite has no date type")
        execute_sql(
            shop,
            "CREATE TABLE visits AS SELECT user_id, "
            "DATE '2024-01-01' + CAST(item_id AS INTEGER) AS item_id FROM sqlsim_ratings",
        )
        with sqlsim.connect(target, table="visits") as db:
            db.items.materialize("near", "cosine", exclude=["2024-01-02", "2024-01-03"])
            assert [row.id.day for row in db.recommend([], using="near")] == [4, 5, 6]

    def test_filters_on_users_or_items_keep_the_other_statistics(self, shop):
        shop.users.materialize("peers", "cosine", exclude=[1, 2])
        assert get_ids(shop.recommend([], using="peers")) == [1, 2, 3, 4, 5, 6]
        shop.items.materialize("whole", "pearson_baseline")
        shop.items.materialize("near", "pearson_baseline", exclude=[1])
        bias_only = shop.predict(6, 1, using="whole")
        assert shop.predict(6, 1, using="near") == pytest.approx(bias_only)

    def test_a_user_without_a_stored_list_is_offered_nothing_that_they_have(self, shop):
        shop.materialize_recommendations("picks", among=[1, 2, 3])
        picks = shop.materialized("picks")
        assert picks.recommend(3, unknown="skip") == picks.recommend(3) == []
        assert get_ids(picks.recommend(99, unknown="skip")) == [1, 2, 3]
        assert get_ids(picks.recommend("nobody", unknown="skip")) == [1, 2, 3]
        shop.load([(99, 1, 5)])
        assert get_ids(picks.recommend(99, unknown="skip")) == [2, 3]

    def test_an_empty_list_stays_empty_without_access_to_the_source(self, shop, target):
        query = sa.text("SELECT user_id, item_id, rating FROM sqlsim_ratings")
        with sqlsim.connect(target, table=query) as db:
            db.materialize_recommendations("picks", among=[1, 2, 3])
        picks = shop.materialized("picks")
        assert picks.recommend(3, unknown="skip") == []
        assert get_ids(picks.recommend(99, unknown="skip")) == [1, 2, 3]
