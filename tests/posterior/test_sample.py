"""`sample` with Gaussian noise, and its contract with PyMC."""

import json
import logging

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import (
    assert_mean,
    assert_same_posterior,
    get_shared_path,
    make_sine_data,
    read_shared_table,
    sample_model,
)
from verdict_cases import build_two_mode_case

import gpppl as gp
from gpppl.analysis.analyze import analyze_model
from gpppl.graph.interpreter import evaluate_graph
from gpppl.samplers import run
from gpppl.samplers.modes import find_modes

X, Y = make_sine_data()


def build_model(X=X, y=Y):
    with pm.Model(coords={"row": [f"r{i}" for i in range(len(y))]}) as model:
        ls, eta = pm.LogNormal("ls", 0, 1), pm.HalfNormal("eta", 2)
        f = gp.GP(
            "f", pm.Data("X", X), eta**2 * gp.Matern52(ls=ls), mean=pm.Normal("level"), dims="row"
        )
        pm.Deterministic("top", f.max() * eta)
        pm.Normal("y", f, pm.HalfNormal("sigma", 1), observed=y, dims="row")
    return model


def test_sample_matches_posteriordb_reference():
    data = read_shared_table("posteriordb_gp.csv")
    reference = json.loads(get_shared_path("posteriordb_gp_regr_reference.json").read_text())[
        "parameters"
    ]
    with pm.Model():
        kernel = pm.HalfNormal("alpha", 2) ** 2 * gp.ExpQuad(ls=pm.Gamma("rho", 25, 4))
        pm.Normal(
            "y",
            gp.GP("f", data.x, kernel),
            pm.math.sqrt(pm.HalfNormal("sigma", 1)),
            observed=data.y,
        )
        posterior = sample_model().posterior
    for name, expected in reference.items():
        assert_mean(posterior[name], expected["mean"], expected["mcse_mean"])


def test_sample_weights_both_modes():
    case = build_two_mode_case()
    assert 0.2 < case.short_mass < 0.4
    assert_mean(np.log(sample_model(case.model).posterior["ls"]) < case.divide, case.short_mass)


def build_far_mode_model(width):
    """Nearly all the mass lies 3.3 sd out in the prior of `a`, and no gradient points to it."""
    with pm.Model() as model:
        bump = 30 - 0.5 * ((pm.Normal("a") + 3.3) / width) ** 2
        pm.Potential("far", pm.math.logaddexp(0, bump))
        pm.Normal("y", gp.GP("f", X, gp.Matern52(ls=pm.LogNormal("ls"))), 0.3, observed=Y)
    return model


@pytest.mark.parametrize("seed", range(3))
def test_find_modes_locates_mode_in_prior_tail(seed):
    target = analyze_model(build_far_mode_model(0.05)).build_target()
    (mode,) = find_modes(target, np.random.default_rng(seed))
    assert mode.theta[0] == pytest.approx(-3.3, abs=0.05)


def test_verify_passes_for_mode_found_through_initvals():
    with build_far_mode_model(1e-4):
        idata = sample_model(draws=300, initvals={"a": -3.3})
        assert_mean(idata.posterior["a"], -3.3)
        assert gp.verify(idata).status == "pass"


def test_result_is_compatible_with_pymc():
    with build_model() as model:
        idata = sample_model(draws=50, chains=2)
        pm.compute_log_likelihood(idata, progressbar=False)
        predicted = pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False)
        assert "f" in pm.model_to_graphviz().source
    posterior = idata.posterior
    assert set(posterior) == {x.name for x in model.unobserved_RVs}
    assert list(posterior["f"].row.values[:2]) == ["r0", "r1"]
    first = {rv: posterior[rv.name].values[1, 7] for rv in model.free_RVs}
    for name in ("f", "top"):
        np.testing.assert_allclose(
            posterior[name][1, 7], evaluate_graph(model[name], first), atol=1e-6
        )
    assert idata.log_likelihood["y"].shape == (2, 50, len(Y))
    residuals = (predicted.posterior_predictive["y"] - posterior["f"]) / posterior["sigma"]
    assert float(residuals.std()) == pytest.approx(1, abs=4 / np.sqrt(2 * residuals.size))


