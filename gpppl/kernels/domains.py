"""The box of inputs on which an approximation is valid."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from gpppl.inputs.frames import Inputs, read_inputs
from gpppl.kernels.alignment import shift_locations
from gpppl.utils.types import Array, ColumnLike, TableLike

type Domain = TableLike | Sequence[ColumnLike] | Inputs
"""(low, high), each a scalar or one value per input."""

MARGIN = 0.1
"""The fraction of X's range by which the default domain extends beyond each end."""


def read_domain(X: Array | Inputs, domain: Domain | None) -> tuple[Array, Array]:
    """Return the lower and upper corners of a box that contains X, encoded as X's values are."""
    inputs = read_inputs(X)
    points = inputs.values
    low = points.min(axis=0)
    high = points.max(axis=0)
    if domain is None:
        return low - MARGIN * (high - low), high + MARGIN * (high - low)
    # A categorical column has no range, so its corners are ignored.
    is_numeric = [not inputs.count_levels(column) for column in range(points.shape[1])]
    corners = _read_corners(replace(inputs, levels=()), domain)
    if (((corners[0] > low) | (corners[1] < high)) & is_numeric).any():
        raise ValueError(f"domain must hold all of X, which runs from {low} to {high}.")
    return corners[0] + 0 * low, corners[1] + 0 * high


def _read_corners(inputs: Inputs, domain: Domain) -> Array:
    if isinstance(domain, tuple | list) and all(isinstance(end, pd.Series) for end in domain):
        domain = pd.DataFrame(list(domain))
    table = read_inputs(domain, None, "domain")
    table.require_numbers("domain")
    row_count, width = table.values.shape
    if row_count != 2 or width not in (1, inputs.values.shape[1]):
        raise ValueError("domain must be (low, high), each one number or one per input.")
    if sorted(table.is_date) == sorted(inputs.is_date):
        return read_inputs(domain, inputs, "domain").values
    # One range for all the inputs, or dates given as days.
    if table.column_names is not None:
        numeric = replace(inputs, is_date=(False,) * len(inputs.is_date))
        return read_inputs(domain, numeric, "domain").values
    return shift_locations(table.values, table.origins, inputs.origins)
