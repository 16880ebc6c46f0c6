"""Models as PyMC users write them: those that take the fast path, and those that must not."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from conftest import assert_same_posterior, sample_model

import gpppl as gp
from gpppl.analysis.analyze import analyze_model
from gpppl.analysis.predictor import LinearPredictor
from gpppl.graph.interpreter import evaluate_graph
from gpppl.utils.errors import UnsupportedModelError

RNG = np.random.default_rng(0)
X = np.linspace(0, 5, 14)[:, None]
Z = RNG.normal(size=(14, 2))
GROUP = np.arange(14) % 4
POINT_INDEX = RNG.integers(0, 5, 14)
Y = np.sin(X[:, 0]) + 0.5 * RNG.normal(size=14)
LABELS = (Y > 0).astype(int)
COUNTS = RNG.poisson(np.exp(1 + Y))
PHI = np.exp(-((X - np.arange(6)) ** 2))


def build_kernel(kind=pm.gp.cov.Matern52, tag=""):
    return pm.LogNormal(f"eta{tag}", -0.3, 0.3) ** 2 * kind(1, ls=pm.LogNormal(f"ls{tag}", 0, 0.3))


def observe_normal(mu):
    pm.Normal("y", mu, pm.LogNormal("sigma", -0.4, 0.2), observed=Y)


def add_latent_classifier():
    pm.Bernoulli(
        "y",
        p=pm.math.invlogit(pm.gp.Latent(cov_func=build_kernel()).prior("f", X)),
        observed=LABELS,
    )


def add_latent_with_linear_mean():
    mean = pm.gp.mean.Linear(pm.Normal("slope", 0, 0.3, shape=1), pm.Normal("intercept", 1, 2))
    observe_normal(
        pm.gp.Latent(mean_func=mean, cov_func=build_kernel()).prior(
            "f", pm.Data("X", X), jitter=0.01
        )
    )


def add_centered_latent():
    observe_normal(
        pm.gp.Latent(cov_func=build_kernel(pm.gp.cov.Matern12)).prior("f", X, reparameterize=False)
    )


def add_marginal_gp():
    process = pm.gp.Marginal(
        mean_func=pm.gp.mean.Constant(pm.Normal("level")), cov_func=build_kernel()
    )
    process.marginal_likelihood("y", X, Y, sigma=pm.HalfNormal("sigma"))


def add_hsgp_counts():
    f = pm.gp.HSGP(m=[10], c=2, cov_func=build_kernel()).prior("f", X)
    pm.Poisson(
        "y",
        pm.math.exp(pm.Normal("level") + f + pm.Data("log_exposure", Z[:, 0] / 5)),
        observed=COUNTS,
    )


def add_trend_and_season():
    trend = pm.gp.HSGP(m=[6], c=2, cov_func=build_kernel()).prior("trend", X)
    periodic = pm.gp.cov.Periodic(1, period=2, ls=pm.LogNormal("season_ls", 0, 0.3))
    observe_normal(
        trend
        + pm.gp.HSGPPeriodic(m=3, scale=pm.LogNormal("scale", -1, 0.3), cov_func=periodic).prior(
            "season", X
        )
    )


def add_explicit_weights():
    observe_normal(
        pm.Deterministic("f", PHI @ pm.Normal("w", 0.1, pm.LogNormal("tau", 0, 0.2), shape=6))
    )


def add_random_features():
    features = pt.exp(-((X - np.arange(6)) ** 2) / pm.LogNormal("width", 0, 0.3))
    observe_normal(pt.dot(features, pm.Normal("w", shape=6)))


def add_linear_terms_and_groups():
    pm.modelcontext(None).add_coord("group", list("abcd"))
    effects = pm.Normal("z", dims="group")[GROUP] * pm.HalfNormal("tau", 0.3)
    observe_normal(
        pm.Normal("a") + Z @ pm.Normal("b", shape=2) - effects + gp.GP("f", X, build_kernel())
    )


def add_two_gps():
    observe_normal(
        gp.GP("slow", X, build_kernel(pm.gp.cov.ExpQuad))
        + pm.gp.Latent(cov_func=build_kernel(tag="2")).prior("other", Z[:, :1])
    )


def add_indexed_gp():
    f = gp.GP("f", np.arange(6), build_kernel(pm.gp.cov.Matern32))
    pm.Binomial(
        "y", 3, logit_p=f[POINT_INDEX] + pm.Normal("b") * Z[:, 0], observed=np.minimum(COUNTS, 3)
    )


def add_hierarchy_and_potential():
    ls = pm.LogNormal("ls", pm.Normal("centre", 0, 0.3), 0.4)
    pm.Potential("penalty", -2 * ls)
    observe_normal(gp.GP("f", X, gp.Custom(lambda a, b, ls: np.exp(-np.abs(a - b.T) / ls), ls=ls)))


def add_scaled_gp():
    observe_normal(pm.LogNormal("eta", 0, 0.3) * gp.GP("f", X, gp.Matern32(ls=1)))


SUPPORTED_MODELS = [
    add_latent_classifier,
    add_latent_with_linear_mean,
    add_centered_latent,
    add_marginal_gp,
    add_hsgp_counts,
    add_trend_and_season,
    add_explicit_weights,
    add_random_features,
    add_linear_terms_and_groups,
    add_two_gps,
    add_indexed_gp,
    add_hierarchy_and_potential,
    add_scaled_gp,
]


@pytest.mark.parametrize("build", SUPPORTED_MODELS)
def test_sample_returns_consistent_deterministics(build):
    with pm.Model() as model:
        build()
        posterior = sample_model(draws=20, chains=1).posterior
    assert posterior.attrs["inference_library"] == "gpppl"
    assert set(posterior) == {x.name for x in model.unobserved_RVs}
    last_draw = {rv: posterior[rv.name].values[0, -1] for rv in model.free_RVs}
    for deterministic in model.deterministics:
        np.testing.assert_allclose(
            posterior[deterministic.name][0, -1],
            evaluate_graph(deterministic, last_draw),
            atol=1e-5,
        )


@pytest.mark.parametrize("build", SUPPORTED_MODELS)
def test_posterior_matches_nuts(build):
    with pm.Model():
        build()
        actual = sample_model(draws=500)
        expected = pm.sample(
            2500, chains=2, cores=1, target_accept=0.95, random_seed=0, progressbar=False
        )
        # Occasional divergences would make the verdict inconclusive, and are not under test.
        del expected["sample_stats"]
        assert gp.verify(expected).status == "pass"
    for name in expected.posterior:
        assert_same_posterior(actual.posterior[name], expected.posterior[name])


def add_gp(name="f"):
    return gp.GP(name, X, gp.ExpQuad(ls=1))


def add_potential_on_f():
    observe_normal(g := add_gp())
    pm.Potential("penalty", -(g**2).sum())


def add_second_likelihood():
    observe_normal(g := add_gp())
    pm.Bernoulli("z", logit_p=g, observed=LABELS)


def add_weights_in_noise():
    g = add_gp()
    pm.Normal("y", g, pm.math.exp(pm.modelcontext(None)["f_weights"][0]), observed=Y)


SEVERAL_FUNCTION_MODELS = {
    "two GPs multiplied": lambda: observe_normal(add_gp() * add_gp("g")),
    "a GP on the noise": lambda: pm.Normal("y", add_gp(), pm.math.exp(add_gp("g")), observed=Y),
    "a second likelihood": add_second_likelihood,
}
UNSUPPORTED_MODELS = {
    "a potential on f": add_potential_on_f,
    "a discrete parameter": lambda: observe_normal(add_gp() + pm.Bernoulli("switch", 0.5)),
    "a softmax over rows": lambda: pm.Poisson(
        "y", 50 * pt.special.softmax(add_gp(), axis=0), observed=COUNTS
    ),
    "f minus its mean": lambda: observe_normal((g := add_gp()) - g.mean()),
    "weights in the noise": add_weights_in_noise,
    "Student-t weights": lambda: observe_normal(PHI @ pm.StudentT("w", nu=3, shape=6)),
    "a Student-t process": lambda: observe_normal(
        pm.gp.TP(scale_func=build_kernel(), nu=3).prior("f", X)
    ),
    "ordered weights": lambda: observe_normal(
        PHI
        @ pm.Normal(
            "w", shape=6, transform=pm.distributions.transforms.ordered, initval=np.arange(6.0)
        )
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED_MODELS)
def test_explain_reports_fallback_for_unsupported_model(name, capsys):
    with pm.Model():
        UNSUPPORTED_MODELS[name]()
        gp.explain()
    assert capsys.readouterr().out.startswith("Sampler: pm.sample, because ")


@pytest.mark.parametrize("name", SEVERAL_FUNCTION_MODELS)
def test_explain_reports_fast_path_for_several_functions_or_likelihoods(name, capsys):
    with pm.Model():
        SEVERAL_FUNCTION_MODELS[name]()
        gp.explain()
    assert capsys.readouterr().out.startswith("Likelihood: y, normal")


def test_analysis_rejects_wrong_offset(monkeypatch):
    monkeypatch.setattr(
        LinearPredictor,
        "compute_offsets",
        lambda self, count, values: np.ones((count, 1)),
    )
    with pm.Model() as model, pytest.raises(UnsupportedModelError, match="its log density is"):
        add_explicit_weights()
        analyze_model(model)


def test_explain_names_the_blocks_and_solvers(capsys):
    with pm.Model():
        add_linear_terms_and_groups()
        gp.explain()
    output = capsys.readouterr().out
    assert "Normal weights z: 4; solver: weight space" in output
    assert "14 distinct inputs; solver: dense" in output
    assert "Hyperparameters: tau, eta, ls, sigma" in output


def test_pymc_conditional_reproduces_sampled_f():
    with pm.Model():
        process = pm.gp.Latent(cov_func=build_kernel())
        observe_normal(process.prior("f", X))
        idata = sample_model(draws=200, chains=1)
        assert gp.loo(idata).n_data_points == len(Y)
        process.conditional("conditional", X[:3])
        conditional = pm.sample_posterior_predictive(
            idata, var_names=["conditional"], random_seed=0, progressbar=False
        )
    np.testing.assert_allclose(
        conditional.posterior_predictive["conditional"], idata.posterior["f"][..., :3], atol=0.02
    )


@pytest.mark.parametrize("is_integrated", [False, True])
@pytest.mark.parametrize("sampler", ["nutpie", "pymc", "numpyro"])
def test_gp_samples_correctly_with_each_nuts_backend(sampler, is_integrated):
    with pm.Model() as model:
        observe_normal(
            gp.GP(
                "f",
                np.round(X),
                pm.LogNormal("eta", 0, 0.3) ** 2 * gp.Matern32(ls=pm.LogNormal("ls", 0, 0.3)),
            )
        )
    with gp.marginalize(model) if is_integrated else model:
        idata = pm.sample(
            800,
            tune=300,
            chains=2,
            cores=1,
            nuts_sampler=sampler,
            target_accept=0.9,
            random_seed=0,
            progressbar=False,
        )
        assert gp.verify(idata).status == "pass"
    stats = idata.sample_stats
    # A wrong gradient leaves NUTS correct but slow.
    assert float(stats["n_steps"].mean()) < (10 if is_integrated else 40)
