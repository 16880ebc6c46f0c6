"""The fit on two numeric inputs: a map of the mean or the classes, and one of the uncertainty."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from gpppl.plots import style
from gpppl.plots.quantities import Quantity, list_class_labels
from gpppl.plots.slices import FitView
from gpppl.plots.style import escape_text
from gpppl.plots.variables import get_target_name
from gpppl.posterior.covariates import Covariate
from gpppl.utils.plot_style import BLACK, BLUE, ORANGE
from gpppl.utils.types import Array

MAP_RESOLUTION = 40
_MAX_EQUAL_RATIO = 4.0
"""Inputs whose ranges differ by more than this factor are taken to have different units."""
_MARGIN = 0.03
_OUTLINE = {"edgecolors": "white", "linewidths": 0.5}
_MARKERS = "^osDvP"
_MAX_MARKED_ROWS = 1000
"""More outlined markers would hide the map."""


def set_map_axes(axes: Axes, across: Covariate, up: Covariate) -> None:
    """Label the axes, and give them one scale if the inputs may be coordinates."""
    style.label_covariate_axis(axes.xaxis, across, is_narrow=True)
    style.label_covariate_axis(axes.yaxis, up)
    if _has_equal_axes(across, up):
        axes.set_aspect("equal")


def _has_equal_axes(across: Covariate, up: Covariate) -> bool:
    ratio = float(np.ptp(up.values) / np.ptp(across.values))
    return not (across.is_date or up.is_date) and 1 / _MAX_EQUAL_RATIO <= ratio <= _MAX_EQUAL_RATIO


def plot_maps(views: list[FitView]) -> Figure:
    """Plot a pair of maps for each of `views`, which have the same two inputs."""
    across, up = views[0].numeric
    ratio = np.ptp(up.values) / np.ptp(across.values) if _has_equal_axes(across, up) else 1.0
    height = float(np.clip(3.2 * ratio + 0.7, 2.0, 5.2))
    figure, panels = style.create_panels(2 * len(views), 2, height, sharex=True, sharey=True)
    for index, view in enumerate(views):
        _Map(view).plot_pair(figure, *panels[2 * index : 2 * index + 2])
    for index, axes in enumerate(panels):
        set_map_axes(axes, across, up)
        if index % 2:
            axes.set_ylabel("")
    return style.add_legend(figure)


class _Map:
    def __init__(self, view: FitView) -> None:
        self.view = view
        self.group = group = view.all_rows
        # A finite basis may be undefined beyond the data.
        extend = view.extend or _MARGIN * (not view.block.is_finite)
        grids = [style.build_grid(x.values, MAP_RESOLUTION, extend) for x in view.numeric]
        self.points = np.tile(view.find_typical_point(group), (MAP_RESOLUTION**2, 1))
        for covariate, values in zip(view.numeric, np.meshgrid(*grids), strict=True):
            self.points[:, covariate.column] = values.ravel()
        self.grid = list(map(style.convert_covariate, view.numeric, grids, strict=True))
        across, up = (style.convert_covariate(x, x.values[group.rows]) for x in view.numeric)
        self.sites = across, up
        self.is_dense = len(across) > _MAX_MARKED_ROWS

    def plot_pair(self, figure: Figure, left: Axes, right: Axes) -> None:
        view = self.view
        (table,) = view.predict_parts([self.points])
        quantities = view.list_quantities(table)
        levels: Array | int
        if len(quantities) > 1:
            self._plot_classes(left, table, quantities)
            title = "Its probability"
            uncertainty = table[[quantity.mean for quantity in quantities]].max(axis=1)
            colormap = "Purples_r"
            levels = np.arange(10 // len(quantities), 11) / 10
        else:
            (quantity,) = quantities
            self._plot_mean(figure, left, table, quantity)
            lower, upper = quantity.band or quantity.predictive_band or ("f_lower", "f_upper")
            title = f"Width of its {view.ci_prob:.0%} interval"
            uncertainty = table[upper] - table[lower]
            colormap = "Purples"
            levels = 10
        contours = right.contourf(*self.grid, _reshape_to_grid(uncertainty), levels, cmap=colormap)
        figure.colorbar(contours, cax=right.inset_axes((1.03, 0, 0.045, 1)))
        right.set_title(title, fontsize=11)
        size = 0.3 if self.is_dense else 3
        style.plot_points(right, *self.sites, "Sites", s=size, color=BLACK)
        if "supported" in table and not table["supported"].all():
            for axes in (left, right):
                is_unsupported = 1.0 - _reshape_to_grid(table["supported"])
                axes.contourf(*self.grid, is_unsupported, [0.5, 1.5], colors="none", hatches=["//"])
                axes.fill([], [], fill=False, hatch="//", label=style.UNSUPPORTED_LABEL)

    def _plot_mean(
        self, figure: Figure, axes: Axes, table: pd.DataFrame, quantity: Quantity
    ) -> None:
        is_binary = quantity.mean == "p"
        contours = axes.contourf(
            *self.grid,
            _reshape_to_grid(table[quantity.mean]),
            np.linspace(0, 1, 11) if is_binary else 12,
            cmap="RdBu" if is_binary else "viridis",
            alpha=0.7 if is_binary else 1,
        )
        figure.colorbar(contours, cax=axes.inset_axes((1.03, 0, 0.045, 1)))
        axes.set_title(quantity.label, fontsize=11)
        if is_binary:
            self._plot_labels(axes, [ORANGE, BLUE])
        elif quantity.observed is not None and self.view.is_paired and not self.is_dense:
            observed = quantity.observed[self.group.rows]
            colors = contours.to_rgba(observed[style.select_scatter_rows(len(observed))])
            style.plot_points(
                axes, *self.sites, "Data, in the map's colors", color=colors, **_OUTLINE
            )

    def _plot_classes(self, axes: Axes, table: pd.DataFrame, quantities: list[Quantity]) -> None:
        probabilities = table[[quantity.mean for quantity in quantities]].to_numpy()
        colors = [style.get_line_color(index) for index in range(len(quantities))]
        for index, color in enumerate(colors):
            others = np.delete(probabilities, index, axis=1).max(axis=1)
            lead = (probabilities[:, index] - others).reshape(MAP_RESOLUTION, -1)
            tints = [1 - fraction * (1 - np.array(to_rgb(color))) for fraction in (0.15, 0.35)]
            axes.contourf(*self.grid, lead, [0, 0.5, 1.01], colors=tints)
        target = escape_text(get_target_name(self.view.fit), 25)
        axes.set_title(f"The likeliest {target}", fontsize=11)
        self._plot_labels(axes, colors)

    def _plot_labels(self, axes: Axes, colors: list[str]) -> None:
        fit = self.view.fit
        if not self.view.is_paired:
            return
        size = float(np.clip(6000 / len(fit.y), 4, 36))
        for index, label in enumerate(list_class_labels(fit, len(colors))):
            x, y = (values[fit.y[self.group.rows] == index] for values in self.sites)
            name = escape_text(f"{get_target_name(fit)} = {label}".lstrip("_"))
            marker = _MARKERS[index % len(_MARKERS)]
            style.plot_points(
                axes, x, y, name, color=colors[index], marker=marker, s=size, **_OUTLINE
            )


def _reshape_to_grid(column: pd.Series) -> Array:
    return column.to_numpy().reshape(MAP_RESOLUTION, -1)
