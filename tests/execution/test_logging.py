"""Each stage of a build and of a match is logged at INFO, without ids or values."""

import logging

import sqlsim
from tests.support import BLOCKED_PLANS, configure_planner


def get_stage_row_counts(caplog):
    stage_records = [record for record in caplog.records if hasattr(record, "stage")]
    assert {record.levelname for record in stage_records} == {"INFO"}
    return {record.stage: record.row_count for record in stage_records}


def test_a_build_logs_its_stages(caplog):
    db = configure_planner(sqlsim.connect(), **BLOCKED_PLANS)
    db.load({"ann": {"secret1": 1, "secret2": 2}, "bob": {"secret2": 3, "secret3": 4}})
    with caplog.at_level(logging.INFO, "sqlsim"):
        db.items.materialize("similar", "cosine")
    expected = {"Analyze vectors": 3, "Encode vectors": 4, "Join vectors": 4, "Rank neighbours": 4}
    assert get_stage_row_counts(caplog).items() >= expected.items()
    assert "secret" not in caplog.text


def test_a_match_logs_its_stages(caplog):
    db = sqlsim.connect()
    left = db.records({"t": ["secret tea", "secret jam"]}, text="t")
    right = db.records({"t": ["secret jam", "secret tea", "secret tea"]}, text="t")
    with caplog.at_level(logging.INFO, "sqlsim"):
        left.match(right, one_to_one=True)
    expected = {"Classify right vectors": 3, "Rank neighbours": 2, "Match greedily": 2}
    assert get_stage_row_counts(caplog).items() >= expected.items()
    assert "secret" not in caplog.text
