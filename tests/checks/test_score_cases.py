"""Scores with tied times, few draws, influential rows and unnormalised priors."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from conftest import make_sine_data, sample_model
from pymc.distributions import transforms
from scipy import stats
from scipy.special import logsumexp

import gpppl as gp
from gpppl.samplers.run import Runner
from gpppl.utils.errors import UnsupportedModelError

X, Y = make_sine_data(12)
TIMES = np.repeat(np.arange(0.0, 12, 2), 2)
LEVELS = np.repeat([1.5, -1, 0.5, 2, -1.5, 1], 2) + np.tile([0.05, -0.05], 6)


def compute_log_evidence(x, y, ls):
    covariance = np.exp(-0.5 * ((x[:, None] - x) / ls) ** 2) + 0.01 * np.eye(len(x))
    return stats.multivariate_normal(cov=covariance).logpdf(y)


def fit_series(x, y, ls):
    with pm.Model() as model:
        pm.Normal("y", gp.GP("f", x, gp.ExpQuad(ls=ls)), 0.1, observed=y)
    return {"idata": sample_model(model, 5), "model": model}


@pytest.mark.parametrize("method", ["approx", "exact"])
def test_leave_future_out_excludes_rows_with_tied_times(method):
    result = gp.leave_future_out(**fit_series(TIMES, LEVELS, 1), min_observations=8, method=method)
    assert result.elpd == pytest.approx(-8.349, abs=1e-3)


@pytest.mark.parametrize("x", [TIMES, np.arange(12.0)], ids=["tied", "distinct"])
def test_leave_future_out_matches_closed_form_with_long_horizon(x):
    y = np.sin(x) + 0.1 * np.arange(12)
    shuffled = np.random.default_rng(0).permutation(12)
    fitted = fit_series(x[shuffled], y[shuffled], 2)
    expected = []
    for origin in range(7, 10):
        past = np.flatnonzero(x < x[origin])
        rows = np.append(past, np.arange(origin, origin + 3))
        expected.append(
            compute_log_evidence(x[rows], y[rows], 2) - compute_log_evidence(x[past], y[past], 2)
        )
    result = gp.leave_future_out(**fitted, min_observations=7, horizon=3)
    np.testing.assert_allclose(result.elpd_i, expected, atol=1e-3)


def test_leave_future_out_excludes_tied_times_with_poisson_likelihood():
    with pm.Model():
        f = gp.GP("f", [0, 0, 50, 50], gp.ExpQuad(ls=1))
        pm.Poisson("y", pm.math.exp(f), observed=[1, 2, 4, 4])
        result = gp.leave_future_out(sample_model(draws=20), 2)
    rates = np.exp(stats.norm.ppf((np.arange(9999) + 0.5) / 9999))
    np.testing.assert_allclose(result.elpd_i, np.log(stats.poisson.pmf(4, rates).mean()), atol=0.1)


def build_regression(make_ls=lambda: pm.LogNormal("ls")):
    with pm.Model() as model:
        pm.Normal("y", gp.GP("f", X, gp.ExpQuad(ls=make_ls())), 0.3, observed=Y)
    return model


def test_loo_reports_nan_pareto_k_with_few_draws():
    idata = sample_model(model := build_regression(), 5)
    with pytest.warns(gp.ConvergenceWarning, match="Pareto k is unknown with 20 draws"):
        result = gp.loo(idata, model=model)
    assert result.warning
    assert result.pareto_k.isnull().all()


def test_loo_sets_arviz_fields():
    idata = sample_model(model := build_regression(), 100)
    result = gp.loo(idata, model=model)
    terms = stats.norm.logpdf(Y, idata.posterior["f"].values, 3.0)
    idata["log_likelihood"] = az.dict_to_dataset({"y": terms})
    expected = az.loo(idata)
    assert (result.good_k, result.n_samples) == (expected.good_k, expected.n_samples)
    assert result.observed.equals(expected.observed)
    assert result.p_loo_i.sum() == pytest.approx(result.p)


@pytest.mark.parametrize("outlier", [12, 20, 30])
def test_loo_matches_quadrature_with_influential_count(outlier):
    y = np.array([2, 3, outlier])
    with pm.Model():
        f = gp.GP("f", [0, 0, 1], pm.LogNormal("eta", 0, 0.5) ** 2 * gp.ExpQuad(ls=3))
        pm.Poisson("y", pm.math.exp(f), observed=y)
        result = gp.loo(sample_model(draws=100))
    grid = np.stack(np.meshgrid(*[np.linspace(-3, 6, 181)] * 2), axis=-1).reshape(-1, 2)
    normals = np.linspace(-5, 5, 41)
    etas = np.exp(0.5 * normals)
    normal = stats.multivariate_normal(cov=gp.ExpQuad(ls=3)([0, 1]))
    densities = np.array([normal.logpdf(grid / eta) - 2 * np.log(eta) for eta in etas])
    log_prior = logsumexp(densities - normals[:, None] ** 2 / 2, axis=0)
    terms = stats.poisson.logpmf(y, np.exp(grid[:, [0, 0, 1]])).T
    log_joint = log_prior + terms.sum(axis=0)
    expected = logsumexp(log_joint) - logsumexp(log_joint - terms, axis=1)
    np.testing.assert_allclose(result.elpd_i, expected, atol=0.2)
    assert not result.warning


def truncate_by_potential():
    ls = pm.LogNormal("ls")
    pm.Potential("bound", pm.math.switch(ls > 1, 0, -np.inf))
    return ls


@pytest.mark.parametrize(
    "make_ls",
    [
        truncate_by_potential,
        lambda: pm.Normal("ls", transform=transforms.log, initval=1),
        lambda: pm.math.exp(
            pm.Normal("ls", transform=transforms.ordered, initval=[-1, 0, 1], shape=3)[1]
        ),
        lambda: pm.math.exp(pm.VonMises("ls", 0, 1)),
        lambda: pm.Uniform("ls", 0, 4, default_transform=transforms.Interval(0, 3)),
        lambda: pm.math.exp(pm.CustomDist("ls", logp=lambda value: -(value**2))),
    ],
    ids=["potential", "log", "ordered", "circular", "interval", "custom"],
)
def test_evidence_rejects_unnormalized_prior(make_ls):
    model = build_regression(make_ls)
    values = np.broadcast_to(
        [1.2, 1.5, 2.0] if model["ls"].ndim else 1.5, (1, 2, *model["ls"].type.shape)
    )
    with pytest.raises(UnsupportedModelError, match=r"normalised, but .* of ls\b"):
        gp.evidence(az.from_dict({"posterior": {"ls": values}}), model=model)


def test_evidence_is_invariant_to_support_preserving_transform():
    model = build_regression(lambda: pm.LogNormal("ls", default_transform=transforms.log_exp_m1))
    result = gp.evidence(sample_model(model, 10), model=model)
    scales = np.exp(stats.norm.ppf((np.arange(400) + 0.5) / 400))
    terms = [gp.condition(gp.ExpQuad(ls=ls), X, Y, sigma=0.3).log_evidence for ls in scales]
    expected = logsumexp(terms) - np.log(400)
    assert result.log_evidence == pytest.approx(expected, abs=4 * result.mcse + 0.01)


def test_kfold_stops_on_interrupt(monkeypatch):
    fitted = fit_series(X, Y, 1)
    run = Runner.draw_samples
    results = []

    def run_and_interrupt(self, *arguments):
        results.append(run(self, *arguments))
        results[-1].interrupted = True
        return results[-1]

    monkeypatch.setattr(Runner, "draw_samples", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        gp.kfold(**fitted, k=3)
    assert len(results) == 1


def observe_zero_inflated_poisson(f, y):
    pm.ZeroInflatedPoisson("y", psi=0.7, mu=pm.math.exp(f), observed=y)


def observe_poisson_mixture(f, y):
    components = [pm.Poisson.dist(pm.math.exp(f)), pm.Poisson.dist(4 * pm.math.exp(f))]
    pm.Mixture("y", [0.7, 0.3], components, observed=y)


def observe_poisson(f, y):
    pm.Poisson("y", pm.math.exp(f), observed=y)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("has_missing", [False, True], ids=["complete", "missing"])
@pytest.mark.parametrize(
    ("observe", "weights", "factors"),
    [
        (observe_poisson, [1.0], [1.0]),
        (observe_zero_inflated_poisson, [0.7, 0.3], [1.0, 0.0]),
        (observe_poisson_mixture, [0.7, 0.3], [1.0, 4.0]),
    ],
    ids=["poisson", "zero-inflated", "mixture"],
)
def test_loo_pit_matches_quadrature_for_counts(observe, weights, factors, has_missing):
    # The inputs are far apart, so each row's leave-one-out distribution is its prior predictive.
    y = np.ma.masked_array([0, 1, 3, 0, 2, 6], mask=(np.arange(6) == 1) & has_missing)
    with pm.Model():
        f = gp.GP("f", 50 * np.arange(6), 0.5**2 * gp.ExpQuad(ls=1), mean=0.5)
        observe(f, y if has_missing else y.data)
        pit = gp.loo_pit(sample_model(draws=250), random_seed=3)
    counts = y.compressed()
    rates = np.exp(0.5 + 0.5 * stats.norm.ppf((np.arange(999) + 0.5) / 999))
    component_rates = np.multiply.outer(rates, factors)
    lower, upper = (
        stats.poisson.cdf(k[:, None, None], component_rates).mean(axis=1) @ weights
        for k in (counts - 1, counts)
    )
    expected = lower + np.random.default_rng(3).random(len(counts)) * (upper - lower)
    # The standard error of a fraction of 1,000 draws is at most 0.016.
    np.testing.assert_allclose(pit, expected, atol=0.07)


def test_loo_pit_rejects_likelihood_without_random_method():
    with pm.Model():
        f = gp.GP("f", X, gp.ExpQuad(ls=1))
        pm.CustomDist("y", f, logp=lambda value, mu: -((value - mu) ** 4), observed=Y)
        with pytest.raises(UnsupportedModelError, match="loo_pit needs random draws of y"):
            gp.loo_pit(sample_model(draws=10))
