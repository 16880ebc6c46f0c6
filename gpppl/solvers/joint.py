"""Joint draws at new inputs, for any solver."""

import numpy as np

from gpppl.solvers import lapack
from gpppl.utils.memory import require_memory
from gpppl.utils.types import Array


def require_joint_memory(point_count: int, draw_count: int = 0) -> None:
    """Raise MemoryError if a joint covariance and its draws would not fit in memory."""
    require_memory(
        8 * (5 * point_count**2 + 3 * draw_count * point_count),
        f"The joint distribution of {point_count:,} points",
        "Ask for fewer points, or for means and variances alone.",
    )


def draw_normal(mean: Array, covariance: Array, scale: Array | float, normals: Array) -> Array:
    """Transform `normals` by a covariance that may be singular, or indefinite by rounding.

    `scale` is the magnitude to which the rounding error is relative.
    """
    if not len(covariance):
        return normals
    for nugget in 10.0 ** np.arange(-15, -3):
        matrix = np.array(covariance, order="F")
        matrix[np.diag_indices(len(matrix))] += nugget * scale + np.finfo(float).tiny
        try:
            return mean + lapack.multiply_triangular(lapack.factorize_in_place(matrix), normals)
        except np.linalg.LinAlgError:
            continue
    raise ValueError(
        "The kernel is not positive semidefinite at these inputs, or its parameters overflow."
    )
