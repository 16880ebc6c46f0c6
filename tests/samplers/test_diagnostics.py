"""The convergence check on labeled draws."""

import numpy as np
import pytest
import xarray as xr

from gpppl.samplers.diagnostics import ConvergenceCheck, count_divergences

LABELS = ["a", "b", "c"]


@pytest.fixture
def draws():
    return np.random.default_rng(0).normal(size=(4, 500, 3))


def test_check_accepts_independent_draws(draws):
    check = ConvergenceCheck(draws, LABELS)
    assert check.find_low_ess() is None
    assert check.find_high_rhat() is None


def test_check_names_quantity_with_shifted_chain(draws):
    draws[0, :, 1] += 2
    check = ConvergenceCheck(draws, LABELS)
    assert check.find_low_ess() == ("b", check.ess[1])
    assert check.find_high_rhat() == ("b", check.rhat[1])


def test_check_gives_constant_quantity_one_effective_draw(draws):
    draws[..., 2] = 1
    assert ConvergenceCheck(draws, LABELS).find_low_ess() == ("c", 1)


def test_check_rejects_wrong_label_count(draws):
    with pytest.raises(ValueError, match=r"shape \(chain, draw, 2\)"):
        ConvergenceCheck(draws, LABELS[:2])


def test_count_divergences_defaults_to_zero():
    statistics = xr.Dataset({"diverging": (("chain", "draw"), np.eye(2, 5, dtype=bool))})
    assert count_divergences(xr.DataTree.from_dict({"sample_stats": statistics})) == 2
    assert count_divergences(xr.DataTree()) == 0
