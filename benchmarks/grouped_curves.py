"""A curve per subject: the growth of the time with the subjects, and ESS beside nutpie's.

    python benchmarks/grouped_curves.py [scaling] [ess] [checks] [--shared] [--seed 1]

Each subject has 10 rows at its own times. `--shared` adds a curve that all subjects share, and
rounds the times to 25 values. The peer integrates the subjects' curves out, factorizes all their
matrices in one batched call, and draws no f.
"""

import argparse
from collections.abc import Callable

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from clock import get_cpu_seconds

import gpppl

ROWS_PER_SUBJECT = 10
SUBJECT_COUNTS = (200, 2000)
TIME_GRID = np.linspace(0, 6, 25)
TARGET_ESS = 3000


def simulate_table(subject_count: int, has_shared_curve: bool) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    if has_shared_curve:
        grids = np.tile(TIME_GRID, (subject_count, 1))
        times = np.sort(rng.permuted(grids, axis=1)[:, :ROWS_PER_SUBJECT])
    else:
        times = np.sort(rng.uniform(0, 6, (subject_count, ROWS_PER_SUBJECT)))
    kernel = gpppl.Matern52(ls=2.0)
    roots = np.linalg.cholesky([kernel(row) + 0.3**2 * np.eye(len(row)) for row in times])
    y = np.matvec(roots, rng.standard_normal(times.shape)) + has_shared_curve * np.sin(times)
    subjects = np.repeat([f"s{index:04}" for index in range(subject_count)], ROWS_PER_SUBJECT)
    return pd.DataFrame({"id": subjects, "t": times.ravel(), "y": y.ravel()})


def build_ready_made_model(table: pd.DataFrame, has_shared_curve: bool) -> pm.Model:
    kernel = gpppl.Matern52(active_dims="t") * gpppl.Indicator(active_dims="id")
    if has_shared_curve:
        kernel = gpppl.Matern52(active_dims="t") + kernel
    return gpppl.regression(table[["id", "t"]], table["y"], kernel)


def create_priors(prefix: str) -> tuple[pt.TensorVariable, pt.TensorVariable]:
    return pm.LogNormal(f"{prefix}eta", 0.5, 1), pm.LogNormal(f"{prefix}ls", 0, 1)


def build_gpppl_model(table: pd.DataFrame, has_shared_curve: bool) -> pm.Model:
    with pm.Model() as model:
        eta, ls = create_priors("")
        kernel = eta**2 * gpppl.Matern52(ls=ls, active_dims="t") * gpppl.Indicator(active_dims="id")
        if has_shared_curve:
            eta, ls = create_priors("shared_")
            kernel += eta**2 * gpppl.Matern52(ls=ls, active_dims="t")
        f = gpppl.GP("f", table[["id", "t"]], kernel)
        pm.Normal("y", f, pm.HalfNormal("sigma", 1), observed=table["y"].to_numpy())
    return model


def build_peer_model(table: pd.DataFrame, has_shared_curve: bool) -> pm.Model:
    times, y = (table[name].to_numpy().reshape(-1, ROWS_PER_SUBJECT) for name in ("t", "y"))
    with pm.Model() as model:
        eta, ls = create_priors("")
        scaled = np.sqrt(5) * np.abs(times[:, :, None] - times[:, None, :]) / ls
        covariance = eta**2 * (1 + scaled + scaled**2 / 3) * pt.exp(-scaled)
        covariance += pm.HalfNormal("sigma", 1) ** 2 * np.eye(ROWS_PER_SUBJECT)
        mean = np.zeros(y.shape)
        if has_shared_curve:
            eta, ls = create_priors("shared_")
            process = pm.gp.Latent(cov_func=eta**2 * pm.gp.cov.Matern52(1, ls=ls))
            mean = process.prior("shared", TIME_GRID[:, None])[np.searchsorted(TIME_GRID, times)]
        pm.MvNormal("y", mean, covariance, observed=y)
    return model


