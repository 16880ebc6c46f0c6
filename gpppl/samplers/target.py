"""The distribution that a chain samples, and the mutable fitter that prepares it.

A `Target` evaluates densities without changing any state. A `TargetFitter` evaluates them for the
mode search and the proposal fit, and uses each evaluation to improve the Gaussian sites.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.samplers import tuning
from gpppl.samplers.adaptation import StepSizeAdaptation
from gpppl.samplers.latent_modes import LatentPartition
from gpppl.samplers.scale_mixture import StudentNoise
from gpppl.samplers.site_fit import SiteFit
from gpppl.samplers.space import LatentHint, LogDensity, Mode, ParameterSpace
from gpppl.samplers.state import ConditionalModel, GaussianApproximation, Position, Sites, State
from gpppl.solvers.base import Factorization, Solver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.errors import SolverLimitError
from gpppl.utils.threads import map_in_threads
from gpppl.utils.types import Array, IntArray, Rng

type Differentiator = Callable[[Factorization, Array], Array | None]
"""Given a factorization at θ, and θ: the gradient of the log weight plus the log evidence.

Sites that only approximate the likelihood count as constants. None if the model has no gradient.
"""

_MAX_BATCH_VALUES = 2**18
_MAX_UNSOLVABLE_FRACTION = 0.03


class Target(ABC):
    """The posterior of the hyperparameters θ and of the latent function f.

    A subclass implements `build_conditional_batch`. The other methods default to a posterior in
    which f is Gaussian given θ. `copy.copy(target)` is cheap, and independent of the original.

    Attributes
    ----------
    space : ParameterSpace
        The space of θ.
    solver : Solver
        Factorizes the covariance at the sites.
    unique_inputs : UniqueInputs
        Maps the rows to the sites.
    differentiate : Differentiator or None
        None if gradients must be finite differences.
    site_fit : SiteFit
        The immutable site approximations. Only `update_sites` replaces them.
    adaptation : StepSizeAdaptation
        The Hamiltonian step size that chains, `warm_up_state` and `draw_conditional` share.
        No density depends on it.
    """

    is_marginal_exact = True
    """Whether `compute_log_density` is exact, so that states need no `position`."""
    warm_up_step_count = 10
    """The number of warm-up steps that a chain needs once the proposal is fitted."""
    student_noise: StudentNoise | None = None
    """Set if the likelihood admits `StudentSweepTransition`."""
    likelihood_axes: Sequence[int] = ()
    """The coordinates of θ that change a non-Gaussian likelihood."""
    cores: int | None = None
    """The maximum number of threads of a fitter. None means one for each core."""
    recorded_sites: IntArray | None = None
    """If set, and `is_marginal_exact`, draws of weights and f are `Factorization.draw_subset`'s."""

    def __init__(
        self,
        space: ParameterSpace,
        solver: Solver,
        unique_inputs: UniqueInputs,
        differentiate: Differentiator | None = None,
    ) -> None:
        self.differentiate = differentiate
        self.space = space
        self.solver = solver
        self.unique_inputs = unique_inputs
        self.site_fit = SiteFit()
        self.adaptation = StepSizeAdaptation()

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(self.__dict__)
        duplicate.adaptation = replace(self.adaptation)
        return duplicate

    @property
    def partition(self) -> LatentPartition | None:
        """The partition of (θ, f) by the modes of f. None unless f has several modes."""
        return self.site_fit.partition

    @property
    def latent_mode_masses(self) -> Array:
        """The approximate posterior probability of each mode of f."""
        return self.partition.masses if self.partition else np.ones(1)

    @property
    def has_all_latent_modes(self) -> bool:
        """False if f has more modes than the chains can move between."""
        return self.site_fit.has_all_modes

    @abstractmethod
    def build_conditional_batch(self, thetas: Array) -> list[ConditionalModel]:
        """Return the model given each row of `thetas`, of shape (point, parameter)."""

    def build_conditionals(self, thetas: Array) -> Iterator[ConditionalModel]:
        """Yield the model given each row of `thetas`, in batches of bounded memory."""
        batch_size = max(_MAX_BATCH_VALUES // self.space.values_per_point, 1)
        for start in range(0, len(thetas), batch_size):
            yield from self.build_conditional_batch(thetas[start : start + batch_size])

    def build_conditional(self, theta: Array) -> ConditionalModel:
        """Return the model given `theta`, of shape (parameter,)."""
        return self.build_conditional_batch(theta[None])[0]

    def factorize_state(
        self,
        conditional: ConditionalModel,
        on_error: Callable[[np.linalg.LinAlgError], None] | None = None,
    ) -> State | None:
        """Return a state with f integrated out under the Gaussian observations.

        Returns None if the density is zero or the factorization fails. `on_error` receives the
        exception of a failed factorization.
        """
        if not np.isfinite(conditional.log_weight):
            return None
        try:
            operator = self.solver.build_operator(conditional.kernel)
            factorization = operator.factorize_covariance(conditional.values, conditional.noise)
        except np.linalg.LinAlgError as error:
            if on_error:
                on_error(error)
            return None
        log_density = conditional.log_weight + factorization.log_evidence
        return State(conditional, factorization, log_density) if np.isfinite(log_density) else None

    @property
    def is_expensive(self) -> bool:
        """Whether a factorization costs much more than the Python code around it."""
        return self.solver.flops > tuning.MIN_FLOPS_PER_THREAD

    @property
    def has_many_sites(self) -> bool:
        """Whether a pass over the sites costs much more than the Python code around it."""
        return len(self.solver.points) > tuning.MAX_CHEAP_SITE_COUNT

    def compute_state_gradient(self, state: State) -> Array | None:
        """Return the gradient of `compute_log_density`, from the factorization of `state`.

        It is approximate unless the sites are exact, or EP's. None if the model has no gradient.
        """
        if self.differentiate is None:
            return None
        return self.differentiate(state.factorization, state.conditional.theta)

    def compute_gradient(self, state: State) -> Array | None:
        """Like `compute_state_gradient`, or else by finite differences. None if not finite."""
        gradient = self.compute_state_gradient(state)
        if gradient is None or not np.isfinite(gradient).all():
            fitter = self.create_fitter()
            fitter.is_final = True
            steps = self.space.compute_difference_steps(state.conditional.theta)
            gradient = fitter.compute_forward_differences(state.conditional.theta, steps)[1] / steps
        return gradient if np.isfinite(gradient).all() else None

    def compute_log_density(self, thetas: Array) -> Array:
        """Return log p(θ) + log p(y | θ) for each row: by EP unless `is_marginal_exact`."""
        fitter = self.create_fitter()
        # The fitter is discarded, so a refit of its sites would be wasted.
        fitter.is_final = True
        return fitter.compute_log_density(thetas)

    def approximate_posterior(self, conditional: ConditionalModel) -> GaussianApproximation | None:
        """Return the posterior of f at one θ, by EP unless it is Gaussian. None on failure."""
        return self.create_fitter().approximate_posterior(conditional)

    def require_solvable(self, thetas: Array) -> None:
        """Raise `SolverLimitError` if the solver's limit excludes over 3% of `thetas`.

        Elsewhere that limit counts as zero density.
        """
        errors = []
        ones = np.ones(len(self.solver.points))
        for conditional in self.build_conditionals(thetas):
            try:
                self.solver.build_operator(conditional.kernel).factorize_covariance(ones, ones)
            except SolverLimitError as error:
                errors.append(error)
            except np.linalg.LinAlgError:
                continue
        if len(errors) > _MAX_UNSOLVABLE_FRACTION * len(thetas):
            raise errors[0]

    def create_fitter(self) -> TargetFitter:
        """Return a fitter that starts from `site_fit`, and does not modify this target."""
        return TargetFitter(self)

    def fix_sites(self, sites: Sites) -> Target | None:
        """Return the posterior of θ given Gaussian `sites` in place of the likelihood.

        Returns None if the likelihood is itself Gaussian.
        """
        return None

    @contextmanager
    def update_sites(self) -> Iterator[TargetFitter]:
        """Yield a fitter, and replace `site_fit` with its result unless the block raises."""
        fitter = self.create_fitter()
        yield fitter
        self.site_fit = fitter.build_site_fit()

    def fit_site_approximation(self, thetas: Array) -> None:
        """Fit the Gaussian site approximation at `thetas`, of shape (point, parameter)."""
        with self.update_sites() as fitter:
            fitter.fit_site_approximation(thetas)

    def resolve_latent_modes(
        self, modes: list[Mode], rng: Rng, hints: Sequence[LatentHint] = ()
    ) -> list[Mode]:
        """Search for the modes of f, update `partition`, and return the mode of θ for each."""
        with self.update_sites() as fitter:
            return fitter.resolve_latent_modes(modes, rng, hints)

    def select_latent_mode(self, conditional: ConditionalModel, index: int) -> ConditionalModel:
        """Return `conditional` with the sites of the mode of f at `index`."""
        if (approximation := self.site_fit.modes[index].approximation) is None:
            return replace(conditional, latent_mode=index)
        values, noise = approximation(conditional.theta[None], [conditional.get_likelihood()])
        return replace(conditional, values=values[0], noise=noise[0], latent_mode=index)

    def find_latent_modes(self, conditional: ConditionalModel, f: Array) -> IntArray:
        """Return the index of the mode that contains each `f`, of shape (..., site)."""
        if self.partition is None or conditional.latent_log_probabilities is None:
            return np.zeros(f.shape[:-1], dtype=int)
        return self.partition.find_cells(conditional.latent_log_probabilities, f)

    def is_in_latent_mode(self, conditional: ConditionalModel, f: Array) -> bool:
        """Return whether `f` lies in the mode whose sites `conditional` has."""
        if self.site_fit.partition is None:
            return True
        return bool(self.find_latent_modes(conditional, f) == conditional.latent_mode)

    def attach_position(self, state: State, position: Position) -> State | None:
        """Return `state` at `position`, with the joint log density. None if that is not finite."""
        conditional = state.conditional
        factorization = state.factorization
        log_density = (
            conditional.log_weight + factorization.log_evidence + float(position.log_residual)
        )
        log_density -= conditional.log_selection_probability
        if not np.isfinite(log_density):
            return None
        return State(conditional, factorization, log_density, position)

    def propose_state(
        self, conditional: ConditionalModel, rng: Rng, previous: State | None = None
    ) -> State | None:
        """Return the candidate for a move from `previous` to `conditional`, or None to reject."""
        return self.factorize_state(conditional)

    def restore_state(self, state: State, weights: Array) -> State | None:
        """Return the factorized `state` at the `weights` of a stored draw."""
        return state

    def warm_up_state(self, conditional: ConditionalModel, rng: Rng, steps: int) -> State:
        """Return a state at this θ after `steps` warm-up moves of f, if f is sampled."""
        for _ in range(tuning.MAX_WARM_UP_ATTEMPTS):
            if state := self.propose_state(conditional, rng):
                return state
        if np.isfinite(conditional.log_weight):
            self.require_solvable(conditional.theta[None])
        raise ValueError("The model's log density is not finite at its hyperparameters.")

    def draw_latent_values(self, state: State, rng: Rng) -> tuple[Array, Array]:
        """Return the weights and f to record for `state`, of shapes (weight,) and (site,)."""
        if self.recorded_sites is not None:
            weights, f = self.draw_conditional(state, 1, rng)
            return weights[0], f[0]
        normals = rng.standard_normal(state.factorization.normal_count)
        return state.factorization.transform_standard_normals(normals)

    def draw_conditional(self, state: State, count: int, rng: Rng) -> tuple[Array, Array]:
        """Draw weights and f given the θ of `state`, of shapes (count, weight), (count, site)."""
        if self.recorded_sites is not None:
            return state.factorization.draw_subset(self.recorded_sites, count, rng)
        normals = rng.standard_normal((count, state.factorization.normal_count))
        return state.factorization.transform_standard_normals(normals)

    def count_annealing_stages(self, theta: Array, rng: Rng) -> int:
        """Return the number of stages that `estimate_log_marginal` needs near `theta`."""
        return 1

    def estimate_log_marginal(self, conditional: ConditionalModel, rng: Rng, stages: int) -> float:
        """Return the log of an unbiased estimate of p(θ) p(y | θ). More `stages` reduce noise."""
        state = self.factorize_state(conditional)
        return state.log_density if state else -np.inf


class GaussianTarget(Target):
    """A posterior with Gaussian observations: f is integrated out, and drawn exactly on demand.

    `evaluate` maps θ of shape (point, parameter) to the log weights, the kernels, and the sites'
    values and noise variances, each with one row per point.
    """

    def __init__(
        self,
        space: ParameterSpace,
        solver: Solver,
        unique_inputs: UniqueInputs,
        evaluate: Callable[[Array], tuple[Array, list[list[Kernel]], Array, Array]],
        differentiate: Differentiator | None = None,
    ) -> None:
        super().__init__(space, solver, unique_inputs, differentiate)
        self.evaluate = evaluate

    def build_conditional_batch(self, thetas: Array) -> list[ConditionalModel]:
        """Return the model given each row of `thetas`, of shape (point, parameter)."""
        log_weights, kernels, values, noise = self.evaluate(thetas)
        return list(
            map(ConditionalModel, thetas, log_weights.tolist(), kernels, values, noise, strict=True)
        )


class TargetFitter:
    """The mutable state of a mode search or a proposal fit. This base class fits no sites.

    Attributes
    ----------
    target : Target
        A private copy of the target, which has the sites fitted so far.
    warm_start : Sites or None
        The initial sites of the next EP run. Each run updates it.
    is_final : bool
        Set once the proposal is fitted. Then only `fit_site_approximation` refits the sites.
    """

    def __init__(self, target: Target) -> None:
        self.target = copy(target)
        self.space = target.space
        self.warm_start: Sites | None = target.site_fit.warm_start
        self.is_final = target.site_fit.is_final
        self._has_reached_solver_limit = False

    def build_site_fit(self) -> SiteFit:
        """Return an immutable snapshot of the fit."""
        return replace(self.target.site_fit, warm_start=self.warm_start, is_final=self.is_final)

    def map_tasks[T, R](self, function: Callable[[Self, T], R], items: Iterable[T]) -> list[R]:
        """Return `function(fitter, item)` for each item: in threads, if the solver is expensive.

        Each call then gets its own fitter, so the results do not depend on the number of threads.
        """
        if not self.target.is_expensive:
            return [function(self, item) for item in items]
        tasks = [(self._copy_for_task(), item) for item in items]
        initial_fit = self.target.site_fit
        calls = map_in_threads(
            lambda task: function(*task), tasks, len(tasks) > 1, self.target.cores
        )
        results = list(calls)
        for fitter, _ in tasks:
            self._has_reached_solver_limit |= fitter._has_reached_solver_limit
            self.target.site_fit = self.target.site_fit.add_anchors(
                initial_fit, fitter.target.site_fit
            )
            self.warm_start = fitter.warm_start
        return results

    def _copy_for_task(self) -> Self:
        fitter = copy(self)
        fitter.target = copy(self.target)
        fitter.target.cores = 1
        return fitter

    def _record_error(self, error: np.linalg.LinAlgError) -> None:
        self._has_reached_solver_limit |= isinstance(error, SolverLimitError)

    def _factorize_state(self, conditional: ConditionalModel) -> State | None:
        return self.target.factorize_state(conditional, self._record_error)

    def require_solvable(self, thetas: Array) -> None:
        """Call `Target.require_solvable`, if any evaluation has reached the solver's limit."""
        if self._has_reached_solver_limit:
            self.target.require_solvable(thetas)

    def compute_log_density(self, thetas: Array) -> Array:
        """Return log p(θ) + log p(y | θ) for each row, accurately enough to fit a proposal."""

        def evaluate_conditional(conditional: ConditionalModel) -> float:
            state = self._factorize_state(conditional)
            return state.log_density if state else -np.inf

        target = self.target
        is_parallel = target.is_expensive and len(thetas) > 1
        conditionals = target.build_conditionals(thetas)
        values = map_in_threads(evaluate_conditional, conditionals, is_parallel, target.cores)
        return np.fromiter(values, float)

    def build_local_log_density(self, theta: Array) -> LogDensity:
        """Return a function with the value and gradient of `compute_log_density` at `theta`."""
        return self.compute_log_density

    def compute_differences(self, theta: Array, steps: Array) -> tuple[float, Array]:
        """Return the log density at `theta`, and its first-order change for each of `steps`.

        The change is analytic where that saves time, and otherwise a forward difference.
        """
        if not self.uses_gradient:
            return self.compute_forward_differences(theta, steps)
        value, gradient = self.compute_gradient(theta)
        return value, np.zeros(len(theta)) if gradient is None else gradient * steps

    def compute_gradient(self, theta: Array) -> tuple[float, Array | None]:
        """Return the log density at `theta`, and its gradient, or None if that is not finite."""
        value, state = self.evaluate_local_state(theta)
        return value, self.target.compute_gradient(state) if state else None

    def compute_forward_differences(self, theta: Array, steps: Array) -> tuple[float, Array]:
        """Return the log density at `theta`, and its forward difference along each axis."""
        values = self.build_local_log_density(theta)(np.vstack([theta, theta + np.diag(steps)]))
        with np.errstate(invalid="ignore"):
            changes = values[1:] - values[0]
        return values[0], np.where(np.isfinite(changes), changes, 0.0)

    @property
    def uses_gradient(self) -> bool:
        """Whether an analytic gradient is faster than finite differences."""
        target = self.target
        if target.differentiate is None or not target.solver.supports_gradient:
            return False
        if target.is_expensive and target.solver.has_cubic_cost:
            return self.space.size > tuning.GRADIENT_COST
        return self.space.size >= tuning.MIN_GRADIENT_DIMENSION

    def evaluate_local_state(self, theta: Array) -> tuple[float, State | None]:
        """Return the log density at `theta`, and the state from which its gradient follows."""
        state = self._factorize_state(self.target.build_conditional(theta))
        return state.log_density if state else -np.inf, state

    def approximate_posterior(
        self, conditional: ConditionalModel, tolerance: float = tuning.EP_TOLERANCE
    ) -> GaussianApproximation | None:
        """Return the Gaussian posterior of f at one θ, or None on failure."""
        if (state := self._factorize_state(conditional)) is None:
            return None
        return GaussianApproximation(state.factorization, state.factorization.mean)

    def compute_residuals(self, theta: Array) -> list[Array]:
        """Return a periodogram's inputs: the sites' values less their mean, and less the fit."""
        conditional = self.target.build_conditional(theta)
        approximation = self.approximate_posterior(conditional, tuning.SCREENING_EP_TOLERANCE)
        if approximation is None:
            return []
        values, noise = approximation.sites
        precision = 1 / (noise + np.median(noise) + 1e-300)
        centered = values - np.average(values, weights=precision)
        return [precision / precision.max() * centered, approximation.factorization.alpha]

    def build_proxy(self, theta: Array) -> TargetFitter | None:
        """Return a much cheaper density with the same gradient at `theta`, if there is one."""
        return None

    def resolve_latent_modes(
        self, modes: list[Mode], rng: Rng, hints: Sequence[LatentHint] = ()
    ) -> list[Mode]:
        """Split these modes of θ into one for each mode of f."""
        return modes

    def clear_latent_modes(self) -> None:
        """Discard the modes of f and their sites, before a new search."""

    def fit_site_approximation(self, thetas: Array) -> None:
        """Fit the Gaussian site approximation at `thetas`, of shape (point, parameter)."""


def get_fitter(source: Target | TargetFitter) -> TargetFitter:
    """Return `source` if it is a fitter, and otherwise a temporary fitter for it."""
    return source if isinstance(source, TargetFitter) else source.create_fitter()
