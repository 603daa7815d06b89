"""Deduplication and linking, which share every step but the last:

records → candidate pairs → comparisons → [fit the model] → probabilities → groups or matches
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from sqlsim.errors import SqlsimError, validate_number
from sqlsim.execution.stages import log_stage
from sqlsim.execution.workspace import Workspace
from sqlsim.functions import bytewise
from sqlsim.linkage import assignment, scoring
from sqlsim.linkage.blocking import Blocker
from sqlsim.linkage.clustering import LabelConflictError, cluster_pairs
from sqlsim.linkage.comparison import get_methods, select_comparisons
from sqlsim.linkage.fitting import ModelFitter
from sqlsim.linkage.labels import (
    select_labelled_pairs,
    store_record_labels,
    validate_unique_matches,
)
from sqlsim.linkage.model import MatchModel, Task
from sqlsim.linkage.preparation import InputTable, RecordTable, store_records
from sqlsim.linkage.reference import FeatureTable, Reference
from sqlsim.linkage.result import LinkageResult
from sqlsim.linkage.sampling import Pattern, fetch_patterns, fetch_population
from sqlsim.query.cte import Query
from sqlsim.records.field_types import Field
from sqlsim.results.progress import open_progress_bar

STAGE_COUNT = 5  # index, block, compare, fit, decide
TEXT_LINK_ITERATION_COUNT = 8


class Linker:
    """Indexes `table` once, to deduplicate it or to link any number of other tables to it.

    With a `model`, nothing is fitted, and the fields are read as the model's were. Assign a
    result's model to `model` to link further batches without indexing again. `labels` is a
    table as `labels.py` describes.
    """

    def __init__(
        self,
        workspace: Workspace,
        table: InputTable,
        *,
        model: MatchModel | None = None,
        labels: sa.FromClause | None = None,
    ) -> None:
        if not table.fields:
            raise SqlsimError("There is no field to compare. Name a column whose values vary.")
        self._workspace, self._table, self._labels = workspace, table, labels
        self.model = model
        self._indexes: dict[Task, tuple[Reference, Blocker]] = {}

    def deduplicate(self, min_probability: float = 0.5) -> LinkageResult:
        """Group the rows of the table that are the same entity."""
        validate_number("min_probability", min_probability, 0, 1)
        with open_progress_bar("Deduplicating", STAGE_COUNT) as advance:
            reference, _ = self.get_index("deduplicate")
            comparisons, model, pairs = self._score_candidates(
                "deduplicate", reference.right, advance
            )
            store_rows = partial(_store_groups, self._workspace, pairs, reference.right.table)
            rows = store_rows(min_probability)
        return LinkageResult(
            rows, model, reference, reference.right, comparisons, pairs, store_rows
        )

    def link(
        self, table: InputTable, min_probability: float = 0.5, *, one_to_one: bool = False
    ) -> LinkageResult:
        """Find the match of each row of `table`, whose fields correspond by position."""
        validate_number("min_probability", min_probability, 0, 1)
        workspace, labels = self._workspace, self._labels
        if (table.within is None) != (self._table.within is None):
            raise SqlsimError("within must name a column of both tables.")
        if labels is not None:
            validate_unique_matches(workspace, labels, one_to_one)
        with open_progress_bar("Linking", STAGE_COUNT) as advance:
            reference, _ = self.get_index("link")
            right = reference.right.table
            _validate_field_count(table.fields, len(right.fields), "the right table")
            if self.model:
                fields = [field.left for field in self.model.fields]
            else:
                field_pairs = zip(table.fields, right.fields, strict=True)
                fields = [
                    replace(field, type=right_field.type) for field, right_field in field_pairs
                ]
            labelled_ids = None if labels is None else sa.select(labels.c.left_id)
            with log_stage("Normalize left records") as stage:
                records = store_records(workspace, replace(table, fields=fields), labelled_ids)
                left = reference.store_left(records)
                stage.row_count = records.record_count
            comparisons, model, pairs = self._score_candidates("link", left, advance)
            store_rows = partial(_store_matches, workspace, pairs, records, right, one_to_one)
            rows = store_rows(min_probability)
        return LinkageResult(rows, model, reference, left, comparisons, pairs, store_rows)

    def get_index(self, task: Task) -> tuple[Reference, Blocker]:
        """Return the table's index, which the first call builds."""
        table, model, labels = self._table, self.model, self._labels
        if model and model.task != task:
            raise SqlsimError(f"model was fitted by {model.task}, so {task} cannot use it.")
        if task not in self._indexes:
            tokenized_fields = labelled_ids = None
            if model:
                _validate_field_count(table.fields, len(model.fields), "the model")
                table = replace(table, fields=[field.right for field in model.fields])
                tokenized_fields = [
                    i for i, field in enumerate(model.fields) if field.method == "tokens"
                ]
            if labels is not None:
                labelled_ids = sa.select(labels.c.right_id)
                if task == "deduplicate":
                    labelled_ids = sa.select(
                        sa.union(labelled_ids, sa.select(labels.c.left_id)).subquery()
                    )
            with log_stage("Normalize records") as stage:
                records = store_records(self._workspace, table, labelled_ids)
                stage.row_count = records.record_count
            with log_stage("Index records"):
                reference = Reference(self._workspace, records, tokenized_fields)
                self._indexes[task] = reference, Blocker(reference)
        return self._indexes[task]

    def _score_candidates(
        self, task: Task, left: FeatureTable, advance: Callable[[float], None]
    ) -> tuple[sa.Table, MatchModel, sa.FromClause]:
        """Return all comparisons, the model, and the plausible pairs with their `probability`."""
        workspace, (reference, blocker) = self._workspace, self._indexes[task]
        right = reference.right.table
        advance(1)
        labels = self._labels
        record_labels = (
            None if labels is None else store_record_labels(workspace, labels, left.table, right)
        )
        candidates = select_labelled_pairs(blocker.select_candidates(left), record_labels)
        candidate_table = workspace.store_stage("Find candidates", "candidates", candidates)
        advance(1)
        comparisons = workspace.store_stage(
            "Compare fields", "comparisons", select_comparisons(reference, left, candidate_table)
        )
        workspace.drop_tables(candidate_table)
        advance(1)
        model = self.model
        if model is None:
            with log_stage("Fit model"):
                model = fit_model(task, reference, blocker, left, comparisons)
        advance(1)
        with log_stage("Score pairs"):
            plausible = scoring.store_plausible_pairs(workspace, model, comparisons)
        pairs = scoring.select_probabilities(workspace, model, plausible, right.records)
        return comparisons, model, pairs.subquery()


