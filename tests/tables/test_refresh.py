"""A materialized table equals the live query after its build and after any edits."""

import random
from collections import Counter
from itertools import product

import duckdb
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from sqlsim.metrics import SimilarityConfig
from tests.conftest import execute_on_driver
from tests.helpers import (
    METRICS,
    connect_in_memory,
    connect_to_table,
    create_table,
    fetch_stored_rows,
    generate_ratings,
    to_approximate_rows,
)
from tests.reference import DISTANCES
from tests.support import BLOCKED_PLANS, configure_planner
from tests.tables.support import assert_equals_live

pytestmark = pytest.mark.slow


ids = st.integers(0, 45)
stars = st.sampled_from([0.0, 1.0, 3.0, 5.0])
edits = st.one_of(
    st.tuples(st.just("INSERT INTO reviews VALUES (?, ?, ?)"), st.tuples(ids, ids, stars)),
    st.tuples(st.just("UPDATE reviews SET rating = ? WHERE item_id = ?"), st.tuples(stars, ids)),
    st.tuples(
        st.just("DELETE FROM reviews WHERE item_id = ? AND user_id < ?"), st.tuples(ids, ids)
    ),
    st.tuples(st.just("DELETE FROM reviews WHERE item_id = ?"), st.tuples(ids)),
    st.tuples(st.just("DELETE FROM reviews WHERE user_id = ?"), st.tuples(ids)),
)


@pytest.mark.parametrize("metric", METRICS)
def test_refresh_after_random_edits_equals_a_rebuild(engine, metric):
    connection, kinds = connect_in_memory(engine), Counter()

    @settings(max_examples=3)
    @given(
        st.integers(0, 99),
        st.integers(1, 4),
        st.lists(st.lists(edits, min_size=1, max_size=3), min_size=1, max_size=2),
    )
    def check_edits(seed, k, rounds):
        create_table(connection, generate_ratings(seed, 40, 40, 170, values=(1, 3, 5)))
        db = sqlsim.connect(connection, table="reviews")
        configure_planner(db, max_incremental_share=1, max_selective_read_share=seed % 3)
        options = {"metric": metric, "k": k, "shrinkage": 0 if metric in DISTANCES else seed % 2}
        db.items.materialize("t", **options)
        for batch in [*rounds, [("INSERT INTO reviews VALUES (30, 50, 2)", ())]]:
            for edit in batch:
                connection.execute(*edit)
            kinds[db.refresh()[0].kind] += 1
            assert_equals_live(connection, db, **options)

    check_edits()
    assert bool(kinds["incremental"]) == SimilarityConfig.parse({"metric": metric}).is_local


@pytest.mark.parametrize("metric", ["cosine", "jaccard", "manhattan_distance"])
def test_runners_up_stay_valid_over_many_refreshes(metric):
    connection, db = connect_to_table("duckdb", generate_ratings(8, 15, 70, 450, values=(1, 2)))
    configure_planner(db, max_incremental_share=1).items.materialize("t", metric, k=2)
    for item in random.Random(0).sample(range(70), 14):
        connection.execute("DELETE FROM reviews WHERE item_id = ? AND user_id % 3 = 0", [item])
        connection.execute("UPDATE reviews SET rating = 3 - rating WHERE item_id = ?", [item])
        assert db.refresh()[0].kind == "incremental"
        assert_equals_live(connection, db, metric=metric, k=2)


def test_a_list_is_recomputed_only_once_its_neighbour_falls_to_the_runner_up(engine):
    pairs = [(user, 2 * user + offset, 1) for user in range(5, 20) for offset in (0, 1)]
    rows = [(0, 0, 1), (1, 0, 1), (2, 0, 1), (0, 1, 9), (1, 2, 5), (2, 3, 4), *pairs]
    connection, db = connect_to_table(engine, rows)
    db.items.materialize("t", "dot", k=1)
    for rating, nearest, recomputed in [(8, 1, 1), (6, 1, 1), (4.5, 2, 2), (3, 2, 1)]:
        connection.execute("UPDATE reviews SET rating = ? WHERE item_id = 1", [rating])
        assert db.refresh()[0].recomputed == recomputed
        assert db.materialized("t").neighbors(0)[0].id == nearest


