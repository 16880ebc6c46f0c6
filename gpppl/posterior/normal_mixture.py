"""A mixture of normal distributions at each of many inputs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from gpppl.utils.types import Array

_MAX_NEWTON_STEPS = 50


@dataclass(frozen=True)
class NormalMixture:
    """`means` and `variances` broadcast to shape (component, input)."""

    means: Array
    variances: Array
    weights: Array | None = None
    """Shape (component,), with a sum of 1. None for equal weights."""

    @cached_property
    def mean(self) -> Array:
        """Shape (input,)."""
        return self._average_components(self.means)

    @cached_property
    def sd(self) -> Array:
        """Shape (input,)."""
        between = self._average_components((self.means - self.mean) ** 2)
        return np.sqrt(between + self._average_components(self.variances))

    @cached_property
    def standardized_components(self) -> tuple[Array, Array]:
        """The components' means and sds, for a mixture with mean 0 and sd 1."""
        scale = np.where(self.sd > 0, self.sd, 1.0)
        return (self.means - self.mean) / scale, np.maximum(np.sqrt(self.variances) / scale, 1e-9)

    def compute_interval(self, tail: float) -> tuple[Array, Array]:
        """Return the quantiles `tail` and 1 - `tail` at each input."""
        offsets, sds = self.standardized_components
        return (
            self.mean + self.sd * self.find_lower_quantile(offsets, sds, tail),
            self.mean - self.sd * self.find_lower_quantile(-offsets, sds, tail),
        )

    def find_lower_quantile(self, means: Array, sds: Array, tail: float) -> Array:
        """Return the `tail` quantile of standardized components, by safeguarded Newton steps."""
        component_quantiles = means + sds * ndtri(tail)
        low = component_quantiles.min(axis=0)
        high = component_quantiles.max(axis=0)
        quantiles = self._average_components(component_quantiles)
        active = np.flatnonzero(high - low > 1e-9)
        for _ in range(_MAX_NEWTON_STEPS):
            if not len(active):
                break
            current = quantiles[active]
            active_sds = sds[:, active]
            z = (current - means[:, active]) / active_sds
            error = self._average_components(ndtr(z)) - tail
            low[active] = np.where(error < 0, current, low[active])
            high[active] = np.where(error > 0, current, high[active])
            scaled_density = self._average_components(np.exp(-0.5 * z * z) / active_sds)
            proposal = current - error * np.sqrt(2 * np.pi) / scaled_density
            is_inside = (proposal >= low[active]) & (proposal <= high[active])
            quantiles[active] = np.where(is_inside, proposal, (low[active] + high[active]) / 2)
            active = active[np.abs(quantiles[active] - current) > np.where(is_inside, 1e-2, 1e-5)]
        return quantiles

    def _average_components(self, values: Array) -> Array:
        if self.weights is None or len(values) == 1:
            return values.mean(axis=0)
        return self.weights @ values
