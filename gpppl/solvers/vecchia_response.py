"""The Vecchia approximation of observations with Gaussian noise, for a model without f.

Each observation is regressed on its neighbors' observations, so the evidence needs one small
Cholesky factor for each point, and no sparse one. The field itself is always integrated out: the
weights ω are those of the finite terms alone.
"""

from copy import copy
from functools import cached_property

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import get_exact_kernel, has_residual_variance
from gpppl.kernels.pairs import Diagonal, Pairs
from gpppl.kernels.random_functions import SamplePath
from gpppl.kernels.vecchia import update_vecchia
from gpppl.solvers.base import (
    KernelFactorization,
    KernelOperator,
    KernelSolver,
    Query,
    TermIndex,
)
from gpppl.solvers.neighbors import INDEX_TYPE, NeighborSearch
from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.solvers.vecchia import NeighborSolver, SplitPrior
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, BoolArray, IntArray, Rng

MIN_PILOT_POINTS = 2500
"""With fewer points, a search on all of them costs little more than one on a subset."""
_MAX_EXTRA_NEIGHBORS = 200
_PILOT_POINT_COUNT = 3000
_PILOT_NEIGHBOR_COUNT = 10
_NO_LATENT_VALUES = (
    "This needs f at all the inputs, which a Vecchia model with Gaussian noise integrates out. "
    "Use gpppl.predict, gpppl.draw or gpppl.kfold."
)


class ResponseSolver(NeighborSolver):
    """The solver whose evidence is the Vecchia density of the observations."""

    display_name = "Vecchia, on the observations"
    _training_solver: NeighborSolver | None = None
    _training_indices: IntArray
    held_out: Query | None = None
    """The points that `exclude_points` has removed from the conditioning sets."""
    held_out_indices: IntArray

    def build_operator(self, kernel: Kernel) -> ResponseOperator:
        return ResponseOperator(SplitPrior(self, kernel), kernel)

    @property
    def weight_count(self) -> int:
        return self.basis_solver.feature_count

    @property
    def prediction_count(self) -> int:
        """Noisy neighbors screen off the more distant points less than values of f do."""
        return min(6 * self.neighbor_count, self.neighbor_count + _MAX_EXTRA_NEIGHBORS)

    def exclude_points(self, is_excluded: BoolArray) -> KernelSolver:
        if not is_excluded.any() or is_excluded.all():
            return self
        solver = copy(self)
        solver._training_indices = training = np.flatnonzero(~is_excluded)
        solver._training_solver = ResponseSolver(self.points[training], self.kernel, self.nugget)
        solver.held_out_indices = held_out = np.flatnonzero(is_excluded)
        solver.held_out = Query(self.points[held_out], self.points)
        members = np.append(training, -1)[solver._training_solver.members]
        # Their noise is so large that they are independent of all the others.
        independent = np.full((len(held_out), members.shape[1]), -1)
        independent[:, -1] = held_out
        solver.members = np.vstack([members, independent]).astype(INDEX_TYPE)
        return solver

    def find_predictors(self, points: Array) -> IntArray:
        if self._training_solver is None:
            return super().find_predictors(points)
        return np.append(self._training_indices, -1)[self._training_solver.find_predictors(points)]

    def select_pilot(self) -> tuple[IntArray, KernelSolver] | None:
        if self._training_solver is None:
            return select_pilot(self, self.search)
        if (pilot := self._training_solver.select_pilot()) is None:
            return None
        return self._training_indices[pilot[0]], pilot[1]


