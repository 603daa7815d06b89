"""Resolves the types of a result's columns from the source, so that empty results are typed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from numbers import Integral
from types import NoneType
from typing import Any, Literal, NamedTuple, Protocol, Union, get_args, get_origin, get_type_hints
from uuid import UUID

type TypeName = Literal[
    "bool", "int64", "uint64", "bigint", "float", "decimal", "text", "uuid", "date", "timestamp",
    "timestamptz", "rows", "mixed",
]  # fmt: skip

_TYPE_NAMES: Mapping[type, TypeName] = {
    bool: "bool",
    Integral: "int64",
    float: "float",
    Decimal: "decimal",
    str: "text",
    UUID: "uuid",
    datetime: "timestamp",  # before its base class, date
    date: "date",
}
_INTEGER_RANGES: Mapping[TypeName, range] = {
    "int64": range(-(2**63), 2**63),
    "uint64": range(2**64),
}
# For each declared type that is wider than int64, a value that needs its width.
_WIDE_INTEGER_VALUES = {"UBIGINT": 2**63, "HUGEINT": 2**64, "UHUGEINT": 2**64, "BIGNUM": 2**64}


class IdType(Protocol):
    """The type of an id column: its `name` in DDL, and the Python type of its values."""

    name: str
    kind: type


class DataType(NamedTuple):
    """A column type. `scale` applies to "decimal", and `fields` to the nested "rows"."""

    name: TypeName
    is_nullable: bool = False
    scale: int = 0
    fields: tuple[tuple[str, DataType], ...] = ()


class IdLabels(dict[Any, str]):
    """The labels of a column's ids, with the two properties that an empty result must keep.

    `has_labels` is whether any id of the source has a label, in this result or not.
    """

    def __init__(
        self,
        id_type: IdType | None,
        labels: Mapping[Any, str] | Iterable[tuple[Any, str]] = (),
        *,
        has_labels: bool = False,
    ) -> None:
        super().__init__(labels)
        self.id_type, self.has_labels = id_type, has_labels or bool(self)


def get_id_type(labels: Mapping[Any, str] | None) -> IdType | None:
    """Return the id type that `labels` carries, or None for a plain mapping."""
    return labels.id_type if isinstance(labels, IdLabels) else None


def has_label_column(labels: Mapping[Any, str]) -> bool:
    """Return whether an id column with these `labels` is followed by a label column."""
    return labels.has_labels if isinstance(labels, IdLabels) else bool(labels)


def is_id_field(annotation: object) -> bool:
    """Return whether a row field holds ids, which are annotated as `Any`."""
    return annotation is Any or Any in get_args(annotation)


def resolve_type(annotation: object, values: Sequence[Any], id_type: IdType | None) -> DataType:
    """Return the column type of a row field. `id_type` applies if `annotation` is `Any`."""
    annotation = getattr(annotation, "__value__", annotation)  # of a type alias
    is_nullable = NoneType in get_args(annotation)
    if get_origin(annotation) is Union:
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is tuple:
        rows = [row for cell in values for row in cell]
        fields = tuple(
            (name, resolve_type(hint, [getattr(row, name) for row in rows], id_type))
            for name, hint in get_type_hints(get_args(annotation)[0]).items()
        )
        return DataType("rows", fields=fields)
    if annotation is Any:
        non_null_values = [value for value in values if value is not None]
        data_type = _resolve_id_type(non_null_values, id_type)
        return data_type._replace(is_nullable=is_nullable or len(non_null_values) < len(values))
    if annotation is datetime:
        return DataType("timestamptz", is_nullable)
    return DataType(
        _get_type_name(annotation) if isinstance(annotation, type) else "text", is_nullable
    )


def _get_type_name(python_type: type) -> TypeName:
    names = (name for base, name in _TYPE_NAMES.items() if issubclass(python_type, base))
    return next(names, "mixed")


def _resolve_id_type(ids: Sequence[Any], id_type: IdType | None) -> DataType:
    """Return the declared `id_type`, widened if `ids` do not fit it.

    A SQLite column may mix types, and `predict_many` returns unknown ids as they were passed.
    """
    names = {_get_type_name(python_type) for python_type in set(map(type, ids))}
    if not names:
        names = {_get_type_name(id_type.kind) if id_type else "text"}
    if len(names) > 1:
        return DataType("mixed")
    declaration = id_type.name.upper() if id_type else ""
    match name := names.pop():
        case "int64":
            bounds = [int(min(ids, default=0)), int(max(ids, default=0))]
            bounds.append(_WIDE_INTEGER_VALUES.get(declaration, 0))
            for integer_name, integers in _INTEGER_RANGES.items():
                if all(bound in integers for bound in bounds):
                    return DataType(integer_name)
            return DataType("bigint")
        case "decimal":
            if not all(id.is_finite() for id in ids):
                return DataType("mixed")
            declared_scales = map(int, re.findall(r", *(\d+)\)", declaration))
            scales = (-id.as_tuple().exponent for id in ids)
            return DataType(name, scale=max([0, *declared_scales, *scales]))
        case "timestamp":
            is_zoned = ids[0].tzinfo if ids else re.search("TZ|WITH TIME ZONE", declaration)
            return DataType("timestamptz" if is_zoned else name)
    return DataType(name)
