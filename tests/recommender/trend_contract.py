"""Tests of trend factors, which tests/servers also runs on PostgreSQL."""

import random
from collections import defaultdict

import pytest

import sqlsim
from tests.helpers import fetch_stored_rows, generate_ratings, to_approximate_rows
from tests.recommender.support import (
    ReferenceRecommender,
    get_ids,
    to_ranked_rows,
)

DAY, START = 86400, 1_600_000_000


def generate_timed_ratings(seed, *sizes):
    rng = random.Random(seed)
    return [(*row, START + rng.randrange(60 * DAY)) for row in generate_ratings(seed, *sizes)]


RATINGS = generate_timed_ratings(2, 25, 30, 200)
USERS = sorted({row[0] for row in RATINGS})


def compute_expected_lists(users, k, half_life, power=1, rows=RATINGS, by="items", **options):
    """Return (user, rows): the reference's scores under cosine, times the documented factor."""
    newest_time, weights = max(row[3] for row in rows), defaultdict(list)
    for _, item, _, time in rows:
        weights[item].append(0.5 ** ((newest_time - time) / (half_life * DAY)))
    options = {"method": "sum", **options}
    reference = ReferenceRecommender([row[:3] for row in rows], by, "cosine", **options)

    def compute_list(user):
        scored_rows, popular_rows = [], []
        for item, score, support in reference.recommend(user, None):
            factor = ((sum(weights[item]) + 0.5) / (len(weights[item]) + 5)) ** power
            if support:
                scored_rows.append((item, score * factor, support))
            else:
                popular_rows.append((item, None, 0))
        scored_rows.sort(key=lambda row: -row[1])
        popular_rows.sort(key=lambda row: -sum(weights[row[0]]))
        return [*scored_rows, *popular_rows][:k]

    return [(user, compute_list(user)) for user in users]


class TestEveryEngine:
    @pytest.fixture
    def loaded_db(self, target):
        with sqlsim.connect(target) as db:
            db.load(RATINGS)
            yield db

    @pytest.mark.parametrize(
        "options",
        [{"neighbors": 2}, {"by": "users", "method": "centered"}],
        ids=["sum", "centered"],
    )
    def test_live_and_batch_lists_equal_the_reference(self, loaded_db, options):
        expected = compute_expected_lists(USERS, 12, 7, 0.5, **options)
        options = {"metric": "cosine", "trend": "1w", "trend_power": 0.5, **options}
        for user, rows in expected[::10]:
            assert loaded_db.recommend(user, 12, **options) == to_approximate_rows(rows)
        loaded_db.materialize_recommendations("picks", 12, **options)
        assert fetch_stored_rows(loaded_db, "picks") == to_ranked_rows(expected)

    @pytest.mark.parametrize("compute", ["auto", "in-place"])
    def test_a_table_stores_its_trend(self, loaded_db, compute):
        db, expected = loaded_db, compute_expected_lists(USERS, 12, 7, 2, neighbors=2)
        assert any(row[1] is None for row in expected[-1][1])
        db.items.materialize("near", "cosine", 2, trend="7d", trend_power=2, compute=compute)
        db.materialize_recommendations("picks", 12, using="near", compute=compute)
        assert fetch_stored_rows(db, "picks") == to_ranked_rows(expected)
        # Until a refresh, the factors and the popular items ignore new ratings.
        db.load([(100 + user, 29, 1, START + 90 * DAY) for user in range(5)])
        for user, rows in expected[::-10]:
            result = db.recommend(user, 12, using="near", explain=True)
            assert [row[:3] for row in result] == to_approximate_rows(rows)
            for row in result:
                total = sum(reason.similarity * reason.rating for reason in row.because)
                assert total == pytest.approx(row.score or 0)
        db.refresh()
        assert get_ids(db.recommend([], 1, using="near")) == [29]
        assert get_ids(db.materialized("picks").recommend(999, 1, unknown="skip")) == [29]

    def test_a_refresh_notices_that_only_times_changed(self, loaded_db):
        loaded_db.items.materialize("near", "cosine", 2, trend=7)
        assert loaded_db.refresh()[0].kind == "unchanged"
        rows = [(*row[:3], row[3] + 70 * DAY * (row[1] == 9)) for row in RATINGS]
        loaded_db.load([row for row in rows if row[1] == 9])
        loaded_db.refresh()
        for user, expected in compute_expected_lists(USERS[::10], 12, 7, rows=rows, neighbors=2):
            assert loaded_db.recommend(user, 12, using="near") == to_approximate_rows(expected)

    def test_a_call_overrides_the_trend_of_its_table(self, loaded_db):
        loaded_db.items.materialize("plain", "cosine", 2)
        loaded_db.items.materialize("trended", "cosine", 2, trend=7, trend_power=2)
        for options, half_life, power in [
            ({"using": "plain", "trend": 3}, 3, 1),
            ({"using": "trended", "trend": 3}, 3, 2),
            ({"using": "trended", "trend_power": 0.5}, 7, 0.5),
        ]:
            expected = compute_expected_lists(USERS, 12, half_life, power, neighbors=2)
            user, rows = expected[-1]
            assert loaded_db.recommend(user, 12, **options) == to_approximate_rows(rows)
            loaded_db.materialize_recommendations("picks", 12, **options)
            assert fetch_stored_rows(loaded_db, "picks") == to_ranked_rows(expected)
