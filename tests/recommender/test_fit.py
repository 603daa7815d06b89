"""`fit="ridge"` against NumPy's solver, live and materialized. `tests/servers` adds PostgreSQL."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from sqlsim import SqlsimError
from tests.conftest import CRITICS, execute_on_driver
from tests.helpers import connect_to_table, fetch_stored_rows, generate_ratings, to_approximate_rows
from tests.recommender.fit_contract import (
    FIT,
    RATINGS,
    TestEveryEngine,  # noqa: F401
    assert_table_has_weights,
)
from tests.recommender.support import get_ids, solve_ridge_weights, to_ranked_rows
from tests.support import configure_planner

pytestmark = pytest.mark.slow


@pytest.fixture
def target(path):
    return path


@settings(max_examples=12)
@given(
    seed=st.integers(0, 1000),
    metric=st.sampled_from(["cosine", "rp3beta", "pearson", "jaccard", "manhattan_distance"]),
    candidate_count=st.sampled_from([1, 5, 50]),
    regularization=st.sampled_from([0.5, 100]),
)
def test_many_blocks_give_numpys_weights(seed, metric, candidate_count, regularization):
    rows = generate_ratings(seed, 25, 20, 150, values=(-1, 0, 2, 3, 5))
    db = configure_planner(connect_to_table("duckdb", rows)[1], max_sparse_groups=300)
    options = {"candidate_count": candidate_count, "regularization": regularization}
    db.items.materialize("fitted", metric, None, fit="ridge", **options)
    assert_table_has_weights(db, "fitted", solve_ridge_weights(rows, metric, **options))


def test_identical_items_share_their_weight():
    """Three items with the same 4 users: (4 + λ)·w + 4·w = 4, so w = 0.4 for λ = 2."""
    _, db = connect_to_table("duckdb", [(user, item, 1) for user in range(4) for item in range(3)])
    db.items.materialize("fitted", "cosine", fit="ridge", regularization=2)
    expected = [(1, 0.4, 4), (2, 0.4, 4)]
    assert db.materialized("fitted").neighbors(0) == to_approximate_rows(expected)


def test_rules_and_k_apply_to_the_fitted_weights():
    _, db = connect_to_table("duckdb", RATINGS)
    groups = {item: item % 2 for item in range(25)}
    db.items.materialize("all_weights", "manhattan_distance", None, **FIT)
    rules = {"exclude": [0], "same": groups}
    db.items.materialize("fitted", "manhattan_distance", 2, ids=range(10), **rules, **FIT)
    table = db.materialized("all_weights")
    expected = [(item, table.neighbors(item, 2, **rules)) for item in range(10)]
    assert len(to_ranked_rows(expected)) > 5
    assert fetch_stored_rows(db, "fitted") == to_ranked_rows(expected)
    scores = {row.id: row.score for row in db.recommend([3], None, using="all_weights")}
    assert scores == pytest.approx({row.id: row.score for row in table.neighbors(3)})


def test_max_frequency_removes_a_user_from_the_fit():
    _, db = connect_to_table("duckdb", [*RATINGS, *((777, item, 1) for item in range(40))])
    db.items.materialize("fitted", "cosine", None, max_frequency=30, **FIT)
    assert_table_has_weights(db, "fitted", solve_ridge_weights(RATINGS, "cosine", 6, 3))


def test_no_ratings_and_no_shared_users(engine):
    _, db = connect_to_table(engine, [])
    assert db.items.materialize("fitted", fit="ridge").entities == 0
    assert db.recommend([], fit="ridge") == []
    _, db = connect_to_table(engine, [(1, 1, 1), (2, 2, 1)])
    assert db.recommend(1, fit="ridge") == [(2, None, 0)]
    assert get_ids(db.recommend(9, fit="ridge", unknown="skip")) == [1, 2]


def test_ids_that_mix_numbers_and_text():
    rows = [(1, "a", 5.0), ("two", "a", 4.0), ("two", "b", 2.0)]
    _, db = connect_to_table("sqlite", rows, "user_id INTEGER, item_id TEXT, rating REAL")
    assert db.recommend(1, fit="ridge", regularization=2) == to_approximate_rows([("b", 1.25, 1)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit": "lasso"}, "Unknown fit 'lasso'"),
        ({"fit": True}, "Unknown fit True"),
        ({"candidate_count": 5}, "candidate_count=5 needs fit='ridge'"),
        ({"fit": "ridge", "candidate_count": 0}, "candidate_count must be"),
        ({"fit": "ridge", "candidate_count": 5000}, "at most 1000"),
        ({"fit": "ridge", "regularization": 0}, "regularization must be"),
    ],
)
def test_invalid_options_are_rejected(shared_critics, options, message):
    with pytest.raises(SqlsimError, match=message):
        shared_critics.recommend("Toby", **options)
    with pytest.raises(SqlsimError, match=message):
        shared_critics.items.materialize("fitted", **options)


def test_fit_applies_only_to_summed_item_similarities(critics):
    critics.items.materialize("near")
    records = critics.records("sqlsim_ratings", id_column="item_id", categories="user_id")
    for call, message in [
        (lambda: critics.recommend("Toby", by="users", fit="ridge"), "got by='users'"),
        (lambda: critics.recommend("Toby", method="average", fit="ridge"), "method='average'"),
        (lambda: critics.recommend("Toby", using="near", fit="ridge"), "fit cannot change"),
        (lambda: critics.predict("Toby", "Just My Luck", fit="ridge"), "option of recommend"),
        (lambda: critics.users.materialize("peers", fit="ridge"), "items, not of users"),
        (lambda: records.materialize("alike", fit="ridge"), "not of records"),
    ]:
        with pytest.raises(SqlsimError, match=message):
            call()


def test_the_commands_the_export_and_the_macro_use_the_weights(cli, tmp_path):
    path, export = tmp_path / "films.duckdb", tmp_path / "fitted.parquet"
    flags = ["--metric", "cosine", "--fit", "ridge", "--candidate-count", 3, "--regularization", 2]
    cli("load", path, CRITICS)
    cli("materialize", path, "fitted", "--of", "items", "--export", export, *flags)
    output = cli("recommend", path, "--user", "Toby", "--format", "json", *flags).stdout
    with sqlsim.connect(path) as db:
        db.store_macros()
        expected = to_approximate_rows(db.recommend("Toby", using="fitted"))
    assert [tuple(row.values()) for row in json.loads(output)] == expected
    call = f"sqlsim_recommend('sqlsim_ratings', user_id, item_id, rating, '{export}', 'Toby')"
    assert execute_on_driver(path, f"SELECT item_id, score, support FROM {call}") == expected
