"""A sum of GPs as a block-diagonal matrix plus an exact low-rank one: linear in the groups.

K + S = B + DRRᵀDᵀ. B holds the noise and the summands that are local to a block. For each shared
summand, D has a column per distinct input and R is its Cholesky factor, or D and R are the design
and the scales of its basis.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.solvers import lapack
from gpppl.solvers.base import (
    CovarianceOperator,
    EvidenceCotangents,
    Factorization,
    KernelOperator,
    KernelSolver,
)
from gpppl.solvers.block_diagonal import BlockCholesky, multiply_row_pairs
from gpppl.solvers.group_plan import GroupPlan, PartialIndex, Summand, plan_groups
from gpppl.solvers.sums import SumSolver, split_weights
from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.utils.types import Array, BoolArray, IntArray

_MIN_REPLACED_FLOPS = 1e7
"""A dense sum that is cheaper than this is not worth loading the compiled loops to avoid."""


def choose_sum_solver(solvers: Sequence[KernelSolver], indexes: list[IntArray]) -> SumSolver:
    """Return the cheapest solver for a sum. In `indexes`, −1 marks a site that a GP omits."""
    if any(index.min() < 0 for index in indexes):
        return GroupedSumSolver(solvers, indexes)
    has_groups = any(x.has_groups for x in solvers)
    if sum(not x.is_finite_basis for x in solvers) <= 1:
        return (GroupedSumSolver if has_groups else SumSolver)(solvers, indexes)
    dense = SumSolver(solvers, indexes)
    if not has_groups and dense.flops <= _MIN_REPLACED_FLOPS:
        return dense
    grouped = GroupedSumSolver(solvers, indexes)
    return dense if grouped.has_cubic_cost else grouped


class GroupedSumSolver(SumSolver):
    """A `SumSolver` that follows a `GroupPlan`. It exposes no finite-basis features."""

    display_name = "grouped sum"

    def __init__(self, solvers: Sequence[KernelSolver], indexes: list[IntArray]) -> None:
        super().__init__(solvers, indexes)
        self.indexes = [PartialIndex(index.point_indices, index.count) for index in self.indexes]
        self.plan = plan_groups(solvers, indexes)
        self.design_cache = DesignCache(self.plan)
        self.is_finite_basis = self.caches_gram = False
        self.feature_count = 0
        self.has_cubic_cost = self.plan.has_cubic_cost
        self.has_exact_posterior = True

    def exclude_points(self, is_excluded: BoolArray) -> GroupedSumSolver:
        return self

    def select_pilot(self) -> None:
        return None

    def build_operator(self, kernels: list[Kernel]) -> GroupedSumOperator:
        pairs = zip(self.solvers, kernels, strict=True)
        return GroupedSumOperator(self, [solver.build_operator(kernel) for solver, kernel in pairs])

    @property
    def flops(self) -> float:
        return self.plan.flops

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes


class DesignCache:
    """Builds D and R for a plan's shared summands, and reuses D while it is unchanged."""

    def __init__(self, plan: GroupPlan) -> None:
        self.plan = plan
        self._entry: tuple[list[Array | None], Array] | None = None

    def build_factors(self, operators: list[KernelOperator]) -> tuple[Array, Array]:
        """Return D, of shape (site_count, rank), and R, of shape (rank, rank)."""
        plan = self.plan
        scales = np.zeros((plan.rank, plan.rank))
        designs: list[Array | None] = []
        start = 0
        for index in plan.shared:
            operator = operators[index]
            block = slice(start, start + operator.size)
            start = block.stop
            identity = np.eye(operator.size)
            if plan.summands[index].solver.is_finite_basis:
                features = operator.require_features()
                designs.append(features.design.matrix)
                scales[block, block] = features.multiply_scales(identity).T
            elif operator.size == len(operator.points):
                designs.append(None)
                scales[block, block] = operator.multiply_root(identity).T
            else:
                designs.append(operator.multiply_root(identity).T)
                scales[block, block] = identity
        entry = self._entry
        if entry is None or any(a is not b for a, b in zip(designs, entry[0], strict=True)):
            matrices = [plan.summands[index].index.matrix for index in plan.shared]
            columns = [
                matrix.toarray() if design is None else matrix @ design
                for matrix, design in zip(matrices, designs, strict=True)
            ]
            entry = self._entry = designs, np.hstack(columns)
        return entry[1], scales


