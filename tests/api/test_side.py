"""Options, filters, profiles, matrices and results, and how each rejects an invalid argument."""

import math
import unicodedata
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

import sqlsim
from tests.helpers import connect_to_table, create_table, generate_ratings, to_approximate_rows

DAY = 86400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": "Tobi"}, r"Unknown user 'Tobi'\.$"),
        ({"id": "Just My Luck"}, "one of the items"),
        ({"id": [7]}, "ids such as"),
        ({"id": "\ud800"}, "Unknown user"),
        ({"id": [["a"]]}, "Unknown item"),
        ({"id": None}, "Pass either an id"),
        ({"id": {"Superman": 4}}, "Unknown item 'Superman'. Did you mean 'Superman Returns'"),
        ({"id": {"Just My Luck": "good"}}, "must be a finite number"),
        ({"id": ["Just My Luck"], "metric": "pearson"}, "a list has none"),
        ({"id": None, "text": "some words"}, "layout='documents'"),
        ({"metric": "person"}, "Did you mean 'pearson'"),
        ({"shrinkge": 3}, "Did you mean 'shrinkage'"),
        ({"p": 3}, "Unknown option for tanimoto: 'p'"),
        *(({"k": k}, "k must be a whole number") for k in (0, -1, 2.5, "3", True)),
        ({"min_overlap": -1}, "min_overlap must be"),
        ({"shrinkage": -1}, "shrinkage must be 0 or more"),
        ({"min_score": math.nan}, "min_score must be a finite number"),
        ({"metric": "minkowski_distance", "p": 0.5}, "p must be 1 or more"),
        ({"metric": "manhattan_distance", "shrinkage": 5}, "shrinkage would"),
        ({"metric": "manhattan_distance", "min_score": 5}, "min_score would"),
        ({"weighting": "idf"}, "Unknown weighting 'idf'"),
        ({"metric": "jaccard", "weighting": "tfidf"}, "tfidf makes no sense with jaccard"),
        ({"metric": "pearson", "weighting": "binary"}, "binary makes no sense with pearson"),
        ({"metric": "pearson", "half_life": 3}, "half_life makes no sense with pearson"),
        ({"half_life": "soon"}, "no duration"),
        ({"half_life": 0}, "more than 0"),
        ({"half_life": 3}, "need the ratings' times"),
        ({"since": "1/2/2020"}, "no date"),
        ({"since": "2021-01-01", "until": "2020-01-01"}, "earlier than until"),
        ({"among": "Lisa Rose"}, "takes a list"),
        ({"exclude": sa.select(sa.literal(1), sa.literal(2))}, "one column"),
    ],
)
def test_the_error_names_an_invalid_argument(shared_critics, arguments, message):
    with pytest.raises(sqlsim.SqlsimError, match=message):
        shared_critics.users.neighbors(**{"id": "Toby", **arguments})


def test_an_integer_id_is_found_by_its_text_only(engine):
    _, db = connect_to_table(engine, [(42, 1, 3), (7, 1, 4)])
    assert db.users.neighbors("42", "dot") == db.users.neighbors(42.0, "dot") == [(7, 12, 1)]
    for id in ("042", 41.5, "4_2", 2**70, True):
        with pytest.raises(sqlsim.UnknownIdError):
            db.users.similarity(7, id)


def test_either_form_of_an_accent_finds_an_id(engine):
    stored = unicodedata.normalize("NFD", "Zoë")
    _, db = connect_to_table(
        engine, [(stored, 1, 3), ("b", 1, 4)], "user_id TEXT, item_id INT, rating INT"
    )
    assert db.users.neighbors("Zoë", "dot") == [("b", 12, 1)]
    assert db.users.compare("b", "Zoë", "dot") == ("b", stored, 12, 1)
    assert db.users.neighbors("b", exclude=["Zoë"]) == []


def test_ratings_are_needed_where_they_are_compared(db, engine):
    db.load([("a", "x"), ("b", "x")])
    _, table_db = connect_to_table(engine, [("a", 1), ("b", 1)], "user_id TEXT, item_id INT")
    for handle in (db, table_db):
        assert handle.users.similarity("a", "b", "cosine") == 1
        with pytest.raises(sqlsim.SqlsimError, match="this source has none"):
            handle.users.similarity("a", "b", "euclidean")


def test_duplicates_can_be_an_error(engine):
    _, db = connect_to_table(engine, [(1, 5, 3), (1, 5, 4), (2, 5, 1)], duplicates="error")
    with pytest.raises(sqlsim.SqlsimError, match="One user has 2 rows for item 5"):
        db.users.neighbors(2)


