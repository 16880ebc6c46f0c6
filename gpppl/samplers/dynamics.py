"""Hamiltonian trajectories of θ, driven by a surrogate and corrected by exact gradients.

Leapfrog steps follow the surrogate. At evenly spaced times, an impulse adds the exact gradient
less the surrogate's. The map is reversible and preserves volume, so a Metropolis test on the exact
density makes the move exact. Where the surrogate is accurate, most moves need no impulses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.surrogate import Surrogate
from gpppl.utils.types import Array, Rng

type GradientFunction = Callable[[Array], Array | None]
"""A deterministic function of θ that approximates the gradient. None where the density is zero."""


@dataclass(frozen=True)
class Dynamics:
    """The settings of the trajectories.

    Attributes
    ----------
    surrogate : Surrogate
        Drives the leapfrog steps.
    root : ndarray of shape (parameter, parameter)
        A square root of the inverse mass matrix. Times are in the units that it whitens.
    step_size, duration, impulse_interval : float
        The time of one leapfrog step, of a typical trajectory, and between two impulses.
    impulse_probability : float
        The fraction of the trajectories that have impulses.
    """

    surrogate: Surrogate
    root: Array
    step_size: float
    duration: float
    impulse_interval: float
    impulse_probability: float = 1.0

    @property
    def mean_impulse_count(self) -> float:
        """The approximate number of exact gradients per trajectory."""
        return self.impulse_probability * max(self.duration / self.impulse_interval + 0.5, 1.0)

    def propose_point(
        self, theta: Array, compute_gradient: GradientFunction, rng: Rng
    ) -> tuple[Array, float]:
        """Return a trajectory's end, and the log ratio of reverse to forward density.

        That ratio is −inf if the move must be rejected.
        """
        if rng.random() < self.impulse_probability:
            return self._run_trajectory(theta, compute_gradient, rng)
        return self._sample_surrogate(theta, rng)

    def _sample_surrogate(self, theta: Array, rng: Rng) -> tuple[Array, float]:
        """Take steps of a chain that is reversible for the surrogate, with no exact evaluation."""
        initial_value = value = self.surrogate.evaluate_point(theta)[0]
        for _ in range(tuning.SURROGATE_TRAJECTORY_COUNT):
            momentum = rng.standard_normal(len(theta))
            end, end_momentum = self._follow_surrogate(theta, momentum, self._draw_duration(rng))
            end_value = self.surrogate.evaluate_point(end)[0]
            kinetic_change = 0.5 * (end_momentum @ end_momentum - momentum @ momentum)
            if end_value - value - kinetic_change > -rng.standard_exponential():
                theta = end
                value = end_value
        return theta, float(initial_value - value)

    def _draw_duration(self, rng: Rng) -> float:
        return self.duration * rng.uniform(0.7, 1.3)

    def _run_trajectory(
        self, theta: Array, compute_gradient: GradientFunction, rng: Rng
    ) -> tuple[Array, float]:
        """Return the end of a trajectory with impulses, and its loss of kinetic energy."""
        duration = self._draw_duration(rng)
        interval = self.impulse_interval
        if rng.random() < tuning.SHORT_TRAJECTORY_PROBABILITY:
            factor = tuning.MIN_SHORT_TRAJECTORY_FACTOR ** rng.random()
            duration *= factor
            interval *= factor**2
        impulse_count = min(ceil(duration / interval), tuning.MAX_IMPULSE_COUNT)
        interval = min(duration / impulse_count, interval)
        momentum = rng.standard_normal(len(theta))
        initial_energy = 0.5 * momentum @ momentum
        end, momentum = self._follow_surrogate(theta, momentum, interval / 2)
        for remaining_count in range(impulse_count, 0, -1):
            gradient = compute_gradient(end) if np.isfinite(end).all() else None
            if gradient is None:
                return theta, -np.inf
            residual = gradient - self.surrogate.evaluate_point(end)[1]
            end, momentum = self._follow_surrogate(
                end,
                momentum + interval * residual @ self.root,
                interval if remaining_count > 1 else interval / 2,
            )
        log_ratio = initial_energy - 0.5 * momentum @ momentum
        return (end, float(log_ratio)) if np.isfinite(log_ratio + end.sum()) else (theta, -np.inf)

    def _follow_surrogate(self, theta: Array, momentum: Array, time: float) -> tuple[Array, Array]:
        step_count = min(ceil(time / self.step_size), tuning.MAX_SURROGATE_STEPS)
        return self.surrogate.run_leapfrog(
            self.root, theta, momentum, time / step_count, step_count
        )
