"""Kernels as JSON, under the `saved_key` and `saved_fields` that each class declares."""

import numpy as np

from gpppl.kernels.algebra import Kernel, Product, Sum
from gpppl.kernels.registry import NAMED_KERNELS
from gpppl.utils.json_values import Json, decode_value, encode_value
from gpppl.utils.types import Array

_KERNEL_CLASSES: list[type[Kernel]] = [Sum, Product, *NAMED_KERNELS.values()]
KERNEL_TYPES: dict[str, type[Kernel]] = {
    kernel_class.saved_key: kernel_class
    for kernel_class in _KERNEL_CLASSES
    if kernel_class.saved_key
}
_OPTIONAL_FIELDS = ("active_names", "level_counts", "levels", "lonlat")
"""Attributes of any kernel that are saved under their own names, unless they are empty."""


class NoSavedFormError(TypeError):
    """The kernel holds Python code, which a file cannot store."""


def encode_kernel(kernel: Kernel) -> Json:
    """Return the kernel's type key and fields."""
    if kernel.saved_key is None:
        raise NoSavedFormError(f"{type(kernel).__name__} has no saved form.")
    fields = {
        key: _encode_field(key, getattr(kernel, name)) for key, name in kernel.saved_fields.items()
    }
    fields |= {
        name: encode_value(value) for name in _OPTIONAL_FIELDS if (value := vars(kernel).get(name))
    }
    return {"type": kernel.saved_key, **fields}


def decode_kernel(saved: Json) -> Kernel:
    """Invert `encode_kernel`. An absent field takes its class's default."""
    kernel_class = KERNEL_TYPES[saved["type"]]
    fields = {
        kernel_class.saved_fields[key]: _decode_field(key, value)
        for key, value in saved.items()
        if key not in ("type", *_OPTIONAL_FIELDS)
    }
    fields |= {name: decode_value(saved[name]) for name in _OPTIONAL_FIELDS if name in saved}
    # A constructor would derive the fields from X again, by the formulas of the current version.
    return object.__new__(kernel_class).replace(**fields)


def _encode_field(key: str, value: object) -> Json:
    match key, value:
        case _, None:
            return None
        case _, Kernel() as kernel:
            return encode_kernel(kernel)
        case "operands", [*operands]:
            return [_encode_field("kernel", operand) for operand in operands]
        case "column_names" | "origins" | "time_zones" | "labels" | "parameter_names", [*items]:
            return encode_value(items)
        case "lengthscale_range", [*bounds]:
            return [encode_numbers(bound) for bound in bounds]
    return encode_numbers(value)


def _decode_field(key: str, value: Json) -> object:
    if value is None:
        return None
    match key:
        case "kernel" | "reference":
            return decode_kernel(value)
        case "operands":
            return tuple(map(decode_kernel, value))
        case "column_names" | "origins" | "time_zones" | "columns":
            return tuple(map(decode_value, value))
        case "labels" | "parameter_names":
            return tuple(map(decode_value, value))
        case "lengthscale_range":
            return tuple(map(decode_numbers, value))
        case "degree" | "harmonic_count" | "neighbor_count" | "rank":
            return value
    return decode_numbers(value)


def encode_numbers(value: object) -> Json:
    """Return a scalar as a Python number, and an array as nested lists."""
    return np.asarray(value).tolist()


def decode_numbers(value: Json) -> Array:
    """Invert `encode_numbers`. A scalar becomes a NumPy scalar."""
    return np.array(value)[()]
