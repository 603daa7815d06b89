"""Interprets the cells of records, in DuckDB's SQL.

This is the one definition of a missing value, of a value's canonical form, and of a list. It works
on a cell's text, so a value means the same in a file, a frame, a table and a query record.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from sqlsim.functions import Expression, double
from sqlsim.loading import values
from sqlsim.loading.raw_table import get_python_type
from sqlsim.loading.readers.memory import format_json_list, to_cell_text
from sqlsim.query.source import NUMERIC_TYPES
from sqlsim.query.types import DOUBLE_ARRAY, MISSING_MARKERS, NO_BREAK_SPACE, TEXT_ARRAY, ColumnType

# The markers that `missing=` adds to the default ones. ("",) switches the default ones off.
type Markers = Sequence[str]

ONLY_BLANKS = ("",)
_DEFAULT_MARKERS = (*MISSING_MARKERS, "<na>", "(null)")
_MARKER_LIKE_WORDS = ("Na", "Nan")  # not missing, though they differ from a marker only in case
_SPACE = r"[\s\pZ\x{200b}\x{feff}]"

_DECIMAL = r"(-?(?:0|[1-9]\d*))(?:\.0+|(\.\d*[1-9])0*)"
# The exponent must have a sign, so that a code such as 1E5 stays text.
_EXPONENTIAL = r"(-?)([1-9])(?:\.(\d+))?[eE]([-+]\d{1,3})"
_TIMESTAMP = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_UTC_OFFSET = r"(Z|[-+]\d\d(:?\d\d)?)"
_UUID = r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"

_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+]?\d[\d.e+-]*|None|nan|<NA>|True|False"""
_ELEMENTS = rf"\s*(?:(?:{_LITERAL}),?\s*)*"
_PYTHON_LIST = rf"\[{_ELEMENTS}\]|\{{{_ELEMENTS}\}}|\((?:(?:{_LITERAL}),{_ELEMENTS})?\)|set\(\)"

_NAN = double(sa.literal("NaN"))
_ELEMENT = sa.literal_column("sqlsim_element", sa.Text)


class _Lambda(sa.FunctionElement[Any]):
    """DuckDB's lambda expression, whose parameter is `_ELEMENT`."""

    inherit_cache = True


@compiles(_Lambda)
def _compile_lambda(element: _Lambda, compiler: SQLCompiler, **options: Any) -> str:
    return f"lambda {_ELEMENT.name}: {compiler.process(element.clauses, **options)}"


def map_list(
    elements: Expression, function: Callable[[Expression], Expression], type_: Any = TEXT_ARRAY
) -> Expression:
    """Apply `function` to each of `elements`, which gives a list of type `type_`."""
    return sa.func.list_transform(elements, _Lambda(function(_ELEMENT)), type_=type_)


def _evaluate_once(
    value: Expression, function: Callable[[Expression], Expression], type_: Any = sa.Text
) -> Expression:
    """Return `function(value)`. DuckDB would evaluate `value` again in each branch of a CASE."""
    return sa.func.list_extract(map_list(sa.func.list_value(value), function), 1, type_=type_)


def _replace_pattern(text: Expression, pattern: str, replacement: str) -> Expression:
    return sa.func.regexp_replace(text, pattern, replacement, "g", type_=sa.Text)


def format_cell(cell: Expression) -> Expression:
    """Convert a cell of any type to the text that the other functions take. A list becomes JSON."""
    if get_python_type(cell) is list:
        return values.cast_to_text(sa.func.to_json(sa.cast(cell, TEXT_ARRAY)))
    return values.parse_text_id(cell, False)


def format_value(value: object) -> str | None:
    """Return what `format_cell` would give for a Python value."""
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    if isinstance(value, Iterable) and not is_scalar:
        return format_json_list(value)
    return to_cell_text(value)


def is_missing(text: Expression, markers: Markers) -> Expression:
    """Whether `text` is NULL, blank, or a marker such as N/A in any letter case."""
    is_marker = values.match_pattern(text, f"(?i){_SPACE}*(?:{_join_markers(markers)}){_SPACE}*")
    names = [name for name in _MARKER_LIKE_WORDS if name not in markers]
    return sa.func.coalesce(is_marker & text.not_in(names), True, type_=sa.Boolean)


def is_missing_value(value: object, markers: Markers) -> bool:
    """`is_missing` for a Python value that should be a number."""
    return bool(
        re.fullmatch(_join_markers(markers), (to_cell_text(value) or "").strip(), re.IGNORECASE)
    )


def _join_markers(markers: Markers) -> str:
    """Return a regex that matches any of `markers` or of the default ones."""
    defaults = () if tuple(markers) == ONLY_BLANKS else _DEFAULT_MARKERS
    return "|".join(map(_build_marker_pattern, (*defaults, *markers)))


