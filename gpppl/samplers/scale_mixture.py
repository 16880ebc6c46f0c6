"""Gibbs sweeps for Student-t noise, which is normal noise with a random variance for each row.

Given the variances, f is integrated out of the move of the kernel's hyperparameters. Given f, the
variances are integrated out of the move of the noise's scale and degrees of freedom.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from gpppl.kernels.algebra import Kernel
from gpppl.samplers import tuning
from gpppl.samplers.mixture import Mixture
from gpppl.solvers.base import CovarianceOperator, Factorization, Solver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array, Rng


@dataclass(frozen=True)
class StudentNoise:
    """A model with Student-t noise. Its functions take θ of shape (point, parameter)."""

    axes: list[int]
    """The coordinates of θ that set the noise. They change neither the kernel nor the mean."""
    evaluate_noise: Callable[[Array], tuple[Array, Array, Array]]
    """The log prior, the degrees of freedom and the scale."""
    evaluate_signal: Callable[[Array], tuple[Array, list[list[Kernel]], Array]]
    """The log prior, the kernels, and y less its mean."""


class _Signal(NamedTuple):
    theta: Array
    log_prior: float
    operator: CovarianceOperator
    residuals: Array


class ScaleMixtureSweep:
    """Updates the noise parameters, the rows' variances, the kernel's parameters and f in turn.

    Each block of θ is proposed from its marginal under `proposal`.
    """

    def __init__(
        self, noise: StudentNoise, solver: Solver, unique_inputs: UniqueInputs, proposal: Mixture
    ) -> None:
        self.noise = noise
        self.solver = solver
        self.unique_inputs = unique_inputs
        self.signal_axes = [
            axis for axis in range(proposal.means.shape[1]) if axis not in noise.axes
        ]
        self.noise_proposal = proposal.compute_marginal(noise.axes)
        self.signal_proposal = proposal.compute_marginal(self.signal_axes)

    def run_sweeps(self, theta: Array, f: Array, sweep_count: int, rng: Rng) -> tuple[Array, Array]:
        """Return the new θ and weights. Raises LinAlgError if `theta` cannot be factorized."""
        signal = self._evaluate_signal(theta)
        weights = np.empty(0)
        for _ in range(sweep_count):
            errors = signal.residuals - f[self.unique_inputs.index]
            signal, nu, sigma = self._update_noise(signal, errors, rng)
            variances = (nu * sigma**2 + errors**2) / rng.chisquare(nu + 1, len(errors))
            signal, factorization = self._update_signal(signal, variances, rng)
            weights, f = factorization.transform_standard_normals(
                rng.standard_normal(factorization.normal_count)
            )
        return signal.theta, weights

    def _evaluate_signal(self, theta: Array) -> _Signal:
        log_prior, kernels, residuals = self.noise.evaluate_signal(theta[None])
        return _Signal(
            theta, float(log_prior[0]), self.solver.build_operator(kernels[0]), residuals[0]
        )

    def _update_noise(
        self, signal: _Signal, errors: Array, rng: Rng
    ) -> tuple[_Signal, Array, Array]:
        """Resample among the current value and new proposals, by their importance weights."""
        axes = self.noise.axes
        thetas = np.tile(signal.theta, (1 + tuning.NOISE_CANDIDATE_COUNT * bool(axes), 1))
        thetas[1:, axes] = self.noise_proposal.draw_points(len(thetas) - 1, rng)
        log_prior, nu, sigma = self.noise.evaluate_noise(thetas)
        constants = gammaln((nu + 1) / 2) - gammaln(nu / 2) - 0.5 * np.log(nu) - np.log(sigma)
        row_log_densities = constants - (nu + 1) / 2 * np.log1p((errors / sigma) ** 2 / nu)
        log_weights = (
            log_prior
            + row_log_densities.sum(axis=1)
            - self.noise_proposal.compute_log_pdf(thetas[:, axes])
        )
        index = np.argmax(np.fmax(log_weights, -np.inf) + rng.gumbel(size=len(thetas)))
        updated = signal._replace(theta=thetas[index], log_prior=float(log_prior[index]))
        return updated, nu[index], sigma[index]

    def _update_signal(
        self, signal: _Signal, variances: Array, rng: Rng
    ) -> tuple[_Signal, Factorization]:
        def factorize_signal(signal: _Signal) -> tuple[Factorization, float]:
            values, noise, log_remainder = self.unique_inputs.merge_observations(
                signal.residuals, variances
            )
            factorization = signal.operator.factorize_covariance(values, noise)
            return factorization, signal.log_prior + factorization.log_evidence + float(
                log_remainder
            )

        factorization, log_density = factorize_signal(signal)
        axes = self.signal_axes
        if not axes:
            return signal, factorization
        theta = signal.theta.copy()
        theta[axes] = self.signal_proposal.draw_points(1, rng)[0]
        try:
            candidate = self._evaluate_signal(theta)
            candidate_factorization, candidate_log_density = factorize_signal(candidate)
        except np.linalg.LinAlgError:
            return signal, factorization
        backward, forward = self.signal_proposal.compute_log_pdf(
            np.array([signal.theta[axes], theta[axes]])
        )
        log_ratio = candidate_log_density - log_density + backward - forward
        if log_ratio > -rng.standard_exponential():
            return candidate, candidate_factorization
        return signal, factorization
