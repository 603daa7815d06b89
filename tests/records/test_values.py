"""Missing values, canonical forms, lists and weights in records."""

import json
import math
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from scipy.spatial.distance import cdist, jaccard
from sklearn.preprocessing import StandardScaler

import sqlsim
from sqlsim.records import cells
from sqlsim.records.features import FeatureConfig

MARKERS = ["NULL", "N/A", "  ", "\u00a0\t", "null", " NA ", "None", "nan", r"\N", "#N/A"]


@pytest.fixture
def db():
    with sqlsim.connect() as db:
        yield db


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="rows.csv"):
        (path := tmp_path / name).write_text(text)
        return path

    return write_text


def get_scores(neighbors):
    return {row.id: pytest.approx(row.score, abs=1e-6) for row in neighbors}


def evaluate_expression(function, texts):
    """The values of a function of `cells`, for each of `texts`."""
    rows = sa.select(sa.func.unnest(sa.func.list_value(*texts), type_=sa.Text).label("text"))
    with sa.create_engine(
        "duckdb+sqlsim:///:memory:", poolclass=sa.NullPool
    ).connect() as connection:
        return connection.scalars(sa.select(function(rows.subquery().c.text))).all()


@pytest.mark.parametrize("kind", ["text", "categories"])
def test_missing_values_are_not_duplicates(with_table, kind):
    column = [*MARKERS, "?", "Nan", "oak"] * 2
    db = with_table(id=range(len(column)), value=column)
    records = db.records("things", missing="?", **{kind: "value"})
    assert {column[row.id] for row in records.groups(min_score=0.99)} == {"Nan", "oak"}
    assert records.neighbors({"value": "N/A"}) == []


def test_missing_values_match_no_row_under_within(with_table):
    column = [*MARKERS, "?", "K1"] * 2
    db = with_table(id=range(len(column)), name=["oak"] * len(column), zip=column)
    groups = db.records("things", text="name", missing="?").groups(min_score=0.9, within="zip")
    assert {column[row.id] for row in groups} == {"K1"}


def test_an_empty_marker_disables_the_default_markers(db):
    rows = {"id": [1, 2, 3, 4], "country": ["NA", "NA", " ", " "]}
    records = db.records(rows, categories="country", missing="")
    assert records.groups(min_score=1) == [(1, 1), (2, 1)]


def test_missing_numbers(with_table):
    db = with_table(id=[1, 2, 3, 4], x=[1.0, -999.0, 2.0, 4.0], y=["1", "1", "?", "5"])
    records = db.records("things", numbers=["x", "y"], missing=["?", -999], scale=None)
    assert (records.incomplete, get_scores(records.neighbors(1))) == (2, {4: 5})
    assert get_scores(records.neighbors({"x": "?", "y": 2}, min_overlap=1)) == {1: 1, 2: 1, 4: 3}
    with pytest.raises(sqlsim.SqlsimError, match=r"row 3 has '\?' in column 'y'.*missing="):
        db.records("things", numbers=["x", "y"]).neighbors(1)


def test_canonical_forms():
    spellings = {
        "9.5": ["9.50", "9.5", " 9.500 "],
        "10": ["10", "10.00", "1.0e+01"],
        "0": ["0.00", "-0.0", "False"],
        "0.00001": ["1e-05", "1.0e-05", "0.000010"],
        f"{1e-30:.30f}": ["1e-30", "1.0e-30"],
        "2024-03-01": ["2024-03-01 00:00:00.000000", "2024-03-01T00:00", "2024-03-01 01:00:00+01"],
        "2024-03-01 09:30:00": ["2024-03-01T09:30:00Z", "2024-03-01 09:30"],
        "2024-03-01 00:00:00.5": ["2024-03-01T00:00:00.500"],
        "café noir": ["cafe\u0301\u00a0noir"],
    }
    distinct = ["007", "1E5", "100", "1.2.0", "2024-13-45 00:00", "12345678901234567890123", "Oak"]
    expected = {text: form for form, texts in spellings.items() for text in texts}
    expected |= {text: text for text in distinct}
    assert evaluate_expression(lambda text: cells.canonicalize(text, ()), expected) == [
        *expected.values()
    ]


def test_equal_values_of_different_types_are_equal(write_file):
    connection = duckdb.connect()
    connection.sql(
        "CREATE TABLE a AS SELECT 1 id, 'oak' AS name, 9.50::DECIMAL(9, 2) price, "
        "TIMESTAMP '2024-03-01' AS day; "
        "CREATE TABLE b AS SELECT 2 id, 'oak' AS name, 9.5::DOUBLE price, DATE '2024-03-01' AS day"
    )
    db, columns = sqlsim.connect(connection), ["price", "day"]
    for other in ("b", write_file("id,name,price,day\n2,oak,9.500,2024-03-01T00:00:00\n")):
        left, right = (db.records(source, categories=columns) for source in ("a", other))
        assert [row.score for row in left.match(right)] == [1]
        left, right = (db.records(source, text="name") for source in ("a", other))
        assert [row.match_id for row in left.match(right, within=columns)] == [2]
    for day in (date(2024, 3, 1), datetime(2024, 3, 1, tzinfo=UTC)):
        query = {"price": Decimal("9.500"), "day": day}
        assert get_scores(db.records("b", categories=columns).neighbors(query)) == {2: 1}


