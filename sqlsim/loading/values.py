"""Builds SQL that parses cells as ids and numbers. An invalid cell becomes NULL."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, double
from sqlsim.loading.options import LoadConfig, to_list
from sqlsim.loading.raw_table import get_python_type
from sqlsim.query.source import NUMERIC_TYPES
from sqlsim.query.types import MISSING_MARKERS, NO_BREAK_SPACE

MAX_EXACT_INTEGER = 2**53  # above this, a float cannot represent every integer

# The cells of a one-hot table, in lower case.
TRUE_MARKERS = ("true", "t", "yes", "y", "x", "1", "1.0")
FALSE_MARKERS = ("false", "f", "no", "n", "0", "0.0", "?")
SPREADSHEET_ERRORS = ("#REF!", "#N/A", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!")

TOTALS_PATTERN = r"(?i:(grand )?totals?:?)"
FLOAT_FORMATTED_INTEGER_PATTERN = r"(0|-?[1-9]\d{0,15})\.0"
NUMBER_PATTERN = r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?|[-+]?inf"
# In 1,234 or 1.234, the separator may be decimal or group thousands.
AMBIGUOUS_NUMBER_PATTERN = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
UNIT_PATTERN = r"[\p{Sc}%]"  # a currency symbol or the percent sign


def cast_to_text(cell: Expression) -> Expression:
    return sa.cast(cell, sa.Text)


def match_pattern(text: Expression, pattern: str) -> Expression:
    """Test whether the regex `pattern` matches the whole of `text`."""
    return sa.func.regexp_full_match(text, pattern, type_=sa.Boolean)


def strip_whitespace(text: Expression) -> Expression:
    # One-argument trim() is much faster, and removes every kind of space except the tab.
    without_tabs = sa.case((sa.func.contains(text, "\t"), sa.func.trim(text, " \t")), else_=text)
    return sa.func.trim(without_tabs, type_=sa.Text)


def parse_text_id(cell: Expression, is_untyped_text: bool) -> Expression:
    """Convert an id to text, or to NULL if it is missing. A float such as 7.0 becomes '7'.

    With `is_untyped_text`, the id is also trimmed and normalized to NFC.
    """
    text = cast_to_text(cell)
    if get_python_type(cell) is float:
        # pandas converts an integer column to floats if it has a missing value.
        is_integer = (cell == sa.func.floor(cell)) & (sa.func.abs(cell) <= MAX_EXACT_INTEGER)
        text = sa.case(
            (is_integer, cast_to_text(sa.cast(cell, sa.BigInteger))), (~sa.func.isnan(cell), text)
        )
    elif is_untyped_text:
        with_plain_spaces = sa.func.regexp_replace(text, NO_BREAK_SPACE, " ", "g")
        is_ascii = sa.func.strlen(text) == sa.func.length(text)
        text = strip_whitespace(
            sa.case((is_ascii, text), else_=sa.func.nfc_normalize(with_plain_spaces))
        )
    return sa.func.nullif(text, "", type_=sa.Text)


def normalize_id_text(text: str) -> str:
    """Normalize `text` in Python as `parse_text_id` does with `is_untyped_text`."""
    return unicodedata.normalize("NFC", re.sub(NO_BREAK_SPACE, " ", text)).strip()


def strip_zero_fraction(
    workspace: Workspace, cell: Expression, sample: Sequence[str]
) -> Expression:
    """Remove the `.0` if all ids in a text column are like 15001.0, as pandas writes them.

    Otherwise return `cell` itself.
    """
    pattern = f"{FLOAT_FORMATTED_INTEGER_PATTERN}|{TOTALS_PATTERN}"
    if not (sample and all(re.fullmatch(pattern, id) for id in sample)):
        return cell
    text = strip_whitespace(cast_to_text(cell))
    if get_python_type(cell) is not str or workspace.fetch_first_row(
        sa.select(text).where(text != "", ~match_pattern(text, pattern))
    ):
        return cell
    return sa.func.replace(text, ".0", "", type_=sa.Text)


def parse_one_hot(cell: Expression) -> Expression:
    """Convert a true marker to '1' and a false one to NULL. Keep other text for validation."""
    text = sa.func.lower(strip_whitespace(cast_to_text(cell)))
    return cast_to_text(
        sa.case((text.in_(TRUE_MARKERS), "1"), (text.not_in(FALSE_MARKERS), cast_to_text(cell)))
    )


def try_cast_integer(cell: Expression) -> Expression:
    """Cast `cell` to BIGINT, or NULL. The cast may round, and may drop leading zeros."""
    return sa.try_cast(
        cell if get_python_type(cell) in (int, float) else cast_to_text(cell), sa.BigInteger
    )


def parse_integer_id(
    cell: Expression, cast_integer: Expression, is_untyped_text: bool
) -> Expression:
    """Convert an id to an integer if that is lossless, which excludes 007, +7 and 7e0.

    `cast_integer` is `try_cast_integer(cell)` from a subquery.
    """
    if get_python_type(cell) is int:
        return cast_integer
    exact_cases = (
        [(cast_to_text(cast_integer) == cell, cast_integer)] if get_python_type(cell) is str else []
    )
    text_id = parse_text_id(cell, is_untyped_text)
    integer = sa.try_cast(text_id, sa.BigInteger) if is_untyped_text else cast_integer
    return sa.case(*exact_cases, (cast_to_text(integer) == text_id, integer))


def detect_decimal_separator(
    sample: Sequence[str], separator: str | None, options: LoadConfig
) -> str | None:
    """Return the decimal separator, "." or ",", from `options.decimal` or from `sample`.

    Without evidence, return "either". If 1.234 is ambiguous too, return None.
    """
    if options.decimal is not None:
        return options.decimal
    unambiguous_cells = (
        cell for cell in sample if not re.fullmatch(AMBIGUOUS_NUMBER_PATTERN, cell)
    )
    detected = {*filter(None, map(_infer_decimal_separator, unambiguous_cells))}
    if len(detected) == 1:
        return detected.pop()
    # Locales that separate cells with semicolons use decimal commas, so 1.234 is ambiguous.
    return None if separator == ";" or detected else "either"


def _infer_decimal_separator(cell: str) -> str | None:
    """Return the decimal separator that `cell` implies, ignoring its sign and unit, or None."""
    match = re.fullmatch(r"([^\w.,]*)([\d.,\s]*\d)[^\w.,]*", cell)
    prefix, digits = (match[1], re.sub(r"\s", "", match[2])) if match else ("", "")
    if re.fullmatch(AMBIGUOUS_NUMBER_PATTERN, digits):
        # The comma is a thousands separator in $1,200, but may be decimal in €1,659.
        return "." if "," in digits and {*prefix} & {*"$£¥₹"} else None
    for decimal, thousands in (".,", ",."):
        grouped_pattern = rf"[1-9]\d{{0,2}}([{thousands}]\d{{3}})+"
        if re.fullmatch(rf"\d*[{decimal}]\d+|{grouped_pattern}([{decimal}]\d+)?", digits):
            return decimal
    return None


def parse_quantity(text: Expression, decimal: str | None) -> Expression:
    """Parse like `parse_number`, but also accept $1,200.00, ($5) as -5, and 12% as 0.12."""
    signed = sa.func.regexp_replace(strip_whitespace(text), rf"^\((.*{UNIT_PATTERN}.*)\)$", r"-\1")
    without_unit = sa.func.regexp_replace(
        signed, rf"^([-+−]?)\p{{Sc}}\pZ*|\pZ*{UNIT_PATTERN}$", r"\1"
    )
    divisor = sa.case((sa.func.contains(text, "%"), 100), else_=1)
    amount = parse_number(sa.type_coerce(without_unit, sa.Text), decimal) / double(divisor)
    if decimal not in (".", "either"):
        return amount
    plain_number = sa.case((~sa.func.contains(text, "_"), sa.try_cast(text, sa.Double)))
    return sa.func.coalesce(plain_number, amount, type_=sa.Double)


def parse_number(cell: Expression, decimal: str | None) -> Expression:
    """Parse `cell` as a double. `decimal` is a result of `detect_decimal_separator`.

    With "either", 1.234 has decimals and 1,234 gives NULL.
    """
    if get_python_type(cell) in NUMERIC_TYPES:
        return double(cell)
    if get_python_type(cell) is bool:
        return double(sa.cast(cell, sa.Integer))
    raw_text = cast_to_text(cell)
    text = sa.func.replace(strip_whitespace(raw_text), "−", "-")
    text = sa.func.regexp_replace(text, r"\pZ(\d{3})\b", r"\1", "g")  # 1 234,5
    rewrites: list[tuple[Expression, Any]] = []
    if decimal in (".", ","):
        thousands = "," if decimal == "." else "."
        grouped_pattern = rf"[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{decimal}]\d+)?"
        rewrites.append(
            (match_pattern(text, grouped_pattern), sa.func.replace(text, thousands, ""))
        )
    else:
        rewrites.append((match_pattern(text, AMBIGUOUS_NUMBER_PATTERN), sa.null()))

    def try_cast_double(text: Expression) -> Expression:  # DuckDB would read 4_5 as 45
        return sa.case((~sa.func.contains(text, "_"), sa.try_cast(text, sa.Double)))

    rewrites += [
        (sa.func.lower(text) == word, digit) for word, digit in (("true", "1"), ("false", "0"))
    ]
    normalized_number = try_cast_double(sa.func.replace(sa.case(*rewrites, else_=text), ",", "."))
    if decimal in (".", "either"):
        return sa.func.coalesce(try_cast_double(raw_text), normalized_number, type_=sa.Double)
    return normalized_number


def parse_missing_markers(missing: object) -> tuple[list[str], list[float]]:
    """Return the lower-case texts and the numbers that mean a missing rating."""
    markers = [str(marker).strip().lower() for marker in to_list(missing)]
    numbers = [float(marker) for marker in markers if re.fullmatch(NUMBER_PATTERN, marker)]
    return [*MISSING_MARKERS, *markers], numbers


def is_blank(cell: Expression, value: Expression, missing: object = None) -> Expression:
    """Test whether `cell`, whose parsed number is `value`, is blank or a `missing` marker."""
    text_markers, numeric_markers = parse_missing_markers(missing)
    is_text_marker = sa.func.lower(strip_whitespace(cast_to_text(cell))).in_(text_markers)
    is_numeric_marker = sa.or_(
        sa.func.isnan(value), *(value == marker for marker in numeric_markers)
    )
    return sa.case(
        (value.is_not(None), is_numeric_marker), else_=sa.func.coalesce(is_text_marker, True)
    )


def is_numeric_column(cell: Expression) -> bool:
    """Return whether `cell` has a numeric or boolean SQL type."""
    return get_python_type(cell) in (*NUMERIC_TYPES, bool)
