"""Compare a model's analysis with the model's own log density and gradient."""

import numpy as np
import pytensor

from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.analysis.model_density import ModelDensity
from gpppl.solvers.base import CovarianceOperator
from gpppl.solvers.unique_inputs import LOG_2PI, compute_normal_log_density
from gpppl.utils.errors import (
    MismatchError,
    SolverLimitError,
    UnsupportedModelError,
    convert_analysis_errors,
)
from gpppl.utils.types import Array, Rng

_POINT_SCALES = (0.1, 0.3, 0.5, 0.03, 1.0, 0.01, 1.0, 2.0, 1e-3, 1e-6)
"""The standard deviation of each test point around the initial point, in the order of use."""
_POINT_COUNT = 3
_MAX_GRAPH_ENTRIES = 2**27
"""`measure_posterior_gap` evaluates a GP's dense graph only if it needs fewer entries."""
_GRADIENT_TOLERANCE = 3e-3
_MAX_INTEGRATED_POINTS = 1000
"""The graph of an integrated `gpppl.GP` is dense, and is not evaluated on more inputs than this."""


def compute_analyzed_log_density(
    latent_model: LatentGaussianModel, theta: Array, operator: CovarianceOperator, weights: Array
) -> float:
    """Return the analysis's joint log density of θ and the standard normal `weights`.

    If the model has f integrated out, return the marginal log density of θ.
    """
    log_prior, values = latent_model.hyper.evaluate_prior(theta[None])
    if latent_model.likelihood.is_integrated:
        return float(latent_model.build_target().compute_log_density(theta[None])[0])
    rows = latent_model.likelihood.compute_row_log_densities(
        values, operator.multiply_root(weights)
    )
    return float(
        log_prior[0] + compute_normal_log_density(weights, np.ones(len(weights))).sum() + rows.sum()
    )


def compute_weight_gradient(
    latent_model: LatentGaussianModel, theta: Array, operator: CovarianceOperator, weights: Array
) -> Array:
    """Return the gradient of the analysis's joint log density with respect to `weights`."""
    values = latent_model.hyper.evaluate_prior(theta[None])[1]
    f = operator.multiply_root(weights)
    site_gradient = latent_model.likelihood.compute_site_gradient(values, f)
    return operator.multiply_root_transpose(site_gradient) - weights


@np.errstate(all="ignore")
def require_same_density(latent_model: LatentGaussianModel) -> None:
    """Raise `UnsupportedModelError` on a mismatch, or if no test point can be evaluated."""
    has_integrated_gp = latent_model.likelihood.is_integrated and latent_model.gps
    if has_integrated_gp and len(latent_model.unique_inputs.points) > _MAX_INTEGRATED_POINTS:
        return
    with convert_analysis_errors():
        density = ModelDensity(latent_model, evaluates_gp_graphs=False)
    rng = np.random.default_rng(0)
    start = latent_model.hyper.start
    verified_count = 0
    solver_error = None
    for scale in _POINT_SCALES:
        theta = start + scale * rng.standard_normal(len(start))
        try:
            verified_count += _verify_point(density, theta, scale, rng)
        except SolverLimitError as error:
            solver_error = error
        except np.linalg.LinAlgError:
            continue
        if verified_count == _POINT_COUNT:
            return
    if not verified_count and solver_error:
        raise solver_error
    if not verified_count:
        name = latent_model.likelihood.observations.name
        raise UnsupportedModelError(
            f"its log density or gradient is not finite at any of {len(_POINT_SCALES)} points "
            "near the initial point, so gpppl could not check its analysis. Check the priors, "
            f"the initval of each variable, and the support of {name}"
        )


