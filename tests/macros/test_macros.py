"""The macros match the Python API, in the real DuckDB CLI on a read-only database."""

import json
import random
import re
import shutil
import subprocess

import duckdb
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from sqlsim.functions import absolute, greatest, ratio
from sqlsim.metrics import registry
from tests.conftest import ROOT, execute_on_driver
from tests.helpers import METRICS, fetch_live_rows, to_approximate_rows
from tests.macros.support import DUCKDB
from tests.metrics.support import ASYMMETRIC_PARAMETERS, RATINGS, USERS
from tests.reference import DISTANCES, Reference

pytestmark = pytest.mark.slow

MACROS = ROOT / "queries" / "macros.sql"
METRICS_WITHOUT_AGGREGATE = {
    "adjusted_cosine",
    "pearson_baseline",
    "rp3beta",
    "lift",
    "log_likelihood",
}
OPTIONS = ASYMMETRIC_PARAMETERS | {"minkowski_distance": {"p": 7}}
LARGE_RATINGS = [
    (200 + user, item, 1e9 + (user + 1) * item % 4) for user in range(3) for item in range(6)
]
BY_USER = "'sqlsim_ratings', user_id, item_id, rating"
BY_ITEM = "'sqlsim_ratings', item_id, user_id, rating"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("macros") / "ratings.duckdb"
    with sqlsim.connect(path) as db:
        db.load(RATINGS + LARGE_RATINGS)
        db.items.materialize("near", "cosine", k=3)
        db.items.materialize("close", "manhattan_distance", k=3)
    return path


@pytest.fixture(scope="module")
def db(database):
    with sqlsim.connect(database, read_only=True) as handle:
        yield handle


def run_statements(database, *statements, script=MACROS):
    command = [DUCKDB, "-readonly", "-json", "-bail", database, *(["-f", script] if script else [])]
    command += [part for statement in statements for part in ("-c", statement)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def fetch_results(database, *statements, **options):
    process = run_statements(database, *statements, **options)
    assert process.returncode == 0, process.stderr
    tables = re.findall(r"(?ms)^\[.*?\]$", process.stdout)
    return [[tuple(row.values()) for row in json.loads(table)] for table in tables]


def format_arguments(options):
    return "".join(f", {name} := {value!r}" for name, value in options.items())


@pytest.mark.parametrize("metric", METRICS)
def test_neighbours_agree_with_python(database, db, metric):
    options = OPTIONS.get(metric, {})
    side = {"side": "users"} if metric == "pearson_baseline" else {}
    tuned_options = options | {"k": 4, "min_overlap": 2}
    tuned_options |= {} if metric in DISTANCES else {"shrinkage": 3, "min_score": 0.01}
    all_rows, single_id_rows = fetch_results(
        database,
        f"FROM sqlsim_all_neighbors_{metric}({BY_USER}{format_arguments(options | side)})",
        f"FROM sqlsim_neighbors_{metric}({BY_ITEM}, id := 2{format_arguments(tuned_options)})",
    )
    assert all_rows == to_approximate_rows(db.users.neighbors_many(None, metric, **options))
    assert single_id_rows == to_approximate_rows(
        db.items.neighbors_many([2], metric, **tuned_options)
    )


def approximate_score(score, error):
    return None if score is None else pytest.approx(score, rel=1e-9, abs=error)


def test_aggregates_agree_with_python(database, db):
    ids = [*USERS, 200, 201, 202]
    pairs = """WITH users AS (SELECT DISTINCT user_id AS id FROM sqlsim_ratings),
        cells AS (SELECT id, item_id, rating
            FROM (FROM users, (SELECT DISTINCT item_id FROM sqlsim_ratings)) AS grid
            LEFT JOIN (SELECT user_id AS id, * FROM sqlsim_ratings) USING (id, item_id))
        SELECT a.id, b.id AS other, {}(a.rating, b.rating{}) AS score
        FROM cells a JOIN cells b USING (item_id) GROUP BY ALL ORDER BY 1, 2"""
    metrics = [metric for metric in METRICS if metric not in METRICS_WITHOUT_AGGREGATE]
    queries = (
        pairs.format(f"sqlsim_{name}", format_arguments(OPTIONS.get(name, {}))) for name in metrics
    )
    for metric, rows in zip(metrics, fetch_results(database, *queries), strict=True):
        expected = db.users.matrix(ids, metric, **OPTIONS.get(metric, {}))
        error = 1e-7 if metric == "pearson" else 1e-10  # which has one pass over values near 1e9
        assert rows == [(a, b, approximate_score(score, error)) for a, b, score, _ in expected], (
            metric
        )
    assert not [
        name
        for name in METRICS_WITHOUT_AGGREGATE
        if f"MACRO sqlsim_{name}(" in MACROS.read_text("utf-8")
    ]


@pytest.fixture(scope="module")
def connection():
    return duckdb.connect().execute(MACROS.read_text("utf-8"))


VALUES = st.sampled_from([None, 0.0, 1.0, 2.5, -3.0, 5.4, float("nan"), float("inf")])


@settings(max_examples=25)
@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=8))
def test_aggregates_agree_with_the_reference_on_any_rows(connection, rows):
    ratings = [(side, index, row[side]) for index, row in enumerate(rows) for side in (0, 1)]
    ratings = [row for row in ratings if row[2] is not None and abs(row[2]) < 10]
    metrics = [metric for metric in METRICS if metric not in METRICS_WITHOUT_AGGREGATE]
    calls = ", ".join(f"sqlsim_{metric}(x, y)" for metric in metrics)
    columns = "SELECT unnest(?::DOUBLE[]) AS x, unnest(?::DOUBLE[]) AS y"
    actual = connection.execute(f"SELECT {calls} FROM ({columns})", [*zip(*rows, strict=True)])
    has_both = {row[0] for row in ratings} == {0, 1}
    expected = [
        Reference(ratings, "users", name).similarity(0, 1)
        if has_both
        else None
        if name in DISTANCES
        else 0
        for name in metrics
    ]
    assert actual.fetchall() == to_approximate_rows([expected])


