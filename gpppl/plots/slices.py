"""The inputs at which a fit is plotted: lines through the data along one input, or a map's grid."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpppl.plots import style
from gpppl.plots.quantities import Quantity, list_quantities
from gpppl.posterior.covariates import (
    Covariate,
    get_row_points,
    list_block_covariates,
    select_main_block,
)
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.posterior.prediction import predict
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import Array, IntArray

EFFECT_POINT_COUNT = 40
MAX_LINES = len(style.LINE_COLORS)
MAX_LEVEL_PANELS = 20
_MAX_EFFECT_LINES = 4
_MAX_LEVELS = 30
"""Of a categorical input with more levels, an effect plot shows those with the most rows."""
_MAX_SMALL_ROW_COUNT = 2000
_MIXTURE_FRACTION = 0.25
"""A slow model is plotted from 25 values of θ, whose error is a few percent of a band's width."""


@dataclass(frozen=True)
class Group:
    """The rows that share their levels in some inputs. `label` is empty for all the rows."""

    label: str
    rows: IntArray


@dataclass(frozen=True)
class Slice:
    """Points that vary in one input, and are typical of a group's rows in the others."""

    covariate: Covariate
    group: Group
    points: Array

    @property
    def values(self) -> Array:
        return self.points[:, self.covariate.column]


def _is_slow(fit: FittedModel) -> bool:
    is_large = fit.uses_threads or len(fit.y) > _MAX_SMALL_ROW_COUNT
    return is_large or not fit.latent_model.likelihood.is_gaussian


