"""An independence proposal for θ, fitted by adaptive importance sampling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.coverage import build_wide_mixture, cover_missed_mass
from gpppl.samplers.dynamics_fit import (
    FittedDynamics,
    fit_dynamics,
    refine_dynamics,
)
from gpppl.samplers.emulator import EmulatedTilt, fit_by_emulation
from gpppl.samplers.mixture import (
    Mixture,
    compute_effective_size,
    log_sum_exp,
    normalize_log_weights,
    predict_autocorrelation,
)
from gpppl.samplers.modes import find_modes
from gpppl.samplers.optimization import add_mode
from gpppl.samplers.pilot_search import find_modes_by_pilot, has_pilot
from gpppl.samplers.ranges import SearchRanges
from gpppl.samplers.regions import ModeGroups, RegionalDynamics, group_modes
from gpppl.samplers.smoother import Smoother, fit_smoother
from gpppl.samplers.space import LatentHint, Mode, compute_mode_masses, is_in_funnel
from gpppl.samplers.target import Target, TargetFitter
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import Array, Rng


class ProposalFitError(Exception):
    """The moves of θ would mix too slowly on this posterior."""


@dataclass(frozen=True)
class Tilt:
    """An estimate of the log posterior: the log density of `base`, plus a smoothed residual."""

    base: Mixture
    smoother: Smoother
    max_log_ratio: float

    def __call__(self, points: Array, log_mixture: Array) -> Array:
        """Return the clipped log ratio of the estimate to the proposal's mixture."""
        estimate = self.base.compute_log_pdf(points) + self.smoother(points)
        return np.clip(estimate - log_mixture, tuning.MIN_LOG_TILT, self.max_log_ratio)


@dataclass(frozen=True)
class Proposal:
    """A mixture, tilted by a bounded estimate of the ratio of the posterior to it.

    Metropolis needs the density only up to a constant, so the tilt is applied by rejection
    sampling and costs no factorization. A bounded tilt preserves the mixture's heavy tails.

    Attributes
    ----------
    mixture : Mixture
        The density before the tilt.
    core : Mixture
        `mixture` without its defensive components.
    modes : list of Mode
        The modes that the search found.
    points, weights : ndarray of shapes (point, parameter) and (point,)
        An importance sample of the posterior.
    autocorrelation : float
        The integrated autocorrelation time that `weights` predict for a chain.
    log_densities : ndarray of shape (point,)
        The target's log density at `points`.
    tilt : Tilt or None
        None if a tilt would not improve the mixing.
    dynamics : RegionalDynamics or None
        If set, θ moves by these trajectories, `points` are draws from a short chain, and `mixture`
        is only a rough fit to them.
    """

    mixture: Mixture
    core: Mixture
    modes: list[Mode]
    points: Array
    weights: Array
    autocorrelation: float
    log_densities: Array
    tilt: Tilt | EmulatedTilt | None = None
    dynamics: RegionalDynamics | None = None

    @cached_property
    def typical_log_ratio(self) -> float:
        """The posterior mean of the log ratio of the target's density to this proposal's."""
        indices = np.argsort(-self.weights)[:200]
        indices = indices[self.weights[indices] > 0]
        log_ratios = self.log_densities[indices] - self.compute_log_pdf(self.points[indices])
        return float(np.average(log_ratios, weights=self.weights[indices]))

    def draw_points(self, count: int, rng: Rng) -> tuple[Array, Array]:
        """Return proposals of shape (count, parameter), and their unnormalized log densities."""
        if self.tilt is None:
            points = self.mixture.draw_points(count, rng)
            return points, self.mixture.compute_log_pdf(points)
        points = np.empty((0, self.points.shape[1]))
        log_pdfs = np.empty(0)
        while len(points) < count:
            trials = self.mixture.draw_points(256, rng)
            log_mixture = self.mixture.compute_log_pdf(trials)
            log_tilt = self.tilt(trials, log_mixture)
            is_accepted = rng.standard_exponential(len(trials)) > self.tilt.max_log_ratio - log_tilt
            points = np.vstack([points, trials[is_accepted]])
            log_pdfs = np.append(log_pdfs, (log_mixture + log_tilt)[is_accepted])
        return points[:count], log_pdfs[:count]

    def compute_log_pdf(self, points: Array) -> Array:
        """Return the unnormalized log density at `points`, of shape (point, parameter)."""
        log_mixture = self.mixture.compute_log_pdf(points)
        return log_mixture + self.tilt(points, log_mixture) if self.tilt else log_mixture

    def compute_log_scaled_pdf(self, points: Array) -> Array:
        """Return `compute_log_pdf`, shifted to equal the target's log density at typical points."""
        return self.compute_log_pdf(points) + self.typical_log_ratio

    def draw_local_step(self, rng: Rng) -> Array:
        """Draw a symmetric random-walk step, with a component's covariance and a random scale."""
        root = self.core.roots[rng.integers(len(self.core.roots))]
        scale = tuning.RANDOM_WALK_SCALE / np.sqrt(len(root)) * np.exp(rng.uniform(-1.5, 0.5))
        return scale * root @ rng.standard_normal(len(root))


