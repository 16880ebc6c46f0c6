"""The contract of `Likelihood`, for each implementation, with and without missing values."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import gpppl
from gpppl.analysis.analyze import analyze_model

X = np.linspace(0, 1, 5)
Y = np.array([0.0, 1.0, 3.0, 2.0, 1.0])
PREDICTOR = np.array([-0.5, 0.0, 1.0, 0.5, 2.0])
DRAW_COUNT = 1000


def observe_mixture(f, y):
    components = [pm.Normal.dist(f, 0.5), pm.Normal.dist(f + 2, 0.5)]
    pm.Mixture("y", [0.75, 0.25], components, observed=y)


# For each name: the model's likelihood, and the log density and mean given f.
CASES = {
    "normal": (
        lambda f, y: pm.Normal("y", f, 0.5, observed=y),
        stats.norm(PREDICTOR, 0.5).logpdf(Y),
        PREDICTOR,
    ),
    "poisson": (
        lambda f, y: pm.Poisson("y", pt.exp(f), observed=y),
        stats.poisson(np.exp(PREDICTOR)).logpmf(Y),
        np.exp(PREDICTOR),
    ),
    "mixture": (
        observe_mixture,
        np.log(stats.norm(PREDICTOR[:, None] + [0, 2], 0.5).pdf(Y[:, None]) @ [0.75, 0.25]),
        PREDICTOR + 0.5,
    ),
}


def assert_mean_close(draws, expected):
    standard_errors = np.std(draws, axis=0) / np.sqrt(len(draws))
    assert (np.abs(np.mean(draws, axis=0) - expected) < 4.5 * standard_errors).all()


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("missing_rows", [[], [0, 3]])
@pytest.mark.parametrize("name", CASES)
def test_likelihood_matches_reference_distribution(name, missing_rows):
    observe, log_densities, means = CASES[name]
    is_missing = np.isin(np.arange(len(Y)), missing_rows)
    with pm.Model() as model:
        observe(gpppl.GP("f", X, gpppl.Matern32(ls=0.5)), np.where(is_missing, np.nan, Y))
    likelihood = analyze_model(model).likelihood
    assert likelihood.is_gaussian == (name == "normal")
    assert not likelihood.is_integrated
    f = PREDICTOR[~is_missing]
    actual = likelihood.compute_row_log_densities([], f)
    np.testing.assert_allclose(actual, log_densities[~is_missing], rtol=1e-6)

    rng = np.random.default_rng(0)
    simulate = likelihood.build_simulator(rng)
    assert_mean_close([simulate(f) for _ in range(DRAW_COUNT)], means[~is_missing])
    if missing_rows:
        simulate = likelihood.build_simulator(rng, "missing")
        assert_mean_close([simulate(PREDICTOR) for _ in range(DRAW_COUNT)], means[is_missing])


def test_simulator_adds_noise_if_f_is_integrated():
    with pm.Model() as model:
        f = gpppl.GP("f", X, gpppl.Matern32(ls=0.5))
        pm.Normal("y", f, pm.HalfNormal("sigma"), observed=Y)
    likelihood = analyze_model(gpppl.marginalize(model)).likelihood
    assert likelihood.is_gaussian
    assert likelihood.is_integrated
    simulate = likelihood.build_simulator(np.random.default_rng(0))
    draws = np.array([simulate(PREDICTOR, 0.3) for _ in range(DRAW_COUNT)])
    assert_mean_close(draws, PREDICTOR)
    np.testing.assert_allclose(draws.std(axis=0), 0.3, rtol=0.1)
