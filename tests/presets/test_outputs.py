"""Regression on a DataFrame of several outputs."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import assert_mean, sample_model
from numpy.testing import assert_allclose

import gpppl as gp
from gpppl.presets.specification import get_specification

RNG = np.random.default_rng(0)
X = np.linspace(0, 8, 20)
Y = pd.DataFrame(
    {
        "up": np.sin(X) + 0.1 * RNG.normal(size=20),
        "down": np.where(X < 5, 500 - 100 * np.sin(X) + 20 * RNG.normal(size=20), np.nan),
    }
)
NEW = np.array([2.0, 7.5])


@pytest.fixture(scope="module")
def idata():
    return sample_model(gp.regression(X, Y, gp.ExpQuad(ls=1.5)), draws=250)


def test_predict_matches_dense_conditionals_in_gap(idata):
    posterior = idata.posterior.dataset.isel(draw=slice(None, None, 2))
    stacked = Y.assign(x=X).melt("x").dropna()
    codes = (stacked["variable"] == "down").to_numpy(int)
    x = stacked["x"].to_numpy()
    base = np.exp(-((np.append(x, NEW)[:, None] - x) ** 2) / 2 / 1.5**2)
    means = np.empty((4, posterior.sizes["draw"], len(NEW)))
    for index in np.ndindex(means.shape[:2]):
        names = "eta", "coregion_sd", "coregion_correlation", "sigma", "intercept"
        eta, sd, (correlation,), sigma, intercept = (posterior[x].values[index] for x in names)
        B = eta**2 * np.outer(sd, sd) * [[1, correlation], [correlation, 1]]
        covariance = base[: len(x)] * B[codes][:, codes] + np.diag(sigma[codes] ** 2)
        alpha = np.linalg.solve(covariance, stacked["value"] - intercept[codes])
        means[index] = intercept[1] + base[len(x) :] * B[1, codes] @ alpha
    predictions = gp.predict(idata, NEW, output="down")
    assert_mean(means, predictions["f_mean"].to_numpy(), other_error=predictions["f_sd"] / 20)
    assert posterior["coregion_correlation"].mean() < -0.7
    assert predictions["f_mean"][1] < 460
    noise_variance = (idata.posterior["sigma"].sel(output="down") ** 2).mean().item()
    assert_allclose(predictions["y_sd"] ** 2 - predictions["f_sd"] ** 2, noise_variance, rtol=0.15)


def test_saved_fit_predicts_every_output(idata, tmp_path):
    gp.save(idata, tmp_path / "fit.nc")
    loaded = gp.load(tmp_path / "fit.nc")
    wide = gp.predict(loaded, NEW)
    rows = pd.DataFrame({"x": NEW, "output": ["up", "down"]})
    expected = [wide["y_mean[up]"][0], wide["y_mean[down]"][1]]
    assert_allclose(gp.predict(idata, rows)["y_mean"], expected)
    assert_mean(gp.draw(loaded, rows, draws=100, random_seed=0).predictions["y"], expected)
    with pytest.raises(ValueError, match="no output 'left'"):
        gp.predict(loaded, NEW, output="left")
    with pytest.raises(ValueError, match="Give output="):
        gp.draw(loaded, NEW)


def test_rescaling_one_output_rescales_only_its_priors():
    original, rescaled = (
        get_specification(gp.regression(X, table)).priors.variables for table in (Y, Y * [1, 1000])
    )
    for name, prior in original.items():
        for key, value in prior.parameters.items():
            if name == "intercept":
                value = value * [1, 1000]
            elif name in ("sigma", "coregion_sd") and key == "mu":
                value = value + np.log([1, 1000])
            assert_allclose(rescaled[name].parameters[key], value)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (Y, {"sigma": 1.0}, "sigma is for one target"),
        (Y.assign(down=np.nan), {}, "'down' needs at least two"),
        (Y.assign(down="a"), {}, "y column 'down' must hold numbers"),
        (Y, {"likelihood": "poisson"}, "y must hold"),
        (Y, {"priors": {"sigma": pm.HalfNormal.dist(shape=3)}}, "up, down"),
    ],
)
def test_regression_rejects_invalid_outputs(table, options, message):
    with pytest.raises(ValueError, match=message):
        gp.regression(X, table, **options)
