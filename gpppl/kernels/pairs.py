"""The pairs of points at which a kernel is evaluated.

A kernel is an elementwise function of a pair's geometry. The classes here supply that geometry
in one layout each, and cache the part that does not depend on the hyperparameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from copy import copy
from functools import cached_property
from importlib import import_module
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from gpppl.utils.types import (
    Array,
    ArrayNamespace,
    BoolArray,
    IntArray,
    Tensor,
    Value,
)

type ColumnIndices = tuple[int, ...]


MIN_SCALE = 1e-120
MAX_SCALE = 1e120
"""The lengthscales whose squares are far from underflow and overflow."""
_MAX_SCALED_DISTANCE = 1e150
_MIN_COMPILED_PAIRS = 2**14
"""With fewer pairs, a whole fit saves less time than loading the compiled loops takes."""


class DecayProfile(NamedTuple):
    """A correlation as a function of a weighted square q.

    It is exp(−q), or with `takes_root`, (1 + linear · s + quadratic · s²) exp(−s) for s = √q.
    `linear` is 0 or 1.
    """

    takes_root: bool
    linear: float = 0.0
    quadratic: float = 0.0


def is_extreme_scale(scale: object) -> bool:
    """Whether any numeric lengthscale is outside [MIN_SCALE, MAX_SCALE]."""
    if isinstance(scale, float):
        return scale < MIN_SCALE or scale > MAX_SCALE
    if not isinstance(scale, np.ndarray):
        return False
    values = scale.ravel().tolist()
    return min(values) < MIN_SCALE or max(values) > MAX_SCALE


def get_array_namespace(is_symbolic: bool) -> ArrayNamespace:
    """Return `pytensor.tensor` if `is_symbolic`, and otherwise `numpy`."""
    return import_module("pytensor.tensor") if is_symbolic else np


class Pairs(ABC):
    """Pairs of rows from `left` and `right`, each of shape (point_count, width)."""

    xp: ArrayNamespace = np
    supports_loops = True
    """Whether the layout is one of those in `pair_loops`."""
    level_columns: ColumnIndices = ()
    """The columns in which any two different values are at distance 1."""

    def __init__(self, left: Array, right: Array) -> None:
        self.left = left
        self.right = right
        self._cache: dict[Hashable, tuple[float | None, Any]] = {}
        self._views: dict[ColumnIndices, Self] = {}

    @property
    def width(self) -> int:
        return self.left.shape[1]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of an array with a value for each pair."""

    @abstractmethod
    def compute_differences(self, column: int) -> Tensor:
        """X − x′ in one input. Subtracting first keeps inputs far from zero accurate."""

    @abstractmethod
    def compute_inner_products(self, features: Callable[[Array], Tensor]) -> Tensor:
        """φ(x)ᵀφ(x′)."""

    @abstractmethod
    def evaluate_matrix_function(self, compute_matrix: Callable[[Array, Array], Tensor]) -> Tensor:
        """The values of a function that gives the whole matrix between two sets of points."""

    def map_points(self, transform: Callable[[Array], Array]) -> Self:
        """The same layout on transformed points."""
        pairs = copy(self)
        Pairs.__init__(pairs, transform(self.left), transform(self.right))
        return pairs

    def mark_level_columns(self, columns: ColumnIndices) -> Self:
        """The same pairs, with these nonnegative `level_columns`."""
        if columns == self.level_columns:
            return self
        if columns not in self._views:
            view = copy(self)
            Pairs.__init__(view, self.left, self.right)
            view.level_columns = columns
            self._views[columns] = view
        return self._views[columns]

    def compute_distances(self, column: int) -> Tensor:
        """X − x′ in a numeric input. In one of `level_columns`, 1 where they differ, or else 0."""
        differences = self.compute_differences(column)
        if column % self.width not in self.level_columns:
            return differences
        return (abs(differences) > 0).astype("float64")

    def compute_equality(self, columns: ColumnIndices) -> Tensor:
        """1 where a pair is equal in all of `columns`, or else 0."""

        def compare_columns() -> Tensor:
            distances: Tensor = sum(abs(self.compute_differences(c)) for c in columns)
            return (distances <= 0).astype("float64")

        return self.get_or_compute(("equality", columns), compare_columns)

    def compute_weighted_squares(self, columns: ColumnIndices, weights: Tensor) -> Tensor:
        """Σ weight · (x − x′)², with one weight or one per column."""
        if np.size(weights) > 1:
            return self._sum_column_squares(columns, weights)
        return weights * self.get_or_compute(
            columns, lambda: sum(self.compute_distances(c) ** 2 for c in columns)
        )

    def scale_squares(self, columns: ColumnIndices, factor: Value, ls: Tensor) -> Tensor:
        """Factor · Σ ((x − x′) / ls)², with one lengthscale or one per column."""
        if not is_extreme_scale(ls):
            return self.compute_weighted_squares(columns, factor / ls**2)
        scales = np.broadcast_to(ls, len(columns))
        with np.errstate(over="ignore"):
            distances = (
                abs(self.compute_distances(c)) / scale
                for c, scale in zip(columns, scales, strict=True)
            )
            return factor * sum(
                self.xp.minimum(distance, _MAX_SCALED_DISTANCE) ** 2 for distance in distances
            )

    def evaluate_profile(
        self, columns: ColumnIndices, factor: float, ls: Tensor, profile: DecayProfile
    ) -> Tensor:
        """`profile` at `scale_squares`."""
        if (layout := self._get_loop_layout(columns, ls)) is not None:
            from gpppl.kernels.pair_loops import fill_profile

            values = np.empty(self.shape)
            weights = np.full(len(columns), factor / ls**2)
            fill_profile(*layout, weights, tuple(profile), values.reshape(-1))
            return values
        if not profile.takes_root:
            return self.xp.exp(self.scale_squares(columns, -factor, ls))
        s = self.compute_sqrt(self.scale_squares(columns, factor, ls))
        decay = self.xp.exp(-s)
        if profile.quadratic:
            return decay * ((s * profile.quadratic + profile.linear) * s + 1.0)
        return decay * (1.0 + s) if profile.linear else decay

    def differentiate_profile(
        self,
        columns: ColumnIndices,
        factor: float,
        ls: Array,
        profile: DecayProfile,
        cotangents: Array,
    ) -> Array:
        """The gradient of Σ `cotangents` · `evaluate_profile`, for each column's lengthscale."""
        from gpppl.kernels.pair_loops import differentiate_profile

        ls = np.clip(ls, MIN_SCALE, MAX_SCALE)
        weights = np.full(len(columns), factor / ls**2)
        layout = self._build_loop_layout(columns)
        gradient = differentiate_profile(*layout, weights, tuple(profile), cotangents.ravel())
        return -2 * weights / ls * gradient

    def sum_column_squares(self, columns: ColumnIndices, cotangents: Array) -> Array:
        """Σ `cotangents` · (x − x′)² over the pairs, for each column."""
        return np.array([np.vdot(cotangents, self.compute_distances(c) ** 2) for c in columns])

    def _get_loop_layout(
        self, columns: ColumnIndices, ls: Tensor
    ) -> tuple[Array, Array, BoolArray, bool] | None:
        """The first arguments of the compiled loops, or None where NumPy is used."""
        if not self.supports_loops or prod(self.shape) < _MIN_COMPILED_PAIRS:
            return None
        return None if is_extreme_scale(ls) else self._build_loop_layout(columns)

    def _build_loop_layout(self, columns: ColumnIndices) -> tuple[Array, Array, BoolArray, bool]:
        left, right = (
            np.array(x.T[list(columns)], float, order="C") for x in (self.left, self.right)
        )
        is_level = np.array([c % self.width in self.level_columns for c in columns])
        return left, right, is_level, len(self.shape) == 1

    def compute_squared_sine(self, column: int, period: Tensor) -> Tensor:
        """sin²(π (x − x′) / period)."""
        return self.get_or_compute(
            column, lambda: self._evaluate_squared_sine(column, period), float(period)
        )

    def compute_sqrt(self, squares: Tensor) -> Tensor:
        return np.sqrt(squares)

    def _evaluate_squared_sine(self, column: int, period: Tensor) -> Tensor:
        return self.xp.sin(self.compute_differences(column) * (np.pi / period)) ** 2

    def _sum_column_squares(self, columns: ColumnIndices, weights: Tensor) -> Tensor:
        stack = self.get_or_compute(
            ("stacked", columns),
            lambda: np.stack([self.compute_distances(c) ** 2 for c in columns]),
        )
        return weights @ stack

    def get_or_compute[T](
        self, key: Hashable, compute: Callable[[], T], version: float | None = None
    ) -> T:
        """Cache geometry by `key`. A new `version` replaces the entry."""
        entry = self._cache.get(key)
        if entry is None or entry[0] != version:
            entry = self._cache[key] = version, compute()
        return entry[1]


