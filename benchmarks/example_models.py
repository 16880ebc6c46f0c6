"""Which kinds of existing `pm.gp` model take the fast path, and their ESS beside `pm.sample`'s.

    python benchmarks/example_models.py [--ess] [KIND ...]

The models are small ones of each kind in the Gaussian-process folder of pymc-devs/pymc-examples.
`--ess` samples each fast-path model with gpppl and with one chain of nutpie, which is
`pm.sample`'s default sampler here. Compilation is not timed.
"""

import argparse
from collections.abc import Callable
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from clock import get_cpu_seconds

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.utils.errors import UnsupportedModelError

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(0, 10, 80))[:, None]
SIGNAL = np.sin(X[:, 0])
Y = SIGNAL + 0.3 * RNG.standard_normal(len(X))
COUNTS = RNG.poisson((2 + SIGNAL) ** 2)
LONG_X = np.sort(RNG.uniform(0, 10, 1000))[:, None]
LONG_Y = np.sin(LONG_X[:, 0]) + 0.5 * RNG.standard_normal(len(LONG_X))
GRID = [np.linspace(0, 5, 30)[:, None], np.linspace(0, 3, 20)[:, None]]
GRID_Y = (np.sin(GRID[0]) * np.cos(2 * GRID[1].T)).ravel() + 0.3 * RNG.standard_normal(600)
CURVES = SIGNAL[:, None] + 0.5 * np.sin(X * RNG.uniform(0.5, 2, 5)) + RNG.normal(0, 0.3, (80, 5))


def create_kernel(prefix: str = "") -> pm.gp.cov.Covariance:
    ls = pm.LogNormal(f"{prefix}ls", 0.5, 0.5)
    return pm.LogNormal(f"{prefix}eta", 0, 0.5) ** 2 * pm.gp.cov.Matern52(1, ls=ls)


def create_noise() -> pt.TensorVariable:
    return pm.HalfNormal("sigma", 1)


def add_marginal() -> None:
    pm.gp.Marginal(cov_func=create_kernel()).marginal_likelihood("y", X, Y, sigma=create_noise())


def add_latent_student_noise() -> None:
    f = pm.gp.Latent(cov_func=create_kernel()).prior("f", X)
    pm.StudentT("y", nu=4, mu=f, sigma=create_noise(), observed=Y)


def add_latent_counts() -> None:
    f = pm.gp.Latent(cov_func=create_kernel()).prior("f", X)
    pm.Poisson("y", pt.exp(pm.Normal("level", 0, 2) + f), observed=COUNTS)


def add_hsgp() -> None:
    f = pm.gp.HSGP(m=[30], c=2, cov_func=create_kernel()).prior("f", LONG_X)
    pm.Normal("y", f, create_noise(), observed=LONG_Y)


def add_coregional() -> None:
    inputs = np.column_stack([X, np.arange(len(X)) % 2])
    loadings = pm.LogNormal("W", 0, 0.5, shape=(2, 1))
    between = pm.gp.cov.Coregion(2, loadings, pm.LogNormal("kappa", -1, 1, shape=2), None, [1])
    within = pm.gp.cov.ExpQuad(2, pm.LogNormal("ls", 0.5, 0.5), active_dims=[0])
    pm.gp.Marginal(cov_func=within * between).marginal_likelihood("y", inputs, Y, create_noise())


def add_heteroskedastic() -> None:
    f = pm.gp.Latent(cov_func=create_kernel()).prior("f", X)
    log_sd = pm.gp.Latent(cov_func=create_kernel("noise_")).prior("log_sd", X)
    pm.Normal("y", f, pt.exp(log_sd - 1), observed=Y)


def list_grid_kernels() -> list[pm.gp.cov.Covariance]:
    return [create_kernel(), pm.gp.cov.Matern52(1, ls=pm.LogNormal("other_ls", 0.5, 0.5))]


def add_marginal_kronecker() -> None:
    process = pm.gp.MarginalKron(cov_funcs=list_grid_kernels())
    process.marginal_likelihood("y", GRID, GRID_Y, sigma=create_noise())


def add_latent_kronecker() -> None:
    f = pm.gp.LatentKron(cov_funcs=list_grid_kernels()).prior("f", GRID)
    pm.Normal("y", f, create_noise(), observed=GRID_Y)


def add_sparse(method: str, has_random_inducing_points: bool = False) -> None:
    points = np.linspace(0, 10, 12)
    if has_random_inducing_points:
        points = pm.Normal("points", points, 0.2)
    process = pm.gp.MarginalApprox(method, cov_func=create_kernel())
    process.marginal_likelihood("y", LONG_X, points[:, None], LONG_Y, sigma=create_noise())


def add_uncertain_inputs() -> None:
    inputs = X + pm.Normal("errors", 0, 0.05, shape=len(X))[:, None]
    process = pm.gp.Marginal(cov_func=create_kernel())
    process.marginal_likelihood("y", inputs, Y, sigma=create_noise())


