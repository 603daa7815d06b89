"""A table's rows as vectors, which are encoded again whenever the rows change."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.execution.snapshot import compute_digests
from sqlsim.execution.vector_source import VectorSource, WorkspaceVectors
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import encode_json_rows
from sqlsim.query.pipeline import Profile
from sqlsim.query.source import RECORDS, RatingSource
from sqlsim.records import batch, files, sources
from sqlsim.records.dataset import EncodedRecords, RecordDataset
from sqlsim.records.features import FeatureConfig
from sqlsim.records.field_dataset import NO_SQL_MESSAGE, FieldDataset
from sqlsim.records.sources import RecordSource
from sqlsim.sources.columns import AUTO
from sqlsim.sources.relation import track_relation
from sqlsim.sources.versions import VersionedValue
from sqlsim.tables.definition import serialize_relation


class RecordVectors(VectorSource):
    axis = RECORDS

    def __init__(self, backend: Backend, source: Any, options: Mapping[str, Any]) -> None:
        self.backend, features = backend, FeatureConfig.parse(options)
        if sources.is_table(source):
            for option in sources.FILE_OPTIONS & options.keys():
                raise SqlsimError(f"{option}= is for a file, and {source!r:.60} is a table.")
            backend.require_feature("records")
            id_column = options.get("id_column", AUTO)
            build_source = partial(sources.build_table_source, features, id_column)
            self._source = track_relation(backend, source, build_source)
        else:
            self._source = VersionedValue(
                partial(files.load_data_source, backend, source, features, options),
                # A forked process cannot use its parent's copy.
                lambda: (os.getpid(), files.get_file_version(source)),
            )
        self._source.get()
        self._encoded = VersionedValue(self._encode_rows, self._fetch_row_version)

    def get_record_source(self) -> RecordSource:
        """Return the rows, which are read again if their file or their table's columns changed."""
        return self._source.get()

    @property
    def dataset(self) -> RecordDataset:
        return self._encoded.get_last()

    @property
    def id_column(self) -> Expression:
        record_source = self._source.get_last()
        return sa.column(record_source.id_column, record_source.id_type)

    def synchronize_dataset(self) -> RecordDataset:
        """Return the encoded records, which are encoded again if their source changed."""
        return self._encoded.get()

    def _fetch_row_version(self) -> object:
        """Fetch a value that changes with the rows, if their vectors are stored in a copy."""
        record_source = self.get_record_source()
        is_encoded_copy = not (record_source.is_copy or _is_read_in_place(record_source))
        digest = is_encoded_copy and compute_digests(
            record_source.backend, {"rows": record_source.select_rows()}
        )
        return os.getpid(), record_source, digest

    def _encode_rows(self) -> RecordDataset:
        record_source = self._source.get_last()
        if record_source.features.fields:
            return FieldDataset.from_snapshot(record_source)
        encode = (
            EncodedRecords.from_live_table
            if _is_read_in_place(record_source)
            else EncodedRecords.from_snapshot
        )
        return encode(record_source)

    def get_features(self) -> FeatureConfig:
        """Return the compared columns. Any fields have the types inferred from the current rows."""
        features = self.get_record_source().features
        if not features.fields:
            return features
        return cast(FieldDataset, self.synchronize_dataset()).features

    def parse_scoring(self, metric: str | None, options: Mapping[str, Any]) -> SimilarityConfig:
        return self._source.get_last().features.parse_similarity_config(metric, options)

    def build_standalone_source(self, scoring: SimilarityConfig) -> RatingSource:
        """Build a source that encodes the records in SQL, for a statement that the caller runs."""
        return self._encode_in_sql().get_source_for(scoring)

    def _encode_in_sql(self) -> EncodedRecords:
        record_source = self._source.get_last()
        if record_source.features.fields:
            raise SqlsimError(NO_SQL_MESSAGE)
        if record_source.is_copy or not record_source.backend.can_encode:
            raise SqlsimError(
                f"SQL for records needs a table in DuckDB, and {record_source.name} is not one. "
                "Ask for the result itself."
            )
        return EncodedRecords.from_live_table(record_source)

    def fetch_profile(
        self,
        profile: object,
        text: str | None,
        scoring: SimilarityConfig,
        *,
        skip_unknown: bool = False,
    ) -> str:
        dataset = cast(EncodedRecords, self.dataset)
        return encode_json_rows(map(tuple, dataset.fetch_profile_rows(profile, text, scoring)))

    def build_profile_query(
        self, profile: object, text: str | None, scoring: SimilarityConfig
    ) -> Profile:
        return self._encode_in_sql().build_profile_query(profile, text, scoring)

    def serialize_source(self, scoring: SimilarityConfig) -> dict[str, Any]:
        record_source = self.get_record_source()
        if record_source.is_copy:
            raise SqlsimError(
                f"{record_source.name} is not in the database, so a table of its neighbours could "
                "not be refreshed or scheduled. Store the rows in a table, or pass into= to match."
            )
        # A refresh must compare the same fields, whatever it would infer from later rows.
        columns = {"id_column": record_source.id_column, "features": self.get_features().to_json()}
        return serialize_relation(record_source.backend, record_source.relation) | columns

    def copy_vectors(
        self, workspace: Workspace, scoring: SimilarityConfig, within: Sequence[str]
    ) -> WorkspaceVectors:
        record_source = self.get_record_source()
        copy = workspace.copy_from("rows", record_source.backend, record_source.select_rows(within))
        rows = batch.RecordTable(record_source, copy, copy.c.id)
        return WorkspaceVectors(
            batch.compute_vectors(workspace, [rows], scoring),
            sa.select(copy.c.id),
            partial(batch.fetch_labels, workspace, rows),
        )


def _is_read_in_place(record_source: RecordSource) -> bool:
    """Whether the columns are DuckDB arrays, which need no encoding and so no copy."""
    return bool(record_source.features.vector) and record_source.backend.can_encode
