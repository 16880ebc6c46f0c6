"""Seeded small problems whose posteriors have narrow, far or several modes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
import xarray as xr
from quadrature import (
    GaussianProblem,
    Reference,
    StudentProblem,
    integrate_gaussian,
    integrate_student,
)

import gpppl

type Rng = np.random.Generator
type Priors = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class HardProblem:
    model: pm.Model
    reference: Reference
    style: str
    """How the model is written: "ready-made", "hand-written" or "pm.gp"."""

    def read_columns(self, posterior: xr.Dataset) -> np.ndarray:
        """The reference's columns from a sampler's draws: (chain, draw, column)."""
        columns = []
        for name in self.reference.names:
            base, _, index = name.rstrip("]").partition("[")
            if base == "period" and "frequency" in posterior:
                values = 1 / posterior["frequency"].values
            else:
                values = posterior[base].values[..., int(index) if index else slice(None)]
            columns.append(values if base == "f" else np.log(values))
        return np.stack(columns, axis=-1)

    def build_result(self, points: np.ndarray) -> xr.DataTree:
        """Four chains from rows of the reference's points."""
        columns = dict(
            zip(self.reference.names, points.T.reshape(points.shape[1], 4, -1), strict=True)
        )
        variables = {}
        if "f[0]" in columns:
            f = np.stack([columns.pop("f[0]"), columns.pop("f[1]")], axis=-1)
            variables["f"] = (
                ("chain", "draw", "row"),
                f[..., np.arange(self.model["f"].type.shape[0]) % 2],
            )
        if "ls[0]" in columns:
            lengthscales = [columns.pop(name) for name in list(columns) if name.startswith("ls")]
            variables["ls"] = ("chain", "draw", "input"), np.exp(np.stack(lengthscales, axis=-1))
        if "frequency" in self.model.named_vars:
            columns["frequency"] = -columns.pop("period")
        variables |= {name: (("chain", "draw"), np.exp(x)) for name, x in columns.items()}
        return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def list_lengthscale_names(width: int) -> list[str]:
    return ["ls"] if width == 1 else [f"ls[{column}]" for column in range(width)]


def build_ready_made(X: np.ndarray, y: np.ndarray, kernel: str, rng: Rng) -> HardProblem:
    """Only the numbers in the default priors are read from gpppl."""
    model = gpppl.regression(X, y, getattr(gpppl, kernel)())

    def read_prior(name: str) -> np.ndarray:
        node = model[name].owner
        values = [x.eval(mode="FAST_COMPILE") for x in node.op.dist_params(node)]
        return np.column_stack(np.broadcast_arrays(*map(np.ravel, values)))

    priors = {"period": tuple(read_prior("period")[0])} if kernel == "Periodic" else {}
    priors |= dict(
        zip(list_lengthscale_names(X.shape[1]), map(tuple, read_prior("ls")), strict=True)
    )
    priors |= {name: tuple(read_prior(name)[0]) for name in ("eta", "sigma")}
    problem = GaussianProblem(X, y, kernel, priors, tuple(read_prior("intercept")[0]))
    return HardProblem(model, integrate_gaussian(problem, rng), "ready-made")


def build_hand_written(
    X: np.ndarray, y: np.ndarray, kernel: str, shape_priors: Priors, style: str, rng: Rng
) -> HardProblem:
    """In `pm.gp` a period is a variable. Otherwise it is the inverse of a frequency."""
    y = y - y.mean()
    priors = shape_priors | {"eta": (np.log(y.std()), 1.0), "sigma": (np.log(0.3 * y.std()), 1.2)}
    means, sds = np.array([priors[name] for name in list_lengthscale_names(X.shape[1])]).T.squeeze()
    with pm.Model() as model:
        parameters = {"ls": pm.LogNormal("ls", means, sds)}
        if kernel == "Periodic" and style == "pm.gp":
            parameters["period"] = pm.LogNormal("period", *priors["period"])
        elif kernel == "Periodic":
            mean, sd = priors["period"]
            parameters["period"] = 1 / pm.LogNormal("frequency", -mean, sd)
        eta, sigma = (pm.LogNormal(name, *priors[name]) for name in ("eta", "sigma"))
        if style == "pm.gp":
            covariance = eta**2 * getattr(pm.gp.cov, kernel)(X.shape[1], **parameters)
            pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", X, y, sigma, jitter=0.0)
        else:
            f = gpppl.GP("f", X, eta**2 * getattr(gpppl, kernel)(**parameters))
            pm.Normal("y", f, sigma, observed=y)
    return HardProblem(model, integrate_gaussian(GaussianProblem(X, y, kernel, priors), rng), style)


def build_in_any_style(X: np.ndarray, y: np.ndarray, kernel: str, rng: Rng) -> HardProblem:
    """A hand-written prior follows the inputs' sd, as users' priors on standardised data do."""
    X = X.reshape(len(y), -1)
    style = str(rng.choice(["ready-made", "hand-written", "pm.gp"], p=[0.5, 0.3, 0.2]))
    if style == "ready-made":
        return build_ready_made(X, y, kernel, rng)
    if kernel == "Periodic":
        priors = {"period": (np.log(np.ptp(X) / 10), 1.3), "ls": (np.log(0.7), 0.7)}
    else:
        names = list_lengthscale_names(X.shape[1])
        priors = {name: (np.log(x.std()), 1.3) for name, x in zip(names, X.T, strict=True)}
    return build_hand_written(X, y, kernel, priors, style, rng)


