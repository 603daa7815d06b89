"""Tests of recommendation filters and rules, which tests/servers also runs on PostgreSQL."""

import time
from collections import Counter

import pytest
import sqlalchemy as sa

import sqlsim
from tests.helpers import fetch_stored_rows, generate_ratings, to_approximate_rows
from tests.recommender.support import execute_sql, to_ranked_rows

RATINGS = generate_ratings(5, user_count=25, item_count=18, rating_count=130)
USERS, ITEMS = (sorted({row[side] for row in RATINGS}) for side in (0, 1))
UNRATED_ITEM = 50  # a product that nobody has rated
BRANDS = {id: None if id % 7 == 6 else "abc"[id % 3] for id in [*ITEMS, UNRATED_ITEM]}
IN_STOCK = [id for id in BRANDS if id % 5 != 1]
PRODUCTS = sa.table("products", sa.column("sku"), sa.column("brand"))
RULES = {"among": sa.text("SELECT sku FROM products WHERE sku % 5 <> 1; "), "exclude": [2]}


@pytest.fixture
def shop(target):
    with sqlsim.connect(target) as db:
        db.load(RATINGS)
        rows = (f"({id}, {brand!r}, 'tea no {id % 4}')" for id, brand in BRANDS.items())
        execute_sql(
            db,
            "CREATE TABLE products (sku INTEGER PRIMARY KEY, brand TEXT, title TEXT)",
            f"INSERT INTO products VALUES {', '.join(rows).replace('None', 'NULL')}",
        )
        yield db


def apply_rules(rows, max_per_brand, is_allowed=lambda id: True):
    """Filter ordered `rows` by `RULES`, `is_allowed` and a limit for each brand."""
    brand_counts, filtered_rows = Counter(), []
    for row in rows:
        id, brand = row[0], BRANDS[row[0]]
        if id in IN_STOCK and id != 2 and is_allowed(id):
            brand_counts[brand] += 1
            if brand is None or brand_counts[brand] <= max_per_brand:
                filtered_rows.append(row)
    return filtered_rows


def list_popular_rows(excluded_ids):
    counts = Counter(item for _, item, _ in RATINGS)
    ids = sorted(ITEMS, key=lambda id: -counts[id])
    return [(id, None, 0) for id in ids if id not in excluded_ids]


def get_history(user):
    return {item: rating for rater, item, rating in RATINGS if rater == user}


