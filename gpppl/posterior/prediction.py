"""`gpppl.predict`: summaries of f and y at new inputs, over the whole posterior."""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy.special import ndtri

from gpppl.kernels.derivatives import ColumnKey
from gpppl.kernels.pairs import Diagonal
from gpppl.posterior.component import Component
from gpppl.posterior.components import (
    DRAW_COUNT,
    REPRESENTATIVE_COUNT,
    is_exact,
    prepare_components,
    select_representatives,
)
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.forecast import Forecast, select_output
from gpppl.posterior.gp_draws import concatenate_given
from gpppl.posterior.joint_forecast import JointForecast, build_forecast
from gpppl.posterior.joint_prediction import predict_jointly
from gpppl.posterior.model_check import read_posterior
from gpppl.posterior.normal_mixture import NormalMixture
from gpppl.posterior.observation import compute_sample_interval, make_uniforms
from gpppl.posterior.posterior_draws import Result
from gpppl.posterior.response import (
    compute_moment_columns,
    read_thresholds,
    summarize_mixture,
    summarize_normal_response,
    summarize_response,
)
from gpppl.presets.outputs import get_outputs, has_output_column
from gpppl.solvers.derivatives import build_query
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.errors import log
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, BoolArray, TableLike

_CHUNK_ELEMENTS = 2**21


