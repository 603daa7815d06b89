"""The results of `link` and `deduplicate`, and the evidence for one pair."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

lazy from matplotlib.figure import Figure

from sqlsim.choices import FieldType
from sqlsim.errors import SqlsimError
from sqlsim.results.display import TextTable
from sqlsim.results.reports import format_count
from sqlsim.results.result import FilePath, Labels, Result
from sqlsim.results.review import ReviewableResult
lazy from sqlsim.results import plots

DEFAULT_THRESHOLDS = (0.1, 0.25, 0.5, 0.75, 0.9, 0.99)


class Link(NamedTuple):
    """With `unmatched=True`, a row without a match has None in every field except `id`."""

    id: Any
    match_id: Any | None
    probability: float | None


class Duplicate(NamedTuple):
    """`group_id` is the group's smallest id, and `probability` that of the row's best link."""

    id: Any
    group_id: Any
    probability: float | None


class FieldWeight(NamedTuple):
    """What one field adds to a pair's log₂ odds. `level` is None if either value is missing."""

    field: str
    left: str | None
    right: str | None
    level: str | None
    weight: float


class LinkQuality(NamedTuple):
    """Pairwise measures at one threshold. A measure whose denominator is 0 is None."""

    min_probability: float
    pair_count: int
    precision: float | None
    recall: float | None
    f1: float | None


class Evidence(Result[FieldWeight]):
    """The terms of a pair's log₂ odds.

    `prior`, the fields' weights, `related` and `competition` add up to `weight`. `related` allows
    for different entities that share values, such as a household, and `competition` for rival
    candidates. `is_candidate` is False if blocking missed the pair. `label` is its verdict, if any.
    """

    def __init__(
        self,
        rows: Iterable[Sequence[Any]],
        ids: tuple[Any, Any],
        *,
        prior: float,
        related: float,
        competition: float,
        probability: float,
        label: bool | None,
        is_candidate: bool,
    ) -> None:
        super().__init__(FieldWeight, rows)
        self.ids, self.prior, self.related, self.competition = ids, prior, related, competition
        self.probability, self.label, self.is_candidate = probability, label, is_candidate
        self.weight = prior + sum(row.weight for row in self) + related + competition

    def _list_corrections(self) -> list[tuple[str, float]]:
        terms = ("related rows", self.related), ("competition", self.competition)
        return [term for term in terms if abs(term[1]) >= 0.05]

    def to_text_table(self) -> TextTable:
        header, rows, _ = super().to_text_table()
        field_weight = sum(row.weight for row in self)
        terms = ("prior", self.prior), ("fields", field_weight), *self._list_corrections()
        listing = ", ".join(f"{name} {weight:+.1f}" for name, weight in terms)
        notes = ["", f"weight {self.weight:+.1f} ({listing}); probability {self.probability:.3f}"]
        if self.label is not None:
            notes.append("The probability is that of the pair's label.")
        if not self.is_candidate:
            notes.append("Blocking did not select this pair, so the result did not score it.")
        return TextTable(header, rows, notes)

    def plot(self, path: FilePath | None = None) -> Figure:
        """Return a waterfall chart of the terms as a matplotlib Figure, and save it to `path`."""
        fields = ((f"{row.field}: {row.level or 'missing'}", row.weight) for row in self)
        terms = [("prior", self.prior), *fields, *self._list_corrections()]
        title = f"{self.ids[0]} and {self.ids[1]}: probability {self.probability:.3f}"
        return plots.save_figure(plots.draw_waterfall(terms, title), path)


class SavableModel(Protocol):
    """A fitted match model, which `model=` accepts."""

    def save(self, path: FilePath) -> None: ...


class LinkageRun(Protocol):
    """The stored comparisons of one call."""

    def explain(self, a: object, b: object) -> Evidence: ...
    def evaluate(self, known_pairs: object, thresholds: Iterable[float]) -> Result[LinkQuality]: ...


class Linkage[Row: tuple[Any, ...]](ReviewableResult[Row]):
    """Rows of `Link` from `link`, or of `Duplicate` from `deduplicate`.

    `model` is the match model, `field_types` maps each compared column to its type, and
    `compared_pair_count` counts the candidate pairs, in which identical rows count as one row.
    `applied_label_count` counts the `labels` whose ids the records have, or is None without any.
    """

    applied_label_count: int | None = None
    _run: LinkageRun | None = None

    def __init__(
        self,
        row_type: type[Row],
        rows: Iterable[Sequence[Any]],
        labels: Labels,
        model: SavableModel,
        field_types: Mapping[str, FieldType],
        compared_pair_count: int,
    ) -> None:
        super().__init__(row_type, rows, labels)
        self.model, self.field_types = model, field_types
        self.compared_pair_count = compared_pair_count

    def explain(self, a: object, b: object) -> Evidence:
        """Return each field's evidence for the ids `a` and `b`. In a link, `b` is the right id."""
        return self._get_run().explain(a, b)

    def evaluate(
        self, known_pairs: object, thresholds: Iterable[float] = DEFAULT_THRESHOLDS
    ) -> Result[LinkQuality]:
        """Return precision, recall and F1 with each of `thresholds` as `min_probability`.

        `known_pairs` is either every true pair, as (id, match_id), or pairs with verdicts, as
        `labels=` takes them. With verdicts, only those pairs are counted.
        """
        return self._get_run().evaluate(known_pairs, thresholds)

    def summary(self) -> str:
        """Return the numbers of compared pairs and of matches or groups, as a sentence."""
        partner_ids = [row[1] for row in self if row[2] is not None]
        outcome = f"linked {format_count(len(partner_ids), 'row')}"
        if "group_id" in self.fields:
            sizes = Counter(partner_ids).values()
            outcome = f"found {format_count(len(sizes), 'group')}"
            if sizes:
                outcome += f" with {len(partner_ids):,} rows. The largest has {max(sizes):,}"
        summary = f"Compared {format_count(self.compared_pair_count, 'pair')} and {outcome}."
        if self.applied_label_count is None:
            return summary
        return f"Applied {format_count(self.applied_label_count, 'label')}. {summary}"

    def _get_run(self) -> LinkageRun:
        if self._run is None:
            raise SqlsimError("An unpickled result has no comparisons. Use the original.")
        return self._run
