"""Kalman filters on the segments of a series, several at once in SIMD lanes.

Each segment is filtered given the state x at the end of the previous one. Its innovations are
affine in x, so the entries of x are d more columns beside the data (an augmented filter).
`segments` joins the results exactly. The notation is that of `kalman`.
"""

from functools import cache
from itertools import accumulate
from math import log

import numpy as np
from numba.core.dispatcher import Dispatcher

from gpppl.solvers.chain import MAX_SEGMENT_VECTORS, build_stationary_covariance
from gpppl.solvers.kalman import advance_state, compile_loop
from gpppl.solvers.lanes import (
    LANE_COUNT,
    MAX_DECAY_EXPONENT,
    allocate_vectors,
    broadcast_scalar,
    compute_decay,
    compute_minimum,
    gather_values,
    get_lane,
    select_positive,
)
from gpppl.utils.types import Array, IntArray

_BLOCK_LENGTH = 16
"""The steps between updates of the log determinant. The product of their pivots is finite."""
_NEGLIGIBLE_SENSITIVITY = 1e-20
"""Once the state's derivatives in x are below this, their columns are dropped."""


@cache
def compile_segment_filter(orders: tuple[int, ...]) -> Dispatcher:
    """Compile the unrolled filter for a sum of Matérn blocks of these `orders`."""
    d = sum(orders)
    block_count = len(orders)
    starts = tuple(accumulate(orders, initial=0))
    stationary = tuple(build_stationary_covariance(orders).ravel().tolist())
    max_columns = MAX_SEGMENT_VECTORS + d
    covariance_size = d * d
    state_size = max_columns * d
    gram_size = max_columns**2

    @compile_loop("_".join(map(str, orders)))
    def filter_segments(
        inputs: tuple[Array, Array, Array, Array],
        parameters: tuple[Array, Array, float, float],
        ends: IntArray,
        outputs: tuple[Array, Array, Array],
    ) -> float:
        """Fill `outputs` for each segment, and return the sum of the log pivots, or NaN.

        `inputs` are the gaps, the noise variances (one, or one per point), the first vector and
        a matrix with a column for each other vector. `parameters` are each block's h and rate,
        and a scale and a shift for the noise. `outputs` are the final covariance (d, d), each
        column's final mean (column, d), and the Gram matrix of the
        columns' standardized innovations. The last d columns are those of x.
        """
        gaps, noise, values, others = inputs
        h, rates, noise_scale, noise_shift = parameters
        covariances, means, grams = outputs
        vector_count = 1 + others.shape[1]
        column_count = vector_count + d
        noise_stride = int(len(noise) > 1)
        zero = broadcast_scalar(0.0)
        explained = allocate_vectors(covariance_size)
        gain = allocate_vectors(d)
        steps = allocate_vectors(block_count)
        decays = allocate_vectors(block_count)
        state = allocate_vectors(d)
        states = allocate_vectors(state_size)
        innovations = allocate_vectors(max_columns)
        gram = allocate_vectors(gram_size)
        lanes = np.arange(LANE_COUNT)
        firsts = np.empty(LANE_COUNT, np.intp)
        lasts = np.empty(LANE_COUNT, np.intp)
        indices = np.empty(LANE_COUNT, np.intp)
        lane_values = np.empty((2, LANE_COUNT))
        log_det = 0.0
        for group in range(0, len(ends), LANE_COUNT):
            segment_count = min(LANE_COUNT, len(ends) - group)
            step_count = 0
            for lane in range(LANE_COUNT):
                # Spare lanes repeat the last segment.
                segment = min(group + lane, len(ends) - 1)
                firsts[lane] = ends[segment - 1] if segment else 0
                lasts[lane] = ends[segment] - 1
                step_count = max(step_count, ends[segment] - firsts[lane])
                lane_values[0, lane] = ends[segment] - firsts[lane]
                lane_values[1, lane] = segment > 0
            remaining = gather_values(lane_values, lanes, 1, 0)
            has_predecessor = gather_values(lane_values, lanes, 1, LANE_COUNT)
            for k in range(d * d):
                explained[k] = has_predecessor * stationary[k]
            for k in range(column_count * d):
                states[k] = zero
            for k in range(d):
                states[(vector_count + k) * d + k] = has_predecessor
            for k in range(column_count**2):
                gram[k] = zero
            active_count = column_count

            for first_step in range(0, step_count, _BLOCK_LENGTH):
                product = broadcast_scalar(1.0)
                for step in range(first_step, first_step + _BLOCK_LENGTH):
                    for lane in range(LANE_COUNT):
                        indices[lane] = min(firsts[lane] + step, lasts[lane])
                    # Past its end, a segment has zero gaps and zero precision.
                    gap = select_positive(remaining, gather_values(gaps, indices, 1, 0), 0.0)
                    for b in range(block_count):
                        s = steps[b] = compute_minimum(gap * rates[b], MAX_DECAY_EXPONENT)
                        decay = decays[b] = compute_decay(s)
                        for k in range(d):
                            advance_state(explained, starts[b] * d + k, d, orders[b], s, decay)
                        for k in range(d):
                            advance_state(explained, k * d + starts[b], 1, orders[b], s, decay)
                    for k in range(d):
                        gain[k] = zero
                        for b in range(block_count):
                            entry = k * d + starts[b]
                            gain[k] += h[b] * (stationary[entry] - explained[entry])
                    if noise_stride:
                        total = gather_values(noise, indices, 1, 0) * noise_scale + noise_shift
                    else:
                        total = broadcast_scalar(noise[0] * noise_scale + noise_shift)
                    for b in range(block_count):
                        total += h[b] * gain[starts[b]]
                    total = select_positive(total, total, np.nan)
                    precision = select_positive(remaining, 1.0 / total, 0.0)
                    product *= select_positive(remaining, total, 1.0)
                    remaining -= 1.0
                    for j in range(d):
                        for k in range(d):
                            if k <= j:
                                explained[j * d + k] += gain[j] * precision * gain[k]
                                explained[k * d + j] = explained[j * d + k]

                    for column in range(active_count):
                        if column == 0:
                            innovation = gather_values(values, indices, 1, 0)
                        elif column < vector_count:
                            innovation = gather_values(
                                others, indices, vector_count - 1, column - 1
                            )
                        else:
                            innovation = zero
                        for k in range(d):
                            state[k] = states[column * d + k]
                        for b in range(block_count):
                            advance_state(state, starts[b], 1, orders[b], steps[b], decays[b])
                            innovation -= h[b] * state[starts[b]]
                        innovations[column] = innovation
                        weighted = innovation * precision
                        for k in range(d):
                            states[column * d + k] = state[k] + gain[k] * weighted
                        for other in range(column + 1):
                            gram[column * column_count + other] += weighted * innovations[other]

                for lane in range(segment_count):
                    log_det += log(get_lane(product, lane))
                if active_count > vector_count:
                    squares = zero
                    for k in range(vector_count * d, column_count * d):
                        squares += states[k] * states[k]
                    largest = 0.0
                    for lane in range(LANE_COUNT):
                        largest = max(largest, get_lane(squares, lane))
                    if largest < _NEGLIGIBLE_SENSITIVITY**2:
                        active_count = vector_count

            for lane in range(segment_count):
                for j in range(d):
                    for k in range(d):
                        reduction = get_lane(explained[j * d + k], lane)
                        covariances[group + lane, j, k] = stationary[j * d + k] - reduction
                for j in range(column_count):
                    for k in range(d):
                        means[group + lane, j, k] = get_lane(states[j * d + k], lane)
                    for k in range(j + 1):
                        value = get_lane(gram[j * column_count + k], lane)
                        grams[group + lane, j, k] = value
                        grams[group + lane, k, j] = value
        return log_det

    return filter_segments
