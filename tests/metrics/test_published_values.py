"""Figures from the textbooks.

Segaran, Programming Collective Intelligence, chapter 2; and Tan, Steinbach and Kumar,
Introduction to Data Mining, chapter 2.
"""

from itertools import combinations

import pytest


@pytest.mark.parametrize(
    ("metric", "score"),
    [
        ("euclidean", 0.148148148148),
        ("euclidean_sqrt", 0.294298055086),
        ("pearson", 0.396059017191),
    ],
)
def test_two_critics(critics, metric, score):
    found = critics.users.similarity("Lisa Rose", "Gene Seymour", metric=metric)
    assert found == pytest.approx(score, abs=1e-12)


def test_tobys_neighbors(critics):
    rows = critics.users.neighbors("Toby", metric="pearson", k=3)
    assert [row.id for row in rows] == ["Lisa Rose", "Mick LaSalle", "Claudia Puig"]
    expected = [0.991240707162, 0.924473451642, 0.893405147442]
    assert [row.score for row in rows] == pytest.approx(expected, abs=1e-12)


def test_films_like_superman_returns(critics):
    expected = {
        "You, Me and Dupree": 0.657951694960,
        "Lady in the Water": 0.487950036474,
        "Snakes on a Plane": 0.111803398875,
        "The Night Listener": -0.179847194799,
        "Just My Luck": -0.422890031611,
    }
    rows = critics.items.neighbors("Superman Returns", metric="pearson")
    assert [row.id for row in rows] == list(expected)
    assert [row.score for row in rows] == pytest.approx(list(expected.values()), abs=1e-12)


@pytest.mark.parametrize(
    ("metric", "x", "y", "score"),
    [
        ("cosine", (3, 2, 0, 5, 0, 0, 0, 2, 0, 0), (1, 0, 0, 0, 0, 0, 0, 1, 0, 2), 0.3150),
        ("tanimoto", (3, 2, 0, 5, 0, 0, 0, 2, 0, 0), (1, 0, 0, 0, 0, 0, 0, 1, 0, 2), 5 / 43),
        ("jaccard", (1, 0, 0, 0, 0, 0, 0, 0, 0, 0), (0, 0, 0, 0, 0, 0, 0, 1, 0, 1), 0),
        ("pearson", (-3, -2, -1, 0, 1, 2, 3), (9, 4, 1, 0, 1, 4, 9), 0),
    ],
)
def test_vectors(db, metric, x, y, score):
    db.load({"x": dict(enumerate(x)), "y": dict(enumerate(y))})
    assert db.users.similarity("x", "y", metric) == pytest.approx(score, abs=5e-5)


@pytest.mark.parametrize(
    ("metric", "options", "distances"),
    [
        ("manhattan_distance", {}, [4, 4, 6, 2, 4, 2]),
        ("minkowski_distance", {"p": 1}, [4, 4, 6, 2, 4, 2]),
        ("euclidean_distance", {}, [2.828, 3.162, 5.099, 1.414, 3.162, 2]),
        ("chebyshev_distance", {}, [2, 3, 5, 1, 3, 2]),
    ],
)
def test_points(db, metric, options, distances):
    db.load({at: {"x": x, "y": y} for at, (x, y) in enumerate([(0, 2), (2, 0), (3, 1), (5, 1)])})
    found = [db.users.similarity(a, b, metric, **options) for a, b in combinations(range(4), 2)]
    assert found == pytest.approx(distances, abs=5e-4)
