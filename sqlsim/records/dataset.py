"""What live requests on records read: their ids, labels and vectors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.execution.snapshot import build_fingerprint
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import open_persistent_workspace
from sqlsim.functions import Expression, double
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.attributes import select_ids
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.source import RECORDS, Axis, RatingSource
from sqlsim.query.types import DOUBLE, ColumnType
from sqlsim.records import checks, encoding, fields
from sqlsim.records.features import FeatureConfig
from sqlsim.records.sources import RecordSource
from sqlsim.results.columns import IdLabels
from sqlsim.sources.dataset import VectorDataset
from sqlsim.sources.lookups import select_any_row
from sqlsim.sources.versions import VersionedValue

INTEGER = ColumnType("INTEGER", int)
_SEARCH_TEXT = sa.bindparam("sqlsim_text", type_=sa.Text)


class RecordDataset(VectorDataset):
    """The ids and labels of `rows`, which are `record_source.select_rows()` or a copy of them."""

    def __init__(self, backend: Backend, record_source: RecordSource, rows: sa.FromClause) -> None:
        super().__init__(backend)
        self.record_source, self.rows = record_source, rows
        id = sa.type_coerce(rows.c.id, record_source.id_type).label("id")
        self._ids = sa.select(id).subquery()

    def get_id_column(self, axis: Axis) -> Expression:
        return self._ids.c.id

    def build_id_hint(self, axis: Axis, id: object) -> str:
        if not self.fetch_rows(select_any_row(self.rows)):
            return f" There are no rows in {self.record_source.name}."
        hint = super().build_id_hint(axis, id)
        is_searchable = self.record_source.features.text and isinstance(id, str)
        return f"{hint} To search by text, pass text={id!r}." if is_searchable else hint

    def fetch_labels(self, axis: Axis, ids: Iterable[object]) -> IdLabels:
        if axis is not RECORDS:
            return IdLabels(None)
        id_type = self.record_source.id_type
        label = fields.build_label(self.record_source, self.rows)
        if label is None:
            return IdLabels(id_type)
        labels = self._fetch_values(self.rows.c.id, label, map(id_type.parse_id, ids))
        return IdLabels(id_type, labels, has_labels=True)

    def _fetch_values(
        self, key: Expression, value: Expression, keys: Iterable[Any]
    ) -> dict[Any, Any]:
        """Fetch `{key: value}` for the rows that have one of `keys` and a value."""
        ctes = CTEBuilder()
        is_requested = key.in_(select_ids(ctes, "requested_keys", tuple(keys), key.type))
        query = sa.select(key, value).where(is_requested, value.is_not(None))
        return dict(self.fetch_rows(ctes.build_query(query)))


@dataclass(frozen=True, eq=False)
class Encoding:
    """A source's rows with their vectors and feature statistics. It is a statement cache key."""

    features: FeatureConfig
    id_type: ColumnType
    rows: sa.FromClause
    vectors: sa.FromClause  # as `encoding.build_vectors` returns them
    statistics: sa.FromClause  # as `encoding.build_feature_statistics` returns them
    arrays: sa.FromClause | None = None  # for the kind `vector`: (entity, vector), without NULLs

    @classmethod
    def build_queries(
        cls, source: RecordSource, rows: sa.FromClause, *, is_validated: bool
    ) -> Encoding:
        """Build subqueries that encode `rows` each time that they run.

        Unless `is_validated`, they raise for an invalid vector.
        """
        encoder_input, arrays = fields.build_fields(source, rows), None
        if source.features.vector:
            arrays = checks.select_vectors(source, rows, is_validated=is_validated).subquery()
            encoder_input = encoder_input._replace(entity=arrays.c.entity, vector=arrays.c.vector)
        ctes = CTEBuilder()
        ctes.reserve_names(rows)
        vectors, statistics = (
            ctes.build_query(sa.select(cte)).subquery()
            for cte in encoding.encode_records(ctes, source.features, [encoder_input])
        )
        return cls(source.features, source.id_type, rows, vectors, statistics, arrays)

    def build_source(self, value_column: str) -> RatingSource:
        """Build the pipeline's input, with the values in `value_column` of the vectors."""
        types = {"feature": INTEGER, "entity": self.id_type, value_column: DOUBLE}
        rows = sa.select(
            *(sa.type_coerce(self.vectors.c[name], types[name]).label(name) for name in types)
        ).subquery()
        feature, entity, value = rows.c
        return RatingSource(rows, feature, entity, value, arrays=self.arrays)

    def select_query_vector(self, record: encoding.RecordFields, value_column: str) -> Query:
        """Select (feature, value) for a `record` that is not among the rows."""
        ctes = CTEBuilder()
        ctes.reserve_names(self.rows)
        row_count = double(sa.select(sa.func.count()).select_from(self.rows).scalar_subquery())
        vector = encoding.encode_query_record(
            ctes, self.features, record, self.statistics, row_count
        )
        return ctes.build_query(sa.select(vector.c.feature, vector.c[value_column].label("value")))

    def select_search_vector(self, is_ascii: bool, value_column: str) -> Query:
        """Select (feature, value) for the text in the parameter `_SEARCH_TEXT`."""
        record = fields.build_search_fields(self.features, _SEARCH_TEXT, is_ascii=is_ascii)
        return self.select_query_vector(record, value_column)


