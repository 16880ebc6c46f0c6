"""The Vecchia density of observations with Gaussian noise, as PyTensor Ops that call the solver."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable

from gpppl.graph.marker import OutputStorage
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.parameters import differentiate_numerically
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.solvers.vecchia_response import ResponseFactorization, ResponseSolver
from gpppl.utils.errors import SolverLimitError
from gpppl.utils.types import Array, Rng


@dataclass(frozen=True, eq=False)
class ResponseDistribution:
    """The distribution of each row's residual. `sigma` has one value, or one for each row."""

    solver: ResponseSolver
    kernel: Kernel
    unique_inputs: UniqueInputs

    def _factorize_rows(
        self, residuals: Array, sigma: Array, parameters: Sequence[Array]
    ) -> tuple[ResponseFactorization, float]:
        """Return the factorization at the distinct inputs, and the log density that it omits."""
        noise = np.broadcast_to(np.square(sigma), residuals.shape)
        values, merged_noise, remainder = self.unique_inputs.merge_observations(residuals, noise)
        operator = self.solver.build_operator(self.kernel.bind_parameters(iter(parameters)))
        return operator.factorize_covariance(values, merged_noise), float(remainder)

    @np.errstate(all="ignore")
    def compute_log_density(self, residuals: Array, sigma: Array, *parameters: Array) -> float:
        """Return −inf if `sigma` is negative, or if the covariance can't be factorized."""
        try:
            factorization, remainder = self._factorize_rows(residuals, sigma, parameters)
        except SolverLimitError:
            raise
        except np.linalg.LinAlgError:
            return -np.inf
        value = factorization.log_evidence + remainder
        return value if np.all(sigma >= 0) and np.isfinite(value) else -np.inf

    @np.errstate(all="ignore")
    def differentiate_residuals(self, residuals: Array, sigma: Array, *parameters: Array) -> Array:
        """Return the gradient of the log density with respect to `residuals`."""
        try:
            factorization = self._factorize_rows(residuals, sigma, parameters)[0]
        except np.linalg.LinAlgError:
            return np.full(len(residuals), np.nan)
        index = self.unique_inputs.index
        noise = np.broadcast_to(np.square(sigma), residuals.shape)
        exact_counts = self.unique_inputs.sum_by_input(1.0 * (noise == 0))[index]
        shares = np.where(noise > 0, factorization.noise[index] / noise, 1 / exact_counts)
        within = np.where(noise > 0, (residuals - factorization.values[index]) / noise, 0.0)
        return -within - shares * factorization.alpha[index]

    def draw_residuals(self, sigma: Array, parameters: Sequence[Array], rng: Rng) -> Array:
        """Draw the mean of each input's rows, and independently their deviations from it."""
        index = self.unique_inputs.index
        noise = np.broadcast_to(np.square(sigma), index.shape)
        errors = np.sqrt(noise) * rng.standard_normal(len(index))
        mean_errors, merged_noise, _ = self.unique_inputs.merge_observations(errors, noise)
        prior = self.solver.build_operator(self.kernel.bind_parameters(iter(parameters))).prior
        means = prior.build_root(merged_noise).multiply(rng.standard_normal(len(merged_noise)))
        means += rng.standard_normal(len(prior.features)) @ prior.features
        return (means - mean_errors)[index] + errors


class ResponseDensity(Op):
    """The log density. Inputs: the residuals, σ, then the kernel's parameters."""

    def __init__(self, distribution: ResponseDistribution) -> None:
        self.distribution = distribution

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, [pt.as_tensor(x).astype("float64") for x in inputs], [pt.dscalar()])

    def perform(self, node: Apply, inputs: list[Array], outputs: OutputStorage) -> None:
        outputs[0][0] = np.asarray(self.distribution.compute_log_density(*inputs))

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        # One Op for each input, so that no gradient is computed for a constant.
        return [
            cotangents[0] * ResponseGradient(self.distribution, index)(*inputs)
            for index in range(len(inputs))
        ]


class ResponseGradient(Op):
    """The gradient for the input at `index`: exact for the residuals, and else by differences."""

    def __init__(self, distribution: ResponseDistribution, index: int) -> None:
        self.distribution = distribution
        self.index = index

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [inputs[self.index].type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: OutputStorage) -> None:
        index = self.index
        if not index:
            outputs[0][0] = self.distribution.differentiate_residuals(*inputs)
            return

        def evaluate_at(value: Array) -> float:
            arguments = *inputs[:index], value, *inputs[index + 1 :]
            return self.distribution.compute_log_density(*arguments)

        outputs[0][0] = differentiate_numerically(evaluate_at, inputs[index])
