"""The DBAPI connection that SQLAlchemy uses, which wraps a duckdb or sqlite3 connection."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import duckdb


class DriverConnection:
    """Ends only the transactions that it began, and closes by calling `release`.

    A connection that the caller supplied therefore keeps its transaction and stays open.
    """

    def __init__(
        self, raw: Any, create_cursor: Callable[[Any], Any], release: Callable[[], object]
    ):
        self.raw, self._create_cursor, self.close = raw, create_cursor, release
        self._owns_transaction = False

    def cursor(self) -> Any:
        return self._create_cursor(self.raw)

    def begin(self, statement: str = "BEGIN") -> None:
        self.raw.execute(statement)
        self._owns_transaction = True

    def commit(self) -> None:
        if self._owns_transaction:
            try:
                self.raw.execute("COMMIT")
            except BaseException:
                self.rollback()
                raise
            self._owns_transaction = False

    def rollback(self) -> None:
        if self._owns_transaction:
            self._owns_transaction = False
            # After a full disk or a failed commit, the engine has rolled back already.
            with suppress(duckdb.Error, sqlite3.Error):
                self.raw.execute("ROLLBACK")

    def create_function(self, *arguments: Any, **options: Any) -> None:
        """Do nothing, or SQLAlchemy would replace SQLite's floor() with a slow Python function."""
