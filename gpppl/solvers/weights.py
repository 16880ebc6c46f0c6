"""The solver for M basis functions: a Cholesky factor of the weights' precision, O(nM²)."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.linalg import qr

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import (
    Inducing,
    find_approximations,
    get_exact_kernel,
    has_residual_variance,
    replace_approximations,
)
from gpppl.kernels.feature_maps import FeatureMap
from gpppl.kernels.pairs import Pairs
from gpppl.kernels.random_functions import SamplePath, add_functions
from gpppl.solvers import lapack
from gpppl.solvers.base import (
    CovarianceOperator,
    EvidenceCotangents,
    Factorization,
    FeatureFactorization,
    FeatureOperator,
    KernelFactorization,
    KernelOperator,
    KernelSolver,
    Query,
    TermIndex,
)
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.design import Design
from gpppl.solvers.joint import draw_normal, require_joint_memory
from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import (
    Array,
    IntArray,
    Rng,
)


class BasisSolver(KernelSolver):
    """The solver for a kernel that consists of `feature_count` basis functions."""

    display_name = "weight space"
    is_finite_basis = True
    supports_gradient = True

    def __init__(self, points: Array, feature_count: int) -> None:
        self.points = points
        self.feature_count = feature_count
        self._cache: tuple[list[Array], Design] | None = None

    def build_operator(self, kernel: Kernel) -> BasisOperator:
        basis = kernel.convert_to_basis(self.points.shape[1])
        entry = self._cache
        assert basis is not None
        key = basis.get_design_parameters()
        if entry is None or not all(map(np.array_equal, key, entry[0], strict=True)):
            entry = self._cache = key, Design(basis.build_design(self.points))
        return BasisOperator(kernel, basis, entry[1], self.points)

    @property
    def chunk_size(self) -> int:
        return max(2**18 // self.feature_count, 128)

    @property
    def flops(self) -> float:
        return self.feature_count**3 / 3 + 20 * len(self.points) * (self.feature_count + 10)

    @property
    def nbytes(self) -> int:
        return 8 * (4 * self.feature_count**2 + 6 * len(self.points))


class WeightOperator(FeatureOperator):
    """Φ = design · scales, added to a `base` prior if there is one, whose weights come first."""

    def __init__(
        self,
        design: Design,
        scales: Array | float,
        parts: list[KernelOperator],
        base: CovarianceOperator | None = None,
    ) -> None:
        self.design = design
        self.scales = scales
        self._base = base
        self._parts = parts
        self.start = base.size if base else 0
        self.size = self.start + design.matrix.shape[1]

    @property
    def parts(self) -> list[KernelOperator]:
        return self._parts

    @property
    def base(self) -> CovarianceOperator | None:
        return self._base

    def multiply_scales(self, vectors: Array, transpose: bool = False) -> Array:
        if np.ndim(self.scales) < 2:
            return vectors * self.scales
        return lapack.multiply_triangular(self._lower_scales, vectors, transpose)

    def scale_gram(self, gram: Array) -> Array:
        """Convert the design's Gram matrix to that of the features, in Fortran order."""
        if np.ndim(self.scales) < 2:
            return np.asfortranarray(self.multiply_scales(self.multiply_scales(gram).T))
        return lapack.compute_congruence(self._lower_scales, gram)

    @cached_property
    def _lower_scales(self) -> Array:
        return np.asfortranarray(self.scales)

    def get_feature_rows(self, sites: IntArray | slice) -> Array:
        return self.multiply_scales(self.design.matrix[sites], transpose=True)

    def multiply_features(self, weights: Array) -> Array:
        return self.multiply_scales(weights) @ self.design.matrix.T

    def multiply_features_transpose(self, vectors: Array) -> Array:
        return self.multiply_scales(vectors @ self.design.matrix, transpose=True)

    @property
    def variance(self) -> Array:
        blocks = map(self.get_feature_rows, iterate_chunks(len(self.design.matrix), 4096))
        result = np.concatenate([np.einsum("ij,ij->i", block, block) for block in blocks])
        return result + self._base.variance if self._base else result

    def multiply_root(self, weights: Array) -> Array:
        result = self.multiply_features(weights[..., self.start :])
        return (
            result + self._base.multiply_root(weights[..., : self.start]) if self._base else result
        )

    def multiply_root_at(self, weights: Array, indices: IntArray) -> Array:
        if self._base:
            return super().multiply_root_at(weights, indices)
        return self.multiply_scales(weights) @ self.design.matrix[indices].T

    def extract_base_values(self, weights: Array, f: Array, indices: IntArray) -> Array:
        # Subtracting the few features from f avoids a pass over all the points.
        return f[..., indices] - weights[..., self.start :] @ self.get_feature_rows(indices).T

    def multiply_root_transpose(self, vectors: Array) -> Array:
        result = self.multiply_features_transpose(vectors)
        return (
            np.concatenate([self._base.multiply_root_transpose(vectors), result], axis=-1)
            if self._base
            else result
        )

    def factorize_covariance(self, values: Array, noise: Array) -> Factorization:
        if self._base is None:
            return WeightFactorization(self, values, noise)
        factorization = self._base.factorize_with_features(self, values, noise)
        return factorization or WoodburyFactorization(self, values, noise)


