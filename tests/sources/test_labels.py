"""Labels belong to the query of the handle that loaded them."""

import sqlalchemy as sa

import sqlsim
from tests.conftest import execute_on_driver


def test_shops_do_not_see_or_replace_each_others_labels(path, tmp_path):
    rows = ", ".join(f"('{shop}', 1, {item})" for shop in "nsw" for item in (1, 2))
    execute_on_driver(
        path,
        "CREATE TABLE events (shop TEXT, user_id INT, item_id INT)",
        f"INSERT INTO events VALUES {rows}",
    )
    north, south, west = (
        sqlsim.connect(
            path, table=sa.text(f"SELECT user_id, item_id FROM events WHERE shop='{shop}'")
        )
        for shop in "nsw"
    )
    with north, south, west, sqlsim.connect(path) as operator:
        operator.load_labels({2: "Catalogue hat"})
        south.load_labels({2: "South hat", 9: "South only"})
        north.load_labels({2: "North hat"}, replace=True)
        assert north.items.labels([2, 9]) == {2: "North hat"}
        assert south.items.labels([2, 9]) == {2: "South hat", 9: "South only"}
        assert west.items.labels([2, 9]) == {2: "Catalogue hat"}
        south.items.materialize("also", "jaccard")
        operator.materialized("also").export(tmp_path / "also.csv", labels=True)
    assert "South hat" in (tmp_path / "also.csv").read_text()
