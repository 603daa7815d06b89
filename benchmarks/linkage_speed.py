"""The speed of linkage beside Splink's: `python -m benchmarks.linkage_speed [ROW_COUNT ...]`.

It needs the extra `benchmark`. Each run has its own process, reads a table of generated people in a
DuckDB file, and ends with the groups in Python. The second table is that of a saved model.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import duckdb
lazy import splink
lazy import splink.comparison_library as comparisons

import sqlsim
lazy from benchmarks import linkage, people

ROW_COUNTS = (50_000, 1_000_000)
THREAD_COUNT, MEMORY_LIMIT = 2, "2GB"
FIELDS = ("first_name", "surname", "born", "address", "town", "postcode", "email")
SPLINK_THRESHOLD, OTHER_SPLINK_THRESHOLDS = 0.95, (0.5, 0.99, 0.999, 0.9999)
# The broad rules are a first attempt. The tuned ones keep the pairs few at a million rows.
SPLINK_RULES = {
    "broad": ["first_name surname", "born", "address", "email", "surname postcode"],
    "tuned": [
        "email",
        "born first_name",
        "born surname",
        "born postcode",
        "first_name postcode",
        "first_name address",
        "first_name surname town",
    ],
}
BATCH_ROW_COUNT = 100


def measure_call[Value](call: Callable[[], Value]) -> tuple[Value, list[float]]:
    """Return the value of `call`, and its seconds, its CPU seconds and the process's peak MB."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    value = call()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return value, [time.perf_counter() - start_time, time.process_time() - start_cpu_time, peak]


def compute_f1(path: str, groups: Sequence[Sequence]) -> float:
    with duckdb.connect(path, read_only=True) as connection:
        rows = connection.sql("SELECT person, NULL FROM people ORDER BY id").fetchall()
    return linkage.measure_quality(linkage.Dataset(FIELDS, rows), groups)[2]


def run_sqlsim(path: str) -> list[float]:
    with sqlsim.connect(path, threads=THREAD_COUNT, memory_limit=MEMORY_LIMIT) as db:
        groups, costs = measure_call(lambda: db.records("people", fields=FIELDS).deduplicate())
    return [*costs, *[compute_f1(path, groups)] * 2]


def run_splink(path: str, rules: str) -> list[float]:
    """Follow the steps of Splink's tutorial, with the blocking rules named `rules`.

    Splink assumes independent comparisons, so of the three address columns it gets only the
    street address: with all three, it merges households. Other thresholds are tried untimed.
    """
    block_on = splink.block_on
    config = {
        "threads": THREAD_COUNT,
        "memory_limit": MEMORY_LIMIT,
        "temp_directory": f"{path}.spill",
    }
    connection = duckdb.connect(config=config)
    connection.execute(f"ATTACH '{path}' AS source (READ_ONLY)")
    connection.execute("CREATE VIEW input AS SELECT * EXCLUDE (person) FROM source.people")
    settings = splink.SettingsCreator(
        link_type="dedupe_only",
        unique_id_column_name="id",
        comparisons=[
            comparisons.NameComparison("first_name"),
            comparisons.NameComparison("surname"),
            comparisons.DateOfBirthComparison("born", input_is_string=True),
            comparisons.LevenshteinAtThresholds("address"),
            comparisons.EmailComparison("email"),
        ],
        blocking_rules_to_generate_predictions=[
            block_on(*rule.split()) for rule in SPLINK_RULES[rules]
        ],
        retain_matching_columns=False,
    )

    def cluster_pairs(linker, pairs, threshold: float) -> list[tuple]:
        clusters = linker.clustering.cluster_pairwise_predictions_at_threshold(pairs, threshold)
        return connection.sql(
            f"SELECT id, cluster_id FROM {clusters.physical_name} "
            "QUALIFY count(*) OVER (PARTITION BY cluster_id) > 1"
        ).fetchall()

    def deduplicate():
        linker = splink.Linker(splink.DuckDBAPI(connection).register("input"), settings)
        training = linker.training
        training.estimate_probability_two_random_records_match(
            [block_on("first_name", "surname", "born"), block_on("born", "address")], recall=0.8
        )
        training.estimate_u_using_random_sampling(max_pairs=1e6, seed=1)
        training.estimate_parameters_using_expectation_maximisation(block_on("born", "postcode"))
        training.estimate_parameters_using_expectation_maximisation(
            block_on("first_name", "address")
        )
        pairs = linker.inference.predict(threshold_match_probability=0.2)
        return linker, pairs, cluster_pairs(linker, pairs, SPLINK_THRESHOLD)

    (linker, pairs, groups), costs = measure_call(deduplicate)
    others = [cluster_pairs(linker, pairs, threshold) for threshold in OTHER_SPLINK_THRESHOLDS]
    connection.close()
    scores = [compute_f1(path, rows) for rows in (groups, *others)]
    return [*costs, scores[0], max(scores)]


