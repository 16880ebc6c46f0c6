"""The summands of a kernel that have coefficients: linear terms, group effects and group slopes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpppl.inputs.frames import Inputs
from gpppl.inputs.levels import format_label
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import get_exact_kernel
from gpppl.kernels.categorical import Coregion, Indicator
from gpppl.kernels.formulas import Linear, LinearBasis
from gpppl.utils.types import Array, BoolArray, IntArray, Rng


def find_factor[K: Kernel](term: Kernel, kind: type[K]) -> K | None:
    """Return the factor of `term` that has exactly this class, if there is one."""
    return next((x for x in term.get_factors() if isinstance(x, kind) and type(x) is kind), None)


def has_coefficients(term: Kernel) -> bool:
    """Return whether `term` is a multiple of `Linear`, of a kernel of levels, or of one of each."""
    kinds = [type(x) for x in get_exact_kernel(term).get_factors() if not x.is_constant]
    linear_count = kinds.count(Linear)
    group_count = kinds.count(Indicator) + kinds.count(Coregion)
    return max(linear_count, group_count) == 1 and linear_count + group_count == len(kinds)


class Membership(NamedTuple):
    """The group of each point."""

    groups: IntArray
    is_member: BoolArray
    """False for an inducing point whose level was not fitted."""
    matrix: csr_array
    """Zeros and ones, of shape (group, point)."""


class EffectLayout:
    """The axes (group, feature) of one term's coefficients. An absent factor's has length 1."""

    def __init__(self, term: Kernel, inputs: Inputs, points: Array) -> None:
        self.inputs = inputs
        self.linear = find_factor(term, Linear)
        coregion = find_factor(term, Coregion)
        self.grouping = find_factor(term, Indicator) or coregion
        self.group_keys = np.zeros((1, 0))
        """The values of the grouping columns, with a row per group."""
        if coregion:
            self.group_keys = coregion.codes[:, None]
        elif self.grouping:
            self.group_keys = np.unique(self.grouping.select_inputs(points), axis=0)

    @property
    def suffix(self) -> str:
        """The last word of the variable's name."""
        return "coefficient" if self.grouping is None else "slope" if self.linear else "effect"

    def build_membership(self, points: Array) -> Membership:
        """Return the group of each of `points`."""
        groups = np.zeros(len(points), dtype=int)
        if self.grouping:
            indices = {tuple(key): index for index, key in enumerate(self.group_keys.tolist())}
            keys = map(tuple, self.grouping.select_inputs(points).tolist())
            groups = np.array([indices.get(key, -1) for key in keys])
        rows = np.flatnonzero(groups >= 0)
        shape = len(self.group_keys), len(points)
        matrix = csr_array((np.ones(len(rows)), (groups[rows], rows)), shape)
        return Membership(groups, groups >= 0, matrix)

    def list_coordinates(self) -> dict[str, Sequence[Hashable]]:
        """Return the labels of the axes that the term has, by the last word of their names."""
        inputs = self.inputs
        width = inputs.values.shape[1]
        coordinates: dict[str, Sequence[Hashable]] = {}
        if self.grouping:
            columns = zip(self.grouping.get_level_columns(width), self.group_keys.T, strict=True)
            labels = [inputs.decode_labels(column, values) for column, values in columns]
            is_plain = len(labels) == 1 and all(type(label) is int for label in labels[0])
            joined = [":".join(map(format_label, key)) for key in zip(*labels, strict=True)]
            coordinates["level"] = list(labels[0]) if is_plain else joined
        if self.linear:
            names = []
            for column in self.linear.get_active_columns(width):
                name = inputs.labels[column]
                levels = inputs.get_levels(column) if inputs.count_levels(column) else None
                names += [f"{name}={format_label(level)}" for level in levels or ()] or [name]
            coordinates["input"] = names
        return coordinates

    def convert_to_effects(self, coefficients: Array) -> Array:
        """Replace the coefficients of `LinearBasis`'s contrasts by each level's effect."""
        effects = coefficients.copy()
        start = 0
        for count in self.linear.level_counts if self.linear else ():
            if count:
                block = effects[..., start : start + count]
                block[...] = (block - block.mean(axis=-1, keepdims=True)) / np.sqrt(2)
            start += max(count, 1)
        return effects


@dataclass
class EffectPrior:
    """A term at some points, as a linear map of standard normal weights (draw, group, feature)."""

    membership: Membership
    design: Array
    """Shape (point, feature)."""
    scales: Array | float
    """The prior sd of each feature's coefficient."""
    group_root: Array | None
    """A square root of the covariance between groups; None for the identity."""

    @classmethod
    def from_term(cls, term: Kernel, points: Array, membership: Membership) -> EffectPrior:
        """Read a term that has numeric parameters and no approximation."""
        variance = prod(x.get_parameter("c") for x in term.get_factors() if x.is_constant)
        design = np.ones((len(points), 1))
        scales = np.sqrt(variance)
        if linear := find_factor(term, Linear):
            basis = LinearBasis(linear)
            design = basis.build_design(points)
            scales = scales * basis.compute_scales()
        root = None
        if coregion := find_factor(term, Coregion):
            eigenvalues, vectors = np.linalg.eigh(coregion.compute_level_covariance())
            root = vectors * np.sqrt(np.maximum(eigenvalues, 0.0))
        return cls(membership, design, scales, root)

    @property
    def shape(self) -> tuple[int, int]:
        """The counts of groups and of features."""
        return self.membership.matrix.shape[0], self.design.shape[1]

    def draw_weights(self, count: int, rng: Rng) -> Array:
        """Draw from the weights' prior."""
        return rng.standard_normal((count, *self.shape))

    def compute_coefficients(self, weights: Array) -> Array:
        """Return the coefficients of the design's columns, in the shape of `weights`."""
        return (weights if self.group_root is None else self.group_root @ weights) * self.scales

    def compute_values(self, weights: Array) -> Array:
        """Return the term's values, of shape (draw, point)."""
        coefficients = self.compute_coefficients(weights)
        if self.shape[0] == 1 and self.membership.is_member.all():
            return coefficients[:, 0] @ self.design.T
        values = np.einsum("dpf,pf->dp", coefficients[:, self.membership.groups], self.design)
        return values * self.membership.is_member

    def multiply_transpose(self, vectors: Array) -> Array:
        """Apply the transpose of `compute_values`."""
        matrix = self.membership.matrix
        sums = np.array([matrix @ (x[:, None] * self.design) for x in vectors]) * self.scales
        return sums if self.group_root is None else self.group_root.T @ sums
