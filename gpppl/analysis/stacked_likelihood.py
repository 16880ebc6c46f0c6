"""A row-wise likelihood of several linear predictors, or of several observed variables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self, cast

import numpy as np
from pytensor.graph import Variable, ancestors

from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.latent_functions import FunctionSplit
from gpppl.analysis.likelihood import Likelihood, Simulator
from gpppl.analysis.missing import MissingValues
from gpppl.analysis.observations import Observations, read_observations
from gpppl.analysis.pointwise_likelihood import PointwiseLikelihood, build_row_density
from gpppl.analysis.softmax_density import SoftmaxDensity
from gpppl.analysis.stacked_density import ObservedDensity, StackedDensity
from gpppl.analysis.stacked_predictor import build_stacked_predictor, find_use
from gpppl.graph.interpreter import depends_on
from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.likelihoods.stacked_sites import SoftmaxSiteLikelihood, StackedSiteLikelihood
from gpppl.solvers.base import Factorization
from gpppl.solvers.contrasts import ContrastSolver
from gpppl.solvers.gradient import EvidenceGradient
from gpppl.solvers.stacked import StackedFactorization, StackedSolver
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, BoolArray, Rng


@dataclass(frozen=True, eq=False)
class StackedLikelihood(PointwiseLikelihood):
    """p(yᵢ | each function's predictor in row i, θ).

    `observations` has the first observed variable, and the values of all of them.
    """

    density: StackedDensity
    parts: list[Observations]
    """Each observed variable."""
    nodes: list[list[Variable]]
    """For each observed variable, the graph nodes of the predictors that it takes."""

    @property
    def observed_parts(self) -> list[Observations]:
        """Each observed variable, in the order of the rows."""
        return self.parts

    @property
    def function_nodes(self) -> list[Variable | None]:
        """For each latent function, the model's node with its value in each row, if it has one."""
        if len(self.parts) > 1 or self.observations.missing:
            return [None] * self.density.function_count
        return list(self.nodes[0])

    def bind_site_likelihoods(
        self, count: int, values: Sequence[Array], row_mask: BoolArray | None = None
    ) -> list[SiteLikelihood]:
        """Return the likelihood as a function of f, for each of `count` values of θ."""
        predictor = self.predictor
        density = self._softmax or self.density
        common = density.log_density, density.derivative, predictor.unique_inputs
        offsets = predictor.compute_offsets(count, values)
        pairs = zip(offsets, density.compute_parameters(count, values), strict=True)
        cells = predictor.cells
        if self._softmax is None:
            return [StackedSiteLikelihood(*common, *x, row_mask, cells=cells) for x in pairs]
        counts = self._softmax.counts
        return [
            SoftmaxSiteLikelihood(*common, *x, row_mask, cells=cells, counts=counts) for x in pairs
        ]

    @cached_property
    def _softmax(self) -> SoftmaxDensity | None:
        if not isinstance(self.predictor.solver, ContrastSolver):
            return None
        return _read_softmax(self.density, self.parts, self.nodes, self.hyper)

    def _differentiate_state(self, factorization: Factorization, theta: Array) -> Array | None:
        if (pullback := self._pullback) is None:
            return None
        functions = cast(StackedFactorization, factorization).functions
        solvers = cast(StackedSolver, self.predictor.solver).solvers
        is_required = iter(pullback.is_required)
        cotangents = []
        for function, solver in zip(functions, solvers, strict=True):
            gradient = EvidenceGradient(function, solver.indexes)
            cotangents += gradient.differentiate_kernels(is_required)
        return pullback.compute_gradient(theta, cotangents)

    @property
    def differenced_axes(self) -> list[int]:
        """The coordinates of θ on which an offset or a distribution's parameters depend."""
        graphs = [*(part.distribution for part in self.parts), self.predictor.offset]
        sources = set(ancestors(graphs, [node for nodes in self.nodes for node in nodes]))
        hyper = self.hyper
        return [axis for rv in hyper.rvs if rv in sources for axis in hyper.get_coordinates(rv)]

    def describe_distribution(self) -> str:
        """Return each variable's name, distribution and row counts, and the function count."""
        parts = [replace(self, observations=part) for part in self.parts]
        description = "; ".join(map(Likelihood.describe_distribution, parts))
        count = self.density.function_count
        return description + f"; {count} latent functions" * (count > 1)

    def replace_observed(self, y: Array) -> Self:
        """Return a copy for other values of the only observed variable."""
        other = super().replace_observed(y)
        return replace(other, parts=[other.observations])

    def require_possible_values(self) -> None:
        """Raise `InvalidModelError` if a discrete observation is outside the support."""
        if len(self.parts) == 1:
            super().require_possible_values()

    @cached_property
    def _student_noise(self) -> None:
        return None

    def build_simulator(
        self,
        rng: Rng,
        rows: Literal["observed", "missing"] = "observed",
        inputs: Sequence[Variable] | None = None,
    ) -> Simulator:
        """As `Likelihood.build_simulator`, with the functions' predictors concatenated."""
        if inputs is not None:
            return super().build_simulator(rng, rows, inputs)
        simulators = [
            Likelihood.build_simulator(
                replace(self, observations=part), rng, rows, [*nodes, *self.hyper.rvs]
            )
            for part, nodes in zip(self.parts, self.nodes, strict=True)
        ]
        missing = self.observations.missing

        def simulate_rows(predictor: Array, *values: Array) -> Array:
            matrix = predictor.reshape(self.density.function_count, -1)
            if missing is not None:
                if rows == "observed":
                    matrix = matrix[:, np.where(missing.mask, 0, np.cumsum(~missing.mask) - 1)]
                return simulators[0](*matrix, *values)
            pairs = zip(simulators, self.density.parts, strict=True)
            return np.concatenate(
                [x(*matrix[part.functions, part.rows], *values) for x, part in pairs]
            )

        return simulate_rows


def _read_softmax(
    density: StackedDensity,
    parts: list[Observations],
    nodes: list[list[Variable]],
    hyper: Hyperparameters,
) -> SoftmaxDensity:
    predictors = [node for part_nodes in nodes for node in part_nodes]
    has_parameters = depends_on([part.distribution for part in parts], hyper.rvs, predictors)
    return SoftmaxDensity(density, hyper, not has_parameters)


def build_stacked_likelihood(
    split: FunctionSplit,
    missing: dict[Variable, MissingValues],
    hyper: Hyperparameters,
    known: dict[Variable, Array],
    start: dict[Variable, Array],
) -> StackedLikelihood:
    """Return the likelihood of `split`, with its predictor."""
    observed = split.observed
    if len(observed) > 1 and (incomplete := [missing[rv].name for rv in observed if rv in missing]):
        raise UnsupportedModelError(
            f"{incomplete[0]} has missing values, and is one of several observed variables with a "
            "GP. For the fast path, drop those rows, and index the GP as f[idx]"
        )
    parts = [read_observations(rv, missing.get(rv), known[rv], len(known[rv])) for rv in observed]
    densities = []
    nodes = []
    first_row = 0
    for part in parts:
        uses = {index: use for index, x in enumerate(split.functions) if (use := find_use(x, part))}
        nodes.append([use.node for use in uses.values()])
        density = build_row_density(part, nodes[-1], hyper, known, start)
        rows = slice(first_row, first_row + len(part.y))
        densities.append(ObservedDensity(density, list(uses), rows))
        first_row = rows.stop
    stacked = StackedDensity(densities, len(split.functions))
    is_softmax = _read_softmax(stacked, parts, nodes, hyper).matches_graph(hyper)
    predictor = build_stacked_predictor(split, parts, hyper, known, is_softmax)
    observations = replace(parts[0], y=np.concatenate([part.y for part in parts]))
    likelihood = StackedLikelihood(observations, predictor, hyper, known, stacked, parts, nodes)
    likelihood.require_possible_values()
    return likelihood
