"""One contract for every solver, checked against plain matrix algebra."""

from itertools import repeat

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import gpppl as gp
from gpppl.kernels.approximations import get_exact_kernel
from gpppl.solvers.base import Query
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.gradient import EvidenceGradient
from gpppl.solvers.grouped import GroupedSolver
from gpppl.solvers.grouped_sum import GroupedSumSolver, choose_sum_solver
from gpppl.solvers.selection import choose_solver
from gpppl.solvers.state_space import StateSpaceOperator, StateSpaceSolver, split_terms
from gpppl.solvers.sums import SumSolver
from gpppl.solvers.weights import BasisSolver

X = np.sort(np.random.default_rng(0).uniform(-3, 3, 40))[:, None]
X_NEW = np.array([[0.3], [-3.1], [X[7, 0]], [3.2], [0.3001]])

BASES = {
    "bumps": 2 * gp.Bumps(np.linspace(-3, 3, 7), 1.0),
    "polynomials": gp.Polynomials(3, c=0, ls=2) + gp.Fourier(2, period=2),
    "features": gp.Features(lambda x: np.hstack([np.tanh(x), x**2])) + gp.Linear(c=1) + 0.5,
    "hilbert": gp.Hilbert(gp.Matern32(ls=1), X, 20),
    "quasiperiodic": gp.Hilbert(gp.ExpQuad(ls=2), X, 6)
    * gp.Harmonics(gp.Periodic(period=1, ls=1), 2),
    "random fourier": gp.RandomFourier(gp.Matern52(ls=1), X, 30),
}
STATE_SPACE_KERNELS = {
    "matern12": gp.Matern12(ls=0.7),
    "matern32": 3 * gp.Matern32(ls=0.7),
    "matern52": gp.Matern52(ls=0.7),
    "sum": gp.Matern52(ls=2) + 0.1 * gp.Matern12(ls=0.3) + gp.Matern32(ls=1) + gp.Linear(c=0),
    "periodic": gp.Matern32(ls=1) + gp.Matern12(ls=5) * gp.Periodic(period=1.3, ls=0.6),
}


VECCHIA = gp.Vecchia(STATE_SPACE_KERNELS["sum"], X, neighbors=len(X))


def build_state_space_operator(kernel):
    terms = split_terms(kernel)
    return StateSpaceOperator(StateSpaceSolver(X, terms), kernel, terms)


OPERATORS = (
    {"dense sum": lambda: DenseSolver(X).build_operator(STATE_SPACE_KERNELS["sum"])}
    | {f"weights {n}": lambda k=k: choose_solver(k, X).build_operator(k) for n, k in BASES.items()}
    | {
        f"state space {n}": lambda k=k: build_state_space_operator(k)
        for n, k in STATE_SPACE_KERNELS.items()
    }
    | {"vecchia sum": lambda: choose_solver(VECCHIA, X).build_operator(VECCHIA)}
)


# The columns are a time, a subject, its diet, a crossed factor and a continuous covariate.
SUBJECTS = np.repeat(np.arange(12), [1, 2, 3, 4, 5, 6, 6, 6, 7, 8, 9, 70])
GROUPED_X = np.column_stack(
    [
        np.random.default_rng(0).integers(0, 9, len(SUBJECTS)) / 2,
        SUBJECTS,
        SUBJECTS % 2,
        np.arange(len(SUBJECTS)) % 3,
        np.random.default_rng(1).normal(size=len(SUBJECTS)),
    ]
)[np.random.default_rng(2).permutation(len(SUBJECTS))]
# A fitted row, new rows of seen subjects (one with another diet), and two new subjects.
GROUPED_X_NEW = np.array(
    [
        GROUPED_X[5],
        [0.3, 4, 0, 1, 0.2],
        [0.3, 4, 1, 7, -1.0],
        [1.7, 11, 1, 2, 0.5],
        [0.3, 20, 0, 1, 0.2],
        [0.8, 20, 0, 0, 1.2],
        [0.8, 21, 5, 0, 1.2],
    ]
)
CURVE = gp.Matern52(ls=1.5, active_dims=0)
SURFACE = gp.Matern32(ls=[1.5, 0.7], active_dims=[0, 4])
SLOPE = gp.Linear(c=0.2, ls=2, active_dims=4)
SUBJECT, DIET, RATER = (gp.Indicator(active_dims=column) for column in (1, 2, 3))
GROUPED_KERNELS = {
    "curves": 2 * SURFACE * SUBJECT,
    "effects": 0.5 * SUBJECT,
    "slopes": 0.7 * (SUBJECT + SUBJECT * SLOPE + SLOPE) + 0.3,
    "shared curve": CURVE + 0.5 * SURFACE * SUBJECT,
    "nested": CURVE * DIET + 0.5 * SURFACE * SUBJECT + 0.2 * SUBJECT * RATER,
    "crossed": SURFACE * SUBJECT + 0.4 * RATER + 0.6 * SLOPE * RATER + gp.Linear(c=0),
    "custom": gp.Custom(lambda a, b, ls: np.exp(-abs(a - b.T) / ls), ls=2, active_dims=4) * SUBJECT,
}
OPERATORS |= {
    f"grouped {n}": lambda k=k: GroupedSolver(GROUPED_X, k).build_operator(k)
    for n, k in GROUPED_KERNELS.items()
}