class FitView:
    """One GP of a fit, with its inputs in each observed row and the options of its predictions."""

    output = ""
    """The name of one of several outputs, whose rows are then `all_rows`."""

    def __init__(
        self,
        fit: PosteriorDraws,
        gp: str | None,
        ci_prob: float,
        data: Mapping[str, ArrayLike] | None = None,
        extend: float = 0.0,
    ) -> None:
        if isinstance(fit, FittedModel) and _is_slow(fit):
            fit = fit.reduce_mixture(_MIXTURE_FRACTION)
        self.fit = fit
        self.gp = gp
        self.block = block = select_main_block(fit, gp)
        self.ci_prob = ci_prob
        self.data = data
        self.extend = extend
        self.inputs = fit.get_inputs(block)
        points = get_row_points(fit, block)
        self.is_paired = points is not None and len(points) > 0
        """Whether `points` has a row for each observation."""
        self.points = points if points is not None and self.is_paired else self.inputs.values
        self.covariates = list_block_covariates(fit, block, self.points) or [
            Covariate(self.inputs, 0, self.points[:, 0], bool(self.inputs.get_levels(0)))
        ]
        self.all_rows = Group("", np.arange(len(self.points)))

    @property
    def numeric(self) -> list[Covariate]:
        return [x for x in self.covariates if not x.is_categorical]

    @property
    def categorical(self) -> list[Covariate]:
        return [x for x in self.covariates if x.is_categorical]

    @property
    def has_curves(self) -> bool:
        """Whether the fit is a curve for each combination of levels."""
        return len(self.numeric) == 1 and (self.is_paired or not self.categorical)

    @property
    def has_maps(self) -> bool:
        """Whether the fit is a surface over two numeric inputs."""
        return len(self.numeric) == 2 and not self.categorical

    def select_output(self, name: str, rows: IntArray) -> FitView:
        """Return the view of one of several outputs, which shares this view's predictions."""
        view = copy(self)
        view.output = name
        view.all_rows = Group("", rows)
        view.covariates = [x for x in self.covariates[:-1] if np.ptp(x.values[rows])]
        return view

    def list_quantities(self, table: pd.DataFrame) -> list[Quantity]:
        """Return what to plot from a table of `predict_parts`."""
        quantities = list_quantities(self.fit, self.block, table)
        label = style.escape_text(self.output)
        return [replace(x, label=label) for x in quantities] if self.output else quantities

    def predict_parts(
        self, parts: list[Array], survival_at: Array | None = None
    ) -> list[pd.DataFrame]:
        """Return the table of `predict` for each array of points, from a single call."""
        table = predict(
            self.fit,
            self.inputs.replace_values(np.vstack(parts)),
            ci_prob=self.ci_prob,
            data=self.data,
            gp=self.gp,
            survival_at=survival_at,
        )
        ends = accumulate(map(len, parts), initial=0)
        return [table[start:end] for start, end in pairwise(ends)]

    def split_rows(self, covariates: list[Covariate]) -> list[Group]:
        """Return a group for each combination of the levels of `covariates` that has rows."""
        if not covariates:
            return [self.all_rows]
        all_rows = self.all_rows.rows
        values = np.column_stack([covariate.values[all_rows] for covariate in covariates])
        cells, index, counts = np.unique(values, axis=0, return_inverse=True, return_counts=True)
        members = np.split(all_rows[np.argsort(index, kind="stable")], np.cumsum(counts)[:-1])
        return [
            Group(", ".join(map(Covariate.format_value, covariates, cell, strict=True)), rows)
            for cell, rows in zip(cells, members, strict=True)
        ]

    def find_typical_point(self, group: Group) -> Array:
        """Return the group's median in each number, and its commonest combination of levels."""
        points = self.points[group.rows]
        typical = np.median(points, axis=0)
        if columns := [covariate.column for covariate in self.categorical]:
            cells, counts = np.unique(points[:, columns], axis=0, return_counts=True)
            typical[columns] = cells[counts.argmax()]
        return typical

    def build_slice(
        self, covariate: Covariate, group: Group, point_count: int, spans_all_rows: bool = False
    ) -> Slice:
        """Return points over the range of `covariate` in the group's rows, or in all rows."""
        values = covariate.values if spans_all_rows else covariate.values[group.rows]
        if covariate.is_categorical:
            levels, counts = np.unique(values, return_counts=True)
            grid = np.sort(levels[np.argsort(-counts, kind="stable")[:_MAX_LEVELS]])
        else:
            grid = style.build_grid(values, point_count, self.extend)
        points = np.tile(self.find_typical_point(group), (len(grid), 1))
        points[:, covariate.column] = grid
        return Slice(covariate, group, points)

    def list_curve_slices(self) -> tuple[list[Slice], int]:
        """For one numeric input, return a slice for some groups, and the number of all groups."""
        groups = self.split_rows(self.categorical)
        shown = [groups[i] for i in select_spaced_indices(len(groups), MAX_LEVEL_PANELS)]
        min_count = 300 if len(groups) == 1 else EFFECT_POINT_COUNT + 20
        max_count = max(1500 // len(shown), min_count)
        slices = []
        for group in shown:
            point_count = int(np.clip(3 * len(group.rows), min_count, max_count))
            slices.append(self.build_slice(self.numeric[0], group, point_count, True))
        return slices, len(groups)

    def list_effect_slices(self, has_lines: bool) -> list[Slice]:
        """Return a slice per input. With `has_lines`, it has one per level of the main category."""
        main = self.select_main_category() if has_lines else None
        groups = self.split_rows([main] if main else [])
        point_count = EFFECT_POINT_COUNT if len(self.covariates) > 1 else 300
        return [
            self.build_slice(covariate, group, point_count, bool(self.output) and not main)
            for covariate in self.covariates
            for group in ([self.all_rows] if covariate is main else groups)
        ]

    def select_main_category(self) -> Covariate | None:
        """Return the categorical input with a few levels whose means of y differ the most."""
        candidates = [x for x in self.categorical if len(np.unique(x.values)) <= _MAX_EFFECT_LINES]
        if not self.is_paired or len(self.covariates) == 1:
            return None
        y = pd.Series(self.fit.y)
        return max(
            candidates, key=lambda x: y.groupby(x.values).transform("mean").var(), default=None
        )
