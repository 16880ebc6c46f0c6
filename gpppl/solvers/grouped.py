"""The solver for a kernel that has `Indicator` factors. Its cost is linear in the groups.

Each summand of the kernel is a separate GP on the distinct values of the columns that it uses,
and ω is the concatenation of their weights. `grouped_sum` factorizes their sum.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from gpppl.kernels.algebra import NUGGET, Constant, Kernel, Product
from gpppl.kernels.approximations import (
    find_approximations,
    remove_inducing_points,
)
from gpppl.kernels.categorical import Indicator
from gpppl.kernels.pairs import ColumnIndices, Grid, Pairs
from gpppl.kernels.random_functions import SamplePath, add_functions
from gpppl.solvers import lapack
from gpppl.solvers.base import (
    EvidenceCotangents,
    KernelFactorization,
    KernelOperator,
    KernelSolver,
    Query,
    TermIndex,
)
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.grouped_sum import GroupedFactorization, GroupedSumOperator, GroupedSumSolver
from gpppl.solvers.grouping import Grouping
from gpppl.solvers.per_group import BlockSolver, GroupBasisSolver
from gpppl.solvers.sums import split_weights
from gpppl.solvers.unique_inputs import SiteIndex, UniqueInputs
from gpppl.solvers.weights import BasisSolver
from gpppl.utils.types import Array, BoolArray, IntArray, Rng

MIN_GROUPED_POINTS = 100
"""With fewer points, the dense solver is as fast and needs no compiled loops."""
_WHITENING_NOISE = 1e-11
"""Relative to the variance: the noise that makes weights given exact values computable."""


def split_indicators(term: Kernel, width: int) -> tuple[ColumnIndices, Kernel]:
    """Return the columns of a product's `Indicator` factors, and the product of the others."""
    indicators = [factor for factor in term.get_factors() if isinstance(factor, Indicator)]
    if not indicators:
        return (), term
    others = [factor for factor in term.get_factors() if factor not in indicators]
    columns = {column % width for x in indicators for column in x.get_active_columns(width)}
    return tuple(sorted(columns)), Product(tuple(others or [Constant(c=1.0)]))


def has_group_terms(kernel: Kernel) -> bool:
    """Return whether any summand has an `Indicator` factor."""
    terms = kernel.get_summands()
    return any(isinstance(factor, Indicator) for term in terms for factor in term.get_factors())


def find_used_columns(term: Kernel, width: int) -> BoolArray:
    """Return a mask of the columns on which `term` may depend."""
    mask = np.full(width, bool(find_approximations(term)))
    for leaf in term.iterate_leaves():
        if not leaf.is_constant:
            mask[list(leaf.get_active_columns(width))] = True
    return mask


@dataclass(frozen=True, eq=False)
class Term:
    """One summand of the kernel, on the distinct values of the columns that it uses."""

    kernel: Kernel
    """The summand without its `Indicator` factors. Only its structure is used."""
    parameter_indices: list[int | None]
    """The index of each of its parameters among the whole kernel's; None for a unit factor."""
    column_mask: BoolArray
    inputs: UniqueInputs
    grouping: Grouping
    solver: KernelSolver

    def bind_kernel(self, parameters: list[Array]) -> Kernel:
        """Return `kernel` with its values out of the whole kernel's `parameters`."""
        indices = self.parameter_indices
        return self.kernel.bind_parameters(
            np.ones(()) if index is None else parameters[index] for index in indices
        )

    def project_query(self, query: Query) -> tuple[Query, IntArray]:
        """Return the distinct new inputs of this term, and each point's index among them."""

        def select_distinct_points() -> tuple[Query, IntArray]:
            inputs = UniqueInputs(query.points * self.column_mask)
            return Query(inputs.points, self.inputs.points), inputs.index

        return query.get_or_compute(self, select_distinct_points)


def _build_term(summand: Kernel, numbered: Kernel, points: Array, nugget: float) -> Term:
    """`numbered` is `summand` with each parameter replaced by its index."""
    width = points.shape[1]
    column_mask = find_used_columns(summand, width)
    inputs = UniqueInputs(points * column_mask)
    columns, kernel = split_indicators(summand, width)
    grouping = Grouping(inputs.points, columns)
    basis = kernel.convert_to_basis(width)
    function_count = basis.count_functions(width) if basis else 0
    solver: KernelSolver
    if not columns:
        is_finite = basis is not None
        solver = (
            BasisSolver(inputs.points, function_count)
            if is_finite
            else DenseSolver(inputs.points, nugget)
        )
    elif 0 < function_count <= 2 * grouping.layout.sizes.mean():
        solver = GroupBasisSolver(grouping, function_count)
    else:
        solver = BlockSolver(grouping, nugget)
    indices: list[int | None] = [int(index) for index in numbered.get_parameters()]
    indices = indices or [None] * len(kernel.get_parameters())
    return Term(kernel, indices, column_mask, inputs, grouping, solver)


