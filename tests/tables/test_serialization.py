"""The stored formats do not depend on the names of Python fields."""

import json

import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.metrics import Metric, SimilarityConfig
from sqlsim.metrics.registry import Parameter
from sqlsim.tables.definition import TableDefinition
from tests.conftest import execute_on_driver
from tests.storage.support import unpack_release, write_release_database

ORDERS = sa.table("orders", sa.column("buyer"), sa.column("sku"))
ADDED_IN_VERSION_2 = {"version", "owner", "session", "input_schemas", "version_sql"}


def fetch_catalog(path):
    rows = execute_on_driver(path, "SELECT name, definition, digest FROM sqlsim_tables")
    return {name: (json.loads(definition), json.loads(digest)) for name, definition, digest in rows}


def test_a_released_definition_survives_a_round_trip(tmp_path):
    catalog = fetch_catalog(unpack_release(tmp_path, "0.2.0.sqlite"))
    assert len(catalog) == 12
    for expected, _ in catalog.values():
        written = json.loads(TableDefinition.from_json(json.dumps(expected)).to_json())
        assert written == expected | dict.fromkeys(ADDED_IN_VERSION_2) | {"version": 2}


@pytest.mark.slow
def test_the_same_calls_store_what_the_release_stored(tmp_path):
    expected = fetch_catalog(unpack_release(tmp_path, "0.2.0.sqlite"))
    write_release_database(path := tmp_path / "new.sqlite")
    for name, (definition, digests) in fetch_catalog(path).items():
        expected_definition, expected_digests = expected.pop(name)
        assert definition.keys() - expected_definition.keys() == ADDED_IN_VERSION_2
        assert definition["options"] == expected_definition["options"]
        assert digests["inputs"].keys() - {"encoding"} == expected_digests.keys() - {
            "encoding",
            "table",
        }
        if name != "named":  # records may gain options
            assert definition["source"] == expected_definition["source"]
    assert not expected


@pytest.mark.parametrize("release", ["0.1.0-every-kind", "0.2.0"])
def test_a_released_table_belongs_to_its_source(tmp_path, engine, release):
    path = unpack_release(tmp_path, f"{release}.{engine}")
    sources = {
        "also_bought": "orders",
        "selected": sa.select(ORDERS),
        None: sa.select(ORDERS).where(ORDERS.c.buyer == 1),
    }
    for expected, source in sources.items():
        with sqlsim.connect(path, table=source, user_column="buyer") as db:
            names = {row.name for row in db.status(quick=True)}
            assert names & {"films", "also_bought", "selected"} == {expected} - {None}


def test_a_newer_format_is_refused():
    with pytest.raises(sqlsim.SqlsimError, match=r"format version 3.*Upgrade sqlsim"):
        TableDefinition.from_json('{"version": 3}')


def test_the_text_behind_a_custom_metrics_digest_is_that_of_the_release():
    metric = Metric(
        "custom", lambda sums, p: sa.literal(p), "vector", range=(0, 2),
        parameters={"p": Parameter(1, 0, 3)}, symmetric=True, angular=True, additive=True,
        shrinkage=4, degrees_lost=5, least_overlap=6,
    )  # fmt: skip
    assert SimilarityConfig(metric, (("p", 1),)).canonical_definition == (
        "[['custom', 'vector', (0, 2), {'p': Parameter(default=1, low=0, high=3)}, True, False, "
        "True, None, False, False, None, True, 4, 5, 6, None, False], "
        "[('', ':param_1', {'param_1': 1})]]"
    )
