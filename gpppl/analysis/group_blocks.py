"""Read sparse affine terms as a small basis with separate weights for each group."""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gpppl.graph.affine_terms import MAX_SPARSE_WIDTH, MIN_GROUP_COUNT, AffineTerm
from gpppl.solvers.block_diagonal import BlockLayout
from gpppl.solvers.grouping import Grouping
from gpppl.solvers.per_group import GroupBasisSolver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import IntArray


class GroupDesign(NamedTuple):
    """A block's solver, each row's point in it, and the graph of the features at those points."""

    solver: GroupBasisSolver
    point_indices: IntArray
    features: Variable


def build_group_design(terms: list[AffineTerm]) -> GroupDesign | None:
    """Return None unless the rows form groups that each depend on few of the source's elements."""
    if not all(term.is_sparse for term in terms):
        return None
    size = terms[0].source.size
    element_parts, coefficient_parts = zip(*(x.list_coefficients() for x in terms), strict=True)
    elements = np.vstack(element_parts)
    index = first_rows = np.arange(elements.shape[1])
    if all(term.index is not None for term in terms):
        rows = UniqueInputs(elements.T.astype(float))
        index = rows.index
        first_rows = rows.first
    elements = elements[:, first_rows]
    point_count = len(first_rows)

    coefficient_indices, points = np.nonzero(elements >= 0)
    used = elements[coefficient_indices, points]
    edges = np.ones(len(used)), (points, point_count + used)
    graph = sparse.coo_array(edges, shape=(point_count + size,) * 2)
    labels = connected_components(graph, directed=False)[1]
    element_layout = BlockLayout(labels[point_count:])
    width = int(element_layout.sizes.max())
    if width > min(MAX_SPARSE_WIDTH, size // MIN_GROUP_COUNT):
        return None
    grouping = Grouping(np.column_stack([np.arange(point_count), labels[:point_count]]) * 1.0, (1,))
    slots = np.full((len(grouping.layout.sizes), width), -1)
    slots[grouping.layout.labels[points], element_layout.ranks[used]] = used

    coefficients = []
    for term, term_elements, matrix in zip(terms, element_parts, coefficient_parts, strict=True):
        if term.scales.ndim:
            scales = term.scales[pt.constant(term_elements[:, first_rows])]
        else:
            scales = term.scales
        coefficients.append((matrix[:, pt.constant(first_rows)] * scales).ravel())
    # Each feature gathers the coefficients of its element, of which there may be several.
    cells = points * width + element_layout.ranks[used]
    repeats = BlockLayout(cells).ranks
    positions = np.full((repeats.max(initial=0) + 1, point_count * width), -1)
    positions[repeats, cells] = coefficient_indices * point_count + points
    padded = pt.concatenate([*coefficients, np.zeros(1)])
    features = padded[pt.constant(positions)].sum(axis=0).reshape((point_count, width))
    return GroupDesign(GroupBasisSolver(grouping, width, slots, size), index, features)
