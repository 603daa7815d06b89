"""Reads dictionaries and tuples as a `RawTable`, and converts Python values to cells."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from datetime import date
from decimal import Decimal
from itertools import chain, islice
from numbers import Integral, Real
from typing import Any, cast

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import RawTable, fetch_sample, validate_column_count
from sqlsim.loading.values import MAX_EXACT_INTEGER
from sqlsim.query.types import DOUBLE_ARRAY, TEXT_ARRAY, ColumnType, is_missing_object
from sqlsim.sources.columns import infer_column_role

_MAX_EXPANDED_EXPONENT = 999  # bounds the length of a Decimal in positional notation


def read_python_data(workspace: Workspace, name: str, data: Any, options: LoadConfig) -> RawTable:
    """Read `{user: {item: rating}}`, `{column: values}`, or an iterable of tuples or dicts."""
    if isinstance(data, Mapping):
        if "label" in options.columns:
            return read_rows(workspace, name, ["id", "label"], data.items())
        if options.layout == "wide":
            return _read_vectors(workspace, name, data)
        if options.expected_columns or _is_column_mapping(data):
            return _read_columns(workspace, name, data)
        rows = [*_flatten_ratings(name, data)]
        raw_table = read_rows(workspace, name, ["user", "item", "rating"], rows)
        return replace(
            raw_table,
            describe_location=lambda index: f"user {rows[index][0]!r}, item {rows[index][1]!r}",
        )
    remaining_rows = iter(data)
    end = object()
    first_row: Any = next(remaining_rows, end)
    if first_row is end:
        header = ["id", "label"] if "label" in options.columns else ["user", "item", "rating"]
        return read_rows(workspace, name, header, [])
    if isinstance(first_row, Mapping):
        records = [first_row, *remaining_rows]
        if not all(isinstance(record, Mapping) for record in records):
            raise SqlsimError(f"Some rows of {name} are dicts and some are not. Use one kind.")
        keys = list(dict.fromkeys(chain.from_iterable(records)))
        cells = ([record.get(key) for key in keys] for record in records)
        return read_rows(workspace, name, [*map(str, keys)], cells, allows_collections=True)
    fields = getattr(first_row, "_fields", ())
    requested_names = {*options.explicit_columns.values(), *options.expected_columns}
    has_header = {"user", "item"} <= {*map(infer_column_role, fields)} or requested_names & {
        *fields
    }
    if has_header and "Index" in fields:  # added by itertuples(), and never the rating
        fields = ["" if field == "Index" else field for field in fields]
    return read_rows(
        workspace, name, list(fields) if has_header else None, chain([first_row], remaining_rows)
    )


def _is_column_mapping(data: Mapping[Any, Any]) -> bool:
    """Return whether the keys are column names, as from pandas' to_dict() or to_json()."""
    names = (key for key in islice(data, 100) if isinstance(key, str) and len(key) > 1)
    return {"user", "item"} <= {*map(infer_column_role, names)} and all(
        isinstance(column, Collection) and not isinstance(column, str) for column in data.values()
    )


def _read_columns(workspace: Workspace, name: str, data: Mapping[Any, Any]) -> RawTable:
    """Read `{column: values}`, where the values are a sequence or `{row: value}`."""
    for key, column in data.items():
        if isinstance(column, str | bytes) or not isinstance(column, Iterable):
            raise SqlsimError(
                f"In {name}, {key!r} is {column!r:.60}. Pass a list of values for each column, "
                "or a list of dicts."
            )
    columns = [
        column if isinstance(column, Mapping) else dict(enumerate(column))
        for column in data.values()
    ]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise SqlsimError(f"The columns of {name} have different rows. Use None for a blank.")
    rows = ([column[row] for column in columns] for row in columns[0])
    return read_rows(workspace, name, [*map(str, data)], rows, allows_collections=True)


def _read_vectors(workspace: Workspace, name: str, data: Mapping[Any, Any]) -> RawTable:
    """Read `{id: values}` as a matrix whose columns are numbered from 1."""
    if any(infer_column_role(str(key)) == "user" for key in islice(data, 1)):
        return _read_columns(workspace, name, data)
    rows: list[list[Any]] = []
    for id, vector in data.items():
        if isinstance(vector, str | bytes | Mapping | set) or not isinstance(vector, Iterable):
            hint = (
                "Leave out layout=." if isinstance(vector, Mapping) else "Pass a list of numbers."
            )
            raise SqlsimError(f"In {name}, {id!r} has {vector!r:.60} for its row. {hint}")
        rows.append([id, *vector])
        if len(rows[-1]) != len(rows[0]):
            raise SqlsimError(
                f"In {name}, {id!r} has {len(rows[-1]) - 1} values, and {rows[0][0]!r} has "
                f"{len(rows[0]) - 1}. Use None for a blank."
            )
    return read_rows(
        workspace, name, ["id", *map(str, range(1, len(rows[0]) if rows else 2))], rows
    )


