import pytest

import sqlsim
from tests.linkage.support import open_private_workspace


@pytest.fixture
def workspace():
    with open_private_workspace() as workspace:
        yield workspace


@pytest.fixture
def db():
    with sqlsim.connect() as db:
        yield db
