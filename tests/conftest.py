from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest

import gpppl

DATA = Path(__file__).parents[2] / "shared" / "data"


def get_shared_path(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not redistributed with the project")
    return DATA / name


def read_shared_table(name):
    return pd.read_csv(get_shared_path(name))


def sample_model(model=None, draws=1000, seed=0, **options):
    options = {"progressbar": False, "compute_convergence_checks": False} | options
    return gpppl.sample(draws, model=model, random_seed=seed, **options)


def assert_mean(draws, expected, other_error=0.0, sigmas=4.0):
    """`draws` has shape (chain, draw, ...)."""
    draws = np.asarray(draws, dtype=float)
    error = np.hypot(az.mcse(draws, chain_axis=0, draw_axis=1), other_error)
    z = np.abs(draws.mean(axis=(0, 1)) - expected) / error
    assert np.all(z < sigmas), f"{draws.mean(axis=(0, 1))} is {z} errors from {expected}"


def assert_same_posterior(ours, theirs, sigmas=4.5):
    """Compare the first two moments of two sets of draws."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    centre = theirs.mean(axis=(0, 1))
    for moment in (lambda x: x, lambda x: np.abs(x - centre)):
        error = az.mcse(moment(theirs), chain_axis=0, draw_axis=1)
        assert_mean(moment(ours), moment(theirs).mean(axis=(0, 1)), error, sigmas)


def make_sine_data(count=30, seed=0, noise=0.3):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, count)
    return X, np.sin(X) + noise * rng.normal(size=count)
