"""The result of `explain` for records that are compared field by field."""

from collections.abc import Iterable
from typing import Any, NamedTuple

lazy from matplotlib.figure import Figure

from sqlsim.metrics.gower import GOWER
from sqlsim.results.explanation import Explanation
from sqlsim.results.result import FilePath
lazy from sqlsim.results import plots


class FieldSimilarity(NamedTuple):
    """One field of a pair. `x` and `y` are the rows' cells as text, or None if missing."""

    field: str
    type: str
    x: str | None
    y: str | None
    similarity: float | None
    weight: float
    contribution: float | None


class FieldExplanation(Explanation):
    """One `FieldSimilarity` for each field, in order. The contributions add up to `score`."""

    def __init__(
        self,
        fields: Iterable[FieldSimilarity],
        names: tuple[str, str],
        score: float | None,
        working: str | None,
        reason: str | None,
    ) -> None:
        super().__init__((), {}, names, GOWER, score, working, reason)
        self._fields = list(fields)
        row_type: Any = FieldSimilarity
        rows: Any = self._fields
        super(Explanation, self).__init__(row_type, rows)

    @property
    def overlap(self) -> int:
        return sum(field.similarity is not None for field in self._fields)

    def plot(self, path: FilePath | None = None) -> Figure:
        """Return a matplotlib Figure with bars for each field, and save it to `path`."""
        shared_fields = [field for field in self._fields if field.similarity is not None]
        panels = {
            "similarity": [(field.field, field.similarity or 0) for field in shared_fields],
            "contribution": [(field.field, field.contribution or 0) for field in shared_fields],
        }
        score = "no score" if self.reason else f"{self.score:.3f}"
        figure = plots.draw_bar_charts(panels if shared_fields else {}, f"gower: {score}", ())
        return plots.save_figure(figure, path)
