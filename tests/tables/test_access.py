"""Two shops in one database, each with a handle on its own query."""

import pickle

import pytest
import sqlalchemy as sa

import sqlsim
from tests.conftest import execute_on_driver

EVENTS = sa.table("events", *map(sa.column, ("shop", "user_id", "item_id")))
PRODUCTS = sa.table("products", *map(sa.column, ("shop", "id", "title")))
REFUSED = "another source.*any_source=True"


def connect_shop(path, shop, **options):
    return sqlsim.connect(path, table=sa.select(EVENTS).where(EVENTS.c.shop == shop), **options)


def open_products(db, shop):
    return db.records(sa.select(PRODUCTS).where(PRODUCTS.c.shop == shop), text="title")


@pytest.fixture
def south(path):
    execute_on_driver(
        path,
        "CREATE TABLE events (shop TEXT, user_id INTEGER, item_id INTEGER)",
        "INSERT INTO events VALUES ('north', 1, 1), ('north', 1, 2), ('north', 2, 1), "
        "('south', 1, 1), ('south', 1, 99)",
        "CREATE TABLE products (shop TEXT, id INTEGER, title TEXT)",
        "INSERT INTO products VALUES ('north', 1, 'green tea'), ('north', 2, 'black tea'), "
        "('south', 98, 'plum jam'), ('south', 99, 'fig jam')",
    )
    with connect_shop(path, "south") as db:
        db.items.materialize("south_also", "jaccard")
        yield db


@pytest.fixture
def north(south, path):
    with connect_shop(path, "north") as db:
        yield db


def test_every_call_refuses_a_table_of_another_query(north, south):
    name = "south_also"
    for call in (
        lambda: north.recommend(2, using=name),
        lambda: north.recommend(2, using=south.materialized(name)),
        lambda: north.recommend_query(2, using=[name]),
        lambda: north.predict(2, 2, using=name),
        lambda: north.predict_many([(2, 2)], using=name),
        lambda: north.materialize_recommendations("picks", using=name),
        lambda: north.materialize_recommendations(name),
        lambda: north.items.materialize(name.upper(), "jaccard"),
        lambda: open_products(north, "north").materialize(name),
        lambda: north.materialized(name),
        lambda: north.status(name),
        lambda: north.refresh(name),
        lambda: north.watch(name),
        lambda: north.drop(name),
    ):
        with pytest.raises(sqlsim.SqlsimError, match=REFUSED):
            call()
    for evaluate in (north.evaluate, north.tune):
        with pytest.raises(sqlsim.SqlsimError, match="computed from the test ratings"):
            evaluate(["jaccard"], using=name)
    assert south.materialized(name).neighbors(1) == [(99, 1.0, 1)]


def test_listings_and_errors_name_only_the_handles_own_tables(north):
    north.items.materialize("mine", "jaccard")
    for name in ("south_als", "zzz"):
        with pytest.raises(sqlsim.SqlsimError, match=r"There are: 'mine'\.$"):
            north.recommend(2, using=name)
    with pytest.raises(
        sqlsim.SqlsimError, match=r"Its tables are: 'events', 'products'\.$"
    ) as error:
        north.records("south_als", text="title")
    assert "south_also" not in str(error.value)
    assert [row.name for row in north.status()] == ["mine"]
    assert [run.name for run in north.refresh()] == ["mine"]


def test_a_table_of_records_belongs_to_the_handle_that_defined_it(north, south):
    pickle.loads(pickle.dumps(open_products(south, "south"))).materialize("alike")
    assert south.recommend([99], using="alike", fill=False)[0].id == 98
    with pytest.raises(sqlsim.SqlsimError, match=REFUSED):
        north.recommend(2, using="alike")
    with pytest.raises(sqlsim.SqlsimError, match=REFUSED):
        open_products(north, "north").materialize("alike")


def test_only_a_whole_table_of_records_from_an_operator_is_shared(north, path):
    with sqlsim.connect(path) as operator:
        operator.records("products", text="title").materialize("catalogue")
        open_products(operator, "south").materialize("selection")
    assert north.recommend(2, using="catalogue", fill=False)[0].id == 2
    for call in (lambda: north.drop("catalogue"), lambda: north.materialized("selection")):
        with pytest.raises(sqlsim.SqlsimError, match=REFUSED):
            call()


def test_an_operator_administers_every_table_but_mixes_no_sources(south, path):
    with sqlsim.connect(path) as operator:
        operator.load([(1, 1), (1, 2)])
        assert [run.name for run in operator.refresh()] == ["south_also"]
        assert operator.materialized("south_also").neighbors(1)[0].id == 99
        with pytest.raises(sqlsim.SqlsimError, match=REFUSED):
            operator.recommend(1, using="south_also")
        with pytest.raises(sqlsim.SqlsimError, match=REFUSED):
            operator.items.materialize("south_also")
        operator.drop("south_also")
        assert not operator.status()


def test_any_source_allows_it(south, path, cli):
    with connect_shop(path, "north", any_source=True) as north:
        assert north.recommend(2, using="south_also")[0].id == 99
    command = ("materialize", path, "south_also", "--of", "items", "--table", "events")
    assert "--any-source" in cli(*command, status=1).output
    cli(*command, "--any-source")
    with pytest.raises(sqlsim.SqlsimError, match=REFUSED):
        south.materialized("south_also")


def test_other_columns_or_a_qualified_name_are_the_same_source(south, path):
    with connect_shop(path, "south", user_column="item_id", item_column="user_id") as swapped:
        assert swapped.materialized("south_also").neighbors(1)[0].id == 99
    with sqlsim.connect(path, table="events") as db:
        db.items.materialize("everything", "jaccard")
    with sqlsim.connect(path, table="main.events") as db:
        assert [row.name for row in db.status()] == ["everything"]
