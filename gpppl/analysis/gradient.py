"""The chain rule from the kernels' parameters, the offset and the noise back to θ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import FunctionGraph, Variable, rewrite_graph
from pytensor.tensor.rewriting.shape import ShapeFeature

from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.predictor import LinearPredictor
from gpppl.graph.interpreter import GraphFunction, depends_on
from gpppl.solvers.gradient import EvidenceGradient
from gpppl.utils.errors import UnsupportedModelError, convert_analysis_errors
from gpppl.utils.types import Array


@dataclass(frozen=True)
class Pullback:
    """The gradient in θ of the log prior plus the log evidence, as a vector-Jacobian product."""

    hyper: Hyperparameters
    is_required: list[bool]
    """For each parameter of each block, whether it depends on θ."""
    _function: GraphFunction

    def differentiate_kernels(self, gradient: EvidenceGradient) -> list[Array]:
        """Return the cotangents of the kernels' parameters that depend on θ."""
        return gradient.differentiate_kernels(iter(self.is_required))

    def compute_gradient(self, theta: Array, cotangents: Sequence[Array]) -> Array | None:
        """`cotangents` are those of the kernels, and then those of the row variables.

        Returns None if the interpreter can't evaluate an Op of the derivative.
        """
        values = [value[0] for value in self.hyper.split_vector(theta[None])]
        try:
            with convert_analysis_errors():
                gradients = self._function(*values, *map(np.asarray, cotangents))
        except UnsupportedModelError:
            return None
        return np.concatenate([np.ravel(x) for x in gradients], dtype=float)


def build_pullback(
    hyper: Hyperparameters, predictor: LinearPredictor, row_variables: Sequence[Variable] = ()
) -> Pullback | None:
    """Return None if a solver, or an Op of the model's graph, has no derivative.

    `row_variables` are scalars or vectors over the rows. Their cotangents are vectors.
    """
    if not predictor.solver.supports_gradient:
        return None
    try:
        with convert_analysis_errors():
            return _differentiate_graph(hyper, predictor, row_variables)
    except UnsupportedModelError:
        return None


def _differentiate_graph(
    hyper: Hyperparameters, predictor: LinearPredictor, row_variables: Sequence[Variable]
) -> Pullback:
    model = hyper.model
    parameters = [x for block in predictor.blocks for x in block.parameters + block.matrices]
    is_required = [depends_on([x], hyper.rvs) for x in parameters]
    parameters = [x for x, flag in zip(parameters, is_required, strict=True) if flag]
    cotangents = [pt.tensor(dtype="float64", shape=x.type.shape) for x in parameters]
    cotangents += [pt.dvector() for _ in row_variables]
    inputs = [model.rvs_to_values[rv] for rv in hyper.rvs]
    outputs = model.replace_rvs_by_values([*parameters, *row_variables])
    products = [(x * c).sum() for x, c in zip(outputs, cotangents, strict=True)]
    gradients = pt.grad(sum(products, hyper.log_prior_graph), inputs, disconnected_inputs="ignore")
    # This removes the forward values that only give a shape, such as the products themselves.
    graph = FunctionGraph([*inputs, *cotangents], gradients, features=[ShapeFeature()])
    rewrite_graph(graph, include=("canonicalize",))
    return Pullback(hyper, is_required, GraphFunction(graph.inputs, graph.outputs))
