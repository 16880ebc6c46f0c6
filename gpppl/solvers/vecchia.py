"""The parts that both Vecchia solvers share: the conditioning sets, and local prediction.

A kernel is split into a field, which is approximated, and finite terms, which are exact.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from gpppl.kernels.algebra import NUGGET, Kernel, Sum
from gpppl.kernels.pairs import Diagonal, Grid
from gpppl.kernels.random_functions import SamplePath, add_functions, draw_prior_function
from gpppl.kernels.validity import require_positive_semidefinite
from gpppl.kernels.vecchia import compute_coordinates, find_vecchia, remove_vecchia
from gpppl.solvers.base import KernelSolver, Query, TermIndex
from gpppl.solvers.joint import require_joint_memory
from gpppl.solvers.neighbors import INDEX_TYPE, NeighborSearch
from gpppl.solvers.sparse_root import LimitedTerm, SparseRoot, compute_conditionals
from gpppl.solvers.weights import BasisOperator, BasisSolver
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, IntArray, Rng

_FLOPS_PER_PAIR = 100
"""A pair's distance and exponential take as long as this many operations of LAPACK."""
_MAX_GATHERED_VALUES = 2**22
_MAX_VALIDATED_POINTS = 1000
_MAX_COARSE_NEIGHBORS = 16
_MIN_JOINT_NEIGHBORS = 64
"""`neighbors` beyond the number of fitted points still applies to new points, up to this."""


def split_kernel(kernel: Kernel, width: int) -> tuple[list[tuple[int, Kernel]], ...]:
    """Return the terms of the field, then the finite ones, each with its summand's index."""
    terms = [
        (index, term)
        for index, summand in enumerate(kernel.get_summands())
        for term in remove_vecchia(summand).get_summands()
    ]
    is_finite = [term.convert_to_basis(width) is not None for _, term in terms]
    return tuple(
        [item for item, flag in zip(terms, is_finite, strict=True) if flag is expected]
        for expected in (False, True)
    )


