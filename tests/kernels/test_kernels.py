import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpppl as gp
from gpppl.graph.interpreter import evaluate_graph
from gpppl.kernels.approximations import find_approximations
from gpppl.models.pymc_kernels import convert_kernel

X = np.random.default_rng(0).normal(size=(9, 3))
PARAMETERS = {
    "ExpQuad": {"ls": [0.5, 1, 2]},
    "Matern12": {"ls": 0.7},
    "Matern32": {"ls": [0.5, 2], "active_dims": [0, 2]},
    "Matern52": {"ls": 1.3},
    "RatQuad": {"ls": 0.8, "alpha": 1.7},
    "Periodic": {"period": 1.3, "ls": 0.6},
    "Linear": {"c": 0.4},
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_formulas_match_pymc_in_numpy_and_pytensor(name):
    kernel = getattr(gp, name)(**PARAMETERS[name])
    pymc_kernel = getattr(pm.gp.cov, name)(3, **PARAMETERS[name])
    expected = pymc_kernel(X, X[:4] + 0.1).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(kernel(X, X[:4] + 0.1), expected, atol=1e-9)
    symbolic = kernel.bind_parameters(pt.as_tensor(value) for value in kernel.get_parameters())
    np.testing.assert_allclose(evaluate_graph(symbolic(X, X[:4] + 0.1)), expected, atol=1e-9)
    np.testing.assert_allclose(kernel.diag(X), np.diag(kernel(X)))


def test_convert_kernel_accepts_pymc_kernels_and_functions():
    cov = pm.gp.cov
    pymc_kernel = 2.0 * cov.Matern32(3, ls=1.5) * cov.Cosine(
        3, ls=2, active_dims=[1]
    ) + cov.Constant(0.3)
    with pm.Model():
        kernel = convert_kernel(pymc_kernel, 3)
    np.testing.assert_allclose(
        evaluate_graph(kernel(X)), pymc_kernel(X).eval(mode="FAST_COMPILE"), atol=1e-8
    )
    np.testing.assert_allclose(convert_kernel(lambda a, b: a @ b.T, 3)(X), X @ X.T)


def test_kernel_is_accurate_at_large_inputs():
    row = gp.ExpQuad(ls=1)(1.7e9 + np.arange(3))[0]
    np.testing.assert_allclose(row, [1, 0.6065307, 0.1353353], atol=1e-7)


def test_gradient_is_finite_at_zero_distance():
    ls = pt.dscalar()
    gradient = pytensor.grad(gp.Matern32(ls=ls)([0, 0, 1]).sum(), ls)
    assert evaluate_graph(gradient, {ls: np.array(1.0)}) == pytest.approx(2.1230545)


LEAVES = st.builds(
    lambda name, ls: getattr(gp, name)(
        ls=ls, **{"RatQuad": {"alpha": 0.7}, "Periodic": {"period": 2}}.get(name, {})
    ),
    st.sampled_from([name for name in PARAMETERS if name != "Linear"]),
    st.floats(0.1, 10),
)
KERNELS = st.recursive(
    LEAVES,
    lambda k: st.builds(
        lambda a, b, c, add: c * a + b if add else a * b, k, k, st.floats(0.1, 5), st.booleans()
    ),
    max_leaves=4,
)


@given(KERNELS, st.floats(-1e6, 1e6))
@settings(derandomize=True, deadline=None, max_examples=40)
def test_stationary_combination_is_shift_invariant_covariance(kernel, shift):
    K = kernel(X)
    assert np.linalg.eigvalsh(K).min() > -1e-10 * K.max()
    np.testing.assert_allclose(kernel(X + shift), K, atol=1e-6 * K.max())
    np.testing.assert_allclose(sum(term(X) for term in kernel.get_named_terms().values()), K)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gp.ExpQuad(ls=-1), "positive"),
        (lambda: gp.ExpQuad()(X), "needs ls="),
        (lambda: gp.ExpQuad(ls=[1, 2])(X), "2 values for 3"),
        (lambda: gp.ExpQuad(ls=1, active_dims=5)(X), "3 column"),
        (lambda: -1 * gp.ExpQuad(ls=1), "≥ 0"),
        (lambda: gp.Features(lambda x: x - x.mean())(X), "must be row-wise"),
        (lambda: gp.Hilbert(gp.ExpQuad(ls=1), X, 100), "Inducing"),
    ],
)
def test_kernel_reports_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_scaled_bumps_converge_to_exp_quad():
    np.testing.assert_allclose(
        gp.scaled_bumps(100)([0], [0, 1]), [[1.2533141, 0.7601735]], atol=1e-7
    )
    grid = np.linspace(-2, 2, 21)
    limit = np.sqrt(np.pi / 2) * gp.ExpQuad(ls=1)
    errors = [np.abs(gp.scaled_bumps(n)(grid) - limit(grid)).max() for n in (4, 16, 64, 256)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 1e-10


@pytest.mark.parametrize("tol", [0.05, 0.002])
@pytest.mark.parametrize(
    ("kernel", "input_count"),
    [
        (gp.ExpQuad(ls=0.3), 1),
        (gp.ExpQuad(ls=[0.5, 2]), 2),
        (gp.Matern12(ls=2), 1),
        (3 * gp.Matern32(ls=0.4) + gp.Linear(c=0), 1),
        (gp.Matern52(ls=1.5), 2),
        (gp.RatQuad(ls=1, alpha=2), 1),
        (gp.ExpQuad(ls=2) * gp.Periodic(period=0.3, ls=0.5), 1),
        (gp.ExpQuad(ls=2), 5),
    ],
    ids=repr,
)
def test_approximate_meets_tolerance(kernel, input_count, tol):
    points = np.random.default_rng(1).uniform(-1, 1, (150, input_count))
    features = gp.approximate(kernel, points, tol).features(points)
    assert np.abs(features @ features.T - kernel(points)).max() <= tol * kernel(points).max()


def test_approximate_covers_central_prior_interval():
    points = np.linspace(0, 1, 80)
    with pm.Model():
        (basis,) = find_approximations(
            gp.approximate(gp.Matern52(ls=pm.LogNormal("ls", -1, 0.5)), points)
        )
    np.testing.assert_allclose(
        basis.ls_range, np.exp(-1 + 0.5 * np.array([-1.645, 1.645])), rtol=0.08
    )
    for ls in basis.ls_range:
        assert (
            np.abs(basis.bind_parameters(iter([ls]))(points) - gp.Matern52(ls=ls)(points)).max()
            < 0.01
        )


def test_random_fourier_features_converge():
    kernel = gp.Matern32(ls=[1, 2, 3])
    assert np.abs(gp.RandomFourier(kernel, X, 8000)(X) - kernel(X)).max() < 4 / np.sqrt(8000)
