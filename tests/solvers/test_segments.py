"""The segmented filter of a long series, against dense linear algebra and the serial filter."""

import numpy as np
import pytest

import gpppl as gp
from gpppl.solvers import state_space
from gpppl.solvers.segments import SegmentedSeries
from gpppl.solvers.state_space import StateSpaceSolver, split_terms
from gpppl.solvers.sums import SumSolver
from gpppl.solvers.unique_inputs import MIN_LONG_ROW_COUNT, UniqueInputs
from gpppl.solvers.weights import BasisSolver

COUNT = 400
INDICES = np.array([0, 1, 2, 40, 41, 90, 150, 151, 300, 310, 398])
KERNELS = {
    "typical": 4 * gp.Matern52(ls=2.0),
    "long": 1e6 * gp.Matern52(ls=1e4),
    "short": 1e-3 * gp.Matern52(ls=1e-3),
    "sum": 2 * gp.Matern32(ls=5.0) + 0.3 * gp.Matern12(ls=0.5),
}


def make_series(count):
    """Return irregular times with one near tie and one long gap, values and noise variances."""
    rng = np.random.default_rng(0)
    gaps = rng.exponential(0.1, count)
    gaps[[41, 200]] = 1e-9, 1e3
    t = np.cumsum(gaps)
    return t[:, None], np.sin(t) + rng.normal(1, 0.5, count), rng.uniform(0.1, 0.4, count)


class UnitNormals:
    """Stands in for a generator. Row i of the draws has a 1 in its i-th normal, and zeros."""

    def __init__(self):
        self.used_count = 0

    def standard_normal(self, shape):
        # The states' normals have the draws on their last axis.
        axis = -1 if len(shape) > 2 else 0
        values = np.moveaxis(np.zeros(shape), axis, 0)
        rows = np.eye(len(values), values[0].size, -self.used_count)
        self.used_count += values[0].size
        return np.moveaxis(rows.reshape(values.shape), 0, axis)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("nugget", [0.0, 1e-2])
def test_segments_give_the_dense_posterior(name, nugget):
    kernel = KERNELS[name]
    points, values, noise = make_series(COUNT)
    noise = noise * (10 if name == "long" else 1)
    chain = StateSpaceSolver(points, split_terms(kernel)).build_operator(kernel).chain
    vectors = np.array([values, np.ones(COUNT), np.cos(points[:, 0])])
    series = SegmentedSeries(chain, nugget, values, noise, vectors[1:], INDICES)

    prior = kernel(points) + nugget * np.eye(COUNT)
    total = prior + np.diag(noise)
    np.testing.assert_allclose(series.log_det, np.linalg.slogdet(total)[1], rtol=1e-8)
    np.testing.assert_allclose(series.gram, vectors @ np.linalg.solve(total, vectors.T), atol=1e-6)

    # A draw is affine in its normals, so unit normals give the exact moments.
    coefficients = np.array([1.0, -0.7, 0.2])
    draws = series.draw_values(np.tile(coefficients, (100, 1)), UnitNormals())
    gain = np.linalg.solve(total, prior[:, INDICES])
    np.testing.assert_allclose(draws[-1], coefficients @ vectors @ gain, atol=1e-6)
    deviations = draws - draws[-1]
    expected = prior[np.ix_(INDICES, INDICES)] - prior[INDICES] @ gain
    np.testing.assert_allclose(deviations.T @ deviations, expected, atol=1e-7)


@pytest.mark.parametrize("min_length", [1, COUNT], ids=["segments", "all points"])
def test_subset_draws_with_features_have_the_dense_moments(monkeypatch, min_length):
    monkeypatch.setattr(state_space, "_MIN_MEAN_SEGMENT_LENGTH", min_length)
    points, values, noise = make_series(COUNT)
    kernels = [KERNELS["typical"], gp.Constant(c=9.0)]
    solvers = [StateSpaceSolver(points, split_terms(kernels[0])), BasisSolver(points, 1)]
    operator = SumSolver(solvers, [np.arange(COUNT)] * 2).build_operator(kernels)
    draw_count = 4000
    factorization = operator.factorize_covariance(values, noise)
    draws = np.hstack(factorization.draw_subset(INDICES, draw_count, np.random.default_rng(0)))

    prior = kernels[0](points)
    cross = np.vstack([np.full(COUNT, 3.0), prior[INDICES]])
    gain = np.linalg.solve(prior + 9.0 + np.diag(noise), cross.T)
    covariance = -cross @ gain
    covariance[0, 0] += 1
    covariance[1:, 1:] += prior[np.ix_(INDICES, INDICES)]
    sds = np.sqrt(covariance.diagonal())
    # Five standard errors, for 12 means and 78 covariances.
    tolerance = 5 / np.sqrt(draw_count)
    assert np.abs((draws.mean(axis=0) - values @ gain) / sds).max() < tolerance
    errors = (np.cov(draws.T) - covariance) / np.outer(sds, sds)
    assert np.abs(errors).max() < np.sqrt(2) * tolerance


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("sigma", [1e-3, 0.5, "per row"])
def test_long_series_has_the_serial_log_evidence_in_any_row_order(monkeypatch, name, sigma):
    points, values, noise = make_series(MIN_LONG_ROW_COUNT + 3)
    kernel = KERNELS[name]
    sigmas = np.sqrt(noise) if sigma == "per row" else sigma
    actual = gp.condition(kernel, points, values, sigma=sigmas).log_evidence
    reversed_sigmas = sigmas[::-1] if sigma == "per row" else sigma
    assert gp.condition(kernel, points[::-1], values[::-1], sigma=reversed_sigmas).log_evidence == (
        actual
    )
    monkeypatch.setattr(state_space, "MIN_LONG_ROW_COUNT", np.inf)
    expected = gp.condition(kernel, points, values, sigma=sigmas).log_evidence
    assert actual == pytest.approx(expected, rel=1e-8)


def test_tiny_lengthscale_gives_independent_points():
    points, values, noise = make_series(MIN_LONG_ROW_COUNT)
    actual = gp.condition(gp.Matern52(ls=1e-200), points, values, sigma=noise**0.5).log_evidence
    expected = -0.5 * (values**2 / (1 + noise) + np.log(2 * np.pi * (1 + noise))).sum()
    assert actual == pytest.approx(expected, rel=1e-12)


def test_increasing_inputs_are_not_sorted(monkeypatch):
    monkeypatch.delattr(np, "lexsort")
    X = np.array([[0.0, 5.0], [1.0, 3.0], [2.0, 4.0]])
    unique_inputs = UniqueInputs(X)
    np.testing.assert_array_equal(unique_inputs.points, X)
    for indices in unique_inputs.order, unique_inputs.first, unique_inputs.index:
        np.testing.assert_array_equal(indices, [0, 1, 2])


def test_posterior_does_not_share_memory_with_its_arguments():
    points, values, _ = make_series(MIN_LONG_ROW_COUNT)
    posterior = gp.condition(KERNELS["typical"], points, values, sigma=0.5)
    expected = gp.condition(KERNELS["typical"], points.copy(), values.copy(), sigma=0.5).mean([1.0])
    points += 1
    values += 1
    np.testing.assert_array_equal(posterior.mean([1.0]), expected)
