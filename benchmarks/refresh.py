"""Time refreshes of a table of the top 20 items by cosine, beside a rebuild by similaripy."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import sqlsim
import sqlsim.api.jobs  # so that no import is timed
from benchmarks import datasets
from benchmarks.__main__ import HEADER, are_results_equal, format_measurement
from benchmarks.measuring import (
    CHECKSUM_SQL,
    THREADS,
    K,
    Measurement,
    connect_driver,
    measure_in_subprocess,
    measure_time,
)
from tests.servers.launch import start_postgresql
from tests.support import configure_planner

ENGINES = ("DuckDB", "SQLite", "PostgreSQL")
POSTGRESQL_SETTINGS = ("shared_buffers = 512MB", "work_mem = 64MB")
PEER_TABLE = "peer_result"
# A pseudo-random order of the ratings that every engine computes alike.
SAMPLE_SQL = """
    SELECT user_id, item_id FROM sqlsim_ratings
    ORDER BY (user_id * 1103515245 + item_id * 214013) % 1000003, 1, 2 LIMIT {count}"""


class Comparison(NamedTuple):
    workload: str
    data_label: str
    measurement: Measurement
    peer_name: str
    peer: Measurement
    target_speedup: float
    reference: Measurement | None = None  # whose result must match, if not the peer's


def connect_database(target: str) -> Any:
    """Open an autocommit driver connection to a file or a PostgreSQL URL."""
    if not target.startswith("postgresql"):
        return connect_driver(target)
    import psycopg

    return psycopg.connect(target, autocommit=True)


def fetch_checksums(target: str, table: str = "result") -> list[float]:
    with closing(connect_database(target)) as connection:
        return [
            total
            for (total,) in connection.execute(CHECKSUM_SQL.replace("result", table)).fetchall()
        ]


def measure_build(target: str, **planner_overrides: float) -> list[float]:
    with measure_time(), sqlsim.connect(target, threads=THREADS) as db:
        configure_planner(db, **planner_overrides).items.materialize("result", "cosine", K)  # type: ignore[no-untyped-call]
    return fetch_checksums(target)


def measure_refresh(target: str) -> list[float]:
    with measure_time(), sqlsim.connect(target, threads=THREADS) as db:
        db.refresh()
    return fetch_checksums(target)


def measure_row_store_peer(target: str) -> list[float]:
    """Time similaripy from reading SQLite or PostgreSQL to replacing the rows of a keyed table."""
    import numpy as np
    import pandas as pd
    from scipy import sparse
    from similaripy import cosine

    with measure_time(), closing(connect_database(target)) as connection:
        rows = connection.execute("SELECT user_id, item_id, rating FROM sqlsim_ratings").fetchall()
        user_ids, item_ids, ratings = np.fromiter(chain.from_iterable(rows), float).reshape(-1, 3).T
        (users, _), (items, ids) = (
            pd.factorize(user_ids),
            pd.factorize(item_ids.astype(int), sort=True),
        )
        matrix = sparse.csr_matrix((ratings.astype(np.float32), (items, users)))
        pairs = cosine(matrix, k=K + 1, verbose=False, num_threads=THREADS).tocoo()
        frame = pd.DataFrame(
            {"id": ids[pairs.row], "neighbor_id": ids[pairs.col], "score": pairs.data}
        )
        frame = frame[(pairs.row != pairs.col) & (pairs.data > 0)].sort_values(
            ["id", "score"], ascending=[True, False]
        )
        frame["rank"] = frame.groupby("id").cumcount() + 1
        replace_peer_rows(connection, frame[frame["rank"] <= K].itertuples(index=False, name=None))
    return fetch_checksums(target, PEER_TABLE)


def replace_peer_rows(connection: Any, rows: Iterator[tuple[Any, ...]]) -> None:
    """Write `rows` in one transaction, by the fastest method, into a table keyed like ours."""
    is_sqlite = hasattr(connection, "backup")
    connection.execute("BEGIN")
    connection.execute(f"DROP TABLE IF EXISTS {PEER_TABLE}")
    connection.execute(f"""
        CREATE TABLE {PEER_TABLE} (
            id BIGINT, neighbor_id BIGINT, score DOUBLE PRECISION, rank BIGINT,
            PRIMARY KEY (id, rank)
        ) {"WITHOUT ROWID" if is_sqlite else ""}""")
    if is_sqlite:
        connection.executemany(f"INSERT INTO {PEER_TABLE} VALUES (?, ?, ?, ?)", rows)
    else:
        with connection.cursor().copy(f"COPY {PEER_TABLE} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    connection.execute("COMMIT")


def change_ratings(target: str, count: int) -> None:
    """Give `count` pseudo-random ratings another value."""
    with closing(connect_database(target)) as connection:
        connection.execute(f"""
            UPDATE sqlsim_ratings SET rating = 1 + CAST(rating AS INTEGER) % 5
            WHERE (user_id, item_id) IN ({SAMPLE_SQL.format(count=count)})""")


def insert_events(target: str, count: int) -> None:
    """Insert up to `count` ratings, whose users and items are drawn by their activity."""
    with closing(connect_database(target)) as connection:
        pairs = connection.execute(SAMPLE_SQL.format(count=count)).fetchall()
        user_ids, item_ids = zip(*pairs, strict=True)
        connection.execute(
            "INSERT OR IGNORE INTO sqlsim_ratings SELECT DISTINCT unnest(?), unnest(?), 3, NULL",
            [user_ids, item_ids[::-1]],
        )


def run_step(function_name: str, target: str | Path, **options: Any) -> Measurement:
    return measure_in_subprocess(function_name, target, options)  # type: ignore[arg-type]


def measure_peer(target: str) -> Measurement:
    """Time similaripy's rebuild. On DuckDB it replaces `result`, so it runs on a copy."""
    if not target.endswith(".duckdb"):
        return run_step("refresh.measure_row_store_peer", target)
    copy = shutil.copy(target, Path(target).with_stem("peer"))
    return run_step("libraries.measure_similaripy", copy)


