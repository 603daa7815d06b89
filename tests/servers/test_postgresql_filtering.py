"""Filtering on PostgreSQL gives the same results as on DuckDB."""

import pytest

from tests.helpers import connect_to_table, fetch_stored_rows, generate_ratings, to_approximate_rows

RATINGS = generate_ratings(7, user_count=20, item_count=25, rating_count=170)
RECOMMENDER_OPTIONS = [
    {},
    {"by": "users", "metric": "pearson", "method": "average"},
    {"by": "items", "metric": "cosine", "method": "centered", "neighbors": 3},
]


@pytest.fixture
def handles(reviews):
    return reviews(RATINGS), connect_to_table("duckdb", RATINGS)[1]


def assert_same_rows(handles, fetch_rows):
    actual, expected = map(fetch_rows, handles)
    assert len(expected)
    assert list(map(tuple, actual)) == to_approximate_rows(expected)


@pytest.mark.parametrize("options", RECOMMENDER_OPTIONS, ids=str)
def test_live_and_batch_results_match_duckdb(handles, options):
    pairs = [(0, 20), (3, 1), (99, 1)]
    assert_same_rows(handles, lambda db: [(db.predict(3, 20, **options),)])
    assert_same_rows(handles, lambda db: db.predict_many(pairs, **options))
    assert_same_rows(handles, lambda db: db.recommend(15, 30, exclude=[2], **options))
    assert_same_rows(handles, lambda db: db.recommend({0: 5, 1: 2, 2: 4}, 3, **options))
    assert_same_rows(handles, lambda db: db.recommend(3, 1, explain=True, **options)[0].because)


@pytest.mark.parametrize("compute", ["auto", "in-place"])
@pytest.mark.parametrize("using", [None, "alike"])
def test_materialized_recommendations(handles, compute, using):
    for db in handles:
        db.items.materialize("alike", "cosine", k=5)
        db.materialize_recommendations("picks", 4, compute=compute, using=using)
    assert_same_rows(handles, lambda db: fetch_stored_rows(db, "picks"))


def test_evaluation(handles):
    assert_same_rows(handles, lambda db: db.evaluate(["cosine"]))
