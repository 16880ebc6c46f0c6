"""The groups of a set of points, and of new points, by the columns that identify a group."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy import sparse

from gpppl.kernels.algebra import Kernel
from gpppl.kernels.pairs import ColumnIndices, Diagonal
from gpppl.kernels.random_functions import SamplePath
from gpppl.solvers.base import (
    Query,
)
from gpppl.solvers.block_diagonal import BlockCholesky, BlockLayout
from gpppl.solvers.pair_list import PairList
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.memory import require_memory
from gpppl.utils.types import Array, IntArray, Rng

BYTES_PER_PAIR = 96
"""The indices, geometry, covariance and factor that are stored for each pair in a block."""


class Grouping:
    """The groups of `points` that are equal in `columns`. With no columns there is one group."""

    def __init__(self, points: Array, columns: ColumnIndices) -> None:
        self.points = points
        self.columns = columns
        self.keys = UniqueInputs(self.select_keys(points))
        self.layout = BlockLayout(self.keys.index)

    def select_keys(self, points: Array) -> Array:
        """Return the columns that identify each point's group."""
        return points[:, self.columns] if self.columns else np.zeros((len(points), 1))

    @cached_property
    def pairs(self) -> PairList:
        """The pairs within the groups, in the order of `layout`."""
        return PairList(self.points, self.points, self.layout.rows, self.layout.columns)

    def find_groups(self, points: Array) -> IntArray:
        """Return the group of each new point, or −1 for a group that has no fitted point."""
        indices, groups = Query(self.select_keys(points), self.keys.points).matches
        result = np.full(len(points), -1)
        result[indices] = groups
        return result

    def group_query(self, query: Query) -> Grouping:
        """Return the grouping of the new points among themselves."""
        grouping = query.get_or_compute(
            (self, "groups"), lambda: Grouping(query.points, self.columns)
        )
        require_memory(
            BYTES_PER_PAIR * grouping.layout.pair_count,
            f"The joint distribution of {grouping.layout.sizes.max():,} points in one group",
            "Ask for fewer points, or for means and variances alone.",
        )
        return grouping

    def draw_residuals(
        self, kernel: Kernel, reduction: Array, shape: tuple[int, ...], rng: Rng
    ) -> Array:
        """Draw values whose covariance at `pairs` is `kernel` minus `reduction`."""
        entries = kernel.evaluate_pairs(self.pairs) - reduction
        scale = kernel.compute_rounding_scale(Diagonal(self.points))
        for nugget in 10.0 ** np.arange(-14, -3):
            shifted = entries.copy()
            shifted[self.layout.diagonal] += nugget * scale + np.finfo(float).tiny
            with suppress(np.linalg.LinAlgError):
                return BlockCholesky(self.layout, shifted).multiply(rng.standard_normal(shape))
        raise ValueError(
            "The kernel is not positive semidefinite at these inputs, or its parameters overflow."
        )

    def compute_cross_covariance(self, kernel: Kernel, query: Query) -> sparse.csr_array:
        """Return the covariance of each new point with the fitted points of its group."""

        def list_pairs() -> PairList:
            indices = self.layout.pair_with_blocks(self.find_groups(query.points))
            return PairList(query.points, self.points, *indices)

        pairs = query.get_or_compute((self, "cross"), list_pairs)
        values = kernel.evaluate_pairs(pairs) + np.zeros(pairs.shape)
        row_starts = np.searchsorted(pairs.rows, np.arange(len(query.points) + 1))
        shape = len(query.points), len(self.points)
        return sparse.csr_array((values, pairs.columns, row_starts), shape=shape)

    def join_functions(self, draw_group: Callable[[int, Rng], SamplePath], rng: Rng) -> SamplePath:
        """Return the function that is `draw_group(group, generator)` within each group.

        The generator depends only on `rng` and the group's key, so new groups are reproducible.
        """
        seed = int(rng.integers(2**63))

        def evaluate_groups(points: Array) -> Array:
            values = np.empty(len(points))
            keys = UniqueInputs(self.select_keys(points) + 0.0)
            groups = self.find_groups(points[keys.first])
            members = np.split(keys.order, keys.starts[1:])
            for key, group, indices in zip(keys.points, groups, members, strict=False):
                generator = np.random.default_rng([seed, *key.view(np.uint64).tolist()])
                values[indices] = draw_group(group, generator)(points[indices])
            return values

        return evaluate_groups