class NeighborSolver(KernelSolver):
    """The conditioning sets of `points`. They are found on first use, and never change."""

    def __init__(self, points: Array, kernel: Kernel, nugget: float = NUGGET) -> None:
        """Only the structure of `kernel` is used, which must contain a `Vecchia`."""
        vecchia = find_vecchia(kernel)
        assert vecchia is not None
        self.points = points
        self.kernel = kernel
        self.nugget = nugget
        self.neighbor_count = min(int(vecchia.neighbors), len(points))
        self._joint_neighbor_count = min(vecchia.neighbors, max(len(points), _MIN_JOINT_NEIGHBORS))
        self._column_weights = vecchia.column_weights
        width = points.shape[1]
        bases = (term.convert_to_basis(width) for _, term in split_kernel(kernel, width)[1])
        self.basis_solver = BasisSolver(points, sum(x.count_functions(width) for x in bases if x))

    def compute_coordinates(self, points: Array) -> Array:
        """Return the coordinates of `points` in which neighbors are nearest."""
        return compute_coordinates(self.kernel, self._column_weights, points)

    @property
    def prediction_count(self) -> int:
        """The nearest points that a prediction uses. Unlike the likelihood, it needs few θ."""
        return 3 * self.neighbor_count

    def select_nugget(self, term: Kernel) -> float:
        """Return the fraction of a term's variance that is added to its diagonal."""
        return self.nugget

    @cached_property
    def search(self) -> NeighborSearch:
        return NeighborSearch(self.compute_coordinates(self.points))

    @cached_property
    def members(self) -> IntArray:
        """Each point's neighbors and its own index, in the order of conditioning."""
        return self.search.sort_members(self.search.find_earlier_members(self.neighbor_count))

    def find_predictors(self, points: Array) -> IntArray:
        """Return the indices of the fitted points from which each of `points` is predicted."""
        coordinates = self.compute_coordinates(points)
        coarse_count = min(self.neighbor_count, _MAX_COARSE_NEIGHBORS)
        return self.search.find_predictors(coordinates, self.prediction_count, coarse_count)

    def find_query_members(self, query: Query, is_joint: bool = False) -> IntArray:
        """Return the conditioning sets of new points, whose indices follow the fitted points'.

        If `is_joint`, each set also has the nearest of the earlier new points.
        """
        if (members := query.cache.get((self, is_joint))) is not None:
            return members
        new_members = np.arange(len(query.points))[:, None]
        if is_joint:
            search = NeighborSearch(self.compute_coordinates(query.points))
            new_members = search.find_earlier_members(self._joint_neighbor_count)
        nearest = self.find_predictors(query.points[new_members[:, -1]])
        shifted = np.where(new_members < 0, -1, new_members + len(self.points))
        members = query.cache[self, is_joint] = np.hstack([nearest, shifted]).astype(INDEX_TYPE)
        return members

    @property
    def chunk_size(self) -> int:
        return max(2**23 // self.prediction_count, 128)

    @property
    def flops(self) -> float:
        size = self.neighbor_count + 1
        feature_count = self.basis_solver.feature_count
        row_flops = _FLOPS_PER_PAIR * size * (size / 2 + feature_count) + size**3
        return len(self.points) * float(row_flops + feature_count**2)

    @property
    def nbytes(self) -> int:
        return (
            8 * len(self.points) * (self.neighbor_count + 6 + 3 * self.basis_solver.feature_count)
        )


class SplitPrior:
    """A kernel with numeric parameters, as a field and finite terms at the solver's points."""

    def __init__(self, solver: NeighborSolver, kernel: Kernel) -> None:
        self.solver = solver
        self.points = points = solver.points
        self.field_terms, finite_terms = split_kernel(kernel, points.shape[1])
        self.field = Sum.from_operands(*(term for _, term in self.field_terms))
        self._finite_owners = [index for index, _ in finite_terms]
        self.basis: BasisOperator | None = None
        if finite_terms:
            finite = Sum.from_operands(*(term for _, term in finite_terms))
            self.basis = solver.basis_solver.build_operator(finite)
        self.nugget = self.compute_nugget(Diagonal(points))

    def compute_nugget(self, diagonal: Diagonal) -> Array | float:
        """Return the variance of the independent errors that the field includes."""
        return sum(
            term.compute_nugget(diagonal, self.solver.select_nugget(term))
            for _, term in self.field_terms
        )

    @cached_property
    def features(self) -> Array:
        """The finite terms' features, of shape (feature, point)."""
        if self.basis is None:
            return np.empty((0, len(self.points)))
        return np.ascontiguousarray(self.basis.get_feature_rows(slice(None)).T)

    def build_root(self, noise: Array | float) -> SparseRoot:
        """Return the sparse root of the field's covariance plus `noise`. May raise LinAlgError."""
        points = self.points
        members = self.solver.members
        terms = [(term, len(points)) for _, term in self.field_terms]
        diagonal = noise + self.nugget + np.zeros(len(points))
        coefficients, variances = self._compute_conditionals(terms, points, diagonal, members)
        if not (variances > 0).all():
            self._require_valid_kernel()
            raise np.linalg.LinAlgError("A conditional variance is not positive.")
        return SparseRoot(members, coefficients, np.sqrt(variances))

    def _compute_conditionals(
        self, terms: list[LimitedTerm], points: Array, diagonal: Array, members: IntArray
    ) -> tuple[Array, Array]:
        try:
            return compute_conditionals(terms, points, diagonal, members)
        except np.linalg.LinAlgError:
            self._require_valid_kernel()
            raise

    def _require_valid_kernel(self) -> None:
        if self.field.is_user_defined:
            indices = self.solver.search.select_pilot_points(_MAX_VALIDATED_POINTS)
            require_positive_semidefinite(self.field, self.points[indices])

    def list_finite_terms(self, term: TermIndex) -> list[TermIndex]:
        """Return the indices in `basis` of the finite terms of the kernel's summand `term`."""
        if term is None:
            return [None] * (self.basis is not None)
        return [index for index, owner in enumerate(self._finite_owners) if owner == term]

    def compute_features(self, query: Query, term: TermIndex) -> tuple[Array, Array]:
        """Return the features of `term` at new points, and the variance that they omit."""
        features = np.zeros((len(query.points), len(self.features)))
        residual = np.zeros(len(query.points))
        for index in self.list_finite_terms(term):
            assert self.basis is not None
            term_features, term_residual = self.basis.compute_features(query, index)
            features += term_features
            residual += term_residual
        return features, residual

    def regress_field(
        self, query: Query, noise: Array | float, term: TermIndex, is_joint: bool = False
    ) -> tuple[IntArray, Array, Array]:
        """Return the members, coefficients and variances of the field's `term` at new points.

        The field is observed at the fitted points, with variances `noise`.
        """
        members = self.solver.find_query_members(query, is_joint)
        points = np.vstack([self.points, query.points])
        count = len(self.points)
        terms = [
            (kernel, len(points) if term in (None, owner) else count)
            for owner, kernel in self.field_terms
        ]
        diagonal = np.zeros(len(points))
        diagonal[:count] = noise + self.nugget
        if is_joint:
            diagonal[count:] = self.field.compute_nugget(query.diagonal)
        coefficients, variances = self._compute_conditionals(terms, points, diagonal, members)
        return members, coefficients, np.maximum(variances, 0.0)

    def predict_field(
        self, query: Query, vectors: Array, noise: Array | float, term: TermIndex
    ) -> tuple[Array, Array]:
        """Return the field's mean given each of `vectors` (..., point), and its variance."""
        members, coefficients, variances = self.regress_field(query, noise, term)
        return combine_neighbors(members[:, :-1], coefficients, vectors), variances

    def predict_given_weights(
        self,
        query: Query,
        field_values: Array,
        noise: Array | float,
        weights: Array,
        term: TermIndex,
    ) -> tuple[Array, Array]:
        """Return f's mean and variance, given the field's values and the features' weights."""
        means, variances = self.predict_field(query, field_values, noise, term)
        features, residual = self.compute_features(query, term)
        return means + weights @ features.T, variances + residual

    def draw_given_weights(
        self,
        query: Query,
        field_values: Array,
        noise: Array | float,
        weights: Array,
        term: TermIndex,
        rng: Rng,
    ) -> Array:
        """Draw f jointly: each new point given the data and the earlier new points near it."""
        values = np.zeros((*weights.shape[:-1], len(query.points)))
        if not len(query.points):
            return values
        if any(term in (None, owner) for owner, _ in self.field_terms):
            members, coefficients, variances = self.regress_field(query, noise, term, is_joint=True)
            count = len(self.points)
            split = int(np.argmax(members[-1] >= count))
            new_members = np.maximum(members[:, split:] - count, -1)
            order = new_members[:, -1]
            normals = rng.standard_normal(values.shape)
            means = combine_neighbors(members[:, :split], coefficients[:, :split], field_values)
            values[..., order] = means + np.sqrt(variances) * normals
            new_coefficients = np.ascontiguousarray(coefficients[:, split:])
            values = SparseRoot(new_members, new_coefficients, np.ones(len(order))).multiply(values)
        for index in self.list_finite_terms(term):
            assert self.basis is not None
            values += self.basis.draw_from_weights(query, weights, rng, index)
        return values

    def draw_function(
        self, field_values: Array, noise: Array | float, weights: Array, rng: Rng
    ) -> SamplePath:
        """Draw f as a function: a prior draw, corrected by its residuals at the nearest points."""
        prior_draw = draw_prior_function(self.field, self.points[0], rng)
        errors = np.sqrt(noise) * rng.standard_normal(len(self.points))
        residuals = field_values - prior_draw(self.points) - errors

        def evaluate_correction(points: Array) -> Array:
            return self.predict_field(Query(points, self.points), residuals, noise, None)[0]

        functions: list[Callable[[Array], Array]] = [prior_draw, evaluate_correction]
        if self.basis is not None:
            functions.append(self.basis.draw_function(weights, rng))
        return add_functions(functions)

    def compute_error_covariance(self, left: Query, right: Query, noise: Array | float) -> Array:
        """Return the exact field's covariance between the errors of `predict_field`."""

        def build_contrasts(query: Query) -> tuple[IntArray, csr_array]:
            members, coefficients, _ = self.regress_field(query, noise, None)
            indices, columns = np.unique(members[:, :-1].ravel(), return_inverse=True)
            starts = coefficients.shape[1] * np.arange(len(members) + 1)
            shape = len(members), len(indices)
            return indices, csr_array((coefficients.ravel(), columns, starts), shape)

        def evaluate_field(first: Array, second: Array) -> Array:
            return self.field.evaluate_pairs(Grid(first, second))

        (rows, left_weights), (columns, right_weights) = map(build_contrasts, (left, right))
        require_joint_memory(max(len(rows), len(columns)))
        diagonal = (noise + self.nugget + np.zeros(len(self.points)))[rows, None]
        fitted = evaluate_field(self.points[rows], self.points[columns])
        fitted += diagonal * (rows[:, None] == columns)
        cross = evaluate_field(left.points, self.points[columns]) - left_weights @ fitted
        prior = evaluate_field(left.points, right.points)
        explained = left_weights @ evaluate_field(self.points[rows], right.points)
        return prior - explained - cross @ right_weights.T


def combine_neighbors(neighbors: IntArray, coefficients: Array, vectors: Array) -> Array:
    """Return Σ `coefficients` · `vectors`[`neighbors`] for each row, of shape (..., row)."""
    stack = np.ascontiguousarray(vectors.reshape(-1, vectors.shape[-1]).T)
    chunk_size = _MAX_GATHERED_VALUES // (neighbors.shape[1] * max(stack.shape[1], 1))
    parts = [
        (coefficients[rows, None] @ stack[neighbors[rows]])[:, 0]
        for rows in iterate_chunks(len(neighbors), chunk_size)
    ]
    return np.vstack(parts).T.reshape(*vectors.shape[:-1], len(neighbors))
