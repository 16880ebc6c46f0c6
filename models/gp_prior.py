"""Random functions from a GP prior, before any data."""

import numpy as np
import pymc as pm

import gpppl

x = np.linspace(0, 5, 51)

with pm.Model(coords={"x": x}) as model:
    gpppl.GP("f", x, 2.0**2 * gpppl.ExpQuad(ls=1.0), dims="x")

if __name__ == "__main__":
    f = pm.sample_prior_predictive(4000, model=model, random_seed=1).prior["f"]
    covariance = float((f.sel(x=0) * f.sel(x=1)).mean())
    print(f"cov(f(0), f(1)) is {covariance:.2f} in the draws, and {4 * np.exp(-0.5):.2f} exactly.")
