"""`gpppl.draw`: joint posterior draws at new inputs."""

from collections.abc import Hashable, Mapping

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from gpppl.kernels.derivatives import ColumnKey
from gpppl.posterior.component import Given
from gpppl.posterior.forecast import Forecast, select_output
from gpppl.posterior.gp_draws import concatenate_given, iterate_gp_draws
from gpppl.posterior.joint_forecast import JointForecast, build_forecast
from gpppl.posterior.joint_prediction import draw_jointly
from gpppl.posterior.model_check import read_posterior
from gpppl.posterior.observation import Categorical
from gpppl.posterior.point_batches import PointBatches
from gpppl.posterior.posterior_draws import Result
from gpppl.utils.errors import log
from gpppl.utils.memory import require_memory
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, IntArray, RandomSeed, Rng, TableLike
from gpppl.utils.validation import read_count, read_seed


def draw(
    idata: Result,
    X_new: TableLike,
    *,
    draws: int | None = None,
    data: Mapping[str, ArrayLike] | None = None,
    term: str | None = None,
    derivative: ColumnKey | None = None,
    gp: str | None = None,
    output: Hashable | None = None,
    random_seed: RandomSeed = None,
    model: pm.Model | None = None,
) -> xr.DataTree:
    """Draw f and y jointly at new inputs, once for each posterior draw.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of any sampler.
    X_new : array-like or table
        The new inputs, with the columns of the fitted ones.
    draws : int, optional
        Use this many evenly spaced draws of each chain. By default, use all.
    data, term, derivative, gp, model
        As in `predict`.
    output : str, optional
        One of several outputs. To draw them jointly, give `X_new` a column "output" instead.
    random_seed : int or numpy.random.Generator, optional
        The seed of the new draws.

    Returns
    -------
    xarray.DataTree
        A `predictions` group with f, y and, for a Bernoulli likelihood, the probability `p`. Each
        has dimensions (chain, draw, point). Where `predict` gives `mu_mean`, there is also `mu`.
        For more than two labels, y is the label's index, and `p` has a last dimension `label`.
        If y depends on several functions, every GP is drawn, under its own name.

    Examples
    --------
    >>> model = gpppl.regression([0, 1, 2], [0, 1, 0], 1 * gpppl.ExpQuad(ls=1), sigma=0.1, mean=0)
    >>> idata = gpppl.sample(20, chains=2, model=model, random_seed=0, progressbar=False)
    >>> gpppl.draw(idata, [0.5, 1.5, 3], draws=5).predictions["f"].shape
    (2, 5, 3)
    """
    fit = read_posterior(idata, model)
    rng = read_seed(random_seed)
    forecast = build_forecast(fit, select_output(fit, X_new, output), data, gp, term, derivative)
    selected = fit.select_spaced_draws(
        fit.count if draws is None else read_count(draws, "draws") * fit.shape[0]
    )
    row_count = len(forecast.points)
    require_memory(
        40 * selected.size * row_count * len(fit.gps),
        f"{selected.size:,} draws at {row_count:,} inputs",
        "Lower draws=.",
    )
    variables = draw_variables(forecast, selected.ravel(), rng)
    if forecast.no_y_reason:
        log.warning(f"Only f is drawn: {forecast.no_y_reason}")
    coords = {
        "chain": fit.posterior["chain"].values,
        "draw": fit.posterior["draw"].values[selected[0]],
        "point": np.arange(row_count),
    }
    if "p" in variables and variables["p"].ndim == 3:
        coords["label"] = list(fit.labels or range(variables["p"].shape[2]))
    arrays = {
        name: (list(coords)[: x.ndim + 1], x.reshape(*selected.shape, row_count, *x.shape[2:]))
        for name, x in variables.items()
    }
    return xr.DataTree.from_dict({"predictions": xr.Dataset(arrays, coords)})


def draw_variables(
    forecast: Forecast, draws: IntArray, rng: Rng, batch_size: int | None = None
) -> dict[str, Array]:
    """Return the variables of `draw`, the GPs first, each with shape (draw, point, ...).

    With `batch_size`, only that many consecutive points are joint given the GPs' weights.
    """
    fit = forecast.fit
    with limit_blas_threads():
        if isinstance(forecast, JointForecast):
            variables, given = draw_jointly(forecast, draws, rng, batch_size)
            f = mean = variables[fit.get_name(forecast.block)]
            given |= {fit.gps[name].output: x for name, x in variables.items()}
        else:
            f, mean, given = _draw_function(forecast, draws, rng, batch_size)
            variables = {"f" if forecast.block.rv is None else fit.get_name(forecast.block): f}
        if forecast.no_y_reason is None:
            parameters = forecast.compute_parameters(slice(None), given, f, mean)
            name = fit.observed_name
            y = forecast.observation.simulate_values(parameters, f.shape, rng)
            variables["y" if name in variables else name] = y
            if forecast.is_bernoulli:
                variables["p"] = parameters[0]
            if isinstance(observation := forecast.observation, Categorical):
                probabilities = parameters[: observation.label_count]
                variables["p"] = np.stack(np.broadcast_arrays(*probabilities), axis=-1)
            elif forecast.has_mu:
                mu = observation.compute_moments(parameters)[0]
                variables.setdefault("mu", np.broadcast_to(mu, f.shape).copy())
    return variables


def _draw_function(
    forecast: Forecast, draws: IntArray, rng: Rng, batch_size: int | None
) -> tuple[Array, Array, Given]:
    """Return f and its prior mean at the new inputs, and the model's other variables."""
    batches = PointBatches(forecast, batch_size)
    values = []
    givens = []
    for gp_draws in iterate_gp_draws(forecast.fit, forecast.block, draws, rng):
        values.append(batches.draw_values(gp_draws.operator, gp_draws.weights, rng))
        givens.append(gp_draws.given)
    given = concatenate_given(givens)
    mean = forecast.compute_mean(slice(None), given, len(draws))
    return np.vstack(values) + mean, mean, given
