"""Type checking and introspection of the public API."""

import pydoc
import re

import pytest
from mypy import api

import sqlsim
from tests.conftest import ROOT

PROGRAM = """
from datetime import timedelta

import sqlalchemy as sa

import sqlsim
from sqlsim.functions import ratio


@sqlsim.register_metric("vector", symmetric=True, parameters={"gamma": sqlsim.Parameter(1)})
def damped(s: sqlsim.Sums, gamma: float) -> sa.ColumnElement[float]:
    return ratio(s.xy, gamma)


db: sqlsim.Database = sqlsim.connect("a.duckdb", table="t", rating_column=None, duplicates="sum")
loaded: int = db.load("x.csv", layout="wide", missing=99, user_column=1).ratings
users: sqlsim.Side = db.users
score: float = users.neighbors("Toby", shrinkage=25, half_life=timedelta(3), among=[1])[0].score
users.neighbors("Toby", "damped", parameters={"gamma": 2})
best: sqlsim.Recommendation = db.recommend("Toby", by="users", neighbors=None)[0]
share: float = db.recommend("Toby", explain=True)[0].because[0].share
run: sqlsim.Run = users.materialize("t", "rp3beta", beta=0.2, schedule="@daily")
table: sqlsim.MaterializedTable = db.materialized("t")
ndcg: float | None = db.evaluate(["cosine", ("pearson", {"shrinkage": 5})], split="time")[0].ndcg

users.neighbors("Toby", shrinkge=25)  # wrong
db.recommend("Toby", by="usres")  # wrong
db.recommend("Toby")[0].scroe  # wrong
db.load("x.csv", layout="wid")  # wrong
db.recommend("Toby")[0].because  # wrong
table.recommend("Toby")[0].scroe  # wrong
sqlsim.connect(readonly=True)  # wrong
users.materialize("t", compute="inplace")  # wrong
"""


@pytest.mark.slow
def test_mypy_reports_only_the_invalid_lines(monkeypatch):
    monkeypatch.chdir(ROOT)
    report, _, _ = api.run(["--strict", "--config-file=", "--follow-imports=silent", "-c", PROGRAM])
    flagged = {int(line) for line in re.findall(r"<string>:(\d+): error", report)}
    lines = enumerate(PROGRAM.split("\n"), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, report


def test_help_and_dir_show_the_api():
    signature = pydoc.plain(pydoc.render_doc(sqlsim.connect().recommend)).partition(
        "Return the `k`"
    )[0]
    assert re.search(r"(?s)\bby: .*\bmetric: ", signature)
    assert set(sqlsim.__all__) <= set(dir(sqlsim))
    assert all(getattr(sqlsim, name).__name__ == name for name in sqlsim.__all__)
