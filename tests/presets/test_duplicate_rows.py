"""Copied rows are dropped and counted; replicates that tie through rounding are kept."""

import numpy as np
import pandas as pd
import pytest
from conftest import sample_model

import gpppl as gp
from gpppl.presets.duplicates import find_duplicate_rows
from gpppl.presets.specification import get_specification, load_specification

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 3, (40, 3))
Y = np.sin(X).sum(axis=1) + 0.5 * RNG.normal(size=40)


def simulate_replicates(seed, replicate_count, noise_sd=1.0):
    rng = np.random.default_rng(seed)
    x = np.repeat(rng.uniform(0, 10, 30), replicate_count)
    return x[:, None], 20 + 4 * np.sin(x) + noise_sd * rng.normal(size=len(x))


def test_copies_leave_sigma_unchanged_and_are_reported(caplog):
    rows = [*range(40), 4, 17, 30]
    idata = sample_model(gp.regression(X[rows], Y[rows]), draws=50, chains=2)
    assert 0.3 < idata["posterior"]["sigma"].median() < 0.8
    assert "Dropped 3 of 43 rows" in caplog.text
    assert "rows 40, 41, 42" in caplog.text
    specification = load_specification(idata)
    assert specification.duplicate_count == 3
    np.testing.assert_array_equal(specification.y, Y)


@pytest.mark.parametrize("copy_count", [1, 3, 40, 400])
@pytest.mark.parametrize("decimals", [0, 1, 15])
def test_any_number_of_copies_is_dropped(copy_count, decimals):
    rows = np.arange(40 + copy_count) % 40
    duplicates = find_duplicate_rows(X[rows], Y.round(decimals)[rows])
    np.testing.assert_array_equal(duplicates, np.arange(40, len(rows)))


@pytest.mark.parametrize("copy_count", [3, 40])
@pytest.mark.parametrize("decimals", [2, 15])
def test_copies_are_dropped_beside_a_true_replicate(copy_count, decimals):
    rows = [*range(40), 39, *range(copy_count)]
    y = Y[rows].round(decimals)
    y[40] += 0.6
    np.testing.assert_array_equal(find_duplicate_rows(X[rows], y), np.arange(41, len(rows)))


def test_copies_that_differ_by_floating_point_error_are_dropped():
    y = np.append(Y, np.nextafter(Y, 9))
    assert len(find_duplicate_rows(np.vstack([X, X]), y)) == 40


@pytest.mark.parametrize("replicate_count", [2, 5, 30])
@pytest.mark.parametrize(
    "measure",
    [
        lambda y: y.round(1),
        lambda y: y.round(),
        lambda y: 3 * (y / 3).round(),
        lambda y: np.log(y.round()),
        lambda y: np.maximum(y, 20),
    ],
    ids=["fine", "integer", "coarse", "log of integer", "floor"],
)
def test_ties_from_rounding_are_kept(replicate_count, measure):
    """The test's level is 1%, so at most 2 of 40 data sets may lose their ties."""
    data_sets = [simulate_replicates(seed, replicate_count) for seed in range(40)]
    assert sum(len(find_duplicate_rows(x, measure(y))) > 0 for x, y in data_sets) <= 2


def test_pasted_table_of_rounded_replicates_is_detected():
    x, y = simulate_replicates(0, 3)
    duplicates = find_duplicate_rows(np.vstack([x, x]), np.tile(y.round(1), 2))
    assert set(duplicates) >= set(range(len(y), 2 * len(y)))


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (-1.8, 32), (1e9, 1e13)])
@pytest.mark.parametrize("paste_count", [1, 2])
def test_decision_is_invariant_to_units_and_row_order(scale, shift, paste_count):
    x, y = simulate_replicates(0, 3)
    x, y = np.tile(x, (paste_count, 1)), np.tile(y.round(1), paste_count)
    order = np.random.default_rng(0).permutation(len(y))
    actual = find_duplicate_rows(x[order], scale * y[order] + shift)
    assert len(actual) == len(find_duplicate_rows(x, y))


def test_known_sigma_keeps_copies():
    specification = get_specification(gp.regression(np.vstack([X, X]), np.tile(Y, 2), sigma=0.5))
    assert len(specification.y) == 80


def test_constructors_reject_misaligned_rows():
    table = pd.DataFrame({"x": X[:, 0], "y": Y, "sigma": np.linspace(0.1, 1, 40)})
    with pytest.raises(ValueError, match="X and y have different row labels"):
        gp.regression(table[["x"]].drop(3), table["y"].drop(30))
    with pytest.raises(ValueError, match="X and y have different row labels"):
        gp.classification(table[["x"]].drop(3), table["y"].drop(30) > 2)
    with pytest.raises(ValueError, match="X and sigma have their rows in different orders"):
        gp.regression(table[["x"]], Y, sigma=table["sigma"][::-1])
    with pytest.raises(ValueError, match="y and sigma have their rows in different orders"):
        gp.regression(X, table["y"], sigma=table["sigma"][::-1])
