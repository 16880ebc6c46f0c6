"""`calibrate` passes correct samplers, fails wrong ones, and gives each fit the simulated data."""

import calibration as cases
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import signal, stats

import gpppl
from gpppl.analysis.analyze import analyze_model, set_observed
from gpppl.analysis.builder import build_latent_model
from gpppl.solvers.state_space import StateSpaceSolver
from gpppl.solvers.weights import BasisSolver
from gpppl.studies.calibration import Calibration
from gpppl.studies.quantities import Quantities
from gpppl.studies.ranks import compute_ranks
from gpppl.studies.samplers import convert_observed_to_shared, read_sampler

X = cases.make_inputs(12)


def run_calibration(*args, **options):
    return gpppl.calibrate(
        *args, **{"random_seed": 0, "workers": 1, "progressbar": False} | options
    )


def sample_closed_form(model, rng):
    """The posterior of `fixed_regression`, from the textbook formulas."""
    y = model.rvs_to_values[model["y"]].get_value()
    r = np.sqrt(5) * np.abs(X[:, None] - X) / 2
    K = (1 + r + r**2 / 3) * np.exp(-r)
    gain = K @ np.linalg.inv(K + 0.25 * np.eye(len(X)))
    return {"f": rng.multivariate_normal(gain @ y, K - gain @ K, 100)}


def build_calibration(ranks):
    records = [{"ranks": row, "draws": [100] * len(row)} for row in ranks.tolist()]
    return Calibration("test", list("abcdefgh")[: ranks.shape[1]], records, 0.01, 0)


@pytest.mark.parametrize("build", cases.EXACT)
def test_sample_is_calibrated(build):
    result = run_calibration(build(), **cases.get_ci_options(build))
    assert result.status == "pass", result
    assert {"eta", "f[0]", "log likelihood"} <= set(result.table.index)


def test_calibration_cases_select_expected_solvers():
    assert isinstance(
        analyze_model(cases.build_state_space_model()).blocks[0].solver, StateSpaceSolver
    )
    assert isinstance(analyze_model(cases.build_basis_model()).blocks[0].solver, BasisSolver)


def test_calibrate_passes_closed_form_sampler():
    result = run_calibration(
        cases.build_fixed_regression_model(), sample_closed_form, replications=300
    )
    assert result.status == "pass", result
    # The width's standard error is 1/√(2n).
    assert np.abs(result.table["width"] - 1).max() < 4 / np.sqrt(600)


def test_calibrate_fails_prior_sampler_on_log_likelihood_only():
    result = run_calibration(cases.build_fixed_regression_model(), cases.sample_prior)
    assert result.status == "fail" and result.failures.empty
    assert list(result.table.query("status == 'fail'").index) == ["log likelihood"]


def test_calibrate_fails_narrow_sampler_on_spread():
    result = run_calibration(cases.build_fixed_regression_model(), cases.sample_narrowly)
    f = result.table.drop("log likelihood")
    assert result.status == "fail" and f["p_spread"].min() < result.threshold
    assert f["width"].mean() == pytest.approx(0.8, abs=0.1)


def test_calibrate_fails_laplace_at_large_amplitude():
    result = run_calibration(cases.build_large_amplitude_model(), "laplace")
    assert result.status == "fail" and result.failures.empty and "approximation" in result.title
    assert run_calibration(cases.build_large_amplitude_model(), replications=100).status == "pass"


def test_calibration_bounds_false_positive_rate():
    rng = np.random.default_rng(0)
    failure_count = sum(
        build_calibration(rng.random((100, 4))).status == "fail" for _ in range(300)
    )
    assert failure_count <= stats.binom.ppf(0.999, 300, 0.01)


def test_thinning_gives_uniform_ranks_for_autocorrelated_chain():
    rng = np.random.default_rng(0)
    rho = 0.9
    count = 1500
    shocks = np.sqrt(1 - rho**2) * rng.standard_normal((1, 400, count))
    draws = signal.lfilter([1], [1, -rho], shocks, axis=1)[:, 200:]
    truth = rng.normal(size=count)
    unthinned = ((draws[0] < truth).sum(axis=0) + rng.random(count)) / 201
    assert build_calibration(unthinned[:, None]).status == "fail"
    assert build_calibration(compute_ranks(truth, draws, rng)[0][:, None]).status == "pass"


