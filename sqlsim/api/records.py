"""`db.records(...)`: comparisons of a table's rows."""

from typing import Any, Unpack

import sqlalchemy as sa

from sqlsim.api import comparisons
from sqlsim.api.declarations import split_options, validate_option_names
from sqlsim.api.options import (
    DeduplicateOptions,
    LinkageOptions,
    MatchOptions,
    RecordGroupOptions,
    RecordOptions,
)
from sqlsim.api.requests import MatchRequest, parse_match_request
from sqlsim.api.side import Side
from sqlsim.choices import FieldType
from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError, validate_boolean
from sqlsim.execution.vector_source import VectorSource
from sqlsim.execution.workspace import Workspace, open_workspace
from sqlsim.records import batch, sources
from sqlsim.records.checks import parse_dense_row
from sqlsim.records.vectors import RecordVectors
from sqlsim.results.matches import Matches
from sqlsim.results.reports import format_count
from sqlsim.results.review import ReviewableResult
from sqlsim.results.rows import Member
from sqlsim.tables import result_table
lazy from sqlsim.api import linkage, review
lazy from sqlsim.linkage.session import RightIndex
lazy from sqlsim.results.linkage import Duplicate, Link, Linkage


class Records(Side):
    """A table's rows, compared by their text, categories, numbers, vectors or typed fields.

    It has every method of `Side` too, and its default metric depends on the column kind.
    """

    _vectors: RecordVectors
    _link_index: RightIndex | None = None  # from the last `link` to these records

    def __init__(self, backend: Backend, source: Any, options: RecordOptions) -> None:
        source = sources.resolve_source(backend, source)
        super().__init__(
            RecordVectors(backend, source, validate_option_names("records", options, RecordOptions))
        )
        self._arguments = backend, source, options

    def match(
        self,
        other: Records,
        metric: str | None = None,
        k: int | None = 1,
        *,
        one_to_one: bool = False,
        **options: Unpack[MatchOptions],
    ) -> Matches:
        """Return each row's `k` best matches in `other`, as (id, match_id, rank, score, overlap).

        `one_to_one` uses each row of either table at most once, assigning the best pairs first.

        >>> feed = db.records([{"name": "Northwynd Ltd"}], text="name")
        >>> companies = db.records([{"name": "Contoso"}, {"name": "Northwind"}], text="name")
        >>> feed.match(companies)[0].match_id
        2
        """
        _validate_records(other)
        if validate_boolean("one_to_one", one_to_one) and k != 1:
            raise SqlsimError(f"one_to_one gives each row one match, so k must be 1, not {k!r}.")
        own_options, remaining_options = split_options(options, "right_within", "columns")
        request = parse_match_request(self._vectors, metric, k, remaining_options)
        right_within = review.parse_right_within(own_options.get("right_within"), request.within)
        left_source = self._vectors.get_record_source()
        right_source = sources.pair_sources(left_source, other._vectors.get_record_source())
        kept_columns = review.parse_kept_columns(
            [left_source, right_source], options.get("columns")
        )
        with open_workspace(self._backend) as workspace:
            right = batch.load_record_table(workspace, right_source, right_within, 0)
            left = batch.load_record_table(
                workspace, left_source, request.within, workspace.count_rows(right.table)
            )
            matches = self._compute_matches(workspace, left, right, request, one_to_one)
            query = batch.decode_match_ids(matches, left, right, unmatched=request.unmatched)
            if request.into is not None and kept_columns is None:
                result_table.write_result_table(workspace, self._backend, request.into, query)
            result = query.subquery()
            labels = {
                "id": batch.fetch_labels(workspace, left, sa.select(result.c.id)),
                "match_id": batch.fetch_labels(workspace, right, sa.select(result.c.match_id)),
            }
            rows = Matches(workspace.fetch_rows(query), labels, request.scoring.metric.name)
        review.attach_threshold_review(
            self._backend, rows, [left_source, right_source], kept_columns, request
        )
        return rows

    def groups(
        self, metric: str | None = None, **options: Unpack[RecordGroupOptions]
    ) -> ReviewableResult[Member]:
        """Group the rows as `Side.groups` does. The result also has `columns=` and `export`."""
        self._backend.require_feature("groups")
        review_options, group_options = split_options(options, "columns")
        source = self._vectors.get_record_source()
        kept_columns = review.parse_kept_columns([source], review_options.get("columns"))
        request = parse_match_request(self._vectors, metric, None, group_options)
        # With `columns`, the review writes `into`.
        member_request = request if kept_columns is None else request._replace(into=None)
        members = comparisons.compute_groups(
            self._vectors, member_request, self._compute_components
        )
        rows = ReviewableResult(Member, members, members._id_fields)
        review.attach_threshold_review(self._backend, rows, [source], kept_columns, request)
        return rows

    def link(self, other: Records, **options: Unpack[LinkageOptions]) -> Linkage[Link]:
        """Find the row of `other` that is the same entity, as (id, match_id, probability).

        It needs no threshold, weights or labels. Blocking can miss a pair; `match` is exact.

        >>> feed = db.records([{"name": "Jonh Smith", "born": "4 March 1980"}])
        >>> people = [("Jane Smith", "1983-11-21"), ("John Smith", "1980-03-04")]
        >>> customers = db.records([{"name": name, "born": born} for name, born in people])
        >>> feed.link(customers)[0].match_id
        2
        """
        _validate_records(other)
        left, right = (records._vectors.get_record_source() for records in (self, other))
        result, other._link_index = linkage.link_records(
            self._backend, left, right, options, other._link_index
        )
        return result

    def deduplicate(self, **options: Unpack[DeduplicateOptions]) -> Linkage[Duplicate]:
        """Group the rows that are the same entity, as (id, group_id, probability).

        It needs no threshold, weights or labels. Blocking can miss a pair; `groups` is exact.

        >>> people = db.records([{"name": name} for name in ("Zoë Ng", "Tom Baker", "zoe ng")])
        >>> [(row.id, row.group_id) for row in people.deduplicate()]
        [(1, 1), (3, 1)]
        """
        return linkage.deduplicate_records(
            self._backend, self._vectors.get_record_source(), options
        )

    def _compute_components(
        self, workspace: Workspace, vectors: VectorSource, request: MatchRequest
    ) -> comparisons.Components:
        return comparisons.compute_vector_components(workspace, vectors, request)

    def _compute_matches(
        self,
        workspace: Workspace,
        left: batch.RecordTable,
        right: batch.RecordTable,
        request: MatchRequest,
        one_to_one: bool,
    ) -> sa.Table:
        """Store (id, neighbor_id, rank, score, overlap), with entity numbers in place of ids."""
        return batch.compute_matches(
            workspace, left, right, request.scoring, request.ranking, one_to_one
        )

    @property
    def fields(self) -> dict[str, FieldType]:
        """The type of each column that is compared as a field. It is empty for other records.

        >>> db.records([{"name": "Ann", "born": "1990-04-01"}], fields=["name", "born"]).fields
        {'name': 'name', 'born': 'date'}
        """
        return {name: type_ for name, type_ in self._vectors.get_features().fields.items() if type_}

    @property
    def incomplete(self) -> int:
        """The number of rows that lack one of their `numbers`. By default they have no score."""
        if not self._vectors.get_record_source().features.numbers:
            return 0
        dataset = self._vectors.synchronize_dataset()
        vector = parse_dense_row(dataset.record_source, dataset.rows)
        count_query = sa.select(sa.func.count()).where(
            sa.func.list_count(vector) < sa.func.len(vector)
        )
        return int(dataset.fetch_rows(count_query)[0][0])

    @property
    def notes(self) -> list[str]:
        """Notes on what was skipped or assumed in reading a file, such as a row of totals."""
        return list(self._vectors.get_record_source().notes)

    def __repr__(self) -> str:
        source = self._vectors.get_record_source()
        incomplete_count = self.incomplete
        suffix = f"; {format_count(incomplete_count, 'incomplete row')}" if incomplete_count else ""
        typed_fields = [f"{name} ({field_type})" for name, field_type in self.fields.items()]
        columns = ", ".join(typed_fields or source.features.columns)
        return "\n".join(
            [f"<sqlsim.Records of {source.name}, by {columns}{suffix}>", *source.notes]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


def _validate_records(other: object) -> None:
    if not isinstance(other, Records):
        raise SqlsimError(f"other must be what db.records() returns, not {other!r:.60}.")