def compare_refreshes(
    dataset: str, engine: str, directory: Path, seed: int
) -> Iterator[Comparison]:
    """Build a table of `dataset` on `engine`, and time its refreshes after each kind of change."""
    label, is_large = f"{dataset}, {engine}", dataset.startswith("large")
    with ExitStack() as stack:
        if engine == "PostgreSQL":
            url = stack.enter_context(start_postgresql(*POSTGRESQL_SETTINGS))
            target = url.render_as_string(hide_password=False)
            with sqlsim.connect(target) as db:
                db.load(datasets.prepare_parquet(dataset, seed))
        else:
            path = datasets.prepare_database(dataset, engine.lower(), seed)
            target = str(shutil.copy(path, directory / f"run{path.suffix}"))
        build = run_step("refresh.measure_build", target)
        if engine == "PostgreSQL":  # as autovacuum would have by the time of a scheduled refresh
            with closing(connect_database(target)) as connection:
                connection.execute("VACUUM ANALYZE")
        change_ratings(target, 100)
        changed, unchanged = (run_step("refresh.measure_refresh", target) for _ in range(2))
        peer = measure_peer(target)
        yield Comparison("100 changes", label, changed, "similaripy", peer, 3 if is_large else 4)
        yield Comparison("no change", label, unchanged, "similaripy", peer, 20 if is_large else 5)
        for count, speedup in (
            ((1_000, 4), (30_000, 1)) if engine == "DuckDB" and not is_large else ()
        ):
            insert_events(target, count)
            refresh = run_step("refresh.measure_refresh", target)
            workload = f"{count:,} new events"
            yield Comparison(
                workload, label, refresh, "a full build", build, speedup, measure_peer(target)
            )


def compare_small_builds(directory: Path, seed: int) -> Iterator[Comparison]:
    """Time a build on 1,000 ratings against plain SQL, and one on MovieLens against no lanes."""

    def measure_median(function_name: str, dataset: str, **options: Any) -> Measurement:
        path = datasets.prepare_database(dataset, "duckdb", seed)
        runs = [
            run_step(function_name, shutil.copy(path, directory / "small.duckdb"), **options)
            for _ in range(3)
        ]
        return sorted(runs)[1]

    dataset = "dense-1m x0.001"
    build = measure_median("refresh.measure_build", dataset)
    plain_sql = measure_median("by_hand.measure_build", dataset, metric="cosine")
    yield Comparison("a build", "1,000 ratings, DuckDB", build, "plain SQL", plain_sql, 0.5)
    dataset = "movielens-small"
    if message := datasets.describe_missing_data(dataset):
        print(f"Skipped {dataset}. {message}", file=sys.stderr)
        return
    build = measure_median("refresh.measure_build", dataset)
    without_lanes = measure_median("refresh.measure_build", dataset, lane_words_per_row=0)
    yield Comparison("a build", f"{dataset}, DuckDB", build, "lanes off", without_lanes, 1)


def print_comparison(comparison: Comparison) -> bool:
    """Print one row of the table, and return whether the two results agree."""
    workload, data_label, measurement, peer_name, peer, target_speedup, reference = comparison
    speedup = peer.seconds / measurement.seconds
    verdict = f"{target_speedup:g}× {'met' if speedup >= target_speedup else '**missed**'}"
    are_equal = are_results_equal(measurement, reference or peer, 1e-4)
    duration, peer_duration = (format_measurement(run, False) for run in (measurement, peer))
    cells = [workload, data_label, duration, peer_name, peer_duration, f"{speedup:.2f}×", verdict]
    print(f"| {' | '.join(cells)}{'' if are_equal else '; **RESULTS DIFFER**'} |", flush=True)
    return are_equal


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refresh", description=__doc__)
    parser.add_argument("--large", action="store_true", help="run only large-20m, on DuckDB")
    parser.add_argument("--quick", action="store_true", help="use a hundredth of the ratings")
    parser.add_argument("--only", choices=[*ENGINES, "builds"], help="run one group of rows")
    parser.add_argument("--seed", type=int, default=7)
    arguments = parser.parse_args()
    dataset = ("large-20m" if arguments.large else "sparse-3m") + " x0.01" * arguments.quick
    default_groups = ["DuckDB"] if arguments.large else [*ENGINES, "builds"]

    print(HEADER)
    agreements = []
    with tempfile.TemporaryDirectory() as directory:
        for group in [arguments.only] if arguments.only else default_groups:
            if group == "builds":
                comparisons = compare_small_builds(Path(directory), arguments.seed)
            else:
                comparisons = compare_refreshes(dataset, group, Path(directory), arguments.seed)
            agreements += map(print_comparison, comparisons)
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
