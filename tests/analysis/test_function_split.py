"""Hand-written models with several latent functions, or several observed variables."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from conftest import assert_mean, sample_model

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.solvers.contrasts import ContrastSolver
from gpppl.utils.errors import UnsupportedModelError

X = np.linspace(0, 5, 20)
RNG = np.random.default_rng(0)
Y = np.sin(X) + 0.1 * np.exp(X / 3) * RNG.normal(size=20)
LABELS = RNG.integers(3, size=20)
COUNTS = RNG.poisson(2, size=20)


def add_gp(name, library="gpppl", inputs=X, ls=None):
    ls = pm.LogNormal(f"{name}_ls", 0, 0.3) if ls is None else ls
    if library == "gpppl":
        return gpppl.GP(name, inputs, gpppl.Matern52(ls=ls))
    covariance = pm.gp.cov.Matern52(1, ls=ls)
    if library == "hsgp":
        return pm.gp.HSGP(m=[16], c=2.0, cov_func=covariance).prior(name, inputs[:, None])
    return pm.gp.Latent(cov_func=covariance).prior(name, inputs[:, None])


@pytest.mark.parametrize("library", ["gpppl", "latent", "hsgp"])
def test_softmax_is_read_with_one_shared_prior(library):
    with pm.Model() as model:
        ls = pm.LogNormal("ls")
        logits = pt.stack([add_gp(f"f{index}", library, ls=ls) for index in range(3)], axis=1)
        intercepts = pm.Normal("intercepts", shape=3)
        pm.Categorical("y", p=pm.math.softmax(logits + intercepts, axis=1), observed=LABELS)
    latent_model = analyze_model(model)
    assert isinstance(latent_model.solver, ContrastSolver)
    assert list(latent_model.solver.prior_indices) == [0, 0, 0]
    assert latent_model.hyper.names == ["ls", "intercepts"]


def observe_noise(library):
    log_sigma = pm.Normal("b") + add_gp("g", library)
    pm.Normal("y", pm.Normal("a") * X + add_gp("f", library), pt.exp(log_sigma), observed=Y)


def observe_dispersion(library):
    f, g = add_gp("f", library), add_gp("g", library)
    pm.NegativeBinomial("y", pt.exp(f), pt.exp(g), observed=COUNTS)


def observe_zero_inflation(library):
    f, g = add_gp("f", library), add_gp("g", library)
    pm.ZeroInflatedPoisson("y", pt.sigmoid(g), pt.exp(f), observed=COUNTS)


def observe_reference_class(library):
    logits = [np.zeros(len(X)), add_gp("f", library), add_gp("g", library)]
    pm.Categorical("y", logit_p=pt.stack(logits, axis=1), observed=LABELS)


def observe_overlapping_sums(library):
    f, g = add_gp("f", library), add_gp("g", library)
    pm.Normal("y", f + g, pt.exp(g), observed=Y)


def observe_two_variables(library):
    f, g = add_gp("f", library), add_gp("g", library)
    pm.Normal("y", f, 0.3, observed=Y)
    pm.Poisson("counts", pt.exp(f + g), observed=COUNTS)


@pytest.mark.parametrize(
    ("observe", "library"),
    [
        (observe_noise, "gpppl"),
        (observe_noise, "hsgp"),
        (observe_dispersion, "gpppl"),
        (observe_zero_inflation, "latent"),
        (observe_reference_class, "gpppl"),
        (observe_overlapping_sums, "gpppl"),
        (observe_two_variables, "latent"),
    ],
)
def test_two_functions_leave_only_lengthscales_as_hyperparameters(observe, library):
    with pm.Model() as model:
        observe(library)
    latent_model = analyze_model(model)
    assert latent_model.predictor.function_count == 2
    assert not isinstance(latent_model.solver, ContrastSolver)
    assert sorted(latent_model.hyper.names) == ["f_ls", "g_ls"]


def test_functions_with_other_kernels_do_not_share_a_prior():
    with pm.Model() as model:
        ls = pm.LogNormal("ls")
        f = gpppl.GP("f", X, gpppl.Matern52(ls=ls))
        pm.Normal("y", f, pt.exp(gpppl.GP("g", X, gpppl.Matern32(ls=ls))), observed=Y)
    assert list(analyze_model(model).solver.prior_indices) == [0, 1]


def test_functions_that_couple_rows_are_refused():
    with pm.Model() as model:
        g = add_gp("g")
        pm.Normal("y", add_gp("f"), pt.exp(g - g.mean()), observed=Y)
    with pytest.raises(UnsupportedModelError, match="other rows"):
        analyze_model(model)


def test_shared_gp_on_other_rows_matches_closed_form():
    rows = np.array([1, 4, 4, 9, 15])
    z = np.array([1.0, 0.2, 0.5, -0.3, -1.2])
    with pm.Model() as model:
        f = add_gp("f", ls=1.0)
        g = add_gp("g", inputs=X[rows], ls=2.0)
        pm.Normal("y", f, 0.5, observed=Y)
        pm.Normal("z", f[rows] + g, 0.7, observed=z)
    idata = sample_model(model, 500)
    prior = gpppl.Matern52(ls=1.0)(X[:, None])
    design = np.vstack([np.eye(len(X)), np.eye(len(X))[rows]])
    covariance = design @ prior @ design.T + np.diag([0.25] * len(X) + [0.49] * len(rows))
    covariance[len(X) :, len(X) :] += gpppl.Matern52(ls=2.0)(X[rows, None])
    inverse = np.linalg.inv(covariance)
    alpha = inverse @ np.append(Y, z)
    assert_mean(idata.posterior["f"], prior @ design.T @ alpha)
    assert gpppl.verify(idata, model=model).status == "pass"
    precisions = inverse.diagonal()
    expected = 0.5 * (np.log(precisions / (2 * np.pi)) - alpha**2 / precisions)
    np.testing.assert_allclose(gpppl.loo(idata, model=model).elpd_i, expected, atol=0.1)


def test_missing_values_are_drawn_with_their_own_noise():
    y = np.where(np.isin(np.arange(len(X)), [2, 17]), np.nan, Y)
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", add_gp("f", ls=1.0), pt.exp(add_gp("g", ls=2.0) - 1), observed=y)
    posterior = sample_model(model, 300).posterior
    errors = (posterior["y"].values - posterior["f"].values) / np.exp(posterior["g"].values - 1)
    assert_mean(errors[..., [2, 17]] ** 2, 1.0)
