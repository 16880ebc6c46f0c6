"""A design matrix with a cached Gram matrix."""

import numpy as np

from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array


class Design:
    """A matrix D of shape (point_count, feature_count)."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self._cache: tuple[Array, Array] | None = None

    def compute_gram(self, noise: Array) -> Array:
        """Return DᵀS⁻¹D. It is recomputed only if `noise` changes by more than a common factor."""
        relative_noise = noise / noise[0]
        entry = self._cache
        if entry is None or np.abs(entry[0] / relative_noise - 1).max() > 1e-14:
            gram = np.zeros((self.matrix.shape[1],) * 2)
            for rows in iterate_chunks(len(noise), 2**21 // len(gram)):
                weighted = self.matrix[rows] * relative_noise[rows, None] ** -0.5
                gram += weighted.T @ weighted
            entry = self._cache = relative_noise, gram
        return entry[1] / noise[0]
