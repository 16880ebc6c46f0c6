"""Ready-made models with a curve per group."""

import numpy as np
import pandas as pd
import pytest
from conftest import sample_model

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.kernels.approximations import find_approximations
from gpppl.posterior.fitted_model import FittedModel
from gpppl.presets.grouped_basis import approximate_within_groups, is_costly_term
from gpppl.solvers import grouped

CURVE = gpppl.Matern52(active_dims="t")
SUBJECT = gpppl.Indicator(active_dims="id")


def simulate_subjects(subject_count):
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(subject_count), 8)
    t = rng.uniform(0, 6, len(subjects))
    y = np.sin(t) + np.cos(t / 2 + rng.uniform(0, 7, subject_count)[subjects])
    X = pd.DataFrame({"id": subjects.astype(str), "arm": (subjects % 2).astype(str), "t": t})
    return X, y + rng.normal(0, 0.3, len(y))


def test_grouped_solver_agrees_with_dense_solver_on_same_draws(monkeypatch):
    X, y = simulate_subjects(16)
    X["t"] = X["t"].round()
    X["visit"] = np.arange(len(X))
    kernel = CURVE * gpppl.Indicator(active_dims="arm") + CURVE * SUBJECT
    model = gpppl.regression(X, y, kernel)
    assert analyze_model(model).blocks[0].solver.display_name == "grouped"
    result = sample_model(model, draws=20, chains=2)
    new = pd.DataFrame({"id": ["3", "new"], "arm": "1", "t": 2.5, "visit": 0})
    actual = gpppl.predict(result, new)
    thetas = FittedModel(result).thetas
    actual_densities = analyze_model(model).build_target().compute_log_density(thetas)

    monkeypatch.setattr(grouped, "MIN_GROUPED_POINTS", np.inf)
    dense = gpppl.regression(X, y, kernel)
    assert analyze_model(dense).blocks[0].solver.display_name == "dense"
    result = result.copy()
    del result["posterior"]["f_weights"]
    expected_densities = analyze_model(dense).build_target().compute_log_density(thetas)
    assert actual_densities == pytest.approx(expected_densities, abs=1e-5)
    pd.testing.assert_frame_equal(actual, gpppl.predict(result, new, model=dense), atol=1e-6)
    assert actual["f_sd"][1] > 2 * actual["f_sd"][0]


def test_basis_replaces_only_shared_curve():
    X, y = simulate_subjects(80)
    curve = 1 * gpppl.Matern52(ls=2, active_dims="t")
    latent_model = analyze_model(gpppl.regression(X, y, curve + curve * SUBJECT))
    shared, deviations = latent_model.gps[0].kernel.get_summands()
    assert len(find_approximations(shared)) == 1
    assert not find_approximations(deviations)
    assert latent_model.solver.plan.rank < 60
    assert latent_model.solver.plan.layout.sizes.max() == 8


def test_basis_of_large_groups_keeps_them_independent():
    X, _ = simulate_subjects(80)
    inputs = analyze_model(gpppl.regression(X, X["t"], SUBJECT)).gps[0].gp.definition.inputs
    term = gpppl.Indicator(active_dims="arm") * gpppl.ExpQuad(ls=2, active_dims="t")
    term = term.prepare_for(inputs)
    assert is_costly_term(term, inputs.values)
    basis = approximate_within_groups(term, 3 * term, inputs.replace_values(inputs.values[:30]))
    np.testing.assert_allclose(basis(X), term(X), atol=1e-3)
