"""The fit along each input, with its bands and the data."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpppl.plots import style
from gpppl.plots.quantities import Quantity, get_censored_rows
from gpppl.plots.slices import MAX_LINES, FitView, Group, Slice
from gpppl.plots.style import escape_text
from gpppl.plots.survival import plot_survival, select_survival_inputs
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.plot_style import BLACK, BLUE
from gpppl.utils.types import Array, BoolArray, IntArray

MAX_EFFECT_PANELS = 24
_MAX_EFFECT_ROWS = 500
"""The rows that effect plots show. Each needs a prediction."""


def plot_curves(view: FitView) -> Figure:
    """Plot a fit on one numeric input, with a line or a panel for each combination of levels."""
    slices, group_count = view.list_curve_slices()
    tables = view.predict_parts([part.points for part in slices])
    quantities = view.list_quantities(tables[0])
    has_panels = group_count > 1 and (group_count > MAX_LINES or len(quantities) > 1)
    if has_panels:
        column_count = 5 if len(slices) > 12 else 4 if len(slices) > 9 else 3
        figure, panels = style.create_panels(len(slices), column_count, 1.7, sharey=True)
    else:
        figure, panels = style.create_panels(1, 1, 3.7)
    for index, (part, table) in enumerate(zip(slices, tables, strict=True)):
        axes = panels[index if has_panels else 0]
        for class_index, quantity in enumerate(quantities):
            color, label = BLUE, ""
            if len(quantities) > 1:
                color, label = style.get_line_color(class_index), quantity.label
            elif group_count > 1 and not has_panels:
                color, label = style.get_line_color(index), escape_text(part.group.label, 30)
            plot_slice(axes, view, part, table, quantity, color, label, not label)
            rows = part.group.rows
            if len(quantities) > 1 and quantity.observed is not None:
                rows = rows[quantity.observed[rows] == 1]
            plot_rows(axes, view, part, rows, quantity.observed, color if label else BLACK)
        if has_panels:
            axes.set_title(escape_text(part.group.label, 24), fontsize=9)
            axes.tick_params(labelsize=8)
        style.label_covariate_axis(axes.xaxis, part.covariate, is_narrow=has_panels)
    label = "Probability" if len(quantities) > 1 else quantities[0].label
    if has_panels:
        for axes in panels[:-column_count]:
            axes.set_xlabel("")
        figure.supylabel(label, fontsize=10)
        names = escape_text(", ".join(covariate.label for covariate in view.categorical))
        count_note = f": {len(slices)} of {group_count:,}" * (len(slices) < group_count)
        figure.suptitle(f"By {names}{count_note}", fontsize=11)
    else:
        panels[0].set_ylabel(label)
    return style.add_legend(figure)


def plot_effects(views: list[FitView], labels: list[str] | None = None) -> Figure:
    """Plot each input's effect, and the observed against the fitted values.

    `labels` selects and orders the inputs.
    """
    panel_labels = [
        [x for x in labels or [x.label for x in view.covariates] if x in _list_labels(view)][
            :MAX_EFFECT_PANELS
        ]
        for view in views
    ]
    effects = [_Effects(view, names) for view, names in zip(views, panel_labels, strict=True)]
    first = effects[0]
    effect_count = sum(map(len, panel_labels))
    survival_inputs = select_survival_inputs(views[0], panel_labels[0])
    has_summary = len(views) == 1 and first.has_fitted_values and effect_count > 1
    scaled_count = effect_count + has_summary
    panel_count = scaled_count + len(survival_inputs)
    column_count = 4 if panel_count > 9 or panel_count in (7, 8) else 2 if panel_count == 4 else 3
    height = 3.4 if panel_count < 3 else 2.5 if panel_count < 7 else 2.1
    figure, panels = style.create_panels(panel_count, column_count, height)
    for axes in panels[1 : scaled_count if len(views) == 1 else 0]:
        axes.sharey(panels[0])
    remaining = iter(panels)
    for effect, names in zip(effects, panel_labels, strict=True):
        for name in names:
            axes = next(remaining)
            effect.plot_input(axes, name)
            axes.set_ylabel(effect.label)
    if has_summary:
        first.plot_observed(next(remaining))
    if len(views) == 1:
        for index, axes in enumerate(panels[1:scaled_count], 1):
            axes.tick_params(labelleft=not index % column_count)
            axes.set_ylabel(first.label * (not index % column_count))
    if any(len(view.covariates) > 1 for view in views):
        omitted_count = sum(len(view.covariates) for view in views) - effect_count
        note = f" ({omitted_count} inputs are not shown)" * bool(omitted_count)
        figure.suptitle(
            f"Each input's effect, with the others at typical values{note}", fontsize=11
        )
    # The survival panels have legends of their own.
    style.add_legend(figure)
    if survival_inputs:
        plot_survival(list(remaining), views[0], survival_inputs, first.label)
    return figure


def _list_labels(view: FitView) -> list[str]:
    return [covariate.label for covariate in view.covariates]


class _Effects:
    """The predictions along each input of one GP, and at a sample of its rows."""

    def __init__(self, view: FitView, labels: list[str]) -> None:
        self.view = view
        has_lines = len(view.fit.labels or ()) < 3
        self.slices = [x for x in view.list_effect_slices(has_lines) if x.covariate.label in labels]
        rows = view.all_rows.rows
        self.rows = rows[select_spaced_indices(len(rows), _MAX_EFFECT_ROWS)]
        parts = [part.points for part in self.slices]
        *self.tables, self.fitted = view.predict_parts([*parts, view.points[self.rows]])
        self.quantities = view.list_quantities(self.fitted)
        self.label = "Probability" if len(self.quantities) > 1 else self.quantities[0].label
        main = view.select_main_category() if has_lines else None
        self.groups = view.split_rows([main] if main else [])
        self.has_fitted_values = (
            view.is_paired and len(self.quantities) == 1 and self.quantities[0].observed is not None
        )

    def _get_style(self, group: Group) -> tuple[str, str]:
        """Return the color and legend label of a group's line."""
        if not group.label:
            return BLUE if len(self.groups) == 1 else BLACK, ""
        index = [other.label for other in self.groups].index(group.label)
        return style.get_line_color(index), escape_text(group.label, 30)

    def plot_input(self, axes: Axes, name: str) -> None:
        has_one_input = len(self.view.covariates) == 1
        for part, table in zip(self.slices, self.tables, strict=True):
            if part.covariate.label != name:
                continue
            for index, quantity in enumerate(self.quantities):
                color, label = self._get_style(part.group)
                is_shown = np.isin(self.rows, part.group.rows)
                if len(self.quantities) > 1 and quantity.observed is not None:
                    color, label = style.get_line_color(index), quantity.label
                    is_shown &= quantity.observed[self.rows] == 1
                plot_slice(axes, self.view, part, table, quantity, color, label, has_one_input)
                self._plot_adjusted(
                    axes, part, table, quantity, is_shown, color if label else BLACK
                )
            covariate = part.covariate
        style.label_covariate_axis(axes.xaxis, covariate, is_narrow=True)

    def _plot_adjusted(
        self,
        axes: Axes,
        part: Slice,
        table: pd.DataFrame,
        quantity: Quantity,
        is_shown: BoolArray,
        color: str,
    ) -> None:
        """Plot partial residuals: the data, as if the other inputs had their typical values."""
        is_drawn = np.isin(part.covariate.values[self.rows], part.values)
        is_shown = is_shown & (is_drawn | (not part.covariate.is_categorical))
        rows = self.rows[is_shown]
        y = quantity.observed
        label = "Data"
        has_other_inputs = self.view.is_paired and len(self.view.covariates) > 1
        if y is not None and has_other_inputs and not quantity.is_probability:
            curve = np.interp(part.covariate.values[rows], part.values, table[quantity.mean])
            fitted = self.fitted[quantity.mean].to_numpy()[is_shown]
            is_relative = not quantity.is_additive and (fitted > 0).all()
            y = y.astype(float)
            y[rows] = y[rows] * curve / fitted if is_relative else y[rows] + curve - fitted
            label = "Data, adjusted for the other inputs"
        size = float(np.clip(1200 / len(self.rows), 3, 12))
        plot_rows(axes, self.view, part, rows, y, color, label, s=size, alpha=0.55)

    def plot_observed(self, axes: Axes) -> None:
        (quantity,) = self.quantities
        assert quantity.observed is not None
        fitted = self.fitted[quantity.mean].to_numpy()
        size = float(np.clip(1200 / len(self.rows), 3, 12))
        is_uncensored = ~get_censored_rows(self.view.fit)[self.rows]
        for group in self.groups:
            is_shown = np.isin(self.rows, group.rows) & is_uncensored
            observed = quantity.observed[self.rows[is_shown]]
            color = self._get_style(group)[0] if group.label else BLACK
            axes.scatter(fitted[is_shown], observed, s=size, color=color, alpha=0.55, linewidths=0)
        ends = [fitted.min(), fitted.max()]
        axes.plot(ends, ends, color=BLACK, linewidth=0.8)
        axes.set_xlabel("Fitted value")
        axes.text(0.03, 0.97, "Data as observed", transform=axes.transAxes, va="top", fontsize=9)


