"""The surrogate at one θ, and leapfrog steps on it, compiled: NumPy's call overhead would dominate.

`network` holds the center, the scale and the knots of a `Surrogate`, and then its `Weights`.
"""

from functools import partial
from math import sqrt

import numpy as np

from gpppl.utils.compilation import compile_cached
from gpppl.utils.types import Array

type Network = tuple[Array, Array, Array, Array, Array, Array, Array, Array, Array]

_compile_reduction = partial(compile_cached, allows_reordering=True)


@_compile_reduction
def _multiply_matrix(matrix: Array, vector: Array) -> Array:
    product = np.empty(len(matrix))
    for row in range(len(matrix)):
        total = 0.0
        for column in range(len(vector)):
            total += matrix[row, column] * vector[column]
        product[row] = total
    return product


@_compile_reduction
def _multiply_transpose(matrix: Array, vector: Array) -> Array:
    product = np.zeros(matrix.shape[1])
    for row in range(len(matrix)):
        for column in range(len(product)):
            product[column] += matrix[row, column] * vector[row]
    return product


@compile_cached
def evaluate_network(network: Network, theta: Array) -> tuple[float, Array]:
    """Return the surrogate's value and gradient."""
    center, scale, knots, additive, warp, coupling, hidden, bias, output = network
    size = len(theta)
    value = 0.0
    gradient = np.empty(size)
    warped = np.empty(size)
    warp_slopes = np.empty(size)
    knot_norms = np.sqrt(knots * knots + 1.0)
    for i in range(size):
        z = (theta[i] - center[i]) / scale[i]
        value += additive[i, 0] * z
        gradient[i] = additive[i, 0]
        warp_slopes[i] = 1.0 + warp[i, 0]
        warped[i] = warp_slopes[i] * z
        for k in range(len(knots)):
            norm = sqrt((z - knots[k]) ** 2 + 1.0)
            slope = (z - knots[k]) / norm
            value += additive[i, k + 1] * (norm - knot_norms[k])
            gradient[i] += additive[i, k + 1] * slope
            warped[i] += warp[i, k + 1] * (norm - knot_norms[k])
            warp_slopes[i] += warp[i, k + 1] * slope
    units = _multiply_transpose(hidden, warped)
    for h in range(len(units)):
        norm = sqrt((units[h] + bias[h]) ** 2 + 1.0)
        value += output[h] * norm
        units[h] = output[h] * (units[h] + bias[h]) / norm
    coupled = _multiply_matrix(coupling, warped)
    ridge_gradient = _multiply_matrix(hidden, units)
    for i in range(size):
        value -= 0.5 * warped[i] * coupled[i]
        gradient[i] = (gradient[i] + warp_slopes[i] * (ridge_gradient[i] - coupled[i])) / scale[i]
    return value, gradient


@compile_cached
def run_leapfrog(
    network: Network, root: Array, theta: Array, momentum: Array, step_size: float, step_count: int
) -> tuple[Array, Array]:
    """Return the final θ and momentum. `root` maps the momentum to θ's velocity."""
    theta = theta.copy()
    momentum = momentum.copy()
    for step in range(step_count + 1):
        velocity = _multiply_matrix(root, momentum)
        time = step_size if 0 < step < step_count else step_size / 2
        for i in range(len(theta)):
            theta[i] += time * velocity[i]
        if step < step_count:
            force = _multiply_transpose(root, evaluate_network(network, theta)[1])
            for i in range(len(theta)):
                momentum[i] += step_size * force[i]
    return theta, momentum
