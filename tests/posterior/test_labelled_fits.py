"""A fit keeps its columns, time zone and origins, through `save` and `load` too."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import sample_model
from numpy.testing import assert_allclose

import gpppl as gp

OFFSETS = 10 * np.arange(30)
ORIGIN = 1_700_000_000_000_000_003
TARGET = np.sin(OFFSETS / 40) + np.random.default_rng(0).normal(0, 0.1, 30)
NEW_OFFSETS = np.array([5, 123, 301])


def save_and_load(idata, tmp_path):
    gp.save(idata, tmp_path / "fit.nc")
    return gp.load(tmp_path / "fit.nc")


@pytest.mark.parametrize(
    "create_kernel",
    [
        lambda X: gp.Matern52() + gp.Linear(),
        lambda X: gp.Bumps(X[:20:3]) + gp.Polynomials(1),
        lambda X: gp.approximate(gp.ExpQuad(), X, domain=(X[0] - 20, X[-1] + 20)),
        lambda X: gp.approximate(gp.ExpQuad(ls=40), X, method="inducing"),
    ],
    ids=["linear", "bumps", "hilbert", "inducing"],
)
def test_fit_on_large_integers_matches_fit_on_offsets(create_kernel, tmp_path):
    large_model, small_model = (
        gp.regression(X, TARGET, create_kernel(X)) for X in (ORIGIN + OFFSETS, OFFSETS)
    )
    idata = sample_model(large_model, draws=20, chains=1)
    actual = gp.predict(save_and_load(idata, tmp_path), ORIGIN + NEW_OFFSETS)
    # The same seed gives the same draws, up to rounding.
    expected = gp.predict(sample_model(small_model, draws=20, chains=1), NEW_OFFSETS)
    assert_allclose(actual[["f_mean", "f_sd"]], expected[["f_mean", "f_sd"]], atol=1e-3)


def test_gp_keeps_large_integer_inputs_distinct():
    with pm.Model():
        f = gp.GP("f", ORIGIN + OFFSETS, gp.Matern32(ls=40))
    assert len(np.unique(pm.draw(f, random_seed=0, mode="FAST_COMPILE"))) == 30


def test_saved_fit_keeps_time_zone(tmp_path):
    times = pd.date_range("2024-03-01", periods=30, freq="h", tz="America/New_York")
    idata = save_and_load(sample_model(gp.regression(times, TARGET), draws=20, chains=1), tmp_path)
    assert_allclose(gp.predict(idata, times.tz_localize(None)), gp.predict(idata, times))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(10),
        pd.Index(list("abcdefghij")),
        pd.date_range("2020-01-01", periods=10, tz="Europe/Paris"),
        pd.MultiIndex.from_product([["a", "b"], range(5)]),
    ],
)
def test_saved_fit_keeps_row_labels(index, tmp_path):
    times = pd.Series(np.arange(10.0), index=index)
    model = gp.regression(times, np.sin(times), 1 * gp.ExpQuad(ls=1), sigma=0.1, mean=0)
    gp.save(sample_model(model, 10), tmp_path / "fit.nc")
    loaded = gp.load(tmp_path / "fit.nc")
    assert np.isfinite(gp.leave_future_out(loaded, 8, time=times).elpd)
    with pytest.raises(ValueError, match="different orders"):
        gp.leave_future_out(loaded, 8, time=times[::-1])
