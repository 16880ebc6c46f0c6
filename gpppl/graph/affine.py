"""Find where a model's graph is affine in normal variables: offset(θ) + Σ Φ(θ)ω."""

from dataclasses import replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, Variable, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from gpppl.graph.affine_terms import (
    MAX_SPARSE_WIDTH,
    AffineForm,
    AffineTerm,
    NotAffineError,
    Source,
    concatenate_forms,
)
from gpppl.graph.gaussian_variables import GaussianVariable, read_gaussian_variable
from gpppl.graph.interpreter import (
    GraphFunction,
    KnownValues,
    depends_on,
    evaluate_graph,
    get_core_op,
)
from gpppl.graph.kronecker_pattern import find_kronecker_product, is_lower_cholesky
from gpppl.graph.marker import MarkedGP, Marker
from gpppl.utils.types import IntArray

_INDEXING_OPS = (Subtensor, AdvancedSubtensor, DimShuffle, Reshape, Alloc)


def strip_identities(variable: Variable) -> Variable:
    """Return the input of any identity nodes, such as the one that names a deterministic."""
    while variable.owner and _is_identity(variable.owner):
        variable = variable.owner.inputs[0]
    return variable


def strip_broadcasts(variable: Variable) -> Variable:
    """Like `strip_identities`, but also remove `second` nodes, which only broadcast."""
    while (node := strip_identities(variable).owner) and isinstance(
        getattr(node.op, "scalar_op", 0), ps.Second
    ):
        variable = node.inputs[1]
    return strip_identities(variable)


def _is_identity(node: Apply) -> bool:
    if isinstance(node.op, DimShuffle):
        return list(node.op.new_order) == list(range(node.inputs[0].ndim))
    is_identity = isinstance(getattr(node.op, "scalar_op", None), ps.Identity)
    return is_identity or isinstance(node.op, TypeCastingOp | SpecifyShape)


