"""Convergence diagnostics on arrays of shape (chain, draw, quantity), computed by ArviZ."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import chdtri

from gpppl.utils.types import Array

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.base.array import BaseArray

MIN_ESS = 400
MAX_RHAT = 1.01


class LabeledValue(NamedTuple):
    """The value of a diagnostic for one quantity."""

    label: str
    value: float


@dataclass(frozen=True)
class ConvergenceCheck:
    """ESS, R-hat and divergences of labeled draws. Each array is computed on first use.

    Attributes
    ----------
    draws : ndarray of shape (chain, draw, quantity)
        At least one quantity.
    labels : sequence of str
        The name of each quantity.
    divergence_count : int
        The number of divergent transitions, from `count_divergences`.
    """

    draws: Array
    labels: Sequence[str]
    divergence_count: int = 0

    def __post_init__(self) -> None:
        if self.draws.ndim != 3 or self.draws.shape[2] != len(self.labels):
            raise ValueError(
                f"`draws` must have shape (chain, draw, {len(self.labels)}), to match `labels`, "
                f"but has shape {self.draws.shape}."
            )

    @cached_property
    def ess(self) -> Array:
        """The bulk ESS of each quantity. It is 1 for a constant, where ArviZ counts every draw."""
        return np.where(np.ptp(self.draws, axis=(0, 1)) > 0, compute_ess(self.draws), 1.0)

    @cached_property
    def rhat(self) -> Array:
        """The rank-normalized split R-hat of each quantity."""
        return compute_rhat(self.draws)

    @cached_property
    def rhat_limit(self) -> Array:
        """The significance threshold of each R-hat, corrected for the number of quantities."""
        return compute_rhat_limit(self.draws, len(self.labels))

    def find_low_ess(self) -> LabeledValue | None:
        """Return the quantity with the lowest ESS, or None if every ESS reaches `MIN_ESS`."""
        index = int(self.ess.argmin())
        if self.ess[index] >= MIN_ESS:
            return None
        return LabeledValue(self.labels[index], float(self.ess[index]))

    def find_high_rhat(self) -> LabeledValue | None:
        """Return the quantity whose R-hat most exceeds its limit, or None if none does."""
        excess = np.fmax(self.rhat - self.rhat_limit, 0.0)
        index = int(excess.argmax())
        if not excess[index]:
            return None
        return LabeledValue(self.labels[index], float(self.rhat[index]))


def count_divergences(idata: xr.DataTree) -> int:
    """Return the number of divergent transitions, or 0 if the sampler did not record them."""
    if "sample_stats" not in idata.children:
        return 0
    statistics = idata["sample_stats"].dataset
    return int(statistics["diverging"].sum()) if "diverging" in statistics else 0


def _import_array_stats() -> BaseArray:
    """Import ArviZ on first use, since its import is slow."""
    from arviz_stats.base import array_stats

    return array_stats


def compute_ess(draws: Array, method: str = "bulk") -> Array:
    """Return each quantity's effective sample size, by one of ArviZ's methods."""
    return _import_array_stats().ess(draws, chain_axis=0, draw_axis=1, method=method)


def compute_rhat(draws: Array) -> Array:
    """Return each quantity's rank-normalized split R-hat. A single chain is split in quarters."""
    if len(draws) == 1:
        half = draws.shape[1] // 2
        draws = np.concatenate([draws[:, :half], draws[:, half : 2 * half]])
    return _import_array_stats().rhat(draws, chain_axis=0, draw_axis=1)


def compute_rhat_limit(draws: Array, count: int, level: float = 0.002) -> Array:
    """Return the R-hat that any of `count` converged quantities exceeds with probability `level`.

    R-hat² − 1 is approximately χ² / ESS. The ESS is computed within chains, so that chains that
    disagree do not raise their limit.
    """
    half_count = 2 * max(len(draws), 2)
    centered = draws - draws.mean(axis=1, keepdims=True)
    ess = np.minimum(compute_ess(centered, "mean"), compute_ess(np.abs(centered), "mean"))
    return np.maximum(np.sqrt(1 + chdtri(half_count - 1, level / (2 * count)) / ess), MAX_RHAT)


def smooth_weights(log_weights: Array, efficiency: float = 1.0) -> tuple[Array, Array]:
    """Return Pareto-smoothed, normalized log weights along the last axis, and their Pareto k."""
    return _import_array_stats().psislw(-log_weights, r_eff=efficiency)


def compute_pareto_k(log_weights: Array) -> float:
    """Return the Pareto shape k of the tail of a vector of importance weights."""
    return float(smooth_weights(log_weights)[1])
