"""Geweke tests: alternating the transitions with new data must leave the prior invariant."""

from dataclasses import replace
from itertools import product

import numpy as np
import pymc as pm
import pytest
from scipy.special import expit

import gpppl as gp
from gpppl.analysis.analyze import analyze_model
from gpppl.samplers.adaptation import StepSizeAdaptation
from gpppl.samplers.dynamics import Dynamics
from gpppl.samplers.latent import LatentTarget
from gpppl.samplers.mixture import Mixture
from gpppl.samplers.proposal import Proposal
from gpppl.samplers.regions import ModeGroups, RegionalDynamics
from gpppl.samplers.scale_mixture import ScaleMixtureSweep
from gpppl.samplers.space import Mode
from gpppl.samplers.surrogate import Surrogate
from gpppl.samplers.transitions import (
    HamiltonianTransition,
    HyperparameterTransition,
    StudentSweepTransition,
    TrajectoryTransition,
)
from gpppl.utils.threads import limit_blas_threads

MAX_Z = 4
# Offset from the standard normal prior, so that an error in the proposal ratio biases θ.
MIXTURE = Mixture(np.ones(1), np.array([[0.4, -0.3]]), 1.1 * np.eye(2)[None], np.full(1, 6.0))


@pytest.fixture(autouse=True)
def single_blas_thread():
    with limit_blas_threads():
        yield


@pytest.fixture(scope="module")
def targets():
    """A fitted target for each pair of labels. θ and the weights are standard normal a priori."""
    rng = np.random.default_rng(0)
    fitted_targets = {}
    for labels in product((0, 1), repeat=2):
        with pm.Model() as model:
            kernel = pm.LogNormal("eta", 0, 1) ** 2 * gp.ExpQuad(ls=pm.LogNormal("ls", 0, 1))
            pm.Bernoulli("y", logit_p=gp.GP("f", [0, 1], kernel), observed=labels)
        fitted_targets[labels] = analyze_model(model).build_target()
        fitted_targets[labels].fit_site_approximation(rng.normal(size=(20, 2)))
    return fitted_targets


def build_theta_transition(target):
    """Both kinds of step are frequent, with probabilities that depend on the state."""
    points = np.zeros((1, 2))
    log_densities = target.compute_log_density(points) - 1
    proposal = Proposal(MIXTURE, MIXTURE, [], points, np.ones(1), 15.0, log_densities)
    return HyperparameterTransition(target, proposal)


def build_trajectory_transition(target):
    """The surrogate is wrong, and jumps and trajectories with and without impulses are frequent."""
    rng = np.random.default_rng(0)
    surrogate = Surrogate.create_gaussian(MIXTURE.means[0], np.diag([1.3, 0.8]), rng)
    warp = rng.normal(0, 0.1, surrogate.weights.warp.shape)
    surrogate = replace(surrogate, weights=surrogate.weights._replace(warp=warp))
    modes = tuple(Mode(np.array(theta), 0.0, np.eye(2)) for theta in ([0, 0], [1, 0.5], [0, -1]))
    regions = tuple(Dynamics(surrogate, x * np.eye(2), 0.7, 1.5, 1.5, 0.4) for x in (1, 0.5))
    return TrajectoryTransition(target, RegionalDynamics(ModeGroups(modes, (0, 0, 1)), regions))


def build_hamiltonian_transition(target):
    return HamiltonianTransition(target, StepSizeAdaptation())


def build_state(target, theta, weights):
    return target.restore_state(target.factorize_state(target.build_conditional(theta)), weights)


def compute_max_z(series):
    """`series` has shape (chain, step, statistic). Initial states from the prior make the chains'
    means independent, however slowly they mix.
    """
    means = series.mean(axis=1)
    return np.abs(means.mean(axis=0) / means.std(axis=0)).max() * np.sqrt(len(means))


def compute_geweke_z(targets, builders, chain_count=300, step_count=30):
    rng = np.random.default_rng(0)
    transitions = {
        labels: [build(target) for build in builders] for labels, target in targets.items()
    }
    series = np.empty((chain_count, step_count, 9))
    for chain in series:
        state = build_state(targets[0, 0], *rng.standard_normal((2, 2)))
        for row in chain:
            y = (rng.random(2) < expit(state.position.f)).astype(int)
            state = build_state(targets[tuple(y)], state.conditional.theta, state.position.weights)
            for transition in transitions[tuple(y)]:
                state, _ = transition.step(state, rng)
            normals = np.append(state.conditional.theta, state.position.weights)
            f = state.position.f
            row[:] = *normals, *(normals**2 - 1), (y - expit(f)) @ np.tanh(f)
    return compute_max_z(series)


