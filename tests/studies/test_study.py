"""`study`, and the baseline samplers that it compares, against posteriors known by other means."""

import arviz as az
import cloudpickle
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special, stats

import gpppl
from gpppl.graph.interpreter import GraphFunction
from gpppl.studies.approximations import sample_ep, sample_laplace
from gpppl.studies.centering import center_model
from gpppl.studies.samplers import NAMES

X = np.array([0.0, 1.0, 2.5, 2.5, 4.0])
Y = np.array([0.3, 1.0, -0.4, -0.1, -1.2])
K = np.exp(-0.5 * (X[:, None] - X) ** 2)
GAIN = K @ np.linalg.inv(K + 0.49 * np.eye(5))
MEAN = 0.5 + GAIN @ (Y - 0.5)
COVARIANCE = K - GAIN @ K
SD = np.sqrt(COVARIANCE.diagonal())


def build_gaussian_model():
    with pm.Model() as model:
        pm.Normal("y", gpppl.GP("f", X, gpppl.ExpQuad(ls=1.0), mean=0.5), 0.7, observed=Y)
    return model


def build_classifier(amplitude, x, y):
    with pm.Model() as model:
        eta = amplitude or pm.LogNormal("eta", 0, 0.5)
        pm.Bernoulli("y", logit_p=gpppl.GP("f", x, eta**2 * gpppl.ExpQuad(ls=1.0)), observed=y)
    return model


def run_study(*args, **options):
    return gpppl.study(*args, **{"seeds": 1, "workers": 1, "progressbar": False} | options)


def assert_mean(draws, expected):
    """Within 4.5 Monte Carlo standard errors."""
    draws = np.asarray(draws)
    assert (np.abs(draws.mean(axis=(0, 1)) - expected) < 4.5 * az.mcse(draws)).all()


@pytest.fixture(scope="module")
def study_result():
    def sample_with_bias(model, draws, chains, rng):
        return {"f": rng.multivariate_normal(MEAN + 0.5 * SD, COVARIANCE, (chains, draws))}

    def raise_error(model, random_seed):
        raise ZeroDivisionError("simulated error")

    samplers = {
        "gpppl": gpppl.sample,
        "ep": "ep",
        r"$\off$ <b>": sample_with_bias,
        "broken": raise_error,
    }
    return run_study(
        {r"$\m$": build_gaussian_model()}, samplers, seeds=[3, 5], draws=400, keep_draws=True
    )


@pytest.mark.parametrize("name", NAMES)
def test_sampler_matches_exact_posterior(name):
    if name.startswith("numpyro"):
        pytest.importorskip("numpyro")
    result = run_study(
        build_gaussian_model(), name, seeds=[0, 1], chains=2, tune=300, keep_draws=True
    )
    assert set(result.table["verdict"]) <= {"pass", "inconclusive"}, result.table["note"].tolist()
    f, other = (result.draws("model", name, seed).posterior["f"].values for seed in (0, 1))
    assert_mean(f, MEAN)
    assert_mean((f - MEAN) ** 2, SD**2)
    assert not np.array_equal(f, other)


@pytest.mark.parametrize("name", ["gpppl", "slice", "pymc"])
def test_run_is_independent_of_earlier_runs(name):
    model = gpppl.regression(X, Y, gpppl.Bumps([1.0, 3.0], 1.5))
    options = {"draws": 20, "chains": 1, "tune": 30, "keep_draws": True, "reference_draws": 400}
    after, alone = (run_study(model, name, seeds=seeds, **options) for seeds in ([0, 1], [1]))
    np.testing.assert_array_equal(
        *(x.draws("model", name, 1).posterior["f"] for x in (after, alone))
    )


def test_study_table_matches_arviz_and_exact_posterior(study_result):
    row = study_result.table.iloc[1]
    f = study_result.draws(row["model"], "gpppl", 5).posterior["f"].values[..., [0, 1, 2, 4]]
    mean, sd = MEAN[[0, 1, 2, 4]], SD[[0, 1, 2, 4]]
    assert (row["sampler"], row["seed"], row["verdict"]) == ("gpppl", 5, "pass")
    assert row["ess"] == pytest.approx(az.ess(f).min())
    assert row["r_hat"] == pytest.approx(az.rhat(f).max())
    assert row["ess_per_second"] == row["ess"] / row["seconds"]
    errors = [(f.mean((0, 1)) - mean) / sd, f.std((0, 1)) / sd - 1]
    expected = np.sqrt(np.mean(np.square(errors), axis=1))
    np.testing.assert_allclose([row["mean_error"], row["sd_error"]], expected, atol=1e-5)
    assert study_result.references["source"].tolist() == ["exact"]


