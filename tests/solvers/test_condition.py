import numpy as np
import pandas as pd
import pytest
from conftest import read_shared_table
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import gaussian_process as sk

import gpppl as gp

K = gp.ExpQuad(ls=1)


@pytest.mark.parametrize("a", [1e-8, 1e-4, 1, 1e6])
def test_posterior_scales_with_units_of_y(a):
    posterior = gp.condition(a**2 * K, [0], [a], sigma=a / 2)
    assert posterior.mean([0])[0] / a == pytest.approx(0.8)
    assert posterior.var([0])[0] / a**2 == pytest.approx(0.2)


def test_repeated_inputs_have_one_latent_value():
    posterior = gp.condition(K, [0, 0], [1, 3], sigma=1)
    np.testing.assert_allclose([posterior.mean([0]), posterior.var([0])], [[4 / 3], [1 / 3]])
    draws = gp.condition(1e12 * K, [0, 0], [1, 3], sigma=1).draw([0, 0], 5, 0)
    assert np.isfinite(draws).all()
    assert (draws[:, 0] == draws[:, 1]).all()


def test_condition_rejects_conflicting_noise_free_repeats():
    with pytest.raises(ValueError, match="Rows 0 and 1"):
        gp.condition(K, [0, 0], [1, 3], sigma=0)
    assert gp.condition(K, [0, 0], [3, 3], sigma=0).mean([0]) == pytest.approx(3)


def test_condition_accepts_sigma_per_row():
    posterior = gp.condition(K, [0, 0], [1, 3], sigma=[1, 2])
    actual = posterior.mean([0])[0], posterior.var([0])[0], posterior.log_evidence
    np.testing.assert_allclose(actual, [7 / 9, 4 / 9, -3.880934], atol=1e-6)


def test_loo_matches_reference_with_column_shaped_y():
    posterior = gp.condition(K, [0, 1, 2], [[1], [2], [3]], sigma=0.5)
    assert posterior.log_evidence == pytest.approx(-6.636584)
    np.testing.assert_allclose(posterior.loo(), [-0.9547795, -0.7969407, -3.1093359], atol=1e-7)


def test_variance_is_nonnegative_under_rounding():
    variance = gp.condition(1e8 * K, np.arange(5), np.arange(5), sigma=1e-5).var(np.arange(5))
    assert ((variance >= 0) & (variance < 2e-10)).all()


def test_condition_reports_row_of_missing_value():
    with pytest.raises(ValueError, match="row 1"):
        gp.condition(K, [0, 1, 2], [1, np.nan, 3], sigma=1)


def test_condition_interpolates_noise_free_data():
    X = np.linspace(0, 5, 60)
    posterior = gp.condition(K, X, np.sin(X), sigma=0)
    np.testing.assert_allclose(posterior.mean(X), np.sin(X), atol=1e-6)
    assert (posterior.var(X) == 0).all()


def test_condition_matches_scikit_learn():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2))
    y = rng.normal(size=40)
    new = rng.normal(size=(7, 2))
    kernel = 2 * gp.Matern52(ls=[1, 2]) + gp.RatQuad(ls=0.5, alpha=2) * gp.ExpQuad(ls=3)
    sklearn_kernel = 2 * sk.kernels.Matern([1, 2], nu=2.5) + sk.kernels.RationalQuadratic(
        0.5, 2
    ) * sk.kernels.RBF(3)
    reference = sk.GaussianProcessRegressor(sklearn_kernel, alpha=0.09, optimizer=None).fit(X, y)
    posterior = gp.condition(kernel, X, y, sigma=0.3)
    (mean, cov) = reference.predict(new, return_cov=True)
    np.testing.assert_allclose(posterior.mean(new), mean, atol=1e-8, rtol=0)
    np.testing.assert_allclose(posterior.cov(new), cov, atol=1e-8, rtol=0)
    np.testing.assert_allclose(posterior.alpha, reference.alpha_, atol=1e-8, rtol=0)
    assert posterior.log_evidence == pytest.approx(
        reference.log_marginal_likelihood_value_, abs=1e-8
    )


