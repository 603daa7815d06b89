"""The database engines. No code outside this package branches on the engine."""

import os
import re
import sqlite3
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from duckdb import DuckDBPyConnection

from sqlsim.engines.base import Backend
from sqlsim.engines.duckdb.backend import DuckDB
from sqlsim.engines.settings import Settings
from sqlsim.engines.sqlite.backend import SQLite
from sqlsim.engines.sqlite.file import is_sqlite
from sqlsim.errors import DatabaseError, SqlsimError, validate_choice
lazy from sqlsim.engines.postgresql.backend import PostgreSQL
lazy from sqlsim.engines.spark.backend import Spark

__all__ = [
    "Backend",
    "DuckDB",
    "SQLite",
    "Settings",
    "is_database",
    "open_backend",
    "open_sqlite_file",
]

SQLITE_SUFFIXES = (".sqlite", ".sqlite3", ".db")
POSTGRESQL_NAMES = ("postgresql", "postgres")
HEADER_SIZE = 16  # bytes that identify a database file

# A URL, or a mistyped URL or DSN that must not become the name of a new file.
_URL_LIKE_PATTERN = re.compile(r"://|^postgres(ql)?(\+\w+)?:|(^|\s)(host|dbname|password) ?=[^/]*$")

# An address that DuckDB would pass to an extension. It names no file and often contains a token.
_EXTENSION_ADDRESS_PATTERN = re.compile(
    r"(?i)(md|motherduck|ducklake|quack|duckdb|sqlite|mysql|:memory):|\w\w+:.*token="
)

_BACKEND_CLASSES: dict[str, type[DuckDB | SQLite]] = {"duckdb": DuckDB, "sqlite": SQLite}


def open_backend(target: object, settings: Settings) -> Backend:
    """Create the backend for any `target` that `connect` accepts, without connecting yet."""
    if target is None or (isinstance(target, str) and target == ":memory:"):
        return DuckDB.create_in_memory(settings)
    if isinstance(target, DuckDBPyConnection):
        return DuckDB.from_connection(target, settings)
    if isinstance(target, sqlite3.Connection):
        return SQLite.from_connection(target, settings)
    if isinstance(target, sa.Engine):
        name = target.dialect.name
        return (PostgreSQL if name in POSTGRESQL_NAMES else _get_backend_class(name)).from_engine(
            target, settings
        )
    if any(base.__name__ == "SparkSession" for base in type(target).__mro__):
        return Spark(target, settings)
    if isinstance(target, sa.URL) or (isinstance(target, str) and _is_url(target)):
        return _open_url(target, settings)
    if isinstance(target, str | os.PathLike):
        path = _parse_local_path(target)
        default_class = SQLite if path.suffix.lower() in SQLITE_SUFFIXES else DuckDB
        return (_detect_backend_class(path) or default_class).from_file(path, settings)
    raise SqlsimError(
        f"Cannot connect to a {type(target).__name__}. Pass a path, a SQLAlchemy URL or Engine, "
        "an open duckdb or sqlite3 connection, or a SparkSession. To score data in memory, "
        "use connect().load()."
    )


def open_sqlite_file(path: Path, settings: Settings) -> Backend:
    """Create a backend that treats `path` as a SQLite file, whatever its suffix or content."""
    return SQLite.from_file(path, settings)


def is_database(target: str) -> bool:
    """Return whether a command-line argument names a database rather than a data file."""
    path = Path(target).expanduser()
    if (
        _URL_LIKE_PATTERN.search(target)
        or _EXTENSION_ADDRESS_PATTERN.match(target)
        or path.suffix.lower() in (*SQLITE_SUFFIXES, ".duckdb", ".ddb")
    ):
        return True
    try:
        return _detect_backend_class(path) is not None
    except DatabaseError:
        return False


def _is_url(text: str) -> bool:
    return bool(
        re.match(r"[\w+]+://", text)
        or (_URL_LIKE_PATTERN.search(text) and not _EXTENSION_ADDRESS_PATTERN.match(text))
    )


