import numpy as np
import pymc as pm
import pytest
from conftest import make_sine_data, sample_model
from verdict_cases import FAULTS, build_one_mode_case, build_two_mode_case

import gpppl as gp
from gpppl.checks.series import compute_z_scores
from gpppl.solvers.dense import CholeskyFactorization

X, Y = make_sine_data(20)


def test_verify_passes_independent_and_autocorrelated_draws():
    case = build_one_mode_case()
    runs = [
        case.simulate_draws(seed, "", *((0.6, 1000) if seed % 2 else (0.0, 250)))
        for seed in range(8)
    ]
    statuses = [gp.verify(run, model=case.model).status for run in runs]
    # At a level of 1%, two of eight fail once in 400 times.
    assert statuses.count("pass") >= 7


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_fails_and_identifies_each_fault(fault):
    case = build_two_mode_case() if fault == "mode" else build_one_mode_case()
    verdict = gp.verify(case.simulate_draws(0, fault), model=case.model)
    expected_phrases = {"mean": "mean of f", "sd": "spread of f", "correlation": "dependence"}
    assert verdict.status == "fail"
    assert expected_phrases.get(fault, "hyperparameters' posterior is wrong") in " ".join(
        verdict.problems
    )


def test_z_scores_are_standard_normal_for_skewed_autocorrelated_series():
    normals = np.random.default_rng(0).standard_normal((4, 500, 1000))
    for step in range(1, 500):
        normals[:, step] = 0.6 * normals[:, step - 1] + 0.8 * normals[:, step]
    z = compute_z_scores(normals**2 - 1)
    assert abs(z.mean()) < 4 / np.sqrt(1000)
    assert z.std() == pytest.approx(1, abs=4 / np.sqrt(2000))


def test_verify_is_inconclusive_on_low_ess_or_divergences():
    case = build_one_mode_case()
    verdict = gp.verify(case.simulate_draws(0, count=40), model=case.model)
    assert verdict.status == "inconclusive"
    assert "Take more draws" in str(verdict)
    draws = case.simulate_draws(0)
    draws["sample_stats"] = (draws.posterior["ls"] > 1.5).to_dataset(name="diverging")
    assert gp.verify(draws, model=case.model).status == "inconclusive"


def test_verify_is_inconclusive_with_incorrect_solver(monkeypatch):
    build = CholeskyFactorization.__init__

    def initialize_with_double_noise(self, operator, matrix, values, noise):
        build(self, operator, matrix + np.diag(noise).T, values, 2 * noise)

    monkeypatch.setattr(CholeskyFactorization, "__init__", initialize_with_double_noise)
    with pm.Model():
        pm.Normal("y", gp.GP("f", X, gp.Matern32(ls=1)), 0.3, observed=Y)
        verdict = gp.verify(sample_model())
    assert verdict.status == "inconclusive"
    assert "misses the model's own log density" in verdict.problems[0]


def test_verify_passes_nuts_weights_and_fails_shifted_weights():
    with pm.Model():
        pm.Normal("y", gp.GP("f", X, gp.Bumps([1, 3, 5, 7, 9], 2)), 0.3, observed=Y)
        idata = pm.sample(chains=4, cores=1, random_seed=0, progressbar=False)
        verdict = gp.verify(idata)
        assert verdict.status == "pass"
        assert (verdict.table["kind"] == "weight").sum() == 5
        weights = idata.posterior["f_weights"]
        weights.values[..., 2] += 0.25 * weights.values[..., 2].std()
        assert "weights do not follow" in gp.verify(idata).problems[0]


def test_verify_uses_score_identities_for_classifier():
    verdict = gp.verify(sample_model(gp.classification(X, Y > 0), draws=400))
    assert verdict.status == "pass"
    assert "score identities" in verdict._repr_html_()


def test_verify_rejects_draws_of_other_data():
    idata = sample_model(gp.regression(X, Y), draws=10)
    with pytest.raises(ValueError, match="other values of 'y'"):
        gp.verify(idata, model=gp.regression(X, Y + 1))


def test_verify_labels_elements_by_coordinate():
    with pm.Model(coords={"input": ["age[years]", "dose"]}):
        kernel = gp.ExpQuad(ls=pm.LogNormal("ls", dims="input"))
        pm.Normal("y", gp.GP("f", np.column_stack([X, X**2])[:6], kernel), 0.3, observed=Y[:6])
        table = gp.verify(sample_model(draws=20)).table
    rows = table[table["kind"] == "hyperparameter"]
    assert list(rows.index) == ["ls[age[years]]", "ls[dose]"]
    assert rows[["ess", "r_hat"]].notna().all(axis=None)
