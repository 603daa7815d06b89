"""The popularity fallback obeys the filters of its tables. `tests/servers` adds PostgreSQL."""

import pytest

import sqlsim
from tests.conftest import execute_on_driver
from tests.macros.support import fetch_file_rows
from tests.recommender.fallback_contract import (
    TestEveryEngine,  # noqa: F401
    create_shop,
    parametrize_filters,
    shop,  # noqa: F401
)


@pytest.fixture
def target(path):
    return path


@pytest.mark.slow
@parametrize_filters
def test_the_sql_file_and_the_macro_omit_filtered_items(tmp_path, filters):
    path, export = tmp_path / "shop.duckdb", str(tmp_path / "near.parquet")
    with sqlsim.connect(path) as db:
        create_shop(db)
        db.items.materialize("near", "cosine", export=export, **filters)
        db.store_macros()

    def run_stored_file(user, **variables):
        return [
            row[1] for row in fetch_file_rows(path, "recommend/stored.sql", id=user, **variables)
        ]

    assert run_stored_file(6, lists="near") == [3, 4, 5]
    assert run_stored_file(1, lists="near") == [6]
    assert run_stored_file(6, lists=export, distance=False) == [3, 4, 5]
    call = "sqlsim_recommend('sqlsim_ratings', user_id, item_id, rating, 'near', 6)"
    assert execute_on_driver(path, f"SELECT item_id FROM {call}") == [(3,), (4,), (5,)]
