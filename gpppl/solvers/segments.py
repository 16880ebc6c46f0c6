"""Reduce a long series to the Markov chain of its states at the ends of a few segments.

Given xₖ₋₁ and the data of segment k, xₖ ~ N(Aₖxₖ₋₁ + bₖ, Cₖ), and those data have a likelihood
proportional to exp(ηₖᵀxₖ₋₁ − xₖ₋₁ᵀJₖxₖ₋₁/2). With multipliers λₖ, the posterior mean solves

    xₖ − Aₖxₖ₋₁ − Cₖλₖ = bₖ,        λₖ − Aₖ₊₁ᵀλₖ₊₁ + Jₖ₊₁xₖ = ηₖ₊₁.

That system is banded, and needs no inverse of Cₖ, which is singular for a short segment. Its
determinant is the factor that the segments' pivots omit from det(K + S).
"""

from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dgbtrf, dgbtrs

from gpppl.solvers.base import SubsetPosterior
from gpppl.solvers.chain import MAX_SEGMENT_VECTORS, Chain
from gpppl.utils.arrays import remove_broadcast
from gpppl.utils.types import Array, IntArray, Rng

_MAX_STATE_SIZE = 8
_NOISE_RATIO_RANGE = (1e-7, 1e14)
"""Noise variance over f's variance. Below this range, conditioning on a state loses digits."""


def supports_segments(chain: Chain, noise: Array, vector_count: int) -> bool:
    """Return whether `SegmentedSeries` applies to this chain and these noise variances."""
    _, h, orders, _, rates = chain
    if len(h) > 1 or orders.sum() > _MAX_STATE_SIZE or vector_count > MAX_SEGMENT_VECTORS:
        return False
    noise = remove_broadcast(noise)
    low, high = np.multiply(_NOISE_RATIO_RANGE, h[0] @ h[0])
    return bool(low < noise.min() and noise.max() < high and np.isfinite(rates).all())


