"""Expectation propagation (EP): Gaussian sites that approximate a likelihood at one θ."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpppl.likelihoods.site_likelihood import SiteLikelihood, TiltedMoments
from gpppl.samplers import tuning
from gpppl.samplers.state import Sites
from gpppl.solvers.base import CovarianceOperator, Factorization
from gpppl.solvers.unique_inputs import compute_normal_log_density
from gpppl.utils.types import Array

_INITIAL_DAMPING = 0.85


@dataclass
class SiteEvaluation:
    """The cavity, marginal and tilted moments of f under one set of sites, of shape (site,)."""

    factorization: Factorization
    cavity_mean: Array
    cavity_variance: Array
    mean: Array
    variance: Array
    tilted: TiltedMoments

    @property
    def sites(self) -> Sites:
        """The sites that were evaluated."""
        return Sites(self.factorization.values, self.factorization.noise)

    @property
    def mismatch(self) -> float:
        """The approximate KL divergence between this posterior and the one after an update."""
        gradient = (self.tilted.mean - self.mean) / self.variance
        mean_change = self.factorization.multiply_site_covariance(gradient)
        log_ratios = np.log(self.tilted.variance / self.variance)
        return float(0.5 * gradient @ mean_change + 0.25 * log_ratios @ log_ratios)

    def compute_updated_sites(self, damping: float = _INITIAL_DAMPING) -> Sites:
        """Move the sites' natural parameters by `damping` of the way to the tilted moments."""
        values, noise = self.sites
        precision, shift = _match_moments(self.cavity_mean, self.cavity_variance, self.tilted)
        precision = (1 - damping) / noise + damping * precision
        shift = (1 - damping) * values / noise + damping * shift
        return Sites(shift / precision, 1 / precision)

    @cached_property
    def log_evidence(self) -> float:
        """EP's approximation of log p(y | θ)."""
        values, noise = self.sites
        gaussian_log_mass = compute_normal_log_density(
            values - self.cavity_mean, self.cavity_variance + noise
        )
        correction = float((self.tilted.log_mass - gaussian_log_mass).sum())
        log_evidence = self.factorization.log_evidence + correction
        # The evidence cannot exceed the maximum likelihood. A larger value is rounding error.
        max_log_likelihood = self.tilted.log_likelihood.max(axis=0).sum()
        return log_evidence if log_evidence < max_log_likelihood + len(values) else -np.inf


def evaluate_sites(factorization: Factorization, likelihood: SiteLikelihood) -> SiteEvaluation:
    """Compute the cavities of the sites of `factorization`, and their tilted moments."""
    noise = factorization.noise
    cavity_mean, cavity_variance = factorization.compute_cavity()
    # The variance is a difference of two values near `noise`. Below their rounding error, the
    # quadrature grid would collapse.
    cavity_variance = np.maximum(_clip_variance(cavity_variance), 1e-15 * noise)
    gain = cavity_variance / (cavity_variance + noise)
    mean = cavity_mean + gain * (factorization.values - cavity_mean)
    variance = gain * noise
    tilted = likelihood.integrate_tilted(cavity_mean, cavity_variance, mean, np.sqrt(variance))
    return SiteEvaluation(factorization, cavity_mean, cavity_variance, mean, variance, tilted)


def run_expectation_propagation(
    operator: CovarianceOperator,
    likelihood: SiteLikelihood,
    start: Sites | None,
    tol: float = tuning.EP_TOLERANCE,
    min_log_evidence: float = -np.inf,
) -> SiteEvaluation:
    """Apply damped parallel updates until the marginals change by less than `tol` of their sd.

    Starts from the prior if `start` is None, and stops early if the log evidence will stay below
    `min_log_evidence`. Raises LinAlgError if a factorization fails or the updates diverge.
    """
    if start is None:
        variance = _clip_variance(operator.variance)
        zeros = np.zeros(len(variance))
        tilted = likelihood.integrate_tilted(zeros, variance, zeros, variance**0.5)
        precision, shift = _match_moments(zeros, variance, tilted)
        start = Sites(shift / precision, 1 / precision)
    sites = start
    damping = _INITIAL_DAMPING
    previous: SiteEvaluation | None = None
    previous_change: Array | None = None
    for _ in range(tuning.MAX_EP_SWEEPS):
        factorization = operator.factorize_covariance(*sites)
        current = evaluate_sites(factorization, likelihood)
        if previous is not None:
            change = (current.mean - previous.mean) / np.sqrt(current.variance)
            log_sd_change = 0.5 * np.log(current.variance / previous.variance)
            if not np.sqrt(np.mean(change**2 + log_sd_change**2)) > tol * damping / 2:
                break
            max_increase = 5 * abs(current.log_evidence - previous.log_evidence) / damping
            if current.log_evidence + max_increase < min_log_evidence:
                break
            is_oscillating = (
                previous_change is not None
                and change @ previous_change < -0.5 * previous_change @ previous_change
            )
            damping = max(damping / 2, 0.05) if is_oscillating else min(1.2 * damping, 0.9)
            previous_change = change
        sites = current.compute_updated_sites(damping)
        previous = current
    if not np.isfinite(current.log_evidence):
        raise np.linalg.LinAlgError("Expectation propagation diverged.")
    return current


def _match_moments(mean: Array, variance: Array, tilted: TiltedMoments) -> tuple[Array, Array]:
    """Return the sites' natural parameters that give the tilted moments, with precision > 0."""
    min_precision = 0.1 / len(mean) / np.maximum(variance, 1e-3 * variance.mean())
    precision = np.maximum(1 / tilted.variance - 1 / variance, min_precision)
    return precision, tilted.mean * precision + (tilted.mean - mean) / variance


def _clip_variance(variance: Array) -> Array:
    return np.maximum(variance, 1e-10 * variance.mean() + 1e-200)
