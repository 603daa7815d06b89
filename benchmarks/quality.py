"""Measures the quality of `recommend` and `predict` beside peers. Nothing is timed.

    make quality ARGS="[DATASET]... [--data DIRECTORY] [--seeds N...] [--tuned]"

Every test row is relevant. NDCG@10 is the mean over the users with rows in both parts, ranking all
their unrated items. Without --tuned, a random 20% is held out, every model keeps its defaults, and
implicit's get the better of ratings and binary input. With --tuned, every side is tuned on the
training part, and `evaluate` scores the peers' lists, which are cached in benchmarks/data.
"""

import argparse
import hashlib
import json
import subprocess
from pathlib import Path

import duckdb
import pandas as pd

import sqlsim
from benchmarks import ROOT, peers
from benchmarks.datasets import CACHE_DIRECTORY
from benchmarks.splits import (
    DATA,
    READERS,
    TEMPORAL_DATASETS,
    K,
    read_events,
    read_ratings,
    split_events,
    split_ratings,
)

SEEDS = (101, 102, 103)  # the defaults were chosen on others
PEER_SOURCES = ("peers/tuned.py", "ease.py", "splits.py")  # a change invalidates the cached lists


def fetch_peer_lists(data: Path, name: str, seed: int) -> dict[str, pd.DataFrame]:
    """Return each tuned peer's (user_id, item_id, rank), computing them unless they are cached."""
    sources = b"".join((ROOT / "benchmarks" / source).read_bytes() for source in PEER_SOURCES)
    path = CACHE_DIRECTORY / f"lists {name} {seed} {hashlib.sha256(sources).hexdigest()[:8]}.csv"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        partial_path = path.with_suffix(".partial")
        arguments = data, name, str(seed), partial_path
        subprocess.run([peers.PYTHON, "-m", "benchmarks.peers.tuned", *arguments], check=True)
        partial_path.rename(path)
    groups = pd.read_csv(path).groupby("peer", sort=False)
    return {str(peer): rows.drop(columns="peer") for peer, rows in groups}


def measure_tuned(data: Path, name: str, seed: int) -> pd.DataFrame:
    """Return the NDCG intervals of `tune`'s choice, the tuned peers and the baselines."""
    training, test = split_events(read_events(data, name), name, seed)
    connection = duckdb.connect()
    connection.from_df(training).create("events")
    with sqlsim.connect(connection, table="events") as db:
        best = db.tune(k=K, test=test).best
        lists = fetch_peer_lists(data, name, seed)
        result = db.evaluate(best, K, test=test, lists=lists, only="recommend")
    return result.intervals.to_pandas().query("measure == 'ndcg'").drop(columns="measure")


def measure_defaults(data: Path, name: str, seed: int) -> dict[str, float]:
    """Return the NDCG and any RMSE of sqlsim's and the peers' default settings, by row name."""
    ratings = read_ratings(data, name)
    training, test = split_ratings(ratings, seed)
    has_ratings = ratings.rating.nunique() > 1
    with sqlsim.connect() as db:
        db.load(training)
        default, popularity, *_ = db.evaluate(
            k=K, test=test, only=None if has_ratings else "recommend"
        )
    measures = {"NDCG@10 sqlsim": default.ndcg, "NDCG@10 popularity": popularity.ndcg}
    if has_ratings:
        measures["RMSE sqlsim"] = default.rmse
    command = [peers.PYTHON, "-m", "benchmarks.peers.quality", data, name, str(seed)]
    return measures | json.loads(subprocess.check_output(command))


def print_table(title: str, table: pd.DataFrame) -> None:
    print(f"{title}\n{table.round(4).to_string()}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="DATASET", help=", ".join(READERS))
    parser.add_argument("--data", type=Path, default=DATA, help="has a directory for each dataset")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="of the random splits")
    parser.add_argument("--tuned", action="store_true", help="tune every side first")
    arguments = parser.parse_args()
    data, seeds = arguments.data, arguments.seeds
    for name in arguments.names or READERS:
        if name not in READERS or not (data / name).is_dir():
            parser.error(f"{data} has no dataset {name!r}. Check --data and the name.")
        if not arguments.tuned:
            table = pd.DataFrame(
                {f"seed {seed}": measure_defaults(data, name, seed) for seed in seeds}
            )
            print_table(name, table.assign(mean=table.mean(axis=1)))
        elif name in TEMPORAL_DATASETS:
            print_table(f"{name}, latest fifth", measure_tuned(data, name, seed=0))
        else:
            for seed in seeds:
                print_table(f"{name}, seed {seed}", measure_tuned(data, name, seed))


if __name__ == "__main__":
    main()
