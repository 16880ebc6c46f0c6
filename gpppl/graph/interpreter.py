"""Evaluate PyTensor graphs with NumPy, so that nothing has to be compiled.

The graphs here are small, and compiling one takes longer than a whole fit. Each node runs its
Op's own Python implementation; elementwise nodes call the NumPy or SciPy ufunc directly.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph import (
    Apply,
    Constant,
    Op,
    Variable,
    ancestors,
    graph_replace,
    rewrite_graph,
    vectorize_graph,
)
from pytensor.graph.traversal import toposort
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.shape import SpecifyShape
from pytensor.xtensor.basic import XOp
from pytensor.xtensor.type import XTensorType, as_xtensor

from gpppl.graph.elementwise import find_elementwise_function
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, Rng

type KnownValues = Mapping[Variable, ArrayLike]
type NodeFunction = Callable[..., object]
"""Maps a node's input values to its output value, or to a list if it has several outputs."""
type _Step = tuple[NodeFunction, list[int], Any]
"""A node's function, the slots of its inputs, and the index or slice of its outputs."""


def get_core_op(node: Apply) -> Op:
    """Return the node's Op, or the Op that a `Blockwise` node applies to each batch element."""
    return node.op.core_op if isinstance(node.op, Blockwise) else node.op


def _multiply_matrices(left: Array, right: Array) -> Array:
    """Compute `left @ right`. One matrix times a batch of columns is a single matrix product."""
    if right.ndim > 2 and right.shape[-1] == 1 and left.size == left.shape[-2] * left.shape[-1]:
        return (right[..., 0] @ left.reshape(left.shape[-2:]).T)[..., None]
    return left @ right


def _is_random(node: Apply) -> bool:
    return any(isinstance(x.type, RandomGeneratorType) for x in node.inputs)


def _is_dense_tensor(variable: Variable) -> bool:
    return type(variable.type) is pt.TensorType


def _unpack_single[T](values: list[T]) -> T | list[T]:
    return values[0] if len(values) == 1 else values


def _build_draw_function(node: Apply, rng: Rng | None) -> NodeFunction:
    """Draw from `rng`. The generators that the graph passes between nodes are not used."""
    op = node.op
    if rng is None or not isinstance(op, RandomVariable | OpFromGraph):
        raise UnsupportedModelError(
            f"its graph draws from {node.outputs[-1]} where gpppl needs a value. For the fast "
            "path, use no pm.Minibatch, and make every random variable a named one of the model"
        )
    if isinstance(op, OpFromGraph):
        return _build_subgraph_function(op.inner_inputs, op.inner_outputs, rng)

    def draw_values(_: object, size: Array | None, *parameters: Array) -> list[Rng | Array]:
        shape = None if size is None else tuple(size)
        return [rng, np.asarray(op.rng_fn(rng, *map(np.asarray, parameters), shape), op.dtype)]

    return draw_values


def _build_subgraph_function(
    inputs: Sequence[Variable], outputs: Sequence[Variable], rng: Rng | None = None
) -> NodeFunction:
    function = GraphFunction(inputs, outputs, rng=rng)
    return lambda *values: _unpack_single(function(*values))


def _build_xtensor_function(node: Apply) -> NodeFunction:
    """Ops on named dimensions have no implementation until they are lowered to tensor Ops."""
    inputs = []
    operands = []
    for x in node.inputs:
        is_named = isinstance(x.type, XTensorType)
        inputs.append(pt.tensor(dtype=x.dtype, shape=x.type.shape) if is_named else x.type())
        operand = as_xtensor(inputs[-1], dims=x.type.dims) if is_named else inputs[-1]
        operands.append(x if isinstance(x, Constant) else operand)
    outputs = [x.values for x in node.op.make_node(*operands).outputs]
    lowered = rewrite_graph(outputs, include=("lower_xtensor",))
    return _build_subgraph_function(inputs, lowered)


