import io
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import gpppl
from gpppl.plots.style import UNSUPPORTED_LABEL

MATHTEXT_NAME = r"cost in $ \frac or $"


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


def sample_model(model):
    options = {"random_seed": 0, "progressbar": False, "compute_convergence_checks": False}
    return gpppl.sample(300, chains=2, cores=1, model=model, **options)


def extract_texts(figure):
    file = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    return {node.text for node in ElementTree.fromstring(file.getvalue()).findall(".//{*}text")}


def get_mean_curve(axes):
    return next(line for line in axes.lines if line.get_label() == "Mean").get_xydata().T


@pytest.fixture(scope="module")
def seasonal_fit():
    days = np.arange(70)
    noise = np.random.default_rng(0).normal(0, 0.05, 70)
    dates = pd.Series(pd.date_range("2024-01-01", periods=70), name=MATHTEXT_NAME)
    y = pd.Series(10 + days / 20 + np.sin(2 * np.pi * days / 7) + noise, name="_$y$")
    return sample_model(gpppl.regression(dates, y, gpppl.ExpQuad() + gpppl.Periodic(period=7)))


def test_plot_fit_matches_true_function_on_date_axis(seasonal_fit):
    figure = gpppl.plot_fit(seasonal_fit)
    x, mean = get_mean_curve(figure.axes[0])
    days = x - mdates.date2num(np.datetime64("2024-01-01"))
    assert days[[0, -1]] == pytest.approx([0, 69])
    np.testing.assert_allclose(mean, 10 + days / 20 + np.sin(2 * np.pi * days / 7), atol=0.3)
    assert {MATHTEXT_NAME, "_$y$"} <= extract_texts(figure)


def test_plot_components_separates_trend_and_season(seasonal_fit):
    trend, season = map(get_mean_curve, gpppl.plot_components(seasonal_fit).axes)
    np.testing.assert_allclose(trend[1], (trend[0] - trend[0].mean()) / 20, atol=0.1)
    days = season[0] - mdates.date2num(np.datetime64("2024-01-01"))
    assert np.ptp(days) == pytest.approx(14)
    np.testing.assert_allclose(season[1], np.sin(2 * np.pi * days / 7), atol=0.3)


def test_plot_priors_and_plot_chains_show_each_hyperparameter(seasonal_fit):
    names = {"expquad_ls", "expquad_eta", "periodic_ls", "periodic_eta", "sigma"}
    assert names <= extract_texts(gpppl.plot_chains(seasonal_fit))
    panels = {axes.get_title(): axes for axes in gpppl.plot_priors(seasonal_fit).axes}
    assert names <= set(panels)
    prior, posterior = (c.get_paths()[0].vertices[:, 0] for c in panels["sigma"].collections)
    assert 0.02 < posterior.min() < 0.05 < posterior.max() < 0.1 < prior.max()


def test_plot_verdict_marks_failed_tests(seasonal_fit):
    verdict = gpppl.verify(seasonal_fit)
    rows = verdict.table.query("kind == 'f'")
    points = verdict.plot().axes[0].collections[0].get_offsets()
    np.testing.assert_array_equal(points, rows[["exact_mean", "sampled_mean"]])
    failed = replace(verdict, status="fail", table=verdict.table.assign(passed=False))
    assert {"failed", "Verdict: fail"} <= extract_texts(gpppl.plot_verdict(failed))


def test_plot_fit_draws_panel_per_varying_input():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-1, 1, (50, 3)), columns=["a", "b", "c"]).assign(same=1.0)
    y = 2 * X.a - X.c + rng.normal(0, 0.05, 50)
    idata = sample_model(gpppl.regression(X, y, gpppl.ExpQuad(ls=3)))
    *effect_panels, summary = gpppl.plot_fit(idata).axes
    np.testing.assert_array_equal(summary.collections[0].get_offsets()[:, 1], y)
    # Adjusted for the other inputs, the data lie within the noise of each effect.
    x, adjusted = effect_panels[0].collections[-1].get_offsets().T
    assert np.abs(adjusted - np.interp(x, *get_mean_curve(effect_panels[0]))).max() < 0.2
    slopes = {axes.get_xlabel(): np.polyfit(*get_mean_curve(axes), 1)[0] for axes in effect_panels}
    assert slopes == pytest.approx({"a": 2, "b": 0, "c": -1}, abs=0.15)
    with pytest.raises(ValueError, match="not a sum"):
        gpppl.plot_components(idata)
    with pytest.raises(ValueError, match="for classification"):
        gpppl.plot_calibration(idata)


