"""Plots of each row's prediction from the other rows: residuals, and observed against predicted."""

from typing import Any

import numpy as np
import pymc as pm
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import betaincinv, ndtri

from gpppl.checks.compare import Assessment
from gpppl.checks.fit_check import check_fit
from gpppl.checks.residual_tests import assign_bins
from gpppl.plots import style
from gpppl.plots.maps import set_map_axes
from gpppl.plots.quantities import (
    get_censored_rows,
    list_class_labels,
)
from gpppl.plots.style import escape_text
from gpppl.plots.variables import get_target_name
from gpppl.posterior.covariates import Covariate, list_covariates, split_outputs
from gpppl.posterior.posterior_draws import PosteriorDraws, Result
from gpppl.posterior.residuals import Residuals
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.plot_style import BLACK, BLUE, GRAY, RED
from gpppl.utils.types import Array

MAX_INPUT_PANELS = 10
_MAX_POINTS = 1500
_BAND_PROBABILITY = 0.99


def plot_residuals(idata: Result | Assessment, *, model: pm.Model | None = None) -> Figure:
    """Plot the leave-one-out residuals against each input, the prediction and normal quantiles.

    They are quantile residuals, which are standard normal for any correct likelihood. Lines show
    their local mean and spread, in red where `check_fit` fails. Two inputs also get a map.

    Parameters
    ----------
    idata
        The result of any sampler.
    model
        The model, if `idata` does not carry it.

    Returns
    -------
    Figure
        The Matplotlib figure.

    Examples
    --------
    >>> x = np.linspace(0, 5, 12)
    >>> model = gpppl.regression(x, np.sin(x), 1.0 * gpppl.ExpQuad(ls=1), sigma=0.1)
    >>> idata = gpppl.sample(20, model=model, random_seed=0, progressbar=False)
    >>> [axes.get_xlabel() for axes in gpppl.plot_residuals(idata).axes]
    ['x', 'Held-out prediction', 'Normal quantile']
    """
    assessment = idata if isinstance(idata, Assessment) else Assessment(idata, model)
    residuals = assessment.residuals
    table = check_fit(assessment).table
    failures = table[~table["passed"]]
    failed_subjects = set(failures["against"])
    covariates = list_covariates(assessment.fit)
    numeric = [covariate for covariate in covariates if not covariate.is_categorical]
    has_map = len(numeric) == len(covariates) == 2
    if len(covariates) > MAX_INPUT_PANELS:
        p_values = table.groupby("against")["p_value"].min()
        covariates.sort(key=lambda covariate: p_values.get(covariate.label, 1.0))
    covariates = covariates[:MAX_INPUT_PANELS]
    has_classes = residuals.class_probabilities is not None
    panel_count = len(covariates) + has_map + (1 if has_classes else 2)
    column_count = 4 if panel_count in (4, 7, 8) or panel_count > 9 else 3
    figure, panels = style.create_panels(panel_count, column_count, 2.2)
    scores = residuals.scores
    for axes, covariate in zip(panels, covariates, strict=False):
        x = style.convert_covariate(covariate, covariate.values)
        _plot_scores(axes, x, scores, covariate.label in failed_subjects, covariate.is_categorical)
        style.label_covariate_axis(axes.xaxis, covariate, is_narrow=True)
    if has_map:
        _plot_residual_map(panels[len(covariates)], numeric, scores)
    if has_classes:
        _plot_reliability(panels[-1], assessment.fit, residuals)
    else:
        _plot_scores(panels[-2], residuals.mean, scores, "fitted value" in failed_subjects)
        panels[-2].set_xlabel("Held-out prediction")
        style.apply_log_scale(panels[-2], residuals.mean)
        _plot_normal_quantiles(panels[-1], scores, "" in failed_subjects)
    figure.supylabel("Residual, in sds", fontsize=10)
    return style.add_legend(figure)


