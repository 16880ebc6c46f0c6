"""Survival curves of groups of rows: the model's average, and the Kaplan-Meier estimate."""

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from gpppl.checks.residual_tests import assign_bins
from gpppl.checks.residuals import read_censoring
from gpppl.plots import style
from gpppl.plots.slices import MAX_LINES, FitView
from gpppl.plots.style import escape_text
from gpppl.posterior.covariates import Covariate
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import IntArray

_TIME_COUNT = 14
_ROWS_PER_GROUP = 25
_MAX_PANELS = 3


def select_survival_inputs(view: FitView, labels: list[str]) -> list[Covariate]:
    """Return the first inputs among `labels` that get a survival panel, if y is a time to event."""
    specification = view.fit.specification
    if specification is None or specification.likelihood not in ("weibull", "gamma"):
        return []
    codes = read_censoring(view.fit)
    if (codes < 0).any() or not (codes.any() or specification.likelihood == "weibull"):
        return []
    covariates = {
        x.label: x
        for x in view.covariates
        if not x.is_categorical or len(np.unique(x.values)) <= MAX_LINES
    }
    return [covariates[label] for label in labels if label in covariates][:_MAX_PANELS]


def plot_survival(
    panels: list[Axes], view: FitView, covariates: list[Covariate], name: str
) -> None:
    """Plot a panel per input, with a curve for each of its levels or thirds. `name` is y's."""
    y = view.fit.y
    is_censored = read_censoring(view.fit) > 0
    times = y.max() * np.linspace(0, 1, _TIME_COUNT + 1) ** 1.5
    groups = [_split_rows(covariate) for covariate in covariates]
    samples = [
        view.points[rows[select_spaced_indices(len(rows), _ROWS_PER_GROUP)]]
        for panel_groups in groups
        for rows in panel_groups
    ]
    tables = iter(view.predict_parts(samples, survival_at=times[1:]))
    for axes, covariate, panel_groups in zip(panels, covariates, groups, strict=True):
        for index, rows in enumerate(panel_groups):
            color = style.get_line_color(index)
            values = covariate.values[rows]
            ends = dict.fromkeys(map(covariate.format_value, (values.min(), values.max())))
            survival = next(tables).filter(regex=r"^survival\[").mean()
            axes.plot(
                times, [1.0, *survival], color=color, label=escape_text(" to ".join(ends), 24)
            )
            estimate = stats.ecdf(stats.CensoredData.right_censored(y[rows], is_censored[rows])).sf
            steps = np.append(0.0, estimate.quantiles), np.append(1.0, estimate.probabilities)
            axes.step(*steps, where="post", color=color, linewidth=0.7, alpha=0.7)
        axes.legend(
            title=escape_text(covariate.label, 24), fontsize=8, title_fontsize=8, frameon=False
        )
        axes.set(xlabel=name, ylabel="Survival (steps: the data)", ylim=(0, 1.02))


def _split_rows(covariate: Covariate) -> list[IntArray]:
    """Return the rows of each level or third, in increasing order of the input."""
    bins = assign_bins(covariate.values, MAX_LINES if covariate.is_categorical else 3)
    order = np.argsort(covariate.values, kind="stable")
    return [order[bins[order] == index] for index in range(bins.max() + 1)]
