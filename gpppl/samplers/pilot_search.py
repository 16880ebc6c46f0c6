"""Find the modes of a large model on a subset of its sites, and refine them on all the sites."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from gpppl.samplers import tuning
from gpppl.samplers.modes import find_modes
from gpppl.samplers.optimization import add_mode, insert_mode
from gpppl.samplers.space import LogDensity, Mode
from gpppl.samplers.state import ConditionalModel, Sites
from gpppl.samplers.target import Target, TargetFitter
from gpppl.utils.types import Array, Rng

_MAX_PILOT_GAP = 30.0
"""In nats. A subset can misrank two modes by far more than a negligible mass."""
_MAX_GAIN_PER_PARAMETER = 10.0
"""Times the ratio of all sites to the pilot's. A random subset would give 0.5 on average."""
_MAX_REFINED_MODES = 3
_MAX_REFINEMENT_ROUNDS = 8
_MAX_GRADIENTS_PER_ROUND = 25
_CURVATURE_STEP = 0.3
_GRADIENT_STEP = 0.03
"""Both are in the sds of the latest Laplace approximation."""
_MIN_RELATIVE_CURVATURE = 0.25
"""No round may widen the Laplace approximation more than twofold."""
_MAX_FINAL_GAIN = 1.0
"""In nats. After a smaller gain, the curvature at the start of the round is that of the mode."""
_MAX_RECOVERABLE_GAP = 40.0
"""In nats. An optimization that stalls this far below a known mode is abandoned."""


class PilotTarget(Target):
    """The posterior of θ given a subset of the sites. A non-Gaussian likelihood is frozen."""

    def __init__(self, target: Target, sites: Sites | None) -> None:
        pilot = target.solver.select_pilot()
        assert pilot is not None
        self._indices, solver = pilot
        super().__init__(target.space, solver, target.unique_inputs)
        self._target = target
        self._sites = sites

    def build_conditional_batch(self, thetas: Array) -> list[ConditionalModel]:
        """Return the model given each row of `thetas`, of shape (point, parameter)."""
        return [
            replace(
                conditional,
                values=(self._sites or conditional).values[self._indices],
                noise=(self._sites or conditional).noise[self._indices],
                likelihood=None,
            )
            for conditional in self._target.build_conditional_batch(thetas)
        ]


def has_pilot(target: Target) -> bool:
    """Return whether the search uses a pilot. That of a period needs all the sites."""
    return target.solver.select_pilot() is not None and not target.space.ranges.frequency_axes


def _build_pilot(fitter: TargetFitter, theta: Array) -> PilotTarget:
    target = fitter.target
    if target.is_marginal_exact:
        return PilotTarget(target, None)
    conditional = target.build_conditional(theta)
    approximation = fitter.approximate_posterior(conditional, tuning.REFINING_EP_TOLERANCE)
    if approximation is None:
        raise ValueError(
            "The log posterior is non-finite at the initial point. Check the priors, "
            "and that each observed value is in the likelihood's support."
        )
    return PilotTarget(target, approximation.sites)


def find_modes_by_pilot(
    fitter: TargetFitter, rng: Rng, effort: int, hints: Array | None, max_start_count: int | None
) -> list[Mode]:
    """Like `find_modes`, with a few hundred evaluations on all the sites for each mode."""
    start = hints[0] if hints is not None and len(hints) else fitter.space.start
    pilot = _build_pilot(fitter, start)
    candidates = find_modes(pilot, rng, effort, hints, max_start_count, _MAX_PILOT_GAP)
    modes: list[Mode] = []
    for candidate in candidates[: _MAX_REFINED_MODES * effort]:
        modes = _refine_mode(fitter, pilot, candidate, modes)
    if not modes:
        raise ValueError("The log posterior is non-finite at each mode of a subset of the rows.")
    modes.sort(key=lambda mode: -mode.log_mass)
    return [x for x in modes if x.log_mass > modes[0].log_mass - tuning.NEGLIGIBLE_LOG_MASS]