def fit_proposal(
    target: Target,
    rng: Rng,
    effort: int = 1,
    hints: Array | None = None,
    is_rough: bool = False,
    latent_hints: Sequence[LatentHint] = (),
    is_for_chains: bool = False,
    draw_count: int = 0,
) -> Proposal:
    """Find the modes of `target`, fit a proposal to it, and replace its `site_fit`.

    Parameters
    ----------
    target : Target
        A posterior with at least one hyperparameter.
    rng : numpy.random.Generator
        The source of randomness.
    effort : int
        Multiplies the number of initial points and of importance samples.
    hints : ndarray of shape (point, parameter), optional
        Extra initial points for the search for modes of θ.
    is_rough : bool
        If true, search only locally and fit no tilt. That is sufficient for one integral over a
        posterior that lies near `hints`.
    latent_hints : sequence of LatentHint
        Extra initial points for the search for modes of f.
    is_for_chains : bool
        If true, raise `ProposalFitError` at once where neither kind of move can mix.
    draw_count : int
        The number of draws to be made or tested. Few draws can't resolve a small missed mass, so
        this bounds the points that are spent on finding it.
    """
    with target.update_sites() as fitter:
        fitter.is_final = False
        fitter.clear_latent_modes()
        max_start_count = tuning.MAX_ROUGH_SEARCH_COST // target.space.size if is_rough else None
        is_large = has_pilot(target)
        search_modes = find_modes_by_pilot if is_large else find_modes
        modes = search_modes(fitter, rng, effort, hints, max_start_count)
        is_multimodal = not is_rough and _count_significant_modes(modes) > 1
        modes = fitter.resolve_latent_modes(modes, rng, latent_hints)
        if is_large:
            is_rough = is_rough or 0 < draw_count < tuning.TARGET_ESS
            fit = fit_by_emulation(fitter, build_mode_mixture(modes), rng, effort, is_rough)
            return Proposal(modes=modes, **vars(fit))
        groups = _group_trajectory_modes(fitter, modes, is_rough)
        if groups and any(is_in_funnel(target.space, mode.theta) for mode in groups.modes):
            if is_for_chains and target.space.size > tuning.MAX_INDEPENDENCE_DIMENSION:
                raise ProposalFitError
        elif groups:
            anchor_thetas = build_mode_mixture(modes).draw_points(4 + target.space.size, rng)
            fitter.fit_site_approximation(anchor_thetas)
            fitted = fit_dynamics(fitter, groups, rng, effort)
            return _build_trajectory_proposal(fitter, modes, fitted)
        # A minor mode gets few points, and a chain stalls wherever its fit is too narrow.
        effort += 2 * is_multimodal
        proposal = _fit_mixture(fitter, modes, rng, effort, is_rough, is_multimodal)
    return proposal if is_rough else _finish_proposal(target, proposal, draw_count)


def _finish_proposal(target: Target, proposal: Proposal, draw_count: int) -> Proposal:
    """Add a tilt; or, where cheap evaluations show that this misses mass, more components."""
    tilted = _add_tilt(proposal)
    count = min(
        int(tuning.COVERAGE_FLOPS / target.solver.flops), tuning.MAX_COVERAGE_POINTS, draw_count
    )
    if not target.is_marginal_exact or count < tuning.MIN_COVERAGE_POINTS:
        return tilted
    prior_component = _build_prior_component(target.space.ranges)
    # The points affect only the proposal, so this generator need not be the caller's.
    rng = np.random.default_rng(0)
    covering = tilted
    wide = build_wide_mixture(proposal.core, prior_component)
    for _ in range(tuning.MAX_COVERAGE_ROUNDS):
        log_scaled_pdf = covering.compute_log_scaled_pdf
        mixture = cover_missed_mass(
            target.compute_log_density, log_scaled_pdf, covering.mixture, wide, count, rng
        )
        if mixture is None:
            break
        covering = replace(proposal, mixture=mixture)
        wide = wide.mix_with(mixture, 0.5)
    return covering


