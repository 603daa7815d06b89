"""Reads delimited text, such as CSV.

The text is copied once, as UTF-8 with LF line ends, and DuckDB parses the copy. Compressed files,
other encodings and standard input therefore share one code path.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.loading.options import MAX_LINE_BYTES, LoadConfig
from sqlsim.loading.raw_table import SAMPLE_ROWS, RawTable, build_reader_call, validate_column_count
from sqlsim.loading.readers.files import ChunkReader
from sqlsim.loading.readers.headers import (
    MAX_PREAMBLE_ROWS,
    find_table_start,
    get_row_width,
    has_names,
    is_number,
)

# In order of preference: a comma may be a decimal separator, and `|` may occur within a cell.
SEPARATORS = ("::", "\t", ";", ",", "|")
WHOLE_LINE = "\x1f"  # the separator of a one-column file; it does not occur in text

_SEPARATOR_LINE = re.compile(r'\A"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)


def read_first_chunk(
    name: str, read_chunk: ChunkReader, options: LoadConfig
) -> tuple[str, str | None]:
    """Return the first chunk and the separator from `options` or Excel's `sep=` line, if any."""
    chunk = read_chunk().removeprefix("\ufeff")
    _validate_last_line_length(name, chunk)
    if not chunk.strip():
        raise SqlsimError(f"{name} is empty.")
    declaration = _SEPARATOR_LINE.match(chunk)
    return _SEPARATOR_LINE.sub("", chunk), options.separator or (
        declaration[1] if declaration else None
    )


def push_back_chunk(chunk: str, read_chunk: ChunkReader) -> ChunkReader:
    """Return a reader that yields `chunk` and then continues with `read_chunk`."""
    return partial(next, chain([chunk], iter(read_chunk, "")), "")


def write_text_copy(
    workspace: Workspace, name: str, chunk: str, read_chunk: ChunkReader
) -> tuple[Path, bool]:
    """Write `chunk` and all later chunks to a file. Return (path, whether it has a quote)."""
    path = workspace.directory / workspace.generate_name("input")
    has_quotes = False
    with path.open("w", encoding="utf-8", newline="") as copy:
        while chunk:
            _validate_last_line_length(name, chunk)
            has_quotes = has_quotes or '"' in chunk
            copy.write(chunk)
            chunk = read_chunk()
    return path, has_quotes


def _validate_last_line_length(name: str, chunk: str) -> None:
    """Raise if the last line of `chunk` exceeds `MAX_LINE_BYTES`."""
    if len(chunk) - chunk.rfind("\n", 0, -1) > MAX_LINE_BYTES:
        raise SqlsimError(
            f"{name} has a line longer than the limit of {MAX_LINE_BYTES:,} bytes. "
            "Check that it is a table with one row on each line."
        )


def read_delimited_text(
    workspace: Workspace, name: str, read_chunk: ChunkReader, options: LoadConfig
) -> RawTable:
    """Detect the separator, title and header of a text, and return its cells as text columns."""
    chunk, separator = read_first_chunk(name, read_chunk, options)
    separator = separator or _detect_separator(name, chunk, options.expected_columns)
    if separator == " ":
        chunk, read_chunk = _collapse_spaces(chunk), _map_chunks(read_chunk, _collapse_spaces)
    first_records = list(islice(iter_records(name, io.StringIO(chunk), separator), SAMPLE_ROWS))
    rows = [cells for _, _, cells in first_records]
    start, has_header = find_table_start(name, rows, options)
    sample = [row for row in rows[start + has_header :] if any(row)]
    header = rows[start] if has_header else None
    width = max(map(get_row_width, [header or [], *sample]))
    if header is not None:
        if options.layout == "wide" and width == len(header) + 1 and header[0]:
            header = ["", *header]  # R omits the header of the row names
        width = min(width, len(header))
        header = header[:width]
    validate_column_count(name, width)

    # The lines above the data are replaced by blank lines, which preserves line numbers.
    preamble_line_count = first_records[start][1] if has_header else first_records[start][0] - 1
    body = "".join(chunk.split("\n", preamble_line_count)[preamble_line_count:])
    path, has_quotes = write_text_copy(
        workspace, name, "\n" * (preamble_line_count or 1 - bool(body)) + body, read_chunk
    )
    quote = '"' if has_quotes and len(separator) == 1 else ""
    if quote:
        # An unclosed quote would silently consume the rest of the file. This row makes it fail.
        with path.open("a", encoding="utf-8") as copy:
            copy.write('\n"\xa0"\n')
    types = {f"c{index}": "VARCHAR" for index in range(max(width, 2))}
    relation = build_reader_call(
        "read_csv",
        path,
        auto_detect=False,
        header=False,
        columns=types,
        delim=separator,
        quote=quote,
        escape=quote,
        null_padding=True,
        parallel=not quote,  # DuckDB cannot both pad rows and find quoted line ends in parallel
        max_line_size=MAX_LINE_BYTES,
    ).table_valued(*(sa.column(column_name, sa.Text) for column_name in types))

    def describe_location(row: int) -> str:
        with path.open(encoding="utf-8") as lines:
            line_numbers = (
                first_line for first_line, _, cells in iter_records(name, lines, separator) if cells
            )
            return f"line {next(islice(line_numbers, row, None), '?')}"

    titles = [next(filter(None, row)) for row in rows[:start] if any(row)]
    if titles:
        options.notes.append(f"Skipped the heading of {name}, from {titles[0][:40]!r}.")
    if (
        header is None
        and options.header is None
        and options.layout != "wide"
        and "label" not in options.columns
    ):
        options.notes.append("Found no header. If the first row is one, pass header=True.")
    columns = list(relation.c)[:width]
    return RawTable(
        name, columns, header, sample, describe_location, is_untyped_text=True, separator=separator
    )


