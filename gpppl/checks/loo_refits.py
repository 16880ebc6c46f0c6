"""The predictive density of a row that sways θ too much for the posterior draws to estimate it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit

from gpppl.checks.evidence import Evidence, estimate_evidence
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.mixture import (
    Mixture,
    compute_effective_size,
    log_sum_exp,
    normalize_log_weights,
)
from gpppl.samplers.tuning import MAX_INDEPENDENCE_DIMENSION
from gpppl.utils.progress import log_iteration, log_progress
from gpppl.utils.types import Array, BoolArray, IntArray, Rng

type RowEvaluator = Callable[[Array], tuple[Array, Array]]
"""Maps θ to log p(θ, y) of shape (point,), and log p(yᵢ | the other rows, θ) of (point, row)."""

_MAX_EVIDENCE_RUNS = 4
_BATCH_SIZE = 48
_MAX_ROUNDS = 12
_MIN_ESS = 40
"""With fewer effective points, a row's standard error is itself unreliable."""
_PROPOSAL_DOF = 8.0


def refit_rows(
    fit: FittedModel, rows: IntArray, hints: IntArray, max_error: float, rng: Rng
) -> tuple[Array, Array]:
    """Return each row's ELPD and standard error, as a ratio of the evidences with and without it.

    `hints` has a draw near the full posterior, and then one near each row's posterior.
    """
    full = _integrate_evidence(fit, None, hints[0], max_error, rng)
    elpds = []
    errors = []
    for row, hint in log_iteration(zip(rows, hints[1:], strict=True), "Refitting", len(rows)):
        reduced = _integrate_evidence(fit, np.arange(len(fit.y)) != row, hint, max_error, rng)
        elpds.append(full.log_evidence - reduced.log_evidence)
        errors.append(np.hypot(full.mcse, reduced.mcse))
    return np.array(elpds), np.array(errors)


def _integrate_evidence(
    fit: FittedModel, is_training: BoolArray | None, hint: int, max_error: float, rng: Rng
) -> Evidence:
    """Average independent estimates until the standard error is at most `max_error`."""
    runs: list[Evidence] = []
    for _ in range(_MAX_EVIDENCE_RUNS):
        target = fit.latent_model.build_target(is_training)
        is_rough = is_training is not None and not runs
        runs.append(estimate_evidence(target, fit.thetas[[hint]], rng, is_rough))
        log_evidences = np.array([run.log_evidence for run in runs])
        total = float(log_sum_exp(log_evidences))
        error = float(np.linalg.norm(np.exp(log_evidences - total) * [run.mcse for run in runs]))
        # With many hyperparameters, each run needs a warm-up and a chain of its own.
        if error <= max_error or target.space.size > MAX_INDEPENDENCE_DIMENSION:
            break
    return Evidence(total - float(np.log(len(runs))), error)


@dataclass(frozen=True)
class _PooledEstimate:
    elpds: Array
    errors: Array
    weights: Array
    """The normalized weights of each row's posterior, of shape (point, row)."""


