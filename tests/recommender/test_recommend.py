"""recommend: live, from stored neighbours, materialized, as a command and as SQL files."""

import json

import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim import SqlsimError, UnknownIdError
from tests.conftest import CRITICS, read_critics_rows
from tests.helpers import (
    connect_to_table,
    create_table,
    fetch_stored_rows,
    generate_ratings,
    to_approximate_rows,
)
from tests.macros.support import fetch_file_rows, run_file
from tests.recommender.support import get_ids, to_ranked_rows
from tests.support import configure_planner, record_plans
from tools.recommend_files import METHOD_DEFAULTS

pytestmark = pytest.mark.slow

TOBY = {item: rating for user, item, rating in read_critics_rows() if user == "Toby"}
TEXTBOOK = {"by": "users", "metric": "pearson", "method": "average"}
# Only item 2 is similar to user 1's item. Item 4 is the most rated, and item 3 the next.
DISCONNECTED_RATINGS = [
    (1, 1, 4.0),
    (2, 1, 1.0),
    (2, 2, 1.0),
    (3, 3, 5.0),
    (4, 3, 1.0),
    (3, 5, 5.0),
]
DISCONNECTED_RATINGS += [(user, 4, 1.0) for user in (3, 4, 5)]


def test_tuned_defaults_apply_only_without_metric_and_method(critics):
    explicit_options = {"by": "items", "metric": "rp3beta", "method": "sum", "neighbors": None}
    tuned = critics.recommend("Toby", **explicit_options, weighting="binary", shrinkage=5)
    assert critics.recommend("Toby") == to_approximate_rows(tuned)
    assert critics.recommend("Toby", method="sum") == to_approximate_rows(
        critics.recommend("Toby", **explicit_options)
    )
    assert critics.recommend("Toby", method="sum") != to_approximate_rows(tuned)


def test_short_lists_fill_up_with_popular_items(engine):
    _, db = connect_to_table(engine, DISCONNECTED_RATINGS)
    rows = db.recommend(1, 3, metric="cooccurrence")
    assert rows == [(2, 4.0, 1), (4, None, 0), (3, None, 0)]
    assert "popular" in repr(rows)
    assert get_ids(db.recommend(1)) == [2, 4, 3, 5]
    assert get_ids(db.recommend(1, fill=False)) == get_ids(db.recommend(1, None)) == [2]
    assert get_ids(db.recommend(1, among=[1, 3, 5, 77], exclude=[5])) == [3]
    assert get_ids(db.recommend([], 2)) == get_ids(db.recommend({}, 2, by="users")) == [4, 1]


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "baseline", "using": "near"}, {"metric": "cosine", "half_life": "1d"}],
    ids=["default", "stored", "timed"],
)
@pytest.mark.parametrize("duplicates", ["last", "sum"])
def test_sqlite_gives_the_same_results_on_a_snapshot(options, duplicates):
    ratings = generate_ratings(1, 15, 25, 150) + generate_ratings(2, 15, 25, 60)
    rows = [
        (f"u{user}", item, rating, 17e11 + 1e6 * index)
        for index, (user, item, rating) in enumerate(ratings)
    ]
    columns = "user_id TEXT, item_id INT, rating REAL, timestamp INT"
    _, db = connect_to_table("sqlite", rows, columns, duplicates=duplicates)
    db.items.materialize("near", "pearson", k=5)
    reviews = sa.table("reviews", sa.column("item_id"), sa.column("user_id"))
    excluded_items = sa.select(reviews.c.item_id).where(reviews.c.user_id == "u9")

    def fetch_results():
        best = db.recommend("u3", exclude=excluded_items, explain=True, **options)
        return [
            *(row[:3] for row in best),
            *best[0].because,
            *db.recommend({0: 5, 1: 1}, 30, since=17e8 + 2e4),
            *db.predict_many([("u3", 20), ("nobody", 1)], **options),
            db.prediction("u3", 20, **options),
        ]

    with record_plans() as plans:
        expected = fetch_results()
    # Under "last", the two prediction statements may be too complex for SQLite.
    assert plans.names.count("snapshot") <= 2 * (duplicates == "last")
    configure_planner(db, snapshot_startup_rows=0)
    with record_plans() as plans:
        assert fetch_results() == to_approximate_rows(expected)
    assert plans.names.count("snapshot") == (1 if "using" in options else 4)  # stored biases


