"""Copies the validated ratings of a load into the database, in one transaction."""

import re
from contextlib import nullcontext
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.functions import Expression, greatest, to_number
from sqlsim.loading import duplicates
from sqlsim.loading.raw_table import get_python_type
from sqlsim.loading.staging import StagingTable
from sqlsim.loading.values import FLOAT_FORMATTED_INTEGER_PATTERN
from sqlsim.query.attributes import select_ids
from sqlsim.query.cte import CTEBuilder
from sqlsim.query.source import MAX_RATING_MAGNITUDE
from sqlsim.results.reports import format_count
from sqlsim.sources.dataset import Dataset
from sqlsim.storage import migrate, schema

KEY_COLUMNS = ("user_id", "item_id")


def store_ratings(dataset: Dataset, staging: StagingTable, pairs: sa.Table, replace: bool) -> int:
    """Store `pairs`, and return how many of them already had a rating.

    With `replace`, the stored ratings are deleted first. An id column is widened to text if needed.
    """
    backend, table = dataset.backend, schema.ratings
    with migrate.open_migrated_transaction(dataset.backend) as connection:
        stored_types = backend.describe_columns(connection, table)
        starts_empty = (
            replace or connection.execute(sa.select(table.c.rating).limit(1)).first() is None
        )
        types: dict[str, Any] = {
            name: sa.BigInteger()
            if get_python_type(pairs.c[name]) is int
            and (starts_empty or stored_types[name].kind is int)
            else sa.Text()
            for name in KEY_COLUMNS
        }
        updated_count = 0
        if starts_empty:
            connection.execute(sa.delete(schema.loads))
            with backend.change_column_types(connection, table, types, keep_rows=False):
                # Copying a column of NULLs would take a third of the time in a row store.
                has_times = any("time" in input_columns.columns for input_columns in staging.inputs)
                columns = [
                    column for column in table.c if has_times or column is not table.c.rated_at
                ]
                target = sa.table(
                    table.name, *(sa.column(column.name, column.type) for column in columns)
                )
                rows = sa.select(*(pairs.c[column.name] for column in columns))
                backend.copy_rows(connection, sa.insert(target), staging.workspace.connection, rows)
        elif staging.rating_count:
            needs_widening = any(
                stored_types[name].kind is not types[name].python_type for name in KEY_COLUMNS
            )
            rebuild = backend.change_column_types(connection, table, types, keep_rows=True)
            with rebuild if needs_widening else nullcontext():
                updated_count = _merge_into_stored(backend, connection, staging, pairs, types)
        if empty_ids := [
            id for input_columns in staging.inputs for id in input_columns.empty_document_ids
        ]:
            # A document without words replaces its stored version too.
            builder = CTEBuilder()
            empty_id_query = builder.build_query(
                select_ids(builder, "ids", tuple(empty_ids), sa.Text())
            )
            connection.execute(
                sa.delete(table).where(sa.cast(table.c.user_id, sa.Text).in_(empty_id_query))
            )
        if staging.rating_count:
            load_record = {
                "loaded_at": schema.get_utc_now(),
                "layout": staging.options.layout or "long",
                "has_ratings": staging.inputs[0].has_ratings,
            }
            connection.execute(sa.insert(schema.loads).values(load_record))
    return updated_count


def has_float_formatted_ids(dataset: Dataset, role: str) -> bool:
    """Return whether the stored ids of `role` include text such as '15001.0'.

    New ids must then keep their `.0` in order to match.
    """
    backend, id_column = dataset.backend, schema.ratings.c[f"{role}_id"]
    if backend.path and not (backend.path.exists() and backend.path.stat().st_size):
        return False
    with backend.read() as connection:
        if schema.ratings.name not in backend.list_tables(connection):
            return False
        ids = connection.scalars(
            sa.select(id_column).where(sa.cast(id_column, sa.Text).like("%.0")).limit(100)
        )
        return any(
            re.fullmatch(FLOAT_FORMATTED_INTEGER_PATTERN, str(stored_id)) for stored_id in ids
        )


