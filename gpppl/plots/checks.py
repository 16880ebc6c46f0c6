"""Diagnostic plots: priors, chain ranks, predictive checks and verdicts."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from scipy.stats import gaussian_kde

from gpppl.checks.compare import Assessment
from gpppl.checks.verdict import Verdict
from gpppl.plots import style
from gpppl.plots.style import escape_text
from gpppl.plots.variables import (
    MAX_PANELS,
    HyperparameterDraws,
    draw_priors,
    is_binary,
    list_hyperparameter_draws,
)
from gpppl.posterior.model_check import read_posterior
from gpppl.posterior.posterior_draws import PosteriorDraws, Result
from gpppl.posterior.prediction import read_ci_prob
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.plot_style import BLUE, FIGURE_WIDTH, GRAY
from gpppl.utils.types import Array

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

PRIOR_DRAW_COUNT = 2000
REPLICATE_COUNT = 500
MAX_RANKED_DRAWS = 250
"""Per chain. Thinning removes repeated draws, and the rank test's cost is quadratic in them."""


def _select_hyperparameters(fit: PosteriorDraws) -> list[HyperparameterDraws]:
    if not (elements := list_hyperparameter_draws(fit)):
        raise ValueError("The model has no random hyperparameters.")
    if len(elements) <= MAX_PANELS:
        return elements
    # Sort by element index, so that one long vector does not fill every panel.
    return sorted(elements, key=lambda element: element.element_index)[:MAX_PANELS]


def plot_priors(idata: Result, *, model: pm.Model | None = None) -> Figure:
    """Plot each hyperparameter's prior and posterior density, scaled to equal height.

    Parameters
    ----------
    idata
        A sampler's result.
    model
        The model, if `idata` does not carry it.

    Returns
    -------
    Figure
        The Matplotlib figure.

    Examples
    --------
    >>> x = np.linspace(0, 5, 12)
    >>> model = gpppl.regression(x, np.sin(x), 1.0 * gpppl.ExpQuad(ls=1))
    >>> options = dict(chains=2, cores=1, progressbar=False, compute_convergence_checks=False)
    >>> idata = gpppl.sample(300, model=model, random_seed=0, **options)
    >>> gpppl.plot_priors(idata).axes[0].get_title()
    'sigma'
    """
    fit = read_posterior(idata, model)
    elements = _select_hyperparameters(fit)
    priors = draw_priors(fit, PRIOR_DRAW_COUNT)
    figure, panels = style.create_panels(
        len(elements), 3 if len(elements) in (3, 5, 6, 9) else 4, 1.7
    )
    for axes, (label, name, index, draws) in zip(panels, elements, strict=True):
        samples = {"Prior": np.moveaxis(priors[name], 0, -1)[index]} if name in priors else {}
        samples["Posterior"] = draws.ravel()
        samples = {kind: values.astype(float) for kind, values in samples.items()}
        pooled_samples = np.concatenate(list(samples.values()))
        low, high = np.quantile(pooled_samples, [0.005, 0.995])
        is_log = pooled_samples.min() > 0 and high > 10 * low
        for kind, values in samples.items():
            scaled = np.log(values) if is_log else values
            x = style.build_grid(np.quantile(scaled, [0.001, 0.999]), 150)
            density = gaussian_kde(scaled)(x) if np.ptp(scaled) else np.ones(len(x))
            color = GRAY if kind == "Prior" else BLUE
            x = np.exp(x) if is_log else x
            axes.fill_between(x, density / density.max(), color=color, alpha=0.45, label=kind)
        axes.set(xscale="log" if is_log else "linear", yticks=[], ylim=(0, 1.05))
        if is_log:
            # Minor ticks and mathtext labels would take most of the time to draw the figure.
            axes.xaxis.set_major_locator(LogLocator(numticks=5))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        axes.spines["left"].set_visible(False)
        axes.set_title(escape_text(label, 28), fontsize=10)
        axes.tick_params(labelsize=9)
    return style.add_legend(figure)


