"""Prediction after a fallback to `pm.sample`, with several modes of f, and with the wrong model."""

import os
import subprocess
import sys
import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import assert_mean, make_sine_data, sample_model
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import gpppl as gp
from gpppl.analysis.fingerprint import FINGERPRINT_ATTRIBUTE, attach_fingerprint
from gpppl.utils.errors import UnsupportedModelError

X, Y = make_sine_data(12)
NEW = np.array([1.0, 4.5, 13.0])


def make_result(**draws):
    return az.from_dict({"posterior": {name: np.asarray(x)[None] for name, x in draws.items()}})


def make_normal_result(mean, sd, count=4000, **others):
    """Stratified draws of f, for a GP with unit variance at one input."""
    weights = mean + sd * stats.norm.ppf((np.arange(count) + 0.5) / count)
    return make_result(f_weights=np.random.default_rng(0).permutation(weights)[:, None], **others)


def test_predict_conditions_on_each_draw_after_fallback(tmp_path):
    with pm.Model() as model:
        f = gp.GP("f", X, gp.ExpQuad(ls=pm.LogNormal("ls", 0, 0.2)) + 0.1 * gp.Linear(c=5, ls=5))
        g = gp.GP("g", X, 0.2 * gp.Matern32(ls=3), mean=-1.0)
        pm.Normal("y", f, pm.math.exp(g), observed=Y)
        pm.Potential("penalty", -(g.mean() ** 2))
        step = pm.Metropolis(compile_kwargs={"mode": "FAST_COMPILE"}, blocked=True, scaling=0.1)
        idata = sample_model(
            draws=60, tune=0, chains=2, cores=1, step=step, compile_kwargs={"mode": "FAST_COMPILE"}
        )
        table = gp.predict(idata, NEW, gp="f")
        drawn = gp.draw(idata, X[:2], gp="g").predictions["g"]
        functions = gp.draw_functions(idata, 120, gp="f", random_seed=0)
        with pytest.raises(UnsupportedModelError, match="loo can't use this model, because"):
            gp.loo(idata)
    draws = idata.posterior.dataset.stack(sample=["chain", "draw"]).transpose("sample", ...)
    exact = [
        gp.condition(gp.ExpQuad(ls=ls) + 0.1 * gp.Linear(c=5, ls=5), X, values, sigma=0)
        for ls, values in zip(draws["ls"].values, draws["f"].values, strict=True)
    ]
    means, variances = np.array([(x.mean(NEW), x.var(NEW)) for x in exact]).transpose(1, 0, 2)
    np.testing.assert_allclose(table["f_mean"], means.mean(axis=0), atol=1e-2)
    expected_sd = np.sqrt(means.var(axis=0) + variances.mean(axis=0))
    np.testing.assert_allclose(table["f_sd"], expected_sd, atol=1e-2)
    np.testing.assert_allclose(drawn, idata.posterior["g"][..., :2], atol=1e-3)
    np.testing.assert_allclose(functions(X), draws["f"], atol=1e-2)

    plt.switch_backend("Agg")
    labels = [axes.get_ylabel() for axes in gp.plot_fit(idata, model=model).axes]
    assert labels == ["f", "g"]
    row = gp.compare({"two": idata}, model={"two": model}).iloc[0]
    assert (row["conclusion"], row["verdict"]) == ("not scored", "inconclusive")
    page = gp.report(idata, tmp_path / "report.html", model=model).read_text("utf-8")
    assert "Components of f" in page
    assert "enters the density of y and penalty" in row["note"]
    assert "enters the density of y and penalty" in page


def test_predict_supports_integrated_gp_with_discrete_parameter():
    with pm.Model():
        gp.GP("f", X[:5], gp.Matern32(ls=1.0 + pm.Bernoulli("is_long", 0.5)), observed=Y[:5])
        table = gp.predict(make_result(is_long=[0, 1, 1, 1]), NEW)
    short, long = (gp.condition(gp.Matern32(ls=ls), X[:5], Y[:5], sigma=0) for ls in (1, 2))
    np.testing.assert_allclose(
        table["f_mean"], (short.mean(NEW) + 3 * long.mean(NEW)) / 4, atol=1e-3
    )


