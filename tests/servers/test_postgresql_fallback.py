"""The popularity fallback on PostgreSQL."""

import pytest

from tests.recommender.fallback_contract import TestEveryEngine, shop  # noqa: F401


@pytest.fixture
def target(url):
    return url
