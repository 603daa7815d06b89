"""Statements are logged at DEBUG, without ids or values."""

import logging

import pytest

from sqlsim.engines.statement_log import redact_literals


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            "SELECT c1 FROM t WHERE a = 'o''hara' AND b = $1",
            "SELECT c1 FROM t WHERE a = ? AND b = $1",
        ),
        ("SELECT 1.5e-7, 0xFF", "SELECT ?, ?"),
        ('SELECT "t"."a" WHERE b = "secret"', 'SELECT "t"."a" WHERE b = ?'),
        ("SELECT $x$it's secret$x$, a", "SELECT ?, a"),
        ("SELECT a -- it's\n, 'secret'", "SELECT a ?\n, ?"),
        (r"SELECT 'it\'s secret', 'secret'", "SELECT ?"),
        ("SELECT /* /* */ it's */ 'secret'", "SELECT ?"),
    ],
)
def test_literals_are_redacted(sql, expected):
    assert redact_literals(sql) == expected


def test_statements_are_logged_without_ids(db, caplog):
    with caplog.at_level(logging.DEBUG, "sqlsim"):
        db.load([("secret_a", 987650, 1), ("secret_a", 987651, 2), ("secret_b", 987650, 3)])
        db.items.materialize("similar", exclude=[987651])
        db.users.neighbors("secret_a")
        table = db.materialized("similar")
        table.neighbors(987651)
    assert "SELECT" in caplog.text
    assert "secret" not in caplog.text
    assert "98765" not in caplog.text
