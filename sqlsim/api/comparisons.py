"""Execution of the requests of `Side`, on any `VectorSource`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.api.requests import MatchRequest, is_stored_id, parse_id_list
from sqlsim.engines.statements import QueryRunner
from sqlsim.errors import SqlsimError
from sqlsim.execution.vector_source import VectorSource
from sqlsim.query import pipeline
from sqlsim.query.cte import Query
from sqlsim.query.source import Axis
from sqlsim.results.columns import IdLabels, get_id_type
from sqlsim.results.matrix import Matrix
from sqlsim.results.result import Result
from sqlsim.results.rows import Member, Neighbor, Pair
from sqlsim.sources.dataset import VectorDataset
lazy from sqlsim.execution.connected_components import compute_components, select_group_members
lazy from sqlsim.execution.executor import Executor
lazy from sqlsim.execution.neighbors import NeighborRequest, fetch_matrix_cells
lazy from sqlsim.execution.workspace import Workspace, open_workspace
lazy from sqlsim.tables import result_table

MAX_MATRIX_SIZE = 2000

# Placeholders for the ids, so that one cached statement serves every id.
_LEFT_ID: sa.BindParameter[Any] = sa.bindparam("sqlsim_a")
_RIGHT_ID: sa.BindParameter[Any] = sa.bindparam("sqlsim_b")


def execute_request[Output](
    dataset: VectorDataset,
    request: NeighborRequest,
    run: Callable[[NeighborRequest, QueryRunner], Output],
    *ids: object,
) -> Output:
    """Call `run` on the database or a snapshot, by the estimated cost of comparing `ids`."""
    return Executor(dataset).execute_request(request, request.estimate_workload(*ids), run)


def compare_pair(dataset: VectorDataset, request: NeighborRequest, a: object, b: object) -> Pair:
    """Compute the score and overlap of the entities `a` and `b`, or raise if one is unknown."""

    def score_pair(left_id: object, right_id: object) -> Pair:
        def fetch_rows(request: NeighborRequest, runner: QueryRunner) -> Sequence[Any]:
            query = runner.statements.get_statement(
                pipeline.build_similarity_query,
                request.source,
                request.axis,
                request.scoring,
                _LEFT_ID,
                _RIGHT_ID,
            )
            return runner.fetch_rows(query, {_LEFT_ID.key: left_id, _RIGHT_ID.key: right_id})

        rows = execute_request(dataset, request, fetch_rows, left_id, right_id)
        return Pair(left_id, right_id, *rows[0])

    # An overlap proves that the ids exist, so they are looked up only when there is none.
    id_type = request.source.get_id_type(request.axis)
    pair = score_pair(id_type.parse_id(a), id_type.parse_id(b))
    if pair.overlap:
        return pair
    stored_ids = dataset.resolve_ids(request.axis, (a, b))
    return pair if stored_ids == [pair.id, pair.other_id] else score_pair(*stored_ids)


def fetch_neighbors(
    vectors: VectorSource,
    request: NeighborRequest,
    id: object,
    text: str | None,
    *,
    skip_unknown: bool,
) -> Result[Neighbor]:
    """Compute the labelled neighbours of one stored id, profile or text."""
    axis = vectors.axis

    def run_query(
        build_query: Callable[..., Query], parameter: object, *ids: object
    ) -> Sequence[Any]:
        def fetch_rows(request: NeighborRequest, runner: QueryRunner) -> Sequence[Any]:
            query = runner.statements.get_statement(build_query, *request, _LEFT_ID)
            return runner.fetch_rows(query, {_LEFT_ID.key: parameter})

        return execute_request(vectors.dataset, request, fetch_rows, *ids)

    if is_stored_id(id, text):
        query_id = request.source.get_id_type(axis).parse_id(id)
        rows = run_query(pipeline.build_neighbors_query, query_id, query_id)
        if not rows:  # the id may be unknown, or stored in another form
            (stored_id,) = vectors.dataset.resolve_ids(axis, [id], skip_unknown=skip_unknown)
            if stored_id not in (query_id, None):
                rows = run_query(pipeline.build_neighbors_query, stored_id, stored_id)
    else:
        profile = vectors.fetch_profile(id, text, request.scoring, skip_unknown=skip_unknown)
        rows = run_query(pipeline.build_profile_neighbors_query, profile)
    labels = vectors.dataset.fetch_labels(axis, (row[0] for row in rows))
    return Result(Neighbor, rows, {"id": labels})


def compute_matrix(
    dataset: VectorDataset, request: NeighborRequest, ids: Iterable[object] | None
) -> Matrix:
    """Score every pair among `ids`, or among all entities if it is None."""
    stored_ids = resolve_matrix_ids(dataset, request.axis, ids)
    cells = fetch_matrix_cells(dataset, request, stored_ids)
    labels = dataset.fetch_labels(request.axis, stored_ids)
    return Matrix(stored_ids, cells, labels, request.scoring.metric)


def resolve_matrix_ids(
    dataset: VectorDataset, axis: Axis, ids: Iterable[object] | None
) -> list[Any]:
    """Return the stored `ids`, or all if it is None. Raise if they are too many for a matrix."""
    if ids is None:
        ids = dataset.fetch_ids(axis, MAX_MATRIX_SIZE + 1)
    requested_ids = parse_id_list(ids)
    if len(requested_ids) > MAX_MATRIX_SIZE:
        raise SqlsimError(
            f"A matrix takes at most {MAX_MATRIX_SIZE:,} {axis.name}. Pass fewer ids, "
            "or use materialize() to store the k nearest neighbours of each."
        )
    return dataset.resolve_ids(axis, requested_ids)


class Components(NamedTuple):
    """The connected components of a source's entities, in a workspace."""

    members: sa.FromClause  # (id, group_id) for each entity that has a link
    all_ids: Query
    fetch_labels: Callable[[Query], dict[Any, str]]  # of the ids that a query selects


type ComponentSearch = Callable[[Workspace, VectorSource, MatchRequest], Components]


def compute_vector_components(
    workspace: Workspace, vectors: VectorSource, request: MatchRequest
) -> Components:
    """Copy `vectors` into `workspace`, and link the pairs that satisfy the request's threshold."""
    copy, all_ids, fetch_labels = vectors.copy_vectors(workspace, request.scoring, request.within)
    members = compute_components(workspace, copy, request.scoring, request.ranking)
    return Components(members, all_ids, fetch_labels)


def compute_groups(
    vectors: VectorSource,
    request: MatchRequest,
    find_components: ComponentSearch = compute_vector_components,
) -> Result[Member]:
    """Compute the connected components of the pairs that satisfy the request's threshold."""
    if request.ranking.min_score is None:
        option_name = "max_distance" if request.scoring.metric.distance else "min_score"
        raise SqlsimError(f"groups needs a threshold. Pass {option_name}.")
    with open_workspace(vectors.backend) as workspace:
        components, all_ids, fetch_labels = find_components(workspace, vectors, request)
        query = select_group_members(components, all_ids if request.unmatched else None)
        if request.into is not None:
            result_table.write_result_table(workspace, vectors.backend, request.into, query)
        labels = fetch_labels(sa.select(query.subquery().c.id))
        column_labels = {"id": labels, "group_id": IdLabels(get_id_type(labels))}
        return Result(Member, workspace.fetch_rows(query), column_labels)
