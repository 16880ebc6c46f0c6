"""Calibration at full size. Each command prints a Markdown table.

python benchmarks/calibration.py exact --out calibration    # gpppl.sample on five models
python benchmarks/calibration.py likelihoods --replications 300    # and on each likelihood
python benchmarks/calibration.py vecchia --replications 200    # and on both Vecchia forms
python benchmarks/calibration.py functions --replications 500    # and on several functions
python benchmarks/calibration.py power --out calibration    # how often wrong samplers fail
python benchmarks/calibration.py ci                         # the test suite's power
python benchmarks/calibration.py scaling                    # one worker against two
python benchmarks/calibration.py memory                     # as replications grow
"""

import argparse
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pymc as pm
from clock import get_peak_megabytes

import gpppl
from gpppl.analysis.analyze import set_observed
from gpppl.presets.likelihoods import LIKELIHOODS
from gpppl.studies.calibration import Calibration
from gpppl.studies.quantities import Quantities
from gpppl.studies.ranks import compute_thinning_steps, rank_replication
from gpppl.studies.samplers import convert_observed_to_shared, get_posterior_arrays
from gpppl.studies.simulation import Simulator

LEVEL = 0.01


def make_inputs(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).uniform(0, 10, count))


def build_regression_model() -> pm.Model:
    return gpppl.regression(make_inputs(12), np.sin(make_inputs(12)))


def build_classification_model() -> pm.Model:
    return gpppl.classification(make_inputs(15), make_inputs(15) > 5)


def build_poisson_model() -> pm.Model:
    with pm.Model() as model:
        ls = pm.LogNormal("ls", 0.5, 0.7)
        eta = pm.Uniform("eta", 0.1, 2.0)
        f = gpppl.GP("f", make_inputs(12), eta**2 * gpppl.ExpQuad(ls=ls), mean=1.0)
        pm.Poisson("y", pm.math.exp(f), observed=np.zeros(12))
    return model


def build_basis_model() -> pm.Model:
    bumps = gpppl.Bumps(np.linspace(0, 10, 6), 2.0)
    return gpppl.regression(make_inputs(20), np.sin(make_inputs(20)), bumps)


def build_state_space_model() -> pm.Model:
    with pm.Model() as model:
        ls = pm.LogNormal("ls", 0.0, 0.7)
        eta = pm.LogNormal("eta", 0.0, 0.7)
        f = gpppl.GP("f", make_inputs(300), eta**2 * gpppl.Matern32(ls=ls))
        pm.Normal("y", f, pm.LogNormal("sigma", -1.0, 0.7), observed=np.zeros(300))
    return model


def build_vecchia_regression_model() -> pm.Model:
    X = np.random.default_rng(0).uniform(0, 10, (30, 2))
    with pm.Model() as model:
        kernel = pm.LogNormal("eta", 0.0, 0.7) ** 2 * gpppl.Matern32(
            ls=pm.LogNormal("ls", 1.0, 0.5)
        )
        f = gpppl.GP("f", X, gpppl.Vecchia(kernel + 0.01 * gpppl.Linear(c=5), X, neighbors=3))
        pm.Normal("y", f, pm.LogNormal("sigma", -1.0, 0.7), observed=np.zeros(30))
    return gpppl.marginalize(model)


def build_vecchia_poisson_model() -> pm.Model:
    X = np.random.default_rng(0).uniform(0, 10, (20, 2))
    with pm.Model() as model:
        kernel = pm.Uniform("eta", 0.1, 2.0) ** 2 * gpppl.Matern32(ls=5.0)
        f = gpppl.GP("f", X, gpppl.Vecchia(kernel, X, neighbors=3), pm.Normal("mean", 1.0, 0.5))
        pm.Poisson("y", pm.math.exp(f), observed=np.zeros(20))
    return model


def build_grouped_model() -> pm.Model:
    """A shared curve and a curve per subject, on enough rows for the grouped solver."""
    X = np.column_stack([np.tile(make_inputs(6), 40), np.repeat(np.arange(40), 6)])
    with pm.Model() as model:
        deviation = gpppl.Matern32(ls=2.0, active_dims=0) * gpppl.Indicator(active_dims=1)
        eta = pm.LogNormal("eta", -0.5, 0.5)
        f = gpppl.GP("f", X, gpppl.Matern52(ls=3.0, active_dims=0) + eta**2 * deviation)
        pm.Normal("y", f, pm.LogNormal("sigma", -1, 0.5), observed=np.zeros(len(X)))
    return model