def test_classifier_plots_show_maps_and_calibration():
    X = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (40, 2)), columns=["across", "up"])
    y = pd.Series(np.where(X.across > 0, "$right$", "left"), name="side")
    idata = sample_model(gpppl.classification(X, y, 9 * gpppl.ExpQuad(ls=1), positive="$right$"))
    figure = gpppl.plot_fit(idata)
    assert {"P(side = $right$)", "side = left", "across", "up"} <= extract_texts(figure)
    assert figure.axes[0].get_aspect() == 1
    contours = figure.axes[0].collections[0]
    high_probability_paths = [
        path for path, low in zip(contours.get_paths(), contours.levels, strict=False) if low > 0.75
    ]
    assert np.vstack([path.vertices for path in high_probability_paths])[:, 0].min() > 0

    p, observed_fraction = gpppl.plot_calibration(idata).axes[0].lines[-1].get_xydata().T
    assert observed_fraction[p < 0.25].max() == 0
    assert observed_fraction[p > 0.75].min() == 1


def test_plot_fit_marks_unsupported_basis_range():
    x = np.linspace(-1, 1, 15)
    with pm.Model() as model:
        pm.Normal("y", gpppl.GP("f", x, gpppl.Bumps([-1, 0, 1], 1)), 0.1, observed=x)
    idata = sample_model(model)
    assert UNSUPPORTED_LABEL not in extract_texts(gpppl.plot_fit(idata, model=model))
    axes = gpppl.plot_fit(idata, extend=2, model=model).axes[0]
    (hatching,) = (c for c in axes.collections if c.get_label() == UNSUPPORTED_LABEL)
    assert 2 < min(np.abs(path.vertices[:, 0]).min() for path in hatching.get_paths()) < 2.5


def test_plot_bases_shows_variance_collapse_outside_basis():
    bumps = gpppl.Bumps([-2, -1, 0, 1, 2], 1)
    gp = np.sqrt(np.pi / 2) * gpppl.ExpQuad(ls=1)
    figure = gpppl.plot_bases(bumps, gp, [-1.5, 0, 1.2, 6], [0.5, -1, 0.8, 2], sigma=0.1)
    edges = [axes.collections[0].get_paths()[0].vertices for axes in figure.axes]
    finite, infinite = (np.ptp(edge[edge[:, 0] > 8.99, 1]) for edge in edges)
    assert finite < 1e-6
    # Far from the data, the 89% band is the prior's: ±1.598 sd.
    assert infinite == pytest.approx(2 * 1.598 * (np.pi / 2) ** 0.25, rel=1e-3)
    assert [np.interp(6, *get_mean_curve(axes)) for axes in figure.axes] == pytest.approx(
        [0, 2], abs=0.02
    )


@pytest.mark.parametrize(("level_count", "panel_count"), [(2, 1), (8, 8)])
def test_plot_fit_shows_rate_per_level(level_count, panel_count):
    codes = np.repeat(np.arange(level_count), 3)
    X = pd.DataFrame({"age": np.tile([0, 1, 2], level_count), "site": [f"${x}" for x in codes]})
    years = pd.Series(np.resize([1000, 4000], len(X)), name="years")
    cases = (years * (1 + codes)).rename("cases")
    kernel = 1.0 * gpppl.Indicator(active_dims="site")
    model = gpppl.regression(X, cases, kernel, likelihood="poisson", exposure=years, mean=0)
    figure = gpppl.plot_fit(sample_model(model))
    assert len(figure.axes) == panel_count
    assert {"cases / years", "$0", "$1"} <= extract_texts(figure)
    rates = [line.get_ydata().mean() for axes in figure.axes for line in axes.lines]
    np.testing.assert_allclose(rates, 1 + np.arange(level_count), rtol=0.01)
    assert set(figure.axes[-1].collections[-1].get_offsets()[:, 1]) == {level_count}


def test_plot_fit_overlays_survival_on_kaplan_meier():
    arm = pd.Series(np.repeat(["drug", "placebo"], 100), name="arm")
    means = np.where(arm == "drug", 3.0, 1.0)
    times = -means * np.log(np.tile(np.arange(0.005, 1, 0.01), 2))
    options = {"likelihood": "weibull", "censored": times > 4, "mean": 0.5}
    model = gpppl.regression(arm, np.minimum(times, 4), 1.0 * gpppl.Indicator(), **options)
    lines = gpppl.plot_fit(sample_model(model)).axes[-1].lines
    for line, mean in zip(lines, [3, 3, 1, 1], strict=True):
        x, survival = line.get_xydata().T
        np.testing.assert_allclose(survival, np.exp(-x / mean), atol=0.03)
