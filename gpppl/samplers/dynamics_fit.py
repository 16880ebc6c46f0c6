"""Fit the trajectories of θ: walkers collect exact gradients, on which the surrogate is refitted.

The number of exact gradients per trajectory then follows from the measured acceptance rates.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from math import exp

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.dynamics import Dynamics
from gpppl.samplers.mixture import predict_autocorrelation
from gpppl.samplers.regions import ModeGroups, RegionalDynamics
from gpppl.samplers.space import Mode, compute_mode_masses
from gpppl.samplers.surrogate import Surrogate
from gpppl.samplers.target import TargetFitter
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import Array, Rng

type _State = tuple[Array, float]
"""θ and its log density."""


@dataclass(frozen=True)
class FittedDynamics:
    """The trajectories' settings, their predicted autocorrelation time, and the warm-up's draws."""

    dynamics: RegionalDynamics
    autocorrelation: float
    thetas: Array
    log_densities: Array
    weights: Array


@dataclass
class _Walker:
    """A chain on the marginal density of θ, and everything that it has evaluated."""

    groups: ModeGroups
    rng: Rng
    theta: Array
    log_density: float
    impulse_interval: float = tuning.INITIAL_IMPULSE_INTERVAL
    gradient_count: int = 0
    states: list[_State] = field(default_factory=list)
    gradients: list[tuple[Array, float, Array]] = field(default_factory=list)

    def collect_gradients(self, fitter: TargetFitter, dynamics: Dynamics, count: int) -> None:
        """Move until `count` more gradients are evaluated, adapting `impulse_interval`."""
        final_count = self.gradient_count + count
        while self.gradient_count < final_count:
            previous_count = self.gradient_count
            exact = replace(dynamics, impulse_interval=self.impulse_interval, impulse_probability=1)
            acceptance = self._take_step(fitter, exact)
            self.gradient_count = max(self.gradient_count, previous_count + 1)
            change = tuning.IMPULSE_LEARNING_RATE * (acceptance - tuning.IMPULSE_ACCEPTANCE)
            self.impulse_interval = min(
                self.impulse_interval * exp(change), 1.3 * dynamics.duration
            )
            cheap = replace(dynamics, impulse_probability=0)
            self._take_step(fitter, RegionalDynamics(self.groups, (cheap,)))

    def record_gradient(self, fitter: TargetFitter, theta: Array) -> Array | None:
        """Evaluate and store the exact gradient."""
        self.gradient_count += 1
        log_density, gradient = fitter.compute_gradient(theta)
        if gradient is not None:
            self.gradients.append((theta, log_density, gradient))
        return gradient

    def _take_step(self, fitter: TargetFitter, dynamics: Dynamics | RegionalDynamics) -> float:
        theta, log_ratio = dynamics.propose_point(
            self.theta, partial(self.record_gradient, fitter), self.rng
        )
        log_density = -np.inf
        if log_ratio > -np.inf:
            log_density = fitter.compute_log_density(theta[None])[0]
        acceptance = exp(min(log_ratio + log_density - self.log_density, 0.0))
        if self.rng.random() < acceptance:
            self.theta = theta
            self.log_density = log_density
        self.states.append((self.theta, self.log_density))
        return acceptance


def fit_dynamics(fitter: TargetFitter, groups: ModeGroups, rng: Rng, effort: int) -> FittedDynamics:
    """Fit each region from its Laplace approximations. `effort` multiplies the warm-up's cost."""
    fits = [
        _fit_region(fitter, groups.select_region(region), rng, effort)
        for region in range(groups.region_count)
    ]
    masses = np.bincount(groups.regions, compute_mode_masses(groups.modes))
    return FittedDynamics(
        RegionalDynamics(groups, tuple(fit.dynamics.regions[0] for fit in fits)),
        max(fit.autocorrelation for fit in fits),
        np.vstack([fit.thetas for fit in fits]),
        np.concatenate([fit.log_densities for fit in fits]),
        np.concatenate([mass * fit.weights for mass, fit in zip(masses, fits, strict=True)]),
    )


def _fit_region(fitter: TargetFitter, groups: ModeGroups, rng: Rng, effort: int) -> FittedDynamics:
    modes = groups.modes
    best = modes[0]
    size = len(best.theta)
    dynamics = Dynamics(
        Surrogate.create_gaussian(best.theta, best.root, rng),
        best.root,
        _choose_step_size(size, stiffness=1.0),
        tuning.TRAJECTORY_DURATION,
        tuning.INITIAL_IMPULSE_INTERVAL,
    )
    masses = compute_mode_masses(modes)
    positions = (np.arange(tuning.WALKER_COUNT) + 0.5) / tuning.WALKER_COUNT
    walkers = [
        _Walker(groups, stream, modes[index].theta, modes[index].log_density)
        for index, stream in zip(
            np.searchsorted(np.cumsum(masses), positions), rng.spawn(len(positions)), strict=True
        )
    ]
    if shoulders := groups.shoulders[: tuning.MAX_SHOULDER_COUNT]:
        fitter.map_tasks(partial(_record_shoulder_gradients, shoulders=shoulders), walkers)
    return _run_warm_up(fitter, dynamics, walkers, [], rng, effort)


