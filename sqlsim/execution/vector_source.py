"""The contract between `Side` and its two kinds of input: ratings, and a table's records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.functions import Expression
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.cte import Query
from sqlsim.query.pipeline import Profile
from sqlsim.query.source import Axis, RatingSource
from sqlsim.sources.dataset import VectorDataset
lazy from sqlsim.execution.workspace import Workspace


class WorkspaceVectors(NamedTuple):
    """Every entity of a vector source, copied into a workspace."""

    vectors: sa.FromClause  # (entity, feature, value)
    ids: Query  # also those of the entities without a vector
    fetch_labels: Callable[[Query], dict[Any, str]]  # of the ids that a query selects


class VectorSource(ABC):
    """Provides (entity, feature, value) from a relation in the database of `backend`."""

    backend: Backend
    axis: Axis

    @property
    @abstractmethod
    def dataset(self) -> VectorDataset:
        """The dataset that live statements read, as of the last `synchronize_dataset`."""

    @property
    @abstractmethod
    def id_column(self) -> Expression:
        """The entities' id column, with its name and type."""

    def synchronize_dataset(self) -> VectorDataset:
        """Bring `dataset` up to the relation's current version, and return it."""
        return self.dataset

    @abstractmethod
    def parse_scoring(self, metric: str | None, options: Mapping[str, Any]) -> SimilarityConfig:
        """Validate a call's metric and scoring options, with this source's defaults."""

    def build_standalone_source(self, scoring: SimilarityConfig) -> RatingSource:
        """Return a source for a statement that the caller runs on their own database."""
        return self.dataset.get_source_for(scoring)

    @abstractmethod
    def fetch_profile(
        self,
        profile: object,
        text: str | None,
        scoring: SimilarityConfig,
        *,
        skip_unknown: bool = False,
    ) -> str:
        """Return (feature, value) as JSON rows, for a `profile` or a `text` that is not stored."""

    def build_profile_query(
        self, profile: object, text: str | None, scoring: SimilarityConfig
    ) -> Profile:
        """Return the rows of `fetch_profile` as a part of a standalone statement."""
        return sa.literal(self.fetch_profile(profile, text, scoring))

    @abstractmethod
    def serialize_source(self, scoring: SimilarityConfig) -> dict[str, Any]:
        """Return the JSON from which a refresh finds these vectors again."""

    @abstractmethod
    def copy_vectors(
        self, workspace: Workspace, scoring: SimilarityConfig, within: Sequence[str]
    ) -> WorkspaceVectors:
        """Copy all vectors. Entities that differ in the `within` columns share no feature."""
