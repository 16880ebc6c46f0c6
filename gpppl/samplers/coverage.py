"""Find the mass that an independence proposal rarely reaches, and add components there.

Few rows leave ridges and shoulders in the posterior, with a percent or two of its mass and no mode.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.mixture import Mixture, compute_effective_size, normalize_log_weights
from gpppl.samplers.space import LogDensity
from gpppl.utils.types import Array, Rng


def cover_missed_mass(
    log_density: LogDensity,
    compute_log_proposal: Callable[[Array], Array],
    mixture: Mixture,
    wide: Mixture,
    count: int,
    rng: Rng,
) -> Mixture | None:
    """Return `mixture` with more components, or None if the proposal misses no mass.

    `compute_log_proposal` is on the scale of `log_density` at typical points. `count` points from
    `wide` form an importance sample of the posterior.
    """
    points = wide.draw_points(count, rng)
    values = np.fmax(log_density(points), -np.inf)
    weights = normalize_log_weights(values - wide.compute_log_pdf(points))
    is_missed = values - compute_log_proposal(points) > np.log(tuning.MAX_COVERED_RATIO)
    if not (mass := weights[is_missed].sum()) > tuning.MAX_MISSED_MASS:
        return None
    points = points[is_missed]
    # Square roots spread the components over the whole region, not just its heaviest points.
    weights = np.sqrt(weights[is_missed])
    component_count = int(np.clip(compute_effective_size(weights) / 3, 1, tuning.MAX_COMPONENTS))
    centers = rng.choice(points, component_count, replace=False, p=weights / weights.sum())
    # A shoulder of the posterior is often wider than its peak.
    sds = np.linalg.norm(mixture.roots[mixture.weights.argmax()], axis=1)
    root = np.diag(np.clip(points.std(axis=0), sds, 4 * sds) * 0.7)
    added = Mixture(
        np.full(component_count, 1 / component_count),
        centers,
        np.tile(root, (component_count, 1, 1)),
        np.full(component_count, tuning.TAIL_DOF),
    )
    return mixture.mix_with(added.fit_points(points, weights), min(0.05 + 5 * mass, 0.3))


def build_wide_mixture(core: Mixture, prior: Mixture) -> Mixture:
    """Return equal parts of the prior and of an inflated `core`, with some of `core` itself."""
    inflated = replace(core, roots=2.5 * core.roots, dofs=np.full(len(core.dofs), tuning.TAIL_DOF))
    return inflated.mix_with(prior, 0.5).mix_with(core, 0.1)
