"""The linear predictor: an offset that depends on θ, plus a sum of Gaussian blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pytensor.graph import Variable

from gpppl.analysis.blocks import Block, ModelSplit
from gpppl.analysis.observations import select_observed_rows
from gpppl.graph.interpreter import BatchedGraphFunction, GraphFunction, KnownValues, depends_on
from gpppl.kernels.algebra import Kernel
from gpppl.solvers.grouped_sum import choose_sum_solver
from gpppl.solvers.stacked import StackedSolver
from gpppl.solvers.sums import SumSolver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """Row i has the value offsetᵢ(θ) plus the blocks' sum. Rows that share the sum form a site.

    With several latent functions, `offset`, `node` and `unique_inputs` have an entry for each
    function and row, the first function's rows first. Each block belongs to one function.

    Methods take `values`: for each hyperparameter, `count` constrained values along a first axis.
    """

    blocks: list[Block]
    offset: Variable
    node: Variable | None
    """The graph node of the predictor on the observed rows. None if f is integrated out."""
    full_node: Variable | None
    """Like `node`, but on all rows, observed or not."""
    unique_inputs: UniqueInputs
    """The map from rows to sites."""
    solver: SumSolver | StackedSolver
    """The solver for the blocks' sum at the sites."""
    _hyperparameter_rvs: list[Variable]
    _evaluate_parameters: BatchedGraphFunction
    _evaluate_matrices: GraphFunction
    _evaluate_offset: BatchedGraphFunction
    stacked_cells: UniqueInputs | None = None
    """Set if `solver` is a `StackedSolver`. See `cells`."""

    @property
    def cells(self) -> UniqueInputs:
        """The map from rows to cells. A cell has one site for each function."""
        return self.stacked_cells or self.unique_inputs

    @property
    def function_count(self) -> int:
        """The number of latent functions."""
        return len(self.unique_inputs.index) // len(self.cells.index)

    @property
    def block_functions(self) -> list[int]:
        """The index of each block's function."""
        if not isinstance(self.solver, StackedSolver):
            return [0] * len(self.blocks)
        return [index for index, x in enumerate(self.solver.solvers) for _ in x.indexes]

    @property
    def graphs(self) -> list[Variable]:
        """The offset and the kernels' parameters: everything through which θ enters."""
        return [self.offset, *(x for b in self.blocks for x in b.parameters + b.matrices)]

    @property
    def has_fixed_design(self) -> bool:
        """Whether every block is a finite basis whose design matrix does not depend on θ."""
        for block in self.blocks:
            kernel = block.kernel.bind_parameters(iter(block.parameters + block.matrices))
            basis = kernel.convert_to_basis(block.solver.points.shape[1])
            if basis is None or depends_on(basis.get_design_parameters(), self._hyperparameter_rvs):
                return False
        return True

    def bind_kernels(self, count: int, values: Sequence[Array]) -> list[list[Kernel]]:
        """Return each block's kernel, for each of `count` values of θ."""
        blocks = self.blocks
        parameters = self._evaluate_parameters(count, *values)
        rows = zip(*parameters, strict=True) if parameters else [()] * count
        if not any(block.matrices for block in blocks):
            return [[b.kernel.bind_parameters(row) for b in blocks] for row in map(iter, rows)]
        kernels = []
        for index, row in enumerate(map(iter, rows)):
            matrices = iter(self._evaluate_matrices(*(value[index] for value in values)))
            arguments = (
                [next(row) for _ in b.parameters] + [next(matrices) for _ in b.matrices]
                for b in blocks
            )
            pairs = zip(blocks, arguments, strict=True)
            kernels.append([block.kernel.bind_parameters(iter(x)) for block, x in pairs])
        return kernels

    def compute_offsets(self, count: int, values: Sequence[Array]) -> Array:
        """Return an array of shape (count, row_count), or (count, 1) for a scalar offset."""
        return self._evaluate_offset(count, *values)[0].reshape(count, -1)


def build_linear_predictor(
    split: ModelSplit, rvs: list[Variable], known: KnownValues
) -> LinearPredictor:
    """Restrict `split` to the observed rows, as a function of the hyperparameters `rvs`."""
    missing = split.missing
    blocks = [replace(b, index=select_observed_rows(b.index, missing)) for b in split.blocks]
    offset = select_observed_rows(split.offset, missing)
    unique_inputs = UniqueInputs(np.stack([block.index for block in blocks], axis=1))
    return assemble_predictor(
        blocks,
        offset,
        None if split.predictor is None else select_observed_rows(split.predictor, missing),
        split.predictor,
        unique_inputs,
        choose_sum_solver([block.solver for block in blocks], list(unique_inputs.points.T)),
        rvs,
        known,
    )


def assemble_predictor(
    blocks: list[Block],
    offset: Variable,
    node: Variable | None,
    full_node: Variable | None,
    unique_inputs: UniqueInputs,
    solver: SumSolver | StackedSolver,
    rvs: list[Variable],
    known: KnownValues,
) -> LinearPredictor:
    """Add the functions that evaluate the graphs of `blocks` and `offset`, given `rvs`."""
    return LinearPredictor(
        blocks,
        offset,
        node,
        full_node,
        unique_inputs,
        solver,
        rvs,
        BatchedGraphFunction(rvs, [x for block in blocks for x in block.parameters], known),
        GraphFunction(rvs, [x for block in blocks for x in block.matrices], known),
        BatchedGraphFunction(rvs, [offset], known),
    )