class GroupedSumOperator(CovarianceOperator):
    """The sum of `parts` at the sites. ω is the concatenation of their summands' weights."""

    def __init__(self, solver: GroupedSumSolver, parts: list[KernelOperator]) -> None:
        self.plan = solver.plan
        self._design_cache = solver.design_cache
        self._parts = parts
        self.operators = [summand for part in parts for summand in part.summands]
        """The operator of each of the plan's summands."""
        self.size = sum(part.size for part in parts)
        self._indexes = [summand.index for summand in self.plan.summands]

    @property
    def parts(self) -> list[KernelOperator]:
        return self._parts

    @property
    def base(self) -> CovarianceOperator:
        """The first part, which is the only one whose values `draw_subset` can return."""
        return self.parts[0]

    def extract_base_values(self, weights: Array, f: Array, indices: IntArray) -> Array:
        return self.base.multiply_root_at(weights[..., : self.base.size], indices)

    @cached_property
    def shared_factors(self) -> tuple[Array, Array]:
        """D and R."""
        return self._design_cache.build_factors(self.operators)

    def compute_local_entries(self) -> Array:
        """Return a new array with the packed blocks of the local summands' sum."""
        plan = self.plan
        entries = np.zeros(plan.layout.pair_count)
        for index, (targets, sources) in zip(plan.local, plan.pair_maps, strict=True):
            entries[targets] += self.operators[index].compute_block_entries()[sources]
        return entries

    @property
    def variance(self) -> Array:
        total = np.zeros(self.plan.site_count)
        for operator, index in zip(self.operators, self._indexes, strict=True):
            index.add_values(total, operator.variance)
        return total

    def multiply_root(self, weights: Array) -> Array:
        total = np.zeros((*weights.shape[:-1], self.plan.site_count))
        parts = split_weights(self.operators, weights)
        for operator, index, part in zip(self.operators, self._indexes, parts, strict=True):
            index.add_values(total, operator.multiply_root(part))
        return total

    def multiply_root_transpose(self, vectors: Array) -> Array:
        products = [
            operator.multiply_root_transpose(index.sum_by_point(vectors))
            for operator, index in zip(self.operators, self._indexes, strict=True)
        ]
        return np.concatenate(products, axis=-1)

    def factorize_covariance(self, values: Array, noise: Array) -> GroupedFactorization:
        return GroupedFactorization(self, values, noise)


