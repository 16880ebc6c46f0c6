"""Recognize a softmax from its values, however the model writes it, and evaluate it directly."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.stacked_density import StackedDensity
from gpppl.utils.types import Array

_EXCLUDED_LOGIT = -60.0
"""A class with this predictor has a probability below the rounding error of a count."""
_TESTED_SCALES = (1.0, 5.0)


class SoftmaxDensity:
    """Σ countⱼ · log softmax(predictor + offset)ⱼ + constant, in each row.

    The counts are fixed. The offsets and the constant are read from the model's own density at
    each θ, unless `is_fixed` says that it does not depend on θ.
    """

    def __init__(self, graph: StackedDensity, hyper: Hyperparameters, is_fixed: bool) -> None:
        self._graph = graph
        self._is_fixed = is_fixed
        values = hyper.evaluate_prior(hyper.start[None])[1]
        (self._start_arguments,) = graph.compute_parameters(1, values)
        axes = np.eye(graph.function_count)
        predictors = np.repeat(_EXCLUDED_LOGIT * axes, graph.row_count, axis=1)
        (derivatives,) = graph.derivative(predictors, *self._start_arguments)
        # A count is the derivative for a predictor whose probability is zero.
        self.counts = np.round(np.einsum("jjr->jr", derivatives.reshape(*axes.shape, -1)), 12)
        """Shape (function, row)."""
        self._totals = self.counts.sum(axis=0)

    @np.errstate(all="ignore")
    def _read_parameters(self, arguments: tuple[Array, ...]) -> tuple[Array, ...]:
        """Return the offsets and the constants, from the density where the predictors are zero."""
        zeros = np.zeros(self.counts.size)
        (derivatives,) = self._graph.derivative(zeros, *arguments)
        probabilities = (self.counts - derivatives.reshape(self.counts.shape)) / self._totals
        offsets = np.where(self._totals > 0, np.log(probabilities), 0.0)
        return offsets, self._graph.log_density(zeros, *arguments)[0]

    @cached_property
    def _start_parameters(self) -> tuple[Array, ...]:
        return self._read_parameters(self._start_arguments)

    def compute_parameters(self, count: int, values: Sequence[Array]) -> list[tuple[Array, ...]]:
        """Return the arguments that follow the predictor, for each of `count` values of θ."""
        if self._is_fixed:
            return [self._start_parameters] * count
        return list(map(self._read_parameters, self._graph.compute_parameters(count, values)))

    @np.errstate(all="ignore")
    def log_density(self, predictor: Array, offsets: Array, constants: Array) -> list[Array]:
        """Return a list of one array, of shape (..., row)."""
        matrix = predictor.reshape(*predictor.shape[:-1], *offsets.shape)
        logits = matrix + offsets
        largest = logits.max(axis=-2, keepdims=True)
        log_sums = np.log(np.exp(logits - largest).sum(axis=-2))
        linear = (self.counts * (matrix - largest)).sum(axis=-2)
        return [constants + linear - self._totals * log_sums]

    @np.errstate(all="ignore")
    def derivative(self, predictor: Array, offsets: Array, constants: Array) -> list[Array]:
        """Return a list of one array, of the shape of `predictor`."""
        logits = predictor.reshape(*predictor.shape[:-1], *offsets.shape) + offsets
        terms = np.exp(logits - logits.max(axis=-2, keepdims=True))
        terms *= self._totals / terms.sum(axis=-2, keepdims=True)
        return [(self.counts - terms).reshape(predictor.shape)]

    def matches_graph(self, hyper: Hyperparameters) -> bool:
        """Compare with the model's own density, at random θ and predictors."""
        if len(self.counts) == 1 or not ((self.counts >= 0).all() and self.counts.any()):
            return False
        rng = np.random.default_rng(0)
        for scale in _TESTED_SCALES:
            theta = hyper.start + 0.3 * rng.standard_normal(len(hyper.start))
            values = hyper.evaluate_prior(theta[None])[1]
            predictor = scale * rng.standard_normal(self.counts.size)
            actual, expected = (
                density.log_density(predictor, *density.compute_parameters(1, values)[0])[0]
                for density in (self, self._graph)
            )
            if not np.allclose(actual, expected, rtol=1e-8, atol=1e-8):
                return False
        return True
