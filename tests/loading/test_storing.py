"""Id types, duplicates, transactions, removal and `info`, on each engine."""

import subprocess
import sys
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from sqlsim import SqlsimError
from tests.conftest import CRITICS, execute_on_driver
from tests.loading.support import fetch_stored_ratings, get_load_error, load_and_fetch, write_file

pytestmark = pytest.mark.slow

HEADER = "user,item,rating\n"


def test_ids_round_trip(db, tmp_path):
    unusual_ids = ["+7", "-0", "007", "1.0", "1e5", "7", "9223372036854775808", "NA", "null"]
    db.load(write_file(tmp_path, HEADER + "".join(f"{2**53 + 1},{id},1\n" for id in unusual_ids)))
    assert fetch_stored_ratings(db) == [(2**53 + 1, id, 1) for id in unusual_ids]


def test_a_text_id_duplicate_or_invalid_rating_after_many_rows(tmp_path):
    text = HEADER + "".join(f"{number},{number % 9},1\n" for number in range(500_000))
    with sqlsim.connect() as db:
        report = db.load(write_file(tmp_path, f"{text}007,1,1\n250000,7,5\n"))
        assert (report.users, report.repeats, db.info().highest) == (500_001, 1, 5)
        assert [db.users.find(id) for id in ("007", "7")] == ["007", "7"]
    assert "line 500002" in get_load_error(write_file(tmp_path, f"{text}1,1,x\n"))


def test_widening_keeps_rows_views_and_indexes(db, path, engine):
    db.load([(1, 10, 4, 1_700_000_000)])
    execute_on_driver(
        path,
        "CREATE VIEW liked AS SELECT user_id, item_id FROM sqlsim_ratings WHERE rating > 3",
        "CREATE INDEX custom_index ON sqlsim_ratings (rating)",
    )
    db.load([("a", 10, 5)])
    db.load([(2, 10, 1)])
    assert fetch_stored_ratings(db, include_time=True)[0] == ("1", 10, 4, "2023-11-14 22:13:20")
    assert execute_on_driver(path, "SELECT * FROM liked ORDER BY 1") == [("1", 10), ("a", 10)]
    db.load([(3, "x", 5)], replace=True)
    assert execute_on_driver(path, "SELECT * FROM liked") == [(3, "x")]
    if engine == "sqlite":
        ddl_by_name = dict(execute_on_driver(path, "SELECT name, sql FROM sqlite_master"))
        assert "sqlsim_ratings_by_item" in ddl_by_name
        assert "WITHOUT ROWID" in ddl_by_name["sqlsim_ratings"]
    execute_on_driver(path, "DROP INDEX custom_index")


def test_an_added_column_is_not_lost(db, path):
    db.load([(1, 1, 1)])
    execute_on_driver(path, "ALTER TABLE sqlsim_ratings ADD COLUMN note TEXT")
    with pytest.raises(SqlsimError, match="'note'"):
        db.load([("a", 1, 1)])


rows = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 1), st.integers(-2, 5), st.integers(0, 2)),
    min_size=1,
)
POLICIES = {
    "last": lambda duplicates: sorted(duplicates, key=lambda row: row[3])[-1][2],
    "sum": lambda duplicates: sum(row[2] for row in duplicates),
    "max": lambda duplicates: max(row[2] for row in duplicates),
    "mean": lambda duplicates: mean(row[2] for row in duplicates),
}


@settings(max_examples=12)
@given(rows, rows, st.sampled_from(list(POLICIES)))
def test_duplicates_within_and_between_loads(db, first, second, policy):
    second = [] if policy == "mean" else second  # a mean of means depends on the split
    db.load(first, duplicates=policy, replace=True)
    db.load(second, duplicates=policy)
    by_pair = {}
    for row in first + second:
        by_pair.setdefault(row[:2], []).append(row)
    expected = {pair: POLICIES[policy](duplicates) for pair, duplicates in by_pair.items()}
    assert {row[:2]: row[2] for row in fetch_stored_ratings(db)} == pytest.approx(expected)


def test_a_stored_rating_counts_once_in_a_mean(db):
    db.load([(1, 1, 2)])
    assert db.load([(1, 1, 5), (1, 2, 1)], duplicates="mean").updated == 1
    assert fetch_stored_ratings(db) == [(1, 1, 3.5), (1, 2, 1)]