def test_prior_draws_match_kernel_with_repeated_inputs():
    points, kernel = [0.0, 0.0, 1.0], 4 * gp.Matern32(ls=1)
    with pm.Model():
        gp.GP("f", points, kernel)
        f = pm.sample_prior_predictive(4000, random_seed=0).prior["f"].values[0]
    assert (f[:, 0] == f[:, 1]).all()
    np.testing.assert_allclose(np.cov(f.T), kernel(points), atol=4 * 4 * np.sqrt(2 / 4000))


def test_seed_determines_draws_for_any_core_count(monkeypatch):
    monkeypatch.setattr(run.tuning, "MIN_FLOPS_PER_THREAD", 0)
    model = build_model()
    first, two, other = (
        sample_model(model, 60, seed, cores=cores).posterior["f"]
        for seed, cores in [(1, 1), (1, 2), (2, 1)]
    )
    assert first.equals(two)
    assert not first.equals(other)


def test_sample_returns_partial_draws_on_interrupt(monkeypatch):
    record = run.Runner._record_draws

    def record_or_interrupt(self, index, chain):
        if self.result.draw_counts.min() >= 30:
            raise KeyboardInterrupt
        record(self, index, chain)

    monkeypatch.setattr(run.Runner, "_record_draws", record_or_interrupt)
    assert 30 <= sample_model(build_model()).posterior.sizes["draw"] < 100


def test_sample_warns_on_low_ess():
    with pytest.warns(gp.ConvergenceWarning, match="ESS"):
        sample_model(build_model(), 20, compute_convergence_checks=True)


def test_sample_matches_exact_posterior_after_intervention():
    model = pm.do(build_model(), {"ls": 1.5, "eta": 1.0, "sigma": 0.3, "level": 0.2})
    exact, idata = gp.condition(gp.Matern52(ls=1.5), X, Y, sigma=0.3, mean=0.2), sample_model(model)
    assert_mean(idata.posterior["f"], exact.mean(X), sigmas=4.5)
    np.testing.assert_allclose(
        gp.predict(idata, [3, 12], model=model)["f_sd"], exact.var([3, 12]) ** 0.5
    )


def test_changed_inputs_raise_value_error():
    with build_model():
        idata = sample_model(draws=10)
        pm.set_data({"X": X + 1})
        with pytest.raises(ValueError, match="X has changed"):
            gp.predict(idata, [1.0])
        with pytest.raises(ValueError, match="X has changed"):
            pm.sample_posterior_predictive(idata, progressbar=False)


def test_marginalize_has_the_exact_density_and_gradient():
    marginal = gp.marginalize(build_model())
    assert {rv.name for rv in marginal.free_RVs} == {"ls", "eta", "sigma", "level"}
    point = {"ls_log__": 0.3, "eta_log__": -0.2, "level": 0.1, "sigma_log__": -1.0}
    likelihood = marginal.logp([marginal["y"]])
    density = marginal.compile_fn(
        [likelihood, marginal.dlogp([marginal["ls"]])], mode="FAST_COMPILE"
    )

    def compute_exact(log_ls):
        kernel = np.exp(-0.4) * gp.Matern52(ls=np.exp(log_ls))
        return gp.condition(kernel, X, Y, sigma=np.exp(-1), mean=0.1).log_evidence

    value, gradient = density(point)
    assert value == pytest.approx(compute_exact(0.3))
    assert gradient[0] == pytest.approx(
        (compute_exact(0.3001) - compute_exact(0.2999)) / 0.0002 - 0.3, rel=1e-5
    )
    idata = sample_model(marginal)
    assert_same_posterior(
        idata.posterior["ls"], sample_model(build_model(), seed=1).posterior["ls"]
    )
    assert list(gp.predict(idata, [1.0], model=marginal))[-1] == "y_upper"