def test_composed_transitions_preserve_prior(targets):
    builders = [build_theta_transition, build_hamiltonian_transition]
    assert compute_geweke_z(targets, builders) < MAX_Z


def test_trajectory_transition_preserves_prior(targets):
    assert compute_geweke_z(targets, [build_trajectory_transition], step_count=12) < MAX_Z


def test_geweke_detects_missing_trajectory_ratio(targets, monkeypatch):
    propose_point = Dynamics.propose_point
    monkeypatch.setattr(Dynamics, "propose_point", lambda *args: (propose_point(*args)[0], 0.0))
    assert compute_geweke_z(targets, [build_trajectory_transition], step_count=4) > MAX_Z


def test_geweke_detects_missing_jacobian(targets, monkeypatch):
    attach_position = LatentTarget.attach_position

    def attach_without_jacobian(self, state, position):
        state = attach_position(self, state, position)
        factorization = state.factorization
        log_jacobian = np.log(factorization.lower.diagonal() / np.sqrt(factorization.noise)).sum()
        return replace(state, log_density=state.log_density + log_jacobian)

    monkeypatch.setattr(LatentTarget, "attach_position", attach_without_jacobian)
    builders = [build_theta_transition, build_hamiltonian_transition]
    assert compute_geweke_z(targets, builders) > MAX_Z


def test_geweke_detects_missing_proposal_ratio(targets, monkeypatch):
    monkeypatch.setattr(Mixture, "compute_log_pdf", lambda self, points: np.zeros(len(points)))
    assert compute_geweke_z(targets, [build_theta_transition], step_count=10) > MAX_Z


@pytest.mark.parametrize("is_stale", [False, True])
def test_geweke_detects_stale_weights_after_theta_move(targets, monkeypatch, is_stale):
    propose_state = LatentTarget.propose_state

    def propose_stale_state(self, conditional, rng, previous):
        state = propose_state(self, conditional, rng, previous)
        if is_stale and state:
            state.position = self.restore_state(state, previous.position.weights).position
        return state

    monkeypatch.setattr(LatentTarget, "propose_state", propose_stale_state)
    # On two points the Hamiltonian move almost resamples f, which would mask the fault.
    z = compute_geweke_z(targets, [build_theta_transition], chain_count=1000, step_count=20)
    assert (z > MAX_Z) == is_stale


def test_student_sweep_preserves_prior():
    with pm.Model() as model:
        f = gp.GP("f", [0, 1], pm.LogNormal("eta") ** 2 * gp.ExpQuad(ls=1))
        pm.StudentT("y", nu=4, mu=f, sigma=pm.LogNormal("sigma"), observed=[0.0, 0.0])
    target = analyze_model(model).build_target()
    rng = np.random.default_rng(0)
    target.fit_site_approximation(rng.normal(size=(8, 2)))
    y = np.zeros(2)

    def evaluate_signal(thetas):
        """The sweep reads the data only here, so one target serves every simulated y."""
        log_prior, kernels, _ = target.student_noise.evaluate_signal(thetas)
        return log_prior, kernels, y[None]

    noise = replace(target.student_noise, evaluate_signal=evaluate_signal)
    sweep = ScaleMixtureSweep(noise, target.solver, target.unique_inputs, MIXTURE)
    transition = StudentSweepTransition(target, sweep, 1)
    series = np.empty((300, 10, 9))
    for chain in series:
        state = build_state(target, *rng.standard_normal((2, 2)))
        for row in chain:
            sigma = np.exp(state.conditional.theta[noise.axes])
            y[:] = state.position.f + sigma * rng.standard_t(4, 2)
            state, info = transition.step(state, rng)
            assert info.is_accepted
            normals = np.append(state.conditional.theta, state.position.weights)
            errors = (y - state.position.f) / np.exp(state.conditional.theta[noise.axes])
            # Under Student's t with 4 degrees of freedom, E[t² / (4 + t²)] = 1/5.
            row[:] = *normals, *(normals**2 - 1), np.mean(errors**2 / (4 + errors**2)) - 0.2
    assert compute_max_z(series) < MAX_Z


def test_hamiltonian_step_modifies_neither_state_nor_adaptation(targets):
    target = targets[0, 1]
    state = build_state(target, np.zeros(2), np.ones(2))
    f = state.position.f.copy()
    transition = build_hamiltonian_transition(target)
    first, second = (transition.step(state, np.random.default_rng(0))[0] for _ in range(2))
    np.testing.assert_array_equal(first.position.f, second.position.f)
    np.testing.assert_array_equal(state.position.f, f)
    assert transition.adaptation == StepSizeAdaptation()