def _build_marker_pattern(marker: str) -> str:
    """Return a regex for the spellings of `marker` in a typed column, such as -999.00 for -999."""
    if re.fullmatch(r"-?\d+(\.\d+)?", marker):
        digits = marker.rstrip("0").rstrip(".") if "." in marker else marker
        return re.escape(digits) + ("0*" if "." in digits else r"(?:\.0+)?")
    is_date = re.fullmatch(r"\d{4}-\d\d-\d\d", marker)
    return re.escape(marker) + (r"(?:[T ]00:00:00(?:\.0+)?)?" if is_date else "")


def canonicalize(
    text: Expression, markers: Markers, is_string: Expression | None = None
) -> Expression:
    """Return text that is equal for equal values, and NULL for a missing one.

    Numbers lose trailing decimal zeros, booleans become 1 and 0, and timestamps are in UTC, with
    midnight as the date alone. Other text is trimmed and in NFC, and keeps its letter case and
    leading zeros. Where `is_string` is true, "3.10" is no number and differs from "3.1".
    """

    def build_canonical_form(value: Expression) -> Expression:
        instant = sa.func.epoch_us(sa.try_cast(value, ColumnType("TIMESTAMPTZ", object)))
        spelling = sa.case(
            (is_missing(value, markers), sa.null()),
            (values.match_pattern(value, r"-0(\.0+)?|(?i:false)"), "0"),
            (values.match_pattern(value, "(?i:true)"), "1"),
            (values.match_pattern(value, _EXPONENTIAL), _expand_exponent(value)),
            (values.match_pattern(value, _TIMESTAMP), format_time(value)),
            (
                values.match_pattern(value, _TIMESTAMP + _UTC_OFFSET),
                format_time(sa.func.make_timestamp(instant)),
            ),
            (values.match_pattern(value, _UUID), sa.func.lower(value)),
            else_=value,
        )
        canonical = _replace_pattern(spelling, rf"^{_DECIMAL}(e[-+]\d+)?$", r"\1\2\3")
        if is_string is None:
            return canonical
        keeps_zeros = is_string & values.match_pattern(value, r"-?\d+\.\d+0")
        return sa.case((keeps_zeros & ~is_missing(value, markers), value), else_=canonical)

    def format_time(time: Expression) -> Expression:
        text = values.cast_to_text(sa.try_cast(time, sa.TIMESTAMP))
        return sa.func.coalesce(_replace_pattern(text, " 00:00:00$", ""), _ELEMENT)

    trimmed = _replace_pattern(
        _replace_pattern(text, f"^{_SPACE}+|{_SPACE}+$", ""), NO_BREAK_SPACE, " "
    )
    return _evaluate_once(sa.func.nfc_normalize(trimmed), build_canonical_form)


def _expand_exponent(text: Expression) -> Expression:
    """Rewrite a match of `_EXPONENTIAL` in positional notation, possibly with trailing zeros.

    This moves the point in the text, since no DECIMAL type has the range of a double.
    """
    sign, first_digit, fraction, exponent_text = (
        sa.func.regexp_extract(text, _EXPONENTIAL, group) for group in (1, 2, 3, 4)
    )
    exponent = sa.try_cast(exponent_text, sa.Integer)
    integer_length = sa.func.greatest(exponent, 0, type_=sa.Integer) + 1
    digits = sa.func.concat(
        sa.func.repeat("0", -exponent), first_digit, fraction, sa.func.repeat("0", integer_length)
    )
    return sa.func.concat(
        sign, sa.func.left(digits, integer_length), ".", sa.func.substr(digits, integer_length + 1)
    )


def parse_list(text: Expression) -> Expression:
    """Parse a JSON array, or a collection as Python prints it. Other text gives NULL."""
    is_json = sa.func.json_valid(text, type_=sa.Boolean) & values.match_pattern(
        text, r"(?s)\s*\[.*"
    )
    literals = map_list(sa.func.regexp_extract_all(text, _LITERAL), _unquote_literal)
    elements = sa.case(
        (~sa.func.regexp_matches(text, r"^(\s*[\[({]|set\()", type_=sa.Boolean), sa.null()),
        (is_json, sa.func.json_extract_string(text, "$[*]")),
        (values.match_pattern(text, _PYTHON_LIST), literals),
    )
    return sa.type_coerce(elements, TEXT_ARRAY)


