"""The types, cells and indexes of data frames."""

import math
import subprocess
import sys
from datetime import date
from decimal import Decimal
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sqlsim
from sqlsim.loading.readers.memory import to_cell_text
from sqlsim.query.attributes import parse_attribute
from sqlsim.query.types import ColumnType
from tests.loading.support import load_and_fetch, open_records, read_rows


def test_an_object_column_is_typed_from_all_its_rows():
    users, ratings = list(range(5000)), [4] * 5000
    users[1], ratings[1] = "007", 4.5
    frame = pd.DataFrame({"user": users, "item": 1, "rating": ratings}, dtype=object)
    rows = load_and_fetch(frame)
    assert len(rows) == 5000
    assert {("007", 1, 4.5), ("7", 1, 4)} <= {*rows}


def test_objects_that_are_not_text_may_be_integer_ids():
    frame = pd.DataFrame(
        {"user": [1, 2.0], "item": [2**62 + 1, 3], "rating": [Decimal("1.5"), None]}, dtype=object
    )
    assert load_and_fetch(frame) == [(1, 2**62 + 1, 1.5)]


def test_unused_columns_may_have_any_type():
    columns = {"user": [1, 2], "item": ["a", "b"], "rating": [1, 2]}
    frames = [
        pd.DataFrame(columns).assign(
            month=pd.period_range("2024-01", periods=2, freq="M"),
            bucket=pd.cut([1, 9], 2),
            nothing=None,
            empty_lists=[[], []],
            phase=[1j, 2j],
            half=np.ones(2, "float16"),
            sparse=pd.arrays.SparseArray([0, 1]),
            things=[object(), {"a": 1}],
            duration=pd.to_timedelta([1, 2], "s"),
        ),
        pl.DataFrame(
            columns
            | {
                "nothing": [None] * 2,
                "lists": [[], []],
                "things": [object()] * 2,
                "nested": [{"a": None}] * 2,
                "huge": [2**100, 1],
            }
        ),
        pa.table(columns | {"nothing": [None] * 2, "nested": [{"a": None}] * 2}),
    ]
    for frame in frames:
        assert load_and_fetch(frame) == [(1, "a", 1), (2, "b", 2)]
        assert read_rows(frame, text="item", id_column="user") == [(1, "a"), (2, "b")]
    assert read_rows(frames[0], categories="month") == [(0, "2024-01"), (1, "2024-02")]


@pytest.mark.slow
def test_polars_needs_no_pyarrow():
    program = (
        "import sys; sys.modules['pyarrow'] = None; import polars, sqlsim; "
        "print(sqlsim.connect().load(polars.DataFrame({'user': ['a'], 'item': [2]})).ratings)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            [{"b", "a"}, ("it's", None), ["é", math.nan, 1], np.array(["x"]), 7, None, []],
            [["a", "b"], ["it's", None], ["é", None, "1"], ["x"], ["7"], None, []],
        ),
        ([(1, math.nan), frozenset([2]), math.nan], [[1, None], [2], None]),
        ([[0.5, math.nan], (1.5,)], [[0.5, None], [1.5]]),
        ([np.array([0.5, math.nan]), None], [[0.5, None], None]),
    ],
)
def test_collections_in_cells_are_lists(cells, expected):
    for data in ({"c": cells}, [{"c": cell} for cell in cells], pd.DataFrame({"c": cells})):
        assert [cell for _, cell in read_rows(data, categories="c")] == expected


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.Index([30, 10, 20]),
        pd.Index(["7", "8", "9"], name="email"),
        pd.date_range("2024-01-01", periods=3),
        pd.Index([date(2024, 1, day) for day in (1, 2, 3)]),
    ],
)
def test_the_index_is_the_id(index):
    frame = pd.DataFrame({"name": ["Acme", "Contoso", "Acme"]}, index=index)
    assert [id for id, _ in read_rows(frame, text="name")] == list(index)


def test_duplicates_can_be_dropped_by_their_ids():
    frame = pd.DataFrame({"name": ["Acme", "Acme", "Contoso"]})
    groups = open_records(frame, text="name").groups(min_score=0.9)
    assert list(frame.drop([row.id for row in groups if row.id != row.group_id]).name) == [
        "Acme",
        "Contoso",
    ]


@pytest.mark.parametrize("index", [[5, 5], [1, None], pd.MultiIndex.from_tuples([(1, 1), (2, 1)])])
def test_an_index_that_identifies_no_row_is_refused(index):
    frame = pd.DataFrame({"name": ["a", "b"]}, index=index)
    with pytest.raises(sqlsim.SqlsimError, match="reset_index"):
        open_records(frame, text="name")
    assert read_rows(frame, text="name", id_column=None) == [(1, "a"), (2, "b")]
    assert read_rows(frame.assign(id=[8, 9]), text="name") == [(8, "a"), (9, "b")]


@pytest.mark.parametrize("text", ['["tea", "jam"]', "['tea', 'jam']", "tea|jam"])
def test_lists_as_text_equal_real_lists_in_the_same_column(text):
    cells = [text, ["jam", "tea"], None, [], "milk"]
    polars_frame = pl.DataFrame({"id": range(5), "c": pl.Series(cells, dtype=pl.Object)})
    for data in ({"id": range(5), "c": cells}, pd.DataFrame({"c": cells}), polars_frame):
        records = open_records(data, categories="c", list_separator="|")
        assert [(row.id, row.score) for row in records.neighbors(0)] == [(1, pytest.approx(1))]


def test_vectors_as_text_equal_real_lists_in_the_same_column():
    records = open_records({"v": ["[3, 4]", [3.0, 4.0], np.array([4, 3])]}, vector="v")
    assert [row.score for row in records.neighbors(1, "cosine")] == pytest.approx([1, 0.96])


def test_a_string_among_baskets_is_one_item():
    rows = load_and_fetch(pd.Series([["tea", "jam"], "tea"]), layout="baskets")
    assert rows == [(1, "jam", 1), (1, "tea", 1), (2, "tea", 1)]


def test_equal_numbers_are_one_category_in_any_notation():
    groups = [
        [Decimal(100).normalize(), Decimal(100), "1.00E+02", 100.0],
        [1e-7, Decimal("0.0000001"), "1E-07"],
        [1e20, 10**20, Decimal("1e20")],
        [-1.25e-30, Decimal("-125e-32")],
        [1.5e300, 15 * 10**299],
        ["1.2345e+2", 123.45],
        [1e-20],
        [2e-20],
        ["1E2"],
    ]
    values = [value for group in groups for value in group]
    group_indexes = [index for index, group in enumerate(groups) for _ in group]
    records = open_records({"id": range(len(values)), "c": values}, categories="c")
    matches = records.match(records, k=len(values))
    assert {(row.id, row.match_id) for row in matches if row.id < row.match_id} == {
        (left, right)
        for left, right in combinations(range(len(values)), 2)
        if group_indexes[left] == group_indexes[right]
    }


@pytest.mark.parametrize("value", [None, math.nan, Decimal("NaN"), pd.NA, pd.NaT])
def test_cells_and_attributes_agree_on_missing_objects(value):
    assert to_cell_text(value) is None
    assert parse_attribute("within", {1: value, 2: "NaN"}, ColumnType("BIGINT", int)) == (
        (2, "NaN"),
    )
