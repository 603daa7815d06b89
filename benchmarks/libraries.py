"""Sparse-matrix libraries, timed from reading the ratings table to writing the result table."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import pandas as pd
from scipy import sparse

from benchmarks.measuring import THREADS, K, connect_driver, fetch_checksums, measure_time


def run_cosine_build(path: str, compute_top_k: Callable[[Any], Any]) -> list[float]:
    """Time a build with `compute_top_k`, and return the checksums of its result.

    `compute_top_k` maps an items-by-users matrix to each row's K + 1 nearest, including itself.
    """
    with measure_time(), closing(connect_driver(path)) as connection:
        query = "SELECT user_id, item_id, rating::FLOAT AS r FROM sqlsim_ratings WHERE rating <> 0"
        columns = connection.execute(query).fetchnumpy()
        (users, _), (items, ids) = (pd.factorize(columns[name]) for name in ("user_id", "item_id"))
        neighbors = compute_top_k(sparse.csr_matrix((columns["r"], (items, users)))).tocoo()
        store_neighbors(connection, ids, neighbors.row, neighbors.col, neighbors.data)
    return fetch_checksums(path)


def store_neighbors(connection: Any, ids: Any, rows: Any, columns: Any, scores: Any) -> None:
    """Rank the off-diagonal entries (`rows`, `columns`, `scores`) into the table `result`."""
    neighbors = pd.DataFrame({"id": ids[rows], "neighbor_id": ids[columns], "score": scores})
    connection.register("neighbors", neighbors[rows != columns])
    connection.execute(f"""
        CREATE OR REPLACE TABLE result AS
        SELECT *, row_number() OVER (PARTITION BY id ORDER BY score DESC) AS rank
        FROM neighbors QUALIFY rank <= {K}""")


def measure_similaripy(path: str) -> list[float]:
    from similaripy import cosine

    return run_cosine_build(
        path, lambda matrix: cosine(matrix, k=K + 1, verbose=False, num_threads=THREADS)
    )


def measure_sparse_dot_topn(path: str) -> list[float]:
    from sklearn.preprocessing import normalize
    from sparse_dot_topn import sp_matmul_topn

    def compute_top_k(matrix: Any) -> Any:
        unit_vectors = normalize(matrix)
        return sp_matmul_topn(unit_vectors, unit_vectors.T.tocsr(), K + 1, n_threads=THREADS)

    return run_cosine_build(path, compute_top_k)