@pytest.mark.parametrize("startup_rows", [0, 10**9], ids=["snapshot", "database"])
def test_sqlite_compares_ids_of_other_types_by_its_own_rules(startup_rows):
    connection, db = connect_to_table("sqlite", DISCONNECTED_RATINGS)
    configure_planner(db, snapshot_startup_rows=startup_rows)
    create_table(connection, [(2,), (3.4,), ("n/a",), ("",)], "sku NUMERIC", "stock")
    stock = sa.select(sa.table("stock", sa.column("sku")))
    assert get_ids(db.recommend(1, among=stock)) == [2]
    assert get_ids(db.recommend(1, exclude=stock)) == [4, 3, 5]
    with pytest.raises(UnknownIdError):
        db.recommend("bob")
    db.items.materialize("t", among=stock)
    assert [row[:2] for row in fetch_stored_rows(db, "t")] == [(1, 2)]


def test_filters_may_be_queries(engine):
    _, db = connect_to_table(engine, DISCONNECTED_RATINGS)
    reviews = sa.table("reviews", sa.column("item_id"), sa.column("rating"))
    top_rated_items = sa.select(reviews.c.item_id).where(reviews.c.rating == 5)
    assert get_ids(db.recommend(1, exclude=top_rated_items)) == [2, 4]
    db.materialize_recommendations("picks", among=top_rated_items)
    assert get_ids(db.materialized("picks").recommend(1)) == [3, 5]


@pytest.mark.parametrize("options", [{}, {"method": "baseline"}, {"method": "centered"}])
def test_a_profile_gets_the_list_of_an_identical_stored_user(critics, options):
    assert critics.recommend(TOBY, **options) == to_approximate_rows(
        critics.recommend("Toby", **options)
    )


def test_a_basket_counts_each_item_once(critics):
    expected = critics.recommend(dict.fromkeys(TOBY, 1), metric="pearson")
    assert critics.recommend(list(TOBY), metric="pearson") == to_approximate_rows(expected)


def test_duplicates_and_ratings_outside_the_window(engine):
    """A duplicate contributes once. A rating before `since` does not, but excludes its item."""
    rows = [
        (1, 1, 1.0, 5),
        (1, 1, 4.0, 6),
        (1, 2, 5.0, 1),
        *((2, item, 1.0, 5) for item in (1, 2, 3)),
    ]
    _, db = connect_to_table(
        engine, rows, "user_id BIGINT, item_id BIGINT, rating DOUBLE, time BIGINT"
    )
    assert db.recommend(1, metric="cooccurrence") == [(3, 9.0, 2)]
    assert db.recommend(1, metric="cooccurrence", since=2) == [(3, 4.0, 1)]
    db.materialize_recommendations("picks", metric="cooccurrence", since=2)
    assert db.materialized("picks").recommend(1) == [(3, 4.0, 1)]


def test_reasons(critics):
    (row,) = critics.recommend("Toby", 1, explain=True, neighbors=2, **TEXTBOOK)
    lisa, mick = 0.991240707162, 0.924473451642
    assert list(row.because) == to_approximate_rows(
        [
            ("Lisa Rose", lisa, 3.0, lisa / (lisa + mick)),
            ("Mick LaSalle", mick, 3.0, mick / (lisa + mick)),
        ]
    )
    rows = critics.recommend(TOBY, explain=True)
    assert "Snakes on a Plane 48%" in repr(rows)
    for row in rows:
        assert {reason.id: reason.rating for reason in row.because} == TOBY
        assert sum(reason.similarity * reason.rating for reason in row.because) == pytest.approx(
            row.score
        )
    assert critics.recommend([], 1, explain=True)[0].because == ()


def test_standalone_sql(engine):
    connection, db = connect_to_table(engine, DISCONNECTED_RATINGS)
    for user in (1, {1: 2}):
        sql = db.to_sql(db.recommend_query(user, 3))
        assert connection.execute(sql).fetchall() == to_approximate_rows(db.recommend(user, 3))


def test_a_table_follows_the_one_that_it_reads(critics):
    critics.items.materialize("similar", "cosine", k=3)
    critics.materialize_recommendations("a_picks", 2, using="similar", schedule="@daily")
    assert [run.kind for run in critics.refresh()] == ["unchanged", "unchanged"]
    critics.load([("Toby", "The Night Listener", 5), ("Ann", "Just My Luck", 4)])
    assert critics.status("a_picks")[0].stale
    assert [run.name for run in critics.refresh("similar")] == ["similar", "a_picks"]
    for user in ("Toby", "Ann", "Lisa Rose"):
        live = critics.recommend(user, 2, metric="cosine", neighbors=3)
        assert critics.materialized("a_picks").recommend(user) == to_approximate_rows(live)
    with pytest.raises(SqlsimError, match="is computed from 'similar'"):
        critics.drop("similar")


