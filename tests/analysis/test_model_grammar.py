"""A small run of benchmarks/model_grammar.py."""

import model_grammar
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pymc.distributions import continuous, discrete, mixture

from gpppl.analysis import analyze
from gpppl.analysis.pointwise_likelihood import PointwiseLikelihood


@settings(max_examples=16, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
@example(476)  # A missing value whose distribution NumPy can't draw from.
def test_random_model_matches_pymc_or_falls_back(seed):
    outcome = model_grammar.check_model(seed)
    assert outcome.status in ("fast path", "hand-over"), outcome


def test_grammar_covers_every_univariate_likelihood():
    # The first three have no parameter for f. PolyaGamma needs an optional package.
    excluded = {"Flat", "HalfFlat", "Interpolated", "PolyaGamma"}
    expected = {*continuous.__all__, *discrete.__all__, *mixture.__all__} - excluded
    assert expected <= set(model_grammar.LIKELIHOOD_NAMES)


@pytest.mark.parametrize(
    ("owner", "method", "detail"),
    [
        (PointwiseLikelihood, "compute_row_log_densities", "log density"),
        (PointwiseLikelihood, "compute_site_gradient", "derivative"),
    ],
)
def test_grammar_detects_an_injected_error(monkeypatch, owner, method, detail):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: 1.01 * original(*arguments))
    monkeypatch.setattr(analyze, "require_same_density", lambda latent_model: None)
    outcome = model_grammar.check_model(model_grammar.LIKELIHOOD_NAMES.index("Poisson"))
    assert outcome.status == "mismatch"
    assert outcome.detail.startswith(detail)