def test_compute_ranks_breaks_ties_randomly():
    rng = np.random.default_rng(0)
    ranks = compute_ranks(
        rng.poisson(0.5, 1000), rng.poisson(0.5, (1, 30, 1000)).astype(float), rng
    )[0]
    assert stats.kstest(ranks, "uniform").pvalue > 0.001


def test_quantities_match_scipy():
    y = np.sin(X)
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        f = gpppl.GP("f", X[::-1], gpppl.ExpQuad(ls=1.0))
        pm.StudentT("y", nu=4, mu=f, sigma=pm.HalfNormal("sigma"), observed=y)
    quantities = Quantities(model, 2, log_likelihood=True)
    f = rng.normal(size=(2, 3, 12))
    sigma = rng.random((2, 3))
    log_likelihood = stats.t.logpdf(y, 4, f, sigma[..., None]).sum(axis=-1)
    assert quantities.names == ["sigma", "f[11]", "f[0]", "log likelihood"]
    expected = np.stack([sigma, f[..., 11], f[..., 0], log_likelihood], axis=-1)
    np.testing.assert_allclose(quantities({"f": f, "sigma": sigma}), expected, rtol=1e-6)


@pytest.mark.parametrize("likelihood", ["normal", "student_t", "poisson", "negative_binomial"])
def test_set_observed_matches_new_analysis(likelihood):
    model = gpppl.regression(X, np.arange(12), gpppl.Bumps([2, 8], 3.0), likelihood=likelihood)
    convert_observed_to_shared(model)
    first = analyze_model(model)
    rng = np.random.default_rng(0)
    first.build_fastest_target()
    for y in (np.zeros(12), rng.poisson(2, 12), np.full(12, 3)):
        set_observed(model, {"y": y.astype(model["y"].dtype)})
        cached = analyze_model(model)
        fresh = build_latent_model(model)
        assert cached.hyper is first.hyper
        theta = first.hyper.start[None] + 0.1
        densities = [x.build_fastest_target().compute_log_density(theta) for x in (cached, fresh)]
        np.testing.assert_allclose(*densities, rtol=1e-10)


def test_calibrate_preserves_model_and_data_dependent_priors():
    y = np.sin(X)
    with pm.Model() as model:
        data = pm.Data("data", y)
        f = gpppl.GP("f", X, data.var() * gpppl.ExpQuad(ls=2.0))
        pm.Normal("y", f, 0.2 * data.std(), observed=data)

    def sample_and_check_data(model, random_seed):
        assert np.array_equal(model["data"].get_value(), y)
        idata = gpppl.sample(100, chains=1, random_seed=random_seed, progressbar=False)
        assert not np.array_equal(idata.observed_data["y"], y)
        return idata

    assert run_calibration(model, sample_and_check_data, replications=40).status == "pass"
    assert model.rvs_to_values[model["y"]] is data and np.array_equal(data.get_value(), y)


def test_calibrate_fits_replications_with_one_class():
    with pm.Model():
        f = gpppl.GP("f", X[:4], gpppl.ExpQuad(ls=2.0), mean=5.0)
        pm.Bernoulli("y", logit_p=f, observed=[0, 1, 0, 1])
        result = run_calibration(replications=60)
    assert result.status == "pass" and len(result.ranks) == 60


def test_calibrate_passes_model_with_integrated_f():
    with pm.Model():
        kernel = pm.LogNormal("eta") ** 2 * gpppl.Matern12(ls=2.0)
        gpppl.GP("f", X, kernel, observed=np.zeros(12))
        result = run_calibration(replications=25, draws=100)
    assert result.status == "pass" and list(result.table.index) == ["eta", "log likelihood"]


@pytest.mark.parametrize("sampler", ["slice", "nutpie", "pymc-centred"])
def test_compiled_samplers_use_simulated_data(sampler):
    with pm.Model():
        pm.Normal("y", gpppl.GP("f", [0.0, 1.0], gpppl.ExpQuad(ls=1.0)), 0.7, observed=[9.0, 9.0])
        result = run_calibration(sampler=sampler, replications=25, tune=100)
    assert result.status == "pass", result


