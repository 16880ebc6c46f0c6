"""Two layouts for evaluating a kernel within many small sets of points."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.pairs import ColumnIndices, DecayProfile, Pairs, is_extreme_scale
from gpppl.utils.types import Array, BoolArray, IntArray, Tensor

_NOT_RADIAL = "The kernel is not a multiple of a `DecayProfile`."


class SetTriangles(Pairs):
    """The packed lower triangle of each consecutive set of `size` points: shape (set, pair)."""

    supports_loops = False

    def __init__(self, points: Array, size: int) -> None:
        super().__init__(points, points)
        self.size = size

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.left) // self.size, self.size * (self.size + 1) // 2

    @cached_property
    def indices(self) -> tuple[IntArray, IntArray]:
        """The index within its set of each pair's first and second point."""
        return np.tril_indices(self.size)

    def compute_differences(self, column: int) -> Array:
        values = self.left[:, column].reshape(-1, self.size)
        rows, columns = self.indices
        return values[:, rows] - values[:, columns]

    def compute_inner_products(self, features: Callable[[Array], Tensor]) -> Array:
        values = features(self.left).reshape(self.shape[0], self.size, -1)
        return (values @ values.mT)[:, *self.indices]

    def evaluate_matrix_function(self, compute_matrix: Callable[[Array, Array], Tensor]) -> Array:
        sets = self.left.reshape(self.shape[0], self.size, -1)
        return np.array([compute_matrix(points, points)[self.indices] for points in sets])

    def _sum_column_squares(self, columns: ColumnIndices, weights: Tensor) -> Tensor:
        terms = zip(columns, weights, strict=True)
        return sum(weight * self.compute_distances(column) ** 2 for column, weight in terms)


@dataclass(frozen=True)
class RadialTerm:
    """`variance` times `profile` at Σ `weights` · (x − x′)², for rows x and x′ of `points`."""

    points: Array
    weights: Array
    is_level: BoolArray
    """Per column: whether any two different values are at distance 1."""
    profile: DecayProfile
    variance: float = 1.0

    __array_ufunc__ = None

    def __mul__(self, factor: object) -> RadialTerm:
        if not isinstance(factor, float | np.ndarray) or np.ndim(factor):
            return NotImplemented
        return replace(self, variance=self.variance * float(factor))

    __rmul__ = __mul__


class _RadialTracer(Pairs):
    """Records a kernel's call of `evaluate_profile`. Any other use raises TypeError."""

    def evaluate_profile(
        self, columns: ColumnIndices, factor: float, ls: Tensor, profile: DecayProfile
    ) -> Tensor:
        if is_extreme_scale(ls):
            raise TypeError(_NOT_RADIAL)
        weights = np.full(len(columns), factor / ls**2)
        is_level = np.array([column % self.width in self.level_columns for column in columns])
        return RadialTerm(self.left[:, columns], weights, is_level, profile)

    @property
    def shape(self) -> tuple[int, ...]:
        raise TypeError(_NOT_RADIAL)

    def compute_differences(self, column: int) -> Tensor:
        raise TypeError(_NOT_RADIAL)

    def compute_inner_products(self, features: Callable[[Array], Tensor]) -> Tensor:
        raise TypeError(_NOT_RADIAL)

    def evaluate_matrix_function(self, compute_matrix: Callable[[Array, Array], Tensor]) -> Tensor:
        raise TypeError(_NOT_RADIAL)


def find_radial_term(kernel: Kernel, points: Array) -> RadialTerm | None:
    """Return the kernel in the form that fused loops evaluate, or None if it has no such form."""
    if kernel.is_user_defined:
        return None
    try:
        term = kernel.evaluate_pairs(_RadialTracer(points, points))
    except TypeError:
        return None
    return term if isinstance(term, RadialTerm) else None
