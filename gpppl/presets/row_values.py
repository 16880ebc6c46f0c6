"""The per-row arguments of a likelihood besides y: exposure, trials, weights and censoring."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpppl.inputs.columns import format_rows
from gpppl.inputs.frames import convert_to_column, read_targets
from gpppl.utils.types import Array, BoolArray, ColumnLike, IntArray

DATA_NAMES = ("exposure", "trials", "weights")
"""The arguments that become `pm.Data`, and so take new values in `predict`."""
ROW_ARGUMENT_NAMES = (*DATA_NAMES, "censored")
CENSORING_CODES = {"left": -1, "none": 0, "right": 1, "false": 0, "true": 1}
_REQUIREMENTS = {
    "exposure": "positive",
    "trials": "a whole number of at least 1",
    "weights": "positive",
    "censored": "-1 (left), 0 (none) or 1 (right)",
}


@dataclass(frozen=True, eq=False)
class RowValues:
    """The arguments that were given, by name. Each array has shape (row,)."""

    arrays: Mapping[str, Array] = field(default_factory=dict)
    column_names: Mapping[str, str] = field(default_factory=dict)
    """The name of the table column that each argument came from, where it had one."""

    @property
    def exposure(self) -> Array | float:
        return self.arrays.get("exposure", 1.0)

    @property
    def trials(self) -> Array | float:
        return self.arrays.get("trials", 1.0)

    @property
    def weights(self) -> Array | float:
        return self.arrays.get("weights", 1.0)

    @property
    def censored(self) -> Array | None:
        return self.arrays.get("censored")

    @property
    def typical_weight(self) -> float:
        """The geometric mean of the weights."""
        return float(np.exp(np.mean(np.log(self.weights))))

    def select_rows(self, rows: IntArray | BoolArray) -> Self:
        """Return the values of `rows`, in that order."""
        return type(self)({name: x[rows] for name, x in self.arrays.items()}, self.column_names)

    def complete_new_values(self, data: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
        """Validate the values for new inputs, and give those that `data` lacks the value 1."""
        defaults: dict[str, ArrayLike] = {name: 1.0 for name in DATA_NAMES if name in self.arrays}
        completed = defaults | dict(data)
        values = {}
        for name in defaults:
            column = np.ravel(completed[name])
            values[name] = read_targets(column, len(column), name)
            require_valid_values(name, values[name])
        if "trials" in values and "weights" in values:
            require_whole_trials(values["trials"] * values["weights"])
        return completed


def read_row_values(arguments: Mapping[str, ColumnLike], row_count: int) -> RowValues:
    """Validate each argument, which is one number or a column of `row_count` values."""
    arrays = {}
    column_names = {}
    for name, argument in arguments.items():
        is_scalar = np.asarray(argument).ndim == 0
        column = convert_to_column(
            [argument] * row_count if is_scalar else argument, row_count, name
        )
        if isinstance(argument, pd.Series | pd.DataFrame) and isinstance(column.name, str):
            column_names[name] = column.name
        if name == "censored" and not pd.api.types.is_numeric_dtype(column):
            column = _decode_censoring(column)
        arrays[name] = read_targets(column, row_count, name).copy()
        require_valid_values(name, arrays[name], column.index)
    if "censored" in arrays and not arrays["censored"].any():
        del arrays["censored"]
    return RowValues(arrays, column_names)


def require_valid_values(name: str, values: Array, row_labels: pd.Index | None = None) -> None:
    """Raise `ValueError` unless `values` are valid for the per-row argument `name`."""
    if name == "censored":
        is_valid = np.isin(values, (-1, 0, 1))
    else:
        is_valid = (values > 0) & ((values % 1 == 0) | (name != "trials"))
    if (rows := np.flatnonzero(~is_valid)).size:
        labels = rows if row_labels is None else row_labels[rows]
        advice = " Drop those rows." if name != "censored" and values[rows[0]] == 0 else ""
        raise ValueError(
            f"{name} must be {_REQUIREMENTS[name]}, "
            f"but is {values[rows[0]]:g} in {format_rows(labels)}.{advice}"
        )


def require_whole_trials(totals: Array, row_labels: pd.Index | None = None) -> None:
    """Raise `ValueError` unless `totals`, each row's weight times its trials, are whole numbers."""
    if (rows := np.flatnonzero(~np.isclose(totals, totals.round(), rtol=1e-12, atol=0.0))).size:
        labels = rows if row_labels is None else row_labels[rows]
        raise ValueError(
            "weights × trials must be a whole number, "
            f"but is {totals[rows[0]]:g} in {format_rows(labels)}."
        )


def _decode_censoring(column: pd.Series) -> pd.Series:
    """Convert "left", "none" and "right", in any letter case, to their codes."""
    codes = CENSORING_CODES | {str(code): code for code in (-1, 0, 1)}
    decoded = column.astype(str).str.strip().str.casefold().map(codes)
    if len(invalid := column[decoded.isna()]):
        raise ValueError(
            f"censored must be {_REQUIREMENTS['censored']}, "
            f"but is {invalid.iloc[0]!r} in {format_rows(invalid.index)}."
        )
    return decoded
