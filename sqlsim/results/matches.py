"""The result of `match`."""

from collections.abc import Iterable, Sequence
from typing import Any

lazy from matplotlib.figure import Figure

from sqlsim.results.result import FilePath, Labels
from sqlsim.results.review import ReviewableResult
from sqlsim.results.rows import Match
lazy from sqlsim.results import plots


class Matches(ReviewableResult[Match]):
    """The matches of each row, ordered by id and then by rank."""

    def __init__(self, rows: Iterable[Sequence[Any]], labels: Labels, metric: str) -> None:
        super().__init__(Match, rows, labels)
        self.metric = metric

    def plot(self, path: FilePath | None = None) -> Figure:
        """Return a histogram of each row's best score. A gap in it suggests a threshold."""
        best_scores = [row.score for row in self if row.rank == 1 and row.score is not None]
        return plots.save_figure(plots.draw_histogram(best_scores, self.metric), path)
