"""Builds the encoder's input from a source's rows, from a query record or from a search text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError, format_suggestion, validate_number
from sqlsim.functions import Expression
from sqlsim.loading.readers.memory import to_cell_text
from sqlsim.query.pairs import QUERY_ENTITY_ID
from sqlsim.query.source import MAX_RATING_MAGNITUDE
from sqlsim.query.types import DOUBLE_ARRAY
from sqlsim.records import cells
from sqlsim.records.checks import get_feature_cells, parse_dense_row
from sqlsim.records.encoding import RecordFields
from sqlsim.records.features import FeatureConfig
from sqlsim.records.sources import RecordSource

MAX_LABEL_FIELDS = 3


def build_fields(
    source: RecordSource, rows: sa.FromClause, entity: Expression | None = None
) -> RecordFields:
    """Build the encoder's input from `rows`, which are `source.select_rows()` or a copy."""
    entity = rows.c.id if entity is None else entity
    if source.features.is_dense:
        return RecordFields(entity, (), (), parse_dense_row(source, rows))
    texts = [*map(cells.format_cell, get_feature_cells(source, rows))]
    return _build_sparse_fields(source, entity, texts)


def _build_sparse_fields(
    source: RecordSource, entity: Expression, row: Sequence[Expression]
) -> RecordFields:
    features = source.features
    markers, separator = features.missing, features.list_separator
    texts = [*zip(row, features.text.values(), strict=False)]
    numbered = enumerate(features.categories, 1)
    strings = frozenset(position for position, name in numbered if name in source.string_columns)
    return RecordFields(
        entity,
        texts,
        row[len(texts) :],
        None,
        missing=markers,
        list_separator=separator,
        string_positions=strings,
    )


def build_label(source: RecordSource, rows: sa.FromClause) -> Expression | None:
    """Build the text to show beside a row's id: its text columns or its first fields, if any."""
    features = source.features
    label_count = MAX_LABEL_FIELDS if features.fields else len(features.text)
    label_cells = get_feature_cells(source, rows)[:label_count]
    if not label_cells:
        return None
    cell_texts = sa.func.list_value(*map(cells.format_cell, label_cells))
    texts = cells.map_list(cell_texts, lambda text: cells.parse_text(text, features.missing))
    return sa.func.list_aggregate(texts, "string_agg", " · ", type_=sa.Text)


def build_search_fields(
    features: FeatureConfig, text: Expression, *, is_ascii: bool
) -> RecordFields:
    """Build the encoder's input for a query that is one `text`."""
    if not features.text:
        raise SqlsimError("text= needs records that have text columns. Pass an id or a record.")
    return RecordFields(QUERY_ENTITY_ID, [(text, 1)], (), None, is_ascii, is_search=True)


def build_query_fields(source: RecordSource, record: Any, length: int | None) -> RecordFields:
    """Build the encoder's input for a `record` that is `{column: value}`, or `length` numbers."""
    features = source.features
    if hasattr(record, "items"):
        row = extract_column_values(features, dict(record.items()))
        record = row[0] if len(features.vector) == 1 else row
    elif not features.is_dense:
        raise SqlsimError(f"Pass a record as a dict, such as {{{features.columns[0]!r}: …}}.")
    if not features.is_dense:
        return _build_sparse_fields(source, QUERY_ENTITY_ID, [*map(bind_cell, record)])
    if not isinstance(record, Iterable) or isinstance(record, str):
        record = [record]
    numbers = [_parse_query_number(features, value) for value in record]
    if length is not None and len(numbers) != length:
        raise SqlsimError(f"The query has {len(numbers)} values, and each row has {length}.")
    return RecordFields(
        QUERY_ENTITY_ID,
        (),
        (),
        sa.cast(sa.literal(repr(numbers).replace("None", "NULL")), DOUBLE_ARRAY),
    )


def _parse_query_number(features: FeatureConfig, value: object) -> float | None:
    if features.numbers and cells.is_missing_value(value, features.missing):
        return None
    return validate_number("Each value", value, -MAX_RATING_MAGNITUDE, MAX_RATING_MAGNITUDE)


def extract_column_values(features: FeatureConfig, record: Mapping[Any, Any]) -> list[Any]:
    """Return the value of `record` for each compared column. Other keys are ignored."""
    values_by_name = {str(name).casefold(): value for name, value in record.items()}
    absent = [name for name in features.columns if name.casefold() not in values_by_name]
    if absent and (features.is_dense or absent == features.columns):
        hint = format_suggestion(absent[0], record) or " Pass None for a value that is unknown."
        raise SqlsimError(f"The record has no {absent[0]!r}.{hint}")
    return [values_by_name.get(name.casefold()) for name in features.columns]


def to_valid_text(value: object) -> str:
    """Convert `value` to text without NUL characters or lone surrogates."""
    return (to_cell_text(value) or "").replace("\0", " ").encode(errors="replace").decode()


def bind_cell(value: object) -> Expression:
    """Bind a Python value as the text that `cells.format_cell` would give."""
    return sa.cast(sa.literal(to_valid_text(cells.format_value(value)) or None, sa.Text), sa.Text)
