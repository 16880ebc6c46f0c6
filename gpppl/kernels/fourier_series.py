"""The Fourier series of the periodic kernel."""

import numpy as np

from gpppl.utils.types import ArrayNamespace, Tensor, Value


def compute_harmonic_variances(ls: Value, harmonics: int, xp: ArrayNamespace = np) -> Tensor:
    """Return v such that the kernel is Σ v[j] · cos(2πjτ / period), for j = 0 … `harmonics`."""
    from scipy.special import ive

    orders = np.arange(harmonics + 1.0)
    return np.where(orders, 2.0, 1.0) * (ive if xp is np else xp.ive)(orders, 0.25 / ls**2)


def count_required_harmonics(ls: float, tol: float, max_count: int = 2000) -> int:
    """Count the harmonics that omit at most the fraction `tol` of the variance.

    The result is `max_count` + 1 if more than `max_count` are required.
    """
    upper_bound = int(min(np.nan_to_num(6 / ls, nan=np.inf) + 12, 2 * max_count))
    variances = compute_harmonic_variances(ls, upper_bound)
    tail_sums = np.cumsum(variances[::-1])[::-1]
    if not tail_sums[0] > 0.99:
        return max_count + 1
    return min(max(int((tail_sums > tol).sum()) - 1, 1), max_count + 1)
