"""Reduce n observations to M sufficient statistics, so that no evaluation at θ reads the rows."""

from dataclasses import dataclass

import numpy as np

from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.predictor import LinearPredictor
from gpppl.graph.interpreter import depends_on
from gpppl.solvers.sums import CompressedSolver, SumSolver
from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.utils.types import Array


@dataclass(frozen=True, eq=False)
class Compression:
    """A solver on M sufficient statistics, and the part of y that is orthogonal to the design."""

    solver: CompressedSolver
    residual_sum_of_squares: float
    residual_count: int
    """n − M."""

    def compute_log_remainder(self, noise: Array) -> Array:
        """Return the orthogonal part's log density, for noise variances of shape (count, 1)."""
        return _compute_residual_log_density(
            self.residual_sum_of_squares, self.residual_count, noise
        )


@dataclass(frozen=True, eq=False)
class SiteMeans:
    """The mean residual and the row count of each site, and the variation within the sites."""

    means: Array
    counts: Array
    sum_of_log_counts: float
    residual_sum_of_squares: float
    residual_count: int

    def merge_observations(self, noise: Array) -> tuple[Array, Array, Array]:
        """As `UniqueInputs.merge_observations`, for positive variances of shape (count, 1)."""
        shape = len(noise), len(self.means)
        log_density = _compute_residual_log_density(
            self.residual_sum_of_squares, self.residual_count, noise
        )
        return (
            np.broadcast_to(self.means, shape),
            noise / self.counts if self.residual_count else np.broadcast_to(noise, shape),
            log_density - 0.5 * self.sum_of_log_counts,
        )


def compress_rows(
    predictor: LinearPredictor, hyper: Hyperparameters, y: Array
) -> Compression | None:
    """Compress observations `y` that have equal noise.

    Returns None unless the design matrix and the offset are constant in θ, and there are more
    than twice as many sites as weights.
    """
    unique_inputs = predictor.unique_inputs
    if (
        not predictor.solver.is_finite_basis
        or len(unique_inputs.points) <= 2 * predictor.solver.feature_count
    ):
        return None
    if not predictor.has_fixed_design or not (sites := average_sites(predictor, hyper, y)):
        return None
    values = hyper.evaluate_prior(hyper.start[None])[1]
    operator = predictor.solver.build_operator(predictor.bind_kernels(1, values)[0])
    design = operator.require_features().design
    assert isinstance(predictor.solver, SumSolver)
    solver = CompressedSolver(predictor.solver, design, sites.means, sites.counts)
    return Compression(
        solver,
        solver.residual_sum_of_squares + sites.residual_sum_of_squares,
        len(y) - solver.feature_count,
    )


def average_sites(predictor: LinearPredictor, hyper: Hyperparameters, y: Array) -> SiteMeans | None:
    """Average observations `y` that have equal noise. Returns None if the offset depends on θ."""
    if depends_on([predictor.offset], hyper.rvs):
        return None
    unique_inputs = predictor.unique_inputs
    residuals = y - predictor.compute_offsets(1, hyper.evaluate_prior(hyper.start[None])[1])[0]
    counts = unique_inputs.sum_by_input(np.ones(len(residuals)))
    means = unique_inputs.sum_by_input(residuals) / counts
    squares = np.sum((residuals - means[unique_inputs.index]) ** 2)
    return SiteMeans(means, counts, float(np.log(counts).sum()), squares, len(y) - len(means))


def _compute_residual_log_density(squares: float, count: int, noise: Array) -> Array:
    return -0.5 * (squares / noise + count * (np.log(noise) + LOG_2PI))[:, 0]
