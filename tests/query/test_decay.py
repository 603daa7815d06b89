"""`half_life`, and sums that cancel. `tests/servers` runs `TestEveryEngine` on the servers."""

import pytest

from tests.helpers import (
    connect_to_table,
)
from tests.query.contract import (
    COLUMNS,
    DAY,
    TestContributions,  # noqa: F401
    TestEveryEngine,  # noqa: F401
    convert_ages_to_timestamps,
)


@pytest.fixture
def timed(engine):
    """A function from (user, item, rating, age in days) rows to a handle."""
    return lambda rows: connect_to_table(engine, convert_ages_to_timestamps(rows), COLUMNS)[1]


def test_a_large_build_cancels_too():
    rows = [(u, i, [0.1, 0.2, -0.3][i % 3] if u else 1.0) for u in range(200) for i in range(30)]
    _, db = connect_to_table("duckdb", rows)
    db.users.materialize("t", "dot", k=1)
    assert db.materialized("t").neighbors(0) == [(1, 0, 30)]


def test_movielens_spans_more_half_lives_than_a_double(shared_data, db):
    import pandas as pd

    frame = pd.read_csv(shared_data / "movielens-small" / "ratings.csv").query("userId <= 40")
    db.load(frame)
    newest = frame.groupby("userId").timestamp.transform("max")
    frame["value"] = frame.rating * 0.5 ** ((newest - frame.timestamp) / (7 * DAY))
    vectors = frame.pivot(index="userId", columns="movieId", values="value").fillna(0).to_numpy()
    unit = vectors / ((vectors**2).sum(axis=1) ** 0.5)[:, None]
    found = db.users.matrix(metric="cosine", half_life=7).scores
    assert found == pytest.approx(unit @ unit.T, abs=1e-12)