class SegmentedSeries(SubsetPosterior):
    """The posterior of a time-invariant chain at the increasing `indices`, from one pass.

    `values` has shape (n,), and `others` has shape (vector_count - 1, n). f includes independent
    noise of variance `nugget`. Raises LinAlgError if the covariance is not positive definite.
    """

    gram: Array
    """V(K + S)⁻¹Vᵀ."""
    log_det: float
    """log det(K + S)."""

    def __init__(
        self,
        chain: Chain,
        nugget: float,
        values: Array,
        noise: Array,
        others: Array,
        indices: IntArray,
    ) -> None:
        # Importing Numba is slow.
        from gpppl.solvers.segment_filter import compile_segment_filter

        gaps, h, orders, self._starts, rates = chain
        self._nugget = nugget
        self._noise = noise[indices]
        self._vectors = np.vstack([values[indices], others[:, indices]])
        self._h = h[0]
        ends = np.union1d(indices + 1, len(gaps))
        vector_count = len(self._vectors)
        d = int(orders.sum())
        self._covariances = np.empty((len(ends), d, d))
        means = np.empty((len(ends), vector_count + d, d))
        grams = np.empty((len(ends), vector_count + d, vector_count + d))
        # The filter and the banded system work in units of f's prior sd.
        self._sd = float(np.linalg.norm(self._h))
        variance = self._sd**2
        log_det = compile_segment_filter(tuple(orders.tolist()))(
            tuple(map(_view_read_only, (gaps, remove_broadcast(noise), values, others.T))),
            (self._h / self._sd, rates, 1 / variance, nugget / variance),
            ends,
            (self._covariances, means, grams),
        )
        self._information = np.zeros((len(ends), d, d))
        self._information[:-1] = grams[1:, vector_count:, vector_count:]
        self._factorize_system(means[1:, vector_count:].mT)
        log_det += np.log(np.abs(self._factor[2 * self._bandwidth])).sum()
        self.log_det = float(log_det + len(gaps) * np.log(variance))
        if not np.isfinite(self.log_det):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")

        right_sides = np.zeros((vector_count, len(ends), 2, d))
        right_sides[:, :, 0] = means[:, :vector_count].swapaxes(0, 1)
        right_sides[:, :-1, 1] = -grams[1:, :vector_count, vector_count:].swapaxes(0, 1)
        solutions = self._solve_system(right_sides)
        correction = np.tensordot(right_sides, solutions, ((1, 2, 3), (1, 2, 3)))
        self.gram = (grams[:, :vector_count, :vector_count].sum(axis=0) - correction) / variance
        self._means = self._project_states(solutions)

    def _factorize_system(self, transitions: Array) -> None:
        """Compute the banded LU factors. The unknowns are ordered λ₀, x₀, λ₁, x₁ and so on."""
        segment_count, d, _ = self._covariances.shape
        self._bandwidth = width = 2 * d - 1
        # LAPACK stores entry (i, j) in row 2 * width + i - j of column j.
        columns = np.zeros((segment_count, 2, d, 3 * width + 1))
        i, j = np.indices((d, d))
        band = 2 * width + i - j
        columns[:, 0, j, band] = -self._covariances
        columns[:, 1, j, band] = self._information
        columns[:, 0, :, 2 * width + d] = 1.0
        columns[:, 1, :, 2 * width - d] = 1.0
        columns[:-1, 1, j, band + d] = -transitions
        columns[1:, 0, j, band - d] = -transitions.mT
        matrix = columns.reshape(-1, 3 * width + 1).T
        self._factor, self._pivots, _ = dgbtrf(matrix, width, width, overwrite_ab=True)

    def _solve_system(self, right_sides: Array) -> Array:
        """Map (b, η) to (λ, x), both of shape (vector, segment, 2, d)."""
        flat = right_sides.reshape(len(right_sides), -1)
        solved, _ = dgbtrs(self._factor, self._bandwidth, self._bandwidth, flat.T, self._pivots)
        return solved.T.reshape(right_sides.shape)

    def _project_states(self, solutions: Array) -> Array:
        return solutions[:, : len(self._noise), 1][..., self._starts] @ (self._h / self._sd)

    @cached_property
    def _roots(self) -> Array:
        return _compute_semidefinite_roots(np.stack([self._covariances, self._information], 1))

    def draw_values(self, coefficients: Array, rng: Rng) -> Array:
        # Perturbing b by N(0, C) and η by N(0, J) gives the solution the posterior covariance.
        roots = self._roots
        normals = rng.standard_normal((*roots.shape[:-1], len(coefficients)))
        deviations = self._project_states(self._solve_system(np.moveaxis(roots @ normals, -1, 0)))
        smooth = coefficients @ self._means + self._sd * deviations
        nugget_fraction = self._nugget / (self._nugget + self._noise)
        errors = np.sqrt(nugget_fraction * self._noise) * rng.standard_normal(smooth.shape)
        return smooth + nugget_fraction * (coefficients @ self._vectors - smooth) + errors


def _view_read_only(array: Array) -> Array:
    """One array type gives the loop one signature, and so one entry in Numba's cache."""
    view = np.ascontiguousarray(array, dtype=float).view()
    view.flags.writeable = False
    return view


def _compute_semidefinite_roots(matrices: Array) -> Array:
    """Return R with RRᵀ = each matrix, by Cholesky steps on the largest remaining pivot.

    The matrices may be singular, or indefinite by rounding.
    """
    size = matrices.shape[-1]
    remainder = matrices.reshape(-1, size, size).copy()
    batch = np.arange(len(remainder))
    roots = np.empty_like(remainder)
    tolerance = 1e-14 * np.abs(remainder).max(axis=(1, 2)) + 1e-300
    for k in range(size):
        diagonal = np.maximum(remainder.diagonal(axis1=1, axis2=2), 0.0)
        pivots = diagonal.argmax(axis=1)
        largest = diagonal[batch, pivots]
        scales = np.sqrt(np.where(largest > tolerance, largest, np.inf))
        bounds = np.sqrt(diagonal)
        roots[:, :, k] = column = np.clip(
            remainder[batch, pivots] / scales[:, None], -bounds, bounds
        )
        remainder -= column[:, :, None] * column[:, None, :]
    return roots.reshape(matrices.shape)