@pytest.mark.parametrize(
    "observe",
    [
        lambda f: pm.CustomDist("y", f, logp=lambda y, f: -((y - f) ** 2), observed=[1.0]),
        lambda f: pm.ExGaussian("y", f, 1, nu=1, observed=[1.0]),
    ],
    ids=["logp only", "symbolic"],
)
def test_predict_returns_f_for_likelihood_without_draws(observe):
    with pm.Model():
        observe(gp.GP("f", [0], gp.ExpQuad(ls=1)))
        idata = make_normal_result(0.6, 0.5)
        row = gp.predict(idata, [0]).iloc[0]
        assert_mean(gp.draw(idata, [0], random_seed=0).predictions["f"], 0.6)
    assert (row["f_mean"], row["f_sd"]) == pytest.approx((0.6, 0.5), abs=1e-3)


def make_bimodal_problem(has_random_amplitude, count):
    """Return a model, exact draws, and the log joint terms on a grid of f."""
    rng, y = np.random.default_rng(0), np.repeat([2.0, -2.0], 5)
    with pm.Model() as model:
        eta = pm.LogNormal("eta", np.log(2), 0.2) if has_random_amplitude else 2.0
        f = gp.GP("f", np.zeros(10), eta**2 * gp.Matern52(ls=1.5))
        pm.StudentT("y", nu=4, mu=f, sigma=0.1, observed=y)
    grid = np.linspace(-6, 6, 6001)
    normals = stats.norm.ppf((np.arange(99) + 0.5) / 99) * has_random_amplitude
    etas = 2 * np.exp(0.2 * normals)
    log_prior, terms = (
        stats.norm.logpdf(grid, 0, etas[:, None]),
        stats.t.logpdf(y[:, None], 4, grid, 0.1),
    )
    probabilities = softmax(log_prior + terms.sum(axis=0))
    rows, columns = np.unravel_index(
        rng.choice(probabilities.size, count, p=probabilities.ravel()), probabilities.shape
    )
    # Exactly half of the draws lie in each mode, and they alternate.
    values = np.abs(grid[columns]) * (-1.0) ** np.arange(count)
    draws = {"f_weights": (values / etas[rows])[:, None]}
    if has_random_amplitude:
        draws["eta"] = etas[rows]
    return model, make_result(**draws), logsumexp(log_prior, axis=0), terms


@pytest.mark.parametrize(
    ("has_random_amplitude", "count"), [(False, 4000), (False, 200), (True, 600)]
)
def test_predict_and_draw_keep_both_modes(has_random_amplitude, count):
    model, idata, *_ = make_bimodal_problem(has_random_amplitude, count)
    row = gp.predict(idata, [0], model=model).iloc[0]
    assert (row["f_mean"], row["f_sd"]) == pytest.approx((0, 1.99), abs=0.02)
    drawn = gp.draw(idata, [0], model=model).predictions["f"].values
    assert (drawn.mean(), drawn.std()) == pytest.approx((0, 1.99), abs=0.02)


@pytest.mark.parametrize("has_random_amplitude", [False, True])
def test_loo_keeps_both_modes(has_random_amplitude):
    model, idata, log_prior, terms = make_bimodal_problem(has_random_amplitude, 200)
    log_joint = log_prior + terms.sum(axis=0)
    expected = logsumexp(log_joint) - logsumexp(log_joint - terms, axis=1)
    np.testing.assert_allclose(gp.loo(idata, model=model).elpd_i, expected, atol=0.1)


