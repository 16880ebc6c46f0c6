"""Sites that observe only the differences between the functions of a cell, as a softmax does.

The sites of a cell observe g = f + u, where the shift u is common to its functions and has a flat
prior. With d = 1 / noise, integrating u out leaves the precision W = diag(d) − ddᵀ / Σd on f, which
is the form of a softmax's Hessian. So the sites stay diagonal, and no class is a reference.

`solve` applies A⁻¹ = (K + W⁻¹)⁻¹. `compute_cavity` and `multiply_site_covariance` describe g, on
which expectation propagation works. Every other method describes f.
"""

from abc import abstractmethod
from functools import cached_property

import numpy as np
from scipy.linalg import blas

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.feature_maps import join_scales
from gpppl.solvers import lapack
from gpppl.solvers.base import CovarianceOperator, Factorization
from gpppl.solvers.design import Design
from gpppl.solvers.stacked import (
    StackedFactorization,
    StackedOperator,
    StackedSolver,
    build_diagonal_matrices,
    split_functions,
)
from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.solvers.weights import WeightOperator
from gpppl.utils.types import Array, Rng

_MAX_DENSE_CELLS = 3000
"""A solver whose cost is linear in the cells is not made cubic beyond this."""
_MAX_CAVITY_VARIANCE = 1e4
"""In squared log odds. The site that alone determines a cell's shift has an unbounded cavity."""


class ContrastSolver(StackedSolver):
    """A `StackedSolver` whose sites have a common shift in each cell."""

    display_name = "stacked contrasts"
    _cache: tuple[list[Design], Array, Array] | None = None

    @property
    def uses_weight_space(self) -> bool:
        """Whether one factorization over all the weights is cheaper than those over the cells."""
        return self.is_finite_basis and self.feature_count < 2 * self.cell_count

    @property
    def is_affordable(self) -> bool:
        """Whether coupling the functions keeps the order of their solvers' cost."""
        is_dense = self.has_cubic_cost or self.cell_count <= _MAX_DENSE_CELLS
        return self.uses_weight_space or is_dense

    def build_operator(self, kernels: list[Kernel]) -> StackedOperator:
        return ContrastOperator(self.build_function_operators(kernels), self)

    @property
    def flops(self) -> float:
        if self.uses_weight_space:
            return super().flops + self.feature_count**3 / 3
        return super().flops + (2 * len(self.solvers) + 1) * self.cell_count**3 / 3

    @property
    def nbytes(self) -> int:
        if self.uses_weight_space:
            return super().nbytes + 32 * self.feature_count**2
        return super().nbytes + 8 * (len(self.solvers) + 2) * self.cell_count**2

    def compute_gram(self, designs: list[Design], precisions: Array) -> Array:
        """Return DᵀWD for the block-diagonal design D. `precisions` has a row per function."""
        entry = self._cache
        if entry is None or entry[0] != designs or not np.array_equal(entry[1], precisions):
            shares = precisions / precisions.sum(axis=0)
            ends = np.cumsum([design.matrix.shape[1] for design in designs])
            slices = [
                slice(end - x.matrix.shape[1], end) for x, end in zip(designs, ends, strict=True)
            ]
            gram = np.empty((ends[-1], ends[-1]))
            for first, rows in enumerate(slices):
                for second, columns in enumerate(slices[: first + 1]):
                    weights = precisions[first] * ((first == second) - shares[second])
                    block = designs[first].matrix.T @ (weights[:, None] * designs[second].matrix)
                    gram[rows, columns] = block
                    gram[columns, rows] = block.T
            entry = self._cache = designs, precisions, gram
        return entry[2]


class ContrastOperator(StackedOperator):
    """The same prior as `StackedOperator`."""

    def __init__(self, functions: list[CovarianceOperator], solver: ContrastSolver) -> None:
        super().__init__(functions)
        self.solver = solver

    def factorize_covariance(self, values: Array, noise: Array) -> StackedFactorization:
        if self.solver.uses_weight_space:
            return WeightContrastFactorization(self, values, noise)
        return DenseContrastFactorization(self, values, noise)


