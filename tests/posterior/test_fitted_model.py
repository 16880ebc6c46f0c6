"""What `FittedModel` and the result cache share between calls, and when they are released."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from conftest import make_sine_data, sample_model

import gpppl as gp
from gpppl.posterior.model_check import read_fit, read_posterior
from gpppl.posterior.result_cache import get_result_cache

X, Y = make_sine_data(12)


@pytest.fixture(scope="module")
def sampled():
    return sample_model(gp.regression(X, Y), draws=20, chains=2)


@pytest.fixture
def idata(sampled):
    return sampled.copy(deep=True)


def test_public_functions_accept_fitted_model(idata):
    fitted = read_fit(idata, None, "test")
    assert read_posterior(fitted) is fitted
    pd.testing.assert_frame_equal(gp.predict(fitted, X), gp.predict(idata, X))
    assert gp.draw(fitted, X, random_seed=0).identical(gp.draw(idata, X, random_seed=0))
    assert gp.draw_functions(fitted, 3)(X).shape == (3, 12)


def test_result_builds_model_once_until_definition_changes(idata):
    first = read_posterior(idata)
    assert read_posterior(idata).latent_model is first.latent_model
    idata["definition"]["X"].values[0] += 1
    assert read_posterior(idata).model is not first.model


def test_cache_is_released_with_result(sampled):
    idata = sampled.copy()
    gp.predict(idata, X)
    reference = weakref.ref(get_result_cache(idata))
    del idata
    gc.collect()
    assert reference() is None


def test_pickled_result_omits_cache(idata):
    expected = gp.predict(idata, X)
    content = pickle.dumps(idata)
    assert b"result_cache" not in content
    pd.testing.assert_frame_equal(gp.predict(pickle.loads(content), X), expected)


def test_target_is_fitted_once_and_copied(monkeypatch):
    fitted = read_posterior(sample_model(gp.classification(X, Y > 0), draws=20, chains=2))
    first = fitted.build_target()
    monkeypatch.setattr(type(first), "fit_site_approximation", None)
    expected = first.compute_log_density(fitted.thetas[:2])
    second = fitted.build_target()
    assert second is not first
    np.testing.assert_array_equal(second.compute_log_density(fitted.thetas[:2]), expected)
