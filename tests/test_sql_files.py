"""queries/ is current, and each file matches the Python API in the real DuckDB CLI."""

import json
import re

import duckdb
import pytest

import sqlsim
from tests.conftest import CRITICS, ROOT, execute_on_driver
from tests.helpers import CORE_METRICS, METRICS, fetch_live_rows, to_approximate_rows
from tests.macros.support import fetch_file_rows, run_file
from tests.metrics.support import ASYMMETRIC_PARAMETERS, RATINGS, USERS
from tests.reference import DISTANCES, Reference
from tools.generate import generate_files

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "ratings.duckdb"
    with sqlsim.connect(path) as db:
        db.load(RATINGS)
    return path


@pytest.fixture
def memory_db():
    db = sqlsim.connect()
    db.load(RATINGS)
    return db


def test_generated_files_are_current():
    files = generate_files()
    on_disk = {str(path.relative_to(ROOT)) for path in ROOT.glob("queries/**/*.sql")}
    stale = [name for name, text in files.items() if (ROOT / name).read_text("utf-8") != text]
    assert (stale, on_disk - set(files)) == ([], set()), "run `make queries`"


@pytest.mark.parametrize("metric", METRICS)
def test_each_file_agrees_with_python(database, memory_db, metric):
    options = ASYMMETRIC_PARAMETERS.get(metric, {"p": 3} if metric == "minkowski_distance" else {})
    all_rows = fetch_file_rows(database, f"neighbors/{metric}.sql", **options)
    assert all_rows == to_approximate_rows(
        fetch_live_rows(memory_db.users, USERS, metric=metric, **options)
    )

    options = {**options, "min_overlap": 2} | ({} if metric in DISTANCES else {"shrinkage": 3})
    single_id_rows = fetch_file_rows(
        database, f"neighbors/{metric}.sql", side="items", id="2", k=4, **options
    )
    assert single_id_rows == to_approximate_rows(
        memory_db.items.neighbors_many([2], metric, 4, **options)
    )

    pair = fetch_file_rows(database, f"similarity/{metric}.sql", id=0, other=2, **options)
    assert pair == to_approximate_rows([memory_db.users.compare(0, 2, metric, **options)[2:]])


def test_a_pair_without_overlap_and_min_score(database, memory_db):
    assert fetch_file_rows(database, "similarity/cosine.sql", id=0, other=102) == [(0, 0)]
    assert fetch_file_rows(database, "similarity/manhattan_distance.sql", id=0, other=102) == [
        (None, 0)
    ]
    expected = memory_db.users.neighbors_many([0], "pearson", min_score=0.1)
    assert 0 < len(expected) < 10
    assert fetch_file_rows(
        database, "neighbors/pearson.sql", id=0, min_score=0.1
    ) == to_approximate_rows(expected)


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("neighbors", {"id": 555}, "Unknown id '555'"),
        ("neighbors", {"id": "nobody"}, "Unknown id 'nobody'"),
        ("neighbors", {"id": "01"}, "Unknown id '01'"),
        ("neighbors", {"id": 1.5}, "Unknown id '1.5'"),
        ("neighbors", {"side": "films"}, "Unknown side 'films'"),
        ("neighbors", {"k": 0}, "Set k to a whole number"),
        ("neighbors", {"shrinkage": -1}, "Set shrinkage"),
        ("neighbors", {"duplicates": "first"}, "Set duplicates"),
        ("neighbors", {"weighting": "binary"}, "They are no variables"),
        ("similarity", {"id": 1}, "Set the variables id and other"),
        ("similarity", {"id": 1, "other": 555}, "Unknown id '555'"),
    ],
)
def test_a_bad_variable_is_an_error(database, name, variables, message):
    process = run_file(database, f"{name}/cosine.sql", **variables)
    assert process.returncode != 0
    assert message in process.stderr


@pytest.mark.parametrize("policy", ["last", "mean", "sum", "max", "error"])
@pytest.mark.parametrize("timed", [True, False])
def test_an_external_table_with_duplicates(tmp_path, policy, timed):
    rows = [("a", 1, 1, 5), ("a", 1, 4, 9), ("a", 1, 2, 7), ("b", 1, 3, 1), ("b", 1, None, 2)]
    rows = rows if timed else [row[:3] for row in rows]
    path = tmp_path / "own.duckdb"
    execute_on_driver(
        path,
        f"CREATE TABLE rated (user_id TEXT, item_id INT, rating INT{', rated_at INT' * timed})",
        *((f"INSERT INTO rated VALUES ({','.join('?' * len(row))})", row) for row in rows),
    )
    variables = {"source": "rated", "id": "a", "other": "b"} | (
        {} if policy == "last" and timed else {"duplicates": policy}
    )
    if policy == "error":
        assert "is repeated" in run_file(path, "similarity/dot.sql", **variables).stderr
    else:
        expected = Reference(rows, "users", "dot", policy).score("a", "b")
        assert fetch_file_rows(path, "similarity/dot.sql", **variables) == to_approximate_rows(
            [expected]
        )


def test_text_times_cannot_order_duplicates(tmp_path):
    rows = "(1, 1, 5, '02/01/2024'), (1, 1, 1, '01/02/2024')"
    path = tmp_path / "own.duckdb"
    execute_on_driver(
        path, f"CREATE TABLE r AS FROM (VALUES {rows}) t(user_id, item_id, rating, rated_at)"
    )
    assert "rated_at is text" in run_file(path, "neighbors/dot.sql", source="r").stderr


