"""The LAPACK wrappers against NumPy."""

import numpy as np
import pytest

from gpppl.solvers import lapack


@pytest.mark.parametrize("size", [1, 96, 97, 301])
def test_inverse_by_halves_matches_numpy(size):
    root = np.random.default_rng(size).normal(size=(size, size + 5))
    matrix = root @ root.T
    lower = lapack.factorize_in_place(np.asfortranarray(matrix).copy(order="F"))
    expected = np.linalg.inv(np.linalg.cholesky(matrix))
    np.testing.assert_allclose(lapack.invert_triangular(lower), expected, atol=1e-9)
    inverse = lapack.mirror_lower_triangle(lapack.invert_factorized(lower))
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-9)
