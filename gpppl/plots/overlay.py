"""Several fits of the same data on the same axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gpppl.plots import style
from gpppl.plots.curves import plot_rows
from gpppl.plots.slices import FitView
from gpppl.plots.style import escape_text
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.plot_style import GRAY

_MAX_PANELS = 6


def plot_overlay(views: Mapping[str, FitView], input_order: list[str] | None = None) -> Figure:
    """Plot each model's mean along the slices of the first. `input_order` selects the inputs."""
    first = next(iter(views.values()))
    if any(not np.array_equal(view.points, first.points) for view in views.values()):
        raise ValueError("The models have different inputs.")
    if first.has_curves:
        slices = first.list_curve_slices()[0]
        slices = [slices[index] for index in select_spaced_indices(len(slices), _MAX_PANELS)]
    else:
        by_label = {x.covariate.label: x for x in first.list_effect_slices(has_lines=False)}
        slices = [by_label[label] for label in input_order or by_label][:_MAX_PANELS]
    column_count = 2 if len(slices) == 4 else 3
    height = 3.2 if len(slices) == 1 else 2.2
    figure, panels = style.create_panels(len(slices), column_count, height, sharey=True)
    for index, (name, view) in enumerate(views.items()):
        tables = view.predict_parts([part.points for part in slices])
        quantities = view.list_quantities(tables[0])
        line: dict[str, Any] = {
            "color": style.get_line_color(index),
            "linewidth": 1.2,
            "zorder": 4 + (not index),
        }
        label = escape_text(name.lstrip("_"), 50)
        for axes, part, table in zip(panels, slices, tables, strict=True):
            x = style.convert_covariate(part.covariate, part.values)
            marker: dict[str, Any] = (
                {"marker": "o", "linestyle": "none"} if part.covariate.is_categorical else {}
            )
            for quantity in quantities:
                axes.plot(x, table[quantity.mean], label=label, **line, **marker)
            if not index and first.has_curves and len(quantities) == 1:
                plot_rows(axes, view, part, part.group.rows, quantities[0].observed, GRAY)
    for axes, part in zip(panels, slices, strict=True):
        axes.set_title(escape_text(part.group.label, 24), fontsize=9)
        style.label_covariate_axis(axes.xaxis, part.covariate, is_narrow=len(slices) > 1)
    figure.supylabel(quantities[0].label if len(quantities) == 1 else "Probability", fontsize=10)
    return style.add_legend(figure)
