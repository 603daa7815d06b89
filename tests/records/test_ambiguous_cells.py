"""Ambiguous cells get the right reading, or an error that names the option."""

import duckdb
import pytest

import sqlsim


@pytest.fixture(scope="module")
def db():
    return sqlsim.connect()


def test_two_strings_have_no_missing_markers():
    assert sqlsim.similarity("None", "None") == pytest.approx(1)


@pytest.mark.parametrize(
    "cells", [["red,wool", "red,silk", "blue,wool"], ["[red, wool]", "[red, silk]", "[blue, wool]"]]
)
def test_tag_lists_of_one_length_name_the_separator(db, cells):
    with pytest.raises(sqlsim.SqlsimError, match="list_separator=','"):
        db.records({"tags": cells}, categories="tags").neighbors(1)


def test_place_names_are_not_lists(db):
    cells = ["Buffalo, New York", "New York, New York", "Buffalo, New York"]
    assert db.records({"city": cells}, categories="city").neighbors(1) == [(3, 1, 1)]


def test_a_bare_number_beside_percentages_is_an_error(db):
    with pytest.raises(sqlsim.SqlsimError, match="both no unit and %"):
        db.records({"share": ["12%", "15", "13%"]}, numbers="share").neighbors(1)
    assert db.records({"price": ["$12", "15", "$13"]}, numbers="price").neighbors(1)[0].id == 3


def test_binary_weighting_rejects_column_weights(db):
    records = db.records({"a": ["x", "x"], "b": ["p", "q"]}, categories={"a": 3, "b": 1})
    with pytest.raises(sqlsim.SqlsimError, match="would ignore the weights"):
        records.neighbors(1, weighting="binary")


def test_the_statement_parses_text_cells_once_for_all_columns():
    def count_patterns(column_count):
        names = [f"text{index}" for index in range(column_count)]
        connection = duckdb.connect()
        columns = ", ".join(f"'tea' AS {name}" for name in names)
        connection.execute(f"CREATE TABLE things AS SELECT 1 AS id, {columns}")
        db = sqlsim.connect(connection)
        return db.to_sql(db.records("things", text=names).neighbors_query(1)).count("json_valid")

    assert count_patterns(12) == count_patterns(2) > 0