def test_a_half_life_refuses_times_that_are_not_unix_times(tmp_path):
    path = tmp_path / "a.duckdb"
    with sqlsim.connect(path) as db:
        db.load([(*row, 1_700_000_000) for row in RATINGS])
        db.items.materialize("similar_items", half_life=2)
    for time in (20240115, 45306):
        columns = f"user_id, item_id, rating, {time} AS rated_at"
        execute_on_driver(path, f"CREATE OR REPLACE VIEW v AS SELECT {columns} FROM sqlsim_ratings")
        assert "not Unix times" in run_file(path, "recommend/stored.sql", id=101, source="v").stderr


def test_no_variable_is_a_reserved_word():
    text = "".join(path.read_text() for path in (ROOT / "queries").glob("*/*.sql"))
    with duckdb.connect() as connection:
        for name in set(re.findall(r"getvariable\('(\w+)'\)", text)):
            connection.execute(f"SET VARIABLE {name} = 1")


def test_a_parquet_file_and_a_view_over_a_csv_as_sources(tmp_path):
    path, parquet = tmp_path / "views.duckdb", tmp_path / "my ratings.parquet"
    execute_on_driver(
        path,
        f"CREATE VIEW v AS SELECT user AS user_id, item AS item_id, rating FROM '{CRITICS}'",
        f"COPY v TO '{parquet}'",
    )
    for source in ("v", str(parquet)):
        rows = fetch_file_rows(path, "neighbors/pearson.sql", source=source, id="Toby", k=1)
        assert rows == to_approximate_rows([("Toby", "Lisa Rose", 1, 0.991240707162, 3)])


@pytest.fixture(scope="module")
def movielens(shared_data, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("ml") / f"films.{engine}" for engine in ("duckdb", "sqlite")]
    for path in paths:
        with sqlsim.connect(path) as db:
            db.load(shared_data / "movielens-small" / "ratings.csv")
    return paths


@pytest.mark.parametrize("metric", CORE_METRICS)
def test_the_films_nearest_to_film_1_through_every_interface(movielens, cli, metric):
    from_file = fetch_file_rows(movielens[0], f"neighbors/{metric}.sql", side="items", id=1)
    expected = to_approximate_rows((id, score, overlap) for _, id, _, score, overlap in from_file)
    assert len(expected) == 10
    for path in movielens:
        with sqlsim.connect(path) as db:
            assert list(db.items.neighbors(1, metric)) == expected
        stdout = cli("neighbors", path, "--item", 1, "--metric", metric, "--format", "json").stdout
        assert [tuple(row.values()) for row in json.loads(stdout)] == expected


@pytest.mark.parametrize("times", [("NULL", "NULL"), (5, 5)])
def test_duplicates_are_not_averaged_by_default(tmp_path, times):
    rows = "(1, 1, 2, {}), (1, 1, 4, {}), (2, 1, 1, 1)".format(*times)
    execute_on_driver(
        path := tmp_path / "own.duckdb",
        f"CREATE TABLE r AS FROM (VALUES {rows}) t(user_id, item_id, rating, rated_at)",
        "CREATE VIEW unrated AS SELECT user_id, item_id, 1 AS rating FROM r",
    )
    variables = {"id": 1, "other": 2}
    assert "Set duplicates" in run_file(path, "similarity/dot.sql", source="r", **variables).stderr
    assert fetch_file_rows(
        path, "similarity/dot.sql", source="r", duplicates="sum", **variables
    ) == [(6, 1)]
    assert fetch_file_rows(path, "similarity/dot.sql", source="unrated", **variables) == [(1, 1)]


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("options", [{"metric": "manhattan_distance"}, {"half_life": 2}])
def test_stored_lists_are_read_as_they_were_defined(tmp_path, k, options):
    path, file = tmp_path / "a.duckdb", str(tmp_path / "lists.parquet")
    with sqlsim.connect(path) as db:
        db.load([(*row, 1_700_000_000 + 9000 * index) for index, row in enumerate(RATINGS)])
        db.items.materialize("similar_items", k=k, export=file, **options)
        recommendations = db.recommend(101, using="similar_items")
    expected = to_approximate_rows(
        (101, id, rank, *values) for rank, (id, *values) in enumerate(recommendations, 1)
    )
    assert fetch_file_rows(path, "recommend/stored.sql", id=101) == expected
    if "metric" in options:
        # A file does not say whether it was filtered, so only its neighbours pad a list.
        neighbors = {
            id for (id,) in execute_on_driver(path, "SELECT neighbor_id FROM similar_items")
        }
        rows = (row for row in recommendations if row.id in neighbors)
        expected = to_approximate_rows(
            (101, id, rank, *values) for rank, (id, *values) in enumerate(rows, 1)
        )
        assert (
            fetch_file_rows(path, "recommend/stored.sql", id=101, lists=file, distance=True)
            == expected
        )
        if k == 1:
            assert (
                "Set distance" in run_file(path, "recommend/stored.sql", id=101, lists=file).stderr
            )
        else:
            assert fetch_file_rows(path, "recommend/stored.sql", id=101, lists=file) == expected
