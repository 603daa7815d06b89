"""One user's recommendations, whether they are live or stored."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

from sqlsim.results import display
from sqlsim.results.result import Labels, Result
from sqlsim.results.rows import ExplainedRecommendation, Reason, Recommendation

MAX_DISPLAY_REASONS = 3
RATINGS_SOURCE, POPULARITY_SOURCE = "ratings", "popularity"


class Recommendations[Row: Recommendation | ExplainedRecommendation](Result[Row]):
    """One user's list. It prints with a note on popular items, and with the main reasons.

    `sources` says where each row came from: a table's name, "ratings" or "popularity". After
    `using` with several tables, it is also a column of tables and frames.
    """

    def __init__(
        self,
        row_type: type[Row],
        rows: Iterable[Sequence[Any]],
        labels: Labels,
        sources: Sequence[str],
        *,
        shows_sources: bool = False,
    ) -> None:
        super().__init__(row_type, rows, labels)
        self.sources, self._shows_sources = list(sources), shows_sources
        self._reason_labels = self.labels.pop("because", {})  # they have no label column

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Recommendations[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Recommendations[Row]:
        if not isinstance(index, slice):
            return self._rows[index]
        return Recommendations(
            self.row_type,
            self._rows[index],
            self._id_fields,
            self.sources[index],
            shows_sources=self._shows_sources,
        )

    def to_dict(self) -> dict[str, list[Any]]:
        columns = super().to_dict()
        if self._shows_sources:
            columns["source"] = self.sources
        if "because" in columns:
            columns["because"] = columns.pop("because")  # the widest column goes last
        return columns

    def to_text_table(self) -> display.TextTable:
        header, rows, _ = super().to_text_table()
        if "because" in header:
            rows = [(*row[:-1], self._format_reasons(row[-1])) for row in rows]
        has_popular_items = any(not row.support for row in self)
        note = "Items with support 0 had no votes, and are listed for being popular."
        return display.TextTable(header, rows, [note] if has_popular_items else [])

    def _format_reasons(self, reasons: Sequence[Reason]) -> str:
        """Format the first `MAX_DISPLAY_REASONS` reasons, and count the others."""
        descriptions = [
            f"{self._reason_labels.get(reason.id, reason.id)} {reason.share:.0%}"
            for reason in reasons[:MAX_DISPLAY_REASONS]
        ]
        omitted_count = len(reasons) - len(descriptions)
        return "; ".join(
            [*descriptions, f"{omitted_count:,} more"] if omitted_count else descriptions
        )
