"""Compare the posteriors of a finite basis and of a GP on the same data."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.special import ndtri

from gpppl.inputs.frames import read_inputs, read_targets
from gpppl.kernels.algebra import Kernel
from gpppl.plots import style
from gpppl.posterior.prediction import read_ci_prob
from gpppl.solvers.posterior import condition
from gpppl.utils.plot_style import BLUE, GRAY
from gpppl.utils.types import Array, ColumnLike, RandomSeed, TableLike
from gpppl.utils.validation import read_count

MIN_VARIANCE_FRACTION = 0.05
"""A basis has no support where its variance is below this fraction of its maximum."""


def plot_bases(
    basis: Kernel,
    kernel: Kernel,
    X: TableLike,
    y: ColumnLike,
    *,
    sigma: ColumnLike,
    mean: float | Callable[[Array], ArrayLike] = 0.0,
    extend: float = 0.4,
    draws: int = 5,
    ci_prob: float | None = None,
    random_seed: RandomSeed = 0,
) -> Figure:
    """Plot the exact posteriors under `basis` and under `kernel`, with intervals and draws.

    Parameters
    ----------
    basis
        A finite basis with fixed hyperparameters, for the left panel.
    kernel
        A kernel with fixed hyperparameters, for the right panel.
    X, y
        The observations. `X` has one column.
    sigma, mean
        The noise standard deviation and the prior mean, as in `condition`.
    extend
        The fraction of the input's range that is added at both ends.
    draws
        The number of posterior draws in each panel.
    ci_prob
        The probability of the intervals. The default is ArviZ's.
    random_seed
        The seed of the draws.

    Returns
    -------
    Figure
        The Matplotlib figure.

    Examples
    --------
    >>> basis = gpppl.Bumps([-1, 0, 1], 1)
    >>> figure = gpppl.plot_bases(basis, gpppl.ExpQuad(ls=1), [-1, 2], [0.5, 1], sigma=0.1)
    >>> len(figure.axes)
    2
    """
    inputs = read_inputs(X)
    ci_prob = read_ci_prob(ci_prob)
    if inputs.values.shape[1] != 1:
        raise ValueError(f"plot_bases takes one input, but X has {inputs.values.shape[1]}.")
    observed_x = inputs.values[:, 0]
    posteriors = [condition(k, inputs, y, sigma=sigma, mean=mean) for k in (basis, kernel)]
    function_count = basis.features(inputs).shape[1]
    draws = read_count(draws, "draws")
    grid_values = style.build_grid(observed_x, 400, extend)
    grid = inputs.replace_values(grid_values[:, None])
    x = style.convert_to_axis_units(inputs, 0, grid_values)

    figure, panels = style.create_panels(2, 2, 3.6, sharex=True, sharey=True)
    titles = (
        f"Finite: {function_count} basis function{'s' * (function_count > 1)}",
        "Infinite: the Gaussian process",
    )
    for axes, posterior, title in zip(panels, posteriors, titles, strict=True):
        posterior_mean = posterior.mean(grid)
        half_width = ndtri((1 + ci_prob) / 2) * np.sqrt(posterior.var(grid))
        style.plot_band(
            axes,
            x,
            posterior_mean - half_width,
            posterior_mean + half_width,
            f"{ci_prob:.0%} interval",
            0.25,
        )
        lines = axes.plot(x, posterior.draw(grid, draws, random_seed).T, color=GRAY, linewidth=0.6)
        lines[0].set_label("Draws")
        axes.plot(x, posterior_mean, color=BLUE, linewidth=1.6, label="Mean")
        style.plot_points(
            axes,
            style.convert_to_axis_units(inputs, 0, observed_x),
            read_targets(y, len(observed_x)),
        )
        axes.set_title(f"{title}\nlog evidence {posterior.log_evidence:.1f}", fontsize=11)
        style.label_input_axis(axes.xaxis, inputs, 0)
    variance = basis.diag(grid)
    style.mark_unsupported(
        panels[0], x, variance > MIN_VARIANCE_FRACTION * basis.diag(inputs).max()
    )
    panels[0].set_ylabel(style.escape_text(getattr(y, "name", None) or "y"))
    return style.add_legend(figure)
