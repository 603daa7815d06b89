"""A column's type as its engine names it, and the conversion of a caller's id to that type."""

import math
import re
import unicodedata
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from numbers import Integral
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.types import UserDefinedType

# The usual markers of a missing value, in lower case.
MISSING_MARKERS = ("", "n/a", "na", "#n/a", "nan", "null", "none", "\\n")
NO_BREAK_SPACE = "[\u00a0\u2007\u202f]"


def is_missing_object(value: object) -> bool:
    """Return whether `value` is None, a NaN, NaT or `pandas.NA`, which print as those words."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "NaN", "NaT", "<NA>")


def _parse_integer(text: str) -> int:
    # '007' and '1_0' are other ids than 7 and 10, though int() takes them.
    if not re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0)?", text):
        raise ValueError(text)
    return int(text.removesuffix(".0"))  # as pandas saves the integers of a column with gaps


def _is_number(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


ID_PARSERS: dict[type, Callable[[str], Any]] = {
    int: _parse_integer,
    str: lambda text: text.encode().decode(),  # refuses lone surrogates, which no engine stores
    UUID: UUID,
    Decimal: Decimal,
    float: float,
    date: date.fromisoformat,
    datetime: datetime.fromisoformat,
}


class ColumnType(UserDefinedType[Any]):
    """`name` is the type in the engine's DDL, and `kind` the Python type of its values."""

    cache_ok = True

    def __init__(self, name: str, kind: type) -> None:
        self.name = name
        self.kind = kind

    def get_col_spec(self, **options: Any) -> str:
        return self.name

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        return self

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[Any], str]:
        quote: Any = sa.String().literal_processor(dialect)
        return lambda value: str(value) if _is_number(value) else quote(str(value))

    def parse_id(self, id: object) -> Any:
        """Return `id` as a value of this type, or None if the column could not hold it."""
        if isinstance(id, Integral) or (isinstance(id, float) and id.is_integer()):
            id = str(id) if isinstance(id, bool) else int(id)
        try:
            value = None if id is None else ID_PARSERS[self.kind](str(id))
        except ValueError, ArithmeticError:
            return None
        return value if not isinstance(value, int) or self.can_store_integer(value) else None

    def can_store_integer(self, integer: int) -> bool:
        return -(2**63) <= integer < 2**63

    def get_id_variants(self, id: object) -> list[Any]:
        """Return the values that `id` may be stored as, the likeliest first. Some may be None."""
        return [self.parse_id(id), *self.get_alternative_ids(id)]

    def get_alternative_ids(self, id: object) -> list[Any]:
        """Return equivalent forms of `id`: Unicode normal forms, or a UUID without hyphens."""
        if self.kind is not str or id is None:
            return []
        if isinstance(id, UUID):
            return [id.hex]
        text = re.sub(NO_BREAK_SPACE, " ", str(id))
        return [self.parse_id(unicodedata.normalize(form, text)) for form in ("NFC", "NFD")]


DOUBLE = ColumnType("DOUBLE", float)
TEXT_ARRAY, DOUBLE_ARRAY = ColumnType("VARCHAR[]", list), ColumnType("DOUBLE[]", list)  # in DuckDB
