"""Reads the public data sets as frames, and splits them identically for sqlsim and its peers."""

import csv
from pathlib import Path

import duckdb
import pandas as pd

DATA = Path(__file__).parent.parent.parent / "shared" / "data"
COLUMNS = ["user_id", "item_id", "rating"]
ID_COLUMNS = COLUMNS[:2]
K = 10
TEST_FRACTION = 0.2
TEMPORAL_DATASETS = ("movietweetings", "online-retail")  # split by time in the tuned comparison


def _read_baskets(directory: Path) -> pd.DataFrame:
    with (directory / "groceries.csv").open(newline="") as file:
        baskets = enumerate(csv.reader(file))
        rows = [(index, item, 1.0) for index, items in baskets for item in items if item]
    return pd.DataFrame(rows).drop_duplicates()


def _read_orders(directory: Path) -> pd.DataFrame:
    """Read the order lines of registered customers, with rating 1 and the time in seconds."""
    lines = duckdb.read_parquet(str(directory / "order_lines.parquet")).df()
    lines = lines.dropna(subset="customer_id")
    seconds = lines.ordered_at.dt.as_unit("s").astype("int64")
    return lines[["customer_id", "sku"]].assign(rating=1.0, time=seconds)


READERS = {
    "movielens-small": lambda directory: pd.read_csv(directory / "ratings.csv"),
    "movietweetings": lambda directory: pd.read_csv(
        directory / "ratings.dat", sep="::", header=None, engine="python"
    ),
    "online-retail": _read_orders,
    "groceries": _read_baskets,
}


def read_events(data: Path, name: str) -> pd.DataFrame:
    """Read `COLUMNS` and any `time`, with ids that are also the indexes of a matrix."""
    frame = READERS[name](data / name)
    frame = frame.set_axis([*COLUMNS, "time"][: frame.shape[1]], axis=1)
    return frame.assign(**{id: pd.factorize(frame[id], sort=True)[0] for id in ID_COLUMNS})


def read_ratings(data: Path, name: str) -> pd.DataFrame:
    """Read `COLUMNS`, with one row for each (user, item)."""
    return read_events(data, name)[COLUMNS].drop_duplicates(ID_COLUMNS)


def split_ratings(ratings: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split `ratings` at random into (training, test)."""
    test = ratings.sample(frac=TEST_FRACTION, random_state=seed)
    return ratings.drop(test.index), test


def split_events(events: pd.DataFrame, name: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split `events` into (training, test), by time if `name` is in `TEMPORAL_DATASETS`.

    The test part keeps only the items that are new to their user.
    """
    if name not in TEMPORAL_DATASETS:
        return split_ratings(events, seed)
    is_later = events.time >= events.time.quantile(1 - TEST_FRACTION)
    is_first = ~events.sort_values("time", kind="stable").duplicated(ID_COLUMNS).sort_index()
    return events[~is_later], events[is_later & is_first]


def read_user_subset(data: Path) -> pd.DataFrame:
    """Read MovieLens's first 120 users, few enough to compare every pair."""
    return read_ratings(data, "movielens-small").query("user_id < 120")


def read_item_subset(data: Path) -> pd.DataFrame:
    """Read a fifth of MovieLens's items, which keeps Surprise's dense matrices small."""
    return read_ratings(data, "movielens-small").query("item_id % 5 == 0")