def _record_shoulder_gradients(
    fitter: TargetFitter, walker: _Walker, shoulders: tuple[Mode, ...]
) -> None:
    """Evaluate points on the way to each of `shoulders`, which a short warm-up rarely reaches."""
    best = walker.groups.modes[0]
    size = len(best.theta)
    for shoulder in shoulders:
        for fraction in walker.rng.uniform(0.3, 1.2, tuning.SHOULDER_POINT_COUNT):
            root = (shoulder if fraction > 0.6 else best).root
            center = best.theta + fraction * (shoulder.theta - best.theta)
            walker.record_gradient(fitter, center + root @ walker.rng.standard_normal(size))
    # These are in addition to the warm-up's own budget.
    walker.gradient_count = 0


def refine_dynamics(
    fitter: TargetFitter, previous: RegionalDynamics, thetas: Array, rng: Rng, effort: int
) -> FittedDynamics:
    """Refit to the draws of chains that mixed badly, of shape (chain, draw, parameter).

    They stalled where the surrogate is least accurate, which the warm-up had not reached.
    """
    groups = previous.groups
    (dynamics,) = previous.regions
    points = thetas.reshape(-1, thetas.shape[-1])
    points = points[select_spaced_indices(len(points), tuning.REFINEMENT_POINT_COUNT)]
    states = list(zip(points, fitter.compute_log_density(points), strict=True))
    parts = np.array_split(np.arange(len(states)), tuning.WALKER_COUNT)
    walkers = []
    for indices, stream in zip(parts, rng.spawn(len(parts)), strict=True):
        start, log_density = states[indices[-1]]
        walkers.append(_Walker(groups, stream, start, log_density, dynamics.impulse_interval))
        for theta in np.unique(points[indices], axis=0):
            walkers[-1].record_gradient(fitter, theta)
    dynamics = _refit_dynamics(dynamics, walkers, rng)
    return _run_warm_up(fitter, dynamics, walkers, states, rng, effort)


def _run_warm_up(
    fitter: TargetFitter,
    dynamics: Dynamics,
    walkers: list[_Walker],
    states: list[_State],
    rng: Rng,
    effort: int,
) -> FittedDynamics:
    """Alternate sampling and refitting, until more of it would cost more than it saves."""
    size = len(dynamics.root)
    min_budget = 60 + 6 * size
    round_size = min_budget / 4
    while True:
        state_counts = [len(walker.states) for walker in walkers]
        count = int(round_size / len(walkers))
        fitter.map_tasks(partial(_collect_gradients, dynamics=dynamics, count=count), walkers)
        fitter.fit_site_approximation(walkers[0].theta[None])
        # Only the states that followed the last fit show the surrogate's error on new points.
        pairs = zip(walkers, state_counts, strict=True)
        new_states = [state for walker, count in pairs for state in walker.states[count:]]
        surrogate_time = _predict_surrogate_time(dynamics.surrogate, new_states)
        dynamics = _refit_dynamics(dynamics, walkers, rng)
        dynamics, time = _select_moves(dynamics, surrogate_time)
        spent_count = sum(walker.gradient_count for walker in walkers)
        step_cost = 1 / tuning.GRADIENT_COST + dynamics.mean_impulse_count
        budget = max(tuning.WARM_UP_FRACTION * tuning.TARGET_ESS * time * step_cost, min_budget)
        budget = effort * min(budget, tuning.MAX_WARM_UP_GRADIENTS)
        if spent_count >= budget:
            thetas, log_densities = _stack_states(states + _list_typical_states(walkers))
            regional = RegionalDynamics(walkers[0].groups, (dynamics,))
            weights = np.full(len(thetas), 1 / len(thetas))
            return FittedDynamics(regional, time, thetas, log_densities, weights)
        round_size = min(0.7 * spent_count, max(budget - spent_count, 0.4 * spent_count))


def _collect_gradients(
    fitter: TargetFitter, walker: _Walker, dynamics: Dynamics, count: int
) -> None:
    walker.collect_gradients(fitter, dynamics, count)


def _stack_states(states: list[_State]) -> tuple[Array, Array]:
    return np.array([theta for theta, _ in states]), np.array([value for _, value in states])


