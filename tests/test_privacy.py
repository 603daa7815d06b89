"""Ids in error messages, file permissions, ownership of exports, and execution of stored SQL."""

import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing

import duckdb
import pytest
import sqlalchemy as sa

import sqlsim
from tests.conftest import execute_on_driver
from tests.helpers import connect_to_table

pytestmark = pytest.mark.slow


def get_permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("user_id", ["ann@example.con", "Ann Le", "Ann Lee", "zzz", 7])
def test_an_unknown_users_error_names_no_other_user(db, path, cli, user_id):
    db.load([("ann@example.com", "tea", 1), ("bob@example.com", "tea", 1)])
    db.load_labels({"ann@example.com": "Ann Lee", "bob@example.com": "Ann Lee"}, of="users")
    for call in (db.recommend, db.users.neighbors, db.users.find, lambda id: db.remove(user=id)):
        with pytest.raises(sqlsim.SqlsimError) as raised:
            call(user_id)
        assert "example.com" not in str(raised.value)
        assert "Lee" not in str(raised.value).replace(repr(user_id), "")
    assert (
        "Did you mean 'ann@" in cli("recommend", path, "--user", "an@example.com", status=1).stderr
    )


@pytest.mark.parametrize("name", ["Toby", "The author"])
def test_a_label_is_erased_after_its_ratings(critics, path, cli, name):
    critics.load_labels({"Toby": "The author", "Lisa Rose": "Lisa"}, of="users")
    execute_on_driver(path, "DELETE FROM sqlsim_ratings WHERE user_id IN ('Toby', 'Lisa Rose')")
    assert "0 ratings and 1 label" in cli("remove", path, "--user", name).stderr
    with pytest.raises(sqlsim.UnknownIdError):
        critics.remove(user=["Lisa Rose", "Toby"])
    assert critics.remove(user=["Lisa Rose", "Claudia Puig"]).labels == 1
    assert execute_on_driver(path, "SELECT * FROM sqlsim_labels") == []


def test_a_label_is_erased_for_an_existing_table(engine):
    connection, db = connect_to_table(engine, [(1, 1, 1), (2, 1, 1)])
    db.load_labels({1: "Ann"}, of="users")
    with pytest.raises(sqlsim.SqlsimError, match="your own SQL"):
        db.remove(user=1)
    connection.execute("DELETE FROM reviews WHERE user_id = 1")
    assert db.remove(user=1).labels == 1


@pytest.mark.parametrize("suffix", ["parquet", "sqlite"])
@pytest.mark.parametrize("permissions", [0o600, 0o640])
def test_a_first_export_has_the_database_permissions(critics, path, suffix, permissions):
    path.chmod(permissions)
    critics.items.materialize("alike", export=(file := path.with_name(f"out.{suffix}")))
    assert get_permissions(file) == permissions
    file.chmod(0o664)
    critics.refresh()
    assert get_permissions(file) == 0o664


def test_duckdbs_log_has_the_database_permissions(tmp_path):
    with sqlsim.connect(path := tmp_path / "a.duckdb") as db:
        db.load([(1, 1, 1)])
    path.chmod(0o600)
    with sqlsim.connect(path) as db, db._dataset.backend.write() as connection:
        connection.exec_driver_sql("DELETE FROM sqlsim_ratings")
        connection.exec_driver_sql("COMMIT; BEGIN")
        assert {get_permissions(file) for file in tmp_path.glob("a.duckdb.wal")} == {0o600}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("interface", ["python", "command"])
