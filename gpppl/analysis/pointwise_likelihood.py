"""Any likelihood with independent rows, for which f is sampled along with θ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from pytensor.graph import Variable, ancestors

from gpppl.analysis.gradient import Pullback, build_pullback
from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.likelihood import Likelihood
from gpppl.analysis.likelihood_graph import LikelihoodGraph, RowDensity
from gpppl.analysis.observations import Observations
from gpppl.analysis.scalar_density import NotElementwiseError, ScalarDensity
from gpppl.analysis.student_noise import find_student_noise
from gpppl.analysis.vector_density import VectorDensity
from gpppl.inputs.columns import format_rows
from gpppl.kernels.algebra import Kernel
from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.samplers.latent import LatentTarget
from gpppl.samplers.scale_mixture import StudentNoise
from gpppl.samplers.space import ParameterSpace
from gpppl.samplers.target import Target
from gpppl.solvers.base import Factorization
from gpppl.solvers.gradient import EvidenceGradient
from gpppl.utils.errors import InvalidModelError
from gpppl.utils.types import Array, BoolArray

_TRIAL_PREDICTORS = np.array([0.0, 0.5, -5.0, 5.0, -500.0, 500.0])
"""An observation is reported as impossible if its density is zero at all of these values of f."""


@dataclass(frozen=True, eq=False)
class PointwiseLikelihood(Likelihood):
    """p(yᵢ | predictorᵢ, θ), evaluated from the model's graph."""

    is_gaussian = False

    density: RowDensity

    def bind_site_likelihoods(
        self, count: int, values: Sequence[Array], row_mask: BoolArray | None = None
    ) -> list[SiteLikelihood]:
        """Return the likelihood as a function of f, for each of `count` values of θ."""
        functions = (self.density.log_density, self.density.derivative)
        unique_inputs = self.predictor.unique_inputs
        offsets = self.predictor.compute_offsets(count, values)
        pairs = zip(offsets, self.density.compute_parameters(count, values), strict=True)
        return [SiteLikelihood(*functions, unique_inputs, *pair, row_mask) for pair in pairs]

    def compute_row_log_densities(self, values: Sequence[Array], f: Array) -> Array:
        """Return log p(yᵢ | f, θ) for one θ, of shape (..., row_count)."""
        return self.bind_site_likelihoods(1, values)[0].compute_row_log_densities(f)

    def compute_site_gradient(self, values: Sequence[Array], f: Array) -> Array:
        """Return the gradient of log p(y | f, θ) for one θ and one `f`, of shape (site_count,)."""
        return self.bind_site_likelihoods(1, values)[0].compute_gradient(f)

    def build_target(self, space: ParameterSpace, row_mask: BoolArray | None = None) -> Target:
        """Return the joint posterior of θ and f, given the rows in `row_mask`."""
        predictor = self.predictor

        def evaluate_terms(thetas: Array) -> tuple[Array, list[list[Kernel]], list[SiteLikelihood]]:
            count = len(thetas)
            log_prior, values = self.hyper.evaluate_prior(thetas)
            kernels = predictor.bind_kernels(count, values)
            return log_prior, kernels, self.bind_site_likelihoods(count, values, row_mask)

        can_sweep = row_mask is None and predictor.solver.has_exact_posterior
        noise = self._student_noise if can_sweep else None
        return LatentTarget(
            space,
            predictor.solver,
            predictor.unique_inputs,
            evaluate_terms,
            noise,
            self._differentiate_state,
            self.differenced_axes,
        )

    def _differentiate_state(self, factorization: Factorization, theta: Array) -> Array | None:
        if (pullback := self._pullback) is None:
            return None
        gradient = EvidenceGradient(factorization, self.predictor.solver.indexes)
        return pullback.compute_gradient(theta, pullback.differentiate_kernels(gradient))

    @cached_property
    def _pullback(self) -> Pullback | None:
        return build_pullback(self.hyper, self.predictor)

    @property
    def differenced_axes(self) -> list[int]:
        """The coordinates of θ on which the offset or the distribution's parameters depend."""
        graphs = [self.observations.distribution, self.predictor.offset]
        sources = set(ancestors(graphs, [self.predictor.full_node]))
        hyper = self.hyper
        return [axis for rv in hyper.rvs if rv in sources for axis in hyper.get_coordinates(rv)]

    def describe_latent_sampler(self) -> str:
        """Return the clause about f that follows the sampler of θ in `gpppl.explain`."""
        return "; Hamiltonian moves of f around an EP approximation, corrected exactly"

    def replace_observed(self, y: Array) -> Self:
        """Return a copy for other values of y, on which nothing else in the model may depend."""
        return replace(super().replace_observed(y), density=self.density.replace_observed(y))

    def require_possible_values(self) -> None:
        """Raise `InvalidModelError` if a discrete observation is outside the support."""
        observations = self.observations
        if observations.variable.dtype.startswith("float"):
            return
        values = self.hyper.evaluate_prior(self.hyper.start[None])[1]
        (likelihood,) = self.bind_site_likelihoods(1, values)
        trials = _TRIAL_PREDICTORS[:, None] + np.zeros(len(self.predictor.unique_inputs.points))
        if (likelihood.compute_row_log_densities(trials[0]) != -np.inf).all():
            return
        is_impossible = (likelihood.compute_row_log_densities(trials) == -np.inf).all(axis=0)
        without_offset = replace(likelihood, offset=np.zeros(1))
        is_impossible &= (without_offset.compute_row_log_densities(trials) == -np.inf).all(axis=0)
        if (impossible := np.flatnonzero(is_impossible)).size:
            indices = observations.row_indices
            rows = impossible if indices is None else indices[impossible]
            raise InvalidModelError(
                f"{observations.name} has values that its distribution can't give: "
                f"{observations.y[impossible[0]]:g} in {format_rows(rows)}."
            )

    @cached_property
    def _student_noise(self) -> StudentNoise | None:
        return find_student_noise(self.observations, self.predictor, self.hyper, self.known)


def build_row_density(
    observations: Observations,
    predictors: Sequence[Variable],
    hyper: Hyperparameters,
    known: dict[Variable, Array],
    start: dict[Variable, Array],
) -> RowDensity:
    """Return the density of `observations` as a function of the graph nodes `predictors`."""
    graph = LikelihoodGraph(observations, predictors, hyper.rvs, known)
    y = known[observations.variable]
    try:
        return ScalarDensity(graph, y)
    except NotElementwiseError:
        return VectorDensity(graph, y, [start[rv] for rv in hyper.rvs])