BLOCK_GROUPINGS = {
    "lanes": {"lane_words_per_row": 1e9},
    "dense": {"lane_words_per_row": 0, "min_dense_rows_per_slot": 0},
    "sparse": {"lane_words_per_row": 0, "min_dense_rows_per_slot": 1e9},
    "dense, then sparse": {"lane_words_per_row": 0, "min_dense_rows_per_slot": 0.3},
}
SMALL_BLOCKS = {**BLOCKED_PLANS, "max_dense_slots": 2**14, "max_sparse_groups": 4000}
VALUES = {"half stars": (0, 0.5, 2, 4.5, 5), "decimals": (-1.3, 0.7, 5.4), "plays": (1, 3, 60_000)}


@pytest.mark.parametrize("grouping", BLOCK_GROUPINGS)
@pytest.mark.parametrize(
    ("metric", "values"),
    [
        *(("cosine", values) for values in VALUES),
        *(("pearson", values) for values in VALUES),
        *((metric, "half stars") for metric in ("jaccard", "tversky", "msd", "manhattan_distance")),
    ],
)
def test_each_block_grouping_on_two_threads(grouping, metric, values):
    rows = generate_ratings(1, 200, 400, 3000, VALUES[values])
    connection, db = connect_to_table("duckdb", rows, threads=2)
    configure_planner(db, **SMALL_BLOCKS, **BLOCK_GROUPINGS[grouping])
    options = {"metric": metric, "k": 3} | ({"alpha": 0.2} if metric == "tversky" else {})
    db.items.materialize("t", **options)
    assert_equals_live(connection, db, **options)
    for item in random.Random(0).sample(range(400), 15):
        connection.execute("DELETE FROM reviews WHERE item_id = ? AND user_id % 2 = 0", [item])
    (run,) = db.refresh()
    assert (run.kind, run.recomputed < run.entities / 2) == ("incremental", True)
    assert_equals_live(connection, db, **options)


@pytest.mark.parametrize("metric", ["dot", "pearson", "cooccurrence"])
def test_packed_sums_hold_their_maximum_values(metric):
    rows = [(user, item, 5.0 - (user == item)) for user in range(255) for item in range(8)]
    connection, db = connect_to_table("duckdb", rows)
    configure_planner(db, **BLOCKED_PLANS).items.materialize("t", metric)
    assert_equals_live(connection, db, metric=metric)


def test_the_smallest_scores_outweigh_their_overlaps():
    rows = generate_ratings(1, 10, 40, 150, values=(1e-148, 2e-148, -1e-148))
    connection, db = connect_to_table("duckdb", rows)
    db.items.materialize("t", "dot", k=2)
    connection.execute("UPDATE reviews SET rating = rating / 2 WHERE item_id = 0")
    db.refresh()
    assert_equals_live(connection, db, metric="dot", k=2)


@pytest.mark.parametrize("metric", ["msd", "euclidean_distance", "pearson", "cooccurrence"])
def test_thresholds_keep_the_smallest_ids_among_ties(metric):
    """The overlaps straddle the limit up to which a sort key includes the id's position."""
    rows = [(user, item, 1.0 + user % 2) for item in range(300) for user in range(29 + item % 6)]
    connection, db = connect_to_table("duckdb", rows, threads=2)
    configure_planner(db, **SMALL_BLOCKS).items.materialize("t", metric, k=3)
    assert_equals_live(connection, db, metric=metric, k=3)
    connection.execute("DELETE FROM reviews WHERE item_id IN (0, 5) AND user_id > 2")
    connection.execute("DELETE FROM reviews WHERE item_id = 1")
    connection.execute(
        "INSERT INTO reviews SELECT user_id, -item_id, rating FROM reviews WHERE item_id IN (2, 3)"
    )
    db.refresh()
    assert_equals_live(connection, db, metric=metric, k=3)


def test_all_items_tie_when_one_user_has_rated_everything(engine):
    connection, db = connect_to_table(engine, [(1, item, 1.0) for item in range(300)])
    db.items.materialize("t", "cosine", k=2)
    assert db.materialized("t").neighbors(299) == [(0, 1, 1), (1, 1, 1)]
    assert_equals_live(connection, db, metric="cosine", k=2)


@pytest.mark.parametrize("compute", ["auto", "in-place"])
@pytest.mark.parametrize(
    "options",
    [
        {"metric": "pearson", "min_overlap": 3, "shrinkage": 5, "min_score": 0},
        {"metric": "cosine", "weighting": "tfidf", "among": range(0, 99, 2), "exclude": [4]},
        {
            "metric": "rp3beta",
            "weighting": "bm25",
            "half_life": "2d",
            "since": 100_000,
            "until": 900_000,
        },
        {"metric": "chebyshev_distance", "k": 5000},
    ],
    ids=lambda options: options["metric"],
)
def test_every_option_is_stored_and_used(engine, compute, options):
    rows = [(*row, 997 * index) for index, row in enumerate(generate_ratings(2, 50, 150, 1200))]
    connection, db = connect_to_table(
        engine, rows, "user_id INT, item_id INT, rating REAL, timestamp INT"
    )
    db.items.materialize("t", compute=compute, **options)
    assert_equals_live(connection, db, **options)
    connection.execute("DELETE FROM reviews WHERE item_id = 6")
    sqlsim.connect(connection).refresh()
    assert_equals_live(connection, db, **options)


