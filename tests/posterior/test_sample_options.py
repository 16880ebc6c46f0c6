"""Each argument of `pm.sample` is applied, reported or refused. Fallbacks sample correctly."""

import logging

import numpy as np
import pymc as pm
import pytensor
import pytest
from conftest import assert_mean, sample_model
from pymc.backends import NDArray
from scipy import stats

import gpppl as gp
from gpppl.posterior import sampling

X, Y = np.array([0.0, 1.0, 3.0]), np.array([0.8, -0.3, 1.1])


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        sigma = pm.LogNormal("sigma", -1, 0.3)
        f = gp.GP("f", X, gp.Matern12(ls=1))
        pm.Deterministic("total", f.sum() + sigma)
        pm.Normal("y", f, sigma, observed=Y)
    return model


@pytest.fixture
def python_mode():
    """Run PyMC's functions without compiling them."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": []}, "var_names is empty"),
        ({"var_names": ["g"]}, r"var_names has \['g'\]"),
        ({"var_names": "f"}, "list of names"),
        ({"return_inferencedata": False}, "always returns a DataTree"),
        ({"nuts_sampler": "nonsense"}, "nuts_sampler must be one of"),
        ({"target_acept": 0.9}, "unknown arguments"),
        ({"initvals": {"sigm": 1.0}}, "not free variables"),
        ({"initvals": {"sigma": -1.0}}, "outside the support"),
        ({"initvals": {"sigma_log__": [0.0, 1.0]}}, r"sigma_log__ shape \(2,\)"),
        ({"idata_kwargs": {"log_likelihod": True}}, "unknown keys"),
        ({"idata_kwargs": {"log_likelihood": ["z"]}}, "list of names from"),
        ({"idata_kwargs": {"log_likelihood": True}, "var_names": ["f"]}, "var_names omits"),
    ],
)
def test_sample_rejects_invalid_option_before_sampling(model, monkeypatch, options, message):
    monkeypatch.delattr(sampling.Runner, "draw_samples")
    monkeypatch.delattr(pm, "sample")
    with pytest.raises((ValueError, TypeError), match=message):
        sample_model(model, **options)


def test_initvals_reach_the_mode_search(model, monkeypatch, python_mode):
    received, original = [], sampling.Runner.draw_samples

    def record_hints(self, chains, draws, tune, rng, hints):
        received.extend(hints)
        return original(self, chains, draws, tune, rng, hints)

    monkeypatch.setattr(sampling.Runner, "draw_samples", record_hints)
    point = model.initial_point()
    sample_model(model, 10, chains=3, initvals=[point, {"sigma_log__": 0.5}, {model["sigma"]: 2.0}])
    np.testing.assert_allclose(np.ravel(received), [point["sigma_log__"], 0.5, np.log(2)])


@pytest.mark.parametrize("names", [["sigma"], ["f"], ["total", "f_weights"]])
def test_var_names_selects_the_stored_variables(model, names):
    complete, selected = (
        sample_model(model, 100).posterior,
        sample_model(model, 100, var_names=names).posterior,
    )
    assert set(selected) == set(names)
    if names == ["sigma"]:
        # Without f the chains consume fewer random numbers.
        assert_mean(selected["sigma"] - complete["sigma"], 0.0)
    else:
        for name in names:
            np.testing.assert_allclose(selected[name], complete[name])


def test_unused_nuts_options_are_reported(model):
    with pytest.warns(UserWarning, match=r"did not use \['nuts_sampler', 'target_accept'\]"):
        idata = sample_model(
            model, 10, target_accept=0.9, nuts_sampler="pymc", init="auto", quiet=True
        )
    assert idata.posterior.attrs["inference_library"] == "gpppl"


def test_idata_kwargs_add_log_density_groups(model, python_mode):
    idata = sample_model(
        model, 5, chains=1, idata_kwargs={"log_likelihood": True, "log_prior": ["sigma"]}
    )
    f, sigma = idata.posterior["f"].values, idata.posterior["sigma"].values
    expected = stats.norm.logpdf(Y, f, sigma[..., None])
    np.testing.assert_allclose(idata.log_likelihood["y"], expected, rtol=1e-6)
    assert list(idata.log_prior) == ["sigma"]
    expected = stats.lognorm.logpdf(sigma, 0.3, scale=np.exp(-1))
    np.testing.assert_allclose(idata.log_prior["sigma"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"step": object()},
        {"trace": NDArray},
        {"callback": print},
        {"metropolis": {"scaling": 2.0}},
        {"discard_tuned_samples": False},
        {"idata_kwargs": {"include_transformed": True}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_pymc_only_option_is_forwarded(model, monkeypatch, caplog, python_mode, options):
    ((name, value),) = options.items()
    # An empty trace backend is falsy.
    value = NDArray(model=model) if name == "trace" else value
    result, received = sample_model(model, 5), {}
    monkeypatch.setattr(pm, "sample", lambda draws, **kwargs: received.update(kwargs) or result)
    with caplog.at_level(logging.WARNING, "gpppl"):
        sample_model(model, 5, **{name: value})
    assert received[name] is value
    assert f"only pm.sample implements {name}" in caplog.text


def test_fallback_samples_exact_posterior_and_predicts(caplog, python_mode):
    """A potential on f that equals a normal likelihood has a closed-form posterior."""
    with pm.Model(), caplog.at_level(logging.WARNING, "gpppl"):
        f = gp.GP("f", X, gp.Matern12(ls=1))
        pm.Normal("y", f, 1.0, observed=Y)
        pm.Potential("penalty", -0.5 * (f**2).sum())
        idata = sample_model(
            draws=200, tune=100, chains=2, cores=1, var_names=["f"], target_accept=0.7
        )
        predicted = gp.predict(idata, [2.0])
    assert "enters the density of y and penalty" in caplog.text
    assert idata.posterior.attrs["inference_library"] == "pymc"
    assert list(idata.posterior) == ["f"]
    covariance, cross = np.exp(-np.abs(X[:, None] - X)), np.exp(-np.abs(2 - X))
    coefficients = np.linalg.solve(covariance + 0.5 * np.eye(3), Y / 2)
    assert_mean(idata.posterior["f"], covariance @ coefficients)
    conditional_means = idata.posterior["f"].values @ np.linalg.solve(covariance, cross)
    assert predicted["f_mean"][0] == pytest.approx(conditional_means.mean(), abs=1e-6)