class EncodedRecords(RecordDataset):
    """Records with their vectors, which are stored in a private copy or computed in place."""

    def __init__(
        self,
        backend: Backend,
        record_source: RecordSource,
        encoded: Encoding,
        vector_length: int | None = None,
    ) -> None:
        """Pass `vector_length` for a copy, which was validated when it was made."""
        super().__init__(backend, record_source, encoded.rows)
        self.encoded = encoded
        self._is_in_place = backend is record_source.backend
        self._encoder_input = fields.build_fields(record_source, encoded.rows)
        self._vector_length = (
            VersionedValue(self._validate_rows, self._fetch_shape_version)
            if self._is_in_place
            else VersionedValue(lambda: vector_length)
        )

    @classmethod
    def from_live_table(cls, source: RecordSource) -> EncodedRecords:
        """Encode in the source's own DuckDB. A file or a frame is parsed once, into a copy."""
        if source.is_copy:
            return cls.from_snapshot(source)
        rows = source.select_rows().subquery("records")
        return cls(source.backend, source, Encoding.build_queries(source, rows, is_validated=False))

    @classmethod
    def from_snapshot(cls, source: RecordSource) -> EncodedRecords:
        """Copy the rows into a private DuckDB, validate them, and store their vectors there."""
        with open_persistent_workspace(source.backend) as workspace, log_stage("Encode records"):
            rows = workspace.copy_from("rows", source.backend, source.select_rows())
            vector_length = checks.validate_records(workspace.connection, source, rows)
            if len(source.features.vector) == 1:
                parsed = select_with_columns(rows, c0=checks.parse_dense_row(source, rows))
                unparsed_rows, rows = rows, workspace.create_table_as("parsed_rows", parsed)
                workspace.drop_tables(unparsed_rows)
            encoded = Encoding.build_queries(source, rows, is_validated=True)
            if not source.features.vector:  # arrays are faster to read as they are
                vectors = sa.select(encoded.vectors).order_by(encoded.vectors.c.feature)
                statistics = workspace.create_table_as("statistics", sa.select(encoded.statistics))
                stored_vectors = workspace.create_table_as("vectors", vectors)
                encoded = replace(encoded, vectors=stored_vectors, statistics=statistics)
        return cls(workspace.backend, source, encoded, vector_length)

    def _validate_rows(self) -> int | None:
        with self.backend.read() as connection:
            return checks.validate_records(connection, self.record_source, self.rows)

    def _fetch_shape_version(self) -> object:
        """Fetch a fingerprint of the ids, and the first vector's length.

        Any other invalid change to a vector makes the statement that reads it fail.
        """
        vector = self._encoder_input.vector
        length = sa.null() if vector is None else checks.select_first_length(vector)
        return self.fetch_rows(sa.select(build_fingerprint(self.rows.c.id), length))

    def reinspect_source(self) -> None:
        """Validate the rows after an error, so that an invalid row is named as its cause."""
        self._vector_length.reload()

    def get_source_for(self, scoring: SimilarityConfig) -> RatingSource:
        self._vector_length.get()  # validates the rows if they changed
        if scoring.metric.family == "set" and scoring.is_dense:
            with self.backend.read() as connection:
                checks.validate_metric(connection, self._encoder_input, scoring)
        value_column = encoding.get_value_column_name(scoring)
        return self.backend.statements.get_statement(self.encoded.build_source, value_column)

    def build_profile_query(
        self, record: object, text: str | None, scoring: SimilarityConfig
    ) -> Query:
        """Select (feature, value) for `text`, or else for a `record` that is not stored."""
        if text is None:
            length = self._vector_length.get_last()
            encoder_input = fields.build_query_fields(self.record_source, record, length)
        else:
            text = fields.to_valid_text(text)
            encoder_input = fields.build_search_fields(
                self.encoded.features, sa.literal(text, sa.Text), is_ascii=text.isascii()
            )
        value_column = encoding.get_value_column_name(scoring)
        return self.encoded.select_query_vector(encoder_input, value_column)

    def fetch_profile_rows(
        self, record: object, text: str | None, scoring: SimilarityConfig
    ) -> Sequence[Any]:
        """Fetch the rows of `build_profile_query`. The statement for a text is cached."""
        if text is None:
            return self.fetch_rows(self.build_profile_query(record, text, scoring))
        text = fields.to_valid_text(text)
        query = self.backend.statements.get_statement(
            self.encoded.select_search_vector,
            text.isascii(),
            encoding.get_value_column_name(scoring),
        )
        return self.fetch_rows(query, {_SEARCH_TEXT.key: text})

    def fetch_feature_names(self, features: Iterable[Any]) -> dict[Any, Any]:
        if column_names := self.record_source.features.vector:
            return dict(enumerate(column_names, 1)) if len(column_names) > 1 else {}
        statistics = self.encoded.statistics
        return self._fetch_values(statistics.c.feature, statistics.c.name, features)
