import csv
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import sqlsim
from sqlsim.cli import main

ROOT = Path(__file__).parent.parent
CRITICS = ROOT / "examples" / "critics.csv"
SHARED_DATA = ROOT.parent / "shared" / "data"

# A zone with an offset and daylight saving time, so that no answer can depend on the machine's.
os.environ["TZ"] = "America/St_Johns"
time.tzset()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def read_critics_rows():
    with CRITICS.open() as file:
        return [(user, item, float(rating)) for user, item, rating in [*csv.reader(file)][1:]]


def execute_on_driver(path, *statements):
    """Run statements on the driver, as an application would, and return the last one's rows."""
    is_sqlite = str(path).endswith(".sqlite")
    if not is_sqlite:
        from sqlsim.engines.duckdb.file import get_shared_file

        # Otherwise it stays open until its idle timeout.
        get_shared_file(Path(path).resolve()).close_if_unused()
    driver_connection = (
        sqlite3.connect(path, isolation_level=None) if is_sqlite else duckdb.connect(path)
    )
    with closing(driver_connection) as connection:
        for statement in statements:
            arguments = (statement,) if isinstance(statement, str) else statement
            rows = connection.execute(*arguments).fetchall()
    return rows


@pytest.fixture(params=["duckdb", "sqlite"])
def engine(request):
    return request.param


@pytest.fixture
def path(engine, tmp_path):
    """The path of a new database file for each engine."""
    return tmp_path / f"test.{engine}"


@pytest.fixture
def db(path):
    """An empty handle on each engine."""
    with sqlsim.connect(path) as handle:
        yield handle


@pytest.fixture
def critics(db):
    db.load(CRITICS)
    return db


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def peer_answers():
    """What Surprise and implicit computed. `make answers` stores it."""
    return dict(np.load(ROOT / "tests" / "answers" / "peers.npz"))


@pytest.fixture
def cli():
    """A function that runs a command in this process. An uncaught exception fails the test."""

    def invoke_command(*arguments, status=0, **options):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    return invoke_command


@pytest.fixture(scope="session")
def shared_critics():
    """The critics in memory, for tests that only read."""
    db = sqlsim.connect()
    db.load(CRITICS)
    return db
