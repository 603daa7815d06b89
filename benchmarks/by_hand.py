"""Baselines in hand-written SQL on the database driver, without sqlsim."""

import csv
from contextlib import closing
from pathlib import Path

from benchmarks.measuring import (
    K,
    connect_driver,
    fetch_checksums,
    fetch_rating_totals,
    measure_time,
    measure_warm_calls,
    sample_ids,
)

SUMS = {
    "cosine": "sum(a.rating * b.rating) AS xy",
    "tanimoto": "sum(a.rating * b.rating) AS xy",
    "jaccard": "NULL AS unused",
    "euclidean": "sum((a.rating - b.rating) * (a.rating - b.rating)) AS dd",
    "pearson": "sum(a.rating) AS x, sum(b.rating) AS y, sum(a.rating * a.rating) AS xx, "
    "sum(b.rating * b.rating) AS yy, sum(a.rating * b.rating) AS xy",
}
SCORES = {
    "cosine": "xy / sqrt(p.total * q.total)",
    "tanimoto": "xy / (p.total + q.total - xy)",
    "jaccard": "1.0 * n / (p.total + q.total - n)",
    "euclidean": "1 / (1 + dd)",
    "pearson": "CASE WHEN n * xx - x * x > 1e-9 AND n * yy - y * y > 1e-9 "
    "THEN (n * xy - x * y) / sqrt((n * xx - x * x) * (n * yy - y * y)) END",
}
TOTALS = {
    "cosine": "sum(rating * rating)",
    "tanimoto": "sum(rating * rating)",
    "jaccard": "count(*)",
}


def _build_score_ctes(
    metric: str, side: str, where_clause: str = "", source: str = "sqlsim_ratings"
) -> str:
    """Return the CTEs that end in `scores`. `where_clause` restricts the self-join."""
    entity, feature = ("item_id", "user_id") if side == "items" else ("user_id", "item_id")
    nonzero_filter = "WHERE rating <> 0" if metric in TOTALS else ""
    joins = "JOIN totals p ON p.entity = id JOIN totals q ON q.entity = neighbor_id"
    return f"""
        r AS NOT MATERIALIZED (SELECT * FROM {source} {nonzero_filter}),
        totals AS (SELECT {entity} AS entity, {TOTALS.get(metric, "1")} AS total FROM r GROUP BY 1),
        sums AS (
            SELECT a.{entity} AS id, b.{entity} AS neighbor_id, count(*) AS n, {SUMS[metric]}
            FROM r a JOIN r b ON a.{feature} = b.{feature} AND a.{entity} <> b.{entity}
            {where_clause}
            GROUP BY 1, 2),
        scores AS (
            SELECT id, neighbor_id, {SCORES[metric]} AS score, n
            FROM sums {joins if metric in TOTALS else ""})"""


def build_top_k_sql(metric: str, side: str = "items") -> str:
    return f"""
        CREATE TABLE result AS WITH {_build_score_ctes(metric, side)}
        SELECT * FROM (
            SELECT *, row_number() OVER (
                PARTITION BY id ORDER BY score DESC, n DESC, neighbor_id) AS rank
            FROM scores WHERE score IS NOT NULL) AS ranked
        WHERE rank <= {K}"""


def measure_build(path: str, metric: str, side: str = "items") -> list[float]:
    with measure_time(), closing(connect_driver(path)) as connection:
        connection.execute(build_top_k_sql(metric, side))
    return fetch_checksums(path)


def measure_live_neighbors(
    path: str, metric: str, calls: int, table: str | None = None
) -> list[float]:
    """Time one-item queries. `table` has no key, so its duplicates are averaged first."""
    ids, connection = sample_ids(path, "item_id", calls), connect_driver(path, read_only=True)
    merged_cte = f"""merged AS MATERIALIZED (
        SELECT user_id, item_id, avg(rating) AS rating FROM {table} GROUP BY 1, 2),"""
    scores = _build_score_ctes(
        metric, "items", "WHERE a.item_id = ?", "merged" if table else "sqlsim_ratings"
    )
    query = f"""WITH {merged_cte if table else ""} {scores}
        SELECT neighbor_id, score, n FROM scores WHERE score IS NOT NULL
        ORDER BY score DESC, n DESC, neighbor_id LIMIT {K}"""
    return measure_warm_calls(lambda id: connection.execute(query, [id]).fetchall(), ids)


def copy_without_key(path: str) -> None:
    """Copy the ratings to a table `reviews` that has no key or index."""
    with closing(connect_driver(path)) as connection:
        connection.execute(
            "CREATE TABLE reviews AS SELECT user_id, item_id, rating FROM sqlsim_ratings"
        )


def measure_lookup(path: str) -> list[float]:
    ids, connection = sample_ids(path, "item_id", 2000), connect_driver(path, read_only=True)
    query = "SELECT neighbor_id, score, overlap FROM result WHERE id = ? ORDER BY rank"
    return measure_warm_calls(lambda id: connection.execute(query, [id]).fetchall(), ids)


def measure_recommend(path: str) -> list[float]:
    ids, connection = sample_ids(path, "user_id", 100), connect_driver(path, read_only=True)
    query = """
        WITH rated AS (SELECT item_id, rating FROM sqlsim_ratings WHERE user_id = ?)
        SELECT neighbor_id, sum(score * rating) AS total, count(*) AS support
        FROM rated JOIN result ON id = item_id
        WHERE score > 0 AND neighbor_id NOT IN (SELECT item_id FROM rated)
        GROUP BY neighbor_id ORDER BY total DESC, support DESC, neighbor_id LIMIT 10"""
    return measure_warm_calls(lambda id: connection.execute(query, [id]).fetchall(), ids)


def measure_load(path: str, file: str) -> list[float]:
    table = """CREATE TABLE sqlsim_ratings (
        user_id BIGINT, item_id BIGINT, rating DOUBLE, rated_at TIMESTAMP,
        PRIMARY KEY (user_id, item_id))"""
    with measure_time(), closing(connect_driver(path)) as connection:
        if path.endswith(".duckdb"):
            connection.execute(table)
            connection.execute("INSERT INTO sqlsim_ratings BY NAME FROM read_csv(?)", [file])
        else:
            connection.execute("BEGIN")
            connection.execute(f"{table} WITHOUT ROWID")
            with Path(file).open() as lines:
                rows = csv.reader(lines)
                next(rows)
                connection.executemany("INSERT INTO sqlsim_ratings VALUES (?, ?, ?, NULL)", rows)
            connection.execute("CREATE INDEX by_item ON sqlsim_ratings (item_id, user_id, rating)")
            connection.execute("COMMIT")
    return fetch_rating_totals(path)
