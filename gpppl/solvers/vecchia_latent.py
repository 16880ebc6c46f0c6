"""The Vecchia approximation of a latent f, for any likelihood.

The prior has a sparse precision, and is exactly that of the model's graph. The posterior under
Gaussian sites is only approximated, by an incomplete Cholesky factor (Schäfer, Katzfuss and Owhadi,
2021). Its density is known exactly, so the samplers correct the error as they do that of the sites.
"""

from functools import cached_property

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.formulas import Matern
from gpppl.kernels.pairs import Diagonal, Pairs
from gpppl.kernels.random_functions import SamplePath
from gpppl.solvers.base import (
    CovarianceOperator,
    Factorization,
    FeatureOperator,
    KernelFactorization,
    KernelOperator,
    KernelSolver,
    Query,
    TermIndex,
)
from gpppl.solvers.sparse_root import SparseRoot
from gpppl.solvers.unique_inputs import compute_normal_log_density
from gpppl.solvers.vecchia import NeighborSolver, SplitPrior
from gpppl.solvers.vecchia_response import ResponseSolver, select_pilot
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.errors import SolverLimitError, UnsupportedModelError
from gpppl.utils.types import Array, IntArray, Rng

SMOOTH_NUGGET = 1e-4
"""Without this fraction of its variance, a smooth term's incomplete factorization diverges."""
_MAX_ITERATIONS = 60
_MEAN_TOLERANCE = 1e-4
"""Of the squared error of the mean, in posterior sds. It changes the efficiency only."""
_SOLVE_TOLERANCE = 1e-18
"""Of the squared error of `solve`, relative to that of zero."""
_PROBE_COUNT = 32
"""The draws from which the marginal variances are estimated."""
_MAX_EXACT_VARIANCES = 500
_COST_FACTOR = 5
"""The incomplete factor and the conjugate gradients cost about four times the prior's factor."""


class LatentSolver(NeighborSolver):
    """The solver whose Φ is the sparse root of the field, followed by the features."""

    display_name = "Vecchia"
    has_exact_posterior = False
    requires_root_op = True

    def build_operator(self, kernel: Kernel) -> LatentOperator:
        return LatentOperator(SplitPrior(self, kernel), kernel)

    @property
    def weight_count(self) -> int:
        return len(self.points) + self.basis_solver.feature_count

    def select_nugget(self, term: Kernel) -> float:
        leaves = term.iterate_leaves()
        is_rough = any(isinstance(leaf, Matern) and leaf.smoothness < 2 for leaf in leaves)
        is_complete = self.neighbor_count >= len(self.points) - 1
        return self.nugget if is_rough or is_complete else SMOOTH_NUGGET

    @property
    def flops(self) -> float:
        return _COST_FACTOR * super().flops

    @property
    def nbytes(self) -> int:
        return 2 * super().nbytes

    @cached_property
    def probes(self) -> Array:
        """Fixed standard normals, so that estimated variances are a smooth function of θ."""
        return np.random.default_rng(0).standard_normal((_PROBE_COUNT, len(self.points)))

    def integrate_latent_values(self) -> KernelSolver:
        return ResponseSolver(self.points, self.kernel, self.nugget)

    def select_pilot(self) -> tuple[IntArray, KernelSolver] | None:
        return select_pilot(self, self.search)