class Grid(Pairs):
    """Every left point with every right point, as a matrix."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.left), len(self.right)

    def compute_differences(self, column: int) -> Tensor:
        return self.left[:, column, None] - self.right[None, :, column]

    def compute_inner_products(self, features: Callable[[Array], Tensor]) -> Tensor:
        left = features(self.left)
        return left @ (left if self.right is self.left else features(self.right)).T

    def evaluate_matrix_function(self, compute_matrix: Callable[[Array, Array], Tensor]) -> Tensor:
        return compute_matrix(self.left, self.right)

    def _sum_column_squares(self, columns: ColumnIndices, weights: Tensor) -> Tensor:
        from scipy.spatial.distance import cdist

        if self.level_columns:
            terms = zip(weights, columns, strict=True)
            return sum(weight * self.compute_distances(c) ** 2 for weight, c in terms)
        left = self.left[:, columns]
        right = self.right[:, columns]
        return np.sign(weights.sum()) * cdist(left, right, "sqeuclidean", w=np.abs(weights))


class Diagonal(Pairs):
    """Each point with itself."""

    supports_loops = False

    def __init__(self, points: Array) -> None:
        super().__init__(points, points)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.left),)

    def compute_differences(self, column: int) -> Array:
        return np.zeros(len(self.left))

    def compute_inner_products(self, features: Callable[[Array], Tensor]) -> Array:
        return (features(self.left) ** 2).sum(axis=1)

    def evaluate_matrix_function(self, compute_matrix: Callable[[Array, Array], Tensor]) -> Array:
        blocks = np.array_split(self.left, len(self.left) // 64 + 1)
        return np.concatenate([np.diagonal(compute_matrix(block, block)) for block in blocks])


class Triangle(Pairs):
    """One triangle of a symmetric matrix, in LAPACK's packed order, which halves the work."""

    def __init__(self, points: Array) -> None:
        super().__init__(points, points)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.left) * (len(self.left) + 1) // 2,)

    @cached_property
    def _indices(self) -> tuple[IntArray, IntArray]:
        return np.triu_indices(len(self.left))

    def compute_differences(self, column: int) -> Array:
        rows, columns = self._indices
        return self.left[rows, column] - self.left[columns, column]

    def compute_inner_products(self, features: Callable[[Array], Tensor]) -> Array:
        values = features(self.left)
        return (values @ values.T)[self._indices]

    def evaluate_matrix_function(self, compute_matrix: Callable[[Array, Array], Tensor]) -> Array:
        return compute_matrix(self.left, self.left)[self._indices]


