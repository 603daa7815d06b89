"""predict and predict_many: published values, peer libraries, edge cases and the command."""

import csv
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa

import sqlsim
from benchmarks import splits
from sqlsim import SqlsimError, UnknownIdError
from sqlsim.storage import schema
from tests.conftest import CRITICS, read_critics_rows
from tests.helpers import connect_to_table, to_approximate_rows

pytestmark = pytest.mark.slow

UNSEEN = ["The Night Listener", "Lady in the Water", "Just My Luck"]
TEXTBOOK = {"by": "users", "metric": "pearson", "method": "average"}
DISJOINT_RATINGS = [(1, 1, 5.0), (1, 2, 3.0), (2, 3, 1.0), (2, 4, 2.0)]


@pytest.mark.parametrize(
    ("by", "metric", "expected"),
    [
        ("users", "pearson", [3.347789526713, 2.832549918264, 2.530980703766]),
        ("users", "euclidean", [3.500247840142, 2.756124293996, 2.461988486074]),
        ("items", "euclidean", [3.182634730539, 2.473087818697, 2.598331870061]),
    ],
)
def test_textbook_predictions(critics, by, metric, expected):
    options = {"by": by, "metric": metric, "method": "average", "neighbors": None}
    expected = pytest.approx(expected, abs=1e-11)
    assert [critics.predict("Toby", item, **options) for item in UNSEEN] == expected
    assert {id: score for id, score, _ in critics.recommend("Toby", **options)}.keys() == {*UNSEEN}
    getattr(critics, by).materialize("near", metric)
    stored = critics.predict_many(
        [("Toby", item) for item in UNSEEN], using="near", method="average"
    )
    assert [row.score for row in stored] == expected


@pytest.mark.parametrize(("side", "neighbors"), [("item", 20), ("user", 30)])
def test_lenskits_predictions(db, shared_data, side, neighbors):
    directory = shared_data / "movielens-small"
    db.load(directory / "ratings.csv")
    with (directory / f"lenskit-{side}-{side}-preds.csv").open() as file:
        expected_scores = {
            (user, item): float(score) for user, item, score in [*csv.reader(file)][1:] if score
        }
    options = {"by": f"{side}s", "metric": "centered_cosine", "method": "centered"}
    predictions = db.predict_many(expected_scores, neighbors=neighbors, clip=False, **options)
    scores = zip(predictions, expected_scores.values(), strict=True)
    mismatches = [row for row, score in scores if abs(row.score - score) > 1e-6]
    assert len(expected_scores) > 1000
    assert len(mismatches) <= 3
    # Each is caused by a tie for the last neighbour, which LensKit breaks differently.
    for user, item, *_ in mismatches:
        rated = sa.select(schema.ratings.c.item_id).where(schema.ratings.c.user_id == user)
        *_, last, runner_up = db.items.neighbors(
            item, "centered_cosine", neighbors + 1, among=rated
        )
        assert runner_up.score == pytest.approx(last.score, abs=1e-9)


@pytest.mark.parametrize(
    ("model", "method", "by", "metric"),
    [
        ("KNNBasic", "average", "users", "msd"),
        ("KNNWithMeans", "centered", "users", "pearson"),
        ("KNNBaseline", "baseline", "items", "pearson_baseline"),
    ],
)
def test_rmse_agrees_with_surprise(shared_data, peer_answers, model, method, by, metric):
    training, test = splits.split_ratings(splits.read_item_subset(shared_data), seed=7)
    db = sqlsim.connect()
    db.load(training)
    report = db.evaluate(metric, test=test, only="predict", by=by, method=method)[0]
    assert report.rmse == pytest.approx(peer_answers[f"rmse {model}"], abs=0.002)


def test_tuned_defaults_apply_only_without_metric_and_method(critics):
    def predict_rating(**options):
        return critics.predict("Toby", "Lady in the Water", **options)

    explicit_options = {
        "metric": "pearson_baseline",
        "method": "baseline",
        "by": "items",
        "neighbors": 40,
    }
    assert predict_rating() == pytest.approx(predict_rating(**explicit_options, damping=0.1))
    assert predict_rating(method="baseline") == pytest.approx(
        predict_rating(**explicit_options, damping=0)
    )
    assert predict_rating() != pytest.approx(predict_rating(metric="pearson_baseline"))


def test_prediction_without_contributions(engine):
    _, db = connect_to_table(engine, DISJOINT_RATINGS)
    assert db.predict(1, 3, metric="cosine", method="average") is None
    assert db.predict(1, 3, metric="cosine", method="centered", by="users") == 4
    assert db.predict(1, 3, metric="cosine", method="centered", by="items") == 1
    assert db.predict_many([("nobody", "nothing")]) == [("nobody", "nothing", 2.75, 0)]