class ContrastFactorization(StackedFactorization):
    """The algebra of W, which is common to both factorizations."""

    operator: ContrastOperator

    def __init__(self, operator: ContrastOperator, values: Array, noise: Array) -> None:
        self.operator = operator
        self.values = values
        self.noise = noise
        self._function_count = len(operator.functions)
        self._precisions = 1 / noise.reshape(self._function_count, -1)
        totals = self._precisions.sum(axis=0)
        self._shares = self._precisions / totals
        self._log_normalizer = -0.5 * float(
            np.log(noise).sum() + np.log(totals).sum() + (len(noise) - len(totals)) * LOG_2PI
        )

    def _reshape_cells(self, vectors: Array) -> Array:
        return vectors.reshape(*vectors.shape[:-1], *self._precisions.shape)

    def _center_cells(self, vectors: Array) -> Array:
        """Subtract each cell's precision-weighted mean. W = diag(d) times this."""
        cells = self._reshape_cells(vectors)
        return (cells - (cells * self._shares).sum(axis=-2, keepdims=True)).reshape(vectors.shape)

    def compute_site_log_density(self, f: Array) -> Array:
        squares = self._center_cells(f - self.values) ** 2 @ self._precisions.ravel()
        return self._log_normalizer - 0.5 * squares

    def compute_site_gradient(self, f: Array) -> Array:
        return self._center_cells(self.values - f) / self.noise

    def compute_cell_precisions(self) -> Array:
        outer = self._precisions.T[:, :, None] * self._shares.T[:, None, :]
        return build_diagonal_matrices(self._precisions, self._function_count) - outer

    def compute_cavity(self) -> tuple[Array, Array]:
        predictive = 1 / np.maximum(self.inverse_diagonal, 1e-300)
        variance = np.clip(predictive - self.noise, 0.0, _MAX_CAVITY_VARIANCE)
        # This mean keeps the marginal mean of g exact, also where the variance is clipped.
        return self.values - self.alpha * (variance + self.noise), variance

    def multiply_site_covariance(self, vectors: Array) -> Array:
        return Factorization.multiply_posterior_covariance(self, vectors)[0]

    @cached_property
    def mean(self) -> Array:
        return self.operator.multiply_root(self.mean_weights)

    @cached_property
    def variance(self) -> Array:
        return self.compute_cell_covariances().diagonal(axis1=1, axis2=2).T.ravel()

    @abstractmethod
    def compute_cell_covariances(self) -> Array: ...

    @abstractmethod
    def solve_function(self, index: int, vectors: Array) -> Array:
        """Multiply by one function's diagonal block of A⁻¹."""

    def invert_function(self, index: int) -> Array:
        """Return that block, in the lower triangle of a new array in Fortran order."""
        return np.asfortranarray(self.solve_function(index, np.eye(self._precisions.shape[1])).T)

    @property
    def functions(self) -> list[Factorization]:  # type: ignore[override]
        return [_FunctionView(self, index) for index in range(self._function_count)]


class _FunctionView(Factorization):
    """One function's part of α, and its diagonal block of A⁻¹."""

    def __init__(self, parent: ContrastFactorization, index: int) -> None:
        self.operator = parent.operator.functions[index]
        self.alpha = split_functions(parent.alpha, len(parent.operator.functions))[index]
        self._parent = parent
        self._index = index

    def solve(self, vectors: Array) -> Array:
        return self._parent.solve_function(self._index, vectors)

    def compute_inverse(self) -> Array:
        return self._parent.invert_function(self._index)

    def compute_inverse_diagonal(self) -> Array:
        return self.compute_inverse().diagonal()


