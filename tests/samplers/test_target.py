"""A target's densities are pure functions. Only a fitter accumulates state."""

from copy import copy

import numpy as np
import pymc as pm
import pytest

import gpppl as gp
from gpppl.analysis.analyze import analyze_model
from gpppl.utils.threads import limit_blas_threads

X = np.linspace(0, 5, 20)
DISTANT_THETAS = np.array([[2.0], [2.5], [-2.0]])


@pytest.fixture
def target():
    with pm.Model() as model:
        f = gp.GP("f", X, pm.LogNormal("eta", 0, 2) ** 2 * gp.ExpQuad(ls=1))
        pm.Bernoulli("y", logit_p=f, observed=np.sin(X) > 0)
    with limit_blas_threads():
        target = analyze_model(model).build_target()
        target.fit_site_approximation(np.zeros((1, 1)))
        yield target


def test_log_density_is_independent_of_earlier_calls(target):
    site_fit = target.site_fit
    expected = target.compute_log_density(DISTANT_THETAS)
    target.compute_log_density(DISTANT_THETAS + 0.3)
    target.approximate_posterior(target.build_conditional(DISTANT_THETAS[0]))
    np.testing.assert_array_equal(target.compute_log_density(DISTANT_THETAS), expected)
    assert target.site_fit is site_fit


def test_fitter_adds_anchors_without_modifying_target(target):
    fitter = target.create_fitter()
    fitter.compute_log_density(DISTANT_THETAS)
    assert len(fitter.build_site_fit().modes[0].anchors) > 1
    assert len(target.site_fit.modes[0].anchors) == 1


def test_copy_is_independent_of_original(target):
    site_fit = target.site_fit
    duplicate = copy(target)
    duplicate.fit_site_approximation(DISTANT_THETAS)
    conditional = duplicate.build_conditional(np.zeros(1))
    duplicate.warm_up_state(conditional, np.random.default_rng(0), 5)
    assert duplicate.adaptation.update_count == 5
    assert target.adaptation.update_count == 0
    assert target.site_fit is site_fit
