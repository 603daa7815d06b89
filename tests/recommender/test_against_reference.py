"""predict, predict_many and recommend equal a reference implementation in plain Python."""

import random

import pytest

from sqlsim.recommender import predict
from tests.helpers import (
    METRICS,
    connect_to_table,
    fetch_stored_rows,
    generate_ratings,
    to_approximate_rows,
)
from tests.recommender.support import ITEM, USER, ReferenceRecommender, to_ranked_rows
from tests.support import configure_planner

pytestmark = pytest.mark.slow

UNKNOWN_ID = 999


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that each case draws different data and options."""
    return random.Random(request.node.name)


def connect_with_small_blocks(engine, rows):
    """Return a handle on which a small input takes many blocks, on several workers."""
    _, db = connect_to_table(engine, rows)
    return configure_planner(db, max_single_statement_rows=0, max_sparse_groups=100)


def list_all_pairs(rows):
    users, items = ({row[side] for row in rows} | {UNKNOWN_ID} for side in (USER, ITEM))
    return [(user, item) for user in sorted(users) for item in sorted(items)]


def sample_options(rng):
    metric = rng.choice(["pearson", "jaccard", "rp3beta", "msd", "manhattan_distance"])
    return {"metric": metric, "neighbors": rng.choice([None, 1, 2, 4])}


@pytest.mark.parametrize("metric", METRICS)
def test_every_metric_predicts_in_bulk(metric):
    rows = generate_ratings(1, 12, 10, 90, values=(0, 1, 2, 3.5, 5))
    _, db = connect_to_table("duckdb", rows)
    options = {"by": "items", "metric": metric, "method": "average", "neighbors": 3}
    reference, pairs = ReferenceRecommender(rows, **options), list_all_pairs(rows)
    expected = [(*pair, *reference.predict(*pair)) for pair in pairs]
    assert db.predict_many(pairs, **options) == to_approximate_rows(expected)


@pytest.mark.parametrize("by", ["users", "items"])
@pytest.mark.parametrize("method", ["average", "centered", "baseline"])
def test_predictions(engine, by, method, rng):
    seed = rng.randrange(1000)
    options = {"by": by, "method": method, **sample_options(rng), "damping": rng.choice([0, 0.5])}
    rows = generate_ratings(seed, 12, 10, 70, values=(-1, 0, 2, 3, 5))
    db, reference = connect_with_small_blocks(engine, rows), ReferenceRecommender(rows, **options)
    pairs, clip = list_all_pairs(rows), seed % 2 == 0
    expected = to_approximate_rows((*pair, *reference.predict(*pair, clip)) for pair in pairs)
    assert len(pairs) > predict.MAX_LIVE_PAIRS >= len(pairs[::4])
    assert db.predict_many(pairs, clip=clip, **options) == expected
    assert db.predict_many(pairs[::4], clip=clip, **options) == expected[::4]


@pytest.mark.parametrize("by", ["users", "items"])
@pytest.mark.parametrize("method", ["sum", "average", "centered", "baseline"])
def test_recommendations(engine, by, method, rng):
    seed = rng.randrange(1000)
    options = {"by": by, "method": method, **sample_options(rng)}
    table_k, among = rng.choice([None, 4]), range(1, 16) if seed % 2 else None
    rows = generate_ratings(seed, 12, 16, 60)
    db = connect_with_small_blocks(engine, rows)
    reference = ReferenceRecommender(rows, table_k=table_k, **options)
    users = sorted(reference.rated[USER])
    if table_k:
        getattr(db, by).materialize("near", options.pop("metric"), k=table_k)
        options["using"] = "near"
    expected = {user: reference.recommend(user, 3, among) for user in users}
    for user in users[::6]:
        assert db.recommend(user, 3, among=among, **options) == to_approximate_rows(expected[user])
    compute = "in-place" if seed % 3 == 1 else "auto"
    db.materialize_recommendations("picks", 3, among=among, compute=compute, **options)
    assert fetch_stored_rows(db, "picks") == to_ranked_rows(expected.items())


def test_tied_scores_stay_exact_as_thresholds_rise_between_blocks():
    rows = generate_ratings(3, 15, 80, 300, values=(1,))
    db = connect_with_small_blocks("duckdb", rows)
    db.materialize_recommendations("picks", 1, metric="cooccurrence")
    reference = ReferenceRecommender(rows, "items", "cooccurrence", "sum")
    expected = [(user, reference.recommend(user, 1)) for user in sorted(reference.rated[USER])]
    assert fetch_stored_rows(db, "picks") == to_ranked_rows(expected)
