"""Compiled loops over many small triangular matrices, for `block_diagonal`.

`packed` holds the lower triangle of each block, row by row. Block g has the points
`order[starts[g]:starts[g + 1]]`. Loops with a `max_size` skip the blocks that are larger.
Indices are cast to unsigned integers, since Numba's check for negative ones prevents vectorization.
"""

from collections.abc import Callable
from functools import partial
from math import sqrt

import numpy as np
from numpy import uint64

from gpppl.utils.compilation import compile_cached
from gpppl.utils.types import Array, IntArray

_compile_reduction: Callable[..., Callable[..., None]] = partial(
    compile_cached, allows_reordering=True
)


@_compile_reduction
def factorize_blocks(packed: Array, starts: IntArray, max_size: int) -> None:
    """Overwrite each block with its Cholesky factor. A failed pivot gives NaN or zero."""
    end = 0
    for block in range(len(starts) - 1):
        size = starts[block + 1] - starts[block]
        first = end
        end += size * (size + 1) // 2
        if size > max_size:
            continue
        # The entries of one column are independent, which hides the latency of each sum.
        pivot_row = first
        for j in range(size):
            pivot_row += j
            row = pivot_row
            reciprocal = 0.0
            for i in range(j, size):
                total = packed[uint64(row + j)]
                for k in range(j):
                    total -= packed[uint64(row + k)] * packed[uint64(pivot_row + k)]
                if i == j:
                    packed[uint64(row + j)] = sqrt(total)
                    reciprocal = 1.0 / sqrt(total)
                else:
                    packed[uint64(row + j)] = total * reciprocal
                row += i + 1


@compile_cached
def invert_triangles(packed: Array, starts: IntArray, max_size: int) -> None:
    """Overwrite each L with L⁻¹."""
    buffer = np.empty(max_size)
    end = 0
    for block in range(len(starts) - 1):
        size = starts[block + 1] - starts[block]
        first = end
        end += size * (size + 1) // 2
        if size > max_size:
            continue
        row = first
        for i in range(size):
            row += i
            other = first
            for k in range(i):
                other += k
                factor = packed[uint64(row + k)]
                buffer[k] = 0.0
                for j in range(k + 1):
                    buffer[j] -= factor * packed[uint64(other + j)]
            reciprocal = 1.0 / packed[uint64(row + i)]
            for j in range(i):
                packed[uint64(row + j)] = buffer[j] * reciprocal
            packed[uint64(row + i)] = reciprocal


@compile_cached
def square_triangles(packed: Array, starts: IntArray, max_size: int) -> None:
    """Overwrite each X with the lower triangle of XᵀX."""
    buffer = np.empty(max_size)
    end = 0
    for block in range(len(starts) - 1):
        size = starts[block + 1] - starts[block]
        first = end
        end += size * (size + 1) // 2
        if size > max_size:
            continue
        row = first
        for i in range(size):
            row += i
            buffer[: i + 1] = 0.0
            other = row
            for k in range(i, size):
                factor = packed[uint64(other + i)]
                for j in range(i + 1):
                    buffer[j] += factor * packed[uint64(other + j)]
                other += k + 1
            for j in range(i + 1):
                packed[uint64(row + j)] = buffer[j]


@_compile_reduction
def transform_rows(
    packed: Array,
    starts: IntArray,
    order: IntArray,
    vectors: Array,
    is_solve: bool,
    is_transposed: bool,
) -> None:
    """Overwrite each row v of `vectors` with Lv, Lᵀv, L⁻¹v or L⁻ᵀv."""
    buffer = np.empty(len(order))
    for vector in vectors:
        for i in range(len(order)):
            buffer[i] = vector[uint64(order[i])]
        end = 0
        for block in range(len(starts) - 1):
            start = starts[block]
            size = starts[block + 1] - start
            first = end
            end += size * (size + 1) // 2
            for step in range(size):
                i = size - 1 - step if is_solve == is_transposed else step
                row = first + i * (i + 1) // 2
                pivot = packed[uint64(row + i)]
                value = buffer[uint64(start + i)]
                if is_transposed:
                    factor = -value / pivot if is_solve else value
                    for k in range(i):
                        buffer[uint64(start + k)] += factor * packed[uint64(row + k)]
                    buffer[uint64(start + i)] = -factor if is_solve else value * pivot
                else:
                    total = 0.0
                    for k in range(i):
                        total += packed[uint64(row + k)] * buffer[uint64(start + k)]
                    result = (value - total) / pivot if is_solve else value * pivot + total
                    buffer[uint64(start + i)] = result
        for i in range(len(order)):
            vector[uint64(order[i])] = buffer[i]


@compile_cached
def solve_columns(
    packed: Array, starts: IntArray, order: IntArray, columns: Array, is_transposed: bool
) -> None:
    """Overwrite each column v of the C-ordered `columns` with L⁻¹v or L⁻ᵀv, all at once."""
    count = columns.shape[1]
    buffer = np.empty(count)
    end = 0
    for block in range(len(starts) - 1):
        start = starts[block]
        size = starts[block + 1] - start
        first = end
        end += size * (size + 1) // 2
        for step in range(size):
            i = size - 1 - step if is_transposed else step
            point = uint64(order[start + i])
            for j in range(count):
                buffer[j] = columns[point, j]
            for k in range(i + 1 if is_transposed else 0, size if is_transposed else i):
                row = max(i, k)
                factor = packed[uint64(first + row * (row + 1) // 2 + min(i, k))]
                other = uint64(order[start + k])
                for j in range(count):
                    buffer[j] -= factor * columns[other, j]
            reciprocal = 1.0 / packed[uint64(first + i * (i + 3) // 2)]
            for j in range(count):
                columns[point, j] = buffer[j] * reciprocal


@_compile_reduction
def fill_row_products(
    left: Array, right: Array, rows: IntArray, columns: IntArray, out: Array
) -> None:
    """Write the inner product of `left[rows[i]]` and `right[columns[i]]` to `out[i]`."""
    for i in range(len(out)):
        total = 0.0
        for k in range(left.shape[1]):
            total += left[uint64(rows[i]), k] * right[uint64(columns[i]), k]
        out[i] = total
