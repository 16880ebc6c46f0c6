"""Hamiltonian trajectories of f at one θ. The Gaussian part of the posterior is rotated exactly."""

from math import ceil, cos, pi, sin

import numpy as np

from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.samplers import tuning
from gpppl.samplers.state import Position
from gpppl.solvers.base import Factorization
from gpppl.utils.types import Array, Rng


def compute_log_residual(
    factorization: Factorization, likelihood: SiteLikelihood, f: Array
) -> Array:
    """Return the log ratio of the likelihood to the Gaussian sites, at f of shape (..., site)."""
    log_likelihood = likelihood.compute_row_log_densities(f).sum(axis=-1)
    return np.fmax(log_likelihood - factorization.compute_site_log_density(f), -np.inf)


def build_position(
    factorization: Factorization, likelihood: SiteLikelihood, normals: Array
) -> Position:
    """Map standard `normals` to a draw from the Gaussian approximation."""
    weights, f = factorization.transform_standard_normals(normals)
    return Position(weights, f, compute_log_residual(factorization, likelihood, f))


def run_trajectory(
    factorization: Factorization,
    likelihood: SiteLikelihood,
    start: Position,
    step_size: float,
    rng: Rng,
    inverse_temperature: float = 1.0,
) -> tuple[Position, Array]:
    """Integrate for about a quarter period, and apply the Metropolis test to each walker.

    Returns the new position and the acceptance probabilities. `inverse_temperature` multiplies
    the log residual.
    """
    duration = tuning.TRAJECTORY_HALF_TURNS * pi * (0.85 + 0.3 * rng.random())
    step_count = min(ceil(duration / step_size - rng.random()) or 1, tuning.MAX_INTEGRATION_STEPS)
    angle = min(duration / step_count, 2 * step_size)
    mean = factorization.mean
    mean_weights = factorization.mean_weights
    drawn_weights, drawn_f = factorization.transform_standard_normals(
        rng.standard_normal((*start.f.shape[:-1], factorization.normal_count))
    )
    offset = start.f - mean
    momentum = drawn_f - mean
    kinetic_change = np.zeros(start.f.shape[:-1])
    accumulated_impulse = np.zeros(start.f.shape)
    for index in range(step_count):
        rotation = angle if index else angle / 2
        offset, momentum = (
            cos(rotation) * offset + sin(rotation) * momentum,
            cos(rotation) * momentum - sin(rotation) * offset,
        )
        f = mean + offset
        gradient = likelihood.compute_gradient(f) - factorization.compute_site_gradient(f)
        impulse = gradient * (angle * inverse_temperature)
        momentum_change, solved_impulse = factorization.multiply_posterior_covariance(impulse)
        kinetic_change = kinetic_change + np.vecdot(impulse, momentum + 0.5 * momentum_change)
        momentum += momentum_change
        # The weights follow the same linear dynamics, so one product at the end updates them.
        remaining_angle = angle * (step_count - index - 0.5)
        accumulated_impulse = accumulated_impulse + sin(remaining_angle) * solved_impulse
    f = mean + cos(angle / 2) * offset + sin(angle / 2) * momentum
    log_residual = compute_log_residual(factorization, likelihood, f)
    log_ratio = inverse_temperature * (log_residual - start.log_residual) - kinetic_change
    acceptance_probability = np.fmax(np.exp(np.minimum(log_ratio, 0.0)), 0.0)
    is_accepted = rng.random(acceptance_probability.shape) < acceptance_probability
    if not is_accepted.any():
        return start, acceptance_probability
    weights = (
        mean_weights
        + cos(angle * step_count) * (start.weights - mean_weights)
        + sin(angle * step_count) * (drawn_weights - mean_weights)
        + factorization.operator.multiply_root_transpose(accumulated_impulse)
    )
    if not is_accepted.all():
        is_rejected = ~is_accepted
        weights[is_rejected] = start.weights[is_rejected]
        f[is_rejected] = start.f[is_rejected]
        log_residual[is_rejected] = start.log_residual[is_rejected]
    return Position(weights, f, log_residual), acceptance_probability