class PooledSample:
    """Posterior draws of θ, pooled with draws from a proposal for each left-out row.

    One factorization gives every row's predictive density, so every point serves all the rows.
    The weights are those of multiple importance sampling, with the posterior as one of the
    proposals, and bridge sampling gives its normalizing constant.
    """

    def __init__(self, thetas: Array, log_densities: Array, log_predictive: Array) -> None:
        self._draw_count = len(thetas)
        self._thetas = thetas
        self._log_densities = log_densities
        self._log_predictive = log_predictive
        self._proposals: list[Mixture] = []
        self._log_proposal_sum = np.full(len(thetas), -np.inf)
        """The log of the sum over the batches of their size times their proposal's density."""

    def refine_rows(
        self, evaluate: RowEvaluator, covariance: Array, max_error: float, rng: Rng
    ) -> tuple[Array, Array]:
        """Add points until each row's standard error is at most `max_error`, or a limit is met.

        `covariance` is that of the full posterior. Returns each row's ELPD and standard error,
        which is infinite if too few points carry the weight.
        """
        estimate = self._estimate_rows()
        pending = np.arange(len(estimate.elpds))
        with log_progress("Refitting influential rows"):
            for _ in range(_MAX_ROUNDS):
                proposals = [
                    self._fit_proposal(estimate.weights[:, row], covariance) for row in pending
                ]
                self._add_batches(proposals, evaluate, rng)
                estimate = self._estimate_rows()
                if not (pending := np.flatnonzero(~(estimate.errors <= max_error))).size:
                    break
        return estimate.elpds, estimate.errors

    def resample_points(self, row_index: int, count: int) -> Array:
        """Return `count` points from the posterior without one row, by systematic resampling."""
        cumulative = np.cumsum(self._estimate_rows().weights[:, row_index])
        return self._thetas[np.searchsorted(cumulative, (np.arange(count) + 0.5) / count)]

    def _fit_proposal(self, weights: Array, covariance: Array) -> Mixture:
        """Match the weighted moments, and shrink the covariance to that of the full posterior."""
        size = len(covariance)
        mean = weights @ self._thetas
        shift = mean - self._thetas[: self._draw_count].mean(axis=0)
        centered = self._thetas - mean
        ess = compute_effective_size(weights)
        fraction = ess / (ess + 10 * size)
        scale = fraction * (weights * centered.T) @ centered + (1 - fraction) * covariance
        # Weighted draws underestimate a shift, so the proposal extends beyond it.
        scale += 0.2 * np.outer(shift, shift)
        root = np.linalg.cholesky(scale)
        return Mixture(np.ones(1), mean[None], root[None], np.full(1, _PROPOSAL_DOF))

    def _add_batches(self, proposals: list[Mixture], evaluate: RowEvaluator, rng: Rng) -> None:
        thetas = np.vstack([proposal.draw_points(_BATCH_SIZE, rng) for proposal in proposals])
        log_densities, log_predictive = evaluate(thetas)
        is_valid = np.isfinite(log_densities) & np.isfinite(log_predictive).all(axis=1)
        self._proposals += proposals
        old_sum = np.logaddexp(self._log_proposal_sum, _sum_densities(proposals, self._thetas))
        self._log_proposal_sum = np.append(old_sum, _sum_densities(self._proposals, thetas))
        self._thetas = np.vstack([self._thetas, thetas])
        log_densities = np.where(is_valid, log_densities, -np.inf)
        log_predictive = np.where(is_valid[:, None], log_predictive, 0.0)
        self._log_densities = np.append(self._log_densities, log_densities)
        self._log_predictive = np.vstack([self._log_predictive, log_predictive])

    def _compute_log_fractions(self) -> Array:
        """Return the log fraction of each point's pooled density that is due to the posterior."""
        if not self._proposals:
            return np.zeros(self._draw_count)
        log_odds = self._log_densities - self._log_proposal_sum
        log_odds -= np.median(log_odds[: self._draw_count])
        # At the true normalizing constant, the fractions sum to the number of posterior draws.
        offset = brentq(lambda x: expit(log_odds + x).sum() - self._draw_count, -500, 500)
        return log_expit(log_odds + offset)

    def _estimate_rows(self) -> _PooledEstimate:
        log_fractions = self._compute_log_fractions()
        log_ratios = log_fractions[:, None] - self._log_predictive
        weights = normalize_log_weights(log_ratios)
        elpds = np.log(self._draw_count) - log_sum_exp(log_ratios)
        # The delta method, with the uncertainty of the normalizing constant.
        fractions = np.exp(log_fractions)
        slopes = (1 - fractions) @ weights / (fractions @ (1 - fractions) + 1e-300)
        influences = weights - np.outer(fractions, slopes)
        strata = np.split(influences, [self._draw_count])
        variances = sum(len(x) * x.var(axis=0) for x in strata if len(x))
        has_enough_points = (weights**2).sum(axis=0) <= 1 / _MIN_ESS
        errors = np.where(has_enough_points, np.sqrt(variances), np.inf)
        return _PooledEstimate(elpds, errors, weights)


def _sum_densities(proposals: list[Mixture], thetas: Array) -> Array:
    log_pdfs = np.array([proposal.compute_log_pdf(thetas) for proposal in proposals])
    return np.log(_BATCH_SIZE) + log_sum_exp(log_pdfs)
