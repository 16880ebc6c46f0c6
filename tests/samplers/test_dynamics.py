"""Models with many hyperparameters, against importance sampling from the prior."""

import warnings

import numpy as np
import pymc as pm
import pytest
from conftest import assert_mean, sample_model
from scipy.special import expit, logsumexp, softmax

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.checks.bridge import solve_bridge_equation
from gpppl.samplers.draws import Draws
from gpppl.samplers.surrogate import Surrogate
from gpppl.utils.errors import UnsupportedModelError

WIDTH = 13
X = np.random.default_rng(0).normal(size=(7, WIDTH))
Y = np.array([1.5, -0.2, 2.4, 0.3, -1.0, 0.9, 3.1])
PRIOR_COUNT = 200_000


def add_gp():
    ls = pm.LogNormal("ls", 1.5, 1, shape=WIDTH)
    return gpppl.GP("f", X, pm.LogNormal("eta", 0, 1) ** 2 * gpppl.ExpQuad(ls=ls))


def draw_prior(rng):
    """Return the logs of the lengthscales and the amplitude, and the covariance matrices."""
    logs = rng.normal([1.5] * WIDTH + [0], 1, (PRIOR_COUNT, WIDTH + 1))
    squares = np.einsum(
        "ijk,sk->sij", (X[:, None] - X) ** 2, np.exp(-2 * logs[:, :-1]), optimize=True
    )
    return logs, np.exp(2 * logs[:, -1, None, None] - squares / 2)


def compute_normal_log_likelihood(covariances, residuals):
    solved = np.linalg.solve(covariances, residuals[..., None])[..., 0]
    return -0.5 * (np.vecdot(residuals, solved) + np.linalg.slogdet(2 * np.pi * covariances)[1])


def read_logs(idata):
    posterior = idata.posterior
    return np.log(np.dstack([posterior["ls"], posterior["eta"]]))


def assert_matches_weighted_prior(model, idata, logs, log_likelihood):
    weights = softmax(log_likelihood)
    for power in (1, 2):
        expected = weights @ logs**power
        error = np.sqrt(weights**2 @ (logs**power - expected) ** 2)
        assert_mean(read_logs(idata) ** power, expected, error)
    result = gpppl.evidence(idata, model=model)
    expected = logsumexp(log_likelihood) - np.log(PRIOR_COUNT)
    assert result.mcse < 0.15
    assert abs(result.log_evidence - expected) < 4 * np.hypot(result.mcse, np.linalg.norm(weights))


@pytest.fixture(scope="module")
def regression():
    with pm.Model() as model:
        pm.Normal("y", add_gp(), 0.3, observed=Y)
    idata = sample_model(model)
    assert np.isnan(idata.posterior.attrs["proposal_pareto_k"])
    return model, idata


def test_regression_matches_importance_sampling(regression):
    model, idata = regression
    logs, covariances = draw_prior(np.random.default_rng(1))
    log_likelihood = compute_normal_log_likelihood(covariances + 0.09 * np.eye(len(Y)), Y)
    assert_matches_weighted_prior(model, idata, logs, log_likelihood)
    assert gpppl.verify(idata, model=model).status == "pass"


def test_verify_fails_one_shifted_lengthscale(regression):
    model, idata = regression
    idata = idata.copy(deep=True)
    del idata.posterior["f"], idata.posterior["f_weights"]
    ls = idata.posterior["ls"].values
    ls[..., 3] *= np.exp(0.3 * np.log(ls[..., 3]).std())
    verdict = gpppl.verify(idata, model=model)
    assert verdict.status == "fail"
    assert "ls[3]" in verdict.problems[0]


def test_classifier_matches_importance_sampling():
    labels = (Y > 0.5).astype(int)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=add_gp(), observed=labels)
    idata = sample_model(model)
    rng = np.random.default_rng(1)
    logs, covariances = draw_prior(rng)
    roots = np.linalg.cholesky(covariances + 1e-9 * np.eye(len(Y)))
    f = np.matvec(roots, rng.standard_normal((PRIOR_COUNT, len(Y))))
    log_likelihood = np.log(expit((2 * labels - 1) * f) + 1e-300).sum(axis=1)
    assert_matches_weighted_prior(model, idata, logs, log_likelihood)
    assert gpppl.verify(idata, model=model).status == "pass"


