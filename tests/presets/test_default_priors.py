"""Default priors cover what the data resolve, whatever the layout of the inputs."""

import numpy as np
import pytest
from conftest import sample_model
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import gpppl as gp
from gpppl.presets.specification import get_specification

RNG = np.random.default_rng(0)
LINE = RNG.uniform(0, 10, 60)
SINE = np.sin(LINE) + 0.2 * RNG.normal(size=60)


def get_priors(X, y=None, kernel=None, **options):
    y = np.sin(np.arange(len(X))) if y is None else y
    return get_specification(gp.regression(X, y, kernel, **options)).priors


def compute_z_score(priors, name, value):
    parameters = priors.variables[name].parameters
    return (np.log(value) - parameters["mu"]) / parameters["sigma"]


def replace_first(values, *replacements):
    return np.concatenate([replacements, values[len(replacements) :]])


@pytest.mark.parametrize("X", [LINE, np.linspace(0, 10, 60)], ids=["uniform", "grid"])
def test_lengthscale_prior_spans_spacing_to_twice_the_extent(X):
    extent = np.sqrt(12) * X.std()
    z_scores = compute_z_score(get_priors(X), "ls", [extent / 60, 2 * extent])
    np.testing.assert_allclose(z_scores, [-2, 2])


@pytest.mark.parametrize("far_values", [[99999], [1e15], [-999, 5e4, 99999], [-9999] * 5])
@pytest.mark.parametrize("column_count", [1, 2, 18])
def test_few_far_inputs_do_not_move_the_lengthscale_prior(far_values, column_count):
    X = np.random.default_rng(1).uniform(0, 10, (60, column_count))
    contaminated = X.copy()
    contaminated[:, 0] = replace_first(X[:, 0], *far_values)
    expected, actual = get_priors(X), get_priors(contaminated)
    for key, value in expected.variables["ls"].parameters.items():
        np.testing.assert_allclose(actual.variables["ls"].parameters[key], value, atol=0.2)


@pytest.mark.parametrize("far_count", [8, 30])
@pytest.mark.parametrize("column_count", [1, 2])
def test_lengthscale_prior_covers_both_scales_of_clusters(far_count, column_count):
    X = np.random.default_rng(1).uniform(0, 10, (60, column_count))
    X[:far_count, 0] += 1e6
    z_scores = compute_z_score(get_priors(X), "ls", np.array([[3.0], [1e6]]))[:, 0]
    assert np.abs(z_scores).max() < 2.2


@pytest.mark.parametrize(("count", "extent", "period"), [(60, 3650, 7), (40, 60, 0.57)])
def test_period_prior_covers_periods_below_the_spacing_of_irregular_times(count, extent, period):
    z_scores = []
    for seed in range(20):
        times = np.random.default_rng(seed).uniform(0, extent, count)
        priors = get_priors(times, kernel=gp.Periodic())
        z_scores.append(compute_z_score(priors, "period", [period, extent]))
    assert np.abs(np.median(z_scores, axis=0)).max() < 2.5
    assert np.abs(z_scores).max() < 3.3


