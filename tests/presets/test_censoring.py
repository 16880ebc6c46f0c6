"""The log probabilities of censored rows, near the mode and where they underflow."""

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import logsumexp

import gpppl
from gpppl.analysis.builder import build_latent_model

DISTRIBUTIONS = {
    "normal": ({"sigma": 0.01}, lambda f: stats.norm(f, 0.01), [5.0, 19.99, 20.01, 40.0]),
    "student_t": (
        {"sigma": 0.01, "nu": 300.0},
        lambda f: stats.t(300, f, 0.01),
        [5.0, 19.99, 20.0, 20.01, 40.0],
    ),
    "gamma": ({"shape": 200.0}, lambda f: stats.gamma(200, scale=np.exp(f) / 200), [-1, 3, 10]),
    "weibull": ({"shape": 3.0}, lambda f: stats.weibull_min(3, scale=np.exp(f)), [0, 3, 20]),
    "poisson": ({}, lambda f: stats.poisson(np.exp(f)), [-40, 3, 7]),
    "negative_binomial": (
        {"dispersion": 80.0},
        lambda f: stats.nbinom(80, 80 / (80 + np.exp(f))),
        [-10, 3, 15],
    ),
}
LIMIT = 20


def integrate_log_tail(distribution, side):
    """Sum or integrate the density in log space, which involves no CDF."""
    if hasattr(distribution, "pmf"):
        if side > 0 and distribution.mean() > 2 * LIMIT:
            return np.log1p(-distribution.pmf(np.arange(LIMIT)).sum())
        return logsumexp(distribution.logpmf(LIMIT + side * np.arange(500)))
    offsets = np.append(0, np.geomspace(1e-9, 1e11, 200_000))
    log_density = distribution.logpdf(LIMIT + side * offsets)
    if log_density[0] < log_density.max() - 50:
        return np.log1p(-np.exp(integrate_log_tail(distribution, -side)))
    peak = log_density.max()
    return peak + np.log(integrate.trapezoid(np.exp(log_density - peak), offsets))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_censored_rows_have_accurate_log_probabilities_and_gradients(name):
    parameters, build_distribution, predictors = DISTRIBUTIONS[name]
    model = gpppl.regression(
        [0, 1, 2],
        [LIMIT, LIMIT, 1],
        1 * gpppl.ExpQuad(ls=1),
        mean=0,
        likelihood=name,
        censored=["left", "right", "none"],
    )
    latent_model = build_latent_model(model)
    values = [np.array([parameters[x]]) for x in latent_model.hyper.names]
    (likelihood,) = latent_model.likelihood.bind_site_likelihoods(1, values)
    f = np.array(predictors, dtype=float)[:, None] + np.zeros(3)
    actual = likelihood.compute_row_log_densities(f)
    with np.errstate(over="ignore"):
        expected = [
            [integrate_log_tail(build_distribution(x), s) for s in (-1, 1)] for x in f[:, 0]
        ]
    assert actual[:, :2].min() < -750
    np.testing.assert_allclose(actual[:, :2], expected, rtol=1e-5, atol=1e-3)
    step = 1e-6
    above, below = (likelihood.compute_row_log_densities(f + x) for x in (step, -step))
    np.testing.assert_allclose(
        likelihood.compute_gradient(f), (above - below) / (2 * step), rtol=1e-4, atol=1e-4
    )