class GroupedSolver(KernelSolver):
    """The solver for a sum of terms, of which some are independent between groups."""

    display_name = "grouped"
    supports_gradient = True

    def __init__(self, points: Array, kernel: Kernel, nugget: float = NUGGET) -> None:
        self.points = points
        numbered = kernel.bind_parameters(iter(range(len(kernel.get_parameters()))))
        pairs = zip(kernel.get_summands(), numbered.get_summands(), strict=True)
        self.terms = [_build_term(summand, indices, points, nugget) for summand, indices in pairs]
        self.sum_solver = GroupedSumSolver(
            [term.solver for term in self.terms], [term.inputs.index for term in self.terms]
        )
        self.has_cubic_cost = self.sum_solver.has_cubic_cost

    def build_operator(self, kernel: Kernel) -> GroupedOperator:
        return GroupedOperator(self, kernel)

    def list_summands(self) -> list[tuple[KernelSolver, IntArray]]:
        return [(term.solver, term.inputs.index) for term in self.terms]

    @property
    def has_groups(self) -> bool:
        return True

    @property
    def weight_count(self) -> int:
        return self.sum_solver.weight_count

    @property
    def chunk_size(self) -> int:
        plan = self.sum_solver.plan
        return max(2**19 // (plan.rank + int(plan.layout.sizes.max())), 128)

    @property
    def flops(self) -> float:
        return self.sum_solver.flops

    @property
    def nbytes(self) -> int:
        return self.sum_solver.nbytes


def find_grouped_solver(
    kernel: Kernel, points: Array, nugget: float, is_noisy: bool
) -> GroupedSolver | None:
    """Return None if the kernel has no groups, or if a dense factorization costs about as much.

    A saved fit's weights depend on the choice, so the rule must not change.
    """
    if len(points) < MIN_GROUPED_POINTS or not has_group_terms(kernel):
        return None
    solver = GroupedSolver(points, kernel, nugget)
    # Without noise, only blocks with a nugget keep Woodbury's identity accurate.
    is_accurate = is_noisy or (
        not solver.sum_solver.plan.shared
        and all(isinstance(term.solver, BlockSolver) for term in solver.terms)
    )
    return solver if is_accurate and solver.flops < DenseSolver(points).flops / 2 else None


class _TermCotangents(EvidenceCotangents):
    """The derivatives for one term, from those for the whole kernel in a dense sum."""

    def __init__(self, cotangents: EvidenceCotangents, index: SiteIndex) -> None:
        self.cotangents = cotangents
        self.index = index

    def differentiate_covariance(self) -> Array:
        square = lapack.mirror_lower_triangle(self.cotangents.differentiate_covariance())
        return self.index.sum_by_point(self.index.sum_by_point(square).T)

    def differentiate_features(self, features: Array) -> Array:
        cotangents = self.cotangents.differentiate_features(features[self.index.point_indices])
        return self.index.sum_by_point(cotangents.T).T


class GroupedOperator(GroupedSumOperator, KernelOperator):
    """The prior of one kernel, as the sum of its terms' priors."""

    def __init__(self, solver: GroupedSolver, kernel: Kernel) -> None:
        parameters = kernel.get_parameters()
        operators = [x.solver.build_operator(x.bind_kernel(parameters)) for x in solver.terms]
        super().__init__(solver.sum_solver, operators)
        self.terms = solver.terms
        self.kernel = kernel
        self.points = solver.points

    @property
    def parts(self) -> list[KernelOperator]:
        return [self]

    @property
    def summands(self) -> list[KernelOperator]:
        return self.operators

    def build_matrix(self, noise: Array | float) -> Array:
        matrix = np.diag(noise + np.zeros(len(self.points))).T
        for term, operator in zip(self.terms, self.operators, strict=True):
            index = term.inputs.index
            matrix += lapack.mirror_lower_triangle(operator.build_matrix(0.0))[index][:, index]
        return matrix

    def factorize_covariance(self, values: Array, noise: Array) -> GroupedKernelFactorization:
        return GroupedKernelFactorization(self, values, noise)

    def differentiate_evidence(
        self, cotangents: EvidenceCotangents, is_required: Iterator[bool]
    ) -> list[Array]:
        by_term = [_TermCotangents(cotangents, index) for index in self._indexes]
        return self.differentiate_summands(iter(by_term), is_required)

    def differentiate_summands(
        self, cotangents: Iterator[EvidenceCotangents], is_required: Iterator[bool]
    ) -> list[Array]:
        parameters = self.kernel.get_parameters()
        totals = {i: np.zeros(np.shape(x)) for i, x in enumerate(parameters) if next(is_required)}
        for term, operator in zip(self.terms, self.operators, strict=True):
            flags = (index in totals for index in term.parameter_indices)
            gradients = iter(operator.differentiate_evidence(next(cotangents), flags))
            for index in term.parameter_indices:
                if index in totals:
                    totals[index] += next(gradients)
        return list(totals.values())

    def whiten_values(self, values: Array) -> Array:
        """Draw weights given Φω = `values`, which do not determine them, seeded by `values`."""
        rng = np.random.default_rng(zlib.crc32(np.ascontiguousarray(values).tobytes()))
        noise = _WHITENING_NOISE * self.variance + 1e-290
        factorization = self.factorize_covariance(np.zeros(len(noise)), noise)
        weights = rng.standard_normal((*values.shape[:-1], self.size))
        # Matheron's rule. Repeating it removes the rounding error of so small a noise.
        for _ in range(3):
            weights += factorization.compute_mean_weights(values - self.multiply_root(weights))
        return weights

    def select_terms(self, term: TermIndex) -> range:
        """Return the indices of all the summands, or of one."""
        return range(len(self.terms)) if term is None else range(term, term + 1)

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        mean = np.zeros((*weights.shape[:-1], len(query.points)))
        variance = np.zeros(len(query.points))
        parts = split_weights(self.operators, weights)
        for index in self.select_terms(term):
            term_query, rows = self.terms[index].project_query(query)
            moments = self.operators[index].predict_from_weights(term_query, parts[index])
            mean += moments[0][..., rows]
            variance += moments[1][rows]
        return mean, variance

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        values = np.zeros((*weights.shape[:-1], len(query.points)))
        parts = split_weights(self.operators, weights)
        for index in self.select_terms(term) if len(query.points) else ():
            term_query, rows = self.terms[index].project_query(query)
            draws = self.operators[index].draw_from_weights(term_query, parts[index], rng)
            values += draws[..., rows]
        return values

    def draw_function(self, weights: Array, rng: Rng) -> SamplePath:
        pairs = zip(self.operators, split_weights(self.operators, weights), strict=True)
        return add_functions([operator.draw_function(part, rng) for operator, part in pairs])


class GroupedKernelFactorization(GroupedFactorization, KernelFactorization):
    """The posterior under a grouped kernel. A prediction reads only the blocks of its groups."""

    operator: GroupedOperator

    def compute_mean_weights(self, values: Array) -> Array:
        """Return the posterior mean of ω given other `values`, accurately even for tiny noise."""
        operator = self.operator
        whitened = self.blocks.solve(values)
        shared = [operator.operators[index] for index in self.plan.shared]
        weights = np.empty(0)
        if shared:
            weights = lapack.solve_triangular(self.lower, self._project_whitened(whitened), True)
            whitened -= weights @ operator.shared_factors[1].T @ self.whitened_design
        result = operator.multiply_root_transpose(self.blocks.solve(whitened, transpose=True))
        parts = split_weights(operator.operators, result)
        for index, part in zip(self.plan.shared, split_weights(shared, weights), strict=True):
            parts[index][...] = part
        return result

    def predict_marginals(self, query: Query, term: TermIndex = None) -> tuple[Array, Array]:
        """Given the shared weights, a local term is predicted from its block's residuals."""
        selected = self.operator.select_terms(term)
        cross, variance = self._compute_local_moments(query, selected)
        explained = self.blocks.whiten_sparse_rows(cross)
        mean = cross @ self.alpha
        variance -= explained.power(2).sum(axis=1)
        if self.plan.rank:
            features, residual_variance = self._compute_shared_moments(query, selected)
            projected = self._project_whitened(self.blocks.solve(self.values))
            whitened = lapack.solve_triangular(self.lower, features)
            mean += whitened @ projected
            whitened -= self._project_whitened(explained)
            variance += residual_variance + np.einsum("ij,ij->i", whitened, whitened)
        return mean, np.maximum(variance, 0.0)

    def _compute_local_moments(
        self, query: Query, selected: range
    ) -> tuple[sparse.csr_array, Array]:
        """Return the local terms' prior covariance with the sites, and their prior variance."""
        cross = sparse.csr_array((len(query.points), len(self.values)))
        variance = np.zeros(len(query.points))
        for index in set(self.plan.local) & set(selected):
            term = self.operator.terms[index]
            kernel = self.operator.operators[index].kernel
            term_query, rows = term.project_query(query)
            term_cross = term.grouping.compute_cross_covariance(kernel, term_query)
            cross += term_cross[rows] @ self.plan.summands[index].index.matrix.T
            variance += remove_inducing_points(kernel).evaluate_pairs(query.diagonal)
        return cross, variance

    def _compute_shared_moments(self, query: Query, selected: range) -> tuple[Array, Array]:
        """Return the shared terms' features, and their variance given their weights."""
        features = []
        variance = np.zeros(len(query.points))
        for index in self.plan.shared:
            operator = self.operator.operators[index]
            if index not in selected:
                features.append(np.zeros((operator.size, len(query.points))))
                continue
            term_query, rows = self.operator.terms[index].project_query(query)
            means, residual = operator.predict_from_weights(term_query, np.eye(operator.size))
            features.append(means[:, rows])
            variance += residual[rows]
        return np.vstack(features).T, variance

    def compute_covariance(self, pairs: Pairs) -> Array:
        kernel = self.operator.kernel
        fitted = self.operator.points

        def compute_reduction(left: Array, right: Array) -> Array:
            crosses = [kernel.evaluate_pairs(Grid(points, fitted)) for points in (left, right)]
            return crosses[0] @ self.solve(crosses[1]).T

        prior = remove_inducing_points(kernel).evaluate_pairs(pairs)
        return prior - pairs.evaluate_matrix_function(compute_reduction)
