"""Models with several latent functions: published values, and speed against nutpie.

python benchmarks/latent_functions.py published     # Motorcycle, accel_gp, ten folds, Neal
python benchmarks/latent_functions.py gpppl iris    # ESS per CPU second; all four by default
python benchmarks/latent_functions.py nutpie iris   # the same model under nutpie

BENCHMARK_DATA names the directory of the data and the published values.
"""

import argparse
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from clock import get_cpu_seconds
from sampling import sample_with_nuts
from scipy.special import logsumexp
from scipy.stats import norm

import gpppl

DATA = Path(os.environ.get("BENCHMARK_DATA", Path(__file__).parents[2] / "shared" / "data"))
MOTORCYCLE_MOMENTS = {
    "eta_f": (0.77, 0.15),
    "eta_g": (1.3, 0.22),
    "ls_f": (0.32, 0.041),
    "ls_g": (0.51, 0.072),
}
"""The means and sds in Vehtari's case study, whose smallest ESS is 210."""
MOTORCYCLE_ESS = 210
ACCEL_NAMES = (
    "Intercept",
    "sdgp_1",
    "lscale_1",
    "Intercept_sigma",
    "sdgp_sigma_1",
    "lscale_sigma_1",
)
NEAL_TRAINING_ROWS = 400


def standardize_columns(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / values.std(axis=0)


def add_gp(
    name: str, X: np.ndarray, eta: pt.TensorVariable, ls: pt.TensorVariable, library: str
) -> pt.TensorVariable:
    if library == "gpppl":
        return gpppl.GP(name, X, eta**2 * gpppl.ExpQuad(ls=ls))
    return pm.gp.Latent(cov_func=eta**2 * pm.gp.cov.ExpQuad(X.shape[1], ls=ls)).prior(name, X)


def build_motorcycle_model(library: str) -> pm.Model:
    """Both libraries get the 94 distinct times, which keeps the peer's matrix well conditioned."""
    times, y = standardize_columns(pd.read_csv(DATA / "mcycle.csv").to_numpy()).T
    distinct, index = np.unique(times, return_inverse=True)
    with pm.Model() as model:
        f, g = (
            add_gp(
                name,
                distinct[:, None],
                pm.HalfNormal(f"eta_{name}", 0.5),
                pm.LogNormal(f"ls_{name}", np.log(median), 0.2),
                library,
            )
            for name, median in (("f", 0.3), ("g", 0.5))
        )
        pm.Normal("y", f[index], pt.exp(g[index]), observed=y)
    return model


def load_classes(case: str) -> tuple[np.ndarray, np.ndarray]:
    if case == "neal":
        table = pd.read_csv(DATA / "neal_three_class.csv")[:NEAL_TRAINING_ROWS]
        return table.drop(columns="y").to_numpy(), table["y"].to_numpy()
    from sklearn import datasets

    return getattr(datasets, f"load_{case}")(return_X_y=True)


def build_softmax_model(case: str, library: str) -> pm.Model:
    """The classes share the kernel and the priors of the other classification benchmarks."""
    X, y = load_classes(case)
    with pm.Model() as model:
        ls = pm.LogNormal("ls", np.log(X.shape[1]) / 2, 1)
        eta = pm.LogNormal("eta", 0.5, 1)
        logits = [add_gp(f"f{x}", standardize_columns(X), eta, ls, library) for x in range(3)]
        pm.Categorical("y", logit_p=pt.stack(logits, axis=1), observed=y)
    return model


def build_case_model(case: str, library: str) -> pm.Model:
    return (
        build_motorcycle_model(library)
        if case == "motorcycle"
        else build_softmax_model(case, library)
    )


def compute_min_ess(posterior: xr.Dataset) -> float:
    """Take the minimum over the hyperparameters and the functions' values."""
    names = [x for x in map(str, posterior) if not x.endswith(("_weights", "_"))]
    ess = az.ess(posterior[names])
    return min(float(ess[name].min()) for name in names)


def sample_quietly(model: pm.Model, seed: int, draws: int = 1000) -> xr.DataTree:
    """Any warning is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", gpppl.ConvergenceWarning)
        return gpppl.sample(draws, model=model, random_seed=seed, progressbar=False, cores=1)


def measure_gpppl(case: str, options: argparse.Namespace) -> dict[str, object]:
    model = build_case_model(case, options.library)
    start = get_cpu_seconds()
    idata = gpppl.sample(
        options.draws,
        model=model,
        random_seed=options.seed,
        cores=1,
        progressbar=False,
        compute_convergence_checks=False,
    )
    seconds = get_cpu_seconds() - start
    posterior = idata.posterior.dataset
    rhat = az.rhat(posterior[[name for name, x in posterior.items() if x.ndim == 2]])
    record = {
        "seconds": seconds,
        "ess": compute_min_ess(posterior),
        "r_hat": float(rhat.to_array().max()),
        "steps_per_draw": posterior.attrs["steps_per_draw"],
    }
    return record | ({"verdict": gpppl.verify(idata, model=model).status} if options.verify else {})


def measure_nutpie(case: str, options: argparse.Namespace) -> dict[str, object]:
    return sample_with_nuts(build_case_model(case, "pm.gp"), options.seed, compute_min_ess)


def print_moments(draws: xr.DataArray, mean: float, sd: float, reference_ess: float) -> None:
    error = np.hypot(float(az.mcse(draws.values)), sd / np.sqrt(reference_ess))
    z = (float(draws.mean()) - mean) / error
    moments = f"{draws.mean():.4g} ({draws.std():.3g})"
    print(f"  {draws.name}: {moments}; published {mean:.4g} ({sd:.3g}); z = {z:.1f}")


def check_motorcycle(seed: int) -> None:
    posterior = sample_quietly(build_motorcycle_model("gpppl"), seed).posterior
    for name, moments in MOTORCYCLE_MOMENTS.items():
        print_moments(posterior[name], *moments, MOTORCYCLE_ESS)


def add_accel_term(suffix: str, x: np.ndarray, count: int) -> pt.TensorVariable:
    frequencies = np.arange(1, count + 1) * np.pi / 3
    basis = np.sin(frequencies * (x[:, None] + 1.5)) / np.sqrt(1.5)
    sd = pm.HalfStudentT(f"sdgp_{suffix}", nu=3, sigma=36)
    ls = pm.InverseGamma(f"lscale_{suffix}", 1.124909, 0.0177)
    scales = sd * pt.sqrt(np.sqrt(2 * np.pi) * ls) * pt.exp(-((ls * frequencies) ** 2) / 4)
    return basis @ (scales * pm.Normal(f"zgp_{suffix}", shape=count))


def build_accel_model() -> pm.Model:
    times, y = pd.read_csv(DATA / "mcycle.csv").to_numpy().T
    x = (times - times.mean()) / 55.2
    with pm.Model() as model:
        mu = pm.StudentT("Intercept", nu=3, mu=-13, sigma=36) + add_accel_term("1", x, 40)
        log_sigma = pm.StudentT("Intercept_sigma", nu=3, sigma=10) + add_accel_term(
            "sigma_1", x, 20
        )
        pm.Normal("y", mu, pt.exp(log_sigma), observed=y)
    return model


def check_accel(seed: int) -> None:
    reference = json.loads((DATA / "posteriordb_accel_gp_reference.json").read_text())
    posterior = sample_quietly(build_accel_model(), seed).posterior
    for name in ACCEL_NAMES:
        moments = reference["parameters"][name]
        print_moments(posterior[name], moments["mean"], moments["sd"], reference["draws"])


def check_folds(seed: int) -> None:
    """Each fold's model, priors included, sees only its training rows."""
    times, y = standardize_columns(pd.read_csv(DATA / "mcycle.csv").to_numpy()).T
    folds = pd.read_csv(DATA / "mcycle_folds.csv").sort_values("row")["fold"].to_numpy()
    scores = []
    for fold in range(10):
        is_test = folds == fold
        is_training = ~is_test & (folds >= 0)
        model = gpppl.regression(
            times[is_training], y[is_training], gpppl.Matern32(), sigma=gpppl.Matern32()
        )
        idata = gpppl.sample(
            150,
            model=model,
            random_seed=seed,
            cores=1,
            progressbar=False,
            compute_convergence_checks=False,
        )
        draws = gpppl.draw(idata, times[is_test], random_seed=seed).predictions
        terms = norm.logpdf(y[is_test], draws["f"].values, np.exp(draws["log_sigma"].values))
        scores.append(np.mean(np.log(terms[..., 0].size) - logsumexp(terms, axis=(0, 1))))
    print(f"  negative log predictive density {np.mean(scores):.3f}; published 0.42")


def check_neal(seed: int) -> None:
    table = pd.read_csv(DATA / "neal_three_class.csv")
    X = table.drop(columns="y")
    model = gpppl.classification(X[:NEAL_TRAINING_ROWS], table["y"][:NEAL_TRAINING_ROWS])
    predictions = gpppl.predict(sample_quietly(model, seed), X[NEAL_TRAINING_ROWS:])
    labels = predictions[[f"p[{label}]" for label in range(3)]].to_numpy().argmax(axis=1)
    print(f"  test error {np.mean(labels != table['y'][NEAL_TRAINING_ROWS:]):.1%}; published 13.3%")


PUBLISHED: dict[str, Callable[[int], None]] = {
    "motorcycle": check_motorcycle,
    "accel_gp": check_accel,
    "folds": check_folds,
    "neal": check_neal,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("published", "gpppl", "nutpie"))
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=2000, help="in each of gpppl's four chains")
    parser.add_argument(
        "--library",
        choices=("gpppl", "pm.gp"),
        default="gpppl",
        help="in which gpppl's model is written",
    )
    parser.add_argument("--verify", action="store_true", help="also give gpppl's verdict")
    arguments = parser.parse_args()
    if arguments.command == "published":
        for case in arguments.cases or PUBLISHED:
            print(case, flush=True)
            PUBLISHED[case](arguments.seed)
    else:
        measure = measure_gpppl if arguments.command == "gpppl" else measure_nutpie
        for case in arguments.cases or ("motorcycle", "iris", "wine", "neal"):
            record = measure(case, arguments)
            rate = float(record["ess"]) / float(record["seconds"])  # type: ignore[arg-type]
            print(json.dumps({"case": case, "ess_per_second": rate, **record}), flush=True)
