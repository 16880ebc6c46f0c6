"""Choose the distance and the number of neighbors of a ready-made model's Vecchia approximation."""

from collections.abc import Sequence
from dataclasses import replace

from gpppl.analysis.builder import build_latent_model
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import get_exact_kernel
from gpppl.kernels.vecchia import Vecchia, compute_column_weights, update_vecchia
from gpppl.presets.block_problem import BlockProblem, extract_gp_problem
from gpppl.presets.specification import ModelSpecification
from gpppl.solvers.approximation_error import (
    NEIGHBOR_COUNTS,
    SAFETY_FACTOR,
    ApproximationError,
    count_required_neighbors,
    measure_approximation_error,
)
from gpppl.utils.errors import log
from gpppl.utils.types import Array


def supports_vecchia(specification: ModelSpecification) -> bool:
    """Return whether the model has one latent function, as the Vecchia solvers require."""
    return specification.noise_kernel is None and specification.likelihood != "softmax"


def _bind_exact_kernel(latent_model: LatentGaussianModel, theta: Array) -> Kernel:
    (kernels,) = latent_model.bind_kernels(1, latent_model.hyper.evaluate_prior(theta[None])[1])
    return get_exact_kernel(kernels[latent_model.blocks.index(latent_model.gps[0])])


def scale_columns(
    specification: ModelSpecification, pilot: LatentGaussianModel, theta: Array
) -> ModelSpecification:
    """Make a user's `Vecchia` find its neighbors in inputs scaled by the pilot's lengthscales."""
    weights = compute_column_weights(_bind_exact_kernel(pilot, theta), specification.inputs.values)
    kernel = update_vecchia(specification.kernel, column_weights=weights, has_reference=True)
    return replace(specification, kernel=kernel)


def measure_neighbor_error(problem: BlockProblem, neighbor_count: int) -> ApproximationError:
    """Return the error of `problem`, whose kernel is a `Vecchia`, with this many neighbors."""
    kernel = update_vecchia(problem.kernel, neighbors=neighbor_count)
    return measure_approximation_error(*problem._replace(kernel=kernel))


def find_passing_neighbors(problems: Sequence[BlockProblem], current_count: int) -> int | None:
    """Return a neighbor count above `current_count` that passes all of `problems`, or None."""
    return count_required_neighbors(
        lambda count: (measure_neighbor_error(problem, count) for problem in problems),
        current_count + 1,
    )


class VecchiaSizer:
    """Measures a Vecchia approximation of `exact` on all its rows, at a θ of `latent_model`."""

    def __init__(
        self,
        exact: ModelSpecification,
        latent_model: LatentGaussianModel,
        theta: Array,
        tolerance: float,
    ) -> None:
        reference = _bind_exact_kernel(latent_model, theta)
        kernel = Vecchia(exact.kernel, exact.inputs, NEIGHBOR_COUNTS[0], reference=reference)
        self._candidate = replace(exact, kernel=kernel, basis_tolerance=tolerance)
        # With Gaussian noise the intercept becomes a hyperparameter, so θ is matched by name.
        values = latent_model.hyper.evaluate_prior(theta[None])[1]
        named = {name: x[0] for name, x in zip(latent_model.hyper.names, values, strict=True)}
        model = build_latent_model(self._candidate.build_model())
        self._problem = extract_gp_problem(model, model.hyper.compute_initial_point(named))
        self._is_integrated = model.likelihood.is_integrated

    def measure_error(self, neighbor_count: int) -> ApproximationError:
        """Return the error with this many neighbors."""
        return measure_neighbor_error(self._problem, neighbor_count)

    def select_specification(
        self, max_neighbors: int = NEIGHBOR_COUNTS[-1]
    ) -> ModelSpecification | None:
        """Return the smallest approximation that passes with a margin, or None."""
        count = count_required_neighbors(
            lambda count: [self.measure_error(count).scale_errors(SAFETY_FACTOR)], 0, max_neighbors
        )
        if count is None:
            return None
        log.info(
            f"Using the Vecchia approximation with {count} neighbors. gpppl.sample will check it."
            + " f is integrated out: gpppl.predict and gpppl.draw give it." * self._is_integrated
        )
        return self._resize_candidate(count)

    def select_largest(self) -> ModelSpecification:
        """Return the largest approximation, for data on which none passes."""
        log.warning(
            "No approximation passes its check. gpppl is using the Vecchia approximation with "
            f"{NEIGHBOR_COUNTS[-1]} neighbors. gpppl.basis_error gives its error."
        )
        return replace(self._resize_candidate(NEIGHBOR_COUNTS[-1]), basis_tolerance=None)

    def _resize_candidate(self, neighbor_count: int) -> ModelSpecification:
        kernel = update_vecchia(self._candidate.kernel, neighbors=neighbor_count)
        return replace(self._candidate, kernel=kernel)