def iter_records(
    name: str, lines: Iterable[str], separator: str, strict: bool = True
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield each record's (first line number, last line number, cells).

    An empty line has no cells. Unless `strict`, a CSV error ends the iteration without raising.
    """
    if len(separator) > 1:
        for line_number, line in enumerate(lines, 1):
            cells = line.split(separator) if line != "\n" else []
            yield line_number, line_number, [cell.strip() for cell in cells]
        return
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
    reader, last_line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            yield last_line + 1, reader.line_num, [cell.strip() for cell in cells]
            last_line = reader.line_num
    except csv.Error as error:
        if strict:
            raise SqlsimError(
                f"Cannot read {name}, line {last_line + 1}: {error}. Is a quote left open?"
            ) from error


def _detect_separator(name: str, chunk: str, column_names: Collection[str]) -> str:
    """Return the separator that splits the most lines into the same number of cells.

    A separator that yields a header with all of `column_names` is preferred.
    """
    lines = list(islice((line for line in io.StringIO(chunk) if line.strip()), SAMPLE_ROWS))

    def score_separator(separator: str) -> tuple[int, int]:
        """Return (line count, cell count) for the most frequent cell count above 1."""
        widths = (
            get_row_width(cells)
            for _, _, cells in iter_records(name, lines, separator, strict=False)
        )
        counts = Counter(width for width in widths if width > 1)
        return max(((line_count, width) for width, line_count in counts.items()), default=(0, 0))

    def has_header_row(separator: str) -> bool:
        rows = iter_records(name, lines[:MAX_PREAMBLE_ROWS], separator, strict=False)
        is_split = separator != WHOLE_LINE
        return any(len(row) > is_split and has_names(row, column_names) for _, _, row in rows)

    scores = {separator: score_separator(separator) for separator in SEPARATORS}
    best_separator = max(scores, key=scores.__getitem__)
    has_words = not all(map(is_number, "".join(lines[-1:]).split()))
    if [*column_names] == ["*"]:  # records with no named column, whose cells may contain spaces
        return best_separator
    if not all(map(str.isdecimal, column_names)):
        if candidates := [*filter(has_header_row, SEPARATORS)]:
            return max(candidates, key=scores.__getitem__)
        if has_header_row(WHOLE_LINE):
            return WHOLE_LINE
    elif [*column_names] == ["1"] and 2 * scores[best_separator][0] <= len(lines) and has_words:
        return WHOLE_LINE  # one text on each line
    lines = [_collapse_spaces(line) for line in lines]
    # Spaces also occur within names, so they are chosen only if no other separator fits.
    best_line_count = scores[best_separator][0]
    is_best_rare = best_line_count < 2 + len(lines) // 10
    return " " if is_best_rare and score_separator(" ")[0] > 2 * best_line_count else best_separator


def _collapse_spaces(text: str) -> str:
    """Trim each line, and replace each run of spaces outside quotes by one space."""
    if "  " in text or " \n" in text or "\n " in text or text.startswith(" "):
        return re.sub(r'(?m)("[^"\n]*")|^ +| +$|( ) +', r"\1\2", text)
    return text


def _map_chunks(read_chunk: ChunkReader, transform: Callable[[str], str]) -> ChunkReader:
    """Return a reader that applies `transform` to each chunk of `read_chunk`."""
    return lambda: transform(read_chunk())