def _parse_local_path(target: str | os.PathLike[str]) -> Path:
    """Return `target` as a path, and reject the address of a DuckDB extension."""
    name = os.fspath(target)
    if _EXTENSION_ADDRESS_PATTERN.match(name):
        raise SqlsimError(
            f"sqlsim does not open {re.split(r'\b:', name)[0]}: addresses. Open it with "
            "duckdb.connect(), and pass that connection. For a file of that name, start with ./"
        )
    return Path(name).expanduser()


def _get_backend_class(name: str) -> type[DuckDB | SQLite]:
    return _BACKEND_CLASSES[
        validate_choice("engine", name, [*_BACKEND_CLASSES, POSTGRESQL_NAMES[0]])
    ]


def _open_url(target: str | sa.URL, settings: Settings) -> Backend:
    try:
        url = sa.make_url(target)
    except sa.exc.ArgumentError, ValueError:
        # The text may contain a password, so the message does not quote it.
        raise SqlsimError(
            "The database URL is malformed. Use the form sqlite:///shop.sqlite or "
            "postgresql://user@host:5432/shop."
        ) from None
    if url.get_backend_name() in POSTGRESQL_NAMES:
        return PostgreSQL.from_url(url, settings)
    backend_class = _get_backend_class(url.get_backend_name())
    if url.query or url.host:
        raise SqlsimError(
            f"A {backend_class.name} URL takes only a path, as in sqlite:///shop.sqlite. "
            "For other settings, pass an Engine or an open connection."
        )
    if not url.database or url.database == ":memory:":
        return backend_class.create_in_memory(settings)
    path = _parse_local_path(url.database)
    if _detect_backend_class(path) not in (None, backend_class):
        raise DatabaseError(
            f"{path} is not a {backend_class.name} database. Pass its path without a scheme."
        )
    return backend_class.from_file(path, settings)


def _is_duckdb_header(header: bytes) -> bool:
    return header[8:12] == b"DUCK"


def _read_header_if_open(path: Path) -> bytes:
    """Read the file's header through a descriptor that is already open, or return b""."""
    status = path.stat()
    for entry in Path("/dev/fd").glob("*"):  # empty on Windows, whose locks survive a close
        with suppress(OSError):  # the descriptor is closed or write-only
            if os.path.samestat(os.fstat(int(entry.name)), status):
                return os.pread(int(entry.name), HEADER_SIZE, 0)
    return b""


def _detect_backend_class(path: Path) -> type[DuckDB | SQLite] | None:
    """Return the backend class for the file's format, or None if it is missing or empty.

    POSIX drops all of a process's locks on a file when it closes any descriptor for that file, so
    the file is opened only if neither engine has it open in this process. DuckDB cannot be used as
    the probe: it opens and closes a SQLite file, and then tries to download an extension for it.
    """
    try:
        if path.is_dir():
            raise DatabaseError(f"{path} is a directory. Pass the path of a database file.")
        if not path.is_file() or not path.stat().st_size:
            return None
        if _is_duckdb_header(_read_header_if_open(path)):
            return DuckDB
        if is_sqlite(path.resolve()):
            return SQLite
        with path.open("rb") as file:
            header = file.read(HEADER_SIZE)
    except (OSError, ValueError) as error:
        if isinstance(error, PermissionError) and os.access(path, os.R_OK):
            # On Windows, DuckDB's lock blocks readers; a later call waits for it.
            return DuckDB
        raise DatabaseError(f"Cannot read {path}: {error}") from error
    if header.startswith(b"SQLite format 3\0"):
        return SQLite
    if _is_duckdb_header(header):
        return DuckDB
    raise DatabaseError(
        f"{path} is not a DuckDB or SQLite database, or it is damaged. If it holds ratings, "
        "load it into a database; otherwise restore it from a backup."
    )
