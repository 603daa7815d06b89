"""Sharing of a DuckDB file among this process's handles, and with other processes.

DuckDB allows one writing process or any number of reading ones. The file is therefore opened
read-only until a call writes, and closed after an idle timeout. A process that waits to write
creates a marker file, which makes busy readers close the database too.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary
lazy import fcntl

import duckdb

from sqlsim.engines import forks, temporary_files
from sqlsim.engines.duckdb.settings import use_settings
from sqlsim.engines.files import (
    PRIVATE_FILE_MODE,
    copy_permissions,
    get_permissions,
    get_sidecar_path,
    validate_database_path,
)
from sqlsim.errors import DatabaseError

# How long an idle file stays open, and how long a writer keeps it across consecutive calls.
IDLE_TIMEOUT_SECONDS = 1.0
POLL_INTERVAL_SECONDS = 0.02
# A waiting writer renews its marker, so an older marker is from a dead process.
WAIT_MARKER_TTL_SECONDS = 0.5

_files: WeakValueDictionary[Path, SharedFile] = WeakValueDictionary()
_files_lock = threading.Lock()


def get_shared_file(path: Path) -> SharedFile:
    with forks.get_fork_lock(), _files_lock:
        if (file := _files.get(path)) is None:
            file = _files[path] = SharedFile(path)
        return file


def is_open_in_process(path: Path) -> bool:
    """Return whether DuckDB has the file open in this process, without opening it."""
    try:
        # An open database rejects a different config with ConnectionException. Otherwise the
        # unknown option raises another error, before the file is opened.
        duckdb.connect(path, config={"sqlsim_probe": "", "threads": 1}).close()
    except duckdb.Error as error:
        return isinstance(error, duckdb.ConnectionException)
    return False


def _is_locked(path: Path, *, write: bool) -> bool:
    """Return whether another process locks the file. DuckDB's own error text is localized."""
    try:
        with path.open("r+b" if write else "rb") as file:  # on Windows, this fails
            if os.name == "posix":
                fcntl.lockf(file, fcntl.LOCK_NB | (fcntl.LOCK_EX if write else fcntl.LOCK_SH))
    except BlockingIOError, PermissionError:
        return os.access(path, os.W_OK if write else os.R_OK)
    except OSError:
        pass
    return False


def _get_file_version(path: Path) -> tuple[int, int] | None:
    """Return (mtime, size), or None. Reading the file instead would drop DuckDB's lock on close."""
    with suppress(OSError):
        status = path.stat()
        return status.st_mtime_ns, status.st_size
    return None


@atexit.register
def _close_unused_files() -> None:
    for file in list(_files.values()):
        file.close_if_unused()


@contextmanager
def translate_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt for Ctrl-C, which DuckDB reports as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if error.args == ("Query interrupted",):
            raise KeyboardInterrupt from None
        raise


