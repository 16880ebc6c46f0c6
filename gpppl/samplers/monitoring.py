"""Measure a run's mixing and its proposal's coverage, to decide on thinning, refits or warnings."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.diagnostics import MIN_ESS, compute_ess
from gpppl.samplers.draws import Draws
from gpppl.samplers.proposal import Proposal
from gpppl.samplers.regions import ModeGroups
from gpppl.samplers.space import compute_mode_masses
from gpppl.samplers.target import Target, TargetFitter
from gpppl.utils.types import Array

_EXTREME_COUNT = 8
_TYPICAL_COUNT = 24


def compute_efficiency(target: Target, result: Draws) -> float:
    """Return the minimum ESS per draw, over θ, the log density, and a subset of f."""
    arrays = result.arrays
    series = [arrays["log_density"][..., None], arrays["theta"]]
    if "monitored_f" in arrays:
        series.append(arrays["monitored_f"])
    if "latent_mode" in arrays:
        indicators = _compute_mode_indicators(target, result)
        series.append(indicators[..., np.ptp(indicators, axis=(0, 1)) > 0])
    ess = compute_ess(np.concatenate(series, axis=-1), "mean")
    # The log density mixes most slowly and is not reported, so half the ESS is sufficient.
    return min(2 * ess[0], ess[1:].min()) / arrays["accepted"].size


def find_heaviest_proposals(
    fitter: TargetFitter, proposal: Proposal, importance_samples: Sequence[tuple[Array, float]]
) -> tuple[float, Array]:
    """Return the largest fraction of the total importance weight, and the three heaviest θ.

    The log ratios of `importance_samples` may be noisy in f, so they only select the points at
    which the marginal density is evaluated.
    """
    thetas, noisy_log_ratios = map(np.array, zip(*importance_samples, strict=True))
    extremes = thetas[np.argsort(noisy_log_ratios)[-_EXTREME_COUNT:]]
    points = np.vstack([extremes, thetas[:_TYPICAL_COUNT]])
    log_ratios = fitter.compute_log_density(points) - proposal.compute_log_pdf(points)
    weights = np.exp(log_ratios - log_ratios.max())
    extreme_weights, typical_weights = np.split(weights, [_EXTREME_COUNT])
    total_weight = extreme_weights.sum() + len(thetas) * typical_weights.mean()
    return extreme_weights.max() / total_weight, points[np.argsort(extreme_weights)[-3:]]


def generate_warnings(target: Target, result: Draws, proposal: Proposal | None) -> Iterator[str]:
    """Yield a message for each problem of `result` that R-hat and ESS cannot detect."""
    if result.max_weight_fraction > tuning.MAX_WEIGHT_FRACTION:
        yield (
            "These draws may miss part of the posterior: one proposal has "
            f"{result.max_weight_fraction:.0%} of the importance weight. Run gpppl.verify on them, "
            "and try tighter priors."
        )
    for frequency in target.space.ranges.frequency_axes if target.space.size else ():
        if not frequency.is_covered:
            yield (
                "These draws may miss part of the posterior: the prior allows more than "
                f"{frequency.max_cycles:,.0f} cycles over the data, which is the limit of the "
                "frequency search. Bound the prior of the period."
            )
    if proposal and proposal.dynamics and not _has_mixed_modes(proposal.dynamics.groups, result):
        yield (
            "These draws are not reliable: the hyperparameters have several modes, and the chains "
            "have not moved between them often enough to estimate their probabilities."
        )
    if not (target.has_all_latent_modes and _has_mixed_latent_modes(target, result)):
        yield (
            "These draws are not reliable: f has several modes, and the chains have not moved "
            "between all of them often enough to estimate their probabilities. A likelihood with "
            "lighter tails has fewer modes."
        )


def _compute_mode_indicators(target: Target, result: Draws) -> Array:
    """Return 1 where a draw lies in a monitored mode of f, with shape (chain, draw, mode)."""
    monitored_modes = np.flatnonzero(target.latent_mode_masses > tuning.MIN_MONITORED_MASS)
    return (result.get_finished_arrays()["latent_mode"][..., None] == monitored_modes).astype(float)


def _has_mixed_latent_modes(target: Target, result: Draws) -> bool:
    if "latent_mode" not in result.arrays or result.draw_counts.sum() < MIN_ESS:
        return True
    return _are_indicators_mixed(_compute_mode_indicators(target, result))


def _has_mixed_modes(groups: ModeGroups, result: Draws) -> bool:
    if len(groups.modes) == 1 or result.draw_counts.sum() < MIN_ESS:
        return True
    masses = compute_mode_masses(groups.modes)
    thetas = result.get_finished_arrays()["theta"]
    indices = np.apply_along_axis(groups.find_nearest_mode, 2, thetas)
    monitored_modes = np.flatnonzero(masses > tuning.MIN_MONITORED_MASS)
    return _are_indicators_mixed((indices[..., None] == monitored_modes).astype(float))


def _are_indicators_mixed(indicators: Array) -> bool:
    if indicators.shape[-1] < 2:
        return True
    is_visited = indicators.any(axis=(0, 1))
    return bool(is_visited.all() and compute_ess(indicators, "mean").min() >= MIN_ESS / 4)
