"""Speeds up live requests on a table without a unique key, which must merge duplicate ratings.

Once the table is unchanged between two requests, the users who have duplicates are listed. Later
requests merge only those users' rows. The version is read after each request, which proves that
the list was still complete when the request ran.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import sqlalchemy as sa

from sqlsim.engines.fingerprints import build_duckdb_row_hash
from sqlsim.query.cte import Query, RowFetcher
from sqlsim.query.source import RatingSource
from sqlsim.sources.versions import VersionedValue

MAX_LISTED_USERS = 2000  # beyond which the list costs more than it saves


@dataclass(eq=False)
class _TableState:
    """What is known about one version of the table's (user, item) pairs."""

    narrowed_source: RatingSource | None = None


class DuplicateCache:
    """For DuckDB only, whose fingerprint takes a tenth as long as a merge."""

    def __init__(self, source: RatingSource, fetch_rows: RowFetcher) -> None:
        self.source, self._fetch_rows = source, fetch_rows
        self._state = VersionedValue(_TableState, partial(fetch_rows, _select_fingerprint(source)))

    def execute_request[Result](self, run: Callable[[RatingSource], Result]) -> Result:
        """Return `run(self.source)`, computed from an equivalent faster source if one is known."""
        state = self._state.peek()
        narrowed_source = state and state.narrowed_source
        result = run(narrowed_source or self.source)
        if self._state.get() is not state:
            return result if narrowed_source in (None, self.source) else run(self.source)
        if narrowed_source is None:
            narrowed_source = self._build_narrowed_source()
            if self._state.get() is state:
                state.narrowed_source = narrowed_source
        return result

    def _build_narrowed_source(self) -> RatingSource:
        """Return the source with its `users_with_duplicates`, unless they are too many."""
        user_id = self.source.select_duplicates().subquery().c.user_id
        rows = self._fetch_rows(sa.select(user_id).distinct().limit(MAX_LISTED_USERS + 1))
        if len(rows) > MAX_LISTED_USERS:
            return self.source
        return replace(self.source, users_with_duplicates=tuple(id for (id,) in rows))


def _select_fingerprint(source: RatingSource) -> Query:
    """Select a sum of hashes. Unlike an XOR, it changes when a row is added twice."""
    rows = source.select_rows().subquery()
    return sa.select(sa.func.sum(build_duckdb_row_hash([rows.c.user_id, rows.c.item_id])))
