"""The machine's settings change no stored value and no answer."""

import os
import subprocess
import sys

import duckdb
import pytest

import sqlsim
from tests.loading.support import write_file

PROGRAM = """
import duckdb, sqlsim
from tests.loading.support import load_and_fetch

times = ["2024-01-01T12:00:00Z", "2024-03-10 02:30:00"]  # New York skips the second
ratings = [(1, item, 1, time) for item, time in enumerate(times)]
print([row[3] for row in load_and_fetch(ratings, include_time=True)])
connection = duckdb.connect()
connection.sql("CREATE TABLE t AS SELECT 1 id, TIMESTAMPTZ '2024-01-01 12:00:00Z' seen")
db = sqlsim.connect(connection)
other = db.records({"seen": ["2024-01-01 12:00:00"]}, categories="seen")
print([row.score for row in db.records("t", categories="seen").match(other)])
"""


@pytest.mark.slow
def test_times_do_not_depend_on_the_time_zone_or_locale():
    environment = os.environ | {"TZ": "America/New_York", "LC_ALL": "th_TH@calendar=buddhist"}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert output.splitlines() == ["['2024-01-01 12:00:00', '2024-03-10 02:30:00']", "[1.0]"]


@pytest.mark.parametrize("source", ["parts", "parts/a.csv", "parts/*.csv", ["parts/a.csv"]])
def test_records_keep_their_files_after_a_change_of_directory(tmp_path, monkeypatch, source):
    for name in ("tea", "jam"):
        (tmp_path / name).mkdir()
        write_file(tmp_path / name, f"id,name\n{name},{name}\n", "parts/a.csv")
    monkeypatch.chdir(tmp_path / "tea")
    records = sqlsim.connect().records(source, text="name")
    monkeypatch.chdir(tmp_path / "jam")
    assert [row.id for row in records.neighbors(text="tea jam")] == ["tea"]


def test_a_table_is_preferred_to_a_directory_of_its_name(tmp_path, monkeypatch):
    write_file(tmp_path, "id,name\n1,tea\n", "parts/a.csv")
    monkeypatch.chdir(tmp_path)
    connection = duckdb.connect()
    connection.sql("CREATE TABLE parts AS SELECT 7 id, 'tea' title")
    assert (
        sqlsim.connect(connection).records("parts", text="title").neighbors(text="tea")[0].id == 7
    )
