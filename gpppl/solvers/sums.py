"""Sums of independent GPs, each indexed to the same sites."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.feature_maps import join_scales
from gpppl.solvers import lapack
from gpppl.solvers.base import (
    CovarianceOperator,
    Factorization,
    KernelOperator,
    KernelSolver,
    Solver,
)
from gpppl.solvers.dense import CholeskyFactorization
from gpppl.solvers.design import Design
from gpppl.solvers.unique_inputs import LOG_2PI, SiteIndex
from gpppl.solvers.weights import WeightOperator
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import (
    Array,
    BoolArray,
    IntArray,
)


class SumSolver(Solver[list[Kernel]]):
    """`indexes` give each site's point in each of `solvers`. Finite bases must come last."""

    display_name = "sum"

    def __init__(self, solvers: Sequence[KernelSolver], indexes: list[IntArray]) -> None:
        self.solvers = solvers
        self.points = np.stack(indexes, axis=1).astype(float)
        self.indexes = [
            SiteIndex(index, len(solver.points))
            for solver, index in zip(solvers, indexes, strict=True)
        ]
        self._full_rank_count = sum(not solver.is_finite_basis for solver in solvers)
        self.is_finite_basis = not self._full_rank_count
        self.caches_gram = self.is_finite_basis
        self.has_cubic_cost = self._full_rank_count > 1 or solvers[0].has_cubic_cost
        self.has_exact_posterior = self.has_cubic_cost or solvers[0].has_exact_posterior
        self.supports_gradient = all(solver.supports_gradient for solver in solvers)
        self.feature_count = sum(solver.feature_count for solver in solvers)
        self._cache: tuple[list[Design], Design] | None = None

    def build_operator(self, kernels: list[Kernel]) -> CovarianceOperator:
        parts = [
            solver.build_operator(kernel)
            for solver, kernel in zip(self.solvers, kernels, strict=True)
        ]
        count = self._full_rank_count
        base: CovarianceOperator | None = None
        if count == 1 and self.indexes[0].is_identity:
            base = parts[0]
        elif count:
            base = IndexedOperator(parts[:count], self.indexes[:count])
        if base is not None and count == len(parts):
            return base
        finite = [part.require_features() for part in parts[count:]]
        scales = join_scales([(part.scales, part.size) for part in finite])
        design = self._join_designs([part.design for part in finite])
        return WeightOperator(design, scales, parts, base)

    def _join_designs(self, designs: list[Design]) -> Design:
        indexes = self.indexes[self._full_rank_count :]
        if len(designs) == 1 and indexes[0].is_identity:
            return designs[0]
        entry = self._cache
        if entry is None or entry[0] != designs:
            pairs = zip(designs, indexes, strict=True)
            matrix = np.hstack([design.matrix[index.point_indices] for design, index in pairs])
            entry = self._cache = designs, Design(matrix)
        return entry[1]

    def exclude_points(self, is_excluded: BoolArray) -> SumSolver:
        first, *others = self.solvers
        if (
            not self.indexes[0].is_identity
            or (solver := first.exclude_points(is_excluded)) is first
        ):
            return self
        return SumSolver([solver, *others], [index.point_indices for index in self.indexes])

    def select_pilot(self) -> tuple[IntArray, SumSolver] | None:
        if self._full_rank_count != 1 or not self.indexes[0].is_identity:
            return None
        if (pilot := self.solvers[0].select_pilot()) is None:
            return None
        sites, solver = pilot
        indexes = [np.arange(len(sites)), *(x.point_indices[sites] for x in self.indexes[1:])]
        return sites, SumSolver([solver, *self.solvers[1:]], indexes)

    @property
    def weight_count(self) -> int:
        return sum(solver.weight_count for solver in self.solvers)

    @property
    def flops(self) -> float:
        count = len(self.points)
        dense_flops = count**3 / 3 * (self._full_rank_count > 1)
        woodbury_flops = count * self.feature_count**2 * (self._full_rank_count > 0)
        return dense_flops + woodbury_flops + sum(solver.flops for solver in self.solvers)

    @property
    def nbytes(self) -> int:
        count = len(self.points)
        dense_bytes = 24 * count**2 * (self._full_rank_count > 1)
        woodbury_bytes = 24 * count * self.feature_count * (self._full_rank_count > 0)
        return dense_bytes + woodbury_bytes + sum(solver.nbytes for solver in self.solvers)


