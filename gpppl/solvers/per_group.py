"""Solvers for one term whose groups are independent draws from the same kernel.

Their operators' `kernel` is the covariance within a group. They serve as summands of a
`GroupedSumSolver`, which does the factorization.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from gpppl.kernels.algebra import NUGGET, Kernel
from gpppl.kernels.approximations import get_exact_kernel, has_residual_variance
from gpppl.kernels.pairs import Diagonal
from gpppl.kernels.random_functions import SamplePath, draw_prior_function
from gpppl.kernels.validity import require_positive_semidefinite
from gpppl.solvers.base import (
    EvidenceCotangents,
    KernelFactorization,
    KernelOperator,
    KernelSolver,
    Query,
    TermIndex,
)
from gpppl.solvers.block_diagonal import BlockCholesky, multiply_row_pairs
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.grouping import BYTES_PER_PAIR, Grouping
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.solvers.weights import BasisSolver
from gpppl.utils.types import Array, IntArray, Rng


class PerGroupSolver(KernelSolver):
    """The solver of a covariance that is zero between the groups of `grouping`."""

    supports_gradient = True

    def __init__(self, grouping: Grouping) -> None:
        self.grouping = grouping
        self.points = grouping.points
        self.group_layout = grouping.layout


class PerGroupOperator(KernelOperator):
    """A prior whose groups are independent, with the covariance `kernel` within each."""

    grouping: Grouping

    def build_matrix(self, noise: Array | float) -> Array:
        triangle = self.grouping.layout.build_triangle(self.compute_block_entries())
        matrix = triangle.toarray(order="F")
        matrix[np.diag_indices(len(matrix))] += noise
        return matrix

    def factorize_covariance(self, values: Array, noise: Array) -> KernelFactorization:
        raise TypeError(f"{type(self).__name__} is factorized as a summand of a grouped sum.")


class BlockSolver(PerGroupSolver):
    """Any kernel within each group: a Cholesky factor per group."""

    display_name = "block diagonal"

    def __init__(self, grouping: Grouping, nugget: float = NUGGET) -> None:
        super().__init__(grouping)
        self.nugget = nugget
        self.diagonal = Diagonal(self.points)

    def build_operator(self, kernel: Kernel) -> BlockOperator:
        return BlockOperator(self, kernel)

    @property
    def flops(self) -> float:
        return self.grouping.layout.flops

    @property
    def nbytes(self) -> int:
        return BYTES_PER_PAIR * self.grouping.layout.pair_count


class BlockOperator(PerGroupOperator):
    """A prior whose Φ is the block-diagonal Cholesky factor of K."""

    def __init__(self, solver: BlockSolver, kernel: Kernel) -> None:
        self.grouping = solver.grouping
        self.kernel = kernel
        self.points = solver.points
        self.size = len(solver.points)
        self.nugget = kernel.compute_nugget(solver.diagonal, solver.nugget)

    @cached_property
    def _entries(self) -> Array:
        pairs = self.grouping.pairs
        entries = self.kernel.evaluate_pairs(pairs) + np.zeros(pairs.shape)
        entries[self.grouping.layout.diagonal] += self.nugget
        return entries

    def compute_block_entries(self) -> Array:
        return self._entries

    @cached_property
    def root(self) -> BlockCholesky:
        layout = self.grouping.layout
        try:
            return BlockCholesky(layout, self._entries.copy())
        except np.linalg.LinAlgError:
            if self.kernel.is_user_defined:
                for indices in np.split(layout.order, layout.starts[1:-1]):
                    require_positive_semidefinite(self.kernel, self.points[indices])
            raise

    @property
    def variance(self) -> Array:
        return self._entries[self.grouping.layout.diagonal]

    def multiply_root(self, weights: Array) -> Array:
        return self.root.multiply(weights)

    def multiply_root_transpose(self, vectors: Array) -> Array:
        return self.root.multiply(vectors, transpose=True)

    def whiten_values(self, values: Array) -> Array:
        return self.root.solve(values)

    def differentiate_evidence(
        self, cotangents: EvidenceCotangents, is_required: Iterator[bool]
    ) -> list[Array]:
        # The nugget's dependence on the parameters is negligible, and is omitted.
        flags = [next(is_required) for _ in self.kernel.get_parameters()]
        if not any(flags):
            return []
        layout = self.grouping.layout
        if (entries := cotangents.differentiate_block_entries()) is None:
            lower = cotangents.differentiate_covariance()
            entries = lower[layout.rows, layout.columns] * layout.multiplicities
        return self.kernel.differentiate_pairs(self.grouping.pairs, entries, iter(flags))

    def _whiten_cross_covariance(self, query: Query) -> sparse.csr_array:
        cross = self.grouping.compute_cross_covariance(self.kernel, query)
        return self.root.whiten_sparse_rows(cross)

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        explained = self._whiten_cross_covariance(query)
        variance = self.kernel.evaluate_pairs(query.diagonal) - explained.power(2).sum(axis=1)
        return (explained @ weights.T).T, np.maximum(variance, 0.0)

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        grouping = self.grouping.group_query(query)
        explained = self._whiten_cross_covariance(query)
        products = explained @ explained.T
        products.sort_indices()
        reduction = products[grouping.layout.rows, grouping.layout.columns]
        mean = (explained @ weights.T).T
        return mean + grouping.draw_residuals(self.kernel, reduction, mean.shape, rng)

    def draw_function(self, weights: Array, rng: Rng) -> SamplePath:
        values = self.multiply_root(weights)
        kernel = self.kernel
        points = self.points
        layout = self.grouping.layout

        def draw_group(group: int, generator: Rng) -> SamplePath:
            if group < 0:
                return draw_prior_function(kernel, points[0], generator)
            indices = layout.order[layout.starts[group] : layout.starts[group + 1]]
            operator = DenseSolver(points[indices]).build_operator(kernel)
            return operator.draw_interpolant(values[indices], generator)

        return self.grouping.join_functions(draw_group, rng)


class GroupBasisSolver(PerGroupSolver):
    """A finite basis of `function_count` functions, with separate weights for each group.

    `slots`, of shape (group_count, function_count), has each weight's index in ω, or −1 where a
    group lacks that function. By default the weights are ordered by group.
    """

    display_name = "weight space by group"

    def __init__(
        self,
        grouping: Grouping,
        function_count: int,
        slots: IntArray | None = None,
        weight_count: int | None = None,
    ) -> None:
        super().__init__(grouping)
        self.basis_solver = BasisSolver(self.points, function_count)
        group_count = len(grouping.layout.sizes)
        self._weight_count = weight_count or group_count * function_count
        if slots is None:
            slots = np.arange(self._weight_count).reshape(group_count, function_count)
        self.slots = slots
        self.point_slots = np.maximum(slots[grouping.layout.labels], 0)
        """For each point, the indices in ω of its weights. An absent function must be zero."""

    def build_operator(self, kernel: Kernel) -> GroupBasisOperator:
        return GroupBasisOperator(self, kernel)

    @property
    def weight_count(self) -> int:
        return self._weight_count

    @property
    def flops(self) -> float:
        return 20.0 * self.point_slots.size

    @property
    def nbytes(self) -> int:
        return 32 * self.point_slots.size


class _GroupFeatureCotangents(EvidenceCotangents):
    """The derivatives for the features within the groups, from those for the whole term."""

    def __init__(self, operator: GroupBasisOperator, cotangents: EvidenceCotangents) -> None:
        self.operator = operator
        self.cotangents = cotangents

    def differentiate_covariance(self) -> Array:
        raise TypeError("A finite basis is differentiated through its features.")

    def differentiate_features(self, features: Array) -> Array:
        operator = self.operator
        layout = operator.grouping.layout
        if (entries := self.cotangents.differentiate_block_entries()) is not None:
            return 2 * layout.multiply_symmetric(entries / layout.multiplicities, features)
        all_features = self.cotangents.differentiate_features(operator.root.toarray())
        return np.take_along_axis(all_features, operator.solver.point_slots, axis=1)


class GroupBasisOperator(PerGroupOperator):
    """A prior whose Φ has each point's features in the columns of its group's weights."""

    def __init__(self, solver: GroupBasisSolver, kernel: Kernel) -> None:
        self.solver = solver
        self.grouping = solver.grouping
        self.kernel = kernel
        self.points = solver.points
        self.size = solver.weight_count
        self.within = solver.basis_solver.build_operator(kernel)
        """The basis as if all points were in one group."""
        self.features = self.within.get_feature_rows(slice(None))

    @cached_property
    def root(self) -> sparse.csr_array:
        slots = self.solver.point_slots
        row_starts = np.arange(len(slots) + 1) * slots.shape[1]
        entries = self.features.ravel(), slots.ravel(), row_starts
        return sparse.csr_array(entries, shape=(len(slots), self.size))

    def compute_block_entries(self) -> Array:
        layout = self.grouping.layout
        return multiply_row_pairs(self.features, self.features, layout.rows, layout.columns)

    @property
    def variance(self) -> Array:
        return np.einsum("ij,ij->i", self.features, self.features)

    def multiply_root(self, weights: Array) -> Array:
        if weights.ndim > 1:
            return (self.root @ weights.T).T
        return np.einsum("ij,ij->i", self.features, weights[self.solver.point_slots])

    def multiply_root_transpose(self, vectors: Array) -> Array:
        if vectors.ndim > 1:
            return vectors @ self.root
        products = (self.features * vectors[:, None]).ravel()
        return np.asarray(np.bincount(self.solver.point_slots.ravel(), products, self.size), float)

    def whiten_values(self, values: Array) -> Array:
        raise TypeError("The values at the points do not determine a finite basis's weights.")

    def differentiate_evidence(
        self, cotangents: EvidenceCotangents, is_required: Iterator[bool]
    ) -> list[Array]:
        feature_cotangents = _GroupFeatureCotangents(self, cotangents)
        return self.within.differentiate_evidence(feature_cotangents, is_required)

    def _find_groups(self, query: Query) -> IntArray:
        return query.get_or_compute(self.grouping, lambda: self.grouping.find_groups(query.points))

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        groups = self._find_groups(query)
        features, residual = self.within.compute_features(query, None)
        products = np.einsum("...ij,ij->...i", weights[..., self.solver.slots[groups]], features)
        variance = np.einsum("ij,ij->i", features, features)
        return np.where(groups >= 0, products, 0.0), np.where(groups >= 0, 0.0, variance) + residual

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        features = self.within.compute_features(query, None)[0]
        keys = UniqueInputs(self.grouping.select_keys(query.points))
        groups = self._find_groups(query)[keys.first]
        group_weights = weights[..., self.solver.slots[groups]]
        normals = rng.standard_normal(group_weights.shape)
        group_weights = np.where(groups[:, None] >= 0, group_weights, normals)
        values = np.einsum("...ij,ij->...i", group_weights[..., keys.index, :], features)
        if has_residual_variance(self.kernel):
            grouping = self.grouping.group_query(query)
            reduction = grouping.pairs.compute_inner_products(lambda _: features)
            exact = get_exact_kernel(self.kernel)
            values += grouping.draw_residuals(exact, reduction, values.shape, rng)
        return values

    def draw_function(self, weights: Array, rng: Rng) -> SamplePath:
        within = self.within
        group_weights = weights[self.solver.slots]

        def draw_group(group: int, generator: Rng) -> SamplePath:
            normals = generator.standard_normal(within.size)
            return within.draw_function(group_weights[group] if group >= 0 else normals, generator)

        return self.grouping.join_functions(draw_group, rng)
