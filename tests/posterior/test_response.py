"""The `mu` and `survival` columns of hand-written models, against closed forms."""

import numpy as np
import pymc as pm
import pytest
from conftest import sample_model
from scipy import stats
from test_prediction_cases import make_normal_result

import gpppl

F = stats.norm(0.6, 0.5)
F_NODES = F.ppf((np.arange(2000) + 0.5) / 2000)
CASES = {
    "zero-inflated": (
        lambda f: pm.ZeroInflatedPoisson("y", 0.7, pm.math.exp(f), observed=[1]),
        lambda f: 0.7 * np.exp(f),
        lambda f: 0.7 * stats.poisson.sf(2, np.exp(f)),
    ),
    "negative binomial": (
        lambda f: pm.NegativeBinomial("y", pm.math.exp(f), 3, observed=[1]),
        np.exp,
        lambda f: stats.nbinom.sf(2, 3, 3 / (3 + np.exp(f))),
    ),
    "censored Weibull": (
        lambda f: pm.Censored("y", pm.Weibull.dist(2, pm.math.exp(f)), None, 1, observed=[1.0]),
        lambda f: np.exp(f) * np.sqrt(np.pi) / 2,
        lambda f: np.exp(-((2.5 / np.exp(f)) ** 2)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_mu_and_survival_transform_the_distribution_of_f(name):
    observe, compute_mean, compute_survival = CASES[name]
    with pm.Model():
        observe(gpppl.GP("f", [0], gpppl.ExpQuad(ls=1)))
        idata = make_normal_result(F.mean(), F.std())
        row = gpppl.predict(idata, [0], survival_at=2.5, ci_prob=0.8).iloc[0]
    expected = {"mu_sd": compute_mean(F_NODES).std()}
    for function, mean, lower, upper in (
        (compute_mean, "mu_mean", "mu_lower", "mu_upper"),
        (compute_survival, "survival[2.5]", "survival_lower[2.5]", "survival_upper[2.5]"),
    ):
        expected[mean] = function(F_NODES).mean()
        expected[lower], expected[upper] = function(F.ppf([0.1, 0.9]))
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=0.01, abs=1e-4)


def test_mu_adds_further_terms_to_f_and_is_absent_without_them():
    X = np.arange(4.0)
    tables = []
    for has_offset in (True, False):
        with pm.Model() as model:
            f = gpppl.GP("f", X, gpppl.ExpQuad(ls=pm.LogNormal("ls", 0, 0.1)))
            pm.Normal("y", f + pm.Data("offset", X) if has_offset else f, 0.5, observed=np.sin(X))
        idata = sample_model(model, draws=10, chains=1, cores=1)
        tables.append(
            gpppl.predict(idata, [1.5], data={"offset": 10} if has_offset else {}, model=model)
        )
    shifted, plain = tables
    for statistic, shift in {"mean": 10, "sd": 0, "lower": 10, "upper": 10}.items():
        np.testing.assert_allclose(shifted[f"mu_{statistic}"], shifted[f"f_{statistic}"] + shift)
    assert "mu_mean" not in plain
