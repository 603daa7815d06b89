"""Writes and verifies the databases of released versions, on any engine."""

import gzip
from pathlib import Path

import sqlalchemy as sa

import sqlsim
from tests.conftest import execute_on_driver, read_critics_rows
from tests.helpers import fetch_live_rows, fetch_stored_rows, to_approximate_rows

RELEASES = Path(__file__).parents[1] / "releases"
TABLES = {"0.1.0": 3, "0.1.0-every-kind": 10, "0.2.0": 12}
ORDERS = (
    "CREATE TABLE orders (buyer INTEGER, sku TEXT)",
    "INSERT INTO orders VALUES (1, 'tea'), (1, 'jam'), (2, 'tea')",
)
USER_TABLE_OPTIONS = {
    "distances": {"metric": "manhattan_distance", "k": None},
    "fading": {"metric": "cosine", "half_life": 7, "weighting": "tfidf", "min_score": 0.1},
    "in_place": {"metric": "jaccard", "compute": "in-place"},
    # In 0.1.0 this was a table's whole name. Since then the dot has meant a schema.
    "main.dotted": {"metric": "dot"},
}


def write_release_database(path):
    execute_on_driver(path, *ORDERS)
    create_all_table_kinds(path)


def create_all_table_kinds(target):
    """Load the critics' ratings into `target`, and materialize a table of every kind."""
    orders = sa.table("orders", sa.column("buyer"), sa.column("sku"))
    with sqlsim.connect(target) as db:
        db.load(
            [
                (*row, 1_700_000_000 + 86_400 * index)
                for index, row in enumerate(read_critics_rows())
            ]
        )
        db.load_labels({"Toby": "The author"}, of="users")
        db.items.materialize("films", "pearson", k=3, schedule="0 3 * * *", timezone="Europe/Paris")
        db.materialize_recommendations("picks", k=2, using="films", method="average")
        db.materialize_recommendations("live_picks", k=2)
        for name, options in USER_TABLE_OPTIONS.items():
            db.users.materialize(name, **options)
    with sqlsim.connect(target, table="orders", user_column="buyer") as db:
        db.items.materialize("also_bought", "jaccard", exclude=["salt"])
        db.items.materialize("in_stock", "jaccard", among=sa.select(orders.c.sku))
    with sqlsim.connect(target, table=sa.select(orders), user_column="buyer") as db:
        db.items.materialize("selected", "jaccard")
        db.items.materialize("ruled", "jaccard", ids=["tea"], limit_per=({"jam": "sweet"}, 1))
        products = sa.select(orders.c.sku.label("id"), orders.c.sku.label("name")).distinct()
        db.records(products, text="name").materialize("named")


def assert_release_is_intact(db):
    """Assert that all tables answer before a migration, and follow a change after it."""
    films, users = ({row[index] for row in read_critics_rows()} for index in (1, 0))
    names = [table.name for table in db.status() if not table.last_error]
    assert db.users.find("The author") == "Toby"
    assert db.status("films")[0].schedule == "0 3 * * * (Europe/Paris)"
    for change in ([], [("Toby", "Just My Luck", 5)]):
        if change:
            db.load(change)
            assert [run.name for run in db.refresh()] == names
        live = fetch_live_rows(db.items, films, metric="pearson", k=3)
        assert fetch_stored_rows(db, "films") == to_approximate_rows(live)
        live = db.recommend("Toby", k=2, using="films", method="average")
        assert list(db.materialized("picks").recommend("Toby")) == to_approximate_rows(live)
        for name in {*names} & {"also_bought", "in_stock", "selected", "ruled"}:
            assert db.materialized(name).neighbors("tea") == [("jam", 0.5, 1)]
        for name in USER_TABLE_OPTIONS.keys() & names:
            options = {
                key: value for key, value in USER_TABLE_OPTIONS[name].items() if key != "compute"
            }
            assert fetch_stored_rows(db, name) == to_approximate_rows(
                fetch_live_rows(db.users, users, **options)
            )
        if "live_picks" in names:
            live = db.recommend("Toby", k=2)
            assert list(db.materialized("live_picks").recommend("Toby")) == to_approximate_rows(
                live
            )
    return names


def unpack_release(directory, name):
    """Decompress the released database `name` into `directory`, and return its path."""
    path = directory / name
    path.write_bytes(gzip.decompress((RELEASES / f"{name}.gz").read_bytes()))
    return path
