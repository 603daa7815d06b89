"""The metrics' contract, on Spark."""

import pytest

from tests.metrics.contract import *  # noqa: F403


@pytest.fixture
def handle_on(view):
    return view
