"""Reads each file format as a `RawTable`."""

import csv
import io
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa
lazy from python_calamine import CalamineError, CalamineWorkbook, CellError

from sqlsim.errors import SqlsimError, import_optional, validate_choice
from sqlsim.execution.workspace import Workspace
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import (
    RawTable,
    build_reader_call,
    fetch_sample,
    read_relation,
    validate_column_count,
)
from sqlsim.loading.readers import delimited, frames, memory
from sqlsim.loading.readers.files import ChunkReader, InputFile, list_archive_members
from sqlsim.loading.readers.headers import MAX_PREAMBLE_ROWS, has_names, infer_header_roles

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_ITEM_LINE = re.compile(r"(?m)^ *(\d+): *$")  # precedes an item's ratings in the Netflix Prize


def read_file(workspace: Workspace, file: InputFile, options: LoadConfig) -> RawTable:
    """Read `file` in its format, and add the columns of its Hive partition directories."""
    raw_table = _read_content(workspace, file, options)
    return raw_table if raw_table.header is None else _add_partition_columns(raw_table, file)


def _read_content(workspace: Workspace, file: InputFile, options: LoadConfig) -> RawTable:
    """Detect the format of `file` from its extension and first chunk, and read it."""
    if file.suffix == ".npy":
        return _read_numpy_file(workspace, file, options)
    if file.is_parquet:
        relation = build_reader_call(
            "read_parquet", _get_local_path(workspace, file), hive_partitioning=False
        )
        return read_relation(workspace, file.name, relation)
    file, options = convert_workbook_to_csv(workspace, file, options)
    with file.open_text(options.encoding) as read_chunk:
        first_chunk = read_chunk().removeprefix("\ufeff")
        read_from_start = delimited.push_back_chunk(first_chunk, read_chunk)
        if file.suffix in JSON_SUFFIXES or _JSON_START.match(first_chunk):
            return _read_json(workspace, file, read_from_start, options)
        if first_chunk.lstrip()[:14].lower() == "%%matrixmarket":
            return _read_matrix_market(workspace, file.name, first_chunk.lstrip(), read_chunk)
        if _ITEM_LINE.match(first_chunk.lstrip()):
            read_from_start, options = (
                _convert_netflix_format(first_chunk, read_from_start),
                replace(options, separator=","),
            )
        return delimited.read_delimited_text(workspace, file.name, read_from_start, options)


def _get_local_path(workspace: Workspace, file: InputFile) -> Path:
    """Return a path to the uncompressed bytes of `file`, which may be a temporary copy."""
    if isinstance(file.source, Path) and not (file.member or file.compression_suffix):
        return file.source.absolute()
    path = workspace.directory / f"{workspace.generate_name('input')}{file.suffix}"
    with file.open_binary() as content, path.open("wb") as copy:
        shutil.copyfileobj(content, copy)
    return path


def _read_numpy_file(workspace: Workspace, file: InputFile, options: LoadConfig) -> RawTable:
    numpy = import_optional("numpy", "A .npy file")
    try:
        # Memory-mapped, so that a corrupt header cannot make NumPy allocate its declared size.
        array = numpy.lib.format.open_memmap(_get_local_path(workspace, file), mode="r")
    except (ValueError, OSError) as error:
        raise SqlsimError(f"Cannot read {file.name} as a NumPy array: {error}") from error
    if not frames.is_array(array):
        raise SqlsimError(
            f"{file.name} has shape {array.shape} and dtype {array.dtype}. "
            "Save a two-dimensional array of numbers."
        )
    return frames.read_array(workspace, file.name, array, options)


def _add_partition_columns(raw_table: RawTable, file: InputFile) -> RawTable:
    """Add a constant column for each directory such as `rating=1` below `file.root`."""
    directories = Path(file.name).parent.relative_to(file.root).parts if file.root else ()
    for name, is_partition, text in (
        map(unquote, directory.partition("=")) for directory in directories
    ):
        if is_partition and name.lower() not in map(str.lower, raw_table.column_names):
            value = None if text == "__HIVE_DEFAULT_PARTITION__" else text
            raw_table = replace(
                raw_table,
                columns=[*raw_table.columns, sa.cast(sa.literal(value, sa.Text), sa.Text)],
                header=[*raw_table.column_names, name],
                sample=[
                    [*row, *[""] * (len(raw_table.column_names) - len(row)), value or ""]
                    for row in raw_table.sample
                ],
            )
    return raw_table