class DenseContrastFactorization(ContrastFactorization):
    """With Eⱼ = (Kⱼ + Sⱼ)⁻¹, the shifts have the posterior precision M = ΣEⱼ, which is factorized.

    Given the shifts, the functions are independent.
    """

    def __init__(self, operator: ContrastOperator, values: Array, noise: Array) -> None:
        super().__init__(operator, values, noise)
        functions = operator.factorize_functions(values, noise)
        self._inverses = [function.compute_inverse() for function in functions]
        precision = self._inverses[0] + self._inverses[1]
        for inverse in self._inverses[2:]:
            precision += inverse
        self.lower = lapack.factorize_in_place(precision)
        total = self._reshape_cells(self._multiply_inverses(values)).sum(axis=0)
        whitened = lapack.solve_triangular(self.lower, total)
        self.log_evidence = float(
            sum(function.log_evidence for function in functions)
            + 0.5 * (whitened @ whitened + len(total) * LOG_2PI)
            - np.log(self.lower.diagonal()).sum()
        )

    def _multiply_inverse(self, index: int, vectors: Array) -> Array:
        if vectors.ndim == 1:
            return blas.dsymv(1.0, self._inverses[index], vectors, lower=1)
        return blas.dsymm(1.0, self._inverses[index], vectors.T, lower=1).T

    def _multiply_inverses(self, vectors: Array) -> Array:
        parts = enumerate(split_functions(vectors, self._function_count))
        return np.concatenate([self._multiply_inverse(*pair) for pair in parts], axis=-1)

    def _solve_precision(self, vectors: Array) -> Array:
        whitened = lapack.solve_triangular(self.lower, vectors)
        return lapack.solve_triangular(self.lower, whitened, transpose=True)

    def _compute_shifts(self, vectors: Array) -> Array:
        """Return M⁻¹ times each cell's sum, repeated for each function."""
        shifts = self._solve_precision(self._reshape_cells(vectors).sum(axis=-2))
        return np.concatenate([shifts] * self._function_count, axis=-1)

    def solve(self, vectors: Array) -> Array:
        solved = self._multiply_inverses(vectors)
        return solved - self._multiply_inverses(self._compute_shifts(solved))

    def solve_function(self, index: int, vectors: Array) -> Array:
        solved = self._multiply_inverse(index, vectors)
        return solved - self._multiply_inverse(index, self._solve_precision(solved))

    def _whiten_inverse(self, index: int) -> Array:
        """Return (L⁻¹Eⱼ)ᵀ for the Cholesky factor L of M."""
        inverse = lapack.mirror_lower_triangle(self._inverses[index])
        return lapack.multiply_triangular(self._inverse_lower, inverse)

    @cached_property
    def _inverse_lower(self) -> Array:
        return lapack.invert_triangular(self.lower)

    def invert_function(self, index: int) -> Array:
        inverse = self._inverses[index].copy(order="F")
        return blas.dsyrk(
            -1.0, self._whiten_inverse(index).T, 1.0, inverse, trans=1, lower=1, overwrite_c=1
        )

    def compute_inverse_diagonal(self) -> Array:
        whitened = map(self._whiten_inverse, range(self._function_count))
        pairs = zip(self._inverses, whitened, strict=True)
        return np.concatenate([inverse.diagonal() - np.vecdot(x, x) for inverse, x in pairs])

    def compute_cell_covariances(self) -> Array:
        diagonal = np.concatenate([inverse.diagonal() for inverse in self._inverses])
        given_shifts = np.maximum(self.noise * (1 - self.noise * diagonal), 0.0)
        # The mean of function j changes with the shifts by (I − SⱼEⱼ).
        loadings = np.stack(
            [
                self._inverse_lower.T - noise[:, None] * self._whiten_inverse(index)
                for index, noise in enumerate(split_functions(self.noise, self._function_count))
            ],
            axis=1,
        )
        return build_diagonal_matrices(given_shifts, self._function_count) + loadings @ loadings.mT

    def multiply_posterior_covariance(self, vectors: Array) -> tuple[Array, Array]:
        scaled = self.noise * vectors
        solved = self._multiply_inverses(scaled)
        shifts = self._compute_shifts(vectors - solved)
        solved += self._multiply_inverses(shifts)
        return scaled + shifts - self.noise * solved, solved

    def transform_standard_normals(self, normals: Array) -> tuple[Array, Array]:
        weights, _, alpha = self._solve_perturbed(normals)
        weights = weights + self.operator.multiply_root_transpose(alpha)
        return weights, self.operator.multiply_root(weights)

    def draw_standard_normals(self, weights: Array, f: Array, rng: Rng) -> Array:
        fresh = rng.standard_normal(self.normal_count)
        alpha = self._solve_perturbed(fresh)[2]
        # No draw depends on the errors' common shift in a cell, so that is the fresh one.
        fresh_errors = self._noise_sd * fresh[self.operator.size :]
        errors = self.values - f - self.noise * alpha
        errors = fresh_errors + self._center_cells(errors - fresh_errors)
        prior_weights = weights - self.operator.multiply_root_transpose(alpha)
        return np.concatenate([prior_weights, errors / self._noise_sd])


