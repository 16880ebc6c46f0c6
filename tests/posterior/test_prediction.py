import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import assert_mean, make_sine_data, sample_model
from scipy.stats import norm

import gpppl as gp
from gpppl.solvers import lapack

X, Y = make_sine_data()
NEW = np.array([1.0, 4.5, 13.0])


@pytest.fixture(scope="module")
def idata():
    return sample_model(gp.regression(X, Y))


def test_predict_separates_latent_and_observation_variance():
    with pm.Model():
        pm.Normal("y", gp.GP("f", [0], gp.ExpQuad(ls=1)), 0.5, observed=[1])
        row = gp.predict(sample_model(draws=5), [0]).iloc[0]
    assert (row["f_sd"] ** 2, row["y_sd"] ** 2, row["y_mean"]) == pytest.approx((0.2, 0.45, 0.8))
    assert (row["y_lower"], row["y_upper"]) == pytest.approx(norm(0.8, 0.45**0.5).interval(0.89))


def test_predict_matches_exact_posteriors_averaged_over_all_draws(idata):
    draws = idata.posterior.dataset.stack(s=["chain", "draw"]).isel(s=slice(0, None, 4))
    exact_posteriors = [
        gp.condition(eta**2 * gp.Matern52(ls=ls), X, Y, sigma=sigma, mean=level)
        for ls, eta, sigma, level in zip(
            *(draws[name].values for name in ("ls", "eta", "sigma", "intercept")), strict=True
        )
    ]
    means, sds = (
        np.array([p.mean(NEW) for p in exact_posteriors]),
        np.sqrt([p.var(NEW) for p in exact_posteriors]),
    )
    table = gp.predict(idata, NEW, ci_prob=0.9)
    sd = np.sqrt(means.var(axis=0) + (sds**2).mean(axis=0))
    assert np.abs((table["f_mean"] - means.mean(axis=0)) / sd).max() < 0.05
    np.testing.assert_allclose(table["f_sd"], sd, rtol=0.05)
    np.testing.assert_allclose(
        norm.cdf(table["f_lower"].values, means, sds).mean(axis=0), 0.05, atol=0.01
    )


def test_draw_matches_predict_and_stored_draws(idata):
    drawn = gp.draw(idata, [*NEW, NEW[2], X[3]], draws=300, random_seed=0).predictions
    table = gp.predict(idata, NEW)
    assert_mean(drawn["f"][..., :3], table["f_mean"].values)
    assert_mean((drawn["y"][..., :3] - table["y_mean"].values) ** 2, table["y_sd"].values ** 2)
    assert (drawn["f"][..., 2] == drawn["f"][..., 3]).all()
    np.testing.assert_allclose(
        drawn["f"][..., 4], idata.posterior["f"].sel(draw=drawn["draw"])[..., 3], atol=1e-4
    )


def test_predict_reuses_factorizations_across_calls(idata, monkeypatch):
    grid = pd.Series(np.linspace(0, 10, 25_000), index=np.arange(25_000) + 7)
    complete = gp.predict(idata, grid)
    monkeypatch.setattr(lapack, "factorize_in_place", None)
    pd.testing.assert_frame_equal(
        gp.predict(idata, grid.iloc[[24_000]]), complete.iloc[[24_000]], atol=1e-5
    )
    assert gp.predict(idata, []).empty


def test_term_predictions_sum_to_total():
    idata = sample_model(gp.regression(X, Y + X, gp.ExpQuad() + gp.Linear(), mean=0), 100)
    parts = [gp.predict(idata, NEW, term=name)["f_mean"] for name in ("expquad", "linear")]
    np.testing.assert_allclose(sum(parts), gp.predict(idata, NEW)["f_mean"])
    assert np.diff(parts[1]) / np.diff(NEW) == pytest.approx(np.diff(parts[1])[0] / 3.5)
    with pytest.raises(ValueError, match="expquad"):
        gp.predict(idata, NEW, term="season")