def _verify_point(density: ModelDensity, theta: Array, scale: float, rng: Rng) -> bool:
    """Return whether the point could be evaluated. Raises `MismatchError` on a mismatch."""
    latent_model = density.latent_model
    with convert_analysis_errors():
        values = latent_model.hyper.evaluate_prior(theta[None])[1]
        (kernels,) = latent_model.bind_kernels(1, values)
        # Run the remaining graphs here, so that only the solver can raise below.
        latent_model.likelihood.compute_row_log_densities(
            values, np.zeros(len(latent_model.unique_inputs.points))
        )
    # Errors from the solver describe an invalid kernel, and must reach the user unchanged.
    operator = latent_model.solver.build_operator(kernels)
    weights, direction = rng.standard_normal((2, operator.size))
    weights *= scale
    actual = compute_analyzed_log_density(latent_model, theta, operator, weights)
    if latent_model.likelihood.is_integrated and not np.isfinite(actual):
        # The marginal density maps solver errors to −inf. This raises them.
        operator.multiply_root(weights)
    is_single_precision = pytensor.config.floatX == "float32"
    tolerance = 1e-3 if is_single_precision or latent_model.likelihood.is_integrated else 1e-5
    with convert_analysis_errors():
        expected = density(theta, operator, weights)
        if not np.isfinite([actual, expected]).any():
            return False
        _require_close("log density", actual, expected, 1e-3 + tolerance * abs(actual))
        if latent_model.likelihood.is_integrated:
            return True
        gradient = compute_weight_gradient(latent_model, theta, operator, weights)
        expected = density.compute_directional_derivative(theta, operator, weights, direction)
    if not np.isfinite(expected):
        return False
    error_bound = 1e-3 + _GRADIENT_TOLERANCE * float(np.linalg.norm(gradient))
    _require_close("directional derivative", float(gradient @ direction), expected, error_bound)
    return True


def _require_close(quantity: str, actual: float, expected: float, error_bound: float) -> None:
    if not (np.isfinite(actual) and abs(actual - expected) <= error_bound):
        raise MismatchError(
            f"its {quantity} is {expected:.6g} at a test point where gpppl's analysis gives "
            f"{actual:.6g}. If the covariance matrix is nearly singular, increase its jitter"
        )


def measure_posterior_gap(latent_model: LatentGaussianModel, theta: Array, rng: Rng) -> float:
    """Return the largest error, in log density, of the solver against the model's own graph.

    With Gaussian noise, the model's density of the weights must have its maximum at the solver's
    mean, have the curvature that the solver's covariance implies, and integrate to its evidence.
    """
    shapes = [block.solver.points.shape for block in latent_model.gps if not block.is_finite]
    is_small = all(rows**2 * (columns + 8) < _MAX_GRAPH_ENTRIES for rows, columns in shapes)
    density = ModelDensity(latent_model, evaluates_gp_graphs=is_small)
    target = latent_model.build_target()
    if latent_model.likelihood.is_integrated:
        expected = density.compute_marginal(theta)
        return abs(expected - target.compute_log_density(theta[None])[0]) / 10
    target.fit_site_approximation(theta[None])
    state = target.warm_up_state(target.build_conditional(theta), rng, 0)
    factorization = state.factorization
    operator = factorization.operator
    weights = target.draw_latent_values(state, rng)[0]
    gaps = [
        density(theta, operator, weights)
        - compute_analyzed_log_density(latent_model, theta, operator, weights)
    ]
    if latent_model.likelihood.is_gaussian:
        mode = factorization.mean_weights
        max_density = density(theta, operator, mode)
        site_count = len(factorization.values)
        direction = rng.standard_normal(site_count)
        product, solved = factorization.multiply_posterior_covariance(direction)
        # One posterior standard deviation from the mode, the log density is lower by 1/2.
        step = operator.multiply_root_transpose(solved) / np.sqrt(direction @ product)
        gaps += [
            max_density - density(theta, operator, mode + sign * step) - 0.5 for sign in (-1, 1)
        ]
        if operator.size * site_count <= 2**22 and operator.size <= 2000:
            features = operator.multiply_root(np.eye(operator.size)) / np.sqrt(factorization.noise)
            log_det = np.linalg.slogdet(np.eye(operator.size) + features @ features.T)[1]
            gaps.append(max_density + (operator.size * LOG_2PI - log_det) / 2 - state.log_density)
    return float(np.nan_to_num(np.abs(gaps).max(), nan=np.inf) / (1 + 1e-3 * len(latent_model.y)))
