"""Regressions of points on their neighbors, and the sparse factor that they define."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.neighborhoods import RadialTerm, SetTriangles, find_radial_term
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, BoolArray, IntArray

_CHUNK_PAIRS = 2**16
"""The pairs that NumPy evaluates at once, which fit in the CPU cache."""
_MIN_VECTORS_PER_BLOCK = 3
"""Fewer vectors are faster one by one than in SIMD lanes."""

type LimitedTerm = tuple[Kernel, int]
"""A summand of the covariance, which applies only to the points with an index below the limit."""


def compute_conditionals(
    terms: Sequence[LimitedTerm], points: Array, diagonal: Array, members: IntArray
) -> tuple[Array, Array]:
    """Return each target's regression coefficients on its neighbors, and its residual variance.

    `diagonal` is added to each point's variance. Raises LinAlgError if the neighbors' covariance
    is not positive definite.
    """
    from gpppl.solvers.vecchia_loops import fill_conditionals

    radial_terms = []
    other_terms = []
    for kernel, limit in terms:
        if radial_term := find_radial_term(kernel, points):
            radial_terms.append((radial_term, limit))
        else:
            other_terms.append((kernel, limit))
    packed_terms = _pack_radial_terms(radial_terms, len(points))
    count, size = members.shape
    coefficients = np.empty((count, size - 1))
    variances = np.empty(count)
    chunk_size = max(2 * _CHUNK_PAIRS // size**2, 8) if other_terms else count
    for rows in iterate_chunks(count, chunk_size) if count else ():
        covariances = _evaluate_terms(other_terms, points, members[rows])
        outputs = coefficients[rows], variances[rows]
        fill_conditionals(members[rows], diagonal, packed_terms, covariances, *outputs)
    if not np.isfinite(variances).all():
        raise np.linalg.LinAlgError(
            "The covariance of a conditioning set is not positive definite."
        )
    return coefficients, variances


def _pack_radial_terms(
    terms: list[tuple[RadialTerm, int]], point_count: int
) -> tuple[Array, Array, BoolArray, IntArray, Array, IntArray, Array]:
    columns = [np.empty((point_count, 0)), *(term.points for term, _ in terms)]
    return (
        np.ascontiguousarray(np.hstack(columns)),
        np.concatenate([np.empty(0), *(term.weights for term, _ in terms)]),
        np.concatenate([np.empty(0, bool), *(term.is_level for term, _ in terms)]),
        np.cumsum([x.shape[1] for x in columns]),
        np.sqrt([term.variance for term, _ in terms]),
        np.array([limit for _, limit in terms], np.intp),
        np.array([term.profile for term, _ in terms], float).reshape(-1, 3),
    )


def _evaluate_terms(terms: Sequence[LimitedTerm], points: Array, members: IntArray) -> Array:
    if not terms:
        return np.empty((0, 0))
    pairs = SetTriangles(points[members.ravel()], members.shape[1])
    rows, columns = pairs.indices
    total = np.zeros(pairs.shape)
    for kernel, limit in terms:
        values = kernel.evaluate_pairs(pairs)
        if not (is_included := (members >= 0) & (members < limit)).all():
            values = values * (is_included[:, rows] & is_included[:, columns])
        total += values
    return total


@dataclass(frozen=True)
class SparseRoot:
    """A root Φ of a covariance, whose inverse is sparse and triangular in the order of `members`.

    Each target equals `coefficients` times its neighbors, plus an independent error with `sds`.
    Methods take vectors of shape (..., point).
    """

    members: IntArray
    coefficients: Array
    sds: Array

    @property
    def log_determinant(self) -> float:
        """The log determinant of Φ."""
        return float(np.log(self.sds).sum())

    def multiply(self, vectors: Array, transpose: bool = False) -> Array:
        """Return Φv, or Φᵀv."""
        return self._sweep_vectors(vectors, [(transpose, False)])

    def solve(self, vectors: Array, transpose: bool = False) -> Array:
        """Return Φ⁻¹v, or Φ⁻ᵀv."""
        return self._sweep_vectors(vectors, [(transpose, True)])

    def multiply_covariance(self, vectors: Array) -> Array:
        """Return ΦΦᵀv."""
        return self._sweep_vectors(vectors, [(True, False), (False, False)])

    def multiply_precision(self, vectors: Array) -> Array:
        """Return (ΦΦᵀ)⁻¹v."""
        return self._sweep_vectors(vectors, [(False, True), (True, True)])

    def compute_precision_diagonal(self) -> Array:
        """Return the diagonal of (ΦΦᵀ)⁻¹."""
        from gpppl.solvers.vecchia_loops import compute_precision_diagonal

        return compute_precision_diagonal(self.members, self.coefficients, self.sds)

    def add_precisions(self, precisions: Array) -> SparseRoot:
        """Approximate the root after `precisions` are added to the diagonal of (ΦΦᵀ)⁻¹."""
        from gpppl.solvers.vecchia_loops import factorize_incompletely

        arrays = factorize_incompletely(self.members, self.coefficients, self.sds, precisions)
        return SparseRoot(self.members, *arrays)

    def _sweep_vectors(self, vectors: Array, steps: list[tuple[bool, bool]]) -> Array:
        """Apply each step, which is a pair of flags: is transposed, and is inverted."""
        from gpppl.solvers.lanes import LANE_COUNT
        from gpppl.solvers.vecchia_loops import sweep_columns, sweep_rows

        def apply_steps(values: Array) -> None:
            for is_transposed, is_inverted in steps:
                sweep: Callable[..., None] = sweep_columns if is_transposed else sweep_rows
                sweep(self.members, self.coefficients, self.sds, values, is_inverted)

        result = np.array(vectors, float, order="C")
        stack = result.reshape(-1, result.shape[-1])
        for chunk in iterate_chunks(len(stack), LANE_COUNT):
            if (count := chunk.stop - chunk.start) < _MIN_VECTORS_PER_BLOCK:
                for vector in stack[chunk]:
                    apply_steps(vector)
                continue
            block = np.zeros((stack.shape[1], LANE_COUNT))
            block[:, :count] = stack[chunk].T
            apply_steps(block)
            stack[chunk] = block[:, :count].T
        return result