def run_saved_model(directory: str) -> list[list[float]]:
    """Link Walmart to Amazon, and then a batch to the same records and to newly opened ones."""
    fields = ["title", "modelno", "brand", "price"]
    paths = {name: Path(directory, f"{name}.parquet") for name in ("walmart", "amazon", "batch")}
    for name in ("walmart", "amazon"):
        source = linkage.DATA_DIRECTORY / f"records/walmart-amazon/{name}.csv"
        table = duckdb.read_csv(str(source), all_varchar=True, sep="|", quotechar="")
        table.select("id", *fields).write_parquet(str(paths[name]))
    duckdb.read_parquet(str(paths["walmart"])).limit(BATCH_ROW_COUNT).write_parquet(
        str(paths["batch"])
    )
    model_path = Path(directory, "model.json")
    with sqlsim.connect(threads=THREAD_COUNT) as db:

        def link_file(name: str, catalogue=None, **options):
            catalogue = catalogue or db.records(paths["amazon"], fields=fields)
            return catalogue, db.records(paths[name], fields=fields).link(catalogue, **options)

        (catalogue, first), first_costs = measure_call(lambda: link_file("walmart"))
        first.model.save(model_path)
        (_, warm), warm_costs = measure_call(
            lambda: link_file("batch", catalogue, model=model_path)
        )
        (_, cold), cold_costs = measure_call(lambda: link_file("batch", model=model_path))
    assert warm == cold
    assert set() < set(warm) <= set(first)
    return [first_costs, warm_costs, cold_costs]


def write_people(path: str, row_count: str) -> None:
    with duckdb.connect(path) as connection:
        connection.from_arrow(people.generate_people(int(row_count))).create("people")


def run_in_subprocess(function: Callable, *arguments: object):
    command = [sys.executable, "-m", __spec__.name, function.__name__, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(f"{function.__name__} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def main(row_counts: Sequence[int]) -> None:
    print("| people | tool | seconds | CPU seconds | peak MB | F1 | F1 at the best threshold |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for row_count in row_counts:
            path = Path(directory, f"people_{row_count}.duckdb")
            run_in_subprocess(write_people, path, row_count)
            runs = [(f"Splink, {rules} rules", run_splink, path, rules) for rules in SPLINK_RULES]
            for name, function, *arguments in [("sqlsim", run_sqlsim, path), *runs]:
                seconds, cpu_seconds, peak, f1, best_f1 = run_in_subprocess(function, *arguments)
                best = f"{best_f1:.3f}" if function is run_splink else ""
                cells = f"{seconds:.1f} | {cpu_seconds:.1f} | {peak:,.0f} | {f1:.3f} | {best}"
                print(f"| {row_count:,} | {name} | {cells} |", flush=True)
        if not linkage.DATA_DIRECTORY.is_dir():
            print(f"\nSkipped the saved model, which needs {linkage.DATA_DIRECTORY}.")
            return
        costs = run_in_subprocess(run_saved_model, directory)
    print(
        "\n| Walmart to Amazon | seconds | CPU seconds | share of the first run |\n"
        + "|---" * 4
        + "|"
    )
    names = ("first run", "100 rows, same catalogue object", "100 rows, catalogue opened again")
    for name, (seconds, cpu_seconds, _) in zip(names, costs, strict=True):
        print(f"| {name} | {seconds:.2f} | {cpu_seconds:.2f} | {seconds / costs[0][0]:.0%} |")


if __name__ == "__main__":
    if sys.argv[1:] and not sys.argv[1].isdecimal():
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        main([*map(int, sys.argv[1:])] or ROW_COUNTS)
