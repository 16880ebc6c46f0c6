"""Significance tests of leave-one-out residuals, as functions of arrays.

Leave-one-out residuals are not independent: neighbours are negatively correlated, the more so the
lower the noise is. That makes tests of smooth patterns conservative. The tests of squares and of
short periods would reject too often, and so take a variance inflation factor.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import fft, stats
from scipy.spatial import KDTree
from scipy.special import chdtr, chdtrc, ndtr, ndtri

from gpppl.utils.types import Array, IntArray, Rng

MIN_SHAPE_ROWS = 20
"""The normal approximations of the skewness and kurtosis tests need this many rows."""
_MIN_BIN_ROWS = 5
_NEIGHBOR_COUNT = 4
_MAX_TREE_DIMENSIONS = 6
_MAX_UNPROJECTED_ROWS = 2000
"""A k-d tree's search is quadratic in many dimensions, so more rows are projected on fewer."""
_MIN_CYCLES = 4
_MAX_CELLS_PER_ROW = 8
_YEAR = 365.2425


class Outcome(NamedTuple):
    """A test's p-value and effect size. `rows` and `period` locate the effect, if they can."""

    p_value: float
    effect: float
    rows: IntArray | None = None
    period: float = np.nan


@dataclass(frozen=True)
class Series:
    """Residuals with mean zero, and their variances under the model."""

    values: Array
    variances: Array
    min_variance: float = 0.0
    """Added to the variance of each sum, since a sum of a few rare events is far from normal."""


def assign_bins(values: Array, bin_count: int) -> IntArray:
    """Return each row's index among at most `bin_count` quantile bins. Ties share a bin."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) <= bin_count:
        return index
    midpoints = (np.cumsum(counts) - counts / 2) / len(values)
    return np.unique((midpoints * bin_count).astype(int), return_inverse=True)[1][index]


def list_partitions(values: Array, bin_counts: tuple[int, ...]) -> list[IntArray]:
    """Return the distinct binnings of `values` that have enough rows in a typical bin."""
    usable = [count for count in bin_counts if count * _MIN_BIN_ROWS <= len(values)]
    partitions = [assign_bins(values, count) for count in usable]
    return list({bins.max(): bins for bins in partitions if bins.any()}.values())


def select_smallest(outcomes: list[Outcome]) -> Outcome:
    """Return the most significant outcome, with Bonferroni's correction for the others."""
    smallest = min(outcomes, key=lambda outcome: outcome.p_value)
    return smallest._replace(p_value=min(smallest.p_value * len(outcomes), 1.0))


def compare_bin_means(series: Series, bins: IntArray) -> Outcome:
    """Run a χ² test of zero means. The effect is their root mean square, less the noise's part."""
    counts = np.bincount(bins)
    sums = np.bincount(bins, series.values)
    within = np.bincount(bins, series.values**2) - sums**2 / counts
    # A bin with more noise than the model expects is the subject of `compare_bin_spreads`.
    variances = np.maximum(np.bincount(bins, series.variances), within) + series.min_variance
    terms = sums**2 / variances
    degrees = len(counts) - (not series.min_variance)
    signal_fraction = max(1 - degrees / max(terms.sum(), 1e-300), 0.0)
    effect = np.sqrt(signal_fraction * (sums**2 / counts).sum() / len(bins))
    return Outcome(chdtrc(degrees, terms.sum()), effect, np.flatnonzero(bins == terms.argmax()))


def compare_bin_spreads(
    scores: Array, bins: IntArray, inflation: float, is_trend: bool = False
) -> Outcome:
    """Run the Fligner-Killeen test, which tolerates heavy tails. The effect is a ratio of sds.

    With `is_trend`, the alternative is a spread that grows or shrinks from bin to bin.
    """
    rows = np.flatnonzero(np.bincount(bins)[bins] >= _MIN_BIN_ROWS)
    labels, bins, counts = np.unique(bins[rows], return_inverse=True, return_counts=True)
    medians = pd.Series(scores[rows]).groupby(bins).transform("median").to_numpy()
    deviations = np.abs(scores[rows] - medians)
    if len(labels) < 2 or not deviations.any():
        return Outcome(1.0, 1.0)
    ranks = ndtri(0.5 + stats.rankdata(deviations) / (2 * (len(rows) + 1)))
    sums = np.bincount(bins, ranks - ranks.mean())
    contrasts = np.arange(len(counts)) - bins.mean()
    squares = (
        (contrasts @ sums) ** 2 / (contrasts**2 @ counts) if is_trend else sums**2 @ (1 / counts)
    )
    statistic = squares / max(ranks.var(ddof=1), 1e-300)
    spreads = np.bincount(bins, deviations) / counts
    return Outcome(
        chdtrc(1 if is_trend else len(labels) - 1, statistic / inflation),
        spreads.max() / max(spreads.min(), 1e-3 * spreads.max()),
        rows[bins == spreads.argmax()],
    )


