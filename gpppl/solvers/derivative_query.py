"""New inputs at which ∂f/∂x is required, and a finite basis's derivatives at them."""

import numpy as np

from gpppl.kernels.approximations import get_exact_kernel, has_residual_variance
from gpppl.kernels.derivatives import differentiate_kernel
from gpppl.kernels.feature_derivatives import Direction, differentiate_features
from gpppl.kernels.pairs import Pairs
from gpppl.solvers.base import Query, TermIndex
from gpppl.solvers.joint import draw_normal, require_joint_memory
from gpppl.solvers.weights import BasisOperator
from gpppl.utils.types import Array, Rng


class DerivativeQuery:
    """It is no `Query`, so that a solver which lacks derivatives can't return f in their place."""

    def __init__(self, locations: Query, direction: Direction) -> None:
        self.locations = locations
        self.direction = direction

    def get_pairs(self, is_joint: bool) -> Pairs:
        """Return each location with every other if `is_joint`, and otherwise with itself."""
        return self.locations.square if is_joint else self.locations.diagonal


def compute_feature_derivatives(
    operator: BasisOperator, query: DerivativeQuery, term: TermIndex, is_joint: bool = False
) -> tuple[Array, Array]:
    """Return the features' derivatives, and the variance or covariance that they don't explain."""
    pairs = query.get_pairs(is_joint)
    features = np.zeros((len(pairs.left), operator.size))
    residual = np.zeros(pairs.shape)
    for part, basis, weight_slice in operator.iterate_terms(term):
        slopes = differentiate_features(basis, pairs.left, query.direction)
        features[:, weight_slice] = slopes
        if has_residual_variance(part):
            residual += differentiate_kernel(get_exact_kernel(part), pairs, query.direction).mixed
            residual -= slopes @ slopes.T if is_joint else np.einsum("ij,ij->i", slopes, slopes)
    return features, residual


def draw_feature_derivatives(
    operator: BasisOperator, query: DerivativeQuery, term: TermIndex, weights: Array, rng: Rng
) -> Array:
    """Draw the derivative jointly, given each row of a finite basis's `weights`."""
    if is_joint := has_residual_variance(operator.kernel):
        require_joint_memory(len(query.locations.points))
    features, residual = compute_feature_derivatives(operator, query, term, is_joint)
    mean = weights @ features.T
    if not (is_joint and residual.any()):
        return mean
    scale = np.einsum("ij,ij->i", features, features) + np.abs(residual.diagonal())
    return draw_normal(mean, residual, scale, rng.standard_normal(mean.shape))
