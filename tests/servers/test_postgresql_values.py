"""Missing values, canonical forms and lists in PostgreSQL's own types."""

import pytest

import sqlsim


def test_values_have_one_form_in_every_type(pg, url):
    pg.execute(
        "CREATE TABLE a (id int PRIMARY KEY, price numeric(9, 2), day timestamp, tags text[], "
        "code char(6)); "
        "CREATE TABLE b (id int PRIMARY KEY, price float8, day date, tags jsonb, code text); "
        "INSERT INTO a VALUES (1, 9.5, '2024-03-01', ARRAY['café', 'a\"b', NULL], '?'); "
        "INSERT INTO b VALUES (2, 9.5, '2024-03-01', '[\"caf\\u00e9\", \"a\\\"b\", null]', 'N/A')"
    )
    weights = {"price": 5, "day": 1, "tags": 1, "code": 1}
    with sqlsim.connect(url) as db:
        left, right = (db.records(name, categories=weights, missing="?") for name in "ab")
        assert [(row.score, row.overlap) for row in left.match(right)] == [(pytest.approx(1), 4)]