def test_a_filter_that_is_a_query_is_read_again(engine):
    connection, db = connect_to_table(engine, generate_ratings(3, 40, 60, 400))
    create_table(
        connection, [(item, "a:b") for item in range(0, 60, 2)], "sku BIGINT, shop TEXT", "stock"
    )
    stock = sa.table("stock", sa.column("sku"), sa.column("shop"))
    among = sa.select(stock.c.sku).where(stock.c.shop == "a:b")
    db.items.materialize("t", k=3, among=among)
    connection.execute("UPDATE stock SET sku = 5 WHERE sku = 8")
    assert db.status()[0].stale is None  # only a refresh runs the query
    assert db.refresh()[0].kind == "incremental"
    neighbors = {row[1] for row in fetch_stored_rows(db, "t")}
    assert (5 in neighbors, 8 in neighbors) == (True, False)
    assert_equals_live(connection, db, k=3, among=among)


def test_a_select_as_the_source_is_stored_with_the_table(engine):
    connection, _ = connect_to_table(engine, [(1, 1, 5), (1, 2, 5), (2, 1, 1), (2, 3, 1)])
    reviews = sa.table("reviews", *map(sa.column, ("user_id", "item_id", "rating")))
    liked = sa.select(reviews.c.user_id.label("who"), reviews.c.item_id).where(reviews.c.rating > 3)
    sqlsim.connect(connection, table=liked, user_column="who").items.materialize("t", "jaccard")
    connection.execute("INSERT INTO reviews VALUES (3, 1, 4)")
    db = sqlsim.connect(connection)
    db.refresh()
    assert db.materialized("t").neighbors(1) == [(2, 0.5, 1)]


def test_nothing_is_recomputed_when_nothing_changed(engine):
    connection, db = connect_to_table(engine, generate_ratings(4, 30, 30, 200))
    assert db.items.materialize("t").kind == "full"
    assert db.refresh()[0].kind == "unchanged"
    assert db.refresh(full=True)[0].kind == "full"
    connection.execute("UPDATE reviews SET rating = rating + 1")
    assert db.refresh()[0].kind == "full"  # cheaper than recomputing every list
    assert [run.kind for run in db.materialized("t").runs()] == [
        "full",
        "full",
        "unchanged",
        "full",
    ]


def test_two_ratings_that_are_swapped_are_a_change(engine):
    connection, db = connect_to_table(engine, [(1, 1, 2), (2, 1, 4), (1, 2, 1)])
    db.items.materialize("t", "dot")
    connection.execute("UPDATE reviews SET rating = 6 - rating WHERE item_id = 1")
    db.refresh()
    assert db.materialized("t").neighbors(1) == [(2, 4, 1)]


@pytest.mark.parametrize(
    "damage", ["DELETE FROM t WHERE rank = 2", "UPDATE t SET score = 9", "DROP TABLE t"]
)
def test_refresh_repairs_an_edited_table(engine, damage):
    connection, db = connect_to_table(engine, generate_ratings(5, 30, 30, 200))
    db.items.materialize("t")
    connection.execute(damage)
    assert db.refresh()[0].kind == "full"
    assert_equals_live(connection, db)


def test_an_erased_user_remains_in_no_table(engine):
    rows = [
        (f"user {user}.", item, rating) for user, item, rating in generate_ratings(6, 60, 30, 300)
    ]
    connection, db = connect_to_table(engine, rows, "user_id TEXT, item_id INT, rating REAL")
    db.users.materialize("t")

    def find_mentions():
        tables = ["t", "sqlsim_tables", "sqlsim_runs", "sqlsim_fingerprints"]
        return [
            table
            for table in tables
            if "user 7." in str(connection.execute(f"SELECT * FROM {table}").fetchall())
        ]

    assert find_mentions() == ["t", "sqlsim_fingerprints"]
    connection.execute("DELETE FROM reviews WHERE user_id = 'user 7.'")
    db.refresh()
    assert find_mentions() == []


