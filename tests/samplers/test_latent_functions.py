"""Several latent functions: the posterior against quadrature, and Geweke tests."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from conftest import assert_mean, sample_model
from scipy.special import logsumexp, softmax
from test_transitions import (
    MAX_Z,
    build_hamiltonian_transition,
    build_state,
    build_theta_transition,
    compute_max_z,
)

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.solvers.contrasts import DenseContrastFactorization
from gpppl.utils.threads import limit_blas_threads

X = np.array([0.0, 1.0, 1.7])


def build_rule(node_count, dimension):
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    indices = np.array(list(product(range(node_count), repeat=dimension)))
    return nodes[indices], np.log(weights / weights.sum())[indices].sum(axis=1)


def compute_correlations(count, ls):
    return np.exp(-0.5 * (np.subtract.outer(X[:count], X[:count]) / ls) ** 2)


def add_scale(name, log_sd):
    return pm.LogNormal(name, 0, log_sd) if log_sd else 1.0


def build_softmax_model(y, eta_log_sd, ls_log_sd=0.0):
    with pm.Model() as model:
        eta = add_scale("eta", eta_log_sd)
        kernel = eta**2 * gpppl.ExpQuad(ls=add_scale("ls", ls_log_sd))
        logits = [gpppl.GP(f"f{index}", X[: len(y)], kernel) for index in range(3)]
        pm.Categorical("y", logit_p=pt.stack(logits, axis=1), observed=y)
    return model


def integrate_softmax(count, node_count, log_sd):
    """Return log η, f of shape (node, row, class) less its mean over classes, and log weights."""
    nodes, log_weights = build_rule(node_count, 2 * count + 1)
    contrasts = np.array([[1, -1, 0], [1, 1, -2]]) / np.sqrt([[2], [6]])
    root = np.linalg.cholesky(compute_correlations(count, 1.0))
    log_eta = log_sd * nodes[:, 0]
    f = np.exp(log_eta)[:, None, None] * (root @ nodes[:, 1:].reshape(-1, count, 2) @ contrasts)
    return log_eta, f, log_weights


@pytest.mark.parametrize(("y", "node_count", "log_sd"), [([0, 2], 10, 0.4), ([0, 1, 1], 6, 0.0)])
def test_softmax_matches_quadrature(y, node_count, log_sd):
    log_eta, f, log_weights = integrate_softmax(len(y), node_count, log_sd)
    terms = np.log(softmax(f, axis=2)[:, np.arange(len(y)), y])
    log_joint = log_weights + terms.sum(axis=1)
    weights = softmax(log_joint)
    model = build_softmax_model(y, log_sd)
    idata = sample_model(model, 500, chains=2)
    draws = np.stack([idata.posterior[f"f{index}"] for index in range(3)], axis=-1)
    shared = draws.mean(axis=-1, keepdims=True)
    assert_mean(draws, np.tensordot(weights, f, 1))
    assert_mean((draws - shared) ** 2, np.tensordot(weights, f**2, 1), sigmas=4.5)
    assert_mean(shared[..., 0] ** 2, weights @ np.exp(2 * log_eta) / 3)
    if log_sd:
        assert_mean(np.log(idata.posterior["eta"]), weights @ log_eta)
    else:
        evidence = gpppl.evidence(idata, model=model)
        assert abs(evidence.log_evidence - logsumexp(log_joint)) < 4 * evidence.mcse + 0.005
        expected = logsumexp(log_joint) - logsumexp(log_joint[:, None] - terms, axis=0)
        np.testing.assert_allclose(gpppl.loo(idata, model=model).elpd_i, expected, atol=0.06)


def build_noise_model(y, eta_log_sd, ls_log_sd=0.0):
    with pm.Model() as model:
        eta = add_scale("eta", eta_log_sd)
        f = gpppl.GP("f", X[: len(y)], eta**2 * gpppl.ExpQuad(ls=1.0))
        kernel = 0.6**2 * gpppl.ExpQuad(ls=add_scale("ls", ls_log_sd))
        pm.Normal("y", f, pt.exp(gpppl.GP("g", X[: len(y)], kernel, mean=-0.7)), observed=y)
    return model


def integrate_noise(y, log_sd):
    """Integrate f in closed form. Return log η, g, f's mean and variance, and the log joint."""
    count = len(y)
    nodes, log_weights = build_rule(12, count + 1)
    log_eta = log_sd * nodes[:, 0]
    g = 0.6 * nodes[:, 1:] @ np.linalg.cholesky(compute_correlations(count, 1.0)).T - 0.7
    prior = np.exp(2 * log_eta)[:, None, None] * compute_correlations(count, 1.0)
    inverse = np.linalg.inv(prior + np.exp(2 * g)[:, None] * np.eye(count))
    log_joint = log_weights + 0.5 * (np.linalg.slogdet(inverse / (2 * np.pi))[1] - inverse @ y @ y)
    variance = (prior - prior @ inverse @ prior).diagonal(axis1=1, axis2=2)
    precisions = inverse.diagonal(axis1=1, axis2=2)
    log_held_out = 0.5 * (np.log(precisions / (2 * np.pi)) - (inverse @ y) ** 2 / precisions)
    return log_eta, g, prior @ inverse @ y, variance, log_joint, log_held_out


