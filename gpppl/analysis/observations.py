"""The observed variable that the linear predictor enters, and its data."""

from dataclasses import dataclass

import numpy as np
from pytensor.graph import Variable

from gpppl.analysis.missing import MissingValues
from gpppl.inputs.frames import read_targets
from gpppl.utils.errors import InvalidModelError, UnsupportedModelError
from gpppl.utils.types import Array, IntArray


@dataclass(frozen=True, eq=False)
class Observations:
    """An observed variable and its validated values."""

    variable: Variable
    """The model's observed variable. If values are missing, it covers the observed rows only."""
    missing: MissingValues | None
    y: Array
    """The observed values, of shape (row_count,)."""

    @property
    def name(self) -> str:
        """The name that the user gave the variable, without PyMC's "_observed" suffix."""
        return (self.missing or self.variable).name

    @property
    def distribution(self) -> Variable:
        """The random variable on all rows, observed or not."""
        return self.missing.distribution if self.missing else self.variable

    @property
    def row_indices(self) -> IntArray | None:
        """The indices of the observed rows among all rows. None if no value is missing."""
        return np.flatnonzero(~self.missing.mask) if self.missing else None


def select_observed_rows[T: (IntArray, Variable)](values: T, missing: MissingValues | None) -> T:
    """Drop the missing rows from per-row `values`. A scalar applies to every row."""
    is_scalar = isinstance(values, Variable) and all(values.type.broadcastable)
    return values if missing is None or is_scalar else values[np.flatnonzero(~missing.mask)]


def read_observations(
    variable: Variable, missing: MissingValues | None, y: Array, row_count: int
) -> Observations:
    """Validate that `y` has `row_count` finite values."""
    if not row_count:
        name = (missing or variable).name
        raise UnsupportedModelError(f"{name} has no observed values. Give it data")
    try:
        return Observations(variable, missing, read_targets(y, row_count, variable.name))
    except ValueError as error:
        raise InvalidModelError(*error.args) from None
