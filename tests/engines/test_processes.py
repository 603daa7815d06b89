"""Handles in forked and spawned workers."""

import itertools
import multiprocessing
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import suppress

import duckdb
import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.engines.duckdb import file
from tests.conftest import execute_on_driver
from tests.engines.contract import TestEveryEngine  # noqa: F401
from tests.engines.support import run_in_forks
from tests.helpers import connect_to_table

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


@pytest.fixture
def target(path):
    return path


def test_a_duckdb_file_opened_just_as_another_process_closes_it_loses_nothing(
    tmp_path, monkeypatch
):
    # With no delay, some process is always about to open the file.
    monkeypatch.setattr(file, "POLL_INTERVAL_SECONDS", 0)
    execute_on_driver(path := tmp_path / "a.duckdb", "CREATE TABLE writes (n INTEGER)")
    pids, done = multiprocessing.get_context("fork").Array("i", 4), threading.Event()

    def insert_rows(worker):
        pids[worker], shared_file = os.getpid(), file.get_shared_file(path)
        for _ in range(25):
            with shared_file.hold_open(write=True, timeout=60) as connection:
                connection.execute("INSERT INTO writes VALUES (1)")
            shared_file.close_if_unused()

    def suspend_workers():  # as a busy machine does, at any point of an opening
        for worker in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(range(4))):
            with suppress(ProcessLookupError):
                if pid := pids.get_obj()[worker]:
                    os.kill(pid, signal.SIGSTOP)
                    time.sleep(0.01)
                    os.kill(pid, signal.SIGCONT)

    (thread := threading.Thread(target=suspend_workers)).start()
    try:
        assert run_in_forks(insert_rows) == [None] * 4
    finally:
        done.set()
        thread.join()
    assert execute_on_driver(path, "SELECT count(*) FROM writes") == [(100,)]


def test_a_child_that_exits_normally_leaves_the_parent_handles_usable(path):
    script = """if True:
        import os, sys, sqlsim
        db, memory = sqlsim.connect(sys.argv[1]), sqlsim.connect()
        for handle in (db, memory):
            handle.load([(1, 1, 1)])
        if not os.fork():
            db.load([(2, 1, 1)])
            sys.exit()
        assert os.wait()[1] == 0
        for handle in (db, memory):
            handle.load([(3, 1, 1)])
        print(db.info().ratings, memory.info().ratings)"""
    assert subprocess.check_output([sys.executable, "-c", script, path], timeout=60) == b"3 2\n"


@pytest.mark.parametrize("wrap", [str, sa.create_engine])
def test_a_sqlite_wal_outlives_the_parents_handle(tmp_path, wrap):
    execute_on_driver(path := tmp_path / "a.sqlite", "PRAGMA journal_mode = WAL")
    with sqlsim.connect(wrap(f"sqlite:///{path}")) as db:
        db.load([(0, 0, 1)])
        assert run_in_forks(lambda n: db.load([(n + 1, 0, 1)]).ratings) == [1] * 4
    assert execute_on_driver(path, "SELECT count(*) FROM sqlsim_ratings") == [(5,)]


@pytest.mark.parametrize("is_external", [True, False])
def test_a_handle_that_cannot_be_forked_or_pickled_raises(engine, is_external):
    db = connect_to_table(engine, [(1, 1, 1)])[1] if is_external else sqlsim.connect(f"{engine}://")
    if not is_external:
        db.load([(1, 1, 1)])
    (error,) = run_in_forks(lambda _: db.info(), 1)
    assert isinstance(error, sqlsim.SqlsimError)
    assert "after a fork" in str(error)
    with pytest.raises(sqlsim.SqlsimError, match="sent to another process"):
        pickle.dumps(db)
    assert db.info().ratings == 1


def test_a_duckdb_file_that_the_application_holds_is_refused_in_a_child(tmp_path):
    with duckdb.connect(path := tmp_path / "a.duckdb"), sqlsim.connect(path) as db:
        db.load([(1, 1, 1)])
        (error,) = run_in_forks(lambda _: db.load([(2, 1, 1)]), 1)
        assert "before the fork" in str(error)
        assert db.info().ratings == 1


def test_every_result_and_error_survives_pickling(critics, path):
    critics.items.materialize("near")
    results = [
        critics.users.explain("Toby", "Lisa Rose"),
        critics.users.matrix(),
        critics.recommend("Toby", explain=True),
        critics.evaluate(only="recommend"),
        critics.status(),
        critics.info(),
        critics.load([("Ann", "Up", 1)]),
    ]
    for result in results:
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    execute_on_driver(path, "DELETE FROM sqlsim_ratings")
    with pytest.raises(sqlsim.SqlsimError) as raised:
        critics.refresh()
    assert pickle.loads(pickle.dumps(raised.value)).runs == raised.value.runs


@pytest.mark.parametrize("name", ["a.db", "a.sqlite", "a"])
def test_a_second_connect_keeps_a_sqlite_writers_lock(tmp_path, name):
    writer = sqlite3.connect(path := tmp_path / name, isolation_level=None)
    writer.executescript("CREATE TABLE t (a); BEGIN EXCLUSIVE")
    sqlsim.connect(path).close()
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute(sys.argv[2])"
    command = [sys.executable, "-c", script, path, "BEGIN IMMEDIATE"]
    assert "database is locked" in subprocess.run(command, capture_output=True, text=True).stderr
    writer.close()
    subprocess.run(command, check=True)