@pytest.mark.parametrize(("y", "log_sd"), [([0.3, -1.6], 0.4), ([0.4, 1.5, -0.9], 0.0)])
def test_noise_function_matches_quadrature(y, log_sd):
    log_eta, g, mean, variance, log_joint, log_held_out = integrate_noise(np.array(y), log_sd)
    weights = softmax(log_joint)
    model = build_noise_model(y, log_sd)
    idata = sample_model(model, 500, chains=2)
    assert_mean(idata.posterior["g"], weights @ g)
    assert_mean(idata.posterior["g"] ** 2, weights @ g**2)
    assert_mean(idata.posterior["f"], weights @ mean)
    assert_mean(idata.posterior["f"] ** 2, weights @ (mean**2 + variance))
    if log_sd:
        assert_mean(np.log(idata.posterior["eta"]), weights @ log_eta)
    else:
        evidence = gpppl.evidence(idata, model=model)
        assert abs(evidence.log_evidence - logsumexp(log_joint)) < 4 * evidence.mcse + 0.005
        expected = logsumexp(log_joint) - logsumexp(log_joint[:, None] - log_held_out, axis=0)
        np.testing.assert_allclose(gpppl.loo(idata, model=model).elpd_i, expected, atol=0.15)


def simulate_labels(f, rng):
    """Return y, and a statistic of y and f whose mean is zero."""
    logits = f.reshape(3, 2)
    y = np.argmax(logits + rng.gumbel(size=logits.shape), axis=0)
    return y, lambda f: np.sum(
        (np.eye(3)[:, y] - softmax(f.reshape(3, 2), axis=0)).ravel() * np.tanh(f)
    )


def simulate_noisy_values(f, rng):
    y = rng.normal(f[:2], np.exp(f[2:] - 0.7))
    return y, lambda f: np.mean(((y - f[:2]) / np.exp(f[2:] - 0.7)) ** 2) - 1


def compute_geweke_z(build_model, simulate, chain_count, step_count):
    """θ and the weights are standard normal a priori. One fit of the sites serves every y."""
    rng = np.random.default_rng(0)
    model = build_model([0, 1], 1.0, 1.0)
    latent_model = analyze_model(model)
    target = latent_model.build_target()
    target.fit_site_approximation(rng.normal(size=(20, 2)))
    transitions = [build_theta_transition(target), build_hamiltonian_transition(target)]
    weight_count = target.solver.weight_count
    series = np.empty((chain_count, step_count, 2 * weight_count + 5))
    for chain in series:
        state = build_state(target, rng.standard_normal(2), rng.standard_normal(weight_count))
        for row in chain:
            y, compute_statistic = simulate(state.position.f, rng)
            likelihood = latent_model.likelihood.replace_observed(y)
            target.evaluate = likelihood.build_target(latent_model.space).evaluate
            # Buffered candidates hold the previous y.
            transitions[0]._candidates = iter(())
            state = build_state(target, state.conditional.theta, state.position.weights)
            for transition in 3 * transitions:
                state, _ = transition.step(state, rng)
            normals = np.append(state.conditional.theta, state.position.weights)
            row[:] = *normals, *(normals**2 - 1), compute_statistic(state.position.f)
    return compute_max_z(series)


@pytest.fixture
def small_proposal_batches(monkeypatch):
    monkeypatch.setattr("gpppl.samplers.tuning.PROPOSAL_BATCH_SIZE", 3)
    with limit_blas_threads():
        yield


@pytest.mark.usefixtures("small_proposal_batches")
@pytest.mark.parametrize(
    ("build_model", "simulate"),
    [(build_softmax_model, simulate_labels), (build_noise_model, simulate_noisy_values)],
)
def test_transitions_preserve_prior(build_model, simulate):
    assert compute_geweke_z(build_model, simulate, 100, 3) < MAX_Z


@pytest.mark.usefixtures("small_proposal_batches")
def test_geweke_detects_missing_shift_determinant(monkeypatch):
    factorize = DenseContrastFactorization.__init__

    def factorize_without_determinant(self, *arguments):
        factorize(self, *arguments)
        self.log_evidence += np.log(self.lower.diagonal()).sum()

    monkeypatch.setattr(DenseContrastFactorization, "__init__", factorize_without_determinant)
    assert compute_geweke_z(build_softmax_model, simulate_labels, 100, 3) > MAX_Z
