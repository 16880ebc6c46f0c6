"""An independence proposal from few evaluations of a costly log density.

The mixture is fitted to an emulator of the density, which then also tilts it. Both only propose.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.density_regression import Emulator, fit_emulator
from gpppl.samplers.mixture import (
    Mixture,
    compute_effective_size,
    log_sum_exp,
    normalize_log_weights,
    predict_autocorrelation,
)
from gpppl.samplers.target import TargetFitter
from gpppl.utils.types import Array, Rng

_MAX_ROUNDS = 8
_MAX_AUTOCORRELATION_TIME = 1.4
"""Below this, another round costs more evaluations than it would save the chains."""
_MAX_ROUGH_AUTOCORRELATION_TIME = 2.5
_MIN_IMPROVEMENT = 0.15
_POOL_SIZE = 4000
_POOL_FIT_COUNT = 3
_DESIGN_POWER = 0.7
"""The design follows this power of the posterior, so that it also covers the tails."""
_MAX_LOG_TILT = 3.5
_MAX_POOL_LOG_WEIGHT = 2.5


@dataclass(frozen=True)
class EmulatedTilt:
    """Like `Tilt`, with `power` times an emulated log density as the estimate."""

    emulator: Emulator
    log_normalizer: float
    power: float = 1.0
    max_log_ratio: float = _MAX_LOG_TILT

    def __call__(self, points: Array, log_mixture: Array) -> Array:
        """Return the clipped log ratio of the estimate to the proposal's mixture."""
        log_ratios = self.power * self.emulator(points) - self.log_normalizer - log_mixture
        return np.clip(log_ratios, tuning.MIN_LOG_TILT, self.max_log_ratio)


@dataclass(frozen=True)
class EmulatedFit:
    """The fields of a `Proposal`. `points` are those of the last round."""

    mixture: Mixture
    core: Mixture
    tilt: EmulatedTilt
    points: Array
    weights: Array
    log_densities: Array
    autocorrelation: float


def fit_by_emulation(
    fitter: TargetFitter, core: Mixture, rng: Rng, effort: int, is_rough: bool
) -> EmulatedFit:
    """In each round, evaluate new points, measure the proposal on them, and refit it."""
    size = fitter.space.size
    round_size = (30 + size * (size + 1)) * effort
    max_time = _MAX_ROUGH_AUTOCORRELATION_TIME if is_rough else _MAX_AUTOCORRELATION_TIME
    fitter.fit_site_approximation(_widen_mixture(core).draw_points(4 + 2 * size, rng))
    thetas = _widen_mixture(core).draw_points(3 * round_size // 2, rng)
    values = fitter.compute_log_density(thetas)
    core, tilt = _fit_core(core, fit_emulator(fitter.space.log_prior, thetas, values), rng)
    autocorrelation = np.inf
    for _ in range(_MAX_ROUNDS):
        previous_time = autocorrelation
        mixture = _widen_mixture(core)
        points, log_design = _draw_design(mixture, tilt.emulator, round_size, rng)
        log_densities = fitter.compute_log_density(points)
        weights = normalize_log_weights(log_densities - log_design)
        log_mixture = mixture.compute_log_pdf(points)
        log_ratios = log_densities - log_mixture - tilt(points, log_mixture)
        autocorrelation = predict_autocorrelation(log_ratios, weights)
        thetas = np.vstack([thetas, points])
        values = np.append(values, log_densities)
        emulator = fit_emulator(fitter.space.log_prior, thetas, values, tilt.emulator)
        core, tilt = _fit_core(core, emulator, rng)
        has_stalled = previous_time - _MIN_IMPROVEMENT < autocorrelation < 2 * max_time
        is_adequate = autocorrelation < max_time or has_stalled
        if is_adequate and compute_effective_size(weights) > round_size / 5:
            break
    fitter.require_solvable(core.draw_points(100, rng))
    fitter.is_final = True
    fitter.fit_site_approximation(core.draw_points(2 + size, rng))
    mixture = _widen_mixture(core)
    return EmulatedFit(mixture, core, tilt, points, weights, log_densities, autocorrelation)


def _widen_mixture(core: Mixture) -> Mixture:
    """Add heavy-tailed copies. Their weight can be large, since the tilt removes most of it."""
    dofs = np.full(len(core.dofs), tuning.TAIL_DOF)
    return core.mix_with(replace(core, roots=1.4 * core.roots, dofs=dofs), 0.25)


def _estimate_log_normalizer(log_ratios: Array) -> float:
    """Return the log mean ratio, without the largest 0.5%, which may be extrapolation errors."""
    truncated = np.minimum(log_ratios, np.quantile(log_ratios, 0.995, method="higher"))
    return float(log_sum_exp(truncated) - np.log(len(truncated)))


def _fit_core(core: Mixture, emulator: Emulator, rng: Rng) -> tuple[Mixture, EmulatedTilt]:
    size = core.means.shape[1]
    for _ in range(_POOL_FIT_COUNT):
        mixture = _widen_mixture(core)
        pool = mixture.draw_points(_POOL_SIZE, rng)
        log_ratios = emulator(pool) - mixture.compute_log_pdf(pool)
        log_normalizer = _estimate_log_normalizer(log_ratios)
        weights = normalize_log_weights(
            np.minimum(log_ratios, log_normalizer + _MAX_POOL_LOG_WEIGHT)
        )
        max_count = compute_effective_size(weights) / (size * (size + 3))
        if len(core.weights) < min(max_count, tuning.MAX_COMPONENTS):
            core = core.split_component()
        core = core.fit_points(pool, weights)
    return core, EmulatedTilt(emulator, log_normalizer)


def _draw_design(mixture: Mixture, emulator: Emulator, count: int, rng: Rng) -> tuple[Array, Array]:
    """Return points from a tempered proposal, and their unnormalized log densities."""
    pool = mixture.draw_points(max(_POOL_SIZE, 30 * count), rng)
    log_mixture = mixture.compute_log_pdf(pool)
    log_normalizer = _estimate_log_normalizer(_DESIGN_POWER * emulator(pool) - log_mixture)
    log_tilt = EmulatedTilt(emulator, log_normalizer, _DESIGN_POWER)(pool, log_mixture)
    indices = rng.choice(len(pool), count, replace=False, p=normalize_log_weights(log_tilt))
    return pool[indices], (log_mixture + log_tilt)[indices]
