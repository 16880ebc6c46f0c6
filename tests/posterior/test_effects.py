"""Fits on categorical columns, and the coefficients that they report, against closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import assert_mean, sample_model
from numpy.testing import assert_allclose

import gpppl as gp
from gpppl.presets.specification import get_specification

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"dose": RNG.uniform(0, 4, 24), "site": np.resize(["b", "c", "a"], 24)})
ONE_HOT = pd.get_dummies(TABLE.site, dtype=float).to_numpy()
DOSE = TABLE[["dose"]].to_numpy()
Y = 0.7 * DOSE[:, 0] + ONE_HOT @ [1.0, -1.0, 0.3] + 0.4 * RNG.normal(size=24)
B = np.array([[1.0, 0.6, -0.3], [0.6, 2.0, 0.0], [-0.3, 0.0, 0.5]])

SLOPE = gp.Linear(c=1, ls=2, active_dims="dose")
SITE = gp.Indicator(active_dims="site")
CURVE = 0.2 * gp.Matern32(ls=1, active_dims="dose")
CONTRASTS = (np.eye(3) - 1 / 3) / 2 / 0.5**2
# Each variable's design matrix and prior covariance, then the kernel of the other terms.
CASES = {
    "slopes": (
        SLOPE + 2 * SITE + 0.5 * SLOPE * SITE,
        {
            "linear_1_coefficient": (DOSE - 1, np.eye(1) / 4),
            "indicator_1_effect": (ONE_HOT, 2 * np.eye(3)),
            "linear_2_indicator_2_slope": (ONE_HOT * (DOSE - 1), np.eye(3) / 8),
        },
        None,
    ),
    "curve": (
        CURVE + gp.Coregion(B=B, active_dims="site"),
        {"coregion_effect": (ONE_HOT, B)},
        CURVE,
    ),
    "contrasts": (
        gp.Linear(c=1, ls=[2, 0.5]),
        {
            "linear_coefficient": (
                np.hstack([DOSE - 1, ONE_HOT]),
                np.block([[np.eye(1) / 4, np.zeros((1, 3))], [np.zeros((3, 1)), CONTRASTS]]),
            )
        },
        None,
    ),
    "inducing": (
        SLOPE + 2 * gp.Inducing(SITE, TABLE[:3]),
        {
            "linear_coefficient": (DOSE - 1, np.eye(1) / 4),
            "indicator_effect": (ONE_HOT, 2 * np.eye(3)),
        },
        None,
    ),
}


def fit_fixed_kernel(kernel, draws=500):
    with pm.Model() as model:
        pm.Normal("y", gp.GP("f", TABLE, kernel, mean=0.5), 0.4, observed=Y)
    return model, sample_model(model, draws)


@pytest.mark.parametrize(("kernel", "terms", "remainder"), CASES.values(), ids=CASES)
def test_effects_match_conjugate_posterior(kernel, terms, remainder):
    posterior = fit_fixed_kernel(kernel)[1].posterior
    covariance = sum(design @ prior @ design.T for design, prior in terms.values())
    covariance += 0.16 * np.eye(24) + (remainder(TABLE) if remainder else 0)
    reconstructed = 0.5
    for name, (design, prior) in terms.items():
        gain = prior @ design.T @ np.linalg.inv(covariance)
        mean = gain @ (Y - 0.5)
        draws = posterior[name].values.reshape(4, 500, -1)
        assert_mean(draws, mean)
        assert_mean((draws - mean) ** 2, np.diag(prior - gain @ design @ prior))
        reconstructed = reconstructed + draws @ design.T
    if remainder is None:
        assert_allclose(reconstructed, posterior["f"], atol=1e-3)


def test_draw_functions_gives_unseen_levels_prior_variance_under_linear():
    kernel = CASES["contrasts"][0]
    model, idata = fit_fixed_kernel(kernel, draws=100)
    new = pd.DataFrame({"dose": 6.0, "site": ["a", "y", "z"]})
    exact = gp.condition(kernel, TABLE, Y, sigma=0.4, mean=0.5)
    values = gp.draw_functions(idata, 400, model=model, random_seed=0)(new)[None]
    assert_mean(values, exact.mean(new))
    assert_mean((values - exact.mean(new)) ** 2, exact.var(new))
    assert_mean((values[..., 1] - values[..., 2]) ** 2, 1 / 0.5**2)
    assert_allclose(gp.predict(idata, new, model=model).f_sd ** 2, exact.var(new), rtol=1e-6)


def test_saved_fit_keeps_levels_and_reports_unseen_ones(tmp_path, caplog):
    kernel = gp.Matern52() + gp.Linear(active_dims="dose") + SITE
    idata = sample_model(gp.regression(TABLE.assign(name=list(map(str, Y > 9))), Y, kernel), 50)
    gp.save(idata, tmp_path / "fit.nc")
    loaded = gp.load(tmp_path / "fit.nc")
    assert list(loaded.posterior["indicator_effect_level"]) == ["a", "b", "c"]
    assert list(loaded.posterior["linear_coefficient_input"]) == ["dose"]
    new = pd.DataFrame({"site": ["a", "new"], "dose": 2.0, "name": "False"})
    predictions = gp.predict(loaded, new)
    assert "'site' has unseen levels: 'new'" in caplog.text
    assert predictions.f_sd[1] > 3 * predictions.f_sd[0]
    pd.testing.assert_frame_equal(predictions, gp.predict(idata, new))


def compute_prior_moments(table, kernel):
    priors = get_specification(gp.regression(table, Y, kernel)).priors
    return {name: dict(prior.parameters) for name, prior in priors.variables.items()}


@pytest.mark.parametrize("kernel", [gp.Matern52(), gp.Linear()], ids=repr)
def test_default_priors_ignore_labels_and_column_type(kernel):
    flags = TABLE.assign(site=TABLE.site == "a")
    expected = compute_prior_moments(flags, kernel)
    for labels in ({True: "x", False: "y"}, {True: "y", False: "x"}):
        actual = compute_prior_moments(flags.assign(site=flags.site.map(labels)), kernel)
        for name, parameters in expected.items():
            for key, value in parameters.items():
                assert_allclose(actual[name][key], value)


def test_default_coregion_prior_is_exchangeable():
    specification = get_specification(
        gp.regression(TABLE, Y, gp.Coregion(rank=2, active_dims="site"))
    )
    model = specification.build_model()
    pivots, loadings, sds = pm.draw(
        [model[name] for name in ("pivots", "loadings", "sd")],
        3000,
        random_seed=0,
        mode="FAST_COMPILE",
    )
    kernels = (
        specification.kernel.bind_parameters(iter(x))
        for x in zip(pivots, loadings, sds, strict=True)
    )
    entries = np.array([x.compute_level_covariance()[[0, 0, 1], [1, 2, 2]] for x in kernels])[None]
    assert_mean(entries, 0.0)
    assert_mean(np.abs(entries) - np.roll(np.abs(entries), 1, axis=-1), 0.0)


def test_regression_drops_identifier_unless_kernel_lists_it(caplog):
    table = pd.concat([pd.Series([f"P{i}" for i in range(24)], name="name"), TABLE], axis=1)
    specification = get_specification(
        gp.regression(table, Y, gp.Matern52() + gp.Indicator(active_dims=2))
    )
    assert "'name' has unique labels" in caplog.text
    assert specification.inputs.names == ("dose", "site")
    assert specification.kernel.parts[1].active_dims == (1,)
    listed = get_specification(gp.regression(table, Y, gp.Indicator(active_dims="name")))
    assert "name" in listed.inputs.names
    with pytest.raises(ValueError, match="identifier"):
        gp.regression(table["name"], Y)


def test_regression_warns_of_levels_that_differ_only_in_case(caplog):
    gp.regression(TABLE.replace({"site": {"b": " A"}}), Y)
    assert "different groups: ' A', 'a'." in caplog.text
