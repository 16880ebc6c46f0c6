"""The table of ready-made likelihoods, and the models that are built from it."""

import subprocess
import sys

import cloudpickle
import numpy as np
import pymc as pm
import pytest

import gpppl as gp
from gpppl.presets.likelihoods import LIKELIHOODS
from gpppl.presets.specification import get_specification

X = np.arange(4.0)
Y = np.array([0, 1, 1, 0])
TARGETS = dict.fromkeys(["gamma", "weibull", "beta"], (1 + Y) / 3) | {"ordinal": [0, 1, 2, 0]}


def test_table_imports_without_pymc_or_pandas():
    script = "import sys, gpppl.presets.likelihoods; print({'pymc', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_entry_builds_model_for_its_task_only(name):
    likelihood = LIKELIHOODS[name]
    constructors = {"regression": gp.regression, "classification": gp.classification}
    y = TARGETS.get(name, Y)
    model = constructors.pop(likelihood.task)(X, y, likelihood=name)
    assert [rv.name for rv in model.observed_RVs] == ["y"]
    assert set(likelihood.parameter_priors) <= set(model.named_vars)
    assert ("sigma" in model.named_vars) == likelihood.has_noise_scale
    with pytest.raises(ValueError, match="likelihood must be one of"):
        constructors.popitem()[1](X, Y, likelihood=name)


def test_regression_rejects_values_outside_support():
    with pytest.raises(ValueError, match=r"must hold counts, but has 0\.5 in row 1"):
        gp.regression(X, [1, 0.5, 2, 3], likelihood="poisson")


def test_specification_survives_pickling_but_not_modification():
    model = gp.regression(X, Y)
    assert get_specification(cloudpickle.loads(cloudpickle.dumps(model))).likelihood == "normal"
    assert get_specification(pm.do(model, {"sigma": 0.1})) is None
    assert set(model.copy().named_vars) == set(model.named_vars)
    with model:
        pm.Potential("penalty", -model["eta"])
    assert get_specification(model) is None
