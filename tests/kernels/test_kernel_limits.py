"""Invalid kernels, extreme lengthscales, and the limits of bases and solvers."""

import numpy as np
import pymc as pm
import pytest
from conftest import sample_model
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm
from sklearn.preprocessing import PolynomialFeatures

import gpppl as gp
from gpppl.solvers.selection import choose_solver
from gpppl.utils.errors import SolverLimitError

ANGLES = np.radians([0, 90, 180, -90])
TARGET = np.array([1.0, -1, 1, -1])


def compute_arc_kernel(left, right, ls=2.0):
    arc = np.abs((left - right.T + np.pi) % (2 * np.pi) - np.pi)
    return np.exp(-(arc**2) / (2 * ls**2))


ARC_KERNEL = gp.Custom(compute_arc_kernel)


@pytest.mark.parametrize("sigma", [0, 0.1, 0.6, 100])
def test_condition_rejects_indefinite_kernel(sigma):
    with pytest.raises(ValueError, match=r"not positive semidefinite.* -0\.178"):
        gp.condition(ARC_KERNEL, ANGLES, TARGET, sigma=sigma)


def test_condition_rejects_nested_indefinite_kernel():
    for kernel in 1e-9 * (ARC_KERNEL + 1), gp.Inducing(ARC_KERNEL, ANGLES):
        with pytest.raises(ValueError, match="not positive semidefinite"):
            gp.condition(kernel, ANGLES, TARGET, sigma=0.6)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        gp.approximate(ARC_KERNEL, np.linspace(-3, 3, 50), tol=1e-3)


def test_posterior_rejects_kernel_indefinite_at_new_inputs():
    posterior = gp.condition(ARC_KERNEL, ANGLES[:3], TARGET[:3], sigma=0.01)
    for method in posterior.var, posterior.cov, posterior.draw:
        with pytest.raises(ValueError, match="not positive semidefinite"):
            method(ANGLES[3:])


def test_condition_rejects_asymmetric_kernel():
    kernel = gp.Custom(lambda a, b: np.exp(-np.abs(a - b.T) - 0.1 * (a > b.T)))
    with pytest.raises(ValueError, match="not symmetric"):
        gp.condition(kernel, ANGLES, TARGET, sigma=0.6)


def test_condition_accepts_singular_kernel_with_rounding_errors():
    X = np.linspace(0, 1, 200)
    kernel = gp.Custom(lambda a, b: np.exp(-((a - b.T) ** 2) / 2).astype("float32").astype(float))
    actual, expected = (gp.condition(k, X, X**2, sigma=0.1) for k in (kernel, gp.ExpQuad(ls=1)))
    assert_allclose(actual.mean(X), expected.mean(X), atol=1e-4)


@pytest.mark.parametrize(
    "add_likelihood",
    [
        lambda f: pm.Normal("y", f, 0.1, observed=TARGET),
        lambda f: pm.Normal("y", f, 0.6, observed=TARGET),
        lambda f: pm.Bernoulli("y", logit_p=f, observed=TARGET > 0),
    ],
    ids=["low noise", "high noise", "bernoulli"],
)
def test_sample_rejects_indefinite_kernel(add_likelihood):
    with pm.Model() as model:
        kernel = gp.Custom(compute_arc_kernel, ls=pm.Uniform("ls", 1.9, 2.1))
        add_likelihood(gp.GP("f", ANGLES, kernel))
    with pytest.raises(ValueError, match="not positive semidefinite"):
        sample_model(model, draws=20, chains=1)


