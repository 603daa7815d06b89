"""Times the SQL macros on a warm connection, and the same formulas written inline."""

from typing import Any

from benchmarks import ROOT
from benchmarks.measuring import (
    K,
    connect_driver,
    fetch_checksums,
    measure_time,
    measure_warm_calls,
    sample_ids,
)

MACRO_ARGUMENTS = f"'sqlsim_ratings', item_id, user_id, rating, k := {K}"
INLINE_FORMULAS = {
    "cosine": "sum(x * y) / sqrt(sum(x * x) * sum(y * y))",
    "pearson": "corr(x, y)",
    "euclidean": "1 / (1 + sum((x - y) * (x - y)))",
}


def _connect_with_macros(path: str) -> Any:
    return connect_driver(path).execute((ROOT / "queries" / "macros.sql").read_text("utf-8"))


def measure_neighbors(path: str, metric: str, duplicates: str) -> list[float]:
    ids, connection = sample_ids(path, "item_id", 20), _connect_with_macros(path)
    call = f"sqlsim_neighbors_{metric}({MACRO_ARGUMENTS}, duplicates := '{duplicates}', id := {{}})"
    query = f"SELECT neighbor_id, score FROM {call}"
    return measure_warm_calls(lambda id: connection.execute(query.format(id)).fetchall(), ids)


def measure_all_neighbors(path: str, metric: str) -> list[float]:
    with _connect_with_macros(path) as connection, measure_time():
        connection.execute(
            f"CREATE TABLE result AS FROM sqlsim_all_neighbors_{metric}({MACRO_ARGUMENTS})"
        )
    return fetch_checksums(path)


def measure_aggregate(path: str, metric: str, is_inline: bool) -> list[float]:
    """Time a grouped aggregate with the metric's macro, or with its formula if `is_inline`."""
    connection = _connect_with_macros(path)
    formula = INLINE_FORMULAS[metric] if is_inline else f"sqlsim_{metric}(x, y)"
    connection.execute("""CREATE TEMP TABLE pairs AS
        SELECT user_id, rating AS x, 1.0::DOUBLE + (item_id + copy) % 5 AS y
        FROM sqlsim_ratings, range(10) AS copies(copy)""")
    query = f"SELECT 0, sum(s) FROM (SELECT {formula} AS s FROM pairs GROUP BY user_id) WHERE s < 2"
    return measure_warm_calls(lambda _: connection.execute(query).fetchall(), range(7))
