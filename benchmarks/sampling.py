"""Effective draws per CPU second, for gpppl and its peers."""

# JAX inspects signatures, which would evaluate the names imported only for type checking.
from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import arviz as az
import numpy as np
import xarray as xr
from cases import CASES, REFERENCE, build_model, load_standardized
from clock import get_cpu_seconds
from wide_cases import WIDE_CASES

if TYPE_CHECKING:
    import pymc as pm
    from blackjax.mcmc.marginal_latent_gaussian import MarginalState
    from jax import Array

type AdaptationState = tuple[MarginalState, Array]

PEER_TIMEOUT_SECONDS = 20 * 60
PEER_MIN_ESS = 100
TARGET_ESS = 3000
HYPERPARAMETERS = ("ls", "eta", "sigma", "tau", "precisions", "W", "kappa")
HYPERPARAMETERS += ("total", "fractions", "long_ls", "short_ls", "mean")


def build_case_model(case: str, library: str) -> pm.Model:
    return WIDE_CASES[case](library) if case in WIDE_CASES else build_model(CASES[case], library)


def compute_min_ess(posterior: xr.Dataset) -> float:
    names = [name for name in (*HYPERPARAMETERS, "f", "f_subset") if name in posterior]
    ess = az.ess(posterior[names])
    return min(float(ess[name].min()) for name in names)


def run_nutpie(case: str, seed: int) -> dict[str, object]:
    return sample_with_nuts(build_case_model(case, "pm.gp"), seed)


def run_marginalized(case: str, seed: int) -> dict[str, object]:
    import gpppl

    return sample_with_nuts(gpppl.marginalize(build_case_model(case, "gpppl")), seed)


def sample_with_nuts(
    model: pm.Model, seed: int, measure_ess: Callable[[xr.Dataset], float] = compute_min_ess
) -> dict[str, object]:
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    draws = 1000
    tune = 400
    while True:
        start = get_cpu_seconds()
        result = nutpie.sample(
            compiled, draws=draws, tune=tune, chains=1, cores=1, seed=seed, progress_bar=False
        )
        seconds = get_cpu_seconds() - start
        ess = measure_ess(result.posterior.dataset)
        max_draws = int((draws + tune) * PEER_TIMEOUT_SECONDS / seconds) - tune
        if ess >= PEER_MIN_ESS or max_draws < 2 * draws:
            divergences = int(result.sample_stats["diverging"].sum())
            return {"seconds": seconds, "ess": ess, "draws": draws, "divergences": divergences}
        draws = min(max_draws, max(2 * draws, int(1.3 * draws * PEER_MIN_ESS / ess)))


def run_blackjax(case: str, seed: int) -> dict[str, object]:
    """Titsias and Papaspiliopoulos' sampler, its step tuned to accept 55% of proposals."""
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    from blackjax.mcmc import marginal_latent_gaussian as sampler
    from scipy.spatial.distance import cdist

    X, y = load_standardized(CASES[case])
    K = 9.0 * np.exp(-0.5 * cdist(X, X, "sqeuclidean") / X.shape[1]) + 1e-6 * np.eye(len(X))
    tune = 2000
    draws = 4000
    thin = 5

    def compute_log_likelihood(f: Array) -> Array:
        return jnp.sum(y * f - jnp.logaddexp(0.0, f))

    @jax.jit
    def run_chain(key: Array, K: Array) -> Array:
        svd = sampler.svd_from_covariance(K)
        kernel = sampler.build_kernel(svd)

        def adapt_step_size(
            carry: AdaptationState, step: tuple[Array, Array]
        ) -> tuple[AdaptationState, None]:
            state, log_delta = carry
            key, count = step
            state, info = kernel(key, state, compute_log_likelihood, jnp.exp(log_delta))
            return (state, log_delta + (info.acceptance_rate - 0.55) / count**0.6), None

        tune_key, draw_key = jax.random.split(key)
        steps = jax.random.split(tune_key, tune), jnp.arange(1.0, tune + 1)
        start = sampler.init(jnp.zeros(len(y)), compute_log_likelihood, svd.U_t)
        (state, log_delta), _ = jax.lax.scan(adapt_step_size, (start, 0.0), steps)

        def take_step(state: MarginalState, key: Array) -> tuple[MarginalState, None]:
            return kernel(key, state, compute_log_likelihood, jnp.exp(log_delta))[0], None

        def draw_thinned_state(state: MarginalState, key: Array) -> tuple[MarginalState, Array]:
            state, _ = jax.lax.scan(take_step, state, jax.random.split(key, thin))
            return state, state.position

        return jax.lax.scan(draw_thinned_state, state, jax.random.split(draw_key, draws))[1]

    compiled = run_chain.lower(jax.random.key(seed), K).compile()
    start = get_cpu_seconds()
    f = np.asarray(compiled(jax.random.key(seed), K))
    seconds = get_cpu_seconds() - start
    posterior = xr.Dataset({"f": (("chain", "draw", "row"), f[None])})
    return {"seconds": seconds, "ess": compute_min_ess(posterior), "draws": draws}


