"""Formats rows as text, HTML, JSON and CSV, escaping the text that users supplied."""

import csv
import html
import io
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple, TextIO

lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

MAX_DISPLAY_ROWS = 60

# Control characters, which a terminal interprets, bidirectional marks and lone surrogates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# A spreadsheet evaluates a cell with this prefix as a formula. A negative number is exempt.
_FORMULA_PREFIX = re.compile(r"\s*(?:[=+@]|-(?![0-9]+(?:\.[0-9]+)?$))")


class TextTable(NamedTuple):
    """The rows to display, with a header above them and `notes` below."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()

    def truncate_rows(self) -> TextTable:
        """Keep the first `MAX_DISPLAY_ROWS` rows, and add a note that counts the others."""
        if len(self.rows) <= MAX_DISPLAY_ROWS:
            return self
        truncation_note = f"… and {len(self.rows) - MAX_DISPLAY_ROWS:,} more rows"
        return TextTable(self.header, self.rows[:MAX_DISPLAY_ROWS], [truncation_note, *self.notes])


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text` by its Python escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_cell(value: object) -> str:
    """Format `value` for display: floats to six digits, and None as an empty string."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    if isinstance(value, tuple | list):
        return ", ".join(map(format_cell, value))
    return escape_control_characters(str(value))


def format_text(table: TextTable) -> str:
    """Format `table` as aligned plain text, followed by its notes."""
    rich_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(table.header):
        values = [row[index] for row in table.rows if row[index] is not None]
        is_numeric = values and all(type(value) in (int, float, Decimal) for value in values)
        rich_table.add_column(
            Text(escape_control_characters(name)), justify="right" if is_numeric else "left"
        )
    for row in table.rows:
        rich_table.add_row(*(Text(format_cell(value)) for value in row))
    buffer = io.StringIO()
    # Wide enough that no id is ever truncated or wrapped.
    Console(file=buffer, width=100_000, color_system=None, force_jupyter=False).print(rich_table)
    lines = [line.rstrip() for line in buffer.getvalue().splitlines()]
    return "\n".join([*lines, *map(escape_control_characters, table.notes)])


def format_html(table: TextTable) -> str:
    """Format `table` as HTML, with every cell and note escaped."""

    def format_row(tag: str, values: Sequence[object]) -> str:
        cells = (f"<{tag}>{html.escape(format_cell(value))}</{tag}>" for value in values)
        return f"<tr>{''.join(cells)}</tr>"

    head = f"<thead>{format_row('th', table.header)}</thead>"
    body = f"<tbody>{''.join(format_row('td', values) for values in table.rows)}</tbody>"
    notes = "".join(
        f"<p>{html.escape(escape_control_characters(note))}</p>" for note in table.notes
    )
    # The classes stop MathJax in a notebook from typesetting text between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{head}{body}</table>{notes}</div>'


def format_json(value: object, indent: int | None = None) -> str:
    """Serialize `value`: named tuples as objects, and decimals, UUIDs and times as strings."""
    return json.dumps(_to_json_value(value), default=_format_scalar, indent=indent)


def _to_json_value(value: object) -> object:
    """Convert the named tuples in `value` to dictionaries, recursively."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _to_json_value(field) for name, field in value.items()}
    return [*map(_to_json_value, value)] if isinstance(value, tuple | list) else value


def _format_scalar(value: object) -> str:
    """Format a value that JSON has no type for, using ISO 8601 for dates and times."""
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def write_csv(file: TextIO, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and `rows` to `file`, escaping formulas and control characters."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_escape_csv_cell, row) for row in rows)


def _escape_csv_cell(value: object) -> object:
    """Escape control characters in `value`, and prefix a formula with an apostrophe."""
    if not isinstance(value, (str, tuple, list)) or (type(value) is str and value.isalnum()):
        return value
    if isinstance(value, tuple):  # nested rows, whose ids may contain any separator
        return format_json(value)
    # CSV preserves newlines and tabs. Other control characters are escaped for terminals.
    segments = re.split(r"([\n\t])", value) if isinstance(value, str) else [value]
    text = "".join(
        segment if segment in ("\n", "\t") else format_cell(segment) for segment in segments
    )
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text
