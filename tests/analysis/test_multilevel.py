"""Hand-written multilevel parts and `pm.gp`'s structured models are read as Gaussian blocks.

`analyze_model` compares each analysis with PyMC's log density and gradient. The tests add the
integral over the blocks, and the conversion of draws to the model's variables and back.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from conftest import assert_mean, sample_model
from scipy.stats import multivariate_normal

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.analysis.crosscheck import measure_posterior_gap
from gpppl.graph.interpreter import GraphFunction, evaluate_graph
from gpppl.posterior.fitted_model import FittedModel
from gpppl.utils.errors import UnsupportedModelError

RNG = np.random.default_rng(0)
GROUP_COUNT = 210
GROUPS = np.sort(RNG.integers(GROUP_COUNT, size=600))
RATERS = RNG.integers(6, size=len(GROUPS))
TIMES = RNG.integers(8, size=len(GROUPS)) / 4
Y = RNG.normal(size=GROUP_COUNT)[GROUPS] * (1 + TIMES) + RNG.normal(size=len(GROUPS))
RING = np.roll(np.eye(6, dtype=int), 1, axis=0) + np.roll(np.eye(6, dtype=int), -1, axis=0)
GRID = [np.linspace(0, 2, 6)[:, None], np.linspace(0, 3, 5)[:, None], np.arange(2.0)[:, None]]


def create_scale(name="tau", shape=None):
    return pm.LogNormal(name, 0, 0.4, shape=shape)


def create_kernel(name="ls"):
    return pm.gp.cov.Matern32(1, ls=create_scale(name))


def observe_normal(mean, y=Y):
    pm.Normal("y", mean, create_scale("sigma"), observed=y)


def create_correlation_root():
    return pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.LogNormal.dist(0, 0.4))[0]


def add_zero_sum():
    observe_normal(pm.Normal("a") + pm.ZeroSumNormal("effects", create_scale(), shape=6)[RATERS])


def add_zero_sum_table():
    effects = pm.ZeroSumNormal("effects", create_scale(), shape=(2, 3, 6), n_zerosum_axes=2)
    observe_normal(effects[GROUPS % 2, GROUPS % 3, RATERS])


def add_noncentered_slopes():
    effects = create_correlation_root() @ pm.Normal("effects", shape=(2, GROUP_COUNT))
    observe_normal(effects[0, GROUPS] + (pm.Normal("b") + effects[1, GROUPS]) * TIMES)


def add_centered_slopes():
    mean = pm.Normal("mean", shape=2)
    effects = pm.MvNormal("effects", mean, chol=create_correlation_root(), shape=(GROUP_COUNT, 2))
    observe_normal((effects[GROUPS] * np.column_stack([np.ones(len(Y)), TIMES])).sum(axis=1))


def add_crossed_effects():
    effects = pm.Normal("effects", 0, create_scale(), shape=GROUP_COUNT)
    slopes = pm.Normal("slopes", shape=GROUP_COUNT) * create_scale("slope_sd")
    shared = gpppl.GP("shared", TIMES, gpppl.Matern52(ls=create_scale("ls")))
    observe_normal(
        shared + effects[GROUPS] + slopes[GROUPS] * TIMES + pm.Normal("raters", shape=6)[RATERS]
    )


def add_random_walk():
    initial = pm.Normal.dist(1, 3)
    walk = pm.GaussianRandomWalk(
        "effects", pm.Normal("drift"), create_scale(), init_dist=initial, shape=6
    )
    observe_normal(walk[RATERS])


def add_random_walk_per_group():
    walks = pm.GaussianRandomWalk(
        "effects", 0, create_scale(), init_dist=pm.Normal.dist(0, 2), shape=(GROUP_COUNT, 6)
    )
    observe_normal(walks[GROUPS, RATERS])


def add_icar():
    observe_normal(pm.ICAR("effects", RING, create_scale(), zero_sum_stdev=0.01)[RATERS])


def add_icar_counts():
    field = create_scale() * pm.ICAR("effects", RING)
    pm.Poisson("y", pt.exp(pm.Normal("a") + field), observed=[3, 5, 9, 4, 0, 1])


def add_concatenated_gps():
    ls = create_scale("ls", 4)
    inputs = np.split(TIMES[:100] + np.arange(100) / 100, 4)
    curves = [
        gpppl.GP(f"f{index}", x, gpppl.Matern32(ls=ls[index]))
        if index % 2
        else pm.gp.Latent(cov_func=pm.gp.cov.Matern32(1, ls[index])).prior(f"f{index}", x[:, None])
        for index, x in enumerate(inputs)
    ]
    shared = gpppl.GP("shared", np.arange(25) // 5, gpppl.ExpQuad(ls=1))
    observe_normal(pm.Normal("a") + pt.concatenate([shared + f for f in curves]), Y[:100])


def add_grouped_kernel_counts():
    kernel = create_scale() * gpppl.Matern32(ls=create_scale("ls"), active_dims=0)
    kernel = kernel * gpppl.Indicator(active_dims=1) + gpppl.Indicator(active_dims=2)
    f = gpppl.GP("f", np.column_stack([TIMES, GROUPS, RATERS])[:150], kernel)
    pm.Poisson("y", pt.exp(pm.Normal("a") + f), observed=np.floor(np.abs(Y[:150])))


def add_latent_kron():
    process = pm.gp.LatentKron(cov_funcs=[create_kernel(f"ls{index}") for index in range(3)])
    observe_normal(pm.Normal("a") + process.prior("f", GRID), Y[:60])


def add_latent_kron_classifier():
    process = pm.gp.LatentKron(cov_funcs=[create_kernel(), create_scale() * create_kernel("ls2")])
    pm.Bernoulli("y", logit_p=process.prior("f", GRID[:2]), observed=Y[:30] > 0)


def add_kronecker_basis():
    left = np.cos(GRID[0] * np.arange(30)) * pt.exp(-create_scale("ls") * np.arange(30))
    right = np.cos(GRID[1] * np.arange(14))
    weights = pm.Normal("weights", shape=30 * 14).reshape((30, 14))
    observe_normal(create_scale() * (left @ weights @ right.T).T, Y[:30].reshape(5, 6))


def add_marginal_kron():
    kernels = [create_kernel(), pm.gp.cov.Cosine(1, create_scale("period"))]
    process = pm.gp.MarginalKron(mean_func=pm.gp.mean.Constant(pm.Normal("a")), cov_funcs=kernels)
    process.marginal_likelihood("y", GRID[:2], Y[:30], sigma=create_scale("sigma"))


def add_sparse_gp(method):
    mean = pm.gp.mean.Constant(pm.Normal("a"))
    process = pm.gp.MarginalApprox(method, mean_func=mean, cov_func=create_kernel())
    process.marginal_likelihood("y", TIMES[:40, None], GRID[0], Y[:40], sigma=create_scale("sigma"))


def add_matrix_of_curves():
    features = np.cos(np.outer(np.arange(10), np.arange(4)) / 3)
    deviations = pm.Normal("effects", shape=(4, 3)) * create_scale(shape=3)
    shared = features @ pm.Normal("shared", shape=4)
    observe_normal(shared[:, None] + features @ deviations, Y[:30].reshape(10, 3))


MODELS = {
    "zero sum": (add_zero_sum, {"tau", "sigma"}),
    "zero-sum table": (add_zero_sum_table, {"tau", "sigma"}),
    "noncentered slopes": (add_noncentered_slopes, {"root", "sigma"}),
    "centered slopes": (add_centered_slopes, {"mean", "root", "sigma"}),
    "crossed effects": (add_crossed_effects, {"tau", "slope_sd", "ls", "sigma"}),
    "random walk": (add_random_walk, {"drift", "tau", "sigma"}),
    "random walk per group": (add_random_walk_per_group, {"tau", "sigma"}),
    "icar": (add_icar, {"tau", "sigma"}),
    "icar counts": (add_icar_counts, {"tau"}),
    "concatenated gps": (add_concatenated_gps, {"ls", "sigma"}),
    "grouped kernel counts": (add_grouped_kernel_counts, {"tau", "ls"}),
    "latent kron": (add_latent_kron, {"ls0", "ls1", "ls2", "sigma"}),
    "latent kron classifier": (add_latent_kron_classifier, {"ls", "tau", "ls2"}),
    "kronecker basis": (add_kronecker_basis, {"ls", "tau", "sigma"}),
    "marginal kron": (add_marginal_kron, {"ls", "period", "a", "sigma"}),
    "matrix of curves": (add_matrix_of_curves, {"tau", "sigma"}),
} | {
    method: (lambda method=method: add_sparse_gp(method), {"a", "ls", "sigma"})
    for method in ("FITC", "VFE", "DTC")
}
LINEAR_COST_MODELS = {
    "noncentered slopes",
    "centered slopes",
    "crossed effects",
    "random walk per group",
    "concatenated gps",
    "grouped kernel counts",
}


@pytest.mark.parametrize("name", MODELS)
def test_analysis_matches_model_density(name):
    add_variables, hyperparameter_names = MODELS[name]
    with pm.Model() as model:
        add_variables()
    latent_model = analyze_model(model)
    assert set(latent_model.hyper.names) == hyperparameter_names
    if name in LINEAR_COST_MODELS:
        assert latent_model.solver.plan.rank < 20
        assert latent_model.solver.plan.layout.sizes.max() <= 25
    if "kron" in name:
        assert latent_model.blocks[0].solver.display_name == "Kronecker"
    rng = np.random.default_rng(1)
    theta = latent_model.hyper.start + rng.normal(0, 0.2, len(latent_model.hyper.start))
    assert measure_posterior_gap(latent_model, theta, rng) < 1e-5
    if latent_model.likelihood.is_gaussian and latent_model.solver.supports_gradient:
        target = latent_model.build_target()
        gradient = target.compute_state_gradient(
            target.factorize_state(target.build_conditional(theta))
        )
        steps = 1e-5 * np.eye(len(theta))
        changes = target.compute_log_density(theta + steps) - target.compute_log_density(
            theta - steps
        )
        np.testing.assert_allclose(gradient, changes / 2e-5, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["zero sum", "random walk", "icar", "vectors"])
def test_draws_match_conjugate_posterior(kind):
    steps = np.arange(6)
    laplacian = 2 * np.eye(6) - RING
    correlation = np.array([[1.0, 0.6], [0.6, 2.0]])
    create_effects, mean, covariance = {
        "zero sum": (
            lambda: pm.ZeroSumNormal("effects", 2, shape=6),
            np.zeros(6),
            4 * (np.eye(6) - 1 / 6),
        ),
        "random walk": (
            lambda: pm.GaussianRandomWalk(
                "effects", 0.5, 2, init_dist=pm.Normal.dist(1, 3), shape=6
            ),
            1 + 0.5 * steps,
            9 + 4 * np.minimum.outer(steps, steps),
        ),
        "icar": (
            lambda: pm.ICAR("effects", RING, 2, zero_sum_stdev=0.1),
            np.zeros(6),
            np.linalg.inv(laplacian / 4 + 1 / 0.6**2),
        ),
        "vectors": (
            lambda: pm.MvNormal("effects", [1, -1], correlation, shape=(3, 2)),
            np.tile([1, -1], 3),
            np.kron(np.eye(3), correlation),
        ),
    }[kind]
    design = np.eye(6)[RATERS[:9]]
    with pm.Model() as model:
        pm.Normal("y", create_effects().ravel()[RATERS[:9]], 1.5, observed=Y[:9])
    result = sample_model(model)
    marginal = design @ covariance @ design.T + 1.5**2 * np.eye(9)
    gain = covariance @ design.T @ np.linalg.inv(marginal)
    expected_mean = mean + gain @ (Y[:9] - design @ mean)
    draws = result.posterior["effects"].values.reshape(4, -1, 6)
    assert_mean(draws, expected_mean)
    assert_mean((draws - expected_mean) ** 2, np.diag(covariance - gain @ design @ covariance))
    fit = FittedModel(result, model)
    operator = fit.build_operator(0)
    f = operator.multiply_root(fit.compute_weights(0, operator)) + fit.compute_site_offsets(0)
    np.testing.assert_allclose(f[fit.latent_model.unique_inputs.index], draws[0, 0, RATERS[:9]])
    if kind != "icar":
        expected = multivariate_normal(design @ mean, marginal).logpdf(Y[:9])
        assert gpppl.evidence(result, model=model).log_evidence == pytest.approx(expected)


@pytest.mark.parametrize("name", ["latent kron", "matrix of curves", "concatenated gps"])
def test_draws_have_consistent_deterministics(name):
    with pm.Model() as model:
        MODELS[name][0]()
    fixed = {rv: np.ones(rv.type.shape) for rv in model.free_RVs if rv.name in MODELS[name][1]}
    model = pm.do(model, fixed, make_interventions_shared=False)
    result = sample_model(model, draws=5, chains=1)
    posterior = result.posterior
    assert posterior.attrs["inference_library"] == "gpppl"
    assert result.observed_data["y"].ndim == model["y"].ndim
    last_draw = {rv: posterior[rv.name].values[0, -1] for rv in model.free_RVs}
    for deterministic in model.deterministics:
        expected = evaluate_graph(deterministic, last_draw)
        np.testing.assert_allclose(posterior[deterministic.name][0, -1], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["coregion", "periodic", "levels", "inducing", "custom"])
def test_grouped_graph_matches_solver_and_has_gradient(name):
    table = pd.DataFrame({"t": TIMES, "id": GROUPS // 3, "rater": RATERS.astype(str)})[:120]
    with pm.Model() as model:
        ls = create_scale("ls")
        curve = gpppl.Matern12(ls=ls, active_dims="t")
        within = {
            "coregion": lambda: curve * gpppl.Coregion(B=ls * np.eye(6) + 1, active_dims="rater"),
            "periodic": lambda: gpppl.Periodic(period=1.3, ls=ls, active_dims="t") * curve,
            "levels": lambda: gpppl.Linear(c=0, ls=ls, active_dims=["t", "rater"]),
            "inducing": lambda: gpppl.Inducing(curve, table[:3]),
            "custom": lambda: gpppl.Custom(lambda a, b, c: a @ b.T + c, c=ls, active_dims="t"),
        }[name]()
        f = gpppl.GP("f", table, within * gpppl.Indicator(active_dims="id") + curve)
        observe_normal(f, Y[:120])
    latent_model = analyze_model(model)
    assert latent_model.blocks[0].solver.display_name == "grouped"
    assert (
        measure_posterior_gap(latent_model, latent_model.hyper.start, np.random.default_rng(1))
        < 1e-5
    )
    weights = np.random.default_rng(2).normal(size=latent_model.blocks[0].size)
    total = (f * Y[:120]).sum()
    evaluate = GraphFunction([ls], [total, pt.grad(total, ls)], {model["f_weights"]: weights})
    (upper, _), (lower, _), (_, gradient) = (evaluate(np.array(x)) for x in (1.001, 0.999, 1.0))
    assert gradient == pytest.approx((upper - lower) / 0.002, rel=1e-3)


def test_large_kronecker_classifier_is_unsupported():
    grid = [np.arange(40.0)[:, None]] * 2
    with pm.Model() as model:
        f = pm.gp.LatentKron(cov_funcs=[create_kernel(), create_kernel("ls2")]).prior("f", grid)
        pm.Bernoulli("y", logit_p=f, observed=np.arange(1600) % 2)
    with pytest.raises(UnsupportedModelError, match="Kronecker"):
        analyze_model(model)


def test_uncertain_input_per_row_is_unsupported():
    with pm.Model() as model:
        inputs = TIMES[:50] + pm.Normal("errors", 0, 0.1, shape=50)
        process = pm.gp.Marginal(cov_func=create_kernel())
        process.marginal_likelihood("y", inputs[:, None], Y[:50], sigma=0.5)
    with pytest.raises(UnsupportedModelError, match="errors gives its covariance"):
        analyze_model(model)