def _read_matrix_market(
    workspace: Workspace, name: str, first_chunk: str, read_chunk: ChunkReader
) -> RawTable:
    """Read a Matrix Market file. Its 1-based row and column numbers become the ids."""
    scipy_io = import_optional("scipy.io", "A Matrix Market file")
    path, _ = delimited.write_text_copy(workspace, name, first_chunk, read_chunk)
    try:
        *_, entry_count, _, field, _ = scipy_io.mminfo(path)
        if field == "complex" or entry_count > path.stat().st_size:
            raise ValueError(
                "it holds complex numbers" if field == "complex" else "it is truncated"
            )
        matrix = scipy_io.mmread(path, spmatrix=False)
    except (ValueError, OverflowError, RuntimeError) as error:
        raise SqlsimError(
            f"Cannot read {name} as Matrix Market: {str(error).rstrip('.')}."
        ) from error
    if hasattr(matrix, "coords"):
        (users, items), ratings = matrix.coords, matrix.data
    else:
        (users, items), ratings = (matrix == matrix).nonzero(), matrix[matrix == matrix]
    columns = {"user": users.astype("int64") + 1, "item": items.astype("int64") + 1}
    return frames.copy_frame(
        workspace, name, columns | ({} if field == "pattern" else {"rating": ratings})
    )


def _convert_netflix_format(first_chunk: str, read_chunk: ChunkReader) -> ChunkReader:
    """Return a reader that converts the Netflix Prize format to CSV, keeping line numbers."""
    _, *cells = _ITEM_LINE.sub("", first_chunk).strip().partition("\n")[0].split(",")
    header = ",".join(
        ["item", "user", *("date" if re.search(r"\d[-/]", cell) else "rating" for cell in cells)]
    )
    item = ""

    def read_converted_chunk() -> str:
        nonlocal item, header
        lines = []
        for index, part in enumerate(_ITEM_LINE.split(read_chunk())):
            if index % 2:
                lines.append(header)
                item, header = part, ""
            else:
                lines.append(re.sub(r"(?m)^(?=.*\S)", f"{item},", part))
        return "".join(lines)

    return read_converted_chunk


def convert_workbook_to_csv(
    workspace: Workspace, file: InputFile, options: LoadConfig
) -> tuple[InputFile, LoadConfig]:
    """Convert a workbook's sheet to CSV, to share the detection of titles and headers.

    Any other `file` is returned unchanged.
    """
    if file.suffix not in WORKBOOK_SUFFIXES:
        return file, options
    text = io.StringIO()
    csv.writer(text).writerows(_read_sheet(workspace, file, options))
    text.seek(0)
    return InputFile(file.name, text), replace(options, separator=",", encoding=None)


def _read_sheet(workspace: Workspace, file: InputFile, options: LoadConfig) -> list[list[str]]:
    """Return the cells of `options.sheet`, or of the only sheet with a header or with data."""

    def format_cell(cell: object) -> str:
        return cell.value if isinstance(cell, CellError) else memory.to_cell_text(cell) or ""

    def is_header(row: list[str]) -> bool:
        return (
            has_names(row, options.expected_columns)
            if options.expected_columns
            else len(infer_header_roles(row, options)) > 1
        )

    path = _get_local_path(workspace, file)
    if file.suffix != ".xls":  # the other formats are ZIP archives, whose size is validated
        list_archive_members(path, file.name)
    try:
        with CalamineWorkbook.from_path(path) as workbook:

            def read_rows(name: str, limit: int | None = None) -> list[list[str]]:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                validate_column_count(file.name, sheet.width)
                cells = sheet.to_python(skip_empty_area=False, nrows=limit, preserve_errors=True)
                return [[format_cell(cell) for cell in row] for row in cells]

            names = workbook.sheet_names
            if options.sheet is not None:
                return read_rows(validate_choice("sheet", options.sheet, names))
            if len(names) > 1:
                first_rows = {name: read_rows(name, MAX_PREAMBLE_ROWS) for name in names}
                names_with_header = [
                    name for name in names if any(map(is_header, first_rows[name]))
                ]
                names = (
                    names_with_header or [name for name in names if first_rows[name]] or names[:1]
                )
                if len(names) > 1:
                    raise SqlsimError(
                        f"{file.name} has the sheets {', '.join(map(repr, names))}. "
                        f"Choose one, as in sheet={names[0]!r}."
                    )
                options.notes.append(f"Read the sheet {names[0]!r} of {file.name}.")
            return read_rows(names[0])
    except (CalamineError, OSError) as error:
        raise SqlsimError(f"Cannot read {file.name} as a workbook: {error}.") from error


