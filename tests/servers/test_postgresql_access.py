"""Tenants that are separated by row-level security, and the keys of `into=` tables."""

import threading
from uuid import uuid4

import pytest
import sqlalchemy as sa

import sqlsim
from tests.tables.support import ID_TYPES, write_parquet

BY_SETTING = "shop = current_setting('app.shop', true)"
PROTECT = "ALTER TABLE {0} ENABLE ROW LEVEL SECURITY; CREATE POLICY tenant ON {0} USING ({1})"


@pytest.fixture
def roles(pg):
    """The roles of two shops, with events of which none is protected yet."""
    names = [f"{shop}_{uuid4().hex}" for shop in ("north", "south")]
    (schema,) = pg.execute("SELECT current_schema()").fetchone()
    pg.execute("""
        CREATE TABLE events (shop text, user_id int, item_id int);
        INSERT INTO events VALUES
            ('north', 1, 1), ('north', 1, 2), ('south', 1, 1), ('south', 1, 9);
        CREATE TABLE stock AS SELECT shop, item_id FROM events""")
    for name in names:
        pg.execute(f"""
            CREATE ROLE {name}; GRANT ALL ON SCHEMA {schema} TO {name};
            GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {name};
            ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT ALL ON TABLES TO PUBLIC;
            ALTER DEFAULT PRIVILEGES FOR ROLE {name} IN SCHEMA {schema}
                GRANT ALL ON TABLES TO PUBLIC
        """)
    return names


@pytest.fixture
def tenant(url, roles, connect):
    """A function from a shop to a handle on an Engine that sets its role and `app.shop`."""

    def connect_tenant(shop, role=roles[0], **options):
        engine = sa.create_engine(sa.make_url(url).set(drivername="postgresql+psycopg"))

        @sa.event.listens_for(engine, "connect")
        def configure_session(connection, record):
            connection.execute(f"SET ROLE {role}")
            connection.execute("SELECT set_config('app.shop', %s, false)", [shop])
            connection.execute("SELECT set_config('app.request', %s, false)", [uuid4().hex])

        return connect(engine, **{"table": "events", **options})

    return connect_tenant


def fetch_neighbor_ids(pg, name):
    return [id for (id,) in pg.execute(f"SELECT neighbor_id FROM {name} WHERE id = 1 ORDER BY 1")]


@pytest.mark.parametrize(
    "kind", ["setting", "function", "view", "unprotected view", "role", "among"]
)
def test_a_refresh_never_fills_another_tenants_table(pg, roles, tenant, kind):
    source, options, south_role = "events", {}, roles[0]
    match kind:
        case "setting":
            pg.execute(PROTECT.format("events", BY_SETTING))
        case "function":
            pg.execute("""CREATE FUNCTION get_shop() RETURNS text LANGUAGE plpgsql STABLE
                AS $$ DECLARE key text := 'app.shop'; BEGIN RETURN current_setting(key); END $$""")
            pg.execute(PROTECT.format("events", "shop = get_shop()"))
        case "view":
            pg.execute(PROTECT.format("events", BY_SETTING))
            pg.execute(f"CREATE VIEW {(source := 'recent')} AS SELECT * FROM events")
            pg.execute(f"ALTER VIEW recent OWNER TO {roles[1]}")
        case "unprotected view":
            pg.execute(
                f"CREATE VIEW {(source := 'own')} AS SELECT * FROM events WHERE {BY_SETTING}"
            )
        case "role":
            pg.execute(PROTECT.format("events", "starts_with(current_user, shop)"))
            south_role = roles[1]
        case "among":
            pg.execute(PROTECT.format("stock", BY_SETTING))
            options = {"among": sa.text("SELECT item_id FROM stock")}
    north, south = tenant("north", table=source), tenant("south", south_role, table=source)
    north.items.materialize("north_also", "jaccard", **options)
    south.items.materialize("south_also", "jaccard", **options)
    for db in (north, tenant("north", table=None), tenant("north", any_source=True)):
        assert [run.name for run in db.refresh(full=True)] == ["north_also"]
        with pytest.raises(sqlsim.SqlsimError, match="row-level security"):
            db.refresh("south_also")
    assert fetch_neighbor_ids(pg, "north_also") == [2]
    assert fetch_neighbor_ids(pg, "south_also") == [9]
    assert [(row.name, row.state) for row in south.status()] == [("south_also", "ok")]


