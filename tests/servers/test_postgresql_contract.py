"""The metrics' contract, on PostgreSQL."""

import pytest

from tests.metrics.contract import *  # noqa: F403


@pytest.fixture
def handle_on(reviews):
    return reviews
