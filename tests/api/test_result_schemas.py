"""An empty or cold-start result has the columns and types of any other result of its call."""

import pyarrow as pa
import pytest

import sqlsim
from sqlsim.cli.output import print_result
from tests.api.support import get_schemas
from tests.helpers import connect_to_table

# User "d" and item 9 share nothing with the others.
RATINGS = [("a", 1, 5), ("a", 2, 3), ("b", 1, 4), ("b", 2, 1), ("b", 3, 2), ("d", 9, 1)]


def assert_same_schema(result, *others):
    assert len(result) > 0
    assert pa.null() not in result.to_arrow().schema.types
    for other in others:
        assert get_schemas(other) == get_schemas(result)


def test_ratings_results(engine, tmp_path, capsys):
    with sqlsim.connect(tmp_path / f"ratings.{engine}") as db:
        db.load(RATINGS)
        db.load_labels({2: "Two", 3: "Three"})
        db.items.materialize("alike")
        db.materialize_recommendations("picks")
        items, similar_items, recommendations = (
            db.items,
            db.materialized("alike"),
            db.materialized("picks"),
        )
        empty = items.neighbors(9)
        assert_same_schema(
            items.neighbors(1), empty, similar_items.neighbors(1), similar_items.neighbors(9)
        )
        assert_same_schema(items.neighbors_many([1]), items.neighbors_many([9]))
        assert_same_schema(db.users.explain("a", "b"), db.users.explain("a", "d"))
        assert_same_schema(items.groups(min_score=0.1), items.groups(min_score=1))
        assert_same_schema(db.predict_many([("a", 3)]), db.predict_many([]))
        assert_same_schema(
            db.recommend("a"),
            recommendations.recommend("a"),
            recommendations.recommend("a", among=[]),
        )
        for by in ("items", "users"):
            options = {"by": by, "explain": True, "unknown": "skip"}
            cold_start = db.recommend("new", 1, **options)
            unfilled = db.recommend("d", fill=False, **options)
            assert_same_schema(db.recommend("a", **options), cold_start, unfilled)
        assert list(db.users.neighbors("a").to_dict()) == ["id", "score", "overlap"]
    print_result(empty, "csv")
    assert capsys.readouterr().out == "id,label,score,overlap\n"


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("UBIGINT", pa.uint64()),
        ("HUGEINT", pa.decimal128(38, 0)),
        ("DECIMAL(10, 2)", pa.decimal128(38, 2)),
        ("DOUBLE", pa.float64()),
        ("VARCHAR", pa.string()),
    ],
)
def test_the_id_type_follows_the_column(declaration, expected):
    _, db = connect_to_table(
        "duckdb", RATINGS, f"user_id TEXT, item_id {declaration}, rating DOUBLE"
    )
    result = db.items.neighbors(db.users.explain("a", "a")[0].feature)
    assert result.to_arrow().schema.field("id").type == expected
    assert_same_schema(result, db.items.neighbors(result[0].id, among=[]))


def test_records_results():
    rows = [
        {"id": 2**60 + index, "name": name} for index, name in enumerate(["tea", "tea pot", "jam"])
    ]
    with sqlsim.connect() as db:
        records = db.records(rows, text="name")
        assert_same_schema(records.neighbors(2**60), records.neighbors(2**60 + 2))
        other = db.records([{"id": 2**60 + 1, "name": "jam"}], text="name")
        matches = records.match(other, unmatched=True)
        assert matches.to_pandas()["match_id"].dropna().tolist() == [2**60 + 1]
        unrelated = db.records([{"id": 1, "name": "xyz"}], text="name")
        assert_same_schema(matches, records.match(other), records.match(unrelated))
