"""NumPy and SciPy implementations of PyTensor's elementwise Ops."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import scipy.special
from pytensor.graph import Apply

from gpppl.utils.types import Array


def _compute_softplus(x: Array) -> Array:
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


def _compute_log1mexp(x: Array) -> Array:
    return np.where(x < -0.693, np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _broadcast_second(first: Array, second: Array) -> Array:
    """Unlike `np.broadcast_arrays`, this accepts read-only views."""
    shape = np.broadcast_shapes(np.shape(first), np.shape(second))
    return np.asarray(second) if np.shape(second) == shape else np.broadcast_to(second, shape)


_ELEMENTWISE_FUNCTIONS: dict[type, Callable[..., object]] = {
    ps.Add: lambda *terms: reduce(np.add, terms),
    ps.Mul: lambda *factors: reduce(np.multiply, factors),
    ps.Switch: np.where,
    ps.Clip: np.clip,
    ps.Identity: lambda x: x,
    ps.Reciprocal: lambda x: 1.0 / x,
    ps.Second: _broadcast_second,
    ps.Softplus: _compute_softplus,
    ps.Sigmoid: lambda x: 1.0 / (1.0 + np.exp(-x)),
    ps.Log1mexp: _compute_log1mexp,
}


def find_elementwise_function(node: Apply) -> Callable[..., object] | None:
    """Return a function for an `Elemwise` node with one output, or None if there is none."""
    scalar = node.op.scalar_op
    dtype = node.outputs[0].dtype
    if isinstance(scalar, ps.Cast):
        return lambda x: np.asarray(x, dtype)
    function = _ELEMENTWISE_FUNCTIONS.get(type(scalar))
    name, argument_count, _ = getattr(scalar, "nfunc_spec", None) or ("", -1, 0)
    if function is None and argument_count == len(node.inputs):
        module = scipy.special if name.startswith("scipy.special.") else np
        function = getattr(module, name.rpartition(".")[2], None)
    if function is None or dtype == "bool" or all(x.dtype == dtype for x in node.inputs):
        return function
    # NumPy would take the log of an 8-bit integer in half precision, and add booleans as `or`.
    first = int(isinstance(scalar, ps.Switch))
    if dtype == "float64" and first and "float64" in (x.dtype for x in node.inputs[1:]):
        return function
    return lambda *xs: function(*xs[:first], *[np.asarray(x, dtype) for x in xs[first:]])
