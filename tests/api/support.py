"""Helpers that several test modules share."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def hold_lock_in_subprocess(path):
    """Hold a write lock on the database at `path` in another process, and yield that process."""
    script = (
        "import sys, duckdb, sqlite3; path = sys.argv[1]\n"
        "connection = (sqlite3 if path.endswith('sqlite') else duckdb).connect(path)\n"
        "connection.execute('BEGIN EXCLUSIVE' if path.endswith('sqlite') else 'BEGIN')\n"
        "print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as holder:
        assert holder.stdout.readline() == b"\n"
        yield holder


def get_schemas(result):
    """Return the pandas, Polars and Arrow schemas of `result`."""
    return result.to_pandas().dtypes.to_dict(), result.to_polars().schema, result.to_arrow().schema
