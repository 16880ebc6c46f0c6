"""The cache of `analyze_model`: reuse, invalidation and the lifetime of its entries."""

import gc
import weakref
from dataclasses import FrozenInstanceError

import numpy as np
import pymc as pm
import pytest

import gpppl
from gpppl.analysis import analyze
from gpppl.analysis.analyze import analyze_model, set_observed

X = np.linspace(0, 1, 6)


def build_model(mean=0.0):
    with pm.Model() as model:
        f = gpppl.GP("f", X, gpppl.ExpQuad(ls=pm.LogNormal("ls")), mean=mean)
        pm.Normal("y", f, 0.1, observed=pm.Data("data", np.sin(X)))
    return model


def test_analysis_is_reused_until_model_changes():
    model = build_model()
    attribute_names = set(vars(model))
    first = analyze_model(model)
    assert analyze_model(model) is first
    assert set(vars(model)) == attribute_names
    pm.set_data({"data": np.cos(X)}, model=model)
    assert not first.is_current(model)
    np.testing.assert_array_equal(analyze_model(model).y, np.cos(X))
    with model:
        pm.HalfNormal("extra")
    assert analyze_model(model).hyper.names == ["ls", "extra"]


def test_analysis_rejects_assignment():
    with pytest.raises(FrozenInstanceError):
        analyze_model(build_model()).likelihood = None


@pytest.mark.parametrize("build", [build_model, lambda: gpppl.regression(X, np.sin(X))])
def test_analysis_is_freed_with_model(build):
    model = build()
    analyze_model(model).build_target().compute_log_density(analyze_model(model).hyper.start[None])
    references = [weakref.ref(model), weakref.ref(analyze_model(model))]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_cache_evicts_model_that_its_graph_references(monkeypatch):
    monkeypatch.setattr(analyze, "MAX_CACHED_MODELS", 1)

    class ModelOwner:
        def compute_mean(self, X):
            return 0.0

    owner = ModelOwner()
    owner.model = build_model(owner.compute_mean)
    reference = weakref.ref(analyze_model(owner.model))
    del owner
    analyze_model(build_model())
    gc.collect()
    assert reference() is None


def test_set_observed_reuses_analysis_and_frees_previous_one():
    model = build_model()
    hyper = analyze_model(model).hyper
    reference = weakref.ref(analyze_model(model))
    set_observed(model, {"y": np.cos(X)})
    assert reference() is None
    assert analyze_model(model).hyper is hyper
    np.testing.assert_array_equal(analyze_model(model).y, np.cos(X))
