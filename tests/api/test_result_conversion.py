"""Results as frames, CSV and JSON: ids stay exact, and column types do not depend on the rows."""

import csv
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pytest

from sqlsim.cli.output import print_result
from sqlsim.results.matches import Matches
from sqlsim.results.recommendations import Recommendations
from sqlsim.results.result import Result
from sqlsim.results.rows import (
    ExplainedRecommendation,
    Interval,
    Neighbor,
    Quality,
    Reason,
    Run,
    Status,
)
from tests.api.support import get_schemas

EXACT_IDS = [
    2**53 + 1,
    -(2**63),
    2**64 - 1,
    2**100 + 1,
    "007",
    Decimal("12345678901234567890.25"),
    date(2024, 1, 31),
    datetime(2024, 1, 31, 12, 0, 0, 1),
    datetime(2024, 1, 31, 12, tzinfo=UTC),
]


def build_matches(id):
    return Matches([(id, id, 1, 0.5, 2), (id, None, None, None, None)], {}, "cosine")


def build_explained_recommendations(id):
    rows = [(id, 1.0, 1, (Reason(id, 0.123456789, 4.0, 1.0),)), (id, None, 0, ())]
    return Recommendations(ExplainedRecommendation, rows, {"id": {}}, ["ratings", "popularity"])


@pytest.mark.parametrize("id", EXACT_IDS)
def test_an_id_column_with_nulls_stays_exact(id):
    matches = build_matches(id)
    frame = matches.to_pandas()
    assert frame["match_id"].tolist()[0] == id
    assert frame["match_id"].isna().tolist() == [False, True]
    assert frame["rank"].dtype == pd.Int64Dtype()
    assert matches.to_polars().to_dict(as_series=False) == matches.to_dict()
    assert matches.to_arrow().to_pydict() == matches.to_dict()


@pytest.mark.parametrize("id", EXACT_IDS)
def test_reasons_become_lists_of_structs(id):
    result = build_explained_recommendations(id)
    expected = [[{"id": id, "similarity": 0.123456789, "rating": 4.0, "share": 1.0}], []]
    assert result.to_arrow()["because"].to_pylist() == expected
    assert result.to_polars()["because"].to_list() == expected
    assert result.to_pandas()["because"].tolist() == [row.because for row in result]


def test_ids_without_a_columnar_type_become_text():
    mixed = Result(Neighbor, [(2**60 + 1, 1.0, 1), ("x", 1.0, 1), (2.5, 1.0, 1)])
    assert mixed.to_pandas()["id"].tolist() == [2**60 + 1, "x", 2.5]
    for result in (mixed, build_matches(2**128 - 1)):
        expected = [str(row.id) for row in result]
        assert result.to_arrow()["id"].to_pylist() == result.to_polars()["id"].to_list() == expected
    result = build_explained_recommendations(id := UUID(int=7))
    assert result.to_arrow()["id"].to_pylist() == [id, id]
    assert result.to_arrow()["because"].to_pylist()[0][0]["id"] == id
    assert result.to_polars()["id"].to_list() == [str(id)] * 2


def test_csv_and_json_keep_nested_rows(capsys):
    result = build_explained_recommendations(id := 'tea, "green"')
    expected = [[{"id": id, "similarity": 0.123456789, "rating": 4.0, "share": 1.0}], []]
    print_result(result, "csv")
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [json.loads(row["because"]) for row in rows] == expected
    print_result(result, "json")
    assert [row["because"] for row in json.loads(capsys.readouterr().out)] == expected


def test_a_float_id_is_printed_in_full():
    assert "12345678.0" in repr(Result(Neighbor, [(12345678.0, 0.5, 1)]))


NOW = datetime(2024, 1, 31, tzinfo=UTC)


@pytest.mark.parametrize(
    "row",
    [
        Quality("mean", 1.0),
        Interval("mean", "rmse", 1.0, None, None, True),
        Run("alike", NOW, 1.0, "full", 1, 1),
        Status("alike", "ok", NOW, 1, None, None, None, "full", None),
    ],
)
def test_columns_of_nulls_have_their_declared_type(row):
    result = Result(type(row), [row])
    assert get_schemas(result) == get_schemas(result[:0])
    assert pa.null() not in result.to_arrow().schema.types
    assert result.to_arrow().to_pylist() == result.to_polars().to_dicts() == [row._asdict()]


def test_a_slice_keeps_the_source_column():
    rows = [(1, 1.0, 1, ()), (2, None, 0, ())]
    result = Recommendations(ExplainedRecommendation, rows, {}, ["a", "b"], shows_sources=True)
    assert result[1:].to_dict()["source"] == ["b"]
