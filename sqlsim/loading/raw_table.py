"""`RawTable`: any input as rows and columns in the private DuckDB workspace of a load."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import sqlalchemy as sa

from sqlsim.engines import DuckDB
from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.loading.options import MAX_COLUMNS, MAX_LINE_BYTES
from sqlsim.query.cte import Query

SAMPLE_ROWS = 200  # the rows from which a file's header and layout are detected


@dataclass(frozen=True)
class RawTable:
    """An input's unparsed cells. `columns` are SQL expressions, which are read lazily."""

    name: str
    columns: Sequence[Expression]
    header: Sequence[str] | None
    sample: Sequence[Sequence[str]]  # the first rows as text, with "" for a blank
    describe_location: Callable[[int], str] = lambda row: f"row {row + 1}"
    text_columns: Collection[int] = ()  # the columns whose type is text, even for "42"
    is_header_text: bool = False
    is_untyped_text: bool = False  # values are trimmed and Unicode-normalized
    separator: str | None = None
    has_ids: bool = True  # False if no column can hold a matrix's row ids
    index: Sequence[Expression] = ()  # the levels of a pandas index, numbered after `columns`

    @property
    def column_names(self) -> list[str]:
        """The names in the header, or the 1-based column numbers if there is no header."""
        return list(self.header or map(str, range(1, len(self.columns) + 1)))

    def get_sample_values(self, column_index: int) -> list[str]:
        """Return the non-blank cells of one column of `sample`."""
        return [
            row[column_index]
            for row in self.sample
            if column_index < len(row) and row[column_index]
        ]


def read_relation(
    workspace: Workspace, name: str, relation: sa.FromClause, **fields: Any
) -> RawTable:
    """Wrap a typed `relation` in a `RawTable`. `fields` override that table's fields."""
    types = workspace.backend.describe_columns(workspace.connection, relation)
    validate_column_count(name, len(types))
    typed_columns = (
        sa.column(sa.quoted_name(column_name, True), type_) for column_name, type_ in types.items()
    )
    columns = list(sa.select(*typed_columns).select_from(relation).subquery().c)
    text_columns = {
        column_index
        for column_index, column in enumerate(columns)
        if get_python_type(column) is str
    }
    fields = {"header": list(types), "text_columns": text_columns, **fields}
    return RawTable(name, columns, sample=fetch_sample(workspace, columns), **fields)


def store_rows(workspace: Workspace, query: Query) -> sa.Table:
    """Insert the rows of `query` into a new table, whose rowid follows their order.

    Unlike in CREATE TABLE AS, the parameters of `query` stay bound.
    """
    table = workspace.create_table(
        "rows", {column.name: column.type for column in query.selected_columns}
    )
    workspace.insert_from(table, query)
    return table


def fetch_sample(workspace: Workspace, columns: Sequence[Expression]) -> list[list[str]]:
    """Fetch the first `SAMPLE_ROWS` rows as trimmed text, with "" for NULL."""
    query = sa.select(*(sa.cast(column, sa.Text).label(None) for column in columns))
    return [
        [(cell or "").strip() for cell in row]
        for row in workspace.fetch_rows(query.limit(SAMPLE_ROWS))
    ]


def build_reader_call(function: str, path: Path, **options: object) -> Any:
    """Build a call of the DuckDB table function `function` on `path`, with globs escaped."""
    arguments = (sa.column(name).op(":=")(sa.literal(value)) for name, value in options.items())
    return getattr(sa.func, function)(re.sub(r"([*?\[])", r"[\1]", str(path)), *arguments)


def get_python_type(column: Expression) -> type:
    """Return the Python type of the values of `column`."""
    return getattr(column.type, "kind", None) or column.type.python_type


def validate_column_count(name: str, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise SqlsimError(
            f"{name} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Transpose it, or save it with one rating in each row."
        )


# Maps a regex for an error of DuckDB's readers to the cause that the user is told.
_CAUSE_BY_PATTERN = {
    "Expected Number of Columns": (
        "this line has more cells than the first. Put quotes around a value that holds the "
        "separator"
    ),
    "unterminated quote|state machine": (
        'a quote is left open. Close it, and write a quote inside a quoted value as ""'
    ),
    "Maximum line size": f"this line is longer than the limit of {MAX_LINE_BYTES:,} bytes",
}


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert a failure to read the input `name` to a `SqlsimError` that names the cause."""
    try:
        yield
    except (sa.exc.DBAPIError, *DuckDB.driver_errors) as error:
        driver_error = getattr(error, "orig", error)
        if isinstance(driver_error, duckdb.OutOfMemoryException):
            raise
        message = str(driver_error)
        line_match = re.search(r"CSV Error on Line: (\d+)", message)
        reason = re.sub(r"""^[\w ]*Error: |( in file)? ["'][^"']*input_\d+["']""", "", message)
        causes = (
            cause for pattern, cause in _CAUSE_BY_PATTERN.items() if re.search(pattern, message)
        )
        cause = next(causes, reason.partition("\n")[0].rstrip(". "))
        location = f"{name}, line {line_match[1]}" if line_match else name
        raise SqlsimError(f"Cannot read {location}: {cause}.") from error
    except RecursionError as error:
        raise SqlsimError(f"Cannot read {name}: its values are nested too deeply.") from error
    except UnicodeEncodeError as error:
        raise SqlsimError(f"{name} holds {error.object[:80]!r}, which is not Unicode.") from error
