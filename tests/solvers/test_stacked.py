"""The stacked factorizations, against the explicit posterior of all the sites."""

import numpy as np
import pytest
from scipy.linalg import block_diag

import gpppl
from gpppl.solvers.contrasts import ContrastSolver
from gpppl.solvers.gradient import EvidenceGradient
from gpppl.solvers.selection import choose_solver
from gpppl.solvers.stacked import StackedSolver
from gpppl.solvers.sums import SumSolver

CELL_COUNT = 9
POINTS = np.linspace(0, 4, CELL_COUNT)[:, None]
SHIFT_VARIANCE = 1e7


def build_kernels(kind, scale=1.0):
    if kind == "basis":
        return [x * scale * gpppl.Bumps(np.linspace(0, 4, 4), 1.5) for x in (1.0, 2.0, 0.5)]
    return [scale * gpppl.Matern32(ls=1.0), 2.0 * gpppl.ExpQuad(ls=0.7), 0.5 * gpppl.Matern12(ls=2)]


def factorize(solver_type, kernels):
    solvers = [SumSolver([choose_solver(x, POINTS)], [np.arange(CELL_COUNT)]) for x in kernels]
    rng = np.random.default_rng(0)
    values = rng.normal(size=3 * CELL_COUNT)
    noise = rng.lognormal(0, 1.5, 3 * CELL_COUNT)
    solver = solver_type(solvers, range(3))
    return solver.build_operator(kernels).factorize_covariance(values, noise), solvers


@pytest.mark.parametrize("kind", ["dense", "basis"])
@pytest.mark.parametrize("solver_type", [StackedSolver, ContrastSolver])
def test_factorization_matches_explicit_posterior(solver_type, kind):
    kernels = build_kernels(kind)
    factorization, _ = factorize(solver_type, kernels)
    values = factorization.values
    identity = np.eye(len(values))
    has_shift = solver_type is ContrastSolver
    prior = block_diag(*(kernel(POINTS) for kernel in kernels))
    shifts = has_shift * SHIFT_VARIANCE * np.tile(np.eye(CELL_COUNT), (3, 3))
    noise = np.diag(factorization.noise) + shifts
    inverse = np.linalg.inv(prior + noise)
    mean = prior @ inverse @ values
    covariance = prior - prior @ inverse @ prior
    # A flat prior is the limit of a wide normal one, divided by its height.
    constant = has_shift * CELL_COUNT / 2 * np.log(2 * np.pi * SHIFT_VARIANCE)

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    def compute_log_density(center, matrix):
        whitened = np.linalg.solve(np.linalg.cholesky(matrix), values - center)
        return constant - 0.5 * (whitened @ whitened + np.linalg.slogdet(2 * np.pi * matrix)[1])

    assert_close(factorization.log_evidence, compute_log_density(0 * mean, prior + noise))
    assert_close(factorization.compute_site_log_density(mean), compute_log_density(mean, noise))
    assert_close(factorization.compute_site_gradient(mean), np.linalg.solve(noise, values - mean))
    assert_close(factorization.solve(identity), inverse)
    assert_close(factorization.inverse_diagonal, inverse.diagonal())
    assert_close(factorization.mean, mean)
    product, solved = factorization.multiply_posterior_covariance(identity)
    assert_close(product, covariance)
    assert_close(solved @ prior, covariance)
    cells = np.einsum("jckc->cjk", covariance.reshape(3, CELL_COUNT, 3, CELL_COUNT))
    assert_close(factorization.compute_cell_covariances(), cells)
    weights, f = factorization.transform_standard_normals(np.eye(factorization.normal_count))
    assert_close((f - mean).T @ (f - mean), covariance)
    assert_close(factorization.operator.multiply_root(weights), f)


@pytest.mark.parametrize("kind", ["dense", "basis"])
@pytest.mark.parametrize("solver_type", [StackedSolver, ContrastSolver])
def test_drawn_normals_are_standard_and_reproduce_the_draw(solver_type, kind):
    factorization, _ = factorize(solver_type, build_kernels(kind))
    rng = np.random.default_rng(1)
    count = 2000
    weights, f = factorization.transform_standard_normals(
        rng.standard_normal((count, factorization.normal_count))
    )
    pairs = zip(weights, f, strict=True)
    normals = np.array([factorization.draw_standard_normals(*pair, rng) for pair in pairs])
    np.testing.assert_allclose(factorization.transform_standard_normals(normals)[1], f, atol=1e-8)
    errors = normals.T @ normals / count - np.eye(factorization.normal_count)
    assert np.abs(errors).max() < 4.5 * np.sqrt(2 / count)


@pytest.mark.parametrize("kind", ["dense", "basis"])
def test_contrast_gradient_matches_finite_difference(kind):
    factorization, solvers = factorize(ContrastSolver, build_kernels(kind))
    kernels = build_kernels(kind)
    first = factorize(ContrastSolver, [1.000001 * kernels[0], *kernels[1:]])[0]
    gradient = EvidenceGradient(factorization.functions[0], solvers[0].indexes)
    actual = np.sum(
        gradient.covariance_cotangents
        * kernels[0](POINTS)
        * (np.tri(CELL_COUNT) + np.tri(CELL_COUNT, k=-1))
    )
    expected = (first.log_evidence - factorization.log_evidence) / 1e-6
    assert actual == pytest.approx(expected, rel=1e-3)
