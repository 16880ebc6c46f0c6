"""The Gaussian regression that one GP of a model solves, on which an approximation is checked."""

from typing import NamedTuple

import numpy as np

from gpppl.analysis.blocks import Block
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.kernels.algebra import Kernel
from gpppl.samplers.target import Target, TargetFitter, get_fitter
from gpppl.solvers.stacked import StackedFactorization
from gpppl.solvers.sums import split_weights
from gpppl.utils.types import Array


class BlockProblem(NamedTuple):
    """A Gaussian regression problem for one block. The arrays have an entry per point."""

    kernel: Kernel
    points: Array
    values: Array
    noise: Array
    is_integrated: bool = False
    """Whether the model has no f, so that a `Vecchia` kernel applies to the observations."""


def extract_block_problem(
    latent_model: LatentGaussianModel, target: Target | TargetFitter, block: Block, theta: Array
) -> BlockProblem:
    """Return the problem that `block` solves at `theta`, with the other blocks at their means."""
    fitter = get_fitter(target)
    conditional = fitter.target.build_conditional(theta)
    if latent_model.likelihood.is_integrated:
        (kernel,) = conditional.kernel
        return BlockProblem(
            kernel, block.solver.points, conditional.values, conditional.noise, True
        )
    result = fitter.approximate_posterior(conditional)
    if result is None:
        raise ValueError("The model's log density is not finite at these hyperparameters.")
    factorization = result.factorization
    block_index = latent_model.blocks.index(block)
    parts = factorization.operator.parts
    index = latent_model.solver.indexes[block_index]
    weights = split_weights(parts, factorization.mean_weights)[block_index]
    block_mean = parts[block_index].multiply_root(weights)
    residuals = factorization.values - factorization.mean
    noise = factorization.noise
    if isinstance(factorization, StackedFactorization):
        # The other functions are held at their means too.
        function = latent_model.predictor.block_functions[block_index]
        noise = 1 / factorization.compute_cell_precisions()[:, function, function]
        gradient = factorization.compute_site_gradient(factorization.mean)
        residuals = noise * gradient.reshape(-1, len(noise))[function]
    values, noise = index.merge_observations(residuals + block_mean[index.point_indices], noise)
    observed = np.setdiff1d(index.point_indices, -1)
    points = block.solver.points[observed]
    return BlockProblem(conditional.kernel[block_index], points, values[observed], noise[observed])


def extract_gp_problem(latent_model: LatentGaussianModel, theta: Array) -> BlockProblem:
    """Return the problem that the model's first GP solves at `theta`."""
    target = latent_model.build_target()
    return extract_block_problem(latent_model, target, latent_model.gps[0], theta)
