"""The space of the unconstrained hyperparameters θ, and the modes of their posterior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpppl.samplers.mixture import normalize_log_weights
from gpppl.samplers.ranges import SearchRanges, estimate_prior_box
from gpppl.samplers.state import Sites
from gpppl.utils.types import Array

type LogDensity = Callable[[Array], Array]
"""Maps θ of shape (point, parameter) to log densities of shape (point,)."""

_RELATIVE_STEP = 1e-6
_MAX_PRIOR_CONTRACTION = 20.0
_MAX_LOG_PRIOR_GAIN = 20.0


@dataclass(frozen=True)
class ParameterSpace:
    """The hyperparameters as one unconstrained vector, with `start` of shape (parameter,)."""

    start: Array
    log_prior: LogDensity
    get_ranges: Callable[[], SearchRanges]
    values_per_point: int = 1
    """The number of array elements that one θ determines, which limits the batch size."""

    @property
    def size(self) -> int:
        """The dimension of θ."""
        return len(self.start)

    @property
    def ranges(self) -> SearchRanges:
        """The ranges in which a mode can lie."""
        return self.get_ranges()

    def compute_difference_steps(self, theta: Array) -> Array:
        """Return each coordinate's step for a forward difference of a smooth function."""
        # A circular prior has no finite scale.
        return _RELATIVE_STEP * np.minimum(self.ranges.scale, 1.0 + np.abs(theta))


class LatentHint(NamedTuple):
    """An initial point for the search for a mode of f."""

    theta: Array
    weights: Array
    is_required: bool = False
    """Whether its mode is retained even if its mass is negligible."""


@dataclass(frozen=True)
class Mode:
    """A local maximum of the hyperparameters' posterior."""

    theta: Array
    log_density: float
    root: Array
    """A square root of the Laplace approximation's covariance, of shape (parameter, parameter)."""
    warm_start: Sites | None = None
    """EP's sites at this mode, if the likelihood is not Gaussian."""

    @classmethod
    def create_fixed_mode(cls, log_density: float = 0.0) -> Mode:
        """Return the only mode of a model with no hyperparameters."""
        return cls(np.empty(0), log_density, np.empty((0, 0)))

    @property
    def log_mass(self) -> float:
        """The log of the Laplace approximation's integral, up to a constant."""
        return self.log_density + np.linalg.slogdet(self.root)[1]

    @cached_property
    def _inverse_root(self) -> Array:
        return np.linalg.inv(self.root)

    def compute_squared_distance(self, theta: Array) -> float:
        """Return the squared Mahalanobis distance from this mode to `theta`."""
        return float(np.sum((self._inverse_root @ (theta - self.theta)) ** 2))

    def contains_point(self, theta: Array, log_density: float) -> bool:
        """Return whether an optimization that has reached `theta` will converge to this mode."""
        is_near = self.compute_squared_distance(theta) < 1 + len(theta) / 2
        return is_near and log_density < self.log_density + 0.1


def compute_mode_masses(modes: Sequence[Mode]) -> Array:
    """Return each mode's probability under the Laplace approximations."""
    return normalize_log_weights(np.array([mode.log_mass for mode in modes]))


def is_in_funnel(space: ParameterSpace, theta: Array) -> bool:
    """Return whether a centered hierarchy has collapsed at `theta`: its scale is near zero.

    The density can be highest there although the mass is elsewhere.
    """
    start_value, value = space.log_prior(np.array([space.start, theta]))
    if value - start_value > _MAX_LOG_PRIOR_GAIN + space.size:
        return True
    scale = estimate_prior_box(theta, space.log_prior)[1]
    return bool((space.ranges.scale > _MAX_PRIOR_CONTRACTION * scale).any())
