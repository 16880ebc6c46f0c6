"""`gpppl.evidence`: the marginal likelihood, with f and the hyperparameters integrated out."""

from dataclasses import dataclass

import numpy as np
import pymc as pm

from gpppl.analysis.prior_normalization import require_normalized_priors
from gpppl.checks.balance import BalanceTest
from gpppl.checks.bridge import draw_posterior_sample, estimate_by_bridge
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.model_check import read_fit
from gpppl.posterior.posterior_draws import Result
from gpppl.samplers.mixture import normalize_log_weights
from gpppl.samplers.proposal import Proposal, fit_proposal
from gpppl.samplers.target import Target
from gpppl.utils.progress import log_iteration, log_progress
from gpppl.utils.threads import limit_blas_threads, map_in_threads
from gpppl.utils.types import Array, RandomSeed, Rng
from gpppl.utils.validation import read_seed

_MAX_COSTLY_POINTS = 120
"""This gives a standard error near 0.1, where `compare` acts only on differences above 10."""
_NORMALIZER_POINT_COUNT = 4000
_CORRECTED_POINT_COUNT = 8
_RESIDUAL_DRAW_COUNT = 20
_LARGE_FIELD_STAGE_RANGE = (8, 1000)
"""One stage for each unit of the log residual's variance gives log weights of variance near 1."""


@dataclass(frozen=True)
class Evidence:
    """The result of `evidence`."""

    log_evidence: float
    """The estimate of log p(y)."""
    mcse: float
    """The Monte Carlo standard error of `log_evidence`."""

    def __repr__(self) -> str:
        return f"log evidence {self.log_evidence:.3f} ± {self.mcse:.3f}"


def evidence(
    idata: Result, *, model: pm.Model | None = None, random_seed: RandomSeed = 0
) -> Evidence:
    """Estimate the log marginal likelihood, log p(y), by importance or bridge sampling.

    The result depends on the width of the priors, which must be normalised.

    Parameters
    ----------
    idata
        The result of any sampler.
    model
        The model that was fitted. The default is the one stored in `idata`, or else the model of
        the enclosing `with` block.
    random_seed
        The seed of the importance sampler.

    Returns
    -------
    Evidence
        `log_evidence`, and its Monte Carlo standard error `mcse`.

    Examples
    --------
    >>> x = np.linspace(0, 5, 8)
    >>> model = gpppl.regression(x, np.sin(x), 1 * gpppl.ExpQuad(ls=1), sigma=0.3)
    >>> idata = gpppl.sample(200, model=model, random_seed=0, progressbar=False)
    >>> result = gpppl.evidence(idata)
    >>> result.log_evidence < 0 and result.mcse < 0.01
    True
    """
    return compute_evidence(read_fit(idata, model, "evidence"), read_seed(random_seed))


def compute_evidence(fit: FittedModel, rng: Rng) -> Evidence:
    """Return the result of `evidence` for a fit that is already analysed."""
    require_normalized_priors(fit.model, "The evidence")
    with limit_blas_threads():
        hints = fit.thetas[fit.select_spaced_draws(2)[:2, 0]]
        if sampler_fit := fit.find_sampler_fit():
            target = sampler_fit.target
            count = _count_points(target)
            return _integrate_target(target, sampler_fit.proposal, count, hints[0], rng)
        return estimate_evidence(fit.latent_model.build_fastest_target(), hints, rng)


def compute_shared_evidence(balance: BalanceTest, rng: Rng) -> Evidence:
    """Estimate the evidence with the proposal of `verify`'s completed test of θ.

    With Gaussian noise, its proposed points are the importance sample, and nothing is factorized.
    """
    fit = balance.fit
    target = balance.target
    proposal = balance.proposal
    assert proposal is not None
    require_normalized_priors(fit.model, "The evidence")
    with limit_blas_threads():
        if balance.has_trajectories:
            sample = balance.thetas, balance.log_densities[0]
            return Evidence(*estimate_by_bridge(target, proposal.mixture, *sample, rng))
        if not target.is_marginal_exact:
            count = _count_points(target)
            count = min(count, _MAX_COSTLY_POINTS) if fit.is_costly else count
            return _integrate_target(target, proposal, count, balance.thetas[0], rng)
        integral = average_weights(balance.log_importance_ratios)
        # A tilted proposal is not normalized, but its density costs no factorization.
        points = proposal.mixture.draw_points(_NORMALIZER_POINT_COUNT, rng)
        normalizer = average_weights(
            proposal.compute_log_pdf(points) - proposal.mixture.compute_log_pdf(points)
        )
    error = float(np.hypot(integral.mcse, normalizer.mcse))
    return Evidence(integral.log_evidence + normalizer.log_evidence, error)


