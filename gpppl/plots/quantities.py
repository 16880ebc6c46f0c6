"""What a plot of the fit shows: the response on the scale that people publish, and the data."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpppl.analysis.blocks import Block
from gpppl.checks.residuals import read_censoring
from gpppl.plots.style import escape_text
from gpppl.plots.variables import get_target_name
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.presets.likelihoods import LIKELIHOODS
from gpppl.utils.types import Array, BoolArray


@dataclass(frozen=True)
class Quantity:
    """One predicted quantity. `mean`, `band` and `predictive_band` name columns of `predict`."""

    label: str
    mean: str
    band: tuple[str, str] | None
    predictive_band: tuple[str, str] | None = None
    """The interval of a new observation, where the data are on the same scale."""
    observed: Array | None = None
    """Each row's observation on this scale, if it has one."""
    is_probability: bool = False
    is_additive: bool = False
    """Whether a residual means the same at any mean, as opposed to being relative to it."""

    @property
    def band_description(self) -> str:
        if self.is_probability:
            return "the probability"
        return "the function" if self.mean == "f_mean" else "the expected value"


def get_row_divisors(fit: PosteriorDraws) -> Array:
    """Return what divides each observed value to give it per unit of exposure and per trial."""
    ones = np.ones(len(fit.y))
    if (specification := fit.specification) is None:
        return ones
    rows = specification.rows
    weights = LIKELIHOODS[specification.likelihood].compute_observed(ones, rows)
    return weights * rows.exposure * rows.trials


def get_censored_rows(fit: PosteriorDraws) -> BoolArray:
    """Mark the rows in which y is only a limit."""
    return read_censoring(fit) != 0


def format_response_name(fit: PosteriorDraws) -> str:
    """Return the target's name, with its exposure or trials, as plain text."""
    name = get_target_name(fit)
    rows = fit.specification.rows if fit.specification else None
    for argument in ("exposure", "trials"):
        if rows and argument in rows.arrays:
            return f"{name} / {rows.column_names.get(argument, argument)}"
    return name


def list_class_labels(fit: PosteriorDraws, class_count: int) -> list[str]:
    """Return the label of each class, as plain text."""
    return [str(label) for label in fit.labels or range(class_count)]


def is_on_f_scale(fit: PosteriorDraws) -> bool:
    """Return whether y has the units of f."""
    if fit.specification:
        return LIKELIHOODS[fit.specification.likelihood].has_noise_scale
    is_gaussian = isinstance(fit, FittedModel) and fit.latent_model.likelihood.is_gaussian
    return is_gaussian or any(map(fit.is_location, fit.gps.values()))


def list_quantities(fit: PosteriorDraws, block: Block, table: pd.DataFrame) -> list[Quantity]:
    """Return the quantity to plot from a `table` of `predict`, or one for each of many classes."""
    target = escape_text(get_target_name(fit), 25)
    if "p" in table:
        label = f"P({target} = {escape_text(list_class_labels(fit, 2)[1], 25)})"
        return [Quantity(label, "p", ("p_lower", "p_upper"), None, fit.y, is_probability=True)]
    if suffixes := [name[1:] for name in table if name.startswith("p[")]:
        return [
            Quantity(
                f"P({target} = {escape_text(suffix[1:-1], 25)})",
                f"p{suffix}",
                (f"p_lower{suffix}", f"p_upper{suffix}"),
                observed=(fit.y == index).astype(float),
                is_probability=True,
            )
            for index, suffix in enumerate(suffixes)
        ]
    label = escape_text(format_response_name(fit))
    divisors = get_row_divisors(fit)
    observed = fit.y / divisors
    has_one_scale = not (fit.specification and fit.specification.rows.arrays.keys() - {"censored"})
    predictive_band = ("y_lower", "y_upper") if "y_lower" in table and has_one_scale else None
    is_additive = is_on_f_scale(fit)
    if "mu_mean" in table and np.isfinite(table["mu_mean"]).all():
        is_probability = bool(fit.specification and fit.specification.likelihood == "binomial")
        band = ("mu_lower", "mu_upper")
        return [
            Quantity(label, "mu_mean", band, predictive_band, observed, is_probability, is_additive)
        ]
    band = ("f_lower", "f_upper")
    if {"f_mean", "y_mean"} <= set(table) and is_additive:
        return [Quantity(label, "f_mean", band, predictive_band, observed, is_additive=True)]
    if "y_mean" in table and np.isfinite(table["y_mean"]).all():
        return [Quantity(label, "y_mean", None, predictive_band, observed)]
    name = escape_text(fit.get_name(block)) if len(fit.gps) > 1 else "f"
    values = observed if fit.is_location(block) else None
    return [Quantity(name, "f_mean", band, observed=values, is_additive=True)]
