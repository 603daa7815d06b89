"""A table of recommendations follows the table that it reads."""

import threading
from datetime import timedelta

import pytest

from sqlsim.tables import scheduler, status
from tests.conftest import execute_on_driver
from tests.helpers import to_approximate_rows


@pytest.fixture
def db(db):
    db.load([(1, "a", 5), (1, "b", 1), (1, "c", 4), (2, "a", 4), (2, "c", 1), (3, "a", 2)])
    db.items.materialize("films", "cosine")
    return db


def test_redefining_a_table_refreshes_its_dependents(db):
    db.materialize_recommendations("picks", using="films")
    before = list(db.materialized("picks").recommend(3))
    db.items.materialize("films", "dot")
    expected = db.recommend(3, using="films")
    assert list(db.materialized("picks").recommend(3)) == to_approximate_rows(expected)
    assert before != to_approximate_rows(expected)
    assert (db.status("picks")[0].state, db.status("picks")[0].stale) == ("ok", False)


@pytest.fixture
def failed_dependent(db, path, tmp_path, caplog):
    """`picks`, whose export directory was missing when `films` was redefined."""
    (directory := tmp_path / "exports").mkdir()
    db.materialize_recommendations("picks", using="films", export=directory / "picks.csv")
    directory.rename(tmp_path / "moved")
    db.items.materialize("films", "dot")
    assert "Refreshing 'picks' after 'films' failed" in caplog.text
    assert db.status("picks", quick=True)[0].state == "failed"
    return lambda: (tmp_path / "moved").rename(directory)


@pytest.mark.parametrize("name", [None, "films"])
def test_watch_retries_a_failed_dependent(db, failed_dependent, monkeypatch, name):
    monkeypatch.setattr(scheduler, "RETRY_DELAY", timedelta(0))
    timeout = threading.Timer(30, (stop := threading.Event()).set)
    timeout.start()
    try:
        runs = db.watch(name, stop=stop)
        assert next(runs).kind == "failed"
        failed_dependent()
        assert (next(runs).name, db.status("picks")[0].state) == ("picks", "ok")
        runs.close()
    finally:
        timeout.cancel()
    assert not db.refresh(due=True)


def test_a_dependent_that_missed_its_refresh_is_overdue(db, path):
    db.materialize_recommendations("picks", using="films")
    moment = db.status("films")[0].refreshed_at.replace(tzinfo=None) - 10 * status.OVERDUE_TOLERANCE
    update = "UPDATE sqlsim_tables SET refreshed_at = ? WHERE name = ?"
    execute_on_driver(
        path, (update, (str(moment), "films")), (update, ("2020-01-01 00:00:00", "picks"))
    )
    assert db.status("picks", quick=True)[0].state == "overdue"
    assert [run.name for run in db.refresh(due=True)] == ["picks"]
