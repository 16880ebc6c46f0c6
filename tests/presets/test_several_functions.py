"""Ready-made models with several functions: a softmax, and a GP on the noise."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import assert_mean, sample_model
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.posterior.model_check import read_posterior

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(0, 6, 24))
LABELS = np.array(["low", "mid", "top"])[np.digitize(X + RNG.normal(0, 0.7, 24), [2, 4])]
Y = np.sin(X) + 0.1 * np.exp(X / 2.5) * RNG.normal(size=24)
KERNEL = gpppl.Matern52(ls=2.0)
ROWS = [1, 11, 22]


@pytest.fixture(scope="module")
def class_fit():
    return sample_model(gpppl.classification(X, LABELS, 4 * KERNEL), 500, chains=2)


@pytest.fixture(scope="module")
def noise_fit():
    return sample_model(gpppl.regression(X, Y, 1 * KERNEL, sigma=KERNEL), 500, chains=2)


def test_class_probabilities_match_stored_draws_after_loading(class_fit, tmp_path):
    gpppl.save(class_fit, tmp_path / "fit.nc")
    table = gpppl.predict(gpppl.load(tmp_path / "fit.nc"), X[ROWS], ci_prob=0.8)
    logits = np.stack([class_fit.posterior[f"f_{index}"][..., ROWS] for index in range(3)], -1)
    probabilities = softmax(logits, axis=-1)
    names = ["low", "mid", "top"]
    assert list(table) == [f"{x}[{name}]" for name in names for x in ("p", "p_lower", "p_upper")]
    assert_mean(probabilities, table[[f"p[{name}]" for name in names]].to_numpy(), 0.005)
    assert_mean(probabilities[..., 1] < table["p_lower[mid]"].to_numpy(), 0.1, 0.01)
    draws = gpppl.draw(class_fit, X[ROWS], draws=100, random_seed=0).predictions
    np.testing.assert_allclose(draws["p"], probabilities[:, ::5], atol=1e-2)
    p = draws["p"].sel(label="mid").values
    assert abs((draws["y"].values == 1).sum() - p.sum()) < 4 * np.sqrt(np.sum(p * (1 - p)))


def test_noise_predictions_match_stored_draws_after_loading(noise_fit, tmp_path):
    gpppl.save(noise_fit, tmp_path / "fit.nc")
    table = gpppl.predict(gpppl.load(tmp_path / "fit.nc"), X[ROWS], ci_prob=0.8)
    f = noise_fit.posterior["f"].values[..., ROWS]
    sigma = np.exp(noise_fit.posterior["log_sigma"].values[..., ROWS])
    assert table["sigma_mean"].iloc[2] > 2 * table["sigma_mean"].iloc[0]
    assert_mean(sigma, table["sigma_mean"].to_numpy(), 0.02 * sigma.std(axis=(0, 1)))
    assert_mean(f, table["f_mean"].to_numpy(), 0.02 * f.std(axis=(0, 1)))
    y = np.random.default_rng(1).normal(f, sigma)
    assert_mean(y > table["y_upper"].to_numpy(), 0.1, 0.007)
    draws = gpppl.draw(noise_fit, [2.5, 9.0], draws=150, random_seed=0).predictions
    assert_mean(((draws["y"] - draws["f"]) / np.exp(draws["log_sigma"])) ** 2, 1.0)


@pytest.mark.parametrize(
    ("name", "build_model"),
    [
        ("f_1", lambda: gpppl.classification(X, LABELS, 4 * KERNEL)),
        ("log_sigma", lambda: gpppl.regression(X, Y, 1 * KERNEL, sigma=0.4 * KERNEL)),
    ],
)
def test_verify_fails_only_after_second_function_is_shifted(name, build_model):
    idata = sample_model(build_model(), 700, chains=2)
    assert gpppl.verify(idata).status == "pass"
    shifted = idata.copy(deep=True)
    values = shifted["posterior"][name]
    shifted["posterior"][name] = values + 0.25 * values.std(("chain", "draw"))
    verdict = gpppl.verify(shifted)
    assert verdict.status == "fail"
    assert f"mean of {name}[" in " ".join(verdict.problems)


def compute_approximate_evidence(model):
    latent_model = analyze_model(model)
    return latent_model.build_target().compute_log_density(latent_model.hyper.start[None] + 0.3)[0]


@pytest.fixture(scope="module")
def original_evidence():
    return compute_approximate_evidence(gpppl.classification(X, LABELS))


@settings(max_examples=2, deadline=None)
@given(names=st.permutations(["a", "b", "c"]))
def test_relabeling_classes_changes_no_density(original_evidence, names):
    relabeled = pd.Series(LABELS).map(dict(zip(["low", "mid", "top"], names, strict=True)))
    actual = compute_approximate_evidence(gpppl.classification(X, relabeled))
    assert actual == pytest.approx(original_evidence, abs=1e-6)


def test_units_change_noise_model_density_only_by_jacobian():
    expected = compute_approximate_evidence(gpppl.regression(X, Y, sigma=gpppl.Matern32()))
    model = gpppl.regression(50 * X + 7, 1000 * Y - 3, sigma=gpppl.Matern32())
    actual = compute_approximate_evidence(model) + len(Y) * np.log(1000)
    assert actual == pytest.approx(expected, abs=0.01)


def test_noise_kernel_takes_custom_priors():
    priors = {"log_sigma_ls": pm.InverseGamma.dist(5, 20)}
    model = gpppl.regression(X, Y, sigma=gpppl.Matern32(), priors=priors)
    assert model["log_sigma_ls"].owner.op.name == "invgamma"
    assert model["ls"].owner.op.name == "lognormal"


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: gpppl.classification(X, LABELS, positive="low"), "positive is for two labels"),
        (lambda: gpppl.classification(X, LABELS, likelihood="probit"), "two labels, but has 3"),
        (lambda: gpppl.classification(np.arange(40), np.arange(40)), "40 labels.*limit is 30"),
        (lambda: gpppl.regression(X, X // 1, likelihood="poisson", sigma=KERNEL), "has no sigma"),
    ],
)
def test_invalid_arguments_are_refused(build_model, message):
    with pytest.raises(ValueError, match=message):
        build_model()


def test_one_class_function_must_be_named(class_fit):
    fit = read_posterior(class_fit)
    with pytest.raises(ValueError, match="Choose one of the model's GPs"):
        gpppl.draw_functions(fit, 2)
    assert gpppl.draw_functions(fit, 2, gp="f_2")([1.0]).shape == (2, 1)