def run_tinygp(case: str, seed: int) -> dict[str, object]:
    """tinygp's O(N) Matérn 3/2 solver under NumPyro's NUTS, compiled beforehand."""
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    import tinygp
    from numpyro.infer.hmc import hmc

    X, y = load_standardized(CASES[case])
    tune = 400
    draws = 1000

    def compute_potential(log_values: Array) -> Array:
        ls, eta, sigma = jnp.exp(log_values)
        kernel = tinygp.kernels.quasisep.Matern32(scale=ls, sigma=eta)
        process = tinygp.GaussianProcess(kernel, X[:, 0], diag=sigma**2, assume_sorted=True)
        prior = (log_values[0] ** 2 + (log_values[1] - 0.5) ** 2 + sigma**2) / 2 - log_values[2]
        return prior - process.log_probability(y)

    initialize_state, advance_state = hmc(compute_potential)

    @jax.jit
    def run_chain(key: Array) -> Array:
        state = initialize_state(jnp.array([-5.0, 0.0, -1.0]), tune, dense_mass=True, rng_key=key)
        return jax.lax.scan(lambda s, _: (s := advance_state(s), s.z), state, length=tune + draws)[
            1
        ]

    compiled = run_chain.lower(jax.random.PRNGKey(seed)).compile()
    start = get_cpu_seconds()
    log_values = np.asarray(compiled(jax.random.PRNGKey(seed)))[tune:]
    seconds = get_cpu_seconds() - start
    return {
        "seconds": seconds,
        "ess": min(float(az.ess(x[None])) for x in log_values.T),
        "draws": draws,
    }


def find_problems(case: str, result: xr.DataTree, model: pm.Model) -> list[str]:
    """Return the correctness checks that a gpppl run fails."""
    import gpppl

    problems = []
    if (status := gpppl.verify(result, model=model).status) != "pass":
        problems.append(f"verify: {status}")
    for name in set(HYPERPARAMETERS) & set(result.posterior):
        if (rhat := float(az.rhat(result, var_names=name)[name].max())) > 1.01:
            problems.append(f"{name}: R-hat {rhat:.3f}")
    for name, (mean, sd) in REFERENCE.get(case, {}).items():
        log_values = np.log(result.posterior[name].values)
        if (
            abs(log_values.mean() - mean) > 4 * az.mcse(log_values) + 0.02
            or abs(log_values.std() / sd - 1) > 0.15
        ):
            problems.append(
                f"log {name}: {log_values.mean():.3f} ± {log_values.std():.3f}, not {mean} ± {sd}"
            )
    return problems


def run_unchanged(case: str, seed: int) -> dict[str, object]:
    return run_gpppl(case, seed, "pm.gp")


def run_gpppl(case: str, seed: int, library: str = "gpppl") -> dict[str, object]:
    import gpppl
    from gpppl.posterior.convergence import warn_if_unconverged

    model = build_case_model(case, library)
    options = {"model": model, "progressbar": False, "compute_convergence_checks": False}
    # Exclude imports and compilation, as for the peers. No mode or proposal is reused.
    gpppl.sample(10, chains=1, tune=10, random_seed=0, **options)
    draws = 1000
    while True:
        start = get_cpu_seconds()
        result = gpppl.sample(draws, random_seed=seed, **options)
        seconds = get_cpu_seconds() - start
        ess = compute_min_ess(result.posterior.dataset)
        if draws > 1000 or ess > 0.6 * TARGET_ESS:
            break
        draws = round(draws * TARGET_ESS / ess)
    record = {"seconds": seconds, "ess": ess}
    with warnings.catch_warnings(record=True) as caught:
        warn_if_unconverged(result, model)
    record["problems"] = find_problems(case, result, model) + [str(x.message) for x in caught]
    if library == "gpppl" and case in REFERENCE and seed == 1:
        start = get_cpu_seconds()
        loo = gpppl.loo(result, model=model)
        record |= {"loo_seconds": get_cpu_seconds() - start, "pareto_k": float(loo.pareto_k.max())}
        start = get_cpu_seconds()
        record |= vars(gpppl.evidence(result, model=model)) | {"elpd": loo.elpd}
        record["evidence_seconds"] = get_cpu_seconds() - start
    return record
