"""The Vecchia solvers, against dense algebra on the covariance that their definition implies."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import gpppl as gp
from gpppl.solvers.base import Query
from gpppl.solvers.neighbors import NeighborSearch
from gpppl.solvers.selection import choose_solver
from gpppl.solvers.sums import SumSolver

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 3, (60, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.2 * RNG.normal(size=60)
NOISE = RNG.uniform(0.02, 0.3, 60)
X_NEW = np.vstack([RNG.uniform(-0.5, 3.5, (5, 2)), X[3]])
FIELD = 2 * gp.Matern32(ls=[1, 2]) + 0.3 * gp.Matern12(ls=0.4)
KERNELS = {
    "sum": FIELD + gp.Linear(c=1) + 0.5,
    "smooth": gp.ExpQuad(ls=1) + gp.Matern52(ls=2, active_dims=1),
    "generic": gp.RatQuad(ls=[1, 2], alpha=2) * gp.Periodic(period=2, ls=1)
    + gp.Matern12(ls=1) * gp.Linear(c=0)
    + 0.5 * gp.Matern32(ls=1),
}


def build_implied_covariance(matrix, members):
    """Regress each target on its neighbors with dense algebra."""
    inverse_root = np.zeros(matrix.shape)
    for *neighbors, target in members:
        neighbors = [index for index in neighbors if index >= 0]
        slopes = np.linalg.solve(matrix[np.ix_(neighbors, neighbors)], matrix[neighbors, target])
        sd = np.sqrt(matrix[target, target] - slopes @ matrix[neighbors, target])
        inverse_root[target, [target, *neighbors]] = np.append(1, -slopes) / sd
    return np.linalg.inv(inverse_root.T @ inverse_root)


@pytest.mark.parametrize("sigma", [0.3, 1e-3])
@pytest.mark.parametrize("name", KERNELS)
def test_all_neighbors_give_dense_posterior(name, sigma):
    kernel = KERNELS[name]
    rows = np.r_[:60, 4, 4, 9]
    y = Y[rows] + sigma * np.cos(np.arange(63))
    sigma = max(sigma, 0.1 * (name == "smooth"))
    actual, expected = (
        gp.condition(k, X[rows], y, sigma=sigma) for k in (gp.Vecchia(kernel, X, 59), kernel)
    )
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=1e-9)
    np.testing.assert_allclose(actual.loo(), expected.loo(), atol=1e-9)
    np.testing.assert_allclose(actual.mean(X_NEW), expected.mean(X_NEW), atol=1e-9)
    np.testing.assert_allclose(actual.cov(X_NEW), expected.cov(X_NEW), atol=1e-9)


def test_noise_free_posterior_interpolates():
    posterior = gp.condition(gp.Vecchia(FIELD, X, 5), X, Y, sigma=0)
    np.testing.assert_allclose(posterior.mean(X), Y, atol=1e-8)
    assert posterior.var(X).max() < 1e-9


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 150), st.integers(1, 4), st.integers(1, 12))
def test_neighbors_are_nearest_predecessors(count, width, neighbor_count):
    points = np.random.default_rng(count).lognormal(size=(count, width))
    members = NeighborSearch(points).find_earlier_members(neighbor_count)
    order = members[:, -1]
    assert sorted(order) == list(range(count))
    distances = cdist(points[order], points)
    for rank, row in enumerate(members[:, :-1]):
        expected = np.sort(distances[rank, order[:rank]])[:neighbor_count]
        np.testing.assert_allclose(np.sort(distances[rank, row[row >= 0]]), expected, atol=1e-5)


@pytest.mark.parametrize("name", KERNELS)
def test_response_evidence_matches_definition(name):
    kernel = gp.Vecchia(KERNELS[name], X, 4)
    solver = choose_solver(kernel, X).integrate_latent_values()
    factorization = solver.build_operator(kernel).factorize_covariance(Y, NOISE)
    field = FIELD if name == "sum" else KERNELS[name]
    covariance = build_implied_covariance(field(X) + np.diag(NOISE), solver.members)
    covariance += KERNELS[name](X) - field(X)
    expected = multivariate_normal(cov=covariance).logpdf(Y)
    assert factorization.log_evidence == pytest.approx(expected, abs=1e-6)
    inverse = np.linalg.inv(covariance)
    np.testing.assert_allclose(factorization.solve(np.eye(60)), inverse, atol=1e-6)
    np.testing.assert_allclose(factorization.inverse_diagonal, inverse.diagonal(), atol=1e-6)


def test_corrected_latent_posterior_is_exact_with_few_neighbors():
    kernels = [gp.Vecchia(KERNELS["sum"], X, 3), gp.Linear(c=0, ls=3)]
    solvers = [choose_solver(kernel, X) for kernel in kernels]
    operator = SumSolver(solvers, [np.arange(60)] * 2).build_operator(kernels)
    prior = build_implied_covariance(FIELD(X), solvers[0].members)
    prior += KERNELS["sum"](X) - FIELD(X) + kernels[1](X)
    factorization = operator.factorize_covariance(Y, NOISE)
    weights, f = factorization.transform_standard_normals(np.eye(factorization.normal_count))
    np.testing.assert_allclose(operator.multiply_root(weights), f, atol=1e-8)
    covariance = (f - factorization.mean).T @ (f - factorization.mean)
    actual = factorization.multiply_posterior_covariance(np.eye(60))[0]
    np.testing.assert_allclose(actual, covariance, atol=1e-10)

    joint = multivariate_normal(cov=prior).logpdf(f) + multivariate_normal(Y, NOISE).logpdf(f)
    expected = joint - multivariate_normal(factorization.mean, covariance).logpdf(f)
    sites = multivariate_normal(Y, NOISE).logpdf(f)
    correction = sites - factorization.compute_site_log_density(f)
    assert np.ptp(correction) > 1e-3
    np.testing.assert_allclose(correction + factorization.log_evidence, expected, atol=1e-5)
    gradient = (f - factorization.mean) @ np.linalg.inv(covariance) - f @ np.linalg.inv(prior)
    np.testing.assert_allclose(factorization.compute_site_gradient(f), -gradient, atol=1e-5)

    # The move of θ is exact only if these normals are standard, for a draw from the posterior.
    rng = np.random.default_rng(1)
    draws = factorization.transform_standard_normals(rng.normal(size=(1500, len(f))))
    normals = np.array(
        [factorization.draw_standard_normals(*x, rng) for x in zip(*draws, strict=True)]
    )
    assert np.abs(np.cov(normals.T) - np.eye(len(f))).max() < 6 / np.sqrt(1500)
    np.testing.assert_allclose(
        factorization.transform_standard_normals(normals)[0], draws[0], atol=1e-8
    )


@pytest.mark.parametrize("noise", [1e-9, 1e3])
def test_latent_solve_is_accurate_at_extreme_noise(noise):
    kernel = gp.Vecchia(KERNELS["sum"], X, 3)
    operator = choose_solver(kernel, X).build_operator(kernel)
    actual = operator.factorize_covariance(Y, np.full(60, noise)).solve(Y)
    expected = np.linalg.solve(operator.build_matrix(noise), Y)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("term", [None, 1, 2])
def test_response_draws_match_dense_posterior(term):
    exact = KERNELS["sum"]
    kernel = gp.Vecchia(exact, X, 60)
    solver = choose_solver(kernel, X).integrate_latent_values()
    factorization = solver.build_operator(kernel).factorize_covariance(Y, NOISE)
    rng = np.random.default_rng(2)
    count = 4000
    weights = factorization.transform_standard_normals(rng.normal(size=(count, 3)))[0]
    new = np.vstack([X_NEW, X_NEW[0] + 0.05])
    draws = factorization.operator.draw_from_weights(Query(new, X), weights, rng, term)
    part = exact if term is None else exact.get_summands()[term]
    gain = part(new, X) @ np.linalg.inv(exact(X) + np.diag(NOISE))
    covariance = part(new) - gain @ part(X, new)
    sd = np.sqrt(covariance.diagonal())
    assert np.abs((draws.mean(axis=0) - gain @ Y) / sd).max() < 4 / np.sqrt(count)
    assert np.abs((np.cov(draws.T) - covariance) / np.outer(sd, sd)).max() < 6 / np.sqrt(count)
    mean, variance = factorization.predict_marginals(Query(new, X), term)
    np.testing.assert_allclose([mean, variance], [gain @ Y, sd**2], atol=1e-7)


def test_excluded_points_are_predicted_from_training_points():
    kernel = gp.Vecchia(KERNELS["sum"], X, 4)
    is_excluded = X[:, 0] > 2
    solver = choose_solver(kernel, X).integrate_latent_values().exclude_points(is_excluded)
    noise = np.where(is_excluded, 1e9, NOISE)
    actual = solver.build_operator(kernel).factorize_covariance(Y * ~is_excluded, noise)
    training = choose_solver(kernel, X[~is_excluded]).integrate_latent_values()
    expected = training.build_operator(kernel).factorize_covariance(
        Y[~is_excluded], NOISE[~is_excluded]
    )
    np.testing.assert_allclose(
        [actual.mean[is_excluded], actual.variance[is_excluded]],
        expected.predict_marginals(Query(X[is_excluded], X[~is_excluded])),
        atol=1e-5,
    )


def test_prediction_in_gap_uses_both_sides():
    times = np.concatenate([np.linspace(0, 1, 200), np.linspace(3, 4, 200)])
    y = np.where(times < 2, -1.0, 1.0)
    exact = gp.Matern12(ls=5)
    actual, expected = (
        gp.condition(kernel, times, y, sigma=0.01) for kernel in (gp.Vecchia(exact, times), exact)
    )
    error = (actual.mean([1.6]) - expected.mean([1.6])) / np.sqrt(expected.var([1.6]))
    assert abs(error) < 0.25


def test_results_on_grid_ignore_row_order_and_units():
    grid = pd.DataFrame(np.indices((12, 9)).reshape(2, -1).T, columns=["a", "b"], dtype=float)
    y = np.random.default_rng(3).normal(size=len(grid))

    def compute_log_evidence(rows, scale):
        inputs = (grid.iloc[rows] + 7) * scale
        kernel = gp.Vecchia(gp.Matern32(ls=3 * scale), inputs, 5)
        return gp.condition(kernel, inputs, y[rows], sigma=0.5).log_evidence

    expected = compute_log_evidence(np.arange(len(y)), 1.0)
    shuffled = np.random.default_rng(4).permutation(len(y))
    assert compute_log_evidence(shuffled, 1.0) == pytest.approx(expected, abs=1e-10)
    assert compute_log_evidence(shuffled, 0.37) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"neighbors": 0}, "neighbors"),
        ({"neighbors": 2.5}, "neighbors"),
        ({"X": np.arange(2000.0), "neighbors": 501}, "exceeds the limit"),
        ({"X": X[:, :1]}, "built for 1 column"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gp.Vecchia(gp.Matern12(ls=1), **({"X": X} | arguments))(X)
