"""Markov transitions that leave a target invariant. A chain composes them, and adapts them."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import exp, log
from typing import Protocol

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.adaptation import StepSizeAdaptation
from gpppl.samplers.hmc import run_trajectory
from gpppl.samplers.proposal import Proposal
from gpppl.samplers.regions import RegionalDynamics, propose_move
from gpppl.samplers.scale_mixture import ScaleMixtureSweep
from gpppl.samplers.state import ConditionalModel, State
from gpppl.samplers.target import Target
from gpppl.utils.types import Array, Rng


class Transition[Info](Protocol):
    """A Markov kernel. A step modifies neither its input state, the target, nor any tuning."""

    def step(self, state: State, rng: Rng) -> tuple[State, Info]:
        """Return the next state, and the statistics of the step."""


@dataclass(slots=True)
class MoveInfo:
    """The outcome of a move that is either accepted or rejected."""

    is_accepted: bool
    importance_sample: tuple[Array, float] | None = None
    """An independently proposed θ and its log importance ratio, if its density is positive."""


@dataclass(slots=True)
class HamiltonianInfo:
    """The outcome of a trajectory, as step-size adaptation needs it."""

    acceptance_probability: Array


class HyperparameterTransition:
    """A Metropolis move of θ: an independence step, or a random-walk step.

    Where the proposal's tail is lighter than the target's, independence steps are rejected. So the
    probability of a random-walk step increases with the importance ratio of the current state.
    An instance buffers its independent proposals, so each chain needs its own.
    """

    def __init__(self, target: Target, proposal: Proposal) -> None:
        self.target = target
        self.proposal = proposal
        self._base_local_probability = min(
            tuning.LOCAL_PROBABILITY_PER_AUTOCORRELATION * proposal.autocorrelation,
            tuning.MAX_BASE_LOCAL_PROBABILITY,
        )
        self._candidates: Iterator[tuple[ConditionalModel, float]] = iter(())
        self._cached_conditional: ConditionalModel | None = None
        self._cached_log_proposal = 0.0

    def step(self, state: State, rng: Rng) -> tuple[State, MoveInfo]:
        """Propose a new θ, and accept or reject it."""
        if state.conditional is not self._cached_conditional:
            self._cached_conditional = state.conditional
            self._cached_log_proposal = self._compute_log_proposal(state.conditional)
        current_log_proposal = self._cached_log_proposal
        local_probability = self._compute_local_probability(state, current_log_proposal)
        is_local = rng.random() < local_probability
        if is_local:
            theta = state.conditional.theta + self.proposal.draw_local_step(rng)
            conditional = self.target.build_conditional(theta)
            log_proposal = self._compute_log_proposal(conditional)
        else:
            conditional, log_proposal = self._draw_candidate(rng)
        if (candidate := self.target.propose_state(conditional, rng, state)) is None:
            return state, MoveInfo(False)

        log_ratio = candidate.log_density - state.log_density
        reverse_probability = self._compute_local_probability(candidate, log_proposal)
        importance_sample = None
        if is_local:
            log_ratio += log(reverse_probability / local_probability)
        else:
            importance_sample = conditional.theta, candidate.log_density - log_proposal
            log_ratio += current_log_proposal - log_proposal
            log_ratio += log((1 - reverse_probability) / (1 - local_probability))
        if log_ratio > -rng.standard_exponential():
            self._cached_conditional = candidate.conditional
            self._cached_log_proposal = log_proposal
            return candidate, MoveInfo(True, importance_sample)
        return state, MoveInfo(False, importance_sample)

    def _compute_local_probability(self, state: State, log_proposal: float) -> float:
        excess = state.log_density - log_proposal - self.proposal.typical_log_ratio
        multiplier = exp(min(max(excess - 1, 0.0), 10.0))
        return min(self._base_local_probability * multiplier, tuning.MAX_LOCAL_PROBABILITY)

    def _compute_log_proposal(self, conditional: ConditionalModel) -> float:
        return float(self.proposal.compute_log_pdf(conditional.theta[None])[0])

    def _draw_candidate(self, rng: Rng) -> tuple[ConditionalModel, float]:
        if candidate := next(self._candidates, None):
            return candidate
        thetas, log_proposals = self.proposal.draw_points(tuning.PROPOSAL_BATCH_SIZE, rng)
        conditionals = self.target.build_conditionals(thetas)
        self._candidates = zip(conditionals, log_proposals.tolist(), strict=True)
        return next(self._candidates)


@dataclass(frozen=True)
class TrajectoryTransition:
    """A Metropolis move of θ: a Hamiltonian trajectory, or a jump between separated modes."""

    target: Target
    dynamics: RegionalDynamics

    def step(self, state: State, rng: Rng) -> tuple[State, MoveInfo]:
        """Propose a new θ, and accept or reject it."""
        candidate, log_ratio = propose_move(self.target, self.dynamics, state, rng)
        if candidate and log_ratio > -rng.standard_exponential():
            return candidate, MoveInfo(True)
        return state, MoveInfo(False)


@dataclass(frozen=True)
class HamiltonianTransition:
    """A Hamiltonian move of f at a fixed θ, within its mode. It only reads `adaptation`."""

    target: Target
    adaptation: StepSizeAdaptation

    def step(self, state: State, rng: Rng) -> tuple[State, HamiltonianInfo]:
        """Run one trajectory, and accept or reject its end point."""
        position, acceptance_probability = run_trajectory(
            state.factorization,
            state.conditional.get_likelihood(),
            state.get_position(),
            self.adaptation.step_size,
            rng,
        )
        if self.target.is_in_latent_mode(state.conditional, position.f):
            state = self.target.attach_position(state, position) or state
        return state, HamiltonianInfo(acceptance_probability)


@dataclass(frozen=True)
class LatentModeTransition:
    """A Metropolis jump between the modes of f at a fixed θ."""

    target: Target

    def step(self, state: State, rng: Rng) -> tuple[State, MoveInfo]:
        """Propose a mode by its approximate probability, and accept or reject it."""
        candidate = self.target.propose_state(state.conditional, rng, state)
        if candidate and candidate.log_density - state.log_density > -rng.standard_exponential():
            return candidate, MoveInfo(True)
        return state, MoveInfo(False)


@dataclass(frozen=True)
class StudentSweepTransition:
    """Gibbs sweeps over θ and f, with Student-t noise written as a scale mixture of normals."""

    target: Target
    sweep: ScaleMixtureSweep
    sweep_count: int

    def step(self, state: State, rng: Rng) -> tuple[State, MoveInfo]:
        """Run the sweeps. If a factorization fails, the state is unchanged."""
        try:
            theta, weights = self.sweep.run_sweeps(
                state.conditional.theta, state.get_position().f, self.sweep_count, rng
            )
            factorized = self.target.factorize_state(self.target.build_conditional(theta))
            candidate = self.target.restore_state(factorized, weights) if factorized else None
        except np.linalg.LinAlgError:
            candidate = None
        return candidate or state, MoveInfo(candidate is not None)
