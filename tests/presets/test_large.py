"""A basis's measured error, and data sets that are too large for the dense solver."""

import numpy as np
import pymc as pm
import pytest
from conftest import assert_same_posterior, make_sine_data, sample_model

import gpppl as gp
from gpppl.posterior import trace
from gpppl.presets import selection
from gpppl.samplers.run import Runner
from gpppl.utils import memory

RNG = np.random.default_rng(0)
PLANE = RNG.uniform(0, 4, (400, 2))
HEIGHT = np.sin(PLANE[:, 0]) * np.cos(PLANE[:, 1] / 2) + 0.3 * RNG.normal(size=400)


def measure_basis_error(basis, X, y):
    with pm.Model():
        pm.Normal("y", gp.GP("f", X, basis), 0.3, observed=y)
        return gp.basis_error(sample_model(draws=10))


def test_small_hilbert_basis_fails_at_short_lengthscale():
    X, y, kernel = np.array([-1.0, 0, 1]), [1, -1, 0.5], gp.ExpQuad(ls=0.05)
    coarse_basis = gp.Hilbert(kernel, X, 5, c=1.5)
    error = measure_basis_error(coarse_basis, X, y)
    assert error.status == "fail"
    assert error.kernel_error == pytest.approx(np.abs(coarse_basis(X) - kernel(X)).max())
    actual, exact = (gp.condition(k, X, y, sigma=0.3) for k in (coarse_basis, kernel))
    shifts = np.abs(actual.mean(X) - exact.mean(X)) / np.sqrt(exact.var(X))
    assert error.mean_shift == pytest.approx(np.quantile(shifts, 0.95))
    assert measure_basis_error(gp.Hilbert(kernel, X, error.needed, c=1.5), X, y).status == "pass"


def test_sized_basis_passes_at_sampled_hyperparameters():
    X, y = make_sine_data(60)
    idata = sample_model(gp.regression(X, y, gp.approximate(gp.ExpQuad(), X)), draws=100)
    assert gp.basis_error(idata).status == "pass"


def test_automatic_basis_matches_exact_predictions(monkeypatch, caplog):
    exact = gp.predict(sample_model(gp.regression(PLANE, HEIGHT), draws=100), PLANE[:50])
    monkeypatch.setattr(selection, "MAX_EXACT_POINTS", 100)
    idata = sample_model(gp.regression(PLANE, HEIGHT), draws=100)
    assert idata.posterior.attrs["basis_check"] == "pass"
    assert "inducing points" in caplog.text
    actual = gp.predict(idata, PLANE[:50])
    assert np.abs((actual["f_mean"] - exact["f_mean"]) / exact["f_sd"]).max() < 0.3
    np.testing.assert_allclose(actual["f_sd"], exact["f_sd"], rtol=0.15)


def test_basis_points_follow_data_density_and_reach_outlier():
    rng = np.random.default_rng(1)
    points = rng.uniform(0, 4, (8000, 2))
    points[1] = 9.0
    variances = np.where(points[:, 0] < 2, 1e-3, 1e-1)
    selected = selection._select_basis_points(gp.Matern52(ls=1), points, 80, 0.0, variances)
    assert (selected[:, 0] < 2).mean() > 0.65
    assert (selected == 9.0).any()


def test_regression_uses_vecchia_if_no_basis_passes(monkeypatch, caplog):
    monkeypatch.setattr(selection, "MAX_EXACT_POINTS", 100)
    monkeypatch.setattr(selection, "MAX_FALLBACK_POINTS", 100)
    monkeypatch.setattr(selection, "MAX_INDUCING_POINTS", 12)
    gp.regression(PLANE, np.sin(3 * PLANE).sum(axis=1) + 0.1 * HEIGHT)
    assert "Using the Vecchia approximation" in caplog.text


@pytest.mark.parametrize("kind", ["state space", "basis", "classifier"])
def test_partly_stored_f_supports_checks_and_prediction(kind, monkeypatch):
    X, y = make_sine_data(320)
    kernel = gp.Hilbert(gp.ExpQuad(), X, 20) if kind == "basis" else None
    model = gp.regression(X, y, kernel)
    if kind == "classifier":
        model = gp.classification(X[:60], y[:60] > 0)
    complete = sample_model(model, draws=400)
    monkeypatch.setattr(trace, "MAX_STORED_ELEMENTS", 1000)
    monkeypatch.setattr(trace, "SUBSET_SIZE", 20)
    partial = sample_model(model, draws=400, seed=1)
    assert "f" not in partial.posterior
    rows = partial.posterior["f_subset_row"].values
    assert_same_posterior(partial.posterior["f_subset"], complete.posterior["f"][..., rows])
    assert gp.verify(partial).status == "pass"
    assert gp.loo(partial).elpd == pytest.approx(gp.loo(complete).elpd, abs=0.5)
    actual, expected = (gp.predict(x, [2.0, 10.2]) for x in (partial, complete))
    assert np.abs((actual["f_mean"] - expected["f_mean"]) / expected["f_sd"]).max() < 0.15
    drawn = gp.draw(partial, X[rows[:3]], draws=100, random_seed=0).predictions["f"]
    assert_same_posterior(drawn, complete.posterior["f"][..., rows[:3]])


def test_large_gp_gradient_matches_finite_differences():
    X, y = make_sine_data(2100)
    with pm.Model() as model:
        f = gp.GP("f", X, gp.Matern12(ls=pm.LogNormal("ls")))
        pm.Normal("y", f, 1.0, observed=y)
    point = {"ls_log__": np.array(0.3), "f_weights": np.random.default_rng(0).normal(size=2100)}
    logp, gradient = (f(mode="FAST_COMPILE") for f in (model.compile_logp, model.compile_dlogp))
    step = 1e-4 * np.random.default_rng(1).normal(size=2101)
    ends = [
        logp({"ls_log__": 0.3 + s[0], "f_weights": point["f_weights"] + s[1:]})
        for s in (step, -step)
    ]
    assert gradient(point) @ step == pytest.approx((ends[0] - ends[1]) / 2, rel=1e-4)


def test_sample_accepts_long_series_within_memory_limit(monkeypatch):
    def interrupt_sampling(*arguments):
        raise InterruptedError

    monkeypatch.setattr(memory, "get_memory_limit", lambda: 10**9)
    monkeypatch.setattr(Runner, "draw_samples", interrupt_sampling)
    with pytest.raises(InterruptedError):
        sample_model(gp.regression(*make_sine_data(200_000)))