def test_duplicate_counts_require_a_policy(tmp_path):
    path = write_file(tmp_path, "user,item,quantity\na,b,2\na,b,3\n")
    assert "'quantity' holds counts" in get_load_error(path)
    assert load_and_fetch(path, duplicates="sum") == [("a", "b", 5)]
    with sqlsim.connect(duplicates="max") as db:
        db.load(path)
        assert fetch_stored_ratings(db) == [("a", "b", 3)]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([("a", 1, 1), (1, 1, 2)], {"duplicates": "error"}, "stored already"),
        ([(2, 2, 1), (2, 2, 1)], {"duplicates": "none"}, "more than once"),
        ([("a", 1), (1, 1)], {}, "would overwrite"),
        ([(2, 2, 1), (2, 3, "x")], {"replace": True}, "not a rating"),
        ([(2, 2, 1e150)] * 2, {"duplicates": "sum"}, "add up to more"),
    ],
)
def test_a_failed_load_changes_nothing(db, data, options, message):
    db.load([(1, 1, 4)])
    with pytest.raises(SqlsimError, match=message):
        db.load(data, **options)
    assert fetch_stored_ratings(db) == [(1, 1, 4)]


def test_a_failed_load_creates_nothing(db, tmp_path):
    with pytest.raises(SqlsimError):
        db.load([(1, 1, "x")])
    assert not list(tmp_path.iterdir())


KILLED_LOAD_PROGRAM = """
import os, sys, sqlalchemy as sa, sqlsim

@sa.event.listens_for(sa.Engine, "before_cursor_execute")
def kill_process(connection, cursor, statement, *arguments):
    if statement.startswith("INSERT INTO sqlsim_loads"):  # runs after the ratings are inserted
        os._exit(9)

sqlsim.connect(sys.argv[1]).load([("a", n, 1) for n in range(1000)], replace=True)
"""


def test_a_killed_load_stores_nothing(path):
    with sqlsim.connect(path) as db:
        db.load([(1, 1, 4)])
    assert (
        subprocess.run([sys.executable, "-c", KILLED_LOAD_PROGRAM, path], check=False).returncode
        == 9
    )
    assert execute_on_driver(path, "SELECT user_id, item_id, rating FROM sqlsim_ratings") == [
        (1, 1, 4)
    ]


def test_replace_resets_the_has_ratings_flag(db):
    db.load([("a", "x"), ("b", "x")])
    with pytest.raises(SqlsimError, match="has none"):
        db.users.similarity("a", "b", metric="euclidean")
    db.load([("a", "x", 1), ("b", "x", 1)], replace=True)
    assert db.users.similarity("a", "b", metric="euclidean") == 1


def test_remove(db):
    db.load([(user, item, 1) for user in (1, 2, 3) for item in "xyz"])
    db.load_labels({1: "Ann", 2: "Bob"}, "users")
    assert db.remove([(1, "x"), ("2", "y")]).ratings == 2
    assert db.remove(user=2, item="x").ratings == 1
    assert str(db.remove(user=1)) == "Removed 2 ratings and 1 label."
    assert db.remove(item=["x", "y"]).ratings == 2
    for arguments in ({"user": [2, 9]}, {}, {"ratings": (2, "z")}, {"users": 2}):
        with pytest.raises(SqlsimError):
            db.remove(**arguments)
    assert fetch_stored_ratings(db) == [(2, "z", 1), (3, "z", 1)]
    assert db.users.labels([1, 2]) == {2: "Bob"}


def test_removing_an_unrated_pair_removes_nothing(db):
    db.load([(1, 1, 1), (2, 2, 2)])
    with pytest.raises(SqlsimError, match="User 1 has not rated item 2"):
        db.remove([(1, 1), (1, 2)])
    assert len(fetch_stored_ratings(db)) == 2


def test_info_on_an_existing_table(path):
    execute_on_driver(
        path,
        "CREATE TABLE reviews (customer TEXT, sku INTEGER, stars DOUBLE)",
        "INSERT INTO reviews VALUES ('a', 1, 2), ('a', 1, 4), ('a', 2, 3), ('b', 1, 5), "
        "('b', 2, NULL), (NULL, 1, 1)",
    )
    before = path.read_bytes()
    with sqlsim.connect(path, table="reviews", duplicates="error") as db:
        assert db.info()._asdict() == {
            **{"ratings": 3, "users": 2, "items": 2, "density": 0.75},
            **{"lowest": 3, "highest": 5, "mean": 11 / 3, "repeats": 1, "unusable": 2},
            **{"constant_users": 1, "constant_items": 0},
            "heaviest_users": [("a", None, 2), ("b", None, 1)],
            "heaviest_items": [(1, None, 2), (2, None, 1)],
            **{"users_build_cost": 5, "items_build_cost": 5},
        }
        for write_operation in (lambda: db.load(CRITICS), lambda: db.remove(user="a")):
            with pytest.raises(SqlsimError, match="never writes"):
                write_operation()
    assert path.read_bytes() == before
