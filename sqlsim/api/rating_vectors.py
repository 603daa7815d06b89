"""One side of the ratings as vectors: users over their items, or items over their users."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.vector_source import VectorSource, WorkspaceVectors
from sqlsim.functions import Expression
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import encode_json_rows
from sqlsim.query.source import Axis
from sqlsim.sources.dataset import Dataset
from sqlsim.sources.profiles import TextProfile, parse_profile
from sqlsim.tables.definition import serialize_source
lazy from sqlsim.execution.executor import can_copy_ids
lazy from sqlsim.execution.snapshot import build_ratings_query
lazy from sqlsim.execution.top_k import prepare_vectors
lazy from sqlsim.execution.workspace import Workspace


class RatingVectors(VectorSource):
    """The `VectorSource` of `db.users` or `db.items`, whichever `axis` is."""

    def __init__(self, dataset: Dataset, axis: Axis) -> None:
        self._dataset, self.backend, self.axis = dataset, dataset.backend, axis

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @property
    def id_column(self) -> Expression:
        return self._dataset.source.get_id_column(self.axis)

    def parse_scoring(self, metric: str | None, options: Mapping[str, Any]) -> SimilarityConfig:
        return SimilarityConfig.parse({"metric": metric, **options})

    def fetch_profile(
        self,
        profile: object,
        text: str | None,
        scoring: SimilarityConfig,
        *,
        skip_unknown: bool = False,
    ) -> str:
        find_ids = partial(self._dataset.resolve_ids, self.axis.opposite, skip_unknown=skip_unknown)
        subject = profile if text is None else TextProfile(text)
        return encode_json_rows(parse_profile(self._dataset, self.axis, subject, scoring, find_ids))

    def serialize_source(self, scoring: SimilarityConfig) -> dict[str, Any]:
        self._dataset.get_source_for(scoring)  # raises if the source does not support `scoring`
        return serialize_source(self._dataset)

    def copy_vectors(
        self, workspace: Workspace, scoring: SimilarityConfig, within: Sequence[str]
    ) -> WorkspaceVectors:
        if within:
            raise SqlsimError("within names a column of records. Use db.records(), or omit within.")
        dataset, axis = self._dataset, self.axis
        source = dataset.get_source_for(scoring)
        if not can_copy_ids(self.backend, source):
            raise SqlsimError("groups needs ids of one type. Cast them to text in a view.")
        ratings = workspace.copy_from("ratings", self.backend, build_ratings_query(source, scoring))
        return WorkspaceVectors(
            prepare_vectors(workspace, ratings, axis, scoring),
            sa.select(ratings.c[axis.entity].label("id")).distinct(),
            lambda ids: dataset.fetch_labels(axis, (id for (id,) in workspace.fetch_rows(ids))),
        )
