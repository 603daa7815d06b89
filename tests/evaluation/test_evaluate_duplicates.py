"""evaluate and tune on events with duplicates: they split first, and then merge each part."""

from statistics import fmean

import duckdb
import pandas as pd
import pytest

import sqlsim
from tests.evaluation.support import (
    AGGREGATES,
    COLUMNS,
    START,
    TIMED_COLUMNS,
    compute_ndcg,
    generate_events,
    get_rows,
    merge_events,
    split_events,
)
from tests.helpers import connect_to_table, to_approximate_rows


@pytest.mark.parametrize("split", ["time", "user_time"])
@pytest.mark.parametrize("duplicates", AGGREGATES)
def test_each_part_is_merged_after_the_split(split, duplicates):
    events = generate_events()
    training, test = (merge_events(part, duplicates) for part in split_events(events, split))
    _, db = connect_to_table("duckdb", get_rows(events), TIMED_COLUMNS, duplicates=duplicates)
    _, trained = connect_to_table("duckdb", get_rows(training), TIMED_COLUMNS)
    row, *_, mean = db.evaluate("cosine", 3, split=split)
    assert row.ndcg == pytest.approx(compute_ndcg(trained, training, test, 3, metric="cosine"))
    assert mean.mae == pytest.approx((test.rating - training.rating.mean()).abs().mean())


@pytest.mark.parametrize("options", [{"include_rated": True}, {"until": "2023-11-14T23:30"}])
def test_lists_are_those_of_the_training_events(engine, options):
    training, test = split_events(events := generate_events(), "time")
    options = {"metric": "cosine", **options}
    db, trained, tested = (
        connect_to_table(engine, get_rows(part), TIMED_COLUMNS, duplicates="sum")[1]
        for part in (events, training, test)
    )
    result = db.evaluate(options, 3, split="time", only="recommend")
    assert result[0].ndcg == pytest.approx(compute_ndcg(trained, training, test, 3, **options))
    assert trained.evaluate(options, 3, test=tested, only="recommend") == to_approximate_rows(
        result
    )
    duplicates = merge_events(test, "sum").merge(merge_events(training, "sum"), on=COLUMNS[:2])
    assert result.basis[-1] == ("repeats", duplicates.user_id.nunique(), len(duplicates))
    assert result.notes == []


def test_tune_chooses_on_a_time_split_of_the_training_events():
    training, _ = split_events(events := generate_events(), "time")
    inner_training, validation = split_events(training, "time")
    db, trained = (
        connect_to_table("duckdb", get_rows(part), TIMED_COLUMNS)[1]
        for part in (events, inner_training)
    )
    result = db.tune({"metric": "cosine", "include_rated": [False, True]}, 3, split="time")
    expected = [
        compute_ndcg(trained, inner_training, validation, 3, metric="cosine", include_rated=flag)
        for flag in (True, False)
    ]
    assert [trial.score for trial in result.trials] == pytest.approx(expected)


def test_a_random_split_keeps_a_pairs_events_together():
    events = generate_events()
    db, merged = (
        connect_to_table("duckdb", get_rows(part), TIMED_COLUMNS, duplicates="sum")[1]
        for part in (events, merge_events(events, "sum"))
    )
    assert db.evaluate("cosine", 3, folds=2) == to_approximate_rows(
        merged.evaluate("cosine", 3, folds=2)
    )


@pytest.mark.parametrize("split", ["time", "user_time"])
def test_simultaneous_rows_of_a_pair_are_not_separated(engine, split):
    rows = [(1, 1, 1.0, START), (1, 2, 1.0, START + 1), *[(1, 3, 1.0, START + 2)] * 3]
    _, db = connect_to_table(engine, rows, TIMED_COLUMNS, duplicates="sum")
    assert db.evaluate("cosine", split=split, only="predict")[-1].mae == 2


