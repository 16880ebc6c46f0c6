"""Likelihoods that are not log-concave: the modes of f, and Student-t noise."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from conftest import assert_mean, sample_model
from scipy import stats
from scipy.special import softmax

import gpppl as gp
from gpppl.samplers import latent_search

GRID = np.linspace(-5, 5, 5001)


def build_split_model(y):
    with pm.Model() as model:
        f = gp.GP("f", np.zeros(len(y)), 4 * gp.Matern52(ls=1.5))
        pm.StudentT("y", nu=4, mu=f, sigma=0.1, observed=y)
    return model


def compute_split_log_density(y):
    return stats.norm.logpdf(GRID, 0, 2) + stats.t.logpdf(y, 4, GRID[:, None], 0.1).sum(axis=1)


def draw_split_result(mass):
    f = np.random.default_rng(0).choice(GRID, (4, 250, 1), p=mass).repeat(10, axis=-1)
    return xr.DataTree.from_dict({"posterior": xr.Dataset({"f": (("chain", "draw", "row"), f)})})


@pytest.mark.parametrize("low", [-2.0, -3.5])
def test_sample_matches_quadrature_with_two_modes_of_f(low):
    y = np.repeat([2.0, low], 5)
    log_density = compute_split_log_density(y)
    mass = softmax(log_density)
    with build_split_model(y):
        idata = sample_model(draws=400, compute_convergence_checks=True)
        prediction = gp.predict(idata, [0.0]).iloc[0]
        evidence = gp.evidence(idata)
        assert gp.verify(idata).status == "pass"
    f = idata.posterior["f"][..., 0]
    for power in (1, 2):
        assert_mean(f**power, mass @ GRID**power)
    # About 800 effective draws of a value whose sd is at most 2.7.
    assert prediction["f_mean"] == pytest.approx(mass @ GRID, abs=4 * 2.7 / 28)
    assert prediction["f_sd"] == pytest.approx(float(f.std()), rel=0.1)
    expected = np.log(np.trapezoid(np.exp(log_density), GRID))
    assert evidence.log_evidence == pytest.approx(expected, abs=4 * evidence.mcse + 0.005)


def test_verify_finds_mode_of_f_without_shared_starts(monkeypatch):
    monkeypatch.setattr(latent_search, "generate_site_starts", lambda *arguments: ())
    monkeypatch.setattr(latent_search, "generate_joint_starts", lambda *arguments: [np.ones(1)])
    y = np.repeat([2.0, -2.0], 5)
    mass = softmax(np.where(GRID > 0, compute_split_log_density(y), -np.inf))
    verdict = gp.verify(draw_split_result(mass), model=build_split_model(y))
    assert verdict.status == "fail"
    assert "latent value of -1.99 in row 0 has about 50%" in verdict.problems[0]


def test_verify_fails_draws_in_negligible_mode_of_f():
    y = np.repeat([2.0, -2.0], [4, 6])
    mass = softmax(np.where(GRID > 0, compute_split_log_density(y), -np.inf))
    verdict = gp.verify(draw_split_result(mass), model=build_split_model(y))
    assert verdict.status == "fail"
    assert "has about 100%" in verdict.problems[0]


def test_sample_mixes_between_sign_symmetric_modes():
    """All of f changes sign at once, so no move of one site connects the modes."""
    x = np.linspace(0, 3, 12)
    y = (2 + np.sin(x)) ** 2 + np.random.default_rng(0).normal(0, 0.2, 12)
    with pm.Model():
        f = gp.GP("f", x, pm.LogNormal("eta", 0.7, 0.3) ** 2 * gp.Matern52(ls=3))
        pm.Normal("y", f**2, 0.2, observed=y)
        posterior = sample_model(draws=300).posterior
    assert_mean(posterior["f"][..., 0] > 0, 0.5)


def test_sample_warns_when_f_has_too_many_modes():
    with pm.Model():
        f = gp.GP("f", np.repeat(100.0 * np.arange(6), 6), 4 * gp.Matern52(ls=1))
        pm.StudentT("y", nu=4, mu=f, sigma=0.1, observed=np.tile([2.0, -2.0], 18))
        with pytest.warns(gp.ConvergenceWarning, match="f has several modes"):
            idata = sample_model(draws=100)
        assert gp.verify(idata).status != "pass"


def test_student_sweeps_match_quadrature():
    """The amplitude, the noise's scale and its degrees of freedom are all sampled."""
    y = np.array([0.9, 1.1, 1.3, 0.7, 1.0, 6.0])
    with pm.Model():
        f = gp.GP("f", np.zeros(6), pm.LogNormal("eta", 0, 0.7) ** 2 * gp.ExpQuad(ls=1))
        nu = pm.LogNormal("nu", 1, 0.7)
        sigma = pm.LogNormal("sigma", -1, 0.7)
        pm.StudentT("y", nu=nu, mu=f, sigma=sigma, observed=y)
        posterior = sample_model(draws=400).posterior
    standard = np.linspace(-5, 5, 31)
    f, log_eta, log_nu, log_sigma = np.meshgrid(
        np.linspace(-3, 5, 321),
        0.7 * standard,
        1 + 0.7 * standard,
        0.7 * standard - 1,
        indexing="ij",
        sparse=True,
    )
    log_density = stats.norm.logpdf(f, 0, np.exp(log_eta)) + sum(
        stats.t.logpdf(value, np.exp(log_nu), f, np.exp(log_sigma)) for value in y
    )
    mass = softmax(log_density - (log_eta**2 + (log_nu - 1) ** 2 + (log_sigma + 1) ** 2) / 0.98)
    pairs = [(posterior["f"][..., 0], f)] + [
        (np.log(posterior[name]), values)
        for name, values in {"eta": log_eta, "nu": log_nu, "sigma": log_sigma}.items()
    ]
    for draws, values in pairs:
        for power in (1, 2):
            assert_mean(draws**power, np.sum(mass * values**power))


def test_student_fit_ignores_gross_outliers_without_thinning():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 40)
    y = np.sin(x) + rng.normal(0, 0.1, 40) + np.pad([6, -8, 10], (0, 37))
    idata = sample_model(gp.regression(x, y, likelihood="student_t"), 250)
    assert idata.posterior.attrs["steps_per_draw"] <= 2
    assert np.abs(idata.posterior["f"].mean(("chain", "draw")) - np.sin(x)).max() < 0.35
