"""`gpppl.compute_importance`: Sobol' indices of f, and each input's average effect."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from scipy.stats import qmc

from gpppl.analysis.blocks import Block
from gpppl.posterior.covariates import (
    Covariate,
    get_row_points,
    list_block_covariates,
    select_main_block,
    split_outputs,
)
from gpppl.posterior.draws import draw_variables
from gpppl.posterior.joint_forecast import build_forecast
from gpppl.posterior.model_check import read_posterior
from gpppl.posterior.posterior_draws import PosteriorDraws, Result
from gpppl.posterior.prediction import read_ci_prob
from gpppl.utils.types import Array, IntArray, RandomSeed, Rng
from gpppl.utils.validation import read_count, read_seed

_MIN_BASE_POINTS = 64
_MAX_BASE_POINTS = 1024
_DESIGN_COUNT = 12
_BATCH_SIZE = 96
"""The points that are drawn jointly. Given f at the data, batches are drawn independently."""
_FLOPS_PER_DRAW = 1.5e9
_KNOT_LEVELS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
_MAX_EFFECT_LEVELS = 12


@dataclass(frozen=True)
class AverageEffect:
    """The response at some values of one input, averaged over the others, up to a constant."""

    covariate: Covariate
    values: Array
    """The levels, or the 10th to 90th percentiles."""
    responses: Array
    """Shape (draw, value, class). There is one class unless y has more than two labels."""


@dataclass(frozen=True)
class Sensitivity:
    """Posterior draws of how f depends on each of `covariates`."""

    covariates: list[Covariate]
    total: Array
    """The total Sobol' indices, of shape (draw, input)."""
    first_order: Array
    effects: list[AverageEffect]
    response_name: str
    """The scale of `effects`: "p", "mu" or "f"."""

    def summarize_indices(self, ci_prob: float) -> pd.DataFrame:
        """Return the table of `compute_importance`, without the inputs that are constant."""
        lower, upper = np.quantile(self.total, [(1 - ci_prob) / 2, (1 + ci_prob) / 2], axis=0)
        total = self.total.mean(axis=0)
        columns = {
            "importance": total,
            "lower": lower,
            "upper": upper,
            "alone": np.minimum(self.first_order.mean(axis=0), total),
        }
        index = pd.Index([covariate.label for covariate in self.covariates], name="input")
        table = pd.DataFrame(columns, index).clip(0.0, 1.0)
        return table.sort_values("importance", ascending=False, kind="stable")


def compute_importance(
    idata: Result,
    *,
    draws: int = 100,
    ci_prob: float | None = None,
    gp: str | None = None,
    output: Hashable | None = None,
    random_seed: RandomSeed = 0,
    model: pm.Model | None = None,
) -> pd.DataFrame:
    """Compute the fraction of f's variance over the data that each input accounts for.

    These are Sobol' indices of posterior draws of f, with each input drawn independently from its
    own values in the data. They don't depend on the inputs' units.

    Parameters
    ----------
    idata
        The result of any sampler.
    draws
        The number of posterior draws of f.
    ci_prob
        The probability of the intervals. The default is ArviZ's.
    gp
        The name of one of several GPs. By default, a softmax classifier's are taken together.
    output
        The name of one of several outputs.
    random_seed
        The seed of the inputs at which f is drawn, and of those draws.
    model
        The model, if `idata` does not carry it.

    Returns
    -------
    pandas.DataFrame
        A row per input, the most important first. `importance` is the total index, which counts
        each interaction for all of its inputs, with the interval from `lower` to `upper`. `alone`
        is the first-order index, which counts no interaction.

    Examples
    --------
    >>> X = pd.DataFrame(np.random.default_rng(0).random((30, 2)), columns=["a", "b"])
    >>> model = gpppl.regression(X, 3 * X["b"], 9.0 * gpppl.Linear(c=0), sigma=0.01, mean=0)
    >>> idata = gpppl.sample(20, model=model, random_seed=0, progressbar=False)
    >>> gpppl.compute_importance(idata, draws=5)["importance"].round(1).to_dict()
    {'b': 1.0, 'a': 0.0}
    """
    fit = read_posterior(idata, model)
    ci_prob = read_ci_prob(ci_prob)
    outputs = split_outputs(fit)
    if output is not None and not outputs:
        raise ValueError("output= is for a regression on several outputs, and this fit has one.")
    if outputs and (output is None or str(output) not in outputs):
        raise ValueError(f"Choose one of the outputs, {list(outputs)}, with output=.")
    draw_count = read_count(draws, "draws")
    rows = outputs.get(str(output))
    sensitivity = measure_sensitivity(fit, gp, rows, draw_count, read_seed(random_seed))
    table = sensitivity.summarize_indices(ci_prob)
    labels = fit.get_inputs(select_main_block(fit, gp)).labels[: -1 if outputs else None]
    constant_labels = [label for label in labels if label not in table.index]
    return table.reindex([*table.index, *constant_labels], fill_value=0.0)


