"""The O(n) loops of the state-space solver: a Kalman filter, seen as a Cholesky factor.

The covariance is a sum over blocks of h(t) h(t′) m(rate · |t − t′|), where m is the Matérn function
of the block's order: e⁻ˢ, (1 + s) e⁻ˢ or (1 + s + s²/3) e⁻ˢ. That is the first entry of A(s) c,
with A(s) = e⁻ˢ [[1, s, s²/2], [0, 1, s], [0, 0, 1]] cut to the order, and c as in `_START`.

Then K + S = L D Lᵀ, with L[i, j] = uᵢᵀ A gainⱼ / Dⱼ below a unit diagonal, where uᵢ holds each
block's h(tᵢ). A point with infinite noise is not observed, which is how predictions are made.
"""

from collections.abc import Callable
from functools import cache
from math import exp, log
from typing import NamedTuple

import numpy as np
from numba import carray, njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.extending import intrinsic

from gpppl.solvers.chain import Chain
from gpppl.utils.compilation import compile_cached
from gpppl.utils.types import Array

_START = (1.0, 1.0, 2.0 / 3.0)


@intrinsic
def _allocate_on_stack(typing_context: object) -> tuple[Signature, Callable[..., object]]:
    def generate_code(
        context: BaseContext, builder: object, signature: Signature, arguments: object
    ) -> object:
        return cgutils.alloca_once(builder, context.get_data_type(types.float64), size=9)

    return types.CPointer(types.float64)(), generate_code


@njit(inline="always")
def _allocate_zeros(size: int, is_small: bool) -> Array:
    """Return zeros. On the stack they can stay in registers, which doubles the speed."""
    if not is_small:
        return np.zeros(size)
    values = carray(_allocate_on_stack(), 9)
    for k in range(9):
        values[k] = 0.0
    return values


@njit(inline="always")
def advance_state(x: Array, start: int, stride: int, order: int, s: float, decay: float) -> None:
    """Multiply by A in place; by its transpose when run backwards from the block's last entry."""
    if order == 3:
        x[start] = decay * (x[start] + s * (x[start + stride] + 0.5 * s * x[start + 2 * stride]))
        x[start + stride] = decay * (x[start + stride] + s * x[start + 2 * stride])
        x[start + 2 * stride] *= decay
    elif order == 2:
        x[start] = decay * (x[start] + s * x[start + stride])
        x[start + stride] *= decay
    else:
        x[start] *= decay


def compile_loop(order: int | str) -> Callable[[Callable[..., object]], Dispatcher]:
    """`njit` with a disk cache of its own for each order, where a directory is writable."""

    def compile_with_cache(loop: Callable[..., object]) -> Dispatcher:
        # Numba names cache files after the function, and numbers their entries without a lock.
        # Processes that shared those files could store one order's code under another's key.
        loop.__qualname__ = f"{loop.__name__}_order_{order}"
        return compile_cached(loop)

    return compile_with_cache


class Recursions(NamedTuple):
    """The compiled loops for one state layout."""

    factorize_chain: Dispatcher
    sweep_forward: Dispatcher
    sweep_backward: Dispatcher
    compute_variance_reductions: Dispatcher


