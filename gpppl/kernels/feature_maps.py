"""Finite feature maps φ, and their sums, products and scalings.

With ω ~ N(0, I), f = φ(x)ᵀω is a GP whose kernel is φ(x)ᵀφ(x′).
"""

from abc import ABC, abstractmethod
from math import prod

import numpy as np

from gpppl.kernels.pairs import Pairs
from gpppl.utils.types import Array, ArrayNamespace, Tensor, Value


class FeatureMap(ABC):
    """φ as a design matrix times scales, so that a solver can cache the design matrix."""

    @abstractmethod
    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        """Return the design matrix, of shape (point_count, function_count)."""

    @abstractmethod
    def get_design_parameters(self) -> list[Tensor]:
        """Return the parameters that `build_design` depends on."""

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        """Return a scalar, a factor per function, or a lower-triangular mixing matrix."""
        return 1.0

    @abstractmethod
    def count_functions(self, width: int) -> int:
        """Return the number of functions on inputs with `width` columns."""

    def evaluate_features(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        """Return φ at `points`, with shape (point_count, function_count)."""
        design = self.build_design(points, xp)
        scales = self.compute_scales(xp)
        return design @ scales if np.ndim(scales) == 2 else design * scales

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        return pairs.compute_inner_products(lambda points: self.evaluate_features(points, pairs.xp))


class BasisSum(FeatureMap):
    """A sum of bases, whose functions are concatenated."""

    def __init__(self, parts: list[FeatureMap], width: int) -> None:
        self.parts = parts
        self.width = width

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        return xp.concatenate([part.build_design(points, xp) for part in self.parts], axis=1)

    def get_design_parameters(self) -> list[Tensor]:
        return [value for part in self.parts for value in part.get_design_parameters()]

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        return join_scales(
            [(part.compute_scales(xp), part.count_functions(self.width)) for part in self.parts], xp
        )

    def count_functions(self, width: int) -> int:
        return sum(part.count_functions(width) for part in self.parts)


def join_scales(parts: list[tuple[Value, int]], xp: ArrayNamespace = np) -> Tensor:
    """Join (scales, function_count) pairs into one vector or one block-diagonal matrix."""
    blocks: list[Tensor] = [
        scales if np.ndim(scales) == 2 else scales * np.ones(count) for scales, count in parts
    ]
    if all(block.ndim == 1 for block in blocks):
        return xp.concatenate(blocks)
    from scipy import linalg

    matrices = [block if block.ndim == 2 else xp.diag(block) for block in blocks]
    return (linalg if xp is np else xp.linalg).block_diag(*matrices)


class BasisProduct(BasisSum):
    """A tensor product of bases: one function for each combination of their functions."""

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        result, *others = (part.build_design(points, xp) for part in self.parts)
        for other in others:
            result = (result[:, :, None] * other[:, None, :]).reshape((len(points), -1))
        return result

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        result = np.ones(1)
        for part in self.parts:
            scales = join_scales([(part.compute_scales(xp), part.count_functions(self.width))], xp)
            if result.ndim == scales.ndim == 1:
                result = (result[:, None] * scales[None, :]).ravel()
            else:
                matrices = (x if x.ndim == 2 else xp.diag(x) for x in (result, scales))
                result = (np if xp is np else xp.linalg).kron(*matrices)
        return result

    def count_functions(self, width: int) -> int:
        return prod(part.count_functions(width) for part in self.parts)


class ScaledBasis(FeatureMap):
    """`basis` times the square root of `variance`. None stands for the constant function."""

    def __init__(self, variance: Value, basis: FeatureMap | None) -> None:
        self.variance = variance
        self.basis = basis

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        return self.basis.build_design(points, xp) if self.basis else np.ones((len(points), 1))

    def get_design_parameters(self) -> list[Tensor]:
        return self.basis.get_design_parameters() if self.basis else []

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        return xp.sqrt(self.variance) * (self.basis.compute_scales(xp) if self.basis else 1.0)

    def count_functions(self, width: int) -> int:
        return self.basis.count_functions(width) if self.basis else 1


def contract_design(design: Array, scales: Value, cotangents: Array) -> Array:
    """Return the gradient of Σ `cotangents` · features for a matrix or a vector of scales."""
    if np.ndim(scales) == 2:
        return design.T @ cotangents
    return np.einsum("ij,ij->j", design, cotangents)
