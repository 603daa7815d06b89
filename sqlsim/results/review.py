"""The results that can show the compared rows side by side, and export them for review."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, overload

from sqlsim.errors import SqlsimError
from sqlsim.results.columns import DataType, get_id_type, resolve_type
from sqlsim.results.result import FilePath, Result


class Exporter(Protocol):
    def export(self, path: FilePath, *, overwrite: bool) -> None: ...


class ReviewableResult[Row: tuple[Any, ...]](Result[Row]):
    """The result of `match`, `groups`, `link` or `deduplicate` on records.

    The columns that `columns=` adds stay out of the tuples, and appear in tables and frames.
    """

    _exporter: Exporter | None = None
    _detail_columns: Mapping[str, Sequence[Any]] = frozendict()
    _detail_types: Mapping[str, object] = frozendict()  # an annotation for each detail column

    def export(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write both rows of each pair side by side, to an .xlsx, .csv or .parquet file.

        A workbook has the least certain pair first. Its `verdict` column is for `labels=`.
        Replacing any file but an export, or one whose verdicts would be lost, needs `overwrite`.
        """
        if self._exporter is None:
            raise SqlsimError("This result has no access to its records. Export the original.")
        self._exporter.export(path, overwrite=overwrite)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Result[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Result[Row]:
        if not isinstance(index, slice):
            return self._rows[index]
        part = ReviewableResult(self.row_type, self._rows[index], self._id_fields)
        part._detail_columns = {name: cells[index] for name, cells in self._detail_columns.items()}
        part._detail_types = self._detail_types
        return part

    def to_dict(self) -> dict[str, list[Any]]:
        if not self._detail_columns:
            return super().to_dict()
        columns = {name: [row[index] for row in self] for index, name in enumerate(self.fields)}
        return columns | {name: list(cells) for name, cells in self._detail_columns.items()}

    def _resolve_schema(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, DataType]:
        id_type = get_id_type(self._id_fields.get("id"))
        row_columns = {name: columns[name] for name in columns if name not in self._detail_types}
        return super()._resolve_schema(row_columns) | {
            name: resolve_type(annotation, columns[name], id_type)
            for name, annotation in self._detail_types.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the references to databases, which cannot be pickled."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_exporter", "_run")
        }