def test_invalid_options_are_rejected(critics):
    critics.users.materialize("peers")
    critics.materialize_recommendations("picks")
    for user, options, message in [
        ("Toby", {"using": "picks"}, "holds recommendations"),
        ("Toby", {"using": "peers", "by": "items"}, "compares users"),
        ("Toby", {"using": "peers", "shrinkage": 3}, "shrinkage cannot change"),
        (TOBY, {"using": "peers"}, "a profile is none"),
        (list(TOBY), {"method": "average"}, "a list has none"),
        ("Toby", {"damping": 1}, "method='sum' has none"),
        ("Toby", {"k": 0}, "k must be"),
        ("Toby", {"clip": True}, "Unknown option 'clip'"),
    ]:
        with pytest.raises(SqlsimError, match=message):
            critics.recommend(user, **options)
    with pytest.raises(SqlsimError, match="would replace the table that it reads"):
        critics.materialize_recommendations("Peers", using="peers")
    with pytest.raises(SqlsimError, match="holds neighbors"):
        critics.materialized("peers").recommend("Toby")
    for recommend in (critics.recommend, critics.materialized("picks").recommend):
        with pytest.raises(UnknownIdError, match="Unknown user 'Tobi'"):
            recommend("Tobi")


def test_a_table_with_outdated_ids_is_rejected(db):
    db.load(DISCONNECTED_RATINGS)
    db.items.materialize("similar")
    db.materialize_recommendations("picks", using="similar", among=[2, "new"])
    db.load([(2, "new", 3)])
    with pytest.raises(SqlsimError, match="Refresh it"):
        db.recommend(1, using="similar")
    db.refresh()
    assert get_ids(db.materialized("picks").recommend(1, 2)) == ["new", "2"]


def test_no_ratings_yet(engine):
    _, db = connect_to_table(engine, [])
    assert db.materialize_recommendations("picks").entities == 0
    assert db.recommend([]) == []


def test_command(cli, path):
    cli("load", path, CRITICS)
    textbook_flags = ["--by", "users", "--metric", "pearson", "--method", "average", "-k", 1]
    output = cli(
        "recommend", path, "--user", "Toby", *textbook_flags, "--explain", "--format", "json"
    )
    (row,) = json.loads(output.stdout)
    assert (row["id"], row["because"][0]["id"]) == ("The Night Listener", "Claudia Puig")
    basket = ["--basket", "Just My Luck", "--among", "Lady in the Water", "--format", "csv"]
    assert cli("recommend", path, *basket).stdout.splitlines()[1].startswith("Lady in the Water,")
    assert cli("recommend", path, "--user", "Toby", "--sql").stdout.startswith("WITH")
    cli("recommend", path, "--all", "--into", "picks", "--schedule", "@daily", *textbook_flags)
    with sqlsim.connect(path) as db:
        assert ("Toby", "The Night Listener", 1) in [
            row[:3] for row in fetch_stored_rows(db, "picks")
        ]
        assert db.status()[0].schedule == "@daily (UTC)"
    assert "--into" in cli("recommend", path, "--all", status=2).stderr
    assert "database" in cli("recommend", CRITICS, "--all", "--into", "x", status=2).stderr


FILES = {
    "default": ({}, {}),
    "stored": ({"using": "similar_items"}, {"neighbors": 2}),
    **{
        method: (
            {"by": axis.name, "metric": metric, "method": method},
            {"neighbors": 2, "shrinkage": 3},
        )
        for method, (axis, metric) in METHOD_DEFAULTS.items()
    },
}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "ratings.duckdb"
    with sqlsim.connect(path) as db:
        db.load([*generate_ratings(5, 15, 20, 120), (99, 99, 3)])
        db.items.materialize("similar_items", k=4)
    return path


@pytest.mark.parametrize("name", FILES)
def test_sql_files_agree_with_python(database, name):
    options, variables = FILES[name]
    for arguments in ({}, {"k": 30, **variables}):
        with sqlsim.connect(database, read_only=True) as db:
            rows = db.recommend(3, **options, **arguments)
        expected = to_ranked_rows([(3, rows)])
        assert fetch_file_rows(database, f"recommend/{name}.sql", id=3, **arguments) == expected


def test_the_stored_file_converts_distances_to_similarities(database):
    with sqlsim.connect(database) as db:
        db.items.materialize("near", "euclidean_distance", k=15)
        expected = [row[:2] for row in db.recommend(3, using="near")]
    rows = fetch_file_rows(database, "recommend/stored.sql", id=3, lists="near")
    assert [(row[1], row[3]) for row in rows] == to_approximate_rows(expected)


@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, "Set the variable id"), ({"id": "x"}, "Unknown id 'x'"), ({"id": 3, "k": 0}, "Set k")],
)
def test_sql_files_reject_bad_variables(database, variables, message):
    process = run_file(database, "recommend/default.sql", **variables)
    assert process.returncode
    assert message in process.stderr
