"""The columns of `predict` on the scale of y: a new value, its mean, and probabilities."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from gpppl.inputs.frames import read_targets
from gpppl.posterior.forecast import Forecast
from gpppl.posterior.normal_mixture import NormalMixture
from gpppl.posterior.observation import Categorical, compute_sample_interval
from gpppl.utils.types import Array

type Columns = dict[str, Array]

MAX_THRESHOLDS = 1000
_MIN_RELATIVE_NOISE = 1e-6
"""Zero noise is replaced by this fraction of the predictive sd, so that z-scores are finite."""


def read_thresholds(survival_at: ArrayLike | None, forecast: Forecast) -> Array:
    """Validate `predict`'s `survival_at`, and return its distinct values in increasing order."""
    if survival_at is None:
        return np.empty(0)
    values = np.ravel(survival_at)
    if len(values) > MAX_THRESHOLDS:
        raise ValueError(
            f"survival_at has {len(values):,} values; the limit is {MAX_THRESHOLDS:,}."
        )
    if forecast.fit.labels:
        raise ValueError("survival_at is for a numeric y, and this model's y holds labels.")
    if forecast.no_y_reason is not None and len(forecast.points):
        reason = forecast.no_y_reason or "only f is predicted for one term, or one of several GPs."
        raise ValueError(f"survival_at needs the distribution of a new y, but {reason}")
    return np.unique(read_targets(values, len(values), "survival_at"))


def compute_moment_columns(name: str, mixture: NormalMixture) -> Columns:
    """Return `{name}_mean` and `{name}_sd`."""
    return {f"{name}_mean": mixture.mean, f"{name}_sd": mixture.sd}


def summarize_mixture(name: str, mixture: NormalMixture, tail: float) -> Columns:
    """Return the mean, the sd, and the quantiles `tail` and 1 - `tail`."""
    lower, upper = mixture.compute_interval(tail)
    return compute_moment_columns(name, mixture) | {f"{name}_lower": lower, f"{name}_upper": upper}


def summarize_normal_response(
    forecast: Forecast, mu: NormalMixture, sigma: Array, tail: float, thresholds: Array
) -> Columns:
    """Summarize y ~ N(`mu`, `sigma`²) in closed form. `sigma` has a row per component."""
    y = NormalMixture(mu.means, mu.variances + sigma**2, mu.weights)
    columns = summarize_mixture("y", y, tail)
    if forecast.has_mu:
        columns |= summarize_mixture("mu", mu, tail)
    for threshold in thresholds:
        noise = np.maximum(sigma, _MIN_RELATIVE_NOISE * y.sd + 1e-100)
        z = NormalMixture((mu.means - threshold) / noise, mu.variances / noise**2, mu.weights)
        mean = np.average(ndtr(z.means / np.sqrt(1 + z.variances)), axis=0, weights=mu.weights)
        lower, upper = map(ndtr, z.compute_interval(tail))
        columns |= _name_probability("survival", _format_threshold(threshold), mean, lower, upper)
    return columns


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def summarize_response(
    forecast: Forecast,
    parameters: list[Array],
    shape: tuple[int, ...],
    tail: float,
    thresholds: Array,
) -> Columns:
    """Summarize y from draws of its `parameters`, which broadcast to `shape`, (draw, input)."""
    observation = forecast.observation
    probability_columns = {}
    if isinstance(observation, Categorical):
        labels = forecast.fit.labels or range(observation.label_count)
        probabilities = [np.broadcast_to(x, shape) for x in parameters[: len(labels)]]
        probability_columns = summarize_label_probabilities(labels, probabilities, tail)
        if forecast.fit.labels:
            return probability_columns

    means, variances = (np.broadcast_to(x, shape) for x in observation.compute_moments(parameters))
    if forecast.is_bernoulli:
        columns = _name_probability("p", None, *_summarize_draws(means, tail))
    else:
        columns = compute_moment_columns("y", NormalMixture(means, variances))
        interval = observation.compute_interval(parameters, tail)
        columns["y_lower"], columns["y_upper"] = (np.broadcast_to(x, shape[1:]) for x in interval)
    if forecast.has_mu:
        mean, lower, upper = _summarize_draws(means, tail)
        columns |= {
            "mu_mean": mean,
            "mu_sd": means.std(axis=0),
            "mu_lower": lower,
            "mu_upper": upper,
        }
    for threshold in thresholds:
        survival = np.broadcast_to(observation.compute_survival(parameters, threshold), shape)
        label = _format_threshold(threshold)
        columns |= _name_probability("survival", label, *_summarize_draws(survival, tail))
    return columns | probability_columns


def summarize_label_probabilities(
    labels: Sequence[Hashable], probabilities: Sequence[Array], tail: float
) -> Columns:
    """Return `p[label]`, `p_lower[label]` and `p_upper[label]`, from arrays (draw, input)."""
    columns: Columns = {}
    for label, draws in zip(labels, probabilities, strict=True):
        columns |= _name_probability("p", str(label), *_summarize_draws(draws, tail))
    return columns


def _summarize_draws(draws: Array, tail: float) -> tuple[Array, Array, Array]:
    """Return each column's mean and interval. All three are NaN if any draw is."""
    mean = draws.mean(axis=0)
    lower, upper = (
        np.where(np.isnan(mean), np.nan, x) for x in compute_sample_interval(draws, tail)
    )
    return mean, lower, upper


def _name_probability(
    name: str, label: str | None, mean: Array, lower: Array, upper: Array
) -> Columns:
    suffix = "" if label is None else f"[{label}]"
    return {name + suffix: mean, f"{name}_lower{suffix}": lower, f"{name}_upper{suffix}": upper}


def _format_threshold(threshold: float) -> str:
    return repr(float(threshold)).removesuffix(".0")