class GroupedFactorization(Factorization):
    """B = LLᵀ, and Woodbury's identity for the shared weights, whose precision is QQᵀ."""

    operator: GroupedSumOperator

    def __init__(self, operator: GroupedSumOperator, values: Array, noise: Array) -> None:
        self.operator = operator
        self.values = values
        self.noise = noise
        self.plan = operator.plan
        self.blocks = self._factorize_blocks()
        whitened = self.blocks.solve(values)
        log_determinant = np.log(self.blocks.pivots).sum()
        if self.plan.rank:
            design, scales = operator.shared_factors
            self.whitened_design = self.blocks.solve(design.T)
            """(L⁻¹D)ᵀ."""
            precision = scales.T @ (self.whitened_design @ self.whitened_design.T) @ scales
            precision.reshape(-1)[:: len(precision) + 1] += 1.0
            self.lower = lapack.factorize_in_place(precision.T)
            """Q."""
            self.mixing = lapack.solve_triangular(self.lower, scales)
            """RQ⁻ᵀ: a square root of the posterior covariance of D's coefficients."""
            log_determinant += np.log(self.lower.diagonal()).sum()
            projected = self._project_whitened(whitened)
            # Summing squared residuals avoids the cancellation in Woodbury's quadratic form.
            weights = lapack.solve_triangular(self.lower, projected, transpose=True)
            whitened -= (scales @ weights) @ self.whitened_design
            squares = whitened @ whitened + weights @ weights
        else:
            squares = whitened @ whitened
        self.log_evidence = float(-0.5 * (squares + len(values) * LOG_2PI) - log_determinant)

    def _factorize_blocks(self) -> BlockCholesky:
        entries = self.operator.compute_local_entries()
        entries[self.plan.layout.diagonal] += self.noise
        try:
            return BlockCholesky(self.plan.layout, entries)
        except np.linalg.LinAlgError:
            # Building each root raises `InvalidKernelError` if a kernel is the cause.
            self.operator.multiply_root(np.zeros(self.operator.size))
            raise

    def _project_whitened(self, whitened: Array) -> Array:
        return whitened @ self.whitened_design.T @ self.mixing

    def solve(self, vectors: Array) -> Array:
        whitened = self.blocks.solve(vectors)
        if self.plan.rank:
            whitened -= self._project_whitened(whitened) @ self.mixing.T @ self.whitened_design
        return self.blocks.solve(whitened, transpose=True)

    def _compute_correction(self) -> Array:
        """Return V, of shape (site_count, rank), for which (K + S)⁻¹ = B⁻¹ − VVᵀ."""
        if not self.plan.rank:
            return np.empty((self.plan.site_count, 0))
        return self.blocks.solve((self.whitened_design.T @ self.mixing).T, transpose=True).T

    def compute_inverse_diagonal(self) -> Array:
        layout = self.plan.layout
        diagonal = np.bincount(layout.columns, self.blocks.invert_factor() ** 2)
        correction = self._compute_correction()
        return diagonal - np.einsum("ij,ij->i", correction, correction)

    def list_summand_cotangents(self) -> list[EvidenceCotangents]:
        plan = self.plan
        layout = plan.layout
        # The entries of ααᵀ + VVᵀ − B⁻¹, which is twice the derivative for K.
        factors = np.column_stack([self.alpha, self._compute_correction()])
        entries = multiply_row_pairs(factors, factors, layout.rows, layout.columns)
        entries -= self.blocks.invert_matrix()
        self.inverse_diagonal = self.alpha**2 - entries[layout.diagonal]
        entries *= 0.5 * layout.multiplicities
        cotangents: list[EvidenceCotangents] = [_SharedCotangents(self, x) for x in plan.summands]
        for index, (targets, sources) in zip(plan.local, plan.pair_maps, strict=True):
            summand = plan.summands[index]
            sums = entries[targets]
            if not isinstance(sources, slice):
                sums = np.asarray(np.bincount(sources, sums, summand.layout.pair_count), float)
            cotangents[index] = _LocalCotangents(summand, sums)
        return cotangents


class _LocalCotangents(EvidenceCotangents):
    def __init__(self, summand: Summand, entries: Array) -> None:
        self.layout = summand.layout
        self.entries = entries

    def differentiate_block_entries(self) -> Array:
        return self.entries

    def differentiate_covariance(self) -> Array:
        layout = self.layout
        lower = np.zeros((len(layout.labels),) * 2, order="F")
        lower[layout.rows, layout.columns] = self.entries / layout.multiplicities
        return lower

    def differentiate_features(self, features: Array) -> Array:
        layout = self.layout
        return 2 * layout.multiply_symmetric(self.entries / layout.multiplicities, features)


class _SharedCotangents(EvidenceCotangents):
    def __init__(self, factorization: GroupedFactorization, summand: Summand) -> None:
        self.factorization = factorization
        self.index = summand.index

    def differentiate_covariance(self) -> Array:
        return 0.5 * self.differentiate_features(np.eye(self.index.count))

    def differentiate_features(self, features: Array) -> Array:
        alpha = self.factorization.alpha
        columns = (self.index.matrix @ features).T
        cotangents = np.outer(columns @ alpha, alpha) - self.factorization.solve(columns)
        return self.index.sum_by_point(cotangents).T
