"""One Markov chain: a state, a generator, and a composition of transitions."""

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.proposal import Proposal
from gpppl.samplers.scale_mixture import ScaleMixtureSweep, StudentNoise
from gpppl.samplers.state import State
from gpppl.samplers.target import Target
from gpppl.samplers.transitions import (
    HamiltonianInfo,
    HamiltonianTransition,
    HyperparameterTransition,
    MoveInfo,
    StudentSweepTransition,
    TrajectoryTransition,
    Transition,
)
from gpppl.utils.types import Array, Rng


class Chain:
    """A move of θ, then a Hamiltonian move of f unless f is integrated out."""

    def __init__(self, target: Target, proposal: Proposal, rng: Rng) -> None:
        self.rng = rng
        self.state = _draw_initial_state(target, proposal, rng)
        self.adaptation = target.adaptation
        self.importance_samples: list[tuple[Array, float]] = []
        """Each independently proposed θ, with its log importance ratio."""
        self.theta_transition: Transition[MoveInfo] = (
            TrajectoryTransition(target, proposal.dynamics)
            if proposal.dynamics
            else HyperparameterTransition(target, proposal)
        )
        self.acceptance_rate = 1.0
        """The fraction of moves of θ that were accepted, in the last draw that had any."""
        self.latent_transition: Transition[HamiltonianInfo] | None = None
        if not target.is_marginal_exact:
            self.latent_transition = HamiltonianTransition(target, self.adaptation)

    def advance_state(self, is_warm_up: bool = False) -> bool:
        """Apply the transitions once, and return whether θ moved. Warm-up adapts the step size."""
        self.state, info = self.theta_transition.step(self.state, self.rng)
        if info.importance_sample:
            self.importance_samples.append(info.importance_sample)
        self._advance_latent(is_warm_up)
        return info.is_accepted

    def advance_to_draw(self, step_count: int) -> None:
        """Take `step_count` steps. If that is zero, hold θ and move only f."""
        if step_count:
            self.acceptance_rate = (
                sum([self.advance_state() for _ in range(step_count)]) / step_count
            )
        else:
            self._advance_latent(is_warm_up=False)

    def _advance_latent(self, is_warm_up: bool) -> None:
        if self.latent_transition:
            self.state, info = self.latent_transition.step(self.state, self.rng)
            if is_warm_up:
                self.adaptation.update_step_size(info.acceptance_probability)


class StudentChain(Chain):
    """Adds Gibbs sweeps, which mix within a mode. The general moves jump between modes."""

    def __init__(self, target: Target, proposal: Proposal, rng: Rng, noise: StudentNoise) -> None:
        super().__init__(target, proposal, rng)
        is_unimodal = len(proposal.modes) == 1
        self.metropolis_probability = tuning.UNIMODAL_METROPOLIS_PROBABILITY if is_unimodal else 1.0
        self.sweep_transition: Transition[MoveInfo] = StudentSweepTransition(
            target,
            ScaleMixtureSweep(noise, target.solver, target.unique_inputs, proposal.mixture),
            tuning.UNIMODAL_SWEEP_COUNT if is_unimodal else 1,
        )

    def advance_state(self, is_warm_up: bool = False) -> bool:
        """Apply the transitions once, and return whether θ moved. Warm-up adapts the step size."""
        previous_theta = self.state.conditional.theta
        if is_warm_up or self.rng.random() < self.metropolis_probability:
            super().advance_state(is_warm_up)
        self.state, _ = self.sweep_transition.step(self.state, self.rng)
        return not np.array_equal(previous_theta, self.state.conditional.theta)


def create_chain(target: Target, proposal: Proposal, rng: Rng) -> Chain:
    """Return a chain with the transitions that `target` supports."""
    if target.student_noise and not proposal.dynamics:
        return StudentChain(target, proposal, rng, target.student_noise)
    return Chain(target, proposal, rng)


def _draw_initial_state(target: Target, proposal: Proposal, rng: Rng) -> State:
    thetas = rng.choice(proposal.points, tuning.INITIAL_CANDIDATE_COUNT, p=proposal.weights)
    for theta in thetas:
        if state := target.propose_state(target.build_conditional(theta), rng):
            return state
    raise ValueError(f"The log density is non-finite at all {len(thetas)} initial points.")