class AffineAnalyzer:
    """Computes the affine form of each node in the normal variables `weights`."""

    def __init__(
        self,
        outputs: list[Variable],
        weights: list[Variable],
        rvs: list[Variable],
        start: KnownValues,
    ) -> None:
        """`start` has a value for each of the model's `rvs`, from which shapes are computed."""
        self.weights = weights
        self.rvs = rvs
        self.start = start
        self.nodes: list[Variable] = list(weights)
        """The variables that depend on the weights, in topological order."""
        self._dependents = set(weights)
        for node in toposort(outputs, blockers=rvs):
            if not self._dependents.isdisjoint(node.inputs):
                self._dependents.update(node.outputs)
                self.nodes += node.outputs
        self._forms: dict[Variable, AffineForm | None] = {}

    def find_form(self, variable: Variable) -> AffineForm | None:
        """Return the form of one of `nodes`, or None if it is not affine in the weights."""
        if variable not in self._forms:
            try:
                self._forms[variable] = self._compute_form(variable)
            except NotAffineError:
                self._forms[variable] = None
        return self._forms[variable]

    def _require_form(self, variable: Variable) -> AffineForm:
        if variable not in self._dependents:
            return AffineForm(evaluate_graph(variable, self.start).shape, [], variable)
        if (form := self.find_form(variable)) is None:
            raise NotAffineError
        return form

    def _compute_form(self, variable: Variable) -> AffineForm:
        node = variable.owner
        if variable in self.weights:
            return self._analyze_normal(variable)
        if isinstance(node.op, Marker):
            return self._analyze_gp(MarkedGP(node))
        if _is_identity(node):
            return self._require_form(node.inputs[0])
        if isinstance(node.op, Elemwise):
            return self._analyze_elementwise(node)
        if isinstance(node.op, Join):
            parts = [self._require_form(x) for x in node.inputs]
            return concatenate_forms(parts, node.op.axis % variable.ndim)
        if form := self._analyze_kronecker_product(variable):
            return form
        dependent_indices = [
            input_index for input_index, x in enumerate(node.inputs) if x in self._dependents
        ]
        op = get_core_op(node)
        is_sum = isinstance(op, CAReduce) and isinstance(op.scalar_op, ps.Add)
        is_combination = (
            is_sum or isinstance(op, Dot) or (isinstance(op, CumOp) and op.mode == "add")
        )
        if len(dependent_indices) > 1 or not (
            is_combination or (isinstance(op, _INDEXING_OPS) and dependent_indices == [0])
        ):
            raise NotAffineError
        return self._analyze_linear_map(node, dependent_indices[0], is_combination)

    def _analyze_normal(self, rv: Variable) -> AffineForm:
        if variable := read_gaussian_variable(rv, self.start):
            return self._analyze_gaussian_variable(rv, variable)
        shape = np.shape(self.start[rv])
        size = int(np.prod(shape))
        # For a multivariate normal, `scale` is the covariance matrix.
        mu, scale = rv.owner.op.dist_params(rv.owner)
        mu = strip_broadcasts(mu)
        index = np.arange(size).reshape(shape)
        is_zero = not self._is_random(mu) and not evaluate_graph(mu).any()
        offset = None if is_zero else mu + np.zeros(shape)
        if not isinstance(rv.owner.op, MvNormalRV):
            return AffineForm(
                shape,
                [AffineTerm(Source(rv, size), (scale * np.ones(shape)).ravel(), index)],
                offset,
            )
        return AffineForm(
            shape,
            [AffineTerm(Source(rv, size, None, scale, rv), pt.as_tensor(1.0), index)],
            offset,
        )

    def _analyze_gaussian_variable(self, rv: Variable, variable: GaussianVariable) -> AffineForm:
        weights = variable.weights
        start = {**self.start, weights: np.zeros(weights.type.shape)}
        analyzer = AffineAnalyzer([variable.value], [weights], [*self.rvs, weights], start)
        form = analyzer._require_form(variable.value)
        source = replace(form.terms[0].source, rv=rv, variable=variable)
        return replace(form, terms=[replace(term, source=source) for term in form.terms])

    def _analyze_kronecker_product(self, variable: Variable) -> AffineForm | None:
        product = find_kronecker_product(variable, self.weights, self._dependents, self.start)
        if product is None or not self._is_standard_normal(self._require_form(product.weights)):
            return None
        source = Source(product.weights, product.positions.size, kronecker_roots=product.roots)
        term = AffineTerm(source, pt.as_tensor(1.0), product.positions)
        return AffineForm(product.positions.shape, [term], None)

    def _analyze_gp(self, gp: MarkedGP) -> AffineForm:
        if gp.randomness not in self.weights or not self._dependents.isdisjoint(gp.parameters):
            raise NotAffineError
        row_count = len(gp.definition.inputs.values)
        term = AffineTerm(
            Source(gp.randomness, row_count, gp, output=gp.output),
            pt.as_tensor(1.0),
            np.arange(row_count),
        )
        mean = self._require_form(gp.mean).broadcast_entries((row_count,))
        return AffineForm((row_count,), [term, *mean.terms], mean.offset)

    def _analyze_elementwise(self, node: Apply) -> AffineForm:
        scalar = node.op.scalar_op
        parts = [self._require_form(x) for x in node.inputs]
        shape = np.broadcast_shapes(*(part.shape for part in parts))
        linear = [part.broadcast_entries(shape) for part in parts if part.terms]
        if isinstance(scalar, ps.Add):
            terms = [term for part in linear for term in part.terms]
        elif isinstance(scalar, ps.Sub | ps.Neg):
            terms = [*(linear[0].terms if len(parts) > 1 and parts[0].terms else ())]
            terms += [
                t.multiply_entries(pt.as_tensor(-1.0)) for t in linear[-1].terms if parts[-1].terms
            ]
        elif len(linear) == 1 and (
            isinstance(scalar, ps.Mul) or (isinstance(scalar, ps.TrueDiv) and parts[0].terms)
        ):
            factor = node.op(*(np.ones(()) if part.terms else part.offset for part in parts))
            terms = [term.multiply_entries(factor) for term in linear[0].terms]
            if linear[0].offset is None:
                return AffineForm(shape, terms, None)
        else:
            raise NotAffineError
        if all(part.offset is None for part in parts):
            return AffineForm(shape, terms, None)
        return AffineForm(shape, terms, node.op(*(part.build_offset() for part in parts)))

    def _analyze_linear_map(
        self, node: Apply, input_index: int, is_combination: bool
    ) -> AffineForm:
        operand = node.inputs[input_index]
        inner = self._require_form(operand)
        others = [x for x in node.inputs if x is not operand]
        if not is_combination and self._is_random(*others):
            raise NotAffineError
        apply_op = GraphFunction([operand], [node.out], self.start)
        shape = np.shape(apply_op(np.zeros(inner.shape))[0])
        if (
            is_combination
            and input_index == 1
            and (source := self._find_correlated_source(node, inner))
        ):
            return AffineForm(
                shape,
                [AffineTerm(source, pt.as_tensor(1.0), np.arange(source.size).reshape(shape))],
                None,
            )

        def apply_to_graph(value: Variable) -> Variable:
            return vectorize_graph(node.out, {operand: value} | {x: x for x in others})

        def apply_to_index(index: IntArray) -> IntArray:
            return np.asarray(apply_op(index.astype(operand.dtype))[0]).astype(int)

        def apply_to_term(term: AffineTerm) -> AffineTerm:
            if not is_combination and term.index is not None:
                return replace(term, index=apply_to_index(term.index))
            if not is_combination and term.elements is not None:
                elements = np.stack(list(map(apply_to_index, term.elements)))
                return term.replace_matrix(apply_to_graph(term.matrix), elements)
            contraction = term.is_sparse and _read_contraction(node, input_index, inner.shape)
            if contraction and (contracted := term.contract_axis(*contraction, shape)):
                return contracted
            return term.replace_matrix(apply_to_graph(term.build_matrix()))

        terms = list(map(apply_to_term, inner.terms))
        return AffineForm(
            shape, terms, None if inner.offset is None else apply_to_graph(inner.offset)
        )

    def _find_correlated_source(self, node: Apply, inner: AffineForm) -> Source | None:
        """Return a source with covariance K if `node` is cholesky(K) @ v for standard normal v."""
        root = strip_identities(node.inputs[0]).owner
        source = inner.terms[0].source
        is_vector = inner.shape in ((source.size,), (source.size, 1))
        if not (is_lower_cholesky(root) and root.out.ndim == 2 and is_vector):
            return None
        if not self._is_standard_normal(inner):
            return None
        return replace(source, covariance=root.inputs[0], output=node.out)

    def _is_standard_normal(self, form: AffineForm) -> bool:
        """Return whether `form` is the elements of one standard normal variable, in order."""
        term = form.terms[0]
        return bool(
            len(form.terms) == 1
            and form.offset is None
            and term.source.is_independent
            and term.source.variable is None
            and term.index is not None
            and np.array_equal(term.index.ravel(), np.arange(term.source.size))
            and not self._is_random(term.scales)
            and (evaluate_graph(term.scales) == 1).all()
        )

    def _is_random(self, *variables: Variable) -> bool:
        return depends_on(variables, self.rvs)


def _read_contraction(
    node: Apply, input_index: int, shape: tuple[int, ...]
) -> tuple[int, Variable | None] | None:
    """Return the one axis of the operand that `node` combines, and its weights (None for a sum)."""
    op = get_core_op(node)
    if isinstance(op, Dot):
        left, right = node.inputs
        if left.ndim != 2 or right.ndim != 2:
            return None
        return (1, right) if input_index == 0 else (0, left.T)
    if op.axis is None or np.size(op.axis) != 1:
        return None
    axis = int(np.ravel(op.axis)[0]) % len(shape)
    if isinstance(op, CAReduce):
        return axis, None
    is_short = shape[axis] <= MAX_SPARSE_WIDTH
    return (axis, pt.as_tensor(np.tri(shape[axis]).T)) if is_short else None