class WoodburyFactorization(FeatureFactorization):
    """Features added to a covariance B that is already factorized."""

    operator: WeightOperator

    def __init__(self, operator: WeightOperator, values: Array, noise: Array) -> None:
        self.operator = operator
        self.values = values
        self.noise = noise
        gram, projected, log_evidence = self._compute_statistics()
        precision = operator.scale_gram(gram)
        precision.reshape(-1, order="F")[:: len(precision) + 1] += 1.0
        self.lower = lapack.factorize_in_place(precision)
        self.whitened = lapack.solve_triangular(
            self.lower, operator.multiply_scales(projected, True)
        )
        self.log_evidence = float(
            log_evidence + 0.5 * self.whitened @ self.whitened - np.log(self.lower.diagonal()).sum()
        )

    def _compute_statistics(self) -> tuple[Array, Array, float]:
        """For the design D: DᵀB⁻¹D, DᵀB⁻¹values, and the log evidence under B alone."""
        assert self.operator.base is not None
        self.base, gram = self.operator.base.factorize_with_gram(
            self.values, self.noise, self.operator.design.matrix.T
        )
        return gram[1:, 1:], gram[0, 1:], self.base.log_evidence

    def _solve_base(self, vectors: Array) -> Array:
        return self.base.solve(vectors)

    @cached_property
    def _solved_design(self) -> Array:
        return self.base.solve(self.operator.design.matrix.T)

    def _solve_features(self, weights: Array) -> Array:
        return self.operator.multiply_scales(weights) @ self._solved_design

    def draw_subset(self, indices: IntArray, count: int, rng: Rng) -> tuple[Array, Array]:
        if (posterior := self.base.reduce_to_subset(indices)) is None:
            return super().draw_subset(indices, count, rng)
        normals = rng.standard_normal((count, len(self.lower)))
        weights = lapack.solve_triangular(self.lower, self.whitened + normals, transpose=True)
        coefficients = np.column_stack([np.ones(count), -self.operator.multiply_scales(weights)])
        return weights, posterior.draw_values(coefficients, rng)

    def multiply_weight_covariance(self, vectors: Array) -> Array:
        return lapack.solve_triangular(
            self.lower, lapack.solve_triangular(self.lower, vectors), transpose=True
        )

    def compute_quadratic_forms(self, rows: Array) -> Array:
        if len(rows) > 2 * len(self.lower):
            # On many rows, a product is twice as fast as a triangular solve.
            whitened = lapack.multiply_triangular(self._inverse, rows)
        else:
            whitened = lapack.solve_triangular(self.lower, rows)
        return np.einsum("ij,ij->i", whitened, whitened)

    @cached_property
    def _inverse(self) -> Array:
        return lapack.invert_triangular(self.lower)

    def solve(self, vectors: Array) -> Array:
        solved = self._solve_base(vectors)
        return solved - self._solve_features(
            self.multiply_weight_covariance(self.operator.multiply_features_transpose(solved))
        )

    def compute_inverse_diagonal(self) -> Array:
        solved = self._solved_design.T
        blocks = (
            self.operator.multiply_scales(solved[rows], True)
            for rows in iterate_chunks(len(solved), 4096)
        )
        return self.base.compute_inverse_diagonal() - np.concatenate(
            list(map(self.compute_quadratic_forms, blocks))
        )

    def compute_inverse(self) -> Array:
        solved = self.operator.multiply_scales(self._solved_design.T, True)
        whitened = lapack.solve_triangular(self.lower, solved)
        return lapack.update_symmetric(self.base.compute_inverse(), 1.0, whitened.T, -1.0)


