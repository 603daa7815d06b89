"""The same numbers as the libraries that people come from, on MovieLens and Jester."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.spatial import distance

import sqlsim
from benchmarks.splits import read_user_subset

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def load_frame(frame):
    db = sqlsim.connect()
    db.load(frame)
    return db


@pytest.fixture(scope="module")
def films(shared_data):
    """(frame, handle, users by items) for MovieLens's first 120 users."""
    frame = read_user_subset(shared_data)
    matrix = frame.pivot(index="user_id", columns="item_id", values="rating").fillna(0)
    return frame, load_frame(frame), sparse.csr_matrix(matrix.to_numpy())


def compute_matrix(db, metric, **options):
    return np.array(db.users.matrix(metric=metric, **options).scores, dtype=float)


def assert_same(actual, expected, tolerance=1e-9):
    others = ~np.eye(len(actual), dtype=bool)
    assert np.count_nonzero(actual[others]) > len(actual)
    np.testing.assert_allclose(actual[others], expected[others], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("metric", "name"),
    [
        ("msd", "msd"),
        ("pearson", "pearson"),
        ("cosine_shared", "cosine"),
        ("pearson_baseline", "pearson_baseline"),
    ],
)
def test_surprise(films, peer_answers, metric, name):
    assert_same(compute_matrix(films[1], metric), peer_answers[f"surprise {name}"])


@pytest.mark.parametrize("metric", ["cosine", "jaccard", "dice"])
def test_scipy_on_whole_vectors(films, metric):
    _, db, matrix = films
    dense = matrix.toarray() if metric == "cosine" else matrix.toarray() != 0
    assert_same(compute_matrix(db, metric), 1 - distance.cdist(dense, dense, metric))


@pytest.fixture(scope="module")
def jokes(shared_data):
    """(handle, matrix) for 40 people who rated every one of Jester's jokes."""
    frame = pd.read_parquet(shared_data / "jester" / "ratings.parquet")
    user, item, rating = frame.columns
    matrix = frame[frame[user] < 300].pivot(index=user, columns=item, values=rating).dropna()[:40]
    return load_frame(frame[frame[user].isin(matrix.index)]), matrix.to_numpy()


@pytest.mark.parametrize(
    ("metric", "name", "options"),
    [
        ("euclidean_distance", "euclidean", {}),
        ("manhattan_distance", "cityblock", {}),
        ("chebyshev_distance", "chebyshev", {}),
        ("minkowski_distance", "minkowski", {"p": 3}),
        ("minkowski_distance", "minkowski", {"p": 7.5}),
    ],
)
def test_scipy_distances(jokes, metric, name, options):
    db, matrix = jokes
    assert_same(
        compute_matrix(db, metric, **options), distance.cdist(matrix, matrix, name, **options)
    )


def test_scipy_spearman(jokes):
    db, matrix = jokes
    assert_same(compute_matrix(db, "spearman"), stats.spearmanr(matrix, axis=1).statistic)


def test_scikit_learn_tfidf(films):
    from sklearn.feature_extraction.text import TfidfTransformer

    _, db, matrix = films
    weighted = TfidfTransformer().fit_transform(matrix)
    assert_same(compute_matrix(db, "dot", weighting="tfidf"), (weighted @ weighted.T).toarray())


@pytest.mark.parametrize(
    ("metric", "options", "weighting"),
    [
        ("asymmetric_cosine", {"alpha": 0.3}, None),
        ("tversky", {"alpha": 0.3, "beta": 0.9}, "binary"),
        ("rp3beta", {"alpha": 0.8, "beta": 0.5}, "binary"),
    ],
)
def test_similaripy(films, metric, options, weighting):
    import similaripy

    _, db, matrix = films
    matrix = (matrix != 0 if weighting else matrix).astype(np.float32)
    expected = getattr(similaripy, metric)(matrix, k=120, verbose=False, **options)
    assert_same(
        compute_matrix(db, metric, weighting=weighting, **options), expected.toarray(), 1e-5
    )


def test_implicit_bm25(films, peer_answers):
    assert_same(
        compute_matrix(films[1], "dot", weighting="bm25"), peer_answers["implicit bm25"], 1e-5
    )
