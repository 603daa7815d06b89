"""Type inference for SQLite's columns, each of which may hold values of any type."""

from statistics import mode
from typing import Any

import sqlalchemy as sa

from sqlsim.engines.base import select_all_columns
from sqlsim.query.types import ColumnType

SAMPLE_ROWS = 20  # rows sampled to infer the type of an undeclared column


class _LooseInteger(ColumnType):
    """An integer column, in which SQLite stores non-numeric text unchanged."""

    cache_ok = True

    def parse_id(self, id: object) -> Any:
        text = ColumnType(self.name, str).parse_id(id)
        is_number = ColumnType(self.name, float).parse_id(id) is not None
        return super().parse_id(id) if is_number else text

    def get_alternative_ids(self, id: object) -> list[Any]:
        value = self.parse_id(id)
        return [] if value is None else [str(value)]  # in a column that has no type


def describe_columns(
    connection: sa.Connection, relation: sa.FromClause, declared: dict[str, str]
) -> dict[str, ColumnType]:
    """Infer the column types from the `declared` type names and a sample of the rows."""
    with connection.execute(select_all_columns(relation).limit(0)) as result:
        names = list(result.keys())
    # Only the values' types are read, since a text may not be valid UTF-8.
    types = (sa.func.typeof(sa.column(sa.quoted_name(name, True))) for name in names)
    sample = connection.execute(sa.select(*types).select_from(relation).limit(SAMPLE_ROWS)).all()
    column_types = {}
    for index, name in enumerate(names):
        sampled_types = [row[index] for row in sample if row[index] != "null"]
        column_types[name] = _infer_column_type(declared.get(name, ""), mode(sampled_types or [""]))
    return column_types


def is_utf8_hex(hexadecimal: str) -> bool:
    data = bytes.fromhex(hexadecimal)
    return data.decode(errors="ignore").encode() == data


def _infer_column_type(declared: str, sampled_type: str) -> ColumnType:
    """Apply SQLite's affinity rules, and fall back on the most common `sampled_type`."""
    name = declared.upper()
    if "INT" in name:
        return _LooseInteger("BIGINT", int)
    if sampled_type == "blob":
        return ColumnType("BLOB", bytes)
    if any(keyword in name for keyword in ("CHAR", "CLOB", "TEXT")):
        return ColumnType("TEXT", str)
    if any(keyword in name for keyword in ("REAL", "FLOA", "DOUB")) or sampled_type == "real":
        return ColumnType("DOUBLE", float)
    return _LooseInteger("BIGINT", int) if sampled_type == "integer" else ColumnType("TEXT", str)