class WeightFactorization(WoodburyFactorization):
    """Features plus diagonal noise, for which every quantity is cheaper in weight space."""

    def _compute_statistics(self) -> tuple[Array, Array, float]:
        design = self.operator.design
        scaled = self.values / self.noise
        log_evidence = -0.5 * (scaled @ self.values + (np.log(self.noise) + LOG_2PI).sum())
        return design.compute_gram(self.noise), scaled @ design.matrix, float(log_evidence)

    def _solve_base(self, vectors: Array) -> Array:
        return vectors / self.noise

    def compute_inverse_diagonal(self) -> Array:
        rows = max(3 * len(self.lower) + 256, 2**16 // len(self.lower))
        blocks = map(self.operator.get_feature_rows, iterate_chunks(len(self.values), rows))
        return (
            1.0 - np.concatenate(list(map(self.compute_quadratic_forms, blocks))) / self.noise
        ) / self.noise

    def compute_inverse(self) -> Array:
        return Factorization.compute_inverse(self)

    def _solve_features(self, weights: Array) -> Array:
        return self.operator.multiply_features(weights) / self.noise

    @cached_property
    def mean_weights(self) -> Array:
        return lapack.solve_triangular(self.lower, self.whitened, transpose=True)

    def compute_projected_variances(
        self, sites: IntArray, directions: Array
    ) -> tuple[Array, Array]:
        rows = self.operator.get_feature_rows(sites)
        return self.compute_quadratic_forms(rows), self.compute_quadratic_forms(directions @ rows)

    @property
    def normal_count(self) -> int:
        return self.operator.size

    def transform_standard_normals(self, normals: Array) -> tuple[Array, Array]:
        weights = lapack.solve_triangular(self.lower, self.whitened + normals, transpose=True)
        return weights, self.operator.multiply_features(weights)

    def draw_standard_normals(self, weights: Array, f: Array, rng: Rng) -> Array:
        return lapack.multiply_triangular(self.lower, weights, transpose=True) - self.whitened


class BasisOperator(WeightOperator, KernelOperator):
    """The prior of one finite-basis kernel."""

    def __init__(self, kernel: Kernel, basis: FeatureMap, design: Design, points: Array) -> None:
        super().__init__(design, basis.compute_scales(), parts=[])
        self.kernel = kernel
        self.basis = basis
        self.points = points
        self.width = points.shape[1]

    @property
    def parts(self) -> list[KernelOperator]:
        # Storing this list would create a reference cycle, which delays freeing the design.
        return [self]

    def build_matrix(self, noise: Array | float) -> Array:
        features = self.get_feature_rows(slice(None))
        matrix = np.asfortranarray(features @ features.T)
        matrix[np.diag_indices(len(matrix))] += noise
        return matrix

    def factorize_covariance(self, values: Array, noise: Array) -> BasisFactorization:
        return BasisFactorization(self, values, noise)

    def differentiate_evidence(
        self, cotangents: EvidenceCotangents, is_required: Iterator[bool]
    ) -> list[Array]:
        indices = [index for index in range(len(self.kernel.get_parameters())) if next(is_required)]
        if not indices:
            return []
        features = cotangents.differentiate_features(self.get_feature_rows(slice(None)))
        return [
            self.kernel.differentiate_features(index, self.points, self.design.matrix, features)
            for index in indices
        ]

    def whiten_values(self, values: Array) -> Array:
        return np.linalg.lstsq(self.get_feature_rows(slice(None)), values.T)[0].T

    def iterate_terms(self, term: TermIndex) -> Iterator[tuple[Kernel, FeatureMap, slice]]:
        """Yield each selected summand, its basis and the slice of its weights."""
        start = 0
        for index, part in enumerate(self.kernel.get_summands()):
            exact_design = replace_approximations(part, lambda basis: basis.remove_reference())
            basis = exact_design.convert_to_basis(self.width)
            assert basis is not None
            end = start + basis.count_functions(self.width)
            if term in (None, index):
                yield part, basis, slice(start, end)
            start = end

    def compute_features(self, query: Query, term: TermIndex) -> tuple[Array, Array]:
        """Return the features at the query, and f's residual variance given the weights.

        With the residual, the variance far from inducing points or at a new level is the exact one.
        """
        features = np.zeros((len(query.points), self.size))
        residual = np.zeros(len(query.points))
        for part, basis, weight_slice in self.iterate_terms(term):
            features[:, weight_slice] = term_features = basis.evaluate_features(query.points)
            if has_residual_variance(part):
                exact_variance = get_exact_kernel(part).evaluate_pairs(query.diagonal)
                residual += np.maximum(
                    exact_variance - np.einsum("ij,ij->i", term_features, term_features), 0.0
                )
        return features, residual

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        features, residual = self.compute_features(query, term)
        return weights @ features.T, residual

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        values = np.zeros((*weights.shape[:-1], len(query.points)))
        for part, basis, weight_slice in self.iterate_terms(term):
            term_features = basis.evaluate_features(query.points)
            values += weights[..., weight_slice] @ term_features.T
            if has_residual_variance(part):
                require_joint_memory(len(term_features))
                exact = get_exact_kernel(part)
                normals = rng.standard_normal(values.shape)
                residual = exact.evaluate_pairs(query.square) - term_features @ term_features.T
                values = draw_normal(
                    values, residual, exact.compute_rounding_scale(query.diagonal), normals
                )
        return values

    def draw_function(self, weights: Array, rng: Rng) -> SamplePath:
        functions = []
        for part, basis, weight_slice in self.iterate_terms(None):
            function = _combine_features(basis, weights[weight_slice])
            inducing = [x for x in find_approximations(part) if isinstance(x, Inducing)]
            anchors = None
            if len(inducing) == 1 and basis.count_functions(self.width) == len(inducing[0].points):
                anchors = inducing[0].points
            elif not inducing and has_residual_variance(part):
                # These points determine all the weights that the data inform.
                design = self.design.matrix[:, weight_slice]
                pivots = qr(design.T, mode="r", pivoting=True)[1]
                anchors = self.points[pivots[: design.shape[1]]]
            if anchors is not None:
                exact = DenseSolver(anchors).build_operator(get_exact_kernel(part))
                function = exact.draw_interpolant(function(anchors), rng)
            functions.append(function)
        return add_functions(functions)


def _combine_features(basis: FeatureMap, weights: Array) -> SamplePath:
    return lambda points: basis.evaluate_features(points) @ weights


class BasisFactorization(WeightFactorization, KernelFactorization):
    """The posterior under one finite-basis kernel."""

    operator: BasisOperator

    def predict_marginals(self, query: Query, term: TermIndex = None) -> tuple[Array, Array]:
        features, residual = self.operator.compute_features(query, term)
        return features @ self.mean_weights, self.compute_quadratic_forms(features) + residual

    def compute_covariance(self, pairs: Pairs) -> Array:
        def compute_rows(points: Array) -> Array:
            return self.operator.compute_features(Query(points, points), None)[0]

        residual = sum(
            get_exact_kernel(part).evaluate_pairs(pairs) - basis.evaluate_pairs(pairs)
            for part, basis, _ in self.operator.iterate_terms(None)
            if has_residual_variance(part)
        )
        return (
            pairs.compute_inner_products(
                lambda points: lapack.solve_triangular(self.lower, compute_rows(points))
            )
            + residual
        )