@pytest.mark.parametrize(
    ("nu", "mean", "sd"), [(0.8, np.nan, np.nan), (1.5, 1, np.inf), (4, 1, 0.51**0.5)]
)
def test_student_t_moments_are_exact_or_nonfinite(nu, mean, sd):
    with pm.Model():
        f = gp.GP("f", [0], gp.ExpQuad(ls=1))
        pm.StudentT("y", nu=nu, mu=f, sigma=0.5, observed=[1.0])
        table = gp.predict(make_normal_result(1, 0.1), np.zeros(200))
    np.testing.assert_allclose(table, table.iloc[[0] * 200], rtol=1e-12)
    np.testing.assert_allclose(table.loc[0, ["y_mean", "y_sd"]], [mean, sd], rtol=1e-3)
    f = 1 + 0.1 * stats.norm.ppf((np.arange(999) + 0.5) / 999)
    assert stats.t.cdf(table["y_upper"][0], nu, f, 0.5).mean() == pytest.approx(0.945, abs=0.003)


def compute_ordinal_cdf(y, f):
    return expit(np.array([-np.inf, 0, 2, np.inf])[int(np.clip(y, -1, 2)) + 1] - f)


LIKELIHOODS = {
    "poisson": (
        lambda f: pm.Poisson("y", 20 * pm.math.exp(f), observed=[3]),
        lambda y, f: stats.poisson.cdf(y, 20 * np.exp(f)),
    ),
    "negative binomial": (
        lambda f: pm.NegativeBinomial("y", mu=pm.math.exp(f), alpha=3, observed=[3]),
        lambda y, f: stats.nbinom.cdf(y, 3, 3 / (3 + np.exp(f))),
    ),
    "zero-inflated": (
        lambda f: pm.ZeroInflatedPoisson("y", 0.7, pm.math.exp(f), observed=[3]),
        lambda y, f: 0.3 * (y >= 0) + 0.7 * stats.poisson.cdf(y, np.exp(f)),
    ),
    "binomial": (
        lambda f: pm.Binomial("y", 10, logit_p=f, observed=[3]),
        lambda y, f: stats.binom.cdf(y, 10, expit(f)),
    ),
    "ordinal": (
        lambda f: pm.OrderedLogistic("y", f, np.array([0.0, 2.0]), observed=[1]),
        compute_ordinal_cdf,
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_discrete_predictions_match_quadrature_for_any_batch(name):
    observe, compute_cdf = LIKELIHOODS[name]
    with pm.Model():
        observe(gp.GP("f", [0], gp.ExpQuad(ls=1)))
        idata = make_normal_result(1, 0.3)
        row = gp.predict(idata, [0]).iloc[0]
        pd.testing.assert_series_equal(gp.predict(idata, [3, 0]).iloc[1], row, check_names=False)
        drawn = gp.draw(idata, [0], random_seed=0).predictions["y"]
    f, values = 1 + 0.3 * stats.norm.ppf((np.arange(999) + 0.5) / 999), np.arange(300)
    cdf = np.array([compute_cdf(y, f).mean() for y in values])
    probabilities = np.diff(cdf, prepend=0)
    mean = probabilities @ values
    sd = np.sqrt(probabilities @ (values - mean) ** 2)
    assert (row["y_mean"], row["y_sd"]) == pytest.approx((mean, sd), rel=3e-3)
    for column, level in (("y_lower", 0.055), ("y_upper", 0.945)):
        assert (
            np.searchsorted(cdf, level - 0.01) <= row[column] <= np.searchsorted(cdf, level + 0.01)
        )
    assert_mean(drawn, mean)


def test_predict_computes_normal_mixture_moments():
    with pm.Model():
        f = gp.GP("f", [0, 50], gp.ExpQuad(ls=1))
        means = pm.math.stack([f, f + 3], axis=-1)
        pm.NormalMixture("y", [0.8, 0.2], mu=means, sigma=[0.5, 1], observed=[1.0, 1.0])
        weights = make_normal_result(1, 0.3).posterior["f_weights"].values[0]
        row = gp.predict(make_result(f_weights=np.tile(weights, 2)), [0]).iloc[0]
    variance = 0.3**2 + 0.8 * 0.25 + 0.2 * 1 + 0.8 * 0.2 * 9
    assert (row["y_mean"], row["y_sd"]) == pytest.approx((1.6, variance**0.5), rel=1e-3)


@pytest.mark.parametrize("likelihood", ["normal", "poisson", "zero-inflated", "ordinal"])
def test_missing_values_match_the_model_without_those_rows(likelihood):
    observe = {
        "normal": lambda f, y: pm.Normal("y", f, 0.3, observed=y),
        "poisson": lambda f, y: pm.Poisson("y", pm.math.exp(f), observed=y),
        "zero-inflated": lambda f, y: pm.ZeroInflatedPoisson("y", 0.8, pm.math.exp(f), observed=y),
        "ordinal": lambda f, y: pm.OrderedLogistic("y", f, np.array([0.0, 1.0]), observed=y),
    }[likelihood]
    x, y, results = np.arange(5.0), np.array([0, 1, np.nan, 2, 1]), []
    for rows in (np.isfinite(x), np.isfinite(y)):
        with warnings.catch_warnings(action="ignore"), pm.Model():
            observe(gp.GP("f", x[rows], gp.ExpQuad(ls=1)), y[rows])
            idata = sample_model(draws=500, chains=2)
            assert set(gp.draw(idata, [2], draws=2).predictions) - {"mu", "p"} == {"f", "y"}
            results.append((gp.predict(idata, [2]), gp.loo(idata).elpd_i, gp.loo_pit(idata)))
    (table, elpd, pit), (expected_table, expected_elpd, expected_pit) = results
    columns = ["f_mean", "f_sd", "y_mean", "y_sd"]
    np.testing.assert_allclose(table[columns], expected_table[columns], atol=0.15)
    np.testing.assert_allclose(elpd, expected_elpd, atol=0.15)
    np.testing.assert_allclose(pit, expected_pit, atol=0.1)


def test_predict_supports_missing_values_after_fallback():
    with warnings.catch_warnings(action="ignore"), pm.Model() as model:
        f = gp.GP("f", [0, 50], gp.ExpQuad(ls=1))
        pm.Normal("y", f, 0.4 + pm.Bernoulli("is_noisy", 0.5), observed=[1.0, np.nan])
    weights = np.tile(make_normal_result(1, 0.3).posterior["f_weights"].values[0], 2)
    idata = make_result(f_weights=weights, is_noisy=np.zeros(len(weights), dtype=int))
    row = gp.predict(idata, [50], model=model).iloc[0]
    assert (row["y_mean"], row["y_sd"]) == pytest.approx((1, 0.5), abs=1e-3)


def test_report_is_utf8_in_any_locale(tmp_path):
    script = (
        "import sys; from gpppl.reporting.page import write_page; "
        "write_page(sys.argv[1], '\\u03c3 \\u2264 1', [])"
    )
    settings = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment = os.environ | settings | {"PYTHONIOENCODING": "cp1252"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "r.html"], env=environment, check=True)
    assert "σ ≤ 1" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize("source", ["function", "data"])
@pytest.mark.parametrize("transform", [lambda x: x - x.mean(), lambda x: x / x.max()])
def test_predict_rejects_mean_that_is_not_row_wise(source, transform):
    with pm.Model():
        slope, x = pm.Normal("slope"), pm.Data("x", X)
        mean = slope * transform(x) if source == "data" else lambda x: slope * transform(x[:, 0])
        pm.Normal("y", gp.GP("f", x, gp.ExpQuad(ls=1), mean=mean), 0.3, observed=Y)
        with pytest.raises(ValueError, match="must be row-wise"):
            gp.predict(make_result(slope=[0.5, 1.0]), [8.0])


def test_predict_omits_y_that_is_not_row_wise(caplog):
    with pm.Model():
        dose = pm.Data("dose", np.arange(12.0))
        pm.Normal("y", gp.GP("f", X, gp.ExpQuad(ls=1)) + dose - dose.mean(), 0.3, observed=Y)
        table = gp.predict(sample_model(draws=5), [1.0], data={"dose": [3.0]})
    assert "y_mean" not in table
    assert "depends on the other inputs" in caplog.text


def build_regression(x=X, kernel=gp.ExpQuad, mean=0.0):
    with pm.Model() as model:
        f = gp.GP("f", x, kernel(ls=pm.LogNormal("ls")), mean=mean)
        pm.Normal("y", f, 0.3, observed=Y)
    return model


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_predict_rejects_mismatched_model(has_fingerprint):
    idata = sample_model(build_regression(), 10)
    attach_fingerprint(idata, build_regression())
    others = [{"x": 2 * X}, {"x": X[::-1]}, {"kernel": gp.Matern52}, {"mean": 1.0}]
    if has_fingerprint:
        others.append({"x": X + 1})
    else:
        del idata["posterior"].attrs[FINGERPRINT_ATTRIBUTE]
    assert len(gp.predict(idata, NEW, model=build_regression())) == 3
    for changes in others:
        with pytest.raises(ValueError, match="another model"):
            gp.predict(idata, NEW, model=build_regression(**changes))
    for score in (gp.loo, gp.evidence, gp.kfold):
        with pytest.raises(ValueError, match="another model"):
            score(idata, model=build_regression(kernel=gp.Matern52))


def test_predict_rejects_mismatched_integrated_model_without_fingerprint():
    idata = sample_model(gp.marginalize(build_regression()), 10)
    idata["posterior"].attrs.pop(FINGERPRINT_ATTRIBUTE, None)
    assert len(gp.predict(idata, NEW, model=gp.marginalize(build_regression()))) == 3
    with pytest.raises(ValueError, match="another model"):
        gp.predict(idata, NEW, model=gp.marginalize(build_regression(3 * X)))


def test_predict_detects_edited_hyperparameters():
    inputs, point = np.random.default_rng(0).normal(size=(12, 3)), np.zeros((1, 3))
    with pm.Model():
        f = gp.GP("f", inputs, gp.ExpQuad(ls=pm.LogNormal("ls", shape=3)))
        pm.Normal("y", f, 0.3, observed=Y)
        idata = make_result(ls=np.ones((2, 3)))
        for ls in (1.0, 5.0):
            idata["posterior"]["ls"].values[..., 2] = ls
            expected = gp.condition(gp.ExpQuad(ls=[1, 1, ls]), inputs, Y, sigma=0.3).mean(point)
            np.testing.assert_allclose(gp.predict(idata, point)["f_mean"], expected, rtol=1e-6)


def test_predict_detects_edited_weights():
    with pm.Model():
        pm.Poisson("y", pm.math.exp(gp.GP("f", [0, 20, 40], gp.ExpQuad(ls=1))), observed=[1, 2, 3])
        idata = make_result(f_weights=np.random.default_rng(0).normal(size=(1000, 3)))
        before = gp.predict(idata, [40])["f_mean"][0]
        idata["posterior"]["f_weights"].values[..., 2] += 1
        assert gp.predict(idata, [40])["f_mean"][0] == pytest.approx(before + 1)


def test_reordered_series_raises_value_error():
    x = pd.Series(X, index=np.arange(12) + 100)
    with pm.Model():
        f = gp.GP("f", x, gp.ExpQuad(ls=1))
        pm.Normal("y", f + pm.Data("dose", np.zeros(12)), 0.3, observed=Y)
        idata = sample_model(draws=5)
        table = gp.predict(idata, x, data={"dose": x})
        np.testing.assert_allclose(table["y_mean"] - table["f_mean"], x)
        with pytest.raises(ValueError, match="different orders"):
            gp.predict(idata, x, data={"dose": x[::-1]})
        with pytest.raises(ValueError, match="different orders"):
            gp.leave_future_out(idata, 8, time=x[::-1])
        with pytest.raises(ValueError, match="different orders"):
            gp.kfold(idata, 2, group_by=(x > 5)[::-1])


def test_draw_functions_rejects_count_above_limit():
    with build_regression(), pytest.raises(ValueError, match="limit is 1,000,000"):
        gp.draw_functions(make_result(ls=[1.0]), draws=10**10)
