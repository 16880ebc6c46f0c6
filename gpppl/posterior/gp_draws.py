"""One GP's prior and weights at each posterior draw, whichever sampler made the draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpppl.analysis.blocks import Block
from gpppl.graph.interpreter import depends_on
from gpppl.posterior.component import Given
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.solvers.base import CovarianceOperator, KernelOperator
from gpppl.solvers.sums import split_weights
from gpppl.utils.types import (
    Array,
    IntArray,
    Rng,
)


@dataclass
class GPDraws:
    """Draws that share the kernel's parameters. `weights` has shape (draw, weight)."""

    operator: KernelOperator
    weights: Array
    given: Given


def iterate_gp_draws(
    posterior: PosteriorDraws, block: Block, draws: IntArray, rng: Rng
) -> Iterator[GPDraws]:
    """Yield the draws in order. Weights that were not stored are drawn given the rest."""
    if isinstance(posterior, FittedModel):
        runs = iterate_weight_draws(posterior, draws, rng)
        return (select_gp_draws(posterior, block, *run) for run in runs)
    return _iterate_stored_draws(posterior, block, draws, rng)


def select_gp_draws(
    fit: FittedModel, block: Block, draw: int, operator: CovarianceOperator, weights: Array
) -> GPDraws:
    """Take one GP's part from draws of all the blocks' weights at the θ of `draw`."""
    block_index = fit.latent_model.blocks.index(block)
    return GPDraws(
        operator.parts[block_index],
        split_weights(operator.parts, weights)[block_index],
        fit.variables.compute_other_values(fit.get_hyperparameters(draw), operator, weights),
    )


def concatenate_given(parts: Sequence[Given]) -> Given:
    """Join the variables' values along the axis of draws."""
    return {rv: np.concatenate([part[rv] for part in parts]) for rv in parts[0]}


def _split_runs(draws: IntArray, parameters: Array, row_count: int) -> list[IntArray]:
    """Split `draws` where their row of `parameters` changes, and to bound the memory of a run."""
    is_new = (parameters[1:] != parameters[:-1]).any(axis=1)
    run_length = max(2**22 // row_count, 1)
    is_new[run_length - 1 :: run_length] = True
    return np.split(draws, 1 + np.flatnonzero(is_new))


def iterate_weight_draws(
    fit: FittedModel, draws: IntArray, rng: Rng
) -> Iterator[tuple[int, CovarianceOperator, Array]]:
    """For each run of draws at one θ, yield its first draw, its prior, and a row of ω per draw."""
    target = None
    for run in _split_runs(draws, fit.thetas[draws], len(fit.y)):
        operator = fit.build_operator(run[0])
        if (first_weights := fit.compute_weights(run[0], operator)) is None:
            target = target or fit.build_target()
            state = fit.restore_state(target, run[0], rng)
            operator = state.factorization.operator
            weights = target.draw_conditional(state, len(run), rng)[0]
        else:
            weights = np.array(
                [first_weights, *(fit.compute_weights(draw, operator) for draw in run[1:])]
            )
        yield run[0], operator, weights


def _iterate_stored_draws(
    posterior: PosteriorDraws, block: Block, draws: IntArray, rng: Rng
) -> Iterator[GPDraws]:
    rvs = posterior.list_other_variables()
    columns = [
        posterior.read_variable(rv.name)[draws].reshape(len(draws), -1)
        for rv in posterior.model.free_RVs
        if posterior.has_variable(rv.name) and depends_on(block.parameters, [rv])
    ]
    parameters = np.hstack([np.empty((len(draws), 0)), *columns])
    for run in _split_runs(draws, parameters, len(block.index)):
        operator = block.solver.build_operator(posterior.bind_kernel(block, run[0]))
        weights = np.array([_read_weights(posterior, block, draw, operator, rng) for draw in run])
        yield GPDraws(operator, weights, {rv: posterior.read_variable(rv.name)[run] for rv in rvs})


def _read_weights(
    posterior: PosteriorDraws, block: Block, draw: int, operator: KernelOperator, rng: Rng
) -> Array:
    assert block.gp is not None
    gp = block.gp
    unique_inputs = gp.definition.unique_inputs
    if block.rv is None:
        y = posterior.known[posterior.model[posterior.get_name(block)]]
        residuals = y - posterior.require_node(gp.output.owner.inputs[0], draw)
        noise = np.broadcast_to(posterior.require_node(gp.randomness, draw) ** 2, y.shape)
        factorization = operator.factorize_covariance(
            *unique_inputs.merge_observations(residuals, noise)[:2]
        )
        normals = rng.standard_normal(factorization.normal_count)
        return factorization.transform_standard_normals(normals)[0]
    name = posterior.get_name(block)
    # The values at the fitted inputs don't determine the weights of a finite basis.
    if posterior.has_variable(block.rv.name) or block.is_finite or not posterior.has_variable(name):
        return posterior.require_node(block.rv, draw)
    values = posterior.read_variable(name)[draw] - posterior.require_node(gp.mean, draw)
    return operator.whiten_values(values[unique_inputs.first])
