"""Run the contract of the metrics on the embedded engines."""

import pytest

from tests.helpers import connect_to_table
from tests.metrics.contract import *  # noqa: F403


@pytest.fixture
def handle_on(engine):
    """A function from rows of (int, int, float) to a handle on a table that holds them."""
    return lambda rows: connect_to_table(engine, rows)[1]