@pytest.mark.parametrize("kernel_type", [gp.ExpQuad, gp.Matern12, gp.Matern52])
def test_kernel_handles_extreme_lengthscales(kernel_type):
    expected = kernel_type(ls=1)([0, 3])
    assert_allclose(kernel_type(ls=[1e200, 1])([[0, 0], [0, 3]]), expected)
    assert_allclose(kernel_type(ls=[1, 1e200])([[0, 0], [3, 7]]), expected)
    assert_allclose(kernel_type(ls=[1e-200, 1])([[0, 0], [0, 3]]), expected)
    assert_allclose(kernel_type(ls=1e-200)([0, 3]), np.eye(2))
    for scale in 1e-200, 1e200:
        assert_allclose(kernel_type(ls=scale)([0, 3 * scale]), expected)


def test_kernel_matches_closed_form_at_extreme_lengthscales():
    points = [[0, 0], [0, 3]]
    assert gp.ExpQuad(ls=[1e200, 1])(points)[0, 1] == pytest.approx(np.exp(-4.5))
    assert_allclose(gp.Bumps([[5, 0]], [1e200, 3]).features(points), [[1], [np.exp(-1)]])
    assert_allclose(gp.Periodic(period=2, ls=1e-200)([0, 1]), np.eye(2))


def test_kernel_preserves_distances_with_outlying_first_row():
    matrix = gp.ExpQuad(ls=[1, 2])([[1e18, 0], [0, 0], [3, 0]])
    assert matrix[1, 2] == pytest.approx(np.exp(-4.5))


@pytest.mark.parametrize(
    "create_basis",
    [
        gp.Polynomials,
        gp.Fourier,
        gp.scaled_bumps,
        lambda size: gp.Harmonics(gp.Periodic(period=1, ls=1), size),
        lambda size: gp.Polynomials(30, c=0, ls=1)(np.ones((2, 30))),
    ],
)
def test_basis_reports_limit_when_oversized(create_basis):
    with pytest.raises(ValueError, match="limit of 100,000"):
        create_basis(10**9)


def test_polynomials_match_scikit_learn():
    X = np.random.default_rng(0).normal(size=(5, 3))
    assert_allclose(
        gp.Polynomials(4, c=0, ls=1).features(X), PolynomialFeatures(4).fit_transform(X)
    )


def compute_periodic_evidence(kernel, phases, values, noise_variance):
    """The closed form for values with a row per period and a column per phase."""
    period_count = len(values)
    means = values.mean(axis=0)
    covariance = kernel(phases) + noise_variance / period_count * np.eye(len(phases))
    mean_sd = np.sqrt(noise_variance / period_count)
    residual_term = norm.logpdf(values - means, scale=np.sqrt(noise_variance)).sum()
    residual_term -= len(phases) * norm.logpdf(0, scale=mean_sd)
    return multivariate_normal(cov=covariance).logpdf(means) + residual_term


@pytest.mark.parametrize("period_count", [41, 61], ids=["dense", "state space"])
def test_evidence_is_exact_at_short_periodic_lengthscale(period_count):
    rng = np.random.default_rng(0)
    phases = np.sort(rng.uniform(size=100))
    values = rng.normal(size=(period_count, 100))
    points = (np.arange(period_count)[:, None] + phases).reshape(-1, 1)
    solver = choose_solver(gp.Periodic(period=1, ls=1), points)
    kernel = gp.Periodic(period=1, ls=0.01)
    factorization = solver.build_operator(kernel).factorize_covariance(
        values.ravel(), np.ones(len(points))
    )
    expected = compute_periodic_evidence(kernel, phases, values, 1.0)
    assert factorization.log_evidence == pytest.approx(expected, abs=1e-5)


def test_solver_raises_limit_error_on_too_many_harmonics():
    points = np.linspace(0, 100, 50_000)[:, None]
    solver = choose_solver(gp.Periodic(period=1, ls=1), points)
    with pytest.raises(SolverLimitError, match="over 400 harmonics"):
        solver.build_operator(gp.Periodic(period=1, ls=0.005))
    with pytest.raises((SolverLimitError, MemoryError), match=r"2,000 harmonics|GB of memory"):
        gp.condition(gp.Periodic(period=1, ls=1e-6), points, points, sigma=1)
