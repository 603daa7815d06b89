"""The prefix filter gives exactly the rows of the blocked join."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from tests.helpers import fetch_stored_rows, to_approximate_rows
from tests.support import configure_planner, record_plans

pytestmark = pytest.mark.slow


@settings(max_examples=12)
@given(
    seed=st.integers(0, 1000),
    metric=st.sampled_from(["cosine", "tanimoto", "jaccard", "dice"]),
    min_score=st.sampled_from([0.2, 1 / 3, 0.5, 0.75, 1.0]),
    shrinkage=st.sampled_from([0, 0.5]),
)
def test_the_prefix_filter_changes_no_row(seed, metric, min_score, shrinkage):
    rng = np.random.default_rng(seed)
    features = rng.zipf(1.4, size=(150, 5)) % 40
    ratings = {
        user: {int(feature): rng.choice([-1, 1, 1, 2.3]) for feature in row}
        for user, row in enumerate(features)
    }
    texts = [" ".join(map(str, row)) for row in features]
    options = {"min_score": min_score, "shrinkage": shrinkage}

    def compute_results(**overrides):
        with sqlsim.connect() as db, record_plans() as plans:
            configure_planner(db, max_single_statement_rows=0, **overrides)
            db.load(ratings)
            db.users.materialize("near", metric, 3, exclude=[7], **options)
            left = db.records({"t": texts[:60]}, text="t", tokens="words")
            right = db.records({"t": texts[60:]}, text="t", tokens="words")
            results = [
                fetch_stored_rows(db, "near"),
                db.users.groups(metric, **options),
                left.match(right, metric, 2, **options),
                left.match(right, metric, shrinkage=shrinkage),
            ]
        return [list(map(tuple, rows)) for rows in results], plans.names.count("prefix filter")

    expected, plan_count = compute_results()
    assert plan_count == 0
    actual, plan_count = compute_results(
        prefix_min_join_rows=0, prefix_min_cosine=0, prefix_row_cost=0
    )
    assert actual == [to_approximate_rows(rows) for rows in expected]
    assert plan_count >= 4