def _build_blockwise_function(node: Apply) -> NodeFunction:
    """Replaces PyTensor's loop, which compiles inner graphs and is not thread-safe."""
    op = node.op.core_op
    batch_ndim = node.op.batch_ndim(node)

    def get_batch_shape(inputs: Sequence[Array]) -> tuple[int, ...]:
        return np.broadcast_shapes(*(np.shape(x)[:batch_ndim] for x in inputs))

    def broadcast_batch(value: Array, shape: tuple[int, ...], core_ndim: int) -> Array:
        return np.broadcast_to(value, shape + np.shape(value)[np.ndim(value) - core_ndim :])

    if isinstance(op, OpFromGraph):
        batched = [x.type() for x in node.inputs]
        replacements = dict(zip(op.inner_inputs, batched, strict=True))
        outputs = vectorize_graph(list(op.inner_outputs), replacements)
        vectorized = GraphFunction(batched, outputs)

        def run_vectorized(*inputs: Array) -> Array | list[Array]:
            shape = get_batch_shape(inputs)
            results = zip(vectorized(*inputs), op.inner_outputs, strict=True)
            return _unpack_single([broadcast_batch(x, shape, core.ndim) for x, core in results])

        return run_vectorized

    core_node = node.op._create_dummy_core_node(node.inputs, propagate_unbatched_core_inputs=True)
    function = _build_node_function(core_node)

    def run_loop(*inputs: Array) -> Array | list[Array]:
        shape = get_batch_shape(inputs)
        arrays = [broadcast_batch(x, shape, np.ndim(x) - batch_ndim) for x in inputs]
        results = [function(*[x[index] for x in arrays]) for index in np.ndindex(shape)]
        columns = [results] if len(node.outputs) == 1 else zip(*results, strict=True)
        stacks = [np.asarray(column) for column in columns]
        return _unpack_single([x.reshape(shape + x.shape[1:]) for x in stacks])

    return run_loop


def _build_node_function(node: Apply, rng: Rng | None = None) -> NodeFunction:
    """Return the NumPy implementation of `node`. A random node draws from `rng`."""
    op = node.op
    if _is_random(node):
        return _build_draw_function(node, rng)
    if (
        isinstance(op, Elemwise)
        and len(node.outputs) == 1
        and (function := find_elementwise_function(node))
    ):
        return function
    if isinstance(op, DimShuffle) and op.is_left_expand_dims:
        new_axes = (None,) * len(op.augment)
        return lambda x: np.asarray(x)[new_axes]
    if isinstance(get_core_op(node), Dot):
        return _multiply_matrices
    if isinstance(op, SpecifyShape):
        # Predictions run the same graph on another number of rows.
        return lambda x, *shape: x
    if isinstance(op, CAReduce) and isinstance(op.scalar_op, ps.Add):
        return lambda x: np.add.reduce(x, op.axis, node.outputs[0].dtype)
    if isinstance(op, OpFromGraph):
        return _build_subgraph_function(op.inner_inputs, op.inner_outputs)
    if isinstance(op, XOp):
        return _build_xtensor_function(node)
    if isinstance(op, IfElse):
        count = len(node.outputs)
        return lambda is_true, *xs: _unpack_single(list(xs[:count] if is_true else xs[count:]))
    if isinstance(op, Blockwise) and not (op.gufunc_spec or getattr(op.core_op, "gufunc_spec", 0)):
        return _build_blockwise_function(node)

    def run_perform(*inputs: object) -> object:
        storage = [[None] for _ in node.outputs]
        pairs = zip(inputs, node.inputs, strict=True)
        values = [np.asarray(x) if _is_dense_tensor(variable) else x for x, variable in pairs]
        op.perform(node, values, storage)
        return _unpack_single([cell[0] for cell in storage])

    op.prepare_node(node, None, None, "py")
    return run_perform


