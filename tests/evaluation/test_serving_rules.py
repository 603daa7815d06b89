"""evaluate with cutoff, serving rules, external lists and the recent popularity baseline."""

import json
import math
from datetime import UTC, datetime
from statistics import fmean

import pandas as pd
import pytest
import sqlalchemy as sa

import sqlsim
from tests.evaluation.support import START, TIMED_COLUMNS, compute_ndcg, generate_events, get_rows
from tests.helpers import connect_to_table, to_approximate_rows

DAY = 86400
EVENTS = generate_events(120).assign(time=lambda frame: START + frame.index * DAY)
CUTOFF = START + 90 * DAY
TRAINING, TEST = EVENTS[EVENTS.time < CUTOFF], EVENTS[EVENTS.time >= CUTOFF]
BRANDS = {item: item % 3 for item in range(20)}
RULES = {"among": range(1, 17), "exclude": [2, 5], "limit_per": (BRANDS, 1)}


def connect_to_events(engine, events=EVENTS):
    return connect_to_table(engine, get_rows(events), TIMED_COLUMNS)[1]


def compute_list_ndcg(get_items, k=3):
    """Compute the mean NDCG on `TEST` of `get_items(user)`, without the user's training items."""
    scores = []
    for user, items in TEST.groupby("user_id").item_id:
        rated, relevant = set(TRAINING[TRAINING.user_id == user].item_id), set(items)
        listed = [item for item in get_items(user) if item not in rated][:k]
        dcg = sum(1 / math.log2(rank + 2) for rank, item in enumerate(listed) if item in relevant)
        scores.append(dcg / sum(1 / math.log2(rank + 2) for rank in range(min(k, len(relevant)))))
    return fmean(scores)


@pytest.mark.parametrize(
    "rules", [{}, RULES, {"exclude": sa.text("SELECT item_id FROM reviews WHERE item_id % 2 = 0")}]
)
def test_measures_are_those_of_the_served_lists(engine, rules):
    db, trained = connect_to_events(engine), connect_to_events(engine, TRAINING)
    entries = [{"metric": "cosine"}, {"metric": "cosine", "trend": "3d"}, {"fit": "ridge"}]
    cutoff = datetime.fromtimestamp(CUTOFF, UTC)
    result = db.evaluate(entries, 3, cutoff=cutoff, only="recommend", **rules)
    expected = [compute_ndcg(trained, TRAINING, TEST, 3, **entry, **rules) for entry in entries]
    assert [row.ndcg for row in result[:3]] == pytest.approx(expected)
    assert result.split == "The ratings from 2024-02-12 22:13:20 UTC on held out"


def test_recent_popularity_halves_a_user_every_14_days(engine):
    pairs = TRAINING.groupby(["user_id", "item_id"], as_index=False).time.max()
    weights = 0.5 ** ((pairs.time.max() - pairs.time) / (14 * DAY))
    items = weights.groupby(pairs.item_id).sum().sort_values(ascending=False).index
    _, popularity, recent, mean = connect_to_events(engine).evaluate(k=3, cutoff=CUTOFF)
    assert (recent.name, mean.name) == ("recent popularity", "mean")
    assert recent.ndcg == pytest.approx(compute_list_ndcg(lambda user: items))
    assert recent.ndcg != popularity.ndcg


def test_times_that_a_trend_rejects_have_no_recent_popularity():
    db = connect_to_events("duckdb", EVENTS.assign(time=45000 + EVENTS.index))
    assert [row.name for row in db.evaluate(only="recommend")] == ["default", "popularity"]


