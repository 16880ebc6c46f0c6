"""The modes of f, under a likelihood that is not log-concave.

Each mode has its own Gaussian sites. The modes partition the space of (θ, f) into cells, and a
chain's state uses the sites of the cell that it lies in, so the target stays exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.optimize import minimize

from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.samplers import tuning
from gpppl.samplers.ep import SiteEvaluation
from gpppl.samplers.mixture import Mixture, log_sum_exp, normalize_log_weights
from gpppl.samplers.sites import Anchor
from gpppl.samplers.space import Mode
from gpppl.samplers.state import Sites
from gpppl.solvers.base import CovarianceOperator
from gpppl.utils.types import Array, IntArray, Rng


@dataclass(frozen=True)
class LatentMode:
    """A mode of f, with the mode of θ that belongs to it."""

    hyperparameters: Mode
    anchor: Anchor
    """EP's result at the mode of the hyperparameters."""


@dataclass(frozen=True)
class LatentPartition:
    """A partition of the space of (θ, f) into one cell for each of `modes`."""

    modes: list[LatentMode]

    @cached_property
    def masses(self) -> Array:
        """The Laplace and EP estimate of each cell's posterior probability."""
        return normalize_log_weights(
            np.array([mode.hyperparameters.log_mass for mode in self.modes])
        )

    @cached_property
    def mixture(self) -> Mixture:
        """A distribution over θ, with one component for each mode."""
        count = len(self.modes)
        means = np.array([mode.hyperparameters.theta for mode in self.modes])
        roots = np.array([mode.hyperparameters.root for mode in self.modes])
        return Mixture(
            0.95 * self.masses + 0.05 / count, means, roots, np.full(count, tuning.TAIL_DOF)
        )

    @cached_property
    def distinguishing_sites(self) -> IntArray:
        """The indices of the sites at which some pair of modes is separated."""
        pairs = combinations((mode.anchor for mode in self.modes), 2)
        separations = [compute_separation(first, second) for first, second in pairs]
        return np.flatnonzero(np.max(separations, axis=0) > tuning.MIN_MODE_SEPARATION)

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        sites = self.distinguishing_sites
        means = np.array([mode.anchor.mean[sites] for mode in self.modes])
        return means, np.array([mode.anchor.variance[sites] for mode in self.modes])

    def compute_log_probabilities(self, thetas: Array) -> Array:
        """Return each cell's approximate log probability given θ, of shape (point, mode)."""
        log_terms = self.mixture.compute_components(thetas)[0]
        return (log_terms - log_sum_exp(log_terms)).T

    def find_cells(self, log_probabilities: Array, f: Array) -> IntArray:
        """Return the cell of each f, given `compute_log_probabilities` at its θ."""
        means, variances = self._moments
        squares = (f[..., None, self.distinguishing_sites] - means) ** 2 / variances
        penalties = (tuning.TAIL_DOF + 1) * np.log1p(squares / tuning.TAIL_DOF) + np.log(variances)
        return np.argmax(log_probabilities - 0.5 * penalties.sum(axis=-1), axis=-1)


def compute_separation(first: Anchor, second: Anchor) -> Array:
    """Return the distance between two anchors' means at each site, in pooled sds."""
    return np.abs(first.mean - second.mean) / np.sqrt(first.variance + second.variance)


def is_same_mode(first: Anchor, second: Anchor) -> bool:
    """Return whether no site separates the two anchors."""
    return bool(compute_separation(first, second).max() <= tuning.MIN_MODE_SEPARATION)


def generate_joint_starts(
    likelihood: SiteLikelihood, result: SiteEvaluation, rng: Rng
) -> Iterator[Array]:
    """Yield initial weights: this mode's, their negation, a fit to its outliers, prior draws."""
    operator = result.factorization.operator
    weights = result.factorization.mean_weights
    yield weights
    yield -weights
    log_densities = likelihood.compute_row_log_densities(result.mean)
    is_outlier = log_densities < np.quantile(log_densities, 0.9) - 5.0
    if is_outlier.any():
        row_mask = is_outlier if likelihood.row_mask is None else is_outlier & likelihood.row_mask
        yield maximize_latent_density(operator, replace(likelihood, row_mask=row_mask), 0 * weights)
    yield from rng.standard_normal((tuning.PRIOR_START_COUNT, operator.size))