@given(st.integers(0, 1000), st.integers(1, 11), st.sampled_from([K, gp.Bumps([0, 2, 4], 2.0)]))
@settings(derandomize=True, deadline=None, max_examples=25)
def test_sequential_conditioning_equals_joint_conditioning(seed, split, kernel):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 12, 12) / 2
    y = rng.normal(size=12)
    new = rng.uniform(0, 6, 4)
    joint = gp.condition(kernel, X, y, sigma=0.4, mean=1)
    first = gp.condition(kernel, X[:split], y[:split], sigma=0.4, mean=1)
    second = gp.condition(first.kernel, X[split:], y[split:], sigma=0.4, mean=first.mean)
    np.testing.assert_allclose(second.mean(new), joint.mean(new), atol=1e-9)
    np.testing.assert_allclose(second.cov(new), joint.cov(new), atol=1e-9)
    assert first.log_evidence + second.log_evidence == pytest.approx(joint.log_evidence)
    held_out = gp.condition(kernel, X[1:], y[1:], sigma=0.4, mean=1)
    assert joint.loo()[0] == pytest.approx(joint.log_evidence - held_out.log_evidence)


def test_condition_encodes_dates_as_days():
    dates = pd.date_range("2020-01-01", periods=5)
    kernel = gp.Matern32(ls=pd.Timedelta(days=2))
    by_date, by_day = (
        gp.condition(kernel, X, np.arange(5), sigma=0.1) for X in (dates, np.arange(5))
    )
    assert by_date.mean(["2020-01-07"]) == pytest.approx(by_day.mean([6]))


def test_condition_reports_required_memory_when_too_large():
    with pytest.raises(MemoryError, match=r"[\d,.]+ GB"):
        gp.condition(K, np.arange(400_000), np.zeros(400_000), sigma=1)


def test_evidence_matches_gpml_demo():
    data = read_shared_table("gpml_demo_regression.csv")
    posterior = gp.condition(
        gp.Matern32(ls=0.25), data.x, data.y, sigma=0.1, mean=lambda x: 0.5 * x + 1
    )
    assert posterior.log_evidence == pytest.approx(-11.970632)


def test_evidence_matches_mauna_loa_reference():
    data = read_shared_table("mauna_loa_co2_scripps.csv").query("year <= 2003")
    kernel = (
        66**2 * gp.ExpQuad(ls=67)
        + 2.4**2 * gp.ExpQuad(ls=90) * gp.Periodic(period=1, ls=0.65)
        + 0.66**2 * gp.RatQuad(ls=1.2, alpha=0.78)
        + 0.18**2 * gp.ExpQuad(ls=1.6 / 12)
    )
    posterior = gp.condition(kernel, data.decimal_year, data.co2 - data.co2.mean(), sigma=0.19)
    assert posterior.log_evidence == pytest.approx(-108.63267, abs=1e-4)


def test_finite_basis_variance_vanishes_far_from_centers():
    data = [-1.5, 0, 1.2, 6], [0.5, -1, 0.8, 2]
    bumps = gp.Bumps([-2, -1, 0, 1, 2], 1)
    finite, infinite = (gp.condition(k, *data, sigma=0.1) for k in (bumps, np.sqrt(np.pi / 2) * K))
    np.testing.assert_allclose(
        [finite.mean([6, 9]), finite.var([6, 9]) ** 0.5], [[8.2e-8, 0], [9.6e-8, 0]], atol=1e-9
    )
    np.testing.assert_allclose(infinite.mean([6, 9]), [1.984169, 0.022042], atol=1e-6)
    np.testing.assert_allclose(infinite.var([6, 9]) ** 0.5, [0.099603, 1.119447], atol=1e-6)
    assert (finite.log_evidence, infinite.log_evidence) == pytest.approx((-203.221893, -7.260316))
    features = bumps.features(data[0])
    covariance = np.linalg.inv(np.eye(5) + features.T @ features / 0.01)
    np.testing.assert_allclose(finite.weights[1], covariance, atol=1e-12)
    np.testing.assert_allclose(finite.weights[0], covariance @ features.T @ data[1] / 0.01)


def test_basis_is_fixed_and_rejects_inputs_outside_domain():
    X = np.linspace(-1, 1, 20)
    posterior = gp.condition(gp.approximate(K, X, domain=(-1.5, 1.5)), X, X**2, sigma=0.1)
    assert posterior.mean([0.5])[0] == pytest.approx(posterior.mean([0.5, 1.4])[0], abs=1e-12)
    for outside in (2, 3):
        with pytest.raises(ValueError, match=r"domain, \["):
            gp.condition(gp.Hilbert(K, X, 20, c=2), X, X, sigma=0.1).var([outside])
