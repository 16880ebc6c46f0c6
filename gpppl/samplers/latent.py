"""The target for a non-Gaussian likelihood: the joint posterior of θ and f.

The posterior is p(θ) Z(θ) q(f | θ) R(f, θ). Here q and Z are the posterior and the evidence under
Gaussian sites that approximate the likelihood, and R is the ratio of the likelihood to the sites.
The sites are a fixed function of θ. Any such function is exact; a better one mixes faster.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.likelihoods.site_likelihood import (
    SiteLikelihood,
    compute_expected_change,
    compute_site_shift,
)
from gpppl.samplers import tuning
from gpppl.samplers.ep import evaluate_sites
from gpppl.samplers.hmc import build_position, compute_log_residual, run_trajectory
from gpppl.samplers.latent_fitter import LatentFitter
from gpppl.samplers.mixture import log_sum_exp
from gpppl.samplers.scale_mixture import StudentNoise
from gpppl.samplers.space import ParameterSpace
from gpppl.samplers.state import ConditionalModel, Position, Sites, State
from gpppl.samplers.target import Differentiator, GaussianTarget, Target
from gpppl.samplers.transitions import HamiltonianTransition, LatentModeTransition
from gpppl.solvers.base import Solver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array, Rng


class LatentTarget(Target):
    """A posterior whose states include f.

    `evaluate` maps θ of shape (point, parameter) to the log priors, the kernels and the
    likelihoods, each with one entry per point. `likelihood_axes` are the coordinates of θ that
    change the likelihood, which `differentiate` omits.
    """

    is_marginal_exact = False
    warm_up_step_count = 40

    def __init__(
        self,
        space: ParameterSpace,
        solver: Solver,
        unique_inputs: UniqueInputs,
        evaluate: Callable[[Array], tuple[Array, list[list[Kernel]], list[SiteLikelihood]]],
        student_noise: StudentNoise | None = None,
        differentiate: Differentiator | None = None,
        likelihood_axes: Sequence[int] = (),
    ) -> None:
        super().__init__(space, solver, unique_inputs, differentiate)
        self.likelihood_axes = list(likelihood_axes)
        self.evaluate = evaluate
        self.student_noise = student_noise

    def create_fitter(self) -> LatentFitter:
        """Return a fitter that starts from `site_fit`, and does not modify this target."""
        return LatentFitter(self)

    def fix_sites(self, sites: Sites) -> Target:
        """Return the posterior of θ given Gaussian `sites` in place of the likelihood."""

        def evaluate_terms(thetas: Array) -> tuple[Array, list[list[Kernel]], Array, Array]:
            log_prior, kernels, _ = self.evaluate(thetas)
            values, noise = (np.broadcast_to(x, (len(thetas), len(x))) for x in sites)
            return log_prior, kernels, values, noise

        target = GaussianTarget(
            self.space, self.solver, self.unique_inputs, evaluate_terms, self.differentiate
        )
        target.cores = self.cores
        return target

    def build_conditional_batch(self, thetas: Array) -> list[ConditionalModel]:
        """Return the model given each θ, with the sites of its most probable mode of f."""
        log_prior, kernels, likelihoods = self.evaluate(thetas)
        partition = self.partition
        approximation = None if partition else self.site_fit.modes[0].approximation
        values, noise = approximation(thetas, likelihoods) if approximation else (thetas, thetas)
        columns = thetas, log_prior.tolist(), kernels, values, noise, likelihoods
        conditionals = list(map(ConditionalModel, *columns, strict=True))
        if partition is None:
            return conditionals
        rows = partition.compute_log_probabilities(thetas)
        return [
            self.select_latent_mode(
                replace(conditional, latent_log_probabilities=row), int(row.argmax())
            )
            for conditional, row in zip(conditionals, rows, strict=True)
        ]

    def compute_state_gradient(self, state: State) -> Array | None:
        """Add the likelihood's term: the change of its log, averaged under the tilted marginals."""
        gradient = super().compute_state_gradient(state)
        axes = self.likelihood_axes
        if gradient is None or not axes:
            return gradient
        tilted = evaluate_sites(state.factorization, state.conditional.get_likelihood()).tilted
        steps = self.space.compute_difference_steps(state.conditional.theta)[axes]
        thetas = np.tile(state.conditional.theta, (len(axes), 1))
        thetas[np.arange(len(axes)), axes] += steps
        changes = []
        for likelihood in self.evaluate(thetas)[2]:
            shift = compute_site_shift(state.conditional.get_likelihood(), likelihood)
            evidence_change = np.sum(state.factorization.alpha * shift) if np.ndim(shift) else 0.0
            changes.append(compute_expected_change(tilted, likelihood, shift) - evidence_change)
        gradient[axes] += changes / steps
        return gradient

    def _draw_latent_mode(self, conditional: ConditionalModel, rng: Rng) -> ConditionalModel:
        if (log_probabilities := conditional.latent_log_probabilities) is None:
            return conditional
        index = int(np.argmax(log_probabilities + rng.gumbel(size=len(log_probabilities))))
        if index == conditional.latent_mode:
            return conditional
        return self.select_latent_mode(conditional, index)

    def propose_state(
        self, conditional: ConditionalModel, rng: Rng, previous: State | None = None
    ) -> State | None:
        """Draw a mode of f, and map the standard normals that generate `previous` into it.

        Holding those normals fixed makes Z(θ) account for the move's Jacobian.
        """
        conditional = self._draw_latent_mode(conditional, rng)
        if (state := self.factorize_state(conditional)) is None:
            return None
        try:
            if previous is None:
                normals = rng.standard_normal(state.factorization.normal_count)
            else:
                start = previous.get_position()
                normals = previous.factorization.draw_standard_normals(start.weights, start.f, rng)
            position = build_position(state.factorization, conditional.get_likelihood(), normals)
        except np.linalg.LinAlgError:
            return None
        if not self.is_in_latent_mode(conditional, position.f):
            return None
        return self.attach_position(state, position)

    def restore_state(self, state: State, weights: Array) -> State | None:
        """Return the factorized `state` at `weights`, with the sites of the mode they lie in."""
        f = state.factorization.operator.multiply_root(weights)
        index = int(self.find_latent_modes(state.conditional, f))
        if index != state.conditional.latent_mode:
            mode_state = self.factorize_state(self.select_latent_mode(state.conditional, index))
            if mode_state is None:
                return None
            state = mode_state
        likelihood = state.conditional.get_likelihood()
        log_residual = compute_log_residual(state.factorization, likelihood, f)
        return self.attach_position(state, Position(weights, f, log_residual))

    def warm_up_state(self, conditional: ConditionalModel, rng: Rng, steps: int) -> State:
        """Return a state at this θ after `steps` moves of f that adapt the step size."""
        state = super().warm_up_state(conditional, rng, steps)
        transition = HamiltonianTransition(self, self.adaptation)
        for _ in range(steps):
            state, info = transition.step(state, rng)
            self.adaptation.update_step_size(info.acceptance_probability)
        return self._move_across_modes(state, rng, steps) if self.partition else state

    def _move_across_modes(self, state: State, rng: Rng, step_count: int) -> State:
        """At one θ, alternate jumps between the modes of f with moves within them."""
        jump = LatentModeTransition(self)
        hamiltonian = HamiltonianTransition(self, self.adaptation)
        for _ in range(step_count):
            state, _ = jump.step(state, rng)
            state, _ = hamiltonian.step(state, rng)
        return state

    def draw_latent_values(self, state: State, rng: Rng) -> tuple[Array, Array]:
        """Return the weights and f of `state`."""
        position = state.get_position()
        return position.weights, position.f

    def draw_conditional(self, state: State, count: int, rng: Rng) -> tuple[Array, Array]:
        """Draw weights and f given the θ of `state`, of shapes (count, weight), (count, site)."""
        if self.partition is None:
            return self._draw_with_walkers(state, count, rng)
        positions = []
        for _ in range(count):
            state = self._move_across_modes(state, rng, tuning.MODE_JUMPS_PER_DRAW)
            positions.append(state.get_position())
        weights = np.array([position.weights for position in positions])
        return weights, np.array([position.f for position in positions])

    def _draw_with_walkers(self, state: State, count: int, rng: Rng) -> tuple[Array, Array]:
        """Run short chains from `state` as one batch. Each chain's draws are consecutive rows."""
        start = state.get_position()
        likelihood = state.conditional.get_likelihood()
        max_walker_count = max(tuning.MAX_WALKER_VALUES // len(start.f), 2)
        walker_count = min(int(np.ceil(count**0.5)), max_walker_count)
        position = Position(
            np.tile(start.weights, (walker_count, 1)),
            np.tile(start.f, (walker_count, 1)),
            np.full(walker_count, start.log_residual),
        )
        for _ in range(tuning.WALKER_BURN_IN):
            position, acceptance_probabilities = run_trajectory(
                state.factorization, likelihood, position, self.adaptation.step_size, rng
            )
            self.adaptation.update_step_size(acceptance_probabilities)
        length = -(-count // walker_count)
        weights = np.empty((walker_count, length, len(start.weights)))
        f = np.empty((walker_count, length, len(start.f)))
        for index in range(length):
            position, _ = run_trajectory(
                state.factorization, likelihood, position, self.adaptation.step_size, rng
            )
            weights[:, index] = position.weights
            f[:, index] = position.f
        return weights.reshape(-1, weights.shape[2])[:count], f.reshape(-1, f.shape[2])[:count]

    def count_annealing_stages(self, theta: Array, rng: Rng) -> int:
        """Return a number of stages that grows with the variance of log R at `theta`."""
        state = self.warm_up_state(self.build_conditional(theta), rng, 0)
        normals = rng.standard_normal((64, state.factorization.normal_count))
        position = build_position(state.factorization, state.conditional.get_likelihood(), normals)
        upper_range = np.ptp(np.quantile(np.fmax(position.log_residual, -1e9), [0.5, 0.95]))
        return int(np.clip(2 * upper_range**2, 2, 24))

    def estimate_log_marginal(self, conditional: ConditionalModel, rng: Rng, stages: int) -> float:
        """Estimate it by annealed importance sampling, from the sites to the likelihood."""
        conditional = self._draw_latent_mode(conditional, rng)
        if (state := self.factorize_state(conditional)) is None:
            return -np.inf
        factorization = state.factorization
        likelihood = conditional.get_likelihood()
        normals = rng.standard_normal((tuning.ANNEALING_WALKER_COUNT, factorization.normal_count))
        position = build_position(factorization, likelihood, normals)
        log_weights = position.log_residual / stages
        for stage in range(1, stages):
            position, _ = run_trajectory(
                factorization, likelihood, position, self.adaptation.step_size, rng, stage / stages
            )
            log_weights = log_weights + position.log_residual / stages
        is_outside = self.find_latent_modes(conditional, position.f) != conditional.latent_mode
        log_weights[is_outside] = -np.inf
        log_mean = float(log_sum_exp(log_weights)) - np.log(len(normals))
        return state.log_density + log_mean - conditional.log_selection_probability
