"""The nearest-neighbor approximation of a kernel, and the distance by which it finds neighbors."""

from typing import ClassVar, Self

import numpy as np

from gpppl.inputs.frames import Inputs, read_inputs
from gpppl.kernels.algebra import Kernel, Product, require_kernel
from gpppl.kernels.alignment import match_columns
from gpppl.kernels.approximations import (
    ApproximateKernel,
    find_approximations,
    replace_approximations,
)
from gpppl.kernels.feature_maps import FeatureMap
from gpppl.kernels.pairs import ColumnIndices, Pairs
from gpppl.kernels.parameters import ParameterRole, get_static_shape, is_symbolic
from gpppl.kernels.sphere import convert_to_space, measure_spread
from gpppl.utils.types import Array, TableLike, Tensor, Value
from gpppl.utils.validation import read_count

MAX_NEIGHBORS = 500
"""A factorization costs the cube of the neighbor count, for each point."""
_LEVEL_FREQUENCIES = np.pi * np.array([3 - 5**0.5, 2 * 2**0.5 - 2])
"""They put level codes on a torus, where any two are about a unit apart."""
_MIN_RELATIVE_WEIGHT = 1e-4
"""A column with less of the largest weighted spread is ignored in the search for neighbors."""


class Vecchia(ApproximateKernel):
    """The GP in which each point depends on its nearest predecessors only, at a linear cost.

    Finite terms, such as `Linear`, are kept exact. All other terms of a sum that contains a
    `Vecchia` share its approximation. Calling it gives the matrix of `kernel` itself.

    Parameters
    ----------
    kernel : Kernel
        The kernel to approximate, which may be a sum or a product.
    X : array_like or DataFrame
        The inputs, whose spread scales the columns that have no fixed lengthscale.
    neighbors : int, default 20
        The size of each conditioning set. A prediction uses three to six times as many.
    reference : Kernel, optional
        The same kernel with typical fixed parameters, whose lengthscales then scale the columns.

    Examples
    --------
    >>> X = np.linspace(0, 1, 50)
    >>> kernel = gpppl.Vecchia(gpppl.Matern12(ls=1), X, neighbors=5)
    >>> gpppl.condition(kernel, X, X, sigma=0.01).mean([0.5]).round(2).tolist()
    [0.5]
    """

    saved_key = "vecchia"
    saved_fields: ClassVar = {
        "kernel": "exact",
        "neighbor_count": "neighbors",
        "column_weights": "column_weights",
        "column_names": "column_names",
    }
    column_weights: Array
    """Neighbors are nearest in the inputs times these. They do not change with the parameters."""
    has_reference = True
    """If False, a ready-made model may replace `column_weights` by those of a pilot fit."""

    def __init__(
        self,
        kernel: Kernel,
        X: TableLike | Inputs,
        neighbors: int = 20,
        *,
        reference: Kernel | None = None,
    ) -> None:
        inputs = read_inputs(X)
        self.exact = remove_vecchia(require_kernel(kernel)).align_to(inputs)
        self.neighbors = read_count(neighbors, "neighbors")
        if min(self.neighbors, len(inputs.values) - 1) > MAX_NEIGHBORS:
            raise ValueError(f"neighbors={neighbors:,} exceeds the limit of {MAX_NEIGHBORS}.")
        if reference is not None and require_kernel(reference).is_symbolic:
            raise ValueError("Vecchia's reference must have fixed numbers for its parameters.")
        typical = self.exact if reference is None else reference.prepare_for(inputs)
        self.column_weights = compute_column_weights(typical, inputs.values)
        self.column_names = inputs.column_names
        self.has_reference = reference is not None

    def align_to(self, inputs: Inputs) -> Kernel:
        self._require_width(inputs.values.shape[1])
        aligned = self.replace(exact=self.exact.align_to(inputs))
        if (indices := match_columns(self.column_names, inputs, "Vecchia")) is None:
            return aligned
        weights = self.column_weights[np.argsort(indices)]
        return aligned.replace(column_weights=weights, column_names=inputs.column_names)

    def check_input_count(self, width: int) -> None:
        self._require_width(width)
        super().check_input_count(width)

    def _require_width(self, width: int) -> None:
        if width != (expected := len(self.column_weights)):
            raise ValueError(f"Vecchia was built for {expected} column(s), but X has {width}.")

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        return self.exact.evaluate_pairs(pairs)

    def compute_rounding_scale(self, pairs: Pairs) -> Value:
        return self.exact.compute_rounding_scale(pairs)

    def convert_to_basis(self, width: int) -> FeatureMap | None:
        return self.exact.convert_to_basis(width)

    def get_summands(self) -> list[Kernel]:
        return [self.replace(exact=term) for term in self.exact.get_summands()]

    def describe_size(self) -> str:
        return f"Vecchia with neighbors={self.neighbors}"

    def __mul__(self, other: Kernel | Value) -> Self:
        return self.replace(exact=remove_vecchia(Product.from_operands(self, other)))

    def __rmul__(self, other: Kernel | Value) -> Self:
        return self.replace(exact=remove_vecchia(Product.from_operands(other, self)))

    def __repr__(self) -> str:
        return f"Vecchia({self.exact!r}, neighbors={self.neighbors})"


