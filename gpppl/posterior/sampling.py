"""`gpppl.sample`: analyze the model and run the fast sampler, or fall back on NUTS."""

import time
import warnings
from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr

from gpppl.analysis.analyze import analyze_model
from gpppl.analysis.fingerprint import attach_fingerprint
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.posterior.basis_check import check_chosen_basis
from gpppl.posterior.convergence import warn_if_unconverged
from gpppl.posterior.effects import attach_effects
from gpppl.posterior.result_cache import get_result_cache
from gpppl.posterior.sample_options import (
    InitialValues,
    SampleOptions,
    convert_keys_to_names,
    read_initvals,
    validate_counts,
    validate_var_names,
)
from gpppl.posterior.sampler_fit import SamplerFit, is_costly_model
from gpppl.posterior.trace import Trace, attach_specification
from gpppl.presets.basis_record import BASIS_ATTRIBUTE, encode_basis
from gpppl.samplers.proposal import ProposalFitError
from gpppl.samplers.run import Progress, Runner
from gpppl.utils.errors import (
    ConvergenceWarning,
    UnsupportedModelError,
    convert_analysis_errors,
    log,
)
from gpppl.utils.memory import require_memory
from gpppl.utils.progress import show_progress
from gpppl.utils.threads import count_usable_cores, limit_blas_threads
from gpppl.utils.types import RandomSeed
from gpppl.utils.validation import read_seed


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = 4,
    cores: int | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    model: pm.Model | None = None,
    var_names: Sequence[str] | None = None,
    initvals: InitialValues | Sequence[InitialValues | None] | None = None,
    compute_convergence_checks: bool = True,
    **nuts_options: object,
) -> xr.DataTree:
    """Draw from the posterior of a model with a GP. The result is like `pm.sample`'s.

    A model that gpppl can't use is handed to `pm.sample`, and the reason is logged. The model is
    never modified: if a basis that gpppl chose fails its check, a new model with a larger basis is
    sampled, and gpppl's functions use that one with the result.

    Parameters
    ----------
    draws, chains, cores, random_seed, progressbar, model, var_names, compute_convergence_checks
        As in `pm.sample`.
    tune
        The number of warm-up steps that a chain takes after the proposal has been fitted.
    initvals
        Extra starting points for the search for modes, by constrained or transformed name.
        f needs no starting point: it is initialised from its posterior given θ.
    **nuts_options
        The other arguments of `pm.sample`. Options of NUTS, such as `target_accept`, apply after
        a hand-over and cause a warning otherwise. `step`, `trace`, `callback` and
        `discard_tuned_samples=False` cause a hand-over.

    Returns
    -------
    xarray.DataTree
        The groups `posterior`, `sample_stats`, `observed_data` and any `constant_data`. That of a
        ready-made model also has its `definition`.

    Examples
    --------
    >>> with pm.Model():
    ...     f = gpppl.GP("f", [0.0, 1.0, 2.0], gpppl.ExpQuad(ls=1.0))
    ...     y = pm.Normal("y", f, 0.1, observed=[0.0, 1.0, 0.0])
    ...     idata = gpppl.sample(200, chains=2, random_seed=0, progressbar=False)
    >>> idata.posterior["f"].shape
    (2, 200, 3)
    """
    model = pm.modelcontext(model)
    chains = 4 if chains is None else chains
    validate_counts(draws=draws, chains=chains, cores=cores, tune=tune)
    validate_var_names(model, var_names)
    starts = read_initvals(model, initvals)
    options = SampleOptions(nuts_options, model, var_names)
    progressbar = False if nuts_options.get("quiet") else progressbar
    basis_record = None
    try:
        options.require_fast_path_support()
        while True:
            latent_model = analyze_model(model)
            progress_bar = show_progress(
                "Analyzing the model", chains * draws, enabled=bool(progressbar)
            )
            with limit_blas_threads(), progress_bar as progress:
                idata = _run_fast_sampler(
                    latent_model,
                    draws,
                    tune,
                    chains,
                    cores,
                    random_seed,
                    var_names,
                    starts,
                    progress,
                )
            if (enlarged := check_chosen_basis(idata, model)) is None:
                break
            model = enlarged.build_model()
            basis_record = encode_basis(enlarged)
            # Keys that are variables belong to the user's model.
            initvals = convert_keys_to_names(initvals)
        options.warn_about_unused_options()
    except UnsupportedModelError as reason:
        log.warning(f"gpppl is handing this model to pm.sample, because {reason}.")
        idata = pm.sample(
            draws,
            tune=tune,
            chains=chains,
            cores=cores,
            random_seed=random_seed,
            progressbar=progressbar,
            model=model,
            var_names=var_names,
            initvals=initvals,
            compute_convergence_checks=False,
            **nuts_options,
        )
    options.add_log_density_groups(idata, model)
    attach_specification(idata, model)
    attach_fingerprint(idata, model)
    if var_names is None:
        attach_effects(idata, model, random_seed)
    if basis_record is not None:
        idata["posterior"].attrs[BASIS_ATTRIBUTE] = basis_record
    if isinstance(random_seed, int | np.integer):
        idata["posterior"].attrs["random_seed"] = str(random_seed)
    if compute_convergence_checks:
        warn_if_unconverged(idata, model)
    return idata


def _run_fast_sampler(
    latent_model: LatentGaussianModel,
    draws: int,
    tune: int | None,
    chains: int,
    cores: int | None,
    random_seed: RandomSeed,
    var_names: Sequence[str] | None,
    starts: Sequence[InitialValues],
    progress: Progress,
) -> xr.DataTree:
    start_time = time.perf_counter()
    hyper = latent_model.hyper
    trace = Trace(latent_model, var_names, chains * draws)
    require_memory(
        8 * chains * draws * trace.element_count + (chains + 1) * latent_model.solver.nbytes,
        f"Sampling {chains} chains of {draws:,} draws "
        f"on {len(latent_model.unique_inputs.points):,} distinct inputs",
        "Use a finite basis from gpppl.approximate, or fewer rows, chains or draws.",
    )
    hints = np.array([hyper.compute_initial_point(start) for start in starts])
    rng = read_seed(random_seed)

    record_draws = trace.record_draws if trace.needs_latent_values else None
    target = latent_model.build_fastest_target()
    target.recorded_sites = trace.recorded_sites
    runner = Runner(target, record_draws, cores or count_usable_cores(), progress)
    try:
        result = runner.draw_samples(chains, draws, tune, rng, hints)
    except ProposalFitError:
        raise UnsupportedModelError(
            "its hyperparameters' posterior is too irregular to propose from. "
            "For the fast path, write hierarchies in non-centered form, or use tighter priors"
        ) from None
    arrays = result.get_finished_arrays()
    if result.interrupted:
        log.warning(f"Interrupted: keeping {arrays['theta'].shape[1]} draws of each chain.")
    for message in result.warnings:
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    stats: dict[str, np.ndarray] = {
        "acceptance_rate": arrays["accepted"],
        "diverging": arrays["accepted"] < 0,
    }
    if "log_density" in arrays:
        stats["lp"] = arrays["log_density"]
    attrs = {
        "sampling_time": time.perf_counter() - start_time,
        "tuning_steps": result.tune,
        "steps_per_draw": result.thin,
        "proposal_pareto_k": result.pareto_k,
    }
    with convert_analysis_errors():
        idata = trace.build_result(arrays, stats, attrs, rng)
    if runner.proposal and is_costly_model(latent_model):
        get_result_cache(idata).sampler_fit = SamplerFit(runner.target, runner.proposal)
    return idata
