"""Tests of handles in forked and spawned workers, which tests/servers also runs on PostgreSQL."""

import multiprocessing
import threading

import pytest

import sqlsim
from tests.conftest import CRITICS
from tests.engines.support import run_in_forks
from tests.helpers import generate_ratings, to_approximate_rows


class TestEveryEngine:
    def test_forked_workers_store_every_write(self, target):
        with sqlsim.connect(target) as db:
            db.load([(0, 0, 1), (0, 1, 2)])
            db.items.neighbors(0)

            def load_ratings(worker):
                return sum(db.load([(worker + 1, item, 3)]).ratings for item in range(10))

            assert run_in_forks(load_ratings) == [10] * 4
            db.load([(9, 9, 9)])
            assert db.info().ratings == 2 + 40 + 1

    def test_forked_readers_get_correct_results_during_concurrent_queries(self, target):
        with sqlsim.connect(target) as db:
            db.load(generate_ratings(1, 12, 20, 150))
            db.items.materialize("near", k=5)
            table, stop = db.materialized("near"), threading.Event()

            def fetch_results(user):
                return [[*db.recommend(user, using="near"), *table.neighbors(user)] for _ in "1234"]

            def run_queries_until_stopped():
                while not stop.is_set():
                    fetch_results(0)

            expected = [[*map(to_approximate_rows, fetch_results(user))] for user in range(4)]
            (thread := threading.Thread(target=run_queries_until_stopped)).start()
            try:
                assert run_in_forks(fetch_results) == expected
            finally:
                stop.set()
                thread.join()
            assert fetch_results(1) == expected[1]

    def test_handles_and_results_reach_a_spawned_worker(self, target):
        with sqlsim.connect(target) as db:
            db.load(CRITICS)
            db.items.materialize("near")
            calls = [
                (db.recommend, "Toby"),
                (db.users.neighbors, "Toby"),
                (db.materialized("near").neighbors, "Just My Luck"),
            ]
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                for call, id in calls:
                    assert list(pool.apply(call, [id])) == to_approximate_rows(call(id))
                with pytest.raises(sqlsim.UnknownIdError):
                    pool.apply(db.recommend, ["nobody"])
