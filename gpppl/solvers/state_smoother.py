"""An O(n) smoother for any linear function of a state-space model's state, such as a derivative."""

from math import exp

import numpy as np
from numba import njit

from gpppl.solvers.chain import Chain
from gpppl.solvers.kalman import advance_state
from gpppl.utils.compilation import compile_cached
from gpppl.utils.types import Array, IntArray


@njit
def _advance_moments(moments: Array, chain: Chain, point: int, is_backward: bool) -> None:
    """Multiply the leading square of `moments` by A on both sides, and the other rows on one."""
    gaps, _, orders, starts, rates = chain
    size = moments.shape[1]
    flat = moments.reshape(-1)
    sign = -1 if is_backward else 1
    for b in range(len(orders)):
        s = rates[b] * gaps[point]
        decay = exp(-s)
        first = starts[b] + (orders[b] - 1 if is_backward else 0)
        for k in range(len(moments)):
            advance_state(flat, k * size + first, sign, orders[b], s, decay)
        for k in range(size):
            advance_state(flat, first * size + k, sign * size, orders[b], s, decay)


@compile_cached
def smooth_functionals(
    chain: Chain,
    gains: Array,
    precisions: Array,
    innovations: Array,
    slots: IntArray,
    functionals: Array,
    covariances: Array,
) -> tuple[Array, Array]:
    """Return the posterior means and variances of `functionals` times the state.

    `gains`, `precisions` and the rows of `innovations` are those of the chain's Kalman filter.
    `slots` has each point's row in `functionals`, or -1 for an observed point. `covariances` is
    `functionals` times the state's prior covariance, and is overwritten.
    """
    _, h, _, starts, _ = chain
    size = gains.shape[1]
    vector_count = len(innovations)
    means = np.zeros((vector_count, len(functionals)))
    variances = np.zeros(len(functionals))
    # The covariance that the earlier points explain, and below it the state's mean for each vector.
    moments = np.zeros((size + vector_count, size))
    weights = np.zeros(len(moments))
    for i in range(len(slots)):
        _advance_moments(moments, chain, i, False)
        slot = slots[i]
        for j in range(len(moments)):
            if slot < 0:
                weight = precisions[i] * (gains[i, j] if j < size else innovations[j - size, i])
                for k in range(size):
                    moments[j, k] += weight * gains[i, k]
                continue
            total = 0.0
            for k in range(size):
                total += moments[j, k] * functionals[slot, k]
            if j < size:
                covariances[slot, j] -= total
                variances[slot] += covariances[slot, j] * functionals[slot, j]
            else:
                means[j - size, slot] = total
    # The later points' information matrix, and below it their information vector for each vector.
    moments[:] = 0.0
    for i in range(len(slots) - 1, -1, -1):
        slot = slots[i]
        direction = gains[i] if slot < 0 else covariances[slot]
        quadratic_form = 0.0
        for j in range(len(moments)):
            weights[j] = 0.0
            for k in range(size):
                weights[j] += moments[j, k] * direction[k]
            if j < size:
                quadratic_form += weights[j] * direction[j]
            elif slot >= 0:
                means[j - size, slot] += weights[j]
            else:
                weights[j] -= innovations[j - size, i]
        if slot >= 0:
            variances[slot] -= quadratic_form
        else:
            row = i * (len(h) > 1)
            for b in range(len(starts)):
                weights[starts[b]] -= 0.5 * (1.0 + precisions[i] * quadratic_form) * h[row, b]
            for b in range(len(starts)):
                for j in range(len(moments)):
                    change = precisions[i] * h[row, b] * weights[j]
                    moments[j, starts[b]] -= change
                    if j < size:
                        moments[starts[b], j] -= change
        _advance_moments(moments, chain, i, True)
    return means, variances
