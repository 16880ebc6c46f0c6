"""`gpppl.loo`: leave-one-out cross-validation with the latent f integrated out."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import ndtr

from gpppl.analysis.prior_normalization import find_unnormalized_priors
from gpppl.checks.evidence import average_weights
from gpppl.checks.loo_ratios import HeldOutRatios
from gpppl.checks.loo_refits import PooledSample, refit_rows
from gpppl.checks.row_densities import RowDensities
from gpppl.checks.stacked_heldout import build_cavities
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.model_check import read_fit
from gpppl.posterior.posterior_draws import Result
from gpppl.samplers.diagnostics import smooth_weights
from gpppl.samplers.mixture import log_sum_exp
from gpppl.samplers.state import State
from gpppl.utils.arrays import iterate_chunks, select_spaced_indices
from gpppl.utils.errors import ConvergenceWarning, UnsupportedModelError
from gpppl.utils.progress import log_iteration
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, BoolArray, IntArray, RandomSeed, Rng
from gpppl.utils.validation import read_seed

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDDataLOO

GOOD_K = 0.7
_GAUSSIAN_REFIT_K = 0.6
"""A cheap model with Gaussian noise is also refitted for a k slightly below `GOOD_K`."""
_FINITE_VARIANCE_K = 0.5
_TARGET_MCSE = 0.05
"""A row whose weights may have infinite variance is refined until its standard error is this."""
_MAX_RELATIVE_MCSE = 0.005
"""For a costly model, the target is this fraction of the total ELPD's own standard error."""
_MAX_TARGET_MCSE = 0.15
_MIN_PARETO_DRAWS = 25
_MAX_UNCHECKED_INFLUENCE = 0.3
_INTEGRATION_BUDGET = 1000
"""The limit on the rows that are integrated as a precaution, times the rows of the data."""
_MAX_NOISY_ROWS = 1000
_MAX_REFITS = 20
_MAX_STACKED_REFITS = 4
"""With several functions no pooled refit applies, and each row costs as much as a fit."""
_MIN_STACKED_COSTLY_ROWS = 20
_MAX_POOLED_REFITS = 60
_MAX_POOLED_EP_DRAWS = 200
_CORRECTION_POINT_COUNT = 6
_MIN_SMOOTHED = 100
_MAX_SMOOTHED = 5000
_MAX_BOUNDED_WEIGHT = 5.0
"""Weights below this multiple of their mean are reliable, whatever the shape of their tail."""


def loo(
    idata: Result, *, model: pm.Model | None = None, random_seed: RandomSeed = 0
) -> ELPDDataLOO:
    """Score a fit by leave-one-out cross-validation, with the latent f integrated out.

    Rows whose importance weights are unreliable are refined by quadrature or by a refit. A
    `ConvergenceWarning` reports any that remain unreliable.

    Parameters
    ----------
    idata
        The result of any sampler.
    model
        The model that was fitted. The default is the one stored in `idata`, or else the model of
        the enclosing `with` block.
    random_seed
        The seed of the refits, and of the draws of an f that `idata` does not store.

    Returns
    -------
    ELPDDataLOO
        ArviZ's result type, which `arviz.compare` accepts: `elpd`, `se` and `p`, and the
        pointwise `elpd_i` and `pareto_k`.

    Examples
    --------
    >>> x = np.linspace(0, 5, 8)
    >>> model = gpppl.regression(x, np.sin(x), 1 * gpppl.ExpQuad(ls=1), sigma=0.3)
    >>> idata = gpppl.sample(200, model=model, random_seed=0, progressbar=False)
    >>> result = gpppl.loo(idata)
    >>> result.elpd_i.shape, result.warning
    ((8,), False)
    """
    fit = read_fit(idata, model, "loo")
    with limit_blas_threads():
        ratios = HeldOutRatios(fit, read_seed(random_seed))
    return compute_loo(ratios)