def plot_slice(
    axes: Axes,
    view: FitView,
    part: Slice,
    table: pd.DataFrame,
    quantity: Quantity,
    color: str,
    label: str,
    has_predictive_band: bool,
) -> None:
    """Plot the mean and bands of `quantity`. Without a `label`, the legend names each of them."""
    x = style.convert_covariate(part.covariate, part.values)
    bands = []
    if quantity.predictive_band and (has_predictive_band or not quantity.band):
        bands.append((quantity.predictive_band, "a new observation", 0.14))
    if quantity.band:
        bands.append((quantity.band, quantity.band_description, 0.2 if label else 0.35))
    for (lower, upper), description, alpha in bands:
        band_label = f"{view.ci_prob:.0%} interval of {description}"
        if part.covariate.is_categorical:
            axes.vlines(x, table[lower], table[upper], color, linewidth=5, alpha=1.5 * alpha)
        else:
            style.plot_band(axes, x, table[lower], table[upper], band_label, alpha, color)
    line: dict[str, Any] = {
        "linestyle": "none",
        "marker": "_",
        "markersize": 14,
        "markeredgewidth": 2,
        "zorder": 4,
    }
    if part.covariate.is_categorical:
        axes.plot(x, table[quantity.mean], color=color, **line)
    else:
        axes.plot(x, table[quantity.mean], color=color, linewidth=1.2, label=label or "Mean")
    if quantity.is_probability and quantity.mean != "mu_mean":
        axes.set_ylim(-0.05, 1.05)
    if "supported" in table and not part.covariate.is_categorical:
        style.mark_unsupported(axes, x, table["supported"].to_numpy())


def plot_rows(
    axes: Axes,
    view: FitView,
    part: Slice,
    rows: IntArray,
    y: Array | None,
    color: str,
    label: str = "Data",
    **options: float,
) -> None:
    """Plot `y` in `rows` against the slice's input, or only that input if there is no `y`."""
    x = style.convert_covariate(part.covariate, part.covariate.values[rows])
    if part.covariate.is_categorical:
        x = x + np.random.default_rng(0).uniform(-0.25, 0.25, len(x))
    if y is None or not view.is_paired:
        rug = {"marker": "|", "linewidths": 0.6, "s": 30, "alpha": 0.4}
        transform = axes.get_xaxis_transform()
        style.plot_points(axes, x, 0 * x + 0.025, "Inputs", transform=transform, **rug)
        return
    is_censored = get_censored_rows(view.fit)[rows]
    style.plot_points(axes, x[~is_censored], y[rows][~is_censored], label, color=color, **options)
    if is_censored.any():
        hollow = {"color": "none", "edgecolors": color, "linewidths": 0.7, "marker": "^"}
        style.plot_points(
            axes, x[is_censored], y[rows][is_censored], "Censored", **hollow, **options
        )
