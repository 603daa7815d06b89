"""Databases that released versions wrote must open with all their data.

To add this version's: `python -m tests.storage.test_releases`. Never rewrite an old one.
"""

import gzip
import tempfile
from pathlib import Path

import pytest

import sqlsim
from tests.conftest import execute_on_driver, read_critics_rows
from tests.storage.support import (
    RELEASES,
    TABLES,
    assert_release_is_intact,
    unpack_release,
    write_release_database,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", sorted(file.name for file in RELEASES.iterdir() if "postgresql" not in file.name)
)
def test_a_released_database_opens_and_refreshes(tmp_path, name):
    path = unpack_release(tmp_path, name.removesuffix(".gz"))
    assert sorted(
        execute_on_driver(path, "SELECT user_id, item_id, rating FROM sqlsim_ratings")
    ) == sorted(read_critics_rows())
    with sqlsim.connect(path) as db:
        assert len(assert_release_is_intact(db)) == TABLES[name.rsplit(".", 2)[0]]


@pytest.mark.parametrize("release", ["0.1.0-every-kind", "0.2.0"])
def test_a_released_database_serves_read_only_and_is_rebuilt_once(tmp_path, engine, release):
    path = unpack_release(tmp_path, f"{release}.{engine}")
    original_bytes = path.read_bytes()
    with sqlsim.connect(path, read_only=True) as db:
        assert db.materialized("films").neighbors("Just My Luck")
        assert db.recommend("Toby", using="films")
        assert db.status("films")[0].stale is None  # the release's digests have another format
    assert path.read_bytes() == original_bytes
    with sqlsim.connect(path) as db:
        assert db.refresh("films")[0].kind == "full"
        assert db.refresh("films")[0].kind == "unchanged"


if __name__ == "__main__":
    from importlib.metadata import version

    for engine in ("duckdb", "sqlite"):
        with tempfile.TemporaryDirectory() as directory:
            write_release_database(database := Path(directory, f"{version('sqlsim')}.{engine}"))
            with (RELEASES / f"{database.name}.gz").open("xb") as file:
                file.write(gzip.compress(database.read_bytes(), mtime=0))
