"""For one posterior draw, the importance ratios that leave each row out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.hmc import compute_log_residual
from gpppl.samplers.mixture import log_sum_exp
from gpppl.samplers.state import State
from gpppl.solvers.unique_inputs import compute_normal_log_density
from gpppl.utils.types import Array, BoolArray, IntArray

_GRID_SIZE = 48
_MAX_REFINEMENTS = 8
OUTLYING_Z = 4.5


@dataclass
class HeldOutTerms:
    """One draw's terms for each row. Every array has shape (row_count,)."""

    log_predictive: Array
    """Minus the log importance ratio: log p(yᵢ | the other rows, θ), or an estimate of it."""
    log_fitted: Array
    """The log density given all the rows."""
    pit_terms: Array
    """With Gaussian noise the standardized residual, and otherwise the held-out predictor."""


def compute_gaussian_terms(fit: FittedModel, state: State) -> HeldOutTerms:
    """Leave out each row in closed form, which requires Gaussian noise."""
    factorization = state.factorization
    unique_inputs = fit.latent_model.unique_inputs
    residuals, noise = compute_residuals_and_noise(fit, state)
    cavity_mean, cavity_variance = factorization.compute_cavity()
    mean, variance = unique_inputs.compute_leave_one_out(
        residuals, noise, cavity_mean, cavity_variance
    )
    site_noise = factorization.noise
    fitted_variance = site_noise * cavity_variance / (site_noise + cavity_variance + 1e-300)
    log_fitted = compute_normal_log_density(
        residuals - factorization.mean[unique_inputs.index],
        fitted_variance[unique_inputs.index] + noise,
    )
    return HeldOutTerms(
        compute_normal_log_density(residuals - mean, variance),
        log_fitted,
        (residuals - mean) / np.sqrt(variance),
    )


def compute_residuals_and_noise(fit: FittedModel, state: State) -> tuple[Array, Array]:
    """Return each row's residual and noise variance at the θ of `state`."""
    latent_model = fit.latent_model
    values = latent_model.hyper.evaluate_prior(state.conditional.theta[None])[1]
    residuals, noise = latent_model.likelihood.compute_residuals_and_noise(1, values)
    return residuals[0], noise[0]


