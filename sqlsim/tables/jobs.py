"""A job declares the inputs of one kind of materialized table, and computes its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from hashlib import sha256
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import DatabaseError, SqlsimError
from sqlsim.execution.cost import warn_if_expensive
from sqlsim.execution.snapshot import (
    SnapshotTables,
    bind_snapshot_filters,
    build_filter_inputs,
    build_ratings_query,
    build_raw_rows_query,
)
from sqlsim.execution.top_k import compute_top_k, prepare_vectors
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.query import decay
from sqlsim.query.cte import Query
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import AXES, ITEMS, RatingSource
from sqlsim.query.types import ColumnType
from sqlsim.sources.dataset import Dataset
from sqlsim.tables import entity_state, statistics
from sqlsim.tables.catalog import RESULT_COLUMNS, CatalogEntry
from sqlsim.tables.definition import TableDefinition, pop_ranking_options

RATINGS_INPUT = "ratings"
FORMULA_INPUT = "formula"  # stands for a custom metric's definition, which its author may edit

# By `definition.kind`. Each factory takes the result of `definition.create_dataset`.
type JobFactories = Mapping[str, Callable[[Any, TableDefinition], Job]]


class EntitySummaries(NamedTuple):
    """The parts of each entity's state that a build computes. See `entity_state`."""

    vector_summaries: sa.FromClause
    runners_up: sa.FromClause


@dataclass(frozen=True)
class JobResult:
    """The rows of a table and of its metadata, all in a workspace."""

    rows: sa.FromClause
    entity_count: int
    _: KW_ONLY
    fingerprints: sa.FromClause | None = None  # rows for `sqlsim_fingerprints`, without `name`
    item_statistics: Query | None = None  # the rows of `statistics.select_item_statistics`
    rating_scale: list[float] | None = None  # the ratings' mean, minimum and maximum
    entity_summaries: EntitySummaries | None = None  # if the next refresh can be incremental


class Job(ABC):
    """A table's definition, validated against the current state of the database."""

    source: RatingSource | None = None  # None for records, whose job validates their ids
    columns: dict[str, Any]  # the table's types by column name; the first and `rank` are its key
    item_type: ColumnType | None = None  # the item ids' type, if the result has item statistics
    is_distance = False  # whether a smaller score is better

    @abstractmethod
    def build_inputs(self) -> dict[str, Query]:
        """Build a query for everything that the rows depend on. Each starts with an id column."""

    @abstractmethod
    def compute_result(self, workspace: Workspace, copies: SnapshotTables) -> JobResult:
        """Compute all the rows from the `copies` of the inputs."""


def create_job(jobs: JobFactories, backend: Backend, entry: CatalogEntry) -> Job:
    """Inspect the source of `entry` again, and create the job for its definition."""
    dataset = entry.definition.create_dataset(backend)
    backend.invalidate_id_cache()
    try:
        if isinstance(dataset, Dataset):
            dataset.reinspect_source()
    except DatabaseError:
        raise
    except SqlsimError as error:
        hint = f"If the source has changed permanently, materialize {entry.name!r} again."
        raise SqlsimError(f"{error} {hint}" if entry.refreshed_at else str(error)) from error
    return jobs[entry.definition.kind](dataset, entry.definition)


def build_result_columns(kind: str, key_type: object, result_id_type: object) -> dict[str, Any]:
    """Return the column types of a table of `kind`, by column name."""
    types = (key_type, result_id_type, sa.BigInteger, sa.Double, sa.BigInteger)
    return dict(zip(RESULT_COLUMNS[kind], types, strict=True))


def build_formula_input(scoring: SimilarityConfig) -> dict[str, Query]:
    """Build an input that changes with a custom metric's definition. A built-in one has none."""
    if scoring.metric.is_built_in:
        return {}
    digest = sha256(scoring.canonical_definition.encode()).hexdigest()
    return {FORMULA_INPUT: sa.select(sa.literal(digest, sa.Text).label("digest"))}