def find_neighbors(coordinates: Array, is_categorical: list[bool], rng: Rng) -> IntArray:
    """Return each row's nearest other rows in order, in its own levels where it has any."""
    numbers = coordinates[:, np.logical_not(is_categorical)]
    numbers = (numbers - numbers.mean(axis=0)) / numbers.std(axis=0)
    if numbers.shape[1] > _MAX_TREE_DIMENSIONS and len(numbers) > _MAX_UNPROJECTED_ROWS:
        numbers = numbers @ np.linalg.eigh(numbers.T @ numbers)[1][:, -_MAX_TREE_DIMENSIONS:]
    cells = np.unique(coordinates[:, is_categorical], axis=0, return_inverse=True)[1]
    # The noise breaks ties, on which a k-d tree is quadratic.
    points = np.column_stack([numbers, 100.0 * cells + 1e-8 * rng.random(len(cells))])
    ranks = list(range(2, min(_NEIGHBOR_COUNT + 1, len(points)) + 1))
    return KDTree(points).query(points, ranks, eps=0.5 * (numbers.shape[1] > 3))[1]


def measure_neighbor_correlations(series: Series, neighbors: IntArray) -> Array:
    """Return the correlation with the k-th neighbour; all zero unless the first is negative."""
    # Ranks keep a few outliers from hiding the correlation.
    scores = ndtri(stats.rankdata(series.values) / (len(neighbors) + 1))
    correlations = scores @ scores[neighbors] / max(scores @ scores, 1e-300)
    return correlations * (correlations[0] < 0)


def correlate_neighbors(series: Series, neighbors: IntArray) -> Outcome:
    """Run Moran's test for positive correlation between neighbours, which is the effect."""
    count = len(neighbors)
    rows = np.arange(count)[:, None]
    keys = np.unique(np.minimum(rows, neighbors) * count + np.maximum(rows, neighbors))
    first, second = np.divmod(keys, count)
    products = (series.values[first] * series.values[second])[first != second]
    expected_squares = series.variances[first] @ series.variances[second]
    variance = max(expected_squares, products @ products) + series.min_variance**2
    correlation = products.mean() / np.mean(series.values**2)
    return Outcome(ndtr(-products.sum() / np.sqrt(variance)), correlation)


def find_period(series: Series, times: Array, inflation: float, is_date: bool) -> Outcome:
    """Test the highest peak of the periodogram. The effect is that sinusoid's root mean square."""
    extent = np.ptp(times)
    step = max(np.median(np.diff(np.unique(times))), extent / (_MAX_CELLS_PER_ROW * len(times)))
    cells = np.rint((times - times.min()) / step).astype(int)
    size = fft.next_fast_len(4 * (cells.max() + 1))
    indices = np.arange(int(np.ceil(_MIN_CYCLES * size * step / extent)), size // 2 + 1)
    if not indices.size:
        return Outcome(1.0, 0.0)
    amplitudes = np.abs(fft.rfft(np.bincount(cells, series.values), size))[indices]
    # Twice the variance of the cosine's coefficient, at the phase where that is largest.
    window = np.abs(fft.fft(np.bincount(cells, series.variances), size))
    variances = window[0] + window[2 * indices % size] + 2 * series.min_variance
    powers = amplitudes**2 / variances / inflation
    peak = powers.argmax()
    # Rice's formula for the expected number of upcrossings bounds the false-alarm probability.
    trial_count = 1 + 0.5 * extent / step * np.sqrt(powers[peak])
    return Outcome(
        min(trial_count * np.exp(-powers[peak]), 1.0),
        np.sqrt(2) * amplitudes[peak] / len(times),
        period=_round_period(size * step / indices[peak], extent, is_date),
    )


def _round_period(period: float, extent: float, is_date: bool) -> float:
    """Return a year, or the roundest number, that is within a quarter cycle over the `extent`."""
    candidates = [_YEAR] * is_date + [float(f"{period:.{digits}g}") for digits in range(1, 12)]
    return next((x for x in candidates if abs(extent / x - extent / period) < 0.25), period)


def compare_dispersion(scores: Array, inflation: float) -> Outcome:
    """Run a two-sided χ² test that `scores` have variance 1. The effect is their sd."""
    variance = np.mean(scores**2)
    degrees = len(scores) / inflation
    tail = min(chdtr(degrees, degrees * variance), chdtrc(degrees, degrees * variance))
    return Outcome(2 * tail, np.sqrt(variance))


def compare_kurtosis(scores: Array, inflation: float) -> Outcome:
    """Test for heavier tails than a normal distribution's. The effect is the excess kurtosis."""
    z = stats.kurtosistest(scores).statistic / np.sqrt(inflation)
    excess = stats.kurtosis(scores)
    return Outcome(ndtr(-z) if excess > 0 else 1.0, excess)


def compare_skewness(scores: Array, inflation: float) -> Outcome:
    """Test that `scores` are symmetric, without their extremes. The effect is their skewness."""
    # A single outlier is the subject of `compare_kurtosis`.
    clipped = np.clip(scores, *(np.median(scores) + 3 * scores.std() * np.array([-1, 1])))
    z = stats.skewtest(clipped).statistic / np.sqrt(inflation)
    return Outcome(2 * ndtr(-abs(z)), stats.skew(clipped))


def compare_zero_count(y: Array, probabilities: Array) -> Outcome:
    """Test for more zeros than predicted. The effect is the excess, as a fraction of the rows."""
    excess = (y == 0).sum() - probabilities.sum()
    variance = float(probabilities @ (1 - probabilities)) + 1
    return Outcome(ndtr(-(excess - 0.5) / np.sqrt(max(variance, 1.0))), excess / len(y))