class GraphFunction:
    """A function from values of `inputs`, which may be any nodes of the graph, to `outputs`.

    Whatever does not depend on the inputs is computed once, `pm.Data` included. With `rng`,
    each call draws new values for the random variables that are neither inputs nor `known`.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        known: KnownValues | None = None,
        rng: Rng | None = None,
    ) -> None:
        known = {key: value for key, value in (known or {}).items() if key not in inputs}
        slots = {variable: slot for slot, variable in enumerate([*inputs, *known])}
        self._values: list[Any] = [None] * len(inputs) + list(known.values())
        self._steps: list[_Step] = []
        varying = set(inputs)

        def get_slot(variable: Variable) -> int:
            if variable not in slots:
                slots[variable] = len(self._values)
                self._values.append(_get_leaf_value(variable))
            return slots[variable]

        for node in toposort(outputs, blockers=list(slots)):
            function = _build_node_function(node, rng)
            sources = [get_slot(x) for x in node.inputs]
            # An output that is also an input or `known` keeps its given value.
            first = len(self._values)
            count = len(node.outputs)
            self._values += [None] * count
            for slot, output in enumerate(node.outputs, first):
                slots.setdefault(output, slot)
            step = function, sources, first if count == 1 else slice(first, first + count)
            if varying.isdisjoint(node.inputs) and not _is_random(node):
                self._run_steps([step], self._values)
            else:
                varying.update(node.outputs)
                self._steps.append(step)
        self._outputs = [get_slot(variable) for variable in outputs]

    def __call__(self, *inputs: object) -> list[Array]:
        values: list[Any] = [*inputs, *self._values[len(inputs) :]]
        self._run_steps(self._steps, values)
        return [values[slot] for slot in self._outputs]

    @staticmethod
    @np.errstate(all="ignore")
    def _run_steps(steps: list[_Step], values: list[Any]) -> None:
        for function, sources, destination in steps:
            values[destination] = function(*[values[source] for source in sources])


def _get_leaf_value(variable: Variable) -> object:
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return variable.get_value(borrow=True)
    raise UnsupportedModelError(
        f"{variable} has no value. Make it pm.Data or a variable of the model"
    )


def evaluate_graph(output: Variable | ArrayLike, known: KnownValues | None = None) -> Array:
    """Return the value of `output`, given the `known` values of its ancestors."""
    return np.asarray(GraphFunction([], [pt.as_tensor(output)], known)()[0])


class BatchedGraphFunction:
    """A `GraphFunction` whose inputs and outputs have a leading batch axis, of length `count`."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        known: KnownValues | None = None,
        data: KnownValues | None = None,
    ) -> None:
        """`data` replaces the values of `pm.Data` variables, and may change their lengths."""
        stacked = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in inputs]
        constants = {key: pt.as_tensor(value) for key, value in (known or {}).items()}
        self._ranks = [output.ndim for output in outputs]
        # Sparse matrices and named dimensions have no batched form, and are evaluated in a loop.
        self._is_vectorized = not any(
            isinstance(x.type, XTensorType | SparseTensorType)
            for x in ancestors(outputs, [*inputs, *constants])
        )
        if self._is_vectorized:
            replacements = constants | dict(zip(inputs, stacked, strict=True))
            results = vectorize_graph(list(outputs), replacements)
            self._function = GraphFunction(stacked, results, data)
        else:
            self._function = GraphFunction(inputs, outputs, {**(known or {}), **(data or {})})

    def __call__(self, count: int, *inputs: Array) -> list[Array]:
        if not self._is_vectorized:
            arrays = [np.broadcast_to(x, (count, *x.shape[1:])) for x in inputs]
            rows = [self._function(*[x[index] for x in arrays]) for index in range(count)]
            return [np.array(column) for column in zip(*rows, strict=True)]
        results = []
        for value, rank in zip(self._function(*inputs), self._ranks, strict=True):
            shape = (count, *np.shape(value)[np.ndim(value) - rank :])
            results.append(value if np.shape(value) == shape else np.broadcast_to(value, shape))
        return results


def depends_on(
    outputs: Iterable[Variable],
    on: Iterable[Variable],
    blockers: Collection[Variable] | None = None,
) -> bool:
    """Return whether any of `on` is an ancestor of `outputs`. The search stops at `blockers`."""
    return not set(on).isdisjoint(ancestors(outputs, blockers))


def find_dependents(outputs: Sequence[Variable], inputs: Sequence[Variable]) -> list[Variable]:
    """Return `inputs`, then their descendants that `outputs` need, in topological order."""
    dependents = dict.fromkeys(inputs)
    for node in toposort(outputs, blockers=inputs):
        if any(x in dependents for x in node.inputs):
            dependents.update(dict.fromkeys(node.outputs))
    return list(dependents)


def find_parameters(
    outputs: Sequence[Variable], inputs: Sequence[Variable], sources: Sequence[Variable]
) -> list[Variable]:
    """Return the last tensors before `outputs` that depend on `sources` and not on `inputs`."""
    varying = set(find_dependents(outputs, inputs))
    candidates = {
        x for x in find_dependents(outputs, sources) if x not in varying and _is_dense_tensor(x)
    }
    return [x for x in ancestors(outputs, candidates) if x in candidates]


def stabilize_log_density(log_density: Variable) -> Variable:
    """Rewrite as PyMC's samplers do: to −inf for an invalid parameter, and to avoid overflow."""
    return rewrite_pregrad(remove_parameter_checks(log_density))


def remove_parameter_checks(
    log_density: Variable, reduce_condition: Callable[[Variable, Variable], Variable] | None = None
) -> Variable:
    """Replace each parameter check by a switch to −inf.

    PyMC checks all of a parameter's elements at once. `reduce_condition(condition, value)` instead
    maps each unreduced condition to a mask that broadcasts against the checked value.
    """
    while checks := [
        x
        for x in ancestors([log_density])
        if x.owner and isinstance(x.owner.op, CheckParameterValue)
    ]:
        value, *conditions = checks[0].owner.inputs
        if reduce_condition:
            parts = [part for x in conditions for part in _list_conditions(x)]
            conditions = [reduce_condition(part, value) for part in parts]
        guarded = reduce(lambda x, is_valid: pt.switch(is_valid, x, -np.inf), conditions, value)
        is_root = checks[0] is log_density
        log_density = guarded if is_root else graph_replace(log_density, {checks[0]: guarded})
    return log_density


def _list_conditions(condition: Variable) -> list[Variable]:
    op = condition.owner and condition.owner.op
    if isinstance(op, All | pt.basic.MakeVector | pt.basic.ScalarFromTensor):
        return [part for x in condition.owner.inputs for part in _list_conditions(x)]
    return [condition]
