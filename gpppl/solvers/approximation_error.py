"""How far an approximate kernel moves a posterior from the exact GP's."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from math import ceil

import numpy as np
from scipy.linalg import solve_triangular

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import get_exact_kernel
from gpppl.kernels.pairs import Diagonal, Grid
from gpppl.kernels.vecchia import find_vecchia
from gpppl.solvers.base import Query
from gpppl.solvers.selection import choose_solver, find_cheapest_solver
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import (
    Array,
    BoolArray,
    IntArray,
)

_MAX_POINTS = 1200
_MAX_KERNEL_POINTS = 400
_QUANTILE = 0.95
_HELD_OUT_FRACTION = 0.15
_MAX_ERROR_REDUCTION = 2.0
"""Times the squared ratio of the neighbor counts: the most that more neighbors can achieve."""
_MIN_RELATIVE_VARIANCE = 1e-8
"""Of the prior's. A smaller posterior variance, as at a noise-free input, is the nugget's."""
NEIGHBOR_COUNTS = (20, 30, 45, 68, 100)
"""The sizes through which a Vecchia approximation grows. Each costs over twice the last."""


@dataclass(frozen=True)
class ApproximationError:
    """Three measures of the difference between an approximate GP and the exact one."""

    kernel_error: float
    """The largest error of a covariance, relative to the variance."""
    mean_shift: float
    """The 95% quantile over the inputs of the error in the mean, in posterior sd."""
    sd_change: float
    """The 95% quantile over the inputs of the relative error in the posterior sd."""

    @property
    def is_within_limits(self) -> bool:
        """Whether every error is within `LIMITS`."""
        pairs = zip(astuple(self), astuple(LIMITS), strict=True)
        return all(error <= limit for error, limit in pairs)

    @property
    def excess(self) -> float:
        """The largest ratio of an error to its limit."""
        return float(np.max(np.divide(astuple(self), astuple(LIMITS))))

    def scale_errors(self, factor: float) -> ApproximationError:
        """Return a copy with every error multiplied by `factor`."""
        return ApproximationError(*(factor * error for error in astuple(self)))


LIMITS = ApproximationError(kernel_error=0.1, mean_shift=0.25, sd_change=0.1)
SAFETY_FACTOR = 1.4
"""An error that is measured at θ's mode must also pass at the draws around it."""


def measure_approximation_error(
    kernel: Kernel,
    points: Array,
    values: Array,
    noise: Array,
    is_integrated: bool = False,
    exact: Kernel | None = None,
) -> ApproximationError:
    """Compare the posteriors under `kernel` and `exact`, which defaults to its exact kernel.

    `is_integrated` says that the model has no f, so that a `Vecchia` applies to the observations.
    """
    exact = exact or get_exact_kernel(kernel)
    if find_vecchia(kernel) and not kernel.convert_to_basis(points.shape[1]):
        return _measure_vecchia_error(kernel, exact, points, values, noise, is_integrated)
    mean_shift = sd_change = 0.0
    for rows, is_scored in _select_subsets(exact, points):
        approximate, reference = (
            choose_solver(k, points[rows])
            .build_operator(k)
            .factorize_covariance(values[rows], noise[rows])
            for k in (kernel, exact)
        )
        sd = np.sqrt(reference.variance[is_scored]) + 1e-300
        mean_shifts = np.abs(approximate.mean - reference.mean)[is_scored] / sd
        sd_changes = np.abs(np.sqrt(approximate.variance[is_scored]) / sd - 1)
        mean_shift = max(mean_shift, np.quantile(mean_shifts, _QUANTILE))
        sd_change = max(sd_change, np.quantile(sd_changes, _QUANTILE))
    spaced = select_spaced_indices(len(points), _MAX_POINTS)
    sample = points[spaced[:: ceil(len(spaced) / _MAX_KERNEL_POINTS)]]
    expected = exact.evaluate_pairs(Grid(sample, sample))
    error = np.abs(kernel.evaluate_pairs(Grid(sample, sample)) - expected).max() / np.max(expected)
    return ApproximationError(float(error), float(mean_shift), float(sd_change))


