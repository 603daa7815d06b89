"""Each kind of feature against scikit-learn and SciPy."""

import math

import duckdb
import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import sqlsim
from tests.records.support import open_records

pytestmark = pytest.mark.slow

TITLES = [
    "Sony Turntable PS-LX350H",
    "sony turntable belt drive turntable",
    "Bose speaker system 5",
    "Café crème 2.5 kg",
    "speaker cable 25 m",
]


def compute_matrix(records, **options):
    return np.asarray(records.matrix(**options))


def extract_trigrams(text):
    """Return the documented tokens, for the titles above."""
    text = text.lower().replace("-", "").replace("é", "e").replace("è", "e")
    counts = {}
    for word in (f"_{word}_" for word in text.split()):
        is_code = any(map(str.isdigit, word)) and any(map(str.isalpha, word))
        counts |= {word[start : start + 3]: 1 + is_code for start in range(len(word) - 2)}
        counts.setdefault(word, 1)
    return [token for token, count in counts.items() for _ in range(count)]


@pytest.mark.parametrize(
    ("tokens", "vectorizer"),
    [
        ("words", TfidfVectorizer(token_pattern=r"\d+\.\d+|\w+", strip_accents="unicode")),
        ("trigrams", TfidfVectorizer(analyzer=extract_trigrams)),
    ],
)
def test_text_is_tfidf(with_table, tokens, vectorizer):
    records = with_table(id=range(5), title=TITLES).records("things", text="title", tokens=tokens)
    vectors = vectorizer.fit_transform(TITLES)
    assert compute_matrix(records) == pytest.approx((vectors @ vectors.T).toarray())
    expected = (vectors @ vectorizer.transform(["speaker drive"]).T).toarray().ravel()
    neighbors = records.neighbors(text="speaker drive")
    assert {row.id: row.score for row in neighbors} == pytest.approx(
        {id: score for id, score in enumerate(expected) if score}
    )
    assert records.neighbors({"title": "speaker drive", "price": 1}) == neighbors


def test_a_query_token_that_no_row_has_counts_at_the_highest_idf():
    records = open_records({"t": ["tea", "jam"]}, text="t", tokens="words")
    seen_idf, unseen_idf = math.log(3 / 2) + 1, math.log(3) + 1
    assert records.neighbors(text="tea cup")[0].score == pytest.approx(
        seen_idf / math.hypot(seen_idf, unseen_idf)
    )


def test_columns_have_weights_and_categories_count_as_tokens():
    rows = {"name": ["ann", "ann", "bob"], "city": ["rome", "oslo", "rome"]}
    for weights, nearest in (({"name": 2, "city": 1}, 2), ({"name": 1, "city": 2}, 3)):
        assert open_records(rows, text=weights, tokens="words").neighbors(1)[0].id == nearest
    mixed = open_records(rows, text="name", categories="city")
    assert [row.feature for row in mixed.explain(1, 3)] == ["city: rome"]


@pytest.mark.parametrize(
    "pair",
    [
        ("Ｓｏｎｙ", "sony"),
        ("Straße", "STRASSE"),
        ("Łódź", "lodz"),
        ("Ελλάς", "ελλας"),
        ("KX-TG9", "kxtg9"),
    ],
)
def test_equivalent_spellings_score_one(pair):
    assert sqlsim.similarity(*pair) == pytest.approx(1)


@pytest.mark.parametrize(
    "pair",
    [
        ("iPhone 7", "iPhone 8"),
        ("Zorex 2.5 mg", "Zorex 25 mg"),
        ("कमल", "कमला"),
        ("ガラス", "カラス"),
        ("北京大学", "中国北京市"),
        ("Northwind", "Northwynd"),
        ("Acme Dental Clinic", "Acme"),
    ],
)
def test_similar_spellings_score_below_one(pair):
    assert 0.1 < sqlsim.similarity(*pair) < 0.85


def test_a_row_without_text_is_known_and_has_no_neighbours(with_table):
    records = with_table(id=[1, 2, 3, 4], t=["tea", "", None, "?"]).records("things", text="t")
    assert [records.neighbors(id) for id in (2, 3, 4)] == [[], [], []]
    assert records.similarity(2, 3) == 0
    with pytest.raises(sqlsim.UnknownIdError, match="Unknown record 9"):
        records.neighbors(9)


@pytest.mark.parametrize(
    ("scale", "scaler"), [("standard", StandardScaler()), ("range", MinMaxScaler()), (None, None)]
)
def test_numbers(with_table, scale, scaler):
    wine = load_wine(as_frame=True).data.assign(constant=0.1)
    columns = {name: wine[name].tolist() for name in wine}
    db = with_table(id=range(len(wine)), **columns)
    records = db.records("things", numbers=list(columns), scale=scale)
    scaled = scaler.fit_transform(wine) if scaler else wine.to_numpy()
    assert compute_matrix(records) == pytest.approx(cdist(scaled, scaled), abs=1e-9)
    assert records.neighbors(wine.iloc[7], k=1)[0][:2] == (7, pytest.approx(0, abs=1e-9))


