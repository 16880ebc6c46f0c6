"""A model's log density and its gradient, evaluated from PyMC's block_weights graph."""

from functools import cached_property
from typing import cast

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable, graph_replace

from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.analysis.variables import VariableMap
from gpppl.graph.interpreter import BatchedGraphFunction, GraphFunction, stabilize_log_density
from gpppl.graph.marker import find_gps
from gpppl.solvers.base import CovarianceOperator
from gpppl.solvers.dense import DenseOperator
from gpppl.solvers.sums import split_weights
from gpppl.utils.types import Array

_DIFFERENCE_STEP = 1e-5
_TANGENT_STEP = 2.0**20


class ModelDensity:
    """The model's log density of θ and the standard normal weights, from its graph."""

    def __init__(self, latent_model: LatentGaussianModel, evaluates_gp_graphs: bool) -> None:
        """Unless `evaluates_gp_graphs`, the solver supplies the values of each `gpppl.GP`."""
        self.latent_model = latent_model
        self.variables = VariableMap(latent_model)
        model = latent_model.model
        graph = _build_marginal_log_density(latent_model)
        self._nodes = [block.require_rv() for block in self.variables.blocks]
        self._latent_inputs = [model.rvs_to_values[rv] for rv in self._nodes]
        for index, rv in enumerate(self._nodes):
            if transform := model.rvs_to_transforms[rv]:
                self._latent_inputs[index] = value = rv.type()
                transformed = transform.forward(value, *rv.owner.inputs)
                graph = graph_replace(graph, {model.rvs_to_values[rv]: transformed})
        self._compute_log_jacobians = BatchedGraphFunction(
            latent_model.hyper.rvs,
            [block.variable.log_jacobian for block in latent_model.blocks if block.variable],
            latent_model.known,
        )
        if not evaluates_gp_graphs and not latent_model.likelihood.is_integrated:
            by_weights = {model.rvs_to_values[b.rv]: b for b in self.variables.blocks}
            gps = find_gps([graph])
            placeholders = {gp.output: gp.output.type() for gp in gps}
            graph = graph_replace(graph, placeholders, strict=False)
            self._nodes += [by_weights[gp.randomness].output for gp in gps]
            self._latent_inputs += placeholders.values()
        hyper_inputs = [model.rvs_to_values[rv] for rv in latent_model.hyper.rvs]
        self._inputs = hyper_inputs + self._latent_inputs
        self._known = {
            model.rvs_to_values[rv]: latent_model.start[rv] for rv in latent_model.imputed
        }
        self._graph = stabilize_log_density(graph)
        self._function = GraphFunction(self._inputs, [self._graph], self._known)

    def __call__(self, theta: Array, operator: CovarianceOperator, weights: Array) -> float:
        hyper = self.latent_model.hyper
        variables = self.variables
        if not variables.blocks:
            return self.compute_marginal(theta)
        arguments = [part[0] for part in hyper.split_vector(theta[None])]
        values = hyper.evaluate_prior(theta[None])[1]
        arguments += [x[0] for x in self._compute_latent_values(values, operator, weights[None])]
        log_jacobian = float(np.sum(self._compute_log_jacobians(1, *values)))
        for block, part, block_weights in zip(
            variables.blocks, operator.parts, split_weights(operator.parts, weights), strict=True
        ):
            if block.output is block.rv:
                # A multivariate normal variable is a dense block, with a triangular root.
                log_jacobian += np.log(cast("DenseOperator", part).root.diagonal()).sum()
            elif not (block.gp or block.variable):
                one, zero = (
                    variables.compute_free_value(block, values, block_weights[None] * 0 + x, None)
                    for x in (1, 0)
                )
                log_jacobian += np.log(one - zero).sum()
        return float(self._function(*arguments)[0]) + log_jacobian

    def compute_marginal(self, theta: Array) -> float:
        """Return the log density of θ, for a model that has f integrated out."""
        arguments = [part[0] for part in self.latent_model.hyper.split_vector(theta[None])]
        return float(self._function(*arguments)[0])

    def compute_directional_derivative(
        self, theta: Array, operator: CovarianceOperator, weights: Array, direction: Array
    ) -> float:
        """Differentiate along `direction` in the weights, numerically if PyMC's gradient is NaN."""
        hyper = self.latent_model.hyper
        values = hyper.evaluate_prior(theta[None])[1]
        # The latent inputs are affine in the weights. A long step avoids cancellation in the mean.
        endpoints = np.stack([weights, weights + _TANGENT_STEP * direction])
        latent_values = self._compute_latent_values(values, operator, endpoints)
        arguments = [x[0] for x in hyper.split_vector(theta[None]) + latent_values]
        gradients = self._gradient_function(*arguments)
        tangents = [(x[1] - x[0]) / _TANGENT_STEP for x in latent_values]
        derivative = sum(np.sum(g * x) for g, x in zip(gradients, tangents, strict=True))
        if np.isfinite(derivative):
            return float(derivative)
        step = _DIFFERENCE_STEP * direction
        difference = self(theta, operator, weights + step) - self(theta, operator, weights - step)
        return difference / (2 * _DIFFERENCE_STEP)

    @cached_property
    def _gradient_function(self) -> GraphFunction:
        gradients = pytensor.grad(self._graph, self._latent_inputs, disconnected_inputs="ignore")
        return GraphFunction(self._inputs, gradients, self._known)

    def _compute_latent_values(
        self, values: list[Array], operator: CovarianceOperator, weights: Array
    ) -> list[Array]:
        node_values = self.variables.compute_values_from_weights(values, operator, weights)
        return [node_values[node] for node in self._nodes]


def _build_marginal_log_density(latent_model: LatentGaussianModel) -> Variable:
    """Return the model's log density with the missing values integrated out."""
    model, missing = latent_model.model, latent_model.missing
    if missing is None:
        return model.logp()
    variables = model.basic_RVs + model.potentials
    terms = dict(zip(variables, model.logp(variables, sum=False), strict=True))
    del terms[missing.unobserved]
    total = pt.add(*(term.sum() for term in terms.values()))
    if not missing.is_multivariate:
        return total
    # PyMC puts the joint density of all rows into the observed variable's term.
    value = model.rvs_to_values[missing.unobserved]
    conditional = pm.logp(missing.conditional, value, warn_rvs=False)
    return total - model.replace_rvs_by_values([conditional])[0]
