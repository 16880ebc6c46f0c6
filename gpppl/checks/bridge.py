"""The evidence by bridge sampling, for a posterior that no independence proposal fits.

Draws from the posterior and from a normalized mixture are compared where they overlap (Meng and
Wong, 1996). Where f is sampled, both include the standard normals that generate it.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from gpppl.samplers.chain import create_chain
from gpppl.samplers.diagnostics import compute_ess
from gpppl.samplers.mixture import Mixture
from gpppl.samplers.proposal import Proposal
from gpppl.samplers.state import ConditionalModel
from gpppl.samplers.target import Target
from gpppl.utils.progress import log_iteration
from gpppl.utils.threads import map_in_threads
from gpppl.utils.types import Array, Rng

_CHAIN_LENGTH = 500
_MIN_POINT_COUNT = 200
_POINTS_PER_PARAMETER = 15


def draw_posterior_sample(target: Target, proposal: Proposal, rng: Rng) -> tuple[Array, Array]:
    """Return the θ and the log densities of a new chain, which depends on no other draws."""
    chain = create_chain(target, proposal, rng)
    for _ in range(target.warm_up_step_count):
        chain.advance_state(is_warm_up=True)
    thetas = np.empty((_CHAIN_LENGTH, target.space.size))
    log_densities = np.empty(_CHAIN_LENGTH)
    for index in log_iteration(range(_CHAIN_LENGTH), "Sampling for the evidence", _CHAIN_LENGTH):
        chain.advance_state()
        thetas[index] = chain.state.conditional.theta
        log_densities[index] = chain.state.log_density
    return thetas, log_densities


def estimate_by_bridge(
    target: Target, mixture: Mixture, thetas: Array, log_densities: Array, rng: Rng
) -> tuple[float, float]:
    """Return the log evidence and its standard error, given a chain's `thetas` in order."""
    count = _MIN_POINT_COUNT + _POINTS_PER_PARAMETER * target.space.size
    points = mixture.draw_points(count, rng)

    def evaluate_point(task: tuple[ConditionalModel, Rng]) -> float:
        state = target.propose_state(*task)
        return state.log_density if state else -np.inf

    tasks = zip(target.build_conditionals(points), rng.spawn(count), strict=True)
    values = map_in_threads(evaluate_point, tasks, target.is_expensive)
    return solve_bridge_equation(
        log_densities - mixture.compute_log_pdf(thetas),
        np.fromiter(log_iteration(values, "Estimating the evidence", count), float)
        - mixture.compute_log_pdf(points),
    )


def solve_bridge_equation(posterior_ratios: Array, mixture_ratios: Array) -> tuple[float, float]:
    """Return the log normalizer and its standard error.

    The arguments are log ratios of the unnormalized posterior to the mixture, at each one's draws.
    """
    shift = np.log(len(posterior_ratios) / len(mixture_ratios))

    def compute_terms(log_evidence: float) -> tuple[Array, Array]:
        center = log_evidence - shift
        return expit(center - posterior_ratios), expit(mixture_ratios - center)

    def compute_imbalance(log_evidence: float) -> float:
        posterior_terms, mixture_terms = compute_terms(log_evidence)
        return posterior_terms.sum() - mixture_terms.sum()

    ratios = np.concatenate([posterior_ratios, mixture_ratios[np.isfinite(mixture_ratios)]])
    log_evidence = brentq(compute_imbalance, ratios.min() - 50, ratios.max() + 50)
    posterior_terms, mixture_terms = compute_terms(log_evidence)
    ess = min(compute_ess(posterior_terms[None, :, None], "mean")[0], len(posterior_terms))
    variance = (posterior_terms.std() / posterior_terms.mean()) ** 2 / ess
    variance += (mixture_terms.std() / mixture_terms.mean()) ** 2 / len(mixture_terms)
    return float(log_evidence), float(np.sqrt(variance))
