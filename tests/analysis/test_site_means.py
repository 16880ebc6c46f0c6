"""Rows that are merged once for all θ, against rows that are merged at each θ."""

import numpy as np
import pytest

import gpppl as gp
from gpppl.analysis import gaussian_likelihood
from gpppl.analysis.builder import build_latent_model


@pytest.mark.parametrize("decimals", [1, 9], ids=["repeated inputs", "distinct inputs"])
def test_site_means_give_the_same_log_density(monkeypatch, decimals):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 5, 80).round(decimals)
    model = gp.regression(t, np.sin(t) + rng.normal(2, 0.3, len(t)))
    latent_model = build_latent_model(model)
    thetas = latent_model.space.start + rng.normal(0, 0.5, (4, latent_model.space.size))
    expected = latent_model.build_target().compute_log_density(thetas)

    monkeypatch.setattr(gaussian_likelihood, "MIN_LONG_ROW_COUNT", 1)
    latent_model = build_latent_model(model)
    assert latent_model.likelihood._site_means
    np.testing.assert_allclose(latent_model.build_target().compute_log_density(thetas), expected)