def test_error_curve_converges_to_sampler_bias(study_result):
    curves = study_result.errors.groupby(["sampler", "draws"])["mean_error"].mean()
    assert curves["gpppl"].iloc[-1] < 0.1 and curves["gpppl"].index[-1] == 1600
    assert curves["gpppl"].iloc[0] > 2 * curves["gpppl"].iloc[-1]
    assert curves[r"$\off$ <b>"].iloc[-1] == pytest.approx(0.5, abs=4 / np.sqrt(3200))


def test_summary_counts_failures_and_labels_approximations(study_result):
    verdicts = study_result.summary().set_index("sampler")["verdict"].to_dict()
    assert verdicts == {
        "gpppl": "2 pass",
        "ep (approximation)": "2 pass",
        r"$\off$ <b>": "2 fail",
        "broken": "2 error",
    }
    assert "ZeroDivisionError: simulated error" in repr(study_result)


def test_study_plot_shows_table_with_literal_names(study_result):
    figure = study_result.plot()
    figure.canvas.draw()
    speed = figure.axes[0]
    assert speed.get_yticklabels()[-1].get_text() == "broken (2 of 2 raised)"
    plotted = np.concatenate([line.get_xdata() for line in speed.lines])
    assert sorted(plotted) == sorted(study_result.table["ess_per_second"].dropna())
    plt.close(figure)


def test_report_includes_study(study_result, tmp_path):
    gpppl.report({}, tmp_path / "report.html", studies=[study_result])
    page = (tmp_path / "report.html").read_text()
    assert "ep (approximation)" in page and "&lt;b&gt;" in page and "2 error" in page


def test_study_samples_reference_without_closed_form():
    x = np.linspace(0, 6, 8)
    result = run_study(build_classifier(8.0, x, x > 3), ["gpppl", "laplace"], reference_draws=8000)
    exact, approximate = result.table.itertuples()
    assert result.references["source"].tolist() == ["8,000 draws of gpppl"]
    assert exact.mean_error < 4 * np.hypot(exact.ess**-0.5, result.references["error"][0])
    assert approximate.mean_error > 0.3
    assert (exact.verdict, approximate.verdict) == ("pass", "fail")


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_study_is_reproducible_with_missing_values():
    with pm.Model() as model:
        f = gpppl.GP("f", X, gpppl.ExpQuad(ls=1.0))
        pm.Normal("y", f, 0.7, observed=np.where(X == 1, np.nan, Y))
    first, second = (run_study(model, "gpppl", draws=500, reference_draws=4000) for _ in range(2))
    assert first.errors.equals(second.errors)
    assert first.references["source"].tolist() == ["4,000 draws of gpppl"]
    # With 2,000 and 4,000 independent draws, the standard error of a mean is 0.03 sd.
    assert first.table.loc[0, ["mean_error", "sd_error"]].max() < 0.1


def test_verify_fails_laplace_at_large_amplitude():
    x = np.linspace(0, 6, 15)
    model = build_classifier(10.0, x, np.sin(x) > 0)
    idata = sample_laplace(model, random_seed=0)
    assert set(idata.posterior.data_vars) == {"f", "f_weights"}
    assert gpppl.verify(idata, model=model).status == "fail"


def test_laplace_matches_mode_and_ep_matches_moments_at_one_point():
    model = build_classifier(4.0, [0.0], [1])
    options = {"draws": 5000, "random_seed": 0}
    mode = optimize.brentq(lambda f: special.expit(-f) - f / 16, -10, 10)
    f = sample_laplace(model, **options).posterior["f"]
    assert_mean(f, mode)
    assert_mean((f - mode) ** 2, 1 / (1 / 16 + special.expit(mode) * special.expit(-mode)))

    grid = np.linspace(-30, 30, 2001)
    weights = stats.norm.pdf(grid, 0, 4) * special.expit(grid)
    f = sample_ep(model, **options).posterior["f"]
    assert_mean(f, np.average(grid, weights=weights))
    assert_mean(f**2, np.average(grid**2, weights=weights))


