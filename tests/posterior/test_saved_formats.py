"""Files that earlier commits wrote keep their model, predictions and evidence."""

import io
import json
import shutil
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from fixtures import write_fixtures

import gpppl
from gpppl.cli.main import main
from gpppl.posterior.model_lookup import find_model
from gpppl.posterior.storage import FORMAT_VERSION
from gpppl.studies.run_store import RunStore

FIXTURES = Path(__file__).parents[1] / "fixtures"
FITS = sorted(FIXTURES.glob("format-*/*.nc"))
MIGRATED_FITS = [path for path in FITS if path.parent.name != f"format-{FORMAT_VERSION}"]


def read_expected(path):
    return json.loads(path.with_suffix(".json").read_text())


def assert_original_log_densities(idata, path):
    actual = write_fixtures.compute_log_densities(find_model(idata, None), idata)
    expected = read_expected(path)["log_densities"]
    assert set(actual) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-6, err_msg=name)


def assert_same_predictions(actual, expected):
    """The tolerance covers the simulation of f given the stored hyperparameters."""
    for column in ("f_mean", "f_sd"):
        error = np.abs(actual[column].to_numpy() - expected[column]) / expected["f_sd"]
        assert error.max() < 0.15, column


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_has_every_fixture(version):
    names = {path.stem for path in FITS if path.parent.name == f"format-{version}"}
    assert names == set(write_fixtures.CASES)


@pytest.mark.parametrize("path", FITS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_saved_fit_has_its_original_draws_and_log_densities(path):
    idata, expected = gpppl.load(path), read_expected(path)
    sums = {name: float(x.sum()) for name, x in idata["posterior"].data_vars.items()}
    assert sums == pytest.approx(expected["posterior_sums"], rel=1e-12)
    assert_original_log_densities(idata, path)


@pytest.mark.parametrize("path", MIGRATED_FITS, ids=lambda path: path.stem)
def test_migrated_fit_has_its_original_predictions_and_evidence(path):
    idata, expected = gpppl.load(path), read_expected(path)
    X = write_fixtures.select_test_inputs(write_fixtures.CASES[path.stem][0])
    assert_same_predictions(gpppl.predict(idata, X), pd.DataFrame(expected["predictions"]))

    evidence = gpppl.evidence(idata)
    error = np.hypot(evidence.mcse, expected["log_evidence_mcse"])
    assert abs(evidence.log_evidence - expected["log_evidence"]) < 4.5 * error


def test_format_1_fit_keeps_its_priors_through_arviz_and_a_second_save(tmp_path):
    path = FIXTURES / "format-1" / "known-sigma.nc"
    idata = az.from_netcdf(path)
    assert_original_log_densities(idata, path)
    gpppl.save(idata, tmp_path / "fit.nc")
    assert_original_log_densities(gpppl.load(tmp_path / "fit.nc"), path)


def test_format_1_output_directory_reproduces_predictions(tmp_path, capsys):
    (tmp_path / "new.csv").write_text("x\n1.5\n6\n")
    main(["predict", str(FIXTURES / "format-1" / "fit-output"), str(tmp_path / "new.csv")])
    actual = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert_same_predictions(actual, pd.read_csv(FIXTURES / "format-1" / "fit-output.csv"))


@pytest.mark.parametrize("name", ["pymc", "gpppl"])
def test_format_1_study_directory_opens(name):
    store, key = RunStore(FIXTURES / "format-1" / "study"), (name, "gpppl", 0)
    expected = read_expected(FIXTURES / "format-1" / "study")
    assert store.read_record(key)["seconds"] == expected["seconds"][name]
    model = write_fixtures.build_study_models()[name]
    draws = store.load_draws(key)["posterior"]
    assert all(draws[rv.name].shape[:2] == (2, 100) for rv in model.free_RVs)


@pytest.mark.parametrize("name", ["pymc", "gpppl"])
def test_format_1_study_directory_resumes(name, tmp_path):
    expected = read_expected(FIXTURES / "format-1" / "study")
    if expected["library_versions"] != [pm.__version__, pytensor.__version__]:
        pytest.skip("A model's fingerprint depends on the versions of PyMC and PyTensor.")
    directory = shutil.copytree(FIXTURES / "format-1" / "study", tmp_path / "study")
    models = {name: write_fixtures.build_study_models()[name]}
    result = write_fixtures.run_study(models, directory)
    # An identical run time shows that the run was read, and not repeated.
    assert result.table["seconds"].tolist() == [expected["seconds"][name]]
