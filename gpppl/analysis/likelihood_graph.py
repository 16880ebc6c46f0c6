"""The graph of an observed variable's log likelihood, as a function of the linear predictor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Protocol, Self

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pytensor.graph import Variable, graph_replace, rewrite_graph
from pytensor.graph.rewriting.basic import MergeOptimizer

from gpppl.analysis.observations import Observations
from gpppl.graph.interpreter import KnownValues, depends_on
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array

type RowFunction = Callable[..., list[Array]]
"""Maps the predictors, of shape (..., row_count), and parameters to arrays of that shape."""

_RELATIVE_STEP = 1e-6


class RowDensity(Protocol):
    """Each observed row's log density and its derivative, as functions of the predictors."""

    @property
    def log_density(self) -> RowFunction:
        """The log density. It takes the predictors, then one tuple of `compute_parameters`."""

    @property
    def derivative(self) -> RowFunction:
        """The derivative of `log_density` with respect to each predictor."""

    def compute_parameters(self, count: int, values: Sequence[Array]) -> list[tuple[Array, ...]]:
        """Return the arguments that follow the predictor, for each of `count` values of θ."""

    def replace_observed(self, y: Array) -> Self:
        """Return a copy for other observed values."""


class LikelihoodGraph:
    """`log_density` has an entry for every row, and depends on `predictors`, `y` and `thetas`."""

    def __init__(
        self,
        observations: Observations,
        predictors: Sequence[Variable],
        rvs: list[Variable],
        known: KnownValues,
    ) -> None:
        """`predictors` cover all rows. `y` omits the missing rows, which are True in `mask`."""
        observed = observations.variable
        self.name: str = observed.name
        self.mask = observations.missing.mask if observations.missing else None
        self.predictors = [predictor.type() for predictor in predictors]
        self.y = pt.tensor(dtype=observed.dtype, shape=np.shape(known[observed]))
        self.thetas = [rv.type() for rv in rvs]
        replacements = {rv: pt.as_tensor(x) for rv, x in known.items() if rv is not observed}
        replacements |= dict(zip(rvs, self.thetas, strict=True))
        replacements |= dict(zip(predictors, self.predictors, strict=True))
        distribution = graph_replace(observations.distribution, replacements, strict=False)
        is_inflated = _is_inflated(distribution, self.predictors)
        build_log_density = _build_inflated_log_density if is_inflated else pm.logp
        try:
            self.log_density = build_log_density(distribution, self.fill_missing_rows(self.y))
        except NotImplementedError:
            raise UnsupportedModelError(f"{self.name} has no log density. Give it a logp") from None

    def fill_missing_rows(self, values: Variable) -> Variable:
        """Expand `values` from the observed rows to all rows, with `values[0]` as a placeholder."""
        if self.mask is None:
            return values
        return values[np.where(self.mask, 0, np.cumsum(~self.mask) - 1)]


def _is_inflated(distribution: Variable, predictors: list[Variable]) -> bool:
    """Return whether it mixes a point mass and one other component, with weights free of f."""
    if type(distribution.owner.op) is not MixtureRV or len(distribution.owner.inputs) != 4:
        return False
    _, weights, first, _ = distribution.owner.inputs
    return isinstance(first.owner.op, DiracDeltaRV) and not depends_on([weights], predictors)


def _build_inflated_log_density(distribution: Variable, y: Variable) -> Variable:
    """Add the two components elementwise. PyMC stacks them, which rules out `ScalarDensity`."""
    _, weights, *components = distribution.owner.inputs
    first, second = (pt.log(weights[..., i]) + pm.logp(x, y) for i, x in enumerate(components))
    high = pt.switch(first > second, first, second)
    low = pt.switch(first > second, second, first)
    log_density = pt.switch(pt.eq(high, -np.inf), -np.inf, high + pt.softplus(low - high))
    is_valid = pt.all(weights >= 0) & pt.all(pt.isclose(weights.sum(axis=-1), 1))
    return pt.switch(is_valid, log_density, -np.inf)


def simplify_graph(graph: Variable) -> Variable:
    """Return a copy of `graph` after the canonicalize and stabilize rewrites."""
    return rewrite_graph(graph, include=("canonicalize", "stabilize"), clone=True)


def merge_equal_nodes(graphs: list[Variable]) -> list[Variable]:
    """Return copies of `graphs` in which a common subexpression is one node."""
    return rewrite_graph(graphs, include=(), custom_rewrite=MergeOptimizer(), clone=True)


def build_derivatives(log_density: Variable, fs: list[Variable], name: str) -> list[Variable]:
    """Differentiate the summed `log_density` with respect to `fs`. `name` is for the error."""
    try:
        return pytensor.grad(log_density.sum(), fs, disconnected_inputs="ignore")
    except NotImplementedError, pytensor.gradient.NullTypeGradError:
        raise UnsupportedModelError(
            f"{name}'s log density has no derivative with respect to f. "
            "For the fast path, write it with differentiable operations"
        ) from None


@dataclass(frozen=True)
class FiniteDerivative:
    """The symbolic derivative, with central differences in the rows where that is not finite.

    The derivative of `switch` multiplies the unselected branch by zero, which gives NaN if that
    branch overflows. Truncated and censored densities do so far from their bounds.
    """

    log_density: RowFunction
    derivative: RowFunction

    def __call__(self, *arguments: Array) -> list[Array]:
        derivatives = self.derivative(*arguments)
        for index, derivative in enumerate(derivatives):
            if not isfinite(np.vdot(derivative, derivative)):
                difference = self._compute_difference(list(arguments), index)
                derivatives[index] = np.where(np.isfinite(derivative), derivative, difference)
        return derivatives

    @np.errstate(all="ignore")
    def _compute_difference(self, arguments: list[Array], index: int) -> Array:
        f = arguments[index]
        scale = np.abs(f).mean(axis=-1, keepdims=True)
        step = _RELATIVE_STEP * np.where(scale > 0, scale, 1.0)
        above, below = (
            self.log_density(*arguments[:index], x, *arguments[index + 1 :])[0]
            for x in (f + step, f - step)
        )
        return (above - below) / (2 * step)
