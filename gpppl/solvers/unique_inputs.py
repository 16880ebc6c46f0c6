"""Merge repeated observations of one latent value, so that solvers see each input once."""

import numpy as np

from gpppl.utils.types import (
    Array,
    BoolArray,
    IntArray,
)

LOG_2PI = float(np.log(2 * np.pi))
_UNOBSERVED_VARIANCE = 1e100
MIN_LONG_ROW_COUNT = 2**13
"""From this many rows, a pass over them costs more than the calls that avoid it."""


class UniqueInputs:
    """The distinct rows of X, sorted, so that the order of the data changes nothing."""

    def __init__(self, X: Array) -> None:
        self.is_identity = bool((X[1:, :1] > X[:-1, :1]).any(axis=1).all())
        """Whether the first column is strictly increasing, so that each row is its own input."""
        self.any = False
        """Whether any row is repeated."""
        if self.is_identity:
            self.points = np.ascontiguousarray(X)
            self.order = self.starts = self.first = self.index = np.arange(len(X))
            return
        self.order = np.lexsort(X.T[::-1])
        ordered = X[self.order]
        is_new = np.ones(len(X), dtype=bool)
        is_new[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
        self.starts = np.flatnonzero(is_new)
        self.points = ordered[self.starts]
        self.first = self.order[self.starts]
        """The index of one row for each distinct input."""
        self.index = np.empty(len(X), dtype=np.intp)
        """The distinct input of each row."""
        self.index[self.order] = np.cumsum(is_new) - 1
        self.any = len(self.points) < len(X)

    def sum_by_input(self, rows: Array) -> Array:
        """Sum over the rows of each distinct input."""
        ordered = rows.take(self.order, axis=-1)
        return np.add.reduceat(ordered, self.starts, axis=-1) if self.any else ordered

    def merge_observations(self, values: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Return a value and noise variance per input, and the log density that merging omits."""
        if not self.any:
            return self._sort_rows(values), self._sort_rows(noise), np.zeros(values.shape[:-1])
        is_exact = noise == 0
        precision = _compute_precision(noise)
        has_exact_row = self.sum_by_input(is_exact.astype(float)) > 0
        weight = np.where(has_exact_row[..., self.index], is_exact, precision)
        merged = self.sum_by_input(weight * values) / self.sum_by_input(weight)
        merged_noise = np.where(has_exact_row, 0.0, 1.0 / self.sum_by_input(weight))
        rows = compute_normal_log_density(values - merged[..., self.index], noise)
        return (
            merged,
            merged_noise,
            rows.sum(axis=-1) - compute_normal_log_density(0.0, merged_noise).sum(axis=-1),
        )

    def _sort_rows(self, rows: Array) -> Array:
        """Like `sum_by_input` without repeats, but a long result may be `rows` itself."""
        is_sorted = self.is_identity or not rows.strides[-1]
        is_long = len(self.points) >= MIN_LONG_ROW_COUNT
        return rows if is_sorted and is_long else self.sum_by_input(rows)

    def compute_leave_one_out(
        self, values: Array, noise: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array]:
        """Each row's mean and variance given all other rows, from f's given the other inputs."""
        is_exact = noise == 0
        precision = _compute_precision(noise)

        def sum_other_repeats(rows: Array) -> Array:
            return self.sum_by_input(rows)[self.index] - rows

        mean = mean[self.index]
        variance = variance[self.index]
        variance = variance / (1.0 + variance * sum_other_repeats(precision))
        mean = mean + variance * sum_other_repeats(precision * (values - mean))
        other_exact_count = sum_other_repeats(is_exact.astype(float))
        exact_mean = sum_other_repeats(is_exact * values) / np.maximum(other_exact_count, 1.0)
        mean = np.where(other_exact_count > 0, exact_mean, mean)
        return mean, np.where(other_exact_count > 0, 0.0, variance) + noise

    def require_agreement(self, values: Array, is_exact: BoolArray) -> None:
        """Raise if two noise-free rows give one input different values."""
        rows = self.order[is_exact[self.order]]
        differences = np.abs(np.diff(values[rows]))
        is_conflict = (np.diff(self.index[rows]) == 0) & (
            differences > 1e-12 * np.abs(values).max()
        )
        if is_conflict.any():
            first_row, second_row = rows[is_conflict.argmax() :][:2]
            raise ValueError(
                f"Rows {first_row} and {second_row} have the same input but different values "
                f"({values[first_row]:g} and {values[second_row]:g}), which noise-free data can't "
                "have. Allow for noise with sigma, or drop one of them."
            )


class SiteIndex:
    """Maps each site to one of `count` points, some of which may have no site.

    Unlike `UniqueInputs`, it requires positive noise, and needs no sort.
    """

    def __init__(self, point_indices: IntArray, count: int) -> None:
        self.point_indices = point_indices
        self.count = count
        self.is_identity = np.array_equal(point_indices, np.arange(count))

    def sum_by_point(self, vectors: Array) -> Array:
        """Sum over the sites of each point, from shape (..., site_count) to (..., count)."""
        if vectors.ndim > 1:
            return np.array([self.sum_by_point(vector) for vector in vectors])
        return np.asarray(np.bincount(self.point_indices, vectors, self.count), dtype=float)

    def merge_observations(self, values: Array, noise: Array) -> tuple[Array, Array]:
        """Return the precision-weighted mean and its variance for each point."""
        merged_noise = 1.0 / (self.sum_by_point(1.0 / noise) + 1.0 / _UNOBSERVED_VARIANCE)
        return self.sum_by_point(values / noise) * merged_noise, merged_noise


def _compute_precision(noise: Array) -> Array:
    return np.divide(1.0, noise, out=np.zeros(noise.shape), where=noise != 0)


def compute_normal_log_density(residual: Array | float, variance: Array) -> Array:
    """The normal log density. A value with zero variance is deterministic, and contributes 0."""
    is_degenerate = variance == 0
    variance = np.where(is_degenerate, 1.0, variance)
    return np.where(
        is_degenerate, 0.0, -0.5 * (residual**2 / variance + np.log(variance) + LOG_2PI)
    )
