"""Leave-future-out cross-validation, in which rows with equal times never predict each other."""

import warnings
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.utils import ELPDDataLFO
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular

from gpppl.checks.loo import compute_sum_error, label_rows
from gpppl.checks.subsets import Refit, compute_fitted_log_likelihood, require_separable_rows
from gpppl.inputs.frames import read_inputs, require_aligned_rows
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.model_check import read_fit
from gpppl.posterior.posterior_draws import Result
from gpppl.samplers.diagnostics import smooth_weights
from gpppl.samplers.mixture import log_sum_exp
from gpppl.solvers.unique_inputs import compute_normal_log_density
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, IntArray, RandomSeed, Rng
from gpppl.utils.validation import read_count, read_seed


def leave_future_out(
    idata: Result,
    min_observations: int,
    horizon: int = 1,
    *,
    time: ArrayLike | None = None,
    method: Literal["approx", "exact"] = "approx",
    k_threshold: float = 0.7,
    model: pm.Model | None = None,
    random_seed: RandomSeed = 0,
) -> ELPDDataLFO:
    """Score how well each run of `horizon` rows is predicted from the rows at earlier times.

    Parameters
    ----------
    idata
        The result of any sampler.
    min_observations
        The number of rows, in order of time, before the first row that is scored.
    horizon
        The number of consecutive rows in each joint forecast.
    time
        Each row's time. The default is the GP's only input.
    method
        "exact" refits for each forecast. "approx" reweights the last refit by PSIS.
    k_threshold
        The Pareto k above which "approx" refits.
    model
        The model that was fitted. The default is the one stored in `idata`, or else the model of
        the enclosing `with` block.
    random_seed
        The seed of the refits.

    Returns
    -------
    ELPDDataLFO
        The result type of ArviZ's `lfo_cv`, with an entry for each forecast.

    Examples
    --------
    >>> x = np.linspace(0, 5, 8)
    >>> model = gpppl.regression(x, np.sin(x), 1 * gpppl.ExpQuad(ls=1), sigma=0.3)
    >>> idata = gpppl.sample(200, model=model, random_seed=0, progressbar=False)
    >>> gpppl.leave_future_out(idata, min_observations=5).n_data_points
    3
    """
    if method not in ("approx", "exact"):
        raise ValueError(f"method must be 'approx' or 'exact', not {method!r}.")
    fit = read_fit(idata, model, "leave_future_out")
    rng = read_seed(random_seed)
    require_separable_rows(fit)
    times = _read_times(fit, time)
    # Ties are ordered by content, so that the order of the data changes no forecast.
    order = np.lexsort([fit.y, fit.latent_model.predictor.cells.index, times])
    horizon = read_count(horizon, "horizon")
    if read_count(min_observations, "min_observations") + horizon > len(order):
        raise ValueError(
            f"min_observations ({min_observations}) + horizon ({horizon}) exceeds the number of "
            f"rows ({len(order)})."
        )
    origins = np.arange(min_observations, len(order) - horizon + 1)
    cutoffs = np.searchsorted(times[order], times[order[origins]])
    if not cutoffs[0]:
        raise ValueError(
            f"No row has an earlier time than the first forecast, as the first "
            f"{min_observations + 1} times are equal. Raise min_observations."
        )
    with limit_blas_threads():
        fitted = compute_fitted_log_likelihood(fit, rng)[:, order]
        threshold = k_threshold if method == "approx" else None
        forecasts = _score_forecasts(fit, order, origins, cutoffs, horizon, threshold, rng)
        elpd, pareto_ks, is_refit = map(np.array, zip(*forecasts, strict=True))
    sums = np.lib.stride_tricks.sliding_window_view(fitted, horizon, axis=1)[:, origins].sum(axis=2)
    penalties = log_sum_exp(sums) - np.log(len(fitted)) - elpd
    refits = origins[is_refit]
    if has_many_refits := method == "approx" and len(refits) > len(origins) / 2:
        warnings.warn(
            f"{len(refits)} of {len(origins)} forecasts needed a refit. Use method='exact'.",
            stacklevel=2,
        )

    def label_origins(values: Array) -> xr.DataArray:
        return xr.DataArray(values, {"row": origins}, "row")

    return ELPDDataLFO(
        elpd=float(elpd.sum()),
        se=compute_sum_error(elpd),
        p=float(penalties.sum()),
        n_samples=len(fitted),
        n_data_points=len(origins),
        scale="log",
        warning=has_many_refits,
        good_k=threshold,
        elpd_i=label_origins(elpd),
        pareto_k=label_origins(pareto_ks) if method == "approx" else None,
        observed=label_rows(fit, fit.y)[order],
        forecast_horizon=horizon,
        min_observations=min_observations,
        refits=refits,
        n_refits=len(refits),
        p_lfo_i=label_origins(penalties),
    )