@pytest.mark.parametrize("has_times", [True, False])
def test_include_rated_credits_a_duplicate_in_a_test_set(engine, has_times):
    rows = [(item // 2, item, 1.0, START) for item in range(6)]
    _, db = connect_to_table(engine, rows, TIMED_COLUMNS)
    test = pd.DataFrame([(*row[:3], START + 60) for row in rows], columns=COLUMNS)
    test = test if has_times else test.drop(columns="time")
    result = db.evaluate(k=2, test=test, include_rated=True, only="recommend")
    assert result[0].ndcg == 1
    assert bool(result.notes) is not has_times


def test_a_stored_test_rating_is_not_trained_on():
    rows = [(user, item, item * 4.0, START + item) for user in range(3) for item in (0, 1)]
    _, db = connect_to_table("duckdb", rows, TIMED_COLUMNS)
    test = pd.DataFrame(rows[1::2], columns=COLUMNS)
    timed = db.evaluate("cosine", test=test, include_rated=True)
    assert (timed[0].ndcg, timed[-1].mae) == (0, 4)
    assert db.evaluate("cosine", test=test.drop(columns="time"), include_rated=True)[-1].mae == 4


def test_a_time_split_of_loaded_ratings_notes_that_duplicates_are_merged():
    with sqlsim.connect() as db:
        db.load(generate_events())
        assert "load has merged" in repr(db.tune("cosine", 3, split="user_time"))
        assert db.evaluate("cosine", 3, only="recommend").notes == []


def test_unknown_test_users_are_counted_separately(engine):
    _, db = connect_to_table(engine, get_rows(generate_events()), TIMED_COLUMNS)
    result = db.evaluate("cosine", test=[(1, 1, 1), (97, 1, 2), (98, 1, 3), (99, 1, 4), (99, 2, 4)])
    assert {("predictions", 4, 5), ("no training ratings", 3, 4)} <= set(result.basis)
    assert result.intervals[0].low is not None


def test_large_seeds_give_different_splits():
    _, db = connect_to_table("duckdb", get_rows(generate_events()), TIMED_COLUMNS)
    seeds = (2**31 - 1, 2**31, 2**70)
    results = [db.evaluate("cosine", seed=seed, only="predict") for seed in seeds]
    assert len({result[-1].rmse for result in results}) == len(seeds)
    assert results[-1].split.endswith(f"seed {2**70}")


@pytest.mark.slow
def test_popularity_on_a_shops_orders_matches_pandas(shared_data):
    lines = pd.read_parquet(shared_data / "online-retail" / "order_lines.parquet")
    events = lines[["customer_id", "sku", "ordered_at"]].dropna()
    events = events.set_axis(["user_id", "item_id", "time"], axis=1).astype({"user_id": int})
    is_test = events.time >= events.time.quantile(0.8)
    training, test = (events[mask].drop_duplicates(COLUMNS[:2]) for mask in (~is_test, is_test))
    counts = training.item_id.value_counts()
    popular = sorted(counts.index, key=lambda item: (-counts[item], item))
    seen, recalls = training.groupby("user_id").item_id.agg(set), []
    for user, items in test[test.user_id.isin(seen.index)].groupby("user_id").item_id:
        listed = [item for item in popular if item not in seen[user]][:10]
        recalls.append(items.isin(listed).mean())

    connection = duckdb.connect()
    connection.from_df(events).create("events")
    db = sqlsim.connect(connection, table="events")
    default, popularity, _ = db.evaluate(split="time", test_size=float(is_test.mean()))
    assert popularity.recall == pytest.approx(fmean(recalls))
    connection.from_df(training).create("training")
    trained = sqlsim.connect(connection, table="training")
    assert default.ndcg == pytest.approx(compute_ndcg(trained, training, test, 10))


def test_a_test_set_is_merged_by_the_handles_policy():
    _, db = connect_to_table(
        "duckdb", [(1, 1, 1.0, START), (2, 2, 1.0, START)], TIMED_COLUMNS, duplicates="sum"
    )
    assert db.evaluate("cosine", test=[(1, 2, 2), (1, 2, 3)], only="predict")[-1].mae == 4