def test_a_tenant_cannot_reach_another_and_an_operator_only_monitors(pg, url, tenant, connect):
    pg.execute(PROTECT.format("events", BY_SETTING))
    north, south = tenant("north"), tenant("south")
    south.items.materialize("also", "jaccard", schedule="@daily")
    for call in (
        lambda: north.recommend(1, using="also"),
        lambda: north.items.materialize("also"),
        lambda: tenant("north", table=None).drop("also"),
    ):
        with pytest.raises(sqlsim.SqlsimError, match="row-level security"):
            call()
    assert "south" not in pg.execute("SELECT definition FROM sqlsim_tables").fetchone()[0]
    pg.execute("UPDATE sqlsim_tables SET refreshed_at = refreshed_at - interval '3 days'")
    operator = connect(url)
    assert [(row.state, row.stale) for row in operator.status()] == [("overdue", None)]
    assert not operator.refresh()
    stop = threading.Event()
    stop.wait = lambda timeout: stop.set()  # ends `watch` after one pass
    assert list(north.watch(stop=stop)) == []
    stop.clear()
    assert [run.kind for run in south.watch(stop=stop)] == ["unchanged"]


def test_enabling_or_disabling_a_policy_stops_refreshes(pg, tenant):
    north = tenant("north")
    for change, expected in (
        (PROTECT.format("events", BY_SETTING), [2, 9]),
        ("ALTER TABLE events DISABLE ROW LEVEL SECURITY", [2]),
    ):
        north.items.materialize("also", "jaccard")
        pg.execute(change)
        with pytest.raises(sqlsim.RefreshError, match="materialize it again"):
            north.refresh()
        assert north.status()[0].state == "failed"
        assert fetch_neighbor_ids(pg, "also") == expected


def test_a_result_table_with_a_policy_is_writable(pg, tenant):
    pg.execute(PROTECT.format("events", BY_SETTING))
    north = tenant("north")
    north.items.materialize("also", "jaccard")
    pg.execute(PROTECT.format("also", "current_setting('app.shop') = 'north'"))
    pg.execute(
        "ALTER TABLE also FORCE ROW LEVEL SECURITY; INSERT INTO events VALUES ('north', 1, 3)"
    )
    north.refresh()
    assert fetch_neighbor_ids(pg, "also") == [2, 3]


@pytest.mark.parametrize("source", ["events", sa.text("SELECT * FROM events")], ids=["name", "sql"])
def test_tenants_with_their_own_search_path_are_isolated(pg, url, connect, source):
    (shared_schema,) = pg.execute("SELECT current_schema()").fetchone()

    def connect_tenant(shop, **options):
        search_path = {"options": f"-csearch_path={shared_schema},{shop}_{shared_schema}"}
        return connect(sa.make_url(url).update_query_dict(search_path), **options)

    for shop, item in (("north", 2), ("south", 9)):
        pg.execute(f"""
            CREATE SCHEMA {shop}_{shared_schema};
            CREATE TABLE {shop}_{shared_schema}.events (user_id, item_id)
                AS VALUES (1, 1), (1, {item})
        """)
    north, south = (connect_tenant(shop, table=source) for shop in ("north", "south"))
    south.items.materialize("also", "jaccard")
    with pytest.raises(sqlsim.SqlsimError, match="search_path"):
        north.recommend([1], using="also")
    assert not north.refresh(full=True)
    assert not connect_tenant("north").refresh(full=True)
    assert fetch_neighbor_ids(pg, "also") == [9]
    assert south.refresh()[0].kind == "unchanged"


def fetch_primary_key(pg, name):
    query = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = %s::regclass"
    return (
        pg.execute(f"{query} AND contype = 'p'", [name]).fetchone()[0].removeprefix("PRIMARY KEY ")
    )


def test_into_tables_have_a_primary_key(pg, url, connect):
    db = connect(url)
    left = db.records([{"name": "acme steel"}, {"name": "zzz"}], text="name")
    right = db.records([{"name": "acme steel"}, {"name": "acme iron"}], text="name")
    for index, (options, expected) in enumerate([
        ({"k": 2}, "(id, rank)"),
        ({"unmatched": True}, "(id)"),
        ({"k": 2, "unmatched": True}, "(row_id)"),
    ]):  # fmt: skip
        matches = left.match(right, into=f"matches_{index}", **options)
        assert fetch_primary_key(pg, f"matches_{index}") == expected
        query = f"SELECT id, match_id, rank FROM matches_{index} ORDER BY id, rank"
        assert pg.execute(query).fetchall() == [row[:3] for row in matches]


@pytest.mark.parametrize("id_type", ID_TYPES)
def test_into_keeps_ids_exactly(pg, url, connect, tmp_path, id_type):
    first, second = ids = ID_TYPES[id_type]
    firms = connect(url).records(write_parquet(tmp_path / "f.parquet", id_type, ids), text="name")
    firms.groups(min_score=0.9, into="grouped")
    assert pg.execute("SELECT * FROM grouped").fetchall() == [(first, first), (second, first)]
    assert fetch_primary_key(pg, "grouped") == "(id)"
