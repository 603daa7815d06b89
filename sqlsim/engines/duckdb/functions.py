"""DuckDB's implementations of the portable functions."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from sqlsim.functions import (
    Expression,
    double,
    exact,
    if_indexed,
    is_present,
    json_field,
    kth_largest,
    rewrite,
    to_number,
    to_seconds,
)
from sqlsim.query.cte import MaterializeUnlessIndexed
from sqlsim.query.types import ColumnType

rewrite(kth_largest, "duckdb")(lambda value, k: sa.func.list_extract(sa.func.max(value, k), k))
compiles(MaterializeUnlessIndexed, "duckdb")(lambda *arguments, **options: "MATERIALIZED")
rewrite(exact, "duckdb")(lambda text: sa.cast(text, sa.Text).collate("binary"))
rewrite(if_indexed, "duckdb")(lambda condition: sa.true())
rewrite(to_number, "duckdb")(lambda value: sa.try_cast(value, sa.Double))
rewrite(json_field, "duckdb")(
    lambda template, array, index: sa.try_cast(array.op("->>")(index), template.type)
)


@rewrite(is_present, "duckdb")
def _build_is_present(id: Expression) -> Expression:
    is_nonempty = exact(id) != ""
    if isinstance(id.type, ColumnType):
        return is_nonempty if id.type.kind is str else id.is_not(None)
    # A SQL file does not know the column's type. DuckDB folds this test at planning time.
    return sa.case((sa.func.typeof(id) == "VARCHAR", is_nonempty), else_=id.is_not(None))


@rewrite(to_seconds, "duckdb")
def _build_to_seconds(time: Expression) -> Expression:
    if getattr(time.type, "kind", None) is str:
        # TIMESTAMP would drop an offset, and TIMESTAMPTZ would read bare text as local time.
        text = sa.func.regexp_replace(sa.func.nullif(sa.func.trim(time), ""), r" ([-+]\d)", r"\1")
        with_zone, without_zone = (
            sa.cast(text, ColumnType(name, datetime)) for name in ("TIMESTAMPTZ", "TIMESTAMP")
        )
        has_zone = sa.func.regexp_matches(time, r":\d\d[\d.:]* ?[-+A-Za-z]", type_=sa.Boolean)
        return double(
            sa.case((has_zone, sa.func.epoch(with_zone)), else_=sa.func.epoch(without_zone))
        )
    return double(sa.func.epoch(time))
