"""LOO, k-fold, leave-future-out and the evidence, against refits by quadrature."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from cases import load_table
from conftest import make_sine_data, sample_model
from scipy.special import expit, logsumexp
from scipy.stats import kstest, multivariate_normal, norm

import gpppl as gp
from gpppl.checks.compare import Assessment
from gpppl.posterior.fitted_model import FittedModel

X = np.sort(make_sine_data(14)[0])
Y = np.sin(X) + 0.3 * np.random.default_rng(1).normal(size=14)
GRID = np.linspace(-4, 4, 161)


def build_regression(y=Y):
    with pm.Model() as model:
        f = gp.GP("f", X, gp.ExpQuad(ls=pm.LogNormal("ls")))
        pm.Normal("y", f, 0.3, observed=y)
    return model


def compute_log_evidence(rows, y=Y):
    x, y = X[rows], y[rows]
    covariances = (np.exp(-0.5 * ((x[:, None] - x) / ls) ** 2) for ls in np.exp(GRID))
    log_likelihoods = [
        multivariate_normal(cov=K + 0.09 * np.eye(len(x))).logpdf(y) for K in covariances
    ]
    return logsumexp(log_likelihoods + norm.logpdf(GRID)) + np.log(GRID[1] - GRID[0])


def compute_exact_loo(y=Y):
    rows = np.arange(len(X))
    return np.array(
        [compute_log_evidence(rows, y) - compute_log_evidence(rows != i, y) for i in rows]
    )


@pytest.fixture(scope="module")
def fitted():
    return {"idata": sample_model(model := build_regression()), "model": model}


def test_loo_matches_refits(fitted):
    result = gp.loo(**fitted)
    np.testing.assert_allclose(result.elpd_i, compute_exact_loo(), atol=0.06)
    assert result.pareto_k.max() < 0.7


def test_loo_refines_outlying_row():
    y = Y + 3.0 * (np.arange(14) == 6)
    result = gp.loo(sample_model(model := build_regression(y)), model=model)
    np.testing.assert_allclose(result.elpd_i, compute_exact_loo(y), atol=0.15, rtol=0.02)
    assert not result.warning


def test_kfold_matches_loo_with_one_row_per_fold(fitted):
    np.testing.assert_allclose(gp.kfold(**fitted, k=14).elpd_i, compute_exact_loo(), atol=0.15)


@pytest.mark.parametrize("method", ["exact", "approx"])
def test_leave_future_out_sums_to_evidence_ratio(fitted, method):
    result = gp.leave_future_out(**fitted, min_observations=9, method=method)
    assert result.elpd == pytest.approx(
        compute_log_evidence(slice(14)) - compute_log_evidence(slice(9)), abs=0.3
    )


def test_evidence_reports_calibrated_mcse(fitted):
    results = [gp.evidence(**fitted, random_seed=seed) for seed in range(12)]
    z = np.array([(x.log_evidence - compute_log_evidence(slice(14))) / x.mcse for x in results])
    # The 0.1% and 99.9% points of χ² with 12 degrees of freedom.
    assert 2.2 < z @ z < 32.9


def test_classifier_scores_match_prior_importance_sampling():
    x = np.array([0, 0.5, 1, 1, 2, 2.5, 3, 4])
    y = np.array([0, 0, 1, 0, 1, 1, 1, 0])
    with pm.Model() as model:
        f = gp.GP("f", x, pm.LogNormal("eta", 1, 0.5) ** 2 * gp.Matern32(ls=1.5))
        pm.Bernoulli("y", logit_p=f, observed=y)
        idata = sample_model(draws=500)
    rng = np.random.default_rng(0)
    r = np.sqrt(3) * np.abs(x[:, None] - x) / 1.5
    prior = rng.multivariate_normal(0 * x, (1 + r) * np.exp(-r), 10**6)
    rows = expit((2 * y - 1) * prior * rng.lognormal(1, 0.5, (10**6, 1)))
    joint = rows.prod(axis=1)
    exact = np.log(joint.mean() / (joint[:, None] / rows).mean(axis=0))
    np.testing.assert_allclose(gp.loo(idata, model=model).elpd_i, exact, atol=0.1)
    np.testing.assert_allclose(gp.kfold(idata, 8, model=model).elpd_i, exact, atol=0.15)
    result = gp.evidence(idata, model=model)
    assert result.log_evidence == pytest.approx(np.log(joint.mean()), abs=4 * result.mcse + 0.02)


def test_loo_matches_published_value_on_ripley():
    result = gp.loo(sample_model(gp.classification(*load_table("ripley"), gp.ExpQuad()), draws=150))
    assert result.elpd / 250 == pytest.approx(-0.28, abs=0.02)
    assert result.pareto_k.max() <= 0.7


@pytest.mark.parametrize(("sigma", "is_uniform"), [(0.3, True), (0.9, False)])
def test_loo_pit_is_uniform_only_with_correct_sigma(sigma, is_uniform):
    pit = gp.loo_pit(sample_model(gp.regression(*make_sine_data(100), sigma=sigma), draws=100))
    assert (kstest(pit, "uniform").pvalue > 0.01) == is_uniform


def test_compare_ranks_gp_above_basis_without_support():
    rng = np.random.default_rng(0)
    x = np.linspace(-3, 8, 40)
    y = np.linalg.cholesky(gp.ExpQuad(ls=1)(x) + 0.01 * np.eye(40)) @ rng.normal(size=40)
    similar_kernel = gp.RatQuad(alpha=100)
    kernels = {"bumps": gp.Bumps([-2, -1, 0, 1, 2], 1), "gp": gp.ExpQuad(), "like": similar_kernel}
    fits = {name: sample_model(gp.regression(x, y, k), draws=400) for name, k in kernels.items()}
    table = gp.compare(fits)
    assert table.loc["bumps", "conclusion"] == "worse"
    assert set(table["conclusion"][:2]) == {"best", "too close to call"}
    expected = az.compare({name: gp.loo(x) for name, x in fits.items()}, round_to="none")
    for column in ("elpd", "elpd_diff", "dse", "weight"):
        np.testing.assert_allclose(table[column], expected.loc[table.index, column], atol=1e-3)
    with pytest.raises(ValueError, match="different data"):
        gp.compare({"gp": fits["gp"], "other": sample_model(gp.regression(x, 2 * y), draws=10)})


def test_assessment_builds_one_fitted_model(monkeypatch):
    idata = sample_model(gp.regression(X, Y, 1 * gp.ExpQuad(ls=1), sigma=0.3), draws=20)
    expected_elpd = gp.loo(idata).elpd
    assessment = Assessment(idata)
    monkeypatch.setattr(FittedModel, "__init__", None)
    assert assessment.loo.elpd == gp.loo(assessment.fit).elpd == expected_elpd
    assert assessment.evidence == gp.evidence(assessment.fit)
    assert assessment.verdict.table.equals(gp.verify(assessment.fit).table)