def test_sqlite_ids_of_mixed_types_stay_as_they_are():
    _, db = connect_to_table("sqlite", [(1, 7, 2), (1, "x", 3), (1, 1.5, 4)])
    db.items.materialize("t", "dot")
    assert db.materialized("t").neighbors("x") == [(1.5, 12, 1), (7, 6, 1)]
    assert db.items.neighbors("x", "dot") == [(1.5, 12, 1), (7, 6, 1)]


def test_ids_are_compared_exactly_under_any_collation(engine):
    rows = [("u", "b", 1), ("u", "B", 1), ("u", "a", 1), ("U", "c", 1)]
    columns = "user_id TEXT COLLATE NOCASE, item_id TEXT COLLATE NOCASE, rating REAL"
    connection, db = connect_to_table(engine, rows, columns)
    db.items.materialize("t")
    assert [row.id for row in db.items.neighbors("b")] == ["B", "a"]
    assert [row.id for row in db.recommend("U")] == ["B", "a", "b"]
    with pytest.raises(sqlsim.UnknownIdError):
        db.items.neighbors("A")
    assert_equals_live(connection, db)


@pytest.mark.parametrize("scope", ["GLOBAL", "SESSION"])
def test_duckdbs_default_collation_changes_no_answer(scope):
    def iter_results(connection):
        db = sqlsim.connect(connection)
        db.load([("u", "a", 1), ("u", "b", 2), ("u", "A", 3), ("V", "b", 1), ("v", "c", 4)])
        db.load([("U", "a", 5), ("U", "c", 1), ("v", "A", 2)])
        db.load_labels({"b": "small", "B": "capital"}, of="items")
        yield db.items.labels(["b"])
        for side, compute in product((db.items, db.users), ("auto", "in-place")):
            side.materialize("t", "dot", compute=compute)
            db.materialize_recommendations("picks", using="t", compute=compute)
            yield db.materialized("t").neighbors("a" if side is db.items else "u")
            yield db.recommend("V", using="t"), db.predict("V", "a", using="t")
            yield [db.materialized("picks").recommend(user) for user in "uUvV"]
            yield [row.stale for row in db.status()]
        db.remove(user="u")
        yield sorted(connection.sql("FROM sqlsim_ratings").fetchall())

    collated = duckdb.connect()
    collated.execute(f"SET {scope} default_collation = 'nocase'")
    assert list(iter_results(collated)) == list(iter_results(duckdb.connect()))
    assert collated.sql("SELECT 'a' = 'A'").fetchall() == [(True,)]
    collated.execute(f"RESET {scope} default_collation")
    assert collated.sql("SELECT 'a' = 'A'").fetchall() == [(False,)]


@pytest.mark.parametrize("power", [-15, -14, 0, 14, 23, 100])
def test_a_score_that_rounds_up_to_a_power_of_ten_ties_with_it(engine, power):
    power_of_ten = 10.0**power
    rows = [
        (1, 0, 1.0),
        *((1, item, power_of_ten * (1 - 1e-12)) for item in range(1, 9)),
        (1, 9, power_of_ten),
    ]
    _, db = connect_to_table(engine, rows)
    db.items.materialize("t", "dot", k=1)
    assert db.items.neighbors(0, "dot", k=1)[0].id == db.materialized("t").neighbors(0)[0].id == 1


def test_a_source_that_lost_a_column_suggests_materializing_again(engine):
    columns = "user_id INT, item_id INT, created_at TIMESTAMP"
    connection, db = connect_to_table(engine, [(1, 1, None), (1, 2, None)], columns)
    db.items.materialize("t", "jaccard")
    connection.execute("ALTER TABLE reviews DROP COLUMN created_at")
    with pytest.raises(sqlsim.SqlsimError, match=r"created_at.*materialize 't' again"):
        db.refresh()


def test_lists_for_some_ids_follow_their_query(critics, path):
    execute_on_driver(
        path, "CREATE TABLE requested (id TEXT)", "INSERT INTO requested VALUES ('Toby')"
    )
    critics.users.materialize("some", k=2, ids=sa.select(sa.table("requested", sa.column("id"))))
    assert fetch_stored_rows(critics, "some") == to_approximate_rows(
        critics.users.neighbors_many(["Toby"], k=2)
    )
    execute_on_driver(path, "UPDATE requested SET id = 'Lisa Rose'")
    assert critics.refresh()[0].entities == 1
    assert {row[0] for row in fetch_stored_rows(critics, "some")} == {"Lisa Rose"}
