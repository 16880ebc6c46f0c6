"""A basis that fails its check is enlarged in a new model, and the user's model still works."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import sample_model

import gpppl as gp
from gpppl.posterior.model_check import read_posterior
from gpppl.presets import selection
from gpppl.presets.basis_record import encode_basis, restore_basis
from gpppl.presets.specification import get_specification

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 4, (400, 2))
Y = np.sin(X[:, 0]) * np.cos(X[:, 1] / 2) + 0.3 * RNG.normal(size=400)


@pytest.fixture(scope="module", params=["stored definition", "mean function"])
def specification(request):
    """A specification whose basis has an eighth of the inducing points that were chosen."""
    mean = (lambda x: 0.1 * x[:, 0]) if request.param == "mean function" else None
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(selection, "MAX_EXACT_POINTS", 100)
        chosen = get_specification(gp.regression(X, Y, mean=mean))
    return replace(chosen, kernel=chosen.kernel.replace(points=chosen.kernel.points[::8]))


def test_sample_enlarges_basis_without_modifying_model(specification, caplog, tmp_path):
    model = specification.build_model()
    variables = dict(model.named_vars)
    idata = sample_model(model, draws=50, initvals={model["sigma"]: 0.3})
    assert "enlarging" in caplog.text
    assert model.named_vars == variables
    assert get_specification(model) is specification
    assert idata.posterior["f_weights"].shape[-1] > len(specification.kernel.points)

    expected = gp.predict(idata, X[:3], model=model)
    assert gp.basis_error(idata, model=model).status == "pass"
    sampled_model = read_posterior(idata, model).model
    assert read_posterior(idata, sampled_model).model is sampled_model
    gp.save(idata, tmp_path / "fit.nc")
    for result in (gp.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(idata))):
        with model:
            pd.testing.assert_frame_equal(gp.predict(result, X[:3]), expected)
    assert ("definition" in idata.children) == (specification.mean is None)
    with pytest.raises(ValueError, match="another model"):
        gp.predict(idata, X[:3], model=replace(specification, mean=5.0).build_model())


def test_basis_record_restores_exact_kernel(specification):
    exact = specification.remove_basis()
    restored = restore_basis(specification, encode_basis(exact))
    assert restored.basis_tolerance is None
    assert type(restored.kernel) is gp.Matern52
    assert restore_basis(exact, encode_basis(specification)) is None
