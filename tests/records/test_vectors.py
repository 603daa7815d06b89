"""Vectors that are stored as text, and vectors that change while they are read in place."""

import duckdb
import pytest

import sqlsim

METRICS = ["cosine", "manhattan_distance"]  # one reads whole arrays, and one their elements


@pytest.mark.parametrize(
    "texts",
    [
        ["[1.  0.  0.5]", "[0.9 0.1\n 0.5]", "[ 0.   1.  -0.5]"],
        ["1|0|0.5", "0.9|0.1|0.5", "0|1|-5e-1"],
        ["1,0,0.5", "(0.9, 0.1, 0.5)", "{0,1,-0.5}"],
        ["1;0;0,5", "0,9 0,1 0,5", "array([ 0. ,  1. , -0.5])"],
    ],
)
def test_vector_syntaxes(with_table, texts):
    records = with_table(id=[1, 2, 3, 4], v=[*texts, "N/A"]).records("things", vector="v")
    expected = [(2, pytest.approx(0.994377, abs=1e-6)), (3, pytest.approx(-0.2))]
    assert [row[:2] for row in records.neighbors(1)] == expected


@pytest.mark.parametrize("text", ["[1. 2. ... 3.]", "1||2", "5", "oak"])
def test_text_that_is_no_vector_is_refused(text):
    records = sqlsim.connect().records({"id": [1, 2], "v": ["1|2|3", text]}, vector="v")
    with pytest.raises(sqlsim.SqlsimError, match="row 2 is not a list of finite"):
        records.neighbors(1)


def create_table(type_name):
    connection = duckdb.connect()
    connection.sql(f"CREATE TABLE t AS SELECT id, [1, id]::{type_name} v FROM range(1, 5) r(id)")
    return connection, sqlsim.connect(connection).records("t", vector="v")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("type_name", ["FLOAT[2]", "DOUBLE[]"])
def test_a_null_vector_has_no_neighbors(type_name, metric):
    connection, records = create_table(type_name)
    connection.sql("UPDATE t SET v = [1, NULL] WHERE id = 4; UPDATE t SET v = [1, 4] WHERE id = 4")
    connection.sql("UPDATE t SET v = NULL WHERE id = 1")
    assert {row.id for row in records.neighbors(2, metric)} == {3, 4}
    assert {row.id for row in records.neighbors([1, 0], metric)} == {2, 3, 4}
    assert records.neighbors(1, metric) == []


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ("[1, 'nan'::DOUBLE]", "is not a list of finite"),
        ("[1, 'inf'::DOUBLE]", "is not a list of finite"),
        ("[1, NULL]", "is not a list of finite"),
        ("[1]", "has 1 values"),
    ],
)
def test_an_invalid_vector_is_reported_by_the_next_call(vector, message, metric):
    connection, records = create_table("DOUBLE[]")
    sql = sqlsim.connect(connection).to_sql(records.neighbors_query(1, metric))
    assert len(records.neighbors(1, metric)) == len(connection.sql(sql).fetchall()) == 3
    connection.sql(f"UPDATE t SET v = {vector} WHERE id = 3")
    for call in (
        lambda: records.neighbors(1, metric),
        lambda: records.neighbors_many([1], metric),
        lambda: records.similarity(1, 3, metric),
    ):
        with pytest.raises(sqlsim.SqlsimError, match=f"row 3 {message}"):
            call()
    with pytest.raises(duckdb.Error, match=r"finite numbers|NULL"):
        connection.sql(sql).fetchall()


def test_a_null_array_in_a_frame():
    rows = "FROM (VALUES (1, [1, 0]::FLOAT[2]), (2, NULL), (3, [3, 4]::FLOAT[2])) t(id, v)"
    records = sqlsim.connect().records(duckdb.connect().sql(rows).to_arrow_table(), vector="v")
    assert [row[:2] for row in records.neighbors(1)] == [(3, pytest.approx(0.6))]


@pytest.mark.parametrize("type_name", ["FLOAT[2]", "DOUBLE[2]", "FLOAT[]", "DOUBLE[]"])
def test_null_vectors_in_a_table_of_several_chunks(type_name):
    connection = duckdb.connect()
    connection.sql(
        f"CREATE TABLE t AS SELECT id, CASE WHEN id % 1000 > 0 THEN [1, id]::{type_name} END v "
        "FROM range(5000) r(id)"
    )
    connection.sql("UPDATE t SET v = [1, NULL] WHERE id = 7; UPDATE t SET v = [1, 7] WHERE id = 7")
    records = sqlsim.connect(connection).records("t", vector="v")
    assert [row.id for row in records.neighbors(999, "euclidean_distance", k=2)] == [998, 997]
