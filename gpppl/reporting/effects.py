"""Which inputs matter and how, as tables and sentences in the user's units."""

import numpy as np
import pandas as pd

from gpppl.plots.quantities import format_response_name, is_on_f_scale, list_class_labels
from gpppl.plots.variables import list_element_draws
from gpppl.posterior.effects import list_effect_names
from gpppl.posterior.importance import AverageEffect, Sensitivity
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.reporting.numbers import format_estimate

MIN_IMPORTANCE = 0.02
"""An input that accounts for less of f's variance is said to matter little."""
_MAX_NAMED_INPUTS = 4
_MAX_COEFFICIENTS = 60
_MAX_GROUP_EFFECTS = 6
_MIN_CURVATURE = 0.25
"""The fraction of an effect's range that its ends must miss for it to count as not monotone."""


def tabulate_coefficients(fit: PosteriorDraws, ci_prob: float) -> pd.DataFrame:
    """Return a row of text per coefficient. A variable with many levels gets its two extremes."""
    levels = [(1 - ci_prob) / 2, (1 + ci_prob) / 2]
    names = sorted(list_effect_names(fit.posterior), key=lambda x: not x.endswith("_coefficient"))
    rows = {}
    for name in names:
        elements = list_element_draws(fit, name)
        limit = _MAX_COEFFICIENTS if name.endswith("_coefficient") else _MAX_GROUP_EFFECTS
        notes = [""] * len(elements)
        if len(elements) > limit:
            notes = [f", the {word} of {len(elements):,}" for word in ("lowest", "highest")]
            elements.sort(key=lambda element: element.draws.mean())
            elements = [elements[0], elements[-1]]
        for (label, _, _, draws), note in zip(elements, notes, strict=True):
            rows[label + note] = format_estimate(draws.mean(), *np.quantile(draws, levels))
    return pd.DataFrame({"Estimate": pd.Series(rows, dtype=str)}).rename_axis("Coefficient")


def tabulate_effects(
    fit: PosteriorDraws, sensitivity: Sensitivity, ci_prob: float, output: str = ""
) -> pd.DataFrame:
    """Return a row of text for each input, the most important first, for f or for one `output`."""
    levels = [(1 - ci_prob) / 2, (1 + ci_prob) / 2]
    effects = {effect.covariate.label: effect for effect in sensitivity.effects}
    rows = {}
    for label, row in sensitivity.summarize_indices(ci_prob).iterrows():
        contrast, change = "many levels", "–"
        if effect := effects.get(str(label)):
            contrast, change = _describe_effect(fit, effect, levels)
        share = f"{row['importance']:.0%} ({100 * row['lower']:.0f} to {100 * row['upper']:.0f})"
        rows[f"{label}, for {output}" if output else label] = [share, contrast, change]
    scale = "the output" if output else _format_scale(fit, sensitivity)
    columns = ["Importance", "Going from", f"Changes {scale} by"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("Input")


def _format_scale(fit: PosteriorDraws, sensitivity: Sensitivity) -> str:
    if sensitivity.response_name == "p":
        is_binary = len(fit.labels or ()) < 3
        return f"P({list_class_labels(fit, 2)[1]})" if is_binary else "a probability"
    is_response = sensitivity.response_name == "mu" or is_on_f_scale(fit)
    return format_response_name(fit) if is_response else "f"


def _describe_effect(
    fit: PosteriorDraws, effect: AverageEffect, levels: list[float]
) -> tuple[str, str]:
    """Return the two values of the input that are compared, and the response's change."""
    means = effect.responses.mean(axis=0)
    class_index = np.ptp(means, axis=0).argmax()
    curve = means[:, class_index]
    start, end = 0, len(curve) - 1
    note = ""
    if effect.covariate.is_categorical:
        start, end = int(curve.argmin()), int(curve.argmax())
    elif abs(curve[end] - curve[start]) < (1 - _MIN_CURVATURE) * np.ptp(curve):
        extremes = sorted([int(curve.argmin()), int(curve.argmax())])
        excess = np.diff(effect.responses[:, extremes, class_index])[:, 0]
        excess = np.abs(excess) - np.abs(np.diff(effect.responses[:, [0, -1], class_index])[:, 0])
        if np.quantile(excess, levels[0]) > 0:
            start, end = extremes
            note = "; not monotone"
    changes = effect.responses[:, end, class_index] - effect.responses[:, start, class_index]
    if means.shape[1] > 1:
        note = f" for {list_class_labels(fit, means.shape[1])[class_index]}{note}"
    contrast = " to ".join(map(effect.covariate.format_value, effect.values[[start, end]]))
    low, high = np.quantile(changes, levels)
    return contrast, format_estimate(changes.mean(), low, high, has_sign=True) + note


def describe_importance(table: pd.DataFrame, output: str = "") -> str:
    """Return a sentence on the table of `compute_importance`."""
    is_important = table["importance"] >= MIN_IMPORTANCE
    names = [f"{x} ({share:.0%})" for x, share in table["importance"][is_important].items()]
    if len(names) > _MAX_NAMED_INPUTS:
        names[_MAX_NAMED_INPUTS:] = [f"{len(names) - _MAX_NAMED_INPUTS} more"]
    if not names:
        return "No single input accounts for much of the fit's variation."
    subject = f"The fit of {output}" if output else "The fit"
    sentence = f"{subject} varies most with {_join_words(names)}."
    others = [str(label) for label in table.index[~is_important]]
    if others:
        subject = _join_words(others) if len(others) <= 3 else f"the other {len(others)} inputs"
        sentence += f" It hardly varies with {subject}."
    return sentence


def _join_words(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
