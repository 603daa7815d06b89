"""Helpers for the tests that run the DuckDB CLI."""

import json
import subprocess
from pathlib import Path

import duckdb_cli

from tests.conftest import ROOT

DUCKDB = Path(duckdb_cli.__file__).with_name("duckdb")


def run_file(database, name, **variables):
    def format_literal(value):
        return "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else value

    settings = "".join(f"SET VARIABLE {key} = {format_literal(v)};" for key, v in variables.items())
    command = [
        DUCKDB,
        "-readonly",
        "-json",
        database,
        "-c",
        settings,
        "-f",
        ROOT / "queries" / name,
    ]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def fetch_file_rows(database, name, **variables):
    process = run_file(database, name, **variables)
    assert process.returncode == 0, process.stderr
    return [tuple(row.values()) for row in json.loads(process.stdout or "[]")]
