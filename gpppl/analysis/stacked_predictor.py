"""Several linear predictors as one `LinearPredictor`, with an entry per function and row."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.basic import equal_computations

from gpppl.analysis.blocks import Block
from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.latent_functions import FunctionSplit, FunctionUse
from gpppl.analysis.observations import Observations, select_observed_rows
from gpppl.analysis.predictor import LinearPredictor, assemble_predictor
from gpppl.graph.interpreter import KnownValues
from gpppl.solvers.contrasts import ContrastSolver
from gpppl.solvers.grouped_sum import choose_sum_solver
from gpppl.solvers.stacked import StackedSolver
from gpppl.solvers.sums import SumSolver
from gpppl.solvers.unique_inputs import UniqueInputs


def build_stacked_predictor(
    split: FunctionSplit,
    observations: Sequence[Observations],
    hyper: Hyperparameters,
    known: KnownValues,
    is_softmax: bool,
) -> LinearPredictor:
    """The rows are those of all `observations`, in order.

    In the rows of a variable that a function does not enter, it repeats its first value.
    """
    functions = [_join_blocks(uses, observations) for uses in split.functions]
    functions = _share_graphs(functions, hyper.rvs)
    blocks = [block for function in functions for block in function]
    cells = UniqueInputs(np.stack([block.index for block in blocks], axis=1))
    solvers = [
        choose_sum_solver([x.solver for x in function], [x.index[cells.first] for x in function])
        for function in functions
    ]
    cell_count = len(cells.points)
    sites = cells.index + cell_count * np.arange(len(functions))[:, None]
    predictor = assemble_predictor(
        blocks,
        *_stack_graphs(split, observations),
        None,
        UniqueInputs(sites.reshape(-1, 1).astype(float)),
        StackedSolver(solvers, range(len(solvers))),
        hyper.rvs,
        known,
    )
    prior_indices = _find_equal_priors(predictor, functions, solvers, hyper)
    solver: StackedSolver = ContrastSolver(solvers, prior_indices)
    if not (is_softmax and isinstance(solver, ContrastSolver) and solver.is_affordable):
        solver = StackedSolver(solvers, prior_indices)
    return replace(predictor, solver=solver, stacked_cells=cells)


def find_use(uses: list[FunctionUse], observations: Observations) -> FunctionUse | None:
    """Return None if the function does not enter this observed variable."""
    return next((use for use in uses if use.observed is observations.variable), None)


def _join_blocks(uses: list[FunctionUse], observations: Sequence[Observations]) -> list[Block]:
    """Return the function's blocks, with an index for each row of all the observed variables."""
    blocks = []
    for block_index, block in enumerate(uses[0].blocks):
        indices = [
            select_observed_rows(use.blocks[block_index].index, part.missing)
            if (use := find_use(uses, part))
            else np.full(len(part.y), block.index[0])
            for part in observations
        ]
        blocks.append(replace(block, index=np.concatenate(indices)))
    return blocks


def _stack_graphs(
    split: FunctionSplit, observations: Sequence[Observations]
) -> tuple[Variable, Variable]:
    """Return the concatenated offsets and nodes, on the observed rows."""
    offsets = []
    nodes = []
    for uses in split.functions:
        for part in observations:
            zeros = pt.as_tensor(np.zeros(len(part.y)))
            if use := find_use(uses, part):
                offsets.append(zeros + select_observed_rows(use.offset, part.missing))
                nodes.append(zeros + select_observed_rows(use.node, part.missing))
            else:
                offsets.append(zeros)
                nodes.append(zeros + (uses[0].node - uses[0].offset)[0])
    return pt.concatenate(offsets), pt.concatenate(nodes)


def _have_equal_graphs(first: list[Block], second: list[Block], rvs: list[Variable]) -> bool:
    def list_graphs(blocks: list[Block]) -> list[Variable]:
        return [x for block in blocks for x in block.parameters + block.matrices]

    def describe_layout(blocks: list[Block]) -> list[tuple[type, int, int, int]]:
        return [(type(x.solver), x.size, len(x.parameters), len(x.matrices)) for x in blocks]

    return describe_layout(first) == describe_layout(second) and equal_computations(
        list_graphs(first), list_graphs(second), rvs, rvs
    )


def _share_graphs(functions: list[list[Block]], rvs: list[Variable]) -> list[list[Block]]:
    """Make equal graphs of kernel parameters identical, so that they are evaluated once."""
    shared: list[list[Block]] = []
    for blocks in functions:
        first = next((other for other in shared if _have_equal_graphs(other, blocks, rvs)), blocks)
        pairs = zip(blocks, first, strict=True)
        shared.append([replace(x, parameters=y.parameters, matrices=y.matrices) for x, y in pairs])
    return shared


@np.errstate(all="ignore")
def _find_equal_priors(
    predictor: LinearPredictor,
    functions: list[list[Block]],
    solvers: list[SumSolver],
    hyper: Hyperparameters,
) -> list[int]:
    """Return, for each function, the first with the same inputs, parameters and square root."""
    rng = np.random.default_rng(0)
    theta = hyper.start + 0.1 * rng.standard_normal(len(hyper.start))
    weights = rng.standard_normal(max(solver.weight_count for solver in solvers))
    kernels = dict(
        zip(
            predictor.blocks,
            predictor.bind_kernels(1, hyper.evaluate_prior(theta[None])[1])[0],
            strict=True,
        )
    )

    def have_equal_priors(first: int, second: int) -> bool:
        if not _have_equal_graphs(functions[first], functions[second], hyper.rvs):
            return False
        for x, y in zip(functions[first], functions[second], strict=True):
            if not np.array_equal(x.solver.points, y.solver.points):
                return False
            if not np.array_equal(x.index, y.index):
                return False
            try:
                values = [
                    block.solver.build_operator(kernels[block]).multiply_root(weights[: x.size])
                    for block in (x, y)
                ]
            except np.linalg.LinAlgError:
                return False
            if not np.array_equal(values[0], values[1]) or not values[0].any():
                return False
        return True

    indices: list[int] = []
    for index in range(len(functions)):
        indices.append(next((x for x in set(indices) if have_equal_priors(x, index)), index))
    return indices
