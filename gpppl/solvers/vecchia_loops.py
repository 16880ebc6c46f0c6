"""Compiled loops of the Vecchia approximation.

Row r of `members` has the indices of the points in one conditioning set, then that of its target.
An index of −1 is padding. A set's covariance is a packed lower triangle, in row-major order.
"""

import numpy as np
from numba import njit

from gpppl.solvers.lanes import (
    LANE_COUNT,
    MAX_DECAY_EXPONENT,
    broadcast_scalar,
    compute_decay,
    compute_minimum,
    compute_square_root,
    load_row,
    select_positive,
    store_row,
)
from gpppl.utils.compilation import compile_cached
from gpppl.utils.types import Array, BoolArray, IntArray


@njit(inline="always")
def _allocate_rows(count: int) -> Array:
    """Return zeros of shape (count, LANE_COUNT), with each row in one cache line."""
    buffer = np.zeros((count + 1) * LANE_COUNT)
    start = (-np.intp(buffer.ctypes.data) // 8) % LANE_COUNT
    return buffer[start : start + count * LANE_COUNT].reshape(count, LANE_COUNT)


@njit(inline="always")
def _fill_distances(
    coordinates: Array, size: int, weights: Array, is_level: BoolArray, distances: Array
) -> None:
    """Write the weighted squares. `coordinates` has a row for each column and member."""
    for column in range(len(weights)):
        weight = weights[column]
        has_levels = is_level[column]
        pair = 0
        for i in range(size):
            center = load_row(coordinates, column * size + i)
            for j in range(i):
                difference = center - load_row(coordinates, column * size + j)
                square = difference * difference
                square = select_positive(square, weight, 0.0) if has_levels else square * weight
                store_row(distances, pair, load_row(distances, pair) + square if column else square)
                pair += 1


@njit(inline="always")
def _evaluate_profile(values: Array, profile: Array) -> None:
    """Turn weighted squares into correlations. Short loops let the CPU overlap their iterations."""
    if profile[0] > 0:
        for pair in range(len(values)):
            store_row(values, pair, compute_square_root(load_row(values, pair)))
    linear = profile[1]
    quadratic = profile[2]
    for pair in range(len(values)):
        s = compute_minimum(load_row(values, pair), MAX_DECAY_EXPONENT)
        store_row(values, pair, (1.0 + s * (linear + s * quadratic)) * compute_decay(s))


@njit(inline="always")
def _add_correlations(correlations: Array, loadings: Array, matrix: Array) -> None:
    pair = 0
    for i in range(len(loadings)):
        loading = load_row(loadings, i)
        for j in range(i):
            covariance = loading * load_row(loadings, j) * load_row(correlations, pair)
            store_row(matrix, pair + i, load_row(matrix, pair + i) + covariance)
            pair += 1
        store_row(matrix, pair + i, load_row(matrix, pair + i) + loading * loading)


@njit(inline="always")
def _eliminate_members(matrix: Array, size: int) -> None:
    """Replace the last row by the regression coefficients, then the conditional variance."""
    for j in range(size):
        start = j * (j + 1) // 2
        pivot = load_row(matrix, start + j)
        for k in range(j):
            entry = load_row(matrix, start + k)
            pivot -= entry * entry
        if j == size - 1:
            store_row(matrix, start + j, pivot)
            break
        reciprocal = 1.0 / compute_square_root(pivot)
        store_row(matrix, start + j, reciprocal)
        # Three rows at once hide the latency of the sums. `matrix` has two rows of padding.
        for i in range(j + 1, size, 3):
            first = i * (i + 1) // 2
            second = first + i + 1
            third = second + i + 2
            a = load_row(matrix, first + j)
            b = load_row(matrix, second + j)
            c = load_row(matrix, third + j)
            for k in range(j):
                entry = load_row(matrix, start + k)
                a -= entry * load_row(matrix, first + k)
                b -= entry * load_row(matrix, second + k)
                c -= entry * load_row(matrix, third + k)
            store_row(matrix, first + j, a * reciprocal)
            store_row(matrix, second + j, b * reciprocal)
            store_row(matrix, third + j, c * reciprocal)
    last = size * (size - 1) // 2
    for j in range(size - 2, -1, -1):
        start = j * (j + 1) // 2
        coefficient = load_row(matrix, last + j) * load_row(matrix, start + j)
        store_row(matrix, last + j, coefficient)
        for k in range(j):
            update = coefficient * load_row(matrix, start + k)
            store_row(matrix, last + k, load_row(matrix, last + k) - update)


@compile_cached
def fill_conditionals(
    members: IntArray,
    diagonal: Array,
    radial_terms: tuple[Array, Array, BoolArray, IntArray, Array, IntArray, Array],
    other_terms: Array,
    coefficients: Array,
    variances: Array,
) -> None:
    """Write the regression of each target on its conditioning set, for several sets at once.

    The covariance is `diagonal`, plus `other_terms` of shape (set, pair) unless that is empty,
    plus the radial terms. Term t uses the columns `starts[t]:starts[t + 1]` of `points`,
    `weights` and `is_level`, and applies only to the points whose index is below `limits[t]`.
    """
    points, weights, is_level, starts, amplitudes, limits, profiles = radial_terms
    count, size = members.shape
    pair_count = size * (size + 1) // 2
    matrix = _allocate_rows((size + 2) * (size + 3) // 2)
    coordinates = _allocate_rows(size * max(len(weights), 1))
    loadings = _allocate_rows(size)
    correlations = _allocate_rows(pair_count - size)
    indices = np.empty((size, LANE_COUNT), np.intp)
    for first in range(0, count, LANE_COUNT):
        for pair in range(len(matrix)):
            store_row(matrix, pair, broadcast_scalar(0.0))
        for lane in range(LANE_COUNT):
            row = min(first + lane, count - 1)
            for pair in range(other_terms.shape[1]):
                matrix[pair, lane] = other_terms[row, pair]
            for i in range(size):
                index = members[row, i]
                indices[i, lane] = index
                matrix[i * (i + 3) // 2, lane] += diagonal[index] if index >= 0 else 1.0
        for term in range(len(amplitudes)):
            start = starts[term]
            width = starts[term + 1] - start
            for i in range(size):
                for lane in range(LANE_COUNT):
                    index = indices[i, lane]
                    loadings[i, lane] = amplitudes[term] if 0 <= index < limits[term] else 0.0
                    for column in range(width):
                        coordinates[column * size + i, lane] = points[index, start + column]
            columns = slice(start, start + width)
            _fill_distances(coordinates, size, weights[columns], is_level[columns], correlations)
            _evaluate_profile(correlations, profiles[term])
            _add_correlations(correlations, loadings, matrix)
        _eliminate_members(matrix, size)
        for lane in range(min(LANE_COUNT, count - first)):
            variances[first + lane] = matrix[pair_count - 1, lane]
            for j in range(size - 1):
                coefficients[first + lane, j] = matrix[pair_count - size + j, lane]


@compile_cached
def sweep_rows(
    members: IntArray, coefficients: Array, sds: Array, values: Array, is_whitening: bool
) -> None:
    """Multiply `values` in place by the root of the covariance, or by its inverse.

    `values` has shape (point,) or (point, LANE_COUNT).
    """
    count, neighbor_count = coefficients.shape
    for step in range(count):
        row = count - 1 - step if is_whitening else step
        target = members[row, neighbor_count]
        value = load_row(values, target)
        mean = value * 0.0
        for j in range(neighbor_count):
            mean += coefficients[row, j] * load_row(values, max(members[row, j], 0))
        result = (value - mean) * (1.0 / sds[row]) if is_whitening else value * sds[row] + mean
        store_row(values, target, result)


@compile_cached
def sweep_columns(
    members: IntArray, coefficients: Array, sds: Array, values: Array, is_whitening: bool
) -> None:
    """Apply the transpose of `sweep_rows`."""
    count, neighbor_count = coefficients.shape
    for step in range(count):
        row = step if is_whitening else count - 1 - step
        target = members[row, neighbor_count]
        value = load_row(values, target)
        result = value * (1.0 / sds[row] if is_whitening else sds[row])
        store_row(values, target, result)
        message = result * -1.0 if is_whitening else value
        for j in range(neighbor_count):
            index = max(members[row, j], 0)
            store_row(values, index, load_row(values, index) + coefficients[row, j] * message)


@compile_cached
def compute_precision_diagonal(members: IntArray, coefficients: Array, sds: Array) -> Array:
    """Return the diagonal of the inverse of the covariance."""
    count, neighbor_count = coefficients.shape
    diagonal = np.zeros(count)
    for row in range(count):
        precision = 1.0 / sds[row] ** 2
        diagonal[members[row, neighbor_count]] += precision
        for j in range(neighbor_count):
            diagonal[members[row, j]] += precision * coefficients[row, j] ** 2
    return diagonal


@compile_cached
def factorize_incompletely(
    members: IntArray, coefficients: Array, sds: Array, precisions: Array
) -> tuple[Array, Array]:
    """Return `coefficients` and `sds` after `precisions` are added to the precision's diagonal.

    This is the incomplete Cholesky factorization with the prior's sparsity pattern. It accumulates
    only the differences from the prior's factor, which avoids cancellation.
    """
    count, neighbor_count = coefficients.shape
    rows = np.empty(count, np.intp)
    for row in range(count):
        rows[members[row, neighbor_count]] = row
    updates = np.zeros((count, neighbor_count))
    added_precisions = precisions.copy()
    new_sds = np.empty(count)
    # The current column of both factors. The last entry is for the padding, and is always zero.
    columns = np.zeros((count + 1, 2))
    for row in range(count - 1, -1, -1):
        target = members[row, neighbor_count]
        precision = 1.0 / sds[row] ** 2
        # The exact Schur complement is at least the point's own precision.
        pivot = precision + max(added_precisions[target], precisions[target])
        new_sds[row] = pivot**-0.5
        for j in range(neighbor_count):
            updates[row, j] = (coefficients[row, j] * precision - updates[row, j]) / pivot
            columns[members[row, j], 0] = coefficients[row, j] / sds[row]
            columns[members[row, j], 1] = updates[row, j] / new_sds[row]
        for j in range(neighbor_count):
            index = members[row, j]
            if index < 0:
                continue
            prior = columns[index, 0]
            posterior = columns[index, 1]
            added_precisions[index] += prior * prior - posterior * posterior
            parent = rows[index]
            for k in range(neighbor_count):
                other = members[parent, k]
                updates[parent, k] += prior * columns[other, 0] - posterior * columns[other, 1]
        for j in range(neighbor_count):
            columns[members[row, j], 0] = 0.0
            columns[members[row, j], 1] = 0.0
    return updates, new_sds
