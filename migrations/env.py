"""Runs the migrations on sqlsim's own connection, or on the one that `alembic` names."""

from contextlib import closing

from alembic import context
from alembic.ddl.impl import DefaultImpl
from alembic.util import CommandError
from sqlalchemy import Column, Connection, Index, func, select

from sqlsim import SqlsimError
from sqlsim.engines import Settings, open_backend
from sqlsim.storage import schema


class DuckDBImpl(DefaultImpl):
    """Registers the DuckDB dialect with Alembic. It is here so that reads never import Alembic."""

    __dialect__ = "duckdb"
    transactional_ddl = True


class SparkImpl(DefaultImpl):
    __dialect__ = "spark"


def should_include_name(name: str | None, kind: str, parents: object) -> bool:
    """Limit autogenerate to sqlsim's own tables."""
    return kind != "table" or name in schema.metadata.tables


def should_include_object(declared: object, *details: object) -> bool:
    """Leave out the indexes on DuckDB, where the migrations create none."""
    return not isinstance(declared, Index) or context.get_context().dialect.name != "duckdb"


def compare_column_types(
    context: object, reflected: object, declared: Column[object], *types: object
) -> bool | None:
    """Report no difference for the ratings' id columns, which a load may change to BIGINT."""
    return False if declared.table is schema.ratings and declared.primary_key else None


def run_migrations(connection: Connection) -> None:
    # On PostgreSQL, a later schema of the search_path may hold another version table.
    is_postgresql = connection.dialect.name == "postgresql"
    version_schema = connection.scalar(select(func.current_schema())) if is_postgresql else None
    context.configure(
        version_table_schema=version_schema,
        connection=connection,
        target_metadata=schema.metadata,
        version_table=schema.version.name,
        include_name=should_include_name,
        include_object=should_include_object,
        compare_type=compare_column_types,
    )
    context.run_migrations()


def run_from_command_line() -> None:
    options = context.get_x_argument(as_dictionary=True)
    target = options.get("database") or context.config.get_main_option("sqlalchemy.url")
    if not target or context.is_offline_mode():
        raise CommandError("Pass -x database=films.duckdb. Offline mode (--sql) is not supported.")
    try:
        with closing(open_backend(target, Settings())) as backend, backend.write() as connection:
            run_migrations(connection)
    except SqlsimError as error:
        raise CommandError(str(error)) from error


if "connection" in context.config.attributes:
    run_migrations(context.config.attributes["connection"])
else:
    run_from_command_line()
