"""The solver for any kernel: a Cholesky factor of the full matrix, O(n³)."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtpttr, dtrttp

from gpppl.kernels.algebra import NUGGET, Kernel
from gpppl.kernels.custom import MatrixKernel
from gpppl.kernels.pairs import Diagonal, Grid, Pairs, Triangle
from gpppl.kernels.validity import require_nonnegative_variance, require_positive_semidefinite
from gpppl.solvers import lapack
from gpppl.solvers.base import (
    CovarianceOperator,
    EvidenceCotangents,
    Factorization,
    KernelFactorization,
    KernelOperator,
    KernelSolver,
    Query,
    TermIndex,
)
from gpppl.solvers.joint import draw_normal, require_joint_memory
from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.utils.types import (
    Array,
    IntArray,
    Rng,
)

_MAX_CACHED_DIFFERENCES = 2**24
_BLOCK_SIZE = 128


class DenseSolver(KernelSolver):
    """The solver that stores and factorizes K."""

    display_name = "dense"
    has_cubic_cost = True
    supports_gradient = True

    def __init__(self, points: Array, nugget: float = NUGGET) -> None:
        self.points = points
        self.nugget = nugget
        self.diagonal = Diagonal(points)

    def build_operator(self, kernel: Kernel) -> DenseOperator:
        return DenseOperator(self, kernel)

    @property
    def flops(self) -> float:
        return len(self.points) ** 3 / 3 + 100 * len(self.points) ** 2

    @property
    def nbytes(self) -> int:
        return 3 * 8 * len(self.points) ** 2

    @cached_property
    def triangle(self) -> Triangle | None:
        """None where the pairs' geometry is too large to cache."""
        count, width = self.points.shape
        return (
            Triangle(self.points) if count**2 * (width + 4) <= 2 * _MAX_CACHED_DIFFERENCES else None
        )

    @cached_property
    def diagonal_positions(self) -> IntArray:
        """The index in `triangle` of each point's pair with itself."""
        row_lengths = np.arange(len(self.points), 0, -1)
        return np.cumsum(row_lengths) - row_lengths


