"""Hashes the rows of a query inside its database, so that changes are found without a copy.

A fingerprint is the hash of the rows that share a value of the first column. A digest is the hash
of all rows. Both count duplicates, and are comparable only within one engine.

Digests are additive modulo `DIGEST_MODULUS`: if two sets of rows share no value of the first
column, the digest of their union is the sum of their digests.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime
from hashlib import sha256
from itertools import batched
from typing import Any

import sqlalchemy as sa

from sqlsim.engines.writing import CHUNK_ROWS, TableWriter
from sqlsim.functions import Expression, double, exact
from sqlsim.query.cte import Query
from sqlsim.query.types import ColumnType

DIGEST_MODULUS = 2**63

type FingerprintRow = tuple[Any, int, int]  # the first column's value, its row count, its hash


def compute_digest(connection: sa.Connection, query: Query) -> int:
    """Hash all the rows of `query` on `connection`."""
    if connection.dialect.name == "sqlite":
        rows = _iter_sqlite_fingerprints(connection, query)
        return sum(fingerprint for *_, fingerprint in rows) % DIGEST_MODULUS
    total = _sum_row_hashes(connection.dialect, list(query.subquery().c))
    return int(connection.scalar(sa.select(total)) or 0) % DIGEST_MODULUS


def compute_typed_digest(connection: sa.Connection, query: Query) -> str:
    """Return a text that changes whenever the rows of `query` or their types do."""
    return f"{compute_digest(connection, query)} {describe_types(query)}"


def describe_types(query: Query) -> str:
    """Return the engine's names for the column types of `query`."""
    return " ".join(getattr(column.type, "name", "") for column in query.selected_columns).strip()


def copy_fingerprints(
    origin: sa.Connection,
    query: Query,
    target: TableWriter,
    connection: sa.Connection,
    table: sa.Table,
) -> None:
    """Insert (id, row count, fingerprint) for each value of the first column of `query`.

    `query` runs on `origin`, and `table` is on `connection` to `target`. On SQLite, an id that does
    not have its column's type becomes NULL. A fingerprint is never negative.
    """
    rows: Iterator[Sequence[Any]]
    if origin.dialect.name == "sqlite":
        id_kind = _get_kind(query.selected_columns[0])
        rows = (
            (id if type(id) is id_kind else None, row_count, fingerprint)
            for id, row_count, fingerprint in _iter_sqlite_fingerprints(origin, query)
        )
    else:
        id, *values = query.subquery().c
        total = sa.func.abs(_sum_row_hashes(origin.dialect, values))
        fingerprint = sa.cast(sa.func.mod(total, _build_constant(DIGEST_MODULUS)), sa.BigInteger)
        grouped = sa.select(id, sa.func.count(), fingerprint.label("fingerprint")).group_by(id)
        if origin.dialect.name == "duckdb":
            return target.copy_rows(connection, sa.insert(table), origin, grouped)
        # Not streamed, since PostgreSQL never runs a cursor's query in parallel.
        rows = map(tuple, origin.execute(grouped))
    for chunk in batched(rows, CHUNK_ROWS, strict=False):
        target.insert_rows(connection, sa.insert(table), chunk)
    return None


def _sum_row_hashes(dialect: sa.Dialect, columns: Sequence[Expression]) -> Expression:
    """Build an aggregate that sums one hash for each row, in integers that cannot overflow."""
    row_hash = _ROW_HASH_BUILDERS[dialect.name](columns)
    return sa.func.sum(row_hash) + sa.func.count()  # a row of zeros may hash to 0


