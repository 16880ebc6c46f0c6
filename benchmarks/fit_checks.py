"""How often `check_fit` fails correct models, and models with each kind of visible misfit.

    python benchmarks/fit_checks.py correct 24
    python benchmarks/fit_checks.py misfit 30
    python benchmarks/fit_checks.py mcycle

The count is the number of fits of each case; 24 make 216 correct ones in all. Further
arguments select cases by name.
"""

import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

import gpppl

MCYCLE = Path(__file__).parents[2] / "shared" / "data" / "mcycle.csv"
ROW_COUNT = 120

type Rng = np.random.Generator
type Case = Callable[[Rng], pm.Model]


def draw_latent(
    rng: Rng, width: int = 1, ls: float = 2.0, count: int = ROW_COUNT
) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform inputs, and a draw from a Matérn 5/2 GP with variance 1."""
    X = rng.uniform(0, 10, (count, width))
    covariance = gpppl.Matern52(ls=ls)(X) + 1e-9 * np.eye(count)
    return X, np.linalg.cholesky(covariance) @ rng.standard_normal(count)


def build_normal(
    width: int, ls: float, noise: float, amplitude: float = 1.0, is_default: bool = False
) -> Case:
    """Unless `is_default`, the kernel has the true lengthscale, and only sigma is learned."""

    def build_model(rng: Rng) -> pm.Model:
        X, f = draw_latent(rng, width, ls, 80)
        y = amplitude * f + noise * rng.standard_normal(80)
        kernel = max(amplitude**2, 1e-3) * gpppl.Matern52(ls=ls)
        return gpppl.regression(X, y, None if is_default else kernel)

    return build_model


def build_rough_series(rng: Rng) -> pm.Model:
    x = np.arange(float(ROW_COUNT))
    f = np.linalg.cholesky(gpppl.Matern12(ls=15)(x)) @ rng.standard_normal(ROW_COUNT)
    return gpppl.regression(x, f + rng.normal(0, 0.05, ROW_COUNT), 1.0 * gpppl.Matern12(ls=15))


def build_groups(rng: Rng) -> pm.Model:
    X, f = draw_latent(rng, count=80)
    codes = rng.integers(20, size=80)
    table = pd.DataFrame({"x": X[:, 0], "group": pd.Categorical(codes)})
    y = f + rng.standard_normal(20)[codes] + rng.normal(0, 0.3, 80)
    kernel = 1.0 * gpppl.Matern52(ls=2, active_dims="x") + 1.0 * gpppl.Indicator(
        active_dims="group"
    )
    return gpppl.regression(table, y, kernel)


def build_likelihood(likelihood: str, simulate: Callable[[Rng, np.ndarray], np.ndarray]) -> Case:
    """The kernel is the true one, which keeps the fit cheap."""

    def build_model(rng: Rng) -> pm.Model:
        X, f = draw_latent(rng)
        y = simulate(rng, f)
        if likelihood == "logit":
            return gpppl.classification(X, y, 4.0 * gpppl.Matern52(ls=2))
        return gpppl.regression(X, y, 1.0 * gpppl.Matern52(ls=2), likelihood=likelihood)

    return build_model


def simulate_overdispersed(rng: Rng, f: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(2 + f) * rng.gamma(3, 1 / 3, len(f)))


CORRECT: dict[str, Case] = {
    "normal": build_normal(1, 2.0, 0.3),
    "low noise": build_normal(1, 1.0, 0.02),
    "no signal": build_normal(1, 2.0, 1.0, amplitude=0.0),
    "map": build_normal(2, 3.0, 0.1),
    "rough series": build_rough_series,
    "groups": build_groups,
    "student_t": build_likelihood("student_t", lambda rng, f: f + 0.3 * rng.standard_t(3, len(f))),
    "poisson": build_likelihood("poisson", lambda rng, f: rng.poisson(np.exp(1 + f))),
    "negative_binomial": build_likelihood("negative_binomial", simulate_overdispersed),
    "default": build_normal(1, 2.0, 0.3, is_default=True),
    "default, no signal": build_normal(2, 2.0, 1.0, amplitude=0.0, is_default=True),
    "logit": build_likelihood("logit", lambda rng, f: rng.random(len(f)) < expit(2 * f)),
}
COSTLY = ("student_t", "negative_binomial", "default", "default, no signal")
"""These cases get a quarter of the fits that each other case gets."""


def build_curvature(rng: Rng) -> pm.Model:
    """A line through a parabola whose sd is that of the noise."""
    x = rng.uniform(-1, 1, ROW_COUNT)
    return gpppl.regression(x, x + x**2 + rng.normal(0, 0.3, ROW_COUNT), gpppl.Linear())


def build_season(rng: Rng) -> pm.Model:
    """A weekly pattern whose sd is that of the noise, under a smooth trend."""
    days = np.arange(float(ROW_COUNT))
    y = np.sin(days / 20) + 0.42 * np.sin(2 * np.pi * days / 7) + rng.normal(0, 0.3, ROW_COUNT)
    return gpppl.regression(days, y, gpppl.Matern52(ls=30))


def build_interaction(rng: Rng) -> pm.Model:
    """An additive kernel on a product of two inputs."""
    X = rng.uniform(-1, 1, (ROW_COUNT, 2))
    y = X[:, 0] + X[:, 0] * X[:, 1] + rng.normal(0, 0.3, ROW_COUNT)
    terms = [gpppl.Matern52(ls=1, active_dims=column) for column in (0, 1)]
    return gpppl.regression(X, y, 1.0 * terms[0] + 1.0 * terms[1])


def build_noise(simulate: Callable[[Rng, np.ndarray], np.ndarray]) -> Case:
    def build_model(rng: Rng) -> pm.Model:
        X, f = draw_latent(rng)
        return gpppl.regression(X, f + simulate(rng, X[:, 0]), gpppl.Matern52(ls=2))

    return build_model


def simulate_outliers(rng: Rng, x: np.ndarray) -> np.ndarray:
    """One row in 30 is 6 sd from the curve."""
    noise = rng.standard_normal(len(x))
    noise[::30] = rng.choice([-6, 6], len(noise[::30]))
    return 0.2 * noise


def build_underconfident(rng: Rng) -> pm.Model:
    """The amplitude is fixed at a tenth of the true one."""
    x = rng.integers(40, size=300) / 4
    y = rng.random(len(x)) < expit(4 * np.sin(x))
    return gpppl.classification(x, y, 0.08 * gpppl.Matern52(ls=1.5))


MISFIT: dict[str, Case] = {
    "curvature": build_curvature,
    "season": build_season,
    "interaction": build_interaction,
    "changing spread": build_noise(lambda rng, x: rng.normal(0, 0.1 * 6 ** (x / 10))),
    "outliers": build_noise(simulate_outliers),
    "overdispersion": build_likelihood("poisson", simulate_overdispersed),
    "excess zeros": build_likelihood(
        "poisson", lambda rng, f: rng.poisson(np.exp(2 + f / 2)) * (rng.random(len(f)) > 0.2)
    ),
    "miscalibration": build_underconfident,
}


def check_model(model: pm.Model, seed: int, draws: int = 50) -> object:
    options = {"progressbar": False, "compute_convergence_checks": False, "cores": 1}
    return gpppl.check_fit(gpppl.sample(draws, chains=2, model=model, random_seed=seed, **options))


def run_cases(cases: dict[str, Case], count: int, names: list[str]) -> None:
    total = 0
    fit_count = 0
    selected = {name: case for name, case in cases.items() if name in names or not names}
    for name, build_model in selected.items():
        kinds = Counter[str]()
        failure_count = 0
        case_count = count // 4 if name in COSTLY else count
        fit_count += case_count
        for seed in range(case_count):
            rng = np.random.default_rng([list(cases).index(name), seed])
            check = check_model(build_model(rng), seed)
            failure_count += check.status == "fail"
            kinds.update(set(check.table.query("not passed")["test"]))
        total += failure_count
        print(f"{name}: {failure_count} of {case_count} fail {dict(kinds)}", flush=True)
    print(f"In all, {total} of {fit_count} fail")


def run_mcycle(path: Path) -> None:
    times, acceleration = (column for _, column in pd.read_csv(path).items())
    for sigma in (None, gpppl.Matern52()):
        print(f"sigma={sigma}")
        print(check_model(gpppl.regression(times, acceleration, sigma=sigma), 0, 1000))


if __name__ == "__main__":
    logging.getLogger("gpppl").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", gpppl.ConvergenceWarning)
    command, *arguments = sys.argv[1:]
    if command == "mcycle":
        run_mcycle(Path(arguments[0]) if arguments else MCYCLE)
    elif command == "correct":
        run_cases(CORRECT, int(arguments[0]), arguments[1:])
    else:
        run_cases(MISFIT, int(arguments[0]), arguments[1:])
