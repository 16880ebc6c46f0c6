"""Normal noise around the linear predictor, for which f is integrated out exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from pytensor.graph import Variable
from pytensor.tensor.random.basic import NormalRV

from gpppl.analysis.compression import Compression, SiteMeans, average_sites, compress_rows
from gpppl.analysis.gradient import Pullback, build_pullback
from gpppl.analysis.likelihood import Likelihood, Simulator
from gpppl.graph.affine import strip_broadcasts, strip_identities
from gpppl.graph.interpreter import BatchedGraphFunction, depends_on
from gpppl.kernels.algebra import Kernel
from gpppl.samplers.space import ParameterSpace
from gpppl.samplers.target import GaussianTarget, Target
from gpppl.solvers.base import Factorization, Solver
from gpppl.solvers.gradient import EvidenceGradient
from gpppl.solvers.unique_inputs import MIN_LONG_ROW_COUNT, compute_normal_log_density
from gpppl.utils.types import Array, BoolArray, Rng

type _TargetTerms = tuple[Array, list[list[Kernel]], Array, Array]

_MASKED_NOISE_FACTOR = 1e8
"""The noise variance of a row outside `row_mask`, as a multiple of the data's mean square."""


@dataclass(frozen=True, eq=False)
class GaussianLikelihood(Likelihood):
    """yᵢ ~ Normal(predictorᵢ, σᵢ(θ))."""

    is_gaussian = True

    sigma: Variable
    """The noise's standard deviation: a scalar, or a vector over the observed rows."""
    _evaluate_sigma: BatchedGraphFunction

    def compute_residuals_and_noise(
        self, count: int, values: Sequence[Array], row_mask: BoolArray | None = None
    ) -> tuple[Array, Array]:
        """Return each row's residual and noise variance, both of shape (count, row_count)."""
        residuals = self.compute_residuals(count, values)
        noise = np.broadcast_to(self._compute_noise(count, values), residuals.shape)
        if row_mask is None:
            return residuals, noise
        mean_square = np.mean(residuals**2 + noise, axis=1, keepdims=True)
        return residuals * row_mask, np.where(row_mask, noise, _MASKED_NOISE_FACTOR * mean_square)

    def compute_row_log_densities(self, values: Sequence[Array], f: Array) -> Array:
        """Return log p(yᵢ | f, θ) for one θ, of shape (..., row_count)."""
        residuals, noise = self.compute_residuals_and_noise(1, values)
        f_rows = f[..., self.predictor.unique_inputs.index]
        return compute_normal_log_density(residuals[0] - f_rows, noise[0])

    def compute_site_gradient(self, values: Sequence[Array], f: Array) -> Array:
        """Return the gradient of log p(y | f, θ) for one θ and one `f`, of shape (site_count,)."""
        residuals, noise = self.compute_residuals_and_noise(1, values)
        unique_inputs = self.predictor.unique_inputs
        return unique_inputs.sum_by_input((residuals[0] - f[unique_inputs.index]) / noise[0])

    def build_target(self, space: ParameterSpace, row_mask: BoolArray | None = None) -> Target:
        """Return the posterior given the rows in `row_mask`, with f integrated out."""
        predictor = self.predictor

        def evaluate_terms(thetas: Array) -> _TargetTerms:
            count = len(thetas)
            log_prior, values = self.hyper.evaluate_prior(thetas)
            if row_mask is None and self._site_means:
                merged = self._site_means.merge_observations(self._compute_noise(count, values))
            else:
                residuals, noise = self.compute_residuals_and_noise(count, values, row_mask)
                if row_mask is not None:
                    masked_terms = compute_normal_log_density(0.0, noise[:, ~row_mask])
                    log_prior = log_prior - masked_terms.sum(axis=1)
                merged = predictor.unique_inputs.merge_observations(residuals, noise)
            site_values, site_noise, log_remainder = merged
            kernels = predictor.bind_kernels(count, values)
            return log_prior + log_remainder, kernels, site_values, site_noise

        def differentiate_state(factorization: Factorization, theta: Array) -> Array | None:
            if (pullback := self._pullback) is None:
                return None
            gradient = EvidenceGradient(factorization, predictor.solver.indexes)
            cotangents = pullback.differentiate_kernels(gradient)
            rows = self._differentiate_rows(gradient, theta, row_mask)
            return pullback.compute_gradient(theta, [*cotangents, *rows])

        unique_inputs = predictor.unique_inputs
        solver: Solver[list[Kernel]] = predictor.solver
        if row_mask is not None:
            solver = solver.exclude_points(unique_inputs.sum_by_input(row_mask.astype(float)) == 0)
        return GaussianTarget(space, solver, unique_inputs, evaluate_terms, differentiate_state)

    def _differentiate_rows(
        self, gradient: EvidenceGradient, theta: Array, row_mask: BoolArray | None
    ) -> tuple[Array, Array]:
        """Return the derivatives of the log evidence for each row's offset and noise variance."""
        factorization = gradient.factorization
        unique_inputs = self.predictor.unique_inputs
        sites = unique_inputs.index
        alpha = factorization.alpha[sites]
        inverse_diagonal = gradient.inverse_diagonal[sites]
        if unique_inputs.any:
            values = self.hyper.evaluate_prior(theta[None])[1]
            residuals, noise = (x[0] for x in self.compute_residuals_and_noise(1, values, row_mask))
            precision = np.where(noise > 0, 1 / noise, 0.0)
            shares = factorization.noise[sites] * precision
            alpha = (residuals - factorization.values[sites]) * precision + shares * alpha
            inverse_diagonal = (1 - shares) * precision + shares**2 * inverse_diagonal
        is_included = True if row_mask is None else row_mask
        return alpha * is_included, 0.5 * (alpha**2 - inverse_diagonal) * is_included

    def build_fastest_target(self, space: ParameterSpace) -> Target:
        """Like `build_target`, but on sufficient statistics where the rows can be compressed."""
        if (compression := self._compression) is None:
            return self.build_target(space)
        solver = compression.solver

        def evaluate_terms(thetas: Array) -> _TargetTerms:
            count = len(thetas)
            log_prior, values = self.hyper.evaluate_prior(thetas)
            noise = self._compute_noise(count, values)
            shape = (count, solver.feature_count)
            return (
                log_prior + compression.compute_log_remainder(noise),
                self.predictor.bind_kernels(count, values),
                np.broadcast_to(solver.values, shape),
                np.broadcast_to(noise, shape),
            )

        compressed_space = replace(space, values_per_point=solver.feature_count**2 // 64 + 1)
        unique_inputs = self.predictor.unique_inputs
        return GaussianTarget(compressed_space, solver, unique_inputs, evaluate_terms)

    def describe_latent_sampler(self) -> str:
        """Return the clause about f that follows the sampler of θ in `gpppl.explain`."""
        return ", with f integrated out" + ("" if self.is_integrated else " and then drawn exactly")

    def build_simulator(
        self,
        rng: Rng,
        rows: Literal["observed", "missing"] = "observed",
        inputs: Sequence[Variable] | None = None,
    ) -> Simulator:
        """As `Likelihood.build_simulator`, and also where the graph has no predictor node."""
        if not self.is_integrated or inputs is not None:
            return super().build_simulator(rng, rows, inputs)
        if rows == "missing":
            # The model's covariance matrix includes the noise, so only θ determines these rows.
            simulate_missing_rows = super().build_simulator(rng, rows, self.hyper.rvs)
            return lambda predictor, *values: simulate_missing_rows(*values)

        def simulate_rows(predictor: Array, *values: Array) -> Array:
            noise = self._compute_noise(1, [np.asarray(value)[None] for value in values])
            return rng.normal(predictor, np.sqrt(noise[0]))

        return simulate_rows

    def _compute_noise(self, count: int, values: Sequence[Array]) -> Array:
        """Return the noise variance, or NaN where σ is outside its domain."""
        sigma = self._evaluate_sigma(count, *values)[0].reshape(count, -1).astype(float)
        return np.where(sigma >= 0 if self.is_integrated else sigma > 0, sigma**2, np.nan)

    @cached_property
    def _site_means(self) -> SiteMeans | None:
        """Set if many rows can be merged once for all θ. An integrated model may have σ = 0."""
        y = self.observations.y
        has_equal_noise = all(self.sigma.type.broadcastable) and not self.is_integrated
        is_long = len(y) >= MIN_LONG_ROW_COUNT
        return average_sites(self.predictor, self.hyper, y) if has_equal_noise and is_long else None

    @cached_property
    def _pullback(self) -> Pullback | None:
        return build_pullback(self.hyper, self.predictor, [self.predictor.offset, self.sigma**2])

    @cached_property
    def _compression(self) -> Compression | None:
        if not all(self.sigma.type.broadcastable):
            return None
        return compress_rows(self.predictor, self.hyper, self.observations.y)


def find_gaussian_sigma(distribution: Variable, predictor: Variable) -> Variable | None:
    """Return σ if `distribution` is Normal(`predictor`, σ) and σ does not depend on `predictor`."""
    node = distribution.owner
    if not isinstance(node.op, NormalRV):
        return None
    mu, sigma = node.op.dist_params(node)
    is_mean = strip_broadcasts(mu) is strip_identities(predictor)
    return sigma if is_mean and not depends_on([sigma], [predictor]) else None
