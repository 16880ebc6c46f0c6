"""Exact posterior draws by quadrature and dense linear algebra, with optional injected faults."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import ndtr
from scipy.stats import multivariate_normal, norm

import gpppl

FAULTS = ("mean", "sd", "correlation", "lengthscale", "mode")


@dataclass
class Case:
    """y = f + noise, where only the lengthscale is unknown: log ls ~ N(prior_mean, 1)."""

    X: np.ndarray
    y: np.ndarray
    sigma: float
    prior_mean: float
    divide: float = 0.0

    def __post_init__(self) -> None:
        self.grid = np.linspace(-5, 4, 901)
        noise = self.sigma**2 * np.eye(len(self.X))
        covariances = np.exp(
            -0.5 * (self.X[:, None] - self.X) ** 2 / np.exp(2 * self.grid)[:, None, None]
        )
        log_density = norm(self.prior_mean).logpdf(self.grid)
        log_density += [multivariate_normal(cov=K + noise).logpdf(self.y) for K in covariances]
        self.mass = np.exp(log_density - log_density.max())
        self.mass /= self.mass.sum()
        self.short_mass = self.mass[self.grid < self.divide].sum()
        with pm.Model() as self.model:
            kernel = gpppl.ExpQuad(ls=pm.LogNormal("ls", self.prior_mean, 1))
            pm.Normal("y", gpppl.GP("f", self.X, kernel), self.sigma, observed=self.y)

    def simulate_draws(
        self, seed: int, fault: str = "", correlation: float = 0.0, count: int = 250
    ) -> xr.DataTree:
        """Draw four chains, from standard normals with lag-one autocorrelation `correlation`."""
        rng = np.random.default_rng(seed)
        row_count = len(self.X)
        normals = rng.standard_normal((4, count, 1 + row_count))
        for step in range(1, count):
            normals[:, step] = (
                correlation * normals[:, step - 1] + np.sqrt(1 - correlation**2) * normals[:, step]
            )
        mass = self.mass * (self.grid >= self.divide) if fault == "mode" else self.mass
        log_ls = np.interp(ndtr(normals[..., 0]), np.cumsum(mass) / mass.sum(), self.grid + 0.005)
        if fault == "lengthscale":
            log_ls += 0.3 * np.sqrt(mass @ self.grid**2 - (mass @ self.grid) ** 2)

        K = np.exp(-0.5 * (self.X[:, None] - self.X) ** 2 / np.exp(2 * log_ls)[..., None, None])
        gain = np.linalg.solve(K + self.sigma**2 * np.eye(row_count), K)
        covariance = self.sigma**2 * (gain + gain.mT) / 2 + 1e-10 * np.eye(row_count)
        sd = np.sqrt(np.einsum("...ii->...i", covariance))
        noise = np.matvec(np.linalg.cholesky(covariance), normals[..., 1:])
        faulty_noise = {
            "mean": noise + 0.25 * sd,
            "sd": 1.2 * noise,
            "correlation": sd * normals[..., 1:],
        }
        f = gain @ self.y + faulty_noise.get(fault, noise)
        variables = {"ls": (("chain", "draw"), np.exp(log_ls)), "f": (("chain", "draw", "row"), f)}
        return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


@cache
def build_one_mode_case() -> Case:
    rng = np.random.default_rng(0)
    X = np.sort(rng.uniform(0, 10, 25))
    return Case(X, np.sin(X) + 0.3 * rng.normal(size=25), 0.3, 0.0)


@cache
def build_two_mode_case() -> Case:
    """A sum of two sinusoids. The faster is signal at a short lengthscale, and otherwise noise."""
    X = np.linspace(0, 10, 25)
    return Case(X, np.sin(X / 2) + 0.528 * np.sin(4 * X), 0.3, 0.0, 0.0)
