"""PyMC's structured normal distributions, as affine functions of standard normal weights."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.multivariate import ICARRV, ZeroSumNormalRV
from pymc.distributions.timeseries import RandomWalkRV
from pymc.distributions.transforms import ZeroSumTransform
from pymc.logprob.transforms import Transform
from pytensor.graph import Variable
from pytensor.tensor.random.basic import MvNormalRV, NormalRV
from scipy.linalg import helmert
from scipy.sparse.csgraph import connected_components, laplacian

from gpppl.graph.interpreter import KnownValues, evaluate_graph
from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.utils.types import Array

MAX_DENSE_SIZE = 4000
"""A zero-sum vector, an ICAR field or a random walk has a dense root with this many columns."""


@dataclass(frozen=True, eq=False)
class GaussianVariable:
    """A free variable that equals `value`. The graphs depend on its distribution's parameters."""

    weights: Variable
    """A standard normal variable that is not in the model."""
    value: Variable
    inverse: Variable
    """The weights as a function of the free variable."""
    log_jacobian: Variable
    """The log determinant of the map from the weights to the variable's transformed value."""


def is_gaussian_variable(rv: Variable, transform: Transform | None, start: KnownValues) -> bool:
    """Return whether the free variable `rv` is normal given its parameters, and can be a block."""
    op = rv.owner.op
    if isinstance(op, ZeroSumNormalRV):
        shape = np.shape(start[rv])
        has_weights = min(shape[len(shape) - op.ndim_supp :]) > 1
        is_small = np.size(start[rv]) <= MAX_DENSE_SIZE
        return isinstance(transform, ZeroSumTransform) and has_weights and is_small
    if transform is not None:
        return False
    if isinstance(op, RandomWalkRV):
        is_normal = all(isinstance(x.owner.op, NormalRV) for x in rv.owner.inputs[:2])
        return is_normal and np.shape(start[rv])[-1] <= MAX_DENSE_SIZE
    if isinstance(op, ICARRV):
        # With several connected components, PyMC's density has flat directions.
        adjacency = evaluate_graph(op.dist_params(rv.owner)[0], start)
        is_small = rv.ndim == 1 and len(adjacency) <= MAX_DENSE_SIZE
        return is_small and connected_components(adjacency)[0] == 1
    return isinstance(op, NormalRV | MvNormalRV)


def read_gaussian_variable(rv: Variable, start: KnownValues) -> GaussianVariable | None:
    """Reparameterize a variable that passes `is_gaussian_variable`.

    Returns None for independent normals and for one multivariate normal vector, which need none.
    """
    op = rv.owner.op
    shape = np.shape(start[rv])
    if isinstance(op, ZeroSumNormalRV):
        return _read_zero_sum(rv, shape)
    if isinstance(op, RandomWalkRV):
        return _read_random_walk(rv, shape)
    if isinstance(op, ICARRV):
        return _read_icar(rv, start)
    is_batched = isinstance(op, MvNormalRV) and len(shape) > 1
    return _read_normal_vectors(rv, shape) if is_batched else None


def _create_weights(shape: tuple[int, ...]) -> Variable:
    return pt.random.normal(size=shape, rng=pt.random.rng(), return_next_rng=True)[1]


def _read_normal_vectors(rv: Variable, shape: tuple[int, ...]) -> GaussianVariable:
    mean, covariance = rv.owner.op.dist_params(rv.owner)
    batch_axes = range(covariance.ndim - 2)
    if all(covariance.type.broadcastable[axis] for axis in batch_axes):
        covariance = covariance.squeeze(tuple(batch_axes))
    root = pt.linalg.cholesky(covariance)
    weights = _create_weights(shape)
    if root.ndim == 2:
        centered = (weights.reshape((-1, shape[-1])) @ root.T).reshape(shape)
    else:
        centered = (root * weights[..., None, :]).sum(axis=-1)
    inverse = (pt.linalg.inv(root) * (rv - mean)[..., None, :]).sum(axis=-1)
    log_pivots = pt.log(pt.diagonal(root, axis1=-2, axis2=-1)) * np.ones(shape)
    return GaussianVariable(weights, mean + centered, inverse, log_pivots.sum())


def _read_zero_sum(rv: Variable, shape: tuple[int, ...]) -> GaussianVariable:
    """PyMC's transform is an isometry, so any orthonormal basis has the same Jacobian."""
    sigma = rv.owner.inputs[2]
    batch_shape = shape[: len(shape) - rv.owner.op.ndim_supp]
    basis: Array = np.ones((1, 1))
    for length in shape[len(batch_shape) :]:
        basis = np.asarray(np.kron(basis, helmert(length)), float)
    batch_count = int(np.prod(batch_shape))
    scales = (sigma * np.ones(shape)).reshape((batch_count, -1))[:, :1]
    weights = _create_weights((batch_count, len(basis)))
    value = ((scales * weights) @ basis).reshape(shape)
    inverse = rv.reshape((batch_count, -1)) @ basis.T / scales
    return GaussianVariable(weights, value, inverse, len(basis) * pt.log(scales).sum())


def _read_random_walk(rv: Variable, shape: tuple[int, ...]) -> GaussianVariable:
    initial, innovation = (x.owner.op.dist_params(x.owner) for x in rv.owner.inputs[:2])
    # Each parameter has the axis of the steps first.
    first_ones, other_ones = np.split(np.ones((shape[-1], *shape[:-1])), [1])
    means, scales = (
        pt.moveaxis(pt.concatenate([first * first_ones, other * other_ones]), 0, -1)
        for first, other in zip(initial, innovation, strict=True)
    )
    weights = _create_weights(shape)
    steps = pt.concatenate([rv[..., :1], rv[..., 1:] - rv[..., :-1]], axis=-1)
    value = pt.cumsum(means + scales * weights, axis=len(shape) - 1)
    return GaussianVariable(weights, value, (steps - means) / scales, pt.log(scales).sum())


def _read_icar(rv: Variable, start: KnownValues) -> GaussianVariable:
    """The precision has the eigenvectors of the graph's Laplacian. The first is constant."""
    adjacency, sigma, sum_sd = rv.owner.op.dist_params(rv.owner)
    eigenvalues, vectors = np.linalg.eigh(laplacian(evaluate_graph(adjacency, start) * 1.0))
    size = len(vectors)
    scales = pt.concatenate([[sum_sd * np.sqrt(size)], sigma / np.sqrt(eigenvalues[1:])])
    weights = _create_weights((size,))
    value = pt.dot(vectors, scales * weights)
    return GaussianVariable(weights, value, rv @ vectors / scales, pt.log(scales).sum())


def list_log_normalizers(rvs: Iterable[Variable]) -> list[Variable]:
    """Return the log integral of each density that PyMC does not normalize, which is ICAR's.

    Integrating such a variable out adds this term to the log density of its parameters.
    """
    terms = []
    for rv in rvs:
        if isinstance(rv.owner.op, ICARRV):
            adjacency, sigma, _ = rv.owner.op.dist_params(rv.owner)
            precision = laplacian(evaluate_graph(adjacency) * 1.0)
            size = len(precision)
            log_determinant = np.linalg.slogdet(precision + 1 / size)[1] + np.log(size)
            terms.append((size - 1.0) * (pt.log(sigma) + LOG_2PI / 2) - log_determinant / 2)
    return terms
