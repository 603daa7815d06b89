"""`max_distance` keeps the neighbours within a radius, on every side."""

import pytest

import sqlsim
from tests.helpers import generate_ratings, to_approximate_rows


@pytest.mark.parametrize("side_name", ["users", "items"])
def test_a_radius_cuts_the_full_list_of_ratings(db, side_name):
    db.load(generate_ratings(1, 12, 12, 90))
    side, metric = getattr(db, side_name), "manhattan_distance"
    neighbors = side.neighbors(1, metric, k=None)
    radius = neighbors[3].score
    expected = to_approximate_rows(row for row in neighbors if row.score <= radius)
    assert 4 <= len(expected) < len(neighbors)
    assert side.neighbors(1, metric, k=None, max_distance=radius) == expected
    lists = side.neighbors_many([1], metric, k=None, max_distance=radius)
    assert [(row.neighbor_id, row.score, row.overlap) for row in lists] == expected


def test_a_radius_includes_its_boundary_and_applies_before_k():
    with sqlsim.connect() as db:
        points = db.records({"x": [0, 3, 1, 9], "y": [0, 4, 0, 9]}, numbers=[*"xy"], scale=None)
        assert points.neighbors(1, max_distance=5) == [(3, 1, 2), (2, 5, 2)]
        assert points.neighbors([0, 0], k=1, max_distance=5) == [(1, 0, 2)]
        assert points.neighbors(4, max_distance=5) == []
        with pytest.raises(sqlsim.SqlsimError, match="cosine is a similarity, so pass min_score"):
            points.neighbors(1, "cosine", max_distance=5)


def test_a_materialized_table_keeps_its_radius_through_a_refresh(db):
    db.load(generate_ratings(1, 12, 40, 200))
    metric = "manhattan_distance"
    radius = db.items.neighbors(1, metric)[5].score
    db.items.materialize("near", metric, k=20, max_distance=radius)
    for rating in (1, 5):
        db.load([(1, 1, rating)])
        db.refresh()
        for id in range(1, 6):
            expected = db.items.neighbors(id, metric, k=20, max_distance=radius)
            assert db.materialized("near").neighbors(id) == to_approximate_rows(expected)
    expected = db.items.neighbors(1, metric, k=20, max_distance=radius / 2)
    lookup = db.materialized("near").neighbors(1, max_distance=radius / 2)
    assert lookup == to_approximate_rows(expected)


def test_a_table_of_fields_is_materialized_and_read_within_a_radius(with_table, cli, path):
    with_table(id=[1, 2, 3], name=["Ann", "Ann", "Bob"], age=[20, 30, 60]).close()
    cli("materialize", path, "alike", "--table", "things")
    with sqlsim.connect(path) as db:
        table = db.materialized("alike")
        assert table.neighbors(1) == [(2, 0.875, 2), (3, 0, 2)]
        assert table.neighbors(1, max_distance=0.125) == table.neighbors(1, min_score=0.5)
        assert len(table.neighbors(1, max_distance=0.125)) == 1
        with pytest.raises(sqlsim.UnknownIdError, match="Unknown record 9"):
            table.neighbors(9)
