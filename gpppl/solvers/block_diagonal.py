"""Block-diagonal matrices with blocks of any sizes, stored as packed lower triangles.

The points of a block need not be adjacent. Vectors keep the points' own order.
"""

from collections.abc import Callable
from functools import cache, cached_property
from types import ModuleType

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dlauum, dpotrf, dtpttr, dtrtri, dtrttp

from gpppl.utils.types import Array, IntArray

_MAX_LOOP_SIZE = 64
"""LAPACK is faster than the compiled loops on a larger block."""
_MIN_SIMULTANEOUS_VECTORS = 4


@cache
def _load_loops() -> ModuleType:
    """Import Numba on first use."""
    from gpppl.solvers import block_loops

    return block_loops


class BlockLayout:
    """The pairs of points that have equal `labels`, in the order of the packed triangles."""

    def __init__(self, labels: IntArray) -> None:
        _, self.labels, self.sizes = np.unique(labels, return_inverse=True, return_counts=True)
        self.order = np.argsort(self.labels, kind="stable")
        """The points, block by block."""
        self.starts = np.append(0, np.cumsum(self.sizes))
        self.pair_starts = np.append(0, np.cumsum(self.sizes * (self.sizes + 1) // 2))
        self.pair_count = int(self.pair_starts[-1])
        self.ranks = np.empty_like(self.order)
        """The index of each point within its block."""
        self.ranks[self.order] = np.arange(len(labels)) - self.starts[self.labels[self.order]]
        self._row_starts = self.pair_starts[self.labels] + self.ranks * (self.ranks + 1) // 2
        self.diagonal = self._row_starts + self.ranks
        """The packed position of each point's pair with itself."""
        self.large_blocks = np.flatnonzero(self.sizes > _MAX_LOOP_SIZE)

    @property
    def flops(self) -> float:
        """The approximate cost of filling the blocks from a kernel, and of factorizing them."""
        return float(np.sum(self.sizes.astype(float) ** 3)) / 3 + 200.0 * self.pair_count

    @cached_property
    def rows(self) -> IntArray:
        """The point with the higher index in each pair."""
        return np.repeat(self.order, self.ranks[self.order] + 1)

    @cached_property
    def columns(self) -> IntArray:
        """The point with the lower index in each pair."""
        ranks = np.arange(self.pair_count) - self._row_starts[self.rows]
        return self.order[self.starts[self.labels[self.rows]] + ranks]

    @cached_property
    def multiplicities(self) -> Array:
        """The number of entries of the symmetric matrix that each pair represents."""
        return np.where(self.rows == self.columns, 1.0, 2.0)

    def locate_pairs(self, rows: IntArray, columns: IntArray) -> IntArray:
        """Return the packed position of each pair, or −1 for points in different blocks."""
        higher = np.maximum(rows, columns)
        positions = self._row_starts[higher] + self.ranks[np.minimum(rows, columns)]
        return np.where(self.labels[rows] == self.labels[columns], positions, -1)

    def pair_with_blocks(self, blocks: IntArray) -> tuple[IntArray, IntArray]:
        """Pair each index of `blocks` with every point of that block. −1 is an empty block."""
        counts = np.where(blocks >= 0, self.sizes[blocks], 0)
        rows = np.repeat(np.arange(len(blocks)), counts)
        ranks = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        return rows, self.order[self.starts[blocks[rows]] + ranks]

    def build_triangle(self, packed: Array) -> sparse.csr_array:
        """Return the lower-triangular sparse matrix that has these entries."""
        pattern = self._pattern
        return sparse.csr_array(
            (packed[pattern.data], pattern.indices, pattern.indptr), shape=pattern.shape
        )

    def multiply_symmetric(self, packed: Array, matrix: Array) -> Array:
        """Multiply the symmetric matrix that has these entries by `matrix`."""
        half = self.build_triangle(packed * self.multiplicities / 2)
        return half @ matrix + half.T @ matrix

    @cached_property
    def _pattern(self) -> sparse.csr_array:
        shape = (len(self.labels),) * 2
        return sparse.csr_array((np.arange(self.pair_count), (self.rows, self.columns)), shape)


class BlockCholesky:
    """The Cholesky factor L of a block-diagonal matrix. `packed` is overwritten."""

    def __init__(self, layout: BlockLayout, packed: Array) -> None:
        self.layout = layout
        self.packed = self._transform_blocks(packed, _load_loops().factorize_blocks, dpotrf)
        self.pivots = packed[layout.diagonal]
        if not (self.pivots.min() > 0 and self.pivots.max() < np.inf):
            raise np.linalg.LinAlgError("A block of the matrix is not positive definite.")

    def _transform_blocks(
        self,
        packed: Array,
        loop: Callable[[Array, IntArray, int], object],
        routine: Callable[[Array], tuple[Array, int]],
    ) -> Array:
        """Apply `loop` to the small blocks, and its LAPACK `routine` to the others, in place."""
        layout = self.layout
        loop(packed, layout.starts, _MAX_LOOP_SIZE)
        for block in layout.large_blocks:
            # A lower triangle in row order is LAPACK's packed upper triangle.
            entries = packed[layout.pair_starts[block] : layout.pair_starts[block + 1]]
            upper, status = routine(dtpttr(layout.sizes[block], entries)[0])
            entries[:] = np.nan if status else dtrttp(upper)[0]
        return packed

    def multiply(self, vectors: Array, transpose: bool = False) -> Array:
        """Return Lv, or Lᵀv, for each vector v along the last axis."""
        return self._transform_rows(vectors, False, transpose)

    def solve(self, vectors: Array, transpose: bool = False) -> Array:
        """Return L⁻¹v, or L⁻ᵀv, for each vector v along the last axis."""
        if vectors.ndim != 2 or len(vectors) < _MIN_SIMULTANEOUS_VECTORS:
            return self._transform_rows(vectors, True, transpose)
        layout = self.layout
        columns = np.array(vectors.T, dtype=float, order="C")
        _load_loops().solve_columns(self.packed, layout.starts, layout.order, columns, transpose)
        return columns.T

    def _transform_rows(self, vectors: Array, is_solve: bool, transpose: bool) -> Array:
        layout = self.layout
        result = np.array(vectors, dtype=float, order="C")
        assert result.shape[-1] == len(layout.order)
        rows = result.reshape(-1, len(layout.order))
        _load_loops().transform_rows(
            self.packed, layout.starts, layout.order, rows, is_solve, transpose
        )
        return result

    def invert_factor(self) -> Array:
        """Return the packed entries of L⁻¹."""
        return self._transform_blocks(self.packed.copy(), _load_loops().invert_triangles, dtrtri)

    def invert_matrix(self) -> Array:
        """Return the packed entries of (LLᵀ)⁻¹."""
        return self._transform_blocks(self.invert_factor(), _load_loops().square_triangles, dlauum)

    def whiten_sparse_rows(self, rows: sparse.csr_array) -> sparse.csr_array:
        """Return L⁻¹v for each row v of a sparse matrix."""
        return rows @ self._sparse_inverse

    @cached_property
    def _sparse_inverse(self) -> sparse.csr_array:
        return self.layout.build_triangle(self.invert_factor()).T.tocsr()


def multiply_row_pairs(left: Array, right: Array, rows: IntArray, columns: IntArray) -> Array:
    """Return the entries of `left @ right.T` at `rows` and `columns`."""
    products = np.empty(len(rows))
    left, right = (np.require(x, float, ["C", "W"]) for x in (left, right))
    _load_loops().fill_row_products(left, right, rows, columns, products)
    return products
