"""Temporary changes to DuckDB's settings, in a database that an application may also be using."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import duckdb


@contextmanager
def use_settings(
    raw: duckdb.DuckDBPyConnection, scope: str, settings: Mapping[str, object]
) -> Iterator[None]:
    """Apply `settings` in `scope` (SESSION or GLOBAL) during the block. None values are skipped."""

    def fetch_setting(name: str) -> object:
        return raw.execute("SELECT current_setting(?)", [name]).fetchall()[0][0]

    previous_values = {}
    try:
        for name, value in settings.items():
            if value is not None and (previous_value := fetch_setting(name)) != value:
                raw.execute(f"SET {scope} {name} = ?", [value])
                previous_values[name] = previous_value
        yield
    finally:
        # SQLAlchemy closes the connection on KeyboardInterrupt, which must not be masked.
        with suppress(duckdb.ConnectionException):
            for name, previous_value in previous_values.items():
                raw.execute(f"RESET {scope} {name}")
                if fetch_setting(name) != previous_value:  # the application had set it
                    raw.execute(f"SET {scope} {name} = ?", [previous_value])