class DenseOperator(KernelOperator):
    """A prior whose Φ is the Cholesky factor of K."""

    def __init__(self, solver: DenseSolver, kernel: Kernel) -> None:
        self.solver = solver
        self.kernel = kernel
        self.size = len(solver.points)
        self.points = solver.points
        self.nugget = kernel.compute_nugget(solver.diagonal, solver.nugget)
        self._covariance = self._compute_covariance()

    def _compute_covariance(self) -> Array:
        """Return K, packed or in the lower triangle of a square."""
        size = self.size
        if isinstance(self.kernel, MatrixKernel):
            return self.kernel.covariance.T
        if self.solver.triangle is not None:
            packed = self.kernel.evaluate_pairs(self.solver.triangle)
            return packed if np.ndim(packed) else np.full(size * (size + 1) // 2, packed)
        square = np.zeros((size, size), order="F")
        for block, pairs in self._iterate_blocks():
            square.T[block, block.start :] = self.kernel.evaluate_pairs(pairs)
        return square

    def _iterate_blocks(self) -> Iterator[tuple[slice, Grid]]:
        """Yield consecutive rows, and their pairs with the points from the first of them on."""
        for start in range(0, self.size, _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            yield block, Grid(self.points[block], self.points[start:])

    def differentiate_evidence(
        self, cotangents: EvidenceCotangents, is_required: Iterator[bool]
    ) -> list[Array]:
        # The nugget's dependence on the parameters is negligible, and is omitted.
        flags = [next(is_required) for _ in self.kernel.get_parameters()]
        if not any(flags):
            return []
        lower = cotangents.differentiate_covariance()
        if isinstance(self.kernel, MatrixKernel):
            return [lapack.mirror_lower_triangle(lower)]
        # Each pair below the diagonal also stands for its transpose.
        if self.solver.triangle is not None:
            packed = dtrttp(lower, uplo="L")[0]
            packed[self.solver.diagonal_positions] /= 2
            return [
                2 * x
                for x in self.kernel.differentiate_pairs(self.solver.triangle, packed, iter(flags))
            ]
        gradients = []
        for block, pairs in self._iterate_blocks():
            rows = lower.T[block, block.start :]
            weights = np.triu(rows) + np.triu(rows, 1)
            gradients.append(self.kernel.differentiate_pairs(pairs, weights, iter(flags)))
        return [np.sum(terms, axis=0) for terms in zip(*gradients, strict=True)]

    def build_matrix(self, noise: Array | float) -> Array:
        if self._covariance.ndim == 1:
            matrix = dtpttr(self.size, self._covariance, uplo="L")[0]
        else:
            matrix = self._covariance.copy(order="F")
        matrix.reshape(-1, order="F")[:: self.size + 1] += noise + self.nugget
        return matrix

    @cached_property
    def root(self) -> Array:
        try:
            return lapack.factorize_in_place(self.build_matrix(0.0))
        except np.linalg.LinAlgError:
            require_positive_semidefinite(self.kernel, self.solver.points)
            raise

    @property
    def variance(self) -> Array:
        return self.kernel.evaluate_pairs(self.solver.diagonal) + self.nugget + np.zeros(self.size)

    def multiply_root(self, weights: Array) -> Array:
        return lapack.multiply_triangular(self.root, weights)

    def multiply_root_transpose(self, vectors: Array) -> Array:
        return lapack.multiply_triangular(self.root, vectors, transpose=True)

    def factorize_covariance(self, values: Array, noise: Array) -> DenseFactorization:
        try:
            return DenseFactorization(self, self.build_matrix(noise), values, noise)
        except np.linalg.LinAlgError:
            require_positive_semidefinite(self.kernel, self.solver.points)
            raise

    def whiten_values(self, values: Array) -> Array:
        return lapack.solve_triangular(self.root, values)

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        return self.compute_conditional(self.root, weights, query, term, joint=False)

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        require_joint_memory(len(query.points))
        scale = self.get_term(term).compute_rounding_scale(query.diagonal)
        normals = rng.standard_normal((*weights.shape[:-1], len(query.points)))
        return draw_normal(
            *self.compute_conditional(self.root, weights, query, term, joint=True), scale, normals
        )

    def compute_conditional(
        self, lower: Array, whitened: Array, query: Query, term: TermIndex, joint: bool
    ) -> tuple[Array, Array]:
        """Predict from values `lower @ whitened` whose covariance has this Cholesky factor."""
        kernel = self.get_term(term)
        explained = lapack.solve_triangular(lower, self.compute_cross_covariance(query, kernel))
        mean = whitened @ explained.T
        nugget = self._compute_query_nugget(query, kernel)
        if joint:
            prior_covariance = kernel.evaluate_pairs(query.square) + np.diag(nugget)
            return mean, prior_covariance - explained @ explained.T
        reduction = np.einsum("ij,ij->i", explained, explained)
        variance = kernel.evaluate_pairs(query.diagonal) + nugget - reduction
        if (variance < 0).any():
            require_nonnegative_variance(kernel, self.solver.points, query.points, variance)
        return mean, np.maximum(variance, 0.0)

    def compute_cross_covariance(self, query: Query, kernel: Kernel) -> Array:
        cross = kernel.evaluate_pairs(query.cross)
        if not np.ndim(cross):
            cross = np.full((len(query.points), self.size), cross)
        # A new input that repeats a fitted one is the same latent value, nugget included.
        query_indices, fitted_indices = query.matches
        if len(query_indices):
            cross[query_indices, fitted_indices] += self._compute_query_nugget(query, kernel)[
                query_indices
            ]
        return cross

    def _compute_query_nugget(self, query: Query, kernel: Kernel) -> Array:
        nugget = kernel.compute_nugget(query.diagonal, self.solver.nugget)
        return nugget + np.zeros(len(query.points))


class CholeskyFactorization(Factorization):
    """The Cholesky factor of `matrix`, which holds K + S and is overwritten."""

    _solve_count = 0

    def __init__(
        self, operator: CovarianceOperator, matrix: Array, values: Array, noise: Array
    ) -> None:
        self.operator = operator
        self.values = values
        self.noise = noise
        self.lower = lapack.factorize_in_place(matrix)
        self.whitened = lapack.solve_triangular(self.lower, values)
        self.log_evidence = float(
            -0.5 * (self.whitened @ self.whitened + len(values) * LOG_2PI)
            - np.log(self.lower.diagonal()).sum()
        )

    def solve(self, vectors: Array) -> Array:
        self._solve_count += len(vectors) if vectors.ndim > 1 else 0
        if self._solve_count > 2 * len(self.lower):
            # Products are twice as fast as triangular solves, which by now amortizes the inverse.
            return lapack.multiply_triangular(
                self._inverse, lapack.multiply_triangular(self._inverse, vectors), True
            )
        return lapack.solve_triangular(
            self.lower, lapack.solve_triangular(self.lower, vectors), transpose=True
        )

    @cached_property
    def _inverse(self) -> Array:
        return lapack.invert_triangular(self.lower)

    def compute_inverse_diagonal(self) -> Array:
        return np.einsum("ij,ij->j", self._inverse, self._inverse)

    def compute_inverse(self) -> Array:
        return lapack.compute_triangular_gram(self._inverse)

    def compute_gram(self, vectors: Array) -> Array:
        whitened = lapack.solve_triangular(self.lower, vectors)
        return whitened @ whitened.T


class DenseFactorization(CholeskyFactorization, KernelFactorization):
    """The posterior under one kernel, from a Cholesky factor."""

    operator: DenseOperator

    def compute_covariance(self, pairs: Pairs) -> Array:
        kernel = self.operator.kernel
        fitted = self.operator.solver.points
        return kernel.evaluate_pairs(pairs) - pairs.compute_inner_products(
            lambda points: lapack.solve_triangular(
                self.lower, self.operator.compute_cross_covariance(Query(points, fitted), kernel)
            )
        )

    def predict_marginals(self, query: Query, term: TermIndex = None) -> tuple[Array, Array]:
        mean, variance = self.operator.compute_conditional(
            self.lower, self.whitened, query, term, joint=False
        )
        if term is None:
            # The subtraction rounds at the prior's scale; the noise is an exact upper bound.
            query_indices, fitted_indices = query.matches
            variance[query_indices] = np.minimum(
                variance[query_indices], self.noise[fitted_indices]
            )
        return mean, variance
