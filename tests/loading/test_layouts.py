"""Matrices, baskets, documents, and data in memory."""

from collections import namedtuple
from datetime import UTC, datetime, timedelta, timezone

import pytest

import sqlsim
from sqlsim.sources.words import split_words
from tests.loading.support import fetch_stored_ratings, get_load_error, load_and_fetch, write_file

pytestmark = pytest.mark.slow

ROWS = [("Ann", "Jaws", 0), ("Ann", "Up", 4.5), ("Bob", "Up", 2)]
COLUMNS = dict(zip(("user", "item", "rating"), map(list, zip(*ROWS, strict=True)), strict=True))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (",Up,Jaws\nAnn,4.5,0\n,,\nBob,2,\n", {}),
        ("Scores\n\nname;Up;Jaws\nAnn;4,5;0\nBob;2;99\n", {"missing": 99}),
        ("Up,Jaws\nAnn,4.5,0\nBob,2,NA\n", {}),
        ("Up,Jaws,user\n4.5,0,Ann\n2,,Bob\n", {}),
        ("movie,Ann,Bob\nUp,4.5,2\nJaws,0,\n", {}),
        ("x,Ann,Bob,Note\nUp,4.5,2,ok\nJaws,0,,\n", {"rows": "items", "ignore": "note"}),
    ],
)
def test_wide(tmp_path, text, options):
    assert load_and_fetch(write_file(tmp_path, text), layout="wide", **options) == ROWS


def test_wide_rows_without_ids_are_numbered(tmp_path):
    path = write_file(tmp_path, "1.5,,0\n,,\n2.5,3,\n")
    assert load_and_fetch(path, layout="wide") == [(1, 1, 1.5), (1, 3, 0), (2, 1, 2.5), (2, 2, 3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,Up,Jaws\nAnn,1,2\nBob,3,x\n", "line 3, column 'Jaws': 'x'"),
        ("user,Up,Total\nAnn,1,1\n", "'Total' holds totals"),
        ("user,Up\nAnn,1\nTotal,1\n", "'Total' holds totals"),
        ("user,Up,Up \nAnn,1,2\n", "two columns named 'Up'"),
        ("user,movie_id,rating\nAnn,1,2\n", "Pass layout='long'"),
        ("name,mark,time\nAnn,1,1600000000\nBob,2,1600000050\n", "Pass layout='long'"),
        ("Up,Jaws\n1,2\n3,4\n", "could hold ids or ratings"),
        ("country,2019,2020\nPeru,1,2\n", "header=True or header=False"),
    ],
)
def test_invalid_matrices_are_rejected(tmp_path, text, message):
    assert message in get_load_error(write_file(tmp_path, text), layout="wide")


BASKETS = [(1, "milk", 1), (1, "tea, green", 1), (2, "jam", 1), (3, "jam", 1), (3, "milk", 1)]


@pytest.mark.parametrize(
    "text",
    [
        'milk,"tea, green"\njam\n\n,,\n milk , jam ,milk,\n',
        "Item 1;Item 2\nmilk;tea, green\njam;\nmilk;jam\n",
        'Sales in May\n\nmilk,"tea, green"\njam\nmilk,jam\n',
    ],
)
def test_baskets(tmp_path, text):
    assert load_and_fetch(write_file(tmp_path, text), layout="baskets") == BASKETS


def test_baskets_from_lists_and_space_separated_text(tmp_path):
    assert (
        load_and_fetch([["milk", "tea, green"], {"jam"}, ("milk", "jam")], layout="baskets")
        == BASKETS
    )
    assert load_and_fetch({"a": [7]}, layout="baskets") == [("a", 7, 1)]
    assert load_and_fetch(write_file(tmp_path, "4 5\n6\n"), layout="baskets") == [
        (1, 4, 1),
        (1, 5, 1),
        (2, 6, 1),
    ]
    assert "separator=" in get_load_error(
        write_file(tmp_path, "whole milk\ntea\n"), layout="baskets"
    )
    assert "quote open" in get_load_error(write_file(tmp_path, 'a,"b\nc",d\n'), layout="baskets")


def test_basket_numbers_continue_across_loads(db, tmp_path):
    path = write_file(tmp_path, "a,b\nc\n")
    db.load([path, path], layout="baskets")
    db.load([["d"]], layout="baskets")
    assert (
        "".join(f"{user}{item}" for user, item, _ in fetch_stored_ratings(db)) == "1a1b2c3a3b4c5d"
    )


def test_documents(db, tmp_path):
    write_file(tmp_path, "The cat, the CAFE\u0301. 42", "texts/a.txt")
    write_file(tmp_path, "?", "texts/b.txt")
    assert "'b.txt'" in str(db.load(tmp_path / "texts", layout="documents"))
    counts = {"42": 1, "café": 1, "cat": 1, "the": 2}
    assert fetch_stored_ratings(db) == [("a.txt", word, count) for word, count in counts.items()]
    db.load({"a.txt": "dog", "c": "cat cat"}, layout="documents")
    assert fetch_stored_ratings(db) == [("a.txt", "dog", 1), ("c", "cat", 2)]
    assert [row.id for row in db.users.neighbors(text="A Cat!")] == ["c"]


def test_documents_in_subdirectories_use_relative_paths_as_ids(db, tmp_path):
    for name in ("n/tea.txt", "n/a/tea.txt", "n/a/b/deep.md", "n/.git/config", "m/tea.txt"):
        write_file(tmp_path, "boil", name)

    def load_document_ids(paths):
        db.load(paths, layout="documents", replace=True)
        return [row[0] for row in fetch_stored_ratings(db)]

    expected_ids = ["a/b/deep.md", "a/tea.txt", "tea.txt"]
    assert (
        load_document_ids(tmp_path / "n") == load_document_ids(tmp_path / "n/**/*") == expected_ids
    )
    assert load_document_ids([tmp_path / "m", tmp_path / "n/tea.txt"]) == ["m/tea.txt", "n/tea.txt"]
    (tmp_path / "n/tea.txt").write_text("")
    db.load([tmp_path / "m", tmp_path / "n/tea.txt"], layout="documents")
    assert fetch_stored_ratings(db) == [("m/tea.txt", "boil", 1)]