def test_ids_are_compared_exactly_under_any_collation(connection):
    connection.execute("""
        CREATE OR REPLACE TABLE cased (u TEXT COLLATE NOCASE, i TEXT COLLATE NOCASE);
        INSERT INTO cased VALUES ('a', 'x'), ('A', 'x'), ('A', 'X')""")
    rows = connection.sql("FROM sqlsim_neighbors_jaccard('cased', u, i, 1, 'a')").fetchall()
    assert rows == [("a", "A", 1, 0.5, 1)]


def test_a_constant_side_has_no_correlation_however_many_rows(connection):
    query = "SELECT sqlsim_pearson(5.4, i), sqlsim_spearman(i, -i) FROM range(400000) t(i)"
    assert connection.sql(query).fetchall() == to_approximate_rows([(0.0, -1.0)])


def test_pearson_takes_a_window(connection):
    query = (
        "SELECT sqlsim_pearson(i, abs(i - 2)) OVER (ORDER BY i ROWS 1 PRECEDING) FROM range(4) t(i)"
    )
    assert connection.sql(query).fetchall() == to_approximate_rows(
        [(0.0,), (-1.0,), (-1.0,), (1.0,)]
    )


def test_macros_compose(database, db):
    call = f"sqlsim_neighbors_pearson({BY_USER}, id := {{}}, k := 3)"
    joined, viewed, lateral, unioned, null_id_count = fetch_results(
        database,
        f"SELECT n.* FROM {call.format(1)} n JOIN range(500) t(i) ON i = neighbor_id ORDER BY rank",
        f"CREATE TEMP VIEW v AS FROM {call.format(1)}; FROM v",
        # The outer names are ones that the macros use themselves.
        f"SELECT n.* FROM (VALUES (1), (NULL), (4)) a(entity), {call.format('entity')} n "
        "ORDER BY id, rank",
        f"FROM {call.format(1)} UNION ALL FROM {call.format(4)} ORDER BY id, rank",
        f"SELECT count(*) FROM {call.format('NULL')}",
    )
    assert joined == viewed == to_approximate_rows(db.users.neighbors_many([1], "pearson", 3))
    assert lateral == unioned == to_approximate_rows(db.users.neighbors_many([1, 4], "pearson", 3))
    assert null_id_count == [(0,)]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (
            f"FROM range(1, 3) t(rank), sqlsim_neighbors_dot({BY_USER}, 1, k := rank)",
            "as in t.rank",
        ),
        (f"FROM sqlsim_recommend({BY_USER}, 'close', 1)", "Set distance"),
        ("SELECT sqlsim_cosine([1, 2], [1, 2])", "Conversion"),
        ("SELECT sqlsim_pearson('x', 'y')", "Conversion"),
    ],
)
def test_an_ambiguous_or_mistyped_argument_is_refused(database, query, message):
    assert message in run_statements(database, query).stderr