def _flatten_ratings(name: str, data: Mapping[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield (user, item, rating) for each entry of `{user: {item: rating}}`."""
    for user, ratings in data.items():
        if not hasattr(ratings, "items"):
            hint = "For lists of items, pass layout='baskets'."
            if not isinstance(ratings, Iterable) or isinstance(ratings, str):
                hint = "For texts, pass layout='documents'." if isinstance(ratings, str) else ""
            elif all(isinstance(value, Real) for value in ratings):
                hint += " For a matrix's rows, pass layout='wide'."
            raise SqlsimError(
                f"In {name}, {user!r} has {ratings!r:.60} where {{item: rating}} should be. "
                f"{hint}".strip()
            )
        for item, rating in ratings.items():
            yield user, item, rating


def read_rows(
    workspace: Workspace,
    name: str,
    header: Sequence[str] | None,
    rows: Iterable[Any],
    allows_collections: bool = False,
) -> RawTable:
    """Copy `rows` into a table of text columns.

    With `allows_collections`, a cell may have any type, and collections become SQL lists.
    """
    remaining_rows = iter(rows)
    head = [] if header is not None else [next(remaining_rows)]
    width = len(header if header is not None else _validate_row(name, 1, head[0]))
    validate_column_count(name, width)
    if width < (1 if header else 2):
        raise SqlsimError(f"The rows of {name} are too short. Pass (user, item, rating) tuples.")
    text_columns: set[int] = set()
    types: dict[str, Any] = {f"c{index}": sa.Text for index in range(width)}
    list_columns: dict[int, list[Any]] = {}
    if allows_collections:
        remaining_rows = iter(rows := list(remaining_rows))
        for index, column in enumerate(zip(*rows, strict=True)):
            if any(map(is_list, column)):
                list_columns[index], types[f"c{index}"] = convert_lists(column)

    def iter_converted_rows() -> Iterator[list[Any]]:
        for row_number, row in enumerate(chain(head, remaining_rows), 1):
            cells = row if type(row) is tuple else _validate_row(name, row_number, row)
            if len(cells) != width:
                raise SqlsimError(
                    f"Row {row_number} of {name} has {len(cells)} values, and the first has "
                    f"{width}. Use None for a blank. For lists of items, pass layout='baskets'."
                )
            for index, cell in enumerate(cells):
                if isinstance(cell, str):
                    text_columns.add(index)
                elif isinstance(cell, bytes | tuple | list | set | dict) and not allows_collections:
                    raise SqlsimError(
                        f"Row {row_number} of {name} holds {cell!r:.60}. Use text or a number."
                    )
            if list_columns:
                yield [
                    list_columns[index][row_number - 1]
                    if index in list_columns
                    else to_cell_text(cell)
                    for index, cell in enumerate(cells)
                ]
            else:
                yield [*map(to_cell_text, cells)]

    columns = list(workspace.create_table("rows", types, iter_converted_rows()).c)
    return RawTable(
        name, columns, header, fetch_sample(workspace, columns), text_columns=text_columns
    )


def _validate_row(name: str, row_number: int, row: Any) -> list[Any]:
    """Return the cells of `row` as a list. Raise if it is not a sequence of cells."""
    if isinstance(row, str | bytes | Mapping | set) or not isinstance(row, Iterable):
        raise SqlsimError(f"Row {row_number} of {name} is {row!r:.60}. Pass (user, item, rating).")
    return list(row)


def is_list(cell: object) -> bool:
    """Return whether `cell` is a list, tuple, set or array."""
    return isinstance(cell, list | tuple | Set) or getattr(cell, "ndim", 0) > 0


def convert_lists(
    column: Collection[Any], *, wraps_text: bool = False
) -> tuple[list[Any], sa.types.TypeEngine[Any]]:
    """Convert the cells to lists of one element type, and return them with their SQL type.

    A scalar becomes a list of one element. A missing cell or element becomes None. A string may
    itself encode a list, so unless `wraps_text`, a column with strings becomes text, and its lists
    become JSON.
    """

    def get_elements(cell: Any) -> list[Any] | None:
        if not is_list(cell):
            return None if to_cell_text(cell) is None else [cell]
        if isinstance(cell, Set):  # the order of a set differs between processes
            return sorted(cell, key=str)
        return list(cell.tolist() if hasattr(cell, "tolist") else cell)

    def convert_elements(convert: Callable[[Any], object]) -> list[list[Any] | None]:
        return [cell and [*map(convert, cell)] for cell in lists]

    lists = [*map(get_elements, column)]
    if not wraps_text and any(isinstance(cell, str) for cell in column):
        texts = [
            format_json_list(elements or ()) if is_list(cell) else to_cell_text(cell)
            for cell, elements in zip(column, lists, strict=True)
        ]
        return texts, sa.Text()
    if {*map(type, chain.from_iterable(filter(None, lists)))} == {float}:
        return convert_elements(lambda value: value if value == value else None), DOUBLE_ARRAY
    non_missing = (
        value
        for value in chain.from_iterable(filter(None, lists))
        if to_cell_text(value) is not None
    )
    if all(isinstance(value, Integral) and abs(int(value)) < 2**63 for value in non_missing):
        integers = convert_elements(lambda value: to_cell_text(value) and int(value))
        return integers, ColumnType("BIGINT[]", list)
    return convert_elements(to_cell_text), TEXT_ARRAY


def format_json_list(elements: Iterable[object]) -> str:
    """Format `elements` as a JSON array of their cell texts."""
    return json.dumps([*map(to_cell_text, elements)], ensure_ascii=False)


def to_cell_text(value: object) -> str | None:
    """Convert `value` losslessly to its text in a file, or to None if it is missing."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_INTEGER:
        return str(int(value))
    if getattr(value, "ndim", 0):  # str() would abbreviate a long NumPy array
        return str(cast(Any, value).tolist())
    if type(value) is int:  # the usual case, which needs none of the checks below
        return str(value)
    if is_missing_object(value):
        return None
    if isinstance(value, Decimal) and abs(value.adjusted()) <= _MAX_EXPANDED_EXPONENT:
        return format(value, "f")  # str() would give 1E+2 for a normalized 100
    return value.isoformat() if isinstance(value, date) else str(value)
