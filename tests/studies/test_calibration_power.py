"""The pooled dispersion test's validity and power, and priors that `calibrate` must refuse."""

import calibration as cases
import numpy as np
import pymc as pm
import pytest
from pymc.distributions import transforms
from scipy import stats
from test_calibration import run_calibration

import gpppl
from gpppl.studies.calibration import Calibration
from gpppl.studies.ranks import compute_dispersion_rank, rank_replication

DEPENDENCE_STRUCTURES = {
    "independent": lambda z: z,
    "identical": lambda z: z[:, :1].repeat(z.shape[1], axis=1),
    "common factor": lambda z: z[:, :1] + 0.3 * z,
    "common scale": lambda z: z * np.exp(2 * z[:, :1]),
    "ties and a constant": lambda z: np.column_stack([z[:, :2] > 1, np.zeros(len(z))]),
}


@pytest.mark.parametrize("transform", DEPENDENCE_STRUCTURES.values(), ids=DEPENDENCE_STRUCTURES)
def test_dispersion_ranks_are_uniform_under_any_dependence(transform):
    rng = np.random.default_rng(0)
    ranks = []
    for _ in range(1000):
        points = transform(rng.standard_normal((21, 8)))
        steps = np.ones(points.shape[1], dtype=int)
        ranks.append(compute_dispersion_rank(points[0], points[None, 1:], rng, steps))
    assert stats.kstest(ranks, "uniform").pvalue > 0.001


@pytest.mark.parametrize(("scale", "direction"), [(0.9, "narrow"), (1.1, "wide")])
def test_dispersion_test_detects_small_common_error(scale, direction):
    rng = np.random.default_rng(0)
    names = [f"x{index}" for index in range(40)]
    records = [
        rank_replication(rng.normal(size=40), rng.normal(0, scale, (1, 100, 40)), rng)
        for _ in range(40)
    ]
    result = Calibration("test", names, records, 0.01, 0)
    assert result.status == "fail"
    assert f"too {direction}" in result.reason


def test_calibrate_fails_narrow_sampler_with_ci_options():
    def sample_narrowly(model, draws, random_seed):
        options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
        posterior = gpppl.sample(draws, random_seed=random_seed, **options).posterior
        return {name: cases.shrink_draws(x.values) for name, x in posterior.data_vars.items()}

    options = cases.get_ci_options(cases.build_state_space_model)
    result = run_calibration(cases.build_state_space_model(), sample_narrowly, **options)
    assert result.status == "fail"
    assert result.failures.empty


def build_model(make_location):
    with pm.Model() as model:
        pm.Normal("y", make_location(), 1.0, observed=0.0)
    return model


def make_truncated_location():
    location = pm.Normal("location")
    pm.Potential("bound", pm.math.switch(location > 0, 0, -np.inf))
    return location


@pytest.mark.parametrize(
    "make_location",
    [
        make_truncated_location,
        lambda: pm.Normal("location", transform=transforms.log, initval=1.0),
        lambda: pm.Normal("location", transform=transforms.Interval(-1, 1)),
        lambda: pm.Normal("location", shape=2, transform=transforms.ordered, initval=[0, 1])[0],
    ],
)
def test_calibrate_rejects_unnormalized_prior(make_location):
    with pytest.raises(ValueError, match=r"can't draw.* of location"):
        run_calibration(build_model(make_location))


def test_calibrate_rejects_prior_without_random_method():
    model = build_model(lambda: pm.CustomDist("location", logp=lambda value: -(value**2)))
    with pytest.raises(ValueError, match=r"can't simulate.*location"):
        run_calibration(model)


def test_calibrate_passes_exact_draws_with_circular_prior():
    def sample_on_grid(model, rng):
        grid = np.linspace(-np.pi, np.pi, 4001)
        y = model.rvs_to_values[model["y"]].get_value()
        density = np.exp(np.cos(grid - 2.5) - 0.5 * (y - grid) ** 2)
        return {"location": rng.choice(grid, 100, p=density / density.sum())}

    result = run_calibration(build_model(lambda: pm.VonMises("location", 2.5, 1.0)), sample_on_grid)
    assert result.status == "pass", result
