"""Stores the peers' results as references for the tests: `make answers`."""

from pathlib import Path

import numpy as np
import surprise
from implicit.nearest_neighbours import BM25Recommender
from scipy import sparse

from benchmarks.peers.quality import RECOMMENDERS, measure_implicit_ndcg, measure_surprise_rmse
from benchmarks.splits import DATA, read_item_subset, read_ratings, read_user_subset, split_ratings

OUTPUT_PATH = Path(__file__).parents[2] / "tests" / "answers" / "peers.npz"


def compute_similarities() -> dict[str, np.ndarray]:
    """Return each peer's user-by-user similarity matrix for a subset of the users."""
    frame = read_user_subset(DATA)
    reader = surprise.Reader(rating_scale=(0.5, 5))
    training = surprise.Dataset.load_from_df(frame, reader).build_full_trainset()
    results = {}
    for name in ("msd", "pearson", "cosine", "pearson_baseline"):
        model = surprise.KNNBaseline(sim_options={"name": name}, verbose=False)
        results[f"surprise {name}"] = model.fit(training).sim
    matrix = frame.pivot(index="item_id", columns="user_id", values="rating").fillna(0)
    model = BM25Recommender(K=120, K1=1.2, B=0.75)
    model.fit(sparse.csr_matrix(matrix.to_numpy()), show_progress=False)  # it compares columns
    return results | {"implicit bm25": model.similarity.toarray()}


def compute_quality_measures() -> dict[str, float]:
    """Return the RMSE of Surprise's models and the NDCG of implicit's, by name."""
    results, parts = {}, split_ratings(read_item_subset(DATA), seed=7)
    for model_class, by, metric in (
        (surprise.KNNBasic, "users", "msd"),
        (surprise.KNNWithMeans, "users", "pearson"),
        (surprise.KNNBaseline, "items", "pearson_baseline"),
    ):
        model = model_class(
            sim_options={"name": metric, "user_based": by == "users"}, verbose=False
        )
        results[f"rmse {model_class.__name__}"] = measure_surprise_rmse(model, *parts)
    parts = split_ratings(read_ratings(DATA, "groceries"), seed=104)
    return results | {
        f"ndcg {model_class.__name__}": measure_implicit_ndcg(model_class, *parts)
        for model_class in RECOMMENDERS
    }


if __name__ == "__main__":
    np.savez_compressed(OUTPUT_PATH, **compute_similarities(), **compute_quality_measures())
