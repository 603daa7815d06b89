"""Converts typed columns to pandas, Polars and PyArrow, without changing any value."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import accumulate, pairwise
from typing import Any

from sqlsim.errors import import_optional
from sqlsim.results.columns import DataType

type Columns = Mapping[str, Sequence[Any]]
type Schema = Mapping[str, DataType]

MAX_DECIMAL_DIGITS = 38  # of the 128-bit decimal that Arrow, Polars and Parquet share

# (without NULL, with NULL). NumPy's integers have no NULL, and a float would round long ids.
_PANDAS_TYPES = {
    "bool": ("bool", "boolean"),
    "int64": ("int64", "Int64"),
    "uint64": ("uint64", "UInt64"),
    "float": ("float64",) * 2,
    "text": ("str",) * 2,
    "timestamp": ("datetime64[us]",) * 2,
    "timestamptz": ("datetime64[us, UTC]",) * 2,
}


def build_pandas_frame(columns: Columns, schema: Schema) -> Any:
    pandas = import_optional("pandas", "to_pandas()")
    series = {}
    for name, data_type in schema.items():
        dtypes = _PANDAS_TYPES.get(data_type.name, ("object",) * 2)
        series[name] = pandas.Series(columns[name], dtype=dtypes[data_type.is_nullable])
    return pandas.DataFrame(series)


def build_polars_frame(columns: Columns, schema: Schema) -> Any:
    polars = import_optional("polars", "to_polars()")
    dtypes = {
        "bool": polars.Boolean,
        "int64": polars.Int64,
        "uint64": polars.UInt64,
        "float": polars.Float64,
        "text": polars.String,
        "date": polars.Date,
        "timestamp": polars.Datetime("us"),
        "timestamptz": polars.Datetime("us", "UTC"),
    }

    def build_series(name: str, values: Sequence[Any], data_type: DataType) -> Any:
        if data_type.name == "rows":
            fields = (
                build_series(field, _flatten_field(values, field), field_type)
                for field, field_type in data_type.fields
            )
            structs = polars.DataFrame([*fields]).to_struct()
            lists = [structs[start:end] for start, end in pairwise(_get_offsets(values))]
            return polars.Series(name, lists, polars.List(structs.dtype))
        if (decimals := _to_decimals(values, data_type)) is not None:
            return polars.Series(
                name, decimals, polars.Decimal(MAX_DECIMAL_DIGITS, data_type.scale)
            )
        if data_type.name in dtypes:
            return polars.Series(name, values, dtypes[data_type.name])
        return polars.Series(name, _to_text(values), polars.String)

    return polars.DataFrame([build_series(name, columns[name], schema[name]) for name in schema])


def build_arrow_table(columns: Columns, schema: Schema) -> Any:
    pyarrow = import_optional("pyarrow", "to_arrow()")
    dtypes = {
        "bool": pyarrow.bool_(),
        "int64": pyarrow.int64(),
        "uint64": pyarrow.uint64(),
        "float": pyarrow.float64(),
        "text": pyarrow.string(),
        "uuid": pyarrow.uuid(),
        "date": pyarrow.date32(),
        "timestamp": pyarrow.timestamp("us"),
        "timestamptz": pyarrow.timestamp("us", "UTC"),
    }

    def build_array(values: Sequence[Any], data_type: DataType) -> Any:
        if data_type.name == "rows":
            fields = {
                field: build_array(_flatten_field(values, field), field_type)
                for field, field_type in data_type.fields
            }
            structs = pyarrow.StructArray.from_arrays([*fields.values()], [*fields])
            return pyarrow.ListArray.from_arrays(_get_offsets(values), structs)
        if (decimals := _to_decimals(values, data_type)) is not None:
            return pyarrow.array(decimals, pyarrow.decimal128(MAX_DECIMAL_DIGITS, data_type.scale))
        if data_type.name in dtypes:
            return pyarrow.array(values, dtypes[data_type.name])
        return pyarrow.array(_to_text(values), pyarrow.string())

    return pyarrow.table({name: build_array(columns[name], schema[name]) for name in schema})


def _to_decimals(values: Sequence[Any], data_type: DataType) -> list[Decimal | None] | None:
    """Convert a decimal or wide integer column to `Decimal` values.

    Return None for any other column, and if a value exceeds `MAX_DECIMAL_DIGITS`.
    """
    if data_type.name not in ("bigint", "decimal"):
        return None
    decimals = [None if value is None else Decimal(value) for value in values]
    digit_count = max([0, *(value.adjusted() + 1 for value in decimals if value)])
    return decimals if digit_count + data_type.scale <= MAX_DECIMAL_DIGITS else None


def _to_text(values: Sequence[Any]) -> list[str | None]:
    """Convert `values` to strings, for a type that the library cannot represent exactly."""
    return [None if value is None else str(value) for value in values]


def _flatten_field(cells: Sequence[Any], name: str) -> list[Any]:
    """Return the field `name` of every nested row in `cells`, as one list."""
    return [getattr(row, name) for cell in cells for row in cell]


def _get_offsets(cells: Sequence[Any]) -> list[int]:
    """Return the start of each cell's nested rows in the flattened list, and the total."""
    return [*accumulate(map(len, cells), initial=0)]