def test_an_incomplete_row_is_no_neighbor_by_default():
    rows = pd.DataFrame([(1, 1, 1), (1, None, None), (1.1, 1.1, 1.1), (5, 5, 5)], columns=[*"abc"])
    records = open_records(rows, numbers=[*"abc"], id_column=None)
    assert [row.id for row in records.neighbors(1)] == [3, 4]
    assert (records.incomplete, "1 incomplete row" in repr(records)) == (1, True)
    assert records.neighbors(1, min_overlap=1)[0].id == 2


def test_categories():
    iris = load_iris(as_frame=True).frame.round().astype(int)
    one_hot = OneHotEncoder(sparse_output=False).fit_transform(iris).astype(bool)
    assert compute_matrix(open_records(iris, categories=list(iris))) == pytest.approx(
        1 - cdist(one_hot, one_hot, "jaccard")
    )
    films = pd.DataFrame({"genres": [["sea", "fun"], ["fun"], None]})
    for data in (films, films.to_dict("records")):
        records = open_records(data, categories="genres", id_column=None)
        assert records.neighbors(1) == [(2, 0.5, 1)]
        assert records.neighbors({"genres": ["sea", "new", "old"]}) == [(1, 0.25, 1)]


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("cosine", lambda x: 1 - cdist(x, x, "cosine")),
        ("pearson", np.corrcoef),
        ("dot", lambda x: x @ x.T),
        ("euclidean_distance", lambda x: cdist(x, x)),
        ("manhattan_distance", lambda x: cdist(x, x, "cityblock")),
    ],
)
def test_vectors_live_and_in_a_build(with_table, metric, expected):
    digits = load_digits().data[:200] / 3 - 1
    db = with_table(id=range(200), v=[str(row) for row in digits.tolist()])
    records, all_scores = db.records("things", vector="v"), expected(digits)
    np.fill_diagonal(all_scores, np.inf if "distance" in metric else -np.inf)
    best = np.sort(all_scores)[:, :3] if "distance" in metric else -np.sort(-all_scores)[:, :3]
    assert [row.score for row in records.neighbors(5, metric, 3)] == pytest.approx(best[5])
    assert [
        row.score for row in records.neighbors(digits[5], metric, 3, exclude=[5])
    ] == pytest.approx(best[5])
    records.materialize("near", metric, 3)
    table = db.materialized("near")
    assert np.array(
        [[row.score for row in table.neighbors(id)] for id in range(200)]
    ) == pytest.approx(best)


def test_an_orthogonal_row_ranks_above_an_opposite_one():
    records = open_records({"x": [1, 0, -1], "y": [0, 1, 0]}, vector=["x", "y"])
    assert records.neighbors(1) == [(2, 0, 2), (3, -1, 2)]
    assert [row.score for row in records.neighbors_many([1])] == [0, -1]
    assert {row.feature for row in records.explain(1, 3)} == {"x", "y"}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"id": [1, 7, 7], "t": [*"abc"]}, {"text": "t"}, "2 rows have the id 7"),
        ({"id": [1, None], "t": [*"ab"]}, {"text": "t"}, "the row with 'b' has no id"),
        ({"v": [[1, 2], [1, 2], [3]]}, {"vector": "v"}, "row 3 has 1 values"),
        ({"v": [[1, 2], [1, math.nan]]}, {"vector": "v"}, "row 2 is not a list of finite"),
        ({"v": [["1"], ["a"]]}, {"vector": "v"}, "row 2 is not a list of finite"),
        ({"x": [1, None], "y": [1, 1]}, {"vector": ["x", "y"]}, "row 2 has None in column 'x'"),
        ({"x": [1, "heavy"]}, {"numbers": "x"}, "row 2 has 'heavy'"),
        ({"x": [1.0, math.inf]}, {"numbers": "x"}, "row 2 has 'inf'"),
        ({"title": ["a"]}, {"text": "titel"}, "Did you mean 'title'"),
        ({"t": ["a"], "x": [1]}, {"text": "t", "vector": "x"}, "cannot be combined"),
    ],
)
def test_an_error_names_the_invalid_row(data, options, message):
    for source in (data, pd.DataFrame(data)):
        with pytest.raises(sqlsim.SqlsimError, match=message):
            open_records(source, id_column="id" if "id" in data else None, **options).neighbors(1)


@pytest.mark.parametrize(
    ("kind", "metric"), [("text", "pearson"), ("numbers", "jaccard"), ("vector", "jaccard")]
)
def test_an_unsuitable_metric_is_refused(kind, metric):
    with pytest.raises(sqlsim.SqlsimError, match=metric):
        open_records({"x": [1, 2], "y": [3, 0]}, **{kind: ["x", "y"]}).neighbors(1, metric)


