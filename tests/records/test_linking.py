"""`match` and `groups`."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from scipy.sparse.csgraph import connected_components

import sqlsim
from tests.conftest import execute_on_driver
from tests.loading.support import write_file
from tests.records.support import open_records

pytestmark = pytest.mark.slow

NAMES = ["Northwind Traders", "Contoso Ltd", "Acme", "Acme Dental Clinic"]


def test_each_row_matches_itself_in_a_copy(with_table):
    db = with_table(id=[4, 3, 2, 1], name=NAMES)
    matches = db.records("things", text="name").match(db.records("things", text="name"), into="out")
    assert [row[:4] for row in matches] == [(id, id, 1, pytest.approx(1)) for id in (1, 2, 3, 4)]
    assert matches.to_dict()["match_label"] == NAMES[::-1]
    assert db.records("out", numbers="match_id", scale=None).similarity(1, 4) == 3
    with pytest.raises(sqlsim.SqlsimError, match="already a table"):
        db.records("things", text="name").groups(min_score=0.5, into="Things")


def test_a_match_is_weighted_by_both_tables():
    left, right = ["Northwynd", "acme clinic", "zzz"], NAMES
    combined_scores = np.asarray(open_records({"t": left + right}, text="t").matrix())[:3, 3:]
    matches = open_records({"a": left}, text="a").match(
        open_records({"b": right}, text="b"), unmatched=True
    )
    assert [row.match_id for row in matches] == [1, 4, None]
    assert [row.score or 0 for row in matches] == pytest.approx(combined_scores.max(axis=1))


def test_one_to_one():
    duplicates = open_records({"t": ["Acme"] * 50}, text="t")
    assert [row[:2] for row in duplicates.match(duplicates, one_to_one=True)] == [
        (n, n) for n in range(1, 51)
    ]
    left, right = (open_records({"x": x}, numbers="x", scale=None) for x in ([0, 1, 50], [1, 3]))
    assert left.match(right, one_to_one=True) == [(1, 2, 1, 3, 1), (2, 1, 1, 0, 1)]
    assert left.match(right, one_to_one=True, max_distance=2.9) == [(2, 1, 1, 0, 1)]
    with pytest.raises(sqlsim.SqlsimError, match="pass max_distance"):
        left.match(right, min_score=0.5)


def test_columns_pair_by_name_or_else_by_position():
    left = open_records({"a": ["x"], "b": ["y"]}, categories=["a", "b"])
    for names, columns in (("ab", ["b", "a"]), ("pq", ["p", "q"])):
        right = open_records(dict(zip(names, (["x"], ["y"]), strict=True)), categories=columns)
        assert left.match(right)[0].score == 1


def test_values_are_equal_however_they_were_saved(tmp_path):
    file = open_records(write_file(tmp_path, "a,b\nTrue,7.0\n"), categories=["a", "b"])
    frame = open_records(pd.DataFrame({"a": [True], "b": [7]}), categories=["a", "b"])
    assert frame.match(file, within=["a", "b"]) == [(0, 1, 1, 1, 2)]


def test_within_changes_no_score():
    rows = {"t": ["green tea", "green tea", "green teas", "green tea"], "zip": [1, 2, 1, None]}
    records = open_records(rows, text="t")
    assert records.groups(min_score=0.1, within="zip") == [(1, 1), (3, 1)]
    pairs = {row[:2]: row.score for row in records.match(records, k=None, within="zip")}
    assert pairs.keys() == {(1, 1), (1, 3), (2, 2), (3, 1), (3, 3)}
    assert pairs[1, 3] == {row[:2]: row.score for row in records.match(records, k=None)}[1, 3]


def test_a_link_of_exactly_the_threshold(db):
    db.load([["a", "b"], ["a"], ["c"]], layout="baskets")
    assert db.users.groups("jaccard", min_score=0.5) == [(1, 1), (2, 1)]
    assert db.users.groups("jaccard", min_score=0.6) == []
    assert db.users.groups("jaccard", min_score=0.5, unmatched=True) == [(1, 1), (2, 1), (3, 3)]
    with pytest.raises(sqlsim.SqlsimError, match="threshold"):
        db.users.groups()


def find_component_roots(links):
    _, labels = connected_components(links, directed=False)
    return [int(np.flatnonzero(labels == label)[0]) for label in labels]


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("euclidean_distance", {"max_distance": 0.21}),
        ("chebyshev_distance", {"max_distance": 0.15}),
        ("cosine", {"min_score": 0.999}),
    ],
)
def test_groups_are_connected_components(metric, options):
    points = np.random.default_rng(0).normal(size=(700, 3)).round(1)
    points[:40] = points[40:44].repeat(10, axis=0)
    records = open_records(pd.DataFrame(points, columns=[*"xyz"]), numbers=[*"xyz"], scale=None)
    scores = np.asarray(records.matrix(metric=metric))
    links = scores <= options["max_distance"] if "distance" in metric else scores >= 0.999
    groups = dict(records.groups(metric, unmatched=True, **options))
    assert [groups[n] for n in range(700)] == find_component_roots(links)


def test_ten_thousand_identical_rows():
    records = sqlsim.connect(memory_limit="200MB").records({"t": ["Acme Ltd"] * 10_000}, text="t")
    assert records.groups(min_score=0.8) == [(id, 1) for id in range(1, 10_001)]
    assert records.groups(min_score=0.8, shrinkage=100) == []


def test_groups_on_cora(shared_data):
    records = open_records(shared_data / "records/cora/cora.csv", text=["author", "title"])
    groups = dict(records.groups(min_score=0.7, unmatched=True))
    assert [groups[id] for id in range(1295)] == find_component_roots(
        np.asarray(records.matrix()) >= 0.7
    )


@pytest.mark.parametrize(
    ("name", "text", "one_to_one", "min_recall"),
    [
        ("abt-buy", "name", False, 0.88),
        ("abt-buy", "name", True, 0.95),
        pytest.param(
            "walmart-amazon", ["title", "modelno", "brand"], False, 0.92, marks=pytest.mark.slow
        ),
    ],
)
def test_published_matches(shared_data, name, text, one_to_one, min_recall):
    directory = shared_data / "records" / name
    left, right = (open_records(directory / f"{side}.csv", text=text) for side in name.split("-"))
    best = {row.id: row.match_id for row in left.match(right, one_to_one=one_to_one)}
    published = pd.read_csv(directory / "matches.csv", sep="|").groupby("D1").D2.apply(set)
    assert np.mean([best.get(id) in ids for id, ids in published.items()]) >= min_recall


def test_the_commands_on_files(cli, tmp_path):
    feed = write_file(tmp_path, "name\nNorthwynd\n=Contoso\n", "feed.csv")
    catalogue = write_file(
        tmp_path, "sku;title\nA;Contoso Ltd\nB;Northwind\nC;Northwind Inc\n", "known.csv"
    )
    columns = ["--text-column", "name", "--right-text-column", "title"]
    result = cli(
        "match", feed, catalogue, *columns, "--format", "csv", "--plot", tmp_path / "scores.png"
    )
    assert [row[:4] for row in csv.reader(io.StringIO(result.stdout))] == [
        ["id", "label", "match_id", "match_label"],
        ["1", "Northwynd", "B", "Northwind"],
        ["2", "'=Contoso", "A", "Contoso Ltd"],
    ]
    assert (tmp_path / "scores.png").stat().st_size
    title = [catalogue, "--text-column", "title"]
    assert "C    Northwind Inc   B" in cli("groups", *title, "--min-score", 0.5).stdout
    assert "Contoso Ltd" in cli("neighbors", *title, "--text", "kontoso").stdout
    assert "_northwind_" in cli("explain", *title, "--id", "B", "--id", "C").stdout
    assert "--min-score" in cli("groups", *title, status=1).stderr


def test_the_commands_on_a_table(cli, with_table, path, tmp_path):
    with_table(id=[4, 3, 2, 1], name=NAMES).close()
    table = ["--table", "things", "--text-column", "name"]
    cli("materialize", path, "alike", *table, "-k", 1)
    assert "\n1," in cli("neighbors", path, "--using", "alike", "--id", 2, "--format", "csv").stdout
    feed = write_file(tmp_path, "name\nNorthwynd\n", "feed.csv")
    assert "1 row" in cli("match", feed, path, *table, "--into", "found").stderr
    assert execute_on_driver(path, "SELECT id, match_id FROM found") == [(1, 4)]


def test_within_tells_version_strings_apart(with_table):
    db = with_table(id=[1, 2, 3], name=["tool"] * 3, version=["3.1", "3.10", "3.10"])
    groups = db.records("things", text="name").groups(min_score=0.9, within="version")
    assert list(groups) == [(2, 2), (3, 2)]
