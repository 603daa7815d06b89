"""Time a table-to-table build of every item's top 20 by cosine, in PostgreSQL and on Spark."""

import argparse
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import duckdb

import sqlsim
import sqlsim.api.jobs  # imported here so that the import is not timed
from benchmarks import by_hand, datasets
from benchmarks.__main__ import HEADER, are_results_equal, format_measurement
from benchmarks.measuring import CHECKSUM_SQL, THREADS, K, measure_in_subprocess, measure_time
from tests.servers.launch import start_postgresql, start_spark

# Enough memory for the plain query, which would otherwise spill its groups to disk.
POSTGRESQL_SETTINGS = ("shared_buffers = 512MB", "work_mem = 1GB")
SPARK_SETTINGS = {"spark.driver.memory": "6g"}


def measure_postgresql(path: str, use_sqlsim: bool) -> list[float]:
    import psycopg

    with start_postgresql(*POSTGRESQL_SETTINGS) as server:
        url = server.render_as_string(hide_password=False)
        with sqlsim.connect(url) as db:
            db.load(path)
        with closing(psycopg.connect(url, autocommit=True)) as connection:
            connection.execute("VACUUM ANALYZE")
            connection.execute("CHECKPOINT")
            with measure_time():
                if use_sqlsim:
                    with sqlsim.connect(url, threads=THREADS) as db:
                        db.items.materialize("result", "cosine", K)
                else:
                    connection.execute(by_hand.build_top_k_sql("cosine"))
            return [total for (total,) in connection.execute(CHECKSUM_SQL)]


def measure_spark(path: str, use_sqlsim: bool) -> list[float]:
    with start_spark(f"local[{THREADS}]", SPARK_SETTINGS) as spark:
        spark.read.parquet(path).repartition(THREADS).write.saveAsTable("ratings")
        with measure_time():
            (_build_with_sqlsim if use_sqlsim else _build_with_mllib)(spark)
        return [total for (total,) in spark.sql(CHECKSUM_SQL).collect()]


def _build_with_sqlsim(spark: Any) -> None:
    # MLlib also assumes that there are no duplicate pairs.
    with sqlsim.connect(spark, table="ratings", duplicates="none") as db:
        db.items.materialize("result", "cosine", K)


def _build_with_mllib(spark: Any) -> None:
    """Build `result` with MLlib. Only the user vectors pass through Python, not the scores."""
    from pyspark.mllib.common import callMLlibFunc
    from pyspark.mllib.linalg import Vectors
    from pyspark.mllib.linalg.distributed import RowMatrix

    (width,) = spark.sql("SELECT max(item_id) + 1 FROM ratings").first()
    users = spark.sql("""
        SELECT /*+ REPARTITION(8) */ map_from_entries(collect_list((item_id, rating))) AS rated
        FROM ratings GROUP BY user_id""")
    vectors = users.rdd.map(lambda row: Vectors.sparse(width, row.rated)).cache()
    upper = RowMatrix(vectors, numCols=width).columnSimilarities()
    entries = callMLlibFunc("getMatrixEntries", upper._java_matrix_wrapper._java_model)
    entries.createOrReplaceTempView("upper")
    spark.sql(f"""
        SELECT * FROM (
            SELECT *, row_number() OVER (PARTITION BY id ORDER BY score DESC, neighbor_id) AS rank
            FROM (SELECT stack(2, i, j, j, i) AS (id, neighbor_id), value AS score FROM upper))
        WHERE rank <= {K}""").write.saveAsTable("result")


# By engine: (benchmark function, peer name, target speedup).
CASES: dict[str, tuple[Callable[[str, bool], list[float]], str, int]] = {
    "PostgreSQL": (measure_postgresql, "plain SQL", 10),
    "Spark": (measure_spark, "MLlib", 1),
}


def count_joined_rows(path: Path) -> int:
    """Return the size of the full self-join: the sum of the users' squared rating counts."""
    counts = duckdb.read_parquet(str(path)).aggregate("count(*) AS n", "user_id")
    return int(counts.sum("n * n").fetchall()[0][0])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.servers", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use a thousandth of the data")
    parser.add_argument("--only", choices=CASES, help="run only this engine")
    parser.add_argument("--seed", type=int, default=7, help="the seed of the synthetic dataset")
    arguments = parser.parse_args()
    data = "dense-1m x0.001" if arguments.quick else "dense-1m"
    path = datasets.prepare_parquet(data, arguments.seed)

    print(HEADER)
    seconds, mismatch_count = {}, 0
    for engine in [arguments.only] if arguments.only else CASES:
        function, peer_name, target = CASES[engine]
        sqlsim_measurement, peer = (
            measure_in_subprocess(f"servers.{function.__name__}", path, {"use_sqlsim": use_sqlsim})
            for use_sqlsim in (True, False)
        )
        speedup, seconds[engine] = (
            peer.seconds / sqlsim_measurement.seconds,
            sqlsim_measurement.seconds,
        )
        verdict = f"{target}× {'met' if speedup >= target else '**missed**'}"
        cells = [
            format_measurement(sqlsim_measurement, False),
            peer_name,
            format_measurement(peer, False),
            f"{speedup:.2f}×",
            verdict,
        ]
        print(f"| {' | '.join(['cosine', f'{data}, {engine}', *cells])} |", flush=True)
        if not are_results_equal(sqlsim_measurement, peer, 1e-7):
            print(f"{peer_name} and sqlsim DISAGREE on {engine}", file=sys.stderr)
            mismatch_count += 1
    if "Spark" in seconds:
        joined_row_count = count_joined_rows(path)
        nanoseconds_per_row = seconds["Spark"] * THREADS / joined_row_count * 1e9
        print(
            f"\nSpark: {joined_row_count:,} joined rows, "
            f"at {nanoseconds_per_row:,.0f} ns of one core each."
        )
    return min(mismatch_count, 1)


if __name__ == "__main__":
    sys.exit(main())