def _measure_vecchia_error(
    kernel: Kernel, exact: Kernel, points: Array, values: Array, noise: Array, is_integrated: bool
) -> ApproximationError:
    """Also score inputs that are held out, since with little noise any GP fits the others."""
    errors = []
    for rows, is_scored in _select_subsets(exact, points, is_dense=True):
        subset = points[rows]
        is_held_out = is_scored & (np.random.default_rng(0).random(len(rows)) < _HELD_OUT_FRACTION)
        is_held_out[0] = False
        data = subset, values[rows], noise[rows], is_held_out, is_scored
        expected_mean, expected_sd = _predict_scored_points(exact, *data, is_integrated=True)
        mean, sd = _predict_scored_points(kernel, *data, is_integrated=is_integrated)
        groups = [is_held_out[is_scored], ~is_held_out[is_scored]]
        mean_shift, sd_change = (
            max(np.quantile(abs(x)[group], _QUANTILE) for group in groups if group.any())
            for x in ((mean - expected_mean) / expected_sd, sd / expected_sd - 1)
        )
        solver = choose_solver(kernel, subset)
        solver = solver.integrate_latent_values() if is_integrated else solver
        implied = solver.build_operator(kernel).build_matrix(noise[rows]) - np.diag(noise[rows])
        expected = exact.evaluate_pairs(Grid(subset, subset))
        errors.append([abs(implied - expected).max() / np.max(expected), mean_shift, sd_change])
    return ApproximationError(*np.max(errors, axis=0).tolist())


def _predict_scored_points(
    kernel: Kernel,
    points: Array,
    values: Array,
    noise: Array,
    is_held_out: BoolArray,
    is_scored: BoolArray,
    is_integrated: bool,
) -> tuple[Array, Array]:
    """Return the posterior mean and sd of f, as a model of this kind would sample them."""
    training = ~is_held_out
    prior_variance = np.mean(kernel.evaluate_pairs(Diagonal(points)))
    if is_integrated:
        solver = choose_solver(kernel, points[training], is_noisy=False).integrate_latent_values()
        operator = solver.build_operator(kernel)
        factorization = operator.factorize_covariance(values[training], noise[training])
        mean, variance = factorization.predict_marginals(Query(points[is_scored], points[training]))
    else:
        covariance = choose_solver(kernel, points).build_operator(kernel).build_matrix(0.0)
        lower = np.linalg.cholesky(covariance[training][:, training] + np.diag(noise[training]))
        explained = solve_triangular(lower, covariance[training][:, is_scored], lower=True)
        mean = solve_triangular(lower, values[training], lower=True) @ explained
        variance = covariance.diagonal()[is_scored] - (explained**2).sum(axis=0)
    return mean, np.sqrt(np.maximum(variance, 0.0) + _MIN_RELATIVE_VARIANCE * prior_variance)


def count_required_neighbors(
    measure_errors: Callable[[int], Iterable[ApproximationError]],
    min_count: int = 0,
    max_count: int = NEIGHBOR_COUNTS[-1],
) -> int | None:
    """Return the first of `NEIGHBOR_COUNTS` in this range at which all errors pass, or None."""
    counts = [count for count in NEIGHBOR_COUNTS if min_count <= count <= max_count]
    for count in counts:
        failure = next((x for x in measure_errors(count) if not x.is_within_limits), None)
        if failure is None:
            return count
        if failure.excess > _MAX_ERROR_REDUCTION * (counts[-1] / count) ** 2:
            return None
    return None


def _select_subsets(
    exact: Kernel, points: Array, is_dense: bool = False
) -> list[tuple[IntArray, BoolArray]]:
    """Return the rows of each subset to fit, and a mask of those at which errors are scored.

    All rows form one subset if the exact GP is affordable. Otherwise one evenly spaced subset
    tests long distances, and two neighborhoods preserve the density of the data, which determines
    the resolution that a basis needs. `is_dense` says that each subset needs a dense matrix.
    """
    count = len(points)
    if count <= _MAX_POINTS or (
        count <= 2**16 and not (is_dense or find_cheapest_solver(exact, points).has_cubic_cost)
    ):
        return [(np.arange(count), np.ones(count, bool))]
    spaced = select_spaced_indices(count, _MAX_POINTS)
    subsets: list[tuple[IntArray, BoolArray]] = [(spaced, np.ones(len(spaced), bool))]
    for center in (count // 7, count // 2 + 1):
        similarity = exact.evaluate_pairs(Grid(points[center, None], points))[0]
        distance = exact.evaluate_pairs(Diagonal(points)) - 2 * similarity
        nearest = np.sort(np.argsort(distance)[:_MAX_POINTS])
        subsets.append((nearest, distance[nearest] <= np.median(distance[nearest])))
    return subsets
