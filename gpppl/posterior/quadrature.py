"""Replace an equally weighted mixture over θ by a few weighted components.

The few must reproduce the mixture's summaries at probe inputs. Those depend on the fitted inputs
alone, so that no prediction depends on the other rows requested.
"""

import numpy as np
from scipy.optimize import nnls
from scipy.special import ndtr

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.categorical import find_level_columns
from gpppl.kernels.domains import MARGIN
from gpppl.kernels.pairs import Diagonal
from gpppl.posterior.normal_mixture import NormalMixture
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import Array, IntArray

TOLERANCE = 0.02
"""In predictive sds. The mean of 1,000 independent draws has a standard error of 0.03."""
_TAIL = 0.025
_INTERIOR_PROBE_COUNT = 32
_PROBES_PER_DISTANCE = 8
_FAR_DISTANCES = (0.25, 0.5, 1.0, 3.0)
"""Beyond the fitted inputs, as multiples of their range."""
_SUM_PENALTY = 1e3
"""The weight of the constraint that the weights sum to 1, relative to the errors' norm."""


def build_probes(fitted: Array, kernel: Kernel) -> Array:
    """Return inputs at, between and beyond the `fitted` ones, within `kernel`'s domain."""
    rng = np.random.default_rng(0)
    count, width = fitted.shape
    low = fitted.min(axis=0)
    high = fitted.max(axis=0)
    groups = [
        fitted[select_spaced_indices(count, _INTERIOR_PROBE_COUNT)],
        rng.uniform(low, high, (_INTERIOR_PROBE_COUNT, width)),
    ]
    # Each outer probe starts from a fitted input that is extreme in one column.
    edges = fitted[np.concatenate([fitted.argmin(axis=0), fitted.argmax(axis=0)])]
    directions = np.vstack([-np.diag(high - low), np.diag(high - low)])
    spacing = min(0.5 * count ** (-1 / width), 0.1 * MARGIN)
    for distance in (*np.geomspace(spacing, 0.99 * MARGIN, 6), *_FAR_DISTANCES):
        sides = np.resize(rng.permutation(2 * width), _PROBES_PER_DISTANCE)
        distances = distance * np.linspace(1, 0.5, len(sides))[:, None]
        groups.append(edges[sides] + distances * directions[sides])
    if level_columns := find_level_columns(kernel, width):
        # Uniform and extrapolated codes are unseen levels. Most probes take fitted ones instead.
        for group in groups[1:]:
            rows = np.flatnonzero(np.arange(len(group)) % 4)
            sources = rng.integers(count, size=len(rows))
            group[np.ix_(rows, level_columns)] = fitted[np.ix_(sources, level_columns)]
    return np.vstack([group for group in groups if _is_in_domain(group, kernel)])


def _is_in_domain(points: Array, kernel: Kernel) -> bool:
    try:
        return bool(np.isfinite(kernel.evaluate_pairs(Diagonal(points))).all())
    except ValueError:
        return False


def compute_influences(mixture: NormalMixture) -> Array:
    """Return an array (component, summary), for an equally weighted `mixture`.

    To first order, `weights @ influences` are the errors that other weights cause in the mean, the
    sd and both ends of the 95% interval at each input, in units of that input's sd.
    """
    offsets, sds = mixture.standardized_components
    influences = [offsets, 0.5 * (offsets**2 + sds**2)]
    for means in offsets, -offsets:
        z = (mixture.find_lower_quantile(means, sds, _TAIL) - means) / sds
        density = (np.exp(-0.5 * z * z) / sds).mean(axis=0) / np.sqrt(2 * np.pi)
        influences.append(ndtr(z) / np.maximum(density, 1e-6))
    stacked = np.hstack(influences)
    return stacked - stacked.mean(axis=0)


def is_mixture_converged(influences: Array) -> bool:
    """Return whether further components would change the summaries by less than `TOLERANCE`."""
    return bool(influences.std(axis=0, ddof=1).max() / np.sqrt(len(influences)) < TOLERANCE / 2)


def select_weighted_components(influences: Array) -> tuple[IntArray, Array]:
    """Return few components, and positive weights for which every error is below `TOLERANCE`.

    This is forward selection with nonnegative least squares.
    """
    count = len(influences)
    if np.isfinite(influences).all():
        # A column per component, with the inner products of its influences.
        columns = np.linalg.qr(influences.T, mode="r")
        penalty = _SUM_PENALTY * np.linalg.norm(columns, axis=0).max() + 1e-12
        columns = np.vstack([columns, np.full(count, penalty)])
        target = np.append(np.zeros(len(columns) - 1), penalty)
        selected = np.empty(0, dtype=int)
        for _ in range(2 * count):
            selected = np.append(selected, _find_best_addition(columns, target, selected))
            weights = nnls(columns[:, selected], target)[0]
            selected = selected[weights > 0]
            weights = weights[weights > 0] / weights.sum()
            if np.abs(weights @ influences[selected]).max() < TOLERANCE:
                return selected, weights
    return np.arange(count), np.full(count, 1 / count)


def _find_best_addition(columns: Array, target: Array, selected: IntArray) -> int:
    """Return the column that, with a positive weight, most reduces the least-squares residual."""
    basis = np.linalg.qr(columns[:, selected])[0]
    remainders = columns - basis @ (basis.T @ columns)
    residual = target - basis @ (basis.T @ target)
    gains = residual @ remainders / (np.linalg.norm(remainders, axis=0) + 1e-9 * target[-1])
    gains[selected] = -np.inf
    return int(gains.argmax())