def test_calibrate_fails_when_sampler_raises():
    def sample_or_raise(model, rng):
        if rng.random() < 0.2:
            raise RuntimeError("simulated error")
        return sample_closed_form(model, rng)

    result = run_calibration(cases.build_fixed_regression_model(), sample_or_raise, replications=40)
    assert result.status == "fail" and (result.table["status"] == "pass").all()
    assert len(result.failures) + len(result.ranks) == 40
    assert (
        f"{len(result.failures)} of 40 fits failed (RuntimeError: simulated error)" in result.reason
    )


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({}, "lack f_weights"),
        ({"f": np.zeros((20, 5))}, "shape"),
        ({"f": np.full((20, 12), np.nan)}, "NaN"),
        (None, "must return"),
    ],
)
def test_calibrate_reports_invalid_draws(draws, message):
    result = run_calibration(
        cases.build_fixed_regression_model(), lambda model, seed: draws, replications=2
    )
    assert result.status == "fail" and message in result.reason, result.reason


def test_calibrate_counts_overflowing_simulations():
    with pm.Model():
        f = gpppl.GP("f", X, 1000.0**2 * gpppl.Matern12(ls=0.1))
        pm.Poisson("y", pm.math.exp(f), observed=np.zeros(12))
        result = run_calibration(replications=3)
    assert result.status == "inconclusive" and "3 of 3 simulations failed" in result.reason


def test_calibrate_is_inconclusive_with_few_replications_or_draws():
    model = cases.build_fixed_regression_model()
    assert run_calibration(model, sample_closed_form, replications=5).status == "inconclusive"

    def sample_repeated_draws(model, rng):
        return {"f": np.repeat(sample_closed_form(model, rng)["f"][:3], 30, axis=0)}

    result = run_calibration(model, sample_repeated_draws, replications=30)
    assert result.status == "inconclusive" and "independent draws" in result.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "gibbs"}, "Unknown sampler"),
        ({"sampler": lambda model: None}, "random_seed"),
        ({"replications": 0}, "replications"),
        ({"draws": 3}, "draws"),
        ({"level": 5}, "level"),
        ({"random_seed": 0.5}, "random_seed"),
        ({"executor": "dask", "workers": None}, "executor"),
    ],
)
def test_calibrate_rejects_invalid_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_calibration(cases.build_fixed_regression_model(), **options)


def test_calibrate_rejects_improper_priors_and_potentials():
    with cases.build_fixed_regression_model(), pytest.raises(ValueError, match="level is improper"):
        pm.Flat("level")
        run_calibration()
    with (
        cases.build_fixed_regression_model() as model,
        pytest.raises(ValueError, match="Potential"),
    ):
        pm.Potential("tilt", model["f"][0])
        run_calibration()


def test_calibration_plot_shows_ecdfs_with_literal_names():
    with pm.Model():
        pm.Normal("y", gpppl.GP(r"$\f$", X, gpppl.ExpQuad(ls=2.0)), 0.5, observed=X)
        result = run_calibration(replications=30, points=3)
    figure = result.plot()
    figure.canvas.draw()
    panels = [axes for axes in figure.axes if axes.get_title()]
    assert [axes.get_title().partition(":")[0] for axes in panels] == list(result.table.index)
    ks_statistic = stats.kstest(result.ranks.iloc[:, 0], "uniform").statistic
    plotted = max(np.abs(line.get_ydata()).max() for line in panels[0].lines)
    assert plotted == pytest.approx(ks_statistic, abs=2 / 30)
    assert isinstance(result.summary(), pd.DataFrame)
    assert result.summary()["status"].iloc[-1].startswith(result.status)
    plt.close(figure)


def test_read_sampler_does_not_evaluate_annotations():
    def sample_draws(model: OnlyForTypeChecking, rng):  # noqa: F821
        return sample_closed_form(model, rng)

    assert read_sampler(sample_draws).name == "sample_draws"
