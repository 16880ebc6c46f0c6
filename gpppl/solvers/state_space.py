"""The solver for Matérn kernels on one input, O(n). Periodic terms and bases may join them.

Its Φ is the Cholesky factor of K, as the dense solver's is, so the weights mean the same.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from gpppl.kernels.algebra import NUGGET, Kernel, Product
from gpppl.kernels.approximations import Harmonics, has_inducing_points
from gpppl.kernels.feature_maps import FeatureMap
from gpppl.kernels.formulas import Periodic
from gpppl.kernels.fourier_series import count_required_harmonics
from gpppl.kernels.pairs import Diagonal, Grid, Pairs
from gpppl.kernels.parameters import is_symbolic
from gpppl.solvers.base import (
    Factorization,
    KernelFactorization,
    KernelOperator,
    KernelSolver,
    Query,
    TermIndex,
)
from gpppl.solvers.chain import Chain
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.kalman_filter import KalmanFilter
from gpppl.solvers.segments import SegmentedSeries, supports_segments
from gpppl.solvers.unique_inputs import LOG_2PI, MIN_LONG_ROW_COUNT
from gpppl.utils.errors import SolverLimitError
from gpppl.utils.memory import get_memory_limit
from gpppl.utils.types import (
    Array,
    IntArray,
    Rng,
)

SERIES_TOLERANCE = 1e-12
"""The fraction of a periodic term's variance that its truncated series omits."""
_MAX_HARMONICS = 2000
_MAX_SAMPLED_HARMONICS = 400
"""The limit for a random lengthscale, so that searching its extremes has a bounded cost."""
_MAX_DENSE_POINTS = 6000
_MIN_MEAN_SEGMENT_LENGTH = 16
"""With shorter segments, drawing a subset costs more than drawing all of f."""
_SEGMENT_COUNT = 8
"""One for each SIMD lane of `segment_filter`."""


@dataclass
class Summand:
    """A Matérn kernel, or none, times finite bases."""

    matern: Kernel | None
    factors: list[Kernel]

    @property
    def order(self) -> int:
        return self.matern.state_space_order if self.matern else 1

    @property
    def rate(self) -> float:
        if self.matern is None:
            return 0.0
        return np.sqrt(2 * self.order - 1) / np.ravel(self.matern.get_parameter("ls"))[0]

    @cached_property
    def basis(self) -> FeatureMap:
        factors = [_build_series(k) if isinstance(k, Periodic) else k for k in self.factors]
        basis = Product.from_operands(1.0, *factors).convert_to_basis(1)
        assert basis is not None
        return basis

    @property
    def is_time_invariant(self) -> bool:
        return all(factor.is_constant for factor in self.factors)


def _build_series(periodic: Periodic) -> Harmonics:
    ls = 0.5 if periodic.ls is None or is_symbolic(periodic.ls) else np.ravel(periodic.ls)[0]
    return Harmonics(periodic, count_required_harmonics(ls, SERIES_TOLERANCE, _MAX_HARMONICS))


def split_terms(kernel: Kernel) -> list[Summand] | None:
    """Return the kernel's summands in state-space form, or None if it has no such form."""
    if has_inducing_points(kernel):
        return None
    terms = []
    for term in kernel.get_summands():
        parts = term.get_factors()
        materns = [part for part in parts if part.state_space_order]
        others = [part for part in parts if part not in materns]
        if len(materns) > 1 or not all(
            isinstance(k, Periodic) or k.convert_to_basis(1) for k in others
        ):
            return None
        terms.append(Summand(next(iter(materns), None), others))
    return terms


def _compute_gaps(times: Array) -> Array:
    gaps = np.empty(len(times))
    gaps[0] = 0.0
    np.subtract(times[1:], times[:-1], out=gaps[1:])
    return gaps


def _count_states(terms: list[Summand]) -> int:
    return sum(
        term.order * (1 if term.is_time_invariant else term.basis.count_functions(1))
        for term in terms
    )


def _count_harmonics(terms: list[Summand]) -> int:
    """The length of the longest series of a periodic factor."""
    factors = (factor for term in terms for factor in term.factors)
    return max((_build_series(k).harmonics for k in factors if isinstance(k, Periodic)), default=0)