def _build_prior_component(ranges: SearchRanges) -> Mixture:
    roots = np.diag(ranges.scale)[None]
    return Mixture(np.ones(1), ranges.center[None], roots, np.full(1, tuning.TAIL_DOF))


def _group_trajectory_modes(
    fitter: TargetFitter, modes: list[Mode], is_rough: bool
) -> ModeGroups | None:
    """Return the grouped modes, or None if independence proposals are the better moves."""
    target = fitter.target
    size = target.space.size
    if target.partition or (not fitter.uses_gradient and size < tuning.MIN_GRADIENT_DIMENSION):
        return None
    if size > tuning.MAX_INDEPENDENCE_DIMENSION:
        return group_modes(fitter, modes)
    if size < tuning.MIN_TRAJECTORY_DIMENSION or is_rough or target.student_noise:
        return None
    if target.space.ranges.frequency_axes:
        return None
    groups = group_modes(fitter, modes)
    return groups if len(groups.modes) == 1 else None


def refine_proposal(
    target: Target, proposal: Proposal, thetas: Array, rng: Rng, effort: int
) -> Proposal:
    """Refit the trajectories of `proposal` to draws of shape (chain, draw, parameter)."""
    assert proposal.dynamics is not None
    with target.update_sites() as fitter:
        fitter.is_final = False
        fitted = refine_dynamics(fitter, proposal.dynamics, thetas, rng, effort)
        return _build_trajectory_proposal(fitter, proposal.modes, fitted)


def _build_trajectory_proposal(
    fitter: TargetFitter, modes: list[Mode], fitted: FittedDynamics
) -> Proposal:
    points = fitted.thetas
    fitter.require_solvable(points[select_spaced_indices(len(points), 100)])
    fitter.is_final = True
    fitter.fit_site_approximation(points[-1:])
    weights = fitted.weights
    core = build_mode_mixture(modes)
    if len(fitted.dynamics.groups.modes) == 1:
        root = fitted.dynamics.regions[0].root
        core = Mixture(np.ones(1), (weights @ points)[None], root[None], core.dofs[:1])
    if len(points) > tuning.MIN_POINTS_PER_PARAMETER * fitter.space.size:
        core = core.fit_points(points, weights)
    return Proposal(
        _add_defensive_components(core, 0.07),
        core,
        modes,
        points,
        weights,
        fitted.autocorrelation,
        fitted.log_densities,
        dynamics=fitted.dynamics,
    )


def _fit_mixture(
    fitter: TargetFitter,
    modes: list[Mode],
    rng: Rng,
    effort: int,
    is_rough: bool,
    is_multimodal: bool,
) -> Proposal:
    """In each round, draw from the mixture, reweight all the draws so far, and refit it."""
    size = fitter.space.size
    prior_component = _build_prior_component(fitter.space.ranges)
    weight_power = tuning.MULTIMODAL_WEIGHT_POWER if is_multimodal else 1.0
    min_ess = 100 if is_rough else (60 + 60 * size) * effort
    max_weight = 0.05 if is_rough else 0.02
    max_component_count = tuning.MAX_COMPONENTS + (len(modes) - 1) * is_multimodal
    core = build_mode_mixture(modes)
    anchor_thetas = _add_defensive_components(core, 0.3).draw_points(12 + 4 * size, rng)
    fitter.fit_site_approximation(anchor_thetas)

    mixtures: list[Mixture] = []
    points = np.empty((0, size))
    log_densities = np.empty(0)
    for round_index in range(tuning.MAX_FIT_ROUNDS):
        mixture = _add_defensive_components(core, 0.1 if round_index else 0.3)
        mixture = mixture.mix_with(prior_component, 0.15 if round_index < 2 else 0.05)
        mixtures.append(mixture)
        new_points = mixture.draw_points((50 + 30 * size + 10 * len(modes)) * effort, rng)
        points = np.vstack([points, new_points])
        log_densities = np.append(log_densities, fitter.compute_log_density(new_points))
        log_pdfs = np.array([previous.compute_log_pdf(points) for previous in mixtures])
        log_weights = log_densities - log_sum_exp(log_pdfs)
        weights = normalize_log_weights(log_weights)
        if weights.max() > 0.1 and weights.argmax() >= len(points) - len(new_points):
            # A dominant new draw may lie in a mode that the search missed.
            updated_modes = add_mode(fitter, points[weights.argmax()], modes)
            if updated_modes is not modes:
                modes = updated_modes
                core = core.mix_with(build_mode_mixture(modes[:1]), 0.3)
        ess = compute_effective_size(weights)
        while len(core.weights) < min(ess / (2.5 * size * (size + 3)), max_component_count):
            core = core.split_component()
        core = core.fit_points(points, _temper_weights(weight_power * log_weights, 3 * size + 5))
        if round_index > 1 and ess > min_ess and weights.max() < max_weight:
            break

    fitter.require_solvable(core.draw_points(100, rng))
    fitter.is_final = True
    anchor_thetas = _add_defensive_components(core, 0.4).draw_points(4 + 4 * size, rng)
    fitter.fit_site_approximation(anchor_thetas)
    mixture = _add_defensive_components(core, 0.2 if is_multimodal else 0.07)
    mixture = mixture.mix_with(prior_component, 0.03)
    log_ratios = log_densities - mixture.compute_log_pdf(points)
    autocorrelation = predict_autocorrelation(log_ratios, weights)
    return Proposal(mixture, core, modes, points, weights, autocorrelation, log_densities)