def compute_loo(ratios: HeldOutRatios) -> ELPDDataLOO:
    """Return the result of `loo`, from `ratios` that other checks may share."""
    from arviz_stats.utils import ELPDDataLOO

    fit = ratios.fit
    with limit_blas_threads():
        estimator = LeaveOneOut(ratios)
        estimator.estimate_rows()
    elpd = estimator.elpd
    if problem := estimator.describe_problem():
        warnings.warn(problem, ConvergenceWarning, stacklevel=3)
    return ELPDDataLOO(
        elpd=float(elpd.sum()),
        se=compute_sum_error(elpd),
        p=float((estimator.log_fitted - elpd).sum()),
        n_samples=len(ratios.all_draws),
        n_data_points=len(elpd),
        scale="log",
        warning=bool(problem),
        good_k=estimator.good_k,
        elpd_i=label_rows(fit, elpd),
        pareto_k=label_rows(fit, estimator.pareto_ks),
        p_loo_i=label_rows(fit, estimator.log_fitted - elpd),
        observed=label_rows(fit, fit.y),
    )


def loo_pit(
    idata: Result, *, model: pm.Model | None = None, random_seed: RandomSeed = 0
) -> xr.DataArray:
    """Compute each row's leave-one-out probability integral transform (PIT).

    This is P(a new yᵢ ≤ the observed yᵢ | the other rows), which is uniform if the model is
    calibrated. Ties in discrete data are broken at random.

    Parameters
    ----------
    idata
        The result of any sampler.
    model
        The model that was fitted. The default is the one stored in `idata`, or else the model of
        the enclosing `with` block.
    random_seed
        The seed of the simulated values of y, and of the tie-breaking.

    Returns
    -------
    xarray.DataArray
        A value in (0, 1) for each observed row.

    Examples
    --------
    >>> x = np.linspace(0, 5, 8)
    >>> model = gpppl.regression(x, np.sin(x), 1 * gpppl.ExpQuad(ls=1), sigma=0.3)
    >>> idata = gpppl.sample(200, model=model, random_seed=0, progressbar=False)
    >>> pit = gpppl.loo_pit(idata)
    >>> pit.shape, bool(((0 < pit) & (pit < 1)).all())
    ((8,), True)
    """
    fit = read_fit(idata, model, "loo_pit")
    rng = read_seed(random_seed)
    with limit_blas_threads():
        ratios = HeldOutRatios(fit, rng, store_pit=True)
    return compute_loo_pit(ratios, rng)


def compute_loo_pit(ratios: HeldOutRatios, rng: Rng) -> xr.DataArray:
    """Return the result of `loo_pit`, from `ratios` that were created with `store_pit`."""
    fit = ratios.fit
    tie_fractions = rng.random(len(fit.y))
    simulate = None if ratios.is_gaussian else build_row_simulator(fit, rng)
    with limit_blas_threads():
        ratios.complete_draws()
        if simulate is None:
            probabilities = ndtr(ratios.pit_terms)
        else:
            probabilities = np.empty_like(ratios.log_predictive)
            for index, draw in enumerate(ratios.draws):
                y = simulate(draw, ratios.pit_terms[index])
                probabilities[index] = (y < fit.y) + tie_fractions * (y == fit.y)
        pit = []
        for chunk in iterate_chunks(len(fit.y), 1000):
            log_weights = _compute_log_weights(ratios.log_predictive[:, chunk], False)[0]
            pit.append((np.exp(log_weights) * probabilities[:, chunk]).sum(axis=0))
    return label_rows(fit, np.clip(np.concatenate(pit), 1e-12, 1 - 1e-12))


def build_row_simulator(fit: FittedModel, rng: Rng) -> Callable[[int, Array], Array]:
    """Return a function from a draw and the observed rows' predictors to new values of y."""
    likelihood = fit.latent_model.likelihood

    def simulate_draw(draw: int, predictors: Array) -> Array:
        return simulate_rows(predictors, *(x[draw] for x in fit.values))

    try:
        simulate_rows = likelihood.build_simulator(rng)
        # A trial call detects a missing random method before the weights are computed.
        simulate_draw(0, np.zeros(len(fit.latent_model.unique_inputs.index)))
    except UnsupportedModelError:
        raise UnsupportedModelError(
            f"loo_pit needs random draws of {likelihood.observations.name}, "
            "and its distribution has none."
        ) from None
    except ValueError:
        pass  # A predictor of zero may be outside a parameter's domain.
    return simulate_draw


def compute_sum_error(terms: Array) -> float:
    """Return the standard error of the sum of independent `terms`."""
    return float(np.sqrt(len(terms) * terms.var(ddof=int(len(terms) > 1))))


