"""Checks and upgrades the version of sqlsim's tables."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import sqlalchemy as sa
lazy from alembic import command
lazy from alembic.config import Config

from sqlsim.engines import Backend, forks
from sqlsim.errors import DatabaseError
from sqlsim.storage import schema

# Alembic keeps the running migration in module globals.
_alembic_lock = threading.Lock()


def get_resource_directory(name: str) -> Path:
    """Return the path of `migrations` or `queries`: in a wheel's package, or a checkout's root."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


@cache
def list_revisions() -> list[str]:
    """List the revisions, oldest first, from their file names, since Alembic is slow to import."""
    return sorted(
        path.name[:4] for path in get_resource_directory("migrations").glob("versions/[0-9]*.py")
    )


def fetch_revision(connection: sa.Connection, tables: Collection[str]) -> str | None:
    """Fetch the schema revision, or None if `tables` has no version table. Reject a newer one."""
    if schema.version.name not in tables:
        return None
    revision: str | None = connection.scalar(sa.select(schema.version.c.version_num))
    if revision is not None and revision not in list_revisions():
        raise DatabaseError(
            f"This database was written by a newer release of sqlsim (schema {revision!r}; this "
            f"release knows up to {list_revisions()[-1]!r}). Upgrade sqlsim to open it."
        )
    return revision


@contextmanager
def open_migrated_transaction(backend: Backend) -> Iterator[sa.Connection]:
    """Open a write transaction, and upgrade sqlsim's tables to the newest revision in it."""
    with backend.write() as connection:
        upgrade_schema(backend, connection)
        yield connection


def upgrade_schema(backend: Backend, connection: sa.Connection) -> str | None:
    """Run any pending migrations in the caller's transaction, and return the previous revision."""
    revision = fetch_revision(connection, backend.list_tables(connection))
    if revision != list_revisions()[-1]:
        config = Config(attributes={"connection": connection})
        config.set_main_option(
            "script_location", str(get_resource_directory("migrations")).replace("%", "%%")
        )
        with forks.get_fork_lock(), _alembic_lock:
            command.upgrade(config, "head")
    return revision