def test_filters_apply_before_the_top_k(engine):
    connection, db = connect_to_table(engine, generate_ratings(1, 30, 30, 300))
    all_neighbors = db.items.neighbors(0, k=None)
    odd_neighbors = [row for row in all_neighbors if row.id % 2]
    assert db.items.neighbors(0, k=3, among=range(1, 100_001, 2)) == odd_neighbors[:3]
    assert db.items.neighbors(0, k=3, among=[]) == []
    assert (
        db.items.neighbors(0, k=3, exclude=[str(all_neighbors[0].id), "never rated"])
        == all_neighbors[1:4]
    )
    create_table(connection, [(None,), *((item,) for item in range(0, 30, 2))], "sku INT", "scores")
    even_ids_query = sa.select(sa.column("sku")).select_from(sa.table("scores"))
    assert db.items.neighbors(0, k=3, exclude=even_ids_query) == odd_neighbors[:3]
    assert db.items.neighbors(0, k=None, among=even_ids_query) == [
        row for row in all_neighbors if row not in odd_neighbors
    ]


TIMES = {
    "seconds": ("BIGINT", lambda day: 1_700_006_400 + day * DAY),
    "milliseconds": ("BIGINT", lambda day: (1_700_006_400 + day * DAY) * 1000),
    "timestamps": ("TIMESTAMP", lambda day: f"2023-11-{15 + day} 00:00:00"),
    "dates": ("DATE", lambda day: f"2023-11-{15 + day}"),
    "text with short zones": ("TEXT", lambda day: f"2023-11-{15 + day} 0{day}:00:00+0{day}"),
    "text with spaced zones": ("TEXT", lambda day: f"2023-11-{15 + day} 0{day}:00:00 +0{day}00"),
    "text in UTC": ("TEXT", lambda day: f"2023-11-{15 + day} 00:00:00 UTC"),
    "text with zones": ("TEXT", lambda day: f"2023-11-{15 + day}T0{day}:00:00+0{day}:00"),
}


@pytest.mark.parametrize("time_format", TIMES)
def test_time_windows_and_decay(engine, time_format):
    type_, time = TIMES[time_format]
    rows = [(user, day, 1, time(day)) for user in (1, 2) for day in range(5)]
    _, db = connect_to_table(
        engine, rows, f"user_id INT, item_id INT, rating INT, created_at {type_}"
    )
    paris = timezone(timedelta(hours=1))
    for since in ("2023-11-16", date(2023, 11, 16), datetime(2023, 11, 16, 1, tzinfo=paris)):
        assert db.users.similarity(1, 2, "dot", since=since) == 4
    assert (
        db.users.similarity(
            1, 2, "dot", since="2023-11-16", until=datetime(2023, 11, 18, tzinfo=UTC)
        )
        == 2
    )
    for half_life in (2, "48h", timedelta(days=2)):
        assert db.users.similarity(1, 2, "dot", half_life=half_life) == pytest.approx(
            1 + 0.5 + 0.25 + 0.125 + 0.0625
        )
    assert db.users.neighbors({4: 1, 2: 1}, "dot", k=1, half_life=2) == to_approximate_rows(
        [(1, 1.5, 2)]
    )


@pytest.mark.parametrize(
    ("type_", "time", "options"),
    [
        ("TEXT", "last Tuesday", {}),
        ("TEXT", "31/01/2024", {}),
        ("INT", 20240131, {"since": "2023-01-01"}),
    ],
)
def test_times_that_would_be_misread_are_rejected(engine, type_, time, options):
    rows = [(1, 1, 3, time), (2, 1, 4, time)]
    connection, db = connect_to_table(
        engine, rows, f"user_id INT, item_id INT, rating INT, date {type_}"
    )
    with pytest.raises(sqlsim.SqlsimError, match=f"{time}.*in a view"):
        db.users.neighbors(1, **options)
    assert (
        sqlsim.connect(connection, table="reviews", time_column=None).users.similarity(1, 2, "dot")
        == 12
    )


@pytest.mark.parametrize(
    ("type_", "rating"), [("TEXT", "5"), ("DECIMAL(2, 1)", 5), ("BOOLEAN", True)]
)
def test_a_rating_column_with_an_unknown_name_is_not_ignored(engine, type_, rating):
    rows = [(1, 1, None, "good"), (2, 1, rating, "bad")]
    with pytest.raises(sqlsim.SqlsimError, match="Is 'vote' the rating"):
        connect_to_table(engine, rows, f"user_id INT, item_id INT, vote {type_}, note TEXT")


def test_binary_and_log_weights(engine):
    _, db = connect_to_table(
        engine, [(1, 1, 9), (2, 1, 4), (1, 2, -1), (2, 2, 2), (1, 3, 0), (2, 3, 1)]
    )
    assert db.users.similarity(1, 2, "dot", weighting="binary") == 2
    expected = math.log(10) * math.log(5) - math.log(2) * math.log(3)
    assert db.users.similarity(1, 2, "dot", weighting="log") == pytest.approx(expected)


