"""Runs one benchmark function in a subprocess, and measures its time and memory.

A benchmark function takes a database path, times its work with `measure_time` or
`measure_warm_calls`, and returns checksums that its peers must reproduce.
"""

import json
import random
import re
import sqlite3
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from benchmarks import peers

K = 20
THREADS = 2
# Each list's positive scores, weighted by rank. The sum does not depend on tie-breaking.
CHECKSUM_SQL = """
    SELECT sum(score / sqrt(rank)) FROM result
    WHERE score > 1e-6 AND neighbor_id IN (SELECT id FROM result) GROUP BY id ORDER BY id"""

_durations: list[float] = []


class Measurement(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory, including imports
    checksums: list[float]


def measure_in_subprocess(function_name: str, path: Path, options: dict[str, Any]) -> Measurement:
    python = peers.PYTHON if function_name.startswith("peers.") else sys.executable
    command = [python, "-m", __name__, function_name, str(path), json.dumps(options)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(f"{function_name} failed:\n{process.stderr}")
    return Measurement(*json.loads(process.stdout.splitlines()[-1]))


@contextmanager
def measure_time() -> Iterator[None]:
    """Record the duration of the block. The process reports the median of its durations."""
    start_time = time.perf_counter()
    yield
    _durations.append(time.perf_counter() - start_time)


def measure_warm_calls(
    request: Callable[[Any], Sequence[Sequence[Any]]], ids: Sequence[Any]
) -> list[float]:
    """Time `request(id)` for each of `ids`, after one warm-up call.

    Return the sum of each call's scores, which are at index 1 of its rows.
    """
    request(ids[0])
    checksums = []
    for id in ids:
        with measure_time():
            rows = request(id)
        checksums.append(sum(row[1] for row in rows))
    return checksums


def connect_driver(path: str, *, read_only: bool = False) -> Any:
    """Connect to `path` with sqlite3 or duckdb, without sqlsim."""
    if path.endswith(".sqlite"):
        return sqlite3.connect(path, isolation_level=None)
    return duckdb.connect(path, read_only, {"threads": THREADS})


def sample_ids(path: str, column: str, count: int) -> list[Any]:
    """Draw `count` ids from `column`, weighted by their rating counts as real requests are."""
    with closing(connect_driver(path, read_only=True)) as connection:
        query = f"SELECT {column}, count(*) FROM sqlsim_ratings GROUP BY 1 ORDER BY 1"
        ids, weights = zip(*connection.execute(query).fetchall(), strict=True)
    return random.Random(0).choices(ids, weights, k=count)


def fetch_checksums(path: str) -> list[float]:
    """Fetch one checksum for each neighbour list of the table `result`."""
    with closing(connect_driver(path, read_only=True)) as connection:
        return [total for (total,) in connection.execute(CHECKSUM_SQL).fetchall()]


def fetch_rating_totals(path: str) -> list[float]:
    """Fetch the row count and a checksum of sqlsim_ratings."""
    with closing(connect_driver(path, read_only=True)) as connection:
        query = "SELECT count(*), sum(rating * (user_id % 7 + item_id % 5)) FROM sqlsim_ratings"
        return list(connection.execute(query).fetchone())


def main(function_name: str, path: str, options: str) -> None:
    module, name = function_name.rsplit(".", 1)
    checksums = getattr(import_module(f"benchmarks.{module}"), name)(path, **json.loads(options))
    peak_kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps([statistics.median(_durations or [0]), int(peak_kilobytes) / 1024, checksums]))


if __name__ == "__main__":
    # The benchmark functions append to `_durations` of the imported module, not of `__main__`.
    import_module("benchmarks.measuring").main(*sys.argv[1:])