def test_results_follow_a_changed_table_or_file(with_table, tmp_path):
    records = with_table(id=[1, 2], t=["tea", "jam"]).records("things", text="t")
    assert records.neighbors(1) == []
    with_table(id=[1, 2], t=["tea", "tea"])
    assert records.neighbors(1)[0].id == 2
    file = tmp_path / "names.csv"
    file.write_text("name\nAnn Lee, Ltd\n\nBob\n")
    records = open_records(file, text="Name")
    assert records.neighbors(text="bob")[0].id == 2
    file.write_text("Suppliers\n\nID;Name\n007;Bob\n")
    assert records.neighbors(text="bob")[0].id == "007"


@pytest.mark.parametrize(
    ("options", "query"),
    [
        ({"text": "words"}, {"text": "it's tea"}),
        ({"numbers": ["x", "id"]}, {"id": [1, 2]}),
        ({"categories": "tags"}, {"id": {"tags": "b"}}),
        ({"vector": "v"}, {"id": [1, 2]}),
    ],
)
def test_sql_runs_without_sqlsim(options, query):
    connection = duckdb.connect()
    connection.sql(
        "CREATE TABLE pieces AS FROM (VALUES (1, 'tea', 1, ['a'], [1, 0]::FLOAT[2]), "
        "(2, 'teas', 4, ['a', 'b'], [1, 1]), (3, 'tea jam', 9, ['b'], [0, 1])) "
        "t(id, words, x, tags, v)"
    )
    db = sqlsim.connect(connection)
    records = db.records("pieces", id_column="id", **options)
    among = sa.select(sa.column("id")).select_from(sa.table("pieces")).where(sa.column("x") > 2)
    for arguments in ({"id": 1}, query, {"id": 1, "among": among}):
        rows = connection.sql(db.to_sql(records.neighbors_query(**arguments))).fetchall()
        assert np.array(rows) == pytest.approx(np.array(records.neighbors(**arguments)))
        assert rows
    with pytest.raises(sqlsim.SqlsimError, match="needs a table in DuckDB"):
        db.records({"t": ["a"]}, text="t").neighbors_query(1)


def test_a_materialized_table_follows_its_rows(with_table):
    db = with_table(sku=[*"abc"], t=["green tea", "black tea", "jam"])
    records = db.records("things", text="t")
    records.materialize("alike", k=1, schedule="@daily")
    assert db.materialized("alike").neighbors("a")[0][:2] == pytest.approx(
        records.neighbors("a")[0][:2]
    )
    assert (db.materialized("alike").neighbors("c"), db.refresh()[0].kind) == ([], "unchanged")
    with pytest.raises(sqlsim.UnknownIdError):
        db.materialized("alike").neighbors("z")
    db = with_table(sku=[*"abc"], t=["green tea", "black tea", "green teas"])
    assert (db.status()[0].stale, db.refresh()[0].kind) == (True, "full")
    assert db.materialized("alike").neighbors("a")[0].id == "c"
    with pytest.raises(sqlsim.SqlsimError, match="scheduled"):
        db.records({"t": ["a"]}, text="t").materialize("never", schedule="@daily")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("INSERT INTO t VALUES (2, [1, 1])", "2 rows have the id 2"),
        ("UPDATE t SET v = [1, 2, 3] WHERE id = 3", "row 3 has 3 values"),
        ("UPDATE t SET v = [1, NULL] WHERE id = 3", "row 3 is not a list"),
        ("UPDATE t SET v = [1, 2, 3]", "each row has 3"),
    ],
)
def test_vectors_in_place_are_checked_again(change, message):
    connection = duckdb.connect()
    connection.sql("CREATE TABLE t AS SELECT id, [1, id] AS v FROM range(1, 4) r(id)")
    records = sqlsim.connect(connection).records("t", vector="v")
    assert len(records.neighbors([1, 0])) == 3
    connection.sql(change)
    with pytest.raises(sqlsim.SqlsimError, match=message):
        records.neighbors([1, 0])


def test_reserved_and_case_variant_column_names():
    frame = pd.DataFrame({"rowid": [50, 70], "Name": "x", "name": "a", "a": [1, 2], "b": 5})
    assert open_records(frame, text="name", id_column=None).groups(min_score=1) == [(1, 1), (2, 1)]
    neighbors = open_records(frame, numbers=["a", "b"], id_column=None).neighbors(
        {"a": 1, "b": 1000}
    )
    assert [row.score for row in neighbors] == [0, 2]


def test_similarity_of_two_python_values():
    assert sqlsim.similarity([1, 2, 3], np.array([2, 4, 7]), "pearson") == pytest.approx(0.99339927)
    assert sqlsim.similarity((0, 3), (4, 0), "euclidean_distance") == 5
    assert sqlsim.similarity({"a": 3, "b": 4}, {"a": 1}) == pytest.approx(0.6)
    assert sqlsim.similarity({1, "1", (1,)}, {1}) == pytest.approx(1 / 3)
    assert sqlsim.similarity(set(), {1}) == sqlsim.similarity("", "a") == 0
    for pair in (([1], [1, 2]), ([1], {1}), ([math.nan], [1]), (1, 2)):
        with pytest.raises(sqlsim.SqlsimError):
            sqlsim.similarity(*pair)
