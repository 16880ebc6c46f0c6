"""`gpppl fit` saves each model as it finishes, with the format of its table."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
from test_cli import run_cli

import gpppl
from gpppl.cli import commands, main

pytestmark = pytest.mark.filterwarnings("ignore::gpppl.ConvergenceWarning")
FIT_OPTIONS = "--target", "y", "--draws", 100, "--seed", 0


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr(commands, "_write_results", lambda *arguments: None)


@pytest.fixture
def table_path(tmp_path):
    x = np.arange(12)
    table = pd.DataFrame({"σ": x, "y": x + np.sin(5 * x)})
    table.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
def test_fit_keeps_first_model_when_second_fails(table_path, monkeypatch, error, status):
    output_directory = table_path.parent / "out"
    sample = gpppl.sample
    fits = []

    def sample_once(*arguments, **options):
        if fits:
            fits.clear()
            raise error
        fits.append(sample(*arguments, **options))
        return fits[0]

    monkeypatch.setattr(gpppl, "sample", sample_once)
    command = "fit", table_path, *FIT_OPTIONS, "--out", output_directory
    assert run_cli(*command, "--kernel", "Linear", "--kernel", "ExpQuad")[0] == status
    earlier_fit = (output_directory / "fit-1.nc").read_bytes()

    result = run_cli(*command, "--kernel", "Matern12", "--kernel", "ExpQuad", "--overwrite")
    (staging_directory,) = output_directory.glob("incomplete-*")
    assert result[0] == status
    assert str(staging_directory) in result[2]
    assert (output_directory / "fit-1.nc").read_bytes() == earlier_fit
    assert "Predicted with Linear" in run_cli("predict", output_directory, table_path)[2]
    assert "Predicted with Matern12" in run_cli("predict", staging_directory, table_path)[2]


def test_predict_uses_fitted_format_and_time_zone(tmp_path, skip_report):
    rows = [f"{i + 8}/01/2024 12:00 GMT+2;{i % 9 + 1}.000;{i},{7 * i % 10}" for i in range(12)]
    (tmp_path / "fit.csv").write_text("\n".join(["time;dose;y", *rows, "1/1/2024 1:00Z;-1;3"]))
    options = "--kernel", "Linear", "--missing", "-1", "--out", tmp_path
    status, _, errors = run_cli("fit", tmp_path / "fit.csv", *FIT_OPTIONS, *options)
    assert status == 0, errors

    def predict_rows(*lines):
        (tmp_path / "new.csv").write_text("\n".join(["time\tdose", *lines]))
        status, output, errors = run_cli("predict", tmp_path / "fit-1.nc", tmp_path / "new.csv")
        assert status == 0, errors
        return pd.read_csv(io.StringIO(output))["f_mean"]

    expected = predict_rows("2024-02-01 10:00Z\t8500", "2024-02-01 10:00Z\tNA")
    actual = predict_rows("01/02/2024 12:00\t8.500", "01/02/2024 12:00\t-1")
    pd.testing.assert_series_equal(actual, expected)


def test_commands_complete_with_cp1252_stdout(table_path, monkeypatch):
    def run_in_cp1252(*arguments):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert main.main(list(map(str, arguments))) == 0
        return sys.stdout.buffer.getvalue()

    directory = table_path.parent
    output = run_in_cp1252(
        "fit", table_path, *FIT_OPTIONS, "--kernel", "Linear", "--out", directory
    )
    assert "Report: " in output.decode("cp1252")
    assert "σ" in (directory / "report.html").read_text("utf-8")
    assert run_in_cp1252("predict", directory, table_path).decode("utf-8").startswith("σ,f_mean")


def test_fit_prints_effects_and_predict_matches_labels(tmp_path):
    sites = ["North", "south ", "=1+1"] * 6
    y = np.tile([3.0, 0.0, -3.0], 6) + np.sin(np.arange(18)) / 4
    pd.DataFrame({"site": sites, "y": y}).to_csv(tmp_path / "fit.csv", index=False)
    (tmp_path / "new.csv").write_text("Site,note\n NORTH,a\nEast,b\n,c\n=1+1,d\n")
    command = "fit", tmp_path / "fit.csv", *FIT_OPTIONS, "--kernel", "Indicator"
    status, stdout, _ = run_cli(*command, "--out", tmp_path / "out")
    assert status == 0
    assert "indicator_effect[south]" in stdout
    assert "indicator_effect[North]" in (tmp_path / "out" / "report.html").read_text("utf-8")
    predictions = pd.read_csv(
        io.StringIO(run_cli("predict", tmp_path / "out", tmp_path / "new.csv")[1])
    )
    assert predictions["site"].fillna("").tolist() == ["North", "East", "", "'=1+1"]
    np.testing.assert_allclose(predictions["f_mean"][[0, 3]], [3, -3], atol=0.3)
    assert predictions["f_sd"][1] > 10 * predictions["f_sd"][0]
