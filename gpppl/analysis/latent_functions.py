"""Split a model into several latent functions, each of which is a sum of its own Gaussian blocks.

The functions are a cut of the graph: nodes with a value per row, affine in disjoint sets of normal
variables, through which every path from those variables to an observed variable passes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from gpppl.analysis.blocks import Block, build_blocks
from gpppl.analysis.missing import MissingValues
from gpppl.analysis.model_split import find_dependent_terms, get_full_shape, list_normal_variables
from gpppl.graph.affine import AffineAnalyzer
from gpppl.graph.interpreter import KnownValues
from gpppl.graph.marker import Marker, find_gps

MIN_FUNCTION_SIZE = 16
"""A shorter normal vector is not a function of its own: it is cheaper as hyperparameters."""


@dataclass(frozen=True, eq=False)
class FunctionUse:
    """A function as one observed variable uses it: `node` is `offset` plus the `blocks`."""

    observed: Variable
    node: Variable
    offset: Variable
    blocks: list[Block]

    @property
    def rvs(self) -> frozenset[Variable]:
        """The blocks' free variables, which identify the function."""
        return frozenset(block.require_rv() for block in self.blocks)


@dataclass(frozen=True)
class FunctionSplit:
    """Each of `functions` has one use for each of the `observed` variables that it enters."""

    observed: list[Variable]
    functions: list[list[FunctionUse]]

    @property
    def rvs(self) -> frozenset[Variable]:
        """The free variables of all the blocks."""
        return frozenset(rv for uses in self.functions for rv in uses[0].rvs)


def may_have_other_functions(
    model: pm.Model, block_rvs: set[Variable | None], start: KnownValues
) -> bool:
    """Return whether a normal vector outside the predictor is long, or as long as one inside."""
    largest = max(np.size(start[rv]) for rv in block_rvs)
    min_size = max(min(MIN_FUNCTION_SIZE, largest), 2)
    others = (rv for rv in list_normal_variables(model, start, ()) if rv not in block_rvs)
    return any(np.size(start[rv]) >= min_size for rv in others)


def split_functions(
    model: pm.Model, start: KnownValues, missing: dict[Variable, MissingValues]
) -> FunctionSplit | None:
    """Return None unless the model has several functions, or several variables that observe one."""
    gps = find_gps(model.basic_RVs + model.deterministics + model.potentials)
    imputed = [values.unobserved for values in missing.values()]
    normals = list_normal_variables(model, start, imputed)
    weights = list(dict.fromkeys(gp.randomness for gp in gps))
    if not set(weights) <= set(normals):
        return None
    split = _split_weights(model, weights, start, missing) if weights else None
    if weights and split is None:
        return None
    for rv in normals:
        if rv in weights or (split is None and np.size(start[rv]) == 1):
            continue
        if (extended := _split_weights(model, [*weights, rv], start, missing)) is None:
            continue
        if split is None or _is_improvement(extended, split, rv, np.size(start[rv])):
            weights.append(rv)
            split = extended
    is_single = split is None or len(split.functions) == len(split.observed) == 1
    return None if is_single else split


def _is_improvement(extended: FunctionSplit, split: FunctionSplit, rv: Variable, size: int) -> bool:
    """Return whether `rv` joins an existing function, or deserves to be a new one."""
    if len(extended.functions) <= len(split.functions):
        return True
    blocks = [block for uses in extended.functions for block in uses[0].blocks]
    is_correlated = any(block.rv is rv and not block.is_finite for block in blocks)
    return size >= MIN_FUNCTION_SIZE or is_correlated


def _split_weights(
    model: pm.Model,
    weights: list[Variable],
    start: KnownValues,
    missing: dict[Variable, MissingValues],
) -> FunctionSplit | None:
    imputed = [values.unobserved for values in missing.values()]
    observed = find_dependent_terms(model, weights, imputed)
    if not observed or not set(observed) <= set(model.observed_RVs):
        return None
    distributions = [missing[rv].distribution if rv in missing else rv for rv in observed]
    shapes = [get_full_shape(rv, missing, start) for rv in observed]
    is_vector = all(len(shape) == 1 for shape in shapes)
    if not is_vector or not all(isinstance(x.type, pt.TensorType) for x in distributions):
        return None
    inputs = [x for distribution in distributions for x in distribution.owner.inputs]
    analyzer = AffineAnalyzer(inputs, weights, model.basic_RVs, start)
    ranks = {node: rank for rank, node in enumerate(analyzer.nodes)}
    excluded: set[Variable] = set()
    while True:
        uses = [
            use
            for arguments in zip(observed, distributions, shapes, strict=True)
            for use in _generate_uses(analyzer, excluded, *arguments)
        ]
        cut = [use for use in uses if use is not None]
        if len(cut) < len(uses):
            return None
        if not (conflicts := [pair for pair in combinations(cut, 2) if _are_in_conflict(*pair)]):
            break
        # The later node is replaced by the nodes from which it is computed.
        excluded.add(max(conflicts[0], key=lambda use: (len(use.rvs), ranks[use.node])).node)
    functions: dict[frozenset[Variable], list[FunctionUse]] = {}
    for use in sorted(cut, key=lambda use: model.free_RVs.index(use.blocks[0].rv)):
        functions.setdefault(use.rvs, []).append(use)
    split = FunctionSplit(observed, list(functions.values()))
    return split if split.rvs == set(weights) else None


def _generate_uses(
    analyzer: AffineAnalyzer,
    excluded: set[Variable],
    observed: Variable,
    distribution: Variable,
    shape: tuple[int, ...],
) -> Iterator[FunctionUse | None]:
    """Yield the last affine node on each path from the weights; None for a path without one."""
    unvisited = set(analyzer.nodes)
    pending = list(distribution.owner.inputs)
    while pending:
        if (node := pending.pop()) not in unvisited:
            continue
        unvisited.remove(node)
        form = None if node in excluded else analyzer.find_form(node)
        if form and form.shape == shape and (blocks := build_blocks(analyzer, node)):
            yield FunctionUse(observed, node, form.build_offset(), blocks)
        elif node in analyzer.weights or isinstance(node.owner.op, Marker):
            yield None
        else:
            pending += node.owner.inputs


def _are_in_conflict(first: FunctionUse, second: FunctionUse) -> bool:
    """Two uses must be independent, or else be one function in two observed variables."""
    if first.rvs.isdisjoint(second.rvs):
        return False
    if first.observed is second.observed or first.rvs != second.rvs:
        return True
    pairs = zip(first.blocks, second.blocks, strict=True)
    # Blocks with an output node differ only in their indices.
    has_same_outputs = all(x.output is not None and x.output is y.output for x, y in pairs)
    return not (first.node is second.node or has_same_outputs)