class SharedFile:
    """One DuckDB file, which is opened on demand for all of this process's handles."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root_connection: duckdb.DuckDBPyConnection | None = None
        self.spill_directory: temporary_files.SpillDirectory | None = None
        self.write_lock = threading.RLock()
        self._wait_marker, self._wal_path = get_sidecar_path(path, "wait"), Path(f"{path}.wal")
        self._condition = threading.Condition()
        self._thread_state = threading.local()
        self._call_count = self._waiting_writer_count = self._limited_call_count = 0
        self._close_callbacks, self._limit_callbacks = ExitStack(), ExitStack()
        self._is_writable = False
        self._is_external = False  # the application opened the file before sqlsim
        self._was_open_at_fork = self._is_inherited = False
        self._open_time = self._last_use_time = self._last_poll_time = 0.0
        forks.register_fork_handlers(self)

    def prepare_for_fork(self) -> None:
        self.close_if_unused()
        self._was_open_at_fork = is_open_in_process(self.path)

    def handle_fork_in_child(self) -> None:
        self._is_inherited = self._is_inherited or self._was_open_at_fork
        forks.leak_inherited_object(
            (self.root_connection, self._close_callbacks, self._limit_callbacks)
        )
        self.root_connection, self._condition = None, threading.Condition()

    @contextmanager
    def use_resource_limits(self, limits: Mapping[str, object]) -> Iterator[None]:
        """Apply `limits` until the last concurrent call ends. They affect all connections."""
        assert self.root_connection is not None
        with self._condition:
            if not (self._limited_call_count or self._is_external):
                cursor = self._limit_callbacks.enter_context(self.root_connection.cursor())
                self._limit_callbacks.enter_context(use_settings(cursor, "GLOBAL", limits))
            self._limited_call_count += 1
        try:
            yield
        finally:
            # An invalidated database rejects statements.
            with self._condition, suppress(duckdb.Error):
                self._limited_call_count -= 1
                if not self._limited_call_count:
                    self._limit_callbacks.close()

    def get_version(self) -> object:
        """Return a value that changes with each commit, which writes the log or a checkpoint."""
        return _get_file_version(self.path), _get_file_version(self._wal_path)

    def create_private_wal(self) -> None:
        """Create the write-ahead log with the file's permissions; DuckDB's is world-readable."""
        if not self._is_external:
            with suppress(OSError):
                self._wal_path.touch(PRIVATE_FILE_MODE, exist_ok=False)
                copy_permissions(self.path, self._wal_path)

    @contextmanager
    def hold_open(self, *, write: bool, timeout: float) -> Iterator[duckdb.DuckDBPyConnection]:
        """Keep the file open during the block. Raise TimeoutError after `timeout` seconds."""
        if self._is_inherited:
            raise DatabaseError(
                f"{self.path} was open when this process was forked, and DuckDB cannot share it. "
                "Close your own connections to it before the fork."
            )
        depth = getattr(self._thread_state, "depth", 0)
        with self._condition:
            if not depth:
                self._wait_until_open(write, time.monotonic() + timeout)
            self._call_count += 1
        self._thread_state.depth = depth + 1
        try:
            assert self.root_connection is not None
            yield self.root_connection
        finally:
            self._thread_state.depth = depth
            with self._condition:
                self._call_count -= 1
                self._last_use_time = time.monotonic()
                self._condition.notify_all()

    @translate_interrupt()
    def close_if_unused(self) -> None:
        with self._condition:
            if self.root_connection is not None and not self._call_count:
                self.root_connection = None
                with suppress(duckdb.Error):
                    self._close_callbacks.close()

    def _wait_until_open(self, write: bool, deadline: float) -> None:
        """Wait until the file is open in a suitable mode, or raise TimeoutError at `deadline`."""
        self._waiting_writer_count += write
        try:
            while not self._is_usable(write):
                if not self._call_count:
                    was_writable = self.root_connection is not None and self._is_writable
                    self.close_if_unused()
                    if was_writable and write:
                        # Give a polling process time to take the lock.
                        self._condition.wait(2 * POLL_INTERVAL_SECONDS)
                        continue
                    if (write or not self._is_writer_waiting()) and self._try_open(write):
                        return
                    if write:
                        with suppress(OSError):
                            self._wait_marker.touch(get_permissions(self.path))
                if time.monotonic() > deadline:
                    raise TimeoutError
                self._condition.wait(POLL_INTERVAL_SECONDS)
        finally:
            self._waiting_writer_count -= write
            if write:
                with suppress(OSError):
                    self._wait_marker.unlink()

    def _is_usable(self, write: bool) -> bool:
        """Return whether a new call may use the open connection without starving a writer."""
        if self.root_connection is None:
            return False
        now = time.monotonic()
        if self._is_writable:
            # A long write here must not make this process's own readers wait.
            return now - self._open_time < IDLE_TIMEOUT_SECONDS or bool(self._call_count)
        if write or self._waiting_writer_count:
            return False
        if now - self._last_poll_time > POLL_INTERVAL_SECONDS:
            if self._is_writer_waiting():
                return False
            self._last_poll_time = now
        return True

    def _is_writer_waiting(self) -> bool:
        try:
            has_marker = (
                abs(time.time() - self._wait_marker.stat().st_mtime) < WAIT_MARKER_TTL_SECONDS
            )
        except OSError:
            has_marker = False
        return has_marker or bool(self._waiting_writer_count)

    def _try_open(self, write: bool) -> bool:
        """Open the file and start its idle timer. Return False if another process locks it."""
        validate_database_path(self.path, create=write)
        if write and self.path.is_file() and not self.path.stat().st_size:
            self.path.unlink()  # DuckDB rejects an empty file, such as one from mkstemp()
        self._is_external = is_open_in_process(self.path)
        if (root := self._try_connect(write)) is None:
            return False
        self._close_callbacks.callback(root.close)
        if not self._is_external:
            # DuckDB's default spill directory would be world-readable.
            self.spill_directory = temporary_files.SpillDirectory()
            self._close_callbacks.callback(self.spill_directory.remove_directory)
            setting = {"temp_directory": str(self.spill_directory.path)}
            self._close_callbacks.enter_context(use_settings(root, "GLOBAL", setting))
            if write:
                self._close_callbacks.callback(self._remove_empty_wal)
        self.root_connection, self._is_writable = root, write
        self._open_time = self._last_use_time = time.monotonic()
        threading.Thread(
            target=self._close_when_idle, args=(self.root_connection,), daemon=True
        ).start()
        return True

    def _try_connect(self, write: bool) -> duckdb.DuckDBPyConnection | None:
        """Connect to the file, or return None if another process locks it.

        DuckDB 2.0 reads the header before it takes its lock. If another process ends a checkpoint
        in between, DuckDB uses the old header and drops that process's writes. So connect only
        while the file is unlocked, and retry if it changed meanwhile.
        """
        if self._is_external:
            try:
                return duckdb.connect(self.path, read_only=not write)
            except duckdb.ConnectionException:
                if write:
                    raise
                return duckdb.connect(self.path)  # the application has it open for writing
        failure_count = 0
        while True:
            version = _get_file_version(self.path)
            if _is_locked(self.path, write=write):
                return None
            try:
                root = duckdb.connect(self.path, read_only=not write)
            except duckdb.Error:
                failure_count += _get_file_version(self.path) == version
                if failure_count > 3:  # another process may have held the lock only briefly
                    raise
                continue
            if _get_file_version(self.path) == version:
                return root
            root.execute("PRAGMA disable_checkpoint_on_shutdown").close()

    def _remove_empty_wal(self) -> None:
        with suppress(OSError):
            if not self._wal_path.stat().st_size:
                self._wal_path.unlink()

    def _close_when_idle(self, root: duckdb.DuckDBPyConnection) -> None:
        while self.root_connection is root:
            time.sleep(IDLE_TIMEOUT_SECONDS / 20)
            with self._condition:
                # A writable connection also blocks readers, which create no marker, so it has a
                # shorter timeout.
                timeout = IDLE_TIMEOUT_SECONDS / 10 if self._is_writable else IDLE_TIMEOUT_SECONDS
                is_idle = time.monotonic() - self._last_use_time >= timeout
                if self.root_connection is root and (is_idle or self._is_writer_waiting()):
                    self.close_if_unused()
