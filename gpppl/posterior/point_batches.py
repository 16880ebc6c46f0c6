"""New inputs at which a GP is drawn, given its weights."""

import numpy as np

from gpppl.posterior.forecast import Forecast
from gpppl.solvers.base import KernelOperator
from gpppl.solvers.derivatives import build_query, draw_from_weights
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, Rng


class PointBatches:
    """A forecast's points. Those of one batch are drawn jointly, and by default all are."""

    def __init__(self, forecast: Forecast, batch_size: int | None = None) -> None:
        self._term = forecast.term
        points = forecast.points
        batches = iterate_chunks(len(points), batch_size or len(points))
        self._unique_inputs = [UniqueInputs(points[rows]) for rows in batches]
        self._queries = [
            build_query(unique.points, forecast.block.solver.points, forecast.direction)
            for unique in self._unique_inputs
        ]

    def draw_values(self, operator: KernelOperator, weights: Array, rng: Rng) -> Array:
        """Return the GP less its mean, with shape (draw, point), for each row of `weights`."""
        return np.hstack(
            [
                draw_from_weights(operator, weights, query, rng, self._term)[:, unique.index]
                for query, unique in zip(self._queries, self._unique_inputs, strict=True)
            ]
        )
