"""`priors=` and `--prior`."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import assert_mean, read_shared_table, sample_model

import gpppl
from gpppl.cli.prior_expressions import parse_priors
from gpppl.graph.interpreter import evaluate_graph
from gpppl.presets import selection
from gpppl.presets.distributions import PRIOR_FAMILIES
from gpppl.presets.specification import ModelSpecification, get_specification

X = pd.DataFrame(np.random.default_rng(0).uniform(size=(30, 2)), columns=["east", "north"])
Y = np.sin(3 * X["east"]) + np.random.default_rng(1).normal(0, 0.2, 30)
EXPRESSIONS = [
    *["Normal(-1, 2)", "StudentT(3, 1, 2)", "Cauchy(-1, 2)", "Laplace(1, 2)", "Logistic(1, 2)"],
    *["TruncatedNormal(1, 2, lower=0)", "Uniform(0, 3)", "LogNormal(1, 2)", "HalfNormal(2)"],
    *["HalfStudentT(3, 2)", "HalfCauchy(2)", "Exponential(4)", "Gamma(mu=2, sigma=3)"],
    *["InverseGamma(5, 20)", "Weibull(2, 3)", "Pareto(2, 0.1)", "Beta(2, 3)"],
]


def compute_log_density(distribution, value):
    return evaluate_graph(pm.logp(distribution, np.array(value)))


def test_every_family_keeps_its_density_through_the_saved_form():
    assert len(EXPRESSIONS) == len(PRIOR_FAMILIES)
    distributions = [parse_priors([f"intercept={text}"])["intercept"] for text in EXPRESSIONS]
    distributions.append(pm.Truncated.dist(pm.Gamma.dist(2, 3), upper=0.8))
    for distribution in distributions:
        model = gpppl.regression(X, Y, 1 * gpppl.Constant(), priors={"intercept": distribution})
        restored = ModelSpecification.from_dataset(get_specification(model).to_dataset())
        actual = compute_log_density(restored.build_model()["intercept"], 0.4)
        assert actual == pytest.approx(compute_log_density(distribution, 0.4)), distribution


def test_parser_passes_arguments_as_pymc_does():
    priors = parse_priors(["a = studentt(3, -1, 2)", "b=Gamma([2, 3], beta=4)"])
    expected = {"a": pm.StudentT.dist(3, -1, sigma=2), "b": pm.Gamma.dist([2, 3], 4)}
    for name, distribution in expected.items():
        np.testing.assert_allclose(
            compute_log_density(priors[name], 0.4), compute_log_density(distribution, 0.4)
        )


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("Gamma(1, 2)", "An example"),
        ("ls=Gamma(len('ab'), 2)", "is not a number"),
        ("ls=pm.Gamma(1, 2)", "An example"),
        ("ls=Gama(1, 2)", "Gama is not one of Normal"),
        ("ls=Gamma(1, rate=2)", "Gamma takes alpha=, beta="),
        ("ls=Gamma(1, 2, shape=1e12)", "shape must be"),
    ],
)
def test_parser_rejects_anything_but_a_distribution_of_numbers(expression, message):
    with pytest.raises(ValueError, match=message):
        parse_priors([expression])


def test_prior_shape_decides_whether_inputs_share_a_lengthscale():
    shared = gpppl.regression(X.assign(constant=1.0), Y, priors={"ls": pm.Gamma.dist(2, 3)})
    assert shared["ls"].ndim == 0
    separate = gpppl.regression(X, Y, priors={"ls": pm.Gamma.dist(2, 3, shape=2)})
    assert separate.named_vars_to_dims["ls"] == ("input",)
    wide = np.random.default_rng(0).normal(size=(30, 17))
    hierarchical = gpppl.regression(wide, Y, priors={"ls": pm.Gamma.dist(2, 3, shape=17)})
    assert "ls_scale" not in get_specification(hierarchical).priors.variables


@pytest.mark.parametrize(
    ("build_priors", "message"),
    [
        (lambda: {"length": pm.Gamma.dist(2, 3)}, "variables are: intercept, sigma, ls, eta"),
        (lambda: {"eta": pm.Normal.dist(1, 1)}, "'eta' must be positive, but its Normal prior"),
        (lambda: {"eta": pm.Uniform.dist(-1, 1)}, "runs from -1 to 1"),
        (lambda: {"eta": pm.Uniform.dist(2, 1)}, "lower < upper"),
        (lambda: {"eta": pm.Gamma.dist(-1, 1)}, "alpha must be positive"),
        (lambda: {"eta": pm.HalfNormal.dist(-1)}, "sigma"),
        (lambda: {"eta": pm.Gamma.dist(2, [1, 2])}, "is a scalar"),
        (lambda: {"ls": pm.Gamma.dist(2, 3, shape=3)}, r"has shape \(2,\), for east, north"),
        (lambda: {"eta": pm.Poisson.dist(2)}, "must be one of Normal"),
        (lambda: {"eta": pm.HalfNormal.dist(pm.Gamma.dist(2, 3))}, "must be numbers"),
        (lambda: {"eta": 2.0}, "must be a distribution"),
    ],
)
def test_invalid_priors_are_named(build_priors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gpppl.regression(X, Y, priors=build_priors())


def test_custom_prior_survives_automatic_basis(monkeypatch):
    monkeypatch.setattr(selection, "MAX_EXACT_POINTS", 20)
    kernel = gpppl.ExpQuad(active_dims=0) + gpppl.Hilbert(gpppl.ExpQuad(active_dims=1), X, m=8)
    prior = pm.Exponential.dist(4)
    model = gpppl.regression(X, Y, kernel, priors={"sigma": prior})
    assert "Hilbert" not in repr(get_specification(model).kernel)
    assert compute_log_density(model["sigma"], 0.4) == pytest.approx(np.log(4) - 1.6)


def test_disease_map_matches_stan_case_study():
    cells = read_shared_table("finland_disease.csv").query("stan_row > 0").sort_values("stan_row")
    priors = {"ls": pm.InverseGamma.dist(2.4, 14.8), "eta": pm.InverseGamma.dist(10, 10)}
    model = gpppl.regression(
        cells[["x1", "x2"]],
        cells["deaths"],
        gpppl.ExpQuad(),
        mean=0,
        exposure=cells["expected"],
        priors=priors,
    )
    posterior = sample_model(model, draws=500, chains=2, cores=1).posterior
    published = [
        (posterior["eta"], 0.726),
        (posterior["ls"], 20.8),
        (posterior["f"][..., 0], -0.092),
        (posterior["f"][..., 1], 0.221),
    ]
    for draws, expected in published:
        # The published means are of a run with an effective size of about 1,000.
        assert_mean(draws, expected, other_error=float(draws.std()) / np.sqrt(1000))