def test_external_lists_are_measured_like_the_model_that_made_them(engine):
    db, trained = connect_to_events(engine), connect_to_events(engine, TRAINING)
    rows = [
        (user, row.id, rank)
        for user in range(8)
        for rank, row in enumerate(trained.recommend(user, 20, metric="cosine"))
    ]
    frame = pd.DataFrame(rows, columns=["user", "item", "rank"])
    frame.insert(2, "score", 100.0 - frame["rank"])
    lists = {"rows": iter(rows), "frame": frame}
    result = db.evaluate("cosine", 3, cutoff=CUTOFF, only="recommend", lists=lists, **RULES)
    assert [row.name for row in result[:4]] == ["cosine", "rows", "frame", "popularity"]
    assert [row[1:] for row in result[1:3]] == to_approximate_rows([result[0][1:]] * 2)


def test_rated_items_are_removed_and_unknown_items_are_misses():
    items = [999, *range(20)]
    rows = [(user, item, rank) for user in range(7) for rank, item in enumerate(items, 1)]
    result = connect_to_events("duckdb").evaluate(k=3, cutoff=CUTOFF, lists={"fixed": rows})
    assert result[1].ndcg == pytest.approx(compute_list_ndcg(lambda user: items * (user < 7)))
    assert "fewer than 3 eligible items for 1 of 8 users" in result.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff": "March"}, "cutoff 'March'"),
        ({"cutoff": CUTOFF, "test_size": 0.1}, "Omit one of them"),
        ({"cutoff": CUTOFF, "split": "random"}, "cutoff has no effect"),
        ({"cutoff": "2030-01-01"}, "no ratings for testing"),
        ({"among": [1], "only": "predict"}, "among has no effect"),
        ({"lists": {"als": [(1, 1, 1)]}}, "Pass the test or cutoff"),
        ({"cutoff": CUTOFF, "lists": [(1, 1, 1)]}, "lists must map names"),
        ({"cutoff": CUTOFF, "lists": {"als": [(1, 1, 0.9), (1, 2, 3)]}}, "has the rank 0.9"),
        ({"cutoff": CUTOFF, "lists": {"als": [(1, 1, 1), (1, 2, 1)]}}, "distinct integers"),
        ({"cutoff": CUTOFF, "lists": {"als": [("a", "b", 1)]}}, "No row of lists"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(sqlsim.SqlsimError, match=message):
        connect_to_events("duckdb").evaluate("cosine", **{"only": "recommend"} | options)


def test_command_takes_cutoff_rules_and_lists(cli, tmp_path):
    events, lists = tmp_path / "events.csv", tmp_path / "als.csv"
    EVENTS.to_csv(events, index=False)
    rows = [(user, item, 20 - item) for user in range(8) for item in range(20)]
    pd.DataFrame(rows, columns=["user", "item", "rank"]).to_csv(lists, index=False)
    flags = ["--cutoff", "2024-02-12", "--exclude", 19, "--lists", f"als={lists}", "-k", 3]
    output = cli("evaluate", events, *flags, "--only", "recommend", "--format", "json")
    with sqlsim.connect() as db:
        db.load(events)
        expected = db.evaluate(
            k=3, cutoff="2024-02-12", exclude=[19], lists={"als": rows}, only="recommend"
        )
    actual = [tuple(row.values()) for row in json.loads(output.stdout)]
    assert actual == to_approximate_rows(expected)
    assert "NAME=FILE" in cli("evaluate", events, "--lists", lists, status=2).stderr


@pytest.mark.parametrize("header", ["user,item,position\n", "user,item,rank\n", ""])
def test_the_rank_of_lists_is_the_third_column_under_any_header(tmp_path, header):
    path = tmp_path / "lists.csv"
    path.write_text(header + "1,30,1\n1,20,2\n")
    db = sqlsim.connect()
    db.load([(1, 10, 1), (2, 10, 1), (2, 20, 1), (2, 30, 1)])
    options = {"k": 2, "test": [(1, 20, 1)], "only": "recommend"}
    assert db.evaluate(lists={"als": path}, **options)[1].ndcg == pytest.approx(1 / math.log2(3))
    with pytest.raises(sqlsim.SqlsimError, match="name of another row"):
        db.evaluate(lists={"popularity": path}, **options)
