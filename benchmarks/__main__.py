"""Run the benchmark cases, compare sqlsim's results with its peers', and print Markdown tables."""

import argparse
import math
import os
import re
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import datasets
from benchmarks.cases import COSINE_BUILD, Case, Step, list_cases
from benchmarks.measuring import Measurement, measure_in_subprocess

HEADER = "| work | data | sqlsim | peer | peer's | speed | target |\n|---|---|---|---|---|---|---|"
QUICK_PATTERN = (
    r"(cosine.* movielens-small|x0\.01|questions: (live cos|live pear|stored).* dense-1m)$"
)
# The rows of docs/performance.md.
MANUAL_PATTERN = "|".join([
    r"plain SQL: (cosine|pearson), items \| dense-1m$",
    r"plain SQL: cosine, items \| (sparse-3m|jester|dense-1m x0.001|dense-1m, SQLite)$",
    r"libraries: (pearson \| movielens-small|cosine \| (dense-1m|large-20m))$",
    r"Refreshes: ", r"live cosine(, no key)? \| dense-1m(, SQLite)?$", "stored neighbours",
    r"from a table|live recommend \| movielens-small$|new process",
    r"Serving: (every|evaluate|tune|matrix|live, every)",
    r"Records: (groups at 0.8 \| titles|best|live)", r"Macros: (live|every item,) cosine",
    r"load a CSV \| dense-1m$", r"shape: .*x10$",
])  # fmt: skip