def test_clipping(engine):
    _, db = connect_to_table(engine, [(1, 1, 5.0), (2, 1, 1.0), (2, 2, 5.0)])
    options = {"by": "users", "metric": "cosine", "method": "centered"}
    assert db.predict(1, 2, **options) == 5
    assert db.predict(1, 2, clip=False, **options) == pytest.approx(7)


@pytest.mark.parametrize("options", [{}, TEXTBOOK, {"by": "users", "method": "centered"}])
def test_a_profile_gets_the_prediction_of_an_identical_stored_user(critics, options):
    toby = {item: rating for user, item, rating in read_critics_rows() if user == "Toby"}
    expected = critics.predict("Toby", "Lady in the Water", **options)
    assert critics.predict(toby, "Lady in the Water", **options) == pytest.approx(expected)


@pytest.mark.parametrize("repetitions", [1, 30])
def test_pairs_keep_their_order_and_duplicates(engine, repetitions):
    _, db = connect_to_table(engine, [*DISJOINT_RATINGS, (2, 1, 4.0)])
    pairs = [("1", 3), (9, 1), (1, "3"), (None, "x")] * repetitions
    expected = [(1, 3, 5.0, 1), (9, 1, None, 0), (1, 3, 5.0, 1), (None, "x", None, 0)] * repetitions
    assert db.predict_many(iter(pairs), metric="cosine", method="average") == to_approximate_rows(
        expected
    )
    assert db.predict_many([]) == []


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_pairs_from_a_frame(frame):
    _, db = connect_to_table("duckdb", DISJOINT_RATINGS)
    rows = db.predict_many(frame({"user": [1, 2], "item": [3, 1]}))
    assert [row[:2] for row in rows] == [(1, 3), (2, 1)]


def test_ids_that_mix_numbers_and_text():
    rows = [(1, "a", 5.0), ("two", "a", 4.0), ("two", "b", 2.0)]
    _, db = connect_to_table("sqlite", rows, "user_id INTEGER, item_id TEXT, rating REAL")
    assert db.predict_many([(1, "b")] * 60, metric="cosine", method="average")[0].score == 5


def test_standalone_sql(critics):
    sql = critics.to_sql(critics.predict_query("Toby", "Just My Luck", **TEXTBOOK))
    with critics._dataset.backend.read() as connection:
        assert connection.exec_driver_sql(sql).all() == to_approximate_rows([(2.530980703766, 4)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sum"}, "predicts no rating"),
        ({"method": "mean"}, "Unknown method 'mean'"),
        ({"by": "user"}, "Did you mean 'users'"),
        ({"neighbours": 5}, "Did you mean 'neighbors'"),
        ({"neighbors": 0}, "neighbors must be a whole number"),
        ({"damping": -1}, "damping must be 0 or more"),
        ({"clip": "no"}, "clip must be True or False"),
        ({"using": "nothing"}, "Unknown materialized table 'nothing'"),
    ],
)
def test_bad_options(options, message):
    _, db = connect_to_table("duckdb", DISJOINT_RATINGS)
    with pytest.raises(SqlsimError, match=message):
        db.predict(1, 3, **options)


def test_bad_ids_and_pairs(critics):
    with pytest.raises(UnknownIdError, match="Unknown user 'Tobi'"):
        critics.predict("Tobi", "Just My Luck")
    with pytest.raises(UnknownIdError, match="Unknown item 'Up'"):
        critics.predict("Toby", "Up")
    for pairs in (("Toby", "Up"), [("Toby", "Up", 3)], [({}, "Up")], 5):
        with pytest.raises(SqlsimError, match="pairs must be a list of"):
            critics.predict_many(pairs)


def test_command(cli):
    textbook_flags = [
        CRITICS,
        "--by",
        "users",
        "--metric",
        "pearson",
        "--method",
        "average",
        "--format",
        "json",
    ]
    single_item_flags = [*textbook_flags, "--item", "Just My Luck", "--neighbors", "all"]
    score = pytest.approx(2.530980703766)
    expected = [{"user_id": "Toby", "item_id": "Just My Luck", "score": score, "support": 4}]
    assert json.loads(cli("predict", *single_item_flags, "--user", "Toby").stdout) == expected
    pairs = "item_id,user_id\nJust My Luck,Toby\n"
    assert (
        json.loads(cli("predict", *textbook_flags, "--pairs", "-", input=pairs).stdout) == expected
    )
    rated = [
        f"--rated={item}={rating}" for user, item, rating in read_critics_rows() if user == "Toby"
    ]
    assert json.loads(cli("predict", *single_item_flags, *rated).stdout)[0]["score"] == score
    assert cli("predict", *single_item_flags, "--user", "Toby", "--sql").stdout.startswith("WITH")
    assert "Pass --item" in cli("predict", *textbook_flags, "--user", "Toby", status=2).stderr
    assert (
        "header" in cli("predict", *textbook_flags, "--pairs", "-", input="a,b\n", status=2).stderr
    )
