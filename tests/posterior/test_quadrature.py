"""Predictions from a few weighted draws of θ, against those from all the representatives."""

from copy import copy

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import make_sine_data, sample_model
from scipy.stats import norm

import gpppl as gp
from gpppl.posterior import components, quadrature
from gpppl.posterior.normal_mixture import NormalMixture
from gpppl.posterior.result_cache import get_result_cache

X, Y = make_sine_data(60)
NEW = np.linspace(-0.5, 10.5, 45)


def get_component_count(idata):
    return len(get_result_cache(idata).weighted_draws[1][0])


@pytest.mark.parametrize(
    ("kernel", "terms", "far_inputs"),
    [
        (None, [None, "matern52"], [-40.0, -3.0, 14.0, 1e3]),
        (gp.Hilbert(gp.ExpQuad(), X, 20) + gp.Linear(), [None, "linear"], []),
    ],
    ids=["dense", "basis with a domain"],
)
def test_weighted_draws_predict_as_all_representatives_do(monkeypatch, kernel, terms, far_inputs):
    idata = sample_model(gp.regression(X, Y, kernel), draws=250)
    inputs = np.append(NEW, far_inputs)
    tables = [gp.predict(idata, inputs, term=term, ci_prob=0.95) for term in terms]
    assert get_component_count(idata) < components.REPRESENTATIVE_COUNT / 2
    alone = gp.predict(copy(idata), inputs[[7]], ci_prob=0.95)
    pd.testing.assert_series_equal(alone.iloc[0], tables[0].iloc[7], check_names=False)

    monkeypatch.setattr(components, "_MIN_REDUCED_DRAWS", np.inf)
    for term, table in zip(terms, tables, strict=True):
        expected = gp.predict(idata, inputs, term=term, ci_prob=0.95)
        sds = expected[[f"{column[0]}_sd" for column in expected]].to_numpy()
        # The tolerance holds to first order, at the probes. These inputs are others.
        assert np.abs((table - expected) / sds).max(axis=None) < 2 * quadrature.TOLERANCE


def test_random_mean_function_keeps_all_representatives():
    with pm.Model():
        power = pm.Uniform("power", 0.5, 1.5)
        f = gp.GP("f", X, gp.Matern52(ls=2.0), mean=lambda x: 0.1 * x[:, 0] ** power)
        pm.Normal("y", f, 0.3, observed=Y)
        idata = sample_model(draws=250)
        gp.predict(idata, [100.0])
    assert get_component_count(idata) == components.REPRESENTATIVE_COUNT


def test_weighted_mixture_has_the_stated_quantiles():
    means = np.array([[0.0], [3.0], [-1.0]])
    sds = np.array([[1.0], [0.2], [4.0]])
    weights = np.array([0.6, 0.3, 0.1])
    mixture = NormalMixture(means, sds**2, weights)
    assert mixture.mean == pytest.approx(0.8)
    assert mixture.sd**2 == pytest.approx(weights @ (means**2 + sds**2) - 0.64)
    levels = weights @ norm.cdf(np.hstack(mixture.compute_interval(0.05)), means, sds)
    np.testing.assert_allclose(levels, [0.05, 0.95], atol=1e-3)


def test_identical_components_reduce_to_one():
    influences = quadrature.compute_influences(NormalMixture(np.ones((8, 3)), np.zeros((8, 3))))
    assert quadrature.is_mixture_converged(influences)
    assert quadrature.select_weighted_components(influences)[1] == pytest.approx([1.0])
