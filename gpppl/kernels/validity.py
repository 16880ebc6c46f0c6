"""Check that a user-defined kernel is a covariance function."""

import numpy as np
from scipy.linalg import eigvalsh
from scipy.linalg.lapack import dpotrf

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.pairs import Diagonal, Grid
from gpppl.utils.errors import InvalidKernelError
from gpppl.utils.types import Array

PSD_TOLERANCE = 1e-6
"""A negative eigenvalue up to this fraction of the variance is attributed to rounding."""
_BLOCK_SIZE = 128
_MAX_EIGENVALUE_SIZE = 500


def require_positive_semidefinite(kernel: Kernel, points: Array) -> None:
    """Raise InvalidKernelError if the kernel's matrix at the points has a negative eigenvalue.

    It costs one Cholesky factorization for a user-defined kernel, and nothing for a built-in one.
    """
    if not kernel.is_user_defined:
        return
    matrix = np.zeros((len(points), len(points)), order="F")
    for start in range(0, len(points), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        matrix.T[block, start:] = kernel.evaluate_pairs(Grid(points[block], points[start:]))
    if not np.isfinite(matrix).all():
        return  # The solver reports overflow.
    shifted = matrix.copy(order="F")
    scale = np.abs(kernel.compute_rounding_scale(Diagonal(points)))
    shifted[np.diag_indices(len(points))] += PSD_TOLERANCE * scale + np.finfo(float).tiny
    if not (minor_size := dpotrf(shifted, lower=1, overwrite_a=1)[1]):
        return
    if len(points) <= _MAX_EIGENVALUE_SIZE:
        evidence = f"has the eigenvalue {eigvalsh(matrix, subset_by_index=(0, 0))[0]:.3g}"
    else:
        evidence = f"has a negative leading minor of order {minor_size:,}"
    raise InvalidKernelError(
        f"The kernel {kernel!r} is not positive semidefinite: its matrix at {len(points):,} inputs "
        f"{evidence}. Correct its formula, or restrict its parameters to values where it is valid."
    )


def require_nonnegative_variance(
    kernel: Kernel, fitted_points: Array, new_points: Array, variance: Array
) -> None:
    """Raise if a conditional variance is negative because of the kernel, and not of rounding."""
    if not kernel.is_user_defined or not len(new_points):
        return
    excess = variance + PSD_TOLERANCE * np.abs(kernel.compute_rounding_scale(Diagonal(new_points)))
    if excess.min() < 0:
        worst_point = new_points[excess.argmin()]
        require_positive_semidefinite(kernel, np.vstack([fitted_points, worst_point]))
