"""The schema, beside an application's own tables and Alembic history."""

import subprocess
import sys

import pytest

import sqlsim
from sqlsim.storage import migrate
from tests.conftest import CRITICS, ROOT, execute_on_driver

pytestmark = pytest.mark.slow

HEAD = migrate.list_revisions()[-1]


def run_alembic(path, *arguments):
    command = [sys.executable, "-m", "alembic", "-x", f"database={path}", *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def fetch_table_names(path):
    return {
        name
        for (name,) in execute_on_driver(
            path, "SELECT name FROM sqlite_master WHERE type = 'table'"
        )
    }


def test_plain_alembic_migrates_both_ways_and_finds_no_drift(path):
    execute_on_driver(
        path,
        "CREATE TABLE orders (id INTEGER)",
        "CREATE TABLE alembic_version (version_num TEXT)",
        "INSERT INTO alembic_version VALUES ('theirs')",
    )
    run_alembic(path, "upgrade", "head")
    assert all(
        name.startswith("sqlsim_")
        for name in fetch_table_names(path) - {"orders", "alembic_version"}
    )
    with sqlsim.connect(path) as db:
        db.load([(1, 2, 3)])  # makes the ids BIGINT
    assert "No new upgrade operations" in run_alembic(path, "check")
    run_alembic(path, "downgrade", "base")
    assert fetch_table_names(path) == {"orders", "alembic_version", "sqlsim_alembic_version"}
    assert execute_on_driver(path, "SELECT * FROM alembic_version") == [("theirs",)]


def test_an_older_schema_is_read_as_it_is_and_upgraded_by_a_write(path):
    run_alembic(path, "upgrade", "0001")
    execute_on_driver(
        path, "INSERT INTO sqlsim_ratings VALUES ('a', 'x', 3, NULL), ('b', 'x', 4, NULL)"
    )
    with sqlsim.connect(path) as db:
        assert db.users.neighbors("a", "dot") == [("b", 12, 1)]
        assert db.status() == []
        assert execute_on_driver(path, "SELECT * FROM sqlsim_alembic_version") == [("0001",)]
        db.users.materialize("alike")
    assert execute_on_driver(path, "SELECT * FROM sqlsim_alembic_version") == [(HEAD,)]


def test_the_upgrade_command(path, cli):
    assert f"Upgraded to schema {HEAD}" in cli("upgrade", path).stderr
    assert "Already" in cli("upgrade", path).stderr
    assert "sqlsim_ratings" in fetch_table_names(path)


def test_a_database_from_a_newer_release_is_refused(critics, path, cli):
    critics.close()
    execute_on_driver(path, "UPDATE sqlsim_alembic_version SET version_num = '9999'")
    for command in (
        ["neighbors", "--user", "Toby"],
        ["load", CRITICS],
        ["upgrade"],
        ["refresh"],
        ["info"],
    ):
        assert "newer release" in cli(command[0], path, *command[1:], status=1).stderr


def test_a_migration_that_fails_leaves_nothing(path):
    execute_on_driver(path, "CREATE TABLE sqlsim_runs (theirs INTEGER)")
    with sqlsim.connect(path) as db, pytest.raises(sqlsim.DatabaseError, match="sqlsim_runs"):
        db.upgrade()
    assert fetch_table_names(path) == {"sqlsim_runs"}
