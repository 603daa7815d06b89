"""Filters that a caller lists or selects: sets of ids, and attributes such as a product's brand."""

from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.functions import Expression, exact, raise_error
from sqlsim.query.cte import CTEBuilder, Query, encode_json_rows
from sqlsim.query.types import ColumnType, is_missing_object

type IdSet = Iterable[Any] | sa.SelectBase | sa.TextClause
type Attribute = str | Mapping[Any, Any] | sa.SelectBase | sa.TextClause
type ParsedFilter = tuple[Any, ...] | sa.SelectBase  # ids, or (id, value) pairs

CONFLICTING_VALUES = (
    "An id has several values in the attribute of same, different or limit_per. "
    "Pass a select() with one (id, value) for each id, such as the rows of one shop."
)


def parse_id_set(name: str, ids: Any, id_type: ColumnType) -> ParsedFilter | None:
    """Validate the option `name`. Return its select(), or every stored form of its ids."""
    if isinstance(ids, sa.SelectBase):
        if len(ids.selected_columns) != 1:
            raise SqlsimError(f"{name} must select one column, the ids. Drop the others.")
        return ids
    if ids is None:
        return None
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise SqlsimError(f"{name} takes a list of ids or a select(): pass [{ids!r}].")
    # Lists such as "in stock" hold ids that nobody has rated, so unknown ids are accepted.
    variants = (variant for id in ids for variant in id_type.get_id_variants(id))
    return tuple(dict.fromkeys(variant for variant in variants if variant is not None))


def parse_attribute(name: str, attribute: Any, id_type: ColumnType) -> ParsedFilter | None:
    """Validate the option `name`. Return its select(), or (id, value as text) pairs."""
    if attribute is None or (
        isinstance(attribute, sa.SelectBase) and len(attribute.selected_columns) == 2
    ):
        return attribute
    if not hasattr(attribute, "items"):  # a mapping or a pandas Series
        raise SqlsimError(f"{name} takes 'table.column', a dict, or a select() of (id, value).")
    values: dict[Any, str | None] = {}
    for id, value in attribute.items():
        text = None if is_missing_object(value) else str(value)
        for variant in set(id_type.get_id_variants(id)) - {None}:
            if values.setdefault(variant, text) != text:
                raise SqlsimError(f"{name} has several values for the id {id!r}. Pass only one.")
    return tuple((id, text) for id, text in values.items() if text is not None)


def select_ids(ctes: CTEBuilder, name: str, ids: ParsedFilter, id_type: Any) -> Query:
    """Select `ids` without NULLs, one of which would make NOT IN match nothing."""
    rows: sa.FromClause
    if isinstance(ids, tuple):
        data = sa.literal(encode_json_rows((id,) for id in ids), sa.Text)
        rows = ctes.add_json_rows(name, {"id": id_type}, data)
    else:
        ctes.reserve_names(ids)
        rows = ids.subquery()
    return sa.select(rows.c[0]).where(rows.c[0].is_not(None))


def build_attribute_lookup(
    ctes: CTEBuilder, attribute: ParsedFilter, id: Expression, id_type: Any = None
) -> Expression:
    """Build a scalar subquery for the value of `id` in `attribute`, as text or NULL."""
    rows: sa.FromClause
    if isinstance(attribute, tuple):
        types = {"id": id_type or id.type, "value": sa.Text()}
        rows = ctes.add_json_rows(
            "attribute", types, sa.literal(encode_json_rows(attribute), sa.Text)
        )
    else:
        ctes.reserve_names(attribute)
        rows = attribute.subquery()
    key, value = rows.c
    query = sa.select(aggregate_single_value(value)).where(key == id)
    return exact(query.correlate_except(rows).scalar_subquery())


def aggregate_single_value(value: Expression) -> Expression:
    """Build an aggregate of a group's one value as text. Two values, or one and NULL, fail."""
    text = exact(sa.cast(value, sa.Text))
    minimum = sa.func.min(text)
    has_conflict = (minimum != sa.func.max(text)) | sa.func.count(value).between(
        1, sa.func.count() - 1
    )
    return sa.case((has_conflict, raise_error(CONFLICTING_VALUES, minimum)), else_=minimum)
