"""Live requests on records that are compared field by field."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import open_persistent_workspace, open_workspace
from sqlsim.functions import bytewise
from sqlsim.metrics import SimilarityConfig
from sqlsim.query.attributes import select_ids
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.ranking import RankingConfig, select_top_k
from sqlsim.query.source import RatingSource
from sqlsim.records import fields, gower, gower_search
from sqlsim.records.dataset import RecordDataset
from sqlsim.records.features import FeatureConfig
from sqlsim.records.field_index import FieldIndex, build_query_record, store_field_index
from sqlsim.records.field_tables import copy_field_tables
from sqlsim.records.sources import RecordSource
from sqlsim.results.field_explanation import FieldExplanation, FieldSimilarity
from sqlsim.results.rows import Pair

MAX_LIVE_PAIRS = 100_000  # in one statement, which then needs about 20 MB
NO_SQL_MESSAGE = (
    "gower has no standalone SQL, because its fields are indexed in a private database. "
    "Ask for the result itself, or store it with materialize."
)

_LEFT_ID: sa.BindParameter[Any] = sa.bindparam("sqlsim_a")
_RIGHT_ID: sa.BindParameter[Any] = sa.bindparam("sqlsim_b")


class FieldDataset(RecordDataset):
    """A private copy of a source's rows, with the index of their fields. All ids are stored ids."""

    def __init__(self, backend: Backend, index: FieldIndex, row_count: int) -> None:
        (self._table,) = index.tables
        super().__init__(backend, self._table.rows.record_source, self._table.rows.table)
        self.index, self._row_count = index, row_count

    @classmethod
    def from_snapshot(cls, source: RecordSource) -> FieldDataset:
        """Copy the rows into a private DuckDB, validate them, and index their fields there."""
        with open_persistent_workspace(source.backend) as workspace:
            index = store_field_index(workspace, copy_field_tables(workspace, [source]))
            return cls(workspace.backend, index, workspace.count_rows(index.rows.values))

    @property
    def features(self) -> FeatureConfig:
        """The source's configuration, with the fields and types that were inferred."""
        types = {field.name: field.type for field in self.index.fields}
        weights = dict(zip(types, self.index.weights, strict=True))
        return replace(
            self.record_source.features,
            fields=dict(types),
            weights={name: weight for name, weight in weights.items() if weight != 1},
            is_automatic=False,
        )

    def get_source_for(self, scoring: SimilarityConfig) -> RatingSource:
        raise SqlsimError(NO_SQL_MESSAGE)

    def _resolve_scoring(self, scoring: SimilarityConfig) -> SimilarityConfig:
        return gower.resolve_min_overlap(scoring, len(self.index.fields))

    def compare_pair(self, scoring: SimilarityConfig, left_id: object, right_id: object) -> Pair:
        query = self.backend.statements.get_statement(
            _select_pair_score, self.index, self._resolve_scoring(scoring)
        )
        ((score, overlap),) = self.fetch_rows(
            query, {_LEFT_ID.key: left_id, _RIGHT_ID.key: right_id}
        )
        return Pair(
            left_id, right_id, scoring.metric.undefined if score is None else score, overlap
        )

    def fetch_neighbors(
        self, scoring: SimilarityConfig, ranking: RankingConfig, id: object
    ) -> Sequence[Any]:
        """Fetch (id, score, overlap) for the neighbours of the row `id`, best first."""
        query = self.backend.statements.get_statement(
            _select_neighbors, self.index, self._resolve_scoring(scoring), ranking
        )
        return self.fetch_rows(query, {_LEFT_ID.key: id})

    def fetch_record_neighbors(
        self, scoring: SimilarityConfig, ranking: RankingConfig, record: Any
    ) -> Sequence[Any]:
        """Like `fetch_neighbors`, for a `record` that is `{column: value}`.

        `min_overlap` defaults to more than half of the fields that `record` names.
        """
        features = self.features
        if not hasattr(record, "items"):
            raise SqlsimError(f"Pass a record as a dict, such as {{{features.columns[0]!r}: …}}.")
        record = dict(record.items())
        row = fields.extract_column_values(features, record)
        keys = {str(key).casefold() for key in record}
        field_count = sum(name.casefold() in keys for name in features.columns)
        scoring = gower.resolve_min_overlap(scoring, field_count)
        ctes = ranking.create_cte_builder()
        left = build_query_record(ctes, self.index, [*map(fields.bind_cell, row)])
        right = gower_search.filter_candidates(ctes, self.index, ranking)
        scores = gower.build_scores(ctes, self.index, scoring, left, right)
        query = select_top_k(ctes, scores, scoring.metric, ranking, None)
        return self.fetch_rows(ctes.build_query(query))

    def fetch_lists(self, scoring: SimilarityConfig, ranking: RankingConfig) -> Sequence[Any]:
        """Fetch (id, neighbor_id, rank, score, overlap) for `ranking.ids` or all rows, in order."""
        scoring = self._resolve_scoring(scoring)
        id_count = len(ranking.ids) if isinstance(ranking.ids, tuple) else self._row_count
        if id_count * self._row_count <= MAX_LIVE_PAIRS:
            lists = gower_search.select_lists(self.index, scoring, ranking).subquery()
            return self.fetch_rows(_order_lists(lists))
        # Blocks run in parallel under settings that must not affect this shared database.
        with open_workspace(self.record_source.backend) as workspace:
            tables = copy_field_tables(workspace, [self.record_source])
            index = store_field_index(workspace, tables)
            stored_lists = gower_search.compute_lists(workspace, index, scoring, ranking)
            return workspace.fetch_rows(_order_lists(stored_lists))

    def fetch_matrix_cells(
        self, scoring: SimilarityConfig, ids: Sequence[Any]
    ) -> Iterator[tuple[int, float | None, int]]:
        """Yield (index in the square matrix, score, overlap) for each pair among `ids`."""
        positions: dict[Any, list[int]] = {}
        for position, id in enumerate(ids):
            positions.setdefault(id, []).append(position)
        batch_size = max(1, MAX_LIVE_PAIRS // max(1, len(positions)))
        for left_ids in batched(positions, batch_size, strict=False):
            query = _select_pair_scores(
                self.index, self._resolve_scoring(scoring), left_ids, tuple(positions)
            )
            for id, other_id, score, overlap in self.fetch_rows(query):
                for row in positions[id]:
                    for column in positions[other_id]:
                        yield row * len(ids) + column, score, overlap

    def explain_pair(
        self, scoring: SimilarityConfig, left_id: object, right_id: object
    ) -> FieldExplanation:
        """Return each field's cells, similarity and share of the two rows' score."""
        scoring, table = self._resolve_scoring(scoring), self._table.table
        (left_entity, *left_texts), (right_entity, *right_texts) = (
            self.fetch_rows(
                sa.select(table.c.entity, *self._table.texts).where(
                    table.c.id == sa.literal(id, self.record_source.id_type)
                )
            )[0]
            for id in (left_id, right_id)
        )
        pair = sa.select(
            sa.literal(left_entity).label("left_entity"),
            sa.literal(right_entity).label("right_entity"),
        ).subquery()
        similarities = self.fetch_rows(gower.select_field_similarities(self.index, pair))[0][2:]
        _, _, score, overlap = self.compare_pair(scoring, left_id, right_id)

        weights = self.index.weights
        terms = [
            (weight, similarity)
            for weight, similarity in zip(weights, similarities, strict=True)
            if similarity is not None
        ]
        weight_sum = sum(weight for weight, _ in terms)
        working = reason = None
        if terms:
            products = " + ".join(f"{weight:g} * {similarity:.6g}" for weight, similarity in terms)
            working = f"({products}) / {weight_sum:g}"
            if scoring.shrinkage:
                working += f" * {overlap} / ({overlap} + {scoring.shrinkage:g})"
        if overlap < scoring.effective_min_overlap:
            reason = (
                f"their overlap is {overlap}, and min_overlap is {scoring.effective_min_overlap}."
            )
        rows = []
        for field, x, y, similarity, weight in zip(
            self.index.fields, left_texts, right_texts, similarities, weights, strict=True
        ):
            contribution = None
            if similarity is not None and reason is None:
                contribution = (
                    weight * similarity / weight_sum * overlap / (overlap + scoring.shrinkage)
                )
            rows.append(
                FieldSimilarity(field.name, field.type, x, y, similarity, weight, contribution)
            )
        return FieldExplanation(rows, (str(left_id), str(right_id)), score, working, reason)


def _select_pair_score(index: FieldIndex, scoring: SimilarityConfig) -> Query:
    """Select (score, overlap) for the rows `_LEFT_ID` and `_RIGHT_ID`."""
    ctes, id = CTEBuilder(), index.rows.values.c.id
    left, right = (gower.filter_rows(ctes, index.rows, id == key) for key in (_LEFT_ID, _RIGHT_ID))
    scores = gower.build_scores(ctes, index, scoring, left, right)
    return ctes.build_query(sa.select(scores.c.score, scores.c.overlap))


def _select_pair_scores(
    index: FieldIndex,
    scoring: SimilarityConfig,
    left_ids: tuple[Any, ...],
    right_ids: tuple[Any, ...],
) -> Query:
    """Select (id, neighbor_id, score, overlap) for each of `left_ids` with each of `right_ids`."""
    ctes, id = CTEBuilder(), index.rows.values.c.id
    left, right = (
        gower.filter_rows(ctes, index.rows, id.in_(select_ids(ctes, "ids", ids, id.type)))
        for ids in (left_ids, right_ids)
    )
    return ctes.build_query(sa.select(gower.build_scores(ctes, index, scoring, left, right)))


def _select_neighbors(
    index: FieldIndex, scoring: SimilarityConfig, ranking: RankingConfig
) -> Query:
    """Select (id, score, overlap) for the neighbours of the row `_LEFT_ID`."""
    ctes = ranking.create_cte_builder()
    left = gower.filter_rows(ctes, index.rows, index.rows.values.c.id == _LEFT_ID)
    right = gower_search.filter_candidates(ctes, index, ranking)
    scores = gower.build_scores(ctes, index, scoring, left, right)
    return ctes.build_query(select_top_k(ctes, scores, scoring.metric, ranking, _LEFT_ID))


def _order_lists(lists: sa.FromClause) -> Query:
    return sa.select(lists).order_by(bytewise(lists.c.id), lists.c.rank)
