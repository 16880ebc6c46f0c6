"""The posterior of ∂f/∂x at new inputs.

The derivative is jointly normal with f, so any exact solver gives it through `solve`. A solver with
a cheaper or an approximate form registers its own `condition_derivative`.
"""

from collections.abc import Iterator
from functools import singledispatch

import numpy as np

from gpppl.kernels.approximations import get_exact_kernel, remove_inducing_points
from gpppl.kernels.derivatives import differentiate_kernel
from gpppl.kernels.feature_derivatives import Direction, differentiate_features
from gpppl.kernels.pairs import Grid
from gpppl.solvers.base import KernelFactorization, KernelOperator, Query, TermIndex
from gpppl.solvers.chain import build_stationary_covariance
from gpppl.solvers.derivative_query import (
    DerivativeQuery,
    compute_feature_derivatives,
    draw_feature_derivatives,
)
from gpppl.solvers.grouped import GroupedOperator
from gpppl.solvers.joint import draw_normal, require_joint_memory
from gpppl.solvers.kalman_filter import KalmanFilter
from gpppl.solvers.state_space import StateSpaceFactorization, StateSpaceOperator
from gpppl.solvers.vecchia_derivatives import (
    VecchiaFactorization,
    VecchiaOperator,
    differentiate_predictions,
)
from gpppl.solvers.weights import BasisFactorization, BasisOperator
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, Rng

_CHUNK_ELEMENTS = 2**19
_RELATIVE_NOISE = 1e-11
"""Makes the covariance of a grouped kernel's finite terms invertible."""

type AnyQuery = Query | DerivativeQuery


def build_query(points: Array, fitted: Array, direction: Direction | None) -> AnyQuery:
    """Return the query for f at `points`, or for its derivative in `direction`."""
    query = Query(points, fitted)
    return query if direction is None or not len(points) else DerivativeQuery(query, direction)


def predict_marginals(
    factorization: KernelFactorization, query: AnyQuery, term: TermIndex = None
) -> tuple[Array, Array]:
    """Like `factorization.predict_marginals`, also for a derivative."""
    if isinstance(query, Query):
        return factorization.predict_marginals(query, term)
    if isinstance(factorization, VecchiaFactorization):
        differentiated = differentiate_predictions(factorization, query.direction)
        return differentiated.predict_marginals(query.locations, term)
    mean, variance = condition_derivative(factorization, query, term, factorization.values, False)
    return mean, np.maximum(variance, 0.0)


def predict_from_weights(
    operator: KernelOperator, weights: Array, query: AnyQuery, term: TermIndex = None
) -> tuple[Array, Array]:
    """Like `operator.predict_from_weights`, also for a derivative."""
    if isinstance(query, Query):
        return operator.predict_from_weights(query, weights, term)
    if isinstance(operator, VecchiaOperator):
        differentiated = differentiate_predictions(operator, query.direction)
        return differentiated.predict_from_weights(query.locations, weights, term)
    mean, variance = condition_on_weights(operator, query, term, weights, False)
    return mean, np.maximum(variance, 0.0)


def draw_from_weights(
    operator: KernelOperator, weights: Array, query: AnyQuery, rng: Rng, term: TermIndex = None
) -> Array:
    """Like `operator.draw_from_weights`, also for a derivative."""
    if isinstance(query, Query):
        return operator.draw_from_weights(query, weights, rng, term)
    if isinstance(operator, VecchiaOperator):
        differentiated = differentiate_predictions(operator, query.direction)
        return differentiated.draw_from_weights(query.locations, weights, rng, term)
    if isinstance(operator, BasisOperator):
        return draw_feature_derivatives(operator, query, term, weights, rng)
    require_joint_memory(len(query.locations.points))
    mean, covariance = condition_on_weights(operator, query, term, weights, True)
    exact = get_exact_kernel(operator.get_term(term))
    scale = differentiate_kernel(exact, query.get_pairs(False), query.direction).mixed
    return draw_normal(mean, covariance, scale, rng.standard_normal(mean.shape))


@singledispatch
def condition_derivative(
    factorization: KernelFactorization,
    query: DerivativeQuery,
    term: TermIndex,
    values: Array,
    is_joint: bool,
) -> tuple[Array, Array]:
    """Return the derivative's mean given each row of `values`, and its variance or covariance."""
    (operator,) = factorization.operator.parts
    prior = _compute_prior_covariance(operator, query, term, is_joint)
    alpha = factorization.solve(values)
    chunks = _iterate_cross_covariances(operator, query, term)
    if is_joint:
        cross = np.vstack(list(chunks))
        return alpha @ cross.T, prior - factorization.compute_gram(cross)
    means = []
    explained = []
    for cross in chunks:
        means.append(alpha @ cross.T)
        explained.append(np.einsum("ij,ij->i", cross, factorization.solve(cross)))
    return np.concatenate(means, axis=-1), prior - np.concatenate(explained)


