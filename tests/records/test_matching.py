"""`match` against brute force, with ties and identical rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from tests.records.support import match_greedily
from tests.support import configure_planner, record_plans


def test_a_weak_pair_does_not_displace_a_better_one():
    db = sqlsim.connect()
    left = db.records({"t": ["acme steel"] * 11 + ["zenith paints and varnishes co"]}, text="t")
    right = db.records({"t": ["acme steel"] * 10 + ["acme steel co"]}, text="t")
    matches = left.match(right, one_to_one=True)
    assert [row[:2] for row in matches] == [(id, id) for id in range(1, 12)]


POINTS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30)


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True)
@given(POINTS, POINTS, st.sampled_from([None, 1, 3]))
def test_matches_of_points_equal_brute_force(left_points, right_points, max_distance):
    # Short candidate lists force several rounds.
    db = configure_planner(sqlsim.connect(), matching_min_refetch_k=2, matching_max_round_pairs=1)
    left, right = (
        db.records([{"x": x, "y": y} for x, y in points], numbers=["x", "y"], scale=None)
        for points in (left_points, right_points)
    )
    pairs = [
        (id, match_id)
        for distance, id, match_id in sorted(
            (abs(a[0] - b[0]) + abs(a[1] - b[1]), id, match_id)
            for id, a in enumerate(left_points, 1)
            for match_id, b in enumerate(right_points, 1)
        )
        if max_distance is None or distance <= max_distance
    ]
    options = {"metric": "manhattan_distance", "max_distance": max_distance}
    matches = left.match(right, one_to_one=True, **options)
    assert [row[:2] for row in matches] == match_greedily(pairs)
    assert [row[:2] for row in left.match(right, k=3, **options)] == [
        pair
        for id in range(1, len(left_points) + 1)
        for pair in [pair for pair in pairs if pair[0] == id][:3]
    ]


@pytest.mark.parametrize(
    "options", [{}, {"min_score": 0.4}, {"metric": "jaccard"}, {"shrinkage": 5}], ids=str
)
def test_one_to_one_on_text_equals_the_greedy_matching_of_all_pairs(options):
    random, db = np.random.default_rng(0), sqlsim.connect()
    vocabulary = ["acme", "steel", "paint", "ltd", "north", "south", "trade", "works", "co"]
    left, right = (
        db.records(
            {
                "t": [
                    " ".join(random.choice(vocabulary, random.integers(1, 4))) for _ in range(size)
                ]
            },
            text="t",
        )
        for size in (150, 130)
    )
    pairs = sorted(
        left.match(right, k=None, **options),
        key=lambda row: (-round(row.score, 9), -row.overlap, row.id, row.match_id),
    )
    matches = left.match(right, one_to_one=True, **options)
    assert [row[:2] for row in matches] == match_greedily(row[:2] for row in pairs)


@pytest.mark.parametrize("one_to_one", [False, True])
def test_identical_rows_are_not_joined_with_each_other(one_to_one):
    records = sqlsim.connect().records({"t": ["Acme Steel Ltd"] * 3_000}, text="t")
    with record_plans() as plans:
        matches = records.match(records, one_to_one=one_to_one)
    assert [row[:2] for row in matches] == [(n, n if one_to_one else 1) for n in range(1, 3_001)]
    assert 0 < plans.joined_rows < 10_000