@pytest.mark.parametrize("weighting", ["binary", "log", "tfidf", "bm25"])
def test_a_profile_is_weighted_like_a_stored_entity(engine, weighting):
    rows = generate_ratings(2, 20, 20, 150)
    _, db = connect_to_table(engine, rows)
    profile = {item: rating for user, item, rating in rows if user == 3} | {99: None}
    expected = to_approximate_rows(db.users.neighbors(3, "dot", weighting=weighting))
    assert list(db.users.neighbors(profile, "dot", weighting=weighting, exclude=[3])) == expected


def test_a_basket_and_a_text_are_profiles(db):
    db.load({"a": "Red fish, blue fish", "b": "one red hat"}, layout="documents")
    assert db.users.neighbors(["red", "hat"], "jaccard") == [("b", 2 / 3, 2), ("a", 1 / 4, 1)]
    assert db.users.neighbors(text="FISH and more fish", metric="dot") == [("a", 4, 1)]


def test_queries_compose_and_run_standalone(engine):
    connection, db = connect_to_table(engine, generate_ratings(3, 10, 10, 60))
    union_query = sa.union_all(
        *(sa.select(db.users.neighbors_query(id, k=2).subquery()) for id in (0, 1))
    )
    expected = [*db.users.neighbors(0, k=2), *db.users.neighbors(1, k=2)]
    assert sorted(connection.execute(db.to_sql(union_query)).fetchall()) == to_approximate_rows(
        sorted(expected)
    )
    profile = db.to_sql(db.users.neighbors_query({0: 2, 1: 5}, "cosine"))
    assert connection.execute(profile).fetchall() == to_approximate_rows(
        db.users.neighbors({0: 2, 1: 5}, "cosine")
    )


def test_one_entitys_neighbors_never_join_all_pairs():
    # All pairs would be ten billion joined rows, far beyond this memory.
    connection, _ = connect_to_table("duckdb", [])
    connection.execute("INSERT INTO reviews SELECT range, 1, 1 + range % 5 FROM range(100000)")
    connection.execute("SET max_temp_directory_size = '1KB'")
    connection.execute("SET memory_limit = '200MB'")
    db = sqlsim.connect(connection, table="reviews")
    assert db.users.neighbors(0, k=2) == [(5, 1, 1), (10, 1, 1)]


def test_matrix(critics):
    matrix = critics.users.matrix(["Toby", "Lisa Rose"], metric="jaccard")
    assert matrix[1] == ("Toby", "Lisa Rose", 0.5, 3)
    assert repr(matrix).splitlines()[2].split() == ["Toby", "1", "0.5"]
    with pytest.raises(sqlsim.SqlsimError, match="at most 2,000"):
        critics.users.matrix(range(2001))
    with pytest.raises(sqlsim.UnknownIdError):
        critics.users.matrix(["Toby", "nobody"])


def test_results_print_render_and_convert(shared_critics):
    rows = shared_critics.users.neighbors("Toby", "pearson", k=2)
    assert repr(rows).splitlines()[2].split() == ["Lisa", "Rose", "0.991241", "3"]
    assert "<td>Mick LaSalle</td>" in rows._repr_html_()
    columns = {
        "id": ["Lisa Rose", "Mick LaSalle"],
        "score": [row.score for row in rows],
        "overlap": [3, 3],
    }
    assert rows.to_pandas().to_dict("list") == columns
    assert rows.to_polars().to_dict(as_series=False) == columns
    assert rows.to_arrow().to_pydict() == columns
    assert list(rows[:0].to_pandas().columns) == list(columns)


@pytest.mark.parametrize(
    ("title", "hint"),
    [
        ("The Matrix", "Did you mean 'Matrix, The (1999)'?"),
        ("Matrx, The (1999)", "Did you mean 'Matrix, The (1999)'?"),
        ("toy story (1995)", "That is the label of 2."),
    ],
)
def test_a_title_for_an_id_gets_a_hint(db, title, hint):
    db.load([(1, 1, 5), (1, 2, 4)])
    db.load_labels({1: "Matrix, The (1999)", 2: "Toy Story (1995)"})
    with pytest.raises(sqlsim.UnknownIdError) as raised:
        db.items.neighbors(title)
    assert hint in str(raised.value)


@pytest.mark.parametrize("rating", [1e-200, -1e-200, 1e200])
def test_a_rating_whose_square_is_out_of_range_is_rejected(db, rating):
    with pytest.raises(sqlsim.SqlsimError, match="not a rating"):
        db.load([("a", 1, rating)])