def select_pilot(
    solver: NeighborSolver, search: NeighborSearch
) -> tuple[IntArray, KernelSolver] | None:
    """Return a subset of the points that has both short and long distances, and its solver."""
    if len(solver.points) < MIN_PILOT_POINTS:
        return None
    indices = search.select_pilot_points(min(_PILOT_POINT_COUNT, len(solver.points) // 2))
    kernel = update_vecchia(solver.kernel, neighbors=_PILOT_NEIGHBOR_COUNT)
    return indices, ResponseSolver(solver.points[indices], kernel, solver.nugget)


class ResponseOperator(KernelOperator):
    """A prior that has no root at the points. Its weights extend to new inputs given the data."""

    def __init__(
        self, prior: SplitPrior, kernel: Kernel, data: tuple[Array, Array] | None = None
    ) -> None:
        """`data` has the values and the noise of the factorization that owns this operator."""
        self.prior = prior
        self.kernel = kernel
        self.points = prior.points
        self.size = prior.solver.weight_count
        self.nugget = prior.nugget
        self._data = data

    @property
    def variance(self) -> Array:
        variance = self.kernel.evaluate_pairs(Diagonal(self.points))
        return variance + self.nugget + np.zeros(len(self.points))

    def multiply_root(self, weights: Array) -> Array:
        raise UnsupportedModelError(_NO_LATENT_VALUES)

    def multiply_root_transpose(self, vectors: Array) -> Array:
        raise UnsupportedModelError(_NO_LATENT_VALUES)

    def whiten_values(self, values: Array) -> Array:
        raise UnsupportedModelError(_NO_LATENT_VALUES)

    def build_matrix(self, noise: Array | float) -> Array:
        root = self.prior.build_root(noise)
        features = self.prior.features
        return (root.multiply_covariance(np.eye(len(self.points))) + features.T @ features).T

    def factorize_covariance(self, values: Array, noise: Array) -> ResponseFactorization:
        return ResponseFactorization(self.prior, self.kernel, values, noise)

    def _subtract_features(self, weights: Array) -> tuple[Array, Array]:
        """Return the observations of the field alone, and their noise."""
        if self._data is None:
            raise UnsupportedModelError(
                "A Vecchia GP that is integrated out needs a model that gpppl can analyze."
            )
        values, noise = self._data
        if not self.size:
            return values, noise
        return values - weights @ self.prior.features, noise

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        values, noise = self._subtract_features(weights)
        return self.prior.predict_given_weights(query, values, noise, weights, term)

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        values, noise = self._subtract_features(weights)
        return self.prior.draw_given_weights(query, values, noise, weights, term, rng)

    def draw_function(self, weights: Array, rng: Rng) -> SamplePath:
        return self.prior.draw_function(*self._subtract_features(weights), weights, rng)


class ResponseFactorization(KernelFactorization):
    """A sparse root of the covariance of the field plus noise, with the features added to it."""

    operator: ResponseOperator

    def __init__(self, prior: SplitPrior, kernel: Kernel, values: Array, noise: Array) -> None:
        self.operator = ResponseOperator(prior, kernel, (values, noise))
        self.prior = prior
        self.values = values
        self.noise = noise
        self.root = prior.build_root(noise)
        whitened = self.root.solve(np.vstack([values, prior.features]))
        self._whitened_features = features = whitened[1:]
        self._lower = np.linalg.cholesky(np.eye(len(features)) + features @ features.T)
        self._inverse_lower = np.linalg.inv(self._lower)
        self._whitened_weights = self._inverse_lower @ (features @ whitened[0])
        residuals = whitened[0] - self.mean_weights @ features
        squares = residuals @ residuals + self.mean_weights @ self.mean_weights
        log_determinant = self.root.log_determinant + np.log(self._lower.diagonal()).sum()
        self.log_evidence = float(-0.5 * (squares + len(values) * LOG_2PI) - log_determinant)

    @cached_property
    def mean_weights(self) -> Array:
        return self._whitened_weights @ self._inverse_lower

    @cached_property
    def _downdate(self) -> Array:
        """The rows R for which the inverse is that of the field plus noise, less RᵀR."""
        return self.root.solve(self._inverse_lower @ self._whitened_features, transpose=True)

    def solve(self, vectors: Array) -> Array:
        return self.root.multiply_precision(vectors) - vectors @ self._downdate.T @ self._downdate

    def compute_inverse_diagonal(self) -> Array:
        return self.root.compute_precision_diagonal() - (self._downdate**2).sum(axis=0)

    @cached_property
    def _marginals(self) -> tuple[Array, Array]:
        mean = self.values - self.noise * self.alpha
        variance = np.maximum(self.noise * (1.0 - self.noise * self.inverse_diagonal), 0.0)
        solver = self.prior.solver
        assert isinstance(solver, ResponseSolver)
        if solver.held_out is not None:
            indices = solver.held_out_indices
            mean[indices], variance[indices] = self.predict_marginals(solver.held_out)
        return mean, variance

    @cached_property
    def mean(self) -> Array:
        return self._marginals[0]

    @cached_property
    def variance(self) -> Array:
        return self._marginals[1]

    def multiply_posterior_covariance(self, vectors: Array) -> tuple[Array, Array]:
        raise UnsupportedModelError(_NO_LATENT_VALUES)

    @property
    def normal_count(self) -> int:
        return self.operator.size

    def transform_standard_normals(self, normals: Array) -> tuple[Array, Array]:
        """Return a draw of the features' weights, and an empty array in place of f."""
        return (self._whitened_weights + normals) @ self._inverse_lower, normals[..., :0]

    def draw_standard_normals(self, weights: Array, f: Array, rng: Rng) -> Array:
        return weights @ self._lower - self._whitened_weights

    def _predict_parts(self, query: Query, term: TermIndex) -> tuple[Array, Array, Array]:
        """Return f's mean, and its covariance as a diagonal plus the Gram matrix of some rows."""
        vectors = np.vstack([self.values, self.prior.features])
        means, variances = self.prior.predict_field(query, vectors, self.noise, term)
        features, residual = self.prior.compute_features(query, term)
        rows = (features - means[1:].T) @ self._inverse_lower.T
        return means[0] + rows @ self._whitened_weights, variances + residual, rows

    def predict_marginals(self, query: Query, term: TermIndex = None) -> tuple[Array, Array]:
        mean, variance, rows = self._predict_parts(query, term)
        return mean, variance + np.einsum("ij,ij->i", rows, rows)

    def compute_covariance(self, pairs: Pairs) -> Array:
        prior = self.prior

        def compute_matrix(left_points: Array, right_points: Array) -> Array:
            left, right = (Query(points, prior.points) for points in (left_points, right_points))
            left_rows, right_rows = (self._predict_parts(x, None)[2] for x in (left, right))
            return (
                prior.compute_error_covariance(left, right, self.noise) + left_rows @ right_rows.T
            )

        covariance = pairs.evaluate_matrix_function(compute_matrix)
        if prior.basis is None or not has_residual_variance(prior.basis.kernel):
            return covariance
        exact = get_exact_kernel(prior.basis.kernel).evaluate_pairs(pairs)
        return (
            covariance
            + exact
            - pairs.compute_inner_products(
                lambda points: prior.compute_features(Query(points, points), None)[0]
            )
        )