def get_inputs(name):
    return (GROUPED_X, GROUPED_X_NEW) if name.startswith("grouped") else (X, X_NEW)


def check_factorization(operator, K):
    count = len(K)
    rng = np.random.default_rng(1)
    values = rng.normal(size=count)
    noise = rng.uniform(0.1, 0.5, count)
    factorization = operator.factorize_covariance(values, noise)
    inverse = np.linalg.inv(K + np.diag(noise))
    covariance = K - K @ inverse @ K

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=2e-8 * max(K.max(), 1), rtol=1e-8)

    root = operator.multiply_root(np.eye(operator.size)).T
    assert_close(root @ root.T, K)
    assert_close(operator.multiply_root_transpose(np.eye(count)), root)
    assert_close(operator.variance, np.diag(K))
    indices = np.array([3, 0, 7])
    assert_close(operator.multiply_root_at(np.eye(operator.size), indices), root[indices].T)
    assert_close(
        factorization.log_evidence, multivariate_normal(cov=K + np.diag(noise)).logpdf(values)
    )
    assert_close(factorization.solve(np.eye(count)), inverse)
    assert_close(factorization.compute_gram(np.eye(count)), inverse)
    assert_close(factorization.compute_inverse_diagonal(), np.diag(inverse))
    assert_close(factorization.mean, K @ inverse @ values)
    assert_close(factorization.multiply_posterior_covariance(np.eye(count))[0], covariance)
    sites = np.array([1, 5, 9])
    direction = np.array([[1.0, -2.0, 0.5]])
    variances, projected = factorization.compute_projected_variances(sites, direction)
    assert_close(variances, np.diag(covariance)[sites])
    assert_close(projected[0], direction[0] @ covariance[sites][:, sites] @ direction[0])

    weights, f = factorization.transform_standard_normals(np.eye(factorization.normal_count))
    assert_close(weights @ root.T, f)
    assert_close((f - factorization.mean).T @ (f - factorization.mean), covariance)
    assert_close(
        factorization.transform_standard_normals(
            factorization.draw_standard_normals(weights[0], f[0], rng)
        )[1],
        f[0],
    )
    return factorization, inverse


@pytest.mark.parametrize("name", OPERATORS)
def test_solver_matches_matrix_algebra(name):
    operator = OPERATORS[name]()
    X, X_NEW = get_inputs(name)
    kernel = operator.kernel
    factorization, inverse = check_factorization(operator, kernel(X))
    lower = np.tril(operator.build_matrix(0.5))
    np.testing.assert_allclose(lower, np.tril(kernel(X)) + 0.5 * np.eye(len(X)), atol=1e-7)
    for term, part in [(None, kernel), *enumerate(kernel.get_summands())]:
        cross = part(X_NEW, X)
        mean, variance = factorization.predict_marginals(Query(X_NEW, X), term)
        np.testing.assert_allclose(mean, cross @ inverse @ factorization.values, atol=1e-7)
        exact = part(X_NEW) - cross @ inverse @ cross.T
        np.testing.assert_allclose(variance, np.diag(exact), atol=1e-7)

        # Extending draws of the weights must give the same distribution.
        weights = factorization.transform_standard_normals(np.eye(factorization.normal_count))[0]
        means, residual_variance = operator.predict_from_weights(Query(X_NEW, X), weights, term)
        np.testing.assert_allclose(
            ((means - mean) ** 2).sum(0) + residual_variance, variance, atol=1e-5
        )


