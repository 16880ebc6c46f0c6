"""Exposures, trials, weights and censoring: their meaning, validation and persistence."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from conftest import sample_model
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import gpppl
from gpppl.analysis.builder import build_latent_model
from gpppl.presets import selection
from gpppl.presets.specification import get_specification

X = np.arange(6.0)
COUNTS = np.array([0, 5, 2, 1, 3, 7])
POSITIVE = np.array([0.9, 3.1, 2.2, 0.4, 1.3, 0.6])
WEIGHTS = np.array([1, 2, 1, 3, 1, 2])
CENSORED = np.array([0, 1, 0, -1, 0, 1])
KERNEL = 1 * gpppl.ExpQuad(ls=2)


def compute_log_likelihood(model, f, **parameters):
    latent_model = build_latent_model(model)
    values = [np.array([parameters[name]]) for name in latent_model.hyper.names]
    return latent_model.likelihood.compute_row_log_densities(values, f).sum(axis=-1)


@pytest.mark.parametrize(
    ("likelihood", "y", "parameters"),
    [
        ("normal", POSITIVE, {"sigma": 0.7}),
        ("poisson", COUNTS, {}),
        ("negative_binomial", COUNTS, {"dispersion": 3.0}),
        ("binomial", COUNTS % 2, {}),
        ("gamma", POSITIVE, {"shape": 3.0}),
    ],
)
def test_weight_informs_f_as_repeated_rows_do(likelihood, y, parameters):
    options = {"kernel": KERNEL, "mean": 0, "likelihood": likelihood}
    f = np.random.default_rng(0).normal(size=(4, 6))
    weighted = gpppl.regression(X, y, weights=WEIGHTS, **options)
    assert build_latent_model(weighted).likelihood.is_gaussian == (likelihood == "normal")
    specification = get_specification(gpppl.regression(X, y, **options))
    repeated = specification.select_rows(np.repeat(np.arange(6), WEIGHTS)).build_model()
    differences = np.subtract(
        *(compute_log_likelihood(model, f, **parameters) for model in (weighted, repeated))
    )
    assert np.ptp(differences) < 1e-9


def get_prior_parameters(**arguments):
    priors = get_specification(gpppl.regression(X, **arguments)).priors.variables
    return {(name, key): x for name, prior in priors.items() for key, x in prior.parameters.items()}


@settings(max_examples=4, deadline=None)
@given(log_factor=st.floats(-25, 25))
def test_change_of_units_only_shifts_the_matching_prior(log_factor):
    factor = np.exp(log_factor)
    cases = [
        ({"y": COUNTS, "exposure": POSITIVE}, "exposure", "intercept", -1),
        ({"y": POSITIVE, "likelihood": "gamma"}, "y", "intercept", 1),
        ({"y": POSITIVE, "likelihood": "weibull", "censored": CENSORED}, "y", "intercept", 1),
        ({"y": POSITIVE, "weights": WEIGHTS}, "weights", "sigma", 0.5),
        ({"y": POSITIVE / 4, "likelihood": "beta", "weights": WEIGHTS}, "weights", "precision", -1),
    ]
    for arguments, scaled_name, variable, power in cases:
        expected = get_prior_parameters(**arguments)
        expected[variable, "mu"] += power * log_factor
        scaled = arguments | {scaled_name: factor * arguments[scaled_name]}
        assert get_prior_parameters(**scaled) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exposure": COUNTS}, "exposure must be positive, but is 0 in row 0. Drop"),
        ({"exposure": POSITIVE[1:]}, "X has 6 rows but exposure has 5"),
        ({"exposure": np.where(X == 2, np.nan, 1)}, "exposure.*row 2"),
        ({"exposure": 2, "likelihood": "normal"}, "does not take exposure. These do: poisson"),
        ({"trials": 2.5}, "trials must be a whole number"),
        ({"trials": 6}, "y can't exceed trials, but is 7 of 6 in row 5"),
        ({"likelihood": "binomial"}, "Give each row's number of trials"),
        ({"weights": -1}, "weights must be positive"),
        ({"weights": 0.5, "likelihood": "poisson"}, "weights × y must hold counts, but has 2.5"),
        ({"weights": 2, "sigma": 0}, "sigma must be positive with weights"),
        ({"censored": X}, r"censored must be -1 \(left\).* but is 2 in rows 2, 3"),
        ({"censored": ["dead"] * 6}, "but is 'dead'"),
        ({"censored": True}, "Every row is right-censored"),
        ({"likelihood": "gamma"}, "y must hold positive numbers, but has 0 in row 0"),
        ({"likelihood": "beta"}, "strictly between 0 and 1"),
        ({"exposure": pd.Series(POSITIVE)[::-1]}, "rows in different orders"),
    ],
)
def test_invalid_row_values_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        gpppl.regression(X, pd.Series(COUNTS), **arguments)


def test_row_values_follow_dropped_and_pilot_rows(monkeypatch):
    rows = [0, 0, 1, 1, 2, 3, 4, 5]
    model = gpppl.regression(
        X[rows], POSITIVE[rows], weights=WEIGHTS[rows], censored=CENSORED[rows]
    )
    specification = get_specification(model)
    # Row 1 is censored, and so its tie is no copy.
    np.testing.assert_array_equal(specification.rows.weights, WEIGHTS[rows[1:]])
    np.testing.assert_array_equal(specification.rows.censored, CENSORED[rows[1:]])

    monkeypatch.setattr(selection, "_PILOT_ROW_COUNT", 3)
    monkeypatch.setattr(selection, "_MIN_PILOT_ROWS_PER_CLASS", 3)
    pilot = selection._select_pilot_rows(specification)
    indices = pilot.inputs.values[:, 0].astype(int)
    assert len(indices) == 3
    np.testing.assert_array_equal(pilot.rows.weights, WEIGHTS[indices])
    np.testing.assert_array_equal(pilot.rows.censored, CENSORED[indices])


def test_saved_survival_fit_predicts_and_scores(tmp_path):
    options = {"likelihood": "weibull", "exposure": WEIGHTS}
    model = gpppl.regression(X, POSITIVE, KERNEL, censored=CENSORED, **options)
    idata = sample_model(model, draws=300, chains=2, cores=1)
    gpppl.save(idata, tmp_path / "fit.nc")
    loaded = gpppl.load(tmp_path / "fit.nc")

    table = gpppl.predict(loaded, [2.0, 2.0], data={"exposure": [1, 3]}, survival_at=[0.5, 1.5])
    assert table["survival[0.5]"][0] == pytest.approx(table["survival[1.5]"][1])
    assert 3 * table["mu_upper"][0] == pytest.approx(table["mu_upper"][1])
    posterior = idata.posterior
    draws = stats.weibull_min.sf(0.5, posterior["shape"], scale=np.exp(posterior["f"][..., 2]))
    default = gpppl.predict(loaded, [2.0], survival_at=0.5)
    assert default["survival[0.5]"].item() == pytest.approx(draws.mean(), abs=draws.std() / 4)
    with pytest.raises(ValueError, match="exposure must be positive"):
        gpppl.predict(loaded, [2.0], data={"exposure": -1})

    assert gpppl.verify(loaded).status == "pass"
    assert np.all(np.abs(gpppl.loo_pit(loaded) - 0.5) < 0.5)
    uncensored_model = gpppl.regression(X, POSITIVE, KERNEL, **options)
    uncensored = az.from_dict({"posterior": {name: x.values for name, x in posterior.items()}})
    with pytest.raises(ValueError, match="different censored rows"):
        gpppl.compare(
            {"censored": loaded, "uncensored": uncensored}, model={"uncensored": uncensored_model}
        )

    pm.set_data({"exposure": POSITIVE}, model=model)
    assert get_specification(model) is None


def test_weighted_normal_prediction_matches_closed_form():
    model = gpppl.regression(X, POSITIVE, KERNEL, sigma=0.5, mean=0, weights=WEIGHTS)
    idata = sample_model(model, draws=10, chains=1, cores=1)
    table = gpppl.predict(idata, [2.5], data={"weights": 4}, survival_at=1, ci_prob=0.9)
    cross = KERNEL(X, [2.5])[:, 0]
    solved = np.linalg.solve(KERNEL(X, X) + np.diag(0.25 / WEIGHTS), cross)
    f = stats.norm(solved @ POSITIVE, np.sqrt(1 - solved @ cross))
    y = stats.norm(f.mean(), np.hypot(f.std(), 0.25))
    expected = [y.mean(), y.std(), y.sf(1), stats.norm.sf(1, f.ppf(0.05), 0.25)]
    columns = ["y_mean", "y_sd", "survival[1]", "survival_lower[1]"]
    np.testing.assert_allclose(table.loc[0, columns], expected, rtol=1e-4)
    assert "mu_mean" not in table


def test_ordinal_labels_need_an_order_and_keep_it():
    labels = ["low", "high", "mid", "low", "mid", "high"]
    with pytest.raises(ValueError, match="needs the order of y's labels"):
        gpppl.classification(X, labels, likelihood="ordinal")
    y = pd.Categorical(labels, ["low", "mid", "unused", "high"], ordered=True)
    model = gpppl.classification(X, y, KERNEL, likelihood="ordinal")
    np.testing.assert_array_equal(get_specification(model).y, [0, 3, 1, 0, 1, 3])
    assert model.coords["edge"] == ("low|mid", "mid|unused", "unused|high")
    values = {"intercept": [[0.3]], "width": [[[1.0, 2.0]]], "f_weights": np.ones((1, 1, 6))}
    idata = az.from_dict({"posterior": {name: np.array(x) for name, x in values.items()}})
    draws = gpppl.draw(idata, [1.0, 2.0], model=model).predictions["p"]
    assert draws["label"].values.tolist() == list(y.categories)
    np.testing.assert_allclose(draws.sum("label"), 1)