def label_rows(fit: FittedModel, values: Array) -> xr.DataArray:
    """Return `values` with the dimension and coordinates of the observed variable."""
    name = "_".join(variable.name for variable in fit.observed_variables)
    if "observed_data" in fit.idata.children and name in fit.idata["observed_data"]:
        observed = fit.idata["observed_data"].dataset[name]
        if observed.ndim == 1:
            return observed.copy(data=values)
    return xr.DataArray(values, dims=f"{name}_dim_0", name=name)


def _select_smoothed_rows(log_predictive: Array) -> BoolArray:
    """Mark the columns with the largest weights: those that are unbounded, and a minimum count."""
    # The mean of the logs is a lower bound on the log of the mean weight.
    log_peaks = log_predictive.mean(axis=0) - log_predictive.min(axis=0)
    unbounded_count = (~(log_peaks < np.log(_MAX_BOUNDED_WEIGHT))).sum()
    count = np.clip(unbounded_count, _MIN_SMOOTHED, _MAX_SMOOTHED)
    return log_peaks.argsort().argsort() >= len(log_peaks) - count


def _compute_log_weights(
    log_predictive: Array, is_smoothed: BoolArray | bool
) -> tuple[Array, Array]:
    """Return normalised log weights with a column per row, and each smoothed column's Pareto k."""
    log_weights = -log_predictive.astype(float)
    pareto_ks = np.zeros(log_predictive.shape[1])
    has_tail = (np.ptp(log_weights, axis=0) > 0.1) & (len(log_weights) >= _MIN_PARETO_DRAWS)
    if np.any(is_smoothed := is_smoothed & has_tail):
        # Repeated draws tie in the tail, which makes the Pareto fit fail.
        jitter = 1e-9 * np.linspace(0, 1, len(log_weights))
        smoothed, pareto_ks[is_smoothed] = smooth_weights(log_weights[:, is_smoothed].T + jitter)
        log_weights[:, is_smoothed] = smoothed.T
    return log_weights - log_sum_exp(log_weights), pareto_ks


def _compute_good_k(draw_count: int) -> float:
    return min(1 - 1 / float(np.log10(draw_count)), GOOD_K) if draw_count > 1 else GOOD_K


