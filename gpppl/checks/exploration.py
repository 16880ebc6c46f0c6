"""`verify`'s search for posterior mass, which is independent of the sampler's search.

The sampler scans lines and optimises. This anneals a population from an inflated prior by
sequential Monte Carlo, on separately built covariance matrices, and returns a point in each basin.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.samplers.mixture import compute_effective_size, normalize_log_weights
from gpppl.samplers.ranges import BatchFunction, SearchRanges
from gpppl.solvers.base import CovarianceOperator
from gpppl.utils.types import Array, Rng

_PARTICLE_COUNT = 150
_INITIAL_PARTICLE_COUNT = 900
_MOVES_PER_STAGE = 2
_MAX_STAGES = 60
_MIN_STAGE_ESS = 0.55
_MAX_BASIN_DEPTH = 30.0
_ARCHIVE_SIZE = 2500
_VALLEY_TEST_COUNT = 60
_BASIN_COUNT = 6
_LATENT_STAGES = 200
_LATENT_START_COUNT = 6


@dataclass(frozen=True)
class InflatedPrior:
    """Maps the unit cube to θ, piecewise linearly in each coordinate."""

    fractions: list[Array]
    values: list[Array]

    def transform_cube(self, cube: Array) -> tuple[Array, Array]:
        """Return θ, and the log Jacobian of the map."""
        thetas = np.empty(cube.shape)
        log_jacobian = np.zeros(len(cube))
        for axis, (fractions, values) in enumerate(zip(self.fractions, self.values, strict=True)):
            thetas[:, axis] = np.interp(cube[:, axis], fractions, values)
            segments = np.clip(np.searchsorted(fractions, cube[:, axis]), 1, len(fractions) - 1) - 1
            log_jacobian += np.log(np.diff(values) / np.diff(fractions) + 1e-300)[segments]
        return thetas, log_jacobian


def build_inflated_prior(ranges: SearchRanges, draws: Array) -> InflatedPrior:
    """Widen the prior to the search ranges.

    Along a frequency axis, half of the mass lies on `draws`, whose peak is too narrow to find.
    """
    frequency_axes = {frequency.axis for frequency in ranges.frequency_axes}
    all_fractions = []
    all_values = []
    for axis, grid in enumerate(ranges.grids):
        values = ranges.center[axis] + ranges.scale[axis] * np.array([-7, -3, -1.2, 1.2, 3, 7])
        values[0] = min(values[0], grid[0])
        values[-1] = max(values[-1], grid[-1])
        tail, shoulder = (0.15, 0.35) if axis in ranges.shape_axes else (0.04, 0.3)
        fractions = np.array([0, tail, shoulder, 1 - shoulder, 1 - tail, 1])
        if axis in frequency_axes:
            levels = np.linspace(0, 1, 9)
            quantiles = np.quantile(draws[:, axis], levels)
            knots = np.union1d(values, quantiles)
            fractions = np.interp(knots, values, fractions) + np.interp(knots, quantiles, levels)
            fractions = (fractions + 1e-9 * np.arange(len(knots))) / 2
            values = knots
        all_fractions.append(fractions)
        all_values.append(values)
    return InflatedPrior(all_fractions, all_values)


@dataclass(frozen=True)
class Exploration:
    """The result of `explore_density`."""

    basins: Array
    """A θ in each basin of the density, the best first."""
    tempered_points: Array
    """θ from the later half of the stages, which also cover the weakly identified directions."""
    is_complete: bool
    """False if the annealing did not reach the posterior."""


def explore_density(log_density: BatchFunction, prior: InflatedPrior, rng: Rng) -> Exploration:
    """Anneal particles from `prior` to `log_density`, and locate its basins."""
    archive: list[tuple[Array, Array]] = []

    def evaluate_cube(cube: Array) -> Array:
        thetas, log_jacobian = prior.transform_cube(cube)
        values = np.fmax(log_density(thetas), -np.inf)
        archive.append((cube.copy(), values))
        return values + log_jacobian

    particles = rng.random((_INITIAL_PARTICLE_COUNT, len(prior.values)))
    values = evaluate_cube(particles)
    populations = [particles[:0]]
    inverse_temperature = 0.0
    step = 0.7
    while inverse_temperature < 1 and len(populations) <= _MAX_STAGES and np.isfinite(values).any():
        increment = _choose_increment(values, 1 - inverse_temperature)
        inverse_temperature = (
            1.0 if increment == 1 - inverse_temperature else inverse_temperature + increment
        )
        cumulative = np.cumsum(normalize_log_weights(increment * (values - values.max())))
        positions = (rng.random() + np.arange(_PARTICLE_COUNT)) / _PARTICLE_COUNT
        selected = np.searchsorted(cumulative, positions * cumulative[-1])
        particles = particles[selected]
        values = values[selected]
        for _ in range(_MOVES_PER_STAGE):
            proposals = _propose_moves(particles, step, rng)
            proposed_values = evaluate_cube(proposals)
            is_accepted = inverse_temperature * (
                proposed_values - values
            ) > -rng.standard_exponential(len(values))
            particles[is_accepted] = proposals[is_accepted]
            values[is_accepted] = proposed_values[is_accepted]
            step = min(step * np.exp(is_accepted.mean() - 0.3), 1.0)
        populations.append(particles.copy())

    points, densities = map(np.concatenate, zip(*archive, strict=True))
    basins = find_basins(points, densities, lambda cube: log_density(prior.transform_cube(cube)[0]))
    tempered_points = np.concatenate(populations[len(populations) // 2 :])
    tempered_points = rng.permutation(np.unique(tempered_points, axis=0))
    return Exploration(
        prior.transform_cube(basins)[0],
        prior.transform_cube(tempered_points)[0],
        inverse_temperature == 1,
    )


def _choose_increment(values: Array, remaining: float) -> float:
    """Return the largest increment of the inverse temperature that keeps a sufficient ESS."""
    finite = values[np.isfinite(values)]
    min_size = _MIN_STAGE_ESS * min(len(finite), 2 * _PARTICLE_COUNT)
    increment = remaining
    while compute_effective_size(np.exp(increment * (finite - finite.max()))) < min_size:
        increment *= 0.8
    return increment


def _propose_moves(particles: Array, step: float, rng: Rng) -> Array:
    """Propose symmetric moves: differential evolution, or a uniform draw of one coordinate."""
    count, size = particles.shape
    differences = particles[rng.permutation(count)] - particles[rng.permutation(count)]
    proposals = particles + step * (differences + 1e-3 * rng.standard_normal(particles.shape))
    redrawn = np.flatnonzero(rng.random(count) < 0.3)
    proposals[redrawn] = particles[redrawn]
    proposals[redrawn, rng.integers(size, size=len(redrawn))] = rng.random(len(redrawn))
    return proposals % 1.0


def find_basins(points: Array, values: Array, log_density: BatchFunction) -> Array:
    """Return the best point, and those that a valley separates from their nearest better point."""
    order = np.argsort(-values, kind="stable")
    order = order[values[order] > values[order[0]] - _MAX_BASIN_DEPTH][:_ARCHIVE_SIZE]
    points = points[order]
    values = values[order]
    if len(points) < 2:
        return points
    distances = cdist(points, points)
    distances[np.triu_indices(len(points))] = np.inf
    nearest_better = distances.argmin(axis=1)
    # A high point that is far from any better one is the most likely to be in a separate mode.
    scores = distances.min(axis=1)[1:] / (5.0 + values[0] - values[1:])
    tested = np.sort(1 + np.argsort(-scores)[:_VALLEY_TEST_COUNT])
    steps = points[nearest_better[tested]] - points[tested]
    between = [log_density(points[tested] + fraction * steps) for fraction in (0.25, 0.5, 0.75)]
    separated = tested[np.min(between, axis=0) < values[tested] - 0.05]
    return points[[0, *separated[: _BASIN_COUNT - 1]]]


def anneal_weights(
    operator: CovarianceOperator, likelihood: SiteLikelihood, row_count: int, rng: Rng
) -> Array:
    """Return weights in different modes of f, from independent annealed chains of pCN moves."""
    count = int(np.clip(2e5 / row_count, _LATENT_START_COUNT, 32))

    def compute_log_likelihood(weights: Array) -> Array:
        return np.fmax(
            likelihood.compute_row_log_densities(operator.multiply_root(weights)).sum(axis=-1),
            -1e300,
        )

    weights = rng.standard_normal((count, operator.size))
    values = compute_log_likelihood(weights)
    steps = np.ones((count, 1))
    for inverse_temperature in np.geomspace(min(1 / (np.ptp(values) + 1), 0.1), 1, _LATENT_STAGES):
        proposals = np.sqrt(1 - steps**2) * weights + steps * rng.standard_normal(weights.shape)
        proposed_values = compute_log_likelihood(proposals)
        is_accepted = inverse_temperature * (proposed_values - values) > -rng.standard_exponential(
            count
        )
        weights[is_accepted] = proposals[is_accepted]
        values[is_accepted] = proposed_values[is_accepted]
        steps = np.minimum(steps * np.where(is_accepted, 1.3, 0.9)[:, None], 1.0)

    f = operator.multiply_root(weights)
    selected = [int(values.argmax())]
    while len(selected) < _LATENT_START_COUNT:
        selected.append(int(cdist(f, f[selected], "chebyshev").min(axis=1).argmax()))
    return weights[selected]
