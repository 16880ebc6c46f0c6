"""Build a `LatentGaussianModel` from the graph of a `pm.Model`."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pymc as pm
from pymc.pytensorf import extract_obs_data
from pytensor.graph import Variable

from gpppl.analysis.blocks import ModelSplit
from gpppl.analysis.gaussian_likelihood import GaussianLikelihood, find_gaussian_sigma
from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.latent_functions import may_have_other_functions, split_functions
from gpppl.analysis.latent_model import LatentGaussianModel, list_model_contents
from gpppl.analysis.likelihood import Likelihood
from gpppl.analysis.missing import MissingValues
from gpppl.analysis.model_split import find_imputable_values, split_model
from gpppl.analysis.observations import Observations, read_observations, select_observed_rows
from gpppl.analysis.observed_forms import restate_observations
from gpppl.analysis.parameter_space import build_parameter_space
from gpppl.analysis.pointwise_likelihood import PointwiseLikelihood, build_row_density
from gpppl.analysis.predictor import LinearPredictor, build_linear_predictor
from gpppl.analysis.stacked_likelihood import build_stacked_likelihood
from gpppl.graph.interpreter import BatchedGraphFunction, depends_on, evaluate_graph
from gpppl.graph.marker import find_gps
from gpppl.inputs.frames import read_inputs
from gpppl.models.gp import MOVED_INPUTS
from gpppl.models.initial_values import compute_initial_values
from gpppl.models.shallow_copy import copy_model
from gpppl.solvers.kronecker import KroneckerSolver
from gpppl.solvers.sums import SumSolver
from gpppl.utils.errors import InvalidModelError, UnsupportedModelError, convert_analysis_errors
from gpppl.utils.types import Array

MAX_HYPERPARAMETERS = 1000
MAX_DIFFERENCED_PARAMETERS = 60
"""The limit where a gradient is a finite difference, whose cost grows with their number."""
MAX_DENSE_KRONECKER_SIZE = 600
MIN_UNCERTAIN_INPUTS = 50


@convert_analysis_errors()
def build_latent_model(model: pm.Model, absorb: bool = True) -> LatentGaussianModel:
    """Analyze `model`, without the cache and the density check of `analyze_model`.

    With `absorb`, normal variables that are added to the GP become blocks, not hyperparameters.
    """
    model = copy_model(model)
    known = {rv: extract_obs_data(model.rvs_to_values[rv]) for rv in model.observed_RVs}
    _require_unchanged_inputs(model)
    imputable = find_imputable_values(model)
    start = _compute_start(model, imputable.values(), known)
    restated, data = restate_observations(model, known | start)
    known |= data
    likelihood = _analyze_likelihood(restated, known, start, imputable, absorb)
    if not _can_correct_posterior(likelihood.predictor):
        if absorb and likelihood.predictor.function_count == 1:
            return build_latent_model(model, absorb=False)
        raise UnsupportedModelError(
            "its Vecchia GP has inputs that no row observes, or is combined with another GP. "
            "For the fast path, build one GP on the observed rows, with all terms in its kernel"
        )
    _require_tractable_size(likelihood)
    _require_efficient_kronecker(likelihood)
    _require_fixed_inputs(likelihood)
    _require_drawable_missing_values(likelihood, start)
    hyper = likelihood.hyper
    predictor = likelihood.predictor
    space = build_parameter_space(hyper, predictor, known)
    contents = list_model_contents(model)
    return LatentGaussianModel(model, hyper, predictor, likelihood, space, start, contents)


def _analyze_likelihood(
    model: pm.Model,
    known: dict[Variable, Array],
    start: dict[Variable, Array],
    imputable: dict[Variable, MissingValues],
    absorb: bool,
) -> Likelihood:
    """Find one linear predictor; or several, if one would leave a function among θ."""

    def build_hyperparameters(
        latent_rvs: Iterable[Variable | None], observed: list[Variable]
    ) -> Hyperparameters:
        imputed = [imputable[rv].unobserved for rv in observed if rv in imputable]
        rvs = _find_hyperparameters(model, {*latent_rvs, *imputed}, start)
        other_terms = [x for x in model.observed_RVs + model.potentials if x not in observed]
        return Hyperparameters(model, rvs, other_terms, known)

    def build_stacked() -> Likelihood | None:
        if not absorb or (functions := split_functions(model, known | start, imputable)) is None:
            return None
        hyper = build_hyperparameters(functions.rvs, functions.observed)
        return build_stacked_likelihood(functions, imputable, hyper, known, start)

    try:
        split = split_model(model, known | start, imputable, absorb)
    except UnsupportedModelError:
        if likelihood := build_stacked():
            return likelihood
        raise
    block_rvs = {block.rv for block in split.blocks}
    if split.predictor is not None and may_have_other_functions(model, block_rvs, start):
        with suppress(UnsupportedModelError):
            if likelihood := build_stacked():
                return likelihood
    row_count = len(select_observed_rows(split.blocks[0].index, split.missing))
    observations = read_observations(
        split.observed, split.missing, known[split.observed], row_count
    )
    hyper = build_hyperparameters(block_rvs, [split.observed])
    predictor = build_linear_predictor(split, hyper.rvs, known)
    return _build_likelihood(split, observations, predictor, hyper, known, start)


def _require_unchanged_inputs(model: pm.Model) -> None:
    for gp in find_gps(model.basic_RVs + model.deterministics + model.potentials):
        if not gp.source.ndim:
            continue
        if depends_on([gp.source], model.free_RVs):
            raise UnsupportedModelError(
                "the GP's inputs are random. For the fast path, make X data"
            )
        current = read_inputs(evaluate_graph(gp.source))
        original = gp.definition.inputs
        is_equal = np.array_equal(current.values.ravel(), original.values.ravel())
        if not is_equal or current.origins != original.origins:
            raise InvalidModelError(MOVED_INPUTS)


def _compute_start(
    model: pm.Model, imputable: Iterable[MissingValues], known: dict[Variable, Array]
) -> dict[Variable, Array]:
    # The support point of a missing value would need the GP's whole covariance graph.
    placeholders = {x.unobserved: np.resize(known[x.observed], x.mask.sum()) for x in imputable}
    rvs = [rv for rv in model.free_RVs if rv not in placeholders]
    values = compute_initial_values(model, rvs, {}, transformed=False)
    return dict(zip(rvs, values, strict=True)) | placeholders


def _find_hyperparameters(
    model: pm.Model, latent_rvs: set[Variable | None], start: dict[Variable, Array]
) -> list[Variable]:
    sizes = {rv: np.size(start[rv]) for rv in model.free_RVs if rv not in latent_rvs}
    for rv in sizes:
        if not rv.dtype.startswith("float"):
            raise UnsupportedModelError(
                f"{rv.name} is discrete. For the fast path, sum it out, as pm.Mixture does"
            )
    return list(sizes)


def _can_correct_posterior(predictor: LinearPredictor) -> bool:
    """An approximate factorization must be that of the sites themselves, or be replaced by K's."""
    if all(block.solver.has_exact_posterior for block in predictor.blocks):
        return True
    solver = predictor.solver
    return type(solver) is SumSolver and (solver.has_cubic_cost or solver.indexes[0].is_identity)


