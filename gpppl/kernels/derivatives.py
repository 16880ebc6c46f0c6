"""The derivatives of kernels with respect to one input column: the covariances of ∂f/∂x."""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel, Product, Sum
from gpppl.kernels.approximations import Inducing
from gpppl.kernels.categorical import find_level_columns
from gpppl.kernels.feature_derivatives import (
    Direction,
    differentiate_design,
    differentiate_features,
)
from gpppl.kernels.feature_maps import FeatureMap
from gpppl.kernels.formulas import ExpQuad, Matern12, Matern32, Matern52, Periodic, Radial, RatQuad
from gpppl.kernels.pairs import Grid, Pairs
from gpppl.kernels.vecchia import Vecchia
from gpppl.utils.types import Array, Value

type ColumnKey = int | str
"""An input column, by position or name."""

_RADIAL_TYPES = (ExpQuad, Matern32, Matern52, RatQuad)
"""A subclass may override the formula, so only these exact types have a known derivative."""


class KernelDerivatives(NamedTuple):
    """k(x, x′) and its derivatives in one column. Each is a scalar or has the pairs' layout."""

    value: Value
    left: Value
    """∂k/∂x, which is the covariance of f′(x) with f(x′)."""
    right: Value
    """∂k/∂x′."""
    mixed: Value
    """∂²k/∂x∂x′, which is the covariance of f′(x) with f′(x′)."""


def read_direction(derivative: ColumnKey, inputs: Inputs, kernel: Kernel) -> Direction:
    """Validate a user's `derivative=`. Raise ValueError if `kernel` has none in that column."""
    labels = inputs.labels
    width = len(labels)
    is_position = isinstance(derivative, int | np.integer) and not isinstance(derivative, bool)
    if isinstance(derivative, str) and derivative in labels:
        column = labels.index(derivative)
    elif is_position and -width <= int(derivative) < width:
        column = int(derivative) % width
    else:
        raise ValueError(
            f"derivative must be one of the inputs {labels}, or a position from 0 to {width - 1}, "
            f"not {derivative!r}."
        )
    direction = Direction(column, inputs.values)
    leaves = [leaf for leaf in kernel.iterate_leaves() if _uses_column(leaf, direction)]
    if inputs.get_levels(column) or column in find_level_columns(kernel, width):
        raise ValueError(
            f"f has no derivative with respect to {labels[column]!r}, which is categorical. "
            "Take the difference of gpppl.draw at two levels."
        )
    for leaf in leaves:
        name = type(leaf).__name__
        if isinstance(leaf, Matern12):
            raise ValueError(
                f"f has no derivative with respect to {labels[column]!r}: the functions of {name} "
                "are too rough. Use Matern32, Matern52 or ExpQuad, or choose a smooth term=."
            )
        if leaf.lonlat:
            raise ValueError(
                f"Derivatives with respect to {labels[column]!r} are not available with "
                "lonlat=True. Take the difference of gpppl.draw at two locations."
            )
        is_known = type(leaf) in (*_RADIAL_TYPES, Periodic) or leaf.convert_to_basis(width)
        if not is_known:
            raise ValueError(
                f"The derivative of a {name} kernel with respect to {labels[column]!r} has no "
                "known closed form. Use gpppl's built-in kernels on that input."
            )
    return direction


def _uses_column(kernel: Kernel, direction: Direction) -> bool:
    return any(
        direction.mark_column(leaf.get_active_columns(direction.width)).any()
        for leaf in kernel.iterate_leaves()
        if not leaf.is_constant
    )


def differentiate_kernel(kernel: Kernel, pairs: Pairs, direction: Direction) -> KernelDerivatives:
    """Return the derivatives of a kernel with numeric parameters that `read_direction` accepted."""
    if not _uses_column(kernel, direction):
        return KernelDerivatives(kernel.evaluate_pairs(pairs), 0.0, 0.0, 0.0)
    if isinstance(kernel, Vecchia):
        return differentiate_kernel(kernel.exact, pairs, direction)
    if isinstance(kernel, Sum):
        terms = [differentiate_kernel(part, pairs, direction) for part in kernel.parts]
        return KernelDerivatives(*(sum(entries) for entries in zip(*terms, strict=True)))
    if isinstance(kernel, Product):
        factors = (differentiate_kernel(part, pairs, direction) for part in kernel.parts)
        return reduce(_apply_product_rule, factors)
    if isinstance(kernel, Radial):
        return _differentiate_radial(kernel, pairs, direction)
    if isinstance(kernel, Periodic):
        return _differentiate_periodic(kernel, pairs, direction)
    basis = kernel.convert_to_basis(direction.width)
    assert basis is not None
    return _differentiate_basis(basis, pairs, direction)._replace(
        value=kernel.evaluate_pairs(pairs)
    )


