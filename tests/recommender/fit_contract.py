"""Tests of fitted weights, which tests/servers also runs on PostgreSQL."""

import logging
from collections import defaultdict

import pytest

import sqlsim
from tests.helpers import fetch_stored_rows, generate_ratings, to_approximate_rows
from tests.recommender.support import execute_sql, solve_ridge_weights, to_ranked_rows

RATINGS = generate_ratings(4, 40, 25, 350, values=(0, 1, 2, 3.5, 5))
FIT = {"fit": "ridge", "candidate_count": 6, "regularization": 3}
SOLVER_TOLERANCE = 5e-5  # absolute, on weights of up to about 0.5


def assert_table_has_weights(db, name, expected_weights):
    """Compare all weights. One within the tolerance of 0 may be missing on either side."""
    rows = fetch_stored_rows(db, name)
    weights = {(id, neighbor_id): (score, overlap) for id, neighbor_id, _, score, overlap in rows}
    for pair in weights.keys() | expected_weights.keys():
        weight, overlap = weights.get(pair, (0, None))
        expected_weight, expected_overlap = expected_weights.get(pair, (0, None))
        assert weight == pytest.approx(expected_weight, abs=SOLVER_TOLERANCE), pair
        assert overlap == expected_overlap or None in (overlap, expected_overlap)
    assert all(row[3] > 0 for row in rows)


def compute_expected_scores(history, weights):
    scores = defaultdict(float)
    for (item, target_item), (weight, _) in weights.items():
        if item in history and target_item not in history:
            scores[target_item] += weight * history[item]
    return pytest.approx(dict(scores), abs=10 * SOLVER_TOLERANCE)


def get_history(user, rows=RATINGS):
    return {item: rating for rater, item, rating in rows if rater == user}


class TestEveryEngine:
    @pytest.fixture
    def loaded_db(self, target):
        with sqlsim.connect(target) as db:
            db.load(RATINGS)
            yield db

    @pytest.mark.parametrize("compute", ["auto", "in-place"])
    def test_stored_weights_equal_numpys(self, loaded_db, compute):
        loaded_db.items.materialize("fitted", "cosine", None, compute=compute, shrinkage=2, **FIT)
        expected = solve_ridge_weights(RATINGS, "cosine", 6, 3, shrinkage=2)
        assert len(expected) > 100
        assert_table_has_weights(loaded_db, "fitted", expected)

    def test_a_live_call_sums_the_weights(self, loaded_db):
        weights = solve_ridge_weights(RATINGS, "jaccard", 6, 3)
        for user, history in [(3, get_history(3)), ([1, 7], {1: 1, 7: 1}), ({2: 4}, {2: 4})]:
            rows = loaded_db.recommend(user, None, metric="jaccard", explain=True, **FIT)
            assert {row.id: row.score for row in rows} == compute_expected_scores(history, weights)
            for row in rows:
                total = sum(reason.similarity * reason.rating for reason in row.because)
                assert total == pytest.approx(row.score)

    @pytest.mark.parametrize("options", [{}, {"include_rated": True, "exclude": [0]}], ids=str)
    def test_live_stored_and_batch_lists_agree(self, loaded_db, options):
        db, users = loaded_db, (0, 5, 30)
        db.items.materialize("fitted", "cosine", k=4, **FIT)
        expected = [(user, db.recommend(user, 5, using="fitted", **options)) for user in users]
        live_options = {"metric": "cosine", "neighbors": 4, **FIT, **options}
        for user, rows in expected:
            assert db.recommend(user, 5, **live_options) == to_approximate_rows(rows)
        query = db.recommend_query(5, 5, **live_options)
        assert db._dataset.fetch_rows(query) == to_approximate_rows(expected[1][1])
        for batch_options in (live_options, {"using": "fitted", **options}):
            db.materialize_recommendations("picks", 5, **batch_options)
            rows = [row for row in fetch_stored_rows(db, "picks") if row[0] in users]
            assert rows == to_ranked_rows(expected)

    def test_the_handle_keeps_a_fit_until_the_ratings_change(self, loaded_db, caplog):
        def count_fits():
            return sum(getattr(record, "stage", "") == "Fit weights" for record in caplog.records)

        caplog.set_level(logging.INFO, "sqlsim")
        loaded_db.recommend(3, metric="cosine", **FIT)
        loaded_db.recommend([1], metric="cosine", neighbors=2, **FIT)
        assert count_fits() == 1
        execute_sql(loaded_db, "DELETE FROM sqlsim_ratings WHERE user_id = 0")
        rows = loaded_db.recommend(3, None, metric="cosine", **FIT)
        assert count_fits() == 2
        weights = solve_ridge_weights([row for row in RATINGS if row[0]], "cosine", 6, 3)
        assert {row.id: row.score for row in rows} == compute_expected_scores(
            get_history(3), weights
        )

    def test_a_refresh_fits_again(self, loaded_db):
        loaded_db.items.materialize("fitted", "cosine", None, schedule="@daily", **FIT)
        assert loaded_db.refresh()[0].kind == "unchanged"
        new_rows = [(99, 1, 2.0), (99, 20, 4.0)]
        loaded_db.load(new_rows)
        assert loaded_db.refresh()[0].kind == "full"
        expected = solve_ridge_weights(RATINGS + new_rows, "cosine", 6, 3)
        assert_table_has_weights(loaded_db, "fitted", expected)
