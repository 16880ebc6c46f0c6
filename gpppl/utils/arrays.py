"""Index arithmetic on arrays."""

from collections.abc import Iterator

import numpy as np

from gpppl.utils.types import Array, IntArray


def iterate_chunks(count: int, size: int) -> Iterator[slice]:
    """Yield slices of at most `size` that cover `count` items, or one empty slice if it is 0."""
    size = max(size, 1)
    return (slice(start, min(start + size, count)) for start in range(0, max(count, 1), size))


def select_spaced_indices(count: int, max_count: int) -> IntArray:
    """Return at most `max_count` evenly spaced indices from 0 to `count` - 1, rounded down."""
    return np.linspace(0, count - 1, min(count, max_count)).astype(int)


def remove_broadcast(vector: Array) -> Array:
    """Return a view of the first entry if `vector` is a broadcast scalar, and else `vector`."""
    return vector if vector.strides[0] else vector[:1]
