"""The row densities of one or more observed variables, as a function of stacked predictors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpppl.analysis.likelihood_graph import RowDensity
from gpppl.utils.types import Array


@dataclass(frozen=True)
class ObservedDensity:
    """One observed variable's density, which takes the `functions` with these indices."""

    density: RowDensity
    functions: list[int]
    rows: slice
    """Its rows, among those of all the observed variables."""


@dataclass(frozen=True)
class StackedDensity:
    """A `RowDensity` of one array of shape (..., function_count · row_count)."""

    parts: list[ObservedDensity]
    function_count: int

    @property
    def row_count(self) -> int:
        """The number of rows of all the observed variables."""
        return int(self.parts[-1].rows.stop)

    def _select_predictors(self, predictor: Array, part: ObservedDensity) -> list[Array]:
        matrix = predictor.reshape(*predictor.shape[:-1], self.function_count, -1)
        return [matrix[..., index, part.rows] for index in part.functions]

    def log_density(self, predictor: Array, *parameters: Array | Sequence[Array]) -> list[Array]:
        """Return a list of one array, of shape (..., row_count)."""
        terms = [
            part.density.log_density(*self._select_predictors(predictor, part), *arguments)[0]
            for part, arguments in zip(self.parts, parameters, strict=True)
        ]
        return terms if len(terms) == 1 else [np.concatenate(terms, axis=-1)]

    def derivative(self, predictor: Array, *parameters: Array | Sequence[Array]) -> list[Array]:
        """Return a list of one array, of the shape of `predictor`."""
        result = np.zeros(predictor.shape)
        for part, arguments in zip(self.parts, parameters, strict=True):
            values = part.density.derivative(*self._select_predictors(predictor, part), *arguments)
            for view, value in zip(self._select_predictors(result, part), values, strict=True):
                view[...] = value
        return [result]

    def compute_parameters(self, count: int, values: Sequence[Array]) -> list[tuple[Array, ...]]:
        """Return, for each of `count` values of θ, a tuple with the arguments of each part."""
        columns = (part.density.compute_parameters(count, values) for part in self.parts)
        return list(zip(*columns, strict=True))

    def replace_observed(self, y: Array) -> Self:
        """Return a copy for other values of the only observed variable."""
        (part,) = self.parts
        return replace(self, parts=[replace(part, density=part.density.replace_observed(y))])
