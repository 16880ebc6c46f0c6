"""The time and peak memory of every public function and command."""

import contextlib
import io
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable

import matplotlib
import numpy as np
import pandas as pd
import psutil
import pymc as pm
from clock import get_cpu_seconds
from matplotlib.figure import Figure

import gpppl as gp


def measure_call[T](call: Callable[[], T]) -> tuple[T, list[float]]:
    """Return the result, then the CPU seconds and the peak megabytes of this process or a child."""
    process = psutil.Process()
    done = threading.Event()
    resident_sizes = [0]

    def poll_memory() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                resident_sizes.append(
                    max(x.memory_info().rss for x in process.children() or [process])
                )

    poller = threading.Thread(target=poll_memory)
    start = get_cpu_seconds()
    poller.start()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = call()
    finally:
        done.set()
    return result, [
        get_cpu_seconds() - start,
        (max(resident_sizes) or process.memory_info().rss) / 1e6,
    ]


def run_command(*arguments: str) -> None:
    code = "import sys, gpppl.cli.main as cli; sys.exit(cli.main())"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)


def run_all(case: str, seed: int) -> dict[str, object]:
    """Measure each call on `case` rows and as many new inputs. Calls reuse earlier results."""
    matplotlib.use("Agg")
    row_count = int(case)
    results = {}
    record = {}
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 10, row_count)
    y = np.sin(t) + 0.5 * rng.normal(size=row_count)
    kernel = gp.Matern52(ls=1)
    sample_options = {"random_seed": seed, "progressbar": False}
    bumps = gp.Bumps([1, 3, 5, 7, 9], 1)
    hilbert = gp.Hilbert(gp.ExpQuad(), t, 40)
    labels = y > 0
    new_inputs = np.linspace(0, 10, row_count)

    def build_custom_model() -> pm.Model:
        with pm.Model() as model:
            pm.Normal("y", gp.GP("f", t, gp.Matern52(ls=pm.LogNormal("ls"))), 0.5, observed=y)
        return model

    def bind_result(
        function: Callable[..., object], fit: str, *arguments: object
    ) -> Callable[[], object]:
        return lambda: function(results[fit], *arguments)

    def bind_plot(function: Callable[..., Figure], fit: str) -> Callable[[], None]:
        return lambda: function(results[fit]).savefig(io.BytesIO())

    fit = "sample"
    classifier_fit = "sample, classification"
    sum_fit = "sample, Hilbert + Linear"
    calls: dict[str, Callable[[], object]] = {
        "load_dataset": lambda: gp.load_dataset("co2"),
        "kernel(X)": lambda: kernel(t).shape,
        "approximate": lambda: gp.approximate(kernel, t),
        "condition": lambda: gp.condition(kernel, t, y, sigma=0.5),
        "condition(…).var": lambda: results["condition"].var(new_inputs),
        "GP": build_custom_model,
        "explain": bind_result(gp.explain, "GP"),
        "marginalize": bind_result(gp.marginalize, "GP"),
        "regression": lambda: gp.regression(t, y),
        "classification": lambda: gp.classification(t, labels),
        fit: lambda: gp.sample(model=results["regression"], **sample_options),
        classifier_fit: lambda: gp.sample(model=results["classification"], **sample_options),
        sum_fit: lambda: gp.sample(
            model=gp.regression(t, y, hilbert + gp.Linear()), **sample_options
        ),
        "verify": bind_result(gp.verify, fit),
        "verify, classification": bind_result(gp.verify, classifier_fit),
        "predict": bind_result(gp.predict, fit, new_inputs),
        "predict, classification": bind_result(gp.predict, classifier_fit, new_inputs),
        "draw, at 100 inputs": bind_result(gp.draw, fit, new_inputs[:: row_count // 100]),
        "draw_functions, at 100 inputs": lambda: gp.draw_functions(results[fit])(
            new_inputs[:: row_count // 100]
        ),
        "basis_error": bind_result(gp.basis_error, sum_fit),
        "loo": bind_result(gp.loo, fit),
        "loo, classification": bind_result(gp.loo, classifier_fit),
        "loo_pit": bind_result(gp.loo_pit, fit),
        "kfold": bind_result(gp.kfold, fit),
        "leave_future_out, last 20 rows": bind_result(gp.leave_future_out, fit, row_count - 20),
        "evidence": bind_result(gp.evidence, fit),
        "compare, two fits": lambda: gp.compare({name: results[name] for name in (fit, sum_fit)}),
        "save": bind_result(gp.save, fit, "fit.nc"),
        "load": lambda: gp.load("fit.nc").groups,
        "plot_fit": bind_plot(gp.plot_fit, fit),
        "plot_components": bind_plot(gp.plot_components, sum_fit),
        "plot_priors": bind_plot(gp.plot_priors, fit),
        "plot_chains": bind_plot(gp.plot_chains, fit),
        "plot_predictive": bind_plot(gp.plot_predictive, fit),
        "plot_calibration": bind_plot(gp.plot_calibration, classifier_fit),
        "plot_verdict": bind_plot(gp.plot_verdict, "verify"),
        "plot_bases": lambda: gp.plot_bases(bumps, kernel, t, y, sigma=0.5).savefig(io.BytesIO()),
        "report": bind_result(gp.report, fit),
        "calibrate, 20 replications": lambda: gp.calibrate(
            results["GP"], replications=20, workers=1, **sample_options
        ),
        "study, one run": lambda: gp.study(
            results["GP"], "gpppl", seeds=1, reference_draws=4000, workers=1, progressbar=False
        ),
        "gpppl --help": lambda: run_command("--help"),
        "gpppl fit": lambda: run_command("fit", "data.csv", "--target", "y", "--out", "out"),
        "gpppl predict": lambda: run_command("predict", "out", "data.csv"),
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        pd.DataFrame({"t": t, "y": y}).to_csv("data.csv", index=False)
        for name, call in calls.items():
            results[name], record[name] = measure_call(call)
            print(name, record[name], file=sys.stderr)
    return {"functions": record}
