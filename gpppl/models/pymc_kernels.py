"""Kernels from outside gpppl: `pm.gp.cov` objects, and plain functions."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace

from gpppl.graph.interpreter import GraphFunction, evaluate_graph, find_parameters
from gpppl.kernels import formulas
from gpppl.kernels.algebra import Constant, Kernel, Product, Sum, require_kernel
from gpppl.kernels.custom import Custom
from gpppl.kernels.pairs import Pairs
from gpppl.models.initial_values import compute_initial_values
from gpppl.utils.types import Array, Tensor, Value

type KernelLike = Kernel | pm.gp.cov.BaseCovariance | Callable[[Array, Array], Tensor]
"""A user's kernel: gpppl's, PyMC's, or a function from two arrays of points to a matrix."""

_EQUIVALENT_KERNELS: dict[type, type[formulas.InputKernel]] = {
    pm.gp.cov.ExpQuad: formulas.ExpQuad,
    pm.gp.cov.Matern12: formulas.Matern12,
    pm.gp.cov.Matern32: formulas.Matern32,
    pm.gp.cov.Matern52: formulas.Matern52,
    pm.gp.cov.RatQuad: formulas.RatQuad,
    pm.gp.cov.Periodic: formulas.Periodic,
    pm.gp.cov.Linear: formulas.Linear,
}
_WHITE_NOISE_MESSAGE = (
    "WhiteNoise is not a function of the inputs. Put the noise in the likelihood."
)
_TEST_POINT_COUNT = 8


def is_pymc_kernel(kernel: object) -> bool:
    """Return whether `kernel` is a `pm.gp.cov` object."""
    return isinstance(kernel, pm.gp.cov.BaseCovariance)


def convert_kernel(kernel: KernelLike, input_count: int) -> Kernel:
    """Return `kernel` as a `Kernel` on inputs that have `input_count` columns."""
    if any(isinstance(part, pm.gp.cov.WhiteNoise) for part in _iterate_components(kernel)):
        raise ValueError(_WHITE_NOISE_MESSAGE)
    if isinstance(kernel, pm.gp.cov.Covariance):
        _validate_columns(kernel, input_count)
    return _convert_component(kernel, input_count)


def require_no_white_noise(kernel: pm.gp.cov.BaseCovariance, points: Array) -> None:
    """Detect a user-defined `pm.gp.cov` class for which k(X) differs from k(X, X)."""
    if all(type(part).__module__ == pm.gp.cov.__name__ for part in _iterate_components(kernel)):
        return
    model = pm.modelcontext(None)
    sample = points[:: max(len(points) // _TEST_POINT_COUNT, 1)]
    start = compute_initial_values(model, model.free_RVs, {}, transformed=False)
    known = dict(zip(model.free_RVs, start, strict=True))
    square = evaluate_graph(kernel(sample), known)
    cross = evaluate_graph(kernel(sample, sample), known)
    if np.abs(square - cross).max() > 1e-6 * np.abs(square).max():
        raise ValueError(
            f"The kernel gives different values for k(X) and k(X, X). {_WHITE_NOISE_MESSAGE}"
        )


def _iterate_components(value: object) -> Iterator[object]:
    """Yield each `pm.gp.cov` object in `value`, including those that another one wraps."""
    if is_pymc_kernel(value):
        yield value
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_components(item)


def _validate_columns(kernel: pm.gp.cov.Covariance, input_count: int) -> None:
    label = f"pm.gp.cov.{type(kernel).__name__}"
    if (last_column := kernel.active_dims.max()) >= input_count:
        raise ValueError(f"{label} uses column {last_column}, but X has {input_count} column(s).")
    if kernel.input_dim < input_count and list(kernel.active_dims) == list(range(kernel.input_dim)):
        raise ValueError(
            f"{label} has input_dim={kernel.input_dim}, but X has {input_count} columns, so the "
            f"others would be ignored. Set input_dim={input_count}, and select columns with "
            "active_dims."
        )


def _convert_component(kernel: pm.gp.cov.BaseCovariance, input_count: int) -> Kernel:
    cov = pm.gp.cov
    if type(kernel) in (cov.Add, cov.Prod):
        parts = [
            _convert_component(k, input_count) if is_pymc_kernel(k) else k
            for k in kernel._factor_list
        ]
        return (Sum if type(kernel) is cov.Add else Product).from_operands(*parts)
    if type(kernel) is cov.Constant:
        return Constant(c=kernel.c)
    if kernel_class := _EQUIVALENT_KERNELS.get(type(kernel)):
        # PyMC's `Linear` has no `ls`.
        names = [name for name in kernel_class.parameter_names if hasattr(kernel, name)]
        parameters = {name: getattr(kernel, name) for name in names}
        return kernel_class(**parameters, active_dims=kernel.active_dims)
    if isinstance(kernel, cov.BaseCovariance):
        return GraphKernel(kernel, input_count)
    is_function = callable(kernel) and not isinstance(kernel, Kernel | type)
    return Custom(kernel) if is_function else require_kernel(kernel)


class GraphKernel(Kernel):
    """A `pm.gp.cov` object that has no gpppl equivalent, evaluated from its graph.

    Its parameters are the last nodes of its graph that do not depend on the inputs. They stay in
    the model's graph, so that an edit such as `pm.do` reaches them.
    """

    def __init__(self, covariance: pm.gp.cov.BaseCovariance, input_count: int) -> None:
        self.name = type(covariance).__name__
        self.sides = [pt.dmatrix(shape=(None, input_count)) for _ in range(2)]
        graph = covariance(*self.sides)
        named = list(pm.modelcontext(None).named_vars.values())
        self.values = find_parameters([graph], self.sides, named)
        self.slots = [x.type() for x in self.values]
        replacements = dict(zip(self.values, self.slots, strict=True))
        self.graph = graph_replace(graph, replacements, strict=False)
        self._programs: list[GraphFunction] = []

    def get_parameters(self) -> list[Value]:
        return self.values

    def bind_parameters(self, values: Iterator[Value]) -> Self:
        return self.replace(values=[next(values) for _ in self.slots])

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        inputs = self.sides + self.slots

        def compute_matrix(left: Array, right: Array) -> Tensor:
            if pairs.xp is not np:
                arguments = zip(inputs, (left, right, *self.values), strict=True)
                replacements = {slot: pt.as_tensor(x).astype(slot.dtype) for slot, x in arguments}
                return graph_replace(self.graph, replacements, strict=False)
            # Bound copies of the kernel share this list, so the function is built once.
            self._programs[:] = self._programs or [GraphFunction(inputs, [self.graph])]
            parameters = zip(self.slots, self.values, strict=True)
            values = [np.asarray(x, slot.dtype) for slot, x in parameters]
            return self._programs[0](left, right, *values)[0]

        return pairs.evaluate_matrix_function(compute_matrix)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_programs": []}

    def __repr__(self) -> str:
        return f"pm.gp.cov.{self.name}"
