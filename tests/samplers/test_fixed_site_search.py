"""The shortcuts of costly latent models: the search under fixed sites, and the short quadrature."""

import numpy as np
import pymc as pm
from scipy.integrate import quad
from scipy.signal import argrelmax
from scipy.special import expit
from scipy.stats import norm

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.likelihoods.site_likelihood import SiteLikelihood, compute_tilted_moments
from gpppl.samplers.modes import find_modes
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.threads import limit_blas_threads


def test_search_finds_a_heavier_mode_far_from_the_first_sites():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 10, 230)
    y = rng.poisson(np.exp(2 + np.sin(x / 2) + 0.6 * np.sin(12 * x)))
    with pm.Model() as model:
        f = gpppl.GP("f", x, gpppl.ExpQuad(ls=pm.LogNormal("ls", 1.5, 0.7)), mean=2)
        pm.Poisson("y", pm.math.exp(f), observed=y)
    target = analyze_model(model).build_target()
    assert target.is_expensive
    grid = np.arange(-3, 2.6, 0.2)
    with limit_blas_threads():
        log_densities = target.compute_log_density(grid[:, None])
        best = find_modes(target, rng)[0]
    assert grid[argrelmax(log_densities)[0]].max() > 0 > grid[log_densities.argmax()]
    assert abs(best.theta[0] - grid[log_densities.argmax()]) < 0.2
    assert best.log_density > log_densities.max() - 0.1


def test_short_rule_matches_adaptive_quadrature_at_weak_sites():
    mean = np.linspace(-6, 3, 1200)
    variance = np.full(len(mean), 0.05)
    likelihood = SiteLikelihood(
        lambda f: [-np.logaddexp(0, -f)],
        lambda f: [expit(-f)],
        UniqueInputs(mean[:, None]),
        np.zeros(1),
        (),
    )
    tilted = compute_tilted_moments(likelihood, mean, variance, mean, np.sqrt(variance))
    assert len(tilted.nodes) < 10
    for site in (0, 700, 1199):
        cavity = norm(mean[site], np.sqrt(variance[site]))
        mass, first, second = (
            quad(
                lambda f, k=k, pdf=cavity.pdf: f**k * expit(f) * pdf(f), -10, 7, points=[mean[site]]
            )[0]
            for k in range(3)
        )
        assert np.isclose(tilted.log_mass[site], np.log(mass), atol=1e-6)
        assert np.isclose(tilted.mean[site], first / mass, atol=1e-5)
        assert np.isclose(tilted.variance[site], second / mass - (first / mass) ** 2, rtol=1e-4)
