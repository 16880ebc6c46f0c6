"""The checks of a costly model, which share the sampler's proposal and their factorizations."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pymc as pm
import pytest
import test_score_cases
from conftest import make_sine_data, sample_model
from test_comparison import Y, build_regression, compute_exact_loo, compute_log_evidence

import gpppl as gp
from gpppl.checks import heldout, loo_ratios
from gpppl.checks.compare import Assessment
from gpppl.checks.loo import LeaveOneOut
from gpppl.checks.loo_refits import refit_rows
from gpppl.checks.row_densities import RowDensities
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.result_cache import get_result_cache
from gpppl.samplers.proposal import build_mode_mixture
from gpppl.samplers.target import Target


@pytest.fixture(autouse=True)
def treat_models_as_costly(monkeypatch):
    monkeypatch.setattr("gpppl.posterior.sampler_fit._MAX_CHEAP_PARAMETER_COUNT", 0)
    monkeypatch.setattr("gpppl.posterior.fitted_model._MAX_TESTED_DRAWS", 600)


def test_assessment_factorizes_each_point_once(monkeypatch):
    assessment = Assessment(sample_model(model := build_regression(), 300), model)
    monkeypatch.setattr("gpppl.checks.verify.fit_proposal", None)
    assert assessment.verdict.status == "pass"
    monkeypatch.setattr(Target, "factorize_state", None)
    evidence = assessment.evidence
    assert abs(evidence.log_evidence - compute_log_evidence(np.arange(14))) < 4 * evidence.mcse
    np.testing.assert_allclose(assessment.loo.elpd_i, compute_exact_loo(), atol=0.08)
    assert assessment.loo_pit.shape == (14,)


def test_results_do_not_depend_on_core_count(monkeypatch):
    monkeypatch.setattr(FittedModel, "uses_threads", True)
    monkeypatch.setattr("gpppl.posterior.fitted_model._MAX_TESTED_DRAWS", 60)
    x, y = make_sine_data(12)
    with pm.Model() as model:
        f = gp.GP("f", x, gp.ExpQuad(ls=pm.LogNormal("ls")))
        pm.Bernoulli("y", logit_p=f, observed=y > 0)
    idata = sample_model(model, 30)
    results = []
    for core_count in (1, 3):
        monkeypatch.setattr("gpppl.utils.threads.count_usable_cores", core_count.__int__)
        assessment = Assessment(idata, model)
        results.append((assessment.verdict.table.to_json(), assessment.loo.elpd))
    assert results[0] == results[1]


def test_pooled_refit_matches_quadrature():
    y = Y + 3.0 * (np.arange(14) == 6)
    result = gp.loo(sample_model(model := build_regression(y), 300), model=model)
    assert result.pareto_k[6] == 0
    np.testing.assert_allclose(result.elpd_i, compute_exact_loo(y), atol=0.2)
    assert not result.warning


def test_pooled_refit_of_counts_rejects_row_where_ep_is_inaccurate(monkeypatch):
    def select_rows(estimator, min_gaussian_k):
        return np.flatnonzero([True, False, True] & ~estimator._is_refitted)

    monkeypatch.setattr(LeaveOneOut, "_select_refitted_rows", select_rows)
    monkeypatch.setattr("gpppl.checks.loo.refit_rows", refit := Mock(wraps=refit_rows))
    test_score_cases.test_loo_matches_quadrature_with_influential_count(20)
    assert refit.call_args.args[1].tolist() == [2]


def test_verify_finds_mode_that_sampler_missed():
    x, y = make_sine_data(12)
    with pm.Model() as model:
        location = pm.Normal("location", 0, 2)
        f = gp.GP("f", x, gp.ExpQuad(ls=1))
        pm.Normal("y", f + location**2, 0.3, observed=y + 6)
    idata = sample_model(model, 300)
    idata["posterior"]["location"] = abs(idata["posterior"]["location"])
    cache = get_result_cache(idata)
    proposal = cache.sampler_fit.proposal
    modes = [mode for mode in proposal.modes if mode.theta[0] > 0]
    proposal = replace(proposal, modes=modes, mixture=build_mode_mixture(modes), tilt=None)
    cache.sampler_fit = replace(cache.sampler_fit, proposal=proposal)
    verdict = gp.verify(idata, model=model)
    assert verdict.status == "fail"
    assert "of the posterior mass" in verdict.problems[0]


def test_verify_keeps_sampler_fit_of_classifier_with_basis(monkeypatch):
    x, y = make_sine_data(30)
    with pm.Model() as model:
        f = gp.GP("f", x, gp.Hilbert(gp.ExpQuad(ls=pm.LogNormal("ls", 0, 0.3)), x, 10))
        pm.Bernoulli("y", logit_p=f, observed=y > 0)
    idata = sample_model(model, 300)
    monkeypatch.setattr("gpppl.checks.verify.fit_proposal", None)
    assert gp.verify(idata, model=model).status == "pass"


def test_sampler_fit_is_ignored_for_another_posterior():
    idata = sample_model(model := build_regression(), 10)
    assert FittedModel(idata, model).find_sampler_fit()
    with pm.Model() as other_model:
        f = gp.GP("f", FittedModel(idata, model).inputs, gp.Matern12(ls=pm.LogNormal("ls")))
        pm.Normal("y", f, 0.3, observed=Y)
    assert FittedModel(idata, other_model).find_sampler_fit() is None


def test_screening_agrees_with_all_draws_on_compressed_rows(monkeypatch):
    x, y = make_sine_data(150)
    x = x.round(1)
    y[7] += 3
    kernel = gp.Hilbert(gp.ExpQuad(), x, 12)
    fit = FittedModel(sample_model(gp.regression(x, y, kernel), 200))
    assert fit.build_target(fastest=True).solver is not fit.latent_model.solver
    rows = np.array([3, 7])
    state = fit.restore_state(fit.build_target(), 0, np.random.default_rng(0))
    log_densities, log_predictive = RowDensities(fit, rows).evaluate_points(fit.thetas[:1])
    assert log_densities[0] == pytest.approx(state.log_density)
    expected = heldout.compute_gaussian_terms(fit, state).log_predictive[rows]
    np.testing.assert_allclose(log_predictive[0], expected)

    complete = gp.loo(fit)
    monkeypatch.setattr(loo_ratios, "_SCREENING_VALUES", 1)
    np.testing.assert_allclose(gp.loo(fit).elpd_i, complete.elpd_i, atol=0.2)
