"""Temporal splits and numeric times on PostgreSQL."""

import pytest

import sqlsim
from tests.evaluation.support import generate_events, get_rows
from tests.helpers import connect_to_table, to_approximate_rows

COLUMNS = "user_id BIGINT, item_id BIGINT, rating DOUBLE PRECISION, time BIGINT"


def test_a_time_split_of_duplicates_matches_duckdb(reviews):
    rows = get_rows(generate_events())
    options = {"metrics": "cosine", "split": "time", "half_life": 1, "only": "recommend"}
    expected = connect_to_table("duckdb", rows, COLUMNS)[1].evaluate(**options)
    assert reviews(rows, COLUMNS).evaluate(**options) == to_approximate_rows(expected)


def test_julian_day_numbers_are_refused(reviews):
    db = reviews([(1, 1, 1.0, 2460325), (2, 1, 1.0, 2460385)], COLUMNS)
    with pytest.raises(sqlsim.SqlsimError, match="Julian day"):
        db.users.neighbors(1, half_life=30)