def fit_model(
    task: Task, reference: Reference, blocker: Blocker, left: FeatureTable, comparisons: sa.Table
) -> MatchModel:
    """Score the pairs in SQL, and run EM on the counts of their patterns."""
    workspace, right = reference.workspace, reference.right.table
    fields = [*zip(left.table.fields, right.fields, get_methods(reference), strict=True)]
    population = fetch_population(reference, left, comparisons)
    fitter = ModelFitter(task, fields, population, blocker.cut_pair_counts)
    has_claims = task == "link" and bool(reference.tokenized_fields)

    def score_pairs() -> tuple[MatchModel, list[Pattern]]:
        with workspace.open_table_scope():
            model = fitter.model
            pairs = scoring.store_plausible_pairs(workspace, model, comparisons)
            if has_claims:
                model = replace(model, claims=scoring.fetch_claims(workspace, pairs, right.records))
            scored = scoring.select_probabilities(workspace, model, pairs, right.records)
            return model, fetch_patterns(workspace, scored.subquery(), len(fields))

    model, patterns = score_pairs()
    if not has_claims:
        fitter.fit_patterns(patterns)
        return fitter.model
    # Competition decides between similar texts and depends on the model, so each step renews it.
    for _ in range(TEXT_LINK_ITERATION_COUNT):
        fitter.run_iteration(patterns)
        model, patterns = score_pairs()
    return model


def _store_matches(
    workspace: Workspace,
    pairs: sa.FromClause,
    left: RecordTable,
    right: RecordTable,
    one_to_one: bool,
    min_probability: float,
) -> sa.Table:
    """Store (id, match_id, probability) for each left row that has a match."""
    is_link = (pairs.c.probability >= min_probability) & pairs.c.label.is_not(False)
    links = sa.select(pairs).where(is_link).subquery()
    if one_to_one:
        matches = assignment.select_one_to_one_matches(workspace, links, left, right)
    else:
        matches = assignment.select_best_matches(links, left, right)
    return workspace.store_stage("Choose matches", "matches", matches)


def _store_groups(
    workspace: Workspace, pairs: sa.FromClause, table: RecordTable, min_probability: float
) -> sa.Table:
    """Store (id, group_id, probability) for each row that has a duplicate."""
    with log_stage("Cluster pairs"):
        groups = _select_groups(workspace, pairs, table, min_probability)
        return workspace.create_table_as("groups", groups)


def _select_groups(
    workspace: Workspace, pairs: sa.FromClause, table: RecordTable, min_probability: float
) -> Query:
    columns = pairs.c.left_record, pairs.c.right_record, pairs.c.probability, pairs.c.label
    is_relevant = (pairs.c.probability >= min(min_probability, 0.05)) | pairs.c.label.is_not(None)
    ordered = sa.select(*columns).where(is_relevant).order_by(*assignment.build_pair_order(pairs))
    types = {"record": sa.Integer, "root": sa.Integer, "probability": sa.Double}
    members = table.select_member_records().subquery().c
    try:
        clusters = workspace.create_table(
            "clusters", types, cluster_pairs(workspace.fetch_rows(ordered), min_probability)
        ).c
    except LabelConflictError as conflict:
        ids = sa.select(members.id).where(members.record.in_(conflict.records)).order_by(members.id)
        (first_id,), (second_id,) = workspace.fetch_rows(ids)
        raise SqlsimError(
            f"labels marks ids {first_id!r} and {second_id!r} as the same, which would group two "
            "rows that it marks as different. Remove one of the labels."
        ) from None
    return sa.select(
        members.id,
        sa.func.min(bytewise(members.id)).over(partition_by=clusters.root).label("group_id"),
        clusters.probability,
    ).where(members.record == clusters.record)


def _validate_field_count(fields: Sequence[Field], expected_count: int, owner: str) -> None:
    if len(fields) != expected_count:
        names = ", ".join(repr(field.name) for field in fields)
        raise SqlsimError(
            f"The table has {len(fields)} fields ({names}), and {owner} has {expected_count}. "
            "Pass the same number of fields."
        )
