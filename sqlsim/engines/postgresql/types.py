"""PostgreSQL's column types, and its implementations of the portable functions."""

from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from sqlsim import functions
from sqlsim.engines.base import select_all_columns
from sqlsim.functions import Expression, absolute, double, ln, rewrite
from sqlsim.query.types import ColumnType

DUCKDB_MAX_PRECISION = 38
MAX_LOGARITHM = 708  # of a double, in either direction
NUMBER_PATTERN = r"^\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[12]?[0-9]{1,2})?\s*$"

# The private DuckDB holds copies of these columns, so it must know the same names.
_TYPES: dict[str, tuple[str, type]] = {
    "float4": ("REAL", float),
    "float8": ("DOUBLE PRECISION", float),
    "bool": ("BOOLEAN", bool),
    "bytea": ("BYTEA", bytes),
    "uuid": ("UUID", UUID),
    "date": ("DATE", date),
    "timestamp": ("TIMESTAMP WITHOUT TIME ZONE", datetime),
    "timestamptz": ("TIMESTAMP WITH TIME ZONE", datetime),
}
_INTEGER_BITS = {"SMALLINT": 16, "INTEGER": 32, "BIGINT": 64}
_INTEGERS = {f"int{bits // 8}": name for name, bits in _INTEGER_BITS.items()}


class _Integer(ColumnType):
    cache_ok = True

    def can_store_integer(self, integer: int) -> bool:
        limit = 1 << (_INTEGER_BITS[self.name] - 1)
        return -limit <= integer < limit


class _Text(ColumnType):
    cache_ok = True

    def __init__(self, name: str, kind: type, encoding: str) -> None:
        super().__init__(name, kind)
        self.encoding = encoding

    def parse_id(self, id: object) -> Any:
        text = str(id)
        is_encodable = text.encode(self.encoding, "ignore").decode(self.encoding) == text
        return super().parse_id(id) if is_encodable and "\0" not in text else None


class _LooseText(_Text):
    """Text with its own equality: citext, char(n), an enum, a nondeterministic collation."""

    cache_ok = True


class WideNumeric(ColumnType):
    """A NUMERIC that may exceed DuckDB's precision. A snapshot can hold only its integer values."""

    cache_ok = True


@compiles(WideNumeric, "duckdb")
def _compile_wide_numeric(type_: WideNumeric, compiler: object, **options: Any) -> str:
    return f"DECIMAL({DUCKDB_MAX_PRECISION}, 0)"


def describe_columns(
    connection: sa.Connection, relation: sa.FromClause, encoding: str
) -> dict[str, ColumnType]:
    """Fetch the column types of `relation`, and detect nondeterministic collations."""
    empty = select_all_columns(relation).limit(0)
    with connection.execute(empty) as result:
        columns: Any = result.cursor.description
    catalog = sa.table("pg_type", *map(sa.column, ("oid", "typname", "typcategory")))
    query = sa.select(catalog).where(catalog.c.oid.in_({column.type_code for column in columns}))
    names = {oid: (name, category) for oid, name, category in connection.execute(query)}
    types = {
        column.name: _parse_column_type(column, encoding, *names[column.type_code])
        for column in columns
    }
    text_columns = [name for name, type_ in types.items() if type(type_) is _Text]
    if text_columns:
        # The outer join yields one row to inspect, without reading the relation.
        row = sa.select(sa.literal(1)).subquery().outerjoin(empty.subquery(), sa.true())
        collation_query = sa.select(*map(_build_is_deterministic, text_columns)).select_from(row)
        for name, is_deterministic in zip(
            text_columns, connection.execute(collation_query).one(), strict=True
        ):
            if not is_deterministic:
                types[name] = _LooseText("TEXT", str, encoding)
    return types


def _build_is_deterministic(column: str) -> Expression:
    """Build a subquery that tests whether the collation of `column` is deterministic."""
    collations = sa.table("pg_collation", sa.column("oid"), sa.column("collisdeterministic"))
    name = sa.func.pg_collation_for(sa.column(sa.quoted_name(column, True)))
    is_match = collations.c.oid == sa.func.to_regcollation(name)
    return sa.select(collations.c.collisdeterministic).where(is_match).scalar_subquery()


