"""Fork handlers that keep a child from inheriting an open database file or a socket in use.

A child would get the parent's connections without its file locks or its threads. A fork therefore
waits for the calls in progress, and each database closes its idle connections first.
"""

import os
import threading
import time
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol
from weakref import WeakSet
lazy import ctypes

FORK_TIMEOUT_SECONDS = 30.0  # how long a fork waits for calls in other threads


class Forkable(Protocol):
    def prepare_for_fork(self) -> None: ...
    def handle_fork_in_child(self) -> None:
        """Reset the inherited state. It runs in the child process."""


_registry_lock = threading.RLock()
_databases: WeakSet[Forkable] = WeakSet()
_thread_locks: WeakSet[threading.RLock] = WeakSet()
_acquired_locks = ExitStack()


class _ThreadLock(threading.local):
    """One lock per thread, so that calls block only on a fork and never on each other."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _registry_lock:
            _thread_locks.add(self.lock)


_current_thread = _ThreadLock()


def get_fork_lock() -> AbstractContextManager[object]:
    """Return this thread's lock. While it is held, a fork in another thread waits."""
    return _current_thread.lock


class ProcessLock:
    """A reentrant lock that is free in a forked child, whichever thread held it in the parent."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def hold(self) -> AbstractContextManager[object]:
        return self._locks.setdefault(os.getpid(), threading.RLock())


def register_fork_handlers(database: Forkable) -> None:
    _databases.add(database)


def _prepare_for_fork() -> None:
    """Acquire every thread's lock, up to a timeout, and let each database close connections."""
    deadline = time.monotonic() + FORK_TIMEOUT_SECONDS
    _registry_lock.acquire()
    for lock in list(_thread_locks):
        if lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _acquired_locks.callback(lock.release)
    for database in list(_databases):
        database.prepare_for_fork()


def _release_locks() -> None:
    _acquired_locks.close()
    _registry_lock.release()


def _handle_fork_in_child() -> None:
    _release_locks()
    for database in list(_databases):
        database.handle_fork_in_child()


def leak_inherited_object(connection: object) -> None:
    """Never free `connection`: in a child, its destructor could hang or write to the files."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_for_fork,
        after_in_parent=_release_locks,
        after_in_child=_handle_fork_in_child,
    )
