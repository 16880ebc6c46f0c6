"""Distinguish copied rows from replicates that tie because y is rounded.

A repeated input with an identical y is evidence that the noise is zero, so copies are dropped. Ties
from rounding are real observations, and dropping them would overstate the noise.
"""

import numpy as np
from scipy.special import bdtrc

from gpppl.presets.scales import find_inliers
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array, IntArray

_SIGNIFICANCE_LEVEL = 0.01
_TIE_TOLERANCE = 1e-10
"""Values of y that differ by less than this fraction of its range are equal."""
_MIN_NOISE_PER_RESOLUTION = 0.5 / np.sqrt(12)
"""Half the sd of the rounding error, in units of y's resolution."""
_MIN_ATOM_FRACTION = 0.1
_MIN_ATOM_INPUTS = 3
"""A value of y at this many of the inputs, such as zero rainfall, is an atom: its ties are real."""


def find_duplicate_rows(X: Array, y: Array) -> IntArray:
    """Return the indices of rows that repeat an earlier row, unless rounding explains the ties."""
    inputs = UniqueInputs(X)
    if not inputs.any:
        return np.zeros(0, dtype=np.intp)
    levels, level_of_row = _find_levels(y)
    _, first_rows, multiplicities = np.unique(
        inputs.index * len(levels) + level_of_row, return_index=True, return_counts=True
    )
    duplicates = np.setdiff1d(np.arange(len(y)), first_rows, assume_unique=True)
    if len(duplicates) and _is_rounding_plausible(
        inputs.index[first_rows], level_of_row[first_rows], multiplicities, levels
    ):
        return duplicates[:0]
    return duplicates


def _find_levels(y: Array) -> tuple[Array, IntArray]:
    """The distinct values of y, sorted, and each row's index among them."""
    values, index = np.unique(y, return_inverse=True)
    is_new = np.append(True, np.diff(values) > _TIE_TOLERANCE * np.ptp(y[find_inliers(y)]))
    return values[is_new], (np.cumsum(is_new) - 1)[index]


def _is_rounding_plausible(
    input_index: IntArray, level_index: IntArray, multiplicities: IntArray, levels: Array
) -> bool:
    """The first three arguments have an entry per distinct row, sorted by input."""
    distinct_counts = np.bincount(input_index)
    if distinct_counts.max() == 1:
        # No replicates differ, so nothing would keep the noise above zero.
        return False
    values = levels[level_index] - levels[0]
    inputs_per_level = np.bincount(level_index)
    resolution = _estimate_resolution(levels, inputs_per_level)
    noise_sd = _compute_pooled_sd(values, input_index, multiplicities)
    if noise_sd < _MIN_NOISE_PER_RESOLUTION * resolution:
        return False

    # The mean nonzero difference between replicates does not depend on the number of ties. With
    # discrete Laplace differences, whose peak is above the normal's, it gives P(tie).
    untied_sd = _compute_pooled_sd(values, input_index, np.ones(len(values)))
    mean_difference = 2 / np.sqrt(np.pi) * untied_sd
    tie_probability = resolution / max(2 * mean_difference - resolution, resolution)

    min_atom_inputs = max(_MIN_ATOM_FRACTION * len(distinct_counts), _MIN_ATOM_INPUTS)
    is_atom = inputs_per_level[level_index] >= min_atom_inputs
    row_counts = np.bincount(input_index, np.where(is_atom, 1, multiplicities))
    tie_count = int(np.sum(row_counts - distinct_counts))
    trial_count = int(np.sum(row_counts - 1))
    # Each input's rows are taken as draws from 1 / tie_probability equally likely values.
    expected_distinct = (1 - (1 - tie_probability) ** row_counts) / tie_probability
    tie_rate = np.clip(np.sum(row_counts - expected_distinct) / trial_count, 0, 1)
    return tie_count == 0 or bool(bdtrc(tie_count - 1, trial_count, tie_rate) > _SIGNIFICANCE_LEVEL)


def _estimate_resolution(levels: Array, inputs_per_level: IntArray) -> float:
    """The step to which y is rounded, or an upper bound on it.

    A value that recurs at different inputs is rounded, and the gap to the nearest other value is
    the local step. That also holds if y was rounded before a transformation such as the log.
    """
    gaps = np.diff(levels)
    nearest_gaps = np.minimum(np.append(np.inf, gaps), np.append(gaps, np.inf))
    recurs = inputs_per_level > 1
    if recurs.sum() < _MIN_ATOM_INPUTS:
        return float(gaps.min())
    return float(np.median(nearest_gaps[recurs]))


def _compute_pooled_sd(values: Array, input_index: IntArray, weights: Array | IntArray) -> float:
    """The sd of the values about the mean at their input. `weights` are row counts."""
    counts = np.bincount(input_index, weights)
    means = np.bincount(input_index, weights * values) / counts
    squares = np.sum(weights * (values - means[input_index]) ** 2)
    return float(np.sqrt(squares / np.sum(counts - 1)))
