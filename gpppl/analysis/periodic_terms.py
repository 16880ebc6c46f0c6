"""Find the hyperparameters that set a frequency, through the model's graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort

from gpppl.analysis.blocks import Block
from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.predictor import LinearPredictor
from gpppl.graph.interpreter import BatchedGraphFunction, KnownValues, depends_on
from gpppl.kernels.pairs import SymbolicGrid
from gpppl.samplers.ranges import BatchFunction
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, IntArray

_MAX_BATCH_ENTRIES = 2**20


@dataclass(frozen=True)
class _Phase:
    """The argument of a periodic function, in cycles."""

    cycles: Variable
    site_index: IntArray
    """Each site's index along the axis of `cycles` that runs over points."""
    point_count: int
    times: Array | None = None
    """If given, `cycles` holds the first and last point alone, and these are all the points."""


def find_periodic_terms(
    hyper: Hyperparameters, predictor: LinearPredictor, known: KnownValues
) -> list[tuple[int, Array, BatchFunction]]:
    """Return the `axis`, `times` and `count_cycles` of each `FrequencyAxis`."""
    blocks = predictor.blocks
    row_count = len(blocks[0].index)
    site_rows = predictor.unique_inputs.first % row_count
    phases = [_Phase(x, site_rows, row_count) for x in _find_phases([predictor.offset], hyper.rvs)]
    for block in blocks:
        phases += _find_block_phases(block, block.index[site_rows], hyper.rvs)
    terms: list[tuple[int, Array, BatchFunction]] = []
    for phase in phases:
        rvs = [rv for rv in hyper.rvs if depends_on([phase.cycles], [rv], hyper.rvs)]
        compute_cycles = BatchedGraphFunction(hyper.rvs, [phase.cycles], known) if rvs else None
        for axis in (axis for rv in rvs for axis in hyper.get_coordinates(rv)):
            assert compute_cycles is not None
            term = _build_term(phase, compute_cycles, hyper, axis)
            # The sine and the cosine of one angle are one term.
            if term and not any(old[0] == axis and np.allclose(old[1], term[1]) for old in terms):
                terms.append(term)
    return terms


def _find_block_phases(block: Block, site_index: IntArray, rvs: list[Variable]) -> Iterator[_Phase]:
    points = block.solver.points
    graphs = list(block.matrices)
    kernel = block.kernel.bind_parameters(iter(block.parameters)) if block.gp else None
    for leaf in () if kernel is None else kernel.iterate_leaves():
        if (period := leaf.get_period()) is not None:
            inputs = leaf.select_inputs(points)
            periods = period * np.ones(inputs.shape[1])
            for column, times in enumerate(inputs.T):
                ends = pt.as_tensor([0.0, np.ptp(times)]) / periods[column]
                yield _Phase(ends, site_index, 2, times)
        elif leaf.has_opaque_formula and depends_on(leaf.get_parameters(), rvs):
            corner = points.min(axis=0, keepdims=True)
            graphs.append(pt.as_tensor(leaf.evaluate_pairs(SymbolicGrid(corner, points))))
    for cycles in _find_phases(graphs, rvs):
        yield _Phase(cycles, site_index, len(points))


def _find_phases(graphs: list[Variable], rvs: list[Variable]) -> Iterator[Variable]:
    nodes = reversed(list(toposort(graphs, blockers=rvs)))
    operations = {node: getattr(node.op, "scalar_op", None) for node in nodes}
    # A sine that is scaled and then squared repeats twice as often.
    rectified: set[Variable] = set()
    for node, operation in operations.items():
        if isinstance(operation, ps.Sqr | ps.Pow | ps.Abs):
            rectified.add(node.inputs[0])
        elif isinstance(operation, ps.Mul | ps.TrueDiv) and node.out in rectified:
            rectified.update(node.inputs)
    for node, operation in operations.items():
        if isinstance(operation, ps.Sin | ps.Cos):
            yield node.inputs[0] / (np.pi if node.out in rectified else 2 * np.pi)
        elif isinstance(operation, ps.Mod):
            yield node.inputs[0] / node.inputs[1]


def _build_term(
    phase: _Phase, compute_cycles: BatchedGraphFunction, hyper: Hyperparameters, axis: int
) -> tuple[int, Array, BatchFunction] | None:
    """Return None unless θ[`axis`] changes the phase by different amounts at different points."""
    thetas = np.tile(hyper.start, (2, 1))
    thetas[:, axis] += np.array([1e-3, 2e-3]) * max(abs(hyper.start[axis]), 1.0)
    before, after = compute_cycles(2, *hyper.evaluate_prior(thetas)[1])[0]
    if phase.point_count not in before.shape:
        return None
    point_axis = before.shape.index(phase.point_count)
    entries = np.moveaxis(np.arange(before.size).reshape(before.shape), point_axis, -1)
    entries = entries.reshape(-1, phase.point_count)
    rates = np.nan_to_num(after - before).ravel()
    spans = np.ptp(rates[entries], axis=1)
    if not spans.max() > 1e-9 * np.abs(rates).max():
        return None
    # Pairwise distances are monotone along the slice with the largest span. Harmonics are
    # multiples of the slice with the smallest span.
    is_pairwise = before.shape.count(phase.point_count) > 1
    nonzero_spans = np.where(spans > 1e-6 * spans.max(), spans, np.inf)
    line = entries[spans.argmax() if is_pairwise else nonzero_spans.argmin()]
    first = line[rates[line].argmin()]
    last = line[rates[line].argmax()]
    times = (rates[line] if phase.times is None else phase.times)[phase.site_index]
    if not np.ptp(times):
        return None

    def count_cycles(thetas: Array) -> Array:
        counts = []
        for part in iterate_chunks(len(thetas), _MAX_BATCH_ENTRIES // before.size):
            count = part.stop - part.start
            values = compute_cycles(count, *hyper.evaluate_prior(thetas[part])[1])[0].reshape(
                count, -1
            )
            counts.append(np.abs(values[:, last] - values[:, first]))
        return np.concatenate(counts)

    return axis, (times - times.min()) / np.ptp(times), count_cycles