def draw_wave(times: np.ndarray, cycles: float, rng: Rng) -> np.ndarray:
    """A sine, or with a second harmonic a sharper wave, plus noise."""
    phase = 2 * np.pi * (cycles * (times - times.min()) / np.ptp(times) + rng.random())
    wave = np.sin(phase) + rng.choice([0.0, 0.6]) * np.sin(2 * phase + rng.uniform(0, 6))
    return wave + rng.uniform(0.12, 0.3) * rng.normal(size=len(times))


def draw_log_uniform(low: float, high: float, rng: Rng) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def choose_kernel(rng: Rng) -> str:
    return str(rng.choice(["Matern52", "ExpQuad"]))


def make_irregular(rng: Rng) -> HardProblem:
    times = rng.uniform(0, draw_log_uniform(10, 4000, rng), rng.integers(28, 40))
    y = draw_wave(times, draw_log_uniform(5, 400, rng), rng)
    return build_in_any_style(times, y, "Periodic", rng)


def make_seasonal(rng: Rng) -> HardProblem:
    """Observations in part of each year, which gives each peak yearly side lobes."""
    count = rng.integers(28, 40)
    times = 365.25 * rng.integers(0, 5, count) + rng.uniform(0, rng.uniform(25, 120), count)
    y = draw_wave(times, draw_log_uniform(20, 300, rng), rng)
    return build_in_any_style(times, y, "Periodic", rng)


def make_aliased(rng: Rng) -> HardProblem:
    """A nearly regular grid, under a prior that does not choose between the aliases."""
    count = rng.integers(22, 32)
    times = np.arange(count) + rng.choice([0.0, 0.003]) * rng.normal(size=count)
    y = draw_wave(times, rng.uniform(0.12, 0.42) * count, rng)
    priors = {"period": (np.log(2.0), 0.6), "ls": (np.log(0.9), 0.5)}
    style = str(rng.choice(["hand-written", "pm.gp"]))
    return build_hand_written(times[:, None], y, "Periodic", priors, style, rng)


def make_far_inputs(rng: Rng) -> HardProblem:
    X = rng.uniform(0, 10, (rng.integers(30, 45), rng.integers(1, 3)))
    y = np.sin(X[:, 0]) + 0.2 * rng.normal(size=len(X))
    X[: rng.integers(1, 3), 0] += draw_log_uniform(300, 1e5, rng)
    return build_in_any_style(X, y, choose_kernel(rng), rng)


def make_clusters(rng: Rng) -> HardProblem:
    """Variation between clusters competes with variation within them."""
    count = rng.integers(28, 42)
    centres = rng.uniform(0, draw_log_uniform(100, 1e4, rng), rng.integers(3, 7))
    labels = rng.integers(len(centres), size=count)
    x = centres[labels] + rng.uniform(0, 5, count)
    y = rng.uniform(0.2, 1) * np.sin(x) + rng.uniform(0, 1) * rng.normal(size=len(centres))[labels]
    return build_in_any_style(x, y + 0.15 * rng.normal(size=count), choose_kernel(rng), rng)


def make_two_scales(rng: Rng) -> HardProblem:
    """A ripple on a slow wave is signal at a short lengthscale, and noise at a long one."""
    X = rng.uniform(0, 10, (rng.integers(26, 38), rng.integers(1, 4)))
    ripple = np.sin(rng.uniform(2.5, 5) / X.shape[1] * X[:, -1])
    y = np.sin(X[:, 0] / 2) + rng.uniform(0.15, 0.6) * ripple
    y += rng.uniform(0.04, 0.2) * rng.normal(size=len(X))
    return build_in_any_style(X, y, choose_kernel(rng), rng)


def make_outliers(rng: Rng) -> HardProblem:
    """Under normal noise, f either passes through the outliers or treats them as noise."""
    x = rng.uniform(0, 10, rng.integers(18, 32))
    y = np.sin(x) + draw_log_uniform(0.01, 0.2, rng) * rng.normal(size=len(x))
    count = rng.integers(1, 4)
    y[:count] += rng.choice([-1, 1], count) * rng.uniform(1, 6, count)
    return build_in_any_style(x, y, choose_kernel(rng), rng)


def make_split_replicates(rng: Rng) -> HardProblem:
    """Half of the replicates at an input are outliers, so f has up to four separate modes."""
    half = rng.integers(2, 5)
    groups = []
    for is_split in (True, rng.random() < 0.5):
        levels = rng.uniform(-1, 1) + is_split * rng.uniform(0.8, 2) * np.repeat([-1, 1], half)
        groups.append(levels + 0.1 * rng.normal(size=2 * half))
    gap = rng.uniform(0.8, 3)
    priors = {"eta": (np.log(2), 0.4), "sigma": (np.log(0.1), 0.15)}
    problem = StudentProblem(
        (groups[0], groups[1]), np.exp(-0.5 * gap**2), rng.uniform(2, 4), priors
    )
    with pm.Model() as model:
        eta, sigma = (pm.LogNormal(name, *priors[name]) for name in priors)
        f = gpppl.GP("f", np.tile([0, gap], 2 * half), eta**2 * gpppl.ExpQuad(ls=1))
        pm.StudentT("y", nu=problem.nu, mu=f, sigma=sigma, observed=np.ravel(groups, order="F"))
    return HardProblem(model, integrate_student(problem, rng), "hand-written")


FAMILIES: dict[str, Callable[[Rng], HardProblem]] = {
    "irregular times": make_irregular,
    "seasonal times": make_seasonal,
    "aliases": make_aliased,
    "far inputs": make_far_inputs,
    "clusters": make_clusters,
    "two lengthscales": make_two_scales,
    "outliers": make_outliers,
    "split replicates": make_split_replicates,
}


def make_problem(seed: int) -> tuple[str, HardProblem]:
    family = list(FAMILIES)[seed % len(FAMILIES)]
    return family, FAMILIES[family](np.random.default_rng(seed))