def estimate_evidence(target: Target, hints: Array, rng: Rng, is_rough: bool = False) -> Evidence:
    """Integrate `target` over θ, with a proposal whose mode search also starts at `hints`.

    `hints` has shape (point_count, parameter_count). `is_rough` halves the number of points.
    """
    proposal = None
    if target.space.size:
        with log_progress("Fitting a proposal"):
            proposal = fit_proposal(target, rng, hints=hints, is_rough=is_rough)
    else:
        target.fit_site_approximation(np.empty((1, 0)))
    return _integrate_target(target, proposal, _count_points(target, is_rough), hints[0], rng)


def _count_points(target: Target, is_rough: bool = False) -> int:
    parameter_count = target.space.size
    if not target.is_marginal_exact:
        count = 200 + 30 * parameter_count
    else:
        count = 1200 + 100 * parameter_count if parameter_count else 2
    return (count // 2 if is_rough else count) + 2


def _integrate_target(
    target: Target, proposal: Proposal | None, count: int, typical_theta: Array, rng: Rng
) -> Evidence:
    """Weight `count` draws from `proposal`, which is None if θ has no coordinates."""
    if proposal and proposal.dynamics:
        sample = draw_posterior_sample(target, proposal, rng)
        return Evidence(*estimate_by_bridge(target, proposal.mixture, *sample, rng))
    if not target.is_marginal_exact and target.solver.select_pilot():
        return _integrate_large_field(target, proposal, rng)
    mixture = proposal.mixture if proposal else None
    thetas = mixture.draw_points(count, rng) if mixture else np.empty((count, 0))
    log_proposal = mixture.compute_log_pdf(thetas) if mixture else np.zeros(count)
    stage_count = target.count_annealing_stages(typical_theta, rng)
    uses_threads = target.is_expensive
    generators = rng.spawn(count) if uses_threads else [rng] * count
    log_marginals = map_in_threads(
        lambda task: target.estimate_log_marginal(task[0], task[1], stage_count),
        zip(target.build_conditionals(thetas), generators, strict=True),
        uses_threads,
    )
    log_marginals = log_iteration(log_marginals, "Estimating the evidence", count)
    return average_weights(np.fromiter(log_marginals, float) - log_proposal)


def _integrate_large_field(target: Target, proposal: Proposal | None, rng: Rng) -> Evidence:
    """Integrate EP's evidence over θ, and correct it by long annealing runs at a few θ.

    The stages that thousands of latent values need are unaffordable at every θ.
    """
    thetas = np.empty((_CORRECTED_POINT_COUNT, 0))
    log_proposal = np.zeros(len(thetas))
    if proposal:
        thetas = proposal.mixture.draw_points(_MAX_COSTLY_POINTS, rng)
        log_proposal = proposal.mixture.compute_log_pdf(thetas)
    log_densities = target.compute_log_density(thetas)
    integral = average_weights(log_densities - log_proposal)
    probabilities = normalize_log_weights(log_densities - log_proposal)
    indices = rng.choice(len(thetas), _CORRECTED_POINT_COUNT, p=probabilities)
    conditionals = list(target.build_conditionals(thetas[indices]))
    states = (target.warm_up_state(conditionals[0], rng, 0) for _ in range(_RESIDUAL_DRAW_COUNT))
    variance = np.var([state.get_position().log_residual for state in states])
    stage_count = int(np.clip(variance, *_LARGE_FIELD_STAGE_RANGE))
    log_marginals = map_in_threads(
        lambda task: target.estimate_log_marginal(task[0], task[1], stage_count),
        zip(conditionals, rng.spawn(len(indices)), strict=True),
    )
    log_marginals = log_iteration(log_marginals, "Estimating the evidence", len(indices))
    correction = average_weights(np.fromiter(log_marginals, float) - log_densities[indices])
    error = float(np.hypot(integral.mcse, correction.mcse))
    return Evidence(integral.log_evidence + correction.log_evidence, error)


def average_weights(log_weights: Array) -> Evidence:
    """Return the log of the weights' mean, and its standard error."""
    weights = np.exp(log_weights - log_weights.max())
    error = weights.std(ddof=1) / weights.mean() / np.sqrt(len(weights))
    return Evidence(float(np.log(weights.mean()) + log_weights.max()), float(error))
