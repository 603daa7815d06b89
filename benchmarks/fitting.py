"""Timed builds of fitted item weights: sqlsim's, and EASE's in NumPy."""

from contextlib import closing

import numpy as np
import pandas as pd
from scipy import sparse

import sqlsim
from benchmarks.ease import fit_ease_weights
from benchmarks.libraries import store_neighbors
from benchmarks.measuring import THREADS, K, connect_driver, fetch_checksums, measure_time

EASE_REGULARIZATION = 500


def measure_build(path: str, fit: str | None) -> list[float]:
    """Time a table of binary cosine neighbours or, with `fit`, of their fitted weights."""
    with measure_time(), sqlsim.connect(path, threads=THREADS) as db:
        db.items.materialize("result", "cosine", K, weighting="binary", fit=fit)
    return fetch_checksums(path)


def measure_ease(path: str) -> list[float]:
    """Time EASE in single precision, from the ratings table to each item's K largest weights."""
    with measure_time(), closing(connect_driver(path)) as connection:
        columns = connection.execute("SELECT user_id, item_id FROM sqlsim_ratings").fetchnumpy()
        (users, _), (items, ids) = (pd.factorize(columns[name]) for name in ("user_id", "item_id"))
        matrix = sparse.csr_matrix((np.ones(len(users), np.float32), (users, items)))
        weights = fit_ease_weights(matrix, EASE_REGULARIZATION)
        # Row by row and copied, so that no second item-by-item array is allocated.
        neighbors = np.concatenate([row.argpartition(-K)[-K:].copy() for row in weights])
        rows = np.arange(len(ids)).repeat(K)
        store_neighbors(connection, ids, rows, neighbors, weights[rows, neighbors])
    return fetch_checksums(path)
