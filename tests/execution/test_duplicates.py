"""A match scores each class of equivalent vectors once."""

import pytest

import sqlsim
from tests.helpers import to_approximate_rows
from tests.support import record_plans


def test_rows_that_differ_only_in_unshared_words_are_joined_once():
    db, row_count = sqlsim.connect(), 1000
    left, right = (
        db.records({"t": [f"acme steel {number}" for number in numbers]}, text="t", tokens="words")
        for numbers in (range(row_count), range(row_count, 2 * row_count))
    )
    with record_plans() as plans:
        matches = left.match(right, one_to_one=True)
    assert [row[:2] for row in matches] == [(id, id) for id in range(1, row_count + 1)]
    assert 0 < plans.joined_rows < row_count


@pytest.mark.parametrize(
    ("metric", "expected_scores"), [("jaccard", [1 / 3, 1 / 3, 1 / 4]), ("lift", [1.5, 1.5, 1])]
)
def test_unshared_words_still_count_in_the_score(metric, expected_scores):
    db = sqlsim.connect()
    left = db.records({"t": ["tea red", "tea blue", "tea green hot"]}, text="t", tokens="words")
    right = db.records({"t": ["tea cold"]}, text="t", tokens="words")
    expected = [(id, 1, score) for id, score in enumerate(expected_scores, 1)]
    actual = [(row.id, row.match_id, row.score) for row in left.match(right, metric)]
    assert actual == to_approximate_rows(expected)