def _plot_scores(
    axes: Axes, x: Array, scores: Array, is_failed: bool, is_categorical: bool = False
) -> None:
    rows = select_spaced_indices(len(x), _MAX_POINTS)
    jitter = is_categorical * np.random.default_rng(0).uniform(-0.25, 0.25, len(rows))
    axes.axhspan(-2, 2, color=GRAY, alpha=0.13, linewidth=0, label="±2 sd: about 95% of the rows")
    size = float(np.clip(1000 / len(rows), 2, 12))
    points: dict[str, Any] = {
        "color": BLACK,
        "alpha": 0.5,
        "linewidths": 0,
        "rasterized": len(rows) > 300,
    }
    axes.scatter(x[rows] + jitter, scores[rows], size, **points)
    axes.set_ylim(*np.array([-1.05, 1.05]) * max(np.abs(scores).max(), 3))
    bins = assign_bins(x, len(x) if is_categorical else int(np.clip(len(x) // 15, 1, 12)))
    counts = np.bincount(bins)
    if len(counts) == 1 or np.median(counts) < 5:
        return
    centers, means, squares = (np.bincount(bins, v) / counts for v in (x, scores, scores**2))
    sds = np.sqrt(np.maximum(squares - means**2, 0.0))
    color = RED if is_failed else BLUE
    label = "Local mean ± 2 sd" + ", where a test fails" * is_failed
    if is_categorical:
        axes.errorbar(centers, means, 2 * sds, fmt="_", color=color, linewidth=0.8, markersize=12)
        return
    axes.plot(centers, means, color=color, linewidth=1.5, label=label)
    for sign in (-2, 2):
        axes.plot(centers, means + sign * sds, color=color, linewidth=0.7)


def _plot_residual_map(axes: Axes, covariates: list[Covariate], scores: Array) -> None:
    rows = select_spaced_indices(len(scores), style.MAX_SCATTER_POINTS)
    x, y = (style.convert_covariate(covariate, covariate.values[rows]) for covariate in covariates)
    size = float(np.clip(3000 / len(rows), 2, 20))
    colors: dict[str, Any] = {
        "cmap": "RdBu_r",
        "vmin": -3,
        "vmax": 3,
        "rasterized": len(rows) > 300,
    }
    points = axes.scatter(x, y, size, scores[rows], edgecolors=GRAY, linewidths=0.2, **colors)
    axes.figure.colorbar(points, cax=axes.inset_axes((1.03, 0, 0.05, 1)))
    set_map_axes(axes, *covariates)


def _plot_normal_quantiles(axes: Axes, scores: Array, is_failed: bool) -> None:
    count = len(scores)
    ranks = np.arange(1, count + 1)
    expected = ndtri((ranks - 0.5) / count)
    # Evenly spaced in the normal quantile, which keeps every point in the tails.
    rows = np.unique(np.searchsorted(expected, np.linspace(expected[0], expected[-1], 400)))
    rows = rows[rows < count]
    tail = (1 - _BAND_PROBABILITY) / 2
    low, high = (
        ndtri(betaincinv(ranks[rows], count + 1 - ranks[rows], p)) for p in (tail, 1 - tail)
    )
    axes.fill_between(expected[rows], low, high, color=GRAY, alpha=0.25, linewidth=0)
    color = RED if is_failed else BLACK
    axes.scatter(expected[rows], np.sort(scores)[rows], 6, color=color, linewidths=0)
    axes.set_xlabel("Normal quantile")


def _plot_reliability(axes: Axes, fit: PosteriorDraws, residuals: Residuals) -> None:
    """Plot each class's observed frequency in bins of its probability, with two standard errors."""
    probabilities = residuals.class_probabilities
    assert probabilities is not None
    labels = list_class_labels(fit, probabilities.shape[1])
    axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.8)
    for index in range(len(labels) == 2, len(labels)):
        probability = probabilities[:, index]
        bin_count = int(np.clip(np.sqrt(len(probability)) // 2, 3, 10))
        bins = np.unique(
            np.minimum(probability * bin_count // 1, bin_count - 1), return_inverse=True
        )[1]
        counts = np.bincount(bins)
        predicted = np.bincount(bins, probability) / counts
        observed = np.bincount(bins, residuals.y == index) / counts
        errors = 2 * np.sqrt(predicted * (1 - predicted) / counts)
        color = BLUE if len(labels) == 2 else style.get_line_color(index)
        label = escape_text(labels[index].lstrip("_"), 25)
        options: dict[str, Any] = {"markersize": 4, "linewidth": 0.8, "color": color}
        axes.errorbar(predicted, observed, errors, fmt="o", label=label, **options)
    axes.set(xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
    axes.set(xlabel="Held-out probability", ylabel="Observed frequency")


def plot_held_out(assessment: Assessment) -> Figure:
    """Plot the observed values against their predictions from the other rows."""
    fit = assessment.fit
    residuals = assessment.residuals
    if residuals.class_probabilities is not None:
        figure, (confusion_axes, reliability_axes) = style.create_panels(2, 2, 3.0)
        _plot_confusion(confusion_axes, fit, residuals)
        _plot_reliability(reliability_axes, fit, residuals)
        return style.add_legend(figure)
    outputs = split_outputs(fit) or {get_target_name(fit): np.arange(len(fit.y))}
    figure, panels = style.create_panels(len(outputs), 3, 3.0)
    is_censored = get_censored_rows(fit)
    for axes, (name, rows) in zip(panels, outputs.items(), strict=True):
        shown = rows[~is_censored[rows]]
        predicted = residuals.mean[shown]
        observed = fit.y[shown]
        style.plot_points(axes, predicted, observed, "Rows", alpha=0.6)
        if len(shown):
            ends = [predicted.min(), predicted.max()]
            axes.plot(ends, ends, color=BLUE, label="Observed = predicted")
            if min(observed.min(), ends[0]) >= 0 and ends[1] > 10 * np.median(predicted):
                _apply_root_scales(axes)
        axes.set(xlabel="Predicted from the other rows", ylabel=escape_text(name, 40))
        axes.set_box_aspect(0.7 if len(outputs) == 1 else None)
    return style.add_legend(figure)


def _apply_root_scales(axes: Axes) -> None:
    """Space both axes by the square root, on which counts have an even spread."""
    functions = (lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x))
    axes.set_xscale("function", functions=functions)
    axes.set_yscale("function", functions=functions)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.locator_params(nbins=4)


def _plot_confusion(axes: Axes, fit: PosteriorDraws, residuals: Residuals) -> None:
    assert residuals.class_probabilities is not None
    class_count = residuals.class_probabilities.shape[1]
    cells = residuals.y.astype(int) * class_count + residuals.class_probabilities.argmax(axis=1)
    counts = np.bincount(cells, minlength=class_count**2).reshape(class_count, -1)
    axes.pcolormesh(counts, cmap="Blues", vmin=0, vmax=1.8 * counts.max())
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column + 0.5, row + 0.5, f"{count:,}" * bool(count), ha="center", va="center")
    labels = [escape_text(label, 14) for label in list_class_labels(fit, class_count)]
    axes.set_xticks(np.arange(class_count) + 0.5, labels, rotation=45 * (class_count > 4))
    axes.set_yticks(np.arange(class_count) + 0.5, labels)
    axes.invert_yaxis()
    axes.set(xlabel="Likeliest class, given the other rows", ylabel="Observed class")