def _merge_into_stored(
    backend: Backend,
    connection: sa.Connection,
    staging: StagingTable,
    pairs: sa.Table,
    types: dict[str, Any],
) -> int:
    """Upsert `pairs` under the duplicates policy, and return how many were already stored."""
    stored = schema.ratings
    incoming = sa.Table(
        "sqlsim_incoming",
        sa.MetaData(),
        *(sa.Column(column.name, types.get(column.name, column.type)) for column in stored.c),
        prefixes=["TEMPORARY"],
    )
    ids: dict[str, Expression] = {name: pairs.c[name] for name in KEY_COLUMNS}
    if role := staging.inputs[0].generated_id_role:
        ids[f"{role}_id"] += _fetch_max_numeric_id(connection, staging, f"{role}_id")
    typed_ids = (sa.cast(ids[name], types[name]).label(name) for name in KEY_COLUMNS)
    rows = sa.select(*typed_ids, pairs.c.rating, pairs.c.rated_at)
    connection.execute(sa.schema.CreateTable(incoming))
    backend.copy_rows(connection, sa.insert(incoming), staging.workspace.connection, rows)

    if staging.options.layout == "documents":  # a document replaces all of its stored words
        is_replaced = stored.c.user_id.in_(sa.select(incoming.c.user_id))
        summary = sa.select(
            sa.func.count(stored.c.user_id.distinct()), sa.func.min(stored.c.user_id)
        )
        document_count, first_id = connection.execute(summary.where(is_replaced)).one()
        if document_count:
            documents = format_count(document_count, "stored document")
            staging.options.notes.append(
                f"Replaced {documents} of the same id, such as {first_id!r}."
            )
        connection.execute(sa.delete(stored).where(is_replaced))
    is_same_pair = sa.and_(
        *(stored.c[name] == incoming.c[name] for name in KEY_COLUMNS), stored.c.rating.is_not(None)
    )
    conflicts = sa.select(incoming.c.user_id, incoming.c.item_id).join_from(
        incoming, stored, is_same_pair
    )
    conflict_count = connection.scalar(conflicts.with_only_columns(sa.func.count())) or 0
    merged = sa.select(incoming)
    if conflict_count:
        _validate_conflicts(connection, staging, conflicts, incoming)
        columns = _build_merged_columns(duplicates.get_policy(staging), incoming)
        merged = sa.select(incoming.c.user_id, incoming.c.item_id, *columns).outerjoin_from(
            incoming, stored, is_same_pair
        )
    connection.execute(backend.build_upsert(stored).from_select(list(stored.c), merged))
    connection.execute(sa.schema.DropTable(incoming))
    return conflict_count


def _fetch_max_numeric_id(
    connection: sa.Connection, staging: StagingTable, column_name: str
) -> int:
    """Return the largest numeric id in `column_name`, or 0, and add a note to the report.

    Generated ids continue from it, so that new rows do not merge with stored ones.
    """
    id = to_number(schema.ratings.c[column_name])
    max_id = int(connection.scalar(sa.select(sa.func.max(id)).where(id.between(0, 1e15))) or 0)
    staging.options.notes.append(f"Numbered the new rows from {max_id + 1}.")
    return max_id


def _validate_conflicts(
    connection: sa.Connection,
    staging: StagingTable,
    conflicts: sa.Select[Any, Any],
    incoming: sa.Table,
) -> None:
    """Raise if the pairs in `conflicts`, which are already stored, cannot be merged."""
    stored, policy = schema.ratings, duplicates.get_policy(staging)

    def fetch_first_conflict(*conditions: Expression) -> Any:
        return connection.execute(conflicts.where(*conditions).limit(1)).first()

    if policy == "error":
        user, item = fetch_first_conflict()
        raise duplicates.build_duplicate_error(staging, user, item, "are stored already")
    if policy == "sum":
        if fetch_first_conflict(
            sa.func.abs(stored.c.rating + incoming.c.rating) > MAX_RATING_MAGNITUDE
        ):
            raise duplicates.build_overflow_error()
    elif not staging.inputs[0].has_ratings and (pair := fetch_first_conflict(stored.c.rating != 1)):
        raise SqlsimError(
            f"These rows have no ratings, and would overwrite the one that user {pair[0]!r} gave "
            f"item {pair[1]!r}. Name their rating with rating_column, or pass replace=True."
        )


def _build_merged_columns(policy: str, incoming: sa.Table) -> tuple[Expression, Expression]:
    """Build a pair's merged (rating, time). Its stored row counts as an earlier duplicate."""
    stored = schema.ratings
    is_stored_later = stored.c.rated_at > incoming.c.rated_at
    rating = {
        "last": sa.case((is_stored_later, stored.c.rating), else_=incoming.c.rating),
        "sum": stored.c.rating + incoming.c.rating,
        "mean": (stored.c.rating + incoming.c.rating) * 0.5,
        "max": greatest(stored.c.rating, incoming.c.rating),
    }[policy]
    time: Expression = sa.case((is_stored_later, stored.c.rated_at), else_=incoming.c.rated_at)
    if policy != "last":
        time = sa.func.coalesce(time, stored.c.rated_at)
    return sa.case((stored.c.rating.is_(None), incoming.c.rating), else_=rating), time
