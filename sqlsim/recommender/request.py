"""A live request for predictions or recommendations, as the `Executor` takes it."""

from typing import NamedTuple

from sqlsim.execution.executor import Workload
from sqlsim.execution.snapshot import (
    SnapshotInputs,
    SnapshotTables,
    bind_snapshot_filters,
    build_filter_inputs,
    build_raw_rows_query,
    build_snapshot_source,
)
from sqlsim.query.cte import Query
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import RatingSource
from sqlsim.recommender import statements
from sqlsim.recommender.model import RecommenderConfig
from sqlsim.recommender.user import ActiveUser


class RecommendationRequest(NamedTuple):
    """The arguments of the statement builders in `statements.py`."""

    source: RatingSource
    model: RecommenderConfig
    ranking: RankingConfig = RankingConfig()

    def replace_source(self, source: RatingSource) -> RecommendationRequest:
        return self._replace(source=source)

    def build_inputs(self) -> SnapshotInputs:
        source, model, ranking = self
        item_id = model.build_item_id_column(source.select_rows().subquery().c.item_id)
        return (
            {"ratings": build_raw_rows_query(source, model.ratings_config)}
            | model.build_snapshot_inputs()
            | build_filter_inputs(ranking, item_id)
        )

    def bind_copies(self, copies: SnapshotTables) -> RecommendationRequest:
        return RecommendationRequest(
            build_snapshot_source(self.source, copies["ratings"]),
            self.model.bind_snapshot_tables(copies),
            bind_snapshot_filters(self.ranking, copies),
        )

    def estimate_workload(self, user: ActiveUser | None = None) -> Workload:
        """Describe the scoring of every item for `user`, or without one, of a few pairs."""
        source, model, _ = self
        is_live = model.table is None  # stored neighbours need no self-join
        workload = Workload(is_multi_pass=model.needs_multiple_passes, scans_ratings=is_live)
        if user is None:
            return workload

        def count_join_rows(limit: int) -> Query:
            return statements.build_join_count_query(
                source, model, user.to_parameter(), limit, is_profile=user.is_profile
            )

        return workload._replace(
            count_join_rows=count_join_rows if is_live and not user.is_empty else None,
            # An unknown id may be one that DuckDB cannot even compare.
            can_copy=lambda: not user.resolve_id().is_empty,
        )