@pytest.mark.parametrize(
    "nodes",
    [np.arange(8), np.arange(500), RNG.choice(1000, 100, replace=False), np.arange(90) // 3],
    ids=["short", "long", "sparse", "replicated"],
)
def test_period_prior_excludes_aliases_on_a_grid(nodes):
    priors = get_priors(2000 + 0.1 * nodes, kernel=gp.Periodic())
    assert stats.norm.cdf(compute_z_score(priors, "period", 0.2)) < 0.002
    assert abs(compute_z_score(priors, "period", 0.7)) < 2.3


def test_far_input_leaves_the_posterior_at_the_true_scales():
    """By quadrature over ls, eta and sigma, with the intercept integrated analytically."""
    X = replace_first(LINE, 99999)
    priors = get_priors(X, SINE)
    ls, eta, sigma = (
        np.geomspace(0.05, 1e6, 50),
        np.geomspace(0.02, 20, 20),
        np.geomspace(0.05, 2, 25),
    )
    intercept = priors.variables["intercept"].parameters
    log_posterior = np.empty((len(ls), len(eta), len(sigma)))
    for i, j in np.ndindex(len(ls), len(eta)):
        s = np.sqrt(5) * np.abs(X[:, None] - X) / ls[i]
        covariance = eta[j] ** 2 * (1 + s + s**2 / 3) * np.exp(-s) + intercept["sigma"] ** 2
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        sds = np.sqrt(eigenvalues + sigma[:, None] ** 2)
        log_posterior[i, j] = stats.norm.logpdf(
            (SINE - intercept["mu"]) @ eigenvectors, 0, sds
        ).sum(1)
    for name, grid in zip(("ls", "eta", "sigma"), np.ix_(ls, eta, sigma), strict=True):
        log_posterior -= compute_z_score(priors, name, grid) ** 2 / 2
    weights = np.exp(log_posterior - logsumexp(log_posterior))
    assert weights[(ls > 0.8) & (ls < 6)].sum() > 0.98
    assert weights.sum(axis=(0, 1)) @ sigma == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize("kernel", [gp.Linear(), gp.Polynomials(2)], ids=repr)
def test_far_input_does_not_move_fixed_centers_and_scales(kernel):
    expected, actual = (get_priors(X, SINE, kernel) for X in (LINE, replace_first(LINE, 99999)))
    np.testing.assert_allclose(actual.terms[0].parameters, expected.terms[0].parameters, rtol=0.05)
    expected_mu = expected.variables["eta"].parameters["mu"]
    assert actual.variables["eta"].parameters["mu"] == pytest.approx(expected_mu, abs=0.1)


def test_polynomial_with_a_far_input_fits_the_other_rows():
    y = 0.1 * (LINE - 5) ** 2 + SINE - np.sin(LINE)
    idata = sample_model(
        gp.regression(replace_first(LINE, 300), y, gp.Polynomials(3)), 50, chains=2
    )
    np.testing.assert_allclose(gp.predict(idata, [5, 10])["f_mean"], [0, 2.5], atol=0.35)


def test_polynomial_covariance_factorizes_with_extreme_input():
    idata = sample_model(
        gp.regression(replace_first(LINE, 99999), SINE, gp.Polynomials(4)), 50, chains=2
    )
    assert np.abs(gp.predict(idata, [5, 10])["f_mean"]).max() < 2


@pytest.mark.parametrize("outliers", [[1e6], [60, -80, 100], [1e4] * 12])
def test_student_t_scales_ignore_gross_outliers(outliers):
    priors = get_priors(LINE, replace_first(SINE, *outliers), likelihood="student_t")
    assert abs(compute_z_score(priors, "sigma", 0.2)) < 0.3
    assert abs(compute_z_score(priors, "eta", SINE.std())) < 0.3
    assert priors.variables["intercept"].parameters["mu"] == pytest.approx(SINE.mean(), abs=0.2)


def test_one_huge_known_sigma_does_not_move_the_amplitude_prior():
    priors = get_priors(LINE, SINE, sigma=replace_first(np.full(60, 0.2), 1e6))
    assert abs(compute_z_score(priors, "eta", SINE.std())) < 0.3


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    nodes=st.lists(st.integers(0, 30) | st.integers(-(10**5), 10**5), min_size=2, max_size=40),
    scale=st.sampled_from([1e-9, -0.1, 7.0, 1e12]),
    shift=st.floats(-1e4, 1e4),
)
def test_priors_are_equivariant(nodes, scale, shift):
    X = np.array([*nodes, 31.0, 33.0])
    y, kernel = np.sin(np.arange(len(X))), gp.Matern52() + gp.Periodic() + gp.Linear()
    order = np.random.default_rng(0).permutation(len(X))
    expected = get_priors(X, y, kernel).variables
    actual = get_priors((scale * (X + shift))[order], y[order], kernel).variables
    for name, prior in expected.items():
        offset = np.log(abs(scale)) * (name in ("matern52_ls", "periodic_period"))
        parameters = actual[name].parameters
        assert parameters["mu"] == pytest.approx(prior.parameters["mu"] + offset, abs=1e-6)
        assert parameters["sigma"] == pytest.approx(prior.parameters["sigma"], abs=1e-6)
