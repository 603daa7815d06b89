"""Validates and runs `Records.link` and `Records.deduplicate`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.api.declarations import validate_option_names
from sqlsim.api.options import DeduplicateOptions, LinkageOptions
from sqlsim.api.requests import parse_column_names
from sqlsim.api.review import attach_review, parse_kept_columns, parse_right_within
from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError, validate_boolean, validate_number
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.linkage.model import MatchModel
from sqlsim.linkage.session import (
    LinkageConfig,
    RightIndex,
    Run,
    run_deduplication,
    run_link,
    select_fields,
)
from sqlsim.linkage.verdicts import read_pairs
from sqlsim.query.cte import Query
from sqlsim.records import batch
from sqlsim.records.sources import RecordSource
from sqlsim.results.columns import IdLabels
from sqlsim.results.linkage import Duplicate, Link, Linkage
from sqlsim.tables import result_table


class _Request(NamedTuple):
    config: LinkageConfig
    has_labels: bool
    unmatched: bool
    kept_columns: list[list[str]] | None
    into: sa.TableClause | None


def deduplicate_records(
    backend: Backend, source: RecordSource, options: Mapping[str, Any]
) -> Linkage[Duplicate]:
    options = validate_option_names("deduplicate", options, DeduplicateOptions)
    request = _parse_request(backend, [source], options)
    return _fetch_result(Duplicate, run_deduplication(backend, source, request.config), request)


def link_records(
    backend: Backend,
    left: RecordSource,
    right: RecordSource,
    options: Mapping[str, Any],
    index: RightIndex | None,
) -> tuple[Linkage[Link], RightIndex | None]:
    """Return the links, and the index of `right` to pass to the next call."""
    options = validate_option_names("link", options, LinkageOptions)
    request = _parse_request(backend, [left, right], options)
    run, index = run_link(backend, left, right, request.config, index)
    return _fetch_result(Link, run, request), index


def _parse_request(
    backend: Backend, sources: list[RecordSource], options: Mapping[str, Any]
) -> _Request:
    backend.require_feature("records")
    within = parse_column_names(options.get("within"))
    model, labels = options.get("model"), options.get("labels")
    if isinstance(model, str | os.PathLike):
        model = MatchModel.load(model)
    if not isinstance(model, MatchModel | None):
        raise SqlsimError(f"model must be a result's model or its file's path, not {model!r:.60}.")
    verdicts = []
    if labels is not None:
        pairs = read_pairs(backend, labels, "labels")
        verdicts = pairs.parse_verdicts(sources[0].id_type, sources[-1].id_type)
    config = LinkageConfig(
        validate_number("min_probability", options.get("min_probability", 0.5), 0, 1),
        [within, parse_right_within(options.get("right_within"), within)][: len(sources)],
        model,
        verdicts,
        validate_boolean("one_to_one", options.get("one_to_one", False)),
    )
    return _Request(
        config,
        labels is not None,
        validate_boolean("unmatched", options.get("unmatched", False)),
        parse_kept_columns(sources, options.get("columns")),
        result_table.resolve_new_table(backend, options.get("into")),
    )


def _select_rows(run: Run, *, unmatched: bool) -> Query:
    """Select the result's rows, ordered by id, or by group and id. Entities are in id order."""
    left, matched_rows, rows = run.left.table, run.right.table.alias(), run.result.rows
    matched_id: Expression
    if run.left is run.right:
        matched_id, name = sa.func.coalesce(rows.c.group_id, left.c.id), "group_id"
        order = [matched_rows.c.entity, left.c.entity]
    else:
        matched_id, name, order = rows.c.match_id, "match_id", [left.c.entity]
    return (
        sa.select(
            sa.type_coerce(left.c.id, run.left.rows.record_source.id_type).label("id"),
            sa.type_coerce(matched_rows.c.id, run.right.rows.record_source.id_type).label(name),
            sa.type_coerce(rows.c.probability, sa.Double).label("probability"),
        )
        .join_from(left, rows, rows.c.id == left.c.id, isouter=unmatched)
        .outerjoin(matched_rows, matched_rows.c.id == matched_id)
        .order_by(*order)
    )


def _fetch_result[Row: tuple[Any, ...]](
    row_type: type[Row], run: Run, request: _Request
) -> Linkage[Row]:
    is_link = run.left is not run.right
    with run.workspace.open() as workspace:
        query = _select_rows(run, unmatched=request.unmatched)
        if request.into is not None and request.kept_columns is None:
            result_table.write_result_table(workspace, run.backend, request.into, query)
        ids = query.subquery().c
        labels = {"id": _fetch_labels(workspace, run.left.rows, sa.select(ids.id))}
        if is_link:
            match_ids = sa.select(ids.match_id)
            labels["match_id"] = _fetch_labels(workspace, run.right.rows, match_ids)
        else:
            labels["group_id"] = IdLabels(labels["id"].id_type)
        result = Linkage(
            row_type,
            workspace.fetch_rows(query),
            labels,
            run.result.model,
            {field.name: field.type for field in run.left.fields},
            run.result.compared_pair_count,
        )
    result._run = run
    if request.has_labels:
        result.applied_label_count = len(run.filter_verdicts(request.config.verdicts))
    tables = [run.left, run.right][: 1 + is_link]
    attach_review(
        run.backend,
        result,
        [select_fields(table.rows.record_source, table.fields) for table in tables],
        request.kept_columns,
        request.into,
        fetch_links=None if is_link else partial(_fetch_group_links, run),
        verdicts=request.config.verdicts,
    )
    return result


def _fetch_labels(workspace: Workspace, rows: batch.RecordTable, ids: Query) -> IdLabels:
    """Store the rows of `ids` first, or DuckDB would build the label of every row."""
    with workspace.open_table_scope():
        query = sa.select(rows.table).where(rows.table.c.id.in_(ids))
        table = workspace.create_table_as("labelled_rows", query)
        return batch.fetch_labels(workspace, rows._replace(table=table), sa.select(table.c.id))


def _fetch_group_links(run: Run, _workspace: Workspace, _ids: Iterable[Any]) -> Sequence[Any]:
    """Fetch the links from the run's own workspace, which has them for all the members."""
    with run.workspace.open() as workspace:
        return workspace.fetch_rows(run.result.select_group_links())
