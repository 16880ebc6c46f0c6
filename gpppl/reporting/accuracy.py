"""A fit's held-out error, in the user's units."""

import numpy as np

from gpppl.plots.quantities import format_response_name, get_censored_rows, get_row_divisors
from gpppl.plots.variables import get_target_name
from gpppl.posterior.covariates import split_outputs
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.posterior.residuals import Residuals
from gpppl.reporting.numbers import format_number
from gpppl.utils.types import Array, IntArray


def _list_scored_rows(fit: PosteriorDraws) -> dict[str, IntArray]:
    """Return the uncensored rows of each output. The key of a single output is empty."""
    is_censored = get_censored_rows(fit)
    outputs = split_outputs(fit) or {"": np.arange(len(fit.y))}
    return {name: rows[~is_censored[rows]] for name, rows in outputs.items()}


def _compute_rms(fit: PosteriorDraws, errors: Array, rows: IntArray) -> float:
    """With exposures or trials, return the weighted error of the rate.

    The error of the counts would be that of the few largest rows.
    """
    divisors = get_row_divisors(fit)[rows]
    return float(np.sqrt(np.sum(errors**2 / divisors) / divisors.sum())) if len(rows) else np.nan


def _format_rms(fit: PosteriorDraws, errors: Array, rows: IntArray) -> str:
    return format_number(_compute_rms(fit, errors, rows)) if len(rows) else "unknown"


def format_error(fit: PosteriorDraws, residuals: Residuals) -> str:
    """Return the share of wrong classes, or each output's root mean square error."""
    if (probabilities := residuals.class_probabilities) is not None:
        return f"{np.mean(probabilities.argmax(axis=1) != residuals.y):.1%}"
    errors = residuals.y - residuals.mean
    return ", ".join(
        _format_rms(fit, errors[rows], rows) for rows in _list_scored_rows(fit).values()
    )


def beats_constant(fit: PosteriorDraws, residuals: Residuals) -> bool:
    """Return whether any held-out predictions are better than those that ignore the inputs."""
    y = residuals.y
    if (probabilities := residuals.class_probabilities) is not None:
        indicators = y[:, None] == np.arange(probabilities.shape[1])
        return bool(np.mean((indicators - probabilities) ** 2) < indicators.var(axis=0).mean())
    return any(
        _compute_rms(fit, (y - residuals.mean)[rows], rows)
        < _compute_rms(fit, _compute_constant_errors(fit, rows), rows)
        for rows in _list_scored_rows(fit).values()
    )


def _compute_constant_errors(fit: PosteriorDraws, rows: IntArray) -> Array:
    """Return the errors in `rows` of their mean, or of their mean rate."""
    divisors = get_row_divisors(fit)[rows]
    return fit.y[rows] - divisors * fit.y[rows].sum() / (divisors.sum() or 1.0)


def describe_accuracy(fit: PosteriorDraws, residuals: Residuals, ci_prob: float) -> str:
    """Compare the held-out error with that of ignoring the inputs."""
    y = residuals.y
    if (probabilities := residuals.class_probabilities) is not None:
        accuracy = np.mean(probabilities.argmax(axis=1) == y)
        baseline = np.bincount(y.astype(int)).max() / len(y)
        return (
            f"With each row left out in turn, it gets the class right in {accuracy:.0%} of the "
            f"rows. Always guessing the commonest class gets {baseline:.0%}."
        )
    clauses = []
    for name, rows in _list_scored_rows(fit).items():
        subject = f" for {name}" if name else ""
        if (response := format_response_name(fit)) != get_target_name(fit):
            subject = f" in {response}"
        clauses.append(
            f"{_format_rms(fit, (y - residuals.mean)[rows], rows)}{subject}, against "
            f"{_format_rms(fit, _compute_constant_errors(fit, rows), rows)} without the inputs"
        )
    coverage = np.mean(np.abs(residuals.quantiles - 0.5) <= ci_prob / 2)
    kind = "uncensored row" if get_censored_rows(fit).any() else "row"
    return (
        f"With each {kind} left out in turn, its root mean square error is {'; '.join(clauses)}. "
        f"Its {ci_prob:.0%} intervals hold {coverage:.0%} of the rows."
    )
