"""The analytic gradient in θ, against PyMC's gradient and against central differences."""

import numpy as np
import pymc as pm
import pytest

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.models.pymc_kernels import convert_kernel
from gpppl.solvers import dense

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (40, 3))
Y = np.sin(X[:, 0]) + 0.3 * RNG.standard_normal(40)
GROUPS = np.arange(40) % 4


def make_positive(name, shape=None):
    return pm.LogNormal(name, 0, 0.5, shape=shape)


def make_cosine_kernel():
    return convert_kernel(pm.gp.cov.Cosine(3, make_positive("ls"), active_dims=[1]), 3)


KERNELS = {
    "exp_quad": lambda: gpppl.ExpQuad(ls=make_positive("ls", 3)),
    "matern12": lambda: gpppl.Matern12(ls=make_positive("ls", 2), active_dims=[0, 2]),
    "matern32": lambda: gpppl.Matern32(ls=make_positive("ls")),
    "matern52": lambda: gpppl.Matern52(ls=make_positive("ls", 3)),
    "rat_quad": lambda: gpppl.RatQuad(ls=make_positive("ls", 3), alpha=make_positive("alpha")),
    "periodic": lambda: gpppl.Periodic(period=make_positive("p", 3), ls=make_positive("ls")),
    "composite": lambda: (
        gpppl.Matern52(ls=make_positive("a"), active_dims=0) * gpppl.ExpQuad(ls=2.0)
        + make_positive("b") * gpppl.Linear(c=pm.Normal("c"), ls=make_positive("s", 3))
    ),
    "pymc_graph": lambda: gpppl.ExpQuad(ls=make_positive("a")) * make_cosine_kernel(),
    "custom": lambda: gpppl.Custom(lambda a, b, c: (a @ b.T + c) ** 2, c=make_positive("c")),
    "polynomials": lambda: gpppl.Polynomials(2, c=0, ls=make_positive("ls"), active_dims=0),
    "hilbert": lambda: gpppl.approximate(gpppl.ExpQuad(ls=make_positive("ls"), active_dims=0), X),
    "inducing": lambda: gpppl.Inducing(gpppl.Matern32(ls=make_positive("ls", 3)), X[:7]),
}


def build_kernel_model(name, rows=slice(None)):
    with pm.Model() as model:
        kernel = make_positive("eta") ** 2 * KERNELS[name]()
        f = gpppl.GP("f", X[rows], kernel)
        slope = pm.Laplace("slope", 0, 1)
        sigma = make_positive("sigma") * (1 + GROUPS[: len(Y[rows])] / 4)
        pm.Normal("y", f + slope * X[rows, 1], sigma, observed=Y)
    return model


def build_multilevel_model(observe):
    with pm.Model() as model:
        f = gpppl.GP("f", X, make_positive("eta") * gpppl.Matern52(ls=make_positive("ls", 3)))
        g = gpppl.GP("g", np.arange(4.0), gpppl.ExpQuad(ls=make_positive("group_ls")))
        effects = pm.Normal("effects", 0, make_positive("tau", 4))
        observe(f + g[GROUPS] + effects[GROUPS] * X[:, 0] + pm.VonMises("intercept", 0, 1))
    return model


def build_marginal_model():
    with pm.Model() as model:
        covariance = make_positive("eta") * pm.gp.cov.Matern52(3, ls=make_positive("ls", 3))
        gp = pm.gp.Marginal(mean_func=pm.gp.mean.Constant(pm.Normal("c")), cov_func=covariance)
        gp.marginal_likelihood("y", X, Y, sigma=make_positive("sigma"))
    return model


def assert_gradient_matches_differences(model, row_mask=None, rtol=1e-5):
    target = analyze_model(model).build_target(row_mask)
    fitter = target.create_fitter()
    theta = target.space.start + np.random.default_rng(1).normal(0, 0.3, target.space.size)
    for _ in range(5):
        # Each call continues EP from the sites of the previous one.
        state = fitter.evaluate_local_state(theta)[1]
    gradient = target.compute_state_gradient(state)
    steps = 1e-5 * np.eye(len(theta))
    log_density = fitter.build_local_log_density(theta)
    expected = (log_density(theta + steps) - log_density(theta - steps)) / 2e-5
    np.testing.assert_allclose(gradient, expected, rtol=rtol, atol=rtol)


@pytest.mark.parametrize("name", KERNELS)
def test_gradient_of_each_kernel(name):
    assert_gradient_matches_differences(build_kernel_model(name))


def test_gradient_with_repeated_inputs_and_held_out_rows():
    model = build_kernel_model("matern52", np.arange(40) % 25)
    assert_gradient_matches_differences(model)
    assert_gradient_matches_differences(model, np.arange(40) % 7 > 0, rtol=1e-3)


def test_gradient_by_blocks_of_rows(monkeypatch):
    monkeypatch.setattr(dense, "_MAX_CACHED_DIFFERENCES", 0)
    monkeypatch.setattr(dense, "_BLOCK_SIZE", 16)
    assert_gradient_matches_differences(build_kernel_model("composite"))


def test_gradient_of_a_sum_of_blocks():
    model = build_multilevel_model(lambda mu: pm.Normal("y", mu, make_positive("s"), observed=Y))
    assert_gradient_matches_differences(model)


def test_gradient_of_ep_evidence():
    counts = np.round(3 * np.exp(Y))
    model = build_multilevel_model(
        lambda mu: pm.NegativeBinomial(
            "y", mu=np.exp(mu), alpha=make_positive("a"), observed=counts
        )
    )
    assert_gradient_matches_differences(model, rtol=1e-3)


def test_gradient_of_a_marginal_model_equals_that_of_pymc():
    model = build_marginal_model()
    latent_model = analyze_model(model)
    target = latent_model.build_target()
    theta = np.linspace(-0.5, 0.5, target.space.size)
    hyper = latent_model.hyper
    names = [model.rvs_to_values[rv].name for rv in hyper.rvs]
    point = {name: x[0] for name, x in zip(names, hyper.split_vector(theta[None]), strict=True)}
    expected = model.compile_dlogp(hyper.rvs, mode="FAST_COMPILE")(point)
    state = target.factorize_state(target.build_conditional(theta))
    np.testing.assert_allclose(target.compute_state_gradient(state), expected, rtol=1e-7)


@pytest.mark.parametrize("name", ["ExpQuad", "Matern12", "Matern32", "Matern52"])
def test_compiled_kernel_loops_equal_the_formula(name):
    points = np.random.default_rng(2).standard_cauchy((200, 3))
    kernel = getattr(gpppl, name)(ls=[0.5, 1.0, 30.0])
    # Ten rows at a time are too few pairs for the compiled loops.
    expected = np.vstack([kernel(rows, points) for rows in np.split(points, 20)])
    np.testing.assert_allclose(kernel(points), expected, rtol=1e-12, atol=1e-60)
