"""Screen every frequency that the inputs resolve, by one FFT."""

import numpy as np
from scipy.fft import next_fast_len, rfft

from gpppl.samplers.ranges import FrequencyAxis
from gpppl.utils.types import Array, IntArray

_OVERSAMPLING = 6
"""Grid points per cycle over the extent. A peak is about one cycle wide."""
_BINS_PER_CYCLE = 4
"""Times are rounded to this fraction of the shortest period."""
_HARMONIC_COUNT = 4


def find_peaks(values: Array, count: int) -> IntArray:
    """Return the indices of the `count` highest local maxima, highest first. Endpoints count."""
    padded = np.pad(values, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]))
    return peaks[np.argsort(-values[peaks], kind="stable")[:count]]


def find_candidate_frequencies(frequency: FrequencyAxis, residuals: Array, count: int) -> Array:
    """Return the most probable frequencies, with or without harmonics, in cycles per extent."""
    length = next_fast_len(int(_OVERSAMPLING * _BINS_PER_CYCLE * frequency.max_cycles), real=True)
    bins = np.round(frequency.times * length / _OVERSAMPLING).astype(int)
    spectrum = rfft(np.bincount(bins, residuals, length))
    explained_fraction = (
        2 * np.abs(spectrum) ** 2 / (len(residuals) * (residuals @ residuals) + 1e-300)
    )

    indices = np.arange(1, int(_OVERSAMPLING * frequency.max_cycles))
    cycles = indices / _OVERSAMPLING
    log_prior = frequency.compute_log_prior(cycles)
    with_harmonics = np.zeros(len(indices))
    for harmonic in range(1, _HARMONIC_COUNT + 1):
        values = explained_fraction[harmonic::harmonic][: len(indices)]
        with_harmonics[: len(values)] += values
    candidates = []
    for fraction in (explained_fraction[indices], with_harmonics):
        # The log likelihood ratio, bounded so that aliases of an exact fit rank by their prior.
        log_ratio = -0.5 * len(residuals) * np.log(np.logaddexp(0, 10 * (1 - fraction)) / 10)
        candidates.append(find_peaks(log_ratio + log_prior, count))
    return cycles[np.unique(np.concatenate(candidates))]
