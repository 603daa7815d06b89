"""The results of `evaluate` and `tune`."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

lazy from matplotlib.figure import Figure

from sqlsim.results import display
from sqlsim.results.recommendations import POPULARITY_SOURCE
from sqlsim.results.reports import format_count
from sqlsim.results.result import FilePath, Result
from sqlsim.results.rows import Basis, Interval, Quality, Trial
lazy from sqlsim.results import plots

MEAN_BASELINE = "mean"
RECENT_BASELINE = "recent popularity"
REPEATED_PAIRS_PART = "repeats"  # the `Basis.part` of test pairs that also occur in training
ERROR_MEASURES = ("rmse", "mae", "unanswered")  # for which lower is better
PANEL_TITLES = {
    "rmse": "RMSE (lower is better)",
    "mae": "MAE (lower is better)",
    "ndcg": "NDCG@{k}",
    "precision": "Precision@{k}",
    "recall": "Recall@{k}",
    "coverage": "Coverage@{k}",
}


def _format_interval(interval: Interval) -> str:
    """Format `interval` as `value ±margin`, with an asterisk if `like_best` is set."""
    margin = (
        ""
        if interval.low is None or interval.high is None
        else f" ±{(interval.high - interval.low) / 2:.4f}"
    )
    return f"{interval.value:.4f}{margin}{'*' * interval.like_best}"


class Evaluation(Result[Quality]):
    """One row for each entry, each of `lists` and each baseline. `split` names the test set.

    `intervals` has each measure's 95% interval. `basis` counts the users and ratings that were
    measured, and those that were excluded. `notes` lists possible biases of the measures.
    """

    def __init__(
        self,
        rows: Iterable[Quality],
        k: int,
        split: str,
        intervals: Iterable[Interval],
        basis: Iterable[Basis],
        notes: Iterable[str] = (),
    ) -> None:
        super().__init__(Quality, rows)
        self.k, self.split, self.notes = k, split, list(notes)
        self.intervals, self.basis = Result(Interval, intervals), Result(Basis, basis)

    def summary(self) -> list[str]:
        """Return sentences that describe the split and count the test ratings."""
        has_lists = any(row.ndcg is not None for row in self)
        lines = [f"{self.split}.{f' Lists of {self.k}.' * has_lists}"]
        for part, user_count, rating_count in self.basis:
            counts = (
                f"{format_count(rating_count, 'test rating')} of {format_count(user_count, 'user')}"
            )
            if part in ("predictions", "lists"):
                lines.append(f"The {part} rest on {counts}.")
            elif part == REPEATED_PAIRS_PART:
                lines.append(
                    f"In {counts}, the user has the item in training too. "
                    "Only include_rated=True lists such items."
                )
            elif user_count:
                lines.append(f"The lists leave out {counts} with {part}.")
        return [*lines, *self.notes]

    def to_text_table(self) -> display.TextTable:
        measures = [
            name
            for name in self.fields
            if any(interval.measure == name for interval in self.intervals)
        ]
        intervals, rows = iter(self.intervals), []
        for row in self:
            measure_count = sum(value is not None for value in row[1:])
            cells = {
                interval.measure: _format_interval(interval)
                for interval in islice(intervals, measure_count)
            }
            rows.append((row.name, *map(cells.get, measures)))
        legend = (
            "± is half a 95% interval over users. * cannot be told from the best in its column."
        )
        return display.TextTable(["name", *measures], rows, [*self.summary(), legend])

    def plot(self, path: FilePath | None = None) -> Figure:
        """Return a matplotlib Figure with a bar chart for each measure, and save it to `path`."""
        columns = self.to_dict()
        panels = {}
        for measure, title in PANEL_TITLES.items():
            rows = zip(columns["name"], columns[measure], strict=True)
            bars = [(name, value) for name, value in rows if value is not None]
            if bars:
                panels[title.format(k=self.k)] = bars
        baselines = (POPULARITY_SOURCE, RECENT_BASELINE, MEAN_BASELINE)
        figure = plots.draw_bar_charts(panels, self.split, muted_names=baselines)
        return plots.save_figure(figure, path)


class Tuning(Evaluation):
    """The best candidates in validation order, measured on a separate test set.

    `best` has the options of the best candidate, for `recommend` or `predict`. `trials` has
    every candidate's `measure` on the validation set, best first.
    """

    def __init__(
        self, report: Evaluation, best: dict[str, Any], measure: str, trials: Iterable[Trial]
    ) -> None:
        super().__init__(
            report, report.k, report.split, report.intervals, report.basis, report.notes
        )
        self.best, self.measure, self.trials = best, measure, Result(Trial, trials)

    def summary(self) -> list[str]:
        candidates = format_count(len(self.trials), "candidate")
        return [
            f"Chosen from {candidates} by {self.measure}, on other ratings.",
            *super().summary(),
        ]
