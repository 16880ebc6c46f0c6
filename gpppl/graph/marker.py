"""An Op that marks a GP in a model's graph, so that the GP can be recovered from any copy."""

from collections.abc import Callable
from dataclasses import dataclass

import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.compile import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, FunctionGraph, Op, Variable, ancestors, node_rewriter
from pytensor.graph.replace import _vectorize_node

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel
from gpppl.solvers.base import KernelSolver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array

type MeanFunction = Callable[[Array], ArrayLike | Variable]
"""Maps points of shape (point_count, input_count) to one mean, or to one for each point."""
type OutputStorage = list[list[Array | None]]
"""The argument of `Op.perform` that has a one-element list for each output."""


@dataclass(frozen=True, eq=False)
class GPDefinition:
    """The parts of a GP that no model transformation changes."""

    inputs: Inputs
    unique_inputs: UniqueInputs
    kernel: Kernel
    """Only its structure is used. Its parameter values are inputs of the marker."""
    mean_function: MeanFunction | None
    is_integrated: bool
    solver: KernelSolver


class Marker(Op):
    """The identity on its first input. A rewrite removes it when the graph is compiled.

    That input is f, or the mean of y where f is integrated out.
    """

    def __init__(self, definition: GPDefinition) -> None:
        self.definition = definition

    def __str__(self) -> str:
        return "GP"

    def make_node(self, *inputs: Variable) -> Apply:
        tensors = [pt.as_tensor(x) for x in inputs]
        return Apply(self, tensors, [tensors[0].type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: OutputStorage) -> None:
        outputs[0][0] = inputs[0].copy()

    def infer_shape(
        self, node: Apply, shapes: list[tuple[Variable, ...]]
    ) -> list[tuple[Variable, ...]]:
        return [shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index == 0] for index in range(len(node.inputs))]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        return [cotangents[0], *(disconnected_type() for _ in inputs[1:])]

    def pushforward(
        self, inputs: list[Variable], outputs: list[Variable], tangents: list[Variable]
    ) -> list[Variable]:
        return [tangents[0]]


@node_rewriter([Marker])
def _remove_marker(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return [node.inputs[0]]


for _stage in ("useless", "canonicalize"):
    optdb[_stage].register("gpppl_remove_marker", _remove_marker, "fast_compile", "fast_run")


@_vectorize_node.register(Marker)
def _vectorize_marker(op: Marker, node: Apply, value: Variable, *rest: Variable) -> list[Variable]:
    return [value]


class MarkedGP:
    """The definition and the input variables of one `Marker` node."""

    def __init__(self, node: Apply) -> None:
        self.definition: GPDefinition = node.op.definition
        self.output: Variable = node.out
        # `source` is X where that is pm.Data. `randomness` is ω, or σ where f is integrated out.
        _, self.randomness, self.mean, self.source, *self.parameters = node.inputs


def find_gps(outputs: list[Variable]) -> list[MarkedGP]:
    """Return the GPs on which `outputs` depend."""
    nodes = (variable.owner for variable in ancestors(outputs))
    return [MarkedGP(node) for node in nodes if node and isinstance(node.op, Marker)]
