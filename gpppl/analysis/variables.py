"""Convert between the samplers' standard normal weights and the model's variables."""

from collections.abc import Mapping, Sequence

import numpy as np
from pytensor.graph import Variable

from gpppl.analysis.blocks import Block
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.graph.affine import strip_broadcasts
from gpppl.graph.interpreter import BatchedGraphFunction
from gpppl.solvers.base import CovarianceOperator, KernelOperator
from gpppl.solvers.sums import split_weights
from gpppl.utils.types import Array, IntArray


class VariableMap:
    """Maps weights to the values of the blocks' free variables and outputs, and back.

    Arrays have a first axis of draws. `values` are the hyperparameters' constrained values.
    """

    def __init__(self, latent_model: LatentGaussianModel) -> None:
        self.latent_model = latent_model
        self.blocks = [block for block in latent_model.blocks if block.rv is not None]
        self._parameter_functions = {}
        self._transforms: dict[Block, tuple[BatchedGraphFunction, BatchedGraphFunction]] = {}
        for block in self.blocks:
            if variable := block.variable:
                rvs = latent_model.hyper.rvs
                known = latent_model.known
                self._transforms[block] = (
                    BatchedGraphFunction([*rvs, variable.weights], [variable.value], known),
                    BatchedGraphFunction([*rvs, block.require_rv()], [variable.inverse], known),
                )
                continue
            node = block.require_rv().owner
            mu, sigma = node.op.dist_params(node)
            # A multivariate normal's covariance is in the block's kernel.
            outputs = [strip_broadcasts(mu), *([] if block.output is block.rv else [sigma])]
            self._parameter_functions[block] = BatchedGraphFunction(
                latent_model.hyper.rvs, outputs, latent_model.known
            )

    def compute_free_value(
        self, block: Block, values: Sequence[Array], weights: Array, block_values: Array | None
    ) -> Array:
        """Return the value of `block`'s free variable.

        `block_values`, the block's values at its points, are needed for a multivariate normal.
        """
        if block.gp:
            return weights
        if block.variable:
            shaped = weights.reshape(len(weights), *block.variable.weights.type.shape)
            return self._transforms[block][0](len(weights), *values, shaped)[0]
        location, *scale = self._compute_location_and_scale(block, len(weights), values)
        if scale:
            return location + scale[0] * weights.reshape(location.shape)
        assert block_values is not None
        return location + block_values

    def compute_weights(
        self, block: Block, values: Sequence[Array], free_value: Array, operator: KernelOperator
    ) -> Array:
        """Invert `compute_free_value` for one draw. `operator` is the block's covariance."""
        if block.gp:
            return free_value[0]
        if block.variable:
            return self._transforms[block][1](1, *values, free_value)[0].ravel()
        location, *scale = self._compute_location_and_scale(block, 1, values)
        if scale:
            return ((free_value - location) / scale[0]).ravel()
        return operator.whiten_values((free_value - location)[0])

    def compute_node_values(
        self,
        values: Sequence[Array],
        count: int,
        weights: Mapping[Block, Array],
        block_values: Mapping[Block, Array],
        rows: Mapping[Block, IntArray] | None = None,
    ) -> dict[Variable, Array]:
        """Return the value of each graph node that these `count` draws determine directly.

        `block_values` are at each block's points. For a GP in `rows`, they and the result are at
        those rows only.
        """
        latent_model = self.latent_model
        nodes = dict(zip(latent_model.hyper.rvs, values, strict=True))
        for block, draws in weights.items():
            nodes[block.rv] = self.compute_free_value(block, values, draws, block_values.get(block))
        for block, draws in block_values.items():
            if block.gp is None and block.output is not None and block.output is not block.rv:
                nodes[block.output] = draws.reshape(count, -1, *[1] * (block.output.ndim - 1))
        # A GP's mean may depend on other GPs, which are then defined earlier in the model.
        order = list(latent_model.model.free_RVs)
        for block in sorted((b for b in block_values if b.gp), key=lambda b: order.index(b.rv)):
            assert block.gp is not None
            compute_mean = BatchedGraphFunction(list(nodes), [block.gp.mean], latent_model.known)
            if rows is None or block not in rows:
                f = block_values[block].take(block.gp.definition.unique_inputs.index, axis=1)
                f += compute_mean(count, *nodes.values())[0].reshape(count, -1)
            else:
                means = (
                    compute_mean(1, *(x[i : i + 1] for x in nodes.values()))[0].ravel()
                    for i in range(count)
                )
                f = block_values[block] + [mean[rows[block] % len(mean)] for mean in means]
            nodes[block.output] = f
        return nodes

    def compute_values_from_weights(
        self, values: Sequence[Array], operator: CovarianceOperator, weights: Array
    ) -> dict[Variable, Array]:
        """Like `compute_node_values`, for draws of all the blocks' `weights` at one θ."""
        count = len(weights)
        parts = operator.parts
        # If f is integrated out, `blocks` is empty and `parts` is not.
        block_weights = dict(zip(self.blocks, split_weights(parts, weights), strict=False))
        block_values = {
            block: part.multiply_root(block_weights[block])
            for block, part in zip(self.blocks, parts, strict=False)
            if block.output is not None
        }
        repeated_values = [np.repeat(value, count, axis=0) for value in values]
        return self.compute_node_values(repeated_values, count, block_weights, block_values)

    def compute_other_values(
        self, values: Sequence[Array], operator: CovarianceOperator, weights: Array
    ) -> dict[Variable, Array]:
        """Like `compute_values_from_weights`, but only free variables, and no `gpppl.GP`."""
        values = [np.repeat(value, len(weights), axis=0) for value in values]
        nodes = dict(zip(self.latent_model.hyper.rvs, values, strict=True))
        parts = operator.parts
        # If f is integrated out, `blocks` is empty and `parts` is not.
        for block, part, draws in zip(
            self.blocks, parts, split_weights(parts, weights), strict=False
        ):
            if not block.gp:
                block_values = part.multiply_root(draws) if block.output is block.rv else None
                nodes[block.rv] = self.compute_free_value(block, values, draws, block_values)
        return nodes

    def _compute_location_and_scale(
        self, block: Block, count: int, values: Sequence[Array]
    ) -> list[Array]:
        shape = np.shape(self.latent_model.start[block.rv])
        return [
            np.broadcast_to(
                x.reshape(count, *[1] * (len(shape) - x.ndim + 1), *x.shape[1:]), (count, *shape)
            )
            for x in self._parameter_functions[block](count, *values)
        ]