class TestEveryEngine:
    @pytest.mark.parametrize(
        ("rule", "attribute"),
        [("same", "products.brand"), ("different", BRANDS), ("different", sa.select(PRODUCTS))],
    )
    def test_neighbours_obey_the_rules_everywhere(self, shop, rule, attribute):
        def compute_expected(id):
            def is_allowed(other):
                brands = BRANDS[id], BRANDS[other]
                return None not in brands and (brands[0] == brands[1]) == (rule == "same")

            return apply_rules(shop.items.neighbors(id, k=None), 2, is_allowed)[:3]

        rules = {rule: attribute, "limit_per": (attribute, 2), **RULES}
        shop.items.materialize("whole", k=None)
        for id in (0, 4, 6):
            assert list(shop.items.neighbors(id, k=3, **rules)) == to_approximate_rows(
                compute_expected(id)
            )
            assert list(
                shop.materialized("whole").neighbors(id, 3, **rules)
            ) == to_approximate_rows(compute_expected(id))
        lists = to_ranked_rows((id, compute_expected(id)) for id in ITEMS)
        assert len(lists) > 15
        assert list(shop.items.neighbors_many(ITEMS, k=3, **rules)) == lists
        for compute in ("in-place", "auto"):
            shop.items.materialize("near", k=3, compute=compute, **rules)
            assert fetch_stored_rows(shop, "near") == lists

    def test_a_refresh_follows_an_attribute(self, shop):
        shop.items.materialize("near", same="products.brand")
        assert shop.refresh()[0].kind == "unchanged"
        execute_sql(shop, "UPDATE products SET brand = 'x' WHERE sku IN (0, 1)")
        shop.refresh()
        assert [row.id for row in shop.materialized("near").neighbors(0)] == [1]

    @pytest.mark.parametrize("include_rated", [False, True])
    def test_each_table_extends_the_list_of_the_previous_one(self, shop, include_rated):
        shop.items.materialize("bought", "cosine", k=2)
        shop.records("products", text="title").materialize("alike", k=3)
        tables = ["bought", "alike"]
        options = {
            "using": tables,
            "limit_per": ("products.brand", 2),
            "include_rated": include_rated,
        }

        def compute_expected(history):
            rows = {}
            for name in tables:
                contributions = {}
                for item, rating in history.items():
                    neighbors = list(shop.materialized(name).neighbors(item, unknown="skip"))
                    if include_rated and neighbors:
                        neighbors.append((item, neighbors[0].score, 0))
                    for id, score, _ in neighbors:
                        contributions.setdefault(id, []).append(score * rating)
                candidates = [
                    (id, sum(terms), len(terms))
                    for id, terms in contributions.items()
                    if include_rated or id not in history
                ]
                for row in sorted(candidates, key=lambda row: (-round(row[1], 8), -row[2], row[0])):
                    rows.setdefault(row[0], (*row, name))
            for row in list_popular_rows(() if include_rated else history):
                rows.setdefault(row[0], (*row, "popularity"))
            return apply_rules(rows.values(), 2)[:7]

        for user, history in [
            (0, get_history(0)),
            (20, get_history(20)),
            ([UNRATED_ITEM, "nothing"], {UNRATED_ITEM: 1}),
            (999, {}),
        ]:
            result = shop.recommend(user, 7, unknown="skip", explain=True, **options, **RULES)
            assert [
                (*row[:3], source) for row, source in zip(result, result.sources, strict=True)
            ] == to_approximate_rows(compute_expected(history))
            for row in result:
                assert sum(
                    reason.similarity * reason.rating for reason in row.because
                ) == pytest.approx(row.score or 0)
        query = shop.recommend_query(20, 7, **options, **RULES)
        assert shop._dataset.fetch_rows(query) == to_approximate_rows(
            row[:3] for row in compute_expected(get_history(20))
        )
        shop.materialize_recommendations("picks", 7, **options, **RULES)
        lists = [(user, [row[:3] for row in compute_expected(get_history(user))]) for user in USERS]
        assert fetch_stored_rows(shop, "picks") == to_ranked_rows(lists)
        assert {row[3] for user in USERS for row in compute_expected(get_history(user))} == {
            *tables,
            "popularity",
        }
        assert list(shop.materialized("picks").recommend(999, unknown="skip")) == [
            row[:3] for row in compute_expected({})
        ]
        assert [run.name for run in shop.refresh("alike")] == ["alike", "picks"]

    def test_an_id_is_known_if_a_table_lists_it(self, shop):
        shop.items.materialize("bought")
        shop.records("products", text="title").materialize("alike")
        assert shop.recommend([UNRATED_ITEM], 1, using=["bought", "alike"]).to_dict()["source"] == [
            "alike"
        ]
        for user in ([UNRATED_ITEM], 999):
            with pytest.raises(sqlsim.UnknownIdError):
                shop.recommend(user, using="bought")
        assert shop.items.neighbors(999, unknown="skip") == []
        assert shop.users.neighbors([0, 999], unknown="skip") == to_approximate_rows(
            shop.users.neighbors([0])
        )
        assert len(shop.items.neighbors_many([0, 999], k=1, unknown="skip")) == 1

    @pytest.mark.parametrize("options", [{}, {"neighbors": 3}, {"by": "users", "metric": "cosine"}])
    def test_live_lists_with_rules_equal_the_stored_ones(self, shop, options):
        options = options | {"include_rated": True}
        rules = {"limit_per": (BRANDS, 1), **RULES}
        lists = [(user, shop.recommend(user, 4, **options, **rules)) for user in USERS[:6]]
        for user, result in lists:
            scored_rows = shop.recommend(user, None, **options)
            popular_rows = list_popular_rows({row.id for row in scored_rows})
            assert list(result) == to_approximate_rows(
                apply_rules([*scored_rows, *popular_rows], 1)[:4]
            )
        shop.materialize_recommendations("picks", 4, **options, **rules)
        assert [
            row for row in fetch_stored_rows(shop, "picks") if row[0] in USERS[:6]
        ] == to_ranked_rows(lists)

    @pytest.mark.parametrize("side", ["items", "users"])
    def test_popularity_and_biases_are_those_of_the_last_refresh(self, shop, side):
        getattr(shop, side).materialize("near", "pearson_baseline", k=None)
        pairs = [(user, item) for user in USERS[:4] for item in ITEMS]
        live = shop.predict_many(pairs, by=side, metric="pearson_baseline")
        assert list(shop.predict_many(pairs, using="near")) == to_approximate_rows(live)
        assert [shop.prediction(*pair, using="near") for pair in pairs[:3]] == to_approximate_rows(
            live[:3]
        )
        shop.load([(100 + user, ITEMS[-1], 9) for user in range(40)])
        assert list(shop.recommend([], 3, using="near")) == list_popular_rows(())[:3]
        assert list(shop.predict_many(pairs, using="near")) == to_approximate_rows(live)
        shop.refresh()
        assert shop.recommend([], 1, using="near")[0].id == ITEMS[-1]
        shop.drop("near")
        assert shop._dataset.fetch_rows(sa.select(sa.text("count(*) FROM sqlsim_items"))) == [(0,)]

    def test_events_in_words_over_a_moving_window(self, shop, target, monkeypatch):
        now, day = int(time.time()), 86400
        events = [(1, 1, "view", 1), (1, 1, " Purchase", 2), (1, 2, "view", 3), (2, 2, "return", 1)]
        events += [
            (3, 1, "view", 80),
            (3, 2, "purchase", 80),
            (4, 1, "view", 99),
            (4, 2, "view", 99),
        ]
        rows = ", ".join(str((*row[:3], now - row[3] * day)) for row in events)
        execute_sql(
            shop,
            "CREATE TABLE events (user_id INTEGER, item_id INTEGER, kind TEXT, seen BIGINT)",
            f"INSERT INTO events VALUES {rows}",
        )
        values = {"view": 1, "purchase": 5, "return": None}
        options = {"rating_column": "kind", "time_column": "seen", "duplicates": "max"}
        table = sa.text("SELECT * FROM events -- all shops")
        with sqlsim.connect(target, table=table, values=values, **options) as db:
            db.items.materialize("near", "dot", since="90d")
            assert db.materialized("near").neighbors(1) == [(2, 10, 2)]
            monkeypatch.setattr(time, "time", lambda: now + 20 * day)
            shop.refresh()
            assert db.materialized("near").neighbors(1) == [(2, 5, 1)]
            execute_sql(shop, "INSERT INTO events VALUES (1, 1, 'wish', 0)")
            with pytest.raises(sqlsim.SqlsimError, match="'wish', which values lacks"):
                db.refresh()

    @pytest.mark.parametrize("metric", ["cosine", "pearson", "lift"])
    def test_max_frequency_excludes_a_crawler(self, shop, metric):
        max_frequency = max(Counter(user for user, _, _ in RATINGS).values())
        expected = to_approximate_rows(shop.items.neighbors_many(ITEMS, metric))
        shop.load([(777, item, 1 + item % 3) for item in range(30)])
        assert (
            list(shop.items.neighbors_many(ITEMS, metric, max_frequency=max_frequency)) == expected
        )
        shop.items.materialize("near", metric, max_frequency=max_frequency)
        assert fetch_stored_rows(shop, "near") == expected
