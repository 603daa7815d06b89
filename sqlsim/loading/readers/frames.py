"""Reads data frames and arrays. A frame library is imported only if the caller uses it."""

from dataclasses import replace
from datetime import date
from typing import Any
from uuid import UUID

import sqlalchemy as sa
lazy import pandas as pd
lazy import polars as pl

from sqlsim.engines.base import get_driver_connection
from sqlsim.engines.duckdb.settings import use_settings
from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import RawTable, read_relation, validate_column_count
from sqlsim.loading.readers.memory import convert_lists, is_list, to_cell_text
from sqlsim.sources.columns import infer_column_role


def is_frame(data: object) -> bool:
    """Return whether `data` is a pandas, Polars or Arrow frame, or a SciPy sparse matrix."""
    return any(
        hasattr(data, attribute) for attribute in ("iloc", "tocoo", "__arrow_c_stream__", "collect")
    )


def is_array(data: Any) -> bool:
    """Return whether `data` is a two-dimensional NumPy array of numbers."""
    return not is_frame(data) and getattr(data, "ndim", 0) == 2 and data.dtype.kind in "biuf"


def read_array(workspace: Workspace, name: str, array: Any, options: LoadConfig) -> RawTable:
    """Copy a two-dimensional NumPy array into `workspace`, as a table without a header."""
    if options.layout is None and not options.explicit_columns:
        raise SqlsimError(
            "An array could be a matrix of ratings, or rows of (user, item, rating). "
            "Pass layout='wide' for a matrix, or layout='long' for such rows."
        )
    row_count, column_count = array.shape
    validate_column_count(name, column_count)
    # A masked cell becomes NaN.
    array = (
        array.astype(float).filled(float("nan")) if hasattr(array, "mask") else array.__array__()
    )
    # DuckDB reads neither half precision nor the other byte order.
    dtype = float if array.dtype.char in "eg" else array.dtype.newbyteorder("=")
    columns = {f"c{index}": array[:, index].astype(dtype) for index in range(column_count)}
    if not (row_count and column_count):
        raise SqlsimError("The array is empty.")
    return copy_frame(workspace, name, columns, header=None, has_ids=False)


class _ArrowStream:
    """Exposes only a frame's Arrow C stream, which DuckDB reads without pyarrow."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._frame.__arrow_c_stream__()


def read_frame(workspace: Workspace, frame: Any, options: LoadConfig) -> RawTable:
    """Copy anything that satisfies `is_frame` into `workspace`."""
    if hasattr(frame, "tocoo"):
        cells = frame.tocsr().tocoo()  # CSR sums duplicate entries
        columns = {"user": cells.row, "item": cells.col, "rating": cells.data.astype(float)}
        return copy_frame(workspace, "the matrix", columns)
    if hasattr(frame, "iloc"):
        return _read_pandas_frame(workspace, frame, options)
    if hasattr(frame, "collect"):
        frame = frame.collect()
    if hasattr(frame, "get_columns") and isinstance(frame, pl.DataFrame):
        series = [_convert_polars_column(column, options) for column in frame.get_columns()]
        frame = _ArrowStream(pl.DataFrame(series))
    return copy_frame(workspace, "the frame", frame)


def _convert_polars_column(column: pl.Series, options: LoadConfig) -> pl.Series:
    """Cast the dtypes that DuckDB cannot read from the Arrow stream of Polars."""

    def convert_dtype(dtype: Any) -> Any:
        if isinstance(dtype, pl.List | pl.Array):
            inner = convert_dtype(dtype.inner)
            return dtype if inner == dtype.inner else pl.List(inner)
        if isinstance(dtype, pl.Struct):
            return pl.Struct({field.name: convert_dtype(field.dtype) for field in dtype.fields})
        if dtype == pl.Float16:
            return pl.Float32
        return pl.String if dtype in (pl.Null, pl.Int128, pl.UInt128) else dtype

    if column.dtype != pl.Object:
        return column.cast(convert_dtype(column.dtype))
    if any(map(is_list, column)):
        return pl.Series(column.name, _convert_list_cells(column, options))
    return pl.Series(column.name, [*map(to_cell_text, column)], pl.String)


def copy_frame(workspace: Workspace, name: str, frame: Any, **fields: Any) -> RawTable:
    """Copy an object that DuckDB can register into a table. `fields` go to `RawTable`."""
    view = workspace.generate_name("input")
    connection = get_driver_connection(workspace.connection).raw
    try:
        connection.register(view, frame)
    except Exception as error:  # each library raises its own types
        raise SqlsimError(f"Cannot read {name}: {error}") from error
    # Copy the rows, since an Arrow stream can be read only once.
    copy = (
        sa.select(sa.literal_column("*"))
        .select_from(sa.table(view))
        .into(workspace.generate_name("input"))
    )
    workspace.connection.execute(copy)
    return read_relation(workspace, name, sa.table(copy.table.name), **fields)


def _read_pandas_frame(workspace: Workspace, frame: Any, options: LoadConfig) -> RawTable:
    """Copy a pandas frame or series, with index levels that hold ids as ordinary columns."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    while frame.columns.nlevels > 1 and frame.columns.get_level_values(0).nunique() == 1:
        frame = frame.droplevel(0, axis=1)  # pivot() adds a level with the values' name
    labels = list(frame.columns)
    validate_column_count("the frame", len(labels))
    # Only records, which have `expected_columns`, use the index.
    levels = range(frame.index.nlevels if options.expected_columns else 0)
    index_levels = [frame.index.get_level_values(level).to_series() for level in levels]
    named_levels = [name for name in frame.index.names if name is not None and name not in labels]
    if named_levels:
        frame = frame.reset_index(named_levels)
    elif not options.explicit_columns and _has_ids_in_index(frame, options):
        frame = frame.rename_axis("").reset_index()
    header = [to_cell_text(label) or "" for label in frame.columns]
    data_columns = [column for _, column in frame.items()]
    columns = [column.reset_index(drop=True) for column in (*data_columns, *index_levels)]
    converted = {
        f"c{index}": _convert_column(column, options) for index, column in enumerate(columns)
    }
    # By default DuckDB infers the type of an object column from 1,000 of its rows.
    connection = get_driver_connection(workspace.connection).raw
    with use_settings(connection, "GLOBAL", {"pandas_analyze_sample": 2**62}):
        raw_table = copy_frame(workspace, "the frame", pd.DataFrame(converted, copy=False))
    return replace(
        raw_table,
        columns=raw_table.columns[: len(header)],
        index=raw_table.columns[len(header) :],
        header=header,
        is_header_text=all(isinstance(label, str) for label in labels),
        text_columns={
            index
            for index in raw_table.text_columns
            if any(isinstance(value, str) for value in columns[index])
        },
    )