@cache
def compile_recursions(fixed_order: int) -> Recursions:
    """Compile unrolled loops for a single block of `fixed_order`, or general ones if it is 0."""

    @compile_loop(fixed_order)
    def factorize_chain(
        chain: Chain, noise: Array, vectors: Array, decays: Array, gains: Array, pivots: Array
    ) -> float:
        """Overwrite the vectors with (L√D)⁻¹v, and return log det, or NaN if a pivot is ≤ 0.

        Fills in the decays, the gains and each f's variance given the earlier points, unless
        those arrays have a single row.
        """
        gaps, h, orders, starts, rates = chain
        blocks, d = (1, fixed_order) if fixed_order else (len(orders), starts[-1] + orders[-1])
        explained = _allocate_zeros(d * d, fixed_order > 0)
        gain = _allocate_zeros(d, fixed_order > 0)
        states = np.zeros((len(vectors), d))
        decay = _allocate_zeros(blocks, fixed_order > 0)
        is_time_varying = len(h) > 1
        stores_results = len(gains) > 1
        product = 1.0
        log_det = 0.0
        for i in range(len(gaps)):
            for b in range(blocks):
                start, order, s = (
                    (0, fixed_order, rates[0] * gaps[i])
                    if fixed_order
                    else (starts[b], orders[b], rates[b] * gaps[i])
                )
                if b and rates[b] == rates[b - 1]:
                    decay[b] = decay[b - 1]
                elif i == 0 or gaps[i] != gaps[i - 1]:
                    decay[b] = exp(-s)
                if stores_results:
                    decays[i, b] = decay[b]
                if fixed_order or rates[b]:
                    for k in range(d):
                        advance_state(explained, start * d + k, d, order, s, decay[b])
                    for k in range(d):
                        advance_state(explained, k * d + start, 1, order, s, decay[b])
                    for v in range(len(vectors)):
                        advance_state(states[v], start, 1, order, s, decay[b])
            for k in range(d):
                gain[k] = 0.0
            for b in range(blocks):
                start, order = (0, fixed_order) if fixed_order else (starts[b], orders[b])
                for k in range(order):
                    gain[start + k] += h[i * is_time_varying, b] * _START[k]
                for k in range(d):
                    gain[k] -= h[i * is_time_varying, b] * explained[start * d + k]
            variance = 0.0
            for b in range(blocks):
                variance += h[i * is_time_varying, b] * gain[0 if fixed_order else starts[b]]
            total = variance + noise[i]
            if not total > 0:
                return np.nan
            precision = 1.0 / total
            for j in range(d):
                for k in range(d):
                    explained[j * d + k] += gain[j] * gain[k] * precision
            for v in range(len(vectors)):
                residual = vectors[v, i]
                for b in range(blocks):
                    residual -= (
                        h[i * is_time_varying, b] * states[v, 0 if fixed_order else starts[b]]
                    )
                for k in range(d):
                    states[v, k] += gain[k] * (residual * precision)
                vectors[v, i] = residual * np.sqrt(precision)
            if stores_results:
                pivots[i] = variance
                for k in range(d):
                    gains[i, k] = gain[k]
            if precision:
                product *= total
                if not 1e-10 < product < 1e10 or not i % 64:
                    log_det += log(product)
                    product = 1.0
        return log_det + log(product)

    @compile_loop(fixed_order)
    def sweep_forward(
        chain: Chain, decays: Array, gains: Array, precisions: Array, x: Array, inverse: bool
    ) -> None:
        """Overwrite each row with Lx, or L⁻¹x."""
        gaps, h, orders, starts, rates = chain
        blocks, d = (1, fixed_order) if fixed_order else (len(orders), gains.shape[1])
        is_time_varying = len(h) > 1
        for v in range(len(x)):
            state = _allocate_zeros(d, fixed_order > 0)
            for i in range(len(gaps)):
                total = 0.0
                for b in range(blocks):
                    start, order = (0, fixed_order) if fixed_order else (starts[b], orders[b])
                    advance_state(state, start, 1, order, rates[b] * gaps[i], decays[i, b])
                    total += h[i * is_time_varying, b] * state[start]
                innovation = x[v, i] - total if inverse else x[v, i]
                x[v, i] = innovation if inverse else innovation + total
                for k in range(d):
                    state[k] += gains[i, k] * precisions[i] * innovation

    @compile_loop(fixed_order)
    def sweep_backward(
        chain: Chain, decays: Array, gains: Array, precisions: Array, x: Array, inverse: bool
    ) -> None:
        """Overwrite each row with D Lᵀ D⁻¹x, or D L⁻ᵀ D⁻¹x: finite even where D is not."""
        gaps, h, orders, starts, rates = chain
        blocks, d = (1, fixed_order) if fixed_order else (len(orders), gains.shape[1])
        is_time_varying = len(h) > 1
        for v in range(len(x)):
            state = _allocate_zeros(d, fixed_order > 0)
            for i in range(len(gaps) - 1, -1, -1):
                total = 0.0
                for k in range(d):
                    total += gains[i, k] * state[k]
                innovation = x[v, i] - total if inverse else x[v, i]
                x[v, i] = innovation if inverse else innovation + total
                for b in range(blocks):
                    start, order = (0, fixed_order) if fixed_order else (starts[b], orders[b])
                    state[start] += h[i * is_time_varying, b] * precisions[i] * innovation
                    advance_state(
                        state, start + order - 1, -1, order, rates[b] * gaps[i], decays[i, b]
                    )

    @compile_loop(fixed_order)
    def compute_variance_reductions(
        chain: Chain, decays: Array, gains: Array, precisions: Array
    ) -> Array:
        """Return the reduction in each innovation's variance that is due to the later points."""
        gaps, h, orders, starts, rates = chain
        blocks, d = (1, fixed_order) if fixed_order else (len(orders), gains.shape[1])
        information = _allocate_zeros(d * d, fixed_order > 0)
        weighted_gain = _allocate_zeros(d, fixed_order > 0)
        is_time_varying = len(h) > 1
        result = np.empty(len(gaps))
        for i in range(len(gaps) - 1, -1, -1):
            total = 0.0
            precision = precisions[i]
            for j in range(d):
                weighted_gain[j] = 0.0
                for k in range(d):
                    weighted_gain[j] += information[j * d + k] * gains[i, k]
                total += weighted_gain[j] * gains[i, j]
            result[i] = total
            for b in range(blocks):
                correction = 0.5 * (1.0 + precision * total) * h[i * is_time_varying, b]
                weighted_gain[0 if fixed_order else starts[b]] -= correction
            for b in range(blocks):
                start = 0 if fixed_order else starts[b]
                for k in range(d):
                    change = precision * h[i * is_time_varying, b] * weighted_gain[k]
                    information[start * d + k] -= change
                    information[k * d + start] -= change
            for b in range(blocks):
                if fixed_order or rates[b]:
                    order = fixed_order if fixed_order else orders[b]
                    last = (0 if fixed_order else starts[b]) + order - 1
                    s = rates[b] * gaps[i]
                    for k in range(d):
                        advance_state(information, last * d + k, -d, order, s, decays[i, b])
                    for k in range(d):
                        advance_state(information, k * d + last, -1, order, s, decays[i, b])
        return result

    return Recursions(
        factorize_chain=factorize_chain,
        sweep_forward=sweep_forward,
        sweep_backward=sweep_backward,
        compute_variance_reductions=compute_variance_reductions,
    )
