"""Recognize (R₁ ⊗ … ⊗ R_D) v in matrix products and reshapes, as `pm.math.kron_dot` writes it."""

from collections.abc import Collection, Set
from itertools import permutations
from math import prod
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape

from gpppl.graph.interpreter import GraphFunction, KnownValues, evaluate_graph, get_core_op
from gpppl.solvers.kronecker import multiply_kronecker
from gpppl.utils.types import IntArray

_MAX_FACTORS = 5
_MAX_DENSE_WEIGHTS = 400
"""With this few weights, weight space is cheap, and accepts any noise."""
_CHOLESKY_OP: type[Op] = type(get_core_op(pt.linalg.cholesky(pt.matrix()).owner))


def is_lower_cholesky(node: Apply | None) -> bool:
    """Return whether `node` computes a lower Cholesky factor."""
    return node is not None and isinstance(op := get_core_op(node), _CHOLESKY_OP) and op.lower


class KroneckerProduct(NamedTuple):
    """A node whose entries are those of (R₁ ⊗ … ⊗ R_D) · `weights`.ravel(), at `positions`."""

    weights: Variable
    roots: tuple[Variable, ...]
    positions: IntArray


def find_kronecker_product(
    output: Variable, weights: Collection[Variable], dependents: Set[Variable], start: KnownValues
) -> KroneckerProduct | None:
    """Match `output` if it multiplies each axis of one of `weights` by a matrix.

    `dependents` are the nodes that depend on any of `weights`.
    """
    steps: list[tuple[Variable, bool]] = []
    operand = output
    while operand not in weights:
        node = operand.owner
        flags = [x in dependents for x in node.inputs]
        if isinstance(get_core_op(node), Dot) and node.out.ndim == 2 and not all(flags):
            is_transposed = flags[0]
            steps.append((node.inputs[is_transposed], is_transposed))
            operand = node.inputs[not is_transposed]
        elif isinstance(node.op, DimShuffle | Reshape | SpecifyShape) and flags[0]:
            operand = node.inputs[0]
        else:
            return None
    size = np.size(start[operand])
    is_worthwhile = size > _MAX_DENSE_WEIGHTS or all(is_lower_cholesky(x.owner) for x, _ in steps)
    if not is_worthwhile or not 2 <= len(steps) <= _MAX_FACTORS:
        return None
    # The graph is linear in each argument, so agreement at one random point shows the identity.
    rng = np.random.default_rng(0)
    values = {x: rng.standard_normal(evaluate_graph(x, start).shape) for x, _ in steps}
    matrices = [values[x].T if is_transposed else values[x] for x, is_transposed in steps]
    if prod(matrix.shape[1] for matrix in matrices) != size:
        return None
    vector = rng.standard_normal(size)
    values[operand] = vector.reshape(np.shape(start[operand]))
    (actual,) = GraphFunction(list(values), [output], start)(*values.values())
    ranks = np.argsort(actual, axis=None)
    for order in permutations(range(len(steps))):
        expected = multiply_kronecker([matrices[i] for i in order], vector)
        if expected.size == actual.size and np.allclose(np.sort(expected), actual.flat[ranks]):
            index = np.empty(actual.size, dtype=int)
            index[ranks] = np.argsort(expected)
            roots = tuple(steps[i][0].T if steps[i][1] else steps[i][0] for i in order)
            return KroneckerProduct(operand, roots, index.reshape(actual.shape))
    return None
