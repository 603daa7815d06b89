"""The validated options of a load, and the limits on its input."""

import io
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlsim.choices import Layout
from sqlsim.errors import SqlsimError, get_literal_values, validate_boolean, validate_choice
from sqlsim.query.source import AXES, DUPLICATE_POLICIES, RatingMap, parse_rating_map
from sqlsim.sources.columns import AUTO, ColumnChoice

MAX_LINE_BYTES = 2_000_000
MAX_COLUMNS = 10_000


@dataclass(frozen=True)
class LoadConfig:
    """The options of a load. `columns` maps a role, such as "user", to its `<role>_column`."""

    columns: Mapping[str, ColumnChoice] = field(default_factory=dict)
    layout: str | None = None  # None means "long", unless the input is ambiguous
    duplicates: str | None = None
    encoding: str | None = None
    separator: str | None = None
    header: bool | None = None
    sheet: str | None = None
    missing: object = None
    values: RatingMap | None = None
    decimal: str | None = None
    time_format: str | None = None
    rows: str | None = None
    ignore: object = None
    replace: bool = False
    expected_columns: Collection[str] = ()  # names that identify the header row
    notes: list[str] = field(default_factory=list)  # for the report

    @classmethod
    def parse(cls, keywords: Mapping[str, Any], *roles: str) -> LoadConfig:
        """Validate the keyword arguments of a load, which has a `<role>_column` for each role."""
        options = {**keywords, "values": parse_rating_map(keywords.get("values"))}
        columns: dict[str, ColumnChoice] = {}
        for role in roles:
            column = options.pop(f"{role}_column", AUTO)
            columns[role] = column if column is AUTO or column is None else str(column)
        return cls(columns, **options)

    def __post_init__(self) -> None:
        if self.layout is not None:
            validate_choice("layout", self.layout, get_literal_values(Layout))
        validate_boolean("replace", self.replace)
        if self.duplicates is not None:
            validate_choice("duplicates policy", self.duplicates, DUPLICATE_POLICIES)
        if self.rows is not None:
            validate_choice("kind of rows", self.rows, AXES)
        if self.decimal not in (None, ".", ","):
            raise SqlsimError(f"Pass decimal='.' or decimal=',', not {self.decimal!r}.")
        if self.header is not None:
            validate_boolean("header", self.header)
        for name in ("encoding", "separator", "sheet", "time_format"):
            value = getattr(self, name)
            if not isinstance(value, str | None) or value == "":
                raise SqlsimError(f"{name}= takes a non-empty string, not {value!r}.")
        if self.separator and (len(self.separator.encode()) > 4 or {*'"\r\n'} & {*self.separator}):
            raise SqlsimError(
                f"separator={self.separator!r} cannot separate cells. It must have at most 4 "
                "bytes, and no quote or line break."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError, ValueError:
            raise SqlsimError(
                f"Unknown encoding {self.encoding!r}. Try encoding='cp1252' or encoding='utf-16'."
            ) from None
        if self.layout != "wide" and (self.rows or to_list(self.ignore)):
            raise SqlsimError("rows= and ignore= describe a matrix. Pass layout='wide' as well.")

    @property
    def explicit_columns(self) -> dict[str, ColumnChoice]:
        """The entries of `columns` that the caller set, which are not detected automatically."""
        return {role: name for role, name in self.columns.items() if name is not AUTO}

    def reject_column_options(self, *, allowed_roles: Collection[str] = ()) -> None:
        """Raise if the caller named a column for any role outside `allowed_roles`."""
        for role, name in self.explicit_columns.items():
            if name is not None and role not in allowed_roles:
                raise SqlsimError(f"{role}_column does not apply with layout={self.layout!r} here.")


def to_list(value: object) -> list[Any]:
    """Convert an iterable to a list, a scalar or string to `[value]`, and None to `[]`."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(value)
    return [] if value is None else [value]