def _apply_product_rule(a: KernelDerivatives, b: KernelDerivatives) -> KernelDerivatives:
    return KernelDerivatives(
        a.value * b.value,
        a.left * b.value + a.value * b.left,
        a.right * b.value + a.value * b.right,
        a.mixed * b.value + a.left * b.right + a.right * b.left + a.value * b.mixed,
    )


def _select_parameter(kernel: Kernel, name: str, direction: Direction) -> float:
    is_column = direction.mark_column(kernel.get_active_columns(direction.width))
    return np.broadcast_to(kernel.get_parameter(name), is_column.shape)[is_column][0]


def _differentiate_radial(kernel: Radial, pairs: Pairs, direction: Direction) -> KernelDerivatives:
    marked_pairs, columns = kernel.prepare_pairs(pairs)
    squares = marked_pairs.scale_squares(columns, 1.0, kernel.ls)
    value, first, second = _differentiate_profile(kernel, squares)
    lengthscale = _select_parameter(kernel, "ls", direction)
    scaled = pairs.compute_differences(direction.column) / lengthscale
    left = 2 / lengthscale * first * scaled
    mixed = -2 / lengthscale**2 * (first + 2 * second * scaled**2)
    return KernelDerivatives(value, left, -left, mixed)


def _differentiate_profile(kernel: Radial, squares: Array) -> tuple[Array, Array, Array]:
    """Return k, and its first two derivatives with respect to r², which is `squares`."""
    if isinstance(kernel, ExpQuad):
        value = np.exp(-squares / 2)
        return value, -value / 2, value / 4
    if isinstance(kernel, RatQuad):
        alpha = kernel.alpha
        base = 1 + squares / (2 * alpha)
        value = base**-alpha
        return value, -value / (2 * base), (alpha + 1) / (4 * alpha) * value / base**2
    if isinstance(kernel, Matern32):
        s = np.sqrt(3 * squares)
        decay = np.exp(-s)
        # The pole at s = 0 is multiplied by a squared difference, which vanishes faster.
        return (1 + s) * decay, -1.5 * decay, 2.25 * decay / np.where(s > 0, s, 1.0)
    s = np.sqrt(5 * squares)
    decay = np.exp(-s)
    return (1 + s + s**2 / 3) * decay, -5 / 6 * (1 + s) * decay, 25 / 12 * decay


def _differentiate_periodic(
    kernel: Periodic, pairs: Pairs, direction: Direction
) -> KernelDerivatives:
    frequency = 2 * np.pi / _select_parameter(kernel, "period", direction)
    concentration = 0.25 / _select_parameter(kernel, "ls", direction) ** 2
    angles = frequency * pairs.compute_differences(direction.column)
    value = kernel.evaluate_pairs(pairs)
    log_slope = -concentration * frequency * np.sin(angles)
    mixed = value * (concentration * frequency**2 * np.cos(angles) - log_slope**2)
    return KernelDerivatives(value, value * log_slope, -value * log_slope, mixed)


def _differentiate_basis(
    basis: FeatureMap, pairs: Pairs, direction: Direction
) -> KernelDerivatives:
    """Return the derivatives of φ(x)ᵀφ(x′), with 0 in place of its value."""
    values = basis.evaluate_features
    slopes = partial(differentiate_features, basis, direction=direction)
    return KernelDerivatives(
        0.0,
        pairs.evaluate_matrix_function(lambda left, right: slopes(left) @ values(right).T),
        pairs.evaluate_matrix_function(lambda left, right: values(left) @ slopes(right).T),
        pairs.compute_inner_products(slopes),
    )


@differentiate_design.register
def _differentiate_inducing(basis: Inducing, points: Array, direction: Direction) -> Array:
    kernel = basis.reference or basis.exact
    pairs = Grid(points, basis.points)
    cross = differentiate_kernel(kernel, pairs, direction).left + np.zeros(pairs.shape)
    root = basis.compute_root(kernel)
    if basis.reference is not None:
        return cho_solve((root, True), cross.T, check_finite=False).T
    return solve_triangular(root, cross.T, lower=True, check_finite=False).T
