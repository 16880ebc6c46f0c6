"""The figures of `calibrate` and `study`."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.typing import ColorType

from gpppl.utils.plot_style import FIGURE_WIDTH, GRAY, STATUS_COLORS

_COLUMNS = 3
_MARKERS = {"pass": "o", "inconclusive": "^", "fail": "x"}


def plot_ranks(ranks: pd.DataFrame, table: pd.DataFrame, threshold: float, title: str) -> Figure:
    """Draw ArviZ's ECDF difference plot, which marks the ranks that fail its test at `threshold`.

    `ranks` and `table` are those of a `Calibration`.
    """
    from arviz_plots import plot_ecdf_pit

    # ArviZ gets plain names, since Matplotlib would read a user's `$` as a formula.
    variables = {f"q{i}": ("sample", x) for i, x in enumerate(ranks.to_numpy().T)}
    row_count = -(-len(variables) // _COLUMNS)
    plots = plot_ecdf_pit(
        xr.DataTree.from_dict({"prior_sbc": xr.Dataset(variables)}),
        sample_dims=["sample"],
        envelope_prob=1 - threshold,
        backend="matplotlib",
        col_wrap=_COLUMNS,
        figure_kwargs={"figsize": (FIGURE_WIDTH, 0.8 + 1.9 * row_count), "layout": "constrained"},
        visuals=dict.fromkeys(["p_value_text", "title", "xlabel", "ylabel"], False),
    )
    limit = 0.0
    for key, (name, row) in zip(variables, table.iterrows(), strict=True):
        axes = plots.viz["plot"][key].item()
        line = plots.viz["ecdf_lines"][key].item()
        line.set_color(STATUS_COLORS[row["status"]])
        limit = max(limit, np.abs(line.get_ydata()).max())
        tests = f"p: uniform {row['p_uniform']:.1g}, spread {row['p_spread']:.1g}"
        axes.set_title(f"{name}: {row['status']}\n{tests}", fontsize=9, parse_math=False)
        axes.tick_params(labelsize=8)
    # The axes are shared, and ArviZ leaves them at the last panel's limits.
    limit = max(1.1 * limit, 2 / np.sqrt(len(ranks)))
    axes.set_ylim(-limit, limit)
    figure = plots.viz["figure"].item()
    figure.suptitle(title, fontsize=11, parse_math=False)
    figure.supxlabel("Rank of the true value among the draws", fontsize=10)
    figure.supylabel("ECDF less the uniform one", fontsize=10)
    return figure


def plot_study(
    table: pd.DataFrame, errors: pd.DataFrame, references: pd.DataFrame, labels: Mapping[str, str]
) -> Figure:
    """Plot each model's ESS per second and its errors, from the attributes of a `Study`."""
    count = len(references)
    height = max(2.8, 1.0 + 0.28 * len(labels))
    figure, grid = plt.subplots(
        count, 2, figsize=(FIGURE_WIDTH, 0.4 + count * height), layout="constrained", squeeze=False
    )
    palette = plt.colormaps["tab10" if len(labels) <= 10 else "tab20"]
    colors = {name: palette(i % palette.N) for i, name in enumerate(labels)}
    for (speed_axes, error_axes), reference in zip(grid, references.itertuples(), strict=True):
        runs = table[table["model"] == reference.model]
        _plot_speed(speed_axes, runs, labels, colors)
        speed_axes.set_title(reference.model, loc="left", fontsize=11, parse_math=False)
        _plot_error(error_axes, errors[errors["model"] == reference.model], colors)
        if reference.error > 0:
            error_axes.axhline(reference.error, color=GRAY, linestyle=":")
        source = reference.source.partition(":")[0]
        error_axes.set_title(f"Reference: {source}", loc="left", fontsize=9, parse_math=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        _format_log_ticks(axes.xaxis)
        _format_log_ticks(axes.yaxis)
    handles = [
        plt.Line2D([], [], color="black", linestyle="", marker=marker, label=f"verify: {verdict}")
        for verdict, marker in _MARKERS.items()
    ]
    handles.append(plt.Line2D([], [], color=GRAY, linestyle=":", label="The reference's own error"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _format_log_ticks(axis: Axis) -> None:
    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(NullFormatter())


def _plot_speed(
    axes: Axes, runs: pd.DataFrame, labels: Mapping[str, str], colors: Mapping[str, ColorType]
) -> None:
    ticks = []
    for position, (name, label) in enumerate(labels.items()):
        sampler_rows = runs[runs["sampler"] == name]
        for verdict, marker in _MARKERS.items():
            speeds = sampler_rows.loc[sampler_rows["verdict"] == verdict, "ess_per_second"]
            axes.plot(speeds, [position] * len(speeds), marker, color=colors[name], alpha=0.8)
        error_count = int((sampler_rows["verdict"] == "error").sum())
        ticks.append(label + f" ({error_count} of {len(sampler_rows)} raised)" * bool(error_count))
    axes.set_yticks(range(len(ticks)), ticks, parse_math=False, fontsize=9)
    # The labels' colours are the legend of the panel beside this one.
    for tick, color in zip(axes.get_yticklabels(), colors.values(), strict=True):
        tick.set_color(color)
    axes.set(ylim=(len(ticks) - 0.5, -0.5), xlabel="Smallest ESS per CPU second")
    axes.grid(axis="y", color="0.92")
    if (runs["ess_per_second"] > 0).any():
        axes.set_xscale("log")
        axes.set_xlim(runs["ess_per_second"].min() / 2, runs["ess_per_second"].max() * 2)


def _plot_error(axes: Axes, errors: pd.DataFrame, colors: Mapping[str, ColorType]) -> None:
    for name, sampler_rows in errors.groupby("sampler", sort=False):
        curve = (sampler_rows["mean_error"] ** 2).groupby(sampler_rows["draws"]).mean() ** 0.5
        axes.loglog(curve.index, curve, ".-", color=colors[name])
    axes.set(xlabel="Draws", ylabel="Error of the mean, in posterior sds")
