"""The default search of `tune`, and its choice of splits."""

import random
import shlex

import pytest

import sqlsim
from tests.evaluation.support import START
from tests.helpers import generate_ratings

pytestmark = pytest.mark.slow
DAY = 86400


def generate_trending_ratings(user_count):
    """Generate 50 days of ratings, in which a window of popular items moves by one each day."""
    generator = random.Random(0)
    return [
        (user, day + generator.randrange(25), 1.0, START + day * DAY + user)
        for user in range(user_count)
        for day in generator.sample(range(50), 8)
    ]


def connect_to_ratings(rows, target=None):
    db = sqlsim.connect(target)
    db.load(rows)
    return db


def test_default_search_splits_by_time_and_finds_the_trend():
    db = connect_to_ratings(generate_trending_ratings(150))
    result = db.tune(k=5)
    assert result.split == "The latest 20% held out"
    assert "trend" in result.best
    for option in ("fit=ridge", "half_life=", "trend_power="):
        assert any(option in trial.name for trial in result.trials)
    tuned, default, *_ = db.evaluate([result.best, None], 5, split="time", only="recommend")
    assert result[0].ndcg == pytest.approx(tuned.ndcg)
    assert tuned.ndcg > default.ndcg


def test_few_users_fall_back_to_a_random_split_with_a_note():
    db = connect_to_ratings(generate_trending_ratings(30))
    result = db.tune("cosine", 3)
    assert result.split.startswith("A random 20%")
    assert "pass split='time'" in result.notes[-1]
    assert db.tune("cosine", 3, seed=0).notes == []


def test_a_later_test_set_gets_a_validation_split_by_time():
    rows, cutoff = generate_trending_ratings(40), START + 40 * DAY
    rows = list({row[:2]: row for row in rows}.values())
    training = connect_to_ratings([row for row in rows if row[3] < cutoff])
    result = training.tune("cosine", 3, test=[row for row in rows if row[3] >= cutoff])
    expected = training.evaluate("cosine", 3, split="time", only="recommend")
    assert result.trials[0].score == pytest.approx(expected[0].ndcg, abs=0.02)
    assert result.trials[0].users == expected.basis[0].users


def test_search_keeps_the_options_of_the_call_and_skips_inapplicable_ones():
    result = connect_to_ratings(generate_ratings(3, 30, 20, 250)).tune(k=3, by="users", neighbors=7)
    assert (result.best["by"], result.best["neighbors"]) == ("users", 7)
    names = [trial.name for trial in result.trials]
    assert len(set(names)) == len(names) == 8
    assert not any("fit" in name or "trend" in name or "half_life" in name for name in names)


def test_the_printed_commands_keep_fit_and_trend(cli, path):
    connect_to_ratings(generate_trending_ratings(30), path).close()
    entry = "cosine fit=ridge regularization=5 trend=3d neighbors=10"
    stderr = cli("tune", path, "--metric", entry).stderr
    materialize, recommend = (shlex.split(line)[1:] for line in stderr.splitlines()[-2:])
    cli(*materialize)
    flags = "--metric cosine --fit ridge --regularization 5 --trend 3d --neighbors 10"
    live = cli("recommend", path, "--user", 0, *flags.split())
    assert cli(*recommend[:-1], 0).stdout == live.stdout
