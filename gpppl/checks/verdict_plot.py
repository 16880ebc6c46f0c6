"""The figure of a verdict. This module imports Matplotlib, so it is imported on first use."""

from itertools import cycle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpppl.utils.plot_style import BLACK, BLUE, FIGURE_WIDTH, GRAY, ORANGE, RED


def plot_verdict_table(table: pd.DataFrame, status: str) -> Figure:
    """Plot exact against sampled means and sds, and the z-scores of every row of `table`."""
    figure, panels = plt.subplots(1, 3, figsize=(FIGURE_WIDTH, 3.4), layout="constrained")
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    # The kinds have different units, so the others appear only among the z-scores.
    kind = next((k for k in ("f", "weight") if (table["kind"] == k).any()), table["kind"].iloc[0])
    for axes, moment in zip(panels[:2], ("mean", "sd"), strict=True):
        _plot_moment(axes, table[table["kind"] == kind], kind, moment)
    _plot_z_scores(panels[2], table)
    figure.suptitle(f"Verdict: {status}", fontsize=11)
    handles, labels = panels[2].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize=9
    )
    return figure


def _plot_moment(axes: Axes, rows: pd.DataFrame, kind: str, moment: str) -> None:
    exact = rows[f"exact_{moment}"]
    axes.axline((exact.mean(), exact.mean()), slope=1, color=GRAY, linewidth=0.8)
    colors = np.where(rows["passed"], BLUE, RED)
    axes.scatter(exact, rows[f"sampled_{moment}"], s=14, c=colors, linewidths=0, zorder=3)
    name = "f" if kind == "f" else f"the {kind}s"
    axes.set(xlabel=f"Exact {moment} of {name}", ylabel=f"Sampled {moment}")
    axes.locator_params(nbins=4)


def _plot_z_scores(axes: Axes, table: pd.DataFrame) -> None:
    colors = cycle((BLUE, BLACK, ORANGE, GRAY))
    for (kind, rows), color in zip(table.groupby("kind"), colors, strict=False):
        axes.scatter(rows["z_mean"], rows["z_spread"], s=14, color=color, linewidths=0, label=kind)
    if len(failed := table[~table["passed"]]):
        axes.scatter(
            failed["z_mean"],
            failed["z_spread"],
            s=60,
            facecolors="none",
            edgecolors=RED,
            label="failed",
        )
    limit = 1.1 * max(4, table[["z_mean", "z_spread"]].abs().max(axis=None))
    axes.set(
        xlim=(-limit, limit), ylim=(-limit, limit), xlabel="z of the mean", ylabel="z of the spread"
    )
