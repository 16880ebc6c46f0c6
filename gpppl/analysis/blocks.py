"""The Gaussian blocks of a linear predictor, and how each is built from its affine terms."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from gpppl.analysis.group_blocks import build_group_design
from gpppl.analysis.missing import MissingValues
from gpppl.graph.affine import AffineAnalyzer
from gpppl.graph.affine_terms import AffineForm, AffineTerm, NotAffineError
from gpppl.graph.gaussian_variables import GaussianVariable
from gpppl.graph.interpreter import KnownValues, depends_on, evaluate_graph
from gpppl.graph.marker import MarkedGP
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.custom import DesignBasis, MatrixKernel
from gpppl.solvers.base import KernelSolver
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.group_plan import plan_groups
from gpppl.solvers.kronecker import KroneckerKernel, KroneckerSolver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.solvers.weights import BasisSolver
from gpppl.utils.types import IntArray

_MAX_FIXED_DESIGN_SIZE = 200
"""A constant design matrix of up to this many columns stays dense, since its Gram is cached."""


@dataclass(frozen=True, eq=False)
class Block:
    """One zero-mean GP, or one vector of normal weights with its design matrix."""

    rv: Variable | None
    """Its free variable. None if it is integrated out."""
    kernel: Kernel
    solver: KernelSolver
    index: IntArray
    """For each row, the index of its point in `solver.points`, or −1 if the row has none."""
    parameters: list[Variable] = field(default_factory=list)
    matrices: list[Variable] = field(default_factory=list)
    """The kernel's last parameters, which are too large to evaluate for many θ at once."""
    gp: MarkedGP | None = None
    output: Variable | None = None
    """The graph node of its values, if there is one."""
    variable: GaussianVariable | None = None
    """Set if `rv` is a structured normal variable, which is then a function of the weights."""

    def require_rv(self) -> Variable:
        """Return `rv`, for a block that is not integrated out."""
        assert self.rv is not None
        return self.rv

    @property
    def is_finite(self) -> bool:
        """Whether the block has a finite basis, and is solved in weight space."""
        return self.solver.is_finite_basis

    @property
    def is_design(self) -> bool:
        """Whether it is a vector of the model's normal weights times a design matrix."""
        return isinstance(self.kernel, DesignBasis)

    @property
    def matrix_entry_count(self) -> int:
        """The approximate size of `matrices`."""
        if not self.matrices:
            return 0
        is_dense = self.is_finite or self.solver.has_cubic_cost
        return len(self.solver.points) * self.size if is_dense else self.solver.nbytes // 32

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.solver.weight_count


@dataclass(frozen=True)
class ModelSplit:
    """`blocks`, `offset`, `predictor` and `sigma` cover all rows, including any missing ones."""

    observed: Variable
    blocks: list[Block]
    offset: Variable
    predictor: Variable | None = None
    """The node that equals the offset plus the blocks. None if f is integrated out."""
    sigma: Variable | None = None
    """The noise's standard deviation, if f is integrated out."""
    missing: MissingValues | None = None


def build_blocks(analyzer: AffineAnalyzer, predictor: Variable) -> list[Block] | None:
    """Return a block for each normal variable in `predictor`, or None if one has no solver."""
    form = analyzer.find_form(predictor)
    assert form is not None
    by_rv: dict[Variable, list[AffineTerm]] = defaultdict(list)
    for term in form.terms:
        by_rv[term.source.rv].append(term)
    groups = list(by_rv.values())
    try:
        blocks = [_build_block(terms, form, analyzer) for terms in groups]
    except NotAffineError:
        return None
    if any(block.solver.group_layout for block in blocks):
        plan = plan_groups([block.solver for block in blocks], [block.index for block in blocks])
        local = [] if plan.has_cubic_cost else [plan.summands[i].solver for i in plan.local]
        for position, block in enumerate(blocks):
            if block.solver.group_layout and block.solver not in local:
                with suppress(NotAffineError):
                    blocks[position] = _build_design_block(groups[position], form, analyzer)
    return sorted(blocks, key=lambda block: block.is_finite)