class LeaveOneOut:
    """`estimate_rows` sets `elpd`, `pareto_ks` and `errors`, each of shape (row_count,)."""

    def __init__(self, ratios: HeldOutRatios) -> None:
        ratios.complete_draws()
        self.ratios = ratios
        self.fit = fit = ratios.fit
        self.rng = ratios.rng
        draw_count = len(ratios.all_draws)
        is_exact = ratios.is_gaussian and not fit.thetas.size
        self.has_few_draws = not is_exact and draw_count < _MIN_PARETO_DRAWS
        self.good_k = _compute_good_k(draw_count)
        chunks = iterate_chunks(len(fit.y), 10_000)
        log_sums = [log_sum_exp(ratios.log_fitted[:, chunk].astype(float)) for chunk in chunks]
        self.log_fitted = np.concatenate(log_sums) - np.log(len(ratios.draws))
        self._target_error = _TARGET_MCSE
        self._is_refitted = np.zeros(len(fit.y), dtype=bool)

    def _estimate_elpd(
        self, log_predictive: Array, is_smoothed: BoolArray | bool = True
    ) -> tuple[Array, Array, Array]:
        """Return each column's ELPD, Pareto k and Monte Carlo standard error."""
        log_weights, pareto_ks = _compute_log_weights(log_predictive, is_smoothed)
        elpd = log_sum_exp(log_weights + log_predictive)
        weights = np.exp(log_weights)
        errors = np.linalg.norm(np.exp(log_weights + log_predictive - elpd) - weights, axis=0)
        has_bounded_weights = weights.max(axis=0) * len(weights) < _MAX_BOUNDED_WEIGHT
        pareto_ks = np.where(
            has_bounded_weights, np.minimum(pareto_ks, min(0.5, self.good_k)), pareto_ks
        )
        return elpd, pareto_ks, errors

    def estimate_rows(self) -> None:
        """Estimate each row by PSIS, then the unreliable ones by quadrature, then by refits."""
        ratios = self.ratios
        log_predictive = ratios.log_predictive
        is_smoothed = _select_smoothed_rows(log_predictive)
        estimates = [
            self._estimate_elpd(log_predictive[:, chunk], is_smoothed[chunk])
            for chunk in iterate_chunks(len(is_smoothed), 10_000)
        ]
        self.elpd, self.pareto_ks, self.errors = map(np.concatenate, zip(*estimates, strict=True))
        if self.has_few_draws:
            self.pareto_ks[:] = np.nan
            return
        if self.fit.is_costly and (ratios.is_gaussian or self.fit.uses_threads):
            relative_error = _MAX_RELATIVE_MCSE * compute_sum_error(self.elpd)
            self._target_error = float(np.clip(relative_error, _TARGET_MCSE, _MAX_TARGET_MCSE))
        if self.fit.latent_model.is_stacked and len(self.elpd) >= _MIN_STACKED_COSTLY_ROWS:
            self._target_error = _MAX_TARGET_MCSE
        self._evaluate_noisy_rows()
        # A refit cancels any finite normalising constant of the prior, but not an infinite one.
        can_refit = all(x.cause != "circular" for x in find_unnormalized_priors(self.fit.model))
        is_pooled = self.fit.is_costly and self.fit.thetas.size and not ratios.target.partition
        if can_refit and is_pooled and not self.fit.latent_model.is_stacked:
            self._refit_pooled_rows()
        if not ratios.is_gaussian:
            self._integrate_rows()
        if can_refit and not (is_pooled and ratios.is_gaussian):
            self._refit_rows()

    def _evaluate_noisy_rows(self) -> None:
        """Give all the draws to the rows for which the screening draws were too few."""
        ratios = self.ratios
        self._evaluated_rows = np.arange(len(self.elpd))
        self._log_densities = ratios.log_densities
        self._log_predictive = ratios.log_predictive
        if len(ratios.draws) == len(ratios.all_draws):
            return
        is_noisy = (self.pareto_ks > _FINITE_VARIANCE_K) | (self.errors > _TARGET_MCSE)
        rows = np.argsort(-self.errors * is_noisy)[: min(is_noisy.sum(), _MAX_NOISY_ROWS)]
        self._evaluated_rows = rows = np.sort(rows)
        if rows.size:
            self._log_densities, self._log_predictive = ratios.evaluate_rows(rows)
            estimates = self._estimate_elpd(
                self._log_predictive, _select_smoothed_rows(self._log_predictive)
            )
            self.elpd[rows], self.pareto_ks[rows], self.errors[rows] = estimates

    def describe_problem(self) -> str | None:
        """Return the reason that the estimate is unreliable, or None if it is reliable."""
        if self.has_few_draws:
            return (
                f"Pareto k is unknown with {len(self.ratios.draws)} draws, so the ELPD may be "
                f"unreliable. Take at least {_MIN_PARETO_DRAWS} draws."
            )
        is_imprecise = self._is_refitted & (self.errors > 2 * self._target_error)
        if count := int((self._is_unreliable | is_imprecise).sum()):
            return (
                f"{count} points have a Pareto k above {self.good_k:.2f} or a large Monte Carlo "
                "error, after refits of the most influential. Use gpppl.kfold."
            )
        return None

    @property
    def _is_unreliable(self) -> BoolArray:
        is_noisy = (self.pareto_ks > _FINITE_VARIANCE_K) & (self.errors > self._target_error)
        return is_noisy | (self.pareto_ks > self.good_k)

    @property
    def _is_multimodal(self) -> BoolArray:
        """The shift to the cavity moves such rows' f out of its mode, which k does not reveal."""
        return self.ratios.is_outlying.sum(axis=0) > max(0.01 * len(self.ratios.draws), 1)

    def _integrate_rows(self) -> None:
        # An influential row's weights may have a heavy tail that the draws don't show.
        influence = self.log_fitted - self.elpd
        is_suspect = (self.pareto_ks > _FINITE_VARIANCE_K) | (influence > _MAX_UNCHECKED_INFLUENCE)
        is_suspect &= (self.errors > self._target_error - _TARGET_MCSE / 2) & ~self._is_refitted
        max_count = max(_INTEGRATION_BUDGET // len(self.fit.y), 4)
        noisiest_rows = np.argsort(-self.errors * is_suspect)[:max_count]
        ratios = self.ratios
        rows = np.union1d(
            noisiest_rows[is_suspect[noisiest_rows]],
            np.flatnonzero(self._is_unreliable | self._is_multimodal),
        )
        if not rows.size:
            return
        draws = ratios.all_draws
        if len(rows) > 4:
            draws = draws[select_spaced_indices(len(draws), 500)]

        def integrate_draw(draw: int, state: State, *_: object) -> Array:
            return build_cavities(self.fit, state).integrate_rows(rows)

        calls = self.fit.map_states(integrate_draw, ratios.target, draws, self.rng, repeat(None))
        refined = np.array(list(log_iteration(calls, "Integrating influential rows", len(draws))))
        self.elpd[rows], self.pareto_ks[rows], self.errors[rows] = self._estimate_elpd(refined)

    def _select_refitted_rows(self, min_gaussian_k: float) -> IntArray:
        """Return the rows whose weights over θ are inadequate, the worst first."""
        if self.ratios.is_gaussian:
            is_suspect = self.pareto_ks > min_gaussian_k
        else:
            # k is underestimated for some influential rows, but their weights still vary widely.
            is_noisy = self.errors > max(self._target_error, len(self.ratios.all_draws) ** -0.5)
            is_suspect = is_noisy & (self.log_fitted - self.elpd > _MAX_UNCHECKED_INFLUENCE)
        rows = np.flatnonzero((self._is_unreliable | is_suspect) & ~self._is_refitted)
        return rows[np.argsort(-self.pareto_ks[rows])]

    def _store_refits(self, rows: IntArray, elpds: Array, errors: Array) -> None:
        self.elpd[rows] = elpds
        self.errors[rows] = errors
        self.pareto_ks[rows] = 0.0
        self._is_refitted[rows] = True

    def _refit_rows(self) -> None:
        ratios = self.ratios
        max_count = _MAX_STACKED_REFITS if self.fit.latent_model.is_stacked else _MAX_REFITS
        if (rows := self._select_refitted_rows(_GAUSSIAN_REFIT_K)[:max_count]).size:
            # The draw that predicts a row worst lies nearest to the posterior without it.
            hints = ratios.draws[[0, *ratios.log_predictive[:, rows].argmin(axis=0)]]
            estimates = refit_rows(self.fit, rows, hints, self._target_error, self.rng)
            self._store_refits(rows, *estimates)

    def _is_log_concave(self) -> bool:
        """Return whether the likelihood is log-concave, for which EP's evidence is accurate."""
        state = self.fit.restore_state(self.ratios.target, 0, self.rng)
        factorization = state.factorization
        likelihood = state.conditional.get_likelihood()
        return likelihood.is_log_concave(factorization.mean, factorization.operator.variance)

    def _refit_pooled_rows(self) -> None:
        """Refit rows together. Without Gaussian noise this uses EP, rerun to correct it."""
        fit = self.fit
        is_gaussian = self.ratios.is_gaussian
        rows = self._select_refitted_rows(self.good_k)
        rows = rows[np.isin(rows, self._evaluated_rows) & ~self._is_multimodal[rows]]
        rows = rows[:_MAX_POOLED_REFITS]
        if not is_gaussian:
            rows = rows[np.unique(fit.latent_model.unique_inputs.index[rows], return_index=True)[1]]
        if not rows.size or not (is_gaussian or self._is_log_concave()):
            return
        thetas = fit.thetas[self.ratios.all_draws]
        log_densities = self._log_densities
        log_predictive = self._log_predictive[:, np.searchsorted(self._evaluated_rows, rows)]
        densities = RowDensities(fit, rows)
        if not is_gaussian:
            thetas = thetas[select_spaced_indices(len(thetas), _MAX_POOLED_EP_DRAWS)]
            log_densities, log_predictive = densities.evaluate_points(thetas)
            if not np.isfinite(log_densities).all():
                return
        sample = PooledSample(thetas, log_densities, log_predictive)
        covariance = np.atleast_2d(np.cov(fit.thetas.T))
        elpds, errors = sample.refine_rows(
            densities.evaluate_points, covariance, self._target_error, self.rng
        )
        is_accurate = np.ones(len(rows), dtype=bool)
        for index in range(0 if is_gaussian else len(rows)):
            points = sample.resample_points(index, _CORRECTION_POINT_COUNT)
            correction = average_weights(densities.measure_errors(index, points))
            elpds[index] -= correction.log_evidence
            errors[index] = np.hypot(errors[index], correction.mcse)
            is_accurate[index] = correction.mcse < self._target_error
        self._store_refits(rows[is_accurate], elpds[is_accurate], errors[is_accurate])
