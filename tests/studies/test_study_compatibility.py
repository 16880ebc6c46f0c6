"""Study directories written by gpppl 0.1.0 resume, and only with the same model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from fixtures import write_fixtures

import gpppl
from gpppl.studies import calibration
from gpppl.studies.fingerprint import compute_fingerprint
from gpppl.studies.run_store import RunStore

pytestmark = pytest.mark.skipif(
    (pm.__version__, pytensor.__version__) != ("6.5.2", "3.4.1"),
    reason="A model's fingerprint depends on the versions of PyMC and PyTensor.",
)

STUDY_FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1" / "study"
X = np.arange(12) ** 2 / 16
Y = np.arange(12) % 5.0
TABLE = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=12, tz="UTC"), "dose": X})


def build_latent_model(make_kernel, inputs=X):
    with pm.Model() as model:
        f = gpppl.GP("f", inputs, make_kernel(pm.LogNormal("ls")))
        pm.Normal("y", f, 0.5, observed=np.resize(Y, len(inputs)))
    return model


def build_integrated_model():
    with pm.Model() as model:
        gpppl.GP("f", X, pm.LogNormal("eta") * gpppl.Matern12(ls=2.0), observed=Y)
    return model


CASES = {
    "formulas": lambda: build_latent_model(
        lambda ls: (
            2 * gpppl.ExpQuad(ls=ls) * gpppl.Periodic(period=3, ls=1)
            + gpppl.RatQuad(ls=ls, alpha=2)
            + gpppl.Matern52(ls=ls)
            + gpppl.Linear(c=1)
        )
    ),
    "bases": lambda: build_latent_model(
        lambda ls: (
            gpppl.Bumps([1, 4], ls) + gpppl.Polynomials(2, c=1, ls=2) + gpppl.Fourier(2, period=5)
        )
    ),
    "hilbert": lambda: build_latent_model(lambda ls: gpppl.Hilbert(gpppl.ExpQuad(ls=ls), X, 8)),
    "harmonics": lambda: build_latent_model(
        lambda ls: gpppl.Harmonics(gpppl.Periodic(period=3, ls=ls), 3)
    ),
    "random-fourier": lambda: build_latent_model(
        lambda ls: gpppl.RandomFourier(gpppl.ExpQuad(ls=ls), X, 8)
    ),
    "inducing": lambda: build_latent_model(lambda ls: gpppl.Inducing(gpppl.ExpQuad(ls=ls), X[::3])),
    "features": lambda: build_latent_model(lambda ls: ls * gpppl.Features(np.sin)),
    "custom": lambda: build_latent_model(lambda ls: ls * gpppl.Custom(np.inner)),
    "pymc-kernel": lambda: build_latent_model(lambda ls: pm.gp.cov.Matern32(1, ls)),
    "pymc-graph": lambda: build_latent_model(lambda ls: pm.gp.cov.Exponential(1, ls)),
    "table": lambda: build_latent_model(lambda ls: gpppl.ExpQuad(ls=ls), TABLE),
    "state-space": lambda: build_latent_model(lambda ls: gpppl.Matern32(ls=ls), np.arange(3000)),
    "integrated": build_integrated_model,
    "sampler": lambda: gpppl.sample,
    "regression": lambda: gpppl.regression(X, Y),
    "sum": lambda: gpppl.regression(X, Y, gpppl.RatQuad() + gpppl.Periodic() + gpppl.Linear()),
    "student-t": lambda: gpppl.regression(TABLE, Y, likelihood="student_t"),
    "counts": lambda: gpppl.regression(X, Y, likelihood="negative_binomial"),
    "known-sigma": lambda: gpppl.regression(X, Y, sigma=0.5),
    "classification": lambda: gpppl.classification(X, Y > 1),
}
SAVED_DIGESTS = {
    "formulas": "a72a3ba06011bc1bea449488c23921a9",
    "bases": "a9be4566a39d041e4dcde9e8c24d7f16",
    "hilbert": "aa2f770bafb12bdc2b5dcde6f6b55535",
    "harmonics": "6efee71fa506c822e8adfa4395515703",
    "random-fourier": "673861b65ddb143c8323f1c9532d3201",
    "inducing": "629e4b4b56b0f5bf2f1ced93a7f6a90d",
    "features": "c7b7ebe4baab0ff37a821ac69a73597e",
    "custom": "7625c63f70c0698c11e9debb62d7696b",
    "pymc-kernel": "e8bb8effe8c503371268cf27d70d408a",
    "pymc-graph": "ddc88d27fcb799179bbff5d929a43b72",
    "table": "61f89c9e283dcc62b057a5430718ce87",
    "state-space": "b7213ade0fa691bbb0060bb9168563e6",
    "integrated": "414eae6abe1bb9b79148fe58c1d544b6",
    "sampler": "35a9ec81ab62f29b73ae9d8efe0524fa",
    "regression": "e6b9d1420075fdff1f39f37c6b0b460d",
    "sum": "c191f1b3127b9bb7136618f6393a6543",
    "student-t": "accc8bd608136eadca671ce3529c9678",
    "counts": "ac5a272c69db554dc772a362ae8a0027",
    "known-sigma": "4133bc1e3aba65664fe98f24ef49fd30",
    "classification": "21fd4cb972d053f03bc2d6938e4aae84",
}
"""Computed by gpppl 0.1.0. If one stops matching, update `gpppl/studies/saved_names.py`."""


def write_calibration_directory(directory, case, version="0.1.0"):
    """One saved run, with the settings and keys that gpppl 0.1.0 wrote."""
    settings = {"gpppl's version": version, "kind": "calibration", "model": SAVED_DIGESTS[case]}
    settings |= {"sampler": "gpppl", "draws": 200, "chains": 1, "tune": None, "points": 1}
    (directory / "runs").mkdir()
    (directory / "settings.json").write_text(json.dumps(settings | {"random_seed": 0}))
    RunStore(directory).write_record((0,), {"failure": "saved"})


@pytest.mark.parametrize("case", CASES)
def test_fingerprint_matches_released_digest(case, tmp_path):
    write_calibration_directory(tmp_path, case)
    value = CASES[case]()
    if isinstance(value, pm.Model):
        value = RunStore(tmp_path).restore_model("model", value)
    assert compute_fingerprint(value) == SAVED_DIGESTS[case]


def test_saved_study_resumes_without_repeating_runs(tmp_path):
    directory = shutil.copytree(STUDY_FIXTURE, tmp_path / "study")
    result = write_fixtures.run_study(write_fixtures.build_study_models(), directory)
    expected = json.loads(STUDY_FIXTURE.with_suffix(".json").read_text())["seconds"]
    assert dict(zip(result.table["model"], result.table["seconds"], strict=True)) == expected
    with pytest.raises(ValueError, match="Changed: the model 'gpppl'"):
        write_fixtures.run_study({"gpppl": CASES["hilbert"]()}, directory)


def test_resumed_calibration_uses_saved_default_priors(tmp_path, monkeypatch, caplog):
    write_calibration_directory(tmp_path, "sum", version="0.0.1")
    monkeypatch.setattr(
        calibration._ReplicationJob,
        "__call__",
        lambda job, key: {"failure": compute_fingerprint(job.model)},
    )
    options = {"replications": 2, "points": 1, "workers": 1, "progressbar": False}
    model = CASES["sum"]()
    assert compute_fingerprint(model) != SAVED_DIGESTS["sum"]
    result = gpppl.calibrate(model, folder=tmp_path, **options)
    assert result.failures["error"].tolist() == ["saved", SAVED_DIGESTS["sum"]]
    assert "default priors of gpppl 0.1.0" in caplog.text

    kernel = gpppl.RatQuad(alpha=1) + gpppl.Periodic() + gpppl.Linear()
    with pytest.raises(ValueError, match="Changed: model"):
        gpppl.calibrate(gpppl.regression(X, Y, kernel), folder=tmp_path, **options)


def test_fingerprint_depends_on_pymc_kernel_graph():
    def compute_digest(scale):
        return compute_fingerprint(
            build_latent_model(lambda ls: pm.gp.cov.Exponential(1, scale * ls))
        )

    assert compute_digest(2) == compute_digest(2) != compute_digest(3)


def test_fingerprint_ignores_unlisted_attributes():
    kernel = gpppl.ExpQuad(ls=1.0)
    assert compute_fingerprint(kernel.replace(cache=[1])) == compute_fingerprint(kernel)
    assert compute_fingerprint(kernel.replace(ls=2.0)) != compute_fingerprint(kernel)


def test_fingerprint_includes_custom_kernel_parameters():
    def compute_digest(scale):
        return compute_fingerprint(gpppl.Custom(lambda a, b, scale: scale * a @ b.T, scale=scale))

    assert compute_digest(2.0) == compute_digest(2.0) != compute_digest(3.0)