def measure_sensitivity(
    fit: PosteriorDraws,
    gp: str | None,
    rows: IntArray | None,
    draw_count: int,
    rng: Rng,
    effort: float = 1.0,
) -> Sensitivity:
    """Draw f at several quasi-random designs. `effort` scales the designs' sizes.

    The inputs take their values from `rows`, or from all rows if it is None.
    """
    block = select_main_block(fit, gp)
    # A softmax classifier's f is the vector of its classes' functions.
    function_count = len(fit.gps) if fit.labels and gp is None else 1
    inputs = fit.get_inputs(block)
    points = get_row_points(fit, block)
    points = inputs.values if points is None or not len(points) else points
    points = points if rows is None else points[rows]
    if not (covariates := list_block_covariates(fit, block, points)):
        raise ValueError("The inputs have the same values in every row, so f has no variance.")
    width = len(covariates)
    base_count = _count_base_points(block, width, effort / len(fit.gps))
    ordered = np.sort(points, axis=0)
    knots = [_select_knots(covariate) for covariate in covariates]
    indices: list[Array] = []
    responses = []
    draws = np.resize(fit.select_draws(draw_count), draw_count)
    for design_draws in np.array_split(draws, min(draw_count, _DESIGN_COUNT)):
        design = _build_design(ordered, covariates, base_count, rng)
        new_inputs = inputs.replace_values(design.reshape(-1, points.shape[1]))
        forecast = build_forecast(fit, new_inputs, None, gp, None)
        batch_size = max(_BATCH_SIZE // (width + 2), 1) * (width + 2)
        variables = draw_variables(forecast, design_draws, rng, batch_size)
        shape = len(design_draws), base_count, width + 2, -1
        f = np.stack(list(variables.values())[:function_count], axis=-1).reshape(shape)
        # A shift that all the classes share changes no probability.
        indices += map(_estimate_indices, f - f.mean(axis=3, keepdims=True) * (function_count > 1))
        response_name = next((name for name in ("p", "mu") if name in variables), "f")
        for response in variables.get(response_name, f).reshape(shape):
            changes = np.swapaxes(response[:, 2:] - response[:, :1], 0, 1)
            pairs = (design[:, :2, covariate.column] for covariate in covariates)
            responses.append(list(map(_fit_average_effect, pairs, changes, knots, strict=True)))
    total, first_order = np.swapaxes(indices, 0, 1)
    effects = []
    for covariate, values, curves in zip(
        covariates, knots, zip(*responses, strict=True), strict=True
    ):
        is_reported = np.full(len(values), True)
        if not covariate.is_categorical:
            low, high = np.quantile(covariate.values, [0.1, 0.9], method="nearest")
            is_reported = ((values >= low) & (values <= high)) | (low == high)
        if len(values):
            effect = AverageEffect(covariate, values[is_reported], np.array(curves)[:, is_reported])
            effects.append(effect)
    return Sensitivity(covariates, total, first_order, effects, response_name)


def _count_base_points(block: Block, width: int, effort: float) -> int:
    """Return a power of two for which one draw costs about `_FLOPS_PER_DRAW` times `effort`."""
    solver = block.solver
    # A batch costs a pass over the data, or a triangular solve and kernel values for each point.
    point_flops = solver.flops / _BATCH_SIZE
    if solver.has_cubic_cost:
        point_flops = len(solver.points) * (len(solver.points) + 200.0)
    affordable_count = effort * _FLOPS_PER_DRAW / (point_flops + 1e5) / (width + 2)
    return 2 ** int(np.log2(np.clip(affordable_count, _MIN_BASE_POINTS, _MAX_BASE_POINTS)))


def _build_design(ordered: Array, covariates: list[Covariate], count: int, rng: Rng) -> Array:
    """Return shape (count, 2 + input, column): points A and B, then A with each input from B."""
    columns = [covariate.column for covariate in covariates]
    uniforms = qmc.Sobol(2 * len(columns), rng=rng).random(count).reshape(count, 2, -1)
    values = ordered[(uniforms * len(ordered)).astype(int), columns]
    design = np.tile(ordered[0], (count, 2 + len(columns), 1))
    design[:, :, columns] = values[:, :1]
    design[:, 1, columns] = values[:, 1]
    design[:, 2 + np.arange(len(columns)), columns] = values[:, 1]
    return design


def _estimate_indices(f: Array) -> Array:
    """Return Jansen's total and Saltelli's first-order indices, from f at `_build_design`."""
    f = f - f[:, :2].mean(axis=(0, 1))
    changes = f[:, 2:] - f[:, :1]
    variance = max((f[:, :2] ** 2).mean(axis=(0, 1)).sum(), np.finfo(float).tiny)
    total = 0.5 * (changes**2).mean(axis=0).sum(axis=1)
    first_order = (f[:, 1:2] * changes).mean(axis=0).sum(axis=1)
    return np.array([total, first_order]) / variance


def _select_knots(covariate: Covariate) -> Array:
    """Return the levels or some quantiles; nothing for an input with too many levels."""
    if not covariate.is_categorical:
        return np.unique(np.quantile(covariate.values, _KNOT_LEVELS, method="nearest"))
    levels = np.unique(covariate.values)
    return levels if len(levels) <= _MAX_EFFECT_LEVELS else levels[:0]


def _fit_average_effect(pairs: Array, changes: Array, knots: Array) -> Array:
    """Fit a piecewise linear function to the response's `changes` between `pairs` of values."""
    if not len(knots):
        return changes[:0]
    hats = np.array([np.interp(pairs, knots, unit) for unit in np.eye(len(knots))])
    return np.linalg.lstsq((hats[:, :, 1] - hats[:, :, 0]).T, changes, rcond=1e-9)[0]
