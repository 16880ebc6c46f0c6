"""The table of a fit's parameters, with priors and posteriors as ranges in the user's units."""

import numpy as np
import pandas as pd

from gpppl.inputs.frames import Inputs
from gpppl.kernels.parameters import ParameterRole
from gpppl.plots.quantities import is_on_f_scale
from gpppl.plots.variables import draw_priors, get_target_name, list_hyperparameter_draws
from gpppl.posterior.covariates import split_outputs
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.presets.priors import Reference
from gpppl.reporting.formula import format_prior
from gpppl.reporting.numbers import format_estimate, format_range
from gpppl.samplers.diagnostics import compute_ess, compute_rhat

_DISTANCES = (ParameterRole.LENGTHSCALE, ParameterRole.PERIOD, ParameterRole.FEATURE_WIDTH)
_DESCRIPTIONS = {
    "ls": "ls is a lengthscale: how far an input must move for f to change",
    "eta": "eta is how much f, or one of its terms, varies",
    "sigma": "sigma is the size of the noise",
    "intercept": "intercept is f's overall level",
}


def summarize_parameters(fit: PosteriorDraws, ci_prob: float) -> pd.DataFrame:
    """Return a row of text for each element of each hyperparameter."""
    levels = [(1 - ci_prob) / 2, 0.5, (1 + ci_prob) / 2]
    priors = draw_priors(fit)
    units = _map_units(fit)
    rows = {}
    for label, name, index, draws in list_hyperparameter_draws(fit):
        low, median, high = np.quantile(draws.astype(float), levels)
        prior_range = "–"
        if name in priors:
            prior_range = format_range(
                *np.quantile(np.moveaxis(priors[name], 0, -1)[index].astype(float), levels[::2])
            )
        rows[label] = {
            "Units": units[name][index[0] if len(units[name]) > 1 else 0] if name in units else "",
            f"Prior, {ci_prob:.0%}": prior_range,
            f"Posterior median ({ci_prob:.0%})": format_estimate(median, low, high),
            "ESS": f"{compute_ess(draws[..., None])[0]:,.0f}",
            "R-hat": f"{compute_rhat(draws[..., None])[0]:.3f}",
            "Prior": format_prior(fit.model, name, index),
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    return table if table.empty or table["Units"].any() else table.drop(columns="Units")


def describe_symbols(fit: PosteriorDraws, labels: list[str]) -> str:
    """Return a sentence that defines a ready-made model's standard names among `labels`."""
    symbols = {label.split("[")[0].split("_")[-1] for label in labels if fit.specification}
    legend = "; ".join(text for symbol, text in _DESCRIPTIONS.items() if symbol in symbols)
    return f"{legend}." if legend else ""


def _map_units(fit: PosteriorDraws) -> dict[str, list[str]]:
    """Return, by variable of a ready-made model, the units of each element or of all of them."""
    if (specification := fit.specification) is None:
        return {}
    inputs = specification.inputs
    width = inputs.values.shape[1]
    target_units = [get_target_name(fit) if is_on_f_scale(fit) else "f"]
    target_units = list(split_outputs(fit)) or target_units
    units = {"sigma": target_units, "intercept": target_units}
    summands = specification.kernel.get_summands()
    for term, bindings in zip(summands, specification.priors.terms, strict=False):
        units[bindings.amplitude or ""] = [""] if specification.has_outputs else target_units
        parameters = [(x, name) for x in term.iterate_leaves() for name in x.parameter_names]
        for (leaf, name), binding in zip(parameters, bindings.parameters, strict=True):
            if not isinstance(binding, Reference) or leaf.parameter_roles[name] not in _DISTANCES:
                continue
            columns = [column % width for column in leaf.get_active_columns(width)]
            by_label = {inputs.labels[x]: _get_column_units(inputs, x) for x in columns}
            if dims := specification.priors.variables[binding.variable].dims:
                units[binding.variable] = [
                    by_label[x] for x in specification.priors.coords[dims[0]]
                ]
            else:
                shared_units = ", ".join(dict.fromkeys(by_label.values()))
                is_relative = binding.scales is not None
                units[binding.variable] = ["each input's sd" if is_relative else shared_units]
    return units


def _get_column_units(inputs: Inputs, column: int) -> str:
    if inputs.get_levels(column):
        return "levels are 1 apart"
    return "days" if inputs.is_date[column] else inputs.labels[column]
