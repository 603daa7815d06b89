"""Temporary files and directories. They contain ids, so they are private and removed on SIGTERM."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from sqlsim.errors import DatabaseError

_tracked_paths: set[Path] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tracked_paths.clear)  # the parent removes them


def track_path(path: Path) -> Path:
    """Register `path` as temporary, for removal by `remove_tracked_path` or on SIGTERM."""
    _tracked_paths.add(path)
    return path


def create_temporary_directory() -> Path:
    """Create and track an owner-only directory in the system's temporary directory."""
    try:
        return track_path(Path(tempfile.mkdtemp(prefix="sqlsim-")))
    except OSError as error:
        raise DatabaseError(f"Cannot create a temporary directory: {error}. Set TMPDIR.") from error


class SpillDirectory:
    """DuckDB's spill location, inside a private directory that exists only during calls."""

    def __init__(self) -> None:
        self._parent = Path(tempfile.gettempdir(), f"sqlsim-{uuid4().hex}")
        self.path = self._parent / "spill"
        self._call_count, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._parent not in _tracked_paths:
                with suppress(OSError):  # most calls never spill
                    self._parent.mkdir(0o700)
                    track_path(self._parent)
            self._call_count += 1

    def __exit__(self, *error: object) -> None:
        # Rmdir fails once DuckDB has created its subdirectory.
        with self._lock, suppress(OSError):
            self._call_count -= 1
            if not self._call_count:
                self._parent.rmdir()
                _tracked_paths.discard(self._parent)

    def remove_directory(self) -> None:
        remove_tracked_path(self._parent)


def remove_tracked_path(path: Path) -> None:
    if path in _tracked_paths:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
        _tracked_paths.discard(path)


@contextmanager
def use_temporary_path(path: Path) -> Iterator[Path]:
    """Yield `path`, and remove it when the block ends or the process receives SIGTERM."""
    try:
        track_path(path)
        with remove_on_sigterm():
            yield path
    finally:
        remove_tracked_path(path)


def use_temporary_directory() -> AbstractContextManager[Path]:
    """Create a private directory, which is removed when the block ends."""
    return use_temporary_path(create_temporary_directory())


@contextmanager
def remove_on_sigterm() -> Iterator[None]:
    """Remove the tracked paths if the process receives SIGTERM during the block.

    Only the main thread can install a handler, and an application's handler is never replaced.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    installs_handler = (
        _tracked_paths and is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if installs_handler:
        signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        yield
    finally:
        if installs_handler and signal.getsignal(signal.SIGTERM) is _handle_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _handle_sigterm(signal_number: int, frame: object) -> None:
    """Remove the tracked paths, and then terminate with the signal's default action."""
    for path in list(_tracked_paths):
        with suppress(OSError):  # rename it first, so that a running thread cannot add files
            remove_tracked_path(track_path(path.rename(f"{path}-ending")))
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # a container's first process ignores the signal
