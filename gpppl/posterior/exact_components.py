"""The predictive mixture of a GP that is integrated out: one normal distribution for each θ."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from pytensor.graph import Variable

from gpppl.analysis.blocks import Block
from gpppl.analysis.gaussian_likelihood import GaussianLikelihood
from gpppl.graph.interpreter import BatchedGraphFunction, depends_on
from gpppl.kernels.vecchia import find_vecchia
from gpppl.posterior import quadrature
from gpppl.posterior.component import Component
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.normal_mixture import NormalMixture
from gpppl.solvers.base import Query
from gpppl.solvers.derivatives import predict_marginals
from gpppl.utils.types import Array, IntArray

_CANDIDATE_COUNTS = (8, 16, 32, 64)
"""The numbers of candidates after which a narrow posterior may need no more."""


def build_component(fit: FittedModel, block: Block, draw: int) -> Component:
    """Condition `block` on the data, given one draw of θ and of the other blocks."""
    latent_model = fit.latent_model
    values = fit.get_hyperparameters(draw)
    residuals, noise = (
        x[0] for x in latent_model.likelihood.compute_residuals_and_noise(1, values)
    )
    parts = fit.build_operator(draw).parts
    for other, part in zip(latent_model.blocks, parts, strict=True):
        if other is not block:
            coefficients = fit.read_variable(other.require_rv().name)[draw : draw + 1]
            weights = fit.variables.compute_weights(other, values, coefficients, part)
            residuals = residuals - part.multiply_root(weights)[other.index]
    merged, noise, _ = latent_model.unique_inputs.merge_observations(residuals, noise)
    block_index = latent_model.blocks.index(block)
    if not (index := latent_model.solver.indexes[block_index]).is_identity:
        merged, noise = index.merge_observations(merged, noise)
    factorization = parts[block_index].factorize_covariance(merged, noise)
    given = {rv: fit.read_variable(rv.name)[[draw]] for rv in fit.list_other_variables()}
    return Component(partial(predict_marginals, factorization), given)


def iterate_components(
    fit: FittedModel, block: Block, draws: IntArray, weights: Array | None
) -> Iterator[Component]:
    """Yield the component of each of `draws`. `weights` is None for equal weights."""
    for index, draw in enumerate(draws):
        component = build_component(fit, block, draw)
        yield component if weights is None else replace(component, weight=weights[index])


def reduce_draws(
    fit: FittedModel, block: Block, candidates: IntArray
) -> tuple[IntArray, Array | None]:
    """Return a few weighted draws that predict as `candidates` do, or else those and None.

    Each prefix of `candidates` must be representative of the posterior.
    """
    term_count = len(block.kernel.get_named_terms())
    # A Kalman filter reads every fitted input for each term, however few the probes are.
    is_probing_cheap = term_count == 1 or block.solver.has_cubic_cost or block.is_finite
    is_probing_cheap |= find_vecchia(block.kernel) is not None
    if len(candidates) == 1 or not is_probing_cheap:
        return candidates, None
    if (scalars := _evaluate_mean_and_sigma(fit, block, candidates)) is None:
        return candidates, None
    prior_means, sigmas = scalars
    fitted = block.solver.points
    probes = Query(quadrature.build_probes(fitted, fit.bind_kernel(block, candidates[0])), fitted)
    # Terms use the same draws as their sum, so that their means add up to its mean.
    terms = [None, *range(term_count if term_count > 1 else 0)]
    moments = []
    for count, draw in enumerate(candidates, start=1):
        component = build_component(fit, block, draw)
        moments.append([component.predict_moments(probes, term) for term in terms])
        if count not in (*_CANDIDATE_COUNTS, len(candidates)):
            continue
        means, variances = np.transpose(moments, (2, 1, 0, 3))
        means[0] += prior_means[:count]
        # The columns are y at each probe, then f, then each term.
        mixture = NormalMixture(
            np.hstack([means[0], *means]),
            np.hstack([variances[0] + sigmas[:count] ** 2, *variances]),
        )
        influences = quadrature.compute_influences(mixture)
        if quadrature.is_mixture_converged(influences):
            break
    selected, weights = quadrature.select_weighted_components(influences)
    return candidates[selected], weights


def _evaluate_mean_and_sigma(fit: FittedModel, block: Block, draws: IntArray) -> list[Array] | None:
    """Return f's prior mean and the noise sd, each of shape (draw, 1) and 0 if it is not random.

    Returns None if probe inputs would not show every effect of θ on the predictions.
    """
    latent_model = fit.latent_model
    likelihood = latent_model.likelihood
    assert block.gp is not None and isinstance(likelihood, GaussianLikelihood)
    rvs = fit.list_other_variables()
    predictor = latent_model.predictor.node
    has_other_terms = predictor is not None and depends_on([predictor], rvs, [block.gp.output])
    if has_other_terms or block.kernel.is_user_defined:
        return None

    def evaluate_node(node: Variable) -> Array | None:
        if not depends_on([node], rvs):
            return np.zeros((len(draws), 1))
        if not all(node.type.broadcastable):
            return None
        values = (fit.read_variable(rv.name)[draws] for rv in rvs)
        function = BatchedGraphFunction(rvs, [node], fit.known)
        return function(len(draws), *values)[0].reshape(-1, 1)

    means = evaluate_node(block.gp.mean)
    sigmas = evaluate_node(likelihood.sigma)
    return None if means is None or sigmas is None else [means, sigmas]
