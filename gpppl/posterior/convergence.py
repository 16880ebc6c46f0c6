"""Warn about degenerate draws, low ESS, high R-hat and divergences."""

import warnings

import numpy as np
import pymc as pm
import xarray as xr

from gpppl.samplers.diagnostics import (
    MIN_ESS,
    ConvergenceCheck,
    count_divergences,
)
from gpppl.utils.errors import ConvergenceWarning
from gpppl.utils.labels import format_element_labels
from gpppl.utils.types import Array

_MIN_DRAWS = 8
_MAX_ELEMENTS = 24
"""Of a long vector, such as f, only this many evenly spaced elements are checked."""


def _find_degenerate_draws(values: np.ndarray, name: str) -> str | None:
    """`values` has shape (chain, draw, element). Every element is checked."""
    highest = values.max(axis=1)
    lowest = values.min(axis=1)
    if not (np.isfinite(highest) & np.isfinite(lowest)).all():
        return f"some draws of {name} are NaN or infinite"
    # A discrete variable may rightly keep one value.
    if values.dtype.kind == "f" and values.shape[1] > 1 and (highest == lowest).any():
        return f"{name} is constant in a chain"
    return None


def _select_series(posterior: xr.Dataset) -> dict[str, Array]:
    """Return the finite, nonconstant elements to check, by label, each of shape (chain, draw)."""
    series = {}
    for name, variable in posterior.data_vars.items():
        values = variable.values.reshape(posterior.sizes["chain"], posterior.sizes["draw"], -1)
        element_count = values.shape[-1]
        indices = range(0, element_count, -(-element_count // _MAX_ELEMENTS) or 1)
        labels = format_element_labels(str(name), indices) if variable.ndim > 2 else [str(name)]
        for label, index in zip(labels, indices, strict=True):
            if 0 < np.ptp(column := values[..., index].astype(float)) < np.inf:
                series[label] = column
    return series


def warn_if_unconverged(idata: xr.DataTree, model: pm.Model) -> None:
    """Issue one `ConvergenceWarning` that lists every problem with the draws."""
    posterior = idata["posterior"].dataset
    chain_count = posterior.sizes["chain"]
    draw_count = posterior.sizes["draw"]
    problems = []
    for rv in model.free_RVs:
        if rv.name in posterior and posterior[rv.name].size:
            values = posterior[rv.name].values.reshape(chain_count, draw_count, -1)
            if problem := _find_degenerate_draws(values, rv.name):
                problems.append(problem)
    if draw_count < _MIN_DRAWS:
        problems.append(f"{draw_count} draws a chain are too few to judge")
    elif series := _select_series(posterior):
        check = ConvergenceCheck(np.stack(list(series.values()), axis=-1), list(series))
        if low_ess := check.find_low_ess():
            label, ess = low_ess
            problems.append(f"the ESS of {label} is {ess:.0f}, below {MIN_ESS}")
        if high_rhat := check.find_high_rhat():
            label, rhat = high_rhat
            problems.append(f"the chains disagree on {label} (R-hat {rhat:.3f})")
    if divergence_count := count_divergences(idata):
        problems.append(f"{divergence_count} draws diverged")
    if problems:
        warnings.warn(
            f"These draws are not reliable: {'; '.join(problems)}. Take more draws, or use "
            "tighter priors on what the data say little about.",
            ConvergenceWarning,
            stacklevel=3,
        )
