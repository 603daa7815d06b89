"""Stores the normalized fields of records, with the ranges and tf-idf vectors that compare them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, double
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.pairs import QUERY_ENTITY_ID
from sqlsim.records import encoding
from sqlsim.records.features import FeatureConfig
from sqlsim.records.field_tables import FieldTable, build_field_text, build_field_value
from sqlsim.records.field_types import Field, build_magnitude

RANGED_TYPES = ("date", "number")
_TEXT_FEATURES = FeatureConfig(text={"text": 1})


class FieldRows(NamedTuple):
    """Some rows of a `FieldIndex`, or a query record in the same form."""

    values: sa.FromClause  # (entity, id, partition, value_0, value_1, …), with NULL if missing
    postings: sa.FromClause | None  # (entity, partition, field, feature, value) of the text fields

    def get_value(self, position: int) -> Expression:
        return self.values.c[f"value_{position}"]


class TokenStatistics(NamedTuple):
    """What encodes a query record's text as one text field was encoded."""

    features: sa.Table  # (feature, name, factor)
    row_count: int  # of the rows that have the field


@dataclass(frozen=True, eq=False)
class FieldIndex:
    """The rows of one or two tables. With two, a row's `id` is its entity number."""

    tables: Sequence[FieldTable]
    rows: FieldRows
    token_statistics: Mapping[int, TokenStatistics]  # by the position of each text field
    ranges: Mapping[int, float]  # by the position of each date and number field

    @property
    def fields(self) -> Sequence[Field]:
        return self.tables[0].fields

    @property
    def weights(self) -> Sequence[float]:
        return self.tables[0].weights

    @property
    def is_partitioned(self) -> bool:
        return self.tables[0].within is not None


def store_field_index(workspace: Workspace, tables: Sequence[FieldTable]) -> FieldIndex:
    """Normalize the fields of `tables`. Ranges and idf weights are computed over all of them."""
    with log_stage("Index fields") as stage:
        fields = tables[0].fields
        values = workspace.create_table_as("normal_forms", _select_normal_forms(tables))
        ranges = _fetch_ranges(workspace, tables, values)
        postings: sa.Table | None = None
        token_statistics: dict[int, TokenStatistics] = {}
        if any(field.type == "text" for field in fields):
            postings, token_statistics = _store_postings(workspace, fields, values)
            normal_forms = values
            query = _clear_tokenless_texts(FieldRows(values, postings), fields)
            values = workspace.create_table_as("field_values", query.order_by(values.c.entity))
            workspace.drop_tables(normal_forms)
        if stage.is_logged:
            stage.row_count = workspace.count_rows(values)
    return FieldIndex(tables, FieldRows(values, postings), token_statistics, ranges)


def _build_comparable_value(field: Field, normal_form: Expression) -> Expression:
    """Convert a date to days, so that it is parsed once and not for each pair."""
    return build_magnitude(field.type, normal_form) if field.type == "date" else normal_form


def _select_normal_forms(tables: Sequence[FieldTable]) -> Query:
    """Select the `values` of `FieldRows` for all `tables`, in entity order."""
    queries = []
    for table in tables:
        typed_id = sa.type_coerce(table.table.c.id, table.rows.record_source.id_type)
        key = typed_id if len(tables) == 1 else table.table.c.entity
        normal_forms = (
            _build_comparable_value(field, value).label(f"value_{position}")
            for position, (field, value) in enumerate(zip(table.fields, table.values, strict=True))
        )
        queries.append(
            sa.select(*table.table.c["entity", "within"], key.label("id"), *normal_forms)
        )
    entity, within, id, *values = sa.union_all(*queries).subquery().c
    partition: Expression = sa.literal(0)
    if tables[0].within is not None:
        partition = sa.case((within.is_not(None), sa.func.dense_rank().over(order_by=within)))
    partition = sa.cast(partition, sa.Integer).label("partition")
    return sa.select(entity, id, partition, *values).order_by(entity)


def _fetch_ranges(
    workspace: Workspace, tables: Sequence[FieldTable], values: sa.Table
) -> dict[int, float]:
    """Fetch the range of each date and number field. Raise if most of its cells are neither."""
    ranges = {}
    for position, field in enumerate(tables[0].fields):
        if field.type not in RANGED_TYPES:
            continue
        value = values.c[f"value_{position}"]
        for table in tables:
            text = table.texts[position]
            invalid_count, cell_count, example = workspace.fetch_first_row(
                sa.select(
                    sa.func.count().filter(value.is_(None)),
                    sa.func.count(),
                    sa.func.min(text).filter(value.is_(None)),
                ).where(values.c.entity == table.table.c.entity, text.is_not(None))
            )
            if 2 * invalid_count > cell_count:
                raise SqlsimError(
                    f"In {table.rows.record_source.name}, most cells of column "
                    f"{table.fields[position].name!r} are not a {field.type}, such as "
                    f"{example!r:.60}. Give it another type in fields=, or list the marker in "
                    "missing=."
                )
        value_range = workspace.fetch_scalar(sa.select(sa.func.max(value) - sa.func.min(value)))
        ranges[position] = float(value_range or 0)
    return ranges


