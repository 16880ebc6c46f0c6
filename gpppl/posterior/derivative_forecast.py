"""The forecast of ∂f/∂x in place of f."""

from collections.abc import Mapping
from copy import copy

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph import Variable

from gpppl.inputs.frames import read_inputs
from gpppl.kernels.derivatives import ColumnKey, read_direction
from gpppl.posterior.forecast import Forecast
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.utils.types import Array, TableLike


class DerivativeForecast(Forecast):
    """A `Forecast` whose prior mean is the derivative of f's. It has no y."""

    def __init__(
        self,
        fit: PosteriorDraws,
        X_new: TableLike,
        data: Mapping[str, ArrayLike] | None,
        gp: str | None,
        term: str | None,
        derivative: ColumnKey,
    ) -> None:
        self._user_data = data or {}
        super().__init__(fit, X_new, data, gp, term)
        kernel = self.block.kernel
        selected = kernel if self.term is None else kernel.get_summands()[self.term]
        self._inputs = read_inputs(X_new, like=fit.get_inputs(self.block), label="X_new")
        self.direction = read_direction(derivative, fit.get_inputs(self.block), selected)
        self.no_y_reason = ""

    def compute_mean(self, rows: slice, given: Mapping[Variable, Array], count: int) -> Array:
        """Return the derivative of f's prior mean. Values in `data=` are held fixed."""
        if self.direction is None:
            # The constructor validates the mean itself.
            return super().compute_mean(rows, given, count)
        if self.term is not None or (
            self.gp.mean.ndim == 0 and not self.gp.definition.mean_function
        ):
            return np.zeros((1, 1))

        def compute_shifted_mean(points: Array) -> Array:
            shifted = copy(self)
            shifted.direction = None
            shifted.points = points
            shifted._data = self._data | shifted._read_data(self._user_data, self._inputs)
            return shifted.compute_mean(rows, given, count)

        return self.direction.compute_difference(compute_shifted_mean, self.points)
