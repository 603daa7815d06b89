"""Inference, normal forms and similarities of the six field types."""

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st
from rapidfuzz.distance import JaroWinkler, Levenshtein

from sqlsim.engines.duckdb.backend import DuckDB
from sqlsim.engines.settings import Settings
from sqlsim.execution.workspace import open_workspace
from sqlsim.records.field_types import (
    Field,
    build_normal_form,
    build_similarity,
    find_useful_columns,
    infer_fields,
)


@pytest.fixture(scope="module")
def workspace():
    with open_workspace(DuckDB.create_in_memory(Settings(threads=1))) as workspace:
        yield workspace


def create_column(workspace, texts):
    return workspace.create_table("values", {"value": sa.Text}, [(text,) for text in texts]).c.value


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Ann", "Mary Jane", "O'Neil", "N/A", None], "name"),
        (["12 High Street", "3 Mill Lane"], "text"),
        (["SW1A 1AA", "M1 1AE"], "code"),
        (["a@example.com", "b@example.com"], "code"),
        (["(555) 010-1234", "555 010 9999"], "code"),
        (["4223", "2119", "3165"], "code"),
        (["1993", "2001", "1987"], "number"),
        (["$1,299.00", "5", "17.5"], "number"),
        (["1971-06-24", "3 March 1980", "04/05/1990", "19651013"], "date"),
        (["f", "m"] * 10, "category"),
        (["[a, b]", "[c]"], "category"),
    ],
)
def test_type_is_inferred_from_values(workspace, texts, expected):
    (field,) = infer_fields(workspace, {"value": create_column(workspace, texts)})
    assert field.type == expected


@pytest.mark.parametrize(
    ("field_type", "texts", "expected"),
    [
        (
            "date",
            ["1980-03-04", "4/3/1980", "04.03.80", "4th March 1980", "Mar 4, 1980", "04MAR1980"],
            "19800304",
        ),
        ("date", ["1980-03-04 10:00:00", "1980-03-04T10:00:00Z", "1980/3/4"], "19800304"),
        ("date", ["3/24/1980", "1980-03-24"], "19800324"),
        ("name", ["Zoë O'Neil-Groß", " ZOE  ONEIL GROSS"], "zoe oneil gross"),
        ("name", ["किरण"], "किरण"),
        ("code", ["KX-TG/9", "kx tg9"], "kxtg9"),
        ("number", ["$1,299.50", "1299.5", "1 299.50 €"], 1299.5),
        ("number", ["1.299,50", "1299,5"], 1299.5),
        ("category", ["[B, a, a]", '["a", "b"]'], "a\x1fb"),
        *((kind, ["", " ", "NULL", "n/a", None], None) for kind in ("text", "date", "number")),
    ],
)
def test_spellings_have_one_normal_form(workspace, field_type, texts, expected):
    column = create_column(workspace, texts)
    (field,) = infer_fields(workspace, {"value": column}, {"value": field_type})
    normal_forms = workspace.fetch_rows(sa.select(build_normal_form(field, column)))
    assert normal_forms == [(expected,)] * len(texts)


def test_date_order_is_inferred_from_unambiguous_dates(workspace):
    column = create_column(workspace, ["3/4/1980", "3/24/1980"])
    (field,) = infer_fields(workspace, {"value": column})
    assert (
        workspace.fetch_scalar(sa.select(sa.func.min(build_normal_form(field, column))))
        == "19800304"
    )


def test_constant_empty_and_row_number_columns_are_not_useful(workspace):
    names = ["constant", "empty", "row_number", "reference", "phone", "name"]
    rows = [("x", None, str(n), f"C{n:03}", str(n * 7919), "ab"[n % 2]) for n in range(20)]
    table = workspace.create_table("rows", dict.fromkeys(names, sa.Text), rows)
    assert find_useful_columns(workspace, dict(table.c.items())) == ["phone", "name"]


def compute_similarity(workspace, field_type, left, right, value_range=0.0):
    field = Field("value", field_type)
    sides = (build_normal_form(field, sa.cast(text, sa.Text)) for text in (left, right))
    return workspace.fetch_scalar(sa.select(build_similarity(field_type, *sides, value_range)))


@pytest.mark.parametrize(
    ("field_type", "left", "right", "value_range", "expected"),
    [
        ("number", "10", "15", 20, 0.75),
        ("number", "10", "10", 0, 1),
        ("number", "10", "99", 20, 0),
        ("date", "2020-01-01", "11 Jan 2020", 100, 0.9),
        ("category", "[a, b]", "[b, c]", 0, 1 / 3),
        ("category", "Red", "red", 0, 1),
        *((kind, "1", None, 1, None) for kind in ("name", "code", "date", "number", "category")),
    ],
)
def test_similarity_of_known_values(workspace, field_type, left, right, value_range, expected):
    similarity = compute_similarity(workspace, field_type, left, right, value_range)
    assert similarity == pytest.approx(expected)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(*[st.text("abcéяю中文", min_size=1, max_size=8)] * 2)
def test_string_similarities_agree_with_rapidfuzz(workspace, left, right):
    for field_type, reference in (("name", JaroWinkler), ("code", Levenshtein)):
        expected = reference.normalized_similarity(left, right)
        assert compute_similarity(workspace, field_type, left, right) == pytest.approx(expected)
