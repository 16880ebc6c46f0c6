"""Compiled loops that order points for the Vecchia approximation."""

import numpy as np

from gpppl.utils.compilation import compile_cached
from gpppl.utils.types import Array, IntArray

_LEAF_SIZE = 12
_MAX_DEPTH = 64


@compile_cached
def order_by_maximin(points: Array) -> IntArray:
    """Return indices in which each point is the farthest from all those before it.

    `points` must be in the order of a balanced k-d tree. Node i of that tree has the children 2i
    and 2i + 1, and holds the largest distance from any of its points to the selected ones.
    """
    count, width = points.shape
    leaf_count = 1
    while leaf_count * _LEAF_SIZE < count:
        leaf_count *= 2
    starts = np.zeros(2 * leaf_count, np.intp)
    ends = np.full(2 * leaf_count, count)
    for node in range(1, leaf_count):
        starts[2 * node] = starts[node]
        ends[2 * node] = starts[2 * node + 1] = (starts[node] + ends[node]) // 2
        ends[2 * node + 1] = ends[node]
    lows = np.full((2 * leaf_count, width), np.inf)
    highs = np.full((2 * leaf_count, width), -np.inf)
    for node in range(1, 2 * leaf_count):
        for index in range(starts[node], ends[node]):
            for column in range(width):
                lows[node, column] = min(lows[node, column], points[index, column])
                highs[node, column] = max(highs[node, column], points[index, column])

    # Squared distances. A selected point has −1.
    distances = np.full(count, np.inf)
    maxima = np.full(2 * leaf_count, np.inf)
    order = np.empty(count, np.intp)
    stack = np.empty(2 * _MAX_DEPTH, np.intp)
    selected = count // 2
    for rank in range(count):
        order[rank] = selected
        distances[selected] = -1.0
        stack[0] = 1
        depth = 1
        while depth:
            depth -= 1
            node = stack[depth]
            if node < 0:  # Both children of this node have been updated.
                maxima[-node] = max(maxima[-2 * node], maxima[1 - 2 * node])
                continue
            gap = 0.0
            for column in range(width):
                value = points[selected, column]
                gap += max(lows[node, column] - value, value - highs[node, column], 0.0) ** 2
            if gap > maxima[node]:
                continue
            if node < leaf_count:
                stack[depth] = -node
                stack[depth + 1] = 2 * node
                stack[depth + 2] = 2 * node + 1
                depth += 3
                continue
            maxima[node] = -1.0
            for index in range(starts[node], ends[node]):
                distance = 0.0
                for column in range(width):
                    distance += (points[index, column] - points[selected, column]) ** 2
                distances[index] = min(distances[index], distance)
                maxima[node] = max(maxima[node], distances[index])
        node = 1
        while node < leaf_count:
            node = 2 * node + (maxima[2 * node + 1] > maxima[2 * node])
        selected = starts[node]
        for index in range(starts[node], ends[node]):
            if distances[index] > distances[selected]:
                selected = index
    return order


@compile_cached
def sort_topologically(members: IntArray, points: IntArray) -> IntArray:
    """Return the rows of `members` in the order of `points`, but each after its neighbors' rows."""
    count, size = members.shape
    rows = np.empty(count, np.intp)
    for row in range(count):
        rows[members[row, size - 1]] = row
    is_visited = np.zeros(count, np.bool_)
    result = np.empty(count, np.intp)
    stack = np.empty(count, np.intp)
    length = 0
    for point in points:
        depth = 0 if is_visited[point] else 1
        stack[0] = point
        while depth:
            row = rows[stack[depth - 1]]
            for index in members[row, : size - 1]:
                if index >= 0 and not is_visited[index]:
                    stack[depth] = index
                    depth += 1
                    break
            else:
                depth -= 1
                is_visited[stack[depth]] = True
                result[length] = row
                length += 1
    return result