def add_hierarchical_hsgp() -> None:
    features, scales = pm.gp.HSGP(m=[20], c=2, cov_func=create_kernel()).prior_linearized(X)
    shared = features @ (scales * pm.Normal("shared_weights", shape=20))
    lengthscales = pt.exp(0.3 * pm.ZeroSumNormal("log_ls", shape=CURVES.shape[1]))
    amplitude = pm.LogNormal("group_eta", -1, 0.5)
    group_scales = [
        pm.gp.HSGP(m=[20], c=2, cov_func=pm.gp.cov.Matern52(1, ls=ls)).prior_linearized(X)[1]
        for ls in lengthscales
    ]
    weights = pm.Normal("weights", shape=(20, CURVES.shape[1])) * pt.stack(group_scales, axis=1)
    mean = pm.Deterministic("f", shared[:, None] + amplitude * (features @ weights))
    pm.Normal("y", mean, create_noise(), observed=CURVES)


def add_kronecker_hsgp() -> None:
    (left, left_scales), (right, right_scales) = (
        pm.gp.HSGP(m=[40], c=2, cov_func=kernel).prior_linearized(points)
        for kernel, points in zip(list_grid_kernels(), GRID, strict=True)
    )
    weights = pm.Normal("weights", shape=(40, 40))
    f = pm.Deterministic("f", ((left * left_scales) @ weights @ (right * right_scales).T).ravel())
    pm.Normal("y", f, create_noise(), observed=GRID_Y)


def add_random_walk() -> None:
    step_sd = pm.LogNormal("step_sd", -1.5, 1)
    initial = pm.Normal.dist(0, 10)
    walk = pm.GaussianRandomWalk("f", pm.Normal("drift"), step_sd, init_dist=initial, shape=80)
    pm.Normal("y", walk, create_noise(), observed=Y)


def add_student_process() -> None:
    f = pm.gp.TP(scale_func=create_kernel(), nu=pm.Gamma("nu", 4, 1)).prior("f", X)
    pm.Poisson("y", f**2, observed=COUNTS)


KINDS: dict[str, Callable[[], None]] = {
    "marginal": add_marginal,
    "latent_student_noise": add_latent_student_noise,
    "latent_counts": add_latent_counts,
    "hsgp": add_hsgp,
    "coregional": add_coregional,
    "heteroskedastic": add_heteroskedastic,
    "marginal_kronecker": add_marginal_kronecker,
    "latent_kronecker": add_latent_kronecker,
    "sparse_fitc": partial(add_sparse, "FITC"),
    "sparse_vfe": partial(add_sparse, "VFE", has_random_inducing_points=True),
    "uncertain_inputs": add_uncertain_inputs,
    "hierarchical_hsgp": add_hierarchical_hsgp,
    "kronecker_hsgp": add_kronecker_hsgp,
    "random_walk": add_random_walk,
    "student_process": add_student_process,
}


def measure_ess_rate(model: pm.Model, draw_samples: Callable[[], xr.DataTree]) -> float:
    """Return the smallest bulk ESS of the model's variables, per CPU second."""
    start = get_cpu_seconds()
    posterior = draw_samples().posterior.dataset
    seconds = get_cpu_seconds() - start
    ess = az.ess(posterior[[x.name for x in model.unobserved_RVs]])
    return min(float(values.min()) for values in ess.data_vars.values()) / seconds


def compare_samplers(model: pm.Model, seed: int) -> str:
    import nutpie

    options = {"model": model, "progressbar": False, "compute_convergence_checks": False}
    rate = measure_ess_rate(model, lambda: gpppl.sample(random_seed=seed, **options))
    compiled = nutpie.compile_pymc_model(model)
    peer_options = {"tune": 400, "chains": 1, "cores": 1, "seed": seed, "progress_bar": False}
    peer_rate = measure_ess_rate(model, lambda: nutpie.sample(compiled, **peer_options))
    return f"{rate:.0f} ESS per CPU s; nutpie {peer_rate:.1f}; ratio {rate / peer_rate:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", choices=KINDS, metavar="KIND")
    parser.add_argument("--ess", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.ess:
        # Exclude imports, as for the peer.
        gpppl.sample(
            10, model=gpppl.regression(X, Y), progressbar=False, compute_convergence_checks=False
        )
    for kind in arguments.kinds or KINDS:
        with pm.Model() as model:
            KINDS[kind]()
        try:
            solvers = {block.solver.display_name for block in analyze_model(model).blocks}
        except UnsupportedModelError as reason:
            print(f"{kind:22} pm.sample, because {reason}", flush=True)
            continue
        comparison = f": {compare_samplers(model, arguments.seed)}" if arguments.ess else ""
        print(f"{kind:22} fast path ({', '.join(sorted(solvers))}){comparison}", flush=True)
