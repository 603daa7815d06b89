"""evaluate: its measures against a Python reference, its splits, and test data leakage."""

import json
import math
import random
from collections import Counter, defaultdict
from statistics import fmean

import pytest
import sqlalchemy as sa

import sqlsim
from benchmarks import splits
from sqlsim import SqlsimError
from sqlsim.evaluation.splits import Split
from tests.conftest import CRITICS
from tests.evaluation.support import TIMED_COLUMNS
from tests.helpers import connect_to_table, generate_ratings, to_approximate_rows
from tests.recommender.support import ReferenceRecommender

pytestmark = pytest.mark.slow

RATINGS = generate_ratings(2, 20, 25, 220)
TEST = [*RATINGS[::5], (0, 777, 4.0), (777, 0, 2.0)]
TRAINING = [row for row in RATINGS if row not in TEST]


def compute_errors(predict):
    scores, mean = [predict(*row[:2]) for row in TEST], fmean(row[2] for row in TRAINING)
    errors = [
        row[2] - (mean if score is None else score) for row, score in zip(TEST, scores, strict=True)
    ]
    rmse = math.sqrt(fmean(error**2 for error in errors))
    return rmse, fmean(map(abs, errors)), scores.count(None) / len(TEST)


def compute_ranking_measures(recommend, k, min_rating):
    relevant, user_measures, listed_items = defaultdict(set), [], set()
    for user, item, rating in TEST:
        if rating >= min_rating and any(row[0] == user for row in TRAINING):
            relevant[user].add(item)
    for user, relevant_items in relevant.items():
        items = recommend(user)[:k]
        listed_items.update(items)
        gains = [
            1 / math.log2(rank + 2) for rank, item in enumerate(items) if item in relevant_items
        ]
        ideal = sum(1 / math.log2(rank + 2) for rank in range(min(k, len(relevant_items))))
        user_measures.append((len(gains) / k, len(gains) / len(relevant_items), sum(gains) / ideal))
    return *map(fmean, zip(*user_measures, strict=True)), len(listed_items) / len(
        {row[1] for row in TRAINING}
    )


@pytest.mark.parametrize(("method", "min_rating"), [("average", None), ("baseline", 4)])
def test_measures_use_only_the_training_part(engine, method, min_rating):
    """The stored ratings include the test's, and the reference never sees those."""
    _, db = connect_to_table(engine, RATINGS, read_only=True)
    reference = ReferenceRecommender(TRAINING, "items", "cosine", method, neighbors=3)
    counts = Counter(row[1] for row in TRAINING)

    def list_popular_items(user):
        unrated = counts.keys() - reference.rated[0][user].keys()
        return sorted(unrated, key=lambda item: (-counts[item], item))

    def list_recommended_items(user):
        return [row[0] for row in reference.recommend(user, 3)]

    expected = (
        *compute_errors(lambda *pair: reference.predict(*pair)[0]),
        *compute_ranking_measures(list_recommended_items, 3, min_rating or 0),
    )
    rows = db.evaluate("cosine", 3, test=TEST, method=method, neighbors=3, min_rating=min_rating)
    assert rows == to_approximate_rows(
        [
            ("cosine", *expected),
            (
                "popularity",
                None,
                None,
                None,
                *compute_ranking_measures(list_popular_items, 3, min_rating or 0),
            ),
            ("mean", *compute_errors(lambda *pair: reference.mean), None, None, None, None),
        ]
    )


def fetch_folds(engine, rows, **options):
    """Return {(user, item): fold} for the split that `options` describe."""
    _, db = connect_to_table(engine, rows, TIMED_COLUMNS)
    ratings = db._dataset.source.select_rows(include_time=True).subquery()
    folds = Split.parse(options, has_test_set=False).assign_folds(ratings, len(rows)).subquery()
    query = sa.select(*folds.c["user_id", "item_id", "fold"])
    return {(user, item): fold for user, item, fold in db._dataset.fetch_rows(query)}


def test_splits_are_balanced_and_portable():
    rows = [(user, item, 1.0, item) for user in range(20) for item in range(20)]
    folds = fetch_folds("duckdb", rows, folds=4, seed=1)
    assert Counter(folds.values()) == dict.fromkeys(range(4), 100)
    assert folds == fetch_folds("sqlite", random.Random(0).sample(rows, 400), folds=4, seed=1)
    first, second = (
        {pair for pair, fold in fetch_folds("duckdb", rows, seed=seed).items() if fold == 0}
        for seed in (0, 1)
    )
    assert len(first) == len(second) == 80
    assert 6 <= len(first & second) <= 28  # 16 by chance
    assert min(len({pair[index] for pair in first}) for index in (0, 1)) >= 17
    latest = fetch_folds("duckdb", rows, split="time", test_size=0.25)
    assert all((fold == 0) == (item >= 15) for (_, item), fold in latest.items())