class StateSpaceSolver(KernelSolver):
    """A Kalman filter over `points`, which must be sorted."""

    display_name = "state space"

    def __init__(self, points: Array, terms: list[Summand], nugget: float = NUGGET) -> None:
        self.points = points
        self.nugget = nugget
        self.state_size = _count_states(terms)
        self.gaps = _compute_gaps(points[:, 0])
        self._dense = DenseSolver(points, nugget)
        required_harmonics = min(_count_harmonics(terms), _MAX_HARMONICS)
        self._max_harmonics = max(required_harmonics, _MAX_SAMPLED_HARMONICS)

    def build_operator(self, kernel: Kernel) -> KernelOperator:
        terms = split_terms(kernel)
        assert terms is not None
        if all(term.is_time_invariant for term in terms):
            return StateSpaceOperator(self, kernel, terms)
        # A short periodic lengthscale needs a long series.
        state_size = _count_states(terms)
        point_count = len(self.points)
        if (
            point_count <= _MAX_DENSE_POINTS
            and self._estimate_flops(state_size) > self._dense.flops
        ):
            return self._dense.build_operator(kernel)
        if _count_harmonics(terms) > self._max_harmonics:
            requirement = f"over {self._max_harmonics:,} harmonics"
        elif (nbytes := self._estimate_bytes(state_size)) > 2**30 and nbytes > get_memory_limit():
            requirement = f"{nbytes / 1e9:,.1f} GB of memory"
        else:
            return StateSpaceOperator(self, kernel, terms)
        raise SolverLimitError(
            f"The periodic lengthscale of {kernel!r} is too short for {point_count:,} distinct "
            f"inputs: the state-space solver would need {requirement}. Use a longer ls, or at "
            f"most {_MAX_DENSE_POINTS:,} distinct inputs."
        )

    def _estimate_bytes(self, state_size: int) -> int:
        return 8 * len(self.points) * (10 + 5 * state_size) + 8 * state_size**2

    def _estimate_flops(self, state_size: int) -> float:
        return len(self.points) * (600.0 + 30 * state_size**2)

    @property
    def is_cheaper_than_dense(self) -> bool:
        return self.flops < self._dense.flops

    @property
    def chunk_size(self) -> int:
        return max(len(self.points), 2**13)

    @property
    def flops(self) -> float:
        return self._estimate_flops(self.state_size)

    @property
    def nbytes(self) -> int:
        return self._estimate_bytes(self.state_size)


class StateSpaceOperator(KernelOperator):
    """A prior whose Φ is applied by recursions, and never stored."""

    def __init__(self, solver: StateSpaceSolver, kernel: Kernel, terms: list[Summand]) -> None:
        self.solver = solver
        self.kernel = kernel
        self.terms = terms
        self.points = solver.points
        self.size = len(solver.points)
        self.is_time_invariant = all(term.is_time_invariant for term in terms)
        self._blocks = self._compute_features(
            solver.points[:1] if self.is_time_invariant else solver.points
        )
        counts = [block.shape[1] for block in self._blocks]
        orders = np.repeat([term.order for term in terms], counts)
        self._block_layout = (
            orders,
            np.cumsum(orders) - orders,
            np.repeat([t.rate for t in terms], counts),
        )
        self._h = np.hstack(self._blocks)
        self.chain: Chain = solver.gaps, self._h, *self._block_layout
        self.nugget: Array = self._compute_nugget(self._h)

    def _compute_features(self, points: Array, term: TermIndex = None) -> list[Array]:
        return [
            (
                np.full(
                    (len(points), 1), np.sqrt(prod(k.get_parameters()[0] for k in summand.factors))
                )
                if summand.is_time_invariant
                else summand.basis.evaluate_features(points)
            )
            * (term in (None, index))
            for index, summand in enumerate(self.terms)
        ]

    def _compute_nugget(self, h: Array) -> Array:
        return self.solver.nugget * np.einsum("ij,ij->i", h, h) + 1e-290

    @cached_property
    def root(self) -> KalmanFilter:
        return KalmanFilter(self.chain, np.full(self.size, self.nugget))

    @property
    def variance(self) -> Array:
        return (
            self.kernel.evaluate_pairs(Diagonal(self.solver.points))
            + self.nugget
            + np.zeros(self.size)
        )

    def multiply_root(self, weights: Array) -> Array:
        return self.root.multiply_root(weights)

    def multiply_root_transpose(self, vectors: Array) -> Array:
        root = self.root
        result = root.sweep_backward(vectors / root.precisions, inverse=False)
        return np.divide(result, root.pivot_roots, out=result)

    def whiten_values(self, values: Array) -> Array:
        return self.root.sweep_forward(values.copy(), inverse=True) / self.root.pivot_roots

    def factorize_covariance(self, values: Array, noise: Array) -> StateSpaceFactorization:
        return StateSpaceFactorization(self, values, noise, np.empty((0, self.size)))

    def factorize_with_gram(
        self, values: Array, noise: Array, others: Array
    ) -> tuple[Factorization, Array]:
        factorization = StateSpaceFactorization(self, values, noise, others)
        return factorization, factorization.first_gram

    def build_matrix(self, noise: Array | float) -> Array:
        return (
            DenseSolver(self.solver.points, self.solver.nugget)
            .build_operator(self.kernel)
            .build_matrix(noise)
        )

    def merge_query(self, query: Query, term: TermIndex) -> tuple[Chain, IntArray, IntArray]:
        """Return the chain through the fitted and new points, and the indices of each in it."""
        gaps, order, ranks = query.merged_times
        h = self._h
        if term is not None or not self.is_time_invariant:
            fitted = np.broadcast_to(h, (self.size, h.shape[1]))
            h = np.vstack([fitted, np.hstack(self._compute_features(query.points, term))])[order]
        return (gaps, h, *self._block_layout), ranks[: self.size], ranks[self.size :]

    def compute_conditional(
        self, values: Array, noise: Array, query: Query, term: TermIndex
    ) -> tuple[Array, Array]:
        chain, fitted, new = self.merge_query(query, term)
        all_noise = np.full(len(chain[0]), np.inf)
        all_values = np.zeros((*values.shape[:-1], len(all_noise)))
        all_noise[fitted] = noise
        all_values[..., fitted] = values
        merged = KalmanFilter(chain, all_noise)
        return -merged.smooth_vectors(all_values)[..., new], np.maximum(
            merged.compute_variances()[new], 0.0
        )

    def predict_from_weights(
        self, query: Query, weights: Array, term: TermIndex = None
    ) -> tuple[Array, Array]:
        return self.compute_conditional(self.multiply_root(weights), self.nugget, query, term)

    def draw_from_weights(
        self, query: Query, weights: Array, rng: Rng, term: TermIndex = None
    ) -> Array:
        """Matheron's rule: a prior draw at all the points, corrected to pass through f."""
        chain, fitted, new = self.merge_query(query, term)
        nugget = np.maximum(self._compute_nugget(chain[1]), 1e-3 * self.nugget.max())
        prior_filter = KalmanFilter(chain, nugget + np.zeros(len(chain[0])))
        values = prior_filter.multiply_root(
            rng.standard_normal((*weights.shape[:-1], len(chain[0])))
        )
        return (
            values[..., new]
            + self.compute_conditional(
                self.multiply_root(weights) - values[..., fitted], self.nugget, query, term
            )[0]
        )