def _require_tractable_size(likelihood: Likelihood) -> None:
    hyper = likelihood.hyper
    sizes = {rv.name: len(hyper.get_coordinates(rv)) for rv in hyper.rvs}
    limit = MAX_HYPERPARAMETERS
    condition = ""
    if not likelihood.predictor.solver.supports_gradient:
        limit = MAX_DIFFERENCED_PARAMETERS
        condition = " with the state-space, Vecchia or Kronecker solver"
    elif len(likelihood.differenced_axes) > MAX_DIFFERENCED_PARAMETERS:
        limit = MAX_DIFFERENCED_PARAMETERS
        condition = " in a likelihood that is not normal"
    if (count := sum(sizes.values())) > limit:
        largest = max(sizes, key=sizes.__getitem__)
        raise UnsupportedModelError(
            f"it has {count} parameters besides the normal terms of its linear predictor, and "
            f"the limit is {limit}{condition}. For the fast path, reduce {largest} "
            f"({sizes[largest]} parameters), or make it a normal term of the predictor"
        )


def _require_fixed_inputs(likelihood: Likelihood) -> None:
    """Uncertain inputs leave nothing to integrate out, and NUTS's compiled gradient is faster."""
    if not likelihood.is_integrated:
        return
    hyper = likelihood.hyper
    matrices = [x for block in likelihood.predictor.blocks for x in block.matrices]
    min_size = max(len(likelihood.observations.y), MIN_UNCERTAIN_INPUTS)
    for rv in hyper.rvs:
        if len(hyper.get_coordinates(rv)) >= min_size and depends_on(matrices, [rv]):
            raise UnsupportedModelError(
                f"{rv.name} gives its covariance matrix a parameter for each row, as uncertain "
                "inputs do, and NUTS is faster on such a model. For the fast path, make X data"
            )