def test_sample_interpolates_noise_free_data():
    points = np.array([0, 1, 1, 2.5, 4, 5])
    idata = sample_model(gp.regression(points, np.sin(points), sigma=0), 500)
    table = gp.predict(idata, [1.0, 3.2])
    assert table["f_mean"][0] == pytest.approx(np.sin(1))
    assert table["f_sd"][0] < 1e-6 < 0.01 < table["f_sd"][1]
    assert gp.verify(idata).status == "pass"


def test_sample_rejects_column_vector_y():
    with pm.Model():
        pm.Normal("y", gp.GP("f", [0, 1, 2], gp.ExpQuad(ls=1)), 0.5, observed=[[1], [2], [3]])
        with pytest.raises(ValueError, match="ravel"):
            sample_model()


def test_posterior_is_invariant_to_units_order_and_constant_columns():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"a": X, "b": rng.normal(size=len(X))})
    original = sample_model(gp.regression(table, Y))
    order = rng.permutation(len(X))
    transformed = pd.DataFrame({"c": 7.0, "a": 1.7e9 + 1e4 * X, "b": table["b"] * 1e-6}).iloc[order]
    other = sample_model(gp.regression(transformed, 1e-5 * Y[order] + 3), seed=1)
    assert list(other.posterior["ls_input"].values) == ["a", "b"]
    assert_same_posterior(
        np.log(other.posterior["ls"] / [1e4, 1e-6]), np.log(original.posterior["ls"])
    )
    assert_same_posterior(
        (other.posterior["f"][..., :5] - 3) * 1e5, original.posterior["f"][..., order[:5]]
    )


def test_regression_names_hyperparameters_and_accepts_dates():
    dates = pd.Series(pd.date_range("2020-01-01", periods=40), name="day")
    y = np.sin(np.arange(40) * 2 * np.pi / 7) + np.random.default_rng(0).normal(0, 0.1, 40)
    model = gp.regression(dates, y, gp.Matern52() + gp.Periodic(period=pd.Timedelta(weeks=1)))
    names = {"matern52_ls", "matern52_eta", "periodic_ls", "periodic_eta", "sigma"}
    assert set(analyze_model(model).hyper.names) == names
    assert gp.predict(sample_model(model, 200), ["2020-02-13"])["f_mean"][0] == pytest.approx(
        np.sin(2 * np.pi / 7), abs=0.2
    )


def test_sample_recovers_unknown_period():
    times = np.random.default_rng(0).uniform(0, 20, 50)
    y = np.sin(2 * np.pi * times / 2.3) + np.random.default_rng(1).normal(0, 0.1, 50)
    period = sample_model(gp.regression(times, y, gp.Periodic()), 200).posterior["period"].values
    assert np.abs(period / 2.3 - np.round(period / 2.3)).max() < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 2], [1, np.nan, 3]), "row 1"),
        (([0, 1, 2], [1, 1, 1]), "nothing to fit"),
        (([0, 1], [1, 2, 3]), "2 rows but y has 3"),
        ((pd.Series([0, 1, 2]), pd.Series([1, 2, 3], index=[2, 1, 0])), "different orders"),
        ((["a", "b"], [1, 2]), "is an identifier"),
    ],
)
def test_regression_reports_cause_of_invalid_data(arguments, message):
    with pytest.raises(ValueError, match=message):
        gp.regression(*arguments)


def test_gp_raises_memory_error_before_allocating():
    with pytest.raises(MemoryError, match="GB"), pm.Model():
        gp.GP("f", np.random.default_rng(0).normal(size=(200_000, 2)), gp.ExpQuad(ls=1))


def test_sample_falls_back_to_nuts_with_one_log_record(caplog):
    with pm.Model(), caplog.at_level(logging.WARNING, "gpppl"):
        pm.Normal("y", pm.Normal("mu"), 1, observed=[2.0])
        idata = sample_model(chains=2, cores=1)
    assert [r.message for r in caplog.records if r.name == "gpppl"] == [
        "gpppl is handing this model to pm.sample, because it has no GP, "
        "and no vector of normal weights."
    ]
    assert_mean(idata.posterior["mu"], 1.0)