def find_vecchia(kernel: Kernel) -> Vecchia | None:
    """Return the `Vecchia` in `kernel` that has the most neighbors, or None if it has none."""
    parts = [part for part in find_approximations(kernel) if isinstance(part, Vecchia)]
    return max(parts, key=lambda part: part.neighbors, default=None)


def remove_vecchia(kernel: Kernel) -> Kernel:
    """Replace each `Vecchia` by its exact kernel, and keep other approximations."""
    return replace_approximations(kernel, lambda x: x.exact if isinstance(x, Vecchia) else x)


def update_vecchia(kernel: Kernel, **changes: object) -> Kernel:
    """Return `kernel` with these attributes changed in each `Vecchia`."""
    return replace_approximations(
        kernel, lambda x: x.replace(**changes) if isinstance(x, Vecchia) else x
    )


def _is_number(value: object) -> bool:
    return value is not None and not is_symbolic(value)


def _find_level_columns(kernel: Kernel, width: int) -> list[int]:
    leaves = kernel.iterate_leaves()
    return sorted({column for leaf in leaves for column in leaf.get_level_columns(width)})


def _find_sphere_columns(kernel: Kernel, width: int) -> list[ColumnIndices]:
    """Return each distinct pair of a longitude's and a latitude's column."""
    pairs = (leaf.get_active_columns(width) for leaf in kernel.iterate_leaves() if leaf.lonlat)
    return sorted({tuple(column % width for column in pair) for pair in pairs})


def _measure_columns(kernel: Kernel, points: Array) -> Array:
    """Return each column's sd: 1 for levels, and in kilometres for a longitude or latitude."""
    sds = points.std(axis=0)
    sds[_find_level_columns(kernel, points.shape[1])] = 1.0
    for pair in _find_sphere_columns(kernel, points.shape[1]):
        sds[list(pair)] = measure_spread(points[:, pair])
    return sds


def compute_standard_weights(kernel: Kernel, points: Array) -> Array:
    """Return the inverse sd of each column that `kernel` uses, and 0 for the others."""
    is_used = np.zeros(points.shape[1], bool)
    for leaf in kernel.iterate_leaves():
        is_used[list(leaf.get_active_columns(len(is_used)))] |= not leaf.is_constant
    sds = _measure_columns(kernel, points)
    return np.divide(1.0, sds, out=np.zeros(len(sds)), where=is_used & (sds > 0))


def compute_column_weights(kernel: Kernel, points: Array) -> Array:
    """Return each column's inverse lengthscale, as a root mean square over the kernel's terms."""
    width = points.shape[1]
    sds = _measure_columns(kernel, points)
    sphere_columns = np.ravel(_find_sphere_columns(kernel, width))
    squares = np.zeros(width)
    for term in kernel.get_summands():
        if all(x.convert_to_basis(width) for x in term.get_factors()):
            continue
        leaves = list(term.iterate_leaves())
        factors = [leaf.get_parameter("c") for leaf in leaves if leaf.is_constant]
        variance = np.prod([factor for factor in factors if _is_number(factor)]) + 1e-200
        for leaf in leaves:
            columns = list(leaf.get_active_columns(width))
            if not leaf.is_constant:
                # A longitude and latitude are weighted in kilometres, or not at all.
                is_used = np.isin(columns, sphere_columns, invert=True) | leaf.lonlat
                scales = _get_typical_scales(leaf, sds[columns])
                squares[columns] += is_used * variance / scales**2
    weights = np.sqrt(squares)
    return np.where(weights * sds > _MIN_RELATIVE_WEIGHT * np.max(weights * sds), weights, 0.0)


def _get_typical_scales(leaf: Kernel, sds: Array) -> Array:
    """Return the leaf's fixed lengthscales, or else estimates from its columns' `sds`."""
    sds = np.where(sds > 0, sds, 1.0)
    if leaf.parameter_roles.get("ls") is not ParameterRole.LENGTHSCALE:
        return sds
    ls = leaf.get_parameter("ls")
    if ls is None:
        return sds
    if _is_number(ls) and np.size(ls) in (1, len(sds)):
        return np.broadcast_to(ls, len(sds))
    return np.full(len(sds), sds.max()) if get_static_shape(ls) in ((), (1,)) else sds


def compute_coordinates(kernel: Kernel, column_weights: Array, points: Array) -> Array:
    """Return the coordinates in which the nearest points are a point's neighbors."""
    level_columns = _find_level_columns(kernel, points.shape[1])
    weights = column_weights.copy()
    parts = []
    for pair in _find_sphere_columns(kernel, points.shape[1]):
        parts.append(column_weights[pair[0]] * convert_to_space(points[:, pair]))
        weights[list(pair)] = 0.0
    for column in np.flatnonzero(weights):
        values = points[:, column, None]
        if column in level_columns:
            angles = values * _LEVEL_FREQUENCIES
            values = np.hstack([np.cos(angles), np.sin(angles)]) / 2
        parts.append(column_weights[column] * values)
    return np.hstack(parts) if parts else np.zeros((len(points), 1))
