"""The solver for K = K₁ ⊗ … ⊗ K_D on a full grid, from each factor's eigendecomposition.

That requires the same noise variance at every point. With any other noise it factorizes K densely.
"""

from collections.abc import Sequence
from functools import cached_property, reduce
from math import prod

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.pairs import Pairs
from gpppl.solvers.base import KernelFactorization, KernelOperator, KernelSolver, Query, TermIndex
from gpppl.solvers.dense import CholeskyFactorization
from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.utils.memory import require_memory
from gpppl.utils.types import Array, Rng, Tensor, Value

_NO_INPUTS = "A Kronecker product of matrices has no values at new inputs."


def multiply_kronecker(matrices: Sequence[Array], vectors: Array) -> Array:
    """Multiply each vector along the last axis by the Kronecker product of `matrices`."""
    result = vectors.reshape(-1, vectors.shape[-1])
    count = len(result)
    for matrix in matrices:
        # Each step moves the axis that it has transformed to the end.
        result = result.reshape(count, matrix.shape[1], -1).mT @ matrix.T
    return result.reshape(*vectors.shape[:-1], -1)


class KroneckerKernel(Kernel):
    """The Kronecker product of `factor_count` given matrices, on points that are row indices.

    With `has_roots`, each factor is RRᵀ for the given R, which need not be square.
    """

    is_builtin = True

    def __init__(self, factor_count: int, has_roots: bool) -> None:
        self.has_roots = has_roots
        self.parameter_names = tuple(f"factor_{index}" for index in range(factor_count))

    def compute_factors(self) -> list[Array]:
        """Return the covariance matrix along each axis."""
        return [x @ x.T if self.has_roots else x for x in self.get_parameters()]

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        factors = self.compute_factors()
        shape = [len(factor) for factor in factors]

        def compute_matrix(left: Array, right: Array) -> Array:
            rows, columns = (np.unravel_index(x[:, 0].astype(int), shape) for x in (left, right))
            indices = zip(factors, rows, columns, strict=True)
            return reduce(np.multiply, (factor[i[:, None], j] for factor, i, j in indices))

        return pairs.evaluate_matrix_function(compute_matrix)

    def compute_rounding_scale(self, pairs: Pairs) -> Value:
        # No nugget is added: the model's matrices include any jitter.
        return 0.0


class KroneckerSolver(KernelSolver):
    """The solver for a `KroneckerKernel` whose matrices have these `shapes`."""

    display_name = "Kronecker"

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self.shapes = shapes
        self.points = np.arange(prod(shape[0] for shape in shapes), dtype=float)[:, None]

    def build_operator(self, kernel: Kernel) -> KroneckerOperator:
        assert isinstance(kernel, KroneckerKernel)
        return KroneckerOperator(self, kernel)

    @property
    def weight_count(self) -> int:
        return prod(shape[1] for shape in self.shapes)

    @property
    def flops(self) -> float:
        return sum(30.0 * size**3 + 10 * size * len(self.points) for size, _ in self.shapes)

    @property
    def nbytes(self) -> int:
        return 32 * (len(self.points) + self.weight_count + sum(max(x) ** 2 for x in self.shapes))


class KroneckerOperator(KernelOperator):
    """A prior whose Φ is the Kronecker product of a square root of each factor."""

    def __init__(self, solver: KroneckerSolver, kernel: KroneckerKernel) -> None:
        self.kernel = kernel
        self.points = solver.points
        self.size = solver.weight_count
        self.factors = kernel.compute_factors()
        self._has_roots = kernel.has_roots
        if not all(np.isfinite(factor).all() for factor in self.factors):
            raise np.linalg.LinAlgError("A Kronecker factor is not finite.")

    @cached_property
    def roots(self) -> list[Array]:
        """A square root of each factor. `MarginalKron` allows singular ones."""
        if self._has_roots:
            return self.kernel.get_parameters()
        pairs = map(np.linalg.eigh, self.factors)
        return [vectors * np.sqrt(np.maximum(values, 0.0)) for values, vectors in pairs]

    @property
    def variance(self) -> Array:
        return reduce(np.multiply.outer, map(np.diagonal, self.factors)).ravel()

    def multiply_root(self, weights: Array) -> Array:
        return multiply_kronecker(self.roots, weights)

    def multiply_root_transpose(self, vectors: Array) -> Array:
        return multiply_kronecker([root.T for root in self.roots], vectors)

    def whiten_values(self, values: Array) -> Array:
        return multiply_kronecker([np.linalg.pinv(root) for root in self.roots], values)

    def build_matrix(self, noise: Array | float) -> Array:
        count = len(self.points)
        require_memory(
            24 * count**2,
            f"A Kronecker GP on {count:,} points with unequal noise variances",
            "Use a smaller grid.",
        )
        matrix = np.ones((1, 1))
        for factor in self.factors:
            matrix = np.asfortranarray(np.kron(matrix, factor), dtype=float)
        matrix[np.diag_indices(count)] += noise
        return matrix

    def factorize_covariance(self, values: Array, noise: Array) -> KernelFactorization:
        if noise.min() == noise.max():
            return KroneckerFactorization(self, values, noise)
        return _DenseKroneckerFactorization(self, self.build_matrix(noise), values, noise)

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        raise TypeError(_NO_INPUTS)

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        raise TypeError(_NO_INPUTS)


class _GridFactorization(KernelFactorization):
    def predict_marginals(self, query: Query, term: TermIndex = None) -> tuple[Array, Array]:
        raise TypeError(_NO_INPUTS)

    def compute_covariance(self, pairs: Pairs) -> Array:
        raise TypeError(_NO_INPUTS)


class _DenseKroneckerFactorization(CholeskyFactorization, _GridFactorization):
    pass


class KroneckerFactorization(_GridFactorization):
    """K + σ²I = Q (Λ + σ²I) Qᵀ, where Q and Λ are Kronecker products."""

    def __init__(self, operator: KroneckerOperator, values: Array, noise: Array) -> None:
        self.operator = operator
        self.values = values
        self.noise = noise
        eigenvalues, self._vectors = zip(*map(np.linalg.eigh, operator.factors), strict=True)
        self._eigenvalues = reduce(np.multiply.outer, eigenvalues).ravel() + noise[0]
        if not self._eigenvalues.min() > 0:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        squares = self._rotate_vectors(values) ** 2 @ (1 / self._eigenvalues)
        self.log_evidence = float(-0.5 * (squares + (np.log(self._eigenvalues) + LOG_2PI).sum()))

    def _rotate_vectors(self, vectors: Array) -> Array:
        return multiply_kronecker([matrix.T for matrix in self._vectors], vectors)

    def solve(self, vectors: Array) -> Array:
        return multiply_kronecker(self._vectors, self._rotate_vectors(vectors) / self._eigenvalues)

    def compute_inverse_diagonal(self) -> Array:
        return multiply_kronecker([matrix**2 for matrix in self._vectors], 1 / self._eigenvalues)
