"""Metrics that users register."""

import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.functions import ratio, sqrt
from sqlsim.metrics import Parameter, registry
from tests.helpers import (
    connect_to_table,
    fetch_live_rows,
    fetch_stored_rows,
    generate_ratings,
    to_approximate_rows,
)
from tests.support import configure_planner

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))


def assert_equals_live(db, rows, **options):
    users = [user for user, _, _ in rows]
    assert fetch_stored_rows(db, "t") == to_approximate_rows(
        fetch_live_rows(db.users, users, **options)
    )


def test_it_works_live_and_materialized(engine):
    @sqlsim.register_metric("shared", range=(0, 1), parameters={"margin": Parameter(0, low=0)})
    def outrates(s, margin):
        return ratio(s.sum("higher", sa.case((s.x > s.y + margin, 1), else_=0)), s.n)

    rows = [(1, 1, 5), (1, 2, 3), (2, 1, 1), (2, 2, 2), (3, 1, 4), (3, 2, 5)]
    connection, db = connect_to_table(engine, rows)
    assert db.users.neighbors(1, "outrates", margin=1) == [(2, 0.5, 2), (3, 0, 2)]
    db.users.materialize("t", "outrates", margin=1)
    connection.execute("UPDATE reviews SET rating = 1 WHERE user_id = 3")
    db.refresh()
    assert_equals_live(db, rows, metric="outrates", margin=1)


def test_its_least_overlap_holds_live_and_materialized():
    @sqlsim.register_metric("shared", least_overlap=3, symmetric=True)
    def thick(s):
        return s.xy

    rows = generate_ratings(1, 70, 10, 250)
    _, db = connect_to_table("duckdb", rows)
    db.users.materialize("t", "thick")
    assert min(row[4] for row in fetch_stored_rows(db, "t")) == 3
    assert_equals_live(db, rows, metric="thick")


@pytest.mark.parametrize("name", ["id", "bar", "floor", "length", "x", "feature"])
def test_its_figures_may_have_any_name(name):
    @sqlsim.register_metric("vector", symmetric=True)
    def mine(s):
        xx, yy = s.totals(name, s.x * s.x)
        one = s.window(name, sa.func.max(s.x / s.x))
        return ratio(s.sum(name, s.x * s.y * one), sqrt(xx * yy))

    rows = generate_ratings(1, 20, 20, 120)
    _, db = connect_to_table("duckdb", rows)
    db.users.materialize("t", "mine")
    assert_equals_live(db, rows, metric="cosine")


@pytest.mark.parametrize("options", [{}, {"shrinkage": 2}])
@pytest.mark.parametrize("lowest", [0, 0.2])
def test_scores_that_are_clipped_into_its_range_still_tie(lowest, options):
    @sqlsim.register_metric("vector", range=(lowest, 1), symmetric=True)
    def clipped(s):
        xx, yy = s.squares
        return ratio(s.xy, sqrt(xx * yy))

    rows = generate_ratings(2, 400, 400, 1200, values=(-2, -1, 1, 2))
    _, db = connect_to_table("duckdb", rows, threads=1)
    configure_planner(db, max_single_statement_rows=0, max_sparse_groups=100)
    db.users.materialize("t", "clipped", **options)
    assert_equals_live(db, rows, metric="clipped", **options)


def test_an_edited_formula_rebuilds_the_table(engine):
    def register_test_metric(factor):
        @sqlsim.register_metric("vector", symmetric=True)
        def mine(s):
            return s.xy * factor

    rows = generate_ratings(3, 30, 30, 200)
    _, db = connect_to_table(engine, rows)
    register_test_metric(1)
    db.users.materialize("t", "mine")
    register_test_metric(1)
    assert db.refresh()[0].kind == "unchanged"
    register_test_metric(2)
    assert db.status()[0].stale
    assert db.refresh()[0].kind == "full"
    assert_equals_live(db, rows, metric="mine")


def test_a_built_in_metric_cannot_be_replaced():
    def cosine(s):
        return s.n

    with pytest.raises(sqlsim.SqlsimError, match="already a metric 'cosine'"):
        sqlsim.register_metric("set")(cosine)