@pytest.mark.parametrize(
    "name", ["dense sum", "weights bumps", "state space sum", "grouped crossed"]
)
def test_joint_draws_match_posterior_covariance(name):
    operator = OPERATORS[name]()
    X, X_NEW = get_inputs(name)
    rng = np.random.default_rng(2)
    count = 2000
    factorization = operator.factorize_covariance(np.sin(X[:, 0]), np.full(len(X), 0.2))
    weights = factorization.transform_standard_normals(
        rng.standard_normal((count, factorization.normal_count))
    )[0]
    query = Query(X_NEW, X)
    draws = np.array([operator.draw_from_weights(query, w, rng) for w in weights])
    exact = gp.condition(operator.kernel, X, np.sin(X[:, 0]), sigma=0.2**0.5)
    sd = np.sqrt(exact.var(X_NEW))
    assert np.abs((draws.mean(0) - exact.mean(X_NEW)) / sd).max() < 4 / np.sqrt(count)
    assert np.abs((np.cov(draws.T) - exact.cov(X_NEW)) / np.outer(sd, sd)).max() < 6 / np.sqrt(
        count
    )


@pytest.mark.parametrize("kinds", ["g", "gb", "sb", "gg", "ggb", "bb"])
def test_sum_solver_matches_matrix_algebra(kinds):
    rng = np.random.default_rng(3)
    kernels = [
        {"g": gp.ExpQuad(ls=0.5), "s": STATE_SPACE_KERNELS["matern32"], "b": BASES["bumps"]}[k]
        for k in kinds
    ]
    solvers = [
        StateSpaceSolver(X, split_terms(k)) if kind == "s" else choose_solver(k, X)
        for kind, k in zip(kinds, kernels, strict=True)
    ]
    indexes = [rng.integers(len(X), size=55) for _ in kinds]
    K = sum(kernel(X[index]) for kernel, index in zip(kernels, indexes, strict=True))
    solver = SumSolver(solvers, indexes)
    operator = solver.build_operator(kernels)
    factorization, _ = check_factorization(operator, K)
    assert solver.weight_count == operator.size
    assert solver.is_finite_basis == (operator.base is None)
    assert (factorization.feature_view is not None) == ("b" in kinds)
    if operator.base is not None:
        weights = rng.normal(size=operator.size)
        indices = np.array([4, 2])
        actual = operator.extract_base_values(weights, operator.multiply_root(weights), indices)
        expected = operator.base.multiply_root(weights[: operator.base.size])[indices]
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize(
    "name",
    [
        "dense sum",
        "weights bumps",
        "state space periodic",
        "grouped slopes",
        "grouped nested",
        "vecchia sum",
    ],
)
def test_function_draw_interpolates_values_of_weights(name):
    operator = OPERATORS[name]()
    X = operator.points
    rng = np.random.default_rng(5)
    weights = rng.normal(size=operator.size)
    function = operator.draw_function(weights, rng)
    np.testing.assert_allclose(function(X), operator.multiply_root(weights), atol=1e-4)


@pytest.mark.parametrize(
    "kernel",
    [
        *BASES.values(),
        gp.Inducing(gp.Matern52(ls=1), X[::4]),
        gp.Inducing(gp.Matern52(ls=1), X[::4], reference=gp.Matern52(ls=1.2)),
        gp.scaled_bumps(50),
    ],
    ids=repr,
)
def test_weight_space_equals_function_space(kernel):
    values = np.sin(X[:, 0])
    noise = np.full(len(X), 0.09)
    solver = choose_solver(kernel, X)
    assert isinstance(solver, BasisSolver)
    weight, function = (
        s.build_operator(kernel).factorize_covariance(values, noise)
        for s in (solver, DenseSolver(X, 0.0))
    )
    assert weight.log_evidence == pytest.approx(function.log_evidence, abs=1e-9)
    np.testing.assert_allclose(weight.mean, function.mean, atol=1e-9)
    np.testing.assert_allclose(weight.variance, function.variance, atol=1e-9)
    np.testing.assert_allclose(kernel.features(X) @ kernel.features(X).T, kernel(X), atol=1e-9)


def test_inducing_variance_reverts_to_exact_prior_at_distant_input():
    kernel = 4 * gp.Inducing(gp.Matern52(ls=1), X[::4])
    posterior = gp.condition(kernel, X, np.sin(X), sigma=0.1)
    assert posterior.var([50.0]) == pytest.approx(get_exact_kernel(kernel).diag([50.0]))


