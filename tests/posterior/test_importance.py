import numpy as np
import pandas as pd
import pytest
from conftest import sample_model
from scipy.stats import qmc

import gpppl


def test_importance_matches_ishigami_indices():
    X = pd.DataFrame(np.pi * (2 * qmc.Sobol(3, rng=0).random(256) - 1), columns=["a", "b", "c"])
    y = np.sin(X.a) + 7 * np.sin(X.b) ** 2 + 0.1 * X.c**4 * np.sin(X.a)
    model = gpppl.regression(X, y, 400.0 * gpppl.ExpQuad(ls=[2.5, 1.5, 3]), sigma=0.01, mean=3.5)
    table = gpppl.compute_importance(sample_model(model, 5), draws=12)
    # The variances that are due to a, to b, and to the interaction of a and c.
    a = 0.5 * (1 + 0.1 * np.pi**4 / 5) ** 2
    b = 49 / 8
    interaction = 0.01 * np.pi**8 * (1 / 18 - 1 / 50)
    total = np.array([a + interaction, b, interaction]) / (a + b + interaction)
    assert list(table.index) == ["a", "b", "c"]
    np.testing.assert_allclose(table["importance"], total, atol=0.015)
    np.testing.assert_allclose(
        table["alone"], np.array([a, b, 0]) / (a + b + interaction), atol=0.02
    )
    assert table["importance"].between(table["lower"], table["upper"], "neither").all()
    assert (table["upper"] - table["lower"]).max() < 0.05


def test_importance_is_free_of_units_and_covers_categories():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.normal(size=60), "site": np.resize(["a", "b"], 60), "same": 1.0})
    y = X["dose"] + 4 * (X["site"] == "a") + rng.normal(0, 0.1, 60)
    tables = []
    for scale in (1.0, 1e4):
        model = gpppl.regression(X.assign(dose=scale * (X["dose"] + 9)), y, gpppl.Linear())
        tables.append(gpppl.compute_importance(sample_model(model, 50), draws=3))
    variance = X["dose"].var(ddof=0)
    expected = {"site": 4 / (4 + variance), "dose": variance / (4 + variance), "same": 0.0}
    for table in tables:
        assert list(table.index) == list(expected)
        assert table["importance"].to_dict() == pytest.approx(expected, abs=0.015)


def test_each_output_has_its_own_importance_and_slope():
    X = pd.DataFrame(np.random.default_rng(0).uniform(0, 1, (12, 2)), columns=["a", "b"])
    Y = pd.DataFrame({"u": 2 * X["a"], "v": -3 * X["b"]})
    Y += np.random.default_rng(1).normal(0, 0.01, Y.shape)
    kernel = 9.0 * gpppl.Linear() * gpppl.Coregion(B=np.eye(2), active_dims="output")
    idata = sample_model(gpppl.regression(X, Y, kernel), 10, chains=2)
    table = gpppl.compute_importance(idata, draws=2, output="v")
    assert table["importance"].to_dict() == pytest.approx({"b": 1, "a": 0}, abs=0.02)
    slopes = gpppl.predict(idata, X[:2], output="v", derivative="b")["f_mean"]
    np.testing.assert_allclose(slopes, -3, atol=0.1)
    with pytest.raises(ValueError, match=r"one of the outputs, \['u', 'v'\]"):
        gpppl.compute_importance(idata)