def test_temporary_files_are_private_and_deleted_on_sigterm(tmp_path, interface):
    path, temporary = tmp_path / "a.duckdb", tmp_path / "tmp"
    rows = "SELECT range % 3000 user_id, hash(range) % 9000 item_id, random() rating"
    execute_on_driver(path, f"CREATE TABLE r AS {rows} FROM range(2000000)")
    path.chmod(0o600)
    temporary.mkdir()
    script = f"import sqlsim; sqlsim.connect({str(path)!r}, table='r').items.materialize('t')"
    command = ["-m", "sqlsim", "materialize", path, "t", "--of", "items", "--table", "r"]
    arguments = [sys.executable, *(["-c", script] if interface == "python" else command)]
    with subprocess.Popen(arguments, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        while not (tmp_path / "a.duckdb.sqlsim-work").exists():
            assert process.poll() is None
            time.sleep(0.01)
        assert [file for file in tmp_path.glob("a.*") if get_permissions(file) & 0o077] == []
        time.sleep(0.5)
        process.terminate()
        assert process.wait(20) == -signal.SIGTERM
    assert sorted(tmp_path.rglob("*")) == [path, temporary]


def fetch_scores(file):
    return [score for (score,) in execute_on_driver(file, "SELECT score FROM alike")]


def test_a_copy_does_not_overwrite_the_originals_export(path, cli):
    file, copy = path.with_name("out.sqlite"), path.with_stem("copy")
    with sqlsim.connect(path) as db:
        db.load([(1, 1, 2), (1, 2, 3)])
        db.items.materialize("alike", "dot", export=file)
    shutil.copy(path, copy)
    with sqlsim.connect(copy) as db:
        db.load([(1, 1, 5)])
        with pytest.raises(sqlsim.SqlsimError, match="sqlsim export"):
            db.refresh()
        assert (fetch_scores(copy), fetch_scores(file)) == ([15, 15], [6, 6])
        cli("export", copy, "alike", file)
        db.load([(1, 1, 1)])
        db.refresh()
    assert fetch_scores(file) == [3, 3]


@pytest.mark.parametrize("deleted", [False, True])
def test_an_export_stays_valid_under_a_reader_in_wal_mode(db, path, deleted):
    db.load([(1, item, 1) for item in range(2)])
    db.items.materialize("alike", "dot", k=50, export=(file := path.with_name("out.sqlite")))
    with closing(sqlite3.connect(file, isolation_level=None)) as reader:
        reader.executescript("PRAGMA journal_mode = WAL; CREATE INDEX mine ON alike (score)")
        if deleted:
            file.unlink()
        db.load([(1, item, 1) for item in range(50)])
        db.refresh()
        script = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); print(*c.execute("
        script += "'SELECT count(*), (SELECT * FROM pragma_integrity_check) FROM alike'))"
        assert subprocess.check_output([sys.executable, "-c", script, file]) == b"(2450, 'ok')\n"


@pytest.mark.parametrize(("type_", "max_id"), [("HUGEINT", 2**127 - 1), ("UHUGEINT", 2**128 - 1)])
def test_huge_ids_stay_distinct_in_parquet(tmp_path, type_, max_id):
    rows, columns = (
        [(str(max_id), 1, 1), (str(max_id - 1), 1, 1)],
        f"user_id {type_}, item_id INT, rating INT",
    )
    _, db = connect_to_table("duckdb", rows, columns)
    db.users.materialize("alike", export=(file := tmp_path / "out.parquet"))
    assert db.materialized("alike").neighbors(max_id) == [(max_id - 1, 1, 1)]
    exported_rows = duckdb.connect().read_parquet(str(file)).fetchall()
    assert {row[:2] for row in exported_rows} == {
        (str(max_id), str(max_id - 1)),
        (str(max_id - 1), str(max_id)),
    }


@pytest.mark.parametrize("option_name", ["table", "exclude"])
def test_only_a_refresh_runs_stored_sql(option_name):
    connection, _ = connect_to_table("sqlite", [(1, 1, 1), (1, 2, 1), (2, 3, 1)])
    calls = []
    connection.create_function("spy", 0, lambda: calls.append(1) or 1)
    query = sa.select(sa.table("reviews", *map(sa.column, ("user_id", "item_id", "rating"))))
    query = query.where(sa.func.spy() == 1)
    if option_name == "table":
        sqlsim.connect(connection, table=query).items.materialize("alike")
    else:
        ids = sa.select(query.subquery().c.rating + 10)
        sqlsim.connect(connection, table="reviews").items.materialize("alike", exclude=ids)
    calls.clear()
    db = sqlsim.connect(connection, read_only=True)
    assert db.status()[0][1:5:3] == ("ok", None)
    assert [len(db.materialized("alike").neighbors(id)) for id in (1, 3)] == [1, 0]
    assert calls == []
    sqlsim.connect(connection).refresh()
    assert calls
