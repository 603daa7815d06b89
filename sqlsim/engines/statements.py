"""The statement cache. Building a statement takes about as long as running it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

# A statement's cache weight is STATEMENT_WEIGHT plus the number of ids that it lists.
STATEMENT_WEIGHT = 500
MAX_TOTAL_WEIGHT = 256 * STATEMENT_WEIGHT


class StatementCache:
    """Memoizes the statement builders of one handle, and is emptied when it is full.

    It takes no lock, so a fork cannot inherit one. Two threads may build the same statement.
    """

    def __init__(self) -> None:
        self._statements: dict[Hashable, object] = {}
        self._total_weight = 0

    def get_statement[**Parameters, Statement](
        self,
        build: Callable[Parameters, Statement],
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Statement:
        """Return `build(*arguments, **keywords)`, whose arguments must be hashable."""
        key = build, arguments, *keywords.items()
        if (statement := self._statements.get(key)) is None:
            statement = build(*arguments, **keywords)
            weight = STATEMENT_WEIGHT + sum(getattr(value, "id_count", 0) for value in arguments)
            if self._total_weight + weight > MAX_TOTAL_WEIGHT:
                self.clear()
            self._statements[key] = statement
            self._total_weight += weight
        return cast(Statement, statement)

    def clear(self) -> None:
        self._statements, self._total_weight = {}, 0


class QueryRunner(NamedTuple):
    """Runs statements on one database, which is the user's or a snapshot's."""

    fetch_rows: Callable[..., Sequence[Any]]  # takes a statement and its parameters
    statements: StatementCache
