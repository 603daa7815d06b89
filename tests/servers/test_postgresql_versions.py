"""Change detection in a PostgreSQL source."""

import pytest

from tests.sources.versions_contract import TestEveryEngine  # noqa: F401


@pytest.fixture
def database(url, pg):
    return url, lambda *statements: [pg.execute(sql) for sql in statements]
