"""Measure y on the scale of f, for each family of likelihoods. The default priors follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from gpppl.presets.distributions import Prior, make_log_normal
from gpppl.presets.scales import find_inliers
from gpppl.utils.types import Array

if TYPE_CHECKING:
    from gpppl.presets.row_values import RowValues

_CENSORING_EXPONENT = 0.75
"""A normal variable that is clipped to a fraction q of its mass keeps about q**0.75 of its sd."""
_NOISE_FRACTION = 0.5
"""The prior median of the noise sd on the scale of f, as a fraction of y's sd on that scale."""
_PRECISION_LOG_SD = 2.0
_MIN_RELATIVE_SD = 1e-12
_LOGIT_AMPLITUDE = np.exp(0.5)


@dataclass(frozen=True)
class TargetData:
    """The data from which the default priors are derived. Arrays have shape (row,)."""

    y: Array
    sigma: Array | None
    """The known noise sd."""
    rows: RowValues
    label_count: int = 0


@dataclass(frozen=True)
class TargetScales:
    """The location and scales of f that y suggests, from which the default priors are derived."""

    intercept_mean: float
    intercept_sd: float
    amplitude: float
    amplitude_log_sd: float = 1.0
    parameter_priors: Mapping[str, Prior] = field(default_factory=dict)
    """The priors of those of the likelihood's variables whose scale depends on the data."""


def measure_real_target(data: TargetData, *, is_robust: bool = False) -> TargetScales:
    """For the identity link. With `is_robust`, gross outliers are left out."""
    y = data.y
    sigma = None if data.sigma is None else data.sigma / np.sqrt(data.rows.weights)
    noise_variance = np.median(sigma[sigma > 0]) ** 2 if sigma is not None and sigma.any() else 0.0
    inliers = y[find_inliers(y, trim_fraction=0.25)] if is_robust else y
    sd = np.sqrt(inliers.var() + noise_variance)
    # Extreme values may be a narrow peak of f, so the amplitude's prior reaches them at 3 sd.
    full_sd = np.sqrt(y.var() + noise_variance)
    amplitude_log_sd = max(np.log(full_sd / sd) / 3, 1.0)
    sd *= _compute_censoring_factor(data)
    return TargetScales(inliers.mean(), 2 * sd, sd, amplitude_log_sd)


def measure_count_target(data: TargetData) -> TargetScales:
    """For the log link of a rate per unit of exposure."""
    rows = data.rows
    total_exposure = np.sum(rows.weights * rows.exposure * np.ones(len(data.y)))
    return TargetScales(np.log((np.sum(rows.weights * data.y) + 0.5) / total_exposure), 2.0, 0.7)


def measure_binomial_target(data: TargetData, *, unit: float = 1.0) -> TargetScales:
    """For successes in trials. `unit` is the change in f for one unit of log odds."""
    successes = np.sum(data.rows.weights * data.y)
    failures = np.sum(data.rows.weights * (data.rows.trials - data.y))
    log_odds = np.log((successes + 1) / (failures + 1))
    return TargetScales(unit * log_odds, 2 * unit, _LOGIT_AMPLITUDE * unit)


def measure_gamma_target(data: TargetData) -> TargetScales:
    """For the log link of a gamma distribution's mean."""
    center, sd, amplitude = _measure_positive_target(data)
    noise_sd = _NOISE_FRACTION * sd
    # The variance of log y is trigamma(shape), which is 1/shape or 1/shape² in the two limits.
    shape = (1 / noise_sd**2 + 1 / noise_sd) / data.rows.typical_weight
    priors = {"shape": make_log_normal(shape, _PRECISION_LOG_SD)}
    return TargetScales(center, 2 * sd, amplitude, parameter_priors=priors)


def measure_weibull_target(data: TargetData) -> TargetScales:
    """For the log link of a Weibull distribution's scale."""
    center, sd, amplitude = _measure_positive_target(data)
    # The sd of log y is π / (√6 shape).
    shape = np.pi / np.sqrt(6) / (_NOISE_FRACTION * sd)
    priors = {"shape": make_log_normal(shape, _PRECISION_LOG_SD / 2)}
    return TargetScales(center, 2 * sd, amplitude, parameter_priors=priors)


def measure_beta_target(data: TargetData) -> TargetScales:
    """For the logit link of a beta distribution's mean."""
    mean = data.y.mean()
    sd = _require_spread(np.log(data.y) - np.log1p(-data.y), "y")
    # The variance of logit y is about 1 / (precision · mean · (1 − mean)).
    precision = 1 / (mean * (1 - mean) * (_NOISE_FRACTION * sd) ** 2 * data.rows.typical_weight)
    priors = {"precision": make_log_normal(precision, _PRECISION_LOG_SD)}
    return TargetScales(np.log(mean / (1 - mean)), 2 * sd, sd, parameter_priors=priors)


def measure_class_target(data: TargetData) -> TargetScales:
    """For a softmax. The difference of two classes' functions has the scale of binary log odds."""
    return TargetScales(0.0, 2.0 / np.sqrt(2), _LOGIT_AMPLITUDE / np.sqrt(2))


def measure_ordinal_target(data: TargetData) -> TargetScales:
    """For cumulative logits, whose cutpoints have a mean of zero. y holds the labels' indices."""
    counts = np.bincount(data.y.astype(int), minlength=data.label_count) + 1.0
    cumulative = np.cumsum(counts)[:-1] / counts.sum()
    logits = np.log(cumulative / (1 - cumulative))
    priors = {"width": make_log_normal(np.diff(logits), 1.0, ("inner_label",))}
    return TargetScales(-logits.mean(), 2.0, _LOGIT_AMPLITUDE, parameter_priors=priors)


def _measure_positive_target(data: TargetData) -> tuple[float, float, float]:
    """Return the log of the mean per unit of exposure, the sd of log y, and f's amplitude."""
    rates = data.y / data.rows.exposure
    raw_sd = _require_spread(
        np.log(rates), "y / exposure" if "exposure" in data.rows.arrays else "y"
    )
    sd = raw_sd * _compute_censoring_factor(data)
    # Censoring at random times hides little of the spread, so it can't raise the amplitude far.
    return float(np.log(rates.mean())), sd, min(sd, max(raw_sd, 1.0))


def _require_spread(values: Array, name: str) -> float:
    """Return the sd of `values`, which are on a log scale."""
    if (sd := float(values.std())) < _MIN_RELATIVE_SD:
        raise ValueError(f"{name} has the same value in every row, so there is nothing to fit.")
    return sd


def _compute_censoring_factor(data: TargetData) -> float:
    """Return the ratio of the sd of the uncensored values to that of the recorded ones."""
    if (censored := data.rows.censored) is None:
        return 1.0
    censored_fraction = max(np.mean(censored < 0), np.mean(censored > 0))
    return float((1 - censored_fraction) ** -_CENSORING_EXPONENT)