class WeightContrastFactorization(ContrastFactorization):
    """The Cholesky factor of I + ΦᵀWΦ, the posterior precision of all the functions' weights."""

    def __init__(self, operator: ContrastOperator, values: Array, noise: Array) -> None:
        super().__init__(operator, values, noise)
        self._features = [function.require_features() for function in operator.functions]
        gram = operator.solver.compute_gram([x.design for x in self._features], self._precisions)
        scales = join_scales([(x.scales, x.size) for x in self._features])
        precision = WeightOperator(Design(gram[:0]), scales, []).scale_gram(gram)
        precision.reshape(-1, order="F")[:: len(precision) + 1] += 1.0
        self.lower = lapack.factorize_in_place(precision)
        zeros = np.zeros(len(values))
        projected = operator.multiply_root_transpose(self.compute_site_gradient(zeros))
        self.whitened = lapack.solve_triangular(self.lower, projected)
        self.log_evidence = float(
            self.compute_site_log_density(zeros)
            + 0.5 * self.whitened @ self.whitened
            - np.log(self.lower.diagonal()).sum()
        )

    def _multiply_precision(self, vectors: Array) -> Array:
        return self._center_cells(vectors) / self.noise

    def multiply_posterior_covariance(self, vectors: Array) -> tuple[Array, Array]:
        whitened = lapack.solve_triangular(
            self.lower, self.operator.multiply_root_transpose(vectors)
        )
        weights = lapack.solve_triangular(self.lower, whitened, transpose=True)
        product = self.operator.multiply_root(weights)
        return product, vectors - self._multiply_precision(product)

    def solve(self, vectors: Array) -> Array:
        return self.multiply_posterior_covariance(self._multiply_precision(vectors))[1]

    def solve_function(self, index: int, vectors: Array) -> Array:
        embedded = np.zeros((*vectors.shape[:-1], len(self.values)))
        split_functions(embedded, self._function_count)[index][...] = vectors
        return split_functions(self.solve(embedded), self._function_count)[index]

    def compute_cell_covariances(self) -> Array:
        covariance = lapack.mirror_lower_triangle(lapack.invert_factorized(self.lower))
        rows = [features.get_feature_rows(slice(None)) for features in self._features]
        ends = np.cumsum([features.size for features in self._features])[:-1]
        result = np.empty((len(rows[0]), len(rows), len(rows)))
        for first, blocks in enumerate(np.split(covariance, ends)):
            for second, block in enumerate(np.split(blocks, ends, axis=1)[: first + 1]):
                entries = np.vecdot(rows[first] @ block, rows[second])
                result[:, first, second] = result[:, second, first] = entries
        return result

    def compute_inverse_diagonal(self) -> Array:
        precisions = self.compute_cell_precisions()
        inverses = precisions - precisions @ self.compute_cell_covariances() @ precisions
        return inverses.diagonal(axis1=1, axis2=2).T.ravel()

    @cached_property
    def mean_weights(self) -> Array:
        return lapack.solve_triangular(self.lower, self.whitened, transpose=True)

    @property
    def normal_count(self) -> int:
        return self.operator.size

    def transform_standard_normals(self, normals: Array) -> tuple[Array, Array]:
        weights = lapack.solve_triangular(self.lower, self.whitened + normals, transpose=True)
        return weights, self.operator.multiply_root(weights)

    def draw_standard_normals(self, weights: Array, f: Array, rng: Rng) -> Array:
        return lapack.multiply_triangular(self.lower, weights, transpose=True) - self.whitened
