"""Robust scales of one column of data. All are equivariant under shifting and rescaling."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from gpppl.utils.types import Array, BoolArray

_FENCE = np.pi
"""An outlier is this many central ranges beyond the central range. It is irrational, so that no
value on a grid lies on the boundary, where rounding would decide."""
_MIN_VALUES_TO_TRIM = 5
_MAX_FAR_VALUES = 5
"""More distinct far values than this, on one side, are a cluster that counts towards the extent."""
_TIE_TOLERANCE = 1e-10
"""A gap below this fraction of the range is rounding error."""
_UNIFORM_RANGE_PER_SD = np.sqrt(12)


def find_inliers(values: Array, trim_fraction: float = 0.1) -> BoolArray:
    """Mask out the gross outliers, if those are at most `trim_fraction` on each side."""
    count = len(values)
    trim_count = ceil(trim_fraction * (count - 1)) if count >= _MIN_VALUES_TO_TRIM else 0
    low, high = np.partition(values, [trim_count, -1 - trim_count])[[trim_count, -1 - trim_count]]
    if high - low <= 16 * np.spacing(abs(high)):
        # The central values are all equal, and give no scale to compare the others with.
        return np.ones(count, dtype=bool)
    return _is_within_fence(values, low, high)


def compute_sd(values: Array) -> float:
    """Return the sd. Subtracting one value first keeps it accurate for data far from zero."""
    return float((values - values[0]).std())


def _is_within_fence(values: Array, low: float, high: float) -> BoolArray:
    margin = _FENCE * (high - low)
    return (values >= low - margin) & (values <= high + margin)


@dataclass(frozen=True)
class InputScales:
    """The scales of an input that is not constant."""

    center: float
    sd: float
    """`center` and `sd` are those of the rows that are not gross outliers."""
    max_deviation: float
    """The distance from `center` to the farthest value."""
    extent: float
    """The range of uniform values with the same sd, ignoring a few isolated far values."""
    occupied_length: float
    """The extent without the empty intervals between clusters."""
    distinct_count: int
    sampling_interval: float
    """The step of the regular grid that would resolve the same frequencies."""


def measure_input(values: Array) -> InputScales:
    """Return the scales of a column of shape (row,), which must not be constant."""
    inliers = values[find_inliers(values)]
    sd = compute_sd(inliers)
    distinct = np.unique(values)
    near_values = values
    if len(distinct) >= _MIN_VALUES_TO_TRIM:
        trim_count = min(ceil(len(distinct) / 10), _MAX_FAR_VALUES)
        low, high = distinct[trim_count], distinct[-1 - trim_count]
        near_values = values[_is_within_fence(values, low, high)]
    extent = _UNIFORM_RANGE_PER_SD * compute_sd(near_values)

    gaps = np.diff(distinct)
    gaps = gaps[gaps > _TIE_TOLERANCE * np.ptp(inliers)]
    min_gap, short_gap, median_gap = np.quantile(gaps, [0, 0.1, 0.5], method="lower")
    distinct_count = len(gaps) + 1
    # Uniform random values have a median gap of 0.69 mean gaps, so the factor 2 keeps their extent.
    occupied_length = min(_UNIFORM_RANGE_PER_SD * sd, extent, 2 * median_gap * distinct_count)
    # Unequal gaps break aliasing, and so resolve periods far below the typical gap. Values on a
    # grid, with or without missing nodes, have no gap below its step.
    regularity = max(short_gap / median_gap, 0.1)
    sampling_interval = max(min_gap, short_gap * regularity)
    center = float(inliers.mean())
    return InputScales(
        center=center,
        sd=sd,
        max_deviation=float(np.abs(distinct[[0, -1]] - center).max()),
        extent=extent,
        occupied_length=occupied_length,
        distinct_count=distinct_count,
        sampling_interval=sampling_interval,
    )
