"""Validation, formatting and roles of a kernel's parameters."""

import datetime
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import pandas as pd

from gpppl.inputs.columns import DAY
from gpppl.utils.types import Array, IntArray, ParameterLike, Tensor

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

type ActiveDims = int | str | Sequence[int | str] | IntArray | None

_RELATIVE_STEP = 1e-6


class ParameterRole(Enum):
    """What a parameter means. A ready-made model chooses its default prior from this."""

    VARIANCE = auto()
    """A scalar factor of the covariance."""
    LENGTHSCALE = auto()
    """A correlation length, in the units of the inputs."""
    RELATIVE_LENGTHSCALE = auto()
    """A correlation length without units, relative to a period."""
    FEATURE_WIDTH = auto()
    """The width of local basis functions, in the units of the inputs."""
    PERIOD = auto()
    SHAPE = auto()
    """A positive exponent without units."""
    CENTER = auto()
    """A location that is subtracted from the inputs."""
    INPUT_SCALE = auto()
    """A divisor that standardizes the centered inputs."""
    SQUARED_PIVOTS = auto()
    """The squares of the diagonal of a triangular factor of a correlation between levels."""
    LOADINGS = auto()
    """The entries below that diagonal."""
    LEVEL_SCALES = auto()
    """A standard deviation per level, relative to the term's amplitude."""


def is_symbolic(value: object) -> TypeGuard[TensorVariable]:
    """Return whether `value` is a PyTensor variable, without importing PyTensor."""
    return hasattr(value, "owner")


def read_parameter(value: ParameterLike | None, label: str, positive: bool = True) -> Tensor | None:
    """Validate a scalar or vector parameter. None means that it gets a default prior."""
    if value is None:
        return None
    parameter = _convert_to_tensor(value, label)
    if not is_symbolic(parameter) and (
        not np.isfinite(parameter).all() or (positive and (parameter <= 0).any())
    ):
        raise ValueError(f"{label} must be {'positive and ' * positive}finite, not {parameter}.")
    if parameter.ndim > 1:
        raise ValueError(f"{label} must be one number or one per input.")
    return parameter


def read_matrix(value: ParameterLike, label: str) -> Tensor:
    """Validate a matrix parameter."""
    matrix = _convert_to_tensor(value, label)
    if matrix.ndim != 2 or not (is_symbolic(matrix) or np.isfinite(matrix).all()):
        raise ValueError(f"{label} must be a finite matrix with a row per level.")
    return matrix


def _convert_to_tensor(value: ParameterLike, label: str) -> Tensor:
    if isinstance(value, list | tuple) and any(map(is_symbolic, value)):
        import pytensor.tensor as pt

        return pt.stack([pt.as_tensor(item).astype("float64") for item in value])
    if is_symbolic(value):
        return value
    if isinstance(value, datetime.timedelta | np.timedelta64):
        value = pd.Timedelta(value) / DAY
    try:
        return np.array(value, dtype=float)[()]
    except TypeError, ValueError:
        raise TypeError(f"{label} must be a number or a PyMC variable, not {value!r}.") from None


def get_static_shape(value: Tensor) -> tuple[int | None, ...]:
    """Return the shape of `value`, with None for a symbolic length that is unknown."""
    return value.type.shape if is_symbolic(value) else np.shape(value)


def sum_to_shape(gradient: Array, parameter: Array) -> Array:
    """Convert a gradient with a value per input to that of a parameter that they may share."""
    return gradient if np.size(parameter) > 1 else np.full(np.shape(parameter), gradient.sum())


def differentiate_numerically(function: Callable[[Array], float], parameter: Array) -> Array:
    """Return the gradient of `function` at `parameter`, by central differences."""
    gradient = np.zeros(np.shape(parameter))
    for index in np.ndindex(gradient.shape):
        step = np.zeros(gradient.shape)
        step[index] = _RELATIVE_STEP * (abs(np.asarray(parameter)[index]) or 1.0)
        difference = function(parameter + step) - function(parameter - step)
        gradient[index] = difference / (2 * step[index])
    return gradient


def read_active_dims(active_dims: ActiveDims) -> tuple[int | str, ...] | None:
    """Validate `active_dims`, and return it as a tuple of column indices and names."""
    if active_dims is None:
        return None
    items = np.atleast_1d(np.array(active_dims, dtype=object)).tolist()
    dims = tuple(x.item() if isinstance(x, np.generic) else x for x in items)
    if not dims or any(type(x) not in (int, str) for x in dims) or len(set(dims)) < len(dims):
        raise ValueError(
            f"active_dims must be distinct column positions or names, not {active_dims}."
        )
    return dims


def format_parameter(value: Tensor) -> str:
    """Return a variable's name, or a constant's numbers."""
    if is_symbolic(value):
        return value.name or "…"
    if np.ndim(value) == 0:
        return f"{value:g}"
    return f"[{', '.join(map(format_parameter, value))}]"