def test_separated_modes_get_their_weights_and_verify_requires_both():
    with pm.Model() as model:
        root = pm.Normal("root", 0.15, 1)
        pm.Normal("y", add_gp() + root**2, 0.3, observed=Y + 9)
    with warnings.catch_warnings(action="error", category=gpppl.ConvergenceWarning):
        idata = sample_model(model, var_names=["root", "ls", "eta"])
    # The likelihood is even in `root`, so the prior alone gives the odds of its sign.
    roots = idata.posterior["root"].values
    assert_mean((roots > 0) - expit(0.3 * np.abs(roots)), 0)
    assert gpppl.verify(idata, model=model).status == "pass"
    idata.posterior["root"] = np.abs(idata.posterior["root"])
    assert gpppl.verify(idata, model=model).status == "fail"


def test_ready_made_model_finds_two_relevant_inputs_among_seventeen():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-2, 2, (400, 17))
    y = np.sin(2 * inputs[:, 0]) + 0.5 * inputs[:, 1] ** 2 + 0.15 * rng.standard_normal(400)

    def compute_r_squared(width):
        idata = sample_model(gpppl.regression(inputs[:100, :width], y[:100]), draws=100)
        errors = gpppl.predict(idata, inputs[100:, :width])["f_mean"] - y[100:]
        return 1 - np.mean(errors**2) / y[100:].var()

    assert compute_r_squared(17) > compute_r_squared(2) - 0.05


def test_surrogate_recovers_a_skewed_density_from_gradients():
    rng = np.random.default_rng(0)
    points = np.log(rng.gamma(3, size=(300, 4)))
    surrogate = Surrogate.create_gaussian(points.mean(axis=0), np.diag(points.std(axis=0)), rng)
    surrogate = surrogate.fit_gradients(points[:200], 3 - np.exp(points[:200]), 300)
    exact = (3 * points - np.exp(points)).sum(axis=1)
    values, gradients = zip(*map(surrogate.evaluate_point, points), strict=True)
    assert np.std((values - exact)[200:]) < 0.1
    shifted = [surrogate.evaluate_point(points[0] + step)[0] for step in 1e-7 * np.eye(4)]
    np.testing.assert_allclose(gradients[0], (np.array(shifted) - values[0]) / 1e-7, atol=1e-4)


def test_bridge_error_matches_its_scatter():
    rng = np.random.default_rng(0)
    # The posterior is e² N(2, 1), and the mixture is N(0, 1).
    results = [
        solve_bridge_equation(2 * rng.normal(2, 1, 300), 2 * rng.normal(0, 1, 500))
        for _ in range(100)
    ]
    z = [(estimate - 2) / error for estimate, error in results]
    assert abs(np.mean(z)) < 0.4
    assert 0.7 < np.std(z) < 1.3


@pytest.mark.parametrize("factor", [1.15, 1.6, 2])
def test_increased_thinning_keeps_evenly_spaced_draws(factor):
    draws = Draws(1, 101, thin=0.3)
    step_count = 0
    for index in range(101):
        step_count += draws.count_steps(0)
        draws.append_draw(0, {"index": index})
    assert step_count == 31
    draws.increase_thinning(factor)
    kept = draws.get_finished_arrays()["index"][0]
    assert kept[-1] == 100
    assert np.abs(np.diff(kept) - factor).max() < 1


def test_limit_on_parameters_is_lower_where_gradients_are_differences():
    def build_model(observe):
        with pm.Model() as model:
            observe(add_gp() + pm.Laplace("effects", 0, 1, shape=(10, 7)).sum(axis=0))
        return model

    assert analyze_model(build_model(lambda f: pm.Normal("y", f, 1, observed=Y))).space.size == 84
    with pytest.raises(UnsupportedModelError, match="limit is 60 in a likelihood that is not"):
        analyze_model(build_model(lambda f: pm.Bernoulli("y", logit_p=f, observed=Y > 0)))


def test_centered_hierarchy_is_handed_over(monkeypatch, caplog):
    with pm.Model() as model:
        effects = pm.StudentT("effects", nu=4, sigma=pm.HalfNormal("tau"), shape=(2, 7))
        f = gpppl.GP("f", X, gpppl.ExpQuad(ls=4.0))
        pm.Normal("y", f + effects.sum(axis=0), 0.3, observed=Y)

    def raise_stop(*arguments, **options):
        raise StopIteration

    monkeypatch.setattr(pm, "sample", raise_stop)
    with pytest.raises(StopIteration):
        sample_model(model)
    assert "non-centered" in caplog.text
