"""f = Φω for a grouped kernel, as an explicit graph of batched operations."""

from itertools import accumulate

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from gpppl.graph.covariance_root import Root
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.pairs import SymbolicGrid
from gpppl.solvers.grouped import GroupedSolver, Term
from gpppl.solvers.grouping import Grouping
from gpppl.solvers.pair_list import SymbolicPairList
from gpppl.solvers.per_group import BlockSolver

_MAX_PADDED_ENTRIES = 2**24
_MAX_USER_DEFINED_PAIRS = 2**16
"""A user's function is traced once for each chunk of the pairs, so its graph grows with them."""


def build_grouped_values(
    solver: GroupedSolver, parameters: list[Variable], weights: Variable
) -> Variable:
    """Return Φω at the solver's points, given graphs of the kernel's `parameters`."""
    starts = accumulate((term.solver.weight_count for term in solver.terms), initial=0)
    values = []
    for term, start in zip(solver.terms, starts, strict=False):
        term_weights = weights[start : start + term.solver.weight_count]
        term_values = _build_term_values(term, term.bind_kernel(parameters), term_weights)
        values.append(term_values[pt.constant(term.inputs.index)])
    return sum(values[1:], values[0])


def _build_term_values(term: Term, kernel: Kernel, weights: Variable) -> Variable:
    points = term.solver.points
    layout = term.grouping.layout
    if isinstance(term.solver, BlockSolver):
        is_large = len(layout.sizes) * int(layout.sizes.max()) ** 2 > _MAX_PADDED_ENTRIES
        if is_large or (kernel.is_user_defined and layout.pair_count > _MAX_USER_DEFINED_PAIRS):
            return Root(term.solver, kernel)(weights, *kernel.get_parameters())
        return _multiply_block_roots(term.grouping, kernel, weights)
    if (basis := kernel.convert_to_basis(points.shape[1])) is None:
        covariance = kernel.evaluate_with_nugget(SymbolicGrid(points, points))
        return pt.linalg.cholesky(covariance) @ weights
    features = pt.as_tensor(basis.evaluate_features(points, pt))
    if not term.grouping.columns:
        return features @ weights
    by_group = weights.reshape((len(layout.sizes), -1))
    return (features * by_group[pt.constant(layout.labels)]).sum(axis=1)


def _multiply_block_roots(grouping: Grouping, kernel: Kernel, weights: Variable) -> Variable:
    """Pad each group's matrix with the identity to the largest size, and factorize the stack."""
    layout = grouping.layout
    points = grouping.points
    size = int(layout.sizes.max())
    pairs = SymbolicPairList(points, points, layout.rows, layout.columns)
    nuggets = kernel.compute_nugget(pairs) * pt.constant(1.0 * (layout.rows == layout.columns))
    entries = pt.concatenate([kernel.evaluate_pairs(pairs) + nuggets, np.array([0.0, 1.0])])
    positions = np.tile(layout.pair_count + np.eye(size, dtype=int), (len(layout.sizes), 1, 1))
    blocks = layout.labels[layout.rows]
    rows = layout.ranks[layout.rows]
    columns = layout.ranks[layout.columns]
    positions[blocks, rows, columns] = positions[blocks, columns, rows] = np.arange(len(rows))
    roots = pt.linalg.cholesky(entries[pt.constant(positions)])
    # A padded weight is multiplied only by zeros in the rows that are kept.
    members = np.zeros((len(layout.sizes), 1, size), dtype=int)
    members[layout.labels, 0, layout.ranks] = np.arange(len(points))
    values = (roots * weights[pt.constant(members)]).sum(axis=2)
    return values.ravel()[pt.constant(layout.labels * size + layout.ranks)]
