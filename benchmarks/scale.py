"""Large data, start-up time and held-out accuracy."""

import os
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
from cases import load_table, simulate_series
from clock import get_cpu_seconds, get_peak_megabytes

import gpppl

_SCRIPT = """
import numpy as np, pymc as pm
X = np.random.default_rng(0).uniform(0, 10, (200, 1))
y = np.sin(X[:, 0]) + np.random.default_rng(1).normal(0, 0.3, 200)
with pm.Model():
    ls, eta, sigma = pm.LogNormal("ls"), pm.LogNormal("eta", 0.5), pm.HalfNormal("sigma")
"""
_SCRIPT_SUFFIXES = {
    "gpppl": """
    import gpppl
    pm.Normal("y", gpppl.GP("f", X, eta**2 * gpppl.Matern52(ls=ls)), sigma, observed=y)
    gpppl.sample(random_seed=1)
""",
    "pm.gp": """
    process = pm.gp.Marginal(cov_func=eta**2 * pm.gp.cov.Matern52(1, ls=ls))
    process.marginal_likelihood("y", X, y, sigma=sigma)
    pm.sample(chains=4, random_seed=1)
""",
}


def run_startup(library: str, seed: int) -> dict[str, object]:
    """Wall seconds from process start to four chains of 1,000 draws, on 200 points."""
    record = {}
    with tempfile.TemporaryDirectory() as cache_directory:
        cache_environment = {
            "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
            "NUMBA_CACHE_DIR": cache_directory,
        }
        for state in ("cold", "warm"):
            start = time.perf_counter()
            command = [sys.executable, "-c", _SCRIPT + _SCRIPT_SUFFIXES[library]]
            subprocess.run(
                command, env=os.environ | cache_environment, check=True, capture_output=True
            )
            record[state] = time.perf_counter() - start
    return record


def run_default(case: str, seed: int) -> dict[str, object]:
    """`regression` and `sample` with no options, on "<rows>x<inputs>"."""
    row_count, input_count = map(int, case.split("x"))
    if input_count == 1:
        X, y = simulate_series(row_count)
    else:
        rng = np.random.default_rng(0)
        X = rng.uniform(0, 10, (row_count, input_count))
        y = np.sin(X[:, 0]) * np.cos(X[:, 1] / 2) + 0.3 * rng.normal(size=row_count)
    start = get_cpu_seconds()
    with warnings.catch_warnings(action="error", category=gpppl.ConvergenceWarning):
        result = gpppl.sample(model=gpppl.regression(X, y), random_seed=seed, progressbar=False)
    record = {"seconds": get_cpu_seconds() - start, "megabytes": get_peak_megabytes()}
    return record | {"basis": gpppl.basis_error(result).status if input_count > 1 else "exact"}


def run_heldout(case: str, seed: int) -> dict[str, object]:
    """Log loss on the test rows. scikit-learn gets standardised inputs and a lengthscale each."""
    from sklearn.gaussian_process import GaussianProcessClassifier, kernels
    from sklearn.metrics import log_loss
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    X, y = load_table(case)
    X_test, y_test = load_table(f"{case}-test")
    result = gpppl.sample(model=gpppl.classification(X, y), random_seed=seed, progressbar=False)
    record = {"gpppl": log_loss(y_test, gpppl.predict(result, X_test)["p"])}
    tuned = 1.0 * kernels.Matern(np.ones(X.shape[1]), nu=2.5)
    for name, kernel in {"default": None, "tuned": tuned}.items():
        peer = make_pipeline(StandardScaler(), GaussianProcessClassifier(kernel)).fit(X, y)
        record[name] = log_loss(y_test, peer.predict_proba(X_test))
    return record
