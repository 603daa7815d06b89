"""Helpers for the loading tests."""

import pytest
import sqlalchemy as sa

import sqlsim
from sqlsim.storage import schema


def fetch_stored_ratings(db, *, include_time=False):
    """Fetch the stored rows in key order. Times are cast to text, which both engines support."""
    columns = schema.ratings.c
    time_columns = [sa.cast(columns.rated_at, sa.Text)] if include_time else []
    query = sa.select(columns.user_id, columns.item_id, columns.rating, *time_columns).order_by(
        columns.user_id, columns.item_id
    )
    return [tuple(row) for row in db._dataset.fetch_rows(query)]


def load_and_fetch(data, *, include_time=False, **options):
    """Load `data` into a new in-memory database, and return the stored rows."""
    with sqlsim.connect() as db:
        db.load(data, **options)
        return fetch_stored_ratings(db, include_time=include_time)


def get_load_error(data, **options):
    """Return the message of the `SqlsimError` that loading `data` must raise."""
    with sqlsim.connect() as db, pytest.raises(sqlsim.SqlsimError) as error_info:
        db.load(data, **options)
    return str(error_info.value)


def write_file(directory, content, name="ratings.csv"):
    path = directory / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def open_records(data, **options):
    return sqlsim.connect().records(data, **options)


def read_rows(data, **options):
    """Return the id and the compared cells of each record, as the reader produced them."""
    source = open_records(data, **options)._vectors.get_record_source()
    with source.backend.read() as connection:
        return [
            tuple(row) for row in connection.execute(sa.select(source.select_rows().subquery()))
        ]