def _require_efficient_kronecker(likelihood: Likelihood) -> None:
    """Unless all points have one noise variance, the Kronecker solver is dense, and NUTS is not."""
    blocks = likelihood.predictor.blocks
    for block in blocks:
        point_count = len(block.solver.points)
        if not isinstance(block.solver, KroneckerSolver) or point_count <= MAX_DENSE_KRONECKER_SIZE:
            continue
        has_equal_noise = (
            isinstance(likelihood, GaussianLikelihood)
            and all(likelihood.sigma.type.broadcastable)
            and np.array_equal(np.sort(block.index), np.arange(point_count))
        )
        if not has_equal_noise or not all(x.is_finite for x in blocks if x is not block):
            raise UnsupportedModelError(
                f"its Kronecker GP has more than {MAX_DENSE_KRONECKER_SIZE:,} points. For the fast "
                "path, observe each point once with normal noise of one sigma, and add no other GP"
            )


def _build_likelihood(
    split: ModelSplit,
    observations: Observations,
    predictor: LinearPredictor,
    hyper: Hyperparameters,
    known: dict[Variable, Array],
    start: dict[Variable, Array],
) -> Likelihood:
    sigma = split.sigma
    if split.predictor is not None and predictor.solver.has_exact_posterior:
        sigma = find_gaussian_sigma(observations.distribution, split.predictor)
    if sigma is not None:
        sigma = select_observed_rows(sigma, split.missing)
        evaluate_sigma = BatchedGraphFunction(hyper.rvs, [sigma], known)
        return GaussianLikelihood(observations, predictor, hyper, known, sigma, evaluate_sigma)

    density = build_row_density(observations, [split.predictor], hyper, known, start)
    likelihood = PointwiseLikelihood(observations, predictor, hyper, known, density)
    likelihood.require_possible_values()
    return likelihood


def _require_drawable_missing_values(likelihood: Likelihood, start: dict[Variable, Array]) -> None:
    missing = likelihood.observations.missing
    if missing is None or missing.is_multivariate:
        return
    try:
        simulate = likelihood.build_simulator(np.random.default_rng(0), "missing")
        try:
            predictor = np.zeros(likelihood.predictor.function_count * len(missing.mask))
            simulate(predictor, *(start[rv] for rv in likelihood.hyper.rvs))
        except UnsupportedModelError:
            raise
        except ValueError:
            pass  # A predictor of zero may be outside a parameter's domain.
    except UnsupportedModelError, TypeError:
        raise UnsupportedModelError(
            f"{missing.name} has missing values, and gpppl can't draw from its distribution. "
            "For the fast path, drop those rows"
        ) from None
