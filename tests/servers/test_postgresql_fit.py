"""Fitted weights and trends on PostgreSQL."""

import pytest

from tests.recommender.fit_contract import TestEveryEngine as TestFit  # noqa: F401
from tests.recommender.trend_contract import TestEveryEngine as TestTrend  # noqa: F401


@pytest.fixture
def target(url):
    return url
