"""The result of `explain`: the contribution of each feature to a pair's score."""

from collections.abc import Iterable, Mapping
from typing import Any

lazy from matplotlib.figure import Figure

from sqlsim.metrics import Metric
from sqlsim.results.display import TextTable
from sqlsim.results.result import FilePath, Result
from sqlsim.results.rows import SharedFeature
lazy from sqlsim.results import plots


class Explanation(Result[SharedFeature]):
    """The shared features, the largest contribution first.

    Where `additive` is true, the contributions add up to `score`. Otherwise each is that feature's
    term in the formula, such as d². `working` is `formula` with its values substituted. If
    `score` is undefined, `reason` says why.
    """

    def __init__(
        self,
        features: Iterable[SharedFeature],
        labels: Mapping[Any, str],
        names: tuple[str, str],
        metric: Metric,
        score: float | None,
        working: str | None,
        reason: str | None,
    ) -> None:
        super().__init__(SharedFeature, features, {"feature": labels})
        self.names, self.score, self.working, self.reason = names, score, working, reason
        self.metric, self.formula, self.additive = metric.name, metric.summary, metric.additive

    @property
    def overlap(self) -> int:
        return len(self)

    def summary(self) -> list[str]:
        """Return the formula, the formula with its values, and the score, one on each line."""
        indent = " " * len(self.metric)
        lines = [f"{self.metric} = {self.formula}"]
        if self.working:
            lines.append(f"{indent} = {self.working}")
        lines.append(f"No score: {self.reason}" if self.reason else f"{indent} = {self.score:.6g}")
        return lines

    def to_text_table(self) -> TextTable:
        header, rows, _ = super().to_text_table()
        names = dict(zip("xy", self.names, strict=True))
        header = [f"{names[name]} ({name})" if name in names else name for name in header]
        return TextTable(header, rows, ["", *self.summary()])

    def plot(self, path: FilePath | None = None) -> Figure:
        """Return a matplotlib Figure that plots `y` against `x`, and save it to `path`."""
        score = "no score" if self.reason else f"{self.score:.3f}"
        labels = self.labels.get("feature", {})
        points = [(row.x, row.y, labels.get(row.feature, row.feature)) for row in self]
        figure = plots.draw_scatter_plot(points, self.names, f"{self.metric}: {score}")
        return plots.save_figure(figure, path)
