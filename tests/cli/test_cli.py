import io
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pandas as pd
import pytest

import gpppl
from gpppl.cli import main, output_directory
from gpppl.presets import likelihoods

SEASONAL = "ExpQuad(ls=90 days) + Periodic(period=week)"


def run_cli(*arguments):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        try:
            status = main.main([str(argument) for argument in arguments])
        except SystemExit as exit_error:
            status = exit_error.code
    return status, stdout.getvalue(), stderr.getvalue()


def compute_true_sales(days):
    return 50 + days / 10 + 3 * np.sin(2 * np.pi * days / 7)


@pytest.fixture(scope="module")
def sales_path(tmp_path_factory):
    """A German spreadsheet's export, with a title, a column of text and a missing value."""
    path = tmp_path_factory.mktemp("sales") / "sales.csv"
    days = np.arange(60)
    dates = pd.date_range("2024-01-01", periods=60).strftime("%d.%m.%Y")
    y = compute_true_sales(days) + np.random.default_rng(0).normal(0, 0.2, 60)
    table = pd.DataFrame({"=Day": dates, "Shop": "north", "Sales": np.where(days == 5, np.nan, y)})
    path.write_text("Daily sales\n" + table.to_csv(sep=";", decimal=",", index=False))
    return path


@pytest.fixture(scope="module")
def fit_results(sales_path):
    kernels = "--kernel", "Linear", "--kernel", SEASONAL
    directory = sales_path.parent / "out"
    status, stdout, errors = run_cli(
        "fit", sales_path, "--target", "sales", *kernels, "--seed", 1, "--out", directory
    )
    assert status == 0, errors
    return directory, stdout


def test_fit_compares_kernels_and_predict_selects_best_model(fit_results, tmp_path):
    directory, stdout = fit_results
    assert "Left out the column 'Shop'" in stdout
    assert "Left out 1 of 60 rows with no value: 'Sales' in row 8" in stdout
    assert "Computed correctly: yes." in stdout
    assert "Suits the data: yes." in stdout
    assert re.search(r"^1\. Linear +worse .* no +yes$", stdout, re.MULTILINE)
    assert pd.read_csv(directory / "comparison.csv")["model"].tolist() == [SEASONAL, "Linear"]
    assert (directory / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert "<h3>Components</h3>" in (directory / "report.html").read_text("utf-8")
    assert gpppl.load(directory / "fit-2.nc").posterior.attrs["random_seed"] == "1"

    (new_path := tmp_path / "new.csv").write_text("note,=day\na,2024-03-03\nb,\nc,6 Mar 2024\n")
    status, stdout, stderr = run_cli("predict", directory, new_path)
    table = pd.read_csv(io.StringIO(stdout))
    assert status == 0
    assert list(table)[:3] == ["'=Day", "f_mean", "f_sd"]
    np.testing.assert_allclose(
        table["f_mean"], compute_true_sales(np.array([62, np.nan, 65])), atol=0.5
    )
    assert "1 of 3 rows" in stderr
    assert SEASONAL in stderr

    argument_lists = (
        (directory, new_path, "--model", 1),
        (directory, new_path, "--model", "linear"),
        (directory / "fit-1.nc", new_path),
    )
    (linear_output,) = {run_cli("predict", *arguments)[1] for arguments in argument_lists}
    assert pd.read_csv(io.StringIO(linear_output))["f_mean"][0] == pytest.approx(56.2, abs=1.5)

    assert (
        "Give --model 1 for Linear; 2 for"
        in run_cli("predict", directory, new_path, "--model", 3)[2]
    )
    new_path.write_text("=Day\n17\n")
    assert "Row 2, column '=Day': '17' is not a date" in run_cli("predict", directory, new_path)[2]


def test_fit_replaces_results_only_with_overwrite(fit_results, sales_path, tmp_path, monkeypatch):
    directory = shutil.copytree(fit_results[0], tmp_path / "out")
    (directory / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in directory.iterdir()}
    status, _, error = run_cli("fit", sales_path, "--target", "Sales", "--out", directory)
    assert status == 1
    assert "--overwrite" in error

    fit = gpppl.load(directory / "fit-1.nc")
    writer = output_directory.FitWriter(directory, overwrite=True)
    staged_path = writer.save_fit("only", fit)
    with pytest.raises(TypeError):
        writer.save_fit("unwritable", None)
    assert {
        path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()
    } == before
    assert output_directory.read_fit(staged_path.parent, None)[0] == "only"
    assert writer.commit_fits() == directory
    assert {path.name for path in directory.iterdir()} == {"fit-1.nc", "fits.json", "notes.txt"}

    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpppl-results").mkdir()
    assert output_directory.choose_output_directory(None, overwrite=False).name == "gpppl-results-2"


def test_fit_classifies_target_with_two_labels(tmp_path):
    age = np.linspace(20, 60, 30)
    table = pd.DataFrame({"age": age, "pay": np.where(age > 40, ">50K", "<=50K")})
    table.to_excel(path := tmp_path / "pay.xlsx", index=False)
    options = "--kernel", "9 * ExpQuad(ls=15)", "--positive", "<=50k", "--seed", 1, "--draws", 500
    status, stdout, errors = run_cli("fit", path, "--target", "pay", *options, "--out", tmp_path)
    assert status == 0, errors
    assert "logit likelihood" in stdout
    _, stdout, stderr = run_cli("predict", tmp_path, path)
    p = pd.read_csv(io.StringIO(stdout))["p"]
    assert ((p > 0.5) == (age < 40)).all()
    assert "probability of '<=50K'" in stderr


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("fit nile", 2, "--target"),
        ("fit nile --target volume --seed -1", 2, "whole number"),
        ("fit absent.csv --target y", 1, "absent.csv: No such file"),
        ("fit nile --target volum", 1, "Did you mean 'volume'"),
        ("fit nile --target volume --inputs volume", 1, "both the target and an input"),
        ("fit nile --target volume --kernel Matern", 1, "Can't read the kernel"),
        ("fit nile --target volume --likelihood logit", 1, "needs two labels"),
        ("fit nile --target volume --positive 1", 1, "for classification"),
        ("fit co2 --target date", 1, "holds dates"),
        ("fit co2 --target co2 --likelihood poisson", 1, "Row 1, column 'co2'"),
        ("fit penguins --target sex --positive tall", 1, "not one of"),
        ("fit penguins --target body_mass_g --inputs sex --categorical island", 1, "not an input"),
        ("fit penguins --target sex --kernel Fourier(2)", 1, "'species' is categorical"),
        ("predict . nile", 1, "not a directory that gpppl fit wrote"),
    ],
)
def test_main_prints_one_error_line_and_writes_no_files(
    command, status, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    actual_status, _, error = run_cli(*command.split())
    assert actual_status == status
    assert error.startswith("gpppl: error: ")
    assert error.count("\n") == 1
    assert message in error
    assert not list(tmp_path.iterdir())


def test_help_lists_every_preset_likelihood():
    status, stdout, _ = run_cli("fit", "--help")
    assert status == 0
    assert ",".join(likelihoods.LIKELIHOODS) in stdout


@pytest.mark.parametrize(
    ("arguments", "excluded_modules"),
    [(["--help"], ["pymc", "pandas", "numpy"]), (["fit", "--help"], ["pymc", "pandas"])],
)
def test_help_does_not_import_slow_modules(arguments, excluded_modules):
    script = f"from gpppl.cli.main import main; main({arguments})"
    command = [sys.executable, "-X", "importtime", "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--kernel" in process.stdout
    assert not [name for name in excluded_modules if name in process.stderr]
