"""Tests that every metric must pass on every engine. The importing module defines `handle_on`."""

import math
import random

import pytest

from sqlsim.metrics import list_metrics
from tests.helpers import (
    METRICS,
    fetch_live_rows,
    fetch_stored_rows,
    to_approximate_rows,
)
from tests.metrics.support import ASYMMETRIC_PARAMETERS, RATINGS, USERS
from tests.reference import Reference

pytestmark = pytest.mark.parametrize("metric", METRICS)


def test_scores_are_right_in_range_and_as_symmetric_as_claimed(handle_on, metric):
    options, traits = ASYMMETRIC_PARAMETERS.get(metric, {}), list_metrics()[metric]
    matrix = handle_on(RATINGS).users.matrix(USERS, metric, **options)
    reference = Reference(RATINGS, "users", metric, **options)
    pairs = [(a, b) for a in USERS for b in USERS]
    expected = [(*pair, reference.similarity(*pair), reference.score(*pair)[1]) for pair in pairs]
    assert list(matrix) == to_approximate_rows(expected)
    scores = [pair.score for pair in matrix if pair.score is not None]
    assert all(math.isfinite(s) and traits.range[0] <= s <= traits.range[1] for s in scores)
    transposed = list(zip(*matrix.scores, strict=True))
    assert (transposed == to_approximate_rows(matrix.scores)) == traits.symmetric


def test_live_and_materialized_agree_whatever_the_row_order(handle_on, metric):
    options = ASYMMETRIC_PARAMETERS.get(metric, {})
    reference = Reference(RATINGS, "users", metric, **options)
    expected = to_approximate_rows(
        (user, other, rank, score, overlap)
        for user in USERS
        for rank, (other, score, overlap) in enumerate(reference.neighbors(user, 4), 1)
    )
    db = handle_on(random.Random(metric).sample(RATINGS, len(RATINGS)))
    assert fetch_live_rows(db.users, USERS, metric=metric, k=4, **options) == expected
    db.users.materialize("alike", metric, k=4, **options)
    assert fetch_stored_rows(db, "alike") == expected
    if metric in ("cosine", "pearson", "rp3beta"):
        assert list(db.users.neighbors_many(None, metric, 4)) == expected
        assert db._dataset.fetch_rows(db.users.neighbors_many_query(None, metric, 4)) == expected
        for ids in ([1, 101, 555], []):
            db.users.materialize("some", metric, k=4, ids=ids)
            assert fetch_stored_rows(db, "some") == [row for row in expected if row[0] in ids]


def test_a_profile_scores_like_the_stored_entity_that_it_equals(handle_on, metric):
    items = handle_on(RATINGS).items
    profile = {user: rating for user, item, rating in RATINGS if item == 2}
    expected = Reference(RATINGS, "items", metric).neighbors(2, 5)
    assert list(items.neighbors(2, metric, 5)) == to_approximate_rows(expected)
    assert list(items.neighbors(profile, metric, 5, exclude=[2])) == to_approximate_rows(expected)
