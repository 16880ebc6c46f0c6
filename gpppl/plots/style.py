"""Shared plotting helpers: panels, axis labels, legends, bands and scatter plots."""

from typing import Any

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from gpppl.inputs.frames import Inputs, convert_to_dates
from gpppl.posterior.covariates import Covariate
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.plot_style import BLACK, BLUE, FIGURE_WIDTH, ORANGE
from gpppl.utils.types import Array, BoolArray, IntArray

MAX_SCATTER_POINTS = 5000
"""The maximum row count of a scatter plot. Larger data are subsampled evenly."""
UNSUPPORTED_LABEL = "No support from the basis"
LINE_COLORS = (BLUE, ORANGE, "#1b9e77", "#a14fb5", "#c9a400", "#7a4b2a")
_MAX_TICK_LABELS = 20
_MAX_LINEAR_RATIO = 20


def escape_text(text: object, max_length: int = 60) -> str:
    """Truncate `text` to `max_length`, and escape it so that Matplotlib parses no mathtext."""
    printable = "".join(character if character.isprintable() else " " for character in str(text))
    return (
        printable if len(printable) <= max_length else printable[: max_length - 1] + "…"
    ).replace("$", r"\$")


def create_panels(
    panel_count: int, column_count: int, height: float, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Create `panel_count` axes in `column_count` columns, with rows `height` inches high."""
    column_count = min(panel_count, column_count)
    row_count = -(-panel_count // column_count)
    figure, grid = plt.subplots(
        row_count,
        column_count,
        figsize=(FIGURE_WIDTH, 0.5 + row_count * height),
        layout="constrained",
        squeeze=False,
        sharex=sharex,
        sharey=sharey,
    )
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    for unused in grid.flat[panel_count:]:
        unused.remove()
    return figure, list(grid.flat[:panel_count])


def add_legend(figure: Figure) -> Figure:
    """Add one legend below the panels, where it overlaps no data, and return `figure`."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        for label, handle in zip(labels, handles, strict=True):
            entries.setdefault(label, handle)
    if not entries:
        return figure
    column_count = len(entries) if sum(map(len, entries)) + 7 * len(entries) < 115 else 3
    legend = figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=column_count,
        frameon=False,
        fontsize=9,
    )
    # The points of a large data set have markers too small for a legend.
    for marker in legend.legend_handles:
        if isinstance(marker, PathCollection):
            marker.set_sizes([20])
    return figure


def convert_to_axis_units(inputs: Inputs, column: int, values: Array) -> Array:
    """Return axis coordinates. Numbers stay offsets from their origin, which the label gives."""
    if not inputs.is_date[column]:
        return values
    return mdates.date2num(convert_to_dates(values + inputs.get_encoding(column).origin))


def label_input_axis(axis: Axis, inputs: Inputs, column: int, max_ticks: int = 8) -> None:
    """Label `axis` with the name and origin of `column`, and format its ticks if it has dates."""
    origin = 0 if inputs.is_date[column] else inputs.get_encoding(column).origin
    offset = f" {'−' if origin > 0 else '+'} {abs(origin)}" if origin else ""
    axis.set_label_text(escape_text(inputs.labels[column]) + offset)
    if inputs.is_date[column]:
        locator = mdates.AutoDateLocator(minticks=2 + (max_ticks > 5), maxticks=max_ticks)
        axis.set_major_locator(locator)
        axis.set_major_formatter(mdates.ConciseDateFormatter(locator))


def get_line_color(index: int) -> str:
    """Return the color of a level, a class or a model."""
    colors = (*LINE_COLORS, *map(to_hex, plt.get_cmap("tab20b")(np.arange(0, 20, 2))))
    return colors[index % len(colors)]


def convert_covariate(covariate: Covariate, values: Array) -> Array:
    """Return the axis coordinates of `values`. Levels are at 0, 1, and so on."""
    if covariate.is_categorical:
        return np.searchsorted(np.unique(covariate.values), values).astype(float)
    return convert_to_axis_units(covariate.inputs, covariate.column, values)


def label_covariate_axis(axis: Axis, covariate: Covariate, is_narrow: bool = False) -> None:
    """Label an axis whose coordinates are those of `convert_covariate`."""
    label_input_axis(axis, covariate.inputs, covariate.column, 5 if is_narrow else 8)
    if not covariate.is_categorical:
        return
    levels = np.unique(covariate.values)
    if len(levels) > _MAX_TICK_LABELS:
        axis.set_ticks([])
        axis.set_label_text(f"{escape_text(covariate.label, 25)}: {len(levels):,} levels")
        return
    labels = [escape_text(covariate.format_value(level), 16) for level in levels]
    is_crowded = len(labels) * max(map(len, labels)) > (30 if is_narrow else 90)
    rotation = (90 if len(labels) > 8 else 35) * is_crowded
    axis.set_ticks(range(len(labels)), labels, rotation=rotation, fontsize=9 - is_crowded)


def apply_log_scale(axes: Axes, values: Array) -> None:
    """Make the horizontal axis logarithmic if `values` are positive and strongly skewed."""
    if values.min() > 0 and values.max() > _MAX_LINEAR_RATIO * np.median(values):
        axes.set_xscale("log")
        # Minor ticks and mathtext labels would take most of the time to draw the figure.
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()


def select_scatter_rows(row_count: int) -> IntArray:
    """Return at most `MAX_SCATTER_POINTS` evenly spaced row indices."""
    return select_spaced_indices(row_count, MAX_SCATTER_POINTS)


def plot_points(axes: Axes, x: Array, y: Array, label: str = "Data", /, **style: Any) -> None:
    """Scatter the rows from `select_scatter_rows`. `style` goes to `Axes.scatter`."""
    rows = select_scatter_rows(len(x))
    size = float(np.clip(3000 / max(len(rows), 1), 3, 20))
    label += f" ({len(rows):,} of {len(x):,})" * (len(rows) < len(x))
    style = {"s": size, "color": BLACK, "linewidths": 0, "zorder": 3, **style}
    axes.scatter(x[rows], y[rows], label=label, rasterized=len(rows) > 1000, **style)


def mark_unsupported(axes: Axes, x: Array, is_supported: BoolArray) -> None:
    """Hatch the ranges of `x` where `is_supported` is false."""
    if not is_supported.all():
        axes.fill_between(
            x,
            0,
            1,
            (~is_supported).tolist(),
            transform=axes.get_xaxis_transform(),
            hatch="//",
            label=UNSUPPORTED_LABEL,
            facecolor="none",
            edgecolor=ORANGE,
            alpha=0.4,
            linewidth=0,
        )


def plot_band(
    axes: Axes,
    x: Array,
    low: ArrayLike,
    high: ArrayLike,
    label: str,
    alpha: float,
    color: str = BLUE,
) -> None:
    """Fill the interval between `low` and `high`."""
    axes.fill_between(x, low, high, color=color, alpha=alpha, linewidth=0, label=label)


def build_grid(values: Array, point_count: int, extend: float = 0.0) -> Array:
    """Return an even grid over the range of `values`, extended by the fraction `extend` per end."""
    if not extend >= 0:
        raise ValueError(
            f"extend is a fraction of each input's range, and must be ≥ 0, not {extend}."
        )
    margin = extend * (np.ptp(values) or 1.0)
    return np.linspace(values.min() - margin, values.max() + margin, point_count)