def test_strings_keep_their_decimals(with_table, write_file):
    rows = {"id": [1, 2, 3], "version": ["3.10", "3.1", "3.10"]}
    db = with_table(**rows)
    for source in ("things", rows, pd.DataFrame(rows)):
        records = db.records(source, categories="version")
        assert get_scores(records.neighbors(1)) == {3: 1}
        assert get_scores(records.neighbors({"version": "3.10"})) == {1: 1, 3: 1}
    untyped = db.records(write_file("id,version\n9,3.10\n"), categories="version")
    assert 1 in {row.match_id for row in untyped.match(records, k=3)}


def test_list_syntaxes():
    elements = ["café", 'say "hi"', "it's", "both ' and \"", "a, b", "back\\slash", "\xad\n"]
    texts = [json.dumps(elements), repr(elements), repr(tuple(elements)), str(np.array(elements))]
    assert evaluate_expression(cells.parse_list, texts) == [elements] * len(texts)
    assert evaluate_expression(cells.parse_list, ["{'a'}", "('a',)", "set()", "[]"]) == [
        ["a"],
        ["a"],
        [],
        [],
    ]
    scalars = ["[draft]", "(5)", "{x}", '{"a": 1}', "[1] Smith", "oak"]
    assert evaluate_expression(cells.parse_list, scalars) == [None] * len(scalars)


def test_json_lists_keep_their_escapes(with_table):
    tags = [json.dumps(["café"]), "café", "[draft]", "draft", "[null, NaN]", "[null, NaN]"]
    db = with_table(id=range(6), tags=tags)
    assert db.records("things", categories="tags").groups(min_score=0.1) == [(0, 0), (1, 0)]
    assert get_scores(db.records("things", text="tags").neighbors(0, k=1)) == {1: 1}


def test_collections_in_cells(db):
    tags = [{"a", "b"}, ("a", "b"), ["b", None, math.nan], [None, math.nan]]
    records = db.records({"id": [1, 2, 3, 4], "tags": tags}, categories="tags")
    assert get_scores(records.neighbors(1)) == {2: 1, 3: 0.5}
    assert records.neighbors(4) == []
    assert get_scores(records.neighbors({"tags": {"b", None}})) == {1: 0.5, 2: 0.5, 3: 1}


@pytest.mark.parametrize("separator", [",", "|"])
def test_list_separator(with_table, separator):
    tags = ["Wool, Red, Winter", "Wool, Red", "Linen, Red", "Cork"]
    db = with_table(id=[1, 2, 3, 4], tags=[text.replace(",", separator) for text in tags])
    records = db.records("things", categories="tags", list_separator=separator)
    assert get_scores(records.neighbors(1)) == {2: 2 / 3, 3: 0.25}
    with pytest.raises(sqlsim.SqlsimError, match=f"list_separator='[{separator}]'"):
        db.records("things", categories="tags").neighbors(1)
    assert db.records("things", categories="tags", list_separator="").neighbors(1) == []


def test_compound_values_are_not_lists(db):
    rows = {"id": [1, 2, 3, 4], "city": ["Salem, OR", "Salem, OR", "Salem, MA", "London"]}
    assert get_scores(db.records(rows, categories="city").neighbors(1)) == {2: 1}


def test_within_refuses_a_list_column(db, write_file):
    rows = [
        {"id": 1, "name": "Elm", "zips": ["K1", "K2"]},
        {"id": 2, "name": "Elm", "zips": ["K2"]},
    ]
    for source in (write_file("\n".join(map(json.dumps, rows)), "a.jsonl"), pd.DataFrame(rows)):
        with pytest.raises(sqlsim.SqlsimError, match=r"row 1 has the list .* within"):
            db.records(source, text="name").groups(min_score=0.9, within="zips")


@pytest.mark.parametrize("scale", ["standard", None])
def test_weights_multiply_scaled_numbers(with_table, scale):
    points = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 5.0], [3.0, 2.0]])
    db = with_table(id=range(4), a=points[:, 0].tolist(), b=points[:, 1].tolist())
    weighted = (StandardScaler().fit_transform(points) if scale else points) * [100, 1]
    expected = dict(enumerate(cdist(weighted, weighted)[0]))
    records = db.records("things", numbers={"A": 100, "b": 1}, scale=scale)
    assert get_scores(records.neighbors({"a": Decimal("0.0"), "b": 0})) == expected
    records.materialize("near")
    del expected[0]
    assert get_scores(db.materialized("near").neighbors(0)) == expected


