"""Compute `Residuals` from the importance ratios that `loo` uses."""

from copy import copy
from dataclasses import replace

import numpy as np
from pymc.distributions.censored import CensoredRV
from scipy.special import ndtr

from gpppl.checks.loo import build_row_simulator
from gpppl.checks.loo_ratios import HeldOutRatios
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.posterior.residuals import Residuals
from gpppl.samplers.mixture import log_sum_exp
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, Rng

_MIN_REPLICATES = 200
_MAX_REPLICATES = 1000
_REPLICATED_VALUES = 2e6
"""Rows × replicates, where y's predictive distribution has no closed form."""
_MIN_TAIL_PROBABILITY = 1e-12
_ENTROPY = 0x9E3779B97F4A7C15


def create_rng(stream: int) -> Rng:
    """Return a generator that is independent of any that simulated the data, such as seed 0's."""
    return np.random.default_rng([_ENTROPY, stream])


def count_classes(fit: PosteriorDraws) -> int:
    """Return the number of classes of a Bernoulli or categorical y, and 0 for any other."""
    name = None if fit.likelihood is None else getattr(fit.likelihood.owner.op, "name", None)
    if name == "bernoulli":
        return 2
    return len(fit.labels or range(int(fit.y.max()) + 1)) if name == "categorical" else 0


def read_censoring(fit: PosteriorDraws) -> Array:
    """Return −1, 0 or 1 for each observed row: whether it is at a limit of `pm.Censored`."""
    rv = fit.observed_variables[0] if len(fit.observed_variables) == 1 else None
    codes = np.zeros(len(fit.y))
    if rv is None or not isinstance(rv.owner.op, CensoredRV):
        return codes
    for code, limit in zip((-1, 1), rv.owner.inputs[1:], strict=True):
        codes[np.ravel(fit.known[rv] == fit.require_node(limit, 0))] = code
    return codes


def compute_residuals(ratios: HeldOutRatios) -> Residuals:
    """Average over the draws of `ratios`, which must be created with `store_pit`."""
    with limit_blas_threads():
        ratios.complete_draws()
    log_totals = np.concatenate(
        [
            log_sum_exp(-ratios.log_predictive[:, chunk].astype(float))
            for chunk in iterate_chunks(len(ratios.fit.y), 10_000)
        ]
    )
    elpd = np.log(len(ratios.draws)) - log_totals
    effective_parameters = np.clip(ratios.log_fitted.mean(axis=0) - elpd, 0.0, 0.5)
    # The mean log density is about half of `p_loo` above the ELPD.
    influence = 2 * float(effective_parameters.mean())
    if ratios.is_gaussian:
        return _average_normals(ratios, log_totals, influence)
    return _average_replicates(ratios, log_totals, influence, create_rng(0))


def _average_normals(ratios: HeldOutRatios, log_totals: Array, influence: float) -> Residuals:
    y = ratios.fit.y
    quantiles, errors, squares = np.zeros((3, len(y)))
    for log_predictive, terms in zip(ratios.log_predictive, ratios.pit_terms, strict=True):
        weights = np.exp(-log_predictive - log_totals)
        # A noise-free row that another row repeats has no variance, and a residual of 0/0.
        is_random = np.isfinite(terms)
        z = np.where(is_random, terms, 0.0).astype(float)
        sd = is_random * np.exp(-0.5 * z**2 - log_predictive) / np.sqrt(2 * np.pi)
        quantiles += weights * ndtr(z)
        errors += weights * z * sd
        squares += weights * sd**2 * (1 + z**2)
    sd = np.sqrt(np.maximum(squares - errors**2, 0.0))
    return Residuals(y, y - errors, sd, _clip_tails(quantiles), influence)


def _average_replicates(
    ratios: HeldOutRatios, log_totals: Array, influence: float, rng: Rng
) -> Residuals:
    fit = ratios.fit
    y = fit.y
    simulate = build_row_simulator(_remove_censoring(fit), rng)
    codes = read_censoring(fit)
    replicate_count = np.clip(_REPLICATED_VALUES / len(y), _MIN_REPLICATES, _MAX_REPLICATES)
    repeat_count = max(round(replicate_count / len(ratios.draws)), 1)
    class_count = count_classes(fit)
    has_location = _has_location(fit)
    below, equal, zero, errors, squares, squared_weights = np.zeros((6, len(y)))
    classes = np.zeros((class_count, len(y)))
    for index, draw in enumerate(ratios.draws):
        weights = np.exp(-ratios.log_predictive[index] - log_totals) / repeat_count
        predictors = ratios.pit_terms[index]
        for _ in range(repeat_count):
            replicate = simulate(draw, predictors)
            # A replicate beyond a censored row's limit ties with it.
            is_tied = (replicate == y) | (codes * (replicate - y) > 0)
            below += weights * ((replicate < y) & ~is_tied)
            equal += weights * is_tied
            zero += weights * (replicate == 0)
            classes += weights * (replicate == np.arange(class_count)[:, None])
            # The mean of Student-t replicates converges slowly, or not at all.
            errors += weights * (y - (predictors if has_location else replicate))
            squares += weights * (y - replicate) ** 2
        squared_weights += repeat_count * weights**2
    # The observed value counts as one more replicate, so that its rank is uniform.
    tied = rng.random(len(y)) * (equal + squared_weights)
    quantiles = _clip_tails((below + tied) / (1 + squared_weights))
    sd = np.sqrt(np.maximum(squares - errors**2, 0.0))
    influence += float(squared_weights.mean())
    if class_count:
        observed_probabilities = np.exp(np.log(len(ratios.draws)) - log_totals)
        probabilities = _replace_observed_class(classes.T, y, observed_probabilities)
        mean = probabilities @ np.arange(class_count)
        return Residuals(y, mean, sd, quantiles, influence, class_probabilities=probabilities)
    is_count = np.asarray(replicate).dtype.kind in "iu" and y.min() >= 0 and not codes.any()
    return Residuals(y, y - errors, sd, quantiles, influence, zero if is_count else None)


def _remove_censoring(fit: FittedModel) -> FittedModel:
    """Return a copy that simulates uncensored values, whose mean does not depend on the limits."""
    likelihood = fit.latent_model.likelihood
    node = likelihood.observations.variable.owner
    if len(fit.observed_variables) > 1 or not isinstance(node.op, CensoredRV):
        return fit
    observations = replace(likelihood.observations, variable=node.inputs[0])
    uncensored = copy(fit)
    uncensored.latent_model = replace(
        fit.latent_model, likelihood=replace(likelihood, observations=observations)
    )
    return uncensored


def _has_location(fit: FittedModel) -> bool:
    return not fit.latent_model.is_stacked and any(map(fit.is_location, fit.gps.values()))


def _replace_observed_class(probabilities: Array, y: Array, observed: Array) -> Array:
    """Use the observed class's probability from its density, which has no simulation noise."""
    is_observed = y[:, None] == np.arange(probabilities.shape[1])
    observed = np.minimum(observed, 1.0)[:, None]
    others = np.where(is_observed, 0.0, probabilities + 1e-9)
    return np.where(is_observed, observed, others / others.sum(axis=1)[:, None] * (1 - observed))


def _clip_tails(quantiles: Array) -> Array:
    return np.clip(quantiles, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)
