"""Timed events with duplicates, and reference implementations of the splits and of NDCG."""

import math
import random
from statistics import fmean

import pandas as pd

TIMED_COLUMNS = "user_id BIGINT, item_id BIGINT, rating DOUBLE, time BIGINT"
COLUMNS = ["user_id", "item_id", "rating", "time"]
START = 1_700_000_000
AGGREGATES = {"last": "last", "mean": "mean", "sum": "sum", "max": "max"}


def generate_events(count=200):
    generator = random.Random(0)
    rows = [
        (
            generator.randrange(8),
            int(20 * generator.random() ** 2),
            float(generator.randint(1, 5)),
            START + 60 * index,
        )
        for index in range(count)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def get_rows(frame):
    return list(frame.itertuples(index=False, name=None))


def split_events(events, split):
    """Split time-ordered `events` into (training, test) with the default test_size."""
    groups = events.groupby("user_id" if split == "user_time" else lambda _: 0)
    test_counts = (groups["time"].transform("size") * 0.2 + 0.5).astype(int)
    is_test = groups.cumcount(ascending=False) < test_counts
    return events[~is_test], events[is_test]


def merge_events(events, duplicates):
    pairs = events.groupby(["user_id", "item_id"], as_index=False)
    return pairs.agg({"rating": AGGREGATES[duplicates], "time": "max"})


def compute_ndcg(db, training, test, k, **options):
    scores = []
    for user, items in test[test.user_id.isin(training.user_id)].groupby("user_id").item_id:
        relevant, rows = set(items), db.recommend(user, k, **options)
        gain = sum(1 / math.log2(rank + 2) for rank, row in enumerate(rows) if row.id in relevant)
        scores.append(gain / sum(1 / math.log2(rank + 2) for rank in range(min(k, len(relevant)))))
    return fmean(scores)