def test_folds_are_averaged_and_nothing_is_written(engine):
    rows = [(*row, index) for index, row in enumerate(RATINGS)]
    connection, db = connect_to_table(engine, rows, TIMED_COLUMNS)
    options = {"metrics": "msd", "method": "average", "only": "predict"}
    folds = fetch_folds(engine, rows, folds=2)
    parts = [[row for row in RATINGS if folds[row[:2]] == fold] for fold in (0, 1)]
    expected = fmean(db.evaluate(test=part, **options)[0].rmse for part in parts)
    assert db.evaluate(folds=2, **options)[0].rmse == pytest.approx(expected)
    latest = db.evaluate(test=RATINGS[-round(len(rows) / 5) :], **options)
    assert db.evaluate(split="time", **options) == to_approximate_rows(latest)
    assert connection.execute("SELECT * FROM reviews").fetchall() == rows
    assert connection.execute("SELECT name FROM sqlite_master").fetchall() == [("reviews",)]


def test_inapplicable_measures_are_none():
    _, baskets = connect_to_table(
        "duckdb", [row[:2] for row in RATINGS], "user_id INT, item_id INT"
    )
    assert [(row.name, row.rmse) for row in baskets.evaluate()] == [
        ("default", None),
        ("popularity", None),
    ]
    _, db = connect_to_table("duckdb", RATINGS)
    row, _ = db.evaluate(("cosine", {"neighbors": 5}), method="sum")
    assert (row.name, row.rmse) == ("cosine neighbors=5", None)
    assert 0 < row.ndcg < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "kfolds"}, "Did you mean 'kfold'"),
        ({"split": "time"}, "needs the ratings' times"),
        ({"split": "random", "folds": 3}, "folds has no effect"),
        ({"test": TEST, "seed": 1}, "seed has no effect"),
        ({"test_size": 20}, "between 0 and 1"),
        ({"test_size": 1e-9}, "no ratings for testing"),
        ({"folds": 1}, "folds must be"),
        ({"min_rating": 6, "only": "recommend"}, "no list can be evaluated"),
        ({"using": "similar"}, "computed from the test ratings too"),
        ({"metrics": []}, "metrics is empty"),
        ({"metrics": [3]}, "An entry must be .* got 3"),
        ({"shrink": 3}, "Did you mean 'shrinkage'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    _, db = connect_to_table("duckdb", RATINGS)
    with pytest.raises(SqlsimError, match=message):
        db.evaluate(**options)


def test_the_default_beats_its_peers_on_baskets(shared_data, peer_answers):
    training, test = splits.split_ratings(splits.read_ratings(shared_data, "groceries"), seed=104)
    with sqlsim.connect() as db:
        db.load(training)
        default, popularity = db.evaluate(test=test, only="recommend")
    peer_scores = [ndcg for name, ndcg in peer_answers.items() if name.startswith("ndcg")]
    assert default.ndcg > max(popularity.ndcg, *peer_scores)


def test_command_and_plot(cli, tmp_path):
    entries = ["--metric", "default", "--metric", "pearson shrinkage=25"]
    plot = tmp_path / "quality.svg"
    output = cli(
        "evaluate", CRITICS, *entries, "--seed", 3, "-k", 2, "--format", "json", "--plot", plot
    )
    with sqlsim.connect() as db:
        db.load(CRITICS)
        expected = db.evaluate([None, ("pearson", {"shrinkage": 25})], 2, seed=3)
    assert [tuple(row.values()) for row in json.loads(output.stdout)] == to_approximate_rows(
        expected
    )
    assert "NDCG@2" in plot.read_text()
    assert "OPTION=VALUE" in cli("evaluate", CRITICS, "--metric", "pearson 25", status=2).stderr


def test_a_test_set_whose_ids_do_not_match_is_reported(shared_critics):
    unknown_ratings = [("Toby", "Jaws", 3), ("toby", "Just My Luck", 2)]
    with pytest.raises(sqlsim.SqlsimError, match="No test rating has both"):
        shared_critics.evaluate("default", test=unknown_ratings)
    mixed = shared_critics.evaluate(
        "default", test=[*unknown_ratings, ("Toby", "Superman Returns", 4)]
    )
    assert "2 of its 3 ratings have an unknown id" in repr(mixed)