class LatentOperator(KernelOperator):
    """A prior whose weights are the field's standardized errors, then those of the features."""

    def __init__(self, prior: SplitPrior, kernel: Kernel) -> None:
        self.prior = prior
        self.kernel = kernel
        self.points = prior.points
        self.size = prior.solver.weight_count
        self.nugget = prior.nugget

    @cached_property
    def root(self) -> SparseRoot:
        return self.prior.build_root(0.0)

    @property
    def variance(self) -> Array:
        """The kernel's variance, which the approximation nearly reproduces."""
        variance = self.kernel.evaluate_pairs(Diagonal(self.points))
        return variance + self.nugget + np.zeros(len(self.points))

    def _split_weights(self, weights: Array) -> tuple[Array, Array]:
        """Return the field's values, and the features' weights."""
        count = len(self.points)
        return self.root.multiply(weights[..., :count]), weights[..., count:]

    def multiply_root(self, weights: Array) -> Array:
        field_values, feature_weights = self._split_weights(weights)
        return field_values + feature_weights @ self.prior.features

    def multiply_root_transpose(self, vectors: Array) -> Array:
        parts = self.root.multiply(vectors, transpose=True), vectors @ self.prior.features.T
        return np.concatenate(parts, axis=-1)

    def build_matrix(self, noise: Array | float) -> Array:
        features = self.prior.features
        matrix = self.root.multiply_covariance(np.eye(len(self.points))) + features.T @ features
        matrix[np.diag_indices(len(matrix))] += noise
        return matrix.T

    def whiten_values(self, values: Array) -> Array:
        if len(self.prior.features):
            raise UnsupportedModelError(
                "f does not determine the weights of this Vecchia GP's finite terms. "
                "Keep its weights in var_names, or leave out f as well."
            )
        return self.root.solve(values)

    def factorize_covariance(self, values: Array, noise: Array) -> LatentFactorization:
        return LatentFactorization(self, self, self.prior.features, values, noise)

    def factorize_with_features(
        self, operator: FeatureOperator, values: Array, noise: Array
    ) -> Factorization:
        features = np.vstack([self.prior.features, operator.get_feature_rows(slice(None)).T])
        return LatentFactorization(operator, self, features, values, noise)

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        field_values, feature_weights = self._split_weights(weights)
        return self.prior.predict_given_weights(query, field_values, 0.0, feature_weights, term)

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        field_values, feature_weights = self._split_weights(weights)
        return self.prior.draw_given_weights(query, field_values, 0.0, feature_weights, term, rng)

    def draw_function(self, weights: Array, rng: Rng) -> SamplePath:
        field_values, feature_weights = self._split_weights(weights)
        return self.prior.draw_function(field_values, 0.0, feature_weights, rng)


def _invert_lower(gram: Array) -> tuple[Array, float]:
    """Return L⁻¹ and log det L, for LLᵀ = I + `gram`."""
    lower = np.linalg.cholesky(np.eye(len(gram)) + (gram + gram.T) / 2)
    return np.linalg.inv(lower), float(np.log(lower.diagonal()).sum())


