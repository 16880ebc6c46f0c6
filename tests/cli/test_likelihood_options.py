"""`gpppl fit` and `gpppl predict` with per-row values, priors and ordinal labels."""

import io

import numpy as np
import pandas as pd
import pytest
from test_cli import run_cli

from gpppl.cli import commands
from gpppl.presets.specification import load_specification

KERNEL = "1 * ExpQuad(ls=5)"


@pytest.fixture
def table_path(tmp_path):
    columns = {
        "age": [1, 2, 3, 4, 5, 6, 7],
        "years": [10, None, 30, 40, 50, 60, 70],
        "cases": [1, 2, 4, 3, 6, 9, 12],
        "limit": ["none", "none", "Right", "none", "left", "none", "none"],
        "grade": ["low", "low", "mid", "low", "high", "mid", "high"],
    }
    pd.DataFrame(columns).to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


@pytest.fixture
def run_fit(table_path, monkeypatch):
    """Return a function that runs `gpppl fit` without its checks and report, and gives the fits."""
    fits = {}
    monkeypatch.setattr(commands, "_write_results", lambda results, *_: fits.update(results))

    def fit_table(*arguments):
        options = "--draws", 100, "--seed", 1, "--out", table_path.parent / "out"
        status, _, errors = run_cli("fit", table_path, *arguments, *options)
        assert status == 0, errors
        return fits

    return fit_table


def read_predictions(table_path, *arguments):
    status, stdout, errors = run_cli("predict", table_path.parent / "out", table_path, *arguments)
    assert status == 0, errors
    return pd.read_csv(io.StringIO(stdout)), errors


@pytest.mark.filterwarnings("ignore::gpppl.ConvergenceWarning")
def test_exposure_follows_its_rows_into_fit_and_prediction(run_fit, table_path):
    table = pd.read_csv(table_path).drop(columns="grade")
    table.to_csv(table_path, index=False)
    options = "--exposure", "Years", "--censored", "limit", "--prior", "intercept=Normal(-2, 1)"
    specification = load_specification(
        run_fit("--target", "cases", "--kernel", KERNEL, *options)[KERNEL]
    )
    assert specification.likelihood == "poisson"
    assert specification.inputs.labels == ["age"]
    np.testing.assert_array_equal(specification.rows.exposure, [10, 30, 40, 50, 60, 70])
    np.testing.assert_array_equal(specification.rows.censored, [0, 1, 0, -1, 0, 0])
    assert specification.priors.variables["intercept"].parameters == {"mu": -2, "sigma": 1}

    counts, _ = read_predictions(table_path, "--survival-at", 3)
    assert counts["survival[3]"].isna().tolist() == table["years"].isna().tolist()
    table[["age"]].to_csv(table_path, index=False)
    rates, notes = read_predictions(table_path)
    assert "no column 'years', so exposure is 1" in notes
    np.testing.assert_allclose(counts["mu_mean"], rates["mu_mean"] * table["years"], rtol=1e-4)


@pytest.mark.filterwarnings("ignore::gpppl.ConvergenceWarning")
def test_order_names_ordinal_labels(run_fit, table_path):
    run_fit(
        "--target", "grade", "--inputs", "age", "--kernel", KERNEL, "--order", "LOW", "mid", "high"
    )
    predictions, _ = read_predictions(table_path)
    np.testing.assert_allclose(predictions[["p[low]", "p[mid]", "p[high]"]].sum(axis=1), 1, 1e-4)
    assert predictions["p[high]"].is_monotonic_increasing


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target grade --likelihood ordinal", "from the lowest to the highest"),
        ("--target grade --order low high", "--order lacks these labels of 'grade': 'mid'"),
        ("--target cases --trials age", "y can't exceed trials, but is 4 of 3 in rows 4, 6"),
        ("--target cases --exposure cases", "both the target and a per-row value"),
        ("--target grade --order low mid high --weights years", "--weights is for regression"),
        (
            "--target cases --kernel Linear --kernel ExpQuad --prior l=Gamma(2,1)",
            "variables are: intercept, sigma, eta, ls",
        ),
    ],
)
def test_invalid_options_are_named(arguments, message, table_path):
    options = "--inputs", "age", "--out", table_path.parent / "out"
    status, _, errors = run_cli("fit", table_path, *arguments.split(), *options)
    assert status == 1
    assert message in errors