def test_predict_evaluates_mean_function_and_new_data(caplog):
    with pm.Model():
        slope = pm.Normal("slope", 0, 0.1)
        f = gp.GP("f", X, gp.ExpQuad(ls=1), mean=lambda x: slope * x[:, 0])
        exposure = pm.Data("exposure", np.ones(len(X)))
        pm.Poisson("y", exposure * pm.math.exp(f), observed=np.round(np.exp(1 + Y)))
        idata = sample_model(draws=200)
        assert "y_mean" not in gp.predict(idata, NEW)
        table = gp.predict(idata, [2, 2, 100], data={"exposure": [10, 1000, 0]})
        with pytest.raises(ValueError, match="shape"):
            gp.predict(idata, NEW, data={"exposure": [1, 2]})
    assert "data={name: values}" in caplog.text
    assert table["y_mean"][1] / table["y_mean"][0] == pytest.approx(100, rel=0.02)
    assert table["f_mean"][2] == pytest.approx(100 * float(idata.posterior["slope"].mean()), abs=1)


def test_predict_rejects_mean_defined_only_at_fitted_rows():
    with pm.Model():
        pm.Normal("y", gp.GP("f", X, gp.ExpQuad(ls=1), mean=0.1 * X), 0.3, observed=Y)
        with pytest.raises(ValueError, match="mean has no value"):
            gp.predict(sample_model(draws=5), X + 1)


def test_predict_supports_group_effects_and_multiple_gps():
    group = np.arange(len(X)) % 3
    with pm.Model():
        effects = pm.Normal("effects", 0, 5, shape=3)[pm.Data("group", group)]
        pm.Normal("y", gp.GP("f", X, gp.ExpQuad(ls=1)) + effects, 0.3, observed=Y + 4 * group)
        table = gp.predict(sample_model(draws=50), [5, 5], data={"group": [0, 2]})
    assert np.diff(table["y_mean"])[0] == pytest.approx(8, abs=0.5)
    slow, fast = gp.ExpQuad(ls=3), 0.3 * gp.Matern32(ls=0.5)
    with pm.Model():
        pm.Normal("y", gp.GP("slow", X, slow) + gp.GP("fast", X, fast), 0.3, observed=Y)
        table = gp.predict(sample_model(draws=50), NEW, gp="fast")
    exact = fast(NEW, X) @ gp.condition(slow + fast, X, Y, sigma=0.3).alpha
    assert (np.abs(table["f_mean"] - exact) < 4 * table["f_sd"] / np.sqrt(4000)).all()


def test_predict_flags_inputs_outside_bump_support():
    idata = sample_model(
        gp.regression(
            [-1.5, 0, 1.2, 6], [0.5, -1, 0.8, 2], gp.Bumps([-2, -1, 0, 1, 2], 1), sigma=0.1
        ),
        20,
    )
    assert list(gp.predict(idata, [0, 2, 6])["supported"]) == [True, True, False]


@pytest.mark.parametrize(
    "kernel",
    [
        gp.Matern32(ls=1) + gp.ExpQuad(ls=5) * gp.Periodic(period=3, ls=0.8),
        gp.RatQuad(ls=2, alpha=1) * gp.Linear(c=0, ls=8),
        gp.Bumps(np.arange(14), 1.5),
        gp.Inducing(gp.Matern52(ls=2), np.arange(11)),
    ],
    ids=repr,
)
def test_function_draws_are_consistent_and_match_exact_posterior(kernel):
    with pm.Model():
        pm.Normal("y", gp.GP("f", X, kernel), 0.3, observed=Y)
        functions = gp.draw_functions(sample_model(draws=150), 600, random_seed=0)
    points = np.append(NEW, 13.5)
    values, exact = functions(points), gp.condition(kernel, X, Y, sigma=0.3)
    np.testing.assert_allclose(functions([7.7, 13.5])[:, 1], values[:, 3], atol=1e-6)
    residuals = values - exact.mean(points)
    assert_mean(residuals[None], 0)
    assert_mean((residuals * residuals[:, 2:3])[None], exact.cov(points)[2])
