"""The interface of every solver. It requires neither a dense K nor a triangular Φ.

At n distinct inputs a zero-mean GP is f = Φω with ω ~ N(0, I) and ΦΦᵀ = K. It is observed as
values = f + ε, with ε ~ N(0, S) and S diagonal. Vectors lie along the last axis, and may be
stacked along a first one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import ClassVar, cast

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.pairs import Diagonal, Grid, Pairs
from gpppl.kernels.random_functions import SamplePath, draw_prior_function
from gpppl.solvers.block_diagonal import BlockLayout
from gpppl.solvers.design import Design
from gpppl.solvers.unique_inputs import LOG_2PI, UniqueInputs
from gpppl.utils.types import (
    Array,
    BoolArray,
    IntArray,
    Rng,
)

type TermIndex = int | None
"""The index of one summand of the kernel, or None for all of it."""


class Query:
    """New inputs, with the geometry that all hyperparameter values share."""

    def __init__(self, points: Array, fitted: Array) -> None:
        self.points = points
        self.fitted = fitted
        self.diagonal = Diagonal(points)
        self.cross = Grid(points, fitted)
        self.cache: dict[Hashable, IntArray] = {}
        """The index arrays that solvers have computed for these inputs, under their own keys."""
        self._cache: dict[Hashable, object] = {}

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Cache a solver's own geometry of these inputs by `key`."""
        if key not in self._cache:
            self._cache[key] = compute()
        return cast(T, self._cache[key])

    @cached_property
    def square(self) -> Grid:
        return Grid(self.points, self.points)

    @cached_property
    def matches(self) -> tuple[IntArray, IntArray]:
        """The indices, in `points` and in `fitted`, of the points that are in both."""
        groups = UniqueInputs(np.vstack([self.fitted, self.points])).index
        group_to_fitted = np.full(groups.max() + 1, -1)
        group_to_fitted[groups[: len(self.fitted)]] = np.arange(len(self.fitted))
        fitted_indices = group_to_fitted[groups[len(self.fitted) :]]
        return np.flatnonzero(fitted_indices >= 0), fitted_indices[fitted_indices >= 0]

    @cached_property
    def merged_times(self) -> tuple[Array, IntArray, IntArray]:
        """The first column of `fitted`, then of `points`, sorted: its gaps, order and ranks."""
        times = np.concatenate([self.fitted[:, 0], self.points[:, 0]])
        order = np.argsort(times, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        return np.diff(times[order], prepend=times[order[0]]), order, ranks


class Solver[K](ABC):
    """The work that depends on the inputs alone. `K` is what `build_operator` takes."""

    points: Array
    """Shape (point_count, width)."""
    display_name: ClassVar[str]
    feature_count: int = 0
    """The number of finite-basis functions."""
    is_finite_basis: bool = False
    """Whether the weights are those of basis functions, with none for individual points."""
    has_cubic_cost: bool = False
    """Whether it factorizes a dense matrix with a row per point."""
    caches_gram: bool = False
    """Whether `factorize_covariance` is much cheaper when the noise is unchanged up to scale."""
    supports_gradient: bool = False
    """Whether its operators implement `differentiate_evidence`."""
    has_exact_posterior: bool = True
    """If False, a factorization only proposes, and is not `is_exact`."""
    requires_root_op: bool = False
    """Whether Φ has no explicit graph, so that a model of any size needs the Op."""

    @abstractmethod
    def build_operator(self, kernel: K, /) -> CovarianceOperator:
        """Return the prior at `points`, for a kernel with numeric parameters."""

    def exclude_points(self, is_excluded: BoolArray) -> Solver[K]:
        """Return a solver for values whose noise is practically infinite at these points."""
        return self

    def select_pilot(self) -> tuple[IntArray, Solver[K]] | None:
        """Return the indices of a subset of the points and its solver, if that is much cheaper."""
        return None

    @property
    def weight_count(self) -> int:
        """The length of ω."""
        return self.feature_count if self.is_finite_basis else len(self.points)

    @property
    def supports_root_op(self) -> bool:
        """Whether a large model's graph should compute Φω through an Op that calls this solver.

        Otherwise the graph contains Φ explicitly.
        """
        return not self.has_cubic_cost

    @property
    def chunk_size(self) -> int:
        """The number of new inputs to predict at once, so that the work fits in the CPU cache."""
        return max(2**17 // len(self.points), 128)

    @property
    @abstractmethod
    def flops(self) -> float:
        """The approximate cost of one `factorize_covariance`."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory held by one operator and one factorization of it."""


class KernelSolver(Solver[Kernel]):
    """The solver of a single kernel."""

    group_layout: BlockLayout | None = None
    """Set if `points` form groups between which the covariance is zero."""

    @property
    def has_groups(self) -> bool:
        """Whether it or one of its summands has a `group_layout`."""
        return self.group_layout is not None

    def list_summands(self) -> list[tuple[KernelSolver, IntArray]]:
        """Return the solver of each of an operator's `summands`, and each point's index in it."""
        return [(self, np.arange(len(self.points)))]

    @abstractmethod
    def build_operator(self, kernel: Kernel, /) -> KernelOperator: ...

    def exclude_points(self, is_excluded: BoolArray) -> KernelSolver:
        return self

    def select_pilot(self) -> tuple[IntArray, KernelSolver] | None:
        return None

    def integrate_latent_values(self) -> KernelSolver:
        """Return the solver for observations with Gaussian noise, in a model that has no f."""
        return self


class CovarianceOperator(ABC):
    """The prior at the inputs, for one value of the hyperparameters. Φ has shape (n, size)."""

    size: int
    """The number of weights ω."""
    nugget: Array | float = 0.0
    """What K's diagonal includes beyond the kernel's variance, for an operator of one kernel."""

    @property
    @abstractmethod
    def variance(self) -> Array:
        """The diagonal of K, with shape (n,)."""

    @property
    @abstractmethod
    def parts(self) -> list[KernelOperator]:
        """The independent GPs that sum to this one. ω is the concatenation of their weights."""

    @property
    def base(self) -> CovarianceOperator | None:
        """The operator without its finite-basis features, or None if it has nothing else."""
        return self

    def require_features(self) -> FeatureOperator:
        """Return the finite-basis view of an operator whose solver has `feature_count` > 0."""
        raise TypeError(f"{type(self).__name__} has no finite-basis features.")

    @abstractmethod
    def multiply_root(self, weights: Array) -> Array:
        """Return Φω, from shape (..., size) to (..., n)."""

    def multiply_root_at(self, weights: Array, indices: IntArray) -> Array:
        """Return the entries of Φω at `indices`."""
        return self.multiply_root(weights)[..., indices]

    def extract_base_values(self, weights: Array, f: Array, indices: IntArray) -> Array:
        """Return the part of f = Φω that is due to `base`, at `indices`."""
        return f[..., indices]

    @abstractmethod
    def multiply_root_transpose(self, vectors: Array) -> Array:
        """Return Φᵀv, from shape (..., n) to (..., size)."""

    @abstractmethod
    def factorize_covariance(self, values: Array, noise: Array) -> Factorization:
        """Condition on `values` with variances `noise`, of shape (n,). May raise LinAlgError."""

    def factorize_with_features(
        self, operator: FeatureOperator, values: Array, noise: Array
    ) -> Factorization | None:
        """Factorize `operator`, whose `base` this is. None if Woodbury's identity will do."""
        return None

    def factorize_with_gram(
        self, values: Array, noise: Array, others: Array
    ) -> tuple[Factorization, Array]:
        """Return `factorize_covariance`, and its `compute_gram` of `values` stacked on `others`."""
        factorization = self.factorize_covariance(values, noise)
        return factorization, factorization.compute_gram(np.vstack([values, others]))


class FeatureOperator(CovarianceOperator):
    """An operator whose Φ ends with the columns `design` · `scales`."""

    design: Design
    scales: Array | float
    """A scalar, a factor per feature, or a lower-triangular matrix."""
    start: int
    """The index in ω of the first feature's weight."""

    def require_features(self) -> FeatureOperator:
        return self

    @abstractmethod
    def multiply_scales(self, vectors: Array, transpose: bool = False) -> Array:
        """Multiply each vector by `scales`, or by its transpose."""

    @abstractmethod
    def get_feature_rows(self, sites: IntArray | slice) -> Array:
        """Return the features at `sites`, with shape (site_count, feature_count)."""


class EvidenceCotangents(ABC):
    """The derivatives of the log evidence with respect to one kernel's values at its points."""

    @abstractmethod
    def differentiate_covariance(self) -> Array:
        """Return the derivative for each entry of K, in a lower triangle that is read-only."""

    @abstractmethod
    def differentiate_features(self, features: Array) -> Array:
        """Return the derivative for each entry of `features`, whose Gram matrix is K."""

    def differentiate_block_entries(self) -> Array | None:
        """Return the derivative for each of `compute_block_entries`, if that is the cheapest."""
        return None


class KernelOperator(CovarianceOperator):
    """A prior that comes from one kernel, and so extends to new inputs."""

    kernel: Kernel
    points: Array

    @property
    def parts(self) -> list[KernelOperator]:
        return [self]

    @property
    def summands(self) -> list[KernelOperator]:
        """The terms that a grouped sum may treat separately. ω concatenates their weights."""
        return [self]

    def compute_block_entries(self) -> Array:
        """Return K within the solver's `group_layout`, or within one block, as read-only pairs."""
        return self.build_matrix(0.0)[np.tril_indices(len(self.points))]

    def differentiate_summands(
        self, cotangents: Iterator[EvidenceCotangents], is_required: Iterator[bool]
    ) -> list[Array]:
        """Like `differentiate_evidence`, given the next cotangents for each of `summands`."""
        return self.differentiate_evidence(next(cotangents), is_required)

    def get_term(self, term: TermIndex) -> Kernel:
        return self.kernel if term is None else self.kernel.get_summands()[term]

    @abstractmethod
    def build_matrix(self, noise: Array | float) -> Array:
        """Return a new (n, n) array in Fortran order, with K + S in its lower triangle."""

    def differentiate_evidence(
        self, cotangents: EvidenceCotangents, is_required: Iterator[bool]
    ) -> list[Array]:
        """Return the gradient for each of the kernel's parameters for which a flag is true."""
        raise TypeError(f"{type(self).__name__} has no gradient.")

    @abstractmethod
    def whiten_values(self, values: Array) -> Array:
        """Return weights for which Φω = `values`."""

    @abstractmethod
    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        """Return f's mean for each ω, and its variance, at new inputs; or those of one `term`."""

    @abstractmethod
    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        """Draw f jointly at new inputs, given the weights."""

    def draw_function(self, weights: Array, rng: Rng) -> SamplePath:
        """Draw f as a function of new inputs, given one vector of weights."""
        return self.draw_interpolant(self.multiply_root(weights), rng)

    def draw_interpolant(self, values: Array, rng: Rng) -> SamplePath:
        """Draw a function that equals `values` at `points`, by pathwise conditioning."""
        kernel = self.kernel
        fitted = self.points
        prior_draw = draw_prior_function(kernel, fitted[0], rng)
        alpha = self.factorize_covariance(values - prior_draw(fitted), np.zeros(len(fitted))).alpha
        return lambda x: prior_draw(x) + kernel.evaluate_pairs(Grid(x, fitted)) @ alpha

    @abstractmethod
    def factorize_covariance(self, values: Array, noise: Array) -> KernelFactorization: ...


class SubsetPosterior(ABC):
    """The posterior of f at a few points, given any linear combination of some vectors V."""

    @abstractmethod
    def draw_values(self, coefficients: Array, rng: Rng) -> Array:
        """Draw f at the points, once given each row of `coefficients` @ V."""


class Factorization(ABC):
    """One factorization of K + S. `values` and `noise` have shape (n,)."""

    operator: CovarianceOperator
    values: Array
    noise: Array
    log_evidence: float
    is_exact: ClassVar[bool] = True
    """False if the posterior and `log_evidence` are approximate.

    `compute_site_log_density` is then defined so that the prior times it equals their product.
    """

    @property
    def feature_view(self) -> FeatureFactorization | None:
        """The posterior of the finite-basis weights, or None if there are none."""
        return None

    @abstractmethod
    def solve(self, vectors: Array) -> Array:
        """(K + S)⁻¹v."""

    @abstractmethod
    def compute_inverse_diagonal(self) -> Array:
        """The diagonal of (K + S)⁻¹."""

    def compute_inverse(self) -> Array:
        """(K + S)⁻¹, in the lower triangle of a new array in Fortran order."""
        return np.asfortranarray(self.solve(np.eye(len(self.values))).T)

    def list_summand_cotangents(self) -> list[EvidenceCotangents] | None:
        """Return the cotangents of each part's `summands`, and set `inverse_diagonal`.

        None means that they follow from `compute_inverse` and `solve`.
        """
        return None

    def compute_gram(self, vectors: Array) -> Array:
        """V(K + S)⁻¹Vᵀ."""
        return vectors @ self.solve(vectors).T

    @cached_property
    def inverse_diagonal(self) -> Array:
        return self.compute_inverse_diagonal()

    @cached_property
    def alpha(self) -> Array:
        return self.solve(self.values)

    @cached_property
    def mean(self) -> Array:
        return self.values - self.noise * self.alpha

    @cached_property
    def variance(self) -> Array:
        return np.maximum(self.noise * (1.0 - self.noise * self.inverse_diagonal), 0.0)

    def compute_cavity(self) -> tuple[Array, Array]:
        """The mean and variance of each f given all the other values."""
        predictive = 1.0 / self.inverse_diagonal
        return self.values - self.alpha * predictive, np.maximum(predictive - self.noise, 0.0)

    def multiply_posterior_covariance(self, vectors: Array) -> tuple[Array, Array]:
        """Σv, with Σ the posterior covariance of f; and the t for which Σv = Kt."""
        scaled = self.noise * vectors
        solved = self.solve(scaled)
        return scaled - self.noise * solved, solved

    def multiply_site_covariance(self, vectors: Array) -> Array:
        """Σv for what the sites observe, which is f unless they have a common shift."""
        return self.multiply_posterior_covariance(vectors)[0]

    def compute_site_log_density(self, f: Array) -> Array:
        """The log density of `values` given f, of shape (..., n). Requires positive noise."""
        squares = (f - self.values) ** 2 @ (1 / self.noise)
        return -0.5 * (squares + np.log(self.noise).sum() + LOG_2PI * len(self.noise))

    def compute_site_gradient(self, f: Array) -> Array:
        """The gradient of `compute_site_log_density`."""
        return (self.values - f) / self.noise

    def compute_projected_variances(
        self, sites: IntArray, directions: Array
    ) -> tuple[Array, Array]:
        """Return f's variance at `sites`, and that of `directions` times its values there."""
        embedded = np.zeros((len(directions), len(self.values)))
        embedded[:, sites] = directions
        projected = (self.multiply_posterior_covariance(embedded)[0] * embedded).sum(axis=1)
        return self.variance[sites], projected

    @cached_property
    def mean_weights(self) -> Array:
        return self.operator.multiply_root_transpose(self.alpha)

    @property
    def normal_count(self) -> int:
        """The number of standard normals per draw."""
        return self.operator.size + len(self.values)

    def transform_standard_normals(self, normals: Array) -> tuple[Array, Array]:
        """Turn standard normals into a posterior draw of ω and f.

        This is Matheron's rule: draw from the prior, then correct by the data's residual.
        """
        weights, shifted, alpha = self._solve_perturbed(normals)
        return weights + self.operator.multiply_root_transpose(alpha), shifted - self.noise * alpha

    def reduce_to_subset(self, indices: IntArray) -> SubsetPosterior | None:
        """Return f's posterior at the increasing `indices`, or None if a draw needs all of f.

        V is `values`, stacked on the `others` of `factorize_with_gram`.
        """
        return None

    def draw_subset(self, indices: IntArray, count: int, rng: Rng) -> tuple[Array, Array]:
        """Draw the features' weights, and the part of f due to `operator.base` at `indices`."""
        if posterior := self.reduce_to_subset(indices):
            return np.empty((count, 0)), posterior.draw_values(np.ones((count, 1)), rng)
        base = self.operator.base
        assert base is not None
        normals = rng.standard_normal((count, self.normal_count))
        weights, f = self.transform_standard_normals(normals)
        return weights[:, base.size :], self.operator.extract_base_values(weights, f, indices)

    def draw_standard_normals(self, weights: Array, f: Array, rng: Rng) -> Array:
        """Draw standard normals that `transform_standard_normals` maps to `weights` and `f`."""
        # The α of Matheron's rule is independent of its result.
        alpha = self._solve_perturbed(rng.standard_normal(self.normal_count))[2]
        errors = (self.values - f - self.noise * alpha) / self._noise_sd
        return np.concatenate([weights - self.operator.multiply_root_transpose(alpha), errors])

    def _solve_perturbed(self, normals: Array) -> tuple[Array, Array, Array]:
        weights = normals[..., : self.operator.size]
        errors = normals[..., self.operator.size :]
        shifted = self.values - self._noise_sd * errors
        return weights, shifted, self.solve(shifted - self.operator.multiply_root(weights))

    @cached_property
    def _noise_sd(self) -> Array:
        return np.sqrt(self.noise)


class FeatureFactorization(Factorization):
    """A factorization that also holds the posterior covariance of the features' weights."""

    operator: FeatureOperator

    @property
    def feature_view(self) -> FeatureFactorization:
        return self

    @abstractmethod
    def multiply_weight_covariance(self, vectors: Array) -> Array:
        """Multiply vectors of shape (..., feature_count) by that covariance."""

    @abstractmethod
    def compute_quadratic_forms(self, rows: Array) -> Array:
        """Return the posterior variance of each row times the features' weights."""


class KernelFactorization(Factorization):
    """The posterior under one kernel, which extends to new inputs."""

    @abstractmethod
    def predict_marginals(self, query: Query, term: TermIndex = None) -> tuple[Array, Array]:
        """The mean and variance of f at new inputs, or of one term of a sum."""

    @abstractmethod
    def compute_covariance(self, pairs: Pairs) -> Array:
        """The posterior covariance of each pair."""
