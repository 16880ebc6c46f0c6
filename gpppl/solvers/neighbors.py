"""The order of the points and their conditioning sets, for the Vecchia approximation.

Each array of `members` has a row per target: its neighbors, padded with −1, and then itself.
"""

from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from gpppl.utils.arrays import iterate_chunks, select_spaced_indices
from gpppl.utils.threads import count_usable_cores
from gpppl.utils.types import Array, IntArray

INDEX_TYPE: type = np.int32
"""That of `members`, which the compiled loops read at every evaluation."""
_RELATIVE_JITTER = 1e-7
"""Breaks the ties of a grid in a way that rounding errors in the inputs do not change."""
_MAX_EXACT_WIDTH = 4
_SEARCH_TOLERANCE = 0.7
"""With more coordinates than `_MAX_EXACT_WIDTH`, a neighbor may be this fraction too distant."""
_QUERY_ENTRIES = 2**22
_COARSE_RATIOS = (16, 256)
"""A coarse level has the first points of the maximin order: one for this many points."""
_CLUSTER_SIZE = 40
_POINTS_PER_SPREAD_POINT = 20


class NeighborSearch:
    """Nearest neighbors among `coordinates`, of shape (point, coordinate)."""

    def __init__(self, coordinates: Array) -> None:
        self.center = np.median(coordinates, axis=0)
        centered = coordinates - self.center
        jitter = np.random.default_rng(0).uniform(-1, 1, centered.shape)
        spreads = np.median(abs(centered), axis=0)
        spreads = np.where(spreads > 0, spreads, centered.std(axis=0) + 1e-100)
        self.coordinates = centered + _RELATIVE_JITTER * spreads * jitter

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.coordinates)

    @cached_property
    def _curve(self) -> IntArray:
        """The points in an order of which each half, quarter and so on is compact."""
        return KDTree(self.coordinates, leafsize=1).indices

    @cached_property
    def order(self) -> IntArray:
        """The maximin order: each point is the farthest from all those before it."""
        from gpppl.solvers.ordering_loops import order_by_maximin

        return self._curve[order_by_maximin(self.coordinates[self._curve])]

    def sort_members(self, members: IntArray) -> IntArray:
        """Reorder the rows so that consecutive ones are near, and each follows its neighbors'."""
        from gpppl.solvers.ordering_loops import sort_topologically

        return members[sort_topologically(members, self._curve)]

    def find_nearest(self, coordinates: Array, count: int) -> IntArray:
        """Return the indices of the `count` points nearest to each row of `coordinates`."""
        return _query_tree(self._tree, coordinates - self.center, min(count, self._tree.n))

    @cached_property
    def _coarse_trees(self) -> list[KDTree]:
        counts = (len(self.order) // ratio for ratio in _COARSE_RATIOS)
        return [KDTree(self.coordinates[self.order[:count]]) for count in counts if count]

    def find_predictors(self, coordinates: Array, count: int, coarse_count: int) -> IntArray:
        """Return the `count` nearest points, and `coarse_count` from each of some coarse levels.

        Inside a gap the nearest points all lie on one side. A repeated index is replaced by −1.
        """
        parts = [self.find_nearest(coordinates, count)]
        if count >= len(self.coordinates):
            return parts[0]
        for tree in self._coarse_trees:
            ranks = _query_tree(tree, coordinates - self.center, min(coarse_count, tree.n))
            parts.append(np.where(ranks < 0, -1, self.order[ranks]))
        indices = np.sort(np.hstack(parts), axis=1)
        indices[:, 1:][indices[:, 1:] == indices[:, :-1]] = -1
        return indices

    def find_earlier_members(self, neighbor_count: int) -> IntArray:
        """Return each point's nearest predecessors and its own index, in the order `order`."""
        ordered = self.coordinates[self.order]
        count = len(ordered)
        neighbor_count = min(neighbor_count, count - 1)
        ranks: IntArray = np.full((count, neighbor_count + 1), -1, INDEX_TYPE)
        ranks[:, -1] = np.arange(count)
        for rank in range(neighbor_count + 1):
            ranks[rank, :rank] = np.arange(rank)
        curve_ranks = np.argsort(self._curve)[self.order]
        end = count
        while neighbor_count and end > neighbor_count + 1:
            start = max(end // 2, neighbor_count + 1)
            tree = KDTree(ordered[:end])
            pending = start + np.argsort(curve_ranks[start:end])
            for chunk in iterate_chunks(end - start, _QUERY_ENTRIES // (4 * neighbor_count)):
                _fill_predecessors(tree, pending[chunk], ranks)
            end = start
        return np.append(self.order, -1).astype(INDEX_TYPE)[ranks]

    def select_pilot_points(self, count: int) -> IntArray:
        """Return about `count` increasing indices: clusters at full density, and spread points.

        Most are in clusters, because short distances dominate the likelihood of all the points.
        """
        spread = self.order[: count // _POINTS_PER_SPREAD_POINT]
        cluster_count = max((count - len(spread)) // _CLUSTER_SIZE, 1)
        # Equal intervals of the curve hold equal numbers of points, so dense regions get more.
        anchors = self._curve[select_spaced_indices(len(self._curve), cluster_count + 2)[1:-1]]
        clusters = self.find_nearest(self.coordinates[anchors] + self.center, _CLUSTER_SIZE)
        return np.union1d(spread, clusters)


def _query_tree(tree: KDTree, coordinates: Array, count: int) -> IntArray:
    tolerance = _SEARCH_TOLERANCE * (tree.m > _MAX_EXACT_WIDTH)
    worker_count = count_usable_cores() if len(coordinates) > 1000 else 1
    indices = tree.query(coordinates, count, tolerance, workers=worker_count)[1]
    # A distance that overflows is reported as a missing neighbor.
    return np.where(indices < tree.n, indices, -1).reshape(len(coordinates), count)


def _fill_predecessors(tree: KDTree, pending: IntArray, ranks: IntArray) -> None:
    """Fill the rows `pending` of `ranks`. Widen the search for those with too few predecessors."""
    neighbor_count = ranks.shape[1] - 1
    query_count = 2 * neighbor_count
    while len(pending):
        nearest = _query_tree(tree, tree.data[pending], min(query_count, tree.n))
        is_earlier = nearest < pending[:, None]
        totals = np.cumsum(is_earlier, axis=1, dtype=np.int32)
        is_complete = totals[:, -1] >= neighbor_count
        selected = nearest[is_earlier & (totals <= neighbor_count) & is_complete[:, None]]
        ranks[pending[is_complete], :-1] = selected.reshape(-1, neighbor_count)
        pending = pending[~is_complete]
        query_count *= 2