@pytest.mark.parametrize(
    ("entity", "id"),
    [("i % 2 * 1.0::DOUBLE", "1"), ("md5((i % 2)::TEXT)::UUID", "upper(md5('1')::UUID::TEXT)")],
)
def test_an_id_is_found_under_another_type(connection, entity, id):
    rows = "WITH t AS (FROM range(4) t(i))"
    query = f"{rows} SELECT score FROM sqlsim_neighbors_dot('t', {entity}, i // 2, 1, {id})"
    assert connection.sql(query).fetchall() == [(2,)]


@pytest.mark.parametrize(
    "names", ["id, k, value", "source, value, id", "feature, entity, rating", "rated_at, x, usable"]
)
@pytest.mark.parametrize("source", ["vectors", "source", "rows"])
def test_source_and_column_names_do_not_collide_with_macro_names(database, db, names, source):
    cte = f"WITH {source}({names}) AS (SELECT user_id, item_id, rating FROM sqlsim_ratings)"
    actual = fetch_results(
        database,
        f"{cte} FROM sqlsim_neighbors_cosine('{source}', {names}, id := 1)",
        f"{cte} FROM sqlsim_all_neighbors_cosine('{source}', {names}) WHERE id = 1",
        f"{cte} SELECT #2, #4, #5 FROM sqlsim_recommend('{source}', {names}, 'near', 101)",
    )
    assert actual[:2] == [to_approximate_rows(db.users.neighbors_many([1], "cosine"))] * 2
    # The macro pads only with items that are neighbours in `near`, and item 99 is not one.
    assert actual[2] == to_approximate_rows(db.recommend(101, using="near", exclude=[99]))


@pytest.mark.parametrize(("table", "distance"), [("near", False), ("close", True)])
def test_recommendations_agree_with_python(database, db, table, distance):
    call = f"sqlsim_recommend({BY_USER}, '{table}', id := u, k := 6, distance := {distance})"
    (rows,) = fetch_results(
        database, f"SELECT r.* FROM unnest([5, 101, 102]) t(u), {call} r ORDER BY 1, 3"
    )
    neighbors = sa.select(db.materialized(table).table.c.neighbor_id)  # only these pad a list
    assert rows == to_approximate_rows(
        (user, id, rank, *values)
        for user in (5, 101, 102)
        for rank, (id, *values) in enumerate(db.recommend(user, 6, using=table, among=neighbors), 1)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (f"cosine({BY_USER}, id := 555)", "Unknown id '555'"),
        (f"cosine({BY_USER}, id := '01')", "Unknown id '01'"),
        (f"cosine({BY_USER}, id := 1, k := 0)", "Set k to a whole number"),
        (f"cosine({BY_USER}, id := 1, min_overlap := 1.5)", "Set min_overlap"),
        (f"cosine({BY_USER}, id := 1, shrinkage := -1)", "Set shrinkage"),
        (f"cosine({BY_USER}, id := 1, duplicates := 'first')", "Set duplicates to one of"),
        (f"tversky({BY_USER}, id := 1, beta := -1)", "Set beta"),
        (f"pearson_baseline({BY_USER}, id := 1, side := 'films')", "Unknown side"),
        (f"manhattan_distance({BY_USER}, id := 1, shrinkage := 1)", "takes no shrinkage"),
        (f"manhattan_distance({BY_USER}, id := 1, min_score := 1)", "takes no min_score"),
        ("cosine('sqlsim_ratings', 'user_id', item_id, rating, id := 1)", "quoting"),
        ("cosine('sqlsim_ratings', user_id, 'item_id', rating, id := 1)", "quoting"),
        ("cosine('sqlsim_ratings', user_id, item_id, 'rating', id := 1)", "quoting"),
        ("cosine('sqlsim_ratings', user_id, item_id % 3, rating, id := 1)", "is repeated"),
    ],
)
def test_a_bad_argument_is_an_error_under_any_projection_or_filter(connection, call, message):
    connection.execute(
        "CREATE OR REPLACE TABLE sqlsim_ratings (user_id INT, item_id INT, rating INT)"
    )
    connection.execute("INSERT INTO sqlsim_ratings SELECT i % 4, i // 4, i FROM range(20) t(i)")
    for query in (
        "FROM {}",
        "SELECT count(*) FROM {}",
        "SELECT rank FROM {} WHERE neighbor_id = 2",
    ):
        with pytest.raises(duckdb.InvalidInputException, match=message):
            connection.sql(query.format(f"sqlsim_neighbors_{call}")).fetchall()


