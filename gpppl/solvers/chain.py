"""The arrays that describe a state-space covariance. Importing this does not load Numba."""

from collections.abc import Iterable

from scipy.linalg import block_diag

from gpppl.utils.types import Array, IntArray

type Chain = tuple[Array, Array, IntArray, IntArray, Array]
"""(gaps, h, orders, starts, rates).

`gaps` has the distance from each point's predecessor. `h` has shape (point_count, block_count),
or a single row if it is the same at every point. The others have one entry per block: its state
dimension, the index of its first state, and its decay rate.
"""

MAX_SEGMENT_VECTORS = 16
"""The number of vectors for which `segment_filter` has storage on the stack."""

_STATIONARY_COVARIANCES = {
    1: [[1.0]],
    2: [[1.0, 1.0], [1.0, 2.0]],
    3: [[1.0, 1.0, 2 / 3], [1.0, 4 / 3, 4 / 3], [2 / 3, 4 / 3, 8 / 3]],
}
"""By order: the covariance of f, (D + 1) f and (D + 1)² f, where D is d/d(rate · t)."""


def build_stationary_covariance(orders: Iterable[int]) -> Array:
    """Return the prior covariance of the state, for blocks with h = 1."""
    return block_diag(*(_STATIONARY_COVARIANCES[order] for order in orders))