def predict(
    idata: Result,
    X_new: TableLike,
    *,
    data: Mapping[str, ArrayLike] | None = None,
    ci_prob: float | None = None,
    survival_at: ArrayLike | None = None,
    term: str | None = None,
    derivative: ColumnKey | None = None,
    gp: str | None = None,
    output: Hashable | None = None,
    model: pm.Model | None = None,
) -> pd.DataFrame:
    """Summarize the posterior of the latent f, and of a new y, at each new input.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of any sampler.
    X_new : array-like or table
        The new inputs, with the columns of the fitted ones.
    data : mapping, optional
        New values of the model's other `pm.Data`, by name. A ready-made model's "exposure",
        "trials" and "weights" default to 1.
    ci_prob : float, optional
        The probability of the equal-tailed intervals. The default is ArviZ's `stats.ci_prob`.
    survival_at : float or array-like, optional
        Values t, such as times, at which to give P(y > t) as `survival[t]`, with the interval
        `survival_lower[t]` and `survival_upper[t]`.
    term : str, optional
        The name of one summand of the kernel. Then only f is given.
    derivative : str or int, optional
        An input's name or position. Then only the f columns are given, and they describe ∂f/∂x.
    gp : str, optional
        The name of one of several GPs. Then only f is given.
    output : str, optional
        One of several outputs. The default is each row's own, if `X_new` has a column "output".
        Otherwise every output is given, in columns such as `y_mean[name]`.
    model : pymc.Model, optional
        The default is the ready-made model that `idata` carries, or else the model in the context.

    Returns
    -------
    pandas.DataFrame
        A row per input, with `f_mean`, `f_sd`, `f_lower` and `f_upper`, and the same for y. A
        moment of y that does not exist is NaN or inf. Where there is a link or further terms, the
        same four for `mu` describe the expected y given the latent values. For a Bernoulli
        likelihood, `p` is the predictive probability, and `p_lower` and `p_upper` bound the random
        function π(x). More labels have `p[label]`, `p_lower[label]` and `p_upper[label]`. With
        censoring, y is the uncensored value. If y depends on several functions, each GP has those
        four columns under its own name; a ready-made model's varying noise has them as `sigma`.

    Examples
    --------
    >>> model = gpppl.regression([0, 1, 2], [0, 1, 0], 1 * gpppl.ExpQuad(ls=1), sigma=0.1, mean=0)
    >>> idata = gpppl.sample(20, chains=2, model=model, random_seed=0, progressbar=False)
    >>> gpppl.predict(idata, [1.0, 10.0])[["f_mean", "f_sd"]].round(1).abs()
       f_mean  f_sd
    0     1.0   0.1
    1     0.0   1.0
    """
    tail = (1 - read_ci_prob(ci_prob)) / 2
    fit = read_posterior(idata, model)
    has_outputs = fit.specification is not None and fit.specification.has_outputs
    if has_outputs and output is None and not has_output_column(X_new):
        predict_output = partial(
            predict, ci_prob=ci_prob, survival_at=survival_at, term=term, derivative=derivative
        )
        tables = [
            predict_output(fit, X_new, data=data, gp=gp, output=name).add_suffix(f"[{name}]")
            for name in get_outputs(fit.inputs)
        ]
        return pd.concat(tables, axis=1)
    forecast = build_forecast(fit, select_output(fit, X_new, output), data, gp, term, derivative)
    thresholds = read_thresholds(survival_at, forecast)
    if forecast.no_y_reason:
        log.warning(f"Only f is predicted: {forecast.no_y_reason}")
    if isinstance(forecast, JointForecast):
        with limit_blas_threads():
            return _label_rows(predict_jointly(forecast, tail, thresholds), X_new)
    with limit_blas_threads():
        components = prepare_components(
            forecast.fit, forecast.block, forecast.term, is_derivative=derivative is not None
        )
        solver = forecast.block.solver
        mixture_size = (
            REPRESENTATIVE_COUNT if is_exact(forecast.fit, forecast.block) else DRAW_COUNT
        )
        chunk_size = min(
            max(
                _CHUNK_ELEMENTS // mixture_size,
                min(solver.chunk_size, 8 * _CHUNK_ELEMENTS // mixture_size),
            ),
            16 * solver.chunk_size,
        )
        tables = [
            _summarize_rows(forecast, components(), rows, tail, thresholds)
            for rows in iterate_chunks(len(forecast.points), chunk_size)
        ]
    table = pd.concat(tables, ignore_index=True)
    if (supported := _find_supported_rows(forecast)) is not None:
        table["supported"] = supported
    return _label_rows(table, X_new)


def _label_rows(table: pd.DataFrame, X_new: TableLike) -> pd.DataFrame:
    return table.set_axis(X_new.index) if isinstance(X_new, pd.Series | pd.DataFrame) else table


def read_ci_prob(ci_prob: float | None) -> float:
    """Validate `ci_prob`. None stands for ArviZ's `stats.ci_prob` setting."""
    if ci_prob is None:
        from arviz_base import rcParams

        return rcParams["stats.ci_prob"]
    if not 0 < ci_prob < 1:
        raise ValueError(f"ci_prob must lie between 0 and 1, not {ci_prob}.")
    return ci_prob


def _summarize_rows(
    forecast: Forecast, components: Iterator[Component], rows: slice, tail: float, thresholds: Array
) -> pd.DataFrame:
    points = forecast.points[rows]
    solver = forecast.block.solver
    queries = [
        build_query(points[part], solver.points, forecast.direction)
        for part in iterate_chunks(len(points), solver.chunk_size)
    ]
    means = []
    variances = []
    givens = []
    weights = []
    for component in components:
        moments = [component.predict_moments(query, forecast.term) for query in queries]
        mean, variance = map(np.hstack, zip(*moments, strict=True))
        means.append(np.atleast_2d(mean))
        variances.append(np.broadcast_to(variance, means[-1].shape))
        givens.append(component.given)
        weights.append(component.weight)
    given = concatenate_given(givens)
    mean = np.vstack(means)
    variance = np.vstack(variances)
    del means, variances
    prior_mean = forecast.compute_mean(rows, given, len(mean)) if len(points) else np.zeros((1, 1))
    mean += prior_mean
    if is_exact(forecast.fit, forecast.block):
        probabilities = None if None in weights else np.array(weights)
        columns = summarize_mixture("f", NormalMixture(mean, variance, probabilities), tail)
        if forecast.no_y_reason is None:
            center, sigma = forecast.compute_parameters(rows, given, mean, prior_mean)
            mu = NormalMixture(center, variance, probabilities)
            columns |= summarize_normal_response(forecast, mu, sigma, tail, thresholds)
        return pd.DataFrame(columns)

    columns = compute_moment_columns("f", NormalMixture(mean, variance))
    fraction = forecast.fit.mixture_fraction if isinstance(forecast.fit, FittedModel) else 1.0
    if (repeat_count := round(fraction * DRAW_COUNT) // len(mean)) > 1:
        mean, variance = (np.repeat(x, repeat_count, axis=0) for x in (mean, variance))
        given = {rv: np.repeat(x, repeat_count, axis=0) for rv, x in given.items()}
        prior_mean = np.repeat(prior_mean, repeat_count, axis=0)
    # The same stratified normals at every input give smooth curves with little noise.
    f = mean + np.sqrt(variance) * ndtri(make_uniforms(len(mean), seed=0))
    columns["f_lower"], columns["f_upper"] = compute_sample_interval(f, tail)
    if forecast.no_y_reason is None:
        parameters = forecast.compute_parameters(rows, given, f, prior_mean)
        columns |= summarize_response(forecast, parameters, f.shape, tail, thresholds)
    return pd.DataFrame(columns)


def _find_supported_rows(forecast: Forecast) -> BoolArray | None:
    """Mark the inputs where a local basis gives f prior variance; None for other kernels."""
    fit = forecast.fit
    block = forecast.block
    supports = {leaf.feature_support for leaf in block.kernel.iterate_leaves()}
    if not block.is_finite or supports == {"global"}:
        return None
    if not len(forecast.points):
        return np.zeros(0, dtype=bool)
    typical_draw = select_representatives(fit.thetas, 1)[0] if isinstance(fit, FittedModel) else 0
    kernel = fit.bind_kernel(block, typical_draw)
    fitted_variances, new_variances = (
        kernel.evaluate_pairs(Diagonal(points)) + np.zeros(len(points))
        for points in (block.solver.points, forecast.points)
    )
    has_only_bumps = "unknown" not in supports
    return new_variances > 0.05 * (
        fitted_variances.max() if has_only_bumps else np.median(fitted_variances)
    )
