"""Runs linkage on record sources, in a workspace that outlives the call.

A result keeps its comparisons there, for `explain` and `evaluate`. The right table of a link keeps
its index there, so that the next batch with the same model does not build it again.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from sqlsim.engines import Backend
from sqlsim.errors import SqlsimError, UnknownIdError, validate_number
from sqlsim.execution.snapshot import compute_digests
from sqlsim.execution.workspace import Workspace, open_persistent_workspace
from sqlsim.linkage.evaluation import measure_quality
from sqlsim.linkage.model import MatchModel
from sqlsim.linkage.pipeline import Linker
from sqlsim.linkage.preparation import InputTable
from sqlsim.linkage.result import LinkageResult
from sqlsim.linkage.verdicts import Verdict, read_pairs
from sqlsim.records.field_tables import FieldTable, build_field_value, copy_field_tables
from sqlsim.records.field_types import Field
from sqlsim.records.sources import RecordSource
from sqlsim.results.linkage import Evidence, LinkQuality
from sqlsim.results.result import Result
from sqlsim.sources.columns import resolve_column_name


class RetainedWorkspace:
    """A private workspace that holds a connection only while it is open, in one thread."""

    def __init__(self, backend: Backend) -> None:
        with open_persistent_workspace(backend) as workspace:
            self._workspace = workspace
        self._lock = threading.RLock()
        self._released_tables: list[sa.Table] = []
        self._process_id = os.getpid()
        weakref.finalize(self, _close_backend, workspace.backend, self._process_id)

    @contextmanager
    def open(self) -> Iterator[Workspace]:
        if os.getpid() != self._process_id:
            raise SqlsimError("The result belongs to the parent process. Repeat the call here.")
        workspace = self._workspace
        with self._lock, workspace.backend.read() as workspace.connection:
            while self._released_tables:
                workspace.drop_tables(self._released_tables.pop())
            yield workspace

    def release_with(self, owner: object, tables: Sequence[sa.Table]) -> None:
        """Drop `tables` at the first `open` after `owner` is garbage-collected."""
        weakref.finalize(owner, self._released_tables.extend, tables)


def _close_backend(backend: Backend, process_id: int) -> None:
    if os.getpid() == process_id:
        backend.close()


@dataclass(frozen=True)
class LinkageConfig:
    """The validated options. `within` has the column names of each source."""

    min_probability: float
    within: Sequence[Sequence[str]]
    model: MatchModel | None
    verdicts: Sequence[Verdict]
    one_to_one: bool = False


@dataclass(frozen=True)
class RightIndex:
    """An indexed right table. It serves any link whose `key` is equal."""

    key: object
    workspace: RetainedWorkspace
    table: FieldTable
    linker: Linker


@dataclass(frozen=True, eq=False)
class Run:
    """One call's comparisons. In a deduplication, `left` is `right`."""

    backend: Backend  # the caller's database, in which a table of known pairs is looked up
    workspace: RetainedWorkspace
    left: FieldTable
    right: FieldTable
    result: LinkageResult

    def explain(self, a: object, b: object) -> Evidence:
        with self.workspace.open() as workspace:
            left_id, *left_texts = _fetch_texts(workspace, self.left, a)
            right_id, *right_texts = _fetch_texts(workspace, self.right, b)
            pair = self.result.explain_pair(left_id, right_id)
        rows = (
            (field.field, left_text, right_text, field.level, field.weight)
            for field, left_text, right_text in zip(
                pair.fields, left_texts, right_texts, strict=True
            )
        )
        return Evidence(
            rows,
            (left_id, right_id),
            prior=pair.prior,
            related=pair.related,
            competition=pair.competition,
            probability=pair.probability,
            label=pair.label,
            is_candidate=pair.is_candidate,
        )

    def filter_verdicts(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Return the `verdicts` of which both ids are among the records."""
        with self.workspace.open() as workspace:
            left_ids, right_ids = (
                {row.id for row in workspace.fetch_rows(sa.select(table.table.c.id))}
                for table in (self.left, self.right)
            )
        return [row for row in verdicts if row[0] in left_ids and row[1] in right_ids]

    def evaluate(self, known_pairs: object, thresholds: Iterable[float]) -> Result[LinkQuality]:
        if not isinstance(thresholds, Iterable):
            raise SqlsimError(f"thresholds must be a list of probabilities, not {thresholds!r}.")
        thresholds = [validate_number("A threshold", value, 0, 1) for value in thresholds]
        pairs = read_pairs(self.backend, known_pairs, "known_pairs")
        tables = self.left, self.right
        verdicts = pairs.parse_verdicts(*(table.rows.record_source.id_type for table in tables))
        verdicts = self.filter_verdicts(verdicts)  # those of other batches would count as missed
        if not verdicts:
            raise SqlsimError("known_pairs has no decided pair of these records' ids.")
        rows = []
        with self.workspace.open() as workspace, workspace.open_table_scope():
            for threshold in thresholds:
                matches = workspace.fetch_rows(sa.select(self.result.store_rows(threshold)))
                matched_ids = {row_id: match_id for row_id, match_id, _ in matches}
                task, is_complete = self.result.model.task, not pairs.has_verdicts
                rows.append(
                    measure_quality(task, threshold, matched_ids, verdicts, is_complete=is_complete)
                )
        return Result(LinkQuality, rows)


def run_deduplication(backend: Backend, source: RecordSource, config: LinkageConfig) -> Run:
    if config.model:
        source = select_fields(source, [field.right for field in config.model.fields])
    retained = RetainedWorkspace(backend)
    with retained.open() as workspace:
        (table,) = copy_field_tables(workspace, [source], config.within)
        result = _create_linker(workspace, table, table, config).deduplicate(config.min_probability)
    return Run(backend, retained, table, table, result)


def run_link(
    backend: Backend,
    left: RecordSource,
    right: RecordSource,
    config: LinkageConfig,
    index: RightIndex | None,
) -> tuple[Run, RightIndex | None]:
    """Link `left` to `right`, with `index` if it is still valid. Return the index to keep."""
    model = config.model
    left, right = _align_within_types(left, right, config.within)
    # The version is read before the rows, so a concurrent write invalidates the index.
    version = _fetch_version(right, config.within[1])
    if model:
        left = select_fields(left, [field.left for field in model.fields])
        right = select_fields(right, [field.right for field in model.fields])
    if config.verdicts or not (index and model and index.key == _build_key(version, model)):
        retained = RetainedWorkspace(backend)
        with retained.open() as workspace:
            if model:
                (right_table,) = copy_field_tables(workspace, [right], config.within[1:])
                (left_table,) = copy_field_tables(workspace, [left], config.within[:1])
            else:
                left_table, right_table = copy_field_tables(workspace, [left, right], config.within)
            linker = _create_linker(workspace, left_table, right_table, config)
            result = linker.link(
                _build_input(left_table), config.min_probability, one_to_one=config.one_to_one
            )
        if not config.verdicts:  # labelled rows are indexed differently
            index = RightIndex(_build_key(version, result.model), retained, right_table, linker)
        return Run(backend, retained, left_table, right_table, result), index

    with index.workspace.open() as workspace, workspace.open_table_scope() as retained_tables:
        (left_table,) = copy_field_tables(workspace, [left], config.within[:1])
        index.linker.model = model
        result = index.linker.link(
            _build_input(left_table), config.min_probability, one_to_one=config.one_to_one
        )
        run = Run(backend, index.workspace, left_table, index.table, result)
        with workspace.open_table_scope() as all_tables:
            batch_tables = [table for table in all_tables if table not in retained_tables]
        retained_tables += batch_tables
        index.workspace.release_with(run, batch_tables)
    return run, index


def select_fields(source: RecordSource, fields: Sequence[Field]) -> RecordSource:
    """Return `source` with only a model's `fields`, paired by name, or else in order."""
    features = source.features.to_fields()
    columns = {name.casefold(): name for name in features.columns}
    names = [columns.get(field.name.casefold(), "") for field in fields]
    other_names = [name for name in features.columns if name not in names]
    if all(names) and not features.is_automatic and other_names:
        raise SqlsimError(f"model has no field for {other_names} of {source.name}. Leave them out.")
    if not all(names):
        # A partial match among columns that nobody named is more likely an unrelated column.
        if len(other_names) != names.count("") or (features.is_automatic and any(names)):
            raise SqlsimError(
                f"model has the fields {[field.name for field in fields]}, and {source.name} has "
                f"{features.columns}. Name the corresponding columns with fields=."
            )
        names = [name or other_names.pop(0) for name in names]
    types = {name: field.type for name, field in zip(names, fields, strict=True)}
    for name, field_type in types.items():
        if features.fields[name] not in (None, field_type):
            raise SqlsimError(
                f"model reads {name!r} as {field_type}, not {features.fields[name]}. "
                "Leave the type out, or fit a new model."
            )
    return replace(source, features=replace(features, fields={**types}, is_automatic=False))


def _align_within_types(
    left: RecordSource, right: RecordSource, within: Sequence[Sequence[str]]
) -> tuple[RecordSource, RecordSource]:
    """Treat a `within` column as a string only if it is one in both tables.

    Each table then spells its keys alike, whether it is copied alone or with the other.
    """
    for names in zip(*within, strict=True):
        left_name, right_name = (
            resolve_column_name(name, source.relation.c.keys(), "The within column", source.name)
            for name, source in zip(names, (left, right), strict=True)
        )
        if not (left_name in left.string_columns and right_name in right.string_columns):
            left = replace(left, string_columns=left.string_columns - {left_name})
            right = replace(right, string_columns=right.string_columns - {right_name})
    return left, right


def _fetch_version(source: RecordSource, within: Sequence[str]) -> object:
    """Fetch a value that changes with the rows. A changed file gives another `source`."""
    inputs = {"rows": source.select_rows(within)}
    digests = None if source.is_copy else compute_digests(source.backend, inputs)
    return os.getpid(), source, within, digests


def _build_key(version: object, model: MatchModel) -> object:
    return version, [(field.right, field.method) for field in model.fields]


def _build_input(table: FieldTable) -> InputTable:
    normalize = partial(build_field_value, table.rows.record_source)
    return InputTable(table.table.c.id, table.fields, table.texts, table.within, normalize)


def _create_linker(
    workspace: Workspace, left: FieldTable, right: FieldTable, config: LinkageConfig
) -> Linker:
    labels = None
    if config.verdicts:
        types = {"left_id": left.table.c.id.type, "right_id": right.table.c.id.type}
        labels = workspace.create_table("labels", types | {"is_match": sa.Boolean}, config.verdicts)
    return Linker(workspace, _build_input(right), model=config.model, labels=labels)


def _fetch_texts(workspace: Workspace, table: FieldTable, row_id: object) -> Sequence[Any]:
    """Fetch the stored id and the fields' texts of one row."""
    source, id_column = table.rows.record_source, table.table.c.id
    for variant in source.id_type.get_id_variants(row_id):
        query = sa.select(id_column, *table.texts).where(id_column == variant)
        if variant is not None and (row := workspace.fetch_first_row(query)):
            return tuple(row)
    raise UnknownIdError(f"No row of {source.name} has the id {row_id!r}.")