class StateSpaceFactorization(KernelFactorization):
    """The posterior under a state-space kernel."""

    operator: StateSpaceOperator

    def __init__(
        self, operator: StateSpaceOperator, values: Array, noise: Array, others: Array
    ) -> None:
        """`first_gram` is that of `values` stacked on the rows of `others`, from the same pass."""
        self.operator = operator
        self.values = values
        self.noise = noise
        self._others = others
        self._subset: tuple[IntArray, SegmentedSeries | None] | None = None
        series = None
        if operator.size >= MIN_LONG_ROW_COUNT:
            ends = np.arange(1, _SEGMENT_COUNT + 1) * operator.size // _SEGMENT_COUNT
            series = self._filter_segments(ends - 1)
        if series is None:
            whitened, log_det = self.filter.whiten_once(np.vstack([values, others]))
            self.first_gram = whitened @ whitened.T
        else:
            log_det = series.log_det
            self.first_gram = series.gram
        self.log_evidence = -0.5 * float(self.first_gram[0, 0] + log_det + operator.size * LOG_2PI)

    def _filter_segments(self, indices: IntArray) -> SegmentedSeries | None:
        chain = self.operator.chain
        if not supports_segments(chain, self.noise, 1 + len(self._others)):
            return None
        nugget = float(self.operator.nugget[0])
        return SegmentedSeries(chain, nugget, self.values, self.noise, self._others, indices)

    def reduce_to_subset(self, indices: IntArray) -> SegmentedSeries | None:
        if self.operator.size < _MIN_MEAN_SEGMENT_LENGTH * len(indices):
            return None
        if self._subset is None or not np.array_equal(self._subset[0], indices):
            self._subset = indices, self._filter_segments(indices)
        return self._subset[1]

    @cached_property
    def filter(self) -> KalmanFilter:
        return KalmanFilter(self.operator.chain, self.noise + self.operator.nugget)

    def compute_gram(self, vectors: Array) -> Array:
        whitened = self.filter.whiten_once(vectors)[0]
        return whitened @ whitened.T

    def solve(self, vectors: Array) -> Array:
        smoothed = self.filter.smooth_vectors(vectors)
        return np.multiply(smoothed, self.filter.precisions, out=smoothed)

    def compute_inverse_diagonal(self) -> Array:
        precisions = self.filter.precisions
        return precisions * (1.0 + precisions * self.filter.compute_variance_reductions())

    def predict_marginals(self, query: Query, term: TermIndex = None) -> tuple[Array, Array]:
        return self.operator.compute_conditional(self.values, self.filter.noise, query, term)

    def compute_covariance(self, pairs: Pairs) -> Array:
        kernel = self.operator.kernel
        fitted = self.operator.solver.points
        return kernel.evaluate_pairs(pairs) - pairs.compute_inner_products(
            lambda points: self.filter.whiten_once(kernel.evaluate_pairs(Grid(points, fitted)))[0]
        )