@pytest.mark.parametrize("policy", ["last", "mean", "sum", "max"])
def test_duplicates_are_merged_as_in_python(connection, policy):
    rng = random.Random(policy)
    rows = [
        (rng.choice("abcd"), rng.randrange(4), rng.randrange(1, 6), rng.choice([None, 1, 2]))
        for _ in range(50)
    ]
    connection.execute("CREATE OR REPLACE TABLE sales (u TEXT, i INT, r INT, t INT)")
    connection.executemany("INSERT INTO sales VALUES (?, ?, ?, ?)", [*rows, ("", 1, 1, 1)])
    columns = {"user_column": "u", "item_column": "i", "rating_column": "r", "time_column": "t"}
    db = sqlsim.connect(connection, table="sales", duplicates=policy, **columns)
    call = f"sqlsim_all_neighbors_dot('sales', u, i, r, duplicates := '{policy}', rated_at := t)"
    expected = fetch_live_rows(db.users, "abcd", metric="dot")
    assert connection.sql(f"FROM {call}").fetchall() == to_approximate_rows(expected)


def test_a_custom_metric_gets_macros(monkeypatch, cli, tmp_path, database, db):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))

    @sqlsim.register_metric("shared", parameters={"gamma": sqlsim.Parameter(2, low=0)})
    def relative_gap(s, gamma):
        """Σ|d| / max(x, y, γ)"""
        return s.sum("gap", ratio(absolute(s.x - s.y), greatest(s.x, s.y, gamma)))

    (script := tmp_path / "macros.sql").write_text(cli("macros").stdout, "utf-8")
    assert fetch_results(
        database,
        f"FROM sqlsim_neighbors_relative_gap({BY_USER}, id := 1, gamma := 3)",
        "SELECT sqlsim_relative_gap(x, y) FROM (VALUES (1, 0), (NULL, 5), (4, 8)) t(x, y)",
        script=script,
    ) == [
        to_approximate_rows(db.users.neighbors_many([1], "relative_gap", parameters={"gamma": 3})),
        [(1.0,)],
    ]


def test_stored_macros_serve_any_client(cli, tmp_path):
    with sqlsim.connect(path := tmp_path / "a.duckdb") as db:
        db.load(RATINGS)
        expected = db.users.neighbors_many([1], "dice")
    for _ in range(2):
        cli("macros", path)
    query = f"FROM sqlsim_neighbors_dice({BY_USER}, id := 1)"
    assert fetch_results(path, query, script=None) == [to_approximate_rows(expected)]
    assert "Use DuckDB" in cli("macros", tmp_path / "a.sqlite", status=1).stderr


def test_the_dbt_example_agrees_with_python(cli, tmp_path):
    example = ROOT / "examples" / "dbt"
    if not (dbt := example / ".venv" / "bin" / "dbt").exists():
        pytest.skip("`make test` installs dbt")
    project = shutil.copytree(example, tmp_path / "dbt", ignore=shutil.ignore_patterns(".venv"))
    cli("macros", path := project / "shop.duckdb")
    process = subprocess.run(
        [dbt, "build"], cwd=project, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout
    rows = execute_on_driver(
        path, "SELECT * EXCLUDE other_title FROM also_bought ORDER BY sku, rank"
    )
    with sqlsim.connect(path, table="order_lines", user_column="order_id") as db:
        assert len(rows) > 10
        assert rows == to_approximate_rows(db.items.neighbors_many(None, "jaccard", 5))
