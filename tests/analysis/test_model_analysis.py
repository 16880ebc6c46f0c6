"""Likelihoods, missing values and kernels that the analysis must represent correctly or reject."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytensor.xtensor as px
import pytest
import scipy.sparse
from conftest import assert_mean, sample_model
from scipy import special, stats

import gpppl as gp
from gpppl.analysis.analyze import analyze_model
from gpppl.graph.interpreter import evaluate_graph
from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.utils.errors import UnsupportedModelError

pytestmark = [
    pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning"),
    pytest.mark.filterwarnings("ignore:invalid value encountered in cast"),
]

cov = pm.gp.cov
X = np.linspace(0, 5, 8)
Y = np.sin(X) + 0.3 * np.random.default_rng(0).normal(size=8)
COUNTS = np.array([0, 2, 0, 1, 2, 0, 2, 1])
IS_MISSING = np.isin(np.arange(8), [0, 5])
COVARIANCE = np.exp(-np.abs(X[:, None] - X))
GRID = np.linspace(-6, 6, 2001)


def add_gp(name="f"):
    return gp.GP(name, X, gp.Matern12(ls=1))


def add_constant_gp():
    """All rows share one standard normal f, so that the posterior is one-dimensional."""
    return gp.GP("f", np.zeros(8), gp.Matern12(ls=1))


def mask_rows(y):
    return np.where(IS_MISSING, np.nan, y)


def compute_gaussian_posterior(rows, sigma):
    gain = np.linalg.solve(
        COVARIANCE[rows][:, rows] + sigma**2 * np.eye(rows.sum()), COVARIANCE[rows]
    ).T
    return gain @ Y[rows], np.diag(COVARIANCE - gain @ COVARIANCE[rows])


def compute_grid_posterior(row_densities):
    weights = stats.norm.pdf(GRID) * row_densities.prod(axis=1)
    return weights / weights.sum()


def assert_moments(draws, mean, variance):
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, variance)


def sample_fast_path(draws=250, **options):
    posterior = sample_model(draws=draws, **options).posterior
    assert posterior.attrs["inference_library"] == "gpppl"
    return posterior


@pytest.mark.parametrize(
    "observe",
    [
        lambda f: pm.TruncatedNormal("y", f, 0.3, lower=-3, observed=Y),
        lambda f: pm.TruncatedNormal("y", f, 0.3, lower=-30, upper=30, observed=Y),
        lambda f: pm.Censored("y", pm.Normal.dist(f, 0.3), lower=-30, upper=None, observed=Y),
    ],
)
def test_posterior_matches_normal_if_bound_is_distant(observe):
    with pm.Model():
        observe(add_gp())
        posterior = sample_fast_path()
    assert_moments(posterior["f"].values, *compute_gaussian_posterior(np.full(8, True), 0.3))


@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_analysis_rejects_wrong_gradient(monkeypatch, factor):
    original = SiteLikelihood.compute_gradient
    monkeypatch.setattr(
        SiteLikelihood, "compute_gradient", lambda self, f: factor * original(self, f)
    )
    with (
        pm.Model() as model,
        pytest.raises(UnsupportedModelError, match="its directional derivative is"),
    ):
        pm.Poisson("y", pt.exp(add_gp()), observed=COUNTS)
        analyze_model(model)


def test_analysis_rejects_non_finite_density():
    with pm.Model() as model, pytest.raises(UnsupportedModelError, match="could not check"):
        pm.Potential("far", pt.switch(pm.Normal("a") > 50, 0.0, -np.inf))
        pm.Normal("y", add_gp(), 0.3, observed=Y)
        analyze_model(model)


def compute_zero_inflated_poisson(f, y):
    return 0.3 * (y == 0) + 0.7 * stats.poisson.pmf(y, np.exp(f))


def compute_ordinal(f, y):
    edges = np.array([-np.inf, -1.0, 0.5, np.inf])
    return special.expit(edges[y + 1] - f) - special.expit(edges[y] - f)


COMPONENT_LIKELIHOODS = {
    "ZeroInflatedPoisson": (
        lambda f, y: pm.ZeroInflatedPoisson("y", 0.7, pt.exp(f), observed=y),
        compute_zero_inflated_poisson,
    ),
    "NormalMixture": (
        lambda f, y: pm.NormalMixture("y", [0.6, 0.4], f[:, None], [1.0, 2.0], observed=y),
        lambda f, y: 0.6 * stats.norm.pdf(y, f) + 0.4 * stats.norm.pdf(y, f, 2),
    ),
    "OrderedLogistic": (
        lambda f, y: pm.OrderedLogistic("y", f, np.array([-1.0, 0.5]), observed=y),
        compute_ordinal,
    ),
    "Categorical": (
        lambda f, y: pm.Categorical("y", logit_p=f[:, None] * np.arange(3), observed=y),
        lambda f, y: np.exp(f * y) / (1 + np.exp(f) + np.exp(2 * f)),
    ),
}


@pytest.mark.parametrize("name", COMPONENT_LIKELIHOODS)
def test_likelihood_with_components_matches_quadrature(name):
    observe, compute_density = COMPONENT_LIKELIHOODS[name]
    with pm.Model():
        observe(add_constant_gp(), COUNTS)
        posterior = sample_fast_path()
    weights = compute_grid_posterior(compute_density(GRID[:, None], COUNTS))
    mean = weights @ GRID
    assert_moments(posterior["f"].values[..., 0], mean, weights @ (GRID - mean) ** 2)


@pytest.mark.parametrize("is_marginal", [False, True])
def test_missing_gaussian_values_match_the_closed_form(is_marginal):
    with pm.Model(coords={"row": X}) as model:
        if is_marginal:
            process = pm.gp.Marginal(cov_func=cov.Matern12(1, 1.0))
            process.marginal_likelihood("y", X[:, None], mask_rows(Y), sigma=0.5, dims="row")
        else:
            pm.Normal("y", add_gp(), np.full(8, 0.5), observed=mask_rows(Y), dims="row")
        posterior = sample_fast_path()
        repeated = sample_fast_path(var_names=["y_unobserved"])
    assert set(posterior) == {x.name for x in model.unobserved_RVs}
    assert posterior["y"].dims == ("chain", "draw", "row")
    imputed = posterior["y_unobserved"].values
    np.testing.assert_array_equal(posterior["y"][..., IS_MISSING], imputed)
    np.testing.assert_array_equal(posterior["y"][1, 2, ~IS_MISSING], Y[~IS_MISSING])
    np.testing.assert_array_equal(repeated["y_unobserved"], imputed)
    mean, variance = compute_gaussian_posterior(~IS_MISSING, 0.5)
    assert_moments(imputed, mean[IS_MISSING], variance[IS_MISSING] + 0.25)


@pytest.mark.parametrize("psi", [1.0, 0.7])
def test_missing_counts_match_quadrature(psi):
    with pm.Model():
        rate = pt.exp(add_constant_gp()) * np.arange(1, 9) / 4
        if psi == 1:
            pm.Poisson("y", rate, observed=mask_rows(COUNTS))
        else:
            pm.ZeroInflatedPoisson("y", psi, rate, observed=mask_rows(COUNTS))
        imputed = sample_fast_path()["y_unobserved"]
    rates = np.exp(GRID[:, None]) * np.arange(1, 9) / 4
    densities = (1 - psi) * (COUNTS == 0) + psi * stats.poisson.pmf(COUNTS, rates)
    weights = compute_grid_posterior(densities[:, ~IS_MISSING])
    assert imputed.dtype == np.int64
    assert_mean(imputed, psi * weights @ rates[:, IS_MISSING])


def add_named_offset():
    pm.modelcontext(None).add_coord("row", X)
    return pmd.Deterministic("offset", pmd.Normal("a") * pmd.Data("x", X, dims="row")).values


def add_sparse_offset():
    design = scipy.sparse.csr_matrix(np.eye(2)[COUNTS % 2])
    return pytensor.sparse.dot(design, pm.Normal("a", shape=2))


def add_conditional_offset():
    offset = pm.Normal("a")
    return pytensor.ifelse(offset > 0, offset, 2 * offset)


@pytest.mark.parametrize(
    "add_offset", [add_named_offset, add_sparse_offset, add_conditional_offset]
)
def test_unusual_ops_take_the_fast_path(add_offset):
    with pm.Model() as model:
        pm.Normal("y", add_gp() + add_offset(), 0.3, observed=Y)
        assert set(sample_fast_path(10)) == {x.name for x in model.unobserved_RVs}


def test_lkj_prior_takes_the_fast_path():
    with pm.Model() as model:
        lower, *_ = pm.LKJCholeskyCov("lower", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        f = gp.GP("f", np.arange(8) % 2, cov.Coregion(1, B=lower @ lower.T))
        pm.Normal("y", f, 0.3, observed=Y)
    assert analyze_model(model).hyper.names == ["lower"]


def test_noise_free_regression_in_float32_takes_the_fast_path():
    with pytensor.config.change_flags(floatX="float32"), gp.regression(X, Y, sigma=0):
        assert np.isfinite(sample_fast_path(10)["ls"]).all()


class FailingOp(pytensor.graph.Op):
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, outputs):
        raise RuntimeError("no Python implementation")


def add_potential_likelihood():
    pm.Potential("likelihood", -((Y - pm.Normal("a")) ** 2).sum())


def add_named_likelihood():
    pm.modelcontext(None).add_coord("row", X)
    mean, y = (px.as_xtensor(x, dims=("row",)) for x in (add_gp(), Y))
    pmd.Normal("y", mean, 0.3, observed=y)


UNSUPPORTED_MODELS = {
    "inside a pm.Potential.*Inducing": add_potential_likelihood,
    "w, is StudentT.*pm.Normal weights": lambda: pm.Normal(
        "y", pm.StudentT("w", nu=3, shape=8), 0.3, observed=Y
    ),
    "pymc.dims.*plain PyMC distribution": add_named_likelihood,
    "can't draw from.*drop those rows": lambda: pm.CustomDist(
        "y", add_gp(), logp=lambda y, f: -((y - f) ** 2), observed=mask_rows(Y)
    ),
    "enters the density of y_unobserved and y_observed": lambda: pm.Normal(
        "z", pm.Normal("y", add_gp(), 0.3, observed=mask_rows(Y)).sum(), observed=0.0
    ),
    "raised RuntimeError .no Python implementation": lambda: pm.Normal(
        "y", add_gp() + FailingOp()(pm.Normal("a")), 0.3, observed=Y
    ),
}


@pytest.mark.parametrize("reason", UNSUPPORTED_MODELS)
def test_analysis_reports_cause_for_unsupported_model(reason):
    with pm.Model() as model, pytest.raises(UnsupportedModelError, match=reason):
        UNSUPPORTED_MODELS[reason]()
        analyze_model(model)


def compute_prior_covariance(model):
    latent_model = analyze_model(model)
    values = latent_model.hyper.evaluate_prior(latent_model.hyper.start[None])[1]
    operator = latent_model.solver.build_operator(latent_model.bind_kernels(1, values)[0])
    root = operator.multiply_root(np.eye(operator.size))[:, latent_model.unique_inputs.index]
    return root.T @ root


@pytest.mark.parametrize(
    "build_kernel",
    [
        lambda ls: cov.Exponential(1, ls),
        lambda ls: cov.WarpedInput(1, cov.Matern32(1, 1.0), lambda x, a: x / a, args=ls),
    ],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_intervention_changes_pymc_kernel_parameter(build_kernel, is_constant):
    with pm.Model() as model:
        ls = pm.Deterministic("ls", pt.exp(0.0 if is_constant else pm.Normal("log_ls")))
        pm.Normal("y", gp.GP("f", X, build_kernel(ls)), 0.3, observed=Y)
    actual = compute_prior_covariance(pm.do(model, {"ls": 3.0}))
    np.testing.assert_allclose(actual, evaluate_graph(build_kernel(3.0)(X[:, None])), atol=1e-6)


def test_pymc_kernel_selects_active_dims():
    with pm.Model() as model:
        f = gp.GP("f", np.column_stack([Y, X]), cov.Matern12(2, 1.0, active_dims=[1]))
        pm.Normal("y", f, 0.3, observed=Y)
    np.testing.assert_allclose(compute_prior_covariance(model), COVARIANCE, atol=1e-6)


@pytest.mark.parametrize("is_noise_free", [False, True])
def test_analysis_raises_on_indefinite_kernel(is_noise_free):
    def compute_covariance(left, right, ls):
        arc = np.abs((left - right.T + np.pi) % (2 * np.pi) - np.pi)
        return np.exp(-0.5 * (arc / ls) ** 2)

    angles, y = np.radians([0, 90, 180, -90]), [1.0, -1.0, 1.0, -1.0]
    with pm.Model() as model, pytest.raises(ValueError, match="not positive semidefinite"):
        kernel = gp.Custom(compute_covariance, ls=pm.Uniform("ls", 1.9, 2.1))
        f = gp.GP("f", angles, kernel, observed=y if is_noise_free else None)
        if not is_noise_free:
            pm.Normal("y", f, 0.6, observed=y)
        analyze_model(model)
