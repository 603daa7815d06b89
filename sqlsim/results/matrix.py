"""The result of `matrix`: the scores of all pairs of some entities."""

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

lazy import numpy
lazy from matplotlib.figure import Figure

from sqlsim.metrics import Metric
from sqlsim.results.display import TextTable
from sqlsim.results.result import FilePath, Result
from sqlsim.results.rows import Pair
lazy from sqlsim.results import plots


class _PairSequence(Sequence[Pair]):
    """Pairs stored as two arrays: four million take 48 MB, and would take 2 GB as tuples."""

    def __init__(self, ids: Sequence[Any], default_score: float | None) -> None:
        self.ids = ids
        self.scores = (
            array("d", [math.nan if default_score is None else default_score]) * len(ids) ** 2
        )
        self.overlaps = array("I", [0]) * len(ids) ** 2

    def __len__(self) -> int:
        return len(self.scores)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> list[Pair]: ...
    def __getitem__(self, index: int | slice) -> Pair | list[Pair]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        score = self.scores[index]
        row, column = divmod(index, len(self.ids))
        return Pair(self.ids[row], self.ids[column], _replace_nan(score), self.overlaps[index])


def _mirror_upper_triangle(values: array[Any], size: int) -> None:
    """Copy the upper triangle of a row-major square matrix to its lower triangle, in place."""
    for row in range(size):
        diagonal = row * size + row
        values[diagonal::size] = values[diagonal : (row + 1) * size]


def _replace_nan(score: float) -> float | None:
    """Return None if `score` is NaN, and otherwise `score`."""
    return None if math.isnan(score) else score


class Matrix(Result[Pair]):
    """Every ordered pair of some entities, row by row. It prints as a grid."""

    def __init__(
        self,
        ids: Sequence[Any],
        cells: Iterable[tuple[int, float | None, int]],
        labels: Mapping[Any, str],
        metric: Metric,
    ) -> None:
        """`cells` has (row-major index, score, overlap) for each pair that shares a feature.

        For a symmetric `metric`, only the upper triangle is needed.
        """
        super().__init__(Pair, (), {"id": labels, "other_id": labels})
        self.ids, self.metric, self.distance = list(ids), metric.name, metric.distance
        self.names = [labels.get(id, str(id)) for id in ids]
        self._rows = pairs = _PairSequence(self.ids, metric.undefined)
        self._scores, overlaps = pairs.scores, pairs.overlaps
        for index, score, overlap in cells:
            overlaps[index] = overlap
            if score is not None:
                self._scores[index] = score
        if metric.symmetric:
            _mirror_upper_triangle(self._scores, len(ids))
            _mirror_upper_triangle(overlaps, len(ids))

    @property
    def scores(self) -> list[list[float | None]]:
        """The square matrix: `scores[i][j]` compares `ids[i]` with `ids[j]`."""
        size = len(self.ids)
        rows = (
            self._scores[row_index * size : (row_index + 1) * size] for row_index in range(size)
        )
        return [[*map(_replace_nan, row)] if self.distance else [*row] for row in rows]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Return the square matrix for `numpy.asarray`, with NaN for an undefined distance."""
        return numpy.array(self._scores, dtype).reshape(len(self.ids), len(self.ids))

    def to_text_table(self) -> TextTable:
        rows = [(name, *scores) for name, scores in zip(self.names, self.scores, strict=True)]
        return TextTable(["", *self.names], rows)

    def plot(self, path: FilePath | None = None) -> Figure:
        """Return a matplotlib heat map with similar entities adjacent, and save it to `path`."""
        figure = plots.draw_heat_map(self, self.names, self.metric, self.distance)
        return plots.save_figure(figure, path)
