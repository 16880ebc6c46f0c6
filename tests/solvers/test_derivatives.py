"""Derivatives of f, against closed forms and against differences of the posterior."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import assert_mean, sample_model
from hypothesis import given, settings
from hypothesis import strategies as st

import gpppl
from gpppl.inputs.frames import read_inputs
from gpppl.kernels.derivatives import read_direction
from gpppl.solvers import derivatives
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.grouped import GroupedSolver
from gpppl.solvers.state_space import StateSpaceOperator, StateSpaceSolver, split_terms
from gpppl.solvers.vecchia_response import ResponseSolver

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 4, (25, 2))
Y = np.sin(X[:, 0]) * X[:, 1]
NEW = np.vstack([RNG.uniform(0, 4, (4, 2)), X[:1]])

# By kernel at lengthscale 1: k(d), k′(d) and −k″(0), for a difference d in one input.
CLOSED_FORMS = {
    gpppl.ExpQuad: (lambda d: np.exp(-(d**2) / 2), lambda d: -d * np.exp(-(d**2) / 2), 1.0),
    gpppl.Matern32: (
        lambda d: (1 + 3**0.5 * abs(d)) * np.exp(-(3**0.5) * abs(d)),
        lambda d: -3 * d * np.exp(-(3**0.5) * abs(d)),
        3.0,
    ),
    gpppl.Matern52: (
        lambda d: (1 + 5**0.5 * abs(d) + 5 * d**2 / 3) * np.exp(-(5**0.5) * abs(d)),
        lambda d: -5 / 3 * d * (1 + 5**0.5 * abs(d)) * np.exp(-(5**0.5) * abs(d)),
        5 / 3,
    ),
}


def compute_closed_form(kernel_type, x, y, new, noise, ls=0.7, variance=2.0):
    value, slope, curvature = CLOSED_FORMS[kernel_type]
    covariance = variance * value((x[:, None] - x) / ls) + noise * np.eye(len(x))
    cross = variance * slope((new[:, None] - x) / ls) / ls
    solved = np.linalg.solve(covariance, cross.T)
    return y @ solved, variance * curvature / ls**2 - (cross.T * solved).sum(axis=0)


@pytest.mark.parametrize("kernel_type", CLOSED_FORMS)
def test_dense_solver_matches_closed_form(kernel_type):
    posterior = gpppl.condition(2.0 * kernel_type(ls=0.7), X[:, 0], Y, sigma=0.2)
    mean, variance = compute_closed_form(kernel_type, X[:, 0], Y, NEW[:, 0], 0.04)
    np.testing.assert_allclose(posterior.mean(NEW[:, 0], derivative=0), mean, atol=1e-8, rtol=0)
    np.testing.assert_allclose(posterior.var(NEW[:, 0], derivative=0), variance, atol=1e-8, rtol=0)


@pytest.mark.parametrize("kernel_type", [gpppl.Matern32, gpppl.Matern52])
def test_state_space_solver_matches_closed_form(kernel_type):
    x = np.linspace(0, 4, 25)
    new = np.append(NEW[:, 0], [x[3], -1.0, 9.0])
    kernel = 2.0 * kernel_type(ls=0.7)
    operator = StateSpaceSolver(x[:, None], split_terms(kernel), 0.0).build_operator(kernel)
    query = derivatives.build_query(
        new[:, None], x[:, None], read_direction(0, read_inputs(x), kernel)
    )
    actual = derivatives.predict_marginals(
        operator.factorize_covariance(Y, np.full(25, 0.04)), query
    )
    expected = compute_closed_form(kernel_type, x, Y, new, 0.04)
    np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0)
    actual = derivatives.predict_from_weights(operator, operator.whiten_values(Y), query)
    expected = compute_closed_form(kernel_type, x, Y, new, 0.0)
    np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize("term", [None, 1])
def test_state_space_sum_matches_dense_solver(term):
    x = np.linspace(0, 4, 25)[:, None]
    seasonal = gpppl.Matern32(ls=3) * gpppl.Fourier(2, period=1.3)
    kernel = 2.0 * gpppl.Matern52(ls=0.7) + seasonal + gpppl.Linear(c=1)
    query = derivatives.build_query(NEW[:, :1], x, read_direction(0, read_inputs(x), kernel))
    operators = [
        StateSpaceOperator(StateSpaceSolver(x, split_terms(kernel)), kernel, split_terms(kernel)),
        DenseSolver(x).build_operator(kernel),
    ]
    actual, expected = (
        derivatives.predict_marginals(operator.factorize_covariance(Y, Y**2 + 0.1), query, term)
        for operator in operators
    )
    np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0)


def test_weight_space_solver_matches_closed_form():
    x = X[:, 0]
    posterior = gpppl.condition(gpppl.Polynomials(3, c=0, ls=1), x, Y, sigma=0.2)
    design = np.vander(x, 4, increasing=True)
    covariance = np.linalg.inv(design.T @ design / 0.04 + np.eye(4))
    slopes = np.arange(4) * NEW[:, :1] ** [0, 0, 1, 2]
    mean = slopes @ covariance @ design.T @ Y / 0.04
    variance = np.diag(slopes @ covariance @ slopes.T)
    np.testing.assert_allclose(posterior.mean(NEW[:, 0], derivative=0), mean, atol=1e-8, rtol=0)
    np.testing.assert_allclose(posterior.var(NEW[:, 0], derivative=0), variance, atol=1e-8, rtol=0)


SMOOTH = gpppl.ExpQuad(ls=[1.0, 2.0])
PERIODIC = gpppl.Periodic(period=3.0, ls=0.8, active_dims=0)
KERNELS = {
    "rational": gpppl.RatQuad(ls=[1.0, 2.0], alpha=1.5),
    "matern": gpppl.Matern52(ls=[2.0, 1.0], active_dims=[1, 0]),
    "product": PERIODIC * SMOOTH * gpppl.Linear(c=1.0) + 2.0,
    "rough elsewhere": gpppl.Matern12(ls=1, active_dims=1) * PERIODIC,
    "hilbert": gpppl.Hilbert(SMOOTH, X, 6, domain=(-0.1, 4.1)),
    "harmonics": gpppl.Harmonics(PERIODIC, 4) * gpppl.Linear(c=0) + 3.0,
    "fourier": gpppl.Fourier(2, period=5.0, active_dims=0)
    + gpppl.Fourier(1, period=2, active_dims=1),
    "random fourier": gpppl.RandomFourier(SMOOTH, X, 20),
    "bumps": 2.0 * gpppl.Bumps(X[:6], width=[1.0, 2.0]),
    "inducing": gpppl.Inducing(SMOOTH, X[:8]),
    "referenced": gpppl.Inducing(SMOOTH, X[:8], reference=gpppl.ExpQuad(ls=1.0)) + PERIODIC,
    "features": gpppl.Features(np.tanh),
}


@pytest.mark.parametrize("name", KERNELS)
def test_derivative_matches_differences_of_posterior(name):
    posterior = gpppl.condition(KERNELS[name], X, Y, sigma=0.2, mean=lambda x: x[:, 0] ** 2)
    step = np.array([2e-3, 0.0])
    weights = np.array([1, -8, 8, -1]) / (12 * step[0])
    for point in NEW[:4]:
        stencil = point + np.array([-2, -1, 1, 2])[:, None] * step
        mean = posterior.mean(point[None], derivative=0)
        assert mean == pytest.approx(weights @ posterior.mean(stencil), abs=1e-7)
        variance = posterior.var(point[None], derivative=0)
        assert variance == pytest.approx(weights @ posterior.cov(stencil) @ weights, abs=2e-5)


@settings(max_examples=15, deadline=None)
@given(st.floats(1e-6, 1e6), st.floats(-1e3, 1e3))
def test_derivative_scales_with_input_units(scale, shift):
    def compute_slopes(scale, shift):
        x = (X[:, 0] + shift) * scale
        posterior = gpppl.condition(gpppl.Matern32(ls=scale), x, Y, sigma=0.2)
        return posterior.mean(x, derivative="x") * scale

    np.testing.assert_allclose(compute_slopes(scale, shift), compute_slopes(1, 0), atol=1e-8)


@pytest.mark.parametrize("kernel", [2.0 * gpppl.Matern52(ls=[1.0, 2.0]), KERNELS["inducing"]])
def test_predict_and_draw_match_condition(kernel):
    table = pd.DataFrame(X, columns=["dose", "age"])
    new = pd.DataFrame(np.vstack([NEW, NEW[0] + [1e-4, 0]]), columns=table.columns)
    posterior = gpppl.condition(kernel, table, Y, sigma=0.2, mean=lambda x: 3 * x[:, 0])
    mean = posterior.mean(new, derivative="dose")
    variance = posterior.var(new, derivative="dose")
    with pm.Model():
        pm.Normal("y", gpppl.GP("f", table, kernel, lambda x: 3 * x[:, 0]), 0.2, observed=Y)
        idata = sample_model(draws=500)
        predictions = gpppl.predict(idata, new, derivative="dose")
        draws = gpppl.draw(idata, new, derivative="dose", random_seed=0)["predictions"]
    assert list(predictions.filter(regex="^[fy]_")) == ["f_mean", "f_sd", "f_lower", "f_upper"]
    np.testing.assert_allclose(predictions["f_mean"], mean, atol=1e-6)
    np.testing.assert_allclose(predictions["f_sd"] ** 2, variance, atol=1e-6)
    assert list(draws.data_vars) == ["f"]
    assert_mean(draws["f"], mean)
    assert_mean((draws["f"] - mean) ** 2, variance)
    # The draws are joint: two close inputs have nearly the same slope in each.
    assert np.abs(draws["f"][..., 0] - draws["f"][..., -1]).max() < 0.01


def test_latent_derivative_integrates_to_difference_of_f():
    x = np.linspace(0, 5, 20)
    kernel = 1.0 * gpppl.Matern52(ls=2) + 1.0 * gpppl.Linear(c=2)
    model = gpppl.regression(x, np.round(np.exp(1 + np.sin(x))), kernel, likelihood="poisson")
    idata = sample_model(model, 50)
    grid = np.linspace(1, 4, 121)
    for term in (None, "linear"):
        f = gpppl.predict(idata, grid[[0, -1]], term=term)["f_mean"]
        slopes = gpppl.predict(idata, grid, term=term, derivative=0)["f_mean"]
        assert np.trapezoid(slopes, grid) == pytest.approx(f[1] - f[0], abs=1e-3)


@pytest.mark.parametrize(
    ("kernel", "derivative", "message"),
    [
        (gpppl.Matern12(ls=1) + gpppl.Linear(c=0), "dose", "Matern12 are too rough"),
        (gpppl.Custom(lambda a, b: a @ b.T, active_dims=0), 0, "no known closed form"),
        (gpppl.ExpQuad(ls=1), "site", "which is categorical"),
        (gpppl.ExpQuad(ls=1), "weight", r"one of the inputs \['dose', 'site'\]"),
        (gpppl.ExpQuad(ls=1), 2, "position from 0 to 1"),
    ],
)
def test_undefined_derivative_is_rejected(kernel, derivative, message):
    table = pd.DataFrame({"dose": [0.0, 1.0], "site": ["a", "b"]})
    with pytest.raises(ValueError, match=message):
        gpppl.condition(kernel, table, [0, 1], sigma=0.1).mean(table, derivative=derivative)


def test_unseen_level_has_prior_slope_variance():
    table = pd.DataFrame({"dose": X[:, 0], "site": np.resize(["a", "b"], 25)})
    kernel = 4.0 * gpppl.Indicator(active_dims="site") * gpppl.Linear(c=0, active_dims="dose")
    posterior = gpppl.condition(kernel, table, 2 * X[:, 0], sigma=0.01)
    new = pd.DataFrame({"dose": 1.0, "site": ["a", "new"]})
    assert posterior.mean(new, derivative="dose") == pytest.approx([2, 0], abs=1e-4)
    assert posterior.var(new, derivative="dose") == pytest.approx([0, 4], abs=1e-4)


def assert_same_slopes(solver, kernel, exact, points, new):
    """Compare a solver's marginals, and its draws given posterior weights, with dense ones."""
    rng = np.random.default_rng(0)
    y = np.sin(points[:, 0])
    noise = np.full(len(y), 0.04)
    query = derivatives.build_query(new, points, read_direction(0, read_inputs(points), exact))
    dense = DenseSolver(points).build_operator(exact).factorize_covariance(y, noise)
    factorization = solver.build_operator(kernel).factorize_covariance(y, noise)
    normals = rng.standard_normal((1000, factorization.normal_count))
    weights = factorization.transform_standard_normals(normals)[0]
    for term in (None, 1):
        mean, variance = derivatives.predict_marginals(dense, query, term)
        actual = derivatives.predict_marginals(factorization, query, term)
        np.testing.assert_allclose(actual, [mean, variance], atol=1e-8, rtol=0)
        draws = derivatives.draw_from_weights(factorization.operator, weights, query, rng, term)
        assert_mean(draws[None], mean)
        assert_mean((draws[None] - mean) ** 2, variance)


@pytest.mark.parametrize(
    "curve", [gpppl.Matern32(ls=1, active_dims=0), gpppl.Linear(c=0, active_dims=0)]
)
def test_grouped_solver_matches_dense_solver(curve):
    points = np.array([[x, group] for x in np.linspace(0, 4, 5) for group in range(4)])
    kernel = gpppl.Linear(c=1, active_dims=0) + gpppl.Indicator(active_dims=1) * curve
    new = np.array([[0.5, 0], [2.0, 3], [1.0, 9]])
    assert_same_slopes(GroupedSolver(points, kernel, 1e-12), kernel, kernel, points, new)


def test_vecchia_with_all_neighbors_matches_dense_solver():
    field = gpppl.Matern52(ls=[1.0, 2.0])
    kernel = gpppl.Vecchia(field, X, neighbors=25) + gpppl.Linear(c=1)
    assert_same_slopes(ResponseSolver(X, kernel), kernel, field + gpppl.Linear(c=1), X, NEW)
