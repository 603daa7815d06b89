"""File-level operations on SQLite databases."""

import sqlite3
from contextlib import closing
from pathlib import Path, PurePath
from urllib.parse import quote

UNREADABLE_ERROR_CODES = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)


def build_file_uri(path: PurePath, options: str) -> str:
    """Build a file: URI with an empty host, where `as_uri` would put a UNC path's server."""
    text = quote(path.as_posix(), safe="/:", errors="surrogateescape")
    return f"file://{'' if text.startswith('/') else '/'}{text}?{options}"


def get_error_code(error: BaseException) -> int | None:
    """Return SQLite's primary result code, or None for an error that Python itself raised."""
    code = getattr(error, "sqlite_errorcode", None)
    return None if code is None else int(code) & 0xFF


def is_sqlite(path: Path) -> bool:
    """Return whether SQLite recognizes the file. Its probe keeps this process's file locks."""
    try:
        with closing(sqlite3.connect(build_file_uri(path, "mode=ro&immutable=1"), uri=True)) as raw:
            raw.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return get_error_code(error) not in UNREADABLE_ERROR_CODES
    return True


def replace_database_file(replacement: Path, path: Path, timeout: float) -> None:
    """Atomically give `path` the content of `replacement`. Raise TimeoutError if it is locked."""
    if path.exists():
        with closing(sqlite3.connect(path, timeout=timeout)) as target:
            # Readers in WAL mode share a log, which would be applied to a file renamed under them.
            if target.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
                with closing(sqlite3.connect(replacement)) as source:
                    source.backup(target, progress=_raise_if_busy)
                return
    for suffix in ("wal", "shm", "journal"):  # left by a deleted database
        Path(f"{path}-{suffix}").unlink(missing_ok=True)
    replacement.replace(path)


def _raise_if_busy(status: int, *pages: int) -> None:
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        raise TimeoutError


def has_uncommitted_writes(raw: sqlite3.Connection) -> bool:
    """Detect a write transaction by starting a backup, which SQLite refuses during one."""

    def abort_backup(status: int, *pages: int) -> None:
        _raise_if_busy(status)
        raise InterruptedError

    cursor = raw.cursor()
    cursor.row_factory = None
    for _, name, _ in cursor.execute("PRAGMA database_list").fetchall():
        with closing(sqlite3.connect(":memory:")) as target:
            try:
                raw.backup(target, pages=1, progress=abort_backup, name=name)
            except TimeoutError:
                return True
            except InterruptedError:
                pass
    return False