def _unquote_literal(literal: Expression) -> Expression:
    """Decode a Python string literal by way of JSON."""
    content: Expression = sa.func.substr(literal, 2, sa.func.length(literal) - 2)
    for python_escape, json_escape in ((r"\\", r"\u005c"), (r"\'", "'"), (r"\x", r"\u00")):
        content = sa.func.replace(content, python_escape, json_escape)
    quoted = sa.func.concat('"', _replace_pattern(content, r'\\?"', r'\\"'), '"')
    return sa.case(
        (~values.match_pattern(literal, "(?s)['\"].*"), literal),
        (sa.func.json_valid(quoted, type_=sa.Boolean), sa.func.json_extract_string(quoted, "$")),
        else_=literal,
    )


def split_text(text: Expression, separator: str) -> Expression:
    """Split `text` at `separator`, inside any brackets that enclose the whole text."""
    content = _replace_pattern(text, r"^\[([^\[\]]*)\]$|^\{([^{}]*)\}$", r"\1\2")
    return sa.func.string_split(content, separator, type_=TEXT_ARRAY)


def parse_categories(
    text: Expression, markers: Markers, separator: str | None, is_string: Expression
) -> Expression:
    """Return a list of a cell's canonical values, with NULL for each missing element."""
    parts: Expression = sa.func.list_value(text)
    if separator:  # which may also occur in a marker, as / does in N/A
        parts = sa.case((~is_missing(text, markers), split_text(text, separator)))
    return map_list(
        sa.func.coalesce(parse_list(text), parts),
        lambda part: canonicalize(part, markers, is_string),
    )


def parse_text(text: Expression, markers: Markers) -> Expression:
    """Return a cell's text, with a list's elements joined by spaces, or NULL if it is missing."""
    present = map_list(parse_list(text), lambda part: sa.case((~is_missing(part, markers), part)))
    joined = sa.func.list_aggregate(present, "string_agg", " ")
    is_list = parse_list(text).is_not(None)
    return sa.type_coerce(sa.case((is_list, joined), (~is_missing(text, markers), text)), sa.Text)


def parse_number(text: Expression, markers: Markers, decimal: str | None) -> Expression:
    """Parse `text` with the mark `decimal`. A missing value gives NULL, and a non-number NaN."""
    number = values.parse_quantity(text, decimal)
    return sa.case(
        (is_missing(text, markers) | values.match_pattern(text, r"(?i)\s*[-+]?nan\s*"), sa.null()),
        else_=sa.func.coalesce(number, _NAN),
    )


def parse_numbers(row: Sequence[Expression], markers: Markers, decimal: str | None) -> Expression:
    """Apply `parse_number` to each cell of `row`, in SQL that hardly grows with their count."""
    if not markers and all(get_python_type(cell) in NUMERIC_TYPES for cell in row):
        numbers = sa.func.list_value(*map(double, row))
        return map_list(numbers, lambda number: sa.func.nullif(number, _NAN), DOUBLE_ARRAY)
    texts = sa.func.list_value(*map(values.cast_to_text, row))
    return map_list(texts, lambda text: parse_number(text, markers, decimal), DOUBLE_ARRAY)


def parse_vector(cell: Expression, markers: Markers, separator: str | None) -> Expression:
    """Parse a list of doubles, or NULL if `cell` is missing. A non-number element is NULL."""
    if get_python_type(cell) is list:
        return sa.try_cast(cell, DOUBLE_ARRAY)
    text = values.cast_to_text(cell)
    content = _replace_pattern(text, r"^\s*(?:array\(|[\[({])*\s*|[\s\])}]*$", "")
    # A comma separates only where nothing else does, since it may be the decimal mark.
    pattern = sa.case(
        (sa.func.regexp_matches(content, "[|;]", type_=sa.Boolean), "[|;]"),
        (sa.func.regexp_matches(content, r"[\d.]\s+[-+.\d]", type_=sa.Boolean), r"\s+"),
        else_=",",
    )
    parts = sa.func.regexp_split_to_array(
        content,
        rf"(?:{re.escape(separator)})" + "+" * separator.isspace() if separator else pattern,
    )
    numbers = map_list(parts, lambda part: sa.try_cast(sa.func.replace(part, ",", "."), sa.Double))
    is_scalar = sa.try_cast(text, sa.Double).is_not(None)
    vector = sa.case(
        (is_missing(text, markers), sa.null()),
        (is_scalar, sa.cast(sa.func.list_value(sa.null()), DOUBLE_ARRAY)),
        else_=numbers,
    )
    # The cast takes JSON, the usual form, and is much faster.
    complete = _evaluate_once(
        sa.try_cast(text, DOUBLE_ARRAY),
        lambda array: sa.case((sa.func.list_count(array) == sa.func.len(array), array)),
    )
    return sa.func.coalesce(complete, vector, type_=DOUBLE_ARRAY)
