"""The results of `load`, `load_labels`, `remove` and `info`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlsim.results import display
from sqlsim.results.display import escape_control_characters


def format_count(number: int, noun: str) -> str:
    """Format `number` with the singular or plural of `noun`, as in "1,200 ratings"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _format_report(
    headline: str, columns: Mapping[str, str], notes: Sequence[str], examples: Mapping[str, str]
) -> str:
    """Format `headline`, the column chosen for each role with an example value, and `notes`."""
    assignments = [
        f"{role} = {name!r}" + (f" ({examples[role][:30]})" if role in examples else "")
        for role, name in columns.items()
    ]
    lines = [headline]
    if assignments:
        lines.append(f"Columns: {', '.join(assignments)}.")
    return "\n".join(map(escape_control_characters, [*lines, *notes]))


@dataclass(frozen=True, repr=False)
class LoadReport:
    """The counts of one load, excluding the ratings that earlier loads stored."""

    ratings: int
    users: int
    items: int
    skipped: int  # rows with a blank rating, user or item
    without_ids: int  # the skipped rows with a blank user or item
    repeats: int  # duplicate rows that were merged into one (user, item) pair
    updated: int  # pairs that were stored already
    duplicates: str
    columns: Mapping[str, str]  # by role
    examples: Mapping[str, str]  # each role's first value
    notes: Sequence[str]

    def __repr__(self) -> str:
        blank_count = self.skipped - self.without_ids
        message_counts = {
            f"Skipped {format_count(blank_count, 'blank rating')}.": blank_count,
            f"Skipped {format_count(self.without_ids, 'row')} without a user or an item.": (
                self.without_ids
            ),
            f"Merged {format_count(self.repeats, 'repeat')} ({self.duplicates}).": self.repeats,
            f"Found {format_count(self.updated, 'pair')} stored already ({self.duplicates}).": (
                self.updated
            ),
        }
        headline = (
            f"Loaded {format_count(self.ratings, 'rating')} of {format_count(self.items, 'item')} "
            f"by {format_count(self.users, 'user')}."
        )
        return _format_report(
            headline,
            self.columns,
            [*filter(message_counts.get, message_counts), *self.notes],
            self.examples,
        )


@dataclass(frozen=True, repr=False)
class LabelReport:
    labels: int
    of: str
    columns: Mapping[str, str]
    notes: Sequence[str]

    def __repr__(self) -> str:
        headline = f"Loaded {format_count(self.labels, 'label')} of {self.of}."
        return _format_report(headline, self.columns, self.notes, {})


@dataclass(frozen=True, repr=False)
class RemovalReport:
    ratings: int
    labels: int

    def __repr__(self) -> str:
        labels = f" and {format_count(self.labels, 'label')}" if self.labels else ""
        return f"Removed {format_count(self.ratings, 'rating')}{labels}."


class EntityRatingCount(NamedTuple):
    id: Any
    label: str | None
    ratings: int

    def __str__(self) -> str:
        return f"{self.label or self.id} ({self.ratings:,})"


class Info(NamedTuple):
    """Statistics of the ratings.

    A build's cost is the number of rows in its self-join: Σ (ratings of a feature)².
    """

    ratings: int
    users: int
    items: int
    density: float
    lowest: float | None
    highest: float | None
    mean: float | None
    repeats: int  # duplicate rows of a (user, item) pair, excluding the first
    unusable: int  # rows without a user, an item or a finite rating
    constant_users: int  # with two or more ratings, all the same
    constant_items: int
    heaviest_users: list[EntityRatingCount]
    heaviest_items: list[EntityRatingCount]
    users_build_cost: int
    items_build_cost: int

    def _to_text_table(self) -> display.TextTable:
        def format_field(name: str, value: Any) -> str | list[str]:
            if isinstance(value, list):
                return [*map(str, value)]
            if name.endswith("cost"):
                return f"{value:,} joined rows"
            if name == "density":
                return f"{100 * value:.3g}%"
            return f"{value:,}" if isinstance(value, int) else display.format_cell(value)

        rows = [
            (name.replace("_", " "), format_field(name, value))
            for name, value in self._asdict().items()
        ]
        return display.TextTable(["fact", "value"], rows)

    def __repr__(self) -> str:
        return display.format_text(self._to_text_table())

    def _repr_html_(self) -> str:
        return display.format_html(self._to_text_table())
