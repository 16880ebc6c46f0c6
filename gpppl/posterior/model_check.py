"""Pair a result with a model for prediction or scoring, and reject a model that differs."""

import json

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import ancestors

from gpppl.analysis.fingerprint import (
    FINGERPRINT_ATTRIBUTE,
    compute_model_fingerprint,
    find_fingerprint_mismatch,
)
from gpppl.graph.interpreter import GraphFunction, depends_on
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.model_lookup import find_model, is_stored_model, load_stored_model
from gpppl.posterior.posterior_draws import PosteriorDraws, Result
from gpppl.posterior.result_cache import get_result_cache
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array

_TESTED_DRAW_COUNT = 3
_LOG_DENSITY_TOLERANCE = 0.05


def read_posterior(idata: Result, model: pm.Model | None = None) -> PosteriorDraws:
    """Pair a result with its model. Every public function that takes draws starts here.

    Return a `FittedModel` if the likelihood can be analyzed, and `PosteriorDraws` otherwise. Given
    either of those, return it and ignore `model`, so that several calls share its caches.
    """
    if isinstance(idata, PosteriorDraws):
        return idata
    model = find_model(idata, model)
    try:
        get_result_cache(idata).analyze_model(model)
    except UnsupportedModelError as reason:
        posterior = PosteriorDraws(idata, model)
        posterior.unsupported_reason = str(reason)
    else:
        posterior = FittedModel(idata, model)
    if mismatch := _find_mismatch(posterior):
        raise ValueError(
            f"These draws are of another model: {mismatch}. Pass the model that was fitted."
        )
    return posterior


def read_fit(idata: Result, model: pm.Model | None, purpose: str) -> FittedModel:
    """Return a `FittedModel`, or raise `UnsupportedModelError` with `purpose` as its subject."""
    posterior = read_posterior(idata, model)
    if not isinstance(posterior, FittedModel):
        raise UnsupportedModelError(
            f"{purpose} can't use this model, because {posterior.unsupported_reason}."
        )
    return posterior


def _find_mismatch(posterior: PosteriorDraws) -> str | None:
    if is_stored_model(posterior.idata, posterior.model):
        return None
    fingerprint = posterior.posterior.attrs.get(FINGERPRINT_ATTRIBUTE)
    if fingerprint is None and (stored_model := load_stored_model(posterior.idata)):
        fingerprint = compute_model_fingerprint(stored_model)
    if fingerprint is not None:
        mismatch = find_fingerprint_mismatch(fingerprint, posterior.model)
        summaries = json.loads(fingerprint)["gps"]
        if mismatch or (summaries and all("kernel" in summary for summary in summaries)):
            return mismatch
    return _compare_deterministics(posterior) or _compare_log_densities(posterior)


def _compare_deterministics(posterior: PosteriorDraws) -> str | None:
    """Recompute the stored deterministics that the likelihood uses, f among them."""
    model = posterior.model
    used = set(ancestors(model.observed_RVs + model.potentials))
    stored = [rv for rv in model.free_RVs if posterior.has_variable(rv.name)]
    absent = set(model.free_RVs) - set(stored)
    outputs = [
        x
        for x in model.deterministics
        if x in used and posterior.has_variable(x.name) and not depends_on([x], absent, stored)
    ]
    try:
        function = GraphFunction(stored, outputs, posterior.known)
    except UnsupportedModelError:
        return None
    mismatch = None
    for draw in posterior.select_draws(_TESTED_DRAW_COUNT):
        try:
            values = function(*(posterior.read_variable(rv.name)[draw] for rv in stored))
        except ValueError, IndexError:
            return "their variables have other shapes"
        names = [
            x.name
            for x, value in zip(outputs, values, strict=True)
            if not _is_close(posterior.read_variable(x.name)[draw], value)
        ]
        if not names:
            return None
        mismatch = f"the stored {names[0]!r} differs from its value recomputed with this model"
    return mismatch


def _is_close(expected: Array, actual: Array) -> bool:
    if np.shape(expected) != np.shape(actual):
        return False
    expected = np.asarray(expected, dtype=float)
    finite = expected[np.isfinite(expected)]
    tolerance = 1e-3 * np.ptp(finite) if finite.size else 0.0
    return np.allclose(actual, expected, rtol=1e-6, atol=tolerance, equal_nan=True)


def _compare_log_densities(posterior: PosteriorDraws) -> str | None:
    """Where f is integrated out, recompute the log density that the sampler recorded."""
    if (
        not isinstance(posterior, FittedModel)
        or not posterior.latent_model.likelihood.is_integrated
    ):
        return None
    groups = posterior.idata.children
    statistics = groups["sample_stats"].dataset if "sample_stats" in groups else xr.Dataset()
    recorded = statistics.get("lp", statistics.get("logp"))
    # A compound step records the log density before its other steps have moved.
    is_compound = "accept" in statistics or "nstep_in" in statistics
    if recorded is None or recorded.shape != posterior.shape or is_compound:
        return None
    draws = posterior.select_draws(_TESTED_DRAW_COUNT)
    actual = posterior.latent_model.build_target().compute_log_density(posterior.thetas[draws])
    # Some samplers record the potential energy, which has the opposite sign.
    expected = np.abs(recorded.values.ravel()[draws])
    if np.isclose(np.abs(actual), expected, rtol=1e-3, atol=_LOG_DENSITY_TOLERANCE).any():
        return None
    return "their recorded log density differs from this model's"