class SymbolicGrid(Grid):
    """A grid as a PyTensor graph. Nothing of the matrix's size is allocated until it is run."""

    supports_loops = False

    def __init__(self, left: Array, right: Array) -> None:
        super().__init__(left, right)
        self.xp = get_array_namespace(is_symbolic=True)

    def compute_differences(self, column: int) -> Tensor:
        left, right = (self.xp.as_tensor(side[:, column]) for side in (self.left, self.right))
        return left[:, None] - right[None, :]

    def compute_inner_products(self, features: Callable[[Array], Tensor]) -> Tensor:
        return super().compute_inner_products(lambda points: self.xp.as_tensor(features(points)))

    def compute_weighted_squares(self, columns: ColumnIndices, weights: Tensor) -> Tensor:
        weights = self.xp.as_tensor(weights)
        if weights.ndim == 0:
            return weights * sum(self.compute_distances(c) ** 2 for c in columns)
        return self.xp.stack(
            [self.compute_distances(c) ** 2 for c in columns], axis=-1
        ) @ self.xp.broadcast_to(weights, (len(columns),))

    def compute_squared_sine(self, column: int, period: Tensor) -> Tensor:
        return self._evaluate_squared_sine(column, period)

    def compute_sqrt(self, squares: Tensor) -> Tensor:
        # The square root's derivative is infinite at zero, which would make every gradient NaN.
        is_positive = squares > 0
        return is_positive * self.xp.sqrt(self.xp.where(is_positive, squares, 1.0))