class NeighborsJob(Job):
    """The nearest neighbours of every user or item."""

    def __init__(self, dataset: Dataset, definition: TableDefinition) -> None:
        options = dict(definition.options)
        self.axis = AXES[options.pop("of")]
        ranking_options = pop_ranking_options(options)
        self.scoring = scoring = SimilarityConfig.parse(options)
        self.source: RatingSource = dataset.get_source_for(scoring)
        self.is_distance = scoring.metric.distance
        id_type = self.source.get_id_type(self.axis)
        self.ranking = ranking = RankingConfig.parse(scoring.metric, id_type, **ranking_options)
        self.columns = build_result_columns("neighbors", id_type, id_type)
        self.item_type = self.source.get_id_type(ITEMS)
        # Only the metrics that compare ratings on their own scale are meant for predictions.
        self.fits_biases = scoring.metric.family == "shared" and dataset.source_info.has_ratings
        # Whether a refresh may be incremental.
        self.can_update = (
            scoring.is_local
            and scoring.is_reversible
            and ranking.ids is None
            and not ranking.has_rules
        )
        # Whether even an incremental refresh needs all the ratings, to fit or to centre them.
        self.needs_all_ratings = self.fits_biases or scoring.metric.values is not None

    def build_inputs(self) -> dict[str, Query]:
        entity = self.source.select_rows().subquery().c[self.axis.entity]
        return {
            RATINGS_INPUT: build_ratings_query(self.source, self.scoring),
            **build_filter_inputs(self.ranking, entity),
            **build_formula_input(self.scoring),
        }

    def bind_filters(self, copies: SnapshotTables) -> RankingConfig:
        """Return the ranking over the `copies` of its filter queries."""
        return bind_snapshot_filters(self.ranking, copies)

    def select_raw_ratings(self) -> Query:
        """Select the usable rows in the time window, with their duplicates unresolved."""
        rows = build_raw_rows_query(self.source, self.scoring).subquery()
        query = sa.select(rows)
        if self.scoring.since is not None:
            query = query.where(rows.c.rated_at >= self.scoring.since)
        if self.scoring.until is not None:
            query = query.where(rows.c.rated_at < self.scoring.until)
        return query

    def select_fingerprinted_rows(self) -> Query:
        """Select (entity, feature, ...): all that decides the ratings, without a costly merge."""
        rows = self.select_raw_ratings().subquery()
        query = sa.select(*self.axis.get_columns(rows), rows.c.rating)
        if "rated_at" in rows.c and self.source.duplicates == "last":
            query = query.add_columns(rows.c.rated_at)
        if self.scoring.half_life:
            query = query.add_columns(decay.normalize_future_time(rows.c.rated_at).label("time"))
        return query

    def compute_result(self, workspace: Workspace, copies: SnapshotTables) -> JobResult:
        item_statistics, rating_scale = self.compute_item_statistics(workspace, copies)
        result = self.compute_lists(workspace, copies)
        return replace(result, item_statistics=item_statistics, rating_scale=rating_scale)

    def compute_lists(self, workspace: Workspace, copies: SnapshotTables) -> JobResult:
        """Compute every entity's list, and its summaries if the next refresh can use them."""
        scoring, ranking = self.scoring, self.bind_filters(copies)
        ratings = copies[RATINGS_INPUT]
        if ranking.ids is None:
            warn_if_expensive(workspace, ratings, self.axis, scoring)
        vectors = prepare_vectors(workspace, ratings, self.axis, scoring)
        if not (self.can_update and workspace.is_private):
            return JobResult(*compute_top_k(workspace, vectors, scoring, ranking))
        ranked, entity_count = compute_top_k(
            workspace, vectors, scoring, replace(ranking, k=ranking.k + 1)
        )
        summaries = EntitySummaries(
            entity_state.select_vector_summaries(ratings, vectors, self.axis, scoring).subquery(),
            entity_state.select_runners_up(ranked, scoring.metric, ranking.k).subquery(),
        )
        rows = sa.select(ranked).where(ranked.c.rank <= ranking.k).subquery()
        return JobResult(rows, entity_count, entity_summaries=summaries)

    def compute_item_statistics(
        self, workspace: Workspace, copies: SnapshotTables
    ) -> tuple[Query, list[float] | None]:
        """Return the query for the items' statistics, and the rating scale if it has biases."""
        ratings = copies[RATINGS_INPUT]
        filters = self.bind_filters(copies) if self.axis is ITEMS else None
        query = statistics.select_item_statistics(
            ratings, with_biases=self.fits_biases, filters=filters
        )
        if not self.fits_biases:
            return query, None
        rating_scale = list(workspace.fetch_first_row(statistics.select_rating_scale(ratings)))
        return query, None if None in rating_scale else rating_scale
