"""The derivatives of finite feature maps with respect to one input column."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np

from gpppl.kernels.approximations import Harmonics, Hilbert, RandomFourier
from gpppl.kernels.bases import Bumps, Fourier, Polynomials
from gpppl.kernels.feature_maps import BasisProduct, BasisSum, FeatureMap, ScaledBasis
from gpppl.kernels.formulas import LinearBasis
from gpppl.utils.types import Array, BoolArray

_STENCIL_WEIGHTS = {1: 3 / 4, 2: -3 / 20, 3: 1 / 60}
"""The sixth-order central difference, by multiple of the step."""
_RELATIVE_STEP = 2.0**-14
_IMAGINARY_STEP = 2.0**-200


class Direction:
    """The differentiated column, and the step for a function that has no known derivative."""

    def __init__(self, column: int, fitted: Array) -> None:
        self.column = column
        self.width = fitted.shape[1]
        values = fitted[:, column]
        extent = np.ptp(values) or abs(values[0]) or 1.0
        # A power of two is added to an input with the least rounding.
        self.step = _RELATIVE_STEP * 2.0 ** np.round(np.log2(extent))

    def mark_column(self, columns: tuple[int, ...]) -> BoolArray:
        """Return whether each of a kernel's active `columns` is the differentiated one."""
        return np.array(columns) % self.width == self.column

    def shift_points(self, points: Array, offset: complex) -> Array:
        return points + offset * (np.arange(self.width) == self.column)

    def compute_difference(self, function: Callable[[Array], Array], points: Array) -> Array:
        """Differentiate a user's deterministic, row-wise function, to about 1e-11 of its scale."""
        terms = (
            weight * function(self.shift_points(points, multiple * self.step))
            - weight * function(self.shift_points(points, -multiple * self.step))
            for multiple, weight in _STENCIL_WEIGHTS.items()
        )
        return np.asarray(sum(terms)) / self.step


def differentiate_features(basis: FeatureMap, points: Array, direction: Direction) -> Array:
    """Return ∂φ/∂x at `points`, with shape (point_count, function_count)."""
    design = differentiate_design(basis, points, direction)
    scales = basis.compute_scales()
    return design @ scales if np.ndim(scales) == 2 else design * scales


@singledispatch
def differentiate_design(basis: FeatureMap, points: Array, direction: Direction) -> Array:
    """Return the derivative of `basis.build_design`. For a user's function it is a difference."""
    return direction.compute_difference(basis.build_design, points)


@differentiate_design.register
def _differentiate_analytic_design(
    basis: LinearBasis | Polynomials | RandomFourier, points: Array, direction: Direction
) -> Array:
    """The complex step subtracts nothing, and so is exact to rounding."""
    step = _IMAGINARY_STEP * direction.step
    return np.imag(basis.build_design(direction.shift_points(points, 1j * step))) / step


@differentiate_design.register
def _differentiate_scaled(basis: ScaledBasis, points: Array, direction: Direction) -> Array:
    if basis.basis is None:
        return np.zeros((len(points), 1))
    return differentiate_design(basis.basis, points, direction)


@differentiate_design.register
def _differentiate_sum(basis: BasisSum, points: Array, direction: Direction) -> Array:
    return np.hstack([differentiate_design(part, points, direction) for part in basis.parts])


@differentiate_design.register
def _differentiate_product(basis: BasisProduct, points: Array, direction: Direction) -> Array:
    return _differentiate_tensor_product(
        [part.build_design(points) for part in basis.parts],
        [differentiate_design(part, points, direction) for part in basis.parts],
    )


def _differentiate_tensor_product(factors: list[Array], derivatives: list[Array]) -> Array:
    def multiply_rows(left: Array, right: Array) -> Array:
        size = left.shape[1] * right.shape[1]
        return (left[:, :, None] * right[:, None, :]).reshape(len(left), size)

    product = factors[0]
    result = derivatives[0]
    for factor, derivative in zip(factors[1:], derivatives[1:], strict=True):
        result = multiply_rows(result, factor) + multiply_rows(product, derivative)
        product = multiply_rows(product, factor)
    return result


@differentiate_design.register
def _differentiate_bumps(basis: Bumps, points: Array, direction: Direction) -> Array:
    weights = direction.mark_column(basis.get_active_columns(direction.width)) / basis.width**2
    offsets = (basis.select_inputs(points) @ weights)[:, None] - basis.centers @ weights
    return -2 * offsets * basis.build_design(points)


@differentiate_design.register
def _differentiate_harmonics(
    basis: Fourier | Harmonics, points: Array, direction: Direction
) -> Array:
    (leaf,) = basis.iterate_leaves()
    is_active = direction.mark_column(leaf.get_active_columns(direction.width))
    period = leaf.get_parameter("period")
    frequencies = is_active * 2 * np.pi * np.arange(1, basis.harmonics + 1) / period
    design = basis.build_design(points)
    start = design.shape[1] - 2 * basis.harmonics
    constant, cosines, sines = np.split(design, [start, start + basis.harmonics], axis=1)
    return np.hstack([0 * constant, -frequencies * sines, frequencies * cosines])


@differentiate_design.register
def _differentiate_hilbert(basis: Hilbert, points: Array, direction: Direction) -> Array:
    basis.build_design(points)  # This rejects points outside the domain.
    is_active = direction.mark_column(basis.exact.get_active_columns(direction.width))
    offsets = basis.exact.select_inputs(points) - basis.centre + basis.half_width
    sines = []
    derivatives = []
    for index, count in enumerate(basis.m):
        frequencies = np.arange(1, count + 1) * np.pi / 2 / basis.half_width[index]
        angles = np.outer(offsets[:, index], frequencies)
        sines.append(np.sin(angles))
        derivatives.append(is_active[index] * frequencies * np.cos(angles))
    return _differentiate_tensor_product(sines, derivatives)
