"""Fused, vectorized loops over many pairs of points, for kernels of a weighted squared distance.

Points have shape (column, point). Pairs are in row-major order, and with `is_triangle` row i holds
only the points from i on. `profile` holds the fields of a `DecayProfile`. In a column that
`is_level` marks, two different values are at distance 1.
"""

from collections.abc import Callable
from functools import partial
from math import factorial, sqrt

import numpy as np
from numba import njit

from gpppl.utils.compilation import compile_cached
from gpppl.utils.types import Array, BoolArray

_MAX_EXPONENT = 150.0
"""Beyond this a correlation is 0. Smaller values would lead to slow subnormal arithmetic."""
_ROUNDING_SHIFT = 1.5 * 2.0**52
"""Adding this rounds a float to an integer, and leaves that integer in the lowest bits."""
_LOG2_E = 1.4426950408889634
_LN2_HIGH = 0.6931471803691238
_LN2_LOW = 1.9082149292705877e-10
_TAYLOR_COEFFICIENTS = tuple(1 / factorial(power) for power in range(13, -1, -1))


@njit(inline="always")
def _compute_decay(s: float) -> float:
    """Return exp(−s) for s ≥ 0 to within rounding. Unlike `math.exp`, this vectorizes."""
    shifted = np.float64(_ROUNDING_SHIFT - s * _LOG2_E)
    power = shifted - _ROUNDING_SHIFT
    r = (-s - power * _LN2_HIGH) - power * _LN2_LOW
    c = _TAYLOR_COEFFICIENTS
    value = ((((c[0] * r + c[1]) * r + c[2]) * r + c[3]) * r + c[4]) * r + c[5]
    value = (((value * r + c[6]) * r + c[7]) * r + c[8]) * r + c[9]
    value = (((value * r + c[10]) * r + c[11]) * r + c[12]) * r + c[13]
    scale = np.int64((shifted.view(np.int64) + 1023) << 52).view(np.float64)
    return 0.0 if s > _MAX_EXPONENT else value * scale


@njit(inline="always")
def _fill_squares(
    point: Array, others: Array, is_level: BoolArray, first: int, weights: Array, out: Array
) -> None:
    out[:] = 0.0
    for column in range(len(weights)):
        center = point[column]
        weight = weights[column]
        values = others[column, first:]
        if is_level[column]:
            for j in range(len(out)):
                out[j] += weight if values[j] != center else 0.0
        else:
            for j in range(len(out)):
                out[j] += weight * (values[j] - center) ** 2


@compile_cached
def fill_profile(
    left: Array,
    right: Array,
    is_level: BoolArray,
    is_triangle: bool,
    weights: Array,
    profile: tuple[bool, float, float],
    out: Array,
) -> None:
    """Write each pair's correlation to the flat array `out`."""
    takes_root, linear, quadratic = profile
    start = 0
    for i in range(left.shape[1]):
        first = i if is_triangle else 0
        row = out[start : start + right.shape[1] - first]
        start += len(row)
        _fill_squares(left[:, i], right, is_level, first, weights, row)
        if takes_root:
            for j in range(len(row)):
                s = sqrt(row[j])
                row[j] = _compute_decay(s) * (1.0 + s * (linear + s * quadratic))
        else:
            for j in range(len(row)):
                row[j] = _compute_decay(row[j])


@compile_cached
def _fill_slopes(
    point: Array,
    others: Array,
    is_level: BoolArray,
    first: int,
    weights: Array,
    profile: tuple[bool, float, float],
    out: Array,
) -> None:
    """Write the derivative of each correlation with respect to its weighted square."""
    takes_root, linear, quadratic = profile
    _fill_squares(point, others, is_level, first, weights, out)
    if takes_root:
        for j in range(len(out)):
            s = sqrt(out[j])
            polynomial = (linear - 1.0) / (s + 1e-100) + 2 * quadratic - linear - quadratic * s
            out[j] = 0.5 * polynomial * _compute_decay(s)
    else:
        for j in range(len(out)):
            out[j] = -_compute_decay(out[j])


_compile_reduction: Callable[..., Callable[..., Array]] = partial(
    compile_cached, allows_reordering=True
)


@_compile_reduction
def differentiate_profile(
    left: Array,
    right: Array,
    is_level: BoolArray,
    is_triangle: bool,
    weights: Array,
    profile: tuple[bool, float, float],
    cotangents: Array,
) -> Array:
    """Return the gradient of Σ `cotangents` · correlations with respect to `weights`."""
    gradient = np.zeros(len(weights))
    buffer = np.empty(right.shape[1])
    start = 0
    for i in range(left.shape[1]):
        first = i if is_triangle else 0
        row = buffer[first:]
        _fill_slopes(left[:, i], right, is_level, first, weights, profile, row)
        factors = cotangents[start : start + len(row)]
        start += len(row)
        for j in range(len(row)):
            row[j] *= factors[j]
        for column in range(len(weights)):
            center = left[column, i]
            values = right[column, first:]
            total = 0.0
            if is_level[column]:
                for j in range(len(row)):
                    total += row[j] if values[j] != center else 0.0
            else:
                for j in range(len(row)):
                    total += row[j] * (values[j] - center) ** 2
            gradient[column] += total
    return gradient
