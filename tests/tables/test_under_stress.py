"""Real processes: kills, interrupts, a full disk, and readers and writers beside a scheduler."""

import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sqlsim
from tests.api.support import hold_lock_in_subprocess
from tests.conftest import execute_on_driver
from tests.helpers import fetch_live_rows, fetch_stored_rows, generate_ratings, to_approximate_rows
from tests.tables.support import record_stages

pytestmark = pytest.mark.slow

RATINGS = generate_ratings(1, 300, 900, 20_000)
CHANGE = "UPDATE sqlsim_ratings SET rating = 6 - rating WHERE item_id % 200 = 77"


def start_command(*arguments, **options):
    """Start the command line in a subprocess, and return once its imports are done."""
    script = (
        "import signal, sqlsim.cli, sqlsim.api.database, sqlsim.api.jobs\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
        "print(flush=True); sqlsim.cli.main()"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )
    process.stdout.readline()
    return process


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def fetch_table_rows(path, table="alike"):
    return execute_on_driver(path, f"SELECT * FROM {table} ORDER BY 1, 2")


def is_refreshing(path):
    return path.with_name(f"{path.name}.sqlsim-work").exists()


@pytest.fixture
def built_path(db, path):
    db.load(RATINGS)
    db.items.materialize("alike", "cosine", k=10)
    db.close()
    return path


def assert_recovers(path):
    with sqlsim.connect(path) as db:
        db.refresh()
        items = [item for _, item, _ in RATINGS if item % 40 == 37]
        rows = [row for row in fetch_stored_rows(db, "alike") if row[0] in items]
        assert rows == to_approximate_rows(fetch_live_rows(db.items, items, metric="cosine"))
    assert [file.name for file in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("options", [["--full"], []], ids=["build", "refresh"])
def test_kill_at_random_moments(built_path, options):
    old = fetch_table_rows(built_path)
    execute_on_driver(built_path, CHANGE)
    with start_command("refresh", built_path, *options) as process:
        wait_until(lambda: is_refreshing(built_path))
        started = time.monotonic()
        wait_until(lambda: not is_refreshing(built_path))
        duration = time.monotonic() - started
    tables = [to_approximate_rows(old), to_approximate_rows(fetch_table_rows(built_path))]
    assert old != tables[1]

    rng, killed = random.Random(0), 0
    for attempt in range(5):
        execute_on_driver(built_path, CHANGE)  # it undoes itself, so the table is one of two
        ratings = fetch_table_rows(built_path, "sqlsim_ratings")
        with start_command("refresh", built_path, *options) as process:
            time.sleep(duration * (attempt + rng.random()) / 5)
            process.kill()
        killed += process.returncode == -signal.SIGKILL
        assert fetch_table_rows(built_path) in tables
        assert fetch_table_rows(built_path, "sqlsim_ratings") == ratings
    assert killed
    assert_recovers(built_path)


def test_a_full_disk(built_path):
    old = fetch_table_rows(built_path)
    execute_on_driver(built_path, "UPDATE sqlsim_ratings SET rating = 6 - rating")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    with start_command("refresh", built_path, preexec_fn=limit_file_size) as process:
        errors = process.stderr.read()
    assert (process.returncode, "Traceback" in errors) == (1, False)
    assert "disk space" in errors
    assert fetch_table_rows(built_path) == old
    assert_recovers(built_path)


@pytest.mark.parametrize("compute", ["auto", "in-place"])
def test_ctrl_c_stops_a_build_cleanly(path, compute):
    with sqlsim.connect(path) as db:
        db.load([(user, item, 1 + user * item % 5) for user in range(5) for item in range(12_000)])
    with start_command(
        "materialize", path, "big", "--of", "items", "--metric", "spearman", "--compute", compute
    ) as process:
        wait_until(lambda: is_refreshing(path))
        time.sleep(1.5)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert process.stderr.read() == "Interrupted.\n"
    with sqlsim.connect(path) as db:
        assert db.status() == []
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_two_refreshes_at_once_do_the_work_once(built_path):
    execute_on_driver(built_path, CHANGE)
    processes = [start_command("refresh", built_path) for _ in range(2)]
    reports = "".join(process.communicate()[1] for process in processes)
    assert (reports.count("incremental"), reports.count("unchanged")) == (1, 1)


def test_a_write_during_a_refresh_is_picked_up_by_the_next(built_path):
    def write_ratings(stage):
        if stage == "Compute item statistics":
            execute_on_driver(built_path, CHANGE)

    with sqlsim.connect(built_path) as db:
        with record_stages(write_ratings):
            db.refresh(full=True)
        assert db.status()[0].stale
    assert_recovers(built_path)


def test_a_watcher_beside_a_writer_and_a_reader(path):
    with sqlsim.connect(path) as db:
        db.load([(0, item, 1) for item in range(5)])
        db.items.materialize("alike", "cooccurrence", schedule="* * * * * *")  # every second
    script = (
        "import sys, time, sqlsim; db = sqlsim.connect(sys.argv[1])\n"
        "for user in range(1, 9): db.load([(user, item, 1) for item in range(5)]); time.sleep(0.4)"
    )
    with start_command("refresh", path, "--watch") as watcher, sqlsim.connect(path) as db:
        try:
            observed_scores = set()

            def has_all_loads():
                rows = db.materialized("alike").neighbors(0)
                assert len(rows) == 4
                assert len({row.score for row in rows}) == 1  # never a part of two tables
                observed_scores.add(rows[0].score)
                return rows[0].score == 9

            with subprocess.Popen([sys.executable, "-c", script, path]) as writer:
                wait_until(has_all_loads, 90)
            assert (writer.returncode, len(observed_scores) > 2) == (0, True)
        finally:
            watcher.terminate()
        assert watcher.wait(20) == 0, watcher.stderr.read()
        assert "failed" not in watcher.stderr.read()
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_a_watcher_outlives_a_locked_file_and_a_failed_table(critics, path):
    execute_on_driver(path, "CREATE TABLE own AS SELECT * FROM sqlsim_ratings")
    with sqlsim.connect(path, table="own") as own_db:
        own_db.users.materialize("broken", schedule="* * * * * *")
    critics.users.materialize("fine", schedule="* * * * * *")
    execute_on_driver(path, "DROP TABLE own")
    stop, runs = threading.Event(), []
    with sqlsim.connect(path, lock_timeout=0.1) as db, ThreadPoolExecutor() as pool:
        try:
            with hold_lock_in_subprocess(path):
                watching = pool.submit(lambda: runs.extend(db.watch(stop=stop)))
                wait_until(lambda: runs)
            wait_until(lambda: [run.name for run in runs].count("fine") > 1)
        finally:
            stop.set()
        watching.result()
    assert "locked" in runs[0].error
    assert {(run.name, run.kind) for run in runs[1:]} == {
        ("broken", "failed"),
        ("fine", "unchanged"),
    }
