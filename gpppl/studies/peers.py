"""Other libraries' samplers. Each is compiled once for a model, and then fits it for any seed.

The model's observed values are shared variables, and may change between fits.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
import xarray as xr
from pymc.step_methods.compound import BlockedStep
from pytensor.compile import SharedVariable
from pytensor.graph import graph_replace

from gpppl.graph.interpreter import BatchedGraphFunction, GraphFunction, stabilize_log_density
from gpppl.models.initial_values import compute_initial_values
from gpppl.posterior.trace import build_tree
from gpppl.studies.slice import EllipticalSlice
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, Rng

if TYPE_CHECKING:
    from jax import Array as JaxArray
    from numpyro.infer.hmc import HMCState

type Fitter = Callable[[int], xr.DataTree]
"""Samples the compiled model with the given seed."""
type Point = dict[str, Array]
type RunChain = Callable[[Point, Rng], tuple[list[Array], Array]]
"""Runs a chain from an initial point. Returns each value variable's draws, and the divergences."""
type _ChainOutput = tuple[list[JaxArray], JaxArray]

_DEFAULT_TUNE = 1000
"""PyMC's default, for its own NUTS and for NumPyro's."""


def compile_nutpie(model: pm.Model, draws: int, chains: int, tune: int | None) -> Fitter:
    """Compile nutpie's NUTS for `model`."""
    import nutpie

    compiled = nutpie.compile_pymc_model(model, freeze_model=False)

    def fit_model(seed: int) -> xr.DataTree:
        data = {
            x.name: x.get_value()
            for x in _get_observed_values(model)
            if x in compiled.shared_var_keys
        }
        return nutpie.sample(
            compiled.with_data(**data),
            draws=draws,
            tune=tune,
            chains=chains,
            cores=1,
            seed=seed,
            save_warmup=False,
            progress_bar=False,
        )

    return fit_model


def compile_pymc(model: pm.Model, draws: int, chains: int, tune: int | None) -> Fitter:
    """Compile PyMC's NUTS for `model`."""
    return _build_step_fitter(model, pm.NUTS(model=model), draws, chains, tune)


def compile_elliptical_slice(model: pm.Model, draws: int, chains: int, tune: int | None) -> Fitter:
    """Compile elliptical slice sampling of the weights, and slice sampling of the others."""
    step = EllipticalSlice(model=model)
    if others := [x for x in model.value_vars if x not in step.vars]:
        step = pm.CompoundStep([step, pm.Slice(others, model=model, blocked=True)])
    return _build_step_fitter(model, step, draws, chains, tune)


def compile_numpyro(model: pm.Model, draws: int, chains: int, tune: int | None) -> Fitter:
    """Compile NumPyro's NUTS for `model`."""
    import jax
    from numpyro.infer.hmc import hmc
    from pymc.sampling.jax import get_jaxified_graph

    warmup_count = _DEFAULT_TUNE if tune is None else tune
    data = {x: x.type() for x in _get_observed_values(model)}
    graph = graph_replace(stabilize_log_density(model.logp()), data, strict=False)
    log_density = get_jaxified_graph([*model.value_vars, *data.values()], [graph])
    initialize, advance = hmc(potential_fn_gen=lambda *ys: lambda xs: -log_density(*xs, *ys)[0])

    def scan_chain(start: list[Array], ys: tuple[Array, ...], seed: int) -> _ChainOutput:
        def advance_state(state: HMCState, _: None) -> tuple[HMCState, _ChainOutput]:
            state = advance(state, model_args=ys)
            return state, (state.z, state.diverging)

        state = initialize(start, warmup_count, model_args=ys, rng_key=jax.random.PRNGKey(seed))
        return jax.lax.scan(advance_state, state, length=warmup_count + draws)[1]

    def build_arguments(start: Point, seed: int) -> tuple[list[Array], tuple[Array, ...], int]:
        return list(start.values()), tuple(x.get_value() for x in data), seed

    compiled = (
        jax.jit(scan_chain).lower(*build_arguments(_compute_initial_point(model), 0)).compile()
    )

    def run_chain(start: Point, rng: Rng) -> tuple[list[Array], Array]:
        values, diverging = compiled(*build_arguments(start, int(rng.integers(2**31))))
        return [np.asarray(x)[warmup_count:] for x in values], np.asarray(diverging)[warmup_count:]

    return _build_fitter(model, run_chain, chains)


