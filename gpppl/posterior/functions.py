"""`gpppl.draw_functions`: posterior draws that are functions, by pathwise conditioning."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from gpppl.kernels.random_functions import FREQUENCY_COUNT, SamplePath
from gpppl.posterior.component import Given
from gpppl.posterior.forecast import Forecast
from gpppl.posterior.gp_draws import concatenate_given, iterate_gp_draws
from gpppl.posterior.model_check import read_posterior
from gpppl.posterior.posterior_draws import PosteriorDraws, Result
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.memory import require_memory
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import (
    Array,
    RandomSeed,
    TableLike,
)
from gpppl.utils.validation import read_count, read_seed

MAX_FUNCTION_DRAWS = 10**6


class Functions:
    """Posterior draws of f as functions. An input gets the same values in every call."""

    def __init__(
        self, fit: PosteriorDraws, gp: str | None, paths: list[SamplePath], given: Given
    ) -> None:
        self._fit = fit
        self._gp = gp
        self._paths = paths
        self._given = given

    def __len__(self) -> int:
        """Return the number of draws."""
        return len(self._paths)

    def __call__(self, X: TableLike, *, data: Mapping[str, ArrayLike] | None = None) -> Array:
        """Evaluate every function.

        Parameters
        ----------
        X : array-like or table
            The inputs, with the columns of the fitted ones.
        data : mapping, optional
            New values of the `pm.Data` on which f's mean depends.

        Returns
        -------
        numpy.ndarray
            The values of f, of shape (draw, point).
        """
        forecast = Forecast(self._fit, X, data, self._gp, None)
        size = max(2**20 // (len(forecast.block.solver.points) + FREQUENCY_COUNT), 1)
        parts = [forecast.points[part] for part in iterate_chunks(len(forecast.points), size)]
        values = np.array(
            [np.concatenate([path(points) for points in parts]) for path in self._paths]
        )
        return values + forecast.compute_mean(slice(None), self._given, len(self))


def draw_functions(
    idata: Result,
    draws: int = 100,
    *,
    gp: str | None = None,
    random_seed: RandomSeed = None,
    model: pm.Model | None = None,
) -> Functions:
    """Draw functions from the posterior of f, each with its own hyperparameters.

    Each is a prior draw from new random Fourier features, conditioned to pass through a draw of f
    at the data. Across draws, the mean and covariance are exact.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of any sampler.
    draws : int, default 100
        The number of functions, at most 1,000,000.
    gp, model
        As in `predict`.
    random_seed : int or numpy.random.Generator, optional
        The seed of the features and their weights.

    Returns
    -------
    Functions
        A callable that maps inputs to an array of shape (draw, point).

    Examples
    --------
    >>> model = gpppl.regression([0, 1, 2], [0, 1, 0], 1 * gpppl.ExpQuad(ls=1), sigma=0.1, mean=0)
    >>> idata = gpppl.sample(20, chains=2, model=model, random_seed=0, progressbar=False)
    >>> functions = gpppl.draw_functions(idata, 4, random_seed=0)
    >>> functions([0.5, 1.5, 30.0]).shape
    (4, 3)
    """
    if (count := read_count(draws, "draws")) > MAX_FUNCTION_DRAWS:
        raise ValueError(f"draws is {count:,}, and the limit is {MAX_FUNCTION_DRAWS:,}.")
    fit = read_posterior(idata, model)
    rng = read_seed(random_seed)
    block = fit.get_gp_block(gp)
    points = block.solver.points
    feature_elements = 0 if block.is_finite else FREQUENCY_COUNT * (points.shape[1] + 2)
    require_memory(
        8 * count * (block.size + feature_elements), f"{count:,} function draws", "Lower draws=."
    )
    repeated = np.repeat(np.arange(fit.count), count // fit.count)
    selected = np.sort(np.concatenate([repeated, fit.select_draws(count % fit.count)]))
    paths = []
    givens = []
    with limit_blas_threads():
        for gp_draws in iterate_gp_draws(fit, block, selected, rng):
            paths += [gp_draws.operator.draw_function(weights, rng) for weights in gp_draws.weights]
            givens.append(gp_draws.given)
    return Functions(fit, gp, paths, concatenate_given(givens))