@condition_derivative.register
def _condition_features(
    factorization: BasisFactorization,
    query: DerivativeQuery,
    term: TermIndex,
    values: Array,
    is_joint: bool,
) -> tuple[Array, Array]:
    assert values is factorization.values and not is_joint
    features, residual = compute_feature_derivatives(factorization.operator, query, term, False)
    variance = factorization.compute_quadratic_forms(features) + residual
    return features @ factorization.mean_weights, variance


@singledispatch
def condition_on_weights(
    operator: KernelOperator,
    query: DerivativeQuery,
    term: TermIndex,
    weights: Array,
    is_joint: bool,
) -> tuple[Array, Array]:
    """Like `condition_derivative`, given each row of `weights` and so f at the fitted points."""
    zeros = np.zeros(len(operator.points))
    factorization = operator.factorize_covariance(zeros, zeros)
    values = operator.multiply_root(weights)
    return condition_derivative(factorization, query, term, values, is_joint)


@condition_on_weights.register
def _condition_on_feature_weights(
    operator: BasisOperator, query: DerivativeQuery, term: TermIndex, weights: Array, is_joint: bool
) -> tuple[Array, Array]:
    features, residual = compute_feature_derivatives(operator, query, term, is_joint)
    return weights @ features.T, residual


@condition_on_weights.register
def _condition_on_group_weights(
    operator: GroupedOperator,
    query: DerivativeQuery,
    term: TermIndex,
    weights: Array,
    is_joint: bool,
) -> tuple[Array, Array]:
    """Regress the derivative on the weights, since K may be singular."""
    noise = _RELATIVE_NOISE * operator.variance + 1e-290
    factorization = operator.factorize_covariance(np.zeros(len(noise)), noise)
    means = []
    parts = []
    for cross in _iterate_cross_covariances(operator, query, term):
        loadings = factorization.compute_mean_weights(cross)
        means.append(weights @ loadings.T)
        parts.append(loadings if is_joint else np.einsum("ij,ij->i", loadings, loadings))
    explained = np.concatenate(parts)
    prior = _compute_prior_covariance(operator, query, term, is_joint)
    return np.concatenate(means, axis=-1), prior - (
        explained @ explained.T if is_joint else explained
    )


def _iterate_cross_covariances(
    operator: KernelOperator, query: DerivativeQuery, term: TermIndex
) -> Iterator[Array]:
    """Yield the derivative's covariance with f at the fitted points, in chunks of rows."""
    points = query.locations.points
    for rows in iterate_chunks(len(points), _CHUNK_ELEMENTS // len(operator.points)):
        grid = Grid(points[rows], operator.points)
        slopes = differentiate_kernel(operator.get_term(term), grid, query.direction)
        yield slopes.left + np.zeros(grid.shape)


def _compute_prior_covariance(
    operator: KernelOperator, query: DerivativeQuery, term: TermIndex, is_joint: bool
) -> Array:
    kernel = operator.get_term(term)
    if isinstance(operator, GroupedOperator):
        # Its predictions of f also include the variance that inducing points omit.
        kernel = remove_inducing_points(kernel)
    pairs = query.get_pairs(is_joint)
    return differentiate_kernel(kernel, pairs, query.direction).mixed + np.zeros(pairs.shape)


@condition_derivative.register
def _condition_state(
    factorization: StateSpaceFactorization,
    query: DerivativeQuery,
    term: TermIndex,
    values: Array,
    is_joint: bool,
) -> tuple[Array, Array]:
    """Smooth the derivative as a linear function of the state, in one pass over all the points."""
    if is_joint:
        return condition_derivative.dispatch(object)(factorization, query, term, values, True)
    # Importing Numba is slow.
    from gpppl.solvers.state_smoother import smooth_functionals

    operator = factorization.operator
    chain, fitted, new = operator.merge_query(query.locations, None)
    noise = np.full(len(chain[0]), np.inf)
    noise[fitted] = factorization.noise + operator.nugget
    merged = KalmanFilter(chain, noise)
    vectors = np.zeros((values.size // len(fitted), len(noise)))
    vectors[:, fitted] = values
    slots = np.full(len(noise), -1)
    slots[new] = np.arange(len(new))
    functionals = _build_state_functionals(operator, query, term)
    means, variances = smooth_functionals(
        merged.chain,
        merged.gains,
        merged.precisions,
        merged.sweep_forward(vectors, inverse=True),
        slots,
        functionals,
        functionals @ build_stationary_covariance(chain[2]),
    )
    return means.reshape(*values.shape[:-1], len(new)), variances


def _build_state_functionals(
    operator: StateSpaceOperator, query: DerivativeQuery, term: TermIndex
) -> Array:
    """Return the weights of the state in f′, with shape (point_count, state_size).

    A block is h(t) g(t), and its states are g, then g′ / rate + g.
    """
    parts = []
    for index, summand in enumerate(operator.terms):
        h = summand.basis.evaluate_features(query.locations.points)
        weights = np.zeros((*h.shape, summand.order))
        if term in (None, index):
            slopes = differentiate_features(summand.basis, query.locations.points, query.direction)
            weights[:, :, 0] = slopes - summand.rate * h
            weights[:, :, 1:2] = summand.rate * h[:, :, None]
        parts.append(weights.reshape(len(h), h.shape[1] * summand.order))
    return np.hstack(parts)
