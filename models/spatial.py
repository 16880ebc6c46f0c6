"""Simulated readings at repeated sites: covariates, a spatial field and noise."""

import numpy as np
import pymc as pm

import gpppl

rng = np.random.default_rng(0)
places, site = rng.uniform(0, 10, (60, 2)), rng.integers(60, size=200)
covariates = rng.normal(size=(200, 2))
field = np.sin(places[:, 0] / 2) * np.cos(places[:, 1] / 3)
readings = 3 + covariates @ [0.8, -0.4] + field[site] + rng.normal(0, 0.3, 200)

with pm.Model(coords={"covariate": ["rain", "height"]}) as model:
    ls, eta = pm.LogNormal("ls", 1, 0.7), pm.HalfNormal("eta", 1)
    f = gpppl.GP("f", places, eta**2 * gpppl.Matern32(ls=ls))
    beta = pm.Normal("beta", 0, 2, dims="covariate")
    mu = pm.Normal("intercept", 0, 10) + covariates @ beta + f[site]
    pm.Normal("reading", mu, pm.HalfNormal("sigma", 1), observed=readings)

if __name__ == "__main__":
    with model:
        gpppl.explain()
        idata = gpppl.sample(random_seed=1)
        print(verdict := gpppl.verify(idata))
        print(
            table := idata.posterior["beta"].quantile([0.005, 0.995], ["chain", "draw"]).to_pandas()
        )
