"""An explicit list of pairs, for covariance matrices in which most entries are zero."""

from collections.abc import Callable

import numpy as np

from gpppl.kernels.pairs import ColumnIndices, Pairs, SymbolicGrid, is_extreme_scale
from gpppl.solvers.block_diagonal import multiply_row_pairs
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, BoolArray, IntArray, Tensor

_MATRIX_CHUNK_SIZE = 1024
"""The number of pairs per call of a function that can only compute whole matrices."""


class PairList(Pairs):
    """Pair i joins `left[rows[i]]` with `right[columns[i]]`."""

    def __init__(self, left: Array, right: Array, rows: IntArray, columns: IntArray) -> None:
        super().__init__(left, right)
        self.rows = rows
        self.columns = columns

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows),)

    def compute_differences(self, column: int) -> Tensor:
        return self.get_or_compute(
            ("differences", column),
            lambda: self.left[self.rows, column] - self.right[self.columns, column],
        )

    def compute_inner_products(self, features: Callable[[Array], Tensor]) -> Tensor:
        left = features(self.left)
        right = left if self.right is self.left else features(self.right)
        return self._multiply_rows(left, right)

    def _multiply_rows(self, left: Tensor, right: Tensor) -> Tensor:
        return multiply_row_pairs(left, right, self.rows, self.columns)

    def evaluate_matrix_function(self, compute_matrix: Callable[[Array, Array], Tensor]) -> Tensor:
        if not len(self.rows):
            return np.zeros(0)
        parts = []
        for chunk in iterate_chunks(len(self.rows), _MATRIX_CHUNK_SIZE):
            rows, row_index = np.unique(self.rows[chunk], return_inverse=True)
            columns, column_index = np.unique(self.columns[chunk], return_inverse=True)
            matrix = compute_matrix(self.left[rows], self.right[columns])
            parts.append(matrix[row_index, column_index])
        is_numeric = all(isinstance(part, np.ndarray) for part in parts)
        return (np if is_numeric else self.xp).concatenate(parts)

    def _get_loop_layout(
        self, columns: ColumnIndices, ls: Tensor
    ) -> tuple[Array, Array, BoolArray, bool] | None:
        # The solvers that use pair lists have loaded Numba, so even a short list is compiled.
        is_compiled = self.supports_loops and not is_extreme_scale(ls)
        return self._build_loop_layout(columns) if is_compiled else None

    def _build_loop_layout(self, columns: ColumnIndices) -> tuple[Array, Array, BoolArray, bool]:
        """Return the pairs as a grid with one row: the origin, against each difference."""
        differences = self.get_or_compute(
            ("layout", columns), lambda: np.stack([self.compute_differences(c) for c in columns])
        )
        is_level = np.array([c % self.width in self.level_columns for c in columns])
        return np.zeros((len(columns), 1)), differences, is_level, False


class SymbolicPairList(PairList, SymbolicGrid):
    """A list of pairs as a PyTensor graph."""

    def compute_differences(self, column: int) -> Tensor:
        return self.xp.as_tensor(super().compute_differences(column))

    def _multiply_rows(self, left: Tensor, right: Tensor) -> Tensor:
        return (self.xp.as_tensor(left)[self.rows] * right[self.columns]).sum(axis=1)
