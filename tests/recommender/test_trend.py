"""`trend` against plain Python, live, stored and in a batch. `tests/servers` adds PostgreSQL."""

import json
from dataclasses import replace

import pytest

import sqlsim
from sqlsim import SqlsimError
from sqlsim.execution.snapshot import open_snapshot
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.trend import TrendConfig
from sqlsim.recommender import batched
from sqlsim.recommender.model import RECOMMEND_DEFAULTS, RecommenderConfig
from tests.helpers import fetch_stored_rows, to_approximate_rows
from tests.macros.support import fetch_file_rows
from tests.recommender.support import (
    BOUNDED_PLANS,
    ReferenceRecommender,
    execute_sql,
    to_ranked_rows,
)
from tests.recommender.trend_contract import (
    DAY,
    RATINGS,
    START,
    USERS,
    TestEveryEngine,  # noqa: F401
    compute_expected_lists,
    generate_timed_ratings,
)
from tests.support import configure_planner, record_plans

pytestmark = pytest.mark.slow


@pytest.fixture
def target(path):
    return path


@pytest.fixture
def memory_db():
    with sqlsim.connect() as db:
        db.load(RATINGS)
        yield db


def test_recommendations_follow_a_redefined_trend(memory_db):
    memory_db.items.materialize("near", "cosine", 2, trend=7)
    memory_db.materialize_recommendations("picks", 12, using="near")
    memory_db.items.materialize("near", "cosine", 2, trend=2)
    memory_db.refresh()
    expected = compute_expected_lists(USERS, 12, 2, neighbors=2)
    assert fetch_stored_rows(memory_db, "picks") == to_ranked_rows(expected)


def test_predictions_ignore_the_trend_of_a_table(memory_db):
    memory_db.items.materialize("plain", "pearson")
    memory_db.items.materialize("trended", "pearson", trend=7)
    pairs = [(user, item) for user in USERS[:3] for item in range(20)]
    expected = to_approximate_rows(memory_db.predict_many(pairs, using="plain"))
    assert memory_db.predict_many(pairs, using="trended") == expected


def test_a_trend_combines_with_a_fit(memory_db):
    options = {"fit": "ridge", "candidate_count": 5, "trend": 7}
    memory_db.items.materialize("fitted", "cosine", None, **options)
    expected = to_approximate_rows(memory_db.recommend(3, 25, using="fitted"))
    assert memory_db.recommend(3, 25, metric="cosine", **options) == expected
    assert memory_db.recommend(3, 25, metric="cosine", **options | {"trend": None}) != expected


@pytest.mark.parametrize("power", [0.5, 3])
def test_bounds_stay_exact(power):
    rows, db = generate_timed_ratings(5, 40, 60, 600), sqlsim.connect()
    db.load(rows)
    configure_planner(db, **BOUNDED_PLANS)
    expected = compute_expected_lists(sorted({row[0] for row in rows}), 2, 5, power, rows)
    options = {"metric": "cosine", "trend": 5, "trend_power": power}
    with record_plans() as plans:
        db.materialize_recommendations("picks", 2, **options)
        for user, expected_rows in expected[:4]:
            assert db.recommend(user, 2, **options) == to_approximate_rows(expected_rows)
    assert fetch_stored_rows(db, "picks") == to_ranked_rows(expected)
    assert {"upper bound", "threshold pruning"} <= set(plans.names)


def test_trend_variants_share_one_scoring_pass(memory_db):
    configure_planner(memory_db, max_sparse_groups=100)
    model = RecommenderConfig.parse({"metric": "cosine", "neighbors": 4}, RECOMMEND_DEFAULTS)
    trends = [TrendConfig(3), TrendConfig(20, 2), None]
    timed_model = replace(model, trend=trends[0])
    inputs = batched.build_snapshot_inputs(memory_db._dataset.source, timed_model)
    with open_snapshot(memory_db._backend, inputs) as (workspace, copies):
        recommender = batched.BatchRecommender.from_snapshot(workspace, copies, timed_model, "Test")
        queries = recommender.compute_trend_variants(RankingConfig(3), trends, fill=True)
        results = [workspace.fetch_rows(query.order_by("user_id", "rank")) for query in queries]
    reference = ReferenceRecommender([row[:3] for row in RATINGS], "items", "cosine", "sum", 4)
    assert results == [
        to_ranked_rows(compute_expected_lists(USERS, 3, 3, neighbors=4)),
        to_ranked_rows(compute_expected_lists(USERS, 3, 20, 2, neighbors=4)),
        to_ranked_rows((user, reference.recommend(user, 3)) for user in USERS),
    ]


def test_a_missing_time_is_the_oldest_and_a_future_time_the_newest(db):
    """With times 0 and 2 days, the factors are (0.25 + 0.5) / 6 and (1 + 0.5) / 6."""
    db.load([(1, 1, 1, START), (1, 2, 1, START + 2 * DAY), (1, 3, 1, START), (1, 4, 1, 4e9)])
    execute_sql(db, "UPDATE sqlsim_ratings SET rated_at = NULL WHERE item_id = 3")
    expected = [(2, 0.25, 1), (4, 0.25, 1), (3, 0.125, 1)]
    assert db.recommend([1], metric="cooccurrence", trend=1) == to_approximate_rows(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trend": "14d"}, "trend.* need the ratings' times"),
        ({"trend": "soon"}, "trend.*'soon'"),
        ({"trend": 0}, "trend must be"),
        ({"trend_power": 2}, "trend_power=2 needs a trend"),
        ({"trend": 1, "trend_power": -1}, "trend_power must be"),
    ],
)
def test_invalid_options_are_rejected(shared_critics, options, message):
    with pytest.raises(SqlsimError, match=message):
        shared_critics.recommend("Toby", **options)
    with pytest.raises(SqlsimError, match=message):
        shared_critics.items.materialize("near", **options)


def test_the_commands_take_a_trend(db, path, cli):
    db.load(RATINGS)
    flags = ["--metric", "cosine", "--trend", "7d", "--trend-power", 2]
    cli("materialize", path, "near", "--of", "items", "-k", 2, *flags)
    ((_, expected),) = compute_expected_lists([3], 10, 7, 2, neighbors=2)
    for arguments in (["--using", "near"], ["--neighbors", 2, *flags]):
        rows = json.loads(
            cli("recommend", path, "--user", 3, "--format", "json", *arguments).stdout
        )
        assert [tuple(row.values()) for row in rows] == to_approximate_rows(expected)


@pytest.mark.parametrize("options", [{"exclude": [4]}, {"fit": "ridge", "trend_power": 2}], ids=str)
def test_the_sql_file_applies_the_stored_trend(tmp_path, options):
    path = tmp_path / "ratings.duckdb"
    with sqlsim.connect(path) as db:
        db.load(RATINGS)
        db.items.materialize("near", "cosine", 2, trend=7, **options)
        db.load([(100 + user, 29, 1, START + 90 * DAY) for user in range(5)])
        expected = db.recommend(USERS[-1], 15, using="near")
    assert {"near", "popularity"} == set(expected.sources)
    rows = fetch_file_rows(path, "recommend/stored.sql", id=USERS[-1], lists="near", k=15)
    assert rows == to_ranked_rows([(USERS[-1], expected)])
