"""Every metric agrees with the plain-Python reference on awkward data, order included."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sqlsim
from tests.helpers import (
    CORE_METRICS,
    METRICS,
    connect_in_memory,
    connect_to_table,
    create_table,
    fetch_live_rows,
    fetch_stored_rows,
    to_approximate_rows,
)
from tests.metrics.support import NAMES, SCALES
from tests.reference import DISTANCES, Reference

pytestmark = pytest.mark.slow

# Their residuals are differences of rounded numbers, in the reference as much as in SQL.
ILL_CONDITIONED = {"pearson_baseline": ["stars"], "adjusted_cosine": [*SCALES][:4]}
ILL_CONDITIONED["centered_cosine"] = ILL_CONDITIONED["adjusted_cosine"]
PARAMETERS = {
    "minkowski_distance": [{"p": 1}, {"p": 3}, {"p": 400}],
    "asymmetric_cosine": [{"alpha": 0.2}],
    "rp3beta": [{"alpha": 1, "beta": 0.3}],
    "tversky": [{"alpha": 0.3, "beta": 2}],
}


@st.composite
def draw_case(draw, metric):
    scale = draw(st.sampled_from(ILL_CONDITIONED.get(metric, [*SCALES])))
    ids = st.sampled_from(draw(st.permutations(NAMES))[:5])
    row = st.tuples(
        ids, st.integers(-1, 4), st.sampled_from(SCALES[scale]), st.sampled_from([None, 1, 2])
    )
    rows = draw(st.lists(row, min_size=8, max_size=30))
    rows += [("twin", *values) for user, *values in rows if user == rows[0][0]]
    options = {"min_overlap": draw(st.integers(1, 2))}
    options |= draw(st.sampled_from([{}, *PARAMETERS.get(metric, [])]))
    if metric not in DISTANCES:
        options["shrinkage"] = draw(st.sampled_from([None, 0, 2.5]))
    # A mean of large or tiny values is itself rounded, differently by each engine.
    policies = ["last", "mean", "sum", "max"] if scale in ("stars", "plays") else ["max"]
    return scale, rows, draw(st.sampled_from(policies)), options


@pytest.mark.parametrize("metric", METRICS)
def test_scores_and_order(engine, metric):
    connection = connect_in_memory(engine)

    @settings(max_examples=40 if metric in CORE_METRICS else 10)
    @given(
        draw_case(metric),
        st.sampled_from(["users", "items"]),
        st.sampled_from([1, 3, 10]),
        st.data(),
    )
    def check_case(case, side, k, data):
        scale, rows, duplicates, options = case
        kind = "INTEGER" if scale == "plays" else "DOUBLE"
        create_table(
            connection, rows, f"user_id TEXT, item_id INTEGER, rating {kind}, timestamp BIGINT"
        )
        entities = getattr(sqlsim.connect(connection, table="reviews", duplicates=duplicates), side)
        reference = Reference(rows, side, metric, duplicates, **options)
        if not reference.vectors:
            return
        a, b = (data.draw(st.sampled_from(sorted(reference.vectors))) for _ in range(2))
        score = entities.similarity(a, b, metric, **options)
        assert [(score,)] == to_approximate_rows([(reference.similarity(a, b),)])
        if not reference.is_near_rounding_boundary(a):
            min_score = (
                None if metric in DISTANCES else data.draw(st.sampled_from([None, 0, score]))
            )
            neighbors = entities.neighbors(a, metric, k, min_score=min_score, **options)
            assert list(neighbors) == to_approximate_rows(reference.neighbors(a, k, min_score))

    check_case()


@pytest.mark.parametrize("scale", [*SCALES][1:6])
def test_a_build_is_as_careful_with_pearson_as_a_query(engine, scale):
    values = SCALES[scale]
    rows = [
        (u, i, values[(u * i + i // 2) % len(values)]) for u in range(9) for i in range(u % 3, 7)
    ]
    _, db = connect_to_table(engine, rows)
    db.users.materialize("t", "pearson", k=4)
    reference = Reference(rows, "users", "pearson")
    expected = [(u, *row) for u in sorted(reference.vectors) for row in reference.neighbors(u, 4)]
    assert expected
    assert [
        (a, b, *values) for a, b, _, *values in fetch_stored_rows(db, "t")
    ] == to_approximate_rows(expected)
    assert fetch_stored_rows(db, "t") == to_approximate_rows(
        fetch_live_rows(db.users, reference.vectors, metric="pearson", k=4)
    )


@pytest.mark.parametrize(
    "name", ['a "quoted" name', "名前", "x; DROP TABLE t", "select", "a:b", "50%"]
)
def test_any_text_can_name_a_table_or_column(engine, name):
    def quote_identifier(text):
        return '"' + text.replace('"', '""') + '"'

    connection = connect_in_memory(engine)
    user, item, rating = (quote_identifier(name + suffix) for suffix in ("u", "i", ""))
    columns = f"{user} TEXT, {item} TEXT, {rating} DOUBLE"
    create_table(connection, [("a", "x", 3), ("b", "x", 4)], columns, quote_identifier(name))
    db = sqlsim.connect(
        connection, table=name, user_column=name + "u", item_column=name + "i", rating_column=name
    )
    assert db.users.neighbors("a", "dot") == [("b", 12, 1)]
    db.users.materialize(f"{name} alike", "dot")
    assert db.refresh()[0].kind == "unchanged"
    assert db.materialized(f"{name} alike").neighbors("a") == [("b", 12, 1)]


@pytest.mark.parametrize("id", NAMES)
def test_standalone_sql_keeps_any_id_as_text(engine, id):
    connection, db = connect_to_table(
        engine, [(id, 1, 3), ("other", 1, 4)], "user_id TEXT, item_id INT, rating INT"
    )
    sql = db.to_sql(db.users.neighbors_query(id, "dot", exclude=[id]))
    assert connection.execute(sql).fetchall() == [("other", 12, 1)]


def test_values_that_are_no_finite_number_are_no_rating(engine):
    strays = [
        float("inf"),
        float("nan"),
        -float("inf"),
        *(["n/a", ""] if engine == "sqlite" else []),
    ]
    rows = [(u, i, stray) for u in (1, 2) for i, stray in enumerate(strays, 10)]
    _, db = connect_to_table(
        engine, [(1, 1, 3), (2, 1, 4), (None, 1, 2), (1, None, 2), (2, None, 2), *rows]
    )
    assert db.users.neighbors(1, "euclidean") == [(2, 0.5, 1)]


def test_ratings_stored_as_text_count_where_they_are_numbers(engine):
    rows = [(1, 1, "3"), (2, 1, "4.0"), (1, 2, "n/a"), (2, 2, "5")]
    _, db = connect_to_table(engine, rows, "user_id INT, item_id INT, rating TEXT")
    assert db.users.neighbors(1, "euclidean") == [(2, 0.5, 1)]


def test_an_empty_table_knows_no_id(engine):
    _, db = connect_to_table(engine, [])
    with pytest.raises(sqlsim.UnknownIdError, match="no ratings yet"):
        db.users.neighbors(1)
    assert db.users.matrix() == []
    assert db.items.materialize("t").entities == 0
    assert fetch_stored_rows(db, "t") == []