def test_laplace_weights_hyperparameters_by_approximate_evidence():
    log_eta = np.linspace(-3, 3, 121)
    log_weights = []
    for variance in np.exp(2 * log_eta):
        mode = optimize.brentq(lambda f, v: 6 * special.expit(-f) - f / v, -1, 30, (variance,))
        curvature = 6 * special.expit(mode) * special.expit(-mode)
        log_density = 6 * special.log_expit(mode) - mode**2 / (2 * variance)
        log_weights.append(log_density - 0.5 * np.log1p(variance * curvature))
    weights = np.exp(log_weights) * stats.norm.pdf(log_eta, 0, 0.5)
    idata = sample_laplace(
        build_classifier(None, np.zeros(6), np.ones(6)), draws=500, random_seed=0
    )
    assert_mean(np.log(idata.posterior["eta"]), np.average(log_eta, weights=weights))


@pytest.mark.parametrize("is_finite", [False, True])
def test_center_model_matches_centered_density(is_finite):
    with pm.Model() as model:
        kernel = gpppl.Bumps([0, 1, 2, 4], 1.5) if is_finite else gpppl.ExpQuad(ls=1.0)
        f = gpppl.GP("f", X, pm.LogNormal("eta", initval=2.0) ** 2 * kernel, mean=0.5)
        pm.Normal("y", f, 0.7, observed=Y)
    centered_model = center_model(model)
    free = np.array([0.2, -0.5, 1.0, 0.4])
    f = 0.5 + (kernel.features(X) @ free if is_finite else free[[0, 1, 2, 2, 3]])
    covariance = np.exp(0.6) * (np.eye(4) if is_finite else kernel(np.unique(X)))
    expected = stats.multivariate_normal(cov=covariance).logpdf(free) + stats.norm.logpdf(0.3)
    point = {"eta_log__": 0.3, "f_centred": free}
    density = GraphFunction(centered_model.value_vars, [centered_model.logp()])
    actual = density(*(np.asarray(point[x.name]) for x in centered_model.value_vars))[0]
    assert actual == pytest.approx(expected + stats.norm.logpdf(Y, f, 0.7).sum(), abs=1e-4)


def test_elliptical_slice_runs_as_pymc_step_method():
    covariance = np.array([[1.0, 0.6], [0.6, 2.0]])
    options = {"progressbar": False}
    with pm.Model():
        y = pm.Data("data", [0.0, 0.0])
        level = pm.Normal("level")
        f = pm.MvNormal("f", level + np.array([1.0, -1.0]), covariance)
        pm.Normal("y", f, 1.0, observed=y)
        step = gpppl.EllipticalSlice([f])
        pm.set_data({"data": [3.0, 1.0]})
        idata = pm.sample(2000, tune=200, step=step, chains=2, cores=1, random_seed=0, **options)
    solved = np.linalg.solve(covariance + 1 + np.eye(2), [2.0, 2.0])
    assert_mean(idata.posterior["f"], [1, -1] + (covariance + 1) @ solved)
    assert_mean(idata.posterior["level"], solved.sum())
    assert idata.sample_stats["evaluations"].min() >= 2
    # Parallel chains get pickled copies.
    copy = cloudpickle.loads(cloudpickle.dumps(step))
    point = {"level": np.ones(()), "f": np.ones(2)}
    np.testing.assert_array_equal(copy.step(point)[0]["f"], step.step(point)[0]["f"])


def test_elliptical_slice_rejects_non_normal_prior():
    with build_classifier(None, X, Y > 0) as model:
        assert [x.name for x in gpppl.EllipticalSlice().vars] == ["f_weights"]
        with pytest.raises(ValueError, match="eta is not one"):
            gpppl.EllipticalSlice([model["eta"]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": [1]}, "dict of them"),
        ({"models": {"a": None}}, "map names"),
        ({"samplers": []}, "empty"),
        ({"samplers": ["ep", "ep"]}, "repeat"),
        ({"seeds": [1, 1]}, "without repeats"),
        ({"seeds": 0}, "seeds"),
        ({"reference": "truth"}, "Unknown sampler"),
    ],
)
def test_study_rejects_invalid_arguments(options, message):
    with build_gaussian_model(), pytest.raises((TypeError, ValueError), match=message):
        run_study(**options)