def test_weighted_categories_give_the_weighted_jaccard_index(with_table):
    db = with_table(id=[1, 2, 3], a=["x", "x", "?"], b=["p;q", "r", "p"])
    records = db.records("things", categories={"a": 100, "b": 1}, missing="?", list_separator=";")
    one_hot = {1: [1, 1, 1, 0], 2: [1, 0, 0, 1], 3: [0, 1, 0, 0]}
    expected = {id: 1 - jaccard(one_hot[1], one_hot[id], w=[100, 1, 1, 1]) for id in (2, 3)}
    assert get_scores(records.neighbors(1)) == expected
    records.materialize("near", "jaccard")
    assert get_scores(db.materialized("near").neighbors(1)) == expected
    with pytest.raises(sqlsim.SqlsimError, match="would ignore the weights"):
        records.neighbors(1, "dice")


def test_weights_that_cannot_apply_are_refused(db):
    rows = {"a": [1, 2], "b": [3, 5]}
    with pytest.raises(sqlsim.SqlsimError, match="vector= takes no weights"):
        db.records(rows, vector={"a": 2, "b": 1})
    with pytest.raises(sqlsim.SqlsimError, match="Pass the same weights"):
        db.records(rows, numbers=["a", "b"]).match(db.records(rows, numbers={"a": 2, "b": 1}))


def test_features_round_trip_through_json():
    options = {"text": {"t": 2}, "categories": {"c": 3}, "missing": -1, "list_separator": "|"}
    features = FeatureConfig.parse(options)
    assert FeatureConfig.from_json(json.loads(json.dumps(features.to_json()))) == features


@pytest.mark.parametrize("scale", ["standard", "range"])
def test_rounding_error_is_not_variance(db, scale):
    rows = {"id": [1, 2, 3, 4], "height": [1, 2, 4, 8], "share": [0.3, 0.1 + 0.2, 0.3, 0.3]}
    spread = np.std(rows["height"]) if scale == "standard" else 7
    neighbors = db.records(rows, numbers=["height", "share"], scale=scale).neighbors(1)
    assert get_scores(neighbors) == {2: 1 / spread, 3: 3 / spread, 4: 7 / spread}


@pytest.mark.parametrize(
    ("prices", "expected"),
    [
        (["$1,200.00", "$1,250.00", "($4,000.00)"], {2: 50, 3: 5200}),
        (["$1,200", "$950", "-$5"], {2: 250, 3: 1205}),
        (["1.200,00 €", "1.250,50 €", "7 €"], {2: 50.5, 3: 1193}),
        (["1,200.00", "1,250.00", "1,000,000"], {2: 50, 3: 998_800}),
        (["10%", "12.5%", "100 %"], {2: 0.025, 3: 0.9}),
    ],
)
def test_formatted_numbers(db, write_file, prices, expected):
    path = write_file(pd.DataFrame({"id": [1, 2, 3], "price": prices}).to_csv(index=False))
    assert get_scores(db.records(path, numbers="price", scale=None).neighbors(1)) == expected


def test_mixed_currencies_are_refused(db):
    with pytest.raises(sqlsim.SqlsimError, match=r"both \$ and €"):
        db.records({"id": [1, 2], "price": ["$5", "€5"]}, numbers="price").neighbors(1)


def test_decimals_in_plain_values():
    assert sqlsim.similarity([Decimal(3), Decimal(4)], [1, 0]) == pytest.approx(0.6)


@pytest.mark.parametrize("kind", ["numbers", "categories"])
def test_statement_count_does_not_depend_on_the_column_count(db, kind):
    statements = []

    def record_statement(connection, cursor, statement, *arguments):
        statements[-1].append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", record_statement)
    try:
        for width in (3, 60):
            statements.append([])
            rows = {f"x{index}": ["1", "2", "4"] for index in range(width)}
            db.records({"id": [1, 2, 3]} | rows, **{kind: [*rows]}).neighbors(1)
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", record_statement)
    narrow, wide = ("".join(texts).count("regexp_") for texts in statements)
    assert 0 < wide <= narrow


def test_command_line_options(cli, write_file):
    def run_command(path, options):
        result = cli("neighbors", path, "--id", 1, "--format", "csv", *options.split())
        rows = [line.split(",") for line in result.stdout.splitlines()[1:]]
        return {int(row[0]): pytest.approx(float(row[1]), abs=1e-6) for row in rows}

    path = write_file("id,height,weight\n1,10,100\n2,11,?\n3,12,115\n4,30,400\n")
    options = "--number-column height --number-column weight --missing ?"
    assert run_command(path, options) == {3: 0.265467, 4: 3.254318}
    assert run_command(path, "--number-column height=3 --scale none") == {2: 3, 3: 6, 4: 60}
    path = write_file("id,tags\n1,a|b\n2,b\n")
    assert run_command(path, "--category-column tags --list-separator |") == {2: 0.5}
    path = write_file("id,height\n1,1\n2,2\n3,4\nTotal,7\n")
    assert "Total" in cli("neighbors", path, "--id", 1, "--number-column", "height").stderr