def build_fixed_regression_model() -> pm.Model:
    with pm.Model() as model:
        f = gpppl.GP("f", make_inputs(12), gpppl.Matern52(ls=2.0))
        pm.Normal("y", f, 0.5, observed=np.zeros(12))
    return model


def build_large_amplitude_model() -> pm.Model:
    with pm.Model() as model:
        f = gpppl.GP("f", make_inputs(15), 10.0**2 * gpppl.ExpQuad(ls=2.0))
        pm.Bernoulli("y", logit_p=f, observed=np.zeros(15))
    return model


def build_likelihood_model(likelihood: str, **arguments: np.ndarray) -> pm.Model:
    """Return a ready-made model of 8 rows. y sets only the censoring limits and the labels."""
    X = make_inputs(8)
    kernel = 0.7**2 * gpppl.Matern52(ls=3.0)
    parameter_names = LIKELIHOODS[likelihood].parameter_priors
    priors = {name: pm.LogNormal.dist(1.0, 0.5) for name in parameter_names}
    priors["intercept"] = pm.Normal.dist(0.5, 0.5)
    if "zero_probability" in priors:
        priors["zero_probability"] = pm.Beta.dist(2, 4)
    if likelihood == "ordinal":
        priors["width"] = pm.LogNormal.dist(0.0, 0.5)
        return gpppl.classification(
            X, np.arange(8) % 4, kernel, likelihood="ordinal", priors=priors
        )
    if likelihood == "beta":
        # A smaller precision gives draws that round to 1.
        priors["precision"] = pm.LogNormal.dist(3.0, 0.5)
    y = np.linspace(0.1, 0.9, 8) if likelihood == "beta" else 1 + np.arange(8) % 3
    return gpppl.regression(X, y, kernel, likelihood=likelihood, priors=priors, **arguments)


def build_softmax_model() -> pm.Model:
    priors = {"eta": pm.LogNormal.dist(0.5, 0.5)}
    return gpppl.classification(
        make_inputs(9), np.arange(9) % 3, gpppl.Matern52(ls=3.0), priors=priors
    )


def build_noise_function_model() -> pm.Model:
    X = make_inputs(9)
    priors = {
        "log_sigma_eta": pm.LogNormal.dist(-0.7, 0.4),
        "log_sigma_intercept": pm.Normal.dist(-1.0, 0.4),
    }
    kernel = gpppl.Matern52(ls=3.0)
    return gpppl.regression(X, np.sin(X), 1.0 * kernel, sigma=kernel, priors=priors)