def _convert_column(column: Any, options: LoadConfig) -> Any:
    """Convert a pandas column to a dtype that DuckDB reads without loss, or else to text."""
    dtype, text_dtype = column.dtype, pd.StringDtype("python")
    if isinstance(dtype, pd.SparseDtype):
        return _convert_column(column.sparse.to_dense(), options)
    if isinstance(dtype, pd.CategoricalDtype):
        if dtype.categories.inferred_type in ("string", "integer") and len(dtype.categories):
            return column
    elif dtype.kind == "f":
        return column if dtype.itemsize in (4, 8) else column.astype(float)
    elif dtype.kind in "biuMm" or isinstance(dtype, pd.StringDtype | pd.ArrowDtype):
        return column
    column = column.astype(object)
    non_null = column.dropna()
    types = {*map(type, non_null)}
    if types <= {str}:
        return column.astype(text_dtype)
    if types in ({bool}, {float}, {date}, {UUID}):
        return column.where(column.notna(), None)
    if any(map(is_list, non_null)):
        dtypes = {getattr(cell, "dtype", None) for cell in non_null}
        if len(dtypes) == 1 and str(*dtypes) in ("float32", "float64"):  # embeddings
            return column
        return pd.Series(_convert_list_cells(column, options), dtype=object)
    if types == {int} and -(2**63) <= non_null.min() <= non_null.max() < 2**63:
        return column.astype("Int64")
    return pd.Series([*map(to_cell_text, column)], dtype=text_dtype)


def _convert_list_cells(column: Any, options: LoadConfig) -> list[Any]:
    """Apply `convert_lists` to an object column. Among baskets, a string is a single item."""
    cells, _ = convert_lists(column, wraps_text=options.layout == "baskets")
    return cells


def _has_ids_in_index(frame: Any, options: LoadConfig) -> bool:
    """Return whether the unnamed index of a matrix or of baskets holds the row ids.

    Baskets with a default index are numbered from 1, as in a file.
    """
    if options.layout not in ("wide", "baskets"):
        return False
    if type(frame.index).__name__ != "RangeIndex" or frame.empty:
        return True
    if options.layout == "baskets" or all(dtype.kind == "b" for dtype in frame.dtypes):
        return False
    return not (frame.dtypes.iloc[0].kind in "OM" or infer_column_role(str(frame.columns[0])))
