"""Derivatives under the Vecchia approximation: the same local regressions, for ∂f/∂x."""

from copy import copy

import numpy as np

from gpppl.kernels.algebra import NUGGET, Sum
from gpppl.kernels.derivatives import differentiate_kernel
from gpppl.kernels.feature_derivatives import Direction
from gpppl.kernels.pairs import Grid
from gpppl.solvers.base import Query, TermIndex
from gpppl.solvers.derivative_query import (
    DerivativeQuery,
    compute_feature_derivatives,
    draw_feature_derivatives,
)
from gpppl.solvers.vecchia import SplitPrior
from gpppl.solvers.vecchia_latent import LatentFactorization, LatentOperator
from gpppl.solvers.vecchia_response import ResponseFactorization, ResponseOperator
from gpppl.utils.types import Array, IntArray, Rng

VecchiaOperator = ResponseOperator | LatentOperator
VecchiaFactorization = ResponseFactorization | LatentFactorization


def differentiate_predictions[T: VecchiaOperator | VecchiaFactorization](
    predictor: T, direction: Direction
) -> T:
    """Return a copy whose predictions at new inputs are those of the derivative."""
    result = copy(predictor)
    if isinstance(result, LatentFactorization):
        result._field = differentiate_predictions(result._field, direction)
    else:
        result.prior = _DerivativePrior(result.prior, direction)
    return result


class _DerivativePrior(SplitPrior):
    """A prior that has f at the fitted points, and its derivative at new ones."""

    def __init__(self, prior: SplitPrior, direction: Direction) -> None:
        vars(self).update(vars(prior))
        self._original = prior
        self._direction = direction

    def list_finite_terms(self, term: TermIndex) -> list[TermIndex]:
        """Return none, since the inherited methods would use their values."""
        return []

    def compute_features(self, query: Query, term: TermIndex) -> tuple[Array, Array]:
        features, residual = super().compute_features(query, term)
        for index in self._original.list_finite_terms(term):
            assert self.basis is not None
            derivative_query = DerivativeQuery(query, self._direction)
            slopes, term_residual = compute_feature_derivatives(self.basis, derivative_query, index)
            features += slopes
            residual += term_residual
        return features, residual

    def draw_given_weights(
        self,
        query: Query,
        field_values: Array,
        noise: Array | float,
        weights: Array,
        term: TermIndex,
        rng: Rng,
    ) -> Array:
        values = super().draw_given_weights(query, field_values, noise, weights, term, rng)
        for index in self._original.list_finite_terms(term):
            assert self.basis is not None
            derivative_query = DerivativeQuery(query, self._direction)
            values += draw_feature_derivatives(self.basis, derivative_query, index, weights, rng)
        return values

    def regress_field(
        self, query: Query, noise: Array | float, term: TermIndex, is_joint: bool = False
    ) -> tuple[IntArray, Array, Array]:
        members = self.solver.find_query_members(query, is_joint)
        coefficients = np.zeros((len(members), members.shape[1] - 1))
        variances = np.zeros(len(members))
        selected = [kernel for owner, kernel in self.field_terms if term in (None, owner)]
        if not selected:
            return members, coefficients, variances
        kernel = Sum.from_operands(*selected)
        count = len(self.points)
        diagonal = noise + self.nugget + np.zeros(count)
        for row, indices in enumerate(members):
            old = indices[(indices >= 0) & (indices < count)]
            new_points = query.points[indices[indices >= count] - count]
            pairs = Grid(new_points, np.vstack([self.points[old], new_points]))
            slopes = differentiate_kernel(kernel, pairs, self._direction)
            cross = (slopes.left + np.zeros(pairs.shape))[:, : len(old)]
            own = (slopes.mixed + np.zeros(pairs.shape))[:, len(old) :]
            own[np.diag_indices(len(own))] *= 1 + NUGGET * is_joint
            values = self.field.evaluate_pairs(Grid(self.points[old], self.points[old]))
            covariance = np.block([[values + np.diag(diagonal[old]), cross.T], [cross, own]])
            if covariance[-1, -1] > 0:
                solved = np.linalg.solve(covariance[:-1, :-1], covariance[-1, :-1])
                coefficients[row, indices[:-1] >= 0] = solved
                variances[row] = max(covariance[-1, -1] - solved @ covariance[-1, :-1], 0.0)
        return members, coefficients, variances