def _store_postings(
    workspace: Workspace, fields: Sequence[Field], values: sa.Table
) -> tuple[sa.Table, dict[int, TokenStatistics]]:
    """Encode each text field by its own idf weights, and store all their postings together."""
    vector_tables, token_statistics = {}, {}
    for position, field in enumerate(fields):
        if field.type != "text":
            continue
        ctes = CTEBuilder()
        texts = encoding.RecordFields(
            values.c.entity, [(values.c[f"value_{position}"], 1)], (), None
        )
        vectors, statistics = encoding.encode_records(ctes, _TEXT_FEATURES, [texts])
        query = sa.select(*vectors.c["entity", "feature", "value"], *statistics.c["name", "factor"])
        query = query.where(vectors.c.feature == statistics.c.feature)
        stored = workspace.create_table_as("text_vectors", ctes.build_query(query))
        features = sa.select(*stored.c["feature", "name", "factor"]).distinct()
        vector_tables[position] = stored
        token_statistics[position] = TokenStatistics(
            workspace.create_table_as("token_statistics", features),
            workspace.fetch_scalar(sa.select(sa.func.count(stored.c.entity.distinct()))),
        )
    all_postings = _select_postings(values, vector_tables).subquery()
    postings = workspace.create_table_as(
        "postings", sa.select(all_postings).order_by(all_postings.c.entity)
    )
    workspace.drop_tables(*vector_tables.values())
    return postings, token_statistics


def _select_postings(values: sa.FromClause, vectors: Mapping[int, sa.FromClause]) -> Query:
    """Select the `postings` of `FieldRows` from the vectors of the text field at each position."""
    queries = (
        sa.select(
            values.c.entity,
            values.c.partition,
            sa.cast(position, sa.SmallInteger).label("field"),
            *field_vectors.c["feature", "value"],
        ).where(field_vectors.c.entity == values.c.entity)
        for position, field_vectors in vectors.items()
    )
    return sa.select(sa.union_all(*queries).subquery())


def _clear_tokenless_texts(rows: FieldRows, fields: Sequence[Field]) -> Query:
    """Select `rows.values` with NULL for each text that has no token, such as "---"."""
    values, postings = rows
    assert postings is not None
    texts = {}
    for position, field in enumerate(fields):
        if field.type == "text":
            entities = sa.select(postings.c.entity).where(postings.c.field == position)
            text = rows.get_value(position)
            texts[text.name] = sa.case((values.c.entity.in_(entities), text))
    return select_with_columns(values, **texts)


def build_query_record(
    ctes: CTEBuilder, index: FieldIndex, cell_texts: Sequence[Expression]
) -> FieldRows:
    """Add a record that is not stored, given the text of its cell for each field."""
    source = index.tables[0].rows.record_source
    texts = ctes.add_cte(
        "query_texts",
        sa.select(
            *(
                build_field_text(text, source.features).label(f"text_{position}")
                for position, text in enumerate(cell_texts)
            )
        ),
        materialized=True,
    )
    normal_forms = (
        _build_comparable_value(field, build_field_value(source, field, text)).label(
            f"value_{position}"
        )
        for position, (field, text) in enumerate(zip(index.fields, texts.c, strict=True))
    )
    keys = (QUERY_ENTITY_ID.label(name) for name in ("entity", "id", "partition"))
    values = ctes.add_cte("query_forms", sa.select(*keys, *normal_forms), materialized=True)
    if not index.token_statistics:
        return FieldRows(values, None)
    vectors = {
        position: encoding.encode_query_record(
            ctes,
            _TEXT_FEATURES,
            encoding.RecordFields(values.c.entity, [(values.c[f"value_{position}"], 1)], (), None),
            features,
            double(row_count),
        )
        for position, (features, row_count) in index.token_statistics.items()
    }
    postings = ctes.add_cte("query_postings", _select_postings(values, vectors), materialized=True)
    query = _clear_tokenless_texts(FieldRows(values, postings), index.fields)
    return FieldRows(ctes.add_cte("query_values", query, materialized=True), postings)
