"""Numeric times in other units than seconds since 1970 are read correctly, or refused."""

import pandas as pd
import pytest

import sqlsim
from tests.helpers import connect_to_table

# In early 2024: user 2 rated item 1 in January, and user 3 in March.
JANUARY, MARCH = 2460325.25, 2460385.0


def connect_with_times(engine, declaration, january, march):
    rows = [(1, 1, 1.0, march), (2, 1, 1.0, january), (3, 1, 1.0, march)]
    columns = f"user_id INT, item_id INT, rating DOUBLE, time {declaration}"
    return connect_to_table(engine, rows, columns)[1]


@pytest.mark.parametrize(
    ("declaration", "january", "march"),
    [
        *((name, JANUARY, MARCH) for name in ("REAL", "DATETIME", "INTEGER", "TEXT", "")),
        ("REAL", JANUARY, "2024-03-15 12:00:00"),
        ("INTEGER", 1705341600, MARCH),
    ],
)
def test_sqlite_reads_julian_days(declaration, january, march):
    db = connect_with_times("sqlite", declaration, january, march)
    assert [row.id for row in db.users.neighbors(1, since="2024-02-01")] == [3]
    assert db.users.similarity(1, 2, "dot", half_life=MARCH - JANUARY) == pytest.approx(0.5)


OTHER_ENCODINGS = [
    (45306, "day number"),
    (19737, "day number"),
    (473706, "hours"),
    (28422360, "minutes"),
    (202401, "a date"),
    (20240115180000, "a date"),
    (13349815200000000, "since 1601"),
    (133498152000000000, "FILETIME"),
    (638409384000000000, "ticks"),
]


@pytest.mark.parametrize(("time", "message"), OTHER_ENCODINGS)
def test_other_encodings_are_refused(engine, time, message):
    db = connect_with_times(engine, "BIGINT", 0, time)
    with pytest.raises(sqlsim.SqlsimError, match=message):
        db.users.neighbors(1, half_life=30)
    assert len(db.users.neighbors(1)) == 2


def test_julian_days_are_refused_where_they_are_not_read():
    with pytest.raises(sqlsim.SqlsimError, match="Julian day"):
        connect_with_times("duckdb", "DOUBLE", JANUARY, MARCH).users.neighbors(1, half_life=30)
    with pytest.raises(sqlsim.SqlsimError, match="mixes numbers"):
        connect_with_times("sqlite", "INT", 5, MARCH).users.neighbors(1, half_life=30)


def test_load_reads_julian_days_and_refuses_other_encodings():
    frame = pd.DataFrame({"user": [1, 2, 3], "item": 1, "time": [MARCH, JANUARY, MARCH]})
    with sqlsim.connect() as db:
        for time, message in OTHER_ENCODINGS:
            with pytest.raises(sqlsim.SqlsimError, match=message):
                db.load(frame.assign(time=time))
        db.load(frame)
        assert [row.id for row in db.users.neighbors(1, since="2024-02-01")] == [3]
