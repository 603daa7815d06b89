"""The outcome of a deduplication or a link, and the evidence for any one pair."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from sqlsim.errors import UnknownIdError
from sqlsim.linkage.comparison import LEVELS, select_comparisons
from sqlsim.linkage.model import MatchModel
from sqlsim.linkage.reference import FeatureTable, Reference
from sqlsim.linkage.scoring import (
    build_field_weights,
    is_plausible,
    select_probabilities,
    select_weights,
)
from sqlsim.query.cte import Query


@dataclass(frozen=True)
class FieldEvidence:
    """The values are normal forms. If either is missing, `level` is None and `weight` is 0."""

    field: str
    left_value: str | float | None
    right_value: str | float | None
    level: str | None
    weight: float


@dataclass(frozen=True)
class PairEvidence:
    """The terms of a pair's log₂ odds, which add up to `weight`.

    `related` is what the alternatives other than unrelated rows subtract, and `competition` what
    rival candidates subtract. `is_candidate` is False if blocking missed the pair.
    """

    prior: float
    fields: Sequence[FieldEvidence]
    related: float
    competition: float
    probability: float
    label: bool | None
    is_candidate: bool

    @property
    def weight(self) -> float:
        field_weights = (field.weight for field in self.fields)
        return math.fsum((self.prior, *field_weights, self.related, self.competition))


@dataclass(frozen=True)
class LinkageResult:
    """Its tables live as long as the workspace.

    `rows` has a row for each input row that has a match: (id, match_id, probability) for a link,
    and (id, group_id, probability) for a deduplication. `store_rows` stores such a table for any
    other `min_probability`.
    """

    rows: sa.Table
    model: MatchModel
    reference: Reference
    left: FeatureTable
    comparisons: sa.Table
    scored_pairs: sa.FromClause
    store_rows: Callable[[float], sa.Table]

    @property
    def compared_pair_count(self) -> int:
        return self.reference.workspace.count_rows(self.comparisons)

    def select_scored_pairs(self) -> Query:
        """Select (left_id, right_id, probability) for the plausible pairs, matched or not.

        Identical rows are represented by their smallest id, which may be paired with itself.
        """
        sides = []
        for side in (self.left, self.reference.right):
            members = side.table.select_member_records().subquery().c
            first_ids = sa.select(members.record, sa.func.min(members.id).label("id"))
            sides.append(first_ids.group_by(members.record).subquery().c)
        (left, right), pairs = sides, self.scored_pairs.c
        return sa.select(
            left.id.label("left_id"), right.id.label("right_id"), pairs.probability
        ).where(left.record == pairs.left_record, right.record == pairs.right_record)

    def select_group_links(self) -> Query:
        """Select (id, match_id, probability) for pairs that connect each group, the best first."""
        pairs = self.select_scored_pairs().subquery().c
        left_rows, right_rows = self.rows.alias().c, self.rows.alias().c
        scored = sa.select(*pairs).where(
            left_rows.id == pairs.left_id,
            right_rows.id == pairs.right_id,
            left_rows.group_id == right_rows.group_id,
        )
        members = self.left.table.members.c
        first_id = sa.func.min(members.id).over(partition_by=members.fingerprint)
        copies = sa.select(members.id, first_id, self.rows.c.probability)
        links = sa.union_all(scored, copies.where(members.id == self.rows.c.id)).subquery()
        left_id, right_id, probability = links.c
        return sa.select(links).order_by(probability.desc(), left_id, right_id)

    def explain_pair(self, left_id: object, right_id: object) -> PairEvidence:
        """Return the evidence for any two rows, whether or not they were compared."""
        workspace, right, model = self.reference.workspace, self.reference.right, self.model
        left_row, right_row = (
            self._fetch_record(self.left, left_id),
            self._fetch_record(right, right_id),
        )
        records = [left_row.record, right_row.record]
        if self.left is right:
            records.sort()
        comparisons = self.comparisons
        competing_pairs = sa.select(comparisons).where(comparisons.c.left_record == records[0])
        is_candidate = bool(
            workspace.fetch_first_row(
                competing_pairs.where(comparisons.c.right_record == records[1])
            )
        )
        with workspace.open_table_scope():
            pairs = workspace.create_table_as("explained_pairs", competing_pairs)
            if not is_candidate:
                types = {"left_record": sa.Integer, "right_record": sa.Integer, "label": sa.Boolean}
                pair = workspace.create_table("explained_pair", types, [(*records, None)])
                workspace.insert_from(pairs, select_comparisons(self.reference, self.left, pair))
            weighted = select_weights(model, pairs).subquery()
            is_relevant = is_plausible(weighted) | (weighted.c.right_record == records[1])
            weighted = sa.select(weighted).where(is_relevant).subquery()
            scored = select_probabilities(
                workspace, model, weighted, right.table.records
            ).subquery()
            weights = build_field_weights(model, model.alternatives[0], scored)
            query = sa.select(
                scored, *(weight.label(f"weight_{i}") for i, weight in enumerate(weights))
            )
            row = workspace.fetch_first_row(query.where(scored.c.right_record == records[1]))

        fields = []
        for index, field in enumerate(model.fields):
            level, weight = (getattr(row, f"{name}_{index}") for name in ("level", "weight"))
            left_value, right_value = (
                getattr(side, f"value_{index}") for side in (left_row, right_row)
            )
            level_name = None if level is None else LEVELS[field.method][level].name
            fields.append(
                FieldEvidence(field.left.name, left_value, right_value, level_name, weight)
            )
        prior = model.alternatives[0].prior
        related = row.weight - prior - math.fsum(field.weight for field in fields)
        return PairEvidence(
            prior + model.bonus,
            fields,
            related,
            -row.competition - model.bonus,
            row.probability,
            row.label,
            is_candidate,
        )

    def _fetch_record(self, side: FeatureTable, row_id: object) -> sa.Row[*tuple[Any, ...]]:
        records, members = side.table.records, side.table.members
        query = sa.select(records).where(
            records.c.fingerprint == members.c.fingerprint, members.c.id == row_id
        )
        row: sa.Row[*tuple[Any, ...]] | None = self.reference.workspace.fetch_first_row(query)
        if row is None:
            raise UnknownIdError(f"No row has the id {row_id!r} and a value to compare.")
        return row
