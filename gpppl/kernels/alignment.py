"""Match a kernel that stores input locations with the columns and origins of X."""

from collections.abc import Sequence

import numpy as np

from gpppl.inputs.columns import NAIVE
from gpppl.inputs.frames import ColumnNames, Inputs, find_columns
from gpppl.inputs.levels import ColumnLevels, is_boolean
from gpppl.utils.types import Array


def match_columns(names: ColumnNames | None, inputs: Inputs, owner: str) -> list[int] | None:
    """Return the index in X of each of the kernel's columns, or None to pair by position."""
    available = inputs.column_names
    if names is None or available is None:
        return None
    # One column has no order, and is often named for its role, such as "knots".
    if len(names) == 1 and names[0] not in available:
        return None
    return find_columns(names, available, f"For {owner}, X")


def find_active_columns(dims: Sequence[int | str], inputs: Inputs, owner: str) -> tuple[int, ...]:
    """Return the index in X of each of `dims`, which are column positions or names."""
    names = list(inputs.names or ())
    if missing := [dim for dim in dims if isinstance(dim, str) and dim not in names]:
        found = f"its columns are {names}" if names else "its columns have no names"
        raise ValueError(f"{owner}'s active_dims has {missing[0]!r}, which X lacks: {found}.")
    columns = tuple(names.index(dim) if isinstance(dim, str) else dim for dim in dims)
    if len({column % len(names) for column in columns}) < len(columns):
        raise ValueError(f"{owner}'s active_dims={list(dims)} has one column twice.")
    return columns


def require_same_column_types(levels: ColumnLevels, inputs: Inputs, owner: str) -> None:
    """Raise if stored level codes would be compared with numbers. `levels` follows X's columns."""
    for column, label in enumerate(inputs.labels):
        has_labels = bool(levels and levels[column] and not is_boolean(levels[column]))
        if has_labels != bool(inputs.count_levels(column)):
            owners = (owner, "X") if has_labels else ("X", owner)
            raise ValueError(
                f"Column {label!r} is categorical in {owners[0]}, but numeric in {owners[1]}."
            )


def require_compatible_zones(
    time_zones: tuple[str | None, ...], inputs: Inputs, columns: Sequence[int], owner: str
) -> None:
    """Raise if naive dates would be compared with dates that have a time zone."""
    # `time_zones` is empty if they are unknown.
    for kernel_zone, column in zip(time_zones, columns, strict=False):
        zone = inputs.get_encoding(column).time_zone
        if kernel_zone and zone and (kernel_zone == NAIVE) != (zone == NAIVE):
            raise ValueError(
                f"The time zone of {owner} is {kernel_zone}, but that of X column "
                f"{inputs.labels[column]!r} is {zone}. Give both a time zone, or neither."
            )


def select_origins(origins: tuple[int, ...], columns: tuple[int, ...]) -> tuple[int, ...]:
    """Return the origins of `columns`, or () if all are zero."""
    selected = tuple(origins[column] for column in columns) if origins else ()
    return selected if any(selected) else ()


def shift_locations(
    locations: Array, old_origins: tuple[int, ...], new_origins: tuple[int, ...]
) -> Array:
    """Turn offsets from `old_origins` into offsets from `new_origins`."""
    if old_origins == new_origins:
        return locations
    old, new = (np.array(origins or (0,), dtype=object) for origins in (old_origins, new_origins))
    shift = (old - new).astype(float)
    rounding_error = old - new - np.array([int(value) for value in shift], dtype=object)
    return locations + shift + rounding_error.astype(float)