def _read_times(fit: FittedModel, time: ArrayLike | None) -> Array:
    # The GPs of a ready-made model have the same inputs.
    gps = list(fit.gps.values())[: 1 if fit.specification else None]
    if time is None:
        if len(gps) != 1 or len(fit.observed_variables) > 1 or gps[0].solver.points.shape[1] != 1:
            raise ValueError(
                "time= is required, because the model does not have one GP with one input."
            )
        fit.get_inputs(gps[0]).require_numbers("leave_future_out", "Give time=.")
        return gps[0].solver.points[gps[0].index, 0]
    for inputs in map(fit.get_inputs, gps):
        if len(inputs.values) == fit.row_count:
            require_aligned_rows(inputs, time, "time")
    times = read_inputs(time, None, "time")
    times.require_numbers("time")
    values = times.values
    if values.shape != (fit.row_count, 1):
        raise ValueError(f"time must have one value for each of the {fit.row_count} rows.")
    return values[:, 0] if fit.observed_rows is None else values[fit.observed_rows, 0]


def _score_forecasts(
    fit: FittedModel,
    order: IntArray,
    origins: IntArray,
    cutoffs: IntArray,
    horizon: int,
    k_threshold: float | None,
    rng: Rng,
) -> Iterator[tuple[float, float, bool]]:
    """Yield each forecast's score, Pareto k, and whether it needed a refit.

    Forecast i scores the sorted rows from `origins[i]`, given those before `cutoffs[i]`.
    """
    # The cutoff and the forecast index of the latest refit.
    refit_cutoff = refit_index = 0
    ratios = scores = np.empty((0, 0))
    for index, cutoff in enumerate(cutoffs):
        log_weights = np.zeros(len(scores))
        pareto_k = np.nan
        is_refit = not index or (k_threshold is None and cutoff > refit_cutoff)
        if not is_refit and cutoff > refit_cutoff:
            log_weights, pareto_k = _smooth_ratios(ratios[:, index - refit_index])
            is_refit = k_threshold is None or not pareto_k <= k_threshold
        if is_refit:
            refit_cutoff = cutoff
            refit_index = index
            refit = Refit(fit, ~np.isin(np.arange(len(order)), order[refit_cutoff:]), rng)
            served_forecasts = slice(
                index,
                None if k_threshold is not None else np.searchsorted(cutoffs, cutoff, "right"),
            )
            rows = order[refit_cutoff : origins[served_forecasts][-1] + horizon]
            ratios, scores = _evaluate_forecasts(
                refit,
                rows,
                origins[served_forecasts] - refit_cutoff,
                cutoffs[served_forecasts] - refit_cutoff,
                horizon,
            )
            log_weights = np.zeros(len(scores))
        elpd = log_sum_exp(log_weights + scores[:, index - refit_index]) - log_sum_exp(log_weights)
        yield float(elpd), pareto_k, bool(is_refit and (index or k_threshold is None))


def _smooth_ratios(log_ratios: Array) -> tuple[Array, float]:
    if not np.isfinite(log_ratios.max()):
        return log_ratios, np.inf
    # Constant ratios, as with fixed hyperparameters, have no tail to fit.
    if np.ptp(log_ratios) < 1e-6:
        return np.zeros(len(log_ratios)), 0.0
    # Repeated draws tie in the tail, which makes the Pareto fit fail.
    log_weights, pareto_k = smooth_weights(log_ratios + 1e-9 * np.linspace(0, 1, len(log_ratios)))
    return log_weights, float(pareto_k)


def _evaluate_forecasts(
    refit: Refit, rows: IntArray, origins: IntArray, cutoffs: IntArray, horizon: int
) -> tuple[Array, Array]:
    """Return log p(rows before the cutoff) and log p(forecast rows | those), draw by draw."""
    windows = origins[:, None] + np.arange(horizon)
    if not refit.fit.latent_model.likelihood.is_gaussian:
        terms = refit.compute_log_likelihood(rows)
        scores = terms[:, windows].sum(axis=2)
    else:
        sequences = []
        forecasts = []
        for lower, whitened in refit.factorize_residuals(rows):
            sequences.append(_compute_sequential_terms(lower, whitened))
            forecast = sequences[-1][windows].sum(axis=1)
            for index in np.flatnonzero(cutoffs < origins):
                # Integrate out the rows between the cutoff and the origin.
                unobserved = slice(cutoffs[index], origins[index] + horizon)
                root = lower[windows[index], unobserved]
                marginal_root = np.linalg.cholesky(root @ root.T)
                residuals = solve_triangular(marginal_root, root @ whitened[unobserved], lower=True)
                forecast[index] = _compute_sequential_terms(marginal_root, residuals).sum()
            forecasts.append(forecast)
        terms = np.array(sequences)
        scores = np.array(forecasts)
    return np.cumulative_sum(terms, axis=1, include_initial=True)[:, cutoffs], scores


def _compute_sequential_terms(lower: Array, whitened: Array) -> Array:
    """Return each value's log density given those before it."""
    return compute_normal_log_density(whitened * lower.diagonal(), lower.diagonal() ** 2)
