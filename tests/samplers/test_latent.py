"""Likelihoods that are not Gaussian."""

import json
import logging

import numpy as np
import pymc as pm
import pytest
from conftest import assert_mean, get_shared_path, read_shared_table, sample_model
from scipy import stats
from scipy.special import expit, ndtr

import gpppl as gp
from gpppl.analysis.analyze import analyze_model
from gpppl.samplers import ep
from gpppl.utils.threads import limit_blas_threads

POINTS = np.array([0.0, 0.8, 0.8])
EXPOSURE = np.array([1.0, 4.0, 0.5])
LIKELIHOODS = {
    "logit": (
        [1, 0, 1],
        lambda f, y: pm.Bernoulli("y", logit_p=f, observed=y),
        lambda f, y: stats.bernoulli.pmf(y, expit(f)),
    ),
    "sigmoid": (
        [0, 1, 1],
        lambda f, y: pm.Bernoulli("y", p=pm.math.sigmoid(f), observed=y),
        lambda f, y: stats.bernoulli.pmf(y, expit(f)),
    ),
    "probit": (
        [1, 0, 0],
        lambda f, y: pm.Bernoulli("y", p=pm.math.invprobit(f), observed=y),
        lambda f, y: stats.bernoulli.pmf(y, ndtr(f)),
    ),
    "binomial": (
        [7, 2, 0],
        lambda f, y: pm.Binomial("y", [7, 9, 2], logit_p=f, observed=y),
        lambda f, y: stats.binom.pmf(y, [7, 9, 2], expit(f)),
    ),
    "poisson": (
        [0, 30, 2],
        lambda f, y: pm.Poisson("y", EXPOSURE * pm.math.exp(f), observed=y),
        lambda f, y: stats.poisson.pmf(y, EXPOSURE * np.exp(f)),
    ),
    "negative binomial": (
        [0, 9, 4],
        lambda f, y: pm.NegativeBinomial("y", mu=pm.math.exp(f), alpha=3, observed=y),
        lambda f, y: stats.nbinom.pmf(y, 3, 3 / (3 + np.exp(f))),
    ),
    "student": (
        [3.0, -1, 0],
        lambda f, y: pm.StudentT("y", nu=3, mu=f, sigma=0.7, observed=y),
        lambda f, y: stats.t.pdf(y, 3, f, 0.7),
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_sample_matches_quadrature_with_sampled_amplitude(name):
    y, observe, likelihood = LIKELIHOODS[name]
    with pm.Model():
        observe(gp.GP("f", POINTS, pm.LogNormal("eta", 0.3, 0.4) ** 2 * gp.ExpQuad(ls=1)), y)
        idata = sample_model(draws=600)
        evidence = gp.evidence(idata)
    axis = np.linspace(-12, 12, 241)
    log_eta = np.linspace(-1.5, 2.3, 39)
    f = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    K = gp.ExpQuad(ls=1)(POINTS[:2])
    prior = [
        stats.multivariate_normal(cov=np.exp(2 * e) * K).pdf(f) * stats.norm.pdf(e, 0.3, 0.4)
        for e in log_eta
    ]
    mass = np.array(prior) * likelihood(f[:, [0, 1, 1]], y).prod(axis=1) * 0.1**3
    assert evidence.log_evidence == pytest.approx(np.log(mass.sum()), abs=4 * evidence.mcse + 0.005)
    mass /= mass.sum()
    for power in (1, 2):
        assert_mean(idata.posterior["f"][..., :2] ** power, mass.sum(axis=0) @ f**power)
        assert_mean(np.log(idata.posterior["eta"]) ** power, mass.sum(axis=1) @ log_eta**power)


def test_sample_matches_quadrature_on_three_points():
    points = [0, 0.5, 2]
    y = np.array([1, 1, 0])
    kernel = 16 * gp.Matern32(ls=1)
    with pm.Model():
        pm.Bernoulli("y", logit_p=gp.GP("f", points, kernel), observed=y)
        draws = sample_model().posterior["f"]
    f = np.stack(np.meshgrid(*[np.linspace(-18, 18, 73)] * 3), axis=-1).reshape(-1, 3)
    mass = stats.multivariate_normal(cov=kernel(points)).pdf(f) * expit(f * (2 * y - 1)).prod(
        axis=1
    )
    for power in (1, 2, 3):
        assert_mean(draws**power, mass @ f**power / mass.sum())


def test_predict_integrates_class_probability():
    with pm.Model():
        pm.Bernoulli("y", logit_p=gp.GP("f", [0, 100], 25 * gp.ExpQuad(ls=1)), observed=[1, 0])
        idata = sample_model()
        row = gp.predict(idata, [0]).iloc[0]
        predictions = gp.draw(idata, [0], random_seed=0).predictions
    # About 2,000 effective draws; π has sd 0.23 and f has sd 3.3.
    assert row["p"] == pytest.approx(0.849710, abs=4 * 0.23 / 45)
    assert row["f_mean"] == pytest.approx(3.757243, abs=4 * 3.3 / 45)
    assert row["f_sd"] ** 2 == pytest.approx(10.883127, rel=4 * 1.7 / 45)
    assert row["p_lower"] < row["p"] < row["p_upper"]
    assert_mean(predictions["p"], 0.849710)
    assert_mean(predictions["y"], 0.849710)


def test_sample_matches_posteriordb_gp_pois_regr():
    data = read_shared_table("posteriordb_gp.csv")
    reference = json.loads(get_shared_path("posteriordb_gp_pois_regr_reference.json").read_text())[
        "parameters"
    ]
    with pm.Model():
        kernel = pm.HalfNormal("alpha", 2) ** 2 * gp.ExpQuad(ls=pm.Gamma("rho", 25, 4))
        pm.Poisson("k", pm.math.exp(gp.GP("f", data.x, kernel)), observed=data.k)
        posterior = sample_model().posterior
    for name, expected in reference.items():
        draws = posterior["f"][..., int(name[2:-1]) - 1] if "[" in name else posterior[name]
        assert_mean(draws, expected["mean"], expected["mcse_mean"])


@pytest.mark.parametrize(
    ("y", "positive"),
    [([-1, 1, 1], 1), ([1, 2, 2], 2), (["no", "Yes", "Yes"], "Yes"), ([False, True, True], True)],
)
def test_classification_accepts_any_two_labels(y, positive, caplog):
    with caplog.at_level(logging.INFO, "gpppl"):
        idata = sample_model(gp.classification([0, 1, 2], y, gp.ExpQuad(ls=1)), 5)
    assert f"positive class is {positive!r}" in caplog.text
    assert idata.posterior.attrs["positive_class"] == str(positive)
    assert list(idata.observed_data["y"].values) == [0, 1, 1]


def test_classification_rejects_nonbinary_values():
    with pytest.raises(ValueError, match="3 values with fractions"):
        gp.classification([0, 1, 2], [0.3, 0.9, 1])
    with pm.Model(), pytest.raises(ValueError, match="-1 in row 0"):
        pm.Bernoulli("y", logit_p=gp.GP("f", [0, 1], gp.ExpQuad(ls=1)), observed=[-1, 1])
        sample_model()


@pytest.mark.parametrize("kind", ["separable", "rare", "conflicting"])
def test_sample_converges_on_ill_conditioned_classes(kind):
    X = np.linspace(0, 1, 40)
    X, y = {
        "separable": (X, X > 0.5),
        "rare": (X, np.arange(40) == 11),
        "conflicting": (np.round(X, 1), np.arange(40) % 3 == 0),
    }[kind]
    assert (
        gp.verify(
            sample_model(gp.classification(X, y), 500, compute_convergence_checks=True)
        ).status
        == "pass"
    )


def test_sample_recovers_likelihood_parameters():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 6, 40)
    counts = rng.negative_binomial(2, 2 / (2 + np.exp(2 + np.sin(X))))
    idata = sample_model(gp.regression(X, counts, likelihood="negative_binomial"), 500)
    assert gp.verify(idata).status == "pass"
    assert (
        np.quantile(idata.posterior["dispersion"], 0.005)
        < 2
        < np.quantile(idata.posterior["dispersion"], 0.995)
    )


def test_sample_remains_exact_with_wrong_sites(monkeypatch):
    monkeypatch.setattr(
        ep, "_match_moments", lambda mean, variance, tilted: (0.05 + 0 * mean, 0.1 + 0 * mean)
    )
    with pm.Model():
        pm.Bernoulli("y", logit_p=gp.GP("f", [0, 100], 25 * gp.ExpQuad(ls=1)), observed=[1, 0])
        assert_mean(sample_model().posterior["f"], [3.757243, -3.757243])


def test_ep_handles_underflow_of_prior_variance():
    """At a lengthscale far above its domain's width, a Hilbert basis has f = 0 and p = 1/2."""
    X = np.random.default_rng(0).uniform(-1, 1, 200)
    with pm.Model() as model:
        basis = gp.Hilbert(gp.ExpQuad(ls=pm.LogNormal("ls")), X, 10)
        pm.Bernoulli("y", logit_p=gp.GP("f", X, 36 * basis), observed=X > 0)
    target = analyze_model(model).build_target()
    thetas = np.arange(0, 6, 0.7)[:, None]
    with limit_blas_threads():
        evidences = target.compute_log_density(thetas) - target.space.log_prior(thetas)
    np.testing.assert_allclose(evidences[-4:], 200 * np.log(0.5), atol=0.1)