def maximize_latent_density(
    operator: CovarianceOperator, likelihood: SiteLikelihood, weights: Array
) -> Array:
    """Return the weights at a local maximum of their posterior, starting from `weights`."""

    def compute_objective(weights: Array) -> tuple[float, Array]:
        f = operator.multiply_root(weights)
        value = 0.5 * weights @ weights - likelihood.compute_row_log_densities(f).sum()
        gradient = weights - operator.multiply_root_transpose(
            np.nan_to_num(likelihood.compute_gradient(f))
        )
        return (float(value), gradient) if np.isfinite(value) else (1e30, np.zeros(len(weights)))

    options = {"maxiter": 60, "ftol": 1e-5}
    return minimize(compute_objective, weights, jac=True, method="L-BFGS-B", options=options).x


def compute_laplace_sites(
    operator: CovarianceOperator, likelihood: SiteLikelihood, f: Array
) -> Sites:
    """Return sites with the log likelihood's gradient at `f`, and its curvature if negative."""
    variance = operator.variance + 1e-200
    step = 1e-5 * np.sqrt(variance)
    difference = likelihood.compute_gradient(f + step) - likelihood.compute_gradient(f - step)
    curvature = difference / (2 * step)
    noise = 1 / np.fmax(-curvature, 0.1 / len(f) / variance)
    return Sites(f + np.nan_to_num(likelihood.compute_gradient(f)) * noise, noise)


def generate_site_starts(likelihood: SiteLikelihood, result: SiteEvaluation) -> Iterator[Sites]:
    """Yield this mode's sites, each time with one moved to another peak of its tilted density."""
    site_count = len(result.mean)
    cavity_sd = np.sqrt(result.cavity_variance)
    grid = np.linspace(
        -tuning.CAVITY_RADIUS, tuning.CAVITY_RADIUS, int(np.clip(4e6 / site_count, 25, 201))
    )

    def compute_log_density(nodes: Array) -> Array:
        log_cavity = -0.5 * (nodes - result.cavity_mean) ** 2 / result.cavity_variance
        return np.fmax(likelihood.compute_site_log_densities(nodes) + log_cavity, -np.inf)

    nodes = result.cavity_mean + cavity_sd * grid[:, None]
    values = compute_log_density(nodes)
    is_peak = (values[1:-1] > values[:-2]) & (values[1:-1] >= values[2:])
    spacing = cavity_sd * (grid[1] - grid[0])
    is_peak &= np.abs(nodes[1:-1] - result.mean) > 3 * np.sqrt(result.variance) + spacing
    ranked = np.argsort(-np.where(is_peak, values[1:-1], -np.inf), axis=0)[:2]
    columns = np.arange(site_count)
    reference = compute_log_density(result.mean)
    starts = []
    for indices in ranked:
        peaks = nodes[1:-1][indices, columns]
        # The peak may be narrower than the grid.
        for radius in (1.0, 0.25, 0.06):
            local_nodes = peaks + radius * spacing * np.linspace(-1, 1, 9)[:, None]
            peaks = local_nodes[compute_log_density(local_nodes).argmax(axis=0), columns]
        drops = np.where(is_peak[indices, columns], reference - compute_log_density(peaks), np.inf)
        starts += [
            (drops[site], site, peaks[site])
            for site in np.flatnonzero(drops < tuning.MAX_PEAK_DROP)
        ]
    for _, site, peak in sorted(starts)[: tuning.MAX_SITE_STARTS]:
        sites = Sites(result.factorization.values.copy(), result.factorization.noise.copy())
        sites.values[site] = peak
        sites.noise[site] = (0.1 * spacing[site]) ** 2
        yield sites
