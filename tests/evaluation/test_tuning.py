"""Intervals, the split by each user's time, and `tune`."""

import random
import shlex
from collections import Counter

import pytest
from scipy import stats

import sqlsim
from sqlsim.evaluation import search
from sqlsim.evaluation.intervals import Estimate
from tests.helpers import generate_ratings, to_approximate_rows
from tests.support import configure_planner

pytestmark = pytest.mark.slow
RATINGS = [
    (*row, 1_700_000_000 + index) for index, row in enumerate(generate_ratings(3, 60, 30, 700))
]


@pytest.fixture(scope="module")
def db():
    db = sqlsim.connect()
    db.load(RATINGS)
    return db


def create_estimate(rows, take_root=False):
    """Create a one-fold estimate from each user's (amount, weight)."""
    estimate = Estimate(take_root=take_root)
    estimate.add_fold([(user, *row) for user, row in enumerate(rows)])
    return estimate


@pytest.mark.parametrize("user_count", [23, 200])
def test_intervals_cover_the_true_value(user_count):
    generator, covered = random.Random(user_count), Counter()
    for _ in range(500):
        # Most users get no hit, and one user's errors are correlated.
        proportions = [
            (generator.random() * (generator.random() < 0.2), 1) for _ in range(user_count)
        ]
        counts = [generator.choice([1, 2, 10]) for _ in range(user_count)]
        squares = [(n * generator.expovariate(1 / 4), n) for n in counts]
        for name, rows, true_value in (("proportion", proportions, 0.1), ("error", squares, 2)):
            low, high = create_estimate(rows, name == "error").compute_interval(
                is_proportion=name == "proportion"
            )
            covered[name] += low <= true_value <= high
        noise = [(value + generator.gauss(0, 0.01), 1) for value, _ in proportions]
        covered["indistinguishable"] += create_estimate(proportions).is_indistinguishable_from(
            create_estimate(noise)
        )
    assert all(0.88 * 500 < count < 0.99 * 500 for count in covered.values()), covered


def test_the_comparison_is_the_paired_t_test():
    generator = random.Random(1)
    for _ in range(50):
        a = [generator.random() for _ in range(12)]
        b = [value + generator.gauss(0.05, 0.1) for value in a]
        is_indistinguishable = create_estimate(
            [(value, 1) for value in a]
        ).is_indistinguishable_from(create_estimate([(value, 1) for value in b]))
        assert is_indistinguishable == (stats.ttest_rel(a, b).pvalue > 0.05)


@pytest.mark.parametrize("size", [1, 3, 0.25])
def test_each_users_latest_ratings_are_held_out(db, size):
    test = []
    for user in {row[0] for row in RATINGS}:
        user_ratings = [row for row in RATINGS if row[0] == user]
        test_count = min(
            size if size >= 1 else int(len(user_ratings) * size + 0.5), len(user_ratings) - 1
        )
        test += user_ratings[len(user_ratings) - test_count :]
    result = db.evaluate("cosine", split="user_time", test_size=size)
    assert list(result) == to_approximate_rows(db.evaluate("cosine", test=test))
    assert result.basis[1] == ("lists", len({row[0] for row in test}), len(test))


def test_an_evaluation_reports_its_basis(db):
    test = [(0, 29, 5), (0, 28, 1), (1, 28, 1), (2, 27, 4), (3, 27, 4), (999, 1, 5)]
    result = db.evaluate(["cosine", "cosine"], test=test, min_rating=4)
    assert result.basis == [
        ("predictions", 5, 6),
        ("lists", 3, 3),
        ("no training ratings", 1, 1),
        ("no relevant test rating", 1, 1),
    ]
    assert "leave out 1 test rating of 1 user with no training ratings" in repr(result)
    assert len(result.intervals) == 7 + 7 + 4 + 4 + 3
    assert all(row.low <= row.value <= row.high for row in result.intervals)
    assert result.intervals[:7] == result.intervals[7:14]


def test_a_parameter_goes_to_the_metrics_that_declare_it(db):
    default, cosine, *_ = db.evaluate([None, "cosine"], beta=0.1)
    assert default.rmse == pytest.approx(db.evaluate(only="predict")[0].rmse)
    assert default[4:] == pytest.approx(db.evaluate({"beta": 0.1})[0][4:])
    assert default[4:] != pytest.approx(db.evaluate()[0][4:])
    assert [cosine] == to_approximate_rows(db.evaluate("cosine")[:1])
    with pytest.raises(sqlsim.SqlsimError, match="parameter beta"):
        db.evaluate("cosine", beta=0.1)


@pytest.mark.parametrize(
    ("only", "grid"),
    [
        (
            "recommend",
            {
                "metric": ["rp3beta", "jaccard", "tversky"],
                "shrinkage": [0, 5],
                "neighbors": [3, None],
            },
        ),
        (
            "predict",
            {"metric": ["pearson", "pearson_baseline"], "shrinkage": [0, 50], "neighbors": [3, 9]},
        ),
    ],
)
def test_sharing_sums_changes_no_score(db, only, grid):
    shared = db.tune(grid, 5, only=only)
    with sqlsim.connect() as unshared_db:
        unshared_db.load(RATINGS)
        unshared = configure_planner(unshared_db, max_shared_pairs=0).tune(grid, 5, only=only)
    assert sorted(unshared.trials) == to_approximate_rows(sorted(shared.trials))
    assert shared[0].name == shared.trials[0].name
    assert [shared[0][1:]] == to_approximate_rows([db.evaluate(shared.best, 5, only=only)[0][1:]])


def test_selection_ignores_the_test_part_and_eliminates_candidates(monkeypatch):
    monkeypatch.setattr(search, "INITIAL_SAMPLE_USERS", 10)
    grid = ("cosine", {"neighbors": [1, 2, 3, 5, 8, 13]})
    results = []
    for test in ([(user, 100, 1) for user in range(9)], [(user, 101, 1) for user in range(9)]):
        with sqlsim.connect() as db:
            db.load(RATINGS + [(*row, 0) for row in test])
            results.append(db.tune(grid, 3, test=test))
    assert list(results[0].trials) == to_approximate_rows(results[1].trials)
    assert [trial.users > 10 for trial in results[0].trials] == [True] * 3 + [False] * 3


def test_the_command_prints_runnable_commands(cli, path):
    with sqlsim.connect(path) as db:
        db.load(RATINGS)
    stderr = cli("tune", path, "--metric", "rp3beta beta=0.2,0.4 neighbors=5").stderr
    materialize_command, recommend_command = (
        shlex.split(line)[1:] for line in stderr.splitlines()[-2:]
    )
    cli(*materialize_command)
    beta = materialize_command[materialize_command.index("--beta") + 1]
    live = cli(
        "recommend", path, "--user", 0, "--metric", "rp3beta", "--beta", beta, "--neighbors", 5
    )
    assert cli(*recommend_command[:-1], 0).stdout == live.stdout
