"""The job for a table of neighbours that has fitted weights, a trend, or both."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sqlsim.errors import SqlsimError
from sqlsim.execution.snapshot import SnapshotTables, bind_snapshot_filters, build_ratings_query
from sqlsim.execution.workspace import Workspace
from sqlsim.query.cte import Query
from sqlsim.query.source import AXES, ITEMS
from sqlsim.query.trend import TREND_OPTIONS, TrendConfig, require_times
from sqlsim.recommender.fit_options import FIT_OPTIONS, FitConfig
from sqlsim.recommender.ridge import compute_fitted_neighbors
from sqlsim.sources.dataset import Dataset
from sqlsim.tables import statistics
from sqlsim.tables.definition import TableDefinition
from sqlsim.tables.jobs import RATINGS_INPUT, JobResult, NeighborsJob

TIMED_RATINGS_INPUT = "timed_ratings"


def add_recommender_options(
    definition: TableDefinition, options: Mapping[str, Any]
) -> TableDefinition:
    """Validate the `options` of `fit` and `trend`, and add those that are set to `definition`."""
    fit, trend = FitConfig.parse(options), TrendConfig.parse(options)
    side = definition.options["of"]
    if fit and side != ITEMS.name:
        raise SqlsimError(f"fit='ridge' fits the weights of items, not of {side}. Remove fit.")
    if trend and side not in AXES:
        raise SqlsimError(f"trend needs the times of ratings, which {side} lack. Remove trend.")
    stored_options = {
        **definition.options,
        **(fit.to_options() if fit else {}),
        **(trend.to_options() if trend else {}),
    }
    return replace(definition, options=stored_options)


class FittedNeighborsJob(NeighborsJob):
    """Under `fit`, any new rating may change every weight, so each refresh is a full build."""

    def __init__(self, dataset: Dataset, definition: TableDefinition) -> None:
        self.fit = FitConfig.parse(definition.options)
        self.trend = TrendConfig.parse(definition.options)
        plain_options = {
            name: value
            for name, value in definition.options.items()
            if name not in (*FIT_OPTIONS, *TREND_OPTIONS)
        }
        super().__init__(dataset, replace(definition, options=plain_options))
        if self.fit is not None:
            self.can_update = self.is_distance = False
        if self.trend is not None:
            self.source = dataset.get_source_for(require_times(self.scoring, self.trend))
            self.needs_all_ratings = True

    def build_inputs(self) -> dict[str, Query]:
        """Build the input queries, and one for the ratings with times if `trend` needs it."""
        inputs = super().build_inputs()
        if self.trend is not None and self.scoring.half_life is None:  # else the ratings have times
            timed_scoring = require_times(self.scoring, self.trend)
            inputs[TIMED_RATINGS_INPUT] = build_ratings_query(self.source, timed_scoring)
        return inputs

    def compute_lists(self, workspace: Workspace, copies: SnapshotTables) -> JobResult:
        if self.fit is None:
            return super().compute_lists(workspace, copies)
        ranking = bind_snapshot_filters(self.ranking, copies)
        rows, item_count = compute_fitted_neighbors(
            workspace, copies[RATINGS_INPUT], self.scoring, self.fit, ranking
        )
        return JobResult(rows, item_count)

    def compute_item_statistics(
        self, workspace: Workspace, copies: SnapshotTables
    ) -> tuple[Query, list[float] | None]:
        query, rating_scale = super().compute_item_statistics(workspace, copies)
        if self.trend is not None:
            query = statistics.select_item_statistics(
                copies.get(TIMED_RATINGS_INPUT, copies[RATINGS_INPUT]),
                with_biases=self.fits_biases,
                filters=bind_snapshot_filters(self.ranking, copies) if self.axis is ITEMS else None,
                trend=self.trend,
            )
        return query, rating_scale
