"""What `match`, `groups`, `link` and `deduplicate` share: `columns=`, `export`, `right_within`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from sqlsim.api.requests import MatchRequest, parse_column_names
from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import open_workspace
from sqlsim.linkage.export import ReviewExporter
from sqlsim.linkage.group_links import fetch_threshold_links
from sqlsim.linkage.review import Review, resolve_kept_columns
from sqlsim.loading.raw_table import get_python_type
from sqlsim.records.sources import RecordSource
from sqlsim.results.review import ReviewableResult
from sqlsim.tables import result_table


def parse_right_within(right_within: Any, within: Sequence[str]) -> Sequence[str]:
    """Return the right table's `within` columns, which default to the left table's."""
    names = parse_column_names(right_within) or within
    if len(names) != len(within):
        raise SqlsimError(
            f"right_within needs as many columns as within: {len(within)}, not {len(names)}."
        )
    return names


def parse_kept_columns(sources: list[RecordSource], columns: Any) -> list[list[str]] | None:
    """Resolve the option `columns` to each source's column names. None stays None."""
    return None if columns is None else resolve_kept_columns(sources, parse_column_names(columns))


def attach_review(
    backend: Backend,
    result: ReviewableResult[Any],
    sources: list[RecordSource],
    kept_columns: list[list[str]] | None,
    into: sa.TableClause | None,
    **review_options: Any,
) -> None:
    """Enable `result.export`. With `kept_columns`, add the detail columns and write `into`."""
    review = Review(
        sources, kept_columns or [()] * len(sources), result.fields, result._rows, **review_options
    )
    result._exporter = ReviewExporter(backend, review)
    if kept_columns is None:
        return
    with open_workspace(backend) as workspace:
        query = review.select_side_by_side(workspace, review.build_pair_rows(workspace))
        if into is not None:
            result_table.write_result_table(workspace, backend, into, query)
        rows = workspace.fetch_rows(query)
    columns = [*enumerate(query.selected_columns)][len(result.fields) :]
    result._detail_columns = {
        str(column.name): [row[index] for row in rows] for index, column in columns
    }
    result._detail_types = {
        str(column.name): (Any if column.name == "match_id" else get_python_type(column)) | None
        for _, column in columns
    }


def attach_threshold_review(
    backend: Backend,
    result: ReviewableResult[Any],
    sources: list[RecordSource],
    kept_columns: list[list[str]] | None,
    request: MatchRequest,
) -> None:
    """Call `attach_review` for `match`, or for `groups` if there is one source."""
    fetch_links = None
    if len(sources) == 1:
        fetch_links = partial(
            fetch_threshold_links, sources[0], request.scoring, request.ranking, request.within
        )
    attach_review(
        backend,
        result,
        sources,
        kept_columns,
        request.into,
        fetch_links=fetch_links,
        is_distance=request.scoring.metric.distance,
    )
