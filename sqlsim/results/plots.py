"""Plots results with matplotlib, which is imported on first use."""

import io
import math
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from statistics import StatisticsError, linear_regression
from typing import Any

lazy from matplotlib.figure import Figure

from sqlsim.errors import SqlsimError, import_optional
from sqlsim.results.display import escape_control_characters

type Point = tuple[float, float, object]  # (x, y, label)

MAX_LABELED_POINTS = 15
MAX_ANNOTATED_ROWS = 12
MAX_TICK_LABELS = 80


def _create_figure(width: float, height: float) -> Any:
    """Create a Figure that renders in a notebook, without pyplot or a display."""
    figure = import_optional("matplotlib.figure", "A plot", "plot").Figure(
        (width, height), layout="constrained"
    )

    def render_png() -> bytes:
        image = io.BytesIO()
        figure.savefig(image, format="png")
        return image.getvalue()

    figure._repr_png_ = render_png
    return figure


def save_figure(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    """Save `figure` to `path` unless that is None, and return `figure`."""
    if path is not None:
        try:
            figure.savefig(path, dpi=150)
        except (OSError, ValueError) as error:
            raise SqlsimError(f"Cannot save the plot as {path}: {error}") from error
    return figure


def _format_label(text: object, max_length: int = 36) -> str:
    """Truncate `text` to `max_length`, and escape the `$` that matplotlib would typeset."""
    text = escape_control_characters(str(text))
    if len(text) > max_length:
        text = f"{text[: max_length - 1]}…"
    return text.replace("$", r"\$")


def draw_scatter_plot(points: Sequence[Point], names: tuple[str, str], title: str) -> Any:
    """Plot `points` with a least-squares line. `names` label the x and y axes."""
    figure = _create_figure(6.4, 5.6)
    axes = figure.subplots()
    x_values, y_values = [x for x, _, _ in points], [y for _, y, _ in points]
    # Star ratings coincide often, so a marker's area grows with its number of features.
    counts = Counter(zip(x_values, y_values, strict=True))
    max_count = max(counts.values(), default=1)
    sizes = [40 + 500 * (count - 1) / max(max_count, 8) for count in counts.values()]
    axes.scatter([x for x, _ in counts], [y for _, y in counts], sizes, alpha=0.7, zorder=3)
    if len(points) <= MAX_LABELED_POINTS:
        for coordinates in counts:
            text = "\n".join(
                _format_label(name, 24) for x, y, name in points if (x, y) == coordinates
            )
            axes.annotate(
                text, coordinates, (0, 8), textcoords="offset points", ha="center", fontsize=8
            )
    try:
        slope, intercept = linear_regression(x_values, y_values)
    except StatisticsError:
        pass  # a regression line needs two distinct x values
    else:
        x_range = [min(x_values), max(x_values)]
        axes.plot(
            x_range, [intercept + slope * x for x in x_range], color="C1", label="least squares"
        )
        axes.legend(frameon=False)
    count_note = f"; the largest point holds {max_count}" if max_count > 1 else ""
    title = f"{title} ({len(points)} shared{count_note})"
    axes.set(title=title, xlabel=_format_label(names[0]), ylabel=_format_label(names[1]))
    axes.margins(0.18)
    axes.grid(alpha=0.25)
    return figure


def draw_histogram(scores: Sequence[float], metric: str) -> Any:
    figure = _create_figure(6.4, 4)
    axes = figure.subplots()
    axes.hist(scores, bins=40)
    axes.set(title=f"The best score of {len(scores):,} rows", xlabel=metric, ylabel="rows")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw_waterfall(terms: Sequence[tuple[str, float]], title: str) -> Any:
    """Plot each (label, weight) of `terms` as a bar from the running sum, and then their total."""
    figure = _create_figure(7.2, 1.8 + 0.4 * len(terms))
    axes = figure.subplots()
    weights = [weight for _, weight in terms]
    *offsets, total = accumulate(weights, initial=0.0)
    colors = ["tab:blue" if weight >= 0 else "tab:orange" for weight in weights]
    positions = range(len(terms) + 1)
    bars = axes.barh(positions, [*weights, total], left=[*offsets, 0], color=[*colors, "dimgray"])
    axes.bar_label(bars, [f"{weight:+.1f}" for weight in (*weights, total)], padding=3)
    axes.set_yticks(positions, [*(_format_label(label, 48) for label, _ in terms), "total"])
    axes.axvline(0, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.set(xlabel="match weight (log₂ odds)", title=_format_label(title, 80))
    return figure


def draw_bar_charts(
    panels: Mapping[str, Sequence[tuple[str, float]]], title: str, muted_names: Collection[str]
) -> Any:
    """Draw each panel's (name, value) rows as bars, two panels in a row.

    The bars in `muted_names` are grey.
    """
    row_count = max(1, len(panels) // 2)
    max_bar_count = max(map(len, panels.values()), default=1)
    figure = _create_figure(10, 0.5 + row_count * (1 + 0.3 * max_bar_count))
    for index, (heading, rows) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, 2, index)
        names, values = zip(*rows, strict=True)
        colors = ["0.7" if name in muted_names else "C0" for name in names]
        axes.bar_label(axes.barh(range(len(rows)), values, color=colors), fmt="%.3f", padding=3)
        axes.set_yticks(range(len(rows)), [*map(_format_label, names)])
        axes.set_title(heading, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    return figure


def draw_heat_map(table: Any, labels: Sequence[str], metric: str, is_distance: bool) -> Any:
    """Draw the square score matrix `table` as a heat map, ordered by cluster."""
    if not labels:
        raise SqlsimError("An empty matrix has nothing to plot. Pass at least one id in ids.")
    scores = import_optional("numpy", "A plot", "plot").asarray(table)
    order = _order_by_cluster(scores, is_distance)
    ordered_scores = scores[order][:, order]
    size = min(16.0, 4.5 + 0.25 * len(order))
    figure = _create_figure(size + 1.2, size)
    axes = figure.subplots()
    if (ordered_scores < 0).any():  # signed scores are white at 0
        max_magnitude = abs(ordered_scores).max()
        image = axes.imshow(ordered_scores, cmap="RdBu", vmin=-max_magnitude, vmax=max_magnitude)
    else:
        image = axes.imshow(ordered_scores, cmap="Blues_r" if is_distance else "Blues")
    axes.set_facecolor("0.8")  # visible in the cells that have no score
    figure.colorbar(image, label=metric, shrink=0.8)
    tick_indexes = range(0, len(order), math.ceil(len(order) / MAX_TICK_LABELS))
    names = [_format_label(labels[order[index]]) for index in tick_indexes]
    axes.set_xticks(tick_indexes, names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(tick_indexes, names)
    for row_index, row in enumerate(ordered_scores if len(order) <= MAX_ANNOTATED_ROWS else ()):
        for column_index, score in enumerate(row):
            if not math.isnan(score):
                text_color = "white" if sum(image.to_rgba(score)[:3]) < 1.6 else "black"
                axes.text(
                    column_index,
                    row_index,
                    f"{score:.2f}",
                    ha="center",
                    va="center",
                    color=text_color,
                    fontsize=8,
                )
    return figure


def _order_by_cluster(scores: Any, is_distance: bool) -> list[int]:
    """Return the row indexes of `scores` in the leaf order of an average-linkage clustering."""
    if len(scores) < 3:
        return list(range(len(scores)))
    numpy = import_optional("numpy", "A plot", "plot")
    hierarchy = import_optional("scipy.cluster.hierarchy", "A heat map", "plot")
    dissimilarities = scores * (1 if is_distance else -1)
    distances = ((dissimilarities + dissimilarities.T) / 2)[numpy.triu_indices(len(scores), 1)]
    defined_distances = distances[~numpy.isnan(distances)]
    distances = numpy.nan_to_num(distances, nan=defined_distances.max(initial=0))
    tree = hierarchy.linkage(
        distances - distances.min(), "average", optimal_ordering=len(scores) <= 500
    )
    return [int(leaf) for leaf in hierarchy.leaves_list(tree)]
