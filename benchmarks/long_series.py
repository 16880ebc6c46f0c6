"""CPU seconds for a million-point series and for `predict`, beside another checkout of gpppl.

python benchmarks/long_series.py BASELINE_CHECKOUT [CASE ...]
"""

import argparse
import json
import os
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import arviz_stats
import numpy as np
from cases import simulate_series

import gpppl

SERIES_LENGTH = 10**6
PREDICTION_COUNT = 10**5


def measure_fit(X: np.ndarray, y: np.ndarray, X_new: np.ndarray, draws: int) -> dict[str, float]:
    """Time `regression` with `sample`, then the first `predict`. A small fit warms up first."""
    sample = partial(gpppl.sample, random_seed=1, progressbar=False, cores=1)
    warm_up = sample(10, model=gpppl.regression(X[:400], y[:400]), compute_convergence_checks=False)
    gpppl.predict(warm_up, X_new[:10])
    start = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        result = sample(draws, model=gpppl.regression(X, y))
    fitted = time.process_time()
    gpppl.predict(result, X_new)
    predicted = time.process_time()
    return {
        "fit": fitted - start,
        "predict": predicted - fitted,
        "min_ess": min(float(ess.min()) for ess in arviz_stats.ess(result).data_vars.values()),
        "warning_count": len(caught),
    }


def measure_series(row_count: int) -> dict[str, float]:
    t, y = simulate_series(row_count)
    return measure_fit(t, y, np.linspace(0, t[-1], PREDICTION_COUNT), draws=1000)


def measure_table(row_count: int, input_count: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    X, X_new = (rng.uniform(0, 10, (count, input_count)) for count in (row_count, PREDICTION_COUNT))
    y = np.sin(X[:, 0]) * np.cos(X[:, 1] / 2) + 0.1 * X[:, 2:].sum(axis=1)
    return measure_fit(X, y + 0.3 * rng.normal(size=row_count), X_new, draws=250)


def measure_condition() -> dict[str, float]:
    """Time one Matérn 3/2 log evidence from raw arrays, alternating with celerite2."""
    import celerite2

    t, y = simulate_series(SERIES_LENGTH)

    def run_gpppl() -> float:
        return gpppl.condition(1.5**2 * gpppl.Matern32(ls=2.0), t, y, sigma=0.5).log_evidence

    def run_celerite() -> float:
        process = celerite2.GaussianProcess(celerite2.terms.Matern32Term(sigma=1.5, rho=2.0))
        process.compute(t, yerr=0.5)
        return process.log_likelihood(y)

    assert np.isclose(run_gpppl(), run_celerite(), rtol=1e-4)
    timers = [timeit.Timer(run, timer=time.process_time) for run in (run_gpppl, run_celerite)]
    seconds = np.median([[timer.timeit(1) for timer in timers] for _ in range(21)], axis=0)
    return {"condition": seconds[0], "celerite2": seconds[1]}


CASES: dict[str, Callable[[], dict[str, float]]] = {
    "condition": measure_condition,
    "series": partial(measure_series, SERIES_LENGTH),
    "short": partial(measure_series, 200),
    "dense": partial(measure_table, 500, 4),
    "basis": partial(measure_table, 20_000, 2),
}


def run_case(case: str, checkout: Path) -> dict[str, float]:
    """Measure `case` in a new process that imports gpppl from `checkout`."""
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--worker", str(checkout), case]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="a checkout of the version to compare with")
    parser.add_argument("cases", nargs="*", choices=CASES, help="by default, all")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        if arguments.worker:
            assert Path(gpppl.__file__).is_relative_to(arguments.baseline.resolve())
            print(json.dumps(CASES[case]()))
            continue
        baseline = run_case(case, arguments.baseline)
        current = run_case(case, Path(__file__).parent.parent)
        for name, value in current.items():
            print(f"{case:10} {name:14} baseline {baseline[name]:<10.4g} current {value:.4g}")


if __name__ == "__main__":
    main()
