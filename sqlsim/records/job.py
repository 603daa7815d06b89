"""The job that computes a materialized table of records' neighbours."""

import sqlalchemy as sa

from sqlsim.errors import SqlsimError
from sqlsim.execution.snapshot import SnapshotTables, bind_snapshot_filters, build_filter_inputs
from sqlsim.execution.top_k import compute_top_k
from sqlsim.execution.workspace import Workspace
from sqlsim.query.cte import Query
from sqlsim.query.ranking import RankingConfig
from sqlsim.records import batch, gower_search, sources
from sqlsim.records.features import FeatureConfig
from sqlsim.records.field_index import store_field_index
from sqlsim.records.field_tables import prepare_field_tables
from sqlsim.sources.ids import IdLookup
from sqlsim.tables import statistics
from sqlsim.tables.definition import TableDefinition, pop_ranking_options
from sqlsim.tables.jobs import Job, JobResult, build_formula_input, build_result_columns

# Increment when the same rows yield other vectors, so that the next refresh rebuilds each table.
ENCODING_VERSION = "2"


class RecordsJob(Job):
    """Always a full build, because one new row changes every weight and scale."""

    def __init__(self, ids: IdLookup, definition: TableDefinition) -> None:
        backend, options = ids.backend, dict(definition.options)
        if definition.compute == "in-place" and not backend.can_encode:
            raise SqlsimError("Records are encoded in DuckDB. Leave out compute='in-place'.")
        features = FeatureConfig.from_json(definition.source["features"])
        self.record_source = sources.inspect_table_source(
            backend, definition.source_table, features, definition.source["id_column"]
        )
        if features.fields and definition.compute == "in-place":
            raise SqlsimError(
                "Fields are compared in a private DuckDB. Leave out compute='in-place'."
            )
        del options["of"]
        ranking_options, id_type = pop_ranking_options(options), self.record_source.id_type
        self.scoring = features.parse_similarity_config(options.pop("metric"), options)
        self.is_distance = self.scoring.metric.distance
        self.ranking = RankingConfig.parse(self.scoring.metric, id_type, **ranking_options)
        self.columns = build_result_columns("neighbors", id_type, id_type)
        # Records have no popularity. A fallback only needs the ids that pass the filters.
        is_filtered = self.ranking.among is not None or self.ranking.exclude is not None
        self.item_type = id_type if is_filtered else None

    def build_inputs(self) -> dict[str, Query]:
        rows = self.record_source.select_rows()
        filters = build_filter_inputs(self.ranking, rows.subquery().c.id)
        version = sa.select(sa.literal(ENCODING_VERSION, sa.Text).label("version"))
        return {
            "records": rows,
            "encoding": version,
            **filters,
            **build_formula_input(self.scoring),
        }

    def compute_result(self, workspace: Workspace, copies: SnapshotTables) -> JobResult:
        copy, ranking = copies["records"], bind_snapshot_filters(self.ranking, copies)
        record_ids = sa.select(copy.c.id.label("item_id")).subquery()
        items = statistics.select_item_statistics(record_ids, with_biases=False, filters=ranking)
        if self.record_source.features.fields:
            rows = batch.number_rows(workspace, self.record_source, copy)
            index = store_field_index(workspace, prepare_field_tables(workspace, [rows]))
            lists = gower_search.compute_lists(workspace, index, self.scoring, ranking)
            entity_count = gower_search.count_requested_rows(workspace, index, ranking)
            return JobResult(lists, entity_count, item_statistics=items)
        rows = batch.RecordTable(self.record_source, copy, copy.c.id)
        vectors = batch.compute_vectors(workspace, [rows], self.scoring)
        return JobResult(
            *compute_top_k(workspace, vectors, self.scoring, ranking), item_statistics=items
        )
