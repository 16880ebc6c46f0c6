"""The Cholesky factor of a state-space covariance, applied by the loops of `kalman`."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gpppl.solvers.chain import Chain
from gpppl.utils.types import Array

_PLACEHOLDER = np.empty((1, 1))
"""An output array with a single row, which `factorize_chain` does not fill."""


class KalmanFilter:
    """The Cholesky factor of a chain's covariance plus noise."""

    def __init__(self, chain: Chain, noise: Array) -> None:
        # Importing Numba is slow.
        from gpppl.solvers.kalman import compile_recursions

        # One array layout gives each loop one signature, and so one entry in Numba's cache.
        self.chain: tuple[np.ndarray, ...] = tuple(
            np.require(array, requirements=["C", "W"]) for array in chain
        )
        self.noise = np.require(noise, float, ["C", "W"])
        orders = chain[2]
        self.loops = compile_recursions(int(orders[0]) if len(orders) == 1 else 0)

    def whiten_once(self, vectors: Array) -> tuple[Array, float]:
        """(L√D)⁻¹v and log det, in one pass that stores nothing."""
        whitened = np.array(vectors, dtype=float, ndmin=2, order="C")
        return whitened, self._run_factorization(
            whitened, _PLACEHOLDER, _PLACEHOLDER, _PLACEHOLDER[0]
        )

    def _run_factorization(self, *arrays: Array) -> float:
        log_det = self.loops.factorize_chain(self.chain, self.noise, *arrays)
        if not np.isfinite(log_det):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        return log_det

    @cached_property
    def _stored(self) -> tuple[Array, ...]:
        """The decays, gains, innovation precisions and predictive variances of f."""
        count = len(self.noise)
        orders = self.chain[2]
        rows = max(count, 2)
        arrays = np.empty((rows, len(orders))), np.empty((rows, orders.sum())), np.empty(rows)
        self._run_factorization(np.empty((0, count)), *arrays)
        totals = arrays[2][:count] + self.noise
        return *arrays[:2], np.reciprocal(totals, out=totals), arrays[2][:count]

    @property
    def gains(self) -> Array:
        return self._stored[1]

    @property
    def precisions(self) -> Array:
        return self._stored[2]

    @cached_property
    def pivot_roots(self) -> Array:
        totals = self._stored[3] + self.noise
        return np.sqrt(totals, out=totals)

    def sweep_forward(self, vectors: Array, inverse: bool) -> Array:
        """Return Lv, or L⁻¹v. It may overwrite `vectors`."""
        return self._run_sweep(self.loops.sweep_forward, vectors, inverse)

    def sweep_backward(self, vectors: Array, inverse: bool) -> Array:
        """Return D Lᵀ D⁻¹v, or D L⁻ᵀ D⁻¹v. It may overwrite `vectors`."""
        return self._run_sweep(self.loops.sweep_backward, vectors, inverse)

    def _run_sweep(self, loop: Callable[..., None], vectors: Array, inverse: bool) -> Array:
        # At a million points, allocating a copy costs more than the sweep.
        result = np.array(vectors, dtype=float, ndmin=2, order="C", copy=None)
        loop(self.chain, *self._stored[:3], result, inverse)
        return result.reshape(vectors.shape)

    def multiply_root(self, weights: Array) -> Array:
        return self.sweep_forward(weights * self.pivot_roots, inverse=False)

    def smooth_vectors(self, vectors: Array) -> Array:
        """D (K + S)⁻¹v. At a point that is not observed, this is v less f's posterior mean."""
        return self.sweep_backward(self.sweep_forward(vectors.copy(), True), True)

    def compute_variance_reductions(self) -> Array:
        return self.loops.compute_variance_reductions(self.chain, *self._stored[:3])

    def compute_variances(self) -> Array:
        """F's posterior variance, at the points that are not observed."""
        return self._stored[3] - self.compute_variance_reductions()