def has_other_mode(
    target: Target, hints: Iterable[Array], modes: list[Mode], min_log_mass: float
) -> bool:
    """Return whether a hint leads to a mode above `min_log_mass` that is not among `modes`."""
    fitter = target.create_fitter()
    pilot = _build_pilot(fitter, modes[0].theta)
    pilot_modes: list[Mode] = []
    for mode in modes:
        pilot_modes = add_mode(pilot, mode.theta, pilot_modes)
    for hint in hints:
        if (updated := add_mode(pilot, hint, pilot_modes)) is pilot_modes:
            continue
        pilot_modes = updated
        if updated[0].log_mass < max(x.log_mass for x in updated) - _MAX_PILOT_GAP:
            continue
        refined = _refine_mode(fitter, pilot, updated[0], modes)
        if refined is not modes and refined[0].log_mass > min_log_mass:
            return True
    return False


def _refine_mode(
    fitter: TargetFitter, pilot: PilotTarget, start: Mode, known_modes: list[Mode]
) -> list[Mode]:
    """Like `add_mode`, in coordinates that are whitened by the curvature in each round."""
    theta = start.theta
    root = start.root
    best_value = max((mode.log_density for mode in known_modes), default=-np.inf)
    site_ratio = len(fitter.target.solver.points) / len(pilot.solver.points)
    max_gain = _MAX_GAIN_PER_PARAMETER * len(theta) * site_ratio + _MAX_RECOVERABLE_GAP
    for _ in range(_MAX_REFINEMENT_ROUNDS):
        log_density = fitter.build_local_log_density(theta)
        start_value = log_density(theta[None])[0]
        if not np.isfinite(start_value) or start_value < best_value - max_gain:
            return known_modes
        root = _update_root(log_density, theta, start_value, root)
        theta, value = _maximize_locally(log_density, theta, root)
        if any(mode.contains_point(theta, value) for mode in known_modes):
            return known_modes
        gain = value - start_value
        if value + gain < best_value - _MAX_RECOVERABLE_GAP:
            return known_modes
        if gain < _MAX_FINAL_GAIN:
            break
    return insert_mode(Mode(theta, value, root, fitter.warm_start), known_modes)


def _update_root(log_density: LogDensity, theta: Array, value: float, root: Array) -> Array:
    """Return a root of the inverse curvature, from second differences along `root`'s columns."""
    steps = _CURVATURE_STEP * root.T
    rows, columns = np.tril_indices(len(theta), -1)
    offsets = np.vstack([steps, -steps, steps[rows] + steps[columns]])
    changes = log_density(theta + offsets) - value
    if not np.isfinite(changes).all():
        return root / 4
    forward, backward, mixed = np.split(changes, [len(theta), 2 * len(theta)])
    differences = np.diag(forward + backward)
    differences[rows, columns] = mixed - forward[rows] - forward[columns]
    eigenvalues, eigenvectors = np.linalg.eigh(-differences / _CURVATURE_STEP**2)
    return root @ eigenvectors / np.sqrt(np.maximum(abs(eigenvalues), _MIN_RELATIVE_CURVATURE))


def _maximize_locally(log_density: LogDensity, start: Array, root: Array) -> tuple[Array, float]:
    best_theta = start
    best_value = -np.inf

    def compute_objective(position: Array) -> tuple[float, Array]:
        nonlocal best_theta, best_value
        theta = start + root @ position
        values = log_density(np.vstack([theta, theta + _GRADIENT_STEP * root.T]))
        if values[0] > best_value:
            best_theta = theta
            best_value = float(values[0])
        if not np.isfinite(values).all():
            return 1e3 - best_value, np.zeros(len(start))
        # The second term removes a forward difference's bias at unit curvature.
        return -values[0], (values[0] - values[1:]) / _GRADIENT_STEP - _GRADIENT_STEP / 2

    options = {"gtol": 0.2, "ftol": 0.0, "maxfun": _MAX_GRADIENTS_PER_ROUND, "maxls": 5}
    minimize(compute_objective, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options)
    return best_theta, best_value
