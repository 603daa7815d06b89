"""The job that materializes every user's recommendations."""

from sqlsim.execution.snapshot import SnapshotTables, bind_snapshot_filters, build_filter_inputs
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.query.cte import Query
from sqlsim.query.ranking import RankingConfig
from sqlsim.query.source import ITEMS, USERS, RatingSource
from sqlsim.recommender import batched
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC
from sqlsim.recommender.model import RECOMMEND_DEFAULTS, RecommenderConfig
from sqlsim.recommender.recommend import reject_zero_filled_matrix
from sqlsim.sources.dataset import Dataset
from sqlsim.tables import reader, statistics
from sqlsim.tables.definition import TableDefinition, pop_ranking_options
from sqlsim.tables.jobs import Job, JobResult, build_formula_input, build_result_columns


class RecommendationsJob(Job):
    """Always rebuilds in full, because one new rating can change nearly every user's scores."""

    def __init__(self, dataset: Dataset, definition: TableDefinition) -> None:
        options = dict(definition.options)
        self.fill = options["fill"]
        self.model = RecommenderConfig.parse(
            options["recipe"], RECOMMEND_DEFAULTS, lambda name: reader.create_reader(dataset, name)
        )
        self.source: RatingSource = self.model.get_validated_source(dataset)
        user_type, item_type = map(self.source.get_id_type, (USERS, ITEMS))
        ranking_options = pop_ranking_options(options)
        self.ranking = RankingConfig.parse(DOT_PRODUCT_METRIC, item_type, **ranking_options)
        self.columns = build_result_columns("recommendations", user_type, item_type)
        self.item_type = item_type

    def build_inputs(self) -> dict[str, Query]:
        filters = build_filter_inputs(
            self.ranking,
            self.model.build_item_id_column(self.source.select_rows().subquery().c.item_id),
        )
        return (
            batched.build_snapshot_inputs(self.source, self.model)
            | filters
            | build_formula_input(self.model.scoring)
        )

    def compute_result(self, workspace: Workspace, copies: SnapshotTables) -> JobResult:
        recommender = batched.BatchRecommender.from_snapshot(
            workspace, copies, self.model, "All users"
        )
        ranking = bind_snapshot_filters(self.ranking, copies)
        with log_stage("Compute recommendations") as stage:
            query = recommender.compute_recommendations(ranking, fill=self.fill)
            rows = workspace.create_table_as("result", query)
            stage.row_count = workspace.count_rows(rows)
        if not stage.row_count:
            reject_zero_filled_matrix(workspace.fetch_rows, copies["ratings"])
        users = recommender.ids["user_id"]
        if not self.fill:
            return JobResult(rows, workspace.count_rows(users))
        return JobResult(
            rows,
            workspace.count_rows(users),
            fingerprints=workspace.create_table_as(
                "users_without_list", statistics.select_users_without_list(users.c.id, rows)
            ),
            item_statistics=recommender.select_new_user_list(ranking),
        )
