"""Caches a value that is derived from a relation, for as long as the relation's version holds."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from sqlsim.engines import Backend
from sqlsim.engines.forks import ProcessLock

CACHE_TTL_SECONDS = 1.0
TTL_PER_COMPUTE_SECOND = 20  # keeps the recomputation of a slow value under 5% of the time


class _CacheEntry[Value](NamedTuple):
    value: Value
    version: object
    write_count: int | None  # None if writes do not invalidate it
    expires_at: float


class VersionedValue[Value]:
    """Calls `compute` again whenever `fetch_version` returns another value.

    Pass `expires=True` if the value also depends on something that has no cheap version, such as
    whether any labels exist. It then lasts until this process writes, or for about a second.
    """

    def __init__(
        self,
        compute: Callable[[], Value],
        fetch_version: Callable[[], object] = lambda: None,
        *,
        expires: bool = False,
    ) -> None:
        self._compute, self._fetch_version, self._expires = compute, fetch_version, expires
        self._entry: _CacheEntry[Value] | None = None
        self._lock = ProcessLock()

    def get(self) -> Value:
        version, entry = self._fetch_version(), self._entry
        if entry is not None and _is_valid(entry, version):
            return entry.value
        if self._expires:  # cheap, and the caller may hold a lock that `compute` takes
            return self._store_value(version)
        with self._lock.hold():  # concurrent callers share one computation
            entry = self._entry
            is_valid = entry is not None and _is_valid(entry, version)
            return entry.value if entry and is_valid else self._store_value(version)

    def get_last(self) -> Value:
        """Return the value of the last `get`, without checking its version."""
        entry = self._entry
        return self.get() if entry is None else entry.value

    def peek(self) -> Value | None:
        """Return the value of the last `get`, or None if there has been none."""
        entry = self._entry
        return None if entry is None else entry.value

    def reload(self) -> Value:
        """Compute the value again, whatever the version."""
        return self._store_value(self._fetch_version())

    def _store_value(self, version: object) -> Value:
        """`version` was read first, so a write during the computation invalidates the result."""
        write_count, started_at = Backend.write_count, time.monotonic()
        value, now = self._compute(), time.monotonic()
        if self._entry is not None and self._entry.value == value:
            value = self._entry.value  # cached statements are keyed on the old object
        if self._expires:
            ttl = CACHE_TTL_SECONDS + TTL_PER_COMPUTE_SECOND * (now - started_at)
            self._entry = _CacheEntry(value, version, write_count, now + ttl)
        else:
            self._entry = _CacheEntry(value, version, None, math.inf)
        return value


def _is_valid[Value](entry: _CacheEntry[Value], version: object) -> bool:
    return (
        entry.version == version
        and entry.write_count in (None, Backend.write_count)
        and time.monotonic() <= entry.expires_at
    )
