"""A log likelihood whose graph is elementwise, reduced to a scalar function of the predictor."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable, ancestors, graph_replace, node_rewriter, rewrite_graph
from pytensor.graph.rewriting.basic import WalkingGraphRewriter
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from gpppl.analysis.likelihood_graph import (
    FiniteDerivative,
    LikelihoodGraph,
    RowFunction,
    build_derivatives,
    merge_equal_nodes,
    simplify_graph,
)
from gpppl.graph.affine import strip_identities
from gpppl.graph.interpreter import (
    BatchedGraphFunction,
    GraphFunction,
    depends_on,
    find_dependents,
    remove_parameter_checks,
)
from gpppl.utils.types import Array


class NotElementwiseError(Exception):
    """The log density applies an Op to the predictor that has no scalar form."""


@node_rewriter([pt.switch])
def _merge_branches(fgraph: object, node: Apply) -> list[Variable] | None:
    """Rewrite switch(c, g(a), g(b)) to g(switch(c, a, b)), which evaluates g once."""
    condition, if_true, if_false = node.inputs
    if (
        if_true.owner
        and if_false.owner
        and if_true.owner.op == if_false.owner.op
        and len(if_true.owner.inputs) == 1
    ):
        inner = pt.switch(condition, if_true.owner.inputs[0], if_false.owner.inputs[0])
        if (merged := if_true.owner.op(inner)).type == node.out.type:
            return [merged]
    return None


def _simplify_scalar_graph(graph: Variable) -> Variable:
    graph = simplify_graph(graph)
    return rewrite_graph(
        graph, include=(), custom_rewrite=WalkingGraphRewriter(_merge_branches, order="out_to_in")
    )


class ScalarDensity:
    """A `RowDensity` whose functions broadcast as NumPy's ufuncs do."""

    def __init__(self, likelihood: LikelihoodGraph, y: Array) -> None:
        self._name = likelihood.name
        self._predictors = likelihood.predictors
        self._y = likelihood.y
        self._thetas = likelihood.thetas
        self._mask = likelihood.mask
        self._row_count = len(y if self._mask is None else self._mask)
        if any(
            getattr(x, "ndim", 0) > 1
            for x in find_dependents([likelihood.log_density], self._predictors)
        ):
            raise NotElementwiseError
        graph = remove_parameter_checks(likelihood.log_density, lambda condition, value: condition)
        graph = self._replace_shapes_by_constants(graph)
        self._fixed: dict[Variable, Variable] = {}
        self._varying: dict[Variable, Variable] = {}
        self._scalars = {predictor: pt.dscalar("f") for predictor in self._predictors}
        self._graph = self._convert_to_scalar(graph)
        self._evaluate_data = GraphFunction([self._y], list(self._fixed.values()))
        self._get_functions = lru_cache(16)(self._build_functions)
        self._set_observed(y)

    def replace_observed(self, y: Array) -> Self:
        other = copy.copy(self)
        other._set_observed(y)
        return other

    def _set_observed(self, y: Array) -> None:
        y = np.asarray(y, self._y.dtype)
        values = [np.asarray(value) for value in self._evaluate_data(y)]
        constants = tuple(x.flat[0] if (x == x.flat[0]).all() else None for x in values)
        self._data = tuple(
            x for x, constant in zip(values, constants, strict=True) if constant is None
        )
        self.log_density, self.derivative = self._get_functions(constants)
        self._parameters = BatchedGraphFunction(
            self._thetas, list(self._varying.values()), {self._y: y}
        )

    def _build_functions(self, constants: tuple[np.generic | None, ...]) -> list[RowFunction]:
        """Inline the data that are constant over rows, so that the rewrites can fold them."""
        fs = [self._scalars[predictor] for predictor in self._predictors]
        pairs = zip(self._fixed, constants, strict=True)
        replacements = {
            x: pt.as_tensor(value, dtype=x.dtype) for x, value in pairs if value is not None
        }
        log_density = _simplify_scalar_graph(graph_replace(self._graph, replacements, strict=False))
        derivatives = map(_simplify_scalar_graph, build_derivatives(log_density, fs, self._name))
        inputs = [*fs, *(x for x in self._fixed if x not in replacements), *self._varying]
        # Adding zero gives the result f's shape, even where it is constant.
        outputs = [x if depends_on([x], fs) else x + 0 * fs[0] for x in derivatives]
        function = GraphFunction(inputs, [log_density])
        return [
            function,
            FiniteDerivative(function, GraphFunction(inputs, merge_equal_nodes(outputs))),
        ]

    def compute_parameters(self, count: int, values: Sequence[Array]) -> list[tuple[Array, ...]]:
        """Return the arguments that follow the predictor, for each of `count` values of θ."""
        fixed = self._data
        varying = self._parameters(count, *values)
        return (
            [(*fixed, *row) for row in zip(*varying, strict=True)] if varying else [fixed] * count
        )

    def _replace_shapes_by_constants(self, graph: Variable) -> Variable:
        shapes = {
            x: pt.as_tensor(np.full((1,) * x.ndim, self._row_count, dtype="int64"))
            for x in ancestors([graph])
            if x.owner and isinstance(x.owner.op, Shape | Shape_i)
            if x.owner.inputs[0].ndim == 1 and depends_on([x], self._predictors)
        }
        return graph_replace(graph, shapes, strict=False) if shapes else graph

    def _convert_to_scalar(self, variable: Variable) -> Variable:
        """Return the graph that computes one row of `variable`."""
        variable = strip_identities(variable)
        if variable in self._scalars:
            return self._scalars[variable]
        node = variable.owner
        scalar = pt.scalar(dtype=variable.dtype)
        if variable.ndim > 1:
            raise NotElementwiseError
        if not depends_on([variable], self._predictors):
            group = self._varying if depends_on([variable], self._thetas) else self._fixed
            group[scalar] = variable
            if self._mask is not None and not all(variable.type.broadcastable):
                group[scalar] = variable[np.flatnonzero(~self._mask)]
        elif isinstance(node.op, Elemwise):
            scalar = node.op(*map(self._convert_to_scalar, node.inputs))
        elif isinstance(node.op, Alloc):
            scalar = self._convert_to_scalar(node.inputs[0])
        else:
            raise NotElementwiseError
        self._scalars[variable] = scalar
        return scalar
