"""Divide a sum of GPs into a block-diagonal part and a low-rank part, at the lowest cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gpppl.solvers.base import KernelSolver
from gpppl.solvers.block_diagonal import BlockLayout
from gpppl.solvers.grouping import BYTES_PER_PAIR
from gpppl.solvers.unique_inputs import SiteIndex
from gpppl.utils.types import Array, IntArray


class PartialIndex(SiteIndex):
    """A `SiteIndex` in which −1 marks a site that has none of the points."""

    def __init__(self, point_indices: IntArray, count: int) -> None:
        super().__init__(point_indices, count)
        self.is_partial = bool((point_indices < 0).any())
        self.sites = np.flatnonzero(point_indices >= 0) if self.is_partial else slice(None)
        """The sites that have a point."""
        self.points = slice(None) if self.is_identity else point_indices[self.sites]
        """The point of each of `sites`."""

    def sum_by_point(self, vectors: Array) -> Array:
        if self.is_identity:
            return vectors
        if vectors.ndim > 1:
            return vectors @ self.matrix
        assert not isinstance(self.points, slice)
        return np.asarray(np.bincount(self.points, vectors[self.sites], self.count), dtype=float)

    def add_values(self, total: Array, values: Array) -> None:
        """Add each point's entry of `values` to its sites in `total`, along the last axis."""
        total[..., self.sites] += values[..., self.points]

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The matrix of shape (site_count, count) that has a one at each site's point."""
        sites = np.flatnonzero(self.point_indices >= 0)
        entries = np.ones(len(sites)), (sites, self.point_indices[sites])
        return sparse.csr_array(entries, shape=(len(self.point_indices), self.count))


@dataclass(frozen=True, eq=False)
class Summand:
    """One independent GP in a sum, and the map from the sites to its points."""

    solver: KernelSolver
    index: PartialIndex

    @cached_property
    def layout(self) -> BlockLayout:
        """The pairs of its points that may be correlated."""
        return self.solver.group_layout or BlockLayout(np.zeros(self.index.count, dtype=int))

    @property
    def rank(self) -> int:
        """The number of columns that it needs in the low-rank part."""
        return self.solver.weight_count

    @property
    def has_groups(self) -> bool:
        return self.solver.group_layout is not None or self.index.is_partial

    def merge_blocks(self, labels: IntArray) -> IntArray:
        """Return labels of the sites after merging all `labels` that this GP correlates."""
        index = self.index
        label_count = labels.max() + 1
        edges = labels[index.sites], label_count + self.layout.labels[index.points]
        node_count = label_count + len(self.layout.sizes)
        graph = sparse.coo_array((np.ones(len(edges[0])), edges), shape=(node_count,) * 2)
        return connected_components(graph, directed=False)[1][labels].astype(np.intp)


class GroupPlan:
    """`local` indexes the summands in the blocks of `layout`, and `shared` the low-rank ones."""

    def __init__(self, summands: list[Summand], local: list[int], labels: IntArray) -> None:
        self.summands = summands
        self.local = sorted(local)
        self.shared = sorted(set(range(len(summands))) - set(local))
        self.layout = BlockLayout(labels)
        self.site_count = len(labels)
        self.rank = sum(summands[index].rank for index in self.shared)

    @property
    def flops(self) -> float:
        """The approximate cost of one factorization."""
        shared_flops = sum(self.summands[index].solver.flops for index in self.shared)
        whitening_flops = (4 * self.layout.pair_count + 20 * self.site_count) * self.rank
        woodbury_flops = float(self.site_count + 5 * self.rank) * self.rank**2
        return self.layout.flops + shared_flops + whitening_flops + woodbury_flops

    @property
    def nbytes(self) -> int:
        local_bytes = BYTES_PER_PAIR * self.layout.pair_count
        return local_bytes + 8 * self.rank * (4 * self.site_count + 6 * self.rank)

    @property
    def has_cubic_cost(self) -> bool:
        """Whether it saves little over a dense factorization."""
        return self.flops > (self.site_count + 100) * self.site_count**2 / 6

    @cached_property
    def pair_maps(self) -> list[tuple[IntArray | slice, IntArray | slice]]:
        """For each local summand: positions among `layout`'s pairs, and those among its own."""
        return [self._map_pairs(self.summands[index]) for index in self.local]

    def _map_pairs(self, summand: Summand) -> tuple[IntArray | slice, IntArray | slice]:
        layout = self.layout
        point_indices = summand.index.point_indices
        rows = point_indices[layout.rows]
        columns = point_indices[layout.columns]
        targets = np.flatnonzero((rows >= 0) & (columns >= 0))
        sources = summand.layout.locate_pairs(rows[targets], columns[targets])
        targets = targets[sources >= 0]
        sources = sources[sources >= 0]
        is_identity = np.array_equal(sources, np.arange(summand.layout.pair_count))
        return (
            slice(None) if len(targets) == layout.pair_count else targets,
            slice(None) if is_identity else sources,
        )


def plan_groups(solvers: Sequence[KernelSolver], indexes: Sequence[IntArray]) -> GroupPlan:
    """Move each summand into the blocks if that lowers the cost, starting with the highest rank.

    `indexes` give each site's point in each of `solvers`, or −1 if it has none.
    """
    summands = [
        Summand(inner, PartialIndex(np.where(index < 0, -1, inner_index[index]), len(inner.points)))
        for solver, index in zip(solvers, indexes, strict=True)
        for inner, inner_index in solver.list_summands()
    ]
    plan = GroupPlan(summands, [], np.arange(len(indexes[0])))
    priorities = [(not summand.has_groups, -summand.rank) for summand in summands]
    for index in sorted(range(len(summands)), key=priorities.__getitem__):
        labels = summands[index].merge_blocks(plan.layout.labels)
        candidate = GroupPlan(summands, [*plan.local, index], labels)
        if candidate.flops <= plan.flops:
            plan = candidate
    return plan