def _build_step_fitter(
    model: pm.Model, step: BlockedStep | pm.CompoundStep, draws: int, chains: int, tune: int | None
) -> Fitter:
    """Run `pm.sample`'s loop on `step`, without recompiling functions at each call."""
    warmup_count = _DEFAULT_TUNE if tune is None else tune
    initial_state = step.sampling_state
    # Numba compiles at the first call, which should not count as sampling.
    with suppress(pm.exceptions.SamplingError):
        step.step(_compute_initial_point(model))

    def run_chain(point: Point, rng: Rng) -> tuple[list[Array], Array]:
        step.sampling_state = initial_state
        step.setup_chain(rng, warmup_count, draws)
        samples = []
        diverging = []
        for iteration in range(warmup_count + draws):
            if iteration == warmup_count:
                step.stop_tuning()
            point, stats = step.step(point)
            if iteration >= warmup_count:
                samples.append([np.array(point[x.name]) for x in model.value_vars])
                diverging.append(any(step_stats.get("diverging") for step_stats in stats))
        return [np.array(column) for column in zip(*samples, strict=True)], np.array(diverging)

    return _build_fitter(model, run_chain, chains)


def _build_fitter(model: pm.Model, run_chain: RunChain, chains: int) -> Fitter:
    """Start each chain as PyMC does, and transform the draws to the model's named variables."""
    center = _compute_initial_point(model)
    observed = _get_observed_values(model)
    log_density = GraphFunction(model.value_vars + observed, [stabilize_log_density(model.logp())])
    outputs = model.replace_rvs_by_values(model.unobserved_RVs)
    constrain = BatchedGraphFunction(model.value_vars, outputs)

    def draw_initial_point(rng: Rng) -> Point:
        for _ in range(20):
            point = {k: np.asarray(x + rng.uniform(-1, 1, x.shape)) for k, x in center.items()}
            if np.isfinite(log_density(*point.values(), *(x.get_value() for x in observed))[0]):
                return point
        raise ValueError("The log density is non-finite at all 20 jittered initial points.")

    def fit_model(seed: int) -> xr.DataTree:
        streams = np.random.default_rng(seed).spawn(chains)
        values, diverging = zip(
            *(run_chain(draw_initial_point(rng), rng) for rng in streams), strict=True
        )
        flat = [np.concatenate(arrays) for arrays in zip(*values, strict=True)]
        # The graph may hold a covariance matrix for each draw.
        chunks = iterate_chunks(len(flat[0]), 2**22 // max(x[0].size for x in flat) ** 2)
        outputs_by_variable = zip(
            *(constrain(chunk.stop - chunk.start, *(x[chunk] for x in flat)) for chunk in chunks),
            strict=True,
        )
        posterior = {
            x.name: np.concatenate(arrays).reshape(chains, -1, *arrays[0].shape[1:])
            for x, arrays in zip(model.unobserved_RVs, outputs_by_variable, strict=True)
        }
        return build_tree(model, posterior, {"diverging": np.array(diverging)}, {})

    return fit_model


def _compute_initial_point(model: pm.Model) -> Point:
    values = compute_initial_values(model, model.free_RVs, {}, transformed=True)
    return {x.name: np.asarray(value) for x, value in zip(model.value_vars, values, strict=True)}


def _get_observed_values(model: pm.Model) -> list[SharedVariable]:
    return [model.rvs_to_values[rv] for rv in model.observed_RVs]