@pytest.mark.parametrize("content", [b"caf\xe9", "tea".encode("utf-16"), b"\x89PNG\0"])
@pytest.mark.parametrize("name", ["odd.txt", "odd.json", "odd.txt.gz"])
def test_a_binary_document_is_named_in_the_error(db, path, tmp_path, content, name):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sqlsim.SqlsimError, match=name):
        db.load(tmp_path / name, layout="documents")
    assert not path.exists()


def test_tokenization_matches_scikit_learn():
    vectorizer_class = pytest.importorskip("sklearn.feature_extraction.text").CountVectorizer
    vectorizer = vectorizer_class(token_pattern=r"\w+")
    text = "It's a naïve_test: 3.14, ЖУК and 東京!"
    assert split_words(text) == vectorizer.build_analyzer()(text)


@pytest.mark.parametrize("pair", [("Zorex 5 mg", "Zorex 2 mg"), ("कमल", "कमला"), ("पानी", "पान")])
def test_digits_and_combining_marks_distinguish_documents(pair):
    with sqlsim.connect() as db:
        db.load(dict(enumerate(pair)), layout="documents")
        assert (db.users.similarity(0, 1, metric="cosine") or 0) < 0.7
        assert db.users.neighbors(text=pair[0], metric="cosine")[0].id == 0


def test_a_missing_text_is_an_empty_one():
    with sqlsim.connect() as db:
        report = db.load({"a": "tea", "b": None, "c": float("nan"), "d": ""}, layout="documents")
        assert fetch_stored_ratings(db) == [("a", "tea", 1)]
    assert "no words in 3 documents" in str(report)


def test_python_data():
    Rating = namedtuple("Rating", "stars item user")
    assert load_and_fetch({"Ann": {"Up": 4.5, "Jaws": 0}, "Bob": {"Up": 2, "Jaws": None}}) == ROWS
    assert load_and_fetch(iter(ROWS)) == load_and_fetch(Rating(*row[::-1]) for row in ROWS) == ROWS
    assert load_and_fetch([dict(zip(COLUMNS, row, strict=True)) for row in ROWS]) == ROWS
    assert load_and_fetch([("42", 42, 0.1 + 0.2)]) == [("42", 42, 0.1 + 0.2)]
    assert load_and_fetch([(" a ", 2**70)]) == [(" a ", str(2**70), 1)]
    assert load_and_fetch([]) == []
    assert (
        load_and_fetch(COLUMNS)
        == load_and_fetch({name: dict(enumerate(values)) for name, values in COLUMNS.items()})
        == ROWS
    )
    noon = datetime(2024, 1, 2, 14, tzinfo=timezone(timedelta(hours=2)))
    rows = [(1, 1, 1, noon), (1, 2, 1, noon.timestamp()), (1, 3, 1, noon.astimezone(UTC))]
    assert {row[3] for row in load_and_fetch(rows, include_time=True)} == {"2024-01-02 12:00:00"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (7, "Cannot load 7"),
        ([7], "Row 1"),
        ([None], "Row 1"),
        ([(1, 2, 3), (1, 2)], "Row 2"),
        ([(1, None, 3)], "has both a user and an item"),
        ([((1, 2), 1, 3)], "Use text or a number"),
        ([("\ud800", 1, 3)], "Cannot read the data"),
        ({"a": {"b": float("inf")}}, "user 'a', item 'b'"),
        ({"a": ["b"]}, "layout='baskets'"),
        ({"a": "text"}, "layout='documents'"),
    ],
)
def test_bad_python_data(data, message):
    assert message in get_load_error(data)


@pytest.mark.parametrize(
    ("library", "constructor"),
    [("pandas", "DataFrame"), ("polars", "LazyFrame"), ("pyarrow", "table")],
)
def test_frames(library, constructor):
    frame = getattr(pytest.importorskip(library), constructor)
    assert load_and_fetch(frame({**COLUMNS, "rating": [0.0, 4.5, 2.0]})) == ROWS
    typed = {"user": ["1", "1"], "item": [2.0, 3.0], "rating": [4.0, float("nan")]}
    assert load_and_fetch(frame(typed)) == [("1", 2, 4)]
    wide = {"user": ["Ann", "Bob"], "Up": [4.5, 2.0], "Jaws": [0, None]}
    assert load_and_fetch(frame(wide), layout="wide") == ROWS


def test_pandas_indexes():
    frame = pytest.importorskip("pandas").DataFrame(COLUMNS)
    assert (
        load_and_fetch(frame.set_index(["user", "item"]).rating)
        == load_and_fetch(frame.itertuples())
        == ROWS
    )
    assert load_and_fetch(frame.astype({"user": "category"})) == ROWS
    matrix = frame.pivot(index="user", columns="item", values="rating")
    assert load_and_fetch(matrix, layout="wide") == load_and_fetch(matrix.T, layout="wide") == ROWS
    assert load_and_fetch(matrix.rename_axis(None), layout="wide") == ROWS


def test_sparse_matrix():
    matrix = pytest.importorskip("scipy.sparse").coo_array(([1, 2, 5], ([0, 0, 3], [1, 1, 0])))
    assert load_and_fetch(matrix) == [(0, 1, 3), (3, 0, 5)]
