"""PostgreSQL as it is deployed: forks, replication, timeouts, encodings, poolers and schemas."""

import gzip
import time
from uuid import uuid4

import psycopg
import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.execution.plans import SingleStatementPlan
from tests.conftest import CRITICS
from tests.engines.contract import TestEveryEngine as TestProcesses  # noqa: F401
from tests.engines.support import run_in_forks
from tests.query.contract import COLUMNS, TestContributions, convert_ages_to_timestamps  # noqa: F401
from tests.query.contract import TestEveryEngine as TestDecay  # noqa: F401
from tests.recommender.bounds_contract import TestEveryEngine as TestBounds  # noqa: F401
from tests.recommender.bounds_contract import bounded  # noqa: F401
from tests.recommender.serving_contract import TestEveryEngine as TestServing  # noqa: F401
from tests.recommender.serving_contract import shop  # noqa: F401
from tests.servers.launch import start_pgbouncer
from tests.sources.own_tables_contract import TestEveryEngine as TestOwnTables  # noqa: F401
from tests.storage.support import RELEASES, TABLES, assert_release_is_intact

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def target(url):
    return url


@pytest.fixture
def open_table(reviews):
    return reviews


@pytest.fixture
def timed(reviews):
    return lambda rows: reviews(convert_ages_to_timestamps(rows), COLUMNS)


@pytest.fixture
def new_database(server, pg):
    """Return a function that runs CREATE DATABASE with `options` and returns the URL."""

    def create_database(options="TEMPLATE template0"):
        name = f"test_{uuid4().hex}"
        pg.execute(f"CREATE DATABASE {name} {options}")
        return server.set(database=name).render_as_string(hide_password=False)

    return create_database


def execute_statements(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def test_an_external_engine_serves_forked_workers(url, connect):
    engine = sa.create_engine(url.replace("postgresql", "postgresql+psycopg", 1))
    db = connect(engine)
    db.load([(0, 0, 1)])
    engine.connect().close()  # the application's own socket now waits in its pool
    assert run_in_forks(lambda n: db.load([(n + 1, 0, 1)]).ratings) == [1] * 4
    with engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM sqlsim_ratings")) == 5
    engine.dispose()


@pytest.mark.parametrize("dump", [None, *sorted(RELEASES.glob("*.postgresql.gz"))])
def test_a_new_or_released_database_is_intact_and_can_be_replicated(new_database, connect, dump):
    db = connect(url := new_database())
    if dump:
        execute_statements(url, gzip.decompress(dump.read_bytes()).decode())
    execute_statements(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    if dump:
        assert len(assert_release_is_intact(db)) == TABLES[dump.name.rsplit(".", 2)[0]]
    db.load(CRITICS, replace=True)
    db.items.materialize("alike")
    db.materialize_recommendations("picks", using="alike")
    db.load([("Toby", "Just My Luck", 1)])
    db.refresh("alike")
    tables_without_key_sql = """SELECT tablename FROM pg_publication_tables EXCEPT
        SELECT relname FROM pg_index JOIN pg_class ON oid = indrelid WHERE indisprimary"""
    assert execute_statements(url, tables_without_key_sql) == ([("orders",)] if dump else [])


def test_the_refresh_lock_outlives_idle_session_timeout(new_database, connect, monkeypatch):
    url = new_database()
    execute_statements(
        url, f"ALTER DATABASE {sa.make_url(url).database} SET idle_session_timeout = '300ms'"
    )
    locks, select_top_k = [], SingleStatementPlan.select_top_k

    def select_after_timeout(*arguments, **options):
        time.sleep(0.8)
        locks.extend(
            execute_statements(url, "SELECT granted FROM pg_locks WHERE locktype = 'advisory'")
        )
        return select_top_k(*arguments, **options)

    monkeypatch.setattr(SingleStatementPlan, "select_top_k", select_after_timeout)
    db = connect(url)
    db.load(CRITICS)
    db.items.materialize("alike")
    assert locks == [(True,)]


@pytest.mark.parametrize("encoding", ["WIN1252", "SQL_ASCII"])
def test_a_database_that_is_not_utf8(new_database, connect, encoding):
    options = f"TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C' LOCALE_PROVIDER libc"
    db = connect(new_database(options))
    db.load([(name, "thé", 1) for name in ("Zoë", "€", "é")])
    db.users.materialize("alike")
    expected = [("é", 1, 1), ("€", 1, 1)]  # by code point, which is not WIN1252's order
    assert db.users.neighbors("Zoë") == db.materialized("alike").neighbors("Zoë") == expected
    with pytest.raises(sqlsim.UnknownIdError):
        db.users.neighbors("映画")
    if encoding == "WIN1252":
        with pytest.raises(sqlsim.DatabaseError, match="encoding is UTF8"):
            db.load([("映画", "thé", 1)])


def test_a_schema_is_chosen_through_pgbouncer(server, pg, connect):
    names = [f"test_{uuid4().hex}" for _ in "12"]
    with start_pgbouncer(server) as pooler:
        queries = [{"schema": names[0]}, {"options": f"-csearch_path={names[1]}"}]
        with pytest.raises(sqlsim.DatabaseError, match="no schema"):
            connect(pooler.update_query_dict(queries[0])).load(CRITICS)
        for name, query in zip(names, queries, strict=True):
            pg.execute(f"CREATE SCHEMA {name}")
            with sqlsim.connect(pooler.update_query_dict(query)) as db:
                db.load(CRITICS)
                db.items.materialize("alike", k=1)
            assert pg.execute(f"SELECT count(*) FROM {name}.alike").fetchall() == [(6,)]


def test_a_dotted_name_means_a_schema(new_database, connect):
    url = new_database()
    rows = "SELECT 1 AS user_id, generate_series(1, 2) AS item_id"
    execute_statements(url, "CREATE SCHEMA mart", f"CREATE TABLE mart.reviews AS {rows}")
    db = connect(url, table=f"{sa.make_url(url).database}.mart.reviews")
    db.items.materialize("mart.alike")
    execute_statements(url, "ALTER TABLE mart.reviews ALTER item_id TYPE text")
    db.refresh()
    assert execute_statements(url, "SELECT id FROM mart.alike ORDER BY 1") == [("1",), ("2",)]


def test_a_copy_does_not_overwrite_the_export_of_the_original(new_database, connect, tmp_path):
    with sqlsim.connect(url := new_database()) as db:
        db.load(CRITICS)
        db.items.materialize("alike", export=tmp_path / "out.parquet")
    copy = connect(new_database(f"TEMPLATE {sa.make_url(url).database}"))
    with pytest.raises(sqlsim.SqlsimError, match="belongs to the original"):
        copy.refresh()
    assert connect(url).refresh()[0].error is None
