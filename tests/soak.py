"""A writer, a reader and a scheduler on one file, with the first and last killed at random.

The suite runs it for seconds. For longer: `python -m tests.soak soak.duckdb 300`.
"""

import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import sqlsim

ITEMS = 6

# Each load is a new user who rates every item, so all rows of a consistent table have one score.
WRITER = f"""
import sys, time, sqlsim
db = sqlsim.connect(sys.argv[1])
while True:
    user = time.time_ns()
    db.load([(user, item, 1) for item in range({ITEMS})])
    print(user, flush=True)
    time.sleep(0.1)
"""


def run_soak_test(path, seconds):
    with sqlsim.connect(path) as db:
        db.load([(0, item, 1) for item in range(ITEMS)])
        db.items.materialize("alike", "cooccurrence", schedule="* * * * * *")
    commands = {
        "writer": ["-c", WRITER, path],
        "watcher": ["-m", "sqlsim", "refresh", path, "--watch"],
    }
    running, confirmed, counts, rng = {}, [], Counter(), random.Random(0)

    def start_process(name):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        running[name] = subprocess.Popen([sys.executable, *commands[name]], text=True, **pipes)

    def kill_process(name):
        process = running.pop(name)
        process.kill()
        output, errors = process.communicate()
        assert "Traceback" not in errors, errors
        assert "failed" not in errors, errors
        confirmed.extend(map(int, output.split()))
        return process.returncode

    def get_unkilled_names():
        return [name for name in commands if not counts[f"{name} kills"]]

    def is_complete():
        """Whether each process was killed, and the table was refreshed after the last kill."""
        return not get_unkilled_names() and score > score_at_kill

    with sqlsim.connect(path) as db:
        score_at_kill = 1
        score, end, next_kill = 1, time.monotonic() + seconds, time.monotonic() + 3
        try:
            for name in commands:
                start_process(name)
            while time.monotonic() < end or (not is_complete() and time.monotonic() < end + 90):
                rows = db.materialized("alike").neighbors(0)
                assert [row.score for row in rows] == [rows[0].score] * (ITEMS - 1)
                assert rows[0].score >= score
                counts["tables seen"] += rows[0].score > score
                counts["reads"] += 1
                score = rows[0].score
                needs_kill = time.monotonic() < end or get_unkilled_names()
                if needs_kill and time.monotonic() > next_kill and score > score_at_kill:
                    name = rng.choice(get_unkilled_names() or list(commands))
                    assert kill_process(name) == -signal.SIGKILL, f"The {name} had already exited."
                    counts[f"{name} kills"] += 1
                    score_at_kill = score
                    start_process(name)
                    next_kill = time.monotonic() + rng.uniform(0.5, 5)
                time.sleep(0.01)
            assert is_complete(), counts
        finally:
            for name in list(running):
                kill_process(name)

        info = db.info()
        assert info.ratings == info.users * ITEMS  # no load is partially stored
        assert all(db.users.find(user) == user for user in confirmed)
        db.refresh()
        assert db.materialized("alike").neighbors(0)[0].score == info.users
    assert list(path.parent.glob(f"{path.name}?*")) == []
    return {**counts, "loads": len(confirmed)}


if __name__ == "__main__":
    print(run_soak_test(Path(sys.argv[1]), float(sys.argv[2])))
