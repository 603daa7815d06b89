"""Records in PostgreSQL's own types."""

import pytest

import sqlsim


def test_text_arrays_and_a_materialized_table(pg, url):
    pg.execute(
        "CREATE TABLE t (code uuid PRIMARY KEY, name text, tags text[], v real[], x numeric)"
    )
    pg.execute(
        "INSERT INTO t SELECT lpad(n::text, 32, '0')::uuid, name, tags::text[], v::real[], n FROM "
        "(VALUES (1, 'green tea', '{\"a, b\",c}', '{1,0}'), (2, 'green teas', '{c}', '{3,4}'), "
        "(5, 'jam', '{}', '{0,1}')) AS cells(n, name, tags, v)"
    )
    first_id = "1".zfill(32)
    with sqlsim.connect(url) as db:
        assert db.records("t", categories="tags").neighbors(first_id)[0].score == 0.5
        assert db.records("t", vector="v").neighbors(first_id)[0].score == pytest.approx(0.6)
        assert db.records("t", numbers="x", scale=None).neighbors(first_id)[1].score == 4
        names = db.records("t", text="name")
        assert [row.group_id.int for row in names.groups(min_score=0.5, into="duplicates")] == [
            1,
            1,
        ]
        names.materialize("alike")
        assert db.materialized("alike").neighbors(first_id)[0].id.int == 2
        with pytest.raises(sqlsim.SqlsimError, match="DuckDB"):
            names.neighbors_query(first_id)
