"""Tunes ALS, EASE and recent popularity, and writes their lists as (peer, user_id, item_id, rank).

As in `tune`, the training part is split again to choose the settings, and the trend factor is
tried on the best three. The arguments are DIRECTORY, DATASET, SEED and OUTPUT_CSV.
"""

import heapq
import sys
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.ease import compute_ease_scores
from benchmarks.splits import ID_COLUMNS, K, read_events, split_events

type Settings = tuple[float, ...]
type Trend = tuple[float, float] | None  # (half-life in days, power)

SECONDS_PER_DAY = 86400
SURVIVOR_COUNT = 3
TRENDS: list[Trend] = [None, *product((2, 7, 14, 30, 90), (0.5, 1, 2))]
DISCOUNTS = 1 / np.log2(np.arange(2, K + 2))


class Fold:
    """A binary training matrix, and the test items of the users who are in both parts."""

    def __init__(self, training: pd.DataFrame, test: pd.DataFrame) -> None:
        self.pairs = training.groupby(ID_COLUMNS, as_index=False).max()
        self.item_indexes, self.item_ids = pd.factorize(self.pairs.item_id, sort=True)
        user_indexes, user_ids = pd.factorize(self.pairs.user_id, sort=True)
        ones = np.ones(len(self.pairs), np.float32)
        self.matrix = sparse.csr_matrix((ones, (user_indexes, self.item_indexes)))
        self.relevant = test[test.user_id.isin(user_ids)].groupby("user_id").item_id.agg(set)
        self.users = user_ids.get_indexer(self.relevant.index)

    def count_recent_users(self, half_life: float) -> np.ndarray:
        """Count each item's users, halving a user for every `half_life` days of age."""
        ages = (self.pairs.time.max() - self.pairs.time) / SECONDS_PER_DAY
        return np.bincount(self.item_indexes, 0.5 ** (ages / half_life))

    def select_top_items(self, scores: np.ndarray, trend: Trend = None) -> np.ndarray:
        """Return each user's K best unrated item ids, after applying sqlsim's `trend` factor."""
        factors = np.ones(len(self.item_ids))
        if trend is not None:
            half_life, power = trend
            user_counts = np.bincount(self.item_indexes)
            factors = ((self.count_recent_users(half_life) + 0.5) / (user_counts + 5)) ** power
        losses = np.multiply(scores, -factors, dtype=np.float32, order="C")
        losses[self.matrix[self.users].nonzero()] = np.inf
        top = np.argpartition(losses, K)[:, :K]
        order = np.take_along_axis(losses, top, 1).argsort()
        return self.item_ids.to_numpy()[np.take_along_axis(top, order, 1)]

    def compute_ndcg(self, scores: np.ndarray, trend: Trend = None) -> float:
        lists = self.select_top_items(scores, trend).tolist()
        user_scores = [
            DISCOUNTS @ [item in relevant for item in items] / DISCOUNTS[: len(relevant)].sum()
            for items, relevant in zip(lists, self.relevant, strict=True)
        ]
        return float(np.mean(user_scores))


def score_by_als(fold: Fold, factors: int, regularization: float, alpha: float) -> np.ndarray:
    model = AlternatingLeastSquares(factors, regularization, alpha, random_state=0, num_threads=1)
    model.fit(fold.matrix, show_progress=False)
    return model.user_factors[fold.users] @ model.item_factors.T


def score_by_ease(fold: Fold, regularization: float) -> np.ndarray:
    return compute_ease_scores(fold.matrix, fold.users, regularization)


def score_by_recent_popularity(fold: Fold, half_life: float) -> np.ndarray:
    shape = len(fold.users), len(fold.item_ids)
    return np.broadcast_to(fold.count_recent_users(half_life), shape)


ALS_WEIGHTS = ((1, 1), (10, 1), (10, 3), (50, 3), (100, 10))  # (regularization, alpha)
PEERS: dict[str, tuple[Callable[..., np.ndarray], list[Settings]]] = {
    "ALS": (score_by_als, [(size, *pair) for size, pair in product((4, 16, 32, 64), ALS_WEIGHTS)]),
    "EASE": (score_by_ease, [(value,) for value in (30, 100, 200, 400, 1000, 3000, 10_000)]),
    "recent popularity": (
        score_by_recent_popularity,
        [(days,) for days in (1, 2, 4, 7, 14, 30, 60, 120, 365, 1000, np.inf)],
    ),
}


def tune_peer(name: str, validation: Fold, final: Fold) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (row name, lists) for the peer `name`: as it comes and, given times, with a trend."""
    compute_scores, grid = PEERS[name]
    trials = ((settings, compute_scores(validation, *settings)) for settings in grid)
    survivors = heapq.nlargest(
        SURVIVOR_COUNT, trials, key=lambda trial: validation.compute_ndcg(trial[1])
    )
    settings = survivors[0][0]
    scores = compute_scores(final, *settings)
    yield f"{name} {settings}", final.select_top_items(scores)
    if "time" in final.pairs:
        (trend_settings, _), trend = max(
            product(survivors, TRENDS),
            key=lambda pair: validation.compute_ndcg(pair[0][1], pair[1]),
        )
        if trend_settings != settings:
            scores = compute_scores(final, *trend_settings)
        yield f"{name} {trend_settings} with trend {trend}", final.select_top_items(scores, trend)


def main(data: str, dataset: str, seed: str, output_path: str) -> None:
    training, test = split_events(read_events(Path(data), dataset), dataset, int(seed))
    validation, final = Fold(*split_events(training, dataset, seed=0)), Fold(training, test)
    names = [name for name in PEERS if "time" in training or name != "recent popularity"]
    columns = {
        "user_id": final.relevant.index.repeat(K),
        "rank": np.tile(np.arange(1, K + 1), len(final.users)),
    }
    with threadpool_limits(1, "blas"):  # as implicit requires
        frames = [
            pd.DataFrame({"peer": row_name, "item_id": lists.ravel(), **columns})
            for name in names
            for row_name, lists in tune_peer(name, validation, final)
        ]
    pd.concat(frames)[["peer", *ID_COLUMNS, "rank"]].to_csv(output_path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
