"""A log likelihood whose rows are independent but whose graph is not elementwise.

Mixtures and categorical distributions have an axis of components, so their graphs are evaluated
on whole vectors. `ScalarDensity` is faster, and is used wherever it applies.
"""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors, graph_replace, vectorize_graph
from pytensor.tensor.shape import Shape, Shape_i

from gpppl.analysis.likelihood_graph import (
    FiniteDerivative,
    LikelihoodGraph,
    build_derivatives,
    merge_equal_nodes,
    simplify_graph,
)
from gpppl.graph.interpreter import (
    BatchedGraphFunction,
    GraphFunction,
    KnownValues,
    depends_on,
    evaluate_graph,
    find_parameters,
    remove_parameter_checks,
)
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array


class VectorDensity:
    """A `RowDensity` for which the predictor's last axis must hold every row."""

    def __init__(self, likelihood: LikelihoodGraph, y: Array, start: Sequence[Array]) -> None:
        """`start` has a value for each of `likelihood.thetas`, from which shapes are computed."""
        self._y = likelihood.y
        self._thetas = likelihood.thetas
        fs = [pt.dvector(shape=(len(y),)) for _ in likelihood.predictors]
        known = dict.fromkeys(fs, np.zeros(len(y))) | {self._y: y}
        known |= dict(zip(self._thetas, start, strict=True))
        replacements = {
            predictor: likelihood.fill_missing_rows(f).astype(predictor.dtype)
            for predictor, f in zip(likelihood.predictors, fs, strict=True)
        }
        graph = graph_replace(likelihood.log_density, replacements)
        graph = _replace_shapes_by_constants(graph, known)
        row_count = len(y if likelihood.mask is None else likelihood.mask)
        graph = _replace_checks_by_row_masks(graph, fs, row_count, known)
        if evaluate_graph(graph, known).shape != (row_count,):
            raise _build_coupling_error(likelihood.name)
        if likelihood.mask is not None:
            graph = graph[np.flatnonzero(~likelihood.mask)]

        graph = simplify_graph(graph)
        derivatives = [simplify_graph(x) for x in build_derivatives(graph, fs, likelihood.name)]
        derivatives = [_replace_shapes_by_constants(x, known) for x in derivatives]
        derivatives = merge_equal_nodes(derivatives)
        self._nodes = find_parameters([graph, *derivatives], fs, [self._y, *self._thetas])
        self.log_density = _StackedFunction(fs, self._nodes, [graph])
        self.derivative = FiniteDerivative(
            self.log_density, _StackedFunction(fs, self._nodes, derivatives)
        )
        self._set_observed(y)
        (parameters,) = self.compute_parameters(1, [np.asarray(value)[None] for value in start])
        if not self._has_independent_rows(len(fs), len(y), parameters):
            raise _build_coupling_error(likelihood.name)

    def replace_observed(self, y: Array) -> Self:
        other = copy.copy(self)
        other._set_observed(y)
        return other

    def compute_parameters(self, count: int, values: Sequence[Array]) -> list[tuple[Array, ...]]:
        """Return the arguments that follow the predictor, for each of `count` values of θ."""
        columns = self._parameters(count, *values)
        return list(zip(*columns, strict=True)) if columns else [()] * count

    def _set_observed(self, y: Array) -> None:
        known = {self._y: np.asarray(y, self._y.dtype)}
        self._parameters = BatchedGraphFunction(self._thetas, self._nodes, known)

    def _has_independent_rows(
        self, predictor_count: int, row_count: int, parameters: tuple[Array, ...]
    ) -> bool:
        """Perturb subsets of rows, such that any two rows are separated by one of the subsets."""
        bits = np.arange(row_count) >> np.arange(row_count.bit_length())[:, None] & 1
        shape = 2, predictor_count, row_count
        original, perturbed = np.random.default_rng(0).uniform(0.05, 0.95, shape)
        (expected,) = self.log_density(*original, *parameters)
        for is_perturbed in np.vstack([bits == 1, bits == 0]):
            (actual,) = self.log_density(*np.where(is_perturbed, perturbed, original), *parameters)
            is_equal = np.isclose(actual, expected, rtol=1e-12, atol=0.0, equal_nan=True)
            if not is_equal[~is_perturbed].all():
                return False
        return True


class _StackedFunction:
    """Evaluates graphs of the vectors `fs` on arrays with any leading axes."""

    def __init__(
        self, fs: list[Variable], parameters: list[Variable], outputs: list[Variable]
    ) -> None:
        self._predictor_count = len(fs)
        self._evaluate_vectors = GraphFunction([*fs, *parameters], outputs)
        matrices = [pt.dmatrix(shape=(None, *f.type.shape)) for f in fs]
        replacements = dict(zip(fs, matrices, strict=True)) | {x: x for x in parameters}
        self._evaluate_matrices = GraphFunction(
            [*matrices, *parameters], vectorize_graph(outputs, replacements)
        )

    def __call__(self, *arguments: Array) -> list[Array]:
        shape = arguments[0].shape
        if len(shape) == 1:
            return self._evaluate_vectors(*arguments)
        matrices = [f.reshape(-1, shape[-1]) for f in arguments[: self._predictor_count]]
        results = self._evaluate_matrices(*matrices, *arguments[self._predictor_count :])
        return [np.array(np.broadcast_to(x, matrices[0].shape)).reshape(shape) for x in results]


def _replace_shapes_by_constants(graph: Variable, known: KnownValues) -> Variable:
    shapes = [x for x in ancestors([graph]) if x.owner and isinstance(x.owner.op, Shape | Shape_i)]
    if not shapes:
        return graph
    values = GraphFunction([], shapes, known)()
    constants = {x: pt.as_tensor(v, dtype=x.dtype) for x, v in zip(shapes, values, strict=True)}
    return graph_replace(graph, constants, strict=False)


def _replace_checks_by_row_masks(
    graph: Variable, fs: list[Variable], row_count: int, known: KnownValues
) -> Variable:
    """An invalid parameter that depends on f makes only its own row's log density −inf."""

    def reduce_condition(condition: Variable, value: Variable) -> Variable:
        if not depends_on([condition], fs):
            return pt.all(condition)
        shapes = [np.shape(x)[:1] for x in GraphFunction([], [condition, value], known)()]
        if shapes != [(row_count,)] * 2:
            return pt.all(condition)
        is_valid = pt.all(condition, axis=tuple(range(1, condition.ndim)))
        return pt.shape_padright(is_valid, value.ndim - 1)

    return remove_parameter_checks(graph, reduce_condition)


def _build_coupling_error(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name}'s log density in one row depends on the GP in other rows, as with a "
        "softmax over rows or a centred f. For the fast path, use gpppl.GP "
        "and make each row's parameters a function of its own f"
    )
