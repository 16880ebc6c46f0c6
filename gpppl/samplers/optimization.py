"""Optimize θ from one initial point, and compute the Laplace approximation at the mode."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from gpppl.samplers import tuning
from gpppl.samplers.space import LogDensity, Mode
from gpppl.samplers.state import Sites
from gpppl.samplers.target import Target, TargetFitter, get_fitter
from gpppl.utils.types import Array


def add_mode(
    target: Target | TargetFitter,
    start: Array,
    known_modes: list[Mode],
    warm_start: Sites | None = None,
) -> list[Mode]:
    """Optimize from `start`, and return a new list with that mode first.

    Returns `known_modes` itself if the optimization fails, or ends in a known or negligible mode.
    `warm_start` gives the initial sites of EP. A `Target` is not modified.
    """
    fitter = get_fitter(target)
    scale = fitter.space.ranges.scale
    max_log_density = max((mode.log_density for mode in known_modes), default=-np.inf)
    min_log_density = max_log_density - 2 * tuning.NEGLIGIBLE_LOG_MASS - len(start)
    theta = start
    widths = _compute_step_scales(fitter, start)
    fitter.warm_start = warm_start
    for iteration in range(4):
        # The first optimization is in the prior's units, and the later ones in the posterior's.
        previous = theta
        theta, value = _maximize_log_density(fitter, theta, widths, known_modes)
        if not np.isfinite(value) or any(mode.contains_point(theta, value) for mode in known_modes):
            return known_modes
        if iteration and value < min_log_density:
            return known_modes
        initial_widths = _compute_step_scales(fitter, theta) / 4
        widths = _estimate_widths(
            fitter.build_local_log_density(theta), theta, value, initial_widths, scale
        )
        if iteration and np.abs((theta - previous) / widths).max() < 1:
            break
    root = _compute_laplace_root(fitter, theta, widths, scale)
    return insert_mode(Mode(theta, value, root, fitter.warm_start), known_modes)


def find_optimum(fitter: TargetFitter, start: Array, known_modes: Sequence[Mode] = ()) -> Array:
    """Optimize roughly from `start`. Stop within any of `known_modes`, whatever their height."""
    regions = [replace(mode, log_density=np.inf) for mode in known_modes]
    return _maximize_log_density(fitter, start, _compute_step_scales(fitter, start), regions)[0]


def insert_mode(mode: Mode, known_modes: list[Mode]) -> list[Mode]:
    """Return `mode`, followed by the known modes that it does not contain."""
    return [mode, *(x for x in known_modes if not mode.contains_point(x.theta, x.log_density))]


def _compute_step_scales(fitter: TargetFitter, theta: Array) -> Array:
    ranges = fitter.space.ranges
    scales = ranges.scale.copy()
    for frequency in ranges.frequency_axes:
        step = tuning.FREQUENCY_STEP * frequency.compute_cycle_widths(theta[None])[0]
        scales[frequency.axis] = np.fmin(scales[frequency.axis], step)
    return scales


def _maximize_log_density(
    fitter: TargetFitter, start: Array, scale: Array, known_modes: list[Mode]
) -> tuple[Array, float]:
    best_theta = start
    best_value = -np.inf
    history: list[float] = []

    def compute_objective(position: Array) -> tuple[float, Array]:
        nonlocal best_theta, best_value
        theta = start + position * scale
        value, changes = fitter.compute_differences(theta, 1e-4 * scale)
        if not np.isfinite(value):
            return -best_value + 1e3 if np.isfinite(best_value) else 0.0, np.zeros(len(start))
        if value > best_value:
            best_theta = theta
            best_value = value
        return -value, -1e4 * changes

    def check_progress(intermediate_result: OptimizeResult) -> None:
        history.append(-intermediate_result.fun)
        has_stalled = len(history) > 3 and history[-1] - history[-4] < 0.02
        if has_stalled or any(mode.contains_point(best_theta, best_value) for mode in known_modes):
            raise StopIteration

    minimize(
        compute_objective,
        np.zeros(len(start)),
        jac=True,
        method="L-BFGS-B",
        callback=check_progress,
        options={"maxiter": 100, "maxls": 8, "gtol": 0.02, "ftol": 0.0, "maxcor": 20},
    )
    return best_theta, best_value


def _estimate_widths(
    log_density: LogDensity, theta: Array, value: float, widths: Array, scale: Array
) -> Array:
    """Estimate each coordinate's conditional sd, from a step that lowers the log density by 1/2."""
    widths = widths.copy()
    pending = np.arange(len(theta))
    for _ in range(10):
        steps = np.diag(widths)[pending]
        neighbor_values = log_density(np.vstack([theta + steps, theta - steps])).reshape(2, -1)
        drop = np.clip(np.nan_to_num(value - neighbor_values.mean(axis=0), nan=np.inf), 0.02, 200.0)
        widths[pending] = np.minimum(widths[pending] / np.sqrt(2 * drop), 2 * scale[pending])
        pending = pending[((drop < 0.05) | (drop > 4)) & (widths < 2 * scale)[pending]]
        if not len(pending):
            break
    return widths


def _compute_laplace_root(fitter: TargetFitter, theta: Array, widths: Array, scale: Array) -> Array:
    inner_step = 1e-2
    outer_step = 0.3
    points = np.vstack([theta, theta + np.diag(outer_step * widths)])
    differences = np.array(
        [fitter.compute_differences(point, inner_step * widths)[1] for point in points]
    )
    curvature = (differences[0] - differences[1:]) / (inner_step * outer_step)
    eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
    # Where the density is flat or convex, the prior's scale bounds the covariance.
    min_eigenvalues = np.sum((eigenvectors * (widths / scale)[:, None]) ** 2, axis=0) / 2
    return (
        widths[:, None] * eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), min_eigenvalues))
    )
