"""`verify`'s search for periods: fold the data at each frequency, and compare phase bins.

This is the analysis-of-variance statistic. The sampler uses a Fourier periodogram instead.
"""

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.signal import argrelmax

from gpppl.samplers.ranges import BatchFunction, FrequencyAxis
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, Rng

_BIN_COUNT = 6
_OVERSAMPLING = 6
_MAX_ROWS = 300
_MAX_DIRECT_CYCLES = 4096
"""Higher frequencies are found in a shorter window first, and refined in the longer one."""
_WINDOW_RATIO = 4
_CANDIDATE_COUNT = 16


def find_folded_frequencies(frequency: FrequencyAxis, values: Array, rng: Rng) -> Array:
    """Return the frequencies, in cycles over the extent, at which `values` vary most with phase."""
    order = np.argsort(frequency.times, kind="stable")
    times = frequency.times[order]
    values = np.clip(values[order], *np.quantile(values, [0.03, 0.97]))
    degree = min(len(times) // 10, 3)
    without_trend = values - np.polynomial.Polynomial.fit(times, values, degree)(times)
    without_local_mean = values - uniform_filter1d(values, 15, mode="nearest")
    candidates = [
        _scan_window(times, series, frequency.max_cycles, frequency.compute_log_prior, rng)
        for series in (without_trend, without_local_mean)
    ]
    return np.unique(np.concatenate(candidates))


def _scan_window(
    times: Array, values: Array, max_cycles: float, log_prior: BatchFunction, rng: Rng
) -> Array:
    """Return the frequencies of the highest peaks. `times` are sorted, and lie in [0, 1]."""
    cycles = np.arange(1, _OVERSAMPLING * min(max_cycles, _MAX_DIRECT_CYCLES)) / _OVERSAMPLING
    if max_cycles > _MAX_DIRECT_CYCLES:
        ends = np.searchsorted(times, times + 1 / _WINDOW_RATIO)
        start = int((ends - np.arange(len(times))).argmax())
        window = slice(start, ends[start])
        coarse = _scan_window(
            (times[window] - times[start]) * _WINDOW_RATIO,
            values[window],
            max_cycles / _WINDOW_RATIO,
            lambda cycles: log_prior(cycles * _WINDOW_RATIO),
            rng,
        )
        offsets = np.arange(-3 * _OVERSAMPLING, 3 * _OVERSAMPLING + 1) / _OVERSAMPLING
        refined = (coarse[:, None] * _WINDOW_RATIO + offsets).ravel()
        cycles = np.union1d(cycles, refined[refined > _MAX_DIRECT_CYCLES])
    rows = rng.permutation(len(times))[:_MAX_ROWS]
    scores = _compute_log_ratios(times[rows], values[rows], cycles) + log_prior(cycles)
    (peaks,) = argrelmax(scores, order=_OVERSAMPLING // 2)
    return cycles[peaks[np.argsort(-scores[peaks])[:_CANDIDATE_COUNT]]]


def _compute_log_ratios(times: Array, values: Array, cycles: Array) -> Array:
    """Return the log likelihood ratio of a mean per phase bin against a common mean."""
    values = values - values.mean()
    explained = np.empty(len(cycles))
    for chunk in iterate_chunks(len(cycles), 2**16 // len(times)):
        count = chunk.stop - chunk.start
        bins = np.outer(cycles[chunk] * _BIN_COUNT, times).astype(np.int32) % _BIN_COUNT
        bins = (bins + _BIN_COUNT * np.arange(count)[:, None]).ravel()
        sizes = np.bincount(bins, minlength=count * _BIN_COUNT)
        sums = np.bincount(bins, np.tile(values, count), count * _BIN_COUNT)
        explained[chunk] = (sums**2 / np.maximum(sizes, 1)).reshape(count, -1).sum(axis=1)
    return -0.5 * len(times) * np.log(1.01 - explained / (values @ values + 1e-300))
