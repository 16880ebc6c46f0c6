"""The Laplace and EP approximations, as samplers. Their draws are not from the exact posterior."""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pymc as pm
import xarray as xr

from gpppl.analysis.analyze import analyze_model
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.kernels.algebra import Kernel
from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.posterior.trace import Trace, attach_specification
from gpppl.samplers.ep import run_expectation_propagation
from gpppl.samplers.run import Runner
from gpppl.samplers.target import GaussianTarget, Target
from gpppl.solvers.base import CovarianceOperator, Factorization
from gpppl.solvers.unique_inputs import compute_normal_log_density
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, RandomSeed
from gpppl.utils.validation import read_seed

type Method = Callable[[CovarianceOperator, SiteLikelihood], tuple[Factorization, float]]
"""Returns the Gaussian approximation of f's posterior at one θ, and its log evidence."""


def sample_laplace(
    model: pm.Model | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    random_seed: RandomSeed = None,
) -> xr.DataTree:
    """Draw f from the Laplace approximation, and θ in proportion to prior × its evidence."""
    return _sample_approximation(model, "Laplace", _fit_laplace, draws, chains, random_seed)


def sample_ep(
    model: pm.Model | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    random_seed: RandomSeed = None,
) -> xr.DataTree:
    """Draw f from the EP approximation, and θ in proportion to prior × its evidence."""
    return _sample_approximation(model, "EP", _fit_ep, draws, chains, random_seed)


def _sample_approximation(
    model: pm.Model | None,
    name: str,
    method: Method,
    draws: int,
    chains: int,
    random_seed: RandomSeed,
) -> xr.DataTree:
    start_time = time.perf_counter()
    latent_model = analyze_model(model)
    trace = Trace(latent_model, None, chains * draws)
    # With Gaussian noise, both approximations are exact.
    if latent_model.likelihood.is_gaussian:
        target = latent_model.build_target()
    elif latent_model.is_stacked and method is not _fit_ep:
        raise UnsupportedModelError(
            "The Laplace approximation needs one latent function and one observed variable. "
            'Use "ep".'
        )
    else:
        target = _build_target(latent_model, method)
    rng = read_seed(random_seed)
    with limit_blas_threads():
        runner = Runner(target, trace.record_draws, 1, lambda stage, completed: None)
        result = runner.draw_samples(chains, draws, None, rng)
    if result.interrupted:
        raise KeyboardInterrupt
    arrays = result.get_finished_arrays()
    attrs = {"approximation": name, "sampling_time": time.perf_counter() - start_time}
    idata = trace.build_result(arrays, {"acceptance_rate": arrays["accepted"]}, attrs, rng)
    attach_specification(idata, latent_model.model)
    return idata


def _build_target(latent_model: LatentGaussianModel, method: Method) -> Target:
    def evaluate_sites(thetas: Array) -> tuple[Array, list[list[Kernel]], Array, Array]:
        count = len(thetas)
        log_prior, hyperparameters = latent_model.hyper.evaluate_prior(thetas)
        kernels = latent_model.bind_kernels(count, hyperparameters)
        likelihoods = latent_model.likelihood.bind_site_likelihoods(count, hyperparameters)
        log_weights = np.full(count, -np.inf)
        values, noise = np.ones((2, count, len(latent_model.unique_inputs.points)))
        for i in np.flatnonzero(np.isfinite(log_prior)):
            with suppress(np.linalg.LinAlgError):
                factorization, log_evidence = method(
                    latent_model.solver.build_operator(kernels[i]), likelihoods[i]
                )
                log_weights[i] = log_prior[i] + log_evidence - factorization.log_evidence
                values[i] = factorization.values
                noise[i] = factorization.noise
        return log_weights, kernels, values, noise

    return GaussianTarget(
        latent_model.space, latent_model.solver, latent_model.unique_inputs, evaluate_sites
    )


def _fit_ep(
    operator: CovarianceOperator, likelihood: SiteLikelihood
) -> tuple[Factorization, float]:
    result = run_expectation_propagation(operator, likelihood, None, tol=0.003)
    return result.factorization, result.log_evidence


def _fit_laplace(
    operator: CovarianceOperator, likelihood: SiteLikelihood
) -> tuple[Factorization, float]:
    """Find the mode by Newton's method on f = Kα, halving each step until the density rises."""
    variance = np.maximum(operator.variance, 1e-10 * operator.variance.mean())
    f = alpha = np.zeros(len(variance))
    log_density = likelihood.compute_site_log_densities(f).sum()
    delta = 1e-5 * np.sqrt(variance)
    for _ in range(100):
        lower_gradient, gradient, upper_gradient = likelihood.compute_gradient(
            f + np.outer([-1, 0, 1], delta)
        )
        # A likelihood that is not log-concave, such as Student's t, can curve upward.
        noise = 1 / np.fmax((lower_gradient - upper_gradient) / (2 * delta), 1e-6 / variance)
        factorization = operator.factorize_covariance(f + noise * gradient, noise)
        for step in 0.5 ** np.arange(40):
            new_f = f + step * (factorization.mean - f)
            new_alpha = alpha + step * (factorization.alpha - alpha)
            gain = (
                likelihood.compute_site_log_densities(new_f).sum()
                - 0.5 * new_alpha @ new_f
                - log_density
            )
            if gain > -1e-9:
                break
        if not gain > 1e-9:
            break
        f = new_f
        alpha = new_alpha
        log_density = log_density + gain
    residual = (
        likelihood.compute_site_log_densities(f).sum()
        - compute_normal_log_density(factorization.values - f, noise).sum()
    )
    return factorization, factorization.log_evidence + residual
