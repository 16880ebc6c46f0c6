"""Divide θ's space among its modes: trajectories move within a region, and jumps between modes."""

from dataclasses import dataclass

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.dynamics import Dynamics, GradientFunction
from gpppl.samplers.space import Mode, compute_mode_masses
from gpppl.samplers.state import State
from gpppl.samplers.target import Target, TargetFitter
from gpppl.utils.types import Array, Rng


@dataclass(frozen=True)
class ModeGroups:
    """The modes between which θ jumps, heaviest first. One mode means that there are no jumps."""

    modes: tuple[Mode, ...]
    regions: tuple[int, ...]
    """Each mode's region. A trajectory that ends in another region is rejected."""
    shoulders: tuple[Mode, ...] = ()
    """Lighter modes that no valley separates from the only one of `modes`."""

    @property
    def region_count(self) -> int:
        """The number of distinct `regions`."""
        return max(self.regions) + 1

    def select_region(self, region: int) -> ModeGroups:
        """Return the modes of one region."""
        pairs = zip(self.modes, self.regions, strict=True)
        modes = tuple(mode for mode, index in pairs if index == region)
        return ModeGroups(modes, (0,) * len(modes), self.shoulders)

    def find_nearest_mode(self, theta: Array) -> int:
        """Return the index of the mode to which `theta` belongs."""
        if len(self.modes) == 1:
            return 0
        return int(np.argmin([mode.compute_squared_distance(theta) for mode in self.modes]))

    def propose_jump(self, theta: Array, rng: Rng) -> tuple[Array, float]:
        """Translate θ from its nearest mode to another. The move is symmetric."""
        modes = self.modes
        source = self.find_nearest_mode(theta)
        destination = (source + rng.integers(1, len(modes))) % len(modes)
        end = theta + modes[destination].theta - modes[source].theta
        return (end, 0.0) if self.find_nearest_mode(end) == destination else (theta, -np.inf)


def group_modes(fitter: TargetFitter, modes: list[Mode]) -> ModeGroups:
    """Group the modes with significant mass by distance, unless no valley separates them."""
    masses = compute_mode_masses(modes)
    count = max((masses > tuning.MIN_SIGNIFICANT_MASS).sum(), 1)
    modes = [modes[index] for index in np.argsort(-masses)[: min(count, tuning.MAX_JUMP_MODES)]]

    if not any(_has_valley(fitter, modes[0], mode) for mode in modes[1:]):
        return ModeGroups((modes[0],), (0,), tuple(modes[1:]))
    regions = [0]
    for mode in modes[1:]:
        pairs = zip(modes, regions, strict=False)
        regions.append(next((x for other, x in pairs if _are_near(other, mode)), max(regions) + 1))
    return ModeGroups(tuple(modes), tuple(regions))


def _has_valley(fitter: TargetFitter, first: Mode, second: Mode) -> bool:
    line = first.theta + np.outer([0.25, 0.5, 0.75], second.theta - first.theta)
    peak = min(first.log_density, second.log_density)
    return bool(fitter.compute_log_density(line).min() < peak - tuning.MIN_VALLEY_DEPTH)


def _are_near(first: Mode, second: Mode) -> bool:
    sds = np.linalg.norm([first.root, second.root], axis=2).max(axis=0)
    return bool((np.abs(first.theta - second.theta) < tuning.MAX_REGION_DISTANCE * sds).all())


@dataclass(frozen=True)
class RegionalDynamics:
    """The moves of θ: a `Dynamics` for each region of `groups`, and jumps between its modes."""

    groups: ModeGroups
    regions: tuple[Dynamics, ...]

    def propose_point(
        self, theta: Array, compute_gradient: GradientFunction, rng: Rng
    ) -> tuple[Array, float]:
        """Return a new θ, and the log ratio of the reverse move's density to this one's.

        That ratio is −inf if the move must be rejected.
        """
        groups = self.groups
        jump_probability = tuning.JUMP_PROBABILITIES[len(self.regions) > 1]
        if len(groups.modes) > 1 and rng.random() < jump_probability:
            return groups.propose_jump(theta, rng)
        region = groups.regions[groups.find_nearest_mode(theta)]
        end, log_ratio = self.regions[region].propose_point(theta, compute_gradient, rng)
        # From another region, the reverse move would follow other dynamics.
        is_inside = groups.regions[groups.find_nearest_mode(end)] == region
        return (end, log_ratio) if is_inside else (theta, -np.inf)


def propose_move(
    target: Target, dynamics: RegionalDynamics, state: State, rng: Rng
) -> tuple[State | None, float]:
    """Return a candidate state, or None to reject, and its log Metropolis ratio."""

    def compute_gradient(theta: Array) -> Array | None:
        factorized = target.factorize_state(target.build_conditional(theta))
        return target.compute_gradient(factorized) if factorized else None

    theta, log_ratio = dynamics.propose_point(state.conditional.theta, compute_gradient, rng)
    if log_ratio == -np.inf:
        return None, log_ratio
    if (candidate := target.propose_state(target.build_conditional(theta), rng, state)) is None:
        return None, -np.inf
    return candidate, log_ratio + candidate.log_density - state.log_density