def _list_typical_states(walkers: list[_Walker]) -> list[_State]:
    """Omit each walker's first states, since it can start at a mode."""
    states = [x for walker in walkers for x in walker.states[len(walker.states) // 5 :]]
    return states or [(walker.theta, walker.log_density) for walker in walkers]


def _predict_surrogate_time(surrogate: Surrogate, states: list[_State]) -> float:
    """Return the autocorrelation time of moves that have no impulses."""
    thetas, log_densities = _stack_states(states)
    residuals = log_densities - [surrogate.evaluate_point(theta)[0] for theta in thetas]
    # The occasional trajectory with impulses ends a longer stall.
    residuals = np.minimum(residuals, np.median(residuals) + tuning.MAX_SURROGATE_ERROR)
    return predict_autocorrelation(residuals, np.full(len(thetas), 1 / len(thetas)))


def _select_moves(dynamics: Dynamics, surrogate_time: float) -> tuple[Dynamics, float]:
    """Divide the cost between moves with and without impulses, by their predicted efficiency.

    Also returns the predicted autocorrelation time. Both kinds are kept, since they stall in
    different places.
    """
    # A trajectory that the limit on its impulses truncates is part of a random walk.
    truncation = dynamics.duration / (tuning.MAX_IMPULSE_COUNT * dynamics.impulse_interval)
    impulse_time = (2 / tuning.IMPULSE_ACCEPTANCE - 1) * max(truncation, 1.0) ** 2
    impulse_count = replace(dynamics, impulse_probability=1.0).mean_impulse_count
    cost_ratio = 1 + tuning.GRADIENT_COST * impulse_count / tuning.MOVE_COST
    advantage = surrogate_time / (impulse_time * cost_ratio)
    odds = np.clip(advantage**2, *tuning.IMPULSE_COST_ODDS) / cost_ratio
    probability = float(odds / (1 + odds))
    rate = (
        probability / impulse_time + (1 - probability) / surrogate_time**tuning.SURROGATE_TIME_POWER
    )
    return replace(dynamics, impulse_probability=probability), 1 / rate


def _refit_dynamics(dynamics: Dynamics, walkers: list[_Walker], rng: Rng) -> Dynamics:
    size = len(dynamics.root)
    log_densities = _stack_states(_list_typical_states(walkers))[1]
    floor = np.quantile(log_densities, 0.05) - 3 - np.sqrt(size)
    samples = [x for walker in walkers for x in walker.gradients if x[1] > floor]
    interval = float(np.exp(np.mean([np.log(walker.impulse_interval) for walker in walkers])))
    for walker in walkers:
        walker.impulse_interval = interval
    dynamics = replace(dynamics, impulse_interval=interval)
    if len(samples) < tuning.MASS_PRIOR_COUNT:
        return dynamics
    points, _, gradients = map(np.array, zip(*samples, strict=True))
    return _fit_gradients(dynamics, points, gradients, rng)


def _fit_gradients(dynamics: Dynamics, points: Array, gradients: Array, rng: Rng) -> Dynamics:
    """Refit the mass matrix, the times and the surrogate."""
    center = points.mean(axis=0)
    size = len(center)
    whitened = np.linalg.solve(dynamics.root, (points - center).T)
    whitened_gradients = (gradients @ dynamics.root).T
    norms = np.linalg.norm(whitened_gradients, axis=0)
    whitened_gradients *= np.minimum(3 * np.median(norms) / norms, 1.0)
    # Directions that the points don't span keep their previous scale.
    prior = tuning.MASS_PRIOR_COUNT * np.eye(size)
    count = len(points) + tuning.MASS_PRIOR_COUNT
    covariance = (whitened @ whitened.T + prior) / count
    information = (whitened_gradients @ whitened_gradients.T + prior) / count
    # Their geometric mean is exact for a Gaussian, however few the points.
    lower = np.linalg.cholesky(covariance)
    eigenvalues, eigenvectors = np.linalg.eigh(lower.T @ information @ lower)
    root = dynamics.root @ lower @ eigenvectors * eigenvalues**-0.25
    sds = np.linalg.norm(dynamics.root @ lower, axis=1)
    # The largest ratio is biased upward by its sampling error, from correlated points.
    ratio = (sds / np.linalg.norm(root, axis=1)).max() / (1 + 4 / np.sqrt(count))
    slowness = np.clip(ratio, 1.0, tuning.MAX_SLOWNESS)
    is_first_fit = not dynamics.surrogate.weights.output.any()
    surrogate = dynamics.surrogate
    is_displaced = np.abs(np.log(sds / surrogate.scale)).max() > 0.4
    if is_first_fit or is_displaced:
        surrogate = Surrogate.create_gaussian(center, root, rng)
    indices = select_spaced_indices(len(points), tuning.MAX_SURROGATE_VALUES // size + 2 * size)
    iteration_count = int(np.clip(2 * len(points), 50, tuning.MAX_SURROGATE_ITERATIONS))
    return replace(
        dynamics,
        surrogate=surrogate.fit_gradients(points[indices], gradients[indices], iteration_count),
        root=root,
        step_size=_choose_step_size(size, stiffness=max(eigenvalues[-1], 1.0) ** 0.25),
        duration=tuning.TRAJECTORY_DURATION * slowness,
    )


def _choose_step_size(size: int, stiffness: float) -> float:
    """The leapfrog's energy error grows as √size · (step size · stiffness)²."""
    return tuning.SURROGATE_STEP_SIZE / (size**0.25 * stiffness)