def build_duckdb_row_hash(columns: Sequence[Expression]) -> Expression:
    """Build a 64-bit hash of one row's `columns` for DuckDB."""
    arguments: list[Expression] = []
    for column in columns:
        kind, type_name = _get_kind(column), getattr(column.type, "name", "")
        if kind in (int, float, bool, date, datetime) and not type_name.endswith("HUGEINT"):
            arguments.append(column)
        elif kind is list and type_name.startswith(("FLOAT[", "DOUBLE[")):
            arguments += [column, sa.func.len(column)]  # hash() ignores leading zeros
        else:
            # hash() has only 256 values for texts that differ in their 8th and 16th bytes, and
            # confuses the two halves of a 128-bit value.
            arguments.append(sa.func.md5_number_lower(exact(column)))
    # Hashed twice, because hash(a, b) is nearly linear, and a swap could cancel out in a sum.
    return sa.func.hash(sa.func.hash(*arguments))


def _build_postgresql_row_hash(columns: Sequence[Expression]) -> Expression:
    """Build a 64-bit hash of one row's `columns` for PostgreSQL.

    Each value enters as the seed of a hash, because hashint8 folds its argument to 32 bits.
    """
    row_hash, zero = sa.cast(_build_constant(0), sa.BigInteger), _build_constant(0)
    for column in columns:
        value: Expression
        if _get_kind(column) is int:
            value = sa.cast(column, sa.BigInteger)
        elif _get_kind(column) is float:
            value = sa.func.hashfloat8extended(double(column), zero)
        else:
            value = sa.func.hashtextextended(sa.cast(column, sa.Text).collate("C"), zero)
        seed = row_hash.op("#")(sa.func.coalesce(value, _build_constant(_NULL_HASH)))
        row_hash = sa.cast(sa.func.hashint4extended(_build_constant(1), seed), sa.BigInteger)
    return row_hash


_NULL_HASH = 0x5851F42D4C957F2D  # arbitrary
_ROW_HASH_BUILDERS: dict[str, Callable[[Sequence[Expression]], Expression]] = {
    "duckdb": build_duckdb_row_hash,
    "postgresql": _build_postgresql_row_hash,
}


def _iter_sqlite_fingerprints(connection: sa.Connection, query: Query) -> Iterator[FingerprintRow]:
    """Serialize each group of rows in SQLite, which has no hash function, and hash it here.

    The hash depends on the order of the scan. Another order can only report a needless change.
    """
    id, *values = query.subquery().c
    serialized: Expression = sa.literal_column("''", sa.Text)
    for column in values:
        serialized += sa.func.json_group_array(_encode_sqlite_value(column), type_=sa.Text)
    key = exact(id) if isinstance(id.type, sa.String) else id
    grouped = sa.select(key, sa.func.count(), sa.cast(serialized, sa.LargeBinary)).group_by(key)
    with connection.execute(grouped) as result:
        for value, row_count, data in iter(result.cursor.fetchone, None):
            digest = sha256(b"%a %d %b" % (value, row_count, data)).digest()
            yield value, row_count, int.from_bytes(digest[:8]) % DIGEST_MODULUS


def _encode_sqlite_value(column: Expression) -> Expression:
    """Build a JSON value that identifies `column`. JSON may print a REAL with only 15 digits."""
    if _get_kind(column) in (int, str) and not isinstance(column.type, sa.String):
        return column
    if _get_kind(column) is not float:
        is_lossy = sa.func.typeof(column).in_(["real", "blob"])
        return sa.case((is_lossy, sa.func.quote(column)), else_=column)
    if column.name != "rating":
        return sa.func.quote(column)
    # Most ratings are whole quarters, and an integer is several times faster to print.
    quarters = column * _build_constant(4)
    whole_quarters = sa.cast(quarters, sa.Integer)
    return sa.case((whole_quarters == quarters, whole_quarters), else_=sa.func.quote(column))


def _get_kind(column: Expression) -> type | None:
    """Return the Python type of the values of `column`, or None if it is unknown."""
    if isinstance(column.type, ColumnType):
        return column.type.kind
    kinds = {sa.Integer: int, sa.Float: float, sa.String: str}
    return next((kind for base, kind in kinds.items() if isinstance(column.type, base)), None)


def _build_constant(value: int) -> Expression:
    return sa.literal_column(str(value))
