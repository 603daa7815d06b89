"""`Result`: a sequence of named tuples that prints as a table and converts to data frames."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_type_hints, overload

from sqlsim.results import display, frames
from sqlsim.results.columns import (
    DataType,
    get_id_type,
    has_label_column,
    is_id_field,
    resolve_type,
)

type Labels = Mapping[str, Mapping[Any, str]]  # by id field; an `IdLabels` also types the field
type FilePath = str | os.PathLike[str]


def get_label_column_name(field: str) -> str:
    return "label" if field == "id" else f"{field.removesuffix('_id')}_label"


class Result[Row: tuple[Any, ...]](Sequence[Row]):
    """Rows as named tuples. Labels stay out of the tuples and appear in tables and frames."""

    def __init__(
        self, row_type: type[Row], rows: Iterable[Sequence[Any]], labels: Labels | None = None
    ) -> None:
        self.row_type = row_type
        self._id_fields = labels or {}
        self.labels = {name: ids for name, ids in self._id_fields.items() if has_label_column(ids)}
        self._rows: Sequence[Row] = [tuple.__new__(row_type, row) for row in rows]

    @property
    def fields(self) -> tuple[str, ...]:
        return self.row_type._fields  # type: ignore[attr-defined,no-any-return]

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Result[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Result[Row]:
        if isinstance(index, slice):
            return Result(self.row_type, self._rows[index], self._id_fields)
        return self._rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns by name. An id column is followed by its labels, if any exist."""
        columns: dict[str, list[Any]] = {}
        for index, field in enumerate(self.fields):
            columns[field] = [row[index] for row in self._rows]
            if field in self.labels:
                columns[get_label_column_name(field)] = [
                    self.labels[field].get(id) for id in columns[field]
                ]
        return columns

    def to_pandas(self) -> Any:
        """Return `to_dict()` as a pandas DataFrame. Optional integers have a nullable type."""
        columns = self.to_dict()
        return frames.build_pandas_frame(columns, self._resolve_schema(columns))

    def to_polars(self) -> Any:
        """Return `to_dict()` as a Polars DataFrame. UUIDs and ids of mixed types become text."""
        columns = self.to_dict()
        return frames.build_polars_frame(columns, self._resolve_schema(columns))

    def to_arrow(self) -> Any:
        """Return `to_dict()` as a PyArrow Table. Ids of mixed types become text."""
        columns = self.to_dict()
        return frames.build_arrow_table(columns, self._resolve_schema(columns))

    def _resolve_schema(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, DataType]:
        """Return each column's type. A column that is not a row field (a label) is text."""
        annotations = get_type_hints(self.row_type)
        return {
            name: resolve_type(
                annotations.get(name, str | None), values, get_id_type(self._id_fields.get(name))
            )
            for name, values in columns.items()
        }

    def to_text_table(self) -> display.TextTable:
        """Return the header, rows and notes to display."""
        columns = self.to_dict()
        for name, annotation in get_type_hints(self.row_type).items():
            if is_id_field(annotation):  # a float id must not be rounded as a score is
                columns[name] = [repr(id) if type(id) is float else id for id in columns[name]]
        return display.TextTable(list(columns), list(zip(*columns.values(), strict=True)))

    def __repr__(self) -> str:
        return display.format_text(self.to_text_table().truncate_rows())

    def _repr_html_(self) -> str:
        return display.format_html(self.to_text_table().truncate_rows())