class BenchmarkRunner:
    """Runs each step on a fresh copy of its database, and caches the measurements."""

    def __init__(self, directory: Path, seed: int) -> None:
        self.directory, self.seed = directory, seed
        self.measurements: dict[str, Measurement] = {}
        self.prepared_databases: dict[str, Path] = {}

    def prepare_database(self, dataset: str, engine: str, setup: list[Step]) -> Path:
        """Return the path of a cached database of `dataset` on which `setup` has been run."""
        if not setup:
            return datasets.prepare_database(dataset, engine, self.seed)
        key = repr((dataset, engine, setup))
        if key not in self.prepared_databases:
            previous_path = self.prepare_database(dataset, engine, setup[:-1])
            path = self.prepared_databases[key] = (
                self.directory / f"{len(self.prepared_databases)}.{engine}"
            )
            shutil.copy(previous_path, path)
            measure_in_subprocess(setup[-1].function, path, setup[-1].options)
        return self.prepared_databases[key]

    def measure_step(self, step: Step, dataset: str, case: Case) -> Measurement:
        """Return the median of three runs for a short one-shot step, and otherwise one run."""
        if step.function.startswith(("libraries.", "peers.")) and case.setup == [COSINE_BUILD]:
            case = replace(case, setup=[])  # a library does not use the materialized table
        key = repr((step, dataset, case.engine, case.setup))
        if key not in self.measurements:
            runs = [self.run_step_once(step, dataset, case)]
            while len(runs) < 3 and runs[0].seconds < 3 and case.is_one_shot:
                runs.append(self.run_step_once(step, dataset, case))
            self.measurements[key] = sorted(runs)[len(runs) // 2]
        return self.measurements[key]

    def run_step_once(self, step: Step, dataset: str, case: Case) -> Measurement:
        path, options = self.directory / f"run.{case.engine}", step.options
        path.unlink(missing_ok=True)
        if step.function.endswith(".measure_load"):
            options = {"file": str(datasets.prepare_csv(dataset, self.seed))}
        else:
            shutil.copy(self.prepare_database(dataset, case.engine, case.setup), path)
        os.sync()  # otherwise the run's first commit would wait for the copy to be flushed
        return measure_in_subprocess(step.function, path, options)


def are_results_equal(left: Measurement, right: Measurement, tolerance: float) -> bool:
    """Return whether both have the same non-zero number of checksums, within `tolerance`."""
    pairs = zip(left.checksums, right.checksums, strict=False)
    are_close = all(
        math.isclose(left_sum, right_sum, rel_tol=tolerance, abs_tol=tolerance)
        for left_sum, right_sum in pairs
    )
    return are_close and len(left.checksums) == len(right.checksums) > 0


def format_measurement(measurement: Measurement, with_memory: bool) -> str:
    if measurement.seconds >= 0.5:
        duration = f"{measurement.seconds:.3g} s"
    elif measurement.seconds >= 5e-4:
        duration = f"{measurement.seconds * 1e3:.3g} ms"
    else:
        duration = f"{measurement.seconds * 1e6:.3g} µs"
    return f"{duration}, {measurement.megabytes:,.0f} MB" if with_memory else duration


def format_row(
    case: Case,
    sqlsim_measurement: Measurement,
    peer_name: str,
    peer: Measurement,
    mismatched_peers: list[str],
) -> str:
    """Format one Markdown row with both measurements, the speedup and the target's status."""
    speedup, verdicts = peer.seconds / sqlsim_measurement.seconds, []
    if case.speedup:
        is_met = (
            speedup >= case.speedup
            or 0 < sqlsim_measurement.seconds - peer.seconds <= case.allowed_overhead_seconds
        )
        overhead_note = (
            f" or +{case.allowed_overhead_seconds * 1e3:g} ms"
            if case.allowed_overhead_seconds
            else ""
        )
        verdicts.append(f"{case.speedup:.2g}×{overhead_note} {'met' if is_met else '**missed**'}")
    if case.memory:
        is_met = peer.megabytes / sqlsim_measurement.megabytes >= case.memory
        verdicts.append(f"memory ÷{case.memory:g} {'met' if is_met else '**missed**'}")
    verdicts += [f"**{other_name} DISAGREES**" for other_name in mismatched_peers]
    sqlsim_cell, peer_cell = (
        format_measurement(run, case.is_one_shot) for run in (sqlsim_measurement, peer)
    )
    cells = [case.workload, case.data_label, sqlsim_cell, peer_name, peer_cell]
    return f"| {' | '.join([*cells, f'{speedup:.2f}×', '; '.join(verdicts)])} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose title matches this regex")
    parser.add_argument(
        "--quick", action="store_const", const=QUICK_PATTERN, dest="only", help="run a small subset"
    )
    parser.add_argument(
        "--manual",
        action="store_const",
        const=MANUAL_PATTERN,
        dest="only",
        help="run the cases in docs/performance.md",
    )
    parser.add_argument("--list", action="store_true", help="print the case titles and exit")
    parser.add_argument("--seed", type=int, default=7, help="the seed of the synthetic datasets")
    arguments = parser.parse_args()
    try:
        cases = [case for case in list_cases() if re.search(arguments.only, case.title, re.I)]
    except re.error as error:
        parser.error(f"--only: {error}")
    if not cases:
        parser.error("--only matches no title. See --list.")
    if arguments.list:
        print(*(case.title for case in cases), sep="\n")
        return 0
    messages = (datasets.describe_missing_data(case.data) for case in cases)
    for message in dict.fromkeys(filter(None, messages)):
        print(f"Some rows are skipped. {message}")
    cases = [case for case in cases if not datasets.describe_missing_data(case.data)]

    group, mismatch_count = None, 0
    with tempfile.TemporaryDirectory() as directory:
        runner = BenchmarkRunner(Path(directory), arguments.seed)
        for case in cases:
            if case.group != group:
                group = case.group
                print(f"\n### {group}\n\n{HEADER}")
            sqlsim_measurement = runner.measure_step(case.sqlsim_step, case.data, case)
            peers = {
                name: runner.measure_step(step, case.peer_data or case.data, case)
                for name, step in case.peers.items()
            }
            name = min(peers, key=lambda name: peers[name].seconds)
            mismatched_peers = [
                other_name
                for other_name, run in peers.items()
                if case.tolerance and not are_results_equal(sqlsim_measurement, run, case.tolerance)
            ]
            print(
                format_row(case, sqlsim_measurement, name, peers[name], mismatched_peers),
                flush=True,
            )
            mismatch_count += len(mismatched_peers)
    return min(mismatch_count, 1)


if __name__ == "__main__":
    sys.exit(main())
