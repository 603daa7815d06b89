"""Tests of pruning by score bounds, which tests/servers also runs on PostgreSQL."""

import random

import pytest

import sqlsim
from sqlsim.metrics import list_metrics
from tests.helpers import generate_ratings, to_approximate_rows
from tests.recommender.support import (
    BOUNDED_PLANS,
    ReferenceRecommender,
)
from tests.support import configure_planner, record_plans

SEPARABLE_METRICS = [name for name, metric in list_metrics().items() if metric.separable]
STARS, SIGNED, TIED = (1, 2, 3, 4, 5), (-2, 0, 1, 3.5, 5), (1,)


@pytest.fixture
def bounded(target):
    """An empty handle that uses the upper bound and threshold pruning on small inputs."""
    with sqlsim.connect(target) as db:
        yield configure_planner(db, **BOUNDED_PLANS)


def generate_rows(seed, values):
    return generate_ratings(seed, 40, 60, 600, values)


class TestEveryEngine:
    @pytest.mark.parametrize("metric", SEPARABLE_METRICS)
    def test_a_shortlist_gives_the_exact_list(self, bounded, metric):
        rng = random.Random(metric)
        rows = generate_rows(rng.randrange(1000), SIGNED if "cosine" in metric else STARS)
        options = {"metric": metric, "shrinkage": rng.choice([0, 5]), "min_overlap": 2}
        reference = ReferenceRecommender(rows, "items", method="sum", **options)
        bounded.load(rows)
        with record_plans() as plans:
            for user in (0, 1, 4):
                expected = to_approximate_rows(reference.recommend(user, 3))
                assert bounded.recommend(user, 3, **options) == expected
        assert "upper bound" in plans.names
