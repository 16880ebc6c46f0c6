"""The fitted function, in the layout that suits its inputs."""

from collections.abc import Mapping

import pymc as pm
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from gpppl.plots.curves import plot_curves, plot_effects
from gpppl.plots.maps import plot_maps
from gpppl.plots.slices import FitView
from gpppl.plots.survival import select_survival_inputs
from gpppl.posterior.covariates import split_outputs
from gpppl.posterior.model_check import read_posterior
from gpppl.posterior.posterior_draws import PosteriorDraws, Result
from gpppl.posterior.prediction import read_ci_prob


def plot_fit(
    idata: Result,
    *,
    extend: float = 0.0,
    ci_prob: float | None = None,
    data: Mapping[str, ArrayLike] | None = None,
    gp: str | None = None,
    model: pm.Model | None = None,
) -> Figure:
    """Plot the fit and the data: a curve for one input, maps for two, else a panel per input.

    The scale is the response's: the expected value, the rate or the probability. The levels of
    categorical inputs get a line or a panel each.

    Parameters
    ----------
    idata
        A sampler's result.
    extend
        The fraction of each input's range that is added at both ends.
    ci_prob
        The probability of the intervals. The default is ArviZ's.
    data
        One value for each other `pm.Data` that varies by row, such as an exposure.
    gp
        One of several GPs. By default each GP gets a panel for each of its inputs.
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
    >>> idata = gpppl.sample(100, model=model, random_seed=0, **options)
    >>> gpppl.plot_fit(idata, extend=0.2).axes[0].get_ylabel()
    'y'
    """
    fit = read_posterior(idata, model)
    return build_fit_figure(list_views(fit, read_ci_prob(ci_prob), data, gp, extend))


def list_views(
    fit: PosteriorDraws,
    ci_prob: float,
    data: Mapping[str, ArrayLike] | None = None,
    gp: str | None = None,
    extend: float = 0.0,
) -> list[FitView]:
    """Return the view of the GP named `gp`, or else of each output or hand-written GP."""
    has_several = gp is None and len(fit.gps) > 1 and fit.specification is None
    names: list[str | None] = list(fit.gps) if has_several else [gp]
    views = [FitView(fit, name, ci_prob, data, extend) for name in names]
    return [views[0].select_output(*item) for item in split_outputs(fit).items()] or views


def build_fit_figure(views: list[FitView], input_order: list[str] | None = None) -> Figure:
    """Return the figure of `plot_fit`. `input_order` has the labels of any effect panels."""
    view = views[0]
    is_single = len(views) == 1 and not select_survival_inputs(view, view.inputs.labels)
    if is_single and view.has_curves:
        return plot_curves(view)
    if (is_single or view.output) and all(x.has_maps for x in views):
        return plot_maps(views)
    return plot_effects(views, input_order)