class Cavities:
    """Each site's Gaussian marginal given all its rows, none of them, and all but one."""

    def __init__(self, fit: FittedModel, state: State) -> None:
        self.factorization = factorization = state.factorization
        self.likelihood = state.conditional.get_likelihood()
        self.position = state.get_position()
        self.index = fit.latent_model.unique_inputs.index
        mean, variance = factorization.compute_cavity()
        variance = np.maximum(variance, 1e-12 * variance.mean())

        def compute_marginal(fraction: Array | float) -> tuple[Array, Array]:
            """Return the mean and sd given `fraction` of each site's precision."""
            gain = fraction * variance / (fraction * variance + factorization.noise)
            return mean + gain * (factorization.values - mean), np.sqrt(variance * (1 - gain))

        self.mean, self.sd = compute_marginal(1.0)
        self.cavity_mean, self.cavity_sd = compute_marginal(0.0)
        self.held_mean, self.held_sd = compute_marginal(1 - 1 / np.bincount(self.index))

    @property
    def is_outlying(self) -> BoolArray:
        """Whether each site's f lies where its Gaussian has no mass, as in another mode."""
        return np.abs(self.position.f - self.mean) > OUTLYING_Z * self.sd

    @property
    def influence(self) -> Array:
        """How far leaving out one of its rows changes each site's marginal."""
        return np.abs(self.held_mean - self.mean) / self.sd + np.log(self.held_sd / self.sd)

    def compute_directions(self, sites: IntArray) -> tuple[Array, Array]:
        """Return the regression of f on each of `sites`, with a row for each, and their sds."""
        units = np.zeros((len(sites), len(self.mean)))
        units[np.arange(len(sites)), sites] = 1.0
        covariances = self.factorization.multiply_posterior_covariance(units)[0]
        # An approximate factorization only estimates the variances in its cavities.
        sds = self.sd[sites] if self.factorization.is_exact else np.sqrt(covariances[units > 0])
        return np.where(units > 0, 1.0, covariances / sds[:, None] ** 2), sds

    def compute_shifted_terms(self, corrected_sites: IntArray) -> HeldOutTerms:
        """Shift each site from its posterior to its held-out marginal, and weight it exactly.

        For `corrected_sites`, the weight also includes the change at every other site.
        """
        factorization = self.factorization
        likelihood = self.likelihood
        f = self.position.f
        held_f = self.held_mean + (f - self.mean) * self.held_sd / self.sd
        log_fitted = likelihood.compute_row_log_densities(f)
        log_held = np.fmax(likelihood.compute_row_log_densities(held_f), -700)
        squared_change = (held_f - factorization.values) ** 2 - (f - factorization.values) ** 2
        site_change = squared_change / (2 * factorization.noise)
        change = likelihood.unique_inputs.sum_by_input(log_held - log_fitted) + site_change
        directions = self.compute_directions(corrected_sites)[0]
        shifted_f = f + directions * (held_f - f)[corrected_sites, None]
        log_residuals = compute_log_residual(factorization, likelihood, shifted_f)
        exact = log_residuals - self.position.log_residual
        change[corrected_sites] = np.where(np.isfinite(exact), exact, change[corrected_sites])
        change += np.log(self.held_sd / self.sd) - (
            (held_f - self.mean) ** 2 - (f - self.mean) ** 2
        ) / (2 * self.sd**2)
        predictors = held_f[self.index] + likelihood.offset
        return HeldOutTerms(log_held - change[self.index], log_fitted, predictors)

    def integrate_rows(self, rows: IntArray) -> Array:
        """Return log p(row | the other rows, θ, and f except along its site's direction)."""
        sites = self.index[rows]
        grid = np.linspace(-5, 5, _GRID_SIZE)
        log_predictive = []
        is_outlying = self.is_outlying
        directions, sds = self.compute_directions(sites)
        for row, site, direction, sd in zip(rows, sites, directions, sds, strict=True):
            grids = [
                self.mean[site] + self.sd[site] * grid,
                self.held_mean[site] + self.held_sd[site] * grid,
                self.cavity_mean[site] + self.cavity_sd[site] * grid,
            ]
            if is_outlying[site]:
                grids.append(self.position.f[site] + self.sd[site] * grid)
            nodes = np.concatenate(grids)
            without_row, with_row = _integrate_adaptively(
                partial(self._evaluate_line, row, direction, sd), nodes
            )
            log_predictive.append(with_row - without_row)
        return np.array(log_predictive)

    def _evaluate_line(self, row: int, direction: Array, sd: float, nodes: Array) -> Array:
        """Return the log posterior along `direction`, in columns without and with `row`."""
        site = self.index[row]
        f = self.position.f
        factorization = self.factorization
        shifted_f = f + (nodes - f[site])[:, None] * direction
        terms = np.fmax(self.likelihood.compute_row_log_densities(shifted_f), -1e6)
        log_others = np.delete(terms, row, axis=1).sum(axis=1)
        log_others -= factorization.compute_site_log_density(shifted_f)
        log_others -= 0.5 * ((nodes - self.mean[site]) / sd) ** 2
        return np.column_stack([log_others, log_others + terms[:, row]])


def _integrate_adaptively(log_integrand: Callable[[Array], Array], nodes: Array) -> Array:
    """Return the log integral of each column, by the trapezoid rule.

    Intervals are subdivided beside an unresolved peak, and where much mass lies on a steep slope.
    """
    nodes = np.unique(nodes)
    # Nodes that differ by rounding alone would look like peaks.
    nodes = nodes[np.diff(nodes, prepend=-np.inf) > 1e-10 * np.ptp(nodes)]
    values = log_integrand(nodes)
    for refinement in range(_MAX_REFINEMENTS + 1):
        widths = np.diff(nodes)
        slopes = np.diff(values, axis=0)
        log_masses = np.logaddexp(values[1:], values[:-1]) + np.log(widths / 2 + 1e-300)[:, None]
        total = log_sum_exp(log_masses)
        is_coarse = (np.abs(slopes) > 0.7) & (log_masses > total - 4)
        is_peak = (slopes[:-1] >= 0) & (slopes[1:] <= 0) & (slopes[:-1] - slopes[1:] > 0.7)
        is_peak &= values[1:-1] > values.max(axis=0) - 30
        is_coarse[1:] |= is_peak
        is_coarse[:-1] |= is_peak
        intervals = np.flatnonzero(is_coarse.any(axis=1))
        if not intervals.size or refinement == _MAX_REFINEMENTS:
            break
        new_nodes = (nodes[intervals, None] + widths[intervals, None] * [0.25, 0.5, 0.75]).ravel()
        nodes, order = np.unique(np.append(nodes, new_nodes), return_index=True)
        values = np.vstack([values, log_integrand(new_nodes)])[order]
    return total
