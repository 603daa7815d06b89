"""Times one item's neighbours from a new process, including the imports."""

import compileall
import json
import subprocess
import sys

from benchmarks import ROOT
from benchmarks.measuring import THREADS, K, measure_time, sample_ids

SCIPY_PROGRAM = f"""
import sys, json, duckdb, numpy as np
from scipy import sparse
query = "SELECT item_id, user_id, rating FROM sqlsim_ratings"
connection = duckdb.connect(sys.argv[1], True, dict(threads={THREADS}))
connection.execute("SET enable_progress_bar = false")
items, users, ratings = connection.execute(query).fetchnumpy().values()
matrix, id = sparse.csr_matrix((ratings, (items, users))), int(sys.argv[2])
norms = np.sqrt(np.bincount(items, ratings * ratings))
scores = matrix @ matrix[id].toarray().ravel() / np.maximum(norms * norms[id], 1e-300)
scores[id] = 0
print(json.dumps([dict(score=score) for score in np.sort(scores)[-{K}:]]))
"""
LOOKUP_PROGRAM = """
import sys, json, duckdb
query = "SELECT score FROM result WHERE id = ? ORDER BY rank"
rows = duckdb.connect(sys.argv[1], True).execute(query, [int(sys.argv[2])]).fetchall()
print(json.dumps([dict(score=score) for (score,) in rows]))
"""


def _measure_python_process(*arguments: object) -> list[float]:
    """Time three runs of Python with `arguments`, and return the sum of the printed scores."""
    compileall.compile_dir(ROOT / "sqlsim", quiet=1)  # as an installation does
    for _ in range(3):
        with measure_time():
            output = subprocess.check_output([sys.executable, *map(str, arguments)])
    return [sum(row["score"] for row in json.loads(output))]


def measure_command(path: str) -> list[float]:
    (id,) = sample_ids(path, "item_id", 1)
    options = ["--item", id, "--metric", "cosine", "-k", K, "--threads", THREADS]
    return _measure_python_process("-m", "sqlsim", "neighbors", path, *options, "--format", "json")


def measure_lookup(path: str) -> list[float]:
    options = ["--item", *sample_ids(path, "item_id", 1), "--using", "result", "-k", K]
    return _measure_python_process("-m", "sqlsim", "neighbors", path, *options, "--format", "json")


def measure_lookup_by_hand(path: str) -> list[float]:
    return _measure_python_process("-c", LOOKUP_PROGRAM, path, *sample_ids(path, "item_id", 1))


def measure_scipy(path: str) -> list[float]:
    return _measure_python_process("-c", SCIPY_PROGRAM, path, *sample_ids(path, "item_id", 1))
