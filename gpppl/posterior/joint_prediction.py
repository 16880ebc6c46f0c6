"""`predict` and `draw` for a model whose y depends on several latent functions."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtri

from gpppl.posterior.component import Given
from gpppl.posterior.components import (
    DRAW_COUNT,
    REPRESENTATIVE_COUNT,
    hash_used_draws,
    have_chains_mixed,
    is_log_concave,
    select_representatives,
)
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.gp_draws import concatenate_given, iterate_weight_draws
from gpppl.posterior.joint_forecast import JointForecast
from gpppl.posterior.normal_mixture import NormalMixture
from gpppl.posterior.observation import compute_sample_interval, make_uniforms
from gpppl.posterior.point_batches import PointBatches
from gpppl.posterior.response import Columns, compute_moment_columns, summarize_response
from gpppl.presets.noise_function import NOISE_NAME
from gpppl.solvers.base import CovarianceOperator, KernelOperator, Query
from gpppl.solvers.sums import split_weights
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, IntArray, Rng

_CHUNK_ELEMENTS = 2**22
_STORED_DRAW_COUNT = 1000
_SEED_STRIDE = 100
"""Separates each GP's stratified normals from the others', and from the uniforms of y."""


def predict_jointly(forecast: JointForecast, tail: float, thresholds: Array) -> pd.DataFrame:
    """Return the table of `predict`."""
    fit = forecast.fit
    key = hash_used_draws(fit), fit.blocks[0]
    if (cached := fit.cache.joint_weights) is None or cached[0] != key:
        cached = fit.cache.joint_weights = key, _select_weights(fit)
    chunk_size = max(_CHUNK_ELEMENTS // (DRAW_COUNT * len(fit.gps)), 16)
    tables = [
        pd.DataFrame(_summarize_rows(forecast, cached[1], rows, tail, thresholds))
        for rows in iterate_chunks(len(forecast.points), chunk_size)
    ]
    return pd.concat(tables, ignore_index=True)


def _select_weights(fit: FittedModel) -> list[tuple[int, Array]]:
    """Return draws, each with several rows of all the blocks' weights at its θ.

    They are redrawn at representative θ, so that one factorization serves many. If those short
    chains have not mixed, the stored draws are used.
    """
    rng = np.random.default_rng(0)
    if fit.thetas.size or not fit.has_weights:
        count = round(fit.mixture_fraction * REPRESENTATIVE_COUNT)
        selected = select_representatives(fit.thetas, count)
        target = fit.build_target()
        results = []
        means = []
        variances = []
        for draw in selected:
            state = fit.restore_state(target, draw, rng)
            weights, f = target.draw_conditional(
                state, round(fit.mixture_fraction * DRAW_COUNT) // len(selected), rng
            )
            results.append((draw, weights))
            means.append(f.mean(axis=0) + fit.compute_site_offsets(draw))
            variances.append(f.var(axis=0))
        is_trusted = not fit.has_weights or is_log_concave(fit, selected[0])
        if is_trusted or have_chains_mixed(
            fit, fit.thetas[selected], np.array(means), np.array(variances)
        ):
            return results
    draws = fit.select_draws(_STORED_DRAW_COUNT if fit.thetas.size else DRAW_COUNT)
    return [(draw, weights) for draw, _, weights in iterate_weight_draws(fit, draws, rng)]


def _group_gps(
    fit: FittedModel, operator: CovarianceOperator, weights: Array
) -> Iterator[tuple[KernelOperator, list[str], Array]]:
    """Yield each distinct prior, the names of its GPs, and their weights one above the other."""
    parts = operator.parts
    all_weights = split_weights(parts, weights)
    groups: dict[KernelOperator, dict[str, Array]] = {}
    for name, block in fit.gps.items():
        index = fit.blocks.index(block)
        groups.setdefault(parts[index], {})[name] = all_weights[index]
    for part, members in groups.items():
        yield part, list(members), np.vstack(list(members.values()))


def _summarize_rows(
    forecast: JointForecast,
    selected: list[tuple[int, Array]],
    rows: slice,
    tail: float,
    thresholds: Array,
) -> Columns:
    fit = forecast.fit
    forecasts = forecast.forecasts
    queries = {name: Query(x.points[rows], x.block.solver.points) for name, x in forecasts.items()}
    moments: dict[str, list[tuple[Array, Array]]] = {name: [] for name in forecasts}
    givens = []
    draw_count = round(fit.mixture_fraction * DRAW_COUNT)
    repeat_count = max(draw_count // sum(len(weights) for _, weights in selected), 1)
    for draw, weights in selected:
        operator = fit.build_operator(draw)
        weights = np.repeat(weights, repeat_count, axis=0)
        values = fit.get_hyperparameters(draw)
        givens.append(fit.variables.compute_other_values(values, operator, weights))
        for part, names, stacked in _group_gps(fit, operator, weights):
            means, variance = part.predict_from_weights(queries[names[0]], stacked)
            for name, mean in zip(names, np.split(means, len(names)), strict=True):
                moments[name].append((mean, np.broadcast_to(variance, mean.shape)))
    given = concatenate_given(givens)
    columns: Columns = {}
    functions = {}
    for index, (name, single) in enumerate(forecasts.items()):
        mean, variance = map(np.vstack, zip(*moments.pop(name), strict=True))
        if mean.size:
            mean += single.compute_mean(rows, given, len(mean))
        # The same stratified normals at every input give smooth curves with little noise.
        normals = ndtri(make_uniforms(len(mean), seed=_SEED_STRIDE * index))
        functions[name] = f = mean + np.sqrt(variance) * normals
        if fit.specification and name == NOISE_NAME:
            sigma = np.exp(f)
            columns |= _summarize_function("sigma", NormalMixture(sigma, 0 * f), sigma, tail)
        elif not fit.labels:
            columns |= _summarize_function(name, NormalMixture(mean, variance), f, tail)
    if forecast.no_y_reason is None:
        parameters = forecast.compute_joint_parameters(rows, given, functions)
        columns |= summarize_response(forecast, parameters, f.shape, tail, thresholds)
    return columns


def _summarize_function(name: str, mixture: NormalMixture, draws: Array, tail: float) -> Columns:
    lower, upper = compute_sample_interval(draws, tail)
    return compute_moment_columns(name, mixture) | {f"{name}_lower": lower, f"{name}_upper": upper}


def draw_jointly(
    forecast: JointForecast, draws: IntArray, rng: Rng, batch_size: int | None = None
) -> tuple[dict[str, Array], Given]:
    """Return each GP at the new inputs, of shape (draw, point), and the other variables."""
    fit = forecast.fit
    forecasts = forecast.forecasts
    batches = {name: PointBatches(x, batch_size) for name, x in forecasts.items()}
    values: dict[str, list[Array]] = {name: [] for name in forecasts}
    givens = []
    for draw, operator, weights in iterate_weight_draws(fit, draws, rng):
        hyperparameters = fit.get_hyperparameters(draw)
        givens.append(fit.variables.compute_other_values(hyperparameters, operator, weights))
        for part, names, stacked in _group_gps(fit, operator, weights):
            drawn = batches[names[0]].draw_values(part, stacked, rng)
            for name, f in zip(names, np.split(drawn, len(names)), strict=True):
                values[name].append(f)
    given = concatenate_given(givens)
    functions = {
        name: np.vstack(values[name]) + single.compute_mean(slice(None), given, len(draws))
        for name, single in forecasts.items()
    }
    return functions, given
