"""The report's tables for a map of counts, with an exposure and one shared lengthscale."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import sample_model

import gpppl
from gpppl.posterior.model_check import read_posterior
from gpppl.posterior.residuals import Residuals
from gpppl.reporting.accuracy import beats_constant, describe_accuracy
from gpppl.reporting.parameters import summarize_parameters

EXPOSURE = pd.Series([10.0, 10, 10, 10, 1000], name="people")
CASES = pd.Series([2, 20, 4, 18, 1100], name="cases")


@pytest.fixture(scope="module")
def fit():
    X = pd.DataFrame({"east": [0.0, 1, 2, 3, 4], "north": [1.0, 3, 0, 4, 2]})
    priors = {"ls": pm.LogNormal.dist(0, 0.2)}
    model = gpppl.regression(X, CASES, 1 * gpppl.ExpQuad(), exposure=EXPOSURE, priors=priors)
    return read_posterior(sample_model(model, 20), None)


def test_shared_lengthscale_has_the_units_of_its_inputs(fit):
    assert summarize_parameters(fit, 0.89).loc["ls", "Units"] == "east, north"


def test_error_of_the_largest_count_does_not_decide_the_accuracy(fit):
    y = CASES.to_numpy(float)
    residuals = Residuals(y, y + np.array([0, 0, 0, 0, 30]), np.ones(5), np.full(5, 0.5), 0.0)
    assert beats_constant(fit, residuals)
    # √(30² / 1000 / 1040)
    assert "is 0.0294 in cases / people" in describe_accuracy(fit, residuals, 0.89)