def _parse_column_type(column: Any, encoding: str, name: str, category: str) -> ColumnType:
    if name in _INTEGERS:
        return _Integer(_INTEGERS[name], int)
    if name == "numeric":
        if column.precision and 0 <= column.scale <= column.precision <= DUCKDB_MAX_PRECISION:
            return ColumnType(f"NUMERIC({column.precision}, {column.scale})", Decimal)
        return WideNumeric("NUMERIC", Decimal)
    if category in ("S", "E"):  # strings and enums
        return (_Text if name in ("text", "varchar") else _LooseText)("TEXT", str, encoding)
    return ColumnType(*_TYPES.get(name, (name, list if category == "A" else object)))


def _is_text(value: Expression) -> bool:
    return isinstance(value.type, sa.String) or getattr(value.type, "kind", None) is str


def _collate_by_code_point(text: Expression) -> Expression:
    return sa.cast(text, sa.Text).collate("C")


@rewrite(functions.exact, "postgresql")
def _build_exact(text: Expression) -> Expression:
    """Make `text` compare by code point if its type or collation would not."""
    # Collate only where needed, since a different collation disables the column's indexes.
    return _collate_by_code_point(text) if isinstance(text.type, _LooseText) else text


@rewrite(functions.bytewise, "postgresql")
def _build_bytewise(key: Expression) -> Expression:
    """Build a sort key that orders a text `key` by its UTF-8 bytes, whatever its collation."""
    # Its bytes may sort differently from UTF-8.
    if getattr(key.type, "encoding", "utf-8") != "utf-8":
        return sa.func.convert_to(key, sa.literal_column("'UTF8'"))
    return _collate_by_code_point(key) if _is_text(key) else key


@rewrite(functions.product, "postgresql")
def _build_product(left: Expression, right: Expression) -> Expression:
    """Multiply, and return 0 where PostgreSQL would raise an underflow error."""
    logarithm = ln(sa.func.nullif(absolute(left), 0)) + ln(sa.func.nullif(absolute(right), 0))
    return sa.case((logarithm < -MAX_LOGARITHM, double(0)), else_=left * right)


@rewrite(functions.power, "postgresql")
def _build_power(base: Expression, exponent: Expression) -> Expression:
    # PostgreSQL raises where the other engines give 0 or infinity.
    logarithm = ln(sa.func.nullif(absolute(double(base)), 0)) * double(exponent)
    return sa.case(
        (logarithm < -MAX_LOGARITHM, double(0)),
        (logarithm > MAX_LOGARITHM, double(sa.literal("Infinity"))),
        else_=sa.func.power(double(base), double(exponent)),
    )


@rewrite(functions.to_number, "postgresql")
def _build_to_number(value: Expression) -> Expression:
    text = _collate_by_code_point(value)
    return sa.case((text.regexp_match(NUMBER_PATTERN), double(text)))


@rewrite(functions.to_seconds, "postgresql")
def _build_to_seconds(time: Expression) -> Expression:
    if _is_text(time):
        time = sa.cast(time, sa.DateTime(timezone=True))
    return double(sa.extract("epoch", time))


@rewrite(functions.fail, "postgresql")
def _build_failure(message: Expression) -> Expression:
    # Plain SQL cannot raise, but a failed cast quotes its text in the error.
    return sa.cast(sa.cast(message, sa.Integer), sa.Text)


@rewrite(functions.list_text, "postgresql")
def _build_list_text(values: Expression) -> Expression:
    return sa.cast(sa.func.to_json(values), sa.Text)


@rewrite(functions.json_items, "postgresql")
def _build_json_items(data: Expression) -> Expression:
    return sa.func.json_array_elements(sa.cast(data, sa.JSON))


@rewrite(functions.json_field, "postgresql")
def _build_json_field(template: Expression, array: Expression, index: Expression) -> Expression:
    # A cast to the column's own scale would round 1.5 to the id 2.
    is_decimal = getattr(template.type, "kind", None) is Decimal
    return sa.cast(array.op("->>")(index), sa.Numeric() if is_decimal else template.type)