def build_mode_mixture(modes: list[Mode]) -> Mixture:
    """Return a mixture of the modes' Laplace approximations, with a minimum weight for each."""
    weights = compute_mode_masses(modes) + 0.1 / len(modes)
    means = np.array([mode.theta for mode in modes])
    roots = np.array([mode.root for mode in modes])
    return Mixture(weights / weights.sum(), means, roots, np.full(len(modes), tuning.CORE_DOF))


def _count_significant_modes(modes: list[Mode]) -> int:
    masses = compute_mode_masses(modes)
    return int((masses > tuning.MIN_SIGNIFICANT_MASS).sum())


def _add_defensive_components(core: Mixture, fraction: float) -> Mixture:
    """Give `fraction` of the weight to wider, heavier-tailed copies of the components."""
    inflation = 1 + 1.5 / np.sqrt(core.means.shape[1])
    dofs = np.full(len(core.dofs), tuning.TAIL_DOF)
    return core.mix_with(replace(core, roots=inflation * core.roots, dofs=dofs), fraction)


def _temper_weights(log_weights: Array, min_ess: float) -> Array:
    """Raise the weights to the highest power, at most 1, that gives an ESS of `min_ess`."""
    for power in 0.8 ** np.arange(30):
        weights = normalize_log_weights(power * log_weights)
        if compute_effective_size(weights) >= min_ess:
            break
    return weights


def _add_tilt(proposal: Proposal) -> Proposal:
    """Add a tilt if leave-one-out predicts that it shortens the autocorrelation time."""
    log_ratios = proposal.log_densities - proposal.mixture.compute_log_pdf(proposal.points)
    is_finite = np.isfinite(log_ratios)
    log_ratios = log_ratios - proposal.weights[is_finite] @ log_ratios[is_finite]
    indices = np.flatnonzero(log_ratios > -8)[-tuning.MAX_TILT_ANCHORS :]
    if len(indices) < 50:
        return proposal
    core = proposal.core
    root = np.linalg.cholesky(np.einsum("k,kij,klj->il", core.weights, core.roots, core.roots))
    points = proposal.points[indices]
    log_ratios = log_ratios[indices]
    weights = proposal.weights[indices] / proposal.weights[indices].sum()
    max_log_ratio = min(log_ratios.max() + 0.2, tuning.MAX_LOG_TILT)
    # A unimodal posterior's ratio to one component is smoother than its ratio to the mixture.
    single_component = Mixture(np.ones(1), (weights @ points)[None], root[None], np.full(1, 30.0))
    untilted_time = predict_autocorrelation(log_ratios, weights)
    best_proposal = proposal
    best_time_ratio = tuning.MAX_TILT_AUTOCORRELATION_RATIO
    for base, choice in ((single_component, (3.0, 1e-6)), (proposal.mixture, (1.5, 1e-3))):
        offsets = proposal.mixture.compute_log_pdf(points) - base.compute_log_pdf(points)
        smoother, held_out = fit_smoother(points, log_ratios + offsets, root, (choice,))
        residuals = log_ratios - np.clip(held_out - offsets, tuning.MIN_LOG_TILT, max_log_ratio)
        time_ratio = predict_autocorrelation(residuals, weights) / untilted_time
        if time_ratio < best_time_ratio:
            best_time_ratio = time_ratio
            best_proposal = replace(
                proposal,
                tilt=Tilt(base, smoother, max_log_ratio),
                autocorrelation=time_ratio * proposal.autocorrelation,
            )
    return best_proposal