def test_state_space_accepts_unsorted_and_repeated_inputs():
    rng = np.random.default_rng(4)
    times = np.round(rng.uniform(0, 800, 4500), 1) + 1.7e9
    y = rng.normal(size=len(times))
    kernel = STATE_SPACE_KERNELS["matern32"]
    new = 1.7e9 + np.array([7.03, 900])
    state_space_posterior = gp.condition(kernel, times, y, sigma=0.5)
    assert isinstance(choose_solver(kernel, np.unique(times)[:, None], once=True), StateSpaceSolver)
    # The lengthscale is short, so only the points near a query affect it.
    is_near = times < 1.7e9 + 40
    dense = gp.condition(kernel, times[is_near], y[is_near], sigma=0.5)
    np.testing.assert_allclose(state_space_posterior.mean(new), dense.mean(new), atol=1e-9)
    np.testing.assert_allclose(state_space_posterior.cov(new), dense.cov(new), atol=1e-9)
    is_interior = times[is_near] < 1.7e9 + 20
    np.testing.assert_allclose(
        state_space_posterior.loo()[is_near][is_interior], dense.loo()[is_interior], atol=1e-8
    )


@pytest.mark.parametrize("is_in_dense_sum", [False, True])
@pytest.mark.parametrize("name", GROUPED_KERNELS)
def test_grouped_gradient_matches_dense_solver(name, is_in_dense_sum):
    kernels = [GROUPED_KERNELS[name], *[CURVE] * is_in_dense_sum]
    rng = np.random.default_rng(6)
    indexes = [rng.integers(len(GROUPED_X), size=150) for _ in kernels]
    values = rng.normal(size=150)
    noise = rng.uniform(0.1, 0.5, 150)
    others = [DenseSolver(GROUPED_X)] * is_in_dense_sum
    build_solver = SumSolver if is_in_dense_sum else GroupedSumSolver
    results = []
    for solver in (
        build_solver([GroupedSolver(GROUPED_X, kernels[0]), *others], indexes),
        SumSolver([DenseSolver(GROUPED_X), *others], indexes),
    ):
        factorization = solver.build_operator(kernels).factorize_covariance(values, noise)
        gradient = EvidenceGradient(factorization, solver.indexes)
        results.append([*gradient.differentiate_kernels(repeat(True)), gradient.inverse_diagonal])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", GROUPED_KERNELS)
def test_grouped_whitening_reproduces_values(name):
    operator = OPERATORS[f"grouped {name}"]()
    values = operator.multiply_root(np.random.default_rng(7).normal(size=operator.size))
    weights = operator.whiten_values(values)
    np.testing.assert_allclose(operator.multiply_root(weights), values, atol=1e-4)
    assert np.abs(weights).max() < 5


def test_grouped_sum_accepts_gps_that_omit_sites():
    rng = np.random.default_rng(8)
    kernels = [gp.Matern32(ls=ls) for ls in (0.5, 1, 2)] + [BASES["bumps"]]
    points = [X[:20], X[10:25], X[::4], X]
    owners = rng.integers(3, size=60)
    indexes = [np.where(owners == k, rng.integers(10, size=60), -1) for k in range(3)]
    indexes.append(rng.integers(len(X), size=60))
    K = sum(
        kernel(x[index]) * np.outer(index >= 0, index >= 0)
        for kernel, x, index in zip(kernels, points, indexes, strict=True)
    )
    solver = choose_sum_solver(list(map(choose_solver, kernels, points, strict=True)), indexes)
    check_factorization(solver.build_operator(kernels), K)


@pytest.mark.parametrize("name", ["slopes", "nested", "crossed"])
def test_grouped_cost_is_linear_in_subject_count(name):
    def build_solver(subject_count):
        rng = np.random.default_rng(9)
        subjects = np.repeat(np.arange(subject_count), 10)
        times, raters = rng.integers(0, 9, (2, len(subjects)))
        columns = [times, subjects, subjects % 4, raters, rng.normal(size=len(subjects))]
        return choose_solver(GROUPED_KERNELS[name], np.column_stack(columns))

    small, large = build_solver(100), build_solver(1000)
    assert isinstance(small, GroupedSolver)
    assert large.flops <= 10.1 * small.flops
    assert large.nbytes <= 10.1 * small.nbytes
