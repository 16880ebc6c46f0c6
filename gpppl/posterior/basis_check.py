"""Check a basis that gpppl chose against the exact GP, at the sampled hyperparameters."""

from dataclasses import replace

import numpy as np
import pymc as pm
import xarray as xr

from gpppl.analysis.blocks import Block
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.vecchia import compute_column_weights, find_vecchia, update_vecchia
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.model_lookup import is_stored_model
from gpppl.posterior.result_cache import get_result_cache
from gpppl.presets.block_problem import BlockProblem, extract_block_problem
from gpppl.presets.selection import EXACT_FALLBACK_MESSAGE, MAX_FALLBACK_POINTS, fit_basis
from gpppl.presets.specification import ModelSpecification, get_specification
from gpppl.presets.vecchia_selection import find_passing_neighbors
from gpppl.solvers.approximation_error import ApproximationError, measure_approximation_error
from gpppl.utils.errors import log
from gpppl.utils.progress import log_progress
from gpppl.utils.threads import limit_blas_threads, map_in_threads
from gpppl.utils.types import Array, IntArray

_MIN_TOLERANCE = 1e-5
_ENLARGEMENT_MESSAGE = (
    "The approximation failed its check, so gpppl is enlarging it and sampling again. "
    "The result describes the enlarged model; the model that you passed is unchanged."
)


def select_diagnostic_draws(fit: FittedModel) -> IntArray:
    """Return the central draw, and those at the 5% and 95% points of θ's first three elements."""
    thetas = fit.thetas
    z_scores = (thetas - np.median(thetas, axis=0)) / (thetas.std(axis=0) + 1e-300)
    central_draw = (z_scores**2).sum(axis=1).argmin()
    tail_draws = np.argsort(thetas[:, :3], axis=0)[[fit.count // 20, -1 - fit.count // 20]]
    return np.array(list(dict.fromkeys([central_draw, *tail_draws.T.ravel()])))


def extract_problems(fit: FittedModel, block: Block, thetas: Array) -> list[BlockProblem]:
    """Return the Gaussian regression problem that `block` solves at each of `thetas`."""
    fitter = fit.latent_model.build_target().create_fitter()
    return [extract_block_problem(fit.latent_model, fitter, block, theta) for theta in thetas]


def measure_errors(
    problems: list[BlockProblem], exact: Kernel | None = None
) -> list[ApproximationError]:
    """Compare each problem's posterior with that under `exact`, or under its own exact kernel."""
    return list(map_in_threads(lambda x: measure_approximation_error(*x, exact), problems))


def find_checked_errors(fit: FittedModel, thetas: Array) -> list[ApproximationError] | None:
    """Return the errors that `sample` measured at `thetas`, if `fit` has the sampled model."""
    cached = get_result_cache(fit.idata).basis_errors
    if cached and cached[0] == thetas.tobytes() and is_stored_model(fit.idata, fit.model):
        return cached[1]
    return None


def check_chosen_basis(idata: xr.DataTree, model: pm.Model) -> ModelSpecification | None:
    """Return a specification with a larger basis if gpppl chose the basis and it fails its check.

    Otherwise return None. A pass is recorded in the attributes of `idata`'s posterior.
    """
    specification = get_specification(model)
    if specification is None or specification.basis_tolerance is None:
        return None
    latent_model = get_result_cache(idata).analyze_model(model)
    if any(name not in idata["posterior"] for name in latent_model.hyper.names):
        log.warning("The basis was not checked, because var_names leaves out hyperparameters.")
        return None
    fit = FittedModel(idata, model)
    thetas = fit.thetas[select_diagnostic_draws(fit)]
    with limit_blas_threads(), log_progress("Checking the basis"):
        # The chosen basis is in the kernel of f, or of every class.
        blocks = latent_model.gps[: None if specification.labels else 1]
        problems = [x for block in blocks for x in extract_problems(fit, block, thetas)]
        errors = measure_errors(problems)
        if all(error.is_within_limits for error in errors):
            fit.cache.basis_errors = None if latent_model.is_stacked else (thetas.tobytes(), errors)
            log.info("The approximation passed its check against the exact GP.")
            idata["posterior"].attrs["basis_check"] = "pass"
            return None
        if find_vecchia(specification.kernel):
            if (enlarged := _add_neighbors(specification, problems)) is None:
                idata["posterior"].attrs["basis_check"] = "fail"
            return enlarged
        log.warning(_ENLARGEMENT_MESSAGE)
        if specification.basis_tolerance < _MIN_TOLERANCE:
            raise ValueError(
                "No basis passes its check on these data. Use fewer rows, for the exact GP."
            )
        return fit_basis(specification, latent_model, thetas[0], specification.basis_tolerance / 3)


def _add_neighbors(
    specification: ModelSpecification, problems: list[BlockProblem]
) -> ModelSpecification | None:
    """Return a Vecchia model that passes `problems`, or the exact one; None if neither will do."""
    vecchia = find_vecchia(specification.kernel)
    assert vecchia is not None
    weights = compute_column_weights(problems[0].kernel, specification.inputs.values)
    rescaled = [
        x._replace(kernel=update_vecchia(x.kernel, column_weights=weights)) for x in problems
    ]
    if count := find_passing_neighbors(rescaled, vecchia.neighbors):
        log.warning(f"{_ENLARGEMENT_MESSAGE} It has {count} neighbors.")
        kernel = update_vecchia(specification.kernel, neighbors=count, column_weights=weights)
        return replace(specification, kernel=kernel)
    if len(problems[0].points) <= MAX_FALLBACK_POINTS:
        log.warning(EXACT_FALLBACK_MESSAGE)
        return specification.remove_basis()
    log.warning(
        "The Vecchia approximation failed its check, and more neighbors would not pass. "
        "gpppl.basis_error gives its error."
    )
    return None
