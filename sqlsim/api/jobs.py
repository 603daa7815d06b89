"""The job that computes each kind of materialized table."""

from sqlsim.query.source import RECORDS
from sqlsim.recommender.job import RecommendationsJob
from sqlsim.recommender.neighbors_job import FittedNeighborsJob
from sqlsim.sources.dataset import Dataset
from sqlsim.tables.definition import TableDefinition
from sqlsim.tables.jobs import Job, JobFactories, NeighborsJob
lazy from sqlsim.records.job import RecordsJob


def _create_neighbors_job(dataset: Dataset, definition: TableDefinition) -> Job:
    if definition.options["of"] == RECORDS.name:
        return RecordsJob(dataset, definition)
    if definition.options.keys() & {"fit", "trend"}:
        return FittedNeighborsJob(dataset, definition)
    return NeighborsJob(dataset, definition)


JOB_FACTORIES: JobFactories = frozendict(
    neighbors=_create_neighbors_job, recommendations=RecommendationsJob
)
