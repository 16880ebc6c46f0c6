"""Each file in models/ runs as a script, and reproduces a known property of its data."""

import runpy
from pathlib import Path

import numpy as np
import pytest

GALLERY = Path(__file__).parents[1] / "models"


def is_within_four_sd(table, truth):
    return (np.abs(table["f_mean"] - truth) <= 4 * table["f_sd"] + 1e-6).all()


EXPECTED = {
    "five_bumps": lambda table: (
        list(table["supported"]) == [True, False] and table["f_sd"][1] < 1e-6
    ),
    "noise_free_regression": lambda table: is_within_four_sd(
        table, [3 * np.sin(3), 3.4 * np.sin(3.4)]
    ),
    # The flow fell after 1898.
    "noisy_regression": lambda table: table["f_lower"][0] > table["f_upper"][1],
    # Carbon dioxide peaks in May.
    "mauna_loa": lambda table: table["f_mean"].idxmax() == 4,
    "classifier": lambda table: table["p"][0] < 0.1 and table["p"][1] > 0.9,
    "counts": lambda table: is_within_four_sd(table, np.log(0.01) + np.sin([3, 4.7, 7])),
    "three_classes": lambda table: table["p[Gentoo]"][0] > 0.9 > 0.1 > table["p[Gentoo]"][1],
    # The chicks' mean final weights are 178, 215, 270 and 239 g.
    "grouped_curves": lambda table: list(table["typical"].sort_values().index) == [1, 2, 4, 3],
    "disease_map": lambda table: table["mu_mean"].idxmax() == "Broad St",
    "changing_noise": lambda table: table["y_sd"]["30 ms"] > 5 * table["y_sd"]["5 ms"],
    "large_map": lambda table: (
        (table["y_mean"] - table["height"]).abs() < 4 * table["y_sd"]
    ).all(),
    "spatial": lambda table: ((table.iloc[0] < [0.8, -0.4]) & (table.iloc[1] > [0.8, -0.4])).all(),
    "long_time_series": lambda table: is_within_four_sd(
        table, np.sin(np.outer([250, 500, 750], [1 / 5, 1 / 31])).sum(1)
    ),
}


def run_script(name):
    return runpy.run_path(str(GALLERY / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", sorted({x.stem for x in GALLERY.glob("*.py")} - {"gp_prior"}))
def test_gallery_model_passes_verification_and_matches_reference(name):
    namespace = run_script(name)
    assert namespace["verdict"].status == "pass"
    assert EXPECTED[name](namespace["table"])


def test_gallery_prior_has_expected_covariance():
    error = 4 * np.sqrt((1 + np.exp(-1)) / 4000)
    assert run_script("gp_prior")["covariance"] == pytest.approx(4 * np.exp(-0.5), abs=4 * error)
