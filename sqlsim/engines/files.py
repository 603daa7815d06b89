"""Paths, permissions and locks of database files and of their sidecar files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

lazy from filelock import FileLock, Timeout

from sqlsim.engines import temporary_files
from sqlsim.errors import DatabaseError, LockedError

PRIVATE_FILE_MODE = 0o600


def validate_database_path(path: Path, *, create: bool) -> None:
    """Require that `path` exists or, if `create` is true, that its directory does."""
    if create and not path.parent.is_dir():
        raise DatabaseError(
            f"Cannot create {path}: there is no directory {path.parent}. Create it."
        )
    if not create and not path.is_file():
        raise DatabaseError(f"There is no database at {path}. Check the path, or load ratings.")


def get_sidecar_path(path: Path, purpose: str) -> Path:
    """Return the path of the auxiliary file `<path>.sqlsim-<purpose>`."""
    return path.with_name(f"{path.name}.sqlsim-{purpose}")


def get_permissions(file: Path | None) -> int:
    """Return the read and write bits of `file`, or owner-only bits if it does not exist."""
    return file.stat().st_mode & 0o666 if file and file.exists() else PRIVATE_FILE_MODE


def copy_permissions(reference: Path | None, path: Path) -> None:
    """Give `path` the owner, group and mode of `reference`, and never wider access."""
    mode = get_permissions(reference)
    if reference and hasattr(os, "chown"):
        status = reference.stat()
        try:
            os.chown(path, -1 if os.geteuid() else status.st_uid, status.st_gid)
        except OSError:
            mode &= ~0o070  # the file has a different group, which gets no access
    path.chmod(mode)


@contextmanager
def hold_working_directory(database: Path, timeout: float) -> Iterator[Path]:
    """Lock `database` against other refreshes and exports, and yield a private directory.

    The operating system releases the lock when the process ends.
    """
    lock_path, directory = get_sidecar_path(database, "lock"), get_sidecar_path(database, "work")
    with ExitStack() as stack:
        try:
            # The owner must be able to reopen the lock file.
            mode = get_permissions(database) | PRIVATE_FILE_MODE
            stack.enter_context(FileLock(lock_path, timeout=timeout, mode=mode))
            # filelock notices when the file that it locked has been unlinked.
            stack.enter_context(temporary_files.use_temporary_path(lock_path))
            shutil.rmtree(directory, ignore_errors=True)  # left by a killed refresh
            stack.enter_context(temporary_files.use_temporary_path(directory)).mkdir(0o700)
        except Timeout:
            raise LockedError(
                f"Another refresh or export of {database} was still running after {timeout:g} s. "
                "Try again later, or raise lock_timeout."
            ) from None
        except OSError as error:
            raise DatabaseError(
                f"Cannot create working files next to {database}: {error.strerror}."
            ) from error
        yield directory
