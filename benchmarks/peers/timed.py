"""The Surprise and implicit side of the timed cases."""

from contextlib import closing
from typing import Any

import numpy as np
from implicit.nearest_neighbours import all_pairs_knn, normalize
from surprise import Dataset, KNNBaseline, KNNBasic, Reader, accuracy

from benchmarks.libraries import run_cosine_build, store_neighbors
from benchmarks.measuring import THREADS, K, connect_driver, fetch_checksums, measure_time


def measure_implicit(path: str) -> list[float]:
    def compute_top_k(matrix: Any) -> Any:
        by_user = normalize(matrix).T.tocsr().astype(float)
        return all_pairs_knn(by_user, K + 1, num_threads=THREADS, show_progress=False)

    return run_cosine_build(path, compute_top_k)


def _load_surprise_trainset(connection: Any) -> Any:
    frame = connection.execute("SELECT user_id, item_id, rating FROM sqlsim_ratings").df()
    scale = frame.rating.min(), frame.rating.max()
    return Dataset.load_from_df(frame, Reader(rating_scale=scale)).build_full_trainset()


def measure_surprise(path: str, metric: str) -> list[float]:
    with measure_time(), closing(connect_driver(path)) as connection:
        train = _load_surprise_trainset(connection)
        options = {"name": metric, "user_based": False}
        similarities = KNNBasic(sim_options=options, verbose=False).fit(train).sim
        nearest = np.array([np.argpartition(-row, K + 1)[: K + 1] for row in similarities]).ravel()
        rows = np.repeat(np.arange(train.n_items), K + 1)
        ids = np.array([train.to_raw_iid(inner_id) for inner_id in train.all_items()])
        store_neighbors(connection, ids, rows, nearest, similarities[rows, nearest])
    return fetch_checksums(path)


def measure_surprise_predict(path: str) -> list[float]:
    with measure_time(), closing(connect_driver(path, read_only=True)) as connection:
        options = {"name": "pearson_baseline", "user_based": False}
        model = KNNBaseline(sim_options=options, verbose=False).fit(
            _load_surprise_trainset(connection)
        )
        predictions = model.test([row[:3] for row in connection.execute("FROM test").fetchall()])
    return [float(accuracy.rmse(predictions, verbose=False))]