class LatentFactorization(KernelFactorization):
    """An approximate posterior q(f) = N(`mean`, Ψ(I + JᵀJ)Ψᵀ), with a sparse root Ψ.

    J has a row for each feature. The features' weights given f have their exact distribution.
    `log_evidence` is the value for which q is exact at its mean.
    """

    is_exact = False

    def __init__(
        self,
        operator: CovarianceOperator,
        field: LatentOperator,
        features: Array,
        values: Array,
        noise: Array,
    ) -> None:
        self.operator = operator
        self.values = values
        self.noise = noise
        self._field = field
        self._features = features
        self._prior_root = field.root
        self._root = field.root.add_precisions(1 / noise)

        # The prior precision of f is that of the field, less the Gram matrix of `_downdate`.
        whitened = self._prior_root.solve(features)
        self._prior_inverse, prior_log_determinant = _invert_lower(whitened @ whitened.T)
        self._whitened_features = self._prior_inverse @ whitened
        self._downdate = self._prior_root.solve(self._whitened_features, transpose=True)

        vectors = np.vstack([values, features])
        absorbed = self._solve_field(vectors / noise, _MEAN_TOLERANCE)
        misfits = self._compute_misfits(vectors, absorbed)
        self._weight_inverse = _invert_lower(misfits[1:] @ misfits[1:].T)[0]
        self._feature_misfits = self._weight_inverse @ misfits[1:]
        # These rows span the features, less the part of them that the field would absorb.
        self._updates = self._weight_inverse @ (features - absorbed[1:])
        self.mean = absorbed[0] + self._feature_misfits @ misfits[0] @ self._updates
        self._whitened_updates = self._root.solve(self._updates)
        gram = self._whitened_updates @ self._whitened_updates.T
        self._update_inverse, log_determinant = _invert_lower(gram)

        self._prior_squares = self._compute_prior_squares(self.mean)
        self._site_log_density = compute_normal_log_density(values - self.mean, noise).sum()
        self.log_evidence = float(
            self._site_log_density
            - 0.5 * self._prior_squares
            + (self._root.log_determinant + log_determinant)
            - (self._prior_root.log_determinant + prior_log_determinant)
        )
        if not np.isfinite(self.log_evidence):
            raise SolverLimitError(
                f"The incomplete Cholesky factorization diverged for {field.kernel!r}. "
                "Use more neighbors, or for so smooth a field, gpppl.approximate."
            )

    def _solve_field(self, vectors: Array, tolerance: Array | float) -> Array:
        """Divide each row by the field's posterior precision, by conjugate gradients."""
        solution = np.zeros(vectors.shape)
        residual = vectors.copy()
        direction = self._root.multiply_covariance(residual)
        error = np.vecdot(residual, direction)
        for iteration in range(_MAX_ITERATIONS):
            is_active = error > (tolerance if iteration else 0.0)
            if not is_active.any():
                break
            active = direction[is_active]
            product = self._prior_root.multiply_precision(active) + active / self.noise
            step = (error[is_active] / np.vecdot(active, product))[:, None]
            solution[is_active] += step * active
            residual[is_active] -= step * product
            preconditioned = self._root.multiply_covariance(residual[is_active])
            new_error = np.vecdot(residual[is_active], preconditioned)
            direction[is_active] = preconditioned + (new_error / error[is_active])[:, None] * active
            error[is_active] = new_error
        return solution

    def _compute_misfits(self, vectors: Array, fitted: Array) -> Array:
        """Return rows whose Gram matrix is V(K + S)⁻¹Vᵀ, with K the field's covariance.

        Its error is of second order in that of `fitted`, the field's mean given each vector.
        """
        return np.hstack([(vectors - fitted) / np.sqrt(self.noise), self._prior_root.solve(fitted)])

    def _compute_prior_squares(self, f: Array) -> Array:
        whitened = self._prior_root.solve(f)
        weights = whitened @ self._whitened_features.T
        residuals = whitened - weights @ self._whitened_features
        feature_weights = weights @ self._prior_inverse
        return np.vecdot(residuals, residuals) + np.vecdot(feature_weights, feature_weights)

    def _multiply_prior_precision(self, vectors: Array) -> Array:
        product = self._prior_root.multiply_precision(vectors)
        return product - vectors @ self._downdate.T @ self._downdate

    def _whiten_offsets(self, f: Array) -> tuple[Array, Array]:
        """Return the most probable normals that generate `f`: the field's, then the features'."""
        whitened = self._root.solve(f - self.mean)
        inverse = self._update_inverse
        normals = whitened @ self._whitened_updates.T @ inverse.T @ inverse
        return whitened - normals @ self._whitened_updates, normals

    def compute_site_log_density(self, f: Array) -> Array:
        """Return the log of the evidence times q(f), over the prior density of f."""
        squares = sum(np.vecdot(normals, normals) for normals in self._whiten_offsets(f))
        prior_squares = self._compute_prior_squares(f) - self._prior_squares
        return self._site_log_density + 0.5 * (prior_squares - squares)

    def compute_site_gradient(self, f: Array) -> Array:
        posterior_term = self._root.solve(self._whiten_offsets(f)[0], transpose=True)
        return self._multiply_prior_precision(f) - posterior_term

    def _multiply_covariance(self, vectors: Array) -> Array:
        return self._root.multiply_covariance(vectors) + vectors @ self._updates.T @ self._updates

    def multiply_posterior_covariance(self, vectors: Array) -> tuple[Array, Array]:
        product = self._multiply_covariance(vectors)
        return product, self._multiply_prior_precision(product)

    def compute_projected_variances(
        self, sites: IntArray, directions: Array
    ) -> tuple[Array, Array]:
        rows = np.vstack([np.eye(len(sites)), directions])
        variances = ((rows @ self._updates[:, sites].T) ** 2).sum(axis=1)
        for chunk in iterate_chunks(len(rows), 32):
            embedded = np.zeros((chunk.stop - chunk.start, len(self.values)))
            embedded[:, sites] = rows[chunk]
            whitened = self._root.multiply(embedded, transpose=True)
            variances[chunk] += np.vecdot(whitened, whitened)
        return variances[: len(sites)], variances[len(sites) :]

    @cached_property
    def alpha(self) -> Array:
        return (self.values - self.mean) / self.noise

    def solve(self, vectors: Array) -> Array:
        def fit_field(rows: Array) -> Array:
            scaled = rows / self.noise
            return self._solve_field(scaled, _SOLVE_TOLERANCE * np.vecdot(scaled, rows))

        rows = np.atleast_2d(vectors)
        if len(self._features):
            whitened = self._compute_misfits(rows, fit_field(rows)) @ self._feature_misfits.T
            rows = rows - whitened @ self._weight_inverse @ self._features
        fitted = fit_field(rows)
        # Both forms are equal. Each amplifies the error of `fitted` where the other does not.
        is_noisy = self.noise * self._prior_root.compute_precision_diagonal() > 1
        forms = (rows - fitted) / self.noise, self._prior_root.multiply_precision(fitted)
        return np.where(is_noisy, *forms).reshape(vectors.shape)

    def compute_inverse_diagonal(self) -> Array:
        """Estimate each variance as that given the other values, plus that of its mean."""
        prior_root = self._prior_root
        count = len(self.values)
        precisions = prior_root.compute_precision_diagonal()
        solver = self._field.prior.solver
        assert isinstance(solver, LatentSolver)
        is_small = count <= _MAX_EXACT_VARIANCES
        normals = np.eye(count) if is_small else solver.probes / np.sqrt(_PROBE_COUNT)
        draws = self._root.multiply(normals)
        pulls = precisions * draws - prior_root.multiply_precision(draws)
        denominators = 1 + self.noise * precisions
        reductions = np.einsum("ij,ij->j", pulls, pulls) / denominators**2
        reductions += ((self._updates / self.noise) ** 2).sum(axis=0)
        # The cavity's variance is at most the prior's, which bounds the estimate's error.
        floor = 1 / (self.noise + 2 * self.operator.variance)
        return np.maximum(precisions / denominators - reductions, floor)

    @cached_property
    def mean_weights(self) -> Array:
        return self._compute_weights(self.mean, np.zeros(len(self._features)))

    def _compute_weights(self, f: Array, normals: Array) -> Array:
        """Return a draw of the weights given `f`, from a standard normal for each feature."""
        weights = (f @ self._downdate.T + normals) @ self._prior_inverse
        field_weights = self._prior_root.solve(f - weights @ self._features)
        return np.concatenate([field_weights, weights], axis=-1)

    @property
    def normal_count(self) -> int:
        return len(self.values) + 2 * len(self._features)

    def transform_standard_normals(self, normals: Array) -> tuple[Array, Array]:
        count = len(self.values)
        update_normals, weight_normals = np.split(normals[..., count:], 2, axis=-1)
        f = self.mean + self._root.multiply(normals[..., :count]) + update_normals @ self._updates
        return self._compute_weights(f, weight_normals), f

    def draw_standard_normals(self, weights: Array, f: Array, rng: Rng) -> Array:
        field_normals, update_normals = self._whiten_offsets(f)
        errors = rng.standard_normal(len(self._features)) @ self._update_inverse
        feature_weights = weights[len(self.values) :]
        weight_normals = np.linalg.solve(self._prior_inverse.T, feature_weights)
        return np.concatenate(
            [
                field_normals - errors @ self._whitened_updates,
                update_normals + errors,
                weight_normals - self._downdate @ f,
            ]
        )

    def predict_marginals(self, query: Query, term: TermIndex = None) -> tuple[Array, Array]:
        """Extend q to new inputs, with one triangular solve for each of them."""
        prior = self._field.prior
        members, coefficients, variances = prior.regress_field(query, 0.0, term)
        features, residual = prior.compute_features(query, term)
        means = np.empty(len(members))
        variances += residual
        for rows in iterate_chunks(len(members), 2**21 // len(self.values)):
            vectors = np.zeros((rows.stop - rows.start, len(self.values)))
            indices = np.arange(len(vectors))[:, None], members[rows, :-1]
            np.add.at(vectors, indices, coefficients[rows])
            loadings = (features[rows] - vectors @ self._features.T) @ self._prior_inverse.T
            vectors += loadings @ self._downdate
            means[rows] = vectors @ self.mean
            variances[rows] += np.vecdot(vectors, self._multiply_covariance(vectors))
            variances[rows] += np.vecdot(loadings, loadings)
        return means, variances

    def compute_covariance(self, pairs: Pairs) -> Array:
        raise UnsupportedModelError("A latent Vecchia GP has no closed-form posterior covariance.")