def _build_block(terms: list[AffineTerm], form: AffineForm, analyzer: AffineAnalyzer) -> Block:
    source = terms[0].source
    index = terms[0].index
    if source.kronecker_roots and len(terms) == 1 and index is not None:
        first, *others = source.kronecker_roots
        roots = [terms[0].scales * first, *others]
        return build_kronecker_block(source.rv, roots, index, analyzer.start)
    if source.output is not None and len(terms) == 1 and index is not None:
        if source.gp:
            return build_gp_block(source.gp, source.rv, index)
        return build_matrix_block(source.rv, source.covariance, source.size, index, source.output)
    matrices = [term.matrix for term in terms if term.matrix is not None]
    is_cheap = source.size <= _MAX_FIXED_DESIGN_SIZE and not depends_on(matrices, analyzer.rvs)
    if is_cheap or (design := build_group_design(terms)) is None:
        return _build_design_block(terms, form, analyzer)
    kernel = DesignBasis(design.solver.slots.shape[1], None)
    parameters = [pt.as_tensor(np.ones(kernel.size))]
    arguments = design.solver, design.point_indices, parameters, [design.features]
    return Block(source.rv, kernel, *arguments, variable=source.variable)


def _build_design_block(
    terms: list[AffineTerm], form: AffineForm, analyzer: AffineAnalyzer
) -> Block:
    source = terms[0].source
    matrices = [term.build_matrix() for term in terms]
    ones = np.ones(source.size)
    if not depends_on(matrices, analyzer.rvs):
        values = [evaluate_graph(matrix) for matrix in matrices]
        row_masks = [value.any(axis=1) for value in values]
        if np.sum(row_masks, axis=0).max() <= 1:
            rows = UniqueInputs(np.transpose(sum(values)))
            scales = sum(term.scales * mask for term, mask in zip(terms, row_masks, strict=True))
            solver = BasisSolver(rows.first[:, None].astype(float), source.size)
            kernel = DesignBasis(source.size, rows.points)
            return Block(source.rv, kernel, solver, rows.index, [scales], variable=source.variable)
    matrix = sum(m * (term.scales * ones)[:, None] for term, m in zip(terms, matrices, strict=True))
    block = build_feature_block(source.rv, pt.transpose(matrix), form.shape[0], source.size)
    return replace(block, variable=source.variable)


def build_feature_block(
    rv: Variable | None, features: Variable, row_count: int, size: int
) -> Block:
    """Return the block of `size` standard normal weights times `features`, which depend on θ."""
    index = np.arange(row_count)
    solver = BasisSolver(index[:, None].astype(float), size)
    return Block(
        rv, DesignBasis(size, None), solver, index, [pt.as_tensor(np.ones(size))], [features]
    )


def build_gp_block(gp: MarkedGP, rv: Variable | None, rows: IntArray) -> Block:
    """`rows` has each observed row's index in the GP's inputs, or −1."""
    definition = gp.definition
    index = np.where(rows >= 0, definition.unique_inputs.index[rows], -1)
    return Block(rv, definition.kernel, definition.solver, index, gp.parameters, [], gp, gp.output)


def build_kronecker_block(
    rv: Variable | None, matrices: list[Variable], index: IntArray, start: KnownValues
) -> Block:
    """`matrices` are covariances if the GP is integrated out, and otherwise their roots."""
    solver = KroneckerSolver([evaluate_graph(matrix, start).shape for matrix in matrices])
    kernel = KroneckerKernel(len(matrices), has_roots=rv is not None)
    return Block(rv, kernel, solver, index, [], matrices)


def build_matrix_block(
    rv: Variable | None, covariance: Variable, size: int, index: IntArray, output: Variable | None
) -> Block:
    """Return the block of a vector of `size` elements that has this covariance matrix."""
    solver = DenseSolver(np.arange(size, dtype=float)[:, None])
    return Block(rv, MatrixKernel(), solver, index, [], [covariance], None, output)
