"""Tests of time decay, which tests/servers also runs on PostgreSQL."""

import math
from fractions import Fraction

import pytest

from tests.helpers import (
    fetch_live_rows,
    fetch_stored_rows,
    generate_ratings,
    to_approximate_rows,
)
from tests.reference import Reference

DAY, TODAY = 86400, 1_700_000_000
YEAR_2999 = 32_472_144_000
COLUMNS = "user_id bigint, item_id bigint, rating float8, rated_at bigint"


def convert_ages_to_timestamps(rows):
    return [(user, item, float(rating), TODAY - age * DAY) for user, item, rating, age in rows]


def apply_decay(rows):
    return [(user, item, Fraction(rating) / 2**age) for user, item, rating, age in rows]


class TestEveryEngine:
    @pytest.mark.parametrize("metric", ["cosine", "asymmetric_cosine"])
    def test_no_cap_changes_a_cosine(self, timed, metric):
        rows = [(1, 1, 5, 1000), (1, 2, 5, 1100), (2, 1, 5, 1100), (2, 2, 5, 1000), (3, 3, 1, 0)]
        rows += [(4, 1, 3, 1200), (4, 2, 4, 1199), (4, 3, 1, 2000)]
        db = timed(rows)
        assert db.users.compare(1, 2, metric, half_life=1)[2:] == (pytest.approx(2**-99, abs=0), 2)
        assert db.users.similarity(1, 4, metric, half_life=1) == pytest.approx(3 / math.sqrt(73))
        assert db.users.similarity(4, 3, metric, half_life=20) == pytest.approx(2**-40 / 5, 0.05, 0)
        db.users.materialize("t", metric, half_life=1)
        live = fetch_live_rows(db.users, [1, 2, 3, 4], metric=metric, half_life=1)
        assert fetch_stored_rows(db, "t") == to_approximate_rows(live)

    @pytest.mark.parametrize(
        ("metric", "options"), [("tanimoto", {}), ("dot", {}), ("rp3beta", {"alpha": 2})]
    )
    def test_a_weight_that_underflows_is_0(self, timed, metric, options):
        ages = {0: 0, 1: 1, 2: 300, 3: 490, 4: 530, 5: 1100}
        rows = [(u, i, 1 + u % 2, ages[max(u, i)]) for u in ages for i in ages]
        db = timed(rows)
        found = db.users.neighbors_many(range(6), metric, half_life=1, **options)
        assert all(math.isfinite(row.score) for row in found)
        expected = Reference(apply_decay(rows[:14]), "users", metric, **options)
        assert db.users.similarity(0, 1, metric, half_life=1, **options) == pytest.approx(
            expected.similarity(0, 1)
        )
        assert db.users.similarity(0, 5, metric, half_life=1, **options) == 0
        if metric == "tanimoto":
            assert db.users.similarity(0, 2, half_life=1) < 1e-80

    def test_a_date_in_the_future_moves_no_other_weight(self, timed):
        future = (TODAY - YEAR_2999) // DAY
        db = timed([(1, 1, 1, 0), (1, 2, 1, 1), (2, 1, 1, 0), (2, 2, 1, 1), (3, 1, 1, future)])
        assert db.users.neighbors(1, "dot", half_life=1) == to_approximate_rows(
            [(2, 1.25, 2), (3, 1, 1)]
        )

    @pytest.mark.parametrize("metric", ["dot", "tanimoto", "cosine", "cosine_shared"])
    def test_terms_that_cancel_are_0(self, timed, metric):
        rows = [(1, item, value, 0) for item, value in enumerate([0.1, 0.2, -0.3])]
        db = timed([*rows, *((2, item, 1, 0) for item in range(3))])
        assert db.users.neighbors(1, metric) == [(2, 0, 3)]
        db.users.materialize("t", metric)
        assert db.materialized("t").neighbors(1) == [(2, 0, 3)]


class TestContributions:
    # User 1 liked item 1 a year ago and item 2 today. Item 11 goes with 1, and item 12 with 2.
    HISTORY = (
        (1, 1, 5, 360),
        (1, 2, 3, 0),
        (2, 1, 4, 0),
        (2, 11, 4, 0),
        (3, 2, 4, 0),
        (3, 12, 4, 0),
    )

    def test_recent_interest_leads(self, timed):
        db = timed(self.HISTORY)
        db.items.materialize("plain", "jaccard")
        db.items.materialize("fading", "cosine", half_life=30)
        assert db.recommend(1, using="plain")[0].id == 11
        expected = to_approximate_rows([(12, 0.5 * 3, 1), (11, 0.5 * 5 / 2**12, 1)])
        assert db.recommend(1, using="plain", half_life=30) == expected
        live = db.recommend(1, metric="cosine", half_life=30)
        assert live[0].id == db.recommend(1, half_life=30)[0].id == 12
        assert db.recommend(1, using="fading") == to_approximate_rows(live)
        db.materialize_recommendations("picks", 2, using="plain", half_life=30)
        assert db.materialized("picks").recommend(1) == expected

    @pytest.mark.parametrize("by", ["items", "users"])
    def test_decay_multiplies_the_weight_of_a_vote_and_never_its_rating(self, timed, by):
        rows = [(*row, (row[0] + 2 * row[1]) % 5) for row in generate_ratings(4, 8, 10, 60)]
        db, at = timed(rows), int(by == "items")
        scores = Reference(apply_decay(rows), by, "cosine")
        options = {"by": by, "metric": "cosine", "method": "average", "half_life": 1}
        db.materialize_recommendations("picks", 10, fill=False, **options)
        picks = fetch_stored_rows(db, "picks")
        assert len(picks) > 10
        for user, item, _, score, _ in picks:
            pair = (user, item)
            voters = [row for row in rows if row[1 - at] == pair[1 - at]]
            weights = [scores.similarity(row[at], pair[at]) / 2 ** row[3] for row in voters]
            mean = sum(w * row[2] for w, row in zip(weights, voters, strict=True)) / sum(weights)
            assert score == pytest.approx(mean)
        user, item, _, score, _ = picks[0]
        assert db.predict(user, item, **options) == pytest.approx(score)
        because = db.recommend(user, explain=True, **options)[0].because
        assert sum(reason.share for reason in because) == pytest.approx(1)

    def test_a_similarity_that_cancels_casts_no_vote(self, timed):
        rows = [(1, item, value, 0) for item, value in enumerate([0.1, 0.2, -0.3])]
        db = timed([*rows, *((2, item, 1, 0) for item in range(4))])
        assert db.prediction(1, 3, by="users", metric="dot", method="average")[2:] == (None, 0)

    def test_votes_that_cancel_are_0(self, timed):
        rows = [(1, item, value, 0) for item, value in enumerate([0.1, 0.2, -0.3])]
        db = timed([*rows, *((2, item, 1, 0) for item in range(4))])
        assert db.recommend(1, metric="cooccurrence") == [(3, 0, 3)]
