"""`db.records(...)` for rows that are compared field by field, by the metric `gower`."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack, cast

import sqlalchemy as sa

from sqlsim.api import comparisons, requests
from sqlsim.api.declarations import should_skip_unknown, split_options, validate_option_names
from sqlsim.api.options import NeighborOptions, RecordOptions, ScoringOptions
from sqlsim.api.records import Records
from sqlsim.choices import Unknown
from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.execution.vector_source import VectorSource
from sqlsim.execution.workspace import Workspace
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.ranking import RankingConfig
from sqlsim.records import batch, gower_search
from sqlsim.records.features import FeatureConfig
from sqlsim.records.field_dataset import FieldDataset
from sqlsim.records.field_index import store_field_index
from sqlsim.records.field_tables import copy_field_tables, prepare_field_tables
from sqlsim.results.explanation import Explanation
from sqlsim.results.matrix import Matrix
from sqlsim.results.result import Result
from sqlsim.results.rows import Neighbor, Pair, RankedNeighbor
from sqlsim.sources.dataset import retrying


def create_records(backend: Backend, source: Any, options: RecordOptions) -> Records:
    """Return `FieldRecords` if `options` describe fields, and otherwise `Records`."""
    features = FeatureConfig.parse(validate_option_names("records", options, RecordOptions))
    return (FieldRecords if features.kind == "fields" else Records)(backend, source, options)


class FieldRecords(Records):
    """Overrides the live methods of `Side`, whose statements compare vectors."""

    @retrying
    def compare(
        self, a: object, b: object, metric: str | None = None, **options: Unpack[ScoringOptions]
    ) -> Pair:
        """Return the score of `a` and `b` with their overlap, the count of shared fields."""
        scoring, dataset = self._vectors.parse_scoring(metric, options), self._dataset
        return dataset.compare_pair(scoring, *dataset.resolve_ids(self._axis, (a, b)))

    @retrying
    def neighbors(
        self,
        id: object = None,
        metric: str | None = None,
        k: int | None = 10,
        *,
        text: str | None = None,
        unknown: Unknown = "error",
        **options: Unpack[NeighborOptions],
    ) -> Result[Neighbor]:
        """Return the `k` nearest rows to a stored id, or to a record `{column: value}`."""
        scoring, ranking = self._parse_ranked_request(metric, k, dict(options))
        dataset, skip_unknown = self._dataset, should_skip_unknown(unknown)
        if requests.is_stored_id(id, text):
            (stored_id,) = dataset.resolve_ids(self._axis, [id], skip_unknown=skip_unknown)
            rows = [] if stored_id is None else dataset.fetch_neighbors(scoring, ranking, stored_id)
        elif text is None:
            rows = dataset.fetch_record_neighbors(scoring, ranking, id)
        else:
            example = {dataset.features.columns[0]: text}
            raise SqlsimError(f"text= names no field. Pass a record, such as {example!r:.80}.")
        labels = dataset.fetch_labels(self._axis, (row[0] for row in rows))
        return Result(Neighbor, rows, {"id": labels})

    @retrying
    def neighbors_many(
        self,
        ids: Iterable[object] | None,
        metric: str | None = None,
        k: int | None = 10,
        *,
        unknown: Unknown = "error",
        **options: Unpack[NeighborOptions],
    ) -> Result[RankedNeighbor]:
        """Return the `k` nearest neighbours of each of `ids`, or of all rows if it is None."""
        scoring, ranking = self._parse_ranked_request(metric, k, dict(options))
        dataset, skip_unknown = self._dataset, should_skip_unknown(unknown)
        if ids is not None:
            requested_ids = requests.parse_id_list(ids)
            stored_ids = dataset.resolve_ids(self._axis, requested_ids, skip_unknown=skip_unknown)
            ranking = replace(ranking, ids=tuple(id for id in stored_ids if id is not None))
        rows = dataset.fetch_lists(scoring, ranking)
        labels = dataset.fetch_labels(self._axis, {id for row in rows for id in row[:2]})
        return Result(RankedNeighbor, rows, {"id": labels, "neighbor_id": labels})

    @retrying
    def matrix(
        self,
        ids: Iterable[object] | None = None,
        metric: str | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Matrix:
        """Score every pair among `ids`, or among all rows. The limit is 2,000 rows."""
        scoring, dataset = self._vectors.parse_scoring(metric, options), self._dataset
        stored_ids = comparisons.resolve_matrix_ids(dataset, self._axis, ids)
        cells = dataset.fetch_matrix_cells(scoring, stored_ids)
        labels = dataset.fetch_labels(self._axis, stored_ids)
        return Matrix(stored_ids, cells, labels, scoring.metric)

    @retrying
    def explain(
        self, a: object, b: object, metric: str | None = None, **options: Unpack[ScoringOptions]
    ) -> Explanation:
        """Return (field, type, x, y, similarity, weight, contribution) for each field."""
        scoring, dataset = self._vectors.parse_scoring(metric, options), self._dataset
        return dataset.explain_pair(scoring, *dataset.resolve_ids(self._axis, (a, b)))

    def _compute_components(
        self, workspace: Workspace, _: VectorSource, request: requests.MatchRequest
    ) -> comparisons.Components:
        tables = copy_field_tables(workspace, [self._vectors.get_record_source()], [request.within])
        index, rows = store_field_index(workspace, tables), tables[0].rows
        return comparisons.Components(
            gower_search.compute_components(workspace, index, request.scoring, request.ranking),
            sa.select(rows.table.c.id),
            partial(batch.fetch_labels, workspace, rows),
        )

    def _compute_matches(
        self,
        workspace: Workspace,
        left: batch.RecordTable,
        right: batch.RecordTable,
        request: requests.MatchRequest,
        one_to_one: bool,
    ) -> sa.Table:
        index = store_field_index(workspace, prepare_field_tables(workspace, [left, right]))
        return gower_search.compute_matches(
            workspace, index, request.scoring, request.ranking, one_to_one
        )

    @property
    def _dataset(self) -> FieldDataset:
        return cast(FieldDataset, self._vectors.dataset)

    def _parse_ranked_request(
        self, metric: str | None, k: object, options: dict[str, Any]
    ) -> tuple[SimilarityConfig, RankingConfig]:
        filters, scoring_options = split_options(options, *requests.RULE_OPTION_NAMES)
        scoring = self._vectors.parse_scoring(metric, scoring_options)
        return scoring, requests.parse_ranking(self._vectors, scoring, k, filters)
