"""Prints the peers' default NDCG and RMSE as JSON. The arguments are DIRECTORY, DATASET, SEED."""

import json
import sys
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import surprise
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender, TFIDFRecommender
from scipy import sparse

from benchmarks.splits import K, read_ratings, split_ratings

RECOMMENDERS = (CosineRecommender, TFIDFRecommender, BM25Recommender)


def compute_ndcg(model: Any, matrix: Any, training: pd.DataFrame, test: pd.DataFrame) -> float:
    discounts, scores = 1 / np.log2(np.arange(2, K + 2)), []
    relevant = test[test.user_id.isin(training.user_id)].groupby("user_id").item_id.agg(set)
    for user, relevant_items in relevant.items():
        row = matrix[user]
        rated_items = set(row.indices)
        # implicit's filter only zeroes a rated item's score, which may leave it in the list.
        ids, _ = model.recommend(user, row, N=min(K + len(rated_items), matrix.shape[1]))
        hits = [id in relevant_items for id in ids if id not in rated_items][:K]
        scores.append(
            discounts[: len(hits)] @ np.array(hits) / discounts[: len(relevant_items)].sum()
        )
    return fmean(scores)


def measure_implicit_ndcg(model_class: type, training: pd.DataFrame, test: pd.DataFrame) -> float:
    def fit_and_measure(values: np.ndarray) -> float:
        matrix = sparse.csr_matrix((values, (training.user_id, training.item_id)))
        model = model_class()
        model.fit(matrix, show_progress=False)
        return compute_ndcg(model, matrix, training, test)

    ratings = training.rating.to_numpy(float)
    inputs = [ratings] if (ratings == 1).all() else [ratings, np.ones(len(ratings))]
    with warnings.catch_warnings(action="ignore"):  # about implicit's sparse format conversions
        return max(map(fit_and_measure, inputs))


def measure_surprise_rmse(
    model: surprise.AlgoBase, training: pd.DataFrame, test: pd.DataFrame
) -> float:
    reader = surprise.Reader(rating_scale=(training.rating.min(), training.rating.max()))
    model.fit(surprise.Dataset.load_from_df(training, reader).build_full_trainset())
    predictions = model.test(list(test.itertuples(index=False, name=None)))
    return float(surprise.accuracy.rmse(predictions, verbose=False))


def main(data: str, name: str, seed: str) -> None:
    parts = split_ratings(ratings := read_ratings(Path(data), name), int(seed))
    measures = {
        f"NDCG@10 implicit {model_class.__name__}": measure_implicit_ndcg(model_class, *parts)
        for model_class in RECOMMENDERS
    }
    if ratings.rating.nunique() > 1:
        peer = surprise.KNNBaseline(verbose=False)
        measures["RMSE Surprise KNNBaseline"] = measure_surprise_rmse(peer, *parts)
    print(json.dumps(measures))


if __name__ == "__main__":
    main(*sys.argv[1:])