def parse_json(name: str, read_chunk: ChunkReader) -> Any:
    """Parse all the chunks of `read_chunk` as one JSON document."""
    try:
        return json.loads("".join(iter(read_chunk, "")))
    except ValueError as error:
        if isinstance(error, UnicodeError):
            raise
        raise SqlsimError(f"{name} is not valid JSON: {error}.") from error


def _read_json(
    workspace: Workspace, file: InputFile, read_chunk: ChunkReader, options: LoadConfig
) -> RawTable:
    """Read JSON: an array or lines of objects with DuckDB, and other shapes with Python."""
    path = workspace.directory / workspace.generate_name("input")
    first_chunk = read_chunk()
    with path.open("w", encoding="utf-8", newline="") as copy:
        copy.writelines(chain([first_chunk], iter(read_chunk, "")))
    is_array = bool(re.match(r"\s*\[\s*\{", first_chunk))
    if not is_array and not re.match(r"\s*\{.*\}\s*\n\s*\{", first_chunk):
        with InputFile(file.name, path).open_text(None) as read_copy:
            document = parse_json(file.name, read_copy)
        raw_table = memory.read_python_data(
            workspace, file.name, _unwrap_records(file, document, options), options
        )
        return replace(raw_table, is_untyped_text=True)

    json_format = "array" if is_array else "newline_delimited"
    objects = build_reader_call("read_json_objects", path, format=json_format)
    record = objects.table_valued(sa.column("json", sa.Text)).c.json
    # Every record is scanned, since a key may first appear in the last of them.
    types = json.loads(
        workspace.fetch_first_row(sa.select(sa.func.json_group_structure(record)))[0]
    )
    if not isinstance(types, dict):
        raise SqlsimError(f"Not every record of {file.name} is an object. Correct the others.")
    validate_column_count(file.name, len(types))
    pointers = ("/" + key.replace("~", "~0").replace("/", "~1") for key in types)
    columns = [sa.func.json_extract_string(record, pointer, type_=sa.Text) for pointer in pointers]

    def describe_location(row: int) -> str:
        if is_array:
            return f"record {row + 1}"
        return f"line {next(islice(_iter_nonblank_line_numbers(path), row, None))}"

    text_columns = {
        index for index, type_ in enumerate(types.values()) if type_ in ("VARCHAR", "JSON")
    }
    header = [key.strip() for key in types]
    return RawTable(
        file.name,
        columns,
        header,
        fetch_sample(workspace, columns),
        describe_location,
        text_columns,
        is_untyped_text=True,
    )


def _iter_nonblank_line_numbers(path: Path) -> Iterator[int]:
    with path.open("rb") as lines:
        yield from (number for number, line in enumerate(lines, 1) if line.strip())


def _unwrap_records(file: InputFile, document: object, options: LoadConfig) -> object:
    """Return the list in {"data": [...]}, a single record as a list, or else `document`."""
    if not document or not isinstance(document, dict | list):
        raise SqlsimError(f"{file.name} holds no records.")
    if isinstance(document, list):
        return document
    if options.expected_columns and has_names([*document], options.expected_columns):
        # The object is either one record or a mapping of columns.
        return (
            [document]
            if _has_scalar_value(document) or file.suffix in JSON_SUFFIXES[1:]
            else document
        )
    record_lists = [
        value
        for value in document.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(record_lists) == 1:
        return record_lists[0]
    is_record = len(infer_header_roles(list(document), LoadConfig())) > 1 and _has_scalar_value(
        document
    )
    return [document] if is_record else document


def _has_scalar_value(record: dict[str, Any]) -> bool:
    return not all(isinstance(value, dict | list) for value in record.values())
