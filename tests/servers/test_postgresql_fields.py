"""Records in PostgreSQL's own types, compared field by field."""

import pytest


def test_native_types_are_compared_matched_and_materialized(pg, url, connect):
    pg.execute(
        "CREATE TABLE people (code uuid PRIMARY KEY, surname text, born date, seen timestamptz, "
        "tags text[], balance numeric, photo bytea)"
    )
    pg.execute(
        "INSERT INTO people SELECT lpad(n::text, 32, '0')::uuid, surname, born::date, "
        "seen::timestamptz, tags::text[], balance, int4send(n) FROM (VALUES "
        "(1, 'Martha', '1990-01-01', '2020-01-01 12:00Z', '{a,b}', 0.5), "
        "(2, 'Marhta', '1990-01-03', '2020-01-02 12:00Z', '{a}', 2.5), "
        "(3, NULL, '1990-01-11', '2020-01-05 12:00Z', NULL, 8.5)"
        ") AS cells(n, surname, born, seen, tags, balance)"
    )
    db, first_id = connect(url), "1".zfill(32)
    people = db.records("people")
    assert people.fields == {
        "surname": "name",
        "born": "date",
        "seen": "date",
        "tags": "category",
        "balance": "number",
    }
    expected = [(2, pytest.approx((173 / 180 + 0.8 + 0.75 + 0.5 + 0.75) / 5), 5), (3, 0, 3)]
    people.materialize("alike")
    for neighbors in (people.neighbors(first_id), db.materialized("alike").neighbors(first_id)):
        assert [(id.int, score, overlap) for id, score, overlap in neighbors] == expected
    assert [row.group_id.int for row in people.groups(min_score=0.7)] == [1, 1]
    feed = db.records([{"born": "3 Jan 1990", "surname": "MARHTA"}])
    assert [(row.match_id.int, row.score) for row in feed.match(people)] == [(2, 1)]
