"""The terms of a sum kernel, one at a time."""

import numpy as np
import pymc as pm
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpppl.kernels.algebra import Kernel
from gpppl.plots import style
from gpppl.plots.quantities import is_on_f_scale
from gpppl.plots.slices import EFFECT_POINT_COUNT, MAX_LINES, FitView, Slice
from gpppl.plots.style import escape_text
from gpppl.plots.variables import get_target_name
from gpppl.posterior.covariates import Covariate
from gpppl.posterior.draws import draw
from gpppl.posterior.model_check import read_posterior
from gpppl.posterior.posterior_draws import Result
from gpppl.posterior.prediction import read_ci_prob
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.plot_style import BLUE
from gpppl.utils.types import Array

COMPONENT_DRAW_COUNT = 120
_MAX_GROUP_CURVES = 12


def plot_components(
    idata: Result,
    *,
    ci_prob: float | None = None,
    gp: str | None = None,
    model: pm.Model | None = None,
) -> Figure:
    """Plot each term of a sum kernel along its inputs, with the others at typical values.

    An additive constant is not identifiable between terms, so each draw of a term is centered.

    Parameters
    ----------
    idata
        A sampler's result.
    ci_prob
        The probability of the intervals. The default is ArviZ's.
    gp
        One of several GPs.
    model
        The model, if `idata` does not carry it.

    Returns
    -------
    Figure
        The Matplotlib figure.

    Examples
    --------
    >>> kernel = 1.0 * gpppl.ExpQuad(ls=1) + 1.0 * gpppl.Linear(c=0)
    >>> x = np.linspace(0, 5, 12)
    >>> model = gpppl.regression(x, np.sin(x), kernel, sigma=0.1)
    >>> options = dict(chains=2, cores=1, progressbar=False, compute_convergence_checks=False)
    >>> idata = gpppl.sample(100, model=model, random_seed=0, **options)
    >>> len(gpppl.plot_components(idata).axes)
    2
    """
    fit = read_posterior(idata, model)
    view = FitView(fit, gp, read_ci_prob(ci_prob))
    terms = fit.bind_kernel(view.block, 0).get_named_terms()
    if len(terms) < 2:
        raise ValueError("The kernel is not a sum, so it has no components. Use plot_fit.")
    term_panels = {name: _list_panels(view, term) for name, term in terms.items()}
    panel_count = sum(map(len, term_panels.values()))
    column_count = 1 if len(view.covariates) == 1 else 2 if panel_count == 4 else 3
    figure, panels = style.create_panels(panel_count, column_count, 2.1)
    remaining = iter(panels)
    for name, slices_by_panel in term_panels.items():
        slices = [part for panel in slices_by_panel for part in panel]
        curves = iter(_draw_term(view, name, slices) if slices else ())
        for panel in slices_by_panel:
            axes = next(remaining)
            _plot_term(axes, view, panel, [next(curves) for _ in panel])
            is_cut = np.ptp(panel[0].values) < 0.999 * np.ptp(panel[0].covariate.values)
            suffix = ": the last two periods" * bool(is_cut and _get_period(terms[name]))
            axes.set_title(escape_text(name, 32) + suffix, fontsize=11, loc="left")
    scale = (
        escape_text(get_target_name(fit), 30)
        if is_on_f_scale(fit) and len(fit.gps) == 1
        else f"the latent {escape_text(fit.get_name(view.block), 30)}"
    )
    figure.supylabel(f"Share of {scale}, centred", fontsize=10)
    return style.add_legend(figure)


def _list_panels(view: FitView, term: Kernel) -> list[list[Slice]]:
    """Return the slices of each of a term's panels. A curve per group has a slice for each."""
    covariates = _find_term_covariates(view, term)
    numeric = [covariate for covariate in covariates if not covariate.is_categorical]
    groups = [view.all_rows]
    if len(numeric) == 1 and len(covariates) > 1:
        groups = view.split_rows([x for x in covariates if x.is_categorical])
        groups = [groups[i] for i in select_spaced_indices(len(groups), _MAX_GROUP_CURVES)]
        covariates = numeric
    point_count = (
        300 if len(view.covariates) == 1 else EFFECT_POINT_COUNT // (1 + (len(groups) > 4))
    )
    panels = []
    for covariate in covariates:
        slices = [view.build_slice(covariate, group, point_count, True) for group in groups]
        if (period := _get_period(term)) and 2 * period < np.ptp(covariate.values):
            slices = [view.build_slice(covariate, view.all_rows, 120)]
            end = covariate.values.max()
            slices[0].points[:, covariate.column] = np.linspace(end - 2 * period, end, 120)
        panels.append(slices)
    return panels


def _draw_term(view: FitView, name: str, slices: list[Slice]) -> list[Array]:
    """Return a term's draws along each slice, of shape (draw, point)."""
    fit = view.fit
    predictions = draw(
        fit,
        view.inputs.replace_values(np.vstack([part.points for part in slices])),
        term=name,
        gp=fit.get_name(view.block),
        draws=max(COMPONENT_DRAW_COUNT // fit.shape[0], 1),
        random_seed=0,
    )
    values = next(iter(predictions["predictions"].data_vars.values())).values
    ends = np.cumsum([len(part.points) for part in slices])
    return np.split(values.reshape(-1, ends[-1]), ends[:-1], axis=1)


def _plot_term(axes: Axes, view: FitView, slices: list[Slice], curves: list[Array]) -> None:
    center = np.hstack(curves).mean(axis=1, keepdims=True)
    tail = (1 - view.ci_prob) / 2
    label = f"{view.ci_prob:.0%} interval"
    for index, (part, values) in enumerate(zip(slices, curves, strict=True)):
        x = style.convert_covariate(part.covariate, part.values)
        mean = (values - center).mean(axis=0)
        low, high = np.quantile(values - center, [tail, 1 - tail], axis=0)
        if part.covariate.is_categorical:
            axes.vlines(x, low, high, BLUE, alpha=0.4, linewidth=3)
            axes.plot(x, mean, "o", color=BLUE, markersize=3)
        elif len(slices) > MAX_LINES:
            axes.plot(x, mean, color=BLUE, linewidth=0.8, label="Mean")
        else:
            color = style.get_line_color(index)
            style.plot_band(axes, x, low, high, label, 0.3 if len(slices) == 1 else 0.15, color)
            name = escape_text(part.group.label, 30) or "Mean"
            axes.plot(x, mean, color=color, linewidth=1.2, label=name)
    style.label_covariate_axis(axes.xaxis, part.covariate, is_narrow=len(view.covariates) > 1)


def _list_varying_leaves(term: Kernel) -> list[Kernel]:
    return [leaf for leaf in term.iterate_leaves() if not leaf.is_constant]


def _find_term_covariates(view: FitView, term: Kernel) -> list[Covariate]:
    width = view.points.shape[1]
    active_columns = {
        column % width
        for leaf in _list_varying_leaves(term)
        for column in leaf.get_active_columns(width)
    }
    return [covariate for covariate in view.covariates if covariate.column in active_columns]


def _get_period(term: Kernel) -> float | None:
    """Return the period of an exactly periodic term, or None."""
    leaves = _list_varying_leaves(term)
    period = leaves[0].get_period() if len(leaves) == 1 else None
    if period is None or np.size(period) != 1:
        return None
    return float(np.squeeze(period))