def sample_prior(model: pm.Model, draws: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw from the prior of a model whose only free variable is `f_weights`."""
    return {"f_weights": rng.standard_normal((draws, *model["f_weights"].type.shape))}


def sample_narrowly(model: pm.Model, draws: int, random_seed: int) -> dict[str, np.ndarray]:
    """Draw f exactly, and shrink the draws towards their mean by 20%."""
    options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
    f = gpppl.sample(draws, model=model, random_seed=random_seed, **options).posterior["f"].values
    return {"f": 0.8 * f + 0.2 * f.mean(axis=1, keepdims=True)}


EXACT_BY_NAME = {
    "regression": build_regression_model,
    "classification": build_classification_model,
    "counts": build_poisson_model,
    "basis": build_basis_model,
    "state_space": build_state_space_model,
}
EXACT = tuple(EXACT_BY_NAME.values())
VECCHIA_BY_NAME = {
    "vecchia_regression": build_vecchia_regression_model,
    "vecchia_counts": build_vecchia_poisson_model,
}
FUNCTIONS_BY_NAME = {"softmax": build_softmax_model, "noise_function": build_noise_function_model}
ROW_FACTORS = np.array([1.0, 3.0, 0.5, 2.0, 1.0, 4.0, 2.0, 0.7])
CENSORED = np.array([0, 1, 0, 1, -1, 0, 1, -1])
LIKELIHOOD_ARGUMENTS = {
    "binomial": {"trials": 3 + np.arange(8)},
    "zero_inflated_poisson": {"exposure": ROW_FACTORS},
    "zero_inflated_negative_binomial": {"exposure": ROW_FACTORS},
    "gamma": {"weights": ROW_FACTORS, "censored": CENSORED},
    "beta": {"weights": ROW_FACTORS},
    "weibull": {"censored": CENSORED},
    "ordinal": {},
}
LIKELIHOODS_BY_NAME = {
    name: partial(build_likelihood_model, name, **arguments)
    for name, arguments in LIKELIHOOD_ARGUMENTS.items()
}
CI_REPLICATIONS = {
    build_regression_model: 85,
    build_classification_model: 65,
    build_poisson_model: 58,
    build_basis_model: 65,
    build_state_space_model: 25,
}
"""Replications that let the test suite detect an sd that is 20% low. The `ci` command checks."""
FAULTY_SAMPLERS = {
    "the prior": (build_fixed_regression_model, sample_prior),
    "20% too narrow": (build_fixed_regression_model, sample_narrowly),
    "Laplace": (build_large_amplitude_model, "laplace"),
}


def get_ci_options(build: Callable[[], pm.Model]) -> dict[str, Any]:
    """Return the arguments with which the test suite calibrates `gpppl.sample` on this model."""
    level = LEVEL / len(EXACT)
    return {"replications": CI_REPLICATIONS[build], "draws": 100, "points": 12, "level": level}


def calibrate_exact_sampler(
    builders: Mapping[str, Callable[[], pm.Model]], options: argparse.Namespace
) -> None:
    print("| Model | Replications | Failed runs | p | Verdict | CPU seconds |\n" + "|---" * 6 + "|")
    for seed, (name, build) in enumerate(builders.items()):
        if options.only and name not in options.only:
            continue
        result = gpppl.calibrate(
            build(),
            replications=options.replications,
            draws=100,
            level=LEVEL / len(builders),
            random_seed=seed,
            workers=options.workers,
            folder=options.out and options.out / name,
        )
        row = result.replications, len(result.failures), f"{result.p_value:.2g}", result.status
        print("", name, *row, f"{result.seconds:.0f}", "", sep=" | ", flush=True)


def measure_power(options: argparse.Namespace) -> None:
    print("| Sampler | Failed, of 10 | Largest p |\n|---|---|---|")
    for name, (build, sampler) in FAULTY_SAMPLERS.items():
        results = [
            gpppl.calibrate(
                build(),
                sampler,
                random_seed=seed,
                workers=options.workers,
                folder=options.out and options.out / f"{name} {seed}",
                progressbar=False,
            )
            for seed in range(10)
        ]
        if errors := [error for result in results for error in result.failures["error"]]:
            raise RuntimeError(f"{name} must fail by its ranks, and raised {errors[0]}")
        failure_count = sum(result.status == "fail" for result in results)
        print(f"| {name} | {failure_count} | {max(result.p_value for result in results):.1g} |")


def shrink_draws(draws: np.ndarray) -> np.ndarray:
    """Reduce the sd of (chain, draw, ...) by 20%: on the log scale for a positive scalar."""
    if draws.ndim == 2 and (draws > 0).all():
        return np.exp(0.8 * np.log(draws) + 0.2 * np.log(draws).mean())
    return 0.8 * draws + 0.2 * draws.mean(axis=(0, 1))


def sample_posterior_bank(
    model: pm.Model, point_count: int, dataset_count: int = 20, draw_count: int = 1500
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the quantity names, and exact and 20% narrow draws (dataset, draw, quantity)."""
    convert_observed_to_shared(model)
    quantities = Quantities(model, point_count, log_likelihood=True)
    simulate = Simulator(model)
    exact_draws = []
    narrow_draws = []
    options = {"chains": 1, "cores": 1, "progressbar": False, "compute_convergence_checks": False}
    for seed in range(dataset_count):
        set_observed(model, simulate(seed)[1])
        arrays = get_posterior_arrays(
            gpppl.sample(draw_count, model=model, random_seed=seed, **options)
        )
        exact_draws.append(quantities(arrays)[0])
        narrow_draws.append(quantities({name: shrink_draws(x) for name, x in arrays.items()})[0])
    return quantities.names, np.array(exact_draws), np.array(narrow_draws)


def count_failed_calibrations(
    names: list[str],
    exact_draws: np.ndarray,
    tested_draws: np.ndarray,
    ci_options: dict[str, Any],
    repetition_count: int,
) -> int:
    """Repeat a calibration with `ci_options`, without refitting.

    Given the data, the truth is distributed as a posterior draw. So each replication takes a window
    of consecutive draws as the sampler's, and a distant draw of the same chain as the truth.
    """
    dataset_count, draw_count, _ = exact_draws.shape
    length = ci_options["draws"]
    rng = np.random.default_rng(0)

    @cache
    def get_window(dataset: int, start: int) -> tuple[np.ndarray, np.ndarray]:
        draws = tested_draws[dataset, None, start : start + length]
        return draws, compute_thinning_steps(draws)

    def simulate_replication() -> Mapping[str, object]:
        dataset = rng.integers(dataset_count)
        start = length * rng.integers(draw_count // length)
        truth_index = (start + rng.integers(2 * length, draw_count - length)) % draw_count
        draws, steps = get_window(dataset, start)
        return rank_replication(exact_draws[dataset, truth_index], draws, rng, steps)

    failure_count = 0
    for _ in range(repetition_count):
        records = [simulate_replication() for _ in range(ci_options["replications"])]
        failure_count += Calibration("", names, records, ci_options["level"], 0).status == "fail"
    return failure_count


def measure_ci_power(options: argparse.Namespace) -> None:
    print(f"| Model | Narrow: failed, of {options.repetitions} | Exact: failed |\n|---|---|---|")
    for name, build in EXACT_BY_NAME.items():
        if options.only and name not in options.only:
            continue
        ci_options = get_ci_options(build)
        names, exact_draws, narrow_draws = sample_posterior_bank(build(), ci_options["points"])
        failure_counts = [
            count_failed_calibrations(names, exact_draws, draws, ci_options, options.repetitions)
            for draws in (narrow_draws, exact_draws)
        ]
        print("", name, *failure_counts, "", sep=" | ", flush=True)


def measure_worker_scaling(options: argparse.Namespace) -> None:
    """Measure throughput from the result files' modification times, which excludes start-up."""
    print(
        "| Workers | Replications | Seconds, with start-up | A second, after it |\n"
        + "|---" * 4
        + "|"
    )
    rates = []
    for workers in (1, 2):
        with TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            count = 70 * workers
            settings = {"draws": 100, "random_seed": 0, "progressbar": False, "folder": directory}
            gpppl.calibrate(
                build_regression_model(), replications=count, workers=workers, **settings
            )
            seconds = time.perf_counter() - start_time
            end_times = sorted(path.stat().st_mtime for path in Path(directory).glob("runs/*.json"))
        steady_end_times = end_times[5 * workers :]
        rates.append((len(steady_end_times) - 1) / (steady_end_times[-1] - steady_end_times[0]))
        print(f"| {workers} | {count} | {seconds:.1f} | {rates[-1]:.2f} |")
    print(f"\nTwo workers give {rates[1] / rates[0]:.2f} times the throughput of one.")


def measure_memory(options: argparse.Namespace) -> None:
    """Measure peak memory with one worker, so that all runs and results are in this process."""
    print("| Replications | Peak memory, MB |\n|---|---|")
    for count in (100, 400, 1600):
        settings = {"draws": 100, "random_seed": 0, "progressbar": False}
        gpppl.calibrate(build_large_amplitude_model(), replications=count, workers=1, **settings)
        print(f"| {count} | {get_peak_megabytes():.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = {
        "exact": partial(calibrate_exact_sampler, EXACT_BY_NAME),
        "vecchia": partial(calibrate_exact_sampler, VECCHIA_BY_NAME),
        "groups": partial(calibrate_exact_sampler, {"groups": build_grouped_model}),
        "likelihoods": partial(calibrate_exact_sampler, LIKELIHOODS_BY_NAME),
        "functions": partial(calibrate_exact_sampler, FUNCTIONS_BY_NAME),
        "power": measure_power,
        "scaling": measure_worker_scaling,
        "memory": measure_memory,
        "ci": measure_ci_power,
    }
    parser.add_argument("command", choices=commands)
    parser.add_argument(
        "--out", type=Path, help="a directory, from which an interrupted run resumes"
    )
    parser.add_argument("--workers", type=int)
    parser.add_argument("--replications", type=int, default=1000, help="for exact and likelihoods")
    parser.add_argument("--repetitions", type=int, default=100, help="for ci")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*EXACT_BY_NAME, *VECCHIA_BY_NAME, *LIKELIHOODS_BY_NAME, *FUNCTIONS_BY_NAME],
    )
    arguments = parser.parse_args()
    commands[arguments.command](arguments)
