"""Restate a model's data terms as observed vectors, which is the form that the analysis reads.

The restated model has the same free variables and the same density. It is never sampled.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.random.basic import NormalRV

from gpppl.analysis.sparse_approximation import SparseApproximation, read_sparse_approximation
from gpppl.graph.affine import strip_broadcasts
from gpppl.graph.interpreter import GraphFunction, KnownValues, depends_on, evaluate_graph
from gpppl.models.shallow_copy import copy_model
from gpppl.utils.types import Array


def restate_observations(
    model: pm.Model, values: KnownValues
) -> tuple[pm.Model, dict[Variable, Array]]:
    """Return a shallow copy of `model`, and the data of the observed variables that are new in it.

    A normal matrix becomes a vector, and the potential of `pm.gp.MarginalApprox` a multivariate
    normal. `values` has a value for each of the model's variables.
    """
    data = {}
    observed_rvs = []
    for rv in model.observed_RVs:
        if (vector := _flatten_normal(model, rv, values)) is not None:
            data[vector] = np.ravel(values[rv])
        observed_rvs.append(rv if vector is None else vector)
    potentials = []
    for potential in model.potentials:
        sparse = read_sparse_approximation(potential)
        if sparse is None or depends_on([sparse.y], model.basic_RVs):
            potentials.append(potential)
            continue
        observed_rvs.append(_create_sparse_normal(sparse))
        data[observed_rvs[-1]] = evaluate_graph(sparse.y)
        potentials.append((-sparse.trace).copy(potential.name))
    if not data:
        return model, data
    restated = copy_model(model)
    restated.observed_RVs = observed_rvs
    restated.potentials = potentials
    restated.rvs_to_values = {**model.rvs_to_values, **{x: pt.constant(data[x]) for x in data}}
    restated.rvs_to_transforms = {**model.rvs_to_transforms, **dict.fromkeys(data)}
    return restated, data


def _flatten_normal(model: pm.Model, rv: Variable, values: KnownValues) -> Variable | None:
    """Return None unless `rv` is a normal array of several dimensions that nothing else uses."""
    if rv.ndim < 2 or not isinstance(rv.owner.op, NormalRV):
        return None
    others = [x for other in model.basic_RVs for x in other.owner.inputs]
    if depends_on(others + model.potentials, [rv]):
        return None
    mu, sigma = map(strip_broadcasts, rv.owner.op.dist_params(rv.owner))
    shape = np.shape(values[rv])
    parameters = GraphFunction([], [mu, sigma], values)()
    if np.broadcast_shapes(shape, *map(np.shape, parameters)) != shape:
        return None
    is_scalar = all(sigma.type.broadcastable)
    vector = pm.Normal.dist(
        (mu + np.zeros(shape)).ravel(),
        sigma.squeeze() if is_scalar else (sigma + np.zeros(shape)).ravel(),
        shape=int(np.prod(shape)),
    )
    vector.name = rv.name
    return vector


def _create_sparse_normal(sparse: SparseApproximation) -> Variable:
    """The analysis reads the factors from the variable's tag, and never evaluates the matrix."""
    features = sparse.features
    covariance = features @ features.T + sparse.noise * pt.eye(features.shape[0])
    observed = pm.MvNormal.dist(sparse.mean, covariance)
    observed.name = sparse.name
    observed.tag.sparse_approximation = sparse
    return observed
