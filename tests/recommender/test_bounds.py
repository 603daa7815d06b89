"""Skipping items by a bound on their score changes no list. `tests/servers` adds PostgreSQL."""

import random

import pytest
import sqlalchemy as sa

import sqlsim
from tests.helpers import fetch_stored_rows, to_approximate_rows
from tests.recommender.bounds_contract import (
    SIGNED,
    STARS,
    TIED,
    TestEveryEngine,  # noqa: F401
    bounded,  # noqa: F401
    generate_rows,
)
from tests.recommender.support import (
    BOUNDED_PLANS,
    USER,
    ReferenceRecommender,
    get_ids,
    to_ranked_rows,
)
from tests.support import configure_planner, record_plans

pytestmark = pytest.mark.slow


@pytest.fixture
def target(path):
    return path


def test_scores_below_the_rounding_precision_stay_tied():
    db = sqlsim.connect()
    db.load(generate_rows(1, [1e-101]))
    expected = get_ids(db.recommend(0, 2, metric="dot"))
    configure_planner(db, **BOUNDED_PLANS)
    assert get_ids(db.recommend(0, 2, metric="dot")) == expected


@pytest.mark.parametrize("metric", ["rp3beta", "pearson", "jaccard", "manhattan_distance"])
@pytest.mark.parametrize("values", [STARS, SIGNED, TIED])
def test_pruning_gives_the_exact_lists(metric, values):
    rows = generate_rows(len(metric), values)
    reference = ReferenceRecommender(rows, "items", metric, "sum")
    db = configure_planner(sqlsim.connect(), **BOUNDED_PLANS)
    db.load(rows)
    with record_plans() as plans:
        db.materialize_recommendations("picks", 2, metric=metric, method="sum", fill=True)
    expected = [(user, reference.recommend(user, 2)) for user in sorted(reference.rated[USER])]
    assert fetch_stored_rows(db, "picks") == to_ranked_rows(expected)
    assert "threshold pruning" in plans.names


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"among": range(3, 50), "exclude": [7]},
        {"include_rated": True},
        {"half_life": 30},
        {"weighting": "bm25", "metric": "cosine"},
        {"max_frequency": 25},
        {"limit_per": (sa.text("SELECT range, range % 2 FROM range(60)"), 1)},
    ],
    ids=" ".join,
)
def test_bounds_change_no_list_under_any_option(options):
    db, rng = sqlsim.connect(), random.Random(3)
    db.load([(*row, 1.6e9 + rng.random() * 1e7) for row in generate_rows(8, SIGNED)])

    def fetch_lists():
        db.materialize_recommendations("picks", 2, **options)
        users = (0, 2, {1: 5, 2: -1, 3: 4, 9: 2})
        live_rows = [tuple(row) for user in users for row in db.recommend(user, 2, **options)]
        stored_rows = fetch_stored_rows(db, "picks")
        db.drop("picks")
        return [*stored_rows, *live_rows]

    expected = to_approximate_rows(fetch_lists())
    configure_planner(db, **BOUNDED_PLANS)
    with record_plans() as plans:
        assert fetch_lists() == expected
    assert "threshold pruning" in plans.names
