"""`sample` finds and weights every mode of the hyperparameters, and `verify` checks that it did."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from conftest import assert_mean, sample_model
from hard_problems import FAMILIES, make_problem
from hard_rates import MAX_STANDARD_ERRORS, compute_largest_error, verify_without_mode

import gpppl as gp
from gpppl.analysis.analyze import analyze_model
from gpppl.posterior.convergence import warn_if_unconverged
from gpppl.samplers import proposal, run, tuning
from gpppl.samplers.modes import find_modes
from gpppl.samplers.optimization import add_mode
from gpppl.solvers.dense import DenseSolver
from gpppl.utils.errors import SolverLimitError
from gpppl.utils.threads import limit_blas_threads

RNG = np.random.default_rng(0)
TIMES = RNG.uniform(0, 3650, 60)
WEEKLY = np.sin(2 * np.pi * TIMES / 7) + RNG.normal(0, 0.2, 60)
FAR_X = np.append(RNG.uniform(0, 10, 59), 99999)
FAR_Y = np.sin(FAR_X) + RNG.normal(0, 0.2, 60)


def build_far_input_model():
    """The prior follows the sd of X, so the mode lies 8 sd into its tail."""
    with pm.Model() as model:
        kernel = pm.LogNormal("eta") ** 2 * gp.Matern52(ls=pm.LogNormal("ls", np.log(8000), 1))
        pm.Normal("y", gp.GP("f", FAR_X, kernel), pm.LogNormal("sigma", -1.5, 1.5), observed=FAR_Y)
    return model


def find_best_mode(model):
    latent_model = analyze_model(model)
    with limit_blas_threads():
        best = find_modes(latent_model.build_target(), np.random.default_rng(0))[0]
    values = latent_model.hyper.evaluate_prior(best.theta[None])[1]
    return {name: value[0] for name, value in zip(latent_model.hyper.names, values, strict=True)}


@pytest.mark.parametrize("style", ["ready-made", "hand-written"])
def test_far_input_does_not_flatten_fit(style):
    model = gp.regression(FAR_X, FAR_Y) if style == "ready-made" else build_far_input_model()
    posterior = sample_model(model, 200).posterior
    assert 1 < posterior["ls"].median() < 10
    assert 0.14 < posterior["sigma"].median() < 0.28


def test_sample_finds_narrow_period_and_its_evidence():
    idata = sample_model(gp.regression(TIMES, WEEKLY, gp.Periodic()), 200)
    assert (np.abs(idata.posterior["period"] - 7) < 0.01).mean() > 0.95
    # An aperiodic fit has a log evidence near -70.
    assert gp.evidence(idata).log_evidence > -35


def test_sample_prefers_period_to_its_multiple():
    rng = np.random.default_rng(0)
    times = 2459000.5 + rng.uniform(0, 60, 40)
    y = 15 + 0.3 * np.sin(2 * np.pi * times / 0.57) + rng.normal(0, 0.045, 40)
    periods = sample_model(gp.regression(times, y, gp.Periodic()), 200).posterior["period"]
    assert (np.abs(periods - 0.57) < 0.005).mean() > 0.95


def evaluate_cosine(left, right, frequency):
    return np.cos(2 * np.pi * frequency * (left - right.T))


def add_periodic_term(name):
    """Defines the variable `period` or `frequency`, and returns the mean of y."""
    if name == "uniform frequency":
        kernel = gp.Periodic(period=1 / pm.Uniform("frequency", 0, 0.5), ls=1)
    elif name == "gamma period":
        kernel = gp.Fourier(2, period=pm.Gamma("period", 1.5, 0.01))
    elif name == "custom":
        kernel = gp.Custom(evaluate_cosine, frequency=pm.HalfNormal("frequency", 0.2))
    elif name == "pm.gp.cov.Cosine":
        kernel = pm.gp.cov.Cosine(1, ls=pm.LogNormal("period", 4, 1))
    elif name in ("pm.gp.Latent", "WrappedPeriodic"):
        period = pm.LogNormal("period", 4, 1)
        covariance = pm.gp.cov.Periodic(1, period=period, ls=1)
        if name == "WrappedPeriodic":
            covariance = pm.gp.cov.WrappedPeriodic(pm.gp.cov.Matern52(1, ls=1), period)
        return pm.gp.Latent(cov_func=covariance).prior("f", TIMES[:, None])
    elif name == "HSGPPeriodic":
        covariance = pm.gp.cov.Periodic(1, period=pm.LogNormal("period", 4, 1), ls=1)
        return pm.gp.HSGPPeriodic(4, cov_func=covariance).prior("f", TIMES[:, None])
    else:
        angle = 2 * np.pi * TIMES / pm.LogNormal("period", 4, 1)
        wave = pm.Normal("a") * pm.math.sin(angle) + pm.Normal("b") * pm.math.cos(angle)
        return wave + gp.GP("f", TIMES, 0.01 * gp.Matern32(ls=500))
    return gp.GP("f", TIMES, kernel)


@pytest.mark.parametrize(
    "name",
    [
        "uniform frequency",
        "gamma period",
        "custom",
        "pm.gp.cov.Cosine",
        "pm.gp.Latent",
        "WrappedPeriodic",
        "HSGPPeriodic",
        "mean",
    ],
)
def test_search_finds_period_in_any_parameterization(name):
    with pm.Model() as model:
        pm.Normal("y", add_periodic_term(name), pm.HalfNormal("sigma", 1), observed=WEEKLY)
    mode = find_best_mode(model)
    # The search would also reach the period from its half, so the conversion is checked directly.
    latent_model = analyze_model(model)
    (frequency,) = latent_model.space.ranges.frequency_axes
    theta = latent_model.hyper.unconstrain_values(
        1, [mode[name][None] for name in latent_model.hyper.names]
    )
    assert frequency.count_cycles(theta)[0] == pytest.approx(np.ptp(TIMES) / 7, rel=1e-3)
    assert (mode.get("period") or 1 / mode["frequency"]) == pytest.approx(7, abs=0.005)


def test_search_finds_period_of_counts_beside_trend():
    counts = np.random.default_rng(1).poisson(
        np.exp(1 + TIMES / 2000 + np.sin(2 * np.pi * TIMES / 7))
    )
    model = gp.regression(TIMES, counts, gp.Linear() + gp.Periodic(), likelihood="poisson")
    assert find_best_mode(model)["periodic_period"] == pytest.approx(7, abs=0.005)


@pytest.fixture
def local_search(monkeypatch):
    """Reduces the sampler's search to optimization from the prior's center and from the hints."""

    def find_nearest_modes(target, rng, effort, hints, max_start_count):
        modes = []
        for start in [target.space.start, *(() if hints is None else hints)]:
            modes = add_mode(target, start, modes)
        best = max(mode.log_mass for mode in modes)
        return [mode for mode in modes if mode.log_mass > best - 10]

    monkeypatch.setattr(proposal, "find_modes", find_nearest_modes)
    monkeypatch.setattr(proposal, "add_mode", lambda target, start, modes: modes)
    monkeypatch.setattr(tuning, "MAX_THINNING", 1)


@pytest.mark.parametrize("case", ["far input", "period"])
def test_verify_names_mode_that_shared_search_misses(local_search, case):
    if case == "period":
        with pm.Model() as model:
            kernel = pm.LogNormal("eta") ** 2 * gp.Periodic(
                period=pm.LogNormal("period", 6, 0.5), ls=1
            )
            pm.Normal("y", gp.GP("f", TIMES, kernel), pm.HalfNormal("sigma"), observed=WEEKLY)
    else:
        model = build_far_input_model()
    idata = sample_model(model, 150)
    assert idata.posterior["sigma"].median() > 0.5
    verdict = gp.verify(idata, model=model)
    assert verdict.status == "fail", verdict
    assert "of the posterior mass, and 0% of the draws" in verdict.problems[0]
    assert ("period = 7," if case == "period" else "sigma = 0.") in verdict.problems[0].replace(
        "6.999", "7"
    )


def test_sample_warns_when_period_prior_exceeds_search_range():
    with pm.Model():
        kernel = gp.Periodic(period=pm.LogNormal("period", 0, 6), ls=1)
        pm.Normal("y", gp.GP("f", TIMES[:25], kernel), 0.2, observed=WEEKLY[:25])
        with pytest.warns(gp.ConvergenceWarning, match="cycles over the data"):
            idata = sample_model(draws=250)
        verdict = gp.verify(idata)
    assert verdict.status == "inconclusive"
    assert "prior of period allows more" in " ".join(verdict.problems)


def test_sample_restarts_when_proposals_reach_missed_mode(monkeypatch):
    """The first proposal is fitted to one mode of two, and only its wide tail finds the other."""
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Potential("modes", pm.math.logaddexp(-200 * (a - 0.7) ** 2, -200 * (a + 0.7) ** 2))
        pm.Normal("y", gp.GP("f", [0, 1], gp.ExpQuad(ls=1)), 1, observed=[0, 1])
    efforts = []

    def fit_one_sided_proposal(target, rng, effort, hints, **options):
        efforts.append(effort)
        fitted = proposal.fit_proposal(target, rng, effort, hints)
        if effort > 1:
            return fitted
        mixture = fitted.mixture
        is_retained = (mixture.means[:, 0] > 0.3) | (mixture.roots[:, 0, 0] > 0.8)
        one_sided = type(mixture)(
            mixture.weights[is_retained] / mixture.weights[is_retained].sum(),
            mixture.means[is_retained],
            mixture.roots[is_retained],
            mixture.dofs[is_retained],
        )
        return replace(fitted, mixture=one_sided, tilt=None)

    monkeypatch.setattr(run, "fit_proposal", fit_one_sided_proposal)
    posterior = sample_model(model, 250).posterior
    assert efforts == [1, 2]
    assert_mean(posterior["a"] > 0, 0.5)


@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_hard_problem_matches_quadrature(seed):
    _, problem = make_problem(seed)
    idata = sample_model(problem.model, 250, seed)
    columns = problem.read_columns(idata.posterior.dataset)
    assert compute_largest_error(problem, columns) < MAX_STANDARD_ERRORS
    assert verify_without_mode(problem, seed) in (None, "fail")


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_convergence_check_warns_on_constant_or_nan_variable(value):
    with pm.Model() as model:
        pm.Normal("a", shape=100)
    draws = np.random.default_rng(0).normal(size=(4, 500, 100))
    draws[2, :, 57] = value
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset({"a": (("chain", "draw", "i"), draws)})})
    with pytest.warns(gp.ConvergenceWarning, match="a is constant|a are NaN"):
        warn_if_unconverged(idata, model)


def test_sample_raises_at_solver_limit(monkeypatch):
    build_operator = DenseSolver.build_operator

    def build_limited_operator(self, kernel):
        if kernel.ls < 1.5:
            raise SolverLimitError("ls is below the limit")
        return build_operator(self, kernel)

    with pm.Model():
        f = gp.GP("f", FAR_X[:30], gp.Matern52(ls=pm.LogNormal("ls", 0.5, 0.3)))
        pm.Normal("y", f, 0.2, observed=FAR_Y[:30])
        monkeypatch.setattr(DenseSolver, "build_operator", build_limited_operator)
        with pytest.raises(SolverLimitError, match="below the limit"):
            sample_model()


def test_sample_reaches_a_ridge_with_one_percent_of_the_mass():
    # f can pass through the outliers, with a short lengthscale and little noise.
    problem = make_problem(20198)[1]
    posterior = sample_model(problem.model, seed=20198).posterior.dataset
    assert compute_largest_error(problem, problem.read_columns(posterior)) < MAX_STANDARD_ERRORS
