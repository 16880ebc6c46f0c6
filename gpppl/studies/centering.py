"""The centred form of a model, in which a sampler moves f itself and not its whitened weights."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model import fgraph as graphs
from pytensor.graph import FunctionGraph

from gpppl.graph.marker import MarkedGP, find_gps
from gpppl.kernels.pairs import SymbolicGrid
from gpppl.models.initial_values import remove_initial_values


def center_model(model: pm.Model) -> pm.Model:
    """Return a copy of `model` in which each GP's free variable is f minus its mean.

    For a basis, the free variable is the features' coefficients. It is named `{name}_centred`.
    The weights become a deterministic, so the draws still include them.
    """
    graph = graphs.fgraph_from_model(remove_initial_values(model), inlined_views=True)[0]
    latent_gps = [gp for gp in find_gps(graph.outputs) if not gp.definition.is_integrated]
    if not latent_gps:
        raise ValueError("Only a model with a latent gpppl.GP has a centred form.")
    for gp in latent_gps:
        _center_gp(graph, MarkedGP(gp.output.owner))
    centered_model = graphs.model_from_fgraph(graph, mutate_fgraph=True)
    for rv, initial_value in model.rvs_to_initial_values.items():
        if centered_model[rv.name] in centered_model.free_RVs:
            centered_model.set_initval(centered_model[rv.name], initial_value)
    return centered_model


def _center_gp(graph: FunctionGraph, gp: MarkedGP) -> None:
    unique_inputs = gp.definition.unique_inputs
    points = unique_inputs.points
    kernel = gp.definition.kernel.bind_parameters(iter(gp.parameters))
    weights = gp.randomness
    size = weights.type.shape[0]
    name = weights.owner.op.name
    if basis := kernel.convert_to_basis(points.shape[1]):
        root = pt.as_tensor(basis.compute_scales(pt))
        covariance = root @ root.T if np.ndim(root) == 2 else None
    else:
        covariance = kernel.evaluate_with_nugget(SymbolicGrid(points, points))
        root = pt.linalg.cholesky(covariance)
    if covariance is None:
        rv = pm.Normal.dist(0.0, root, shape=size)
    else:
        rv = pm.MvNormal.dist(np.zeros(size), covariance, shape=size)
    centered_name = name.removesuffix("_weights") + "_centred"
    free = graphs.model_free_rv(rv, rv.type(name=centered_name), None, centered_name)
    values = pt.as_tensor(basis.build_design(points, pt)) @ free if basis else free
    if covariance is None:
        whitened = free / root
    else:
        whitened = pt.linalg.solve(root, free, assume_a="gen" if basis else "lower triangular")
    f = pt.specify_shape(gp.mean + values[unique_inputs.index], len(unique_inputs.index))
    graph.add_output(free, import_missing=True)
    graph.replace(gp.output, f, import_missing=True)
    graph.replace(weights, graphs.model_deterministic(pt.specify_shape(whitened, size), name))