def measure_seconds[T](function: Callable[[], T]) -> tuple[T, float]:
    start = get_cpu_seconds()
    return function(), get_cpu_seconds() - start


def compute_min_ess(result: xr.DataTree) -> float:
    posterior = result.posterior.dataset
    names = [name for name in posterior if not name.endswith(("_weights", "_rotated_", "__"))]
    return min(float(ess.min()) for ess in az.ess(posterior[names]).data_vars.values())


def measure_scaling(has_shared_curve: bool, seed: int, runs_checks: bool) -> None:
    """Time the whole of `regression` and `sample` with defaults, after one small run."""
    seconds = []
    for count in (30, *SUBJECT_COUNTS):
        table = simulate_table(count, has_shared_curve)

        def fit_model(table: pd.DataFrame = table) -> xr.DataTree:
            model = build_ready_made_model(table, has_shared_curve)
            return gpppl.sample(model=model, random_seed=seed, progressbar=False)

        result, elapsed = measure_seconds(fit_model)
        if count not in SUBJECT_COUNTS:
            continue
        seconds.append(elapsed)
        print(f"{count:,} subjects: sample {elapsed:.1f} CPU s")
        checks = {
            "verify": lambda result=result: gpppl.verify(result).status,
            "loo": lambda result=result: round(gpppl.loo(result).elpd, 1),
            "evidence": lambda result=result: gpppl.evidence(result),
            "predict": lambda result=result, table=table: gpppl.predict(result, table).shape,
        }
        for name, check in checks.items() if runs_checks else ():
            outcome, elapsed = measure_seconds(check)
            print(f"  {name}: {elapsed:.1f} CPU s; {outcome}")
    print(f"Time ratio: {seconds[1] / seconds[0]:.1f} (target: at most 13)")


def measure_ess(has_shared_curve: bool, seed: int) -> None:
    import nutpie

    table = simulate_table(SUBJECT_COUNTS[0], has_shared_curve)
    model = build_gpppl_model(table, has_shared_curve)
    options = {"model": model, "progressbar": False, "compute_convergence_checks": False}
    # Exclude imports and compilation, as for the peer.
    gpppl.sample(10, chains=1, tune=10, random_seed=0, **options)
    draws = 1000
    while True:
        result, seconds = measure_seconds(
            lambda draws=draws: gpppl.sample(draws, random_seed=seed, **options)
        )
        ess = compute_min_ess(result)
        if draws > 1000 or ess > 0.6 * TARGET_ESS:
            break
        draws = round(draws * TARGET_ESS / ess)
    rate = ess / seconds
    status = gpppl.verify(result, model=model).status
    print(f"gpppl: ESS {ess:.0f} in {seconds:.1f} CPU s, {rate:.0f} per s; verify: {status}")

    compiled = nutpie.compile_pymc_model(build_peer_model(table, has_shared_curve))
    peer, seconds = measure_seconds(
        lambda: nutpie.sample(
            compiled, draws=1000, tune=400, chains=1, cores=1, seed=seed, progress_bar=False
        )
    )
    ess = compute_min_ess(peer)
    print(f"nutpie: ESS {ess:.0f} in {seconds:.1f} CPU s, {ess / seconds:.1f} per s")
    for name in ("eta", "ls", "sigma"):
        means = [float(x.posterior[name].mean()) for x in (result, peer)]
        print(f"  mean of {name}: {means[0]:.4f} and {means[1]:.4f}")
    print(f"ESS ratio: {rate * seconds / ess:.1f} (target: at least 10)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", choices=["scaling", "ess", "checks"])
    parser.add_argument("--shared", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    parts = set(arguments.parts or ["scaling", "ess"])
    if parts & {"scaling", "checks"}:
        measure_scaling(arguments.shared, arguments.seed, "checks" in parts)
    if "ess" in parts:
        measure_ess(arguments.shared, arguments.seed)