class IndexedOperator(CovarianceOperator):
    """The sum of `operators`, each of which `indexes` maps from its points to the sites."""

    def __init__(self, operators: list[KernelOperator], indexes: list[SiteIndex]) -> None:
        self.operators = operators
        self.indexes = indexes
        self.size = sum(operator.size for operator in operators)
        self._pairs = list(zip(operators, indexes, strict=True))

    @property
    def parts(self) -> list[KernelOperator]:
        return self.operators

    @property
    def variance(self) -> Array:
        return np.sum([part.variance[index.point_indices] for part, index in self._pairs], axis=0)

    def multiply_root(self, weights: Array) -> Array:
        terms = zip(self._pairs, split_weights(self.operators, weights), strict=True)
        return np.sum(
            [part.multiply_root(w)[..., index.point_indices] for (part, index), w in terms], axis=0
        )

    def multiply_root_transpose(self, vectors: Array) -> Array:
        products = [
            part.multiply_root_transpose(index.sum_by_point(vectors)) for part, index in self._pairs
        ]
        return np.concatenate(products, axis=-1)

    def factorize_covariance(self, values: Array, noise: Array) -> Factorization:
        if len(self.operators) == 1:
            return MergedFactorization(self, values, noise)
        matrix = np.diag(noise).T
        for part, index in self._pairs:
            lower = part.build_matrix(0.0)
            if not index.is_identity:
                indices = index.point_indices
                lower = lapack.mirror_lower_triangle(lower)[indices][:, indices].T
            matrix += lower
        return CholeskyFactorization(self, matrix, values, noise)


def split_weights(parts: Sequence[CovarianceOperator], weights: Array) -> list[Array]:
    """Split the last axis of `weights` into one view for each of `parts`."""
    ends = accumulate((part.size for part in parts), initial=0)
    return [weights[..., start:end] for start, end in pairwise(ends)]


class MergedFactorization(Factorization):
    """Sites that share a point are averaged, so the cost is that of the points alone."""

    def __init__(self, operator: IndexedOperator, values: Array, noise: Array) -> None:
        self.operator = operator
        self.values = values
        self.noise = noise
        (self.index,) = operator.indexes
        merged, self.merged_noise = self.index.merge_observations(values, noise)
        self.inner = operator.operators[0].factorize_covariance(merged, self.merged_noise)
        within = (values - merged[self.index.point_indices]) ** 2 / noise + np.log(noise) + LOG_2PI
        between = np.log(self.merged_noise) + LOG_2PI
        self.log_evidence = self.inner.log_evidence + 0.5 * float(between.sum() - within.sum())

    def solve(self, vectors: Array) -> Array:
        merged = self.index.merge_observations(vectors, self.noise)[0]
        fitted = merged - self.merged_noise * self.inner.solve(merged)
        return (vectors - fitted[..., self.index.point_indices]) / self.noise

    def compute_inverse_diagonal(self) -> Array:
        return (1.0 - self.inner.variance[self.index.point_indices] / self.noise) / self.noise


class CompressedSolver(Solver[list[Kernel]]):
    """Reduce n observations to M sufficient statistics by QR.

    This requires a constant design matrix and the same noise variance in every row.
    """

    display_name = "compressed weight space"
    is_finite_basis = True

    def __init__(self, solver: SumSolver, design: Design, values: Array, counts: Array) -> None:
        """Each of `values` is the mean of `counts` rows."""
        self.solver = solver
        self.feature_count = design.matrix.shape[1]
        triangle = np.zeros((self.feature_count + 1,) * 2)
        for rows in iterate_chunks(len(values), 8 * self.feature_count + 4096):
            block = np.column_stack([design.matrix[rows], values[rows]])
            weighted = block * np.sqrt(counts[rows, None])
            triangle = np.linalg.qr(np.vstack([triangle, weighted]), mode="r")
        self.points = np.arange(self.feature_count, dtype=float)[:, None]
        self.values = triangle[:-1, -1].copy()
        self.residual_sum_of_squares = triangle[-1, -1] ** 2
        self._design = Design(triangle[:-1, :-1].copy())

    def build_operator(self, kernels: list[Kernel]) -> CovarianceOperator:
        uncompressed = self.solver.build_operator(kernels).require_features()
        return WeightOperator(self._design, uncompressed.scales, uncompressed.parts)

    @property
    def flops(self) -> float:
        return self.feature_count**3 / 3 + 50 * self.feature_count**2

    @property
    def nbytes(self) -> int:
        return 32 * self.feature_count**2
