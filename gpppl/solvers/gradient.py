"""The gradient of a factorization's log evidence with respect to its kernels' parameters.

For A = K + S and α = A⁻¹ values, the derivative with respect to K is (ααᵀ − A⁻¹) / 2.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from gpppl.solvers import lapack
from gpppl.solvers.base import EvidenceCotangents, Factorization
from gpppl.solvers.unique_inputs import SiteIndex
from gpppl.utils.types import Array


class _BlockCotangents(EvidenceCotangents):
    """The derivatives for one block, whose points `index` maps to the sites."""

    def __init__(self, gradient: EvidenceGradient, index: SiteIndex) -> None:
        self.gradient = gradient
        self.index = index

    def differentiate_covariance(self) -> Array:
        lower = self.gradient.covariance_cotangents
        if self.index.is_identity:
            return lower
        square = lapack.mirror_lower_triangle(lower)
        return self.index.sum_by_point(self.index.sum_by_point(square).T).T

    def differentiate_features(self, features: Array) -> Array:
        factorization = self.gradient.factorization
        alpha = factorization.alpha
        columns = features[self.index.point_indices].T
        cotangents = np.outer(columns @ alpha, alpha) - factorization.solve(columns)
        return (cotangents if self.index.is_identity else self.index.sum_by_point(cotangents)).T


class EvidenceGradient:
    """The derivatives of `factorization.log_evidence`. `indexes` has an entry for each block."""

    def __init__(self, factorization: Factorization, indexes: Sequence[SiteIndex]) -> None:
        self.factorization = factorization
        self.indexes = indexes
        self._inverse_diagonal: Array | None = None

    @cached_property
    def covariance_cotangents(self) -> Array:
        """The derivative with respect to K at the sites, in the lower triangle."""
        inverse = self.factorization.compute_inverse()
        self._inverse_diagonal = inverse.diagonal().copy()
        return lapack.update_symmetric(inverse, -0.5, self.factorization.alpha[None], 0.5)

    @property
    def inverse_diagonal(self) -> Array:
        """The diagonal of A⁻¹. It is free after `differentiate_kernels`, if any block is dense."""
        if self._inverse_diagonal is None:
            self._inverse_diagonal = self.factorization.compute_inverse_diagonal()
        return self._inverse_diagonal

    def differentiate_kernels(self, is_required: Iterator[bool]) -> list[Array]:
        """Return the gradient for each required parameter, out of those of all the blocks."""
        if summand_cotangents := self.factorization.list_summand_cotangents():
            self._inverse_diagonal = self.factorization.inverse_diagonal
            cotangents = iter(summand_cotangents)
            parts = self.factorization.operator.parts
            return [
                x for part in parts for x in part.differentiate_summands(cotangents, is_required)
            ]
        return [
            gradient
            for part, index in zip(self.factorization.operator.parts, self.indexes, strict=True)
            for gradient in part.differentiate_evidence(_BlockCotangents(self, index), is_required)
        ]
