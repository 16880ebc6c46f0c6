"""Vecchia models from `sample` to the checks, and the choice of them for large tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import assert_mean, assert_same_posterior, sample_model
from scipy.stats import multivariate_normal

import gpppl as gp
from gpppl.checks.spatial_blocks import split_into_blocks
from gpppl.presets import selection
from gpppl.presets.specification import get_specification
from gpppl.solvers import vecchia_latent, vecchia_response

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 4, (150, 2))
F = RNG.multivariate_normal(np.zeros(150), gp.Matern32(ls=0.8)(X))
Y = F + 0.5 * X[:, 0] + 0.2 * RNG.normal(size=150)
X_NEW = RNG.uniform(0, 4, (8, 2))


@pytest.fixture(scope="module")
def fits():
    """A Vecchia fit by the route of large models, with a pilot and an emulator; and the exact."""
    kernel = gp.Matern32(ls=0.8) + 1 * gp.Linear(c=2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(vecchia_response, "MIN_PILOT_POINTS", 50)
        monkeypatch.setattr(vecchia_response, "_PILOT_POINT_COUNT", 64)
        actual = sample_model(gp.regression(X[:70], Y[:70], gp.Vecchia(kernel, X, 16)), draws=300)
        assert gp.verify(actual).status != "fail"
    return actual, sample_model(gp.regression(X[:70], Y[:70], kernel), draws=300)


def test_posterior_matches_exact_gp(fits, tmp_path):
    actual, exact = fits
    for name in "matern32_eta", "sigma", "intercept":
        assert_same_posterior(actual.posterior[name], exact.posterior[name])
    assert gp.basis_error(actual).status == "pass"
    assert gp.loo(actual).elpd == pytest.approx(gp.loo(exact).elpd, abs=1)
    gp.save(actual, tmp_path / "fit.nc")
    predictions = gp.predict(gp.load(tmp_path / "fit.nc"), X_NEW)
    expected = gp.predict(exact, X_NEW)
    assert (abs(predictions["f_mean"] - expected["f_mean"]) / expected["f_sd"]).max() < 0.1
    np.testing.assert_allclose(predictions["y_sd"], expected["y_sd"], rtol=0.05)
    drawn = gp.draw(actual, X_NEW[:3], draws=25, random_seed=0).predictions["f"]
    assert_mean(drawn, expected["f_mean"][:3].to_numpy())


def build_fixed_model(kernel, rows=slice(None)):
    return gp.regression(X[rows], Y[rows], kernel, sigma=0.2, mean=1.0)


def test_spatial_blocks_score_predictions_from_other_regions():
    kernel = 1 * gp.Matern32(ls=0.8)
    idata = sample_model(build_fixed_model(gp.Vecchia(kernel, X, 30)), draws=10)
    scores = gp.kfold(idata, k=2, blocks=2).elpd_i.values
    is_left = X[:, 0] < np.median(X[:, 0])
    posterior = gp.condition(kernel, X[~is_left], Y[~is_left], sigma=0.2, mean=1.0)
    variance = posterior.var(X[is_left]) + 0.04
    expected = multivariate_normal(posterior.mean(X[is_left]), np.diag(variance)).logpdf(Y[is_left])
    assert scores[is_left].sum() == pytest.approx(expected, abs=1e-3)
    assert np.ptp(np.bincount(split_into_blocks(X, 7))) <= 1
    with pytest.raises(ValueError, match="blocks"):
        gp.kfold(idata, k=3, blocks=2)
    with pytest.raises(ValueError, match="integrates out"):
        gp.leave_future_out(idata, 140, time=X[:, 0])


def test_basis_error_names_neighbors_that_pass():
    kernel = 1 * gp.Matern32(ls=0.8)
    error = gp.basis_error(sample_model(build_fixed_model(gp.Vecchia(kernel, X, 1)), draws=10))
    assert (error.status, error.size) == ("fail", 1)
    enlarged = build_fixed_model(gp.Vecchia(kernel, X, error.needed))
    assert gp.basis_error(sample_model(enlarged, draws=10)).status == "pass"


def test_response_graph_has_gradient_and_prior_draws_of_its_density():
    rows = np.r_[:12, 3, 3]
    exact = gp.Matern32(ls=0.8) + gp.Linear(c=2)
    with pm.Model() as latent:
        kernel = pm.LogNormal("eta") ** 2 * gp.Vecchia(exact, X[rows], 11)
        f = gp.GP("f", X[rows], kernel, mean=pm.Normal("mean"))
        pm.Normal("y", f, pm.HalfNormal("sigma"), observed=Y[:14])
    model = gp.marginalize(latent)
    covariance = exact(X[rows])

    def compute_expected(point):
        eta, sigma = np.exp(point[[0, 2]])
        matrix = eta**2 * covariance + sigma**2 * np.eye(14)
        return multivariate_normal(np.full(14, point[1]), matrix).logpdf(Y[:14])

    point = np.array([0.2, 0.4, -0.5])
    values = [model.rvs_to_values[model[name]] for name in ("eta", "mean", "sigma")]
    logp = model.logp([model["y"]])
    function = model.compile_fn(
        [logp, *pm.pytensorf.pytensor.grad(logp, values)], inputs=values, mode="FAST_COMPILE"
    )
    actual, *gradient = function({x.name: np.array(v) for x, v in zip(values, point, strict=True)})
    assert actual == pytest.approx(compute_expected(point), abs=1e-6)
    steps = 1e-5 * np.eye(3)
    expected = [(compute_expected(point + x) - compute_expected(point - x)) / 2e-5 for x in steps]
    np.testing.assert_allclose(gradient, expected, rtol=1e-4)
    fixed = pm.do(model, {"eta": 1.0, "mean": 0.0, "sigma": 1.0})
    draws = pm.draw(fixed["y"], 1000, random_seed=0, mode="FAST_COMPILE")
    sd = np.sqrt(covariance.diagonal() + 1)
    assert abs((np.cov(draws.T) - covariance - np.eye(14)) / np.outer(sd, sd)).max() < 0.16


def test_latent_counts_match_dense_sampler_of_same_prior(monkeypatch):
    """With three neighbors the incomplete factor is poor, and only the correction can fix it."""
    monkeypatch.setattr(vecchia_latent, "_MAX_EXACT_VARIANCES", 0)
    monkeypatch.setattr(vecchia_response, "MIN_PILOT_POINTS", 0)
    points = X[:30]
    counts = np.random.default_rng(1).poisson(np.exp(F[:30] + 1))
    kernel = gp.Vecchia(gp.Matern32(ls=1.5), points, 3)
    with pm.Model():
        solver = gp.GP("g", points, kernel).owner.inputs[0].owner.op.definition.solver
    implied = solver.build_operator(kernel).build_matrix(0.0)

    def look_up_covariance(left, right):
        rows, columns = (np.searchsorted(solver.points[:, 0], x[:, 0]) for x in (left, right))
        return implied[np.ix_(rows, columns)]

    results = []
    for unit_kernel in kernel, gp.Custom(look_up_covariance):
        with pm.Model():
            f = gp.GP(
                "f", points, pm.LogNormal("eta", 0, 0.5) ** 2 * unit_kernel, pm.Normal("mean")
            )
            pm.Poisson("y", pm.math.exp(f), observed=counts)
            idata = sample_model(draws=150)
            results.append((idata, gp.loo(idata).elpd, gp.evidence(idata)))
    (actual, actual_elpd, actual_evidence), (expected, expected_elpd, expected_evidence) = results
    error = np.hypot(actual_evidence.mcse, expected_evidence.mcse)
    assert abs(actual_evidence.log_evidence - expected_evidence.log_evidence) < 4 * error < 1
    assert_same_posterior(actual.posterior["eta"], expected.posterior["eta"])
    assert_same_posterior(actual.posterior["f"][..., :8], expected.posterior["f"][..., :8])
    assert actual_elpd == pytest.approx(expected_elpd, abs=1.5)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(selection, "MAX_EXACT_POINTS", 100)
    monkeypatch.setattr(selection, "MAX_FALLBACK_POINTS", 100)
    monkeypatch.setattr(selection, "_MAX_INITIAL_INDUCING_POINTS", 20)


@pytest.mark.usefixtures("small_limits")
def test_rough_table_gets_vecchia_whose_neighbors_grow(caplog):
    table = pd.DataFrame(X, columns=["a", "b"])
    chosen = get_specification(gp.regression(table, Y, 1 * gp.Matern32(ls=0.8), mean=1.0))
    assert "Using the Vecchia approximation with 20 neighbors" in caplog.text
    model = replace(chosen, kernel=chosen.kernel.replace(neighbors=1)).build_model()
    idata = sample_model(model, draws=20)
    assert "enlarging" in caplog.text
    assert idata.posterior.attrs["basis_check"] == "pass"
    assert gp.basis_error(idata, model=model).size == 20


@pytest.mark.usefixtures("small_limits")
def test_noise_free_table_gets_vecchia():
    model = gp.regression(X, F, 1 * gp.Matern32(ls=0.8), sigma=0, mean=0.0)
    assert isinstance(get_specification(model).kernel, gp.Vecchia)
    predictions = gp.predict(sample_model(model, draws=10), X[:5])
    np.testing.assert_allclose(predictions["f_mean"], F[:5], atol=1e-5)
