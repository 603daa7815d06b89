"""No result is stale after another connection changes rows, keys or tables."""

import gc
import multiprocessing
import threading
import tracemalloc

import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.sources.versions import VersionedValue
from tests.conftest import execute_on_driver
from tests.helpers import connect_in_memory, connect_to_table, generate_ratings
from tests.sources.versions_contract import (
    REVIEWS,
    TestEveryEngine,  # noqa: F401
)


@pytest.fixture(params=["file", "connection"])
def database(request, engine, path):
    """(what `connect` takes, a function that runs statements as the application would)"""
    if request.param == "file":
        return path, lambda *statements: execute_on_driver(path, *statements)
    connection = connect_in_memory(engine)
    return connection, lambda *statements: [connection.execute(sql) for sql in statements]


def test_an_error_suggests_no_label_of_another_source(path):
    execute_on_driver(path, *REVIEWS)
    with sqlsim.connect(path, table=sa.text("SELECT * FROM reviews WHERE item_id < 3")) as db:
        db.load_labels({2: "Green tea", 3: "Secret tea"})
        with pytest.raises(sqlsim.UnknownIdError, match=r"Did you mean 'Green tea'\?$"):
            db.items.find("tea")


def test_a_mapping_with_two_values_for_an_id_is_an_error(shared_critics):
    import pandas as pd

    teams = pd.Series(["a", "b"], index=["Toby", "Toby"])
    with pytest.raises(sqlsim.SqlsimError, match="several values for the id 'Toby'"):
        shared_critics.users.neighbors("Toby", same=teams)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_inherits_no_lock_from_a_computation_in_another_thread():
    is_computing, may_finish = threading.Event(), threading.Event()

    def compute_value():
        if threading.current_thread() is thread:
            is_computing.set()
            may_finish.wait()

    value = VersionedValue(compute_value)
    thread = threading.Thread(target=value.get)
    thread.start()
    is_computing.wait()
    child = multiprocessing.get_context("fork").Process(target=value.get, daemon=True)
    child.start()
    child.join(30)
    may_finish.set()
    thread.join()
    assert child.exitcode == 0


def test_long_filter_lists_do_not_accumulate_in_memory():
    _, db = connect_to_table("sqlite", generate_ratings(1, 10, 10, 50))
    db.items.neighbors(0, among=[1])
    tracemalloc.start()
    try:
        for call in range(12):
            db.items.neighbors(0, among=range(call, 40_000))
        gc.collect()
        open_bytes = tracemalloc.get_traced_memory()[0]
        db.close()
        gc.collect()
        closed_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert open_bytes < 10e6  # all twelve statements would take 25 MB
    assert closed_bytes < 2e6