def plot_chains(idata: Result, *, model: pm.Model | None = None) -> Figure:
    """Plot ArviZ's rank plot of the hyperparameters, with a line per chain.

    Parameters
    ----------
    idata
        A sampler's result.
    model
        The model, if `idata` does not carry it.

    Returns
    -------
    Figure
        The Matplotlib figure.

    Examples
    --------
    >>> x = np.linspace(0, 5, 12)
    >>> model = gpppl.regression(x, np.sin(x), 1.0 * gpppl.ExpQuad(ls=1))
    >>> options = dict(chains=2, cores=1, progressbar=False, compute_convergence_checks=False)
    >>> idata = gpppl.sample(300, model=model, random_seed=0, **options)
    >>> gpppl.plot_chains(idata).axes[0].get_title()
    'sigma'
    """
    import arviz_plots

    elements = _select_hyperparameters(read_posterior(idata, model))
    stride = -(-elements[0].draws.shape[1] // MAX_RANKED_DRAWS)
    posterior = xr.Dataset(
        {f"v{i}": (("chain", "draw"), x.draws[:, ::stride]) for i, x in enumerate(elements)}
    )
    column_count = min(len(elements), 3 if len(elements) in (3, 5, 6, 9) else 4)
    figure_options = _build_figure_options(0.4 + 1.7 * -(-len(elements) // column_count))
    indexed_posterior = posterior.assign_coords(
        {dim: range(n) for dim, n in posterior.sizes.items()}
    )
    tree = xr.DataTree.from_dict({"posterior": indexed_posterior})
    # ArviZ calls methods that xarray has deprecated. The warnings are not actionable.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        figure = _extract_figure(
            arviz_plots.plot_rank(tree, col_wrap=column_count, **figure_options)
        )
    for axes, (label, *_) in zip(figure.axes, elements, strict=False):
        axes.set_title(escape_text(label, 28), fontsize=10)
        for line in axes.lines:
            line.set(rasterized=True, linewidth=1)
    return figure


def plot_calibration(
    idata: Result, *, ci_prob: float | None = None, model: pm.Model | None = None
) -> Figure:
    """Plot ArviZ's calibration curve of a classifier, from leave-one-out probabilities.

    The band contains the curve of a calibrated classifier with probability `ci_prob`.

    Parameters
    ----------
    idata
        A sampler's result.
    ci_prob
        The probability of the intervals. The default is ArviZ's.
    model
        The model, if `idata` does not carry it.

    Returns
    -------
    Figure
        The Matplotlib figure.

    Examples
    --------
    >>> x = np.linspace(0, 5, 12)
    >>> model = gpppl.classification(x, x > 2, 1.0 * gpppl.ExpQuad(ls=1))
    >>> options = dict(chains=2, cores=1, progressbar=False, compute_convergence_checks=False)
    >>> idata = gpppl.sample(300, model=model, random_seed=0, **options)
    >>> gpppl.plot_calibration(idata).axes[0].get_ylabel()
    'Observed share'
    """
    return build_calibration_figure(Assessment(idata, model), ci_prob)


def build_calibration_figure(assessment: Assessment, ci_prob: float | None = None) -> Figure:
    """Build the figure of `plot_calibration` from the cached `assessment.loo`."""
    import arviz_plots

    fit = assessment.fit
    rng = np.random.default_rng(0)
    if not is_binary(fit):
        raise ValueError(
            "plot_calibration is for classification. For regression, use plot_predictive."
        )
    if assessment.loo is None:
        raise UnsupportedModelError(assessment.note)
    rows = style.select_scatter_rows(len(fit.y))
    observed_label_probability = np.exp(assessment.loo.elpd_i.values)
    p = np.where(fit.y == 1, observed_label_probability, 1 - observed_label_probability)[rows]
    # ArviZ estimates p as the mean of the replicates. Evenly spaced levels keep that exact.
    levels = np.broadcast_to(
        (np.arange(REPLICATE_COUNT) + 0.5) / REPLICATE_COUNT, (len(p), REPLICATE_COUNT)
    )
    replicates = (p > rng.permuted(levels, axis=1).T).astype(int)
    tree = _build_predictive_tree(replicates, fit.y[rows].astype(int))
    figure = _extract_figure(
        arviz_plots.plot_ppc_pava(tree, ci_prob=read_ci_prob(ci_prob), **_build_figure_options(3.4))
    )
    label = escape_text(repr(fit.labels[1]) if fit.labels else 1, 30)
    figure.axes[0].set(
        title="", xlabel=f"Leave-one-out probability of {label}", ylabel="Observed share"
    )
    return figure


def _build_predictive_tree(replicates: Array, observed: Array) -> xr.DataTree:
    groups = {
        "posterior_predictive": xr.Dataset({"y": (("chain", "draw", "row"), replicates[None])}),
        "observed_data": xr.Dataset({"y": ("row", observed)}),
    }
    return xr.DataTree.from_dict(groups)


def _build_figure_options(height: float) -> dict[str, Any]:
    options = {
        "figsize": (FIGURE_WIDTH, height),
        "figsize_units": "inches",
        "layout": "constrained",
    }
    return {"backend": "matplotlib", "figure_kwargs": options}


def _extract_figure(collection: PlotCollection) -> Figure:
    figure = collection.viz["figure"].item()
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_predictive(idata: Result, *, model: pm.Model | None = None) -> Figure:
    """Plot ArviZ's uniformity check of the observations' leave-one-out quantiles (LOO-PIT).

    Parameters
    ----------
    idata
        A sampler's result.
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
    >>> options = dict(chains=2, cores=1, progressbar=False, compute_convergence_checks=False)
    >>> idata = gpppl.sample(300, model=model, random_seed=0, **options)
    >>> gpppl.plot_predictive(idata).axes[0].get_xlabel()
    'Leave-one-out quantile'
    """
    return build_predictive_figure(Assessment(idata, model))


def build_predictive_figure(assessment: Assessment) -> Figure:
    """Build the figure of `plot_predictive` from the cached `assessment.loo_pit`."""
    import arviz_plots

    pit = np.ravel(assessment.loo_pit)
    pit = pit[style.select_scatter_rows(len(pit))]
    tree = xr.DataTree.from_dict({"pit": xr.Dataset({"y": ("row", pit)})})
    figure = _extract_figure(
        arviz_plots.plot_ecdf_pit(
            tree, group="pit", sample_dims="row", **_build_figure_options(2.8)
        )
    )
    figure.axes[0].set(title="", xlabel="Leave-one-out quantile", ylabel="Excess share below it")
    return figure


def plot_verdict(verdict: Verdict) -> Figure:
    """Plot exact against sampled means and standard deviations, and every test's z-score.

    Parameters
    ----------
    verdict
        The result of `verify`.

    Returns
    -------
    Figure
        The Matplotlib figure.

    Examples
    --------
    >>> x = np.linspace(0, 5, 12)
    >>> model = gpppl.regression(x, np.sin(x), 1.0 * gpppl.ExpQuad(ls=1), sigma=0.1)
    >>> options = dict(chains=2, cores=1, progressbar=False, compute_convergence_checks=False)
    >>> idata = gpppl.sample(300, model=model, random_seed=0, **options)
    >>> len(gpppl.plot_verdict(gpppl.verify(idata)).axes)
    3
    """
    return verdict.plot()
