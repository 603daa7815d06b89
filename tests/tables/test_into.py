"""`into=` with ids of a type that the database lacks."""

import pytest

from tests.conftest import execute_on_driver
from tests.tables.support import ID_TYPES, write_parquet


@pytest.mark.parametrize("id_type", ID_TYPES)
def test_ids_are_stored_exactly(db, path, engine, tmp_path, id_type):
    ids = ID_TYPES[id_type]
    firms = db.records(write_parquet(tmp_path / "firms.parquet", id_type, ids), text="name")
    firms.groups(min_score=0.9, into="grouped")
    firms.match(firms, into="matched")
    first, second = map(str, ids) if engine == "sqlite" else ids
    for query in ("SELECT id, group_id FROM grouped", "SELECT id, match_id FROM matched"):
        assert execute_on_driver(path, query) == [(first, first), (second, first)]


def test_small_unsigned_ids_stay_integers(db, path, tmp_path):
    firms = db.records(write_parquet(tmp_path / "firms.parquet", "UBIGINT", [1, 2]), text="name")
    firms.groups(min_score=0.9, into="grouped")
    assert execute_on_driver(path, "SELECT * FROM grouped") == [(1, 1), (2, 1)]
